"""List the images and tables in a directory tree, and locate the images that a table refers to."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from shiftzoo.images.decoding import IMAGE_SUFFIXES
from shiftzoo.images.dicom import is_dicom_image
from shiftzoo.readers import tables
from shiftzoo.runtime.errors import ShiftzooError

DirectoryParts = tuple[str, ...]  # the components of a directory's path, relative to the root of a listing

# `str.endswith` tries the suffixes in order, so the most common come first.
_IMAGE_SUFFIXES = tuple(sorted(IMAGE_SUFFIXES, key=lambda suffix: suffix not in (".jpg", ".png")))
# Files that accompany images. A file with any other unsupported suffix, such as a camera's raw file, may be an image.
_SIDECAR_SUFFIXES = {*tables.SUFFIXES, ".md", ".json", ".xml", ".xmp", ".yaml", ".yml", ".html"}
_SIDECAR_SUFFIXES |= {".db", ".ini", ".log", ".py", ".ipynb", ".aae"}
_SIDECAR_NAMES = ("README", "LICENSE", "DICOMDIR")
_SYSTEM_DIRECTORY_NAMES = {"__MACOSX", "@eaDir", "@Recycle", "#recycle", "#snapshot", "$RECYCLE.BIN"}
IMAGE_DIRECTORY_NAME = re.compile(r"(jpeg)?(image|img)s?|data", re.IGNORECASE)
_MASK_DIRECTORY_NAME = re.compile(r"(mask|seg|segmentation|annotation|label|gt|ground.?truth)s?", re.IGNORECASE)
_MASK_SUBSTRINGS = ("mask", "seg", "gt")
_MASK_STEM = re.compile(r"(.+?)[ _.-](mask|seg|segmentation|gt)s?([ _-]?\d+)?", re.IGNORECASE)

_CHECKED_PATH_COUNT = 50  # the approximate number of a table's paths that are tested for existence
_LABEL_STUDIO_URL_PREFIX = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/\?d=|(?=upload/))")
_LABEL_STUDIO_UPLOAD_PREFIX = re.compile(r"upload/\d+/[0-9a-f]{8}-")
_AUGMENTED_FILE_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9a-zA-Z]{8,}\.\w+$")  # Roboflow's NAME_jpg.rf.HASH.jpg


@dataclass(frozen=True)
class Listing:
    """The files under `root`, in DomainBed's order: a directory's files, then its subdirectories, each sorted.

    Attributes:
        image_names: The file names of the images, for each directory that has any.
        table_names: The file names of the tables, for each directory that has any.
        ignored_counts: The number of other entries, by kind.
    """

    root: Path
    image_names: dict[DirectoryParts, list[str]] = field(default_factory=dict)
    table_names: dict[DirectoryParts, list[str]] = field(default_factory=dict)
    ignored_counts: Counter[str] = field(default_factory=Counter)

    def iterate_paths(self) -> Iterator[Path]:
        """Yield each image's path."""
        for directory, file_names in self.image_names.items():
            yield from map(self.root.joinpath(*directory).joinpath, file_names)

    def with_ignored(self, kind: str, count: int) -> Listing:
        """Return a copy that has `count` more ignored entries of `kind`."""
        return replace(self, ignored_counts=self.ignored_counts + Counter({kind: count}))

    def describe_ignored(self) -> list[str]:
        """Return a list with a note that counts the ignored entries, or an empty list if there are none."""
        if not self.ignored_counts:
            return []
        counts = ", ".join(f"{count} {kind}" for kind, count in self.ignored_counts.most_common())
        return [f"Ignored {self.ignored_counts.total()} entries that are not samples: {counts}."]


def is_image(path: Path) -> bool:
    """Return whether `path` has an image suffix, or the content of a DICOM image."""
    return path.suffix.lower() in IMAGE_SUFFIXES or (is_possible_image(path) and is_dicom_image(path))


