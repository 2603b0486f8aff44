"""Whether a run was trained on a row, on a copy of it or on its unit, so that no such row is scored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, split_into_chunks
from shiftzoo.data.folds import find_leaked_samples
from shiftzoo.data.inputs import SampleFingerprints
from shiftzoo.data.names import compute_name_key, encode_values, normalize_unit
from shiftzoo.data.screening import can_identify_rows, find_near_duplicates_cached, validate_and_fingerprint
from shiftzoo.features.store import FeatureStore
from shiftzoo.model.ensemble import FeaturesByModel
from shiftzoo.runtime.cache import KEY_BYTES, compute_digest
from shiftzoo.runtime.progress import log
from shiftzoo.stats.sampling import cluster_near_duplicates, find_connected_components, find_first_indices
from shiftzoo.stats.scaling import MIN_EMBEDDING_WIDTH

_PROJECTION_WIDTH = 64
_DISTANCES_PER_CHUNK = 2**24
# Upper bounds on the distance to the nearest row over the distance to the second nearest (Lowe's ratio test).
_NEAR_DUPLICATE_RATIO = 0.4  # for an edited copy, or the same image in int8
_ROUNDING_RATIO = 0.05


@dataclass(frozen=True)
class TrainingFingerprints:
    """What a run stores to recognize the rows that `fit` trained on. By default, it recognizes none.

    Attributes:
        identities: The digests of the rows, and the thumbnails of images.
        projection: A random matrix of shape (width, 64) on the first model's raw features.
        points: The distinct rows after that projection. They serve where either side has only features.
        unit_name_digests: Of each named unit together with its domain's name, of shape (unit_count, KEY_BYTES).
    """

    identities: SampleFingerprints | None = None
    projection: Tensor | None = None
    points: Tensor | None = None
    unit_name_digests: np.ndarray | None = None

    @classmethod
    def from_dataset(
        cls, data: Dataset, extracted: Dataset, store: FeatureStore, model_name: str
    ) -> TrainingFingerprints:
        """Fingerprint `data`, of which only the rows in `extracted` have the features of `model_name` in `store`."""
        identities = data.fingerprints.take(data.row_ids) if data.fingerprints else None
        unit_name_digests = np.unique(_digest_units(data), axis=0) if data.inputs.units else None
        sample_features = store.get(model_name, extracted.sample(64).row_ids)
        if not can_identify_rows(sample_features.cpu().numpy()):
            return cls(identities, unit_name_digests=unit_name_digests)
        projection = _draw_projection(store.models[model_name].width)
        points = torch.cat(
            [store.get(model_name, chunk).cpu() @ projection for chunk in split_into_chunks(extracted.row_ids)]
        )
        # Equal rows are stored once, or each would be its own second nearest neighbor.
        distinct_indices = np.unique(find_first_indices(points.double().sum(1).numpy()))
        return cls(identities, projection, points[torch.from_numpy(distinct_indices)], unit_name_digests)


class LabelRecord(msgspec.Struct, frozen=True):
    """One labelled row of a site. Runs store it, so a new field needs a default.

    Attributes:
        label: The class name.
        digest: Of the image or text, in hexadecimal, since int8 features differ between CPUs.
        unit: The unit's name, or an empty string.
        duplicate_id: Shared by the copies of one image.
        is_sampled: Whether the row is part of a random sample of the site.
        is_training_row: Whether `fit` trained on it.
        held_out_prediction: At a site with a network, the class name and the confidence from the fold without it.
    """

    label: str
    digest: str = ""
    unit: str = ""
    duplicate_id: int | None = None
    is_sampled: bool = False
    is_training_row: bool = False
    held_out_prediction: tuple[str, float] | None = None


@dataclass(frozen=True)
class StoredLabels:
    """A site's labelled rows.

    Attributes:
        features: The raw features of the run's models, concatenated to shape (row_count, width).
        records: One for each row.
    """

    features: Tensor
    records: list[LabelRecord]

    def __len__(self) -> int:
        return len(self.records)

    @property
    def labels(self) -> list[str]:
        """Each row's class name."""
        return [record.label for record in self.records]

    @property
    def digests(self) -> list[str]:
        """Each row's content digest, or an empty string."""
        return [record.digest for record in self.records]

    @property
    def duplicate_ids(self) -> np.ndarray:
        """A code per row, shared by copies."""
        ids = [record.duplicate_id for record in self.records]
        return encode_values(("row", index) if value is None else value for index, value in enumerate(ids))

    @property
    def cluster_ids(self) -> np.ndarray:
        """A code per row, shared by the rows of a unit and their copies."""
        return find_connected_components(encode_units([record.unit for record in self.records]), self.duplicate_ids)

    def select(self, mask: np.ndarray) -> StoredLabels:
        """Keep the rows where `mask` is true."""
        records = [self.records[index] for index in np.flatnonzero(mask)]
        return StoredLabels(self.features[torch.as_tensor(mask)], records)

    def match(
        self, features: Tensor, digests: Sequence[str], with_copies: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Match new rows with these, by digest or else by features.

        Args:
            features: The new rows' concatenated raw features, or `RowSignatures.points`.
            digests: The new rows' content digests.
            with_copies: Match edited copies too.

        Returns:
            Each new row's index among these or -1, and a mask of these rows that have a match.
        """
        indices = np.full(len(digests), -1)
        is_matched = np.zeros(len(self), dtype=bool)
        stored = self.features if features.shape[1] == self.features.shape[1] else _project(self.features)
        if stored.shape[1] == features.shape[1]:
            max_ratio = _NEAR_DUPLICATE_RATIO if with_copies else _ROUNDING_RATIO
            indices, is_matched = _match_feature_duplicates(features, stored, max_ratio)
        index_by_digest = {record.digest: index for index, record in enumerate(self.records) if record.digest}
        indices = np.array([index_by_digest.get(key, index) for key, index in zip(digests, indices, strict=True)])
        shared_digests = index_by_digest.keys() & set(digests)
        return indices, is_matched | np.array([record.digest in shared_digests for record in self.records])

    def match_units(self, unit_names: Sequence[str]) -> np.ndarray:
        """Return, for each of `unit_names`, the index of a labelled row of that unit, or -1."""
        index_by_unit = {normalize_unit(record.unit): index for index, record in enumerate(self.records) if record.unit}
        return np.array([index_by_unit.get(normalize_unit(name), -1) for name in unit_names])


@dataclass(frozen=True)
class RowSignatures:
    """The little that `TrainingSetIndex` needs of some rows' features, so that all rows fit in memory.

    Attributes:
        is_duplicate: Whether each row's features are nearly those of a row that `fit` trained on.
        points: The rows' concatenated features in at most 64 columns. It has none if the run has no site labels.
        digests: The rows' content digests.
    """

    is_duplicate: np.ndarray
    points: Tensor
    digests: list[str]

    @classmethod
    def concatenate(cls, batches: Sequence[RowSignatures]) -> RowSignatures:
        """Join the rows of `batches`."""
        return cls(
            is_duplicate=np.concatenate([batch.is_duplicate for batch in batches]),
            points=torch.cat([batch.points for batch in batches]),
            digests=[key for batch in batches for key in batch.digests],
        )


@dataclass(frozen=True)
class TrainingSetIndex:
    """The rows that a run has learned from: those of `fit`, and the labelled ones of its site.

    A lookup has two passes, each of which returns a mask: `find_by_content` needs no features, so the rows that it
    finds need not be encoded, and `find_by_signatures` finds the rest.

    Attributes:
        fingerprints: Of the rows of `fit`.
        site_labels: The site's labelled rows.
        site_unit_digests: The content digests of the site's rows whose unit has a label.
    """

    fingerprints: TrainingFingerprints
    site_labels: StoredLabels | None = None
    site_unit_digests: Sequence[str] = ()

    def screen(self, data: Dataset) -> Dataset:
        """Drop the unreadable rows of `data`, and digest the others in the way that the training rows were."""
        identities = self.fingerprints.identities
        if identities is None or identities.model not in data.inputs.features:
            return validate_and_fingerprint(data)
        return validate_and_fingerprint(
            replace(data, inputs=replace(data.inputs, fingerprints=None)), [identities.model]
        )

    def find_by_content(self, data: Dataset) -> np.ndarray:
        """Find the rows that `fit` trained on, their copies, and the other rows of their units."""
        return self._find_content_duplicates(data) | self._find_training_units(data)

    def compute_signatures(self, data: Dataset, features: FeaturesByModel, digests: list[str]) -> RowSignatures:
        """Reduce one batch of `data`, whose `features` has all of the run's models in order."""
        points = torch.empty(len(digests), 0)
        if self.site_labels:
            points = _project(torch.cat(list(features.values()), 1))
        return RowSignatures(self._find_feature_duplicates(data, features), points, digests)

    def find_by_signatures(self, data: Dataset, signatures: RowSignatures) -> np.ndarray:
        """Find the rows with a training row's features, and those that share a unit or a copy with a site label."""
        labels = self.site_labels
        if not labels:
            return signatures.is_duplicate
        indices, _ = labels.match(signatures.points, signatures.digests, with_copies=True)
        is_labelled = indices >= 0
        is_labelled |= labels.match_units(data.inputs.get_unit_names(data.row_ids)) >= 0
        is_labelled |= np.isin(signatures.digests, self.site_unit_digests)
        if data.inputs.units is None and not self.site_unit_digests and any(record.unit for record in labels.records):
            log.warning("Only the site's labelled rows had units, and this data has none. Its rows count as new units.")
        return signatures.is_duplicate | np.isin(
            data.independent_cluster_ids, data.independent_cluster_ids[is_labelled]
        )

    def find_fit_duplicates(self, data: Dataset, features: FeaturesByModel) -> np.ndarray:
        """Find only the rows that `fit` trained on and their copies, in one pass."""
        return self._find_content_duplicates(data) | self._find_feature_duplicates(data, features)

    def _find_content_duplicates(self, data: Dataset) -> np.ndarray:
        """Find the exact and edited copies of the rows of `fit`, by digest and thumbnail."""
        training = self.fingerprints.identities
        if training is None or data.fingerprints is None:
            return np.zeros(len(data), dtype=bool)
        new = data.fingerprints.take(data.row_ids)
        training_keys = set(training.list_digests())
        is_exact = np.array([key in training_keys for key in new.list_digests()])
        is_copy = is_exact.copy()
        if training.thumbnail_signatures is not None and new.thumbnail_signatures is not None and not is_exact.all():
            training_count = len(training.thumbnail_signatures)
            thumbnails = np.concatenate([training.thumbnail_signatures, new.thumbnail_signatures[~is_exact]])
            cluster_ids = cluster_near_duplicates(
                np.arange(len(thumbnails)), find_near_duplicates_cached(thumbnails, training_count)
            )
            is_copy[~is_exact] = np.isin(cluster_ids[training_count:], cluster_ids[:training_count])
        return find_leaked_samples(data.domains, is_exact, is_copy)

    def _find_training_units(self, data: Dataset) -> np.ndarray:
        """Find the rows whose unit `fit` trained on. Domains may number their units alike, so both must match."""
        if self.fingerprints.unit_name_digests is None or data.inputs.units is None:
            return np.zeros(len(data), dtype=bool)
        training_keys = {key.tobytes() for key in self.fingerprints.unit_name_digests if key.any()}
        return np.array([key.tobytes() in training_keys for key in _digest_units(data)])

    def _find_feature_duplicates(self, data: Dataset, features: FeaturesByModel) -> np.ndarray:
        """Find the rows of `features` that nearly equal a row of `fit`, unless thumbnails can decide."""
        raw = next(iter(features.values()))
        fingerprints = self.fingerprints
        has_thumbnails = all(
            identities is not None and identities.thumbnail_signatures is not None
            for identities in (fingerprints.identities, data.fingerprints)
        )
        points = fingerprints.points
        if has_thumbnails or fingerprints.projection is None or points is None or len(points) < 2:
            return np.zeros(len(raw), dtype=bool)
        return _find_nearest_points(raw @ fingerprints.projection, points, _NEAR_DUPLICATE_RATIO) >= 0


def encode_units(unit_names: Sequence[str]) -> np.ndarray:
    """Give the rows of each unit one code. A row with an empty unit name gets a code to itself."""
    return encode_values(normalize_unit(name) or index for index, name in enumerate(unit_names))


def _digest_units(data: Dataset) -> np.ndarray:
    """Digest each row's domain and unit to shape (row_count, KEY_BYTES), with zeros for a row that has no unit."""
    domain_keys = list(map(compute_name_key, data.domain_names))
    unit_keys = map(normalize_unit, data.inputs.get_unit_names(data.row_ids))
    keys = [
        compute_digest(ascii((domain_keys[domain], unit_key)).encode()) if unit_key else bytes(KEY_BYTES)
        for domain, unit_key in zip(data.domains, unit_keys, strict=True)
    ]
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)


