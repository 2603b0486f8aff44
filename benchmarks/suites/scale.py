"""Time `fit` on memory-mapped synthetic features of DomainNet's shape, and on a quarter and a half of its rows.

The features take 7 GB in DIRECTORY, and later runs reuse them.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from suites import measure_seconds

FEATURE_COUNT = 2048
CLASS_COUNT = 345
DOMAIN_COUNT = 6
CHUNK_SIZE = 16384  # rows
POLL_INTERVAL_SECONDS = 0.05


def write_synthetic_features(
    directory,
    row_count,
    feature_count=FEATURE_COUNT,
    class_count=CLASS_COUNT,
    domain_count=DOMAIN_COUNT,
    signal_scale=0.1,
):
    """Write a features directory of a strong and a weak model: class means, domain offsets and unit noise."""
    directory.mkdir(parents=True)
    torch.manual_seed(0)
    labels = torch.randint(class_count, (row_count,))
    domains = torch.arange(row_count) * domain_count // row_count
    samples = pd.DataFrame({"id": range(row_count), "label": labels, "domain": domains})
    samples.to_csv(directory / "samples.csv", index=False)
    for model_name, scale in (("strong", signal_scale), ("weak", 0.6 * signal_scale)):
        class_means = scale * torch.randn(class_count, feature_count)
        domain_offsets = 0.2 * torch.randn(domain_count, feature_count)
        matrix = np.lib.format.open_memmap(
            directory / f"{model_name}.npy", "w+", np.float16, (row_count, feature_count)
        )
        for indices in torch.arange(row_count).split(CHUNK_SIZE):
            noise = torch.randn(len(indices), feature_count)
            matrix[indices] = (noise + class_means[labels[indices]] + domain_offsets[domains[indices]]).half()
        matrix.flush()


def compute_gram_matrix(path):
    """Compute the Gram matrix in one pass over a memory-mapped feature matrix."""
    matrix = np.load(path, mmap_mode="r")
    gram = torch.zeros(FEATURE_COUNT, FEATURE_COUNT)
    for start in range(0, len(matrix), CHUNK_SIZE):
        chunk = torch.tensor(matrix[start : start + CHUNK_SIZE]).float()
        gram += chunk.T @ chunk
    return gram


def read_anonymous_kilobytes(process_id):
    """Read a process's anonymous resident memory. File-backed pages are excluded, since the kernel can evict them."""
    status = Path(f"/proc/{process_id}/status").read_text()
    match = re.search(r"RssAnon:\s+(\d+)", status)
    return int(match[1]) if match else 0


def measure_fit_command(features_directory):
    """Run the `fit` command, and return its seconds and its peak memory in GB."""
    command = [sys.executable, "-m", "shiftzoo", "fit", features_directory, "--out", features_directory / "run"]
    peak_kilobytes = 0
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_kilobytes = max(peak_kilobytes, read_anonymous_kilobytes(process.pid))
            time.sleep(POLL_INTERVAL_SECONDS)
    assert process.returncode == 0
    return time.perf_counter() - start_time, peak_kilobytes / 1e6


def run_suite(directory, count=469_262):
    """Print the time of `fit` and of one pass over each model's features, for up to `count` rows."""
    for row_count in (count // 4, count // 2, count):
        features_directory = Path(directory) / str(row_count)
        if not features_directory.exists():
            write_synthetic_features(features_directory, row_count)
        pass_seconds = sum(measure_seconds(compute_gram_matrix, path) for path in features_directory.glob("*.npy"))
        fit_seconds, peak_gigabytes = measure_fit_command(features_directory)
        print(
            f"{row_count:,} rows: a pass of each {pass_seconds:.0f} s; "
            f"fit {fit_seconds:.0f} s, {fit_seconds / pass_seconds:.1f}x, peak {peak_gigabytes:.2f} GB",
            flush=True,
        )
