"""The `Dataset` type, into which every kind of labeled data is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from shiftzoo.data.inputs import Inputs, RowIds, RowMap, SampleFingerprints
from shiftzoo.data.names import match_names, sort_class_names
from shiftzoo.runtime.errors import build_unknown_name_error
from shiftzoo.stats.sampling import (
    cluster_near_duplicates,
    draw_stratified_order,
    find_connected_components,
    rank_within_groups,
)

LabelType = Literal["str", "int", "float", "bool"]

# A class is rare if it meets both limits.
_RARE_CLASS_MAX_ROW_COUNT = 2
_RARE_CLASS_MAX_FRACTION = 0.05  # of the median class size


@dataclass(frozen=True, eq=False)
class Dataset:
    """An immutable, labeled subset of the rows of `inputs`.

    The arrays from `row_ids` to `in_test_split` have shape (row_count,) and cover only this subset, so a subset
    cannot leak the label of another row. `validate_and_fingerprint` fills in `content_ids`, `near_duplicate_pairs`,
    `fingerprints` and `image_metadata`.

    Attributes:
        inputs: All rows that were read, including those outside this subset.
        row_ids: Each row's index into `inputs`.
        labels: Each row's index into `classes`.
        domains: Each row's index into `domain_names`.
        groups: Each row's cross-validation group. The rows of a group are held out together; see `assign_groups`.
        units: Each row's unit id (a patient, slide or video). No fold splits a unit.
        content_ids: An id that exact duplicates have in common.
        in_test_split: Whether each row belongs to a test split.
        classes: The class names.
        domain_names: The domain names.
        label_type: The type of the labels that a Python caller passed.
        seed: The seed of every sample and random split of these rows.
        skipped: The name of each skipped input, with the reason.
        notes: Warnings from reading the data.
        layout_description: How a directory or a table was interpreted.
        near_duplicate_pairs: Pairs of content ids of near duplicates, of shape (pair_count, 2).
        fingerprints: The digests and thumbnail signatures, indexed by row id.
        image_metadata: A structured array of aspect ratios and intensity extremes, indexed by row id.
        sampling_weights: Importance weights, indexed by row id, for a sample whose class priors differ from those
            of the full data.
    """

    inputs: Inputs
    row_ids: RowIds
    labels: np.ndarray
    domains: np.ndarray
    groups: np.ndarray
    units: np.ndarray
    content_ids: np.ndarray
    in_test_split: np.ndarray
    classes: tuple[str, ...]
    domain_names: tuple[str, ...]
    label_type: LabelType = "str"
    seed: int = 0
    skipped: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()
    layout_description: str = ""
    near_duplicate_pairs: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    fingerprints: SampleFingerprints | None = None
    image_metadata: np.ndarray | None = None
    sampling_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        columns = (
            self.row_ids,
            self.labels,
            self.domains,
            self.groups,
            self.units,
            self.content_ids,
            self.in_test_split,
        )
        for column in columns:
            column.setflags(write=False)

    def __len__(self) -> int:
        return len(self.row_ids)

    @cached_property
    def duplicate_cluster_ids(self) -> np.ndarray:
        """For each row, an id that exact and near duplicates have in common.

        Only the rows of this subset form clusters, so a held-out row cannot connect two training rows.
        """
        return cluster_near_duplicates(self.content_ids, self.near_duplicate_pairs)

    @cached_property
    def independent_cluster_ids(self) -> np.ndarray:
        """For each row, an id that the rows of a unit and their duplicates have in common.

        Rows with the same id are not statistically independent.
        """
        return find_connected_components(self.units, self.duplicate_cluster_ids)

    @property
    def row_weights(self) -> np.ndarray:
        """Each row's weight in training, which is 1 unless `sampling_weights` is set."""
        if self.sampling_weights is None:
            return np.ones(len(self))
        return self.sampling_weights[self.row_ids]

    @property
    def duplicate_weights(self) -> np.ndarray:
        """Each row's weight in a metric: its training weight divided by the size of its duplicate cluster."""
        cluster_sizes = np.bincount(self.duplicate_cluster_ids)
        return self.row_weights / cluster_sizes[self.duplicate_cluster_ids]

    @cached_property
    def is_rare_class(self) -> np.ndarray:
        """Whether each row's class is so much rarer than the others that its label is probably a typo."""
        class_counts = np.bincount(self.labels)
        median_count = np.median(class_counts[class_counts > 0])
        is_rare = (class_counts <= _RARE_CLASS_MAX_ROW_COUNT) & (class_counts < _RARE_CLASS_MAX_FRACTION * median_count)
        return is_rare[self.labels]

    def filter_rows(self, mask: np.ndarray) -> Dataset:
        """Return the rows where the boolean `mask` is true."""
        return self._select_indices(np.flatnonzero(mask))

    def take(self, row_ids: RowIds) -> Dataset:
        """Return the rows with `row_ids`, in that order. Raise `LookupError` for a row outside this subset."""
        return self._select_indices(self._index_by_row_id.get(row_ids))

    def split_by_group(self) -> dict[int, Dataset]:
        """Split the rows into one subset per cross-validation group, keyed by group id."""
        return {int(group): self.filter_rows(self.groups == group) for group in np.unique(self.groups)}

    def remove_unused_categories(self) -> Dataset:
        """Remove the classes and domains that have no row, renumber the rest, and reset the groups to the domains."""
        classes = tuple(sort_class_names(self.classes[code] for code in np.unique(self.labels)))
        code_by_name = {name: code for code, name in enumerate(classes)}
        new_class_codes = np.array([code_by_name.get(name, -1) for name in self.classes], dtype=np.int64)
        present_domains, domains = np.unique(self.domains, return_inverse=True)
        return replace(
            self,
            labels=new_class_codes[self.labels],
            domains=domains,
            groups=domains,
            classes=classes,
            domain_names=tuple(self.domain_names[code] for code in present_domains),
        )

    def shuffle_stratified(self) -> Dataset:
        """Shuffle the rows so that every prefix has groups of equal size, each with that group's class priors."""
        return self._select_indices(self._stratified_indices)

    def sample(self, size: int) -> Dataset:
        """Return the first `size` rows of `shuffle_stratified`, in input order.

        Samples are therefore nested: a larger sample contains every smaller one.
        """
        return self._select_indices(np.sort(self._stratified_indices[:size]))

    def sample_with_minimum(self, size: int, rows_per_class: int, rows_per_domain: int = 0) -> Dataset:
        """Extend `sample(size)` until each class has `rows_per_class` rows and each domain has `rows_per_domain`.

        A class or domain with fewer rows is included in full.
        """
        shuffled_data = self.shuffle_stratified()
        is_selected = np.arange(len(self)) < size
        is_selected |= rank_within_groups(shuffled_data.labels) < rows_per_class
        is_selected |= rank_within_groups(shuffled_data.domains) < rows_per_domain
        return self.take(np.sort(shuffled_data.row_ids[is_selected]))

    def reweight_to(self, population: Dataset) -> Dataset:
        """Set `sampling_weights` so that the joint distribution of domain and class matches that of `population`."""
        sample_counts = self.count_by_domain_and_class()
        population_counts = population.count_by_domain_and_class()
        ratios = population_counts[self.domains, self.labels] / sample_counts[self.domains, self.labels]
        weights = np.zeros(len(self.inputs))
        weights[self.row_ids] = ratios / ratios.mean()
        return replace(self, sampling_weights=weights)

    def count_by_domain_and_class(self) -> np.ndarray:
        """Count the rows of each domain and class, in an array of shape (domain_count, class_count)."""
        domain_count = len(self.domain_names)
        class_count = len(self.classes)
        cell_ids = self.domains * class_count + self.labels
        return np.bincount(cell_ids, minlength=domain_count * class_count).reshape(domain_count, class_count)

    def encode_labels(self, classes: Sequence[str]) -> np.ndarray:
        """Encode each row's label as an index into `classes`, or as -1 if its class is not in that list."""
        return match_names(self.classes, classes)[self.labels]

    def get_domain_code(self, name: str) -> int:
        """Return the index of `name` in `domain_names`. Raise `ShiftzooError` for an unknown domain."""
        code = int(match_names([name], self.domain_names)[0])
        if code < 0:
            raise build_unknown_name_error("domain", name, self.domain_names)
        return code

    def _select_indices(self, indices: np.ndarray) -> Dataset:
        """Return the rows at `indices`, which are positions in this subset and not row ids."""
        return replace(
            self,
            row_ids=self.row_ids[indices],
            labels=self.labels[indices],
            domains=self.domains[indices],
            groups=self.groups[indices],
            units=self.units[indices],
            content_ids=self.content_ids[indices],
            in_test_split=self.in_test_split[indices],
        )

    @cached_property
    def _index_by_row_id(self) -> RowMap[np.ndarray]:
        """Each row id's position in this subset."""
        return RowMap(self.row_ids, np.arange(len(self)))

    @cached_property
    def _stratified_indices(self) -> np.ndarray:
        """The permutation that `shuffle_stratified` applies."""
        return draw_stratified_order(self.groups, self.labels, self.seed)
