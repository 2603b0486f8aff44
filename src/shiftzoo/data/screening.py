"""Validation of inputs: skip unreadable rows, fingerprint the others, find their duplicates, and summarize the data."""

import contextlib
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np
import torch

from shiftzoo.data.dataset import Dataset
from shiftzoo.data.inputs import SampleFingerprints, split_into_chunks
from shiftzoo.data.names import compute_name_key, encode_values
from shiftzoo.data.near_duplicates import SIGNATURE_BYTES, compute_thumbnail_signature, find_near_duplicates
from shiftzoo.images.decoding import Item, NotASampleError, UnreadableError, read_stored_image
from shiftzoo.images.intensity import find_image_extremes, select_pixel_range
from shiftzoo.runtime.cache import (
    KEY_BYTES,
    ShardStore,
    compute_digest,
    open_cache_entry,
    read_cached_json,
    write_cached_json,
)
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import compute_json_digest
from shiftzoo.runtime.parallel import map_in_order
from shiftzoo.runtime.progress import log, track_progress
from shiftzoo.stats.sampling import find_first_indices
from shiftzoo.stats.scaling import MIN_EMBEDDING_WIDTH

ReadResult = bytes | UnreadableError

# Metadata records are cached as raw bytes. Increment the version when decoding or a record layout changes.
_METADATA_VERSION = 2
_TEXT_METADATA_DTYPE = np.dtype([("digest", "u1", KEY_BYTES)])
_IMAGE_METADATA_DTYPE = np.dtype(
    [
        ("digest", "u1", KEY_BYTES),
        ("thumbnail_signature", "u1", SIGNATURE_BYTES),
        ("aspect_ratio", "<f4"),  # the longer side divided by the shorter side
        ("is_truncated", "?"),
        ("is_high_bit_depth", "?"),  # if false, the fields below are zero
        ("is_float", "?"),
        ("min_intensity", "<f8"),
        ("max_intensity", "<f8"),
    ]
)
_DECODE_SIZE = 96  # the side length, in pixels, that suffices for a thumbnail signature

_ITEMS_PER_JOB = 64
# A file can change twice within one tick of a coarse file system clock, so results for a newer file are not cached.
_MIN_FILE_AGE_SECONDS = 2

_DISTINCTNESS_SAMPLE_SIZE = 64
_MAX_LOGGED_NOTE_COUNT = 20
_MAX_LOGGED_SKIP_COUNT = 5


@dataclass(frozen=True)
class DataSummary:
    """A description of a dataset, for results and reports. The field names are stored keys.

    Attributes:
        origin: The source of the data, such as its path.
        classes: The class names.
        domains: The domain names.
        counts: The row counts, of shape (domain_count, class_count).
        skipped: The name of each skipped input, with the reason.
        duplicates: The row names of each duplicate cluster that spans several domains or labels.
        notes: Warnings about the data.
        reading: How a directory or a table was interpreted.
    """

    origin: str
    classes: list[str]
    domains: list[str]
    counts: list[list[int]]
    skipped: list[tuple[str, str]]
    duplicates: list[list[str]]
    notes: list[str]
    reading: str = ""


def validate_and_fingerprint(data: Dataset, models: Iterable[str] = ()) -> Dataset:
    """Skip the unreadable rows of `data`, fingerprint the others, and find their exact and near duplicates.

    Stored features without fingerprints are identified by the feature vectors of the narrowest suitable model in
    `models`. If no model is suitable, `data` is returned unchanged.
    """
    if data.inputs.modality == "features":
        stored_fingerprints = data.inputs.fingerprints or _fingerprint_features(data, models)
        if stored_fingerprints is None:
            return data
        data = replace(data, fingerprints=stored_fingerprints)
    else:
        data = _fingerprint_items(data)
    assert data.fingerprints is not None
    fingerprints = data.fingerprints.take(data.row_ids)
    content_ids = encode_values(fingerprints.list_digests())
    index_pairs = _find_near_duplicate_rows(data, fingerprints, content_ids)
    return replace(data, content_ids=content_ids, near_duplicate_pairs=content_ids[index_pairs])


