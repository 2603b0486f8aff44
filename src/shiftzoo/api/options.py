"""The options that the commands share: create the feature store of a dataset, and log the cost of extraction."""

import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import msgspec
import numpy as np

from shiftzoo.data import Dataset, RowIds
from shiftzoo.data.folds import compute_test_mask
from shiftzoo.data.framing import (
    ImageInputConfig,
    drop_out_of_range_images,
    infer_image_input_config,
    validate_image_input_options,
)
from shiftzoo.data.screening import describe_data, log_data_warnings, validate_and_fingerprint
from shiftzoo.encoders.catalogue import ModelSpec, Zoo, list_zoo_entries, resolve_zoo
from shiftzoo.encoders.licences import allows_commercial_use, explain_noncommercial
from shiftzoo.encoders.pool import open_pool
from shiftzoo.encoders.precision import require_precision
from shiftzoo.encoders.weights import needs_download
from shiftzoo.features.records import read_model_records
from shiftzoo.features.store import ExtractedFeatures, FeatureStore, StoredFeatures
from shiftzoo.finetune.config import Hardware
from shiftzoo.ranking.early_stopping import list_training_subsets
from shiftzoo.ranking.successive_halving import list_round_sizes
from shiftzoo.report.summary import describe_framing
from shiftzoo.report.tables import format_row_counts
from shiftzoo.runtime.device import resolve_device
from shiftzoo.runtime.errors import ShiftzooError, build_unknown_name_error
from shiftzoo.runtime.progress import format_duration, log

_VERSIONED_PACKAGES = ("shiftzoo", "torch", "timm", "transformers")
# A time estimate is logged again only if it has changed by more than both of these.
_MIN_CORRECTION_FRACTION = 0.2  # of the remaining time
_MIN_CORRECTION_SECONDS = 5


