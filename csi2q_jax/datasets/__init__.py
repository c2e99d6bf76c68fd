"""Labeled frames: their sources, their validation and their splits."""
