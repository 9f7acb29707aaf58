"""Load a dataset from any supported source into a validated `Dataset`, and split its nodes."""
