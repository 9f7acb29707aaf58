"""Experiments that train many models: comparison with baselines, and hyperparameter search."""