def _find_near_duplicate_rows(data: Dataset, fingerprints: SampleFingerprints, content_ids: np.ndarray) -> np.ndarray:
    """Find the near duplicates in `data`, as row positions of shape (pair_count, 2).

    `fingerprints` and `content_ids` have one entry per row of `data`.
    """
    if fingerprints.near_duplicates is not None:
        index_by_digest = {row_digest: index for index, row_digest in enumerate(fingerprints.list_digests())}
        paired_digests = fingerprints.near_duplicates.reshape(-1, KEY_BYTES)
        indices = [index_by_digest.get(row_digest.tobytes(), -1) for row_digest in paired_digests]
        pairs = np.array(indices, np.int64).reshape(-1, 2)
        has_both_rows = (pairs >= 0).all(1)
        return pairs[has_both_rows]
    if fingerprints.thumbnail_signatures is not None:
        distinct_indices = np.unique(find_first_indices(content_ids))
        return distinct_indices[find_near_duplicates_cached(fingerprints.thumbnail_signatures[distinct_indices])]
    if data.inputs.modality == "text":
        # Texts are near duplicates if they are equal after normalization.
        normalized_ids = encode_values(compute_name_key(str(data.inputs.items[row_id])) for row_id in data.row_ids)
        first_indices = find_first_indices(normalized_ids)
        pairs = np.stack([first_indices, np.arange(len(data))], 1)
        return pairs[content_ids[first_indices] != content_ids]
    return np.empty((0, 2), np.int64)


def find_near_duplicates_cached(signatures: np.ndarray, reference_count: int = 0) -> np.ndarray:
    """Call `find_near_duplicates`, and cache the result under its arguments and the source code of its module."""
    source_digest = compute_file_digest(Path(__file__).with_name("near_duplicates.py"))
    key = compute_json_digest([compute_digest(signatures.tobytes()).hex(), reference_count, source_digest.hex()])
    path = open_cache_entry(compute_json_digest("copies"), "copies among images") / f"{key}.json"
    pairs = read_cached_json(path)
    if pairs is None:
        pairs = find_near_duplicates(signatures, reference_count).tolist()
        write_cached_json(path, pairs)
    return np.array(pairs, np.int64).reshape(-1, 2)


def _fingerprint_items(data: Dataset) -> Dataset:
    """Read each image or text of `data`, skip the unreadable ones, and attach the fingerprints of the others."""
    inputs = data.inputs
    is_text = inputs.modality == "text"
    items = [inputs.items[row_id] for row_id in data.row_ids]
    read_metadata = _read_text_metadata if is_text else _read_image_metadata
    results = compute_with_file_cache(items, read_metadata, kind=f"{inputs.modality}s", version=_METADATA_VERSION)
    data = _drop_unreadable_rows(data, items, results)

    records = b"".join(result for result in results if isinstance(result, bytes))
    metadata = np.zeros(len(inputs), _TEXT_METADATA_DTYPE if is_text else _IMAGE_METADATA_DTYPE)
    metadata[data.row_ids] = np.frombuffer(records, metadata.dtype)
    if is_text:
        return replace(data, fingerprints=SampleFingerprints(metadata["digest"]))

    truncated_count = metadata["is_truncated"].sum()
    if truncated_count > 0:
        data = replace(data, notes=(*data.notes, f"Read {truncated_count:,} JPEG files that lack their last bytes."))
    fingerprints = SampleFingerprints(digests=metadata["digest"], thumbnail_signatures=metadata["thumbnail_signature"])
    return replace(data, fingerprints=fingerprints, image_metadata=metadata)


