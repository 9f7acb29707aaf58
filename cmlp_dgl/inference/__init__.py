"""Run a trained model on files and datasets, to predict or to evaluate. No torch."""