def _draw_projection(width: int) -> Tensor:
    """Draw the fixed Gaussian random projection for features of this `width`."""
    return torch.randn(width, _PROJECTION_WIDTH, generator=torch.Generator().manual_seed(0))


def _project(features: Tensor) -> Tensor:
    """Reduce `features` to at most `_PROJECTION_WIDTH` columns."""
    width = features.shape[1]
    return features if width <= _PROJECTION_WIDTH else features @ _draw_projection(width)


def _match_feature_duplicates(new: Tensor, known: Tensor, max_ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each row of `new`'s index in `known` or -1, and a mask of the rows of `known` that have a match."""
    distinct_rows, codes = torch.cat([new, known]).unique(dim=0, return_inverse=True)
    new_codes, known_codes = np.split(codes.numpy(), [len(new)])
    matched_codes = np.where(np.isin(known_codes, new_codes), known_codes, -1)
    # With few columns, unrelated rows are often close, so only equal rows match.
    if known.shape[1] >= MIN_EMBEDDING_WIDTH and len(distinct_rows) > 2:
        nearest_codes = _find_nearest_points(known, distinct_rows, max_ratio, skip_count=1)
        matched_codes = np.where(matched_codes >= 0, matched_codes, nearest_codes)
    index_by_code = {code: index for index, code in enumerate(matched_codes.tolist())}
    indices = np.array([index_by_code.get(code, -1) for code in new_codes.tolist()])
    return indices, np.isin(matched_codes, new_codes)


def _find_nearest_points(queries: Tensor, points: Tensor, max_ratio: float, skip_count: int = 0) -> np.ndarray:
    """Return the index of each query's nearest point, or -1 if it fails the ratio test against the second nearest.

    `skip_count` is 1 where each query is itself among `points`.
    """
    # `cdist` uses matrix products, which lose small distances between points that are far from the origin.
    center = points.mean(0)
    centered_points = points - center
    chunk_size = max(1, _DISTANCES_PER_CHUNK // len(points))
    neighbors = [
        torch.cdist(chunk, centered_points).topk(2 + skip_count, largest=False)
        for chunk in (queries - center).split(chunk_size)
    ]
    distances = torch.cat([chunk.values for chunk in neighbors])[:, skip_count:]
    indices = torch.cat([chunk.indices for chunk in neighbors])[:, skip_count:]
    return torch.where(distances[:, 0] < max_ratio * distances[:, 1], indices[:, 0], -1).numpy()
