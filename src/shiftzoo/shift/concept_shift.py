"""A permutation test for concept shift: whether p(y | x) differs between domains by more than chance.

A calibrated classifier is fitted on a source domain. With class probabilities p, its overconfidence on a row of
class y is its expected minus its actual probability for the true class:

    overconfidence = Σ_k p_k² − p_y

Its mean is about the same in every domain that has the source's relation between features and classes. For a target
domain, with n_c the number of units of class c, the gap is

    gap(source, target) = Σ_c w_c · (mean overconfidence on c in target − mean overconfidence on c in source),
    w_c ∝ n_c(source) · n_c(target) / (n_c(source) + n_c(target)).

The comparison is within classes, so label shift has no effect, and it uses only out-of-fold predictions. The statistic
of a pair of domains is the larger gap of the two directions. The excess correlation shift is its mean over pairs,
minus the mean of that under permutations of the observations within each class. It complements the correlation shift
in `shiftzoo.shift.scores`, and is not part of the paper that defines that score.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from shiftzoo.stats.calibration import fit_logit_scale
from shiftzoo.stats.regression import compute_class_means

_PERMUTATION_COUNT = 199
# Out-of-fold scores have training rows in common. Permutation does not reproduce that dependence, so it underestimates
# the spread of the null distribution by about this factor.
_NULL_INFLATION_FACTOR = 1.15
_BOOTSTRAP_COUNT = 100
_Z_95 = 1.96
_MIN_CELL_UNIT_COUNT = 3  # of one class in one domain

# Maps (domain, fold, row mask) to those rows' class scores, from that domain's classifier fitted without that fold.
Scorer = Callable[[int, int, np.ndarray], Tensor]


@dataclass(frozen=True)
class ConceptShiftTest:
    """The result of `run_concept_shift_test`.

    Attributes:
        excess_shift: The excess correlation shift, averaged over pairs of domains.
        interval: Its 95% bootstrap interval.
        p_value: The permutation p-value for the hypothesis of no concept shift.
        pair_excess_shifts: The excess shift of each pair, in the order of `itertools.combinations`. None for a pair
            with fewer than two classes in common.
        normalized_accuracy: The balanced accuracy of a domain's classifier in the other domains, scaled so that 0 is
            chance and 1 is perfect.
        relabeling_gain: The accuracy that it would gain there under the best permutation of the class labels.
    """

    excess_shift: float
    interval: tuple[float, float]
    p_value: float
    pair_excess_shifts: list[float | None]
    normalized_accuracy: float
    relabeling_gain: float


class _Observations:
    """The independent observations of the test. The rows of one unit, class and domain form one observation.

    Observations are sorted by cell, which is a combination of class and domain: first by class, then by domain.

    Attributes:
        cell_ids: Each observation's cell, as `label * domain_count + domain`.
        cell_sizes: The observation counts, of shape (domain_count, class_count).
        class_weights: The weights w_c, of shape (domain_count, domain_count, class_count).
        pairs: The pairs of domains that have at least two classes in common.
    """

    def __init__(self, labels: np.ndarray, domains: np.ndarray, units: np.ndarray) -> None:
        self.domain_count = int(domains.max()) + 1
        self.class_count = int(labels.max()) + 1
        unit_id_limit = units.max() + 1
        row_keys = (labels * self.domain_count + domains) * unit_id_limit + units
        observation_keys, self._observation_by_row = np.unique(row_keys, return_inverse=True)
        self.cell_ids = observation_keys // unit_id_limit
        flat_sizes = np.bincount(self.cell_ids, minlength=self.class_count * self.domain_count)
        self.cell_sizes = flat_sizes.reshape(self.class_count, self.domain_count).T

        target_sizes = np.where(self.cell_sizes >= _MIN_CELL_UNIT_COUNT, self.cell_sizes, 0)
        source_sizes = target_sizes[:, None]
        weights = source_sizes * target_sizes / (source_sizes + target_sizes).clip(min=1)
        self.class_weights = weights / weights.sum(2, keepdims=True).clip(min=1e-9)
        all_pairs = itertools.combinations(range(self.domain_count), 2)
        self.pairs = [pair for pair in all_pairs if np.count_nonzero(weights[pair]) >= 2]

    def average_rows(self, row_values: np.ndarray) -> np.ndarray:
        """Average `row_values` over the rows of each observation."""
        return np.bincount(self._observation_by_row, row_values) / np.bincount(self._observation_by_row)

    def draw_permutation(self, rng: np.random.Generator) -> np.ndarray:
        """Draw observation indices that permute the observations within each class, across domains."""
        labels = self.cell_ids // self.domain_count
        return np.argsort(labels + rng.random(len(labels)))

    def draw_bootstrap_sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw observation indices that resample each cell with replacement."""
        cell_starts = np.searchsorted(self.cell_ids, self.cell_ids)
        cell_sizes = np.bincount(self.cell_ids)[self.cell_ids]
        return cell_starts + rng.integers(cell_sizes)

    def compute_statistics(self, overconfidences: list[np.ndarray], indices: np.ndarray) -> np.ndarray:
        """Compute the statistic of each of `pairs`, with observation `indices[i]` substituted for observation i.

        `overconfidences` has an array for each source domain's classifier, with one value per observation.
        """
        sums = np.stack(
            [np.bincount(self.cell_ids, values[indices], self.cell_sizes.size) for values in overconfidences]
        )
        sums = sums.reshape(self.domain_count, self.class_count, self.domain_count).swapaxes(1, 2)
        means = sums / self.cell_sizes.clip(min=1)  # (source, target, class)
        diagonal = np.arange(self.domain_count)
        source_means = means[diagonal, diagonal, None]
        gaps = (self.class_weights * (means - source_means)).sum(2)
        return np.array([max(gaps[first, second], gaps[second, first]) for first, second in self.pairs])


