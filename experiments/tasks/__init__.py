"""Recognition tasks: per-window scores on test captures, their storage and their statistics."""