def is_possible_image(path: Path) -> bool:
    """Return whether `path` is anything but a known sidecar file."""
    return path.suffix.lower() not in _SIDECAR_SUFFIXES and path.name.upper() not in _SIDECAR_NAMES


def list_directory(root: Path, is_sample: Callable[[Path], bool] = is_image) -> Listing:
    """List `root` recursively, following symlinks. `is_sample` classifies the files that have no image suffix."""
    listing = Listing(root)
    _add_directory(listing, (), is_sample, ancestor_inodes=frozenset())
    return listing


def _add_directory(
    listing: Listing,
    directory: DirectoryParts,
    is_sample: Callable[[Path], bool],
    ancestor_inodes: frozenset[tuple[int, int]],
) -> None:
    """Add `directory` and its descendants to `listing`. `ancestor_inodes` detects symlink cycles."""
    path = os.path.join(listing.root, *directory)  # noqa: PTH118 - a `Path` per directory would double the time
    stat_result = os.stat(path)  # noqa: PTH116
    inode = (stat_result.st_dev, stat_result.st_ino)
    if inode in ancestor_inodes and stat_result.st_ino != 0:  # 0 means that the file system has no inode numbers
        listing.ignored_counts["looping link"] += 1
        return
    file_names: list[str] = []
    subdirectory_names: list[str] = []
    with os.scandir(path) as entries:
        for entry in entries:
            if entry.is_dir():
                subdirectory_names.append(entry.name)
            else:
                file_names.append(entry.name)
    if not file_names and not subdirectory_names:
        listing.ignored_counts["empty directory"] += 1
    _add_files(listing, directory, file_names, is_sample)
    has_image_directory = any(map(IMAGE_DIRECTORY_NAME.fullmatch, subdirectory_names))
    for name in sorted(subdirectory_names):
        if name.startswith(".") or name in _SYSTEM_DIRECTORY_NAMES:
            listing.ignored_counts["hidden"] += 1
        elif has_image_directory and _MASK_DIRECTORY_NAME.fullmatch(name):
            listing.ignored_counts["directory of masks or annotations"] += 1
        else:
            _add_directory(listing, (*directory, name), is_sample, ancestor_inodes | {inode})


def _add_files(
    listing: Listing, directory: DirectoryParts, file_names: list[str], is_sample: Callable[[Path], bool]
) -> None:
    """Classify each of the `file_names` in `directory` as an image, a table or ignored, and add it to `listing`."""
    # Fast path: in most directories, every file has a lowercase image suffix.
    image_names = [name for name in file_names if name.endswith(_IMAGE_SUFFIXES) and name[0] != "."]
    if len(image_names) < len(file_names):
        for name in sorted(set(file_names).difference(image_names)):
            if name.startswith("."):
                listing.ignored_counts["hidden"] += 1
            elif name.lower().endswith(_IMAGE_SUFFIXES) or is_sample(listing.root.joinpath(*directory, name)):
                image_names.append(name)
            elif name.lower().endswith(tables.SUFFIXES):
                listing.table_names.setdefault(directory, []).append(name)
            else:
                listing.ignored_counts[Path(name).suffix.lower() or "no suffix"] += 1
    if mask_names := _find_masks(image_names):
        listing.ignored_counts["mask"] += len(mask_names)
        image_names = [name for name in image_names if name not in mask_names]
    if image_names:
        listing.image_names[directory] = sorted(image_names)


def _find_masks(file_names: list[str]) -> set[str]:
    """Return the files that are named as the mask of another file, such as x_mask.png for x.jpg."""
    # A substring search over all names avoids a regex match per file in a directory without masks.
    joined_names = "/".join(file_names).lower()
    if not any(substring in joined_names for substring in _MASK_SUBSTRINGS):
        return set()
    stem_by_name = {name: name.rpartition(".")[0] for name in file_names}
    stems = set(stem_by_name.values())
    return {name for name, stem in stem_by_name.items() if (match := _MASK_STEM.fullmatch(stem)) and match[1] in stems}


