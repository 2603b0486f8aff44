"""Access to the features of a dataset by model name and row ids."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, Inputs, RowIds, RowMap
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.encoders.catalogue import ModelSpec
from shiftzoo.encoders.pool import MAX_LOADED_MODELS, EncoderPool
from shiftzoo.encoders.precision import ExtractionWorkload
from shiftzoo.encoders.preprocessing import PREPROCESSING_VERSION
from shiftzoo.encoders.weights import Weights, locate_weights
from shiftzoo.features.extractor import FeatureExtractor
from shiftzoo.features.records import FeatureKey, ModelRecord, read_model_records
from shiftzoo.runtime.cache import read_cached_json, write_cached_json
from shiftzoo.runtime.errors import ModelError, ShiftzooError
from shiftzoo.runtime.progress import log
from shiftzoo.stats.scaling import Scaling

MAX_ROWS_IN_MEMORY = 20_000
_MIN_TIMED_ROW_COUNT = 12
_MIN_ROWS_PER_THREAD_FOR_THROUGHPUT = 32
_THROUGHPUT_FILE = "rows_per_second.json"


class FeatureStore(ABC):
    """A source of raw features for the rows of `inputs`.

    Attributes:
        is_precomputed: Whether the features already exist, so that reading more rows has a negligible cost.
        framing: How the store resizes and scales images, or None if it reads none.
        models: The record of each usable model, by name.
        failures: The reason why each other model was dropped.
        rows_per_second: Each model's throughput, where it was measured.
        extracted_row_counts: The number of rows that each model has encoded for this store.
    """

    is_precomputed = True
    framing: ImageInputConfig | None = None

    def __init__(self, inputs: Inputs, device: torch.device) -> None:
        self.inputs = inputs
        self.device = device
        self.models: dict[str, ModelRecord] = {}
        self.failures: dict[str, str] = {}
        self.rows_per_second: dict[str, float] = {}
        self.extracted_row_counts: Counter[str] = Counter()
        self._is_allowed = np.ones(len(inputs), dtype=bool)

    def restrict_to_rows(self, row_ids: RowIds) -> FeatureStore:
        """Return a view that raises for any row outside `row_ids`, so that a held-out domain affects no choice."""
        self._require_allowed(row_ids)
        restricted = copy.copy(self)
        restricted._is_allowed = np.bincount(row_ids, minlength=len(self.inputs)) > 0
        return restricted

    def get(self, name: str, row_ids: RowIds) -> Tensor:
        """Return a model's raw features: finite, float32, of shape (row_count, width), on the store's device."""
        self._require_allowed(row_ids)
        return torch.from_numpy(self._read_features(name, row_ids)).to(self.device)

    def prepare_rows(self, names: Sequence[str], row_ids: RowIds) -> list[str]:
        """Extract the missing rows for all of the named models together, and return the names of those that work."""
        self._require_allowed(row_ids)
        self._extract_missing(names, row_ids)
        usable_names = [name for name in names if name in self.models]
        if not usable_names:
            raise ShiftzooError(f"No model could run. {' '.join(self.failures.values())}")
        return usable_names

    def measure_speed(self, names: Sequence[str], row_ids: RowIds) -> list[str]:
        """Time the named models on a few of the missing rows, and return the names of those that work.

        The result is empty if no row is missing, or if the time cannot be estimated.
        """
        return []

    def estimate_seconds(self, name: str, row_ids: RowIds) -> float:
        """Estimate the time to extract the missing rows among `row_ids`, at the speed that `measure_speed` measured."""
        return 0.0

    def drop_model(self, name: str, reason: str) -> None:
        """Remove a model from `models`, and record and log the `reason`."""
        self.models.pop(name, None)
        self.failures[name] = reason
        log.warning(f"Left out: {reason}")

    def _require_allowed(self, row_ids: RowIds) -> None:
        """Raise if `restrict_to_rows` has excluded any of `row_ids`."""
        if not self._is_allowed[row_ids].all():
            raise LookupError("The features of a held-out row were requested.")

    def _extract_missing(self, names: Sequence[str], row_ids: RowIds) -> None:  # noqa: B027
        """Compute the features that do not exist yet, and drop any model that fails."""

    @abstractmethod
    def _read_features(self, name: str, row_ids: RowIds) -> np.ndarray:
        """Return a model's finite float32 features, of shape (row_count, width)."""


