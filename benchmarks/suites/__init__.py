"""The suites of speed.py. Each module has a `run_suite` function, which prints its results."""

import time


def time_call(function, *args, **kwargs):
    """Call `function`, and return the elapsed seconds and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_seconds(function, *args, **kwargs):
    """Call `function`, and return the elapsed seconds."""
    seconds, _ = time_call(function, *args, **kwargs)
    return seconds
