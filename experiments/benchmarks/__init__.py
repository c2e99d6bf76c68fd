"""Speed and memory benchmarks. A baseline, where there is one, is timed in the same run."""