@dataclass(frozen=True)
class ZooOptions:
    """The arguments of `fit` that select the models and configure how they run."""

    zoo: Zoo
    resize: str
    commercial: bool
    device: str
    ray: str | None
    pixel_range: tuple[float, float] | None = None
    precision: str = "auto"

    @property
    def training_hardware(self) -> Hardware:
        """The device and the precision that are requested for fine-tuning."""
        return Hardware(self._local_device_name, self.precision)

    def screen_and_create_store(
        self, data: Dataset, test_domain: str | None = None, race: bool = False
    ) -> tuple[Dataset, FeatureStore]:
        """Return the usable rows of `data`, with their duplicates identified, and the store of their features."""
        data = self.screen_dataset(data)
        training = data.filter_rows(~compute_test_mask(data, test_domain))
        framing = self.infer_framing(training)
        data = drop_out_of_range_images(data, framing)
        return data, self.create_feature_store(data, framing, training_row_count=len(training), race=race)

    def screen_dataset(self, data: Dataset) -> Dataset:
        """Validate the options, drop the unreadable rows of `data`, identify its duplicates, and log its counts."""
        validate_image_input_options(self.resize, self.pixel_range)
        require_precision(self.precision, self.device)
        resolve_device(self._local_device_name)  # rejects an unavailable device before the long work
        if data.inputs.modality == "features":
            model_names = self._resolve_file_stems(data)
        else:
            model_names = [spec.name for spec in self._resolve_specs(data)]
        if data.layout_description:
            log.info(data.layout_description)
        data = validate_and_fingerprint(data, model_names)
        summary = describe_data(data)
        log.info(format_row_counts(summary))
        log_data_warnings(summary)
        return data

    def infer_framing(self, training: Dataset) -> ImageInputConfig:
        """Infer from the images of `training` whatever `resize` and `pixel_range` leave open."""
        return infer_image_input_config(training, self.resize, self.pixel_range)

    def create_feature_store(
        self,
        data: Dataset,
        framing: ImageInputConfig,
        training_row_count: int,
        race: bool = False,
        extra_specs: Sequence[ModelSpec] = (),
    ) -> FeatureStore:
        """Create the store of the zoo's features, without the models that `commercial` excludes.

        Args:
            data: The screened rows.
            framing: How images are resized and scaled.
            training_row_count: Decides the precision, if that is "auto".
            race: Whether successive halving will rank the models. It affects only the logged plan.
            extra_specs: Models to run in addition to the zoo's.
        """
        device = resolve_device(self._local_device_name)
        if data.inputs.modality == "features":
            store: FeatureStore = StoredFeatures(data.inputs, device, names=self._resolve_file_stems(data))
        else:
            specs_by_name = {spec.name: spec for spec in (*extra_specs, *self._resolve_specs(data))}
            specs = list(specs_by_name.values())
            pool = open_pool(self.device, self.ray, self.precision)
            first_round_size = list_round_sizes(data)[0] if race else len(data)
            log.info(_describe_plan(specs, len(data), first_round_size, str(pool.device)))
            if framing_description := describe_framing(framing):
                log.info(framing_description)
            store = ExtractedFeatures(data, specs, pool, framing, device, training_row_count)
        for name, record in list(store.models.items()):
            if self.commercial and not allows_commercial_use(record.spec):
                store.drop_model(name, explain_noncommercial(record.spec))
        if not store.models:
            reasons = " ".join(store.failures.values()) or "None allows commercial use."
            raise ShiftzooError(f"No model is left. {reasons}")
        return store

    def build_provenance(
        self, store: FeatureStore, columns: Mapping[str, str] | None, **settings: Any
    ) -> dict[str, Any]:
        """Build the JSON document that reproduces a command. `settings` are its arguments other than these options."""
        zoo_names = [_get_entry_name(entry) for entry in list_zoo_entries(self.zoo)]
        models = {
            name: {
                "source": record.spec.source,
                "revision": record.revision,
                "precision": record.key.precision if record.key else None,
            }
            for name, record in store.models.items()
        }
        package_versions = {name: metadata.version(name) for name in _VERSIONED_PACKAGES}
        document = {
            "data": store.inputs.origin,
            "zoo": zoo_names or list(store.models),
            **settings,
            "columns": dict(columns or {}),
            "resize": self.resize,
            "pixel_range": list(self.pixel_range) if self.pixel_range else None,
            "commercial": self.commercial,
            "precision": self.precision,
            "device": str(store.device),
            "models": models,
            "versions": {"python": platform.python_version(), **package_versions},
        }
        return msgspec.to_builtins(document, enc_hook=_convert_to_builtin)

    @property
    def _local_device_name(self) -> str:
        """The device for work on this machine, which need not have the GPUs of a Ray cluster."""
        return "auto" if self.ray and self.device == "cuda" else self.device

    def _resolve_file_stems(self, data: Dataset) -> list[str]:
        """Resolve `zoo`, whose entries are file stems or model names, to the stems of the matrices of `data`."""
        matrices = data.inputs.features
        records = read_model_records(data.inputs.manifest)
        stems_by_name = {record.spec.name: stem for stem, record in records.items() if stem in matrices}
        stems_by_name |= {stem: stem for stem in matrices}
        requested_names = list_zoo_entries(self.zoo)
        for name in requested_names:
            if name not in stems_by_name:
                raise build_unknown_name_error("features file", str(name), matrices)
        return [stems_by_name[name] for name in requested_names or matrices]

    def _resolve_specs(self, data: Dataset) -> list[ModelSpec]:
        """Resolve `zoo` for the modality of `data`, without the models that `commercial` is known to exclude."""
        specs = resolve_zoo(self.zoo, is_text=data.inputs.modality == "text")
        if not self.commercial:
            return specs
        # An unknown license may be stated in the model's files, so `create_feature_store` checks it again.
        return [spec for spec in specs if spec.licence == "unknown" or allows_commercial_use(spec)]


def _get_entry_name(entry: object) -> str:
    """Return the name of an entry of `zoo`, or else that of its type."""
    if isinstance(entry, str):
        return entry
    return str(getattr(entry, "name", type(entry).__name__))


def _convert_to_builtin(value: object) -> object:
    """Convert a NumPy scalar to its Python value, and anything else that JSON lacks to a string."""
    return value.item() if isinstance(value, np.generic) else str(value)


def _describe_plan(specs: Sequence[ModelSpec], row_count: int, first_round_size: int, device_name: str) -> str:
    """Describe the extraction that is about to start, and the downloads that it needs."""
    if first_round_size < row_count and len(specs) > 1:
        work = f"race {len(specs)} models from {first_round_size:,} rows, then run the winner on up to {row_count:,}"
    else:
        noun = "model" if len(specs) == 1 else "models"
        work = f"run {len(specs)} {noun} on {row_count:,} rows"
    plan = f"Plan: {work} ({device_name})."
    download_specs = [spec for spec in specs if needs_download(spec)]
    if not download_specs:
        return plan
    qualifier = "about" if all(spec.megabytes for spec in download_specs) else "at least"
    megabytes = sum(spec.megabytes or 0 for spec in download_specs)
    return f"{plan} Download: {qualifier} {megabytes:,.0f} MB for {len(download_specs)} of them."


