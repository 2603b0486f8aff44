"""The on-disk cache: its entries, checksummed JSON values, and a sharded store of array rows."""

import contextlib
import functools
import hashlib
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors import numpy as safe_numpy

from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import compute_json_digest, get_cache_directory, read_json, write_atomically, write_json
from shiftzoo.runtime.progress import log

KEY_BYTES = 16

_METADATA_FILE_NAME = "about.json"
_DESCRIPTION_KEY = "holds"
_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{32}")
_SECONDS_PER_DAY = 86_400
_MAX_LOADED_SHARDS = 128


def compute_digest(content: bytes) -> bytes:
    """Compute the SHA-256 digest of `content`, truncated to `KEY_BYTES` bytes."""
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def compute_source_digest(package_directory: Path) -> str:
    """Hash the source files of a package, for the keys of cache entries that any code change could invalidate."""
    source_paths = sorted(package_directory.rglob("*.py"))
    source = b"".join(path.read_bytes() for path in source_paths)
    return hashlib.sha256(source).hexdigest()


@dataclass(frozen=True)
class CacheEntry:
    """One subdirectory of the cache, which is the unit of listing and pruning."""

    directory: Path
    description: str  # a description of the content, for display
    size_bytes: int  # in bytes
    idle_days: float  # since the entry was last opened

    def delete(self) -> None:
        """Delete the entry's directory and all its files."""
        shutil.rmtree(self.directory)


def open_cache_entry(key: str, description: str) -> Path:
    """Return the directory of the cache entry `key`, and record its `description` and the access time."""
    directory = get_cache_directory() / key
    with contextlib.suppress(OSError):  # a read-only cache still serves its existing entries
        write_json(directory / _METADATA_FILE_NAME, {_DESCRIPTION_KEY: description})
    return directory


def list_cache_entries(older_than_days: float = 0, matching: str = "") -> list[CacheEntry]:
    """List the entries idle for at least `older_than_days` whose description contains `matching`, largest first."""
    entries = []
    for directory in get_cache_directory().glob("*"):
        entry = _read_entry(directory)
        if entry is not None and max(entry.idle_days, 0) >= older_than_days and matching in entry.description:
            entries.append(entry)
    return sorted(entries, key=lambda entry: -entry.size_bytes)


def _read_entry(directory: Path) -> CacheEntry | None:
    """Read the cache entry in `directory`, or return None if shiftzoo did not create it."""
    # SHIFTZOO_CACHE may name a directory that also contains unrelated files.
    if not _ENTRY_NAME_PATTERN.fullmatch(directory.name):
        return None
    metadata_path = directory / _METADATA_FILE_NAME
    metadata = read_json(metadata_path)
    if metadata is None or _DESCRIPTION_KEY not in metadata:
        return None
    size_bytes = sum(path.stat().st_size for path in directory.iterdir())
    idle_days = (time.time() - metadata_path.stat().st_mtime) / _SECONDS_PER_DAY
    return CacheEntry(directory, metadata[_DESCRIPTION_KEY], size_bytes, idle_days)


def write_cached_json(path: Path, value: Any) -> None:
    """Write `value` to `path` as JSON with a checksum. A failed write is ignored, since the cache is optional."""
    with contextlib.suppress(OSError):
        write_json(path, {"value": value, "check": compute_json_digest(value)})


def read_cached_json(path: Path) -> Any:
    """Read the cached JSON value in `path`, or return None if the file is missing or fails its checksum."""
    document = read_json(path) or {}
    value = document.get("value")
    return value if document.get("check") == compute_json_digest(value) else None


