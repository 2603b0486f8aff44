"""Atomic writes, JSON and CSV serialization, and output directories that never overwrite a user's files."""

import csv
import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from shiftzoo.runtime.errors import ShiftzooError

PathLike = str | os.PathLike[str]

FORMAT_VERSIONS = {"run": 3, "features": 3, "profile": 1, "benchmark": 1, "demo": 1}

_MANIFEST_FILE_NAME = "manifest.json"
_LOCK_FILE_NAME = ".shiftzoo-lock"
_TEMPORARY_PREFIX = ".shiftzoo-partial-"
# A directory that contains only files with these prefixes counts as empty.
_IGNORED_PREFIXES = (_TEMPORARY_PREFIX, _LOCK_FILE_NAME, ".filelock-", ".DS_Store", "Thumbs.db", "desktop.ini")

# Leading apostrophes are part of the pattern, so that escaping is reversible.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?")


def get_cache_directory() -> Path:
    """Return the cache directory: SHIFTZOO_CACHE if that is set, and else the platform's user cache directory."""
    directory = os.environ.get("SHIFTZOO_CACHE") or platformdirs.user_cache_dir("shiftzoo")
    return Path(directory).expanduser()


def compute_json_digest(value: object) -> str:
    """Hash `value` as JSON with sorted keys, to 32 hexadecimal digits. Other types are converted to strings."""
    serialized = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(serialized.encode()).hexdigest()[:32]


def _generate_temporary_name() -> str:
    """Generate a unique name for a temporary file or directory."""
    return _TEMPORARY_PREFIX + uuid.uuid4().hex


def _replace_durably(source: Path, target: Path) -> None:
    """Flush `source` to disk, then rename it to `target`."""
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    source.replace(target)