def log_extraction_summary(store: FeatureStore) -> None:
    """Log how many feature rows `store` has extracted, and in which precisions."""
    if store.is_precomputed:
        return
    precisions = sorted({record.key.precision for record in store.models.values() if record.key})
    row_count = store.extracted_row_counts.total()
    log.info(f"Extracted {row_count:,} feature rows in {' and '.join(precisions)}; the rest came from the cache.")


def log_time_estimate(store: FeatureStore, row_ids: RowIds) -> None:
    """Log how long every model will take to extract `row_ids`, unless they are all cached."""
    model_names = store.measure_speed(list(store.models), row_ids)
    if model_names:
        log.info(f"Extracting takes about {format_duration(_estimate_total_seconds(store, model_names, row_ids))}.")


def _estimate_total_seconds(store: FeatureStore, model_names: Sequence[str], row_ids: RowIds) -> float:
    """Estimate the time for all these models to extract the uncached rows of `row_ids`."""
    return sum(store.estimate_seconds(name, row_ids) for name in model_names)


class ExtractionTimeEstimator:
    """A callback that logs the remaining extraction time of `fit`, and logs it again when the estimate changes."""

    def __init__(
        self, store: FeatureStore, training: Dataset, test_row_ids: RowIds, race: bool, may_stop_early: bool
    ) -> None:
        self._store = store
        self._training = training
        self._test_row_ids = test_row_ids
        self._round_sizes = list_round_sizes(training, race)
        early_subsets = list_training_subsets(training) if may_stop_early else []
        self._training_subsets = [*early_subsets, training]  # at which extraction may end, the smallest first
        self._logged_end_time: float | None = None

    def __call__(self, remaining_models: Sequence[str], sample: Dataset) -> None:
        """Update the estimate before `remaining_models` extract `sample`."""
        model_names = self._store.measure_speed(remaining_models, sample.row_ids)
        if not model_names:  # if `sample` is cached, the later rows probably are too
            return
        # Successive halving typically keeps a competing model for one more round.
        ranking_row_ids = np.unique(sample.row_ids)
        if len(model_names) > 1:
            next_round_size = next((size for size in self._round_sizes if size > len(sample)), 0)
            ranking_row_ids = np.union1d(ranking_row_ids, self._training.sample(next_round_size).row_ids)
        ranking_seconds = _estimate_total_seconds(self._store, model_names, ranking_row_ids)

        # Only the best model extracts the other rows. It is typically in the slower half.
        final_subset = next(subset for subset in self._training_subsets if len(subset) >= len(sample))
        final_row_ids = np.concatenate([final_subset.row_ids, self._test_row_ids])
        other_row_ids = np.setdiff1d(final_row_ids, ranking_row_ids)
        model_seconds = sorted(self._store.estimate_seconds(name, other_row_ids) for name in model_names)
        best_model_seconds = float(np.mean(model_seconds[len(model_names) // 2 :]))
        self._log_if_changed(ranking_seconds + best_model_seconds)

    def log_final_estimate(self, main_models: Sequence[str], training: Dataset) -> None:
        """Update the estimate once only `main_models` remain, to extract `training` and the test rows."""
        model_names = self._store.measure_speed(main_models, training.row_ids)
        if not model_names:
            model_names = self._store.measure_speed(main_models, self._test_row_ids)
        if model_names:
            row_ids = np.concatenate([training.row_ids, self._test_row_ids])
            self._log_if_changed(_estimate_total_seconds(self._store, model_names, row_ids))

    def _log_if_changed(self, remaining_seconds: float) -> None:
        """Log the first estimate, and any later one that differs enough from the last that was logged."""
        end_time = time.monotonic() + remaining_seconds
        tolerance = max(_MIN_CORRECTION_SECONDS, _MIN_CORRECTION_FRACTION * remaining_seconds)
        if self._logged_end_time is None:
            log.info(f"Extracting takes about {format_duration(remaining_seconds)}.")
        elif abs(end_time - self._logged_end_time) > tolerance:
            log.info(f"Extracting now has about {format_duration(remaining_seconds)} left.")
        else:
            return
        self._logged_end_time = end_time
