"""The schema of the settings, and overrides of their values."""