class ShardStore:
    """An append-only map from keys of `KEY_BYTES` bytes to array rows, stored as safetensors files (shards).

    Each shard is named after the digest of its content, so a corrupt shard can be detected and deleted.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._locations: dict[bytes, tuple[Path, int]] = {}  # each key's shard and row index
        self._corrupt_shards: set[Path] = set()
        self._verified_shards: set[Path] = set()
        self._load_shard = functools.lru_cache(maxsize=_MAX_LOADED_SHARDS)(self._read_shard)
        self._scan_shards()

    def contains_keys(self, keys: Sequence[bytes]) -> np.ndarray:
        """Return a mask of shape (len(keys),) that is true where the key has a row in an intact shard."""
        # A predictor may outlive a pruning of the cache, which deletes shards that were already verified.
        self._verified_shards -= {path for path in self._find_shards(keys) if not path.exists()}
        # After a rescan, the keys of a corrupt shard may resolve to another shard, which needs verifying too.
        while unverified_shards := self._find_shards(keys) - self._verified_shards:
            self._verify_shards(unverified_shards)
        return np.array([key in self._locations for key in keys], dtype=bool)

    def get(self, keys: Sequence[bytes]) -> np.ndarray:
        """Read the rows of `keys`, which must all be present, into an array of shape (len(keys), width)."""
        index_pairs_by_shard: dict[Path, list[tuple[int, int]]] = defaultdict(list)
        for key_index, key in enumerate(keys):
            path, row_index = self._locations[key]
            index_pairs_by_shard[path].append((key_index, row_index))
        rows = np.empty((0, 0))
        for path, index_pairs in index_pairs_by_shard.items():
            values = self._load_shard(path)
            if values is None:
                raise ShiftzooError(f"{path} was pruned or damaged while this ran. Run the command again.")
            if not rows.size:  # the first shard determines the width and the dtype
                rows = np.empty((len(keys), values.shape[1]), values.dtype)
            key_indices, row_indices = np.array(index_pairs).T
            rows[key_indices] = values[row_indices]
        return rows

    def put(self, keys: Sequence[bytes], values: np.ndarray) -> None:
        """Write `values`, of shape (len(keys), width), as a new shard."""
        packed_keys = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)
        content = safe_numpy.save({"keys": packed_keys, "values": np.ascontiguousarray(values)})
        path = self.directory / f"{compute_digest(content).hex()}.safetensors"
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
        self._register_keys(path, packed_keys)
        self._verified_shards.add(path)
        self._corrupt_shards.discard(path)

    def _scan_shards(self) -> None:
        """Rebuild the key locations from the shards on disk, without reading their values."""
        self._locations = {}
        shard_paths = set(self.directory.glob("*.safetensors")) - self._corrupt_shards
        for path in sorted(shard_paths):
            try:
                with safe_open(path, "numpy") as shard:
                    self._register_keys(path, shard.get_tensor("keys"))
            except SafetensorError, OSError, ValueError:
                self._discard_shard(path)

    def _register_keys(self, path: Path, packed_keys: np.ndarray) -> None:
        """Record that the shard `path` stores `packed_keys`, of shape (row_count, KEY_BYTES)."""
        for row_index, key in enumerate(packed_keys.reshape(-1, KEY_BYTES)):
            self._locations[key.tobytes()] = (path, row_index)

    def _find_shards(self, keys: Sequence[bytes]) -> set[Path]:
        """Return the paths of the shards that store any of `keys`."""
        return {self._locations[key][0] for key in keys if key in self._locations}

    def _verify_shards(self, paths: set[Path]) -> None:
        """Check the digests of the shards `paths`, and discard those that are corrupt or missing."""
        corrupt_paths = {path for path in paths if self._load_shard(path) is None}
        self._verified_shards |= paths - corrupt_paths
        if not corrupt_paths:
            return
        for path in corrupt_paths:
            self._discard_shard(path)
        self._load_shard.cache_clear()
        self._scan_shards()

    def _discard_shard(self, path: Path) -> None:
        """Exclude a shard from later scans, and delete it if the cache is writable."""
        log.warning(f"The cache shard {path.name} is damaged or gone; its rows will be computed again.")
        self._corrupt_shards.add(path)
        with contextlib.suppress(OSError):
            path.unlink()

    def _read_shard(self, path: Path) -> np.ndarray | None:
        """Read a shard's values, or return None if it is missing or its digest differs from its name."""
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            return None
        if compute_digest(content).hex() != path.stem:
            return None
        return safe_numpy.load(content)["values"]
