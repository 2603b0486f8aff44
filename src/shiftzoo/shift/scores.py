"""Feature diversity shift and feature correlation shift.

These are the estimators of Chen et al. (ICML 2023), "Explore and Exploit the Diverse Knowledge in Model Zoo for
Domain Generalization", sections 3.2 and A.1. For two domains a and b with rows D_a and D_b:

    diversity shift   = (|S_a| / |D_a| + |S_b| / |D_b|) / 2
    correlation shift = Σ_{z ∈ T} Σ_y |p_a(y | z) − p_b(y | z)| / (2 · (|D_a| + |D_b|))

S_a is the set of rows of a that lie outside the support of b, and S_b the converse. A domain's support is the region
in which the Mahalanobis distance under its Gaussian is at most the 99th percentile of its held-out rows. The overlap T
is the set of all other rows of both domains. p_a(y | z) is a Bayesian linear classifier, fitted on a by evidence
maximization and calibrated by histogram binning on the rows of a in T.
"""

import itertools
from dataclasses import asdict, dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from shiftzoo.data import Dataset
from shiftzoo.data.folds import MAX_GROUP_COUNT
from shiftzoo.shift.concept_shift import ConceptShiftTest, run_concept_shift_test
from shiftzoo.stats.gaussian import Gaussian
from shiftzoo.stats.regression import Evidence, Spectrum
from shiftzoo.stats.sampling import assign_stratified_group_folds

MIN_DOMAIN_ROW_COUNT = 20  # rows
IN_DISTRIBUTION_QUANTILE = 0.99  # the quantile of held-out distances that bounds a domain's support
SHIFT_SPLIT_COUNT = 5  # each split is fitted on the other 80% of a domain
PROFILE_ROWS_PER_DOMAIN = 4096

# The cost grows with row_count × class_count, and a random sample of the classes shows the same shift as all of them.
_MAX_CLASS_COUNT = 200
_CALIBRATION_BIN_COUNT = 10
_Z_95 = 1.96
_SIGNIFICANCE_LEVEL = 0.05
_COVARIATE_SHIFT_THRESHOLD = 0.1  # of diversity shift above its floor
_NEGLIGIBLE_EFFECT = 0.05  # of excess correlation shift, or of accuracy
_MIN_AGREEMENT_ACCURACY = 0.5  # normalized accuracy

# The indices on the last axis of `_DomainModels.compute_pair_scores`.
_DIVERSITY, _CORRELATION, _OVERLAP = range(3)

Agreement = Literal["unknown", "agree", "disagree", "misleading"]


@dataclass(frozen=True)
class PairShift:
    """The shift between two domains. The field names are stored keys.

    Attributes:
        first: The name of one domain.
        second: The name of the other.
        diversity_shift: The mean fraction of each domain's rows that lie outside the other's support.
        correlation_shift: The total variation between the domains' class probabilities, summed over the overlap and
            divided by the row count of both domains.
        overlap: The fraction of both domains' rows over which the correlation shift is summed.
        label_shift: The total variation distance between the domains' class priors.
        excess_correlation_shift: The concept shift beyond chance, or None with fewer than two classes in common.
    """

    first: str
    second: str
    diversity_shift: float
    correlation_shift: float
    overlap: float
    label_shift: float
    excess_correlation_shift: float | None = None


