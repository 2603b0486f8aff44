"""Accuracy with equally weighted groups, its confidence intervals, and hypothesis tests on clustered rows.

Unless a docstring says otherwise, every array argument has shape (row_count,). `groups`, `labels` and `unit_ids` hold
non-negative integers. Rows of one unit, such as a patient, are not independent.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr, betainc, betaincinv, ndtri, stdtrit

METRICS = ("accuracy", "balanced")
TAIL_PROBABILITY = 0.05  # the probability on each side of a confidence interval

_RECALL_SIGNIFICANCE_LEVEL = 0.05
_SAMPLING_SIGNIFICANCE_LEVEL = 0.002  # of each test that a sample is random


def compute_row_weights(
    groups: np.ndarray, labels: np.ndarray, metric: str = "accuracy", base_weights: np.ndarray | None = None
) -> np.ndarray:
    """Compute row weights that sum to 1, with an equal total for each group.

    With the `metric` "balanced", the classes within a group have equal totals too. `base_weights` are the relative
    weights of the rows within those totals, and default to uniform.
    """
    weights = np.ones(len(groups)) if base_weights is None else base_weights.astype(float)
    if metric == "balanced":
        strata = groups * (labels.max() + 1) + labels
        weights /= np.bincount(strata, weights)[strata].clip(min=1e-300)
    weights /= np.bincount(groups, weights)[groups].clip(min=1e-300)
    return weights / weights.sum()


def compute_group_means(values: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Compute Σ weights·values / Σ weights for each group whose total weight is positive, in order of group."""
    group_weights = np.bincount(groups, weights)
    group_sums = np.bincount(groups, weights * values)
    has_weight = group_weights > 0
    return group_sums[has_weight] / group_weights[has_weight]


def _sum_squared_unit_totals(values: np.ndarray, unit_ids: np.ndarray) -> float:
    """Sum `values` within each unit, and return the sum of the squares of those totals."""
    return np.square(np.bincount(unit_ids, values)).sum()


def compute_paired_difference(
    first_correct: np.ndarray, second_correct: np.ndarray, weights: np.ndarray, unit_ids: np.ndarray
) -> tuple[float, float]:
    """Compute the first classifier's accuracy minus the second's, and its standard error clustered by unit.

    With row differences d and `weights` w that sum to 1, the difference is D = Σ w·d. Its variance is
    G / (G − 1) · Σᵤ (Σ w·(d − D))², over units u whose effective count is G. The standard error is inflated by the
    ratio of Student's t quantile to the normal one, so that ±1.96 errors form a 95% interval with few units too.
    """
    differences = first_correct.astype(float) - second_correct
    mean_difference = float(weights @ differences)
    unit_count = max(2, 1 / _sum_squared_unit_totals(weights, unit_ids))
    weighted_residuals = weights * (differences - mean_difference)
    variance = _sum_squared_unit_totals(weighted_residuals, unit_ids) * unit_count / (unit_count - 1)
    standard_error = np.sqrt(variance) * stdtrit(unit_count - 1, 0.975) / ndtri(0.975)
    return mean_difference, float(standard_error)


def has_class_recall_collapse(
    correct_before: np.ndarray, correct_after: np.ndarray, labels: np.ndarray, unit_ids: np.ndarray
) -> bool:
    """Return whether the recall of any class falls by more than half, and significantly.

    `correct_before` and `correct_after` hold each row's correctness, from 0 to 1. The test is a one-sided sign test
    over units, with Bonferroni's correction for the number of classes.
    """
    classes = np.unique(labels)
    for label in classes:
        is_in_class = labels == label
        before = correct_before[is_in_class]
        after = correct_after[is_in_class]
        if 2 * after.sum() < before.sum():
            unit_losses = np.bincount(unit_ids[is_in_class], before.astype(float) - after)
            improved_count = int((unit_losses < 0).sum())
            changed_count = int((unit_losses != 0).sum())
            p_value = bdtr(improved_count, changed_count, 0.5)
            if p_value * len(classes) <= _RECALL_SIGNIFICANCE_LEVEL:
                return True
    return False


def estimate_selection_optimism(
    select: Callable[[np.ndarray], np.ndarray], weights: np.ndarray, groups: np.ndarray
) -> float:
    """Estimate how far the selected candidate's score overstates its accuracy, by leave-one-group-out selection.

    Args:
        select: Takes row weights, selects a candidate with them, and returns that candidate's correctness per row.
        weights: Row weights that sum to 1.
        groups: Each row's group.

    Returns:
        The score of the selection on all rows, minus the score when each group is scored with the selection on the
        other groups. It is never negative, and is 0 with fewer than two groups.
    """
    weighted_groups = np.unique(groups[weights > 0])
    if len(weighted_groups) < 2:
        return 0.0
    held_out_score = 0.0
    for group in weighted_groups:
        held_out_weights = weights * (groups == group)
        selection_weights = weights - held_out_weights
        held_out_score += held_out_weights @ select(selection_weights / selection_weights.sum())
    apparent_score = weights @ select(weights)
    return max(0.0, float(apparent_score - held_out_score))


