"""Time layout detection on a tree of empty image files, against `os.walk`. Each time is the minimum of five."""

import os
import tempfile
import timeit
from pathlib import Path

from shiftzoo.readers.layout import detect_layout
from shiftzoo.readers.listing import list_directory

DOMAIN_COUNT = 4
CLASS_COUNT = 25
REPEAT_COUNT = 5


def write_tree(root, file_count, files_per_directory):
    """Write empty files in the layout site/class/unit/image.jpg."""
    for unit_index in range(file_count // files_per_directory):
        domain_index = unit_index % DOMAIN_COUNT
        class_index = unit_index // DOMAIN_COUNT % CLASS_COUNT
        directory = root / f"site{domain_index}" / f"class{class_index}" / f"unit{unit_index}"
        directory.mkdir(parents=True)
        for file_index in range(files_per_directory):
            (directory / f"{unit_index}_{file_index}.jpg").touch()


def measure_min_seconds(function):
    """Return the seconds of the fastest of `REPEAT_COUNT` calls."""
    return min(timeit.repeat(function, number=1, repeat=REPEAT_COUNT))


def measure_tree(root):
    """Return the seconds of `os.walk`, and those of listing the tree and detecting its layout."""
    walk_seconds = measure_min_seconds(lambda: list(os.walk(root)))
    layout_seconds = measure_min_seconds(lambda: detect_layout(list_directory(root), False))
    return walk_seconds, layout_seconds


def run_suite(count=100_000):
    """Print both times for trees of `count` files, at three directory sizes."""
    for files_per_directory in (1000, 100, 10):
        with tempfile.TemporaryDirectory() as temporary_directory:
            root = Path(temporary_directory)
            write_tree(root, count, files_per_directory)
            walk_seconds, layout_seconds = measure_tree(root)
        print(
            f"{files_per_directory} files per directory: os.walk {walk_seconds:.3f} s, "
            f"listing and layout {layout_seconds:.3f} s, {layout_seconds / walk_seconds:.1f}x"
        )
