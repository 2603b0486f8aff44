"""Read a features directory, which holds samples.csv and one .npy matrix per model.

A directory that `extract` wrote also has a manifest with checksums, and a file of sample fingerprints.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors_numpy

from shiftzoo.data.dataset import Dataset
from shiftzoo.data.inputs import Inputs, SampleFingerprints
from shiftzoo.data.names import encode_values, normalize_name
from shiftzoo.readers.tables import RequiredRoles, Table, read_table
from shiftzoo.runtime import limits
from shiftzoo.runtime.cache import KEY_BYTES, ShardStore, compute_digest, open_cache_entry
from shiftzoo.runtime.errors import ShiftzooError, summarize_error
from shiftzoo.runtime.files import compute_json_digest, read_manifest, unescape_cell

SAMPLES_FILE_NAME = "samples.csv"
_FINGERPRINTS_FILE_NAME = "identities.safetensors"
_CHECKSUM_ROW_COUNT = 256  # the approximate number of rows that a matrix's checksum covers
_SCATTER_ROW_COUNT = 4096  # the approximate number of rows from which the between-directory scatter is estimated
_MIN_SCATTER_RATIO = 1.02


def is_features_directory(path: Path) -> bool:
    """Return whether `path` is a directory with samples.csv and a matrix, or with the manifest of an extraction."""
    if not path.is_dir():
        return False
    has_matrix_and_samples = any(path.glob("*.npy")) and (path / SAMPLES_FILE_NAME).exists()
    return has_matrix_and_samples or bool(read_manifest(path, "features"))


def read_features_directory(
    directory: Path, required_roles: RequiredRoles, column_by_role: Mapping[str, str], encoding: str | None
) -> tuple[Inputs, Table]:
    """Memory-map the matrices in `directory` and read its samples.csv. Raise if their row orders differ."""
    manifest = read_manifest(directory, "features") or {}
    if manifest and not manifest.get("complete"):
        raise ShiftzooError(f"{directory} is an unfinished extraction. Run the same `shiftzoo extract` again.")
    table = read_table(directory / SAMPLES_FILE_NAME, [("id",), *required_roles], column_by_role, encoding)
    if manifest:
        unescaped_cells = {role: [unescape_cell(cell) for cell in cells] for role, cells in table.cells.items()}
        table = replace(table, cells=unescaped_cells)
    matrix_paths = sorted(directory.glob("[!.]*.npy"))
    features = {path.stem: _open_matrix(path, row_count=len(table.row_locations)) for path in matrix_paths}
    has_original_matrix = any(
        name in features and compute_matrix_checksum(features[name]) == checksum
        for name, checksum in manifest.get("marks", {}).items()
    )
    names = table.get_strings("id")
    if "order" in manifest:
        is_reordered = has_original_matrix and _is_reordered(table, manifest["order"])
    else:
        is_reordered = bool(manifest) and _is_reordered_in_format_1(names, features)
    if is_reordered:
        raise ShiftzooError(
            f"The rows of {directory / SAMPLES_FILE_NAME} are no longer in the order of the matrices. "
            "Undo the sorting, or run "
            "the same `shiftzoo extract` again."
        )
    fingerprints = read_fingerprints(directory) if has_original_matrix else None
    inputs = Inputs(
        names, "features", features=features, manifest=manifest, fingerprints=fingerprints, origin=str(directory)
    )
    return inputs, table


def require_feature_matrix(matrix: np.ndarray, origin: str, row_count: int) -> None:
    """Raise unless `matrix` is numeric, with shape (row_count, feature_count). `origin` names it in messages."""
    if matrix.ndim != 2 or matrix.dtype.kind not in "fiub" or matrix.shape[1] == 0:
        raise ShiftzooError(f"{origin} holds {matrix.dtype} of shape {matrix.shape}. Give numbers, rows × columns.")
    if len(matrix) != row_count:
        raise ShiftzooError(
            f"{origin} has {len(matrix):,} rows, but there are {row_count:,} samples. Give one row each."
        )
    limits.require_within_limit(
        f"The width of {origin}", matrix.shape[1], limits.MAX_WIDTH, "Pool or project it first."
    )


def _open_matrix(path: Path, row_count: int) -> np.ndarray:
    """Memory-map and validate the .npy file `path`."""
    try:
        matrix = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        raise ShiftzooError(f"{path} is not a whole array of numbers: {summarize_error(error)}") from error
    require_feature_matrix(matrix, str(path), row_count)
    return matrix


# Row order


def compute_order_checksums(cells: Iterable[str]) -> list[str]:
    """Compute a column's order-dependent and order-independent checksums, which detect a sorted samples.csv."""
    # A spreadsheet program that sorts the file may also rewrite 007 as 7.
    normalized_cells = [normalize_name(cell).lstrip("0") for cell in cells]
    return [compute_json_digest(normalized_cells), compute_json_digest(sorted(normalized_cells))]


