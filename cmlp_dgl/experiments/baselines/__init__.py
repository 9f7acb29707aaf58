"""The baseline models of `cmlp compare`: tabular models, MLPs and GNNs."""
