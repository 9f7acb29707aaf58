"""The training recipes, paper and default: from a dataset to a finished run directory."""
