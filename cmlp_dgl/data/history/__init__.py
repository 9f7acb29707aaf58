"""Fit a `HistorySpec`: list the candidate aggregates, then select some on validation rows."""