def compute_binomial_lower_bound(
    success_count: ArrayLike, trial_count: ArrayLike, tail_probability: float = TAIL_PROBABILITY
) -> np.ndarray:
    """Compute the one-sided Clopper-Pearson lower bound on a binomial proportion.

    For k successes in n trials, it is the `tail_probability` quantile of Beta(k, n − k + 1), or 0 if k is 0. The
    counts may be fractional, and are broadcast against each other.
    """
    success_count = np.asarray(success_count, dtype=float)
    quantiles = betaincinv(success_count.clip(min=1e-9), trial_count - success_count + 1, tail_probability)
    return np.where(success_count > 1e-9, quantiles, 0.0)


def estimate_effective_sample_size(correct: np.ndarray, weights: np.ndarray, unit_ids: np.ndarray) -> float:
    """Estimate the number of independent rows that would measure the accuracy p as precisely as these rows do.

    It is p·(1 − p) divided by the clustered variance of p, limited to between the effective number of units and
    the sum of `weights`.
    """
    normalized_weights = weights / weights.sum()
    accuracy = normalized_weights @ correct
    unit_count = 1 / _sum_squared_unit_totals(normalized_weights, unit_ids)
    variance = _sum_squared_unit_totals(normalized_weights * (correct - accuracy), unit_ids)
    if unit_count < 2 or variance < 1e-18:
        return float(unit_count)
    unbiased_variance = variance * unit_count / (unit_count - 1)
    # A few units can agree by chance, so the variance is raised by one standard error of its estimate.
    conservative_variance = unbiased_variance * (1 + np.sqrt(2 / (unit_count - 1)))
    sample_size = accuracy * (1 - accuracy) / conservative_variance
    return float(max(unit_count, min(sample_size, weights.sum())))


def compute_accuracy_interval(
    correct: np.ndarray, weights: np.ndarray, unit_ids: np.ndarray, new_row_count: float = np.inf
) -> tuple[float, float]:
    """Compute a 90% interval for the accuracy on `new_row_count` further rows from the same distribution.

    It is the Clopper-Pearson interval for 1 / (1 / effective sample size + 1 / `new_row_count`) trials.
    """
    sample_size = estimate_effective_sample_size(correct, weights, unit_ids)
    trial_count = 1 / (1 / sample_size + 1 / new_row_count)
    success_count = trial_count * np.average(correct, weights=weights)
    min_accuracy = float(compute_binomial_lower_bound(success_count, trial_count))
    min_error_rate = float(compute_binomial_lower_bound(trial_count - success_count, trial_count))
    return min_accuracy, 1 - min_error_rate


def has_same_frequencies(sample: np.ndarray, population: np.ndarray, independent_count: float) -> bool:
    """Return whether no category is significantly more frequent in `sample` than in `population`.

    Both are one-dimensional arrays of category codes. Each category gets a one-sided binomial test with
    `independent_count` trials, and Bonferroni's correction.
    """
    categories, sample_counts = np.unique(sample, return_counts=True)
    population_counts = np.bincount(population, minlength=categories.max() + 1)[categories]
    probabilities = (population_counts + 1) / (len(population) + 1)
    success_counts = sample_counts * independent_count / len(sample)
    p_values = betainc(success_counts, independent_count - success_counts + 1, probabilities)
    test_count = len(np.unique(population))
    return bool(p_values.min() * test_count > _SAMPLING_SIGNIFICANCE_LEVEL)


def has_same_distribution(sample: np.ndarray, population: np.ndarray, independent_count: float) -> bool:
    """Return whether the real values in `sample` pass a Kolmogorov-Smirnov test against those in `population`.

    Both are one-dimensional. For the statistic D, the p-value is the Dvoretzky-Kiefer-Wolfowitz bound
    2·exp(−2·independent_count·D²).
    """
    sample_cdf = np.searchsorted(np.sort(sample), population, "right") / len(sample)
    population_cdf = np.searchsorted(np.sort(population), population, "right") / len(population)
    statistic = np.abs(sample_cdf - population_cdf).max()
    p_value = 2 * np.exp(-2 * independent_count * statistic**2)
    return bool(p_value > _SAMPLING_SIGNIFICANCE_LEVEL)


def count_effective_units(unit_ids: np.ndarray) -> float:
    """Compute Kish's effective number of units, (Σ m)² / Σ m², where m is a unit's row count."""
    unit_sizes = np.bincount(unit_ids)
    return len(unit_ids) ** 2 / float(np.square(unit_sizes).sum())


def estimate_unit_count(unit_ids: np.ndarray) -> float:
    """Estimate the number of units in a population from how often two rows of a random sample share a unit.

    For n rows in units of m rows each, it is n·(n − 1) / Σ m·(m − 1), and at least the number of observed units. It
    is infinite if no two rows share a unit.
    """
    unit_sizes = np.bincount(unit_ids)
    same_unit_pair_count = float(unit_sizes @ (unit_sizes - 1))
    if not same_unit_pair_count:
        return np.inf
    pair_count = len(unit_ids) * (len(unit_ids) - 1)
    return max(pair_count / same_unit_pair_count, float(np.count_nonzero(unit_sizes)))
