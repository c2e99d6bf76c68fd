"""One reader per capture format."""