@dataclass(frozen=True)
class Shift:
    """The shift between domains in one model's features. The field names are public and stored.

    A floor is the score between two random halves of the largest domain, so it estimates the score under no shift. It
    is None if that domain is too small to halve.

    Attributes:
        diversity_shift: The mean of `PairShift.diversity_shift` over pairs of domains.
        correlation_shift: The mean of `PairShift.correlation_shift`.
        overlap: The mean of `PairShift.overlap`.
        label_shift: The mean of `PairShift.label_shift`.
        diversity_interval: The 95% interval of `diversity_shift`.
        correlation_interval: The 95% interval of `correlation_shift`.
        diversity_floor: The floor of `diversity_shift`.
        correlation_floor: The floor of `correlation_shift`.
        pairs: The scores of each pair of domains.
        rows: The number of rows on which the shift was measured.
        excess_correlation_shift: The concept shift beyond chance; see `shiftzoo.shift.concept_shift`. This and the
            next two fields are None if no two domains have two classes in common.
        excess_correlation_interval: The 95% interval of `excess_correlation_shift`.
        correlation_p_value: The p-value for the hypothesis of no concept shift.
        agreement: Whether the domains have the same relation between features and classes. "misleading" means that
            a classifier from one domain fails in another, but that covariate shift alone could explain this.
    """

    diversity_shift: float
    correlation_shift: float
    overlap: float
    label_shift: float
    diversity_interval: tuple[float, float]
    correlation_interval: tuple[float, float]
    diversity_floor: float | None
    correlation_floor: float | None
    pairs: list[PairShift]
    rows: int
    excess_correlation_shift: float | None = None
    excess_correlation_interval: tuple[float, float] | None = None
    correlation_p_value: float | None = None
    agreement: Agreement = "unknown"

    @property
    def has_covariate_shift(self) -> bool:
        """Whether all of `diversity_interval` exceeds the floor by more than `_COVARIATE_SHIFT_THRESHOLD`."""
        return self.diversity_interval[0] > (self.diversity_floor or 0) + _COVARIATE_SHIFT_THRESHOLD

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row per pair of domains."""
        return pd.DataFrame(map(asdict, self.pairs))


def sample_per_domain(data: Dataset, size: int) -> Dataset:
    """Sample up to `size` rows from each of at most `MAX_GROUP_COUNT` random domains that are large enough."""
    large_domains = np.flatnonzero(np.bincount(data.domains) >= MIN_DOMAIN_ROW_COUNT)
    rng = np.random.default_rng(data.seed)
    selected_domains = rng.permutation(large_domains)[:MAX_GROUP_COUNT]
    shuffled_data = data.shuffle_stratified()
    domain_row_ids = [shuffled_data.row_ids[shuffled_data.domains == domain][:size] for domain in selected_domains]
    empty_row_ids = data.row_ids[:0]
    return data.take(np.sort(np.concatenate([empty_row_ids, *domain_row_ids])))


def measure_shift(x: Tensor, data: Dataset) -> Shift | None:
    """Measure the shift between the domains of `data`, or return None if fewer than two are large enough.

    `x` holds the features of the rows of `data`, and has shape (row_count, feature_count).
    """
    is_used = _sample_classes(data)
    large_domains = [
        domain for domain in np.unique(data.domains) if _is_large_enough(data.units[is_used & (data.domains == domain)])
    ]
    if len(large_domains) < 2:
        return None
    domain_names = [data.domain_names[domain] for domain in large_domains]
    class_counts = data.count_by_domain_and_class()[large_domains]
    class_priors = class_counts / class_counts.sum(1, keepdims=True)

    is_used &= np.isin(data.domains, large_domains)
    x = x[torch.tensor(is_used)]
    data = data.filter_rows(is_used)
    labels = data.labels
    if len(data.classes) > _MAX_CLASS_COUNT:
        _, labels = np.unique(labels, return_inverse=True)
    domains = np.searchsorted(large_domains, data.domains)

    models = _DomainModels(x, labels, domains, data.units, data.seed)
    scores = models.compute_pair_scores()
    concept_shift = run_concept_shift_test(
        models.predict_scores, models.split_ids, labels, domains, data.units, data.seed
    )
    pairs = _list_pair_shifts(domain_names, scores, class_priors, concept_shift)
    diversity_floor, correlation_floor = _measure_floors(x, labels, domains, data.units, data.seed)
    means, intervals = _summarize_scores(scores, unit_count=len(np.unique(data.units)))
    shift = Shift(
        diversity_shift=means[_DIVERSITY],
        correlation_shift=means[_CORRELATION],
        overlap=means[_OVERLAP],
        label_shift=float(np.mean([pair.label_shift for pair in pairs])),
        diversity_interval=intervals[_DIVERSITY],
        correlation_interval=intervals[_CORRELATION],
        diversity_floor=diversity_floor,
        correlation_floor=correlation_floor,
        pairs=pairs,
        rows=len(data),
    )
    if concept_shift is None:
        return shift
    return replace(
        shift,
        excess_correlation_shift=concept_shift.excess_shift,
        excess_correlation_interval=concept_shift.interval,
        correlation_p_value=concept_shift.p_value,
        agreement=_classify_agreement(concept_shift, shift.has_covariate_shift),
    )


def _sample_classes(data: Dataset) -> np.ndarray:
    """Return a mask of the rows in a random sample of at most `_MAX_CLASS_COUNT` classes."""
    rng = np.random.default_rng(data.seed)
    sampled_labels = rng.permutation(np.unique(data.labels))[:_MAX_CLASS_COUNT]
    return np.isin(data.labels, sampled_labels)


def _is_large_enough(units: np.ndarray) -> bool:
    """Return whether a domain whose rows have the unit ids `units` has enough rows, and a unit for every split."""
    return len(units) >= MIN_DOMAIN_ROW_COUNT and len(np.unique(units)) >= SHIFT_SPLIT_COUNT


def _list_pair_shifts(
    domain_names: list[str], scores: np.ndarray, class_priors: np.ndarray, concept_shift: ConceptShiftTest | None
) -> list[PairShift]:
    """List the shift of each pair of domains.

    `scores` has shape (split_count, pair_count, 3), and `class_priors` has shape (domain_count, class_count).
    """
    pairs = []
    for index, (first, second) in enumerate(itertools.combinations(range(len(domain_names)), 2)):
        means = scores[:, index].mean(0).tolist()
        pair = PairShift(
            first=domain_names[first],
            second=domain_names[second],
            diversity_shift=means[_DIVERSITY],
            correlation_shift=means[_CORRELATION],
            overlap=means[_OVERLAP],
            label_shift=float(np.abs(class_priors[first] - class_priors[second]).sum() / 2),
            excess_correlation_shift=concept_shift.pair_excess_shifts[index] if concept_shift else None,
        )
        pairs.append(pair)
    return pairs


def _measure_floors(
    x: Tensor, labels: np.ndarray, domains: np.ndarray, units: np.ndarray, seed: int
) -> tuple[float, float] | tuple[None, None]:
    """Measure the diversity and correlation shift between random halves of the largest domain, if it allows that."""
    is_in_largest = domains == np.bincount(domains).argmax()
    domain_units = units[is_in_largest]
    constant_labels = np.zeros(len(domain_units))  # the halves are not stratified
    halves = assign_stratified_group_folds(constant_labels, domain_units, 2, seed)
    if not all(_is_large_enough(domain_units[halves == half]) for half in (0, 1)):
        return None, None
    domain_x = x[torch.from_numpy(is_in_largest)]
    models = _DomainModels(domain_x, labels[is_in_largest], domains=halves, units=domain_units, seed=seed)
    means = models.compute_pair_scores().mean((0, 1)).tolist()
    return means[_DIVERSITY], means[_CORRELATION]


def _summarize_scores(scores: np.ndarray, unit_count: int) -> tuple[list[float], list[tuple[float, float]]]:
    """Compute the mean and the 95% interval of each score, from `scores` of shape (split_count, pair_count, 3).

    The variance is the variance between splits plus the binomial variance for `unit_count` observations.
    """
    split_means = scores.mean(1)
    means = split_means.mean(0)
    variances = split_means.var(0, ddof=1) + means * (1 - means) / unit_count
    margins = _Z_95 * np.sqrt(variances)
    lower_bounds = (means - margins).clip(0, 1).tolist()
    upper_bounds = (means + margins).clip(0, 1).tolist()
    return means.tolist(), list(zip(lower_bounds, upper_bounds, strict=True))


def _classify_agreement(concept_shift: ConceptShiftTest, has_covariate_shift: bool) -> Agreement:
    """Derive `Shift.agreement` from the concept shift test."""
    is_near_or_below_chance = concept_shift.normalized_accuracy < _NEGLIGIBLE_EFFECT / 2
    has_permuted_labels = concept_shift.relabeling_gain > _NEGLIGIBLE_EFFECT or is_near_or_below_chance
    is_shift_negligible = concept_shift.interval[1] < _NEGLIGIBLE_EFFECT
    # An uninformative classifier is never overconfident, so "agree" also requires a minimum accuracy.
    is_accurate = concept_shift.normalized_accuracy > _MIN_AGREEMENT_ACCURACY
    if is_shift_negligible and is_accurate and not has_permuted_labels:
        return "agree"
    if concept_shift.p_value <= _SIGNIFICANCE_LEVEL:
        return "misleading" if has_covariate_shift and not has_permuted_labels else "disagree"
    return "unknown"


class _DomainModels:
    """A Gaussian and a linear classifier for each domain and split, fitted on the domain's rows outside that split.

    Attributes:
        split_ids: Each row's split within its domain.
    """

    def __init__(self, x: Tensor, labels: np.ndarray, domains: np.ndarray, units: np.ndarray, seed: int) -> None:
        self._x = x
        self._y = torch.tensor(labels, device=x.device)
        self._domains = domains
        self._domain_count = int(domains.max()) + 1
        self._class_count = int(labels.max()) + 1
        self.split_ids = np.empty(len(x), dtype=np.int64)
        # Both are indexed by domain, then by split. A support mask covers the rows of all domains.
        self._support_masks: list[list[np.ndarray]] = []
        self._classifier_weights: list[list[Tensor]] = []
        for domain in range(self._domain_count):
            is_in_domain = domains == domain
            self.split_ids[is_in_domain] = assign_stratified_group_folds(
                labels[is_in_domain], units[is_in_domain], SHIFT_SPLIT_COUNT, seed
            )
            support_masks, classifier_weights = self._fit_domain(is_in_domain)
            self._support_masks.append(support_masks)
            self._classifier_weights.append(classifier_weights)

    def _fit_domain(self, is_in_domain: np.ndarray) -> tuple[list[np.ndarray], list[Tensor]]:
        """Fit one domain's models, and return the support mask and the classifier weights of each split."""
        split_distances = []
        held_out_distances = []
        classifier_weights = []
        for split in range(SHIFT_SPLIT_COUNT):
            distances, weights = self._fit_split(is_in_domain & (self.split_ids != split))
            split_distances.append(distances)
            held_out_distances.append(distances[is_in_domain & (self.split_ids == split)])
            classifier_weights.append(weights)
        # One quantile of the pooled held-out rows has far less variance than one quantile per split.
        threshold = torch.cat(held_out_distances).quantile(IN_DISTRIBUTION_QUANTILE)
        support_masks = [(distances <= threshold).cpu().numpy() for distances in split_distances]
        return support_masks, classifier_weights

    def _fit_split(self, train_mask: np.ndarray) -> tuple[Tensor, Tensor]:
        """Fit on the rows in `train_mask`. Return the Mahalanobis distances of all rows, and the classifier weights."""
        x = self._x[train_mask]
        spectrum = Spectrum.from_features(x)
        evidence = Evidence.from_features(x, self._y[train_mask], self._class_count, spectrum)
        distances = Gaussian.fit(x, spectrum).compute_squared_distances(self._x)
        alpha, beta = evidence.maximize()
        return distances, evidence.compute_posterior_weights(alpha, beta)

    def predict_scores(self, domain: int, split: int, selection: np.ndarray) -> Tensor:
        """Compute the class scores of one classifier on the rows in `selection`, which is a mask or indices."""
        return self._x[selection] @ self._classifier_weights[domain][split]

    def compute_pair_scores(self) -> np.ndarray:
        """Compute the diversity shift, correlation shift and overlap, in an array of (split_count, pair_count, 3)."""
        pairs = list(itertools.combinations(range(self._domain_count), 2))
        return np.array([[self._score_pair(split, *pair) for pair in pairs] for split in range(SHIFT_SPLIT_COUNT)])

    def _score_pair(self, split: int, first: int, second: int) -> tuple[float, float, float]:
        """Compute the three scores of the domains `first` and `second`, on the training rows of `split`."""
        is_training_row = self.split_ids != split
        first_indices = np.flatnonzero((self._domains == first) & is_training_row)
        second_indices = np.flatnonzero((self._domains == second) & is_training_row)
        first_overlap_mask = self._support_masks[second][split][first_indices]
        second_overlap_mask = self._support_masks[first][split][second_indices]
        diversity_shift = 1 - (first_overlap_mask.mean() + second_overlap_mask.mean()) / 2

        overlap_indices = np.concatenate([first_indices[first_overlap_mask], second_indices[second_overlap_mask]])
        x = self._x[overlap_indices]
        y = self._y[overlap_indices]
        is_from_first = torch.arange(len(overlap_indices), device=x.device) < int(first_overlap_mask.sum())
        first_probabilities = _calibrate_scores(x @ self._classifier_weights[first][split], y, is_from_first)
        second_probabilities = _calibrate_scores(x @ self._classifier_weights[second][split], y, ~is_from_first)
        # Calibrated probabilities need not sum to 1, so the L1 distance is clamped to its maximum for distributions.
        l1_distances = (first_probabilities - second_probabilities).abs().sum(1).clamp(max=2)
        total_variation = float(l1_distances.sum()) / 2

        row_count = len(first_indices) + len(second_indices)
        return diversity_shift, total_variation / row_count, len(overlap_indices) / row_count


