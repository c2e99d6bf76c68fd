"""Metrics and sensitivity analysis."""
