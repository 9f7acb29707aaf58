"""Drift detection, row sampling, and the scikit-learn interface of a `Predictor`."""
