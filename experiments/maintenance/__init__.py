"""Measurements of `csi2q refresh` and of drift reports, for docs/maintenance.md."""
