"""Dataset readers: one module for each file format or in-memory graph type."""