class StoredFeatures(FeatureStore):
    """The feature matrices that came with the inputs.

    Args:
        inputs: Inputs of the modality "features".
        device: The device of the returned tensors.
        records: The description of each matrix. By default, it is read from the manifest of `inputs`.
        names: The matrices to keep, in this order. By default, all are kept.
    """

    def __init__(
        self,
        inputs: Inputs,
        device: torch.device,
        records: Mapping[str, ModelRecord] | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(inputs, device)
        records = records or read_model_records(inputs.manifest)
        for name, matrix in inputs.features.items():
            width = matrix.shape[1]
            record = records.get(name) or ModelRecord(ModelSpec(name), width)
            if record.width != width:
                raise ShiftzooError(f"{name}.npy is {width} wide, but the manifest says {record.width}. Extract again.")
            self.models[name] = record
        if names is not None:
            self.models = {name: self.models[name] for name in names}

    def _read_features(self, name: str, row_ids: RowIds) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = np.asarray(self.inputs.features[name][row_ids], dtype=np.float32)
        is_finite = np.isfinite(values).all(1)
        if not is_finite.all():
            row_id = row_ids[is_finite.argmin()]
            source = name if self.inputs.origin == "data" else Path(self.inputs.origin) / f"{name}.npy"
            raise ShiftzooError(
                f"{source} has NaN or infinity in row {row_id} (id {self.inputs.names[row_id]!r}). Remove it."
            )
        return values


class ExtractedFeatures(FeatureStore):
    """The features of a dataset's images or texts, which a `FeatureExtractor` computes on demand.

    Args:
        data: A dataset whose rows have content digests.
        specs: The models. One that fails to load is dropped.
        pool: The pool that runs the models.
        framing: How to resize and scale the images.
        device: The device of the returned tensors.
        training_row_count: The size by which `resolve_precision` decides. It excludes the held-out rows, so that they
            do not affect the precision.
    """

    is_precomputed = False
    framing: ImageInputConfig

    def __init__(
        self,
        data: Dataset,
        specs: Sequence[ModelSpec],
        pool: EncoderPool,
        framing: ImageInputConfig,
        device: torch.device,
        training_row_count: int,
    ) -> None:
        super().__init__(data.inputs, device)
        assert data.fingerprints is not None
        self.framing = framing
        self._extractor = FeatureExtractor(pool)
        self._digests = np.array(data.fingerprints.list_digests(), dtype=object)
        self._timings: dict[str, tuple[int, float]] = {}  # the row count and seconds of each model's largest extraction
        for spec in specs:
            try:
                self._add_model(locate_weights(spec), training_row_count)
            except ModelError as error:
                self.drop_model(spec.name, str(error))

    def measure_speed(self, names: Sequence[str], row_ids: RowIds) -> list[str]:
        missing_row_ids = self._find_missing_by_model(names, row_ids)
        # A cluster's speed changes as its nodes start.
        if self._extractor.pool.ray is not None or not missing_row_ids:
            return []
        untimed_names = [name for name in missing_row_ids if name not in self._timings]
        if untimed_names:
            candidate_row_ids = np.unique(np.concatenate([missing_row_ids[name] for name in untimed_names]))
            sample_size = max(_MIN_TIMED_ROW_COUNT, self._extractor.count_concurrent_rows(untimed_names))
            stride = max(1, len(candidate_row_ids) // sample_size)
            self._extract_missing(untimed_names, candidate_row_ids[::stride][:sample_size])
        return [name for name in dict.fromkeys(names) if name in self.models]

    def estimate_seconds(self, name: str, row_ids: RowIds) -> float:
        timed_row_count, seconds = self._timings.get(name, (1, 0.0))
        return len(self._find_missing_rows(name, row_ids)) * seconds / timed_row_count

    def _add_model(self, weights: Weights, training_row_count: int) -> None:
        """Select a model's preprocessing and precision, register it with the extractor, and add its record."""
        spec = weights.spec
        metadata = self._extractor.get_metadata(weights)
        preprocessing = metadata.preprocessing.with_framing(self.framing) if metadata.preprocessing else None
        workload = ExtractionWorkload(training_row_count, gflops_per_row=metadata.gflops)
        config = self._extractor.pool.configure_encoder(weights, preprocessing, workload)
        key = FeatureKey(weights.fingerprint, preprocessing, config.precision, PREPROCESSING_VERSION, metadata.pooling)
        self._extractor.add_model(config, key, metadata.width)

        rows_per_second = read_cached_json(self._extractor.get_cache_directory(spec.name) / _THROUGHPUT_FILE)
        if rows_per_second:
            self.rows_per_second[spec.name] = rows_per_second
        spec = replace(spec, gflops=spec.gflops or metadata.gflops, megabytes=spec.megabytes or metadata.megabytes)
        self.models[spec.name] = ModelRecord(spec, metadata.width, key, weights.revision)

    def _read_features(self, name: str, row_ids: RowIds) -> np.ndarray:
        self._extract_missing([name], row_ids)
        if name in self.failures:
            raise ModelError(f"{self.failures[name]} Remove it from `zoo=`.")
        return self._extractor.read_cache(name, self._digests[row_ids])

    def _find_missing_rows(self, name: str, row_ids: RowIds) -> RowIds:
        """Return the first of `row_ids` for each distinct digest that a model's cache lacks, in no particular order."""
        is_missing = self._extractor.find_missing(name, self._digests[row_ids])
        reversed_row_ids = row_ids[is_missing][::-1]  # so that the first row overwrites its duplicates
        row_id_by_digest = dict(zip(self._digests[reversed_row_ids], reversed_row_ids.tolist(), strict=True))
        return np.array(list(row_id_by_digest.values()), dtype=np.int64)

    def _find_missing_by_model(self, names: Sequence[str], row_ids: RowIds) -> dict[str, RowIds]:
        """Return `_find_missing_rows` for each of the named models that is usable and lacks any row."""
        missing_row_ids = {name: self._find_missing_rows(name, row_ids) for name in names if name in self.models}
        return {name: model_row_ids for name, model_row_ids in missing_row_ids.items() if len(model_row_ids)}

    def _extract_missing(self, names: Sequence[str], row_ids: RowIds) -> None:
        missing_row_ids = self._find_missing_by_model(names, row_ids)
        for group in itertools.batched(missing_row_ids.items(), MAX_LOADED_MODELS, strict=False):
            self._extract_rows(dict(group))

    def _extract_rows(self, missing_row_ids: Mapping[str, RowIds]) -> None:
        """Encode each model's rows into the cache, and record the models' row counts and speeds."""
        statistics = self._extractor.fill_cache(self.inputs, self._digests, missing_row_ids, self._drop_failed_model)
        pool = self._extractor.pool
        distinct_row_count = len(np.unique(np.concatenate(list(missing_row_ids.values()))))
        has_reliable_throughput = (
            pool.ray is None and distinct_row_count >= _MIN_ROWS_PER_THREAD_FOR_THROUGHPUT * pool.thread_count
        )
        for name, entry in statistics.items():
            row_count = len(missing_row_ids[name])
            self.extracted_row_counts[name] += entry.row_count
            self._timings[name] = max(self._timings.get(name, (0, 0.0)), (row_count, entry.wall_seconds))
            if has_reliable_throughput and name in self.models:
                self.rows_per_second[name] = row_count * pool.thread_count / entry.encoder_seconds
                write_cached_json(
                    self._extractor.get_cache_directory(name) / _THROUGHPUT_FILE, self.rows_per_second[name]
                )

    def _drop_failed_model(self, name: str, reason: str) -> None:
        """Drop a model, unless it has already failed in an earlier job."""
        if name not in self.failures:
            self.drop_model(name, reason)


@dataclass(frozen=True)
class FeatureView:
    """The concatenated features of several models, read on demand. Without `scaling`, they are raw."""

    store: FeatureStore
    names: tuple[str, ...]
    scaling: Scaling | None = None

    def get(self, row_ids: RowIds) -> Tensor:
        """Return the features, of shape (row_count, total_width)."""
        features_by_model = [self.store.get(name, row_ids) for name in self.names]
        return self.scaling(features_by_model) if self.scaling else torch.cat(features_by_model, 1)

    def load_rows(self, row_ids: RowIds) -> Features:
        """Extract the rows, and load them into memory unless there are more than `MAX_ROWS_IN_MEMORY`."""
        self.store.prepare_rows(self.names, row_ids)
        return RowMap(row_ids, self.get(row_ids)) if len(row_ids) <= MAX_ROWS_IN_MEMORY else self


Features = FeatureView | RowMap[Tensor]  # both have `get(row_ids)`
