"""The cached path from images or texts to features.

The cache has a directory for each `FeatureKey`, which holds a row of features for each content digest.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import numpy as np

from shiftzoo.data import Inputs, RowIds, split_into_chunks
from shiftzoo.encoders.conversion_cache import get_converter_versions
from shiftzoo.encoders.encoder import EncoderMetadata
from shiftzoo.encoders.pool import EncoderConfig, EncoderPool, Job, JobResult
from shiftzoo.encoders.preprocessing import PREPROCESSING_VERSION
from shiftzoo.encoders.weights import Weights
from shiftzoo.features.records import FeatureKey
from shiftzoo.images.decoding import Item
from shiftzoo.runtime.cache import ShardStore, open_cache_entry, read_cached_json, write_cached_json
from shiftzoo.runtime.errors import ModelError, ShiftzooError
from shiftzoo.runtime.files import compute_json_digest, require_writable
from shiftzoo.runtime.progress import track_progress

# New rows are written as soon as either limit is reached, which bounds the work that a killed process loses.
_SHARD_ROW_COUNT = 1024
_SHARD_SECONDS = 20


@dataclass
class ExtractionStatistics:
    """One model's work in a call of `FeatureExtractor.fill_cache`."""

    row_count: int = 0  # of the rows that it encoded
    encoder_seconds: float = 0.0  # summed over the threads, without decoding
    wall_seconds: float = 0.0  # its proportion of the elapsed time, with decoding


@dataclass(frozen=True)
class _CachedModel:
    """An encoder, and the cache of its features."""

    config: EncoderConfig
    width: int
    cache: ShardStore