def compute_matrix_checksum(matrix: np.ndarray) -> str:
    """Compute a checksum of the shape and of evenly spaced rows, which detects a permutation of the rows."""
    stride = max(1, len(matrix) // _CHECKSUM_ROW_COUNT)
    sampled_rows = np.asarray(matrix[::stride])
    return compute_digest(sampled_rows.tobytes() + str(matrix.shape).encode()).hex()


def _is_reordered(table: Table, stored_checksums: Mapping[str, list[str]]) -> bool:
    """Return whether the ids have changed and some column is a permutation of the one that `extract` wrote."""
    checksums = {
        role: compute_order_checksums(table.get_strings(role)) for role in stored_checksums if role in table.cells
    }
    has_permuted_column = any(
        ordered_checksum != stored_checksums[role][0] and unordered_checksum == stored_checksums[role][1]
        for role, (ordered_checksum, unordered_checksum) in checksums.items()
    )
    return checksums["id"] != stored_checksums["id"] and has_permuted_column


def _is_reordered_in_format_1(names: list[str], features: Mapping[str, np.ndarray]) -> bool:
    """Return whether the rows of a format 1 samples.csv, whose ids are `names`, were reordered.

    Format 1 has no checksums, but it lists an image directory's files in traversal order. Features cluster by
    directory, so the table was reordered if traversal order separates the directories better than the table's order.
    """
    traversal_order = sorted(range(len(names)), key=lambda index: (names[index].split("/")[:-1], names[index]))
    if not features or traversal_order == sorted(traversal_order):
        return False
    directory_codes = encode_values(name.rpartition("/")[0] for name in names)
    matrix = next(iter(features.values()))
    stride = max(1, len(matrix) // _SCATTER_ROW_COUNT)
    sampled_rows = np.asarray(matrix[::stride], np.float32)
    traversal_scatter = _compute_between_group_scatter(sampled_rows, directory_codes[traversal_order][::stride])
    table_scatter = _compute_between_group_scatter(sampled_rows, directory_codes[::stride])
    return traversal_scatter > _MIN_SCATTER_RATIO * table_scatter


def _compute_between_group_scatter(features: np.ndarray, group_codes: np.ndarray) -> float:
    """Compute the between-group sum of squares of `features`, which has shape (row_count, feature_count)."""
    group_sums = np.zeros((group_codes.max() + 1, features.shape[1]))
    np.add.at(group_sums, group_codes, features - features.mean(0))
    group_sizes = np.bincount(group_codes).clip(min=1)
    return float(np.square(group_sums).sum(1) @ (1 / group_sizes))


# Sample fingerprints


def write_fingerprints(directory: Path, data: Dataset) -> None:
    """Write each row's content digest, and the digests of the near-duplicate pairs, to `directory`.

    Thumbnail signatures are viewable, so they go to the local cache instead.
    """
    assert data.fingerprints is not None
    fingerprints = data.fingerprints.take(data.row_ids)
    tensors = {"digests": fingerprints.digests}
    if fingerprints.thumbnail_signatures is not None:
        digest_by_content = np.zeros((data.content_ids.max() + 1, KEY_BYTES), np.uint8)
        digest_by_content[data.content_ids] = fingerprints.digests
        is_pair_present = np.isin(data.near_duplicate_pairs, data.content_ids).all(1)
        tensors["near_duplicates"] = digest_by_content[data.near_duplicate_pairs[is_pair_present]]
        _cache_signatures(fingerprints)
    (directory / _FINGERPRINTS_FILE_NAME).write_bytes(safetensors_numpy.save(tensors))


def read_fingerprints(directory: Path) -> SampleFingerprints | None:
    """Read the fingerprints in `directory`, or return None if it has none.

    The thumbnail signatures, which detect near duplicates in other data, come from the local cache if it has all of
    them. Format 2 stores them in the file.
    """
    path = directory / _FINGERPRINTS_FILE_NAME
    if not path.exists():
        return None
    try:
        tensors = safetensors_numpy.load_file(path)
        fingerprints = SampleFingerprints(
            digests=tensors["digests"],
            thumbnail_signatures=tensors.get("sketches"),
            near_duplicates=tensors.get("near_duplicates"),
        )
    except (SafetensorError, KeyError) as error:
        raise ShiftzooError(f"{path} is damaged. Run the same `shiftzoo extract` again.") from error
    if fingerprints.near_duplicates is None:
        return fingerprints
    cache = _open_signature_cache()
    keys = fingerprints.list_digests()
    if not cache.contains_keys(keys).all():
        return fingerprints
    return replace(fingerprints, thumbnail_signatures=cache.get(keys))


def _cache_signatures(fingerprints: SampleFingerprints) -> None:
    """Add the thumbnail signatures that the cache lacks. A failed write is ignored, since they are optional."""
    cache = _open_signature_cache()
    is_cached = cache.contains_keys(fingerprints.list_digests())
    uncached = fingerprints.take(np.flatnonzero(~is_cached))
    if uncached.thumbnail_signatures is not None and len(uncached.thumbnail_signatures):
        with contextlib.suppress(OSError):
            cache.put(uncached.list_digests(), uncached.thumbnail_signatures)


def _open_signature_cache() -> ShardStore:
    """Open the cache of thumbnail signatures, which is keyed by content digest."""
    return ShardStore(open_cache_entry(compute_json_digest("sketches"), "sketches of extracted images"))