def _drop_unreadable_rows(data: Dataset, items: list[Item], results: list[ReadResult]) -> Dataset:
    """Drop the rows whose result is an error, and record them. Raise `ShiftzooError` if there are too many."""
    is_readable = np.array([isinstance(result, bytes) for result in results])
    is_ignored = np.array([isinstance(result, NotASampleError) for result in results])
    failed_indices = np.flatnonzero(~is_readable & ~is_ignored).tolist()
    sample_count = int((~is_ignored).sum())
    # Tolerate 10 failures or 10% of the samples, whichever is more, but never more than half.
    max_failure_count = min(sample_count / 2, max(10, sample_count / 10))
    if len(failed_indices) > max_failure_count or sample_count == 0:
        _raise_unreadable_error(data, items, results, failed_indices or [0])

    skipped = [(data.inputs.names[data.row_ids[index]], str(results[index])) for index in failed_indices]
    notes = list(data.notes)
    if is_ignored.any():
        notes.append(f"Ignored {is_ignored.sum():,} DICOM files that hold no image.")
    readable_data = data.filter_rows(is_readable).remove_unused_categories()
    return replace(readable_data, skipped=(*data.skipped, *skipped), notes=tuple(notes))


def _raise_unreadable_error(
    data: Dataset, items: list[Item], results: list[ReadResult], failed_indices: list[int]
) -> NoReturn:
    """Raise a `ShiftzooError` that counts the unreadable inputs and describes the first one."""
    index = failed_indices[0]
    item = items[index]
    name = item if isinstance(item, Path) else data.inputs.names[data.row_ids[index]]
    is_missing = isinstance(item, Path) and not os.path.lexists(item)
    if not is_missing:
        advice = "Repair or remove them"
    elif data.inputs.image_directory:
        advice = "Correct the table's paths"
    else:
        advice = "Correct the table's paths, or pass `image_directory=`"
    raise ShiftzooError(
        f"{len(failed_indices):,} of {len(data):,} inputs cannot be read, such as {name} ({results[index]!s}). "
        f"{advice}."
    )


def _read_text_metadata(item: Item) -> ReadResult:
    """Return a record of `_TEXT_METADATA_DTYPE` as bytes, or an error for a blank text."""
    text = str(item)
    if not text.strip():
        return UnreadableError("empty text")
    return compute_digest(text.encode(errors="replace"))


def _read_image_metadata(item: Item) -> ReadResult:
    """Decode an image, and return a record of `_IMAGE_METADATA_DTYPE` as bytes, or the decoding error."""
    metadata = np.zeros((), _IMAGE_METADATA_DTYPE)
    pixel_range = None
    try:
        decoded = read_stored_image(item, _DECODE_SIZE)
        pixels = decoded.pixels
        if isinstance(pixels, np.ndarray) and decoded.windowed is None:
            min_intensity, max_intensity = find_image_extremes(pixels)
            is_float = pixels.dtype.kind == "f"
            metadata["is_high_bit_depth"] = True
            metadata["is_float"] = is_float
            metadata["min_intensity"] = min_intensity
            metadata["max_intensity"] = max_intensity
            pixel_range = select_pixel_range(min_intensity, max_intensity, is_float)
        image = decoded.convert_to_srgb(pixel_range)
    except UnreadableError as error:
        return error

    if isinstance(item, Path | bytes):
        item_digest = _compute_encoded_digest(item)
    else:
        # An in-memory image is identified by its 8-bit rendering, and by any original values that rendering rounds.
        original_bytes = repr(pixels.dtype).encode() + pixels.tobytes() if isinstance(pixels, np.ndarray) else b""
        item_digest = compute_digest(repr(image.size).encode() + image.tobytes() + original_bytes)
    metadata["digest"] = np.frombuffer(item_digest, np.uint8)
    metadata["thumbnail_signature"] = np.frombuffer(compute_thumbnail_signature(image), np.uint8)
    metadata["is_truncated"] = decoded.is_truncated
    metadata["aspect_ratio"] = max(image.size) / min(image.size)
    return metadata.tobytes()


