"""Cross-validation folds and their scoring.

No fold validates on a row whose unit or duplicate is among its training rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from shiftzoo.data.dataset import Dataset
from shiftzoo.data.inputs import RowIds
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.stats.sampling import assign_stratified_group_folds
from shiftzoo.stats.uncertainty import (
    compute_group_means,
    compute_paired_difference,
    compute_row_weights,
    estimate_selection_optimism,
)

TEST_SPLIT = "the test split"  # stored in runs, and compared on loading
MAX_GROUP_COUNT = 6
_SINGLE_DOMAIN_GROUP_COUNT = 5
_MAX_NEAR_DUPLICATE_FRACTION = 0.75  # of a domain's rows that are not exact duplicates


@dataclass(frozen=True)
class Fold:
    """The row ids to train on, and the row ids to validate on."""

    train_row_ids: RowIds
    validation_row_ids: RowIds


def assign_groups(data: Dataset, seed: int) -> Dataset:
    """Assign the groups that cross-validation holds out, and store `seed` in the result.

    Each domain is a group. More than `MAX_GROUP_COUNT` domains are merged into that many groups, and a single domain
    is split into random groups of whole units.
    """
    domain_sizes = np.bincount(data.domains)
    if len(domain_sizes) == 1:
        groups = assign_stratified_group_folds(data.labels, data.units, _SINGLE_DOMAIN_GROUP_COUNT, seed)
    elif len(domain_sizes) > MAX_GROUP_COUNT:
        groups = _partition_domains(domain_sizes)[data.domains]
    else:
        groups = data.domains
    return replace(data, groups=groups, seed=seed)


def _partition_domains(domain_sizes: np.ndarray) -> np.ndarray:
    """Return each domain's group, by greedy balancing: the largest remaining domain joins the smallest group."""
    group_by_domain = np.empty(len(domain_sizes), dtype=np.int64)
    group_sizes = np.zeros(MAX_GROUP_COUNT)
    for domain in np.argsort(-domain_sizes, kind="stable"):
        smallest_group = group_sizes.argmin()
        group_by_domain[domain] = smallest_group
        group_sizes[smallest_group] += domain_sizes[domain]
    return group_by_domain


def list_group_names(data: Dataset) -> list[str]:
    """List a display name for each group: its first domain, and the number of other domains in it."""
    names = []
    for group_data in data.split_by_group().values():
        first_domain, *other_domains = np.unique(group_data.domains)
        name = data.domain_names[first_domain]
        names.append(f"{name} and {len(other_domains)} more" if other_domains else name)
    return names


def prepare_training_set(data: Dataset, seed: int) -> Dataset:
    """Prepare `data` for training, as if no other rows had been read.

    This removes unused classes and domains, merges the units that duplicates connect, and assigns the groups.
    """
    if seed < 0:
        raise ShiftzooError(f"`seed={seed}` must not be negative.")
    data = replace(data.remove_unused_categories(), units=data.independent_cluster_ids)
    if len(data.classes) < 2:
        raise ShiftzooError(f"The training rows contain only one class, {data.classes[0]!r}. Provide at least two.")
    return assign_groups(data, seed)


def build_fold(data: Dataset, train_mask: np.ndarray, validation_mask: np.ndarray) -> Fold:
    """Build a fold from two row masks, dropping the validation rows whose unit or duplicate is a training row."""

    def find_overlap(ids: np.ndarray) -> np.ndarray:
        return np.isin(ids, ids[train_mask])

    has_training_unit = find_overlap(data.units)
    is_exact_duplicate = find_overlap(data.content_ids)
    is_duplicate = find_overlap(data.duplicate_cluster_ids)
    is_leaked = has_training_unit | find_leaked_samples(data.domains, is_exact_duplicate, is_duplicate)
    return Fold(train_row_ids=data.row_ids[train_mask], validation_row_ids=data.row_ids[validation_mask & ~is_leaked])


