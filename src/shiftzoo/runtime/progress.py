"""The package's logger and progress reporting. Neither writes to standard output."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("shiftzoo")

_LOG_INTERVAL_SECONDS = 30
# Control characters other than the newline, and the surrogates that represent undecodable bytes.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_is_progress_suppressed = ContextVar("is_progress_suppressed", default=False)


def escape_unprintable(text: str) -> str:
    """Replace control characters and undecodable bytes, which a user's file names may contain, with escapes."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds (at least 1), minutes or hours, such as "45 s", "12 min" or "1.5 h"."""
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def suppress_progress() -> Iterator[None]:
    """Suppress progress reporting in the block, for work that is one step of an outer progress bar."""
    token = _is_progress_suppressed.set(True)
    try:
        yield
    finally:
        _is_progress_suppressed.reset(token)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a callback that takes the number of newly completed steps.

    A terminal or notebook shows a progress bar on standard error. Otherwise progress is logged periodically.
    """
    if _is_progress_suppressed.get() or not total:
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield _create_progress_logger(description, total)
        return
    description_column = TextColumn("{task.description}", markup=False)
    columns = (description_column, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress_bar:
        task_id = progress_bar.add_task(escape_unprintable(description), total=total)
        yield lambda count: progress_bar.advance(task_id, count)


def _create_progress_logger(description: str, total_count: int) -> Callable[[int], None]:
    """Create a progress callback that logs at most one line every `_LOG_INTERVAL_SECONDS`."""
    start_time = time.monotonic()
    last_log_time = start_time
    completed_count = 0

    def advance(count: int) -> None:
        nonlocal completed_count, last_log_time
        completed_count += count
        now = time.monotonic()
        if now - last_log_time > _LOG_INTERVAL_SECONDS and 0 < completed_count < total_count:
            last_log_time = now
            remaining_seconds = (now - start_time) * (total_count / completed_count - 1)
            log.info(
                f"{description}: {completed_count:,} of {total_count:,}, {format_duration(remaining_seconds)} left"
            )

    return advance
