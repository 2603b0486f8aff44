"""Time the `fit` command with the preset `large` and an empty cache, against a plain pass of each model.

The plain passes are timed on a sample and extrapolated. The last domain is held out. FEATURES holds every model's
features of IMAGES, and gives the result without successive halving.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import shiftzoo
from shiftzoo.encoders.catalogue import resolve_zoo
from shiftzoo.readers.dispatch import read_dataset
from suites import measure_seconds
from suites.encoders import extract_sequentially, load_reference_model, make_torch_forward, sample_paths

WARMUP_IMAGE_COUNT = 2


def measure_seconds_per_image(spec, paths):
    """Measure the seconds per image of a plain float32 loop."""
    network, preprocess = load_reference_model(spec)
    forward = make_torch_forward(network)
    extract_sequentially(forward, preprocess, paths[:WARMUP_IMAGE_COUNT])
    return measure_seconds(extract_sequentially, forward, preprocess, paths) / len(paths)


def run_suite(image_directory, features_directory, count=64, zoo="large"):
    """Print the times, and the selected models and their accuracy. The plain passes are timed on `count` images."""
    dataset = read_dataset(image_directory)
    test_domain = dataset.domain_names[-1]
    paths = sample_paths(image_directory, count)
    baseline_seconds = len(dataset) * sum(measure_seconds_per_image(spec, paths) for spec in resolve_zoo(zoo))
    print(f"A plain pass of every model: {baseline_seconds:.0f} s", flush=True)

    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory) / "run"
        environment = os.environ | {"SHIFTZOO_CACHE": str(Path(temporary_directory) / "cache")}
        options = ["--out", run_directory, "--zoo", zoo, "--test-domain", test_domain]
        command = [sys.executable, "-m", "shiftzoo", "fit", image_directory, *options]
        for cache_state in ("Cold", "Warm"):
            seconds = measure_seconds(subprocess.run, command, env=environment, check=True, stdout=subprocess.DEVNULL)
            print(f"{cache_state} fit: {seconds:.0f} s, {baseline_seconds / seconds:.1f}x", flush=True)
        predictors = {"Raced": shiftzoo.load(run_directory)}
    predictors["Unraced"] = shiftzoo.fit(features_directory, test_domain=test_domain)
    for name, predictor in predictors.items():
        model_names = " + ".join(predictor.models)
        print(f"{name}: {model_names}, {predictor.results.test.scores.accuracy:.2%} on {test_domain}")
