"""Statistics on arrays: moments, ridge regression, Gaussians, calibration, sampling and confidence intervals."""
