"""Metrics, their confidence intervals, decision rules and conformal calibration. No torch."""
