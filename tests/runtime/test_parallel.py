"""Ordering, laziness and thread allocation of the parallel map."""

import itertools
import threading

import pytest
import torch

from shiftzoo.runtime.parallel import map_in_order


@pytest.mark.parametrize(("job_count", "cores_per_job"), [(9, 1), (2, 2)])
def test_map_divides_cores_between_jobs_and_preserves_order(job_count, cores_per_job):
    results = map_in_order(lambda job: (job, torch.get_num_threads()), iter(range(job_count)), thread_count=4)
    assert list(results) == [(job, cores_per_job) for job in range(job_count)]


def test_single_job_runs_in_calling_thread():
    results = map_in_order(lambda job: threading.current_thread(), [0], thread_count=4)
    assert list(results) == [threading.current_thread()]


def test_map_bounds_pending_jobs_and_restores_thread_count_on_close():
    original_thread_count = torch.get_num_threads()
    jobs = itertools.count()
    results = map_in_order(lambda job: job, jobs, thread_count=3)
    assert next(results) == 0
    results.close()
    assert next(jobs) == 6  # two pending jobs for each of three threads
    assert torch.get_num_threads() == original_thread_count
