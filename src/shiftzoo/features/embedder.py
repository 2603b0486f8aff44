"""Compute the features of new inputs with the models that a run records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from shiftzoo.data import Inputs, RowIds, split_into_chunks
from shiftzoo.data.screening import compute_content_digest
from shiftzoo.encoders.pool import open_pool
from shiftzoo.encoders.precision import PredictionWorkload
from shiftzoo.encoders.weights import TunedState, Weights, locate_weights
from shiftzoo.features.extractor import FeatureExtractor
from shiftzoo.features.records import FeatureKey, ModelRecord
from shiftzoo.features.store import StoredFeatures
from shiftzoo.images.decoding import Item
from shiftzoo.readers.dispatch import UNNAMED_MODEL
from shiftzoo.runtime.device import CPU
from shiftzoo.runtime.errors import ModelError, ShiftzooError
from shiftzoo.runtime.progress import track_progress

_JOBS_PER_THREAD = 64  # in one batch


@dataclass(frozen=True)
class EmbeddedBatch:
    """The features of a batch of rows.

    Attributes:
        row_ids: The rows.
        features: Each model's raw features, of shape (row_count, width), with NaN in an unreadable row.
        errors: Each row's decoding error, which is empty if the row was read.
        digests: Each row's content digest in hexadecimal, which is empty if it is unknown.
    """

    row_ids: RowIds
    features: dict[str, torch.Tensor]
    errors: list[str]
    digests: list[str]

    def concatenate_features(self) -> torch.Tensor:
        """Join the columns of all models."""
        return torch.cat(list(self.features.values()), 1)

    def require_readable(self, inputs: Inputs) -> None:
        """Raise if any row is unreadable."""
        for row_id, error in zip(self.row_ids, self.errors, strict=True):
            if error:
                raise ShiftzooError(f"{inputs.names[row_id]} cannot be used: {error}.")


def find_readable_rows(inputs: Inputs, row_ids: Sequence[int] | RowIds, errors: Sequence[str]) -> np.ndarray:
    """Return a boolean mask of the rows whose entry in `errors` is empty, or raise if there is no such row."""
    is_readable = np.array(errors) == ""
    if not is_readable.any():
        raise ShiftzooError(f"No input can be read. {inputs.names[row_ids[0]]}: {errors[0]}.")
    return is_readable


@dataclass(frozen=True)
class Embedder:
    """A run's models, which are located and loaded on first use.

    Attributes:
        models: The record of each model, by name, in the order of the columns of `Predictor.embed`.
        encoder_directories: The directory of each model whose files came with the run.
        device: The name of the requested device.
        precision: The requested precision; see `resolve_precision`.
        finetuned_weights: The state of each fine-tuned model.
    """

    models: Mapping[str, ModelRecord]
    encoder_directories: Mapping[str, Path]
    device: str
    precision: str = "auto"
    finetuned_weights: Mapping[str, TunedState] = field(default_factory=dict)

    @property
    def takes_text(self) -> bool:
        """Whether the models encode texts rather than images."""
        return any(record.spec.loader == "sentence" for record in self.models.values())

    @property
    def feature_keys(self) -> list[FeatureKey]:
        """The key of each model that has one."""
        return [record.key for record in self.models.values() if record.key]

    @cached_property
    def weights(self) -> list[Weights]:
        """Each model's files, verified to be those on whose features the head was trained."""
        return [self._locate_weights(name, record) for name, record in self.models.items()]

    @cached_property
    def float32_embedder(self) -> Embedder:
        """The same models in float32 on the CPU, which gives the same features on every machine."""
        return replace(self, device="cpu", precision="float32")

    @cached_property
    def quantization_noise(self) -> list[torch.Tensor]:
        """Samples of the error that int8 adds to each model's features, of shape (sample_count, width).

        They are zero for a model that does not run in int8, and the list is empty if none does.
        """
        int8_samples = {
            name: torch.from_numpy(self._extractor.pool.get_conversion(config.weights).get_quantization_noise())
            for name, config in zip(self.models, self._extractor.configs, strict=True)
            if config.precision == "int8"
        }
        sample_count = max(map(len, int8_samples.values()), default=0)
        if not sample_count:
            return []
        return [int8_samples.get(name, torch.zeros(sample_count, record.width)) for name, record in self.models.items()]

    def embed_batches(
        self, inputs: Inputs, row_ids: RowIds | None = None, write_cache: bool = False
    ) -> Iterator[EmbeddedBatch]:
        """Iterate over the features of `row_ids`, or of all rows, in batches.

        Cached rows are read from the cache. With `write_cache`, the other rows are written to it.
        """
        if row_ids is None:
            row_ids = np.arange(len(inputs))
        if not len(row_ids):
            raise ShiftzooError("There are no rows to predict on.")
        if inputs.modality == "features":
            return self._read_batches(inputs, row_ids)
        return self._extract_batches(inputs, row_ids, write_cache)

    def embed_rows(self, inputs: Inputs, row_ids: RowIds, write_cache: bool = True) -> EmbeddedBatch:
        """Return the result of `embed_batches` as a single batch."""
        batches = list(self.embed_batches(inputs, row_ids, write_cache))
        features = {name: torch.cat([batch.features[name] for batch in batches]) for name in self.models}
        errors = [error for batch in batches for error in batch.errors]
        digests = [digest for batch in batches for digest in batch.digests]
        return EmbeddedBatch(row_ids, features, errors, digests)

    def _locate_weights(self, name: str, record: ModelRecord) -> Weights:
        """Find a model's files, and raise unless they have the fingerprint in its `record`."""
        if record.key is None:
            raise ShiftzooError(
                f"This run takes only features: nothing records which model made {name!r}. "
                "Give it features, or fit on the output of `shiftzoo extract`."
            )
        weights = locate_weights(
            record.spec,
            record.revision,
            bundled_directory=self.encoder_directories.get(name),
            preprocessing_version=record.key.recipe,
            pinned_fingerprint=record.key.weights,
        )
        if record.tuned:
            weights = weights.with_tuned_state(self.finetuned_weights[name], name)
        if weights.fingerprint != record.key.weights:
            raise ModelError(f"The weights of {name} have changed since this run was fitted. Fit it again.")
        return weights

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        """An extractor with the run's models, each with its recorded preprocessing."""
        weights_by_model = self.weights  # first, since its error is the most specific for a run that has no encoder
        pool = open_pool(self.device, precision=self.precision, workload=PredictionWorkload())
        extractor = FeatureExtractor(pool)
        for weights, key, record in zip(weights_by_model, self.feature_keys, self.models.values(), strict=True):
            config = pool.configure_encoder(
                weights, key.preprocessing, PredictionWorkload(fitted_precision=key.precision)
            )
            extractor.add_model(config, replace(key, precision=config.precision), record.width)
        return extractor

    def _extract_batches(self, inputs: Inputs, row_ids: RowIds, write_cache: bool) -> Iterator[EmbeddedBatch]:
        """Yield the features of images or texts."""
        extractor = self._extractor
        if (inputs.modality == "text") != self.takes_text:
            raise ShiftzooError(f"This run takes {'text' if self.takes_text else 'images'}, not {inputs.modality}.")
        batch_size = _JOBS_PER_THREAD * extractor.count_concurrent_rows()
        with track_progress("Predicting", len(row_ids)) as advance:
            for batch_row_ids in split_into_chunks(row_ids, batch_size):
                items = [inputs.items[row_id] for row_id in batch_row_ids]
                digests = np.array([_compute_cache_digest(item, write_cache) for item in items], dtype=object)
                matrices, errors = extractor.extract_features(items, digests, write_cache, advance)
                features = dict(zip(self.models, map(torch.from_numpy, matrices), strict=True))
                yield EmbeddedBatch(batch_row_ids, features, errors, [digest.hex() for digest in digests])

    def _read_batches(self, inputs: Inputs, row_ids: RowIds) -> Iterator[EmbeddedBatch]:
        """Yield the features from the matrices in `inputs` that match the run's models."""
        inputs = self._split_unnamed_matrix(inputs)
        store = StoredFeatures(inputs, CPU)
        matrix_names = {name: _find_matching_matrix(name, record, store.models) for name, record in self.models.items()}
        for batch_row_ids in split_into_chunks(row_ids):
            row_count = len(batch_row_ids)
            digests = (
                inputs.fingerprints.take(batch_row_ids).list_digests() if inputs.fingerprints else [b""] * row_count
            )
            features = {name: store.get(matrix_name, batch_row_ids) for name, matrix_name in matrix_names.items()}
            yield EmbeddedBatch(batch_row_ids, features, [""] * row_count, [digest.hex() for digest in digests])

    def _split_unnamed_matrix(self, inputs: Inputs) -> Inputs:
        """Split a single unnamed matrix into one for each model, if it is as wide as all models together."""
        widths = [record.width for record in self.models.values()]
        if list(inputs.features) != [UNNAMED_MODEL] or inputs.features[UNNAMED_MODEL].shape[1] != sum(widths):
            return inputs
        matrices = np.split(inputs.features[UNNAMED_MODEL], np.cumsum(widths)[:-1], axis=1)
        return replace(inputs, features=dict(zip(self.models, matrices, strict=True)), manifest={})