def find_leaked_samples(domains: np.ndarray, is_exact_duplicate: np.ndarray, is_duplicate: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that duplicate a training row, or probably do.

    If near duplicates exceed `_MAX_NEAR_DUPLICATE_FRACTION` of a domain, the mask covers the whole domain, because
    its other rows are probably near duplicates that were not detected.

    Args:
        domains: Each row's domain code.
        is_exact_duplicate: Whether each row has the same content as a training row.
        is_duplicate: Whether each row is in the duplicate cluster of a training row.
    """
    near_duplicate_counts = np.bincount(domains, is_duplicate & ~is_exact_duplicate)
    inexact_counts = np.bincount(domains, ~is_exact_duplicate)
    is_duplicated_domain = near_duplicate_counts > _MAX_NEAR_DUPLICATE_FRACTION * inexact_counts
    return is_exact_duplicate | is_duplicate | is_duplicated_domain[domains]


def compute_test_mask(data: Dataset, test_domain: str | None) -> np.ndarray:
    """Return a mask of the rows that training and model selection must not use: `test_domain` and any test split."""
    test_domain_code = -1 if test_domain is None else data.get_domain_code(str(test_domain))
    test_mask = data.in_test_split | (data.domains == test_domain_code)
    if test_mask.all():
        if test_domain is None:
            advice = "Pass data that also contains the training split"
        else:
            advice = f"Remove `test_domain={test_domain!r}`"
        raise ShiftzooError(f"Nothing is left to train on once {test_domain or TEST_SPLIT} is held out. {advice}.")
    return test_mask


def build_test_fold(data: Dataset, test_domain: str | None) -> Fold:
    """Build the fold that validates on `test_domain` or, if that is None, on the test split, which may be empty."""
    if test_domain is None:
        test_name = TEST_SPLIT
        validation_mask = data.in_test_split
    else:
        test_name = test_domain
        validation_mask = data.domains == data.get_domain_code(str(test_domain))
    fold = build_fold(data, train_mask=~compute_test_mask(data, test_domain), validation_mask=validation_mask)
    if validation_mask.any() and len(fold.validation_row_ids) == 0:
        raise ShiftzooError(
            f"Every row of {test_name} has a copy, or a row of its unit, in training. Hold out other rows."
        )
    return fold


def build_leave_one_group_out_folds(data: Dataset) -> list[Fold]:
    """Build one fold per held-out group, omitting the folds that have no training row or no validation row."""
    folds = []
    for group in np.unique(data.groups):
        is_held_out = data.groups == group
        fold = build_fold(data, train_mask=~is_held_out, validation_mask=is_held_out)
        if len(fold.train_row_ids) > 0 and len(fold.validation_row_ids) > 0:
            folds.append(fold)
    if not folds:
        raise ShiftzooError(
            "No row can be held out: each has a copy, or a row of its unit, among the training rows. Remove the "
            "domains that duplicate others, use units that lie within one domain, or pass `one_domain=True`."
        )
    return folds


@dataclass(frozen=True)
class Validation:
    """The validation rows of some folds, with the weights that define the selection metric on them.

    Every array, including the arguments of the methods, has one entry per validation row, with the folds
    concatenated in order. Those arguments say whether a classifier predicted each row correctly.

    Attributes:
        folds: The folds.
        row_ids: The concatenated validation row ids.
        labels: Each row's class code, or -1 for a class that is absent from training.
        groups: Each row's cross-validation group.
        units: Each row's cluster id. The rows of a unit and their duplicates are not statistically independent.
        weights: Weights that sum to 1. All groups have equal weight, and a duplicate cluster counts as one row.
    """

    folds: list[Fold]
    row_ids: RowIds
    labels: np.ndarray
    groups: np.ndarray
    units: np.ndarray
    weights: np.ndarray

    @classmethod
    def from_folds(cls, data: Dataset, folds: list[Fold], classes: Sequence[str], metric: str) -> Validation:
        """Collect the validation rows of `folds`, encode their labels by `classes`, and weight them for `metric`."""
        held_out = data.take(np.concatenate([fold.validation_row_ids for fold in folds]))
        base_weights = held_out.duplicate_weights
        if metric == "balanced":
            # A mistyped label must not get the weight of a whole class.
            has_rare_class = np.isin(held_out.row_ids, data.row_ids[data.is_rare_class])
            base_weights = base_weights * ~has_rare_class
        return cls(
            folds=folds,
            row_ids=held_out.row_ids,
            labels=held_out.encode_labels(classes),
            groups=held_out.groups,
            units=held_out.independent_cluster_ids,
            weights=compute_row_weights(held_out.groups, held_out.labels, metric, base_weights),
        )

    def score(self, correct: np.ndarray) -> float:
        """Compute the metric from whether each row was predicted correctly."""
        return float(self.weights @ correct)

    def compute_correct_mask(self, logits: Tensor) -> np.ndarray:
        """Return whether `logits`, of shape (row_count, class_count), predicts each row's label."""
        return logits.argmax(1).numpy() == self.labels

    def group_scores(self, correct: np.ndarray) -> np.ndarray:
        """Compute the metric within each held-out group."""
        return compute_group_means(correct, self.weights, self.groups)

    def gap(self, first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
        """Compute the score of `first` minus that of `second`, and its standard error, clustered by unit."""
        return compute_paired_difference(first, second, self.weights, self.units)

    def compute_between_group_error(self, first: np.ndarray, second: np.ndarray) -> float:
        """Compute the standard error of the score difference, treating the held-out groups as a random sample."""
        differences = self.group_scores(first.astype(float) - second)
        if len(differences) < 2:
            return 0.0
        return float(differences.std(ddof=1) / np.sqrt(len(differences)))

    def is_tied(self, best: np.ndarray, other: np.ndarray, standard_errors: float = 1) -> bool:
        """Return whether `other` scores at most `standard_errors` standard errors below `best`.

        The standard error is the larger of the one over units and the one between groups.
        """
        difference, unit_error = self.gap(best, other)
        group_error = self.compute_between_group_error(best, other)
        return difference <= standard_errors * max(unit_error, group_error)

    def estimate_optimism(self, choose: Callable[[Validation], np.ndarray]) -> float:
        """Estimate the upward bias in the score of the candidate that `choose` selects.

        `choose` selects a candidate on a reweighted validation, and returns which rows it predicts correctly.
        """

        def choose_with_weights(weights: np.ndarray) -> np.ndarray:
            return choose(replace(self, weights=weights))

        return estimate_selection_optimism(choose_with_weights, self.weights, self.groups)
