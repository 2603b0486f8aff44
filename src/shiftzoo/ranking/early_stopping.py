"""Learning-curve early stopping: stop extracting features once more rows no longer increase held-out accuracy."""

import functools

import numpy as np
from torch import Tensor

from shiftzoo.data import Dataset, Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds
from shiftzoo.features.store import FeatureStore, FeatureView
from shiftzoo.ranking.successive_halving import MAX_SELECTION_ROW_COUNT, ExtractionCallback, evaluate_ridge
from shiftzoo.shift.separability import are_domains_indistinguishable, measure_separability
from shiftzoo.stats.scaling import Scaling

# This is also a round size of successive halving, so the features of that round are reused. A smaller subset cannot
# detect a gain as small as `_NEGLIGIBLE_GAIN`.
_FIRST_SUBSET_SIZE = 1536
_PROVISIONAL_SUBSET_SIZE = 768  # the round before. It suffices to compare a frozen head with a fine-tuned network
_NEGLIGIBLE_GAIN = 0.003  # of accuracy, from doubling the rows
_MIN_STRATUM_ROW_COUNT = 100  # of each class and each domain
_MAX_SUBSET_FRACTION = 0.75  # a larger subset saves too little time


def list_training_subsets(data: Dataset) -> list[Dataset]:
    """List the nested subsets of `data` at which extraction may stop, in increasing size.

    Each subset has a minimum number of rows of every class and domain, and is reweighted to the distribution of `data`.
    """
    subsets = []
    size = _FIRST_SUBSET_SIZE
    while size <= MAX_SELECTION_ROW_COUNT:
        subset = _draw_subset(data, size)
        if subset is None:
            break
        subsets.append(subset)
        size *= 2
    return subsets


def _draw_subset(data: Dataset, size: int) -> Dataset | None:
    """Draw and reweight at least `size` rows, or return None if that is too large a part of `data`."""
    subset = data.sample_with_minimum(
        size, rows_per_class=_MIN_STRATUM_ROW_COUNT, rows_per_domain=_MIN_STRATUM_ROW_COUNT
    )
    return subset.reweight_to(data) if len(subset) <= _MAX_SUBSET_FRACTION * len(data) else None


def select_provisional_subset(
    data: Dataset,
    store: FeatureStore,
    names: tuple[str, ...],
    metric: str,
    extracted_row_count: int,
    max_score: float,
) -> Dataset:
    """Select the rows to extract before fine-tuning, whose network may make the frozen features of the rest needless.

    It returns `data` if ridge regression scores at least `max_score` on those rows, so that no fine-tuning is likely.
    The other arguments are as for `select_training_subset`.
    """
    subset = _draw_subset(data, max(_PROVISIONAL_SUBSET_SIZE, extracted_row_count))
    if subset is None:
        return data
    view = _extract_features(subset, store, names)
    if are_domains_indistinguishable(len(data.domain_names), functools.partial(measure_separability, subset, view)):
        return data
    validation = Validation.from_folds(subset, build_leave_one_group_out_folds(subset), subset.classes, metric)
    score = validation.score(evaluate_ridge(view.get(subset.row_ids), subset, validation))
    return subset if score < max_score else data


def _extract_features(subset: Dataset, store: FeatureStore, names: tuple[str, ...]) -> FeatureView:
    """Extract the rows of `subset` with the models `names`, and return their scaled features."""
    store.prepare_rows(names, subset.row_ids)
    scaling = Scaling.fit([store.get(name, subset.row_ids) for name in names])
    return FeatureView(store, names, scaling)


def select_training_subset(
    data: Dataset,
    store: FeatureStore,
    names: tuple[str, ...],
    metric: str,
    extracted_row_count: int,
    on_extraction: ExtractionCallback,
) -> Dataset:
    """Select the smallest subset at which the learning curve is flat, or return `data` if there is none.

    Args:
        data: The training rows.
        store: The source of features.
        names: The main models.
        metric: "accuracy" or "balanced".
        extracted_row_count: The number of rows that are already extracted. Smaller subsets are skipped.
        on_extraction: Called before the features of each subset are extracted.
    """
    for subset in list_training_subsets(data):
        if len(subset) < extracted_row_count:
            continue
        on_extraction(names, subset)
        view = _extract_features(subset, store, names)
        # With indistinguishable domains, held-out accuracy cannot reveal a shortcut that they have in common, and
        # every row that contradicts such a shortcut is valuable.
        if are_domains_indistinguishable(len(data.domain_names), functools.partial(measure_separability, subset, view)):
            break
        gain, standard_error = _estimate_doubling_gain(view.get(subset.row_ids), subset, metric)
        if gain + standard_error <= _NEGLIGIBLE_GAIN:
            return subset
    return data


def _estimate_doubling_gain(x: Tensor, subset: Dataset, metric: str) -> tuple[float, float]:
    """Estimate the gain from training on all of `subset` instead of half, and its standard error.

    Ridge classifiers are fitted on all rows and on each half. Each is scored on every row, with its group held out.
    """
    validation = Validation.from_folds(subset, build_leave_one_group_out_folds(subset), subset.classes, metric)
    is_first_half = np.isin(subset.row_ids, subset.sample(len(subset) // 2).row_ids)
    full_correct = evaluate_ridge(x, subset, validation)
    first_half_correct = evaluate_ridge(x, subset, validation, train_mask=is_first_half)
    second_half_correct = evaluate_ridge(x, subset, validation, train_mask=~is_first_half)
    mean_half_correct = (first_half_correct.astype(float) + second_half_correct) / 2
    return validation.gap(full_correct, mean_half_correct)