class FeatureExtractor:
    """Look rows up in the cache, run the missing ones through an `EncoderPool`, and write them to the cache.

    `extract_features` returns the features and tolerates unreadable items, as prediction needs. `fill_cache` leaves the
    features on disk and tolerates failing models, as fitting needs. Every `digests` argument is an object array with
    the content digest of each item, as bytes.
    """

    def __init__(self, pool: EncoderPool) -> None:
        self.pool = pool
        self._models: dict[str, _CachedModel] = {}

    def get_metadata(self, weights: Weights) -> EncoderMetadata:
        """Return a model's metadata. The model is loaded and measured only if the cache lacks them."""
        entry_key = compute_json_digest(
            [PREPROCESSING_VERSION, weights.fingerprint, self.pool.get_code_versions(weights)]
        )
        path = open_cache_entry(entry_key, f"the size and preprocessing of {weights.spec.name}") / "facts.json"
        stored = read_cached_json(path)
        if stored is None:
            stored = msgspec.to_builtins(self.pool.get_torch_encoder(weights).measure_metadata(), enc_hook=float)
            write_cached_json(path, stored)
        return msgspec.convert(stored, EncoderMetadata)

    def add_model(self, config: EncoderConfig, key: FeatureKey, width: int) -> None:
        """Register an encoder under the name in its spec, and open the cache entry for `key`."""
        name = config.weights.spec.name
        code_versions = self.pool.get_code_versions(config.weights)
        if key.precision == "int8":
            code_versions += get_converter_versions()
        # The current decoders also compute the features for a key of an earlier version.
        code_versions.append(str(PREPROCESSING_VERSION))
        key_fields = msgspec.to_builtins(key, enc_hook=float)  # the hook converts NumPy floats
        entry_key = compute_json_digest([key_fields, code_versions, self.pool.device.type])
        resize_mode = key.preprocessing.resize_mode if key.preprocessing else "crop"
        directory = open_cache_entry(entry_key, f"{name} ({key.precision}, {resize_mode})")
        self._models[name] = _CachedModel(config, width, ShardStore(directory))

    @property
    def configs(self) -> list[EncoderConfig]:
        """The registered encoders, in the order in which they were added."""
        return [model.config for model in self._models.values()]

    def get_cache_directory(self, name: str) -> Path:
        """Return the directory that holds a model's cached features."""
        return self._models[name].cache.directory

    def count_concurrent_rows(self, names: Sequence[str] | None = None) -> int:
        """Count the rows that give each thread one job, for the named models or, by default, for all."""
        configs = self.configs if names is None else [self._models[name].config for name in names]
        return self.pool.thread_count * self.pool.get_job_size(configs)

    def find_missing(self, name: str, digests: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `digests` that a model's cache lacks."""
        return ~self._models[name].cache.contains_keys(digests.tolist())

    def read_cache(self, name: str, digests: np.ndarray) -> np.ndarray:
        """Read a model's features, of shape (row_count, width), for `digests` that its cache contains."""
        return self._models[name].cache.get(digests.tolist())

    def extract_features(
        self, items: Sequence[Item], digests: np.ndarray, write_cache: bool, advance: Callable[[int], None]
    ) -> tuple[list[np.ndarray], list[str]]:
        """Return every model's features for `items`, from the cache where possible.

        Args:
            items: The images or texts.
            digests: The digest of each item. An item whose digest is empty is never cached.
            write_cache: Whether to add the newly encoded rows to the cache.
            advance: A function to call with each number of finished items.

        Returns:
            A matrix of shape (item_count, width) for each model, with NaN for an unreadable item; and each item's
            decoding error, which is empty if it was read.
        """
        names = list(self._models)
        is_missing = np.array([self.find_missing(name, digests) for name in names])
        missing_indices = np.flatnonzero(is_missing.any(0))
        advance(len(items) - len(missing_indices))

        features = {name: np.full((len(items), self._models[name].width), np.nan, np.float32) for name in names}
        for name, is_cached in zip(names, ~is_missing, strict=True):
            if is_cached.any():
                features[name][is_cached] = self.read_cache(name, digests[is_cached])

        errors = [""] * len(items)
        indices_by_job = split_into_chunks(missing_indices, self.pool.get_job_size(self.configs))
        # Write errors are ignored, since a bundle must work on a read-only disk.
        with _CacheWriter(self._models, digests, ignore_errors=True) as writer:
            for indices, result in self._encode(items, is_missing, names, indices_by_job):
                if result.model_errors:
                    raise ModelError(" ".join(result.model_errors.values()))
                for index_in_job, error in result.decode_errors.items():
                    errors[indices[index_in_job]] = error
                for name, values in result.features.items():
                    features[name][indices[result.item_indices[name]]] = values
                if write_cache:
                    writer.add_result(indices, result)
                advance(len(indices))
        return list(features.values()), errors

    def fill_cache(
        self,
        inputs: Inputs,
        digests: np.ndarray,
        missing_row_ids: Mapping[str, RowIds],
        handle_failure: Callable[[str, str], None],
    ) -> dict[str, ExtractionStatistics]:
        """Encode rows of `inputs` into the cache, and return each model's statistics. An unreadable row raises.

        Args:
            inputs: All images or texts.
            digests: The digest of each row of `inputs`.
            missing_row_ids: The rows to encode, by model name.
            handle_failure: A function to call with a model's name and error, for each job in which it fails.
        """
        names = list(missing_row_ids)
        is_missing = np.zeros((len(names), len(inputs)), dtype=bool)
        for model_index, name in enumerate(names):
            require_writable(self.get_cache_directory(name), "Set SHIFTZOO_CACHE to a directory that you can write to.")
            is_missing[model_index, missing_row_ids[name]] = True
        row_ids = np.flatnonzero(is_missing.any(0))

        # The job count is a multiple of the thread count, so that no thread is idle at the end.
        jobs_per_thread = math.ceil(len(row_ids) / self.count_concurrent_rows(names))
        job_count = min(len(row_ids), jobs_per_thread * self.pool.thread_count)
        results = self._encode(inputs.items, is_missing, names, np.array_split(row_ids, job_count))

        statistics = {name: ExtractionStatistics() for name in names}
        title = f"Extracting with {names[0]}" if len(names) == 1 else f"Extracting with {len(names)} models"
        start_time = time.monotonic()  # after `_encode` has loaded the encoders
        with _CacheWriter(self._models, digests) as writer, track_progress(title, len(row_ids)) as advance:
            for job_row_ids, result in results:
                if result.decode_errors:
                    index_in_job, error = next(iter(result.decode_errors.items()))
                    raise ShiftzooError(f"{inputs.names[job_row_ids[index_in_job]]} cannot be used: {error}.")
                for name, error in result.model_errors.items():
                    handle_failure(name, error)
                for name, values in result.features.items():
                    statistics[name].row_count += len(values)
                    statistics[name].encoder_seconds += result.seconds[name]
                writer.add_result(job_row_ids, result)
                advance(len(job_row_ids))

        elapsed_seconds = time.monotonic() - start_time
        total_encoder_seconds = sum(entry.encoder_seconds for entry in statistics.values()) or 1
        for entry in statistics.values():
            entry.wall_seconds = elapsed_seconds / total_encoder_seconds * entry.encoder_seconds
        return statistics

    def _encode(
        self, items: Sequence[Item], is_missing: np.ndarray, names: Sequence[str], indices_by_job: Sequence[np.ndarray]
    ) -> Iterator[tuple[np.ndarray, JobResult]]:
        """Load the encoders that have missing rows, and return an iterator over each job's indices and result.

        `is_missing` has shape (model_count, item_count), with the models in the order of `names`.
        """
        if not indices_by_job:
            return iter(())

        def create_job(indices: np.ndarray) -> Job:
            return [
                (items[index], tuple(itertools.compress(names, is_missing[:, index]))) for index in indices.tolist()
            ]

        configs = [self._models[name].config for name in itertools.compress(names, is_missing.any(1))]
        results = self.pool.run_jobs(configs, map(create_job, indices_by_job))
        return zip(indices_by_job, results, strict=True)


class _CacheWriter:
    """A context manager that collects new rows into cache shards. It writes the remainder on exit, even on an error."""

    def __init__(self, models: Mapping[str, _CachedModel], digests: np.ndarray, ignore_errors: bool = False) -> None:
        self._models = models
        self._digests = digests
        self._ignore_errors = ignore_errors
        self._pending_rows: dict[str, dict[bytes, np.ndarray]] = {name: {} for name in models}
        self._last_flush_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._flush_rows()

    def add_result(self, indices: np.ndarray, result: JobResult) -> None:
        """Buffer the features of the job for the items at `indices`, and flush the buffer if it is large or old."""
        for name, values in result.features.items():
            digests = self._digests[indices[result.item_indices[name]]]
            self._pending_rows[name].update(
                (digest, row) for digest, row in zip(digests, values, strict=True) if digest
            )
        is_full = max(map(len, self._pending_rows.values())) >= _SHARD_ROW_COUNT
        if is_full or time.monotonic() - self._last_flush_time > _SHARD_SECONDS:
            self._flush_rows()

    def _flush_rows(self) -> None:
        """Write each model's buffered rows as one shard."""
        for name, rows_by_digest in self._pending_rows.items():
            if not rows_by_digest:
                continue
            try:
                self._models[name].cache.put(list(rows_by_digest), np.stack(list(rows_by_digest.values())))
            except OSError:
                if not self._ignore_errors:
                    raise
            rows_by_digest.clear()
        self._last_flush_time = time.monotonic()
