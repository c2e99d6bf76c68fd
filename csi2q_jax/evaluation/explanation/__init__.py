"""The evidence behind the verdicts of `csi2q watch` on one capture."""