def compute_content_digest(item: Item) -> bytes:
    """Compute the digest that `validate_and_fingerprint` gives `item`, without decoding a file.

    The result is empty if `item` cannot be read.
    """
    if isinstance(item, Path | bytes):
        try:
            return _compute_encoded_digest(item)
        except OSError, ValueError:
            return b""
    result = _read_text_metadata(item) if isinstance(item, str) else _read_image_metadata(item)
    return result[:KEY_BYTES] if isinstance(result, bytes) else b""


def _compute_encoded_digest(item: Path | bytes) -> bytes:
    """Compute the digest of an encoded image, which is a file or its bytes."""
    return compute_digest(item) if isinstance(item, bytes) else compute_file_digest(item)


def compute_file_digest(path: Item) -> bytes:
    """Compute the SHA-256 digest of the file at `path`, truncated to `KEY_BYTES`."""
    with Path(str(path)).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:KEY_BYTES]


def _fingerprint_features(data: Dataset, models: Iterable[str]) -> SampleFingerprints | None:
    """Digest the feature vectors of the narrowest of `models` that can identify rows, or return None if none can."""
    features = data.inputs.features
    suitable_models = [name for name in models if can_identify_rows(features[name])]
    if not suitable_models:
        return None
    model = min(suitable_models, key=lambda name: features[name].shape[1])
    digests = np.zeros((len(data.inputs), KEY_BYTES), np.uint8)
    for row_ids in split_into_chunks(data.row_ids):
        vectors = np.asarray(features[model][row_ids])
        digest_bytes = b"".join(compute_digest(vector.tobytes()) for vector in vectors)
        digests[row_ids] = np.frombuffer(digest_bytes, np.uint8).reshape(-1, KEY_BYTES)
    return SampleFingerprints(digests, model=model)