def run_concept_shift_test(
    scorer: Scorer, fold_ids: np.ndarray, labels: np.ndarray, domains: np.ndarray, units: np.ndarray, seed: int
) -> ConceptShiftTest | None:
    """Estimate the excess correlation shift and test it. Return None if no two domains have two classes in common.

    Args:
        scorer: The out-of-fold classifiers of every domain.
        fold_ids: Each row's fold within its domain.
        labels: Each row's class code.
        domains: Each row's domain code. The codes must be consecutive from 0.
        units: Each row's unit id.
        seed: The seed of the permutations and the bootstrap.
    """
    observations = _Observations(labels, domains, units)
    if not observations.pairs:
        return None
    rng = np.random.default_rng(seed)

    overconfidences = []
    transfer_scores = []
    for source in range(observations.domain_count):
        class_weights = observations.class_weights[source]
        probabilities = _predict_probabilities(scorer, source, fold_ids, labels, domains, class_weights, rng)
        row_overconfidences = np.square(probabilities).sum(1) - probabilities[np.arange(len(labels)), labels]
        overconfidences.append(observations.average_rows(row_overconfidences))
        for first, second in observations.pairs:
            if source in (first, second):
                target = second if source == first else first
                is_target = domains == target
                transfer_scores.append(
                    _evaluate_transfer(probabilities[is_target], labels[is_target], class_weights[target])
                )

    observed = observations.compute_statistics(overconfidences, np.arange(len(observations.cell_ids)))
    permutations = (observations.draw_permutation(rng) for _ in range(_PERMUTATION_COUNT))
    permuted = np.array([observations.compute_statistics(overconfidences, indices) for indices in permutations])
    bootstrap_samples = (observations.draw_bootstrap_sample(rng) for _ in range(_BOOTSTRAP_COUNT))
    bootstrap_means = [observations.compute_statistics(overconfidences, sample).mean() for sample in bootstrap_samples]

    excess_shift = float(observed.mean() - permuted.mean())
    margin = _Z_95 * float(np.std(bootstrap_means))
    null_excess_shifts = _NULL_INFLATION_FACTOR * (permuted.mean(1) - permuted.mean())
    exceedance_count = int((null_excess_shifts >= excess_shift - 1e-12).sum())
    excess_by_pair = dict(zip(observations.pairs, (observed - permuted.mean(0)).tolist(), strict=True))
    all_pairs = itertools.combinations(range(observations.domain_count), 2)
    normalized_accuracy, relabeling_gain = np.mean(transfer_scores, 0).tolist()
    return ConceptShiftTest(
        excess_shift=excess_shift,
        interval=(excess_shift - margin, excess_shift + margin),
        p_value=(1 + exceedance_count) / (1 + _PERMUTATION_COUNT),
        pair_excess_shifts=[excess_by_pair.get(pair) for pair in all_pairs],
        normalized_accuracy=normalized_accuracy,
        relabeling_gain=relabeling_gain,
    )


