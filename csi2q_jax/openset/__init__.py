"""Open-set recognition: scorers, the Weibull fit, decisions and threshold calibration."""