def find_source_names(paths: Sequence[str]) -> list[str]:
    """Return the source image's name for each path of an augmented copy, and an empty string for any other path."""
    matches = (_AUGMENTED_FILE_NAME.search(path) if ".rf." in path else None for path in paths)
    return [match[1] if match else "" for match in matches]


def list_path_candidates(cell: str) -> list[str]:
    """List the paths that `cell`, a path or a Label Studio URL, may refer to. The most specific comes first."""
    path = cell.replace("\\", "/")
    url_prefix = _LABEL_STUDIO_URL_PREFIX.match(path)
    if not url_prefix:
        return [path]
    path = unquote(path[url_prefix.end() :])
    return [path, _LABEL_STUDIO_UPLOAD_PREFIX.sub("", path)]


def locate_images(cells: Sequence[str], base_directory: Path, search_root: Path | Listing | None) -> list[Path | None]:
    """Return the absolute path that each cell refers to, or None for an empty cell.

    Cells are relative to `base_directory`. If most of those paths do not exist, each cell is matched against the
    trailing path components of the images under `search_root`, with or without the file suffix.
    """
    paths = [
        (base_directory / Path(cell.replace("\\", "/")).expanduser()).absolute() if cell else None for cell in cells
    ]
    stride = max(1, len(paths) // _CHECKED_PATH_COUNT)
    checked_paths = [path for path in paths[::stride] if path]
    if search_root is None or 2 * sum(map(os.path.isfile, checked_paths)) >= len(checked_paths):
        return paths
    listing = search_root if isinstance(search_root, Listing) else list_directory(search_root.absolute())
    matched_paths = _search_listing(cells, listing)
    return [matched_path or path for matched_path, path in zip(matched_paths, paths, strict=True)]


def _search_listing(cells: Sequence[str], listing: Listing) -> list[Path | None]:
    """Return the image that matches each cell, or None if there is no match.

    Of several matches, choose the one whose base directory matches the most cells. Raise if there is a tie.
    """
    paths_by_name = defaultdict(list)
    for path in listing.iterate_paths():
        for name in {path.name, path.stem}:
            paths_by_name[name].append(path)
    matches_by_cell = [_match_trailing_parts(cell, paths_by_name) for cell in cells]
    cell_counts = Counter(base_parts for matches in matches_by_cell for base_parts in matches)
    matched_paths: list[Path | None] = []
    for cell, matches in zip(cells, matches_by_cell, strict=True):
        max_count = max((cell_counts[base_parts] for base_parts in matches), default=0)
        candidates = [
            path for base_parts, paths in matches.items() if cell_counts[base_parts] == max_count for path in paths
        ]
        if len(candidates) > 1:
            has_same_parent = candidates[0].parent == candidates[1].parent
            hint = "Add the suffix" if has_same_parent else "Name the directory with `image_directory=`"
            raise ShiftzooError(f"{cell!r} could be {candidates[0]} or {candidates[1]}. {hint}, or give full paths.")
        matched_paths.append(candidates[0] if candidates else None)
    return matched_paths


def _match_trailing_parts(cell: str, paths_by_name: Mapping[str, list[Path]]) -> dict[tuple[str, ...], list[Path]]:
    """Return the paths that end with `cell`, grouped by the base directory that `cell` would be relative to."""
    paths_by_base = defaultdict(list)
    for candidate in list_path_candidates(cell):
        parts = [part for part in candidate.split("/") if part != "."]
        *directory_names, name = parts or [""]
        for path in paths_by_name.get(name, []):
            base_depth = len(path.parts) - 1 - len(directory_names)
            if base_depth >= 0 and list(path.parts[base_depth:-1]) == directory_names:
                paths_by_base[path.parts[:base_depth]].append(path)
        if paths_by_base:
            break
    return paths_by_base