def _calibrate_scores(scores: Tensor, y: Tensor, calibration_mask: Tensor) -> Tensor:
    """Convert `scores` of shape (row_count, class_count) to probabilities by histogram binning, class by class.

    Each normalized score is replaced by the frequency of its class in its bin, among the rows in `calibration_mask`.
    In an empty bin it stays unchanged.
    """
    class_count = scores.shape[1]
    positive_scores = scores.clamp(min=0) + 1e-12
    probabilities = positive_scores / positive_scores.sum(1, keepdim=True)

    class_offsets = _CALIBRATION_BIN_COUNT * torch.arange(class_count, device=scores.device)
    bin_ids = (probabilities * _CALIBRATION_BIN_COUNT).long().clamp(max=_CALIBRATION_BIN_COUNT - 1) + class_offsets
    total_bin_count = _CALIBRATION_BIN_COUNT * class_count
    calibration_bin_ids = bin_ids[calibration_mask]
    true_class_bin_ids = calibration_bin_ids.gather(1, y[calibration_mask, None])
    bin_sizes = torch.bincount(calibration_bin_ids.flatten(), minlength=total_bin_count)
    positive_counts = torch.bincount(true_class_bin_ids.flatten(), minlength=total_bin_count)
    frequencies = positive_counts / bin_sizes.clamp(min=1)
    return torch.where(bin_sizes[bin_ids] > 0, frequencies[bin_ids], probabilities)
