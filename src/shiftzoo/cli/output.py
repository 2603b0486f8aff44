"""Output of the commands: results on standard output or in a CSV file, and log messages on standard error."""

import ast
import contextlib
import csv
import json
import logging
import re
import shlex
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING

from shiftzoo.runtime.files import add_path_to_os_errors, escape_cell, require_replaceable_file, write_atomically
from shiftzoo.runtime.progress import escape_unprintable

if TYPE_CHECKING:
    import pandas as pd

# A keyword argument in a message, as in `tune='off'`, `pixel_range=(0, 4095)` or `zoo=`.
_KEYWORD_ARGUMENT = re.compile(r"`([a-z_]+)=([^`]*)`")

# Summaries are wrapped to the terminal's width, clipped to this range of columns.
_MIN_SUMMARY_WIDTH = 60
_MAX_SUMMARY_WIDTH = 110


def translate_keywords(message: str) -> str:
    """Rewrite each keyword argument in `message` as the command-line option that sets it."""
    return _KEYWORD_ARGUMENT.sub(lambda match: _format_option(keyword=match[1], value_source=match[2]), message)


def _format_option(keyword: str, value_source: str) -> str:
    """Format `keyword` with the Python literal `value_source`, which may be empty, as an option."""
    name = "column" if keyword == "columns" else keyword.replace("_", "-")
    try:
        value = ast.literal_eval(value_source)
    except ValueError, SyntaxError, TypeError:  # empty, or a placeholder such as NAME
        return f"--{name} {value_source}".rstrip()
    match value:
        case bool():
            return f"--{name}" if value else f"--no-{name}"
        case dict():
            assignments = [f"{key}={item}" for key, item in value.items()]
            if keyword == "columns":  # the only option that is repeated
                return " ".join(f"--{name} {shlex.quote(assignment)}" for assignment in assignments)
            return f"--{name} {shlex.quote(','.join(assignments))}"
        case list():
            return f"--{name} {shlex.quote(','.join(map(str, value)))}"
        case tuple():
            return " ".join([f"--{name}", *map(str, value)])
        case _:
            return f"--{name} {shlex.quote(str(value))}"


def format_message(message: str) -> str:
    """Prepare a message of the Python API for the terminal: translate its keywords and escape control characters."""
    return escape_unprintable(translate_keywords(message))


class StderrHandler(logging.Handler):
    """Print log messages to standard error, with keywords translated to options."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message of `record`."""
        # `sys.stderr` is looked up on each call, because a progress bar replaces it while it is displayed.
        print(format_message(record.getMessage()), file=sys.stderr)


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=2))


def print_summary(summary: Mapping[str, str], report_directory: Path | None = None) -> None:
    """Print each topic with its wrapped text, and then the path of the report in `report_directory`, if given."""
    # A summary can quote the API's messages, such as the error of a model that failed to load.
    paragraphs = {topic: format_message(text) for topic, text in summary.items()}
    if report_directory is not None:
        paragraphs["Report"] = escape_unprintable(str(report_directory / "report.html"))
    indent_width = max(map(len, paragraphs)) + 2
    terminal_width = shutil.get_terminal_size(fallback=(_MAX_SUMMARY_WIDTH, 0)).columns
    width = max(_MIN_SUMMARY_WIDTH, min(terminal_width, _MAX_SUMMARY_WIDTH))
    print()
    for topic, text in paragraphs.items():
        wrapped_text = textwrap.fill(
            text,
            width,
            initial_indent=topic.ljust(indent_width),
            subsequent_indent=" " * indent_width,
            break_on_hyphens=False,
            break_long_words=False,
        )
        print(wrapped_text)


def require_replaceable_csv(
    path: Path | None, headers: Sequence[list[str]], written_column_count: int | None = None
) -> None:
    """Raise `ShiftzooError` if writing a CSV to `path` could destroy the user's data.

    Args:
        path: The output file, or None for standard output.
        headers: The headers that the command can write. An existing file must have one, and no row that is longer.
        written_column_count: The number of leading columns that the command fills, if not all. The others are for the
            user to fill in, and must still be empty.
    """

    def is_unedited_output(existing_path: Path) -> bool:
        with existing_path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            reader = csv.reader(file)
            try:
                header = next(reader, [])
                if header not in headers:
                    return False
                first_user_column = written_column_count or len(header)
                return all(len(row) <= len(header) and not any(row[first_user_column:]) for row in reader)
            except csv.Error:
                return False

    if path is not None:
        require_replaceable_file(path, is_unedited_output)


def write_csv(frames: Iterable[pd.DataFrame], path: Path | None) -> None:
    """Write `frames` under one header to `path`, or to standard output if that is None. `frames` may be lazy."""
    import pandas as pd

    with _open_output(path) as file:
        is_terminal = file.isatty()

        def format_cell(value: object) -> str:
            if isinstance(value, str):
                return escape_cell(escape_unprintable(value) if is_terminal else value)
            if pd.isna(value):
                return ""
            if isinstance(value, float):
                return f"{value:.8g}"
            return str(value).lower()

        writer = csv.writer(file, lineterminator="\n")
        for frame_index, frame in enumerate(frames):
            if frame_index == 0:
                writer.writerow(map(format_cell, frame.columns))
            writer.writerows(map(format_cell, row) for row in frame.itertuples(index=False, name=None))


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[IO[str]]:
    """Yield standard output if `path` is None, and otherwise a file that is copied to `path` if the block succeeds."""
    if path is None:
        yield sys.stdout
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The block can take hours. It writes to an unnamed file, so that even a killed process leaves no partial file.
    with (
        add_path_to_os_errors(path),
        tempfile.TemporaryFile("w+", dir=path.parent, newline="", encoding="utf-8", errors="backslashreplace") as spool,
    ):
        yield spool
        spool.seek(0)
        with write_atomically(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
            shutil.copyfileobj(spool, file)
