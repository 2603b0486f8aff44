"""Time the `fit` command on synthetic features of 2,000 classes: 24,000 rows, 4 domains, two models of 64 columns."""

import tempfile
from pathlib import Path

from suites.scale import measure_fit_command, write_synthetic_features


def run_suite():
    """Print the time and the peak memory."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        features_directory = Path(temporary_directory) / "features"
        write_synthetic_features(
            features_directory, row_count=24_000, feature_count=64, class_count=2000, domain_count=4, signal_scale=1.0
        )
        seconds, peak_gigabytes = measure_fit_command(features_directory)
    print(f"{seconds:.0f} s, peak {peak_gigabytes:.2f} GB")
