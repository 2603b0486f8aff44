"""Classification metrics, paired gains, and prediction intervals for the accuracy in a new domain."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from shiftzoo.data import Dataset, Validation
from shiftzoo.data.folds import MAX_GROUP_COUNT
from shiftzoo.data.names import match_names
from shiftzoo.stats.uncertainty import (
    TAIL_PROBABILITY,
    compute_accuracy_interval,
    compute_group_means,
    compute_row_weights,
)

NEW_DOMAIN_COVERAGE = 0.8

_CALIBRATION_BIN_COUNT = 15
_COVERAGE_LEVELS = (1.0, 0.9, 0.75, 0.5, 0.25)
_Z_95 = 1.96
_MIN_DOMAIN_UNIT_COUNT = 10  # the accuracy of a domain with fewer units is mostly sampling noise
# A site may differ from all training domains in a way in which they do not differ from each other. This is the standard
# deviation that is added for that, on the arcsine scale. It equals ten percentage points at an accuracy of 0.5.
_UNSEEN_SHIFT_STD = 0.1


@dataclass(frozen=True)
class Scores:
    """The metrics of a set of predictions. The field names are public and stored.

    In the accuracies and the calibration error, a duplicate cluster counts as one row.

    Attributes:
        rows: The number of scored rows.
        accuracy: The accuracy with all rows weighted equally.
        balanced_accuracy: The accuracy with all classes weighted equally.
        calibration_error: The expected calibration error.
        domains: The accuracy of each domain, by name.
        worst_domain: The domain with the lowest accuracy.
        confusion: The non-zero entries of the confusion matrix, as (true class, predicted class, row count).
        copies_dropped: The number of rows that were excluded because they, or duplicates of them, were trained on.
        on_training_rows: Whether training rows were scored, because the data had no others.
        interval: The 90% interval of `accuracy`, for the sampling of units.
        answered: The accuracy-coverage curve, as (fraction of the most confident rows, their accuracy).
        before: For an adapted run, the scores of the head that `fit` trained.
        accepted: Under a target accuracy, the fraction of accepted rows and their accuracy.
        class_weights: Each true class's fraction of the weight in `accuracy`, or None if rows have equal weights.
    """

    rows: int
    accuracy: float
    balanced_accuracy: float
    calibration_error: float
    domains: dict[str, float]
    worst_domain: str
    confusion: list[tuple[str, str, int]]
    copies_dropped: int = 0
    on_training_rows: bool = False
    interval: tuple[float, float] | None = None
    answered: list[tuple[float, float]] = field(default_factory=list)
    before: Scores | None = None
    accepted: tuple[float, float | None] | None = None
    class_weights: dict[str, float] | None = None

    @property
    def class_counts(self) -> Counter[str]:
        """The row count of each true class."""
        row_counts: Counter[str] = Counter()
        for true_class, _, row_count in self.confusion:
            row_counts[true_class] += row_count
        return row_counts

    @property
    def class_fractions(self) -> dict[str, float]:
        """Each true class's fraction of the weight in `accuracy`."""
        return self.class_weights or {name: row_count / self.rows for name, row_count in self.class_counts.items()}

    @property
    def recall(self) -> dict[str, float]:
        """The fraction of each true class's rows that are predicted correctly."""
        correct_counts = {
            true_class: row_count
            for true_class, predicted_class, row_count in self.confusion
            if true_class == predicted_class
        }
        return {name: correct_counts.get(name, 0) / row_count for name, row_count in self.class_counts.items()}

    @property
    def misclassifications(self) -> list[tuple[str, str, int]]:
        """The off-diagonal entries of `confusion`, in decreasing order of row count."""
        entries = [
            (true_class, predicted_class, row_count)
            for true_class, predicted_class, row_count in self.confusion
            if true_class != predicted_class
        ]
        return sorted(entries, key=lambda entry: -entry[2])

    @property
    def majority(self) -> tuple[str, float]:
        """The majority class, and the accuracy of always predicting it."""
        return max(self.class_fractions.items(), key=lambda entry: entry[1])

    @property
    def never_predicted(self) -> list[str]:
        """The true classes that were not predicted for any row, in sorted order."""
        true_classes = {true_class for true_class, _, _ in self.confusion}
        predicted_classes = {predicted_class for _, predicted_class, _ in self.confusion}
        return sorted(true_classes - predicted_classes)

    def get_metric(self, metric: str) -> float:
        """Return `balanced_accuracy` if `metric` is "balanced", and otherwise `accuracy`."""
        return self.balanced_accuracy if metric == "balanced" else self.accuracy

    def score_majority(self, metric: str) -> float:
        """Compute `metric` for a classifier that always predicts the majority class."""
        if metric == "balanced":
            return 1 / len(self.class_counts)
        _, majority_accuracy = self.majority
        return majority_accuracy

    def to_json(self) -> dict[str, Any]:
        """Return the fields, with `recall`, `majority` and `never_predicted`, as a JSON object."""
        return {
            **asdict(self),
            "recall": self.recall,
            "majority": self.majority,
            "never_predicted": self.never_predicted,
            "before": None if self.before is None else self.before.to_json(),
        }

    def to_frame(self) -> pd.DataFrame:
        """Return a table with the accuracy of each domain."""
        return pd.Series(self.domains, name="accuracy").rename_axis("domain").to_frame()

    def _repr_html_(self) -> str:
        """Render the table of `to_frame` in a notebook."""
        return self.to_frame().to_html()


