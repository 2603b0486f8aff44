"""An ordered, lazy map that runs in the calling thread, on a thread pool or on a Ray cluster."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from types import ModuleType

import torch

from shiftzoo.runtime.errors import ShiftzooError, import_extra, summarize_error

_PENDING_JOBS_PER_WORKER = 2


def map_in_order[Job, Result](
    function: Callable[[Job], Result],
    jobs: Iterable[Job],
    *,
    thread_count: int = 1,
    ray_address: str | None = None,
    use_gpu: bool = False,
) -> Iterator[Result]:
    """Apply `function` to `jobs` and yield the results in order. Few jobs are pending at once, which bounds memory.

    Args:
        function: The function to apply. For Ray it must be serializable.
        jobs: Its arguments, which are consumed lazily and may be unbounded.
        thread_count: The number of CPU cores to divide between concurrent jobs in this process.
        ray_address: The address of a Ray cluster to run on, or None to run in this process.
        use_gpu: Whether each Ray task reserves a GPU.
    """
    if ray_address is not None:
        return _map_on_ray(function, jobs, ray_address, use_gpu)
    # One job per core is faster than intra-op parallelism, so a job gets several cores only if jobs are fewer.
    job_iterator = iter(jobs)
    first_jobs = list(itertools.islice(job_iterator, thread_count))
    all_jobs = itertools.chain(first_jobs, job_iterator)
    worker_count = len(first_jobs)
    if worker_count <= 1:
        return map(function, all_jobs)
    return _map_on_threads(function, all_jobs, worker_count=worker_count, cores_per_worker=thread_count // worker_count)


def map_concurrently[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], stop_event: threading.Event
) -> list[Result]:
    """Run a few long `jobs` at once, so that they share the cores equally.

    `stop_event` is set when the call ends, by an error or an interrupt too. `function` must return soon after that.
    """
    cores_per_worker = max(1, torch.get_num_threads() // len(jobs))
    with _open_thread_pool(len(jobs), cores_per_worker) as executor:
        try:
            futures = [executor.submit(function, job) for job in jobs]
            for future in as_completed(futures):
                future.result()  # raises the first error without waiting for the other jobs
            return [future.result() for future in futures]
        finally:
            stop_event.set()


def _map_on_threads[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], worker_count: int, cores_per_worker: int
) -> Iterator[Result]:
    """Map on a thread pool."""
    max_pending_count = _PENDING_JOBS_PER_WORKER * worker_count
    with _open_thread_pool(worker_count, cores_per_worker) as executor:
        # `buffersize` excludes the job whose result is being awaited.
        yield from executor.map(function, jobs, buffersize=max_pending_count - 1)


@contextmanager
def _open_thread_pool(worker_count: int, cores_per_worker: int) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool. On exit, cancel the pending jobs and restore PyTorch's thread count."""
    previous_thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(cores_per_worker,))
    try:
        yield executor
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(previous_thread_count)


def _map_on_ray[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], address: str, needs_gpu: bool
) -> Iterator[Result]:
    """Map on the Ray cluster at `address`. A job's exception is re-raised with its original type."""
    ray = _connect_to_ray(address)
    # `function` carries the data that all jobs share, so it goes to the object store once.
    function_reference = ray.put(function)
    # `max_retries` reruns the task of a worker that died. Without `max_calls=0`, Ray ends a GPU worker after each
    # task, and the next worker would load the models again.
    task = ray.remote(num_gpus=int(needs_gpu), max_retries=5, max_calls=0)(_run_job)
    cpu_count = max(1, int(ray.cluster_resources().get("CPU", 1)))
    max_pending_count = _PENDING_JOBS_PER_WORKER * cpu_count
    pending_futures: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending_futures.append(task.remote(function_reference, job).future())
            if len(pending_futures) >= max_pending_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error


def _run_job[Job, Result](function: Callable[[Job], Result], job: Job) -> Result:
    """Run one job on a Ray worker."""
    return function(job)


def has_cluster_gpus(address: str) -> bool:
    """Return whether the Ray cluster at `address` has at least one GPU."""
    resources = _connect_to_ray(address).cluster_resources()
    return resources.get("GPU", 0) > 0


def _connect_to_ray(address: str) -> ModuleType:
    """Import and return Ray's module, and connect to `address` unless a connection exists."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    if not ray.is_initialized():
        try:
            ray.init(address=address, logging_level="ERROR", log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            reason = summarize_error(error)
            raise ShiftzooError(f"Cannot reach Ray with `ray={address!r}`: {reason} Try `ray status`.") from error
    return ray
