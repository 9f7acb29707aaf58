"""The model file: its checksummed container, its schema and its migrations."""
