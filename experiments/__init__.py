"""The paper's tables and figures, baselines, ablations and benchmarks.

`python -m experiments --help` lists the experiments.
"""