@contextmanager
def add_path_to_os_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError with `path` as its file name, if it has no file name or only a temporary one."""
    try:
        yield
    except OSError as error:
        has_final_name = bool(error.filename) and _TEMPORARY_PREFIX not in str(error.filename)
        if error.errno is None or has_final_name:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(_generate_temporary_name())
    try:
        with add_path_to_os_errors(path):
            yield temporary_path
            _replace_durably(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` atomically, as strict JSON: NaN and infinity raise ValueError."""
    with write_atomically(path) as temporary_path:
        serialized = json.dumps(value, indent=1, allow_nan=False)
        temporary_path.write_text(serialized + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any] | None:
    """Read the JSON object in `path`, or return None if the file is missing or contains anything else."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError, NotADirectoryError, ValueError:
        return None
    return value if isinstance(value, dict) else None


def read_manifest(directory: Path, kind: str) -> dict[str, Any] | None:
    """Read the manifest of `directory`, or return None if it is not a shiftzoo output of this `kind`.

    `kind` is a key of `FORMAT_VERSIONS`. An unsupported format version raises ShiftzooError.
    """
    manifest = read_json(directory / _MANIFEST_FILE_NAME)
    if manifest is None or manifest.get("shiftzoo") != kind:
        return None
    version = manifest.get("format")
    latest_version = FORMAT_VERSIONS[kind]
    if version not in range(1, latest_version + 1):
        raise ShiftzooError(
            f"{directory} has {kind} format {version}, and this shiftzoo reads up to {latest_version}. "
            "Upgrade shiftzoo."
        )
    return manifest


def require_writable(directory: Path, hint: str = "Choose another `out=`.") -> None:
    """Raise ShiftzooError, ending with `hint`, unless `directory` can be created and written to.

    Nothing is left on disk, so this can run before a long computation.
    """
    absolute_path = directory.absolute()
    nearest_existing_path = next(path for path in (absolute_path, *absolute_path.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest_existing_path).close()
    except OSError as error:
        raise ShiftzooError(f"Cannot write to {directory}: {error.strerror}. {hint}") from error


def require_replaceable_file(path: Path, is_unmodified_output: Callable[[Path], bool]) -> None:
    """Raise ShiftzooError unless `path` is writable and is absent, empty, or an unmodified output of shiftzoo."""
    require_writable(path.parent)
    if not path.exists():
        return
    is_replaceable = path.is_file() and (path.stat().st_size == 0 or is_unmodified_output(path))
    if not is_replaceable:
        raise ShiftzooError(
            f"{path} exists, and shiftzoo did not write it, or it has changed since. Move it, or choose another `out=`."
        )


class OutputDirectory:
    """An output directory that is new, empty, or an earlier output of the same `kind`, a key of `FORMAT_VERSIONS`.

    Its manifest lists the files that shiftzoo manages. Any other file is never replaced or deleted.
    """

    def __init__(self, path: PathLike, kind: str) -> None:
        self.path = Path(path).expanduser()
        self.kind = kind
        # Deleting the lock file would race with other writers on NFS.
        self._file_lock = FileLock(self.path / _LOCK_FILE_NAME, preserve_lock_file=True)
        self.previous_manifest = self._read_existing_manifest()
        require_writable(self.path)

    @property
    def is_complete(self) -> bool:
        """Whether the directory holds a finished earlier output."""
        return bool(self.previous_manifest.get("complete"))

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Acquire the directory's reentrant write lock, and reload the manifest, which another writer may change."""
        self.path.mkdir(parents=True, exist_ok=True)
        with self._file_lock:
            self.previous_manifest = self._read_existing_manifest()
            yield

    @contextmanager
    def publish(
        self, manifest: dict[str, Any], retained_files: tuple[str, ...] = (), has_dependent_files: bool = False
    ) -> Iterator[Path]:
        """Yield a staging directory. If the block succeeds, move its files in, and write the manifest last.

        Args:
            manifest: The content of the new manifest.
            retained_files: The files of the earlier output that remain. Its other files are replaced or deleted.
            has_dependent_files: Whether a mix of old and new files is invalid. If so, the output is marked
                as incomplete while the files move.
        """
        with self.lock():
            if not self.previous_manifest:
                # Claim the directory, so that a killed process can restart with the same path.
                self._write_manifest({"complete": False})
            self._delete_temporary_files()
            staging_directory = self.path / _generate_temporary_name()
            staging_directory.mkdir()
            try:
                with add_path_to_os_errors(self.path):
                    yield staging_directory
                staged_names = _list_relative_paths(staging_directory)
                self._move_staged_files(staging_directory, staged_names, mark_incomplete=has_dependent_files)
                current_names = [*staged_names, *retained_files]
                self._write_manifest({**manifest, "complete": True, "files": current_names})
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
            self._delete_obsolete_files(current_names)

    def _read_existing_manifest(self) -> dict[str, Any]:
        """Read the manifest, which is empty for a new directory. Raise ShiftzooError if the path has another use."""
        # List the files before reading the manifest: a concurrent writer creates its manifest before any other file.
        has_content = any(not entry.name.startswith(_IGNORED_PREFIXES) for entry in self.path.glob("*"))
        manifest = read_manifest(self.path, self.kind) or {}
        if (has_content or self.path.is_file()) and not manifest:
            raise ShiftzooError(f"{self.path} is not empty and is not a shiftzoo {self.kind}. Choose another `out=`.")
        return manifest

    def _write_manifest(self, content: dict[str, Any]) -> None:
        """Write `content` as the manifest, with the kind of output and its format version."""
        header = {"shiftzoo": self.kind, "format": FORMAT_VERSIONS[self.kind]}
        write_json(self.path / _MANIFEST_FILE_NAME, header | content)

    def _get_managed_names(self) -> set[str]:
        """Return the relative paths of the files that the earlier manifest lists."""
        return set(self.previous_manifest.get("files", []))

    def _delete_temporary_files(self) -> None:
        """Delete the temporary files and staging directories that a killed process left."""
        for path in self.path.glob(_TEMPORARY_PREFIX + "*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def _move_staged_files(self, staging_directory: Path, staged_names: list[str], mark_incomplete: bool) -> None:
        """Move the staged files into the output directory, unless one would overwrite an unmanaged file."""
        managed_names = self._get_managed_names()
        for name in staged_names:
            if name not in managed_names and (self.path / name).exists():
                raise ShiftzooError(f"{self.path / name} is not shiftzoo's own. Move it, or choose another `out=`.")

        # List the new files in the manifest before they appear, or after a kill they would be treated as a user's.
        interim_manifest = {
            "complete": False,
            **self.previous_manifest,
            "files": sorted({*managed_names, *staged_names}),
        }
        if mark_incomplete:
            interim_manifest["complete"] = False
        self._write_manifest(interim_manifest)

        for name in staged_names:
            target = self.path / name
            target.parent.mkdir(parents=True, exist_ok=True)
            _replace_durably(staging_directory / name, target)

    def _delete_obsolete_files(self, current_names: list[str]) -> None:
        """Delete the earlier output's files that are not in `current_names`."""
        for name in self._get_managed_names() - set(current_names):
            path = self.path / name
            # An edited manifest could list a path outside the directory.
            if path.resolve().is_relative_to(self.path.resolve()):
                path.unlink(missing_ok=True)


def _list_relative_paths(directory: Path) -> list[str]:
    """List all files under `directory` as sorted, relative POSIX paths."""
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())


def escape_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula (CSV injection)."""
    if _FORMULA_PATTERN.match(text) and not _NUMBER_PATTERN.fullmatch(text):
        return "'" + text
    return text


def unescape_cell(text: str) -> str:
    """Invert `escape_cell`."""
    if text.startswith("'") and _FORMULA_PATTERN.match(text):
        return text[1:]
    return text


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Encode `rows` as UTF-8 CSV, with formulas escaped and undecodable characters as backslash escapes."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in rows:
        writer.writerow([escape_cell(cell) if isinstance(cell, str) else cell for cell in row])
    return buffer.getvalue().encode(errors="backslashreplace")