def _compute_cache_digest(item: Item, write_cache: bool) -> bytes:
    """Compute an item's content digest, or return an empty one where a cache lookup does not justify the cost."""
    # Hashing an image in memory is as slow as decoding one, and a stream of such images seldom repeats.
    if write_cache or isinstance(item, Path | bytes | str):
        return compute_content_digest(item)
    return b""


def _find_matching_matrix(name: str, expected: ModelRecord, available: Mapping[str, ModelRecord]) -> str:
    """Return the name of the matrix in `available` that has the features of the run's model `name`.

    A matrix matches by its key. If it or `expected` has no key, it matches by its name and width.
    """
    for matrix_name, record in available.items():
        if record.describe_difference(expected) is None:
            return matrix_name
    if expected.tuned and name not in available:
        raise ShiftzooError(
            f"This run has a fine-tuned encoder, {name}, which no other features match. "
            "Give it the images, or fit with `tune='off'`."
        )
    matrix_name = name if name in available else name.rpartition("/")[2]
    candidate = available.get(matrix_name)
    if candidate is None or candidate.width != expected.width:
        listing = ", ".join(f"{other_name} ({record.width} wide)" for other_name, record in available.items())
        raise ShiftzooError(f"This run needs the features of {name} ({expected.width} wide), but was given: {listing}.")
    if expected.key and candidate.key:
        raise ShiftzooError(
            f"{matrix_name} does not suit this run: it was extracted with {candidate.describe_difference(expected)}."
        )
    return matrix_name