def score_predictions(
    data: Dataset,
    predictions: np.ndarray,
    confidence: np.ndarray,
    classes: Sequence[str],
    rare_classes: Collection[str] = (),
    batch_size: float = np.inf,
) -> Scores:
    """Compute the metrics of `predictions` on `data`.

    Args:
        data: The labeled rows. A row whose class is not in `classes` counts as an error.
        predictions: Each row's predicted class, as an index into `classes`.
        confidence: The probability of each prediction.
        classes: The classifier's classes.
        rare_classes: Training classes that are probably typos. The balanced accuracy excludes them, and also any rare
            class of `data` that is not in `classes`.
        batch_size: The interval is for the accuracy on this many further rows.
    """
    class_codes = match_names(data.classes, classes)
    # A class of `data` is reported in the classifier's spelling, if it has a match.
    class_names = [classes[code] if code >= 0 else name for code, name in zip(class_codes, data.classes, strict=True)]
    labels = class_codes[data.labels]
    is_correct = labels == predictions
    weights = data.duplicate_weights

    has_rare_training_class = np.array([name in rare_classes for name in class_names])[data.labels]
    has_rare_unknown_class = data.is_rare_class & (labels < 0)
    is_excluded = has_rare_training_class | has_rare_unknown_class
    single_group = np.zeros(len(data), dtype=int)
    balanced_weights = compute_row_weights(single_group, data.labels, "balanced", weights * ~is_excluded)

    domain_names = [data.domain_names[code] for code in np.unique(data.domains)]
    domain_accuracies = compute_group_means(is_correct, weights, data.domains).tolist()
    accuracy_by_domain = dict(zip(domain_names, domain_accuracies, strict=True))

    true_names = [class_names[code] for code in data.labels]
    predicted_names = [classes[code] for code in predictions]
    pair_counts = Counter(zip(true_names, predicted_names, strict=True))
    class_weights = None
    if (weights != 1).any():
        class_totals = pd.Series(weights).groupby(np.array(true_names)).sum()
        class_weights = (class_totals / weights.sum()).to_dict()

    return Scores(
        rows=len(data),
        accuracy=float(np.average(is_correct, weights=weights)),
        balanced_accuracy=float(balanced_weights @ is_correct),
        calibration_error=compute_calibration_error(confidence, is_correct, weights),
        domains=accuracy_by_domain,
        worst_domain=min(accuracy_by_domain, key=lambda name: accuracy_by_domain[name]),
        confusion=[(*pair, row_count) for pair, row_count in sorted(pair_counts.items())],
        interval=compute_accuracy_interval(is_correct, weights, data.independent_cluster_ids, batch_size),
        answered=_compute_coverage_curve(confidence, is_correct, weights),
        class_weights=class_weights,
    )