def can_identify_rows(matrix: np.ndarray) -> bool:
    """Return whether equal rows of the feature `matrix` imply duplicate inputs.

    They do not if it has few columns, or if at most a quarter of a sample of its rows are distinct.
    """
    if matrix.shape[1] < MIN_EMBEDDING_WIDTH:
        return False
    stride = max(1, len(matrix) // _DISTINCTNESS_SAMPLE_SIZE)
    sample = matrix[::stride]
    distinct_count = len({row.tobytes() for row in sample})
    return 4 * distinct_count > len(sample)


def compute_with_file_cache(
    items: Sequence[Item], compute: Callable[[Item], ReadResult], kind: str, version: int = 0
) -> list[ReadResult]:
    """Apply `compute` to each of `items` on several threads, and cache the results for files.

    Args:
        items: The inputs. Only those that are paths are cached, keyed by path and file status.
        compute: A function that returns bytes of a fixed length, or an error. Errors are not cached.
        kind: A plural noun that names the cache entry and the progress bar, such as "images".
        version: The version of `compute`. Each version has a separate cache entry.
    """
    entry_key = compute_json_digest([kind, version] if version else kind)
    store = ShardStore(open_cache_entry(entry_key, f"what is known of {kind}"))
    keys = [_compute_file_status_key(item) for item in items]
    cached_indices = np.flatnonzero(store.contains_keys(keys)).tolist()
    cached_values = store.get([keys[index] for index in cached_indices])
    results: dict[int, ReadResult] = {
        index: value.tobytes() for index, value in zip(cached_indices, cached_values, strict=True)
    }

    def run_job(indices: np.ndarray) -> dict[int, ReadResult]:
        return {index: compute(items[index]) for index in indices.tolist()}

    missing_indices = np.setdiff1d(np.arange(len(items)), cached_indices)
    with track_progress(f"Reading {kind}", len(missing_indices)) as advance:
        jobs = split_into_chunks(missing_indices, _ITEMS_PER_JOB)
        for job_results in map_in_order(run_job, jobs, thread_count=torch.get_num_threads()):
            results |= job_results
            advance(len(job_results))
    for indices in split_into_chunks(missing_indices):
        _cache_results(store, {keys[index]: results[index] for index in indices})
    return [results[index] for index in range(len(items))]


def _compute_file_status_key(item: Item) -> bytes:
    """Compute a cache key from a file's path, size, timestamps and inode. It is empty if `item` is not cacheable."""
    if not isinstance(item, Path):
        return b""
    try:
        status = item.stat()
    except OSError, ValueError:
        return b""
    if time.time() - status.st_ctime < _MIN_FILE_AGE_SECONDS:
        return b""
    fields = (str(item), status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
    return compute_digest(ascii(fields).encode())


def _cache_results(store: ShardStore, result_by_key: dict[bytes, ReadResult]) -> None:
    """Write the successful results that have a non-empty key to `store`."""
    value_by_key = {key: result for key, result in result_by_key.items() if key and isinstance(result, bytes)}
    if not value_by_key:
        return
    values = np.frombuffer(b"".join(value_by_key.values()), np.uint8).reshape(len(value_by_key), -1)
    # The cache only saves time, and a bundle must be able to predict on a read-only disk.
    with contextlib.suppress(OSError):
        store.put(list(value_by_key), values)


def describe_data(data: Dataset) -> DataSummary:
    """Summarize the classes, domains, skipped inputs, conflicting duplicates and warnings of `data`."""
    return DataSummary(
        origin=data.inputs.origin,
        classes=list(data.classes),
        domains=list(data.domain_names),
        counts=data.count_by_domain_and_class().tolist(),
        skipped=list(data.skipped),
        duplicates=_list_conflicting_duplicates(data),
        notes=[*data.notes, *_format_rare_class_warnings(data)],
        reading=data.layout_description,
    )


def _list_conflicting_duplicates(data: Dataset) -> list[list[str]]:
    """List the row names of each duplicate cluster that spans several domains or labels."""
    cluster_ids = data.duplicate_cluster_ids
    has_duplicate = np.bincount(cluster_ids)[cluster_ids] > 1
    indices_by_cluster = defaultdict(list)
    for index in np.flatnonzero(has_duplicate).tolist():
        indices_by_cluster[cluster_ids[index]].append(index)
    return [
        [data.inputs.names[row_id] for row_id in data.row_ids[indices]]
        for indices in indices_by_cluster.values()
        if len(set(data.domains[indices])) > 1 or len(set(data.labels[indices])) > 1
    ]


def _format_rare_class_warnings(data: Dataset) -> list[str]:
    """Format a warning, with one example row, for each class that is probably a typo."""
    rare_data = data.filter_rows(data.is_rare_class)
    row_id_by_label = dict(zip(rare_data.labels.tolist(), rare_data.row_ids.tolist(), strict=True))
    return [
        f"Hardly any rows have the label {data.classes[label]!r}, as {data.inputs.names[row_id]} has. Is it mistyped?"
        for label, row_id in row_id_by_label.items()
    ]


def log_data_warnings(summary: DataSummary) -> None:
    """Log the first notes and skipped inputs of `summary`, and the number of its conflicting duplicates."""
    for note in summary.notes[:_MAX_LOGGED_NOTE_COUNT]:
        log.warning(note)
    for name, reason in summary.skipped[:_MAX_LOGGED_SKIP_COUNT]:
        log.warning(f"Skipped {name}: {reason}.")
    unlisted_count = len(summary.skipped) - _MAX_LOGGED_SKIP_COUNT
    if unlisted_count > 0:
        log.warning(f"Skipped {unlisted_count:,} more; the report lists them.")
    if summary.duplicates:
        example = " and ".join(summary.duplicates[0][:2])
        log.warning(f"Duplicates across domains or labels: {len(summary.duplicates):,}, such as {example}.")
