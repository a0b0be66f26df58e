"""The five classifiers of the benchmark, implemented to evaluate a whole parameter grid in one pass."""