def _predict_probabilities(
    scorer: Scorer,
    source: int,
    fold_ids: np.ndarray,
    labels: np.ndarray,
    domains: np.ndarray,
    class_weights: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Predict calibrated probabilities of shape (row_count, class_count) with the classifiers of the domain `source`.

    The source's rows are predicted out of fold. Every other row gets the fold of a random source row of its class.
    `class_weights` has shape (domain_count, class_count), and holds w_c for the source and each domain.
    """
    class_count = class_weights.shape[1]
    is_source = domains == source
    fold_ids = fold_ids.copy()
    for label in np.unique(labels[is_source]):
        has_label = labels == label
        needs_fold = has_label & ~is_source
        fold_ids[needs_fold] = rng.choice(fold_ids[has_label & is_source], needs_fold.sum())

    scores = torch.empty(len(labels), class_count)
    for fold_id in np.unique(fold_ids):
        is_in_fold = fold_ids == fold_id
        scores[is_in_fold] = scorer(source, fold_id, is_in_fold).cpu()

    # An offset that all classes of a domain have in common is covariate shift, which the diversity shift measures.
    y = torch.tensor(labels)
    source_means = compute_class_means(scores[is_source], y[is_source], class_count)
    for domain, weights in enumerate(torch.tensor(class_weights).float()):
        is_target = domains == domain
        target_means = compute_class_means(scores[is_target], y[is_target], class_count)
        scores[is_target] -= weights @ (target_means - source_means)

    logits = scores * fit_logit_scale(scores[is_source], y[is_source])
    is_absent_class = torch.bincount(y[is_source], minlength=class_count) == 0
    return logits.masked_fill_(is_absent_class, -torch.inf).softmax(1).numpy()


def _evaluate_transfer(probabilities: np.ndarray, labels: np.ndarray, class_weights: np.ndarray) -> tuple[float, float]:
    """Compute the normalized accuracy and the relabeling gain in one target domain, on the classes with weight."""
    common_classes = np.flatnonzero(class_weights)
    class_count = len(common_classes)
    predictions = probabilities[:, common_classes].argmax(1)

    def compute_confusion_rates(half: int) -> np.ndarray:
        """Compute the row-normalized confusion matrix on every second row of each class, starting at `half`."""
        class_predictions = (predictions[labels == label][half::2] for label in common_classes)
        confusion = np.stack([np.bincount(predicted, minlength=class_count) for predicted in class_predictions])
        return confusion / confusion.sum(1, keepdims=True)

    first_rates = compute_confusion_rates(0)
    second_rates = compute_confusion_rates(1)
    balanced_accuracy = (first_rates + second_rates).diagonal().mean() / 2
    chance_accuracy = 1 / class_count
    normalized_accuracy = (balanced_accuracy - chance_accuracy) / (1 - chance_accuracy)

    # The permutation is selected on one half and evaluated on the other. Otherwise, with many classes, some
    # permutation would gain by chance.
    first_confusion = class_weights[common_classes, None] * first_rates
    second_confusion = class_weights[common_classes, None] * second_rates
    gains = [
        _compute_relabeling_gain(selection_confusion=first_confusion, evaluation_confusion=second_confusion),
        _compute_relabeling_gain(selection_confusion=second_confusion, evaluation_confusion=first_confusion),
    ]
    return normalized_accuracy, float(np.mean(gains))


def _compute_relabeling_gain(selection_confusion: np.ndarray, evaluation_confusion: np.ndarray) -> float:
    """Select the best label permutation on one confusion matrix, and compute its gain in accuracy on the other."""
    identity_tiebreak = 1e-9 * np.eye(len(selection_confusion))
    assignment = linear_sum_assignment(selection_confusion + identity_tiebreak, maximize=True)
    return evaluation_confusion[assignment].sum() - evaluation_confusion.trace()