def compute_calibration_error(
    confidence: np.ndarray, is_correct: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Compute the expected calibration error: the mean |confidence − accuracy| over confidence bins of equal width.

    See Guo et al. (2017), "On Calibration of Modern Neural Networks".
    """
    if weights is None:
        weights = np.ones(len(is_correct))
    bin_ids = np.minimum(confidence * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    bin_errors = np.bincount(bin_ids, weights * (confidence - is_correct))
    return float(np.abs(bin_errors).sum() / weights.sum())


def _compute_coverage_curve(
    confidence: np.ndarray, is_correct: np.ndarray, weights: np.ndarray
) -> list[tuple[float, float]]:
    """Compute the distinct (coverage, accuracy) points of the most confident rows, in decreasing order of coverage."""
    points = set()
    for coverage_level in _COVERAGE_LEVELS:
        is_covered = confidence >= np.quantile(confidence, 1 - coverage_level)
        coverage = float(np.average(is_covered, weights=weights))
        accuracy = float(np.average(is_correct[is_covered], weights=weights[is_covered]))
        points.add((coverage, accuracy))
    return sorted(points, reverse=True)


@dataclass(frozen=True)
class Gain:
    """A paired difference in accuracy from a baseline, usually plain ERM. The field names are stored keys.

    Attributes:
        value: The accuracy minus that of the baseline, as a fraction.
        interval: The 95% interval of `value`.
    """

    value: float
    interval: tuple[float, float]

    @property
    def conclusion(self) -> str:
        """A phrase that says whether `interval` lies above zero, lies below zero, or contains it."""
        lower_bound, upper_bound = self.interval
        if lower_bound > 0:
            return "a clear gain"
        if upper_bound < 0:
            return "a clear loss"
        return "no clear gain"


def compute_paired_gain(is_correct: np.ndarray, is_baseline_correct: np.ndarray, validation: Validation) -> Gain:
    """Compute a classifier's gain over a baseline, from whether each predicts each validation row correctly.

    The interval is the wider of two: that for the sampling of units, and Student's for the sampling of groups.
    """
    difference, unit_error = validation.gap(is_correct, is_baseline_correct)
    margin = _Z_95 * unit_error
    group_differences = validation.group_scores(is_correct.astype(float) - is_baseline_correct)
    group_count = len(group_differences)
    if group_count > 1:
        t_quantile = stdtrit(group_count - 1, 0.975)
        group_margin = t_quantile * group_differences.std(ddof=1) / np.sqrt(group_count)
        margin = max(margin, float(group_margin))
    return Gain(value=difference, interval=(max(difference - margin, -1.0), min(difference + margin, 1.0)))


def compute_new_domain_interval(
    is_correct: np.ndarray, validation: Validation, domains: np.ndarray
) -> tuple[float, float]:
    """Compute Student's prediction interval, at `NEW_DOMAIN_COVERAGE`, for the accuracy in a new domain.

    The observations are the held-out accuracies of single domains or, if there is only one domain, of its groups.
    `is_correct` and `domains` have one entry per validation row.
    """
    has_weight = validation.weights > 0
    strata = domains if len(np.unique(domains)) > 1 else validation.groups
    _, stratum_ids = np.unique(strata[has_weight], return_inverse=True)
    accuracies = compute_group_means(is_correct[has_weight], validation.weights[has_weight], stratum_ids)
    stratum_by_unit, _ = np.unique(np.stack([stratum_ids, validation.units[has_weight]]), axis=1)
    unit_counts = np.bincount(stratum_by_unit)
    is_large = unit_counts >= _MIN_DOMAIN_UNIT_COUNT
    if is_large.sum() >= MAX_GROUP_COUNT:
        accuracies = accuracies[is_large]
        unit_counts = unit_counts[is_large]

    angles = _to_arcsine_scale(accuracies)
    stratum_count = len(unit_counts)
    observed_variance = angles.var(ddof=1) if stratum_count > 1 else 0
    # A few domains can have similar accuracies by chance, so the sampling variance is a lower bound.
    sampling_variance = np.mean(1 / (4 * unit_counts))
    variance = max(observed_variance, sampling_variance)
    t_quantile = stdtrit(max(stratum_count - 1, 1), (1 + NEW_DOMAIN_COVERAGE) / 2)
    margin = t_quantile * np.sqrt(variance * (1 + 1 / stratum_count))
    return _to_accuracy_interval(angles.mean() - margin, angles.mean() + margin)


def widen_to_site_interval(interval: tuple[float, float], domain_count: int) -> tuple[float, float]:
    """Widen the result of `compute_new_domain_interval` to the 90% interval for a site that has no labels.

    With one training domain the lower bound is 0, because one domain implies no minimum accuracy in another.
    """
    lower_angle, upper_angle = _to_arcsine_scale(np.array(interval))
    center = (lower_angle + upper_angle) / 2
    degrees_of_freedom = max(domain_count - 1, 1)
    standard_error = (upper_angle - lower_angle) / 2 / stdtrit(degrees_of_freedom, (1 + NEW_DOMAIN_COVERAGE) / 2)
    observed_margin = stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY) * standard_error
    unseen_shift_margin = ndtri(1 - TAIL_PROBABILITY) * _UNSEEN_SHIFT_STD
    margin = np.hypot(observed_margin, unseen_shift_margin)
    return _to_accuracy_interval(center - margin if domain_count > 1 else 0, center + margin)


def _to_arcsine_scale(accuracies: np.ndarray) -> np.ndarray:
    """Apply the variance-stabilizing transform arcsin(√p).

    On this scale the sampling variance is 1 / (4n) at any accuracy, and a nearly perfect domain is not an outlier.
    """
    return np.arcsin(np.sqrt(accuracies.clip(0, 1)))


def _to_accuracy_interval(lower_angle: float, upper_angle: float) -> tuple[float, float]:
    """Convert an interval on the arcsine scale to accuracies from 0 to 1."""
    lower_bound, upper_bound = np.sin(np.clip([lower_angle, upper_angle], 0, np.pi / 2)) ** 2
    return float(lower_bound), float(upper_bound)
