"""Writers of synthetic capture files, for the benchmarks and the tests."""
