"""Kill extract, fit and benchmark at random times, and check that each rerun gives the uninterrupted result.

Every run is a fork of this process, so that the signals arrive during the computation and not during imports.

Usage: kill_driver.py IMAGE_DIRECTORY MODEL WORKING_DIRECTORY
"""

import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from shiftzoo import benchmark, extract, fit, load
from shiftzoo.features import extractor

KILLS_PER_COMMAND = 10

images = sys.argv[1]
model = sys.argv[2]
root = Path(sys.argv[3])

extractor._SHARD_SECONDS = 0
Figure.savefig = lambda *_, **__: None  # otherwise most signals would arrive during plotting

COMMANDS = {
    "extract": lambda out: extract(images, zoo=model, out=out),
    "fit": lambda out: fit(images, zoo=model, out=out),
    "benchmark": lambda out: benchmark(images, zoo=model, methods="erm", head="linear", trials=2, out=out),
}
RESULT_READERS = {
    "extract": lambda out: np.load(out / "conv.npy").tolist(),
    "fit": lambda out: load(out).run.classifier.members[0].head.layers[0][0].tolist(),
    "benchmark": lambda out: json.loads((out / "results.json").read_text())["results"],
}


def start_command(command, output_directory, cache_name):
    """Start `command` in a forked process, and return the process."""
    os.environ["SHIFTZOO_CACHE"] = str(root / cache_name)
    process = multiprocessing.get_context("fork").Process(target=COMMANDS[command], args=(output_directory,))
    process.start()
    return process


def run_command(command, output_directory, cache_name):
    """Run `command` to completion, and return its duration in seconds and its result."""
    start_time = time.monotonic()
    process = start_command(command, output_directory, cache_name)
    process.join()
    assert process.exitcode == 0
    elapsed_seconds = time.monotonic() - start_time
    return elapsed_seconds, RESULT_READERS[command](output_directory)


os.environ["SHIFTZOO_CACHE"] = str(root / "cache-warm")
COMMANDS["fit"](root / "warm")  # triggers the lazy imports before any fork

rng = random.Random(0)
kill_count = 0
for command in COMMANDS:
    elapsed_seconds, expected = run_command(command, root / command, f"cache-{command}")
    target_kill_count = kill_count + KILLS_PER_COMMAND
    attempt = 0
    while kill_count < target_kill_count:
        attempt += 1
        overwrites_output = attempt % 2 == 1
        output_directory = root / command if overwrites_output else root / f"{command}-{attempt}"
        cache_name = f"cache-{command}-{attempt}"
        process = start_command(command, output_directory, cache_name)
        time.sleep(rng.uniform(0.05, 1) * elapsed_seconds)
        os.kill(process.pid, signal.SIGINT if attempt % 3 == 0 else signal.SIGKILL)
        process.join()
        if process.exitcode != 0:
            kill_count += 1
        if overwrites_output:
            assert RESULT_READERS[command](output_directory) == expected
        elapsed_seconds, actual = run_command(command, output_directory, cache_name)
        assert actual == expected
print(f"survived {kill_count} kills")
