"""Validation of data directories. Each check is a pure function that returns `Problem`s."""
