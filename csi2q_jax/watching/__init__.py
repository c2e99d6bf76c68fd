"""Verification of the identities that MAC addresses claim, on streams of frames."""
