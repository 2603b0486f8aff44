"""Leave-one-domain-out validation of adaptation, in which each training domain serves as the new site."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shiftzoo.adaptation.correction import TargetDomain, WhitenedSamples, compute_label_weights, fit_correction
from shiftzoo.adaptation.unsupervised import (
    MIN_UNLABELLED_ROW_COUNT,
    apply_self_training,
    match_class_priors,
)
from shiftzoo.data import Dataset, Fold, RowMap, Validation
from shiftzoo.features.store import Features
from shiftzoo.model.results import AdaptationValidation, LearningCurvePoint
from shiftzoo.runtime.device import CPU
from shiftzoo.stats.regression import Moments
from shiftzoo.stats.sampling import assign_stratified_group_folds
from shiftzoo.stats.uncertainty import compute_row_weights
from shiftzoo.stats.whitening import SourceStatistics

# Maps a fold's index and the fold to the moments of its training rows, and to the scaled features of its model.
View = Callable[[int, Fold], tuple[Moments, Features]]

_MAX_DOMAIN_ROW_COUNT = 450
_MAX_CLASS_COUNT = 100  # with more classes, none of `_LABEL_COUNTS` gives one label per class
_LABEL_COUNTS = (10, 25, 100)
_DEFAULT_LABEL_COUNT = 25  # the default `count` of `pick`
_SPLIT_COUNT = 3
_DIRICHLET_CONCENTRATION = 0.5
_DOMINANT_CLASS_FRACTION = 0.9


@dataclass(frozen=True)
class _HeldOutDomain:
    """A training domain that serves as a site.

    Attributes:
        source: The statistics of the other domains.
        samples: Its rows, with the logits of a head that was trained on the other domains.
        labels: The class index of each row.
        unit_ids: The unit of each row.
        metric: "accuracy" or "balanced".
    """

    source: SourceStatistics
    samples: WhitenedSamples
    labels: Tensor
    unit_ids: np.ndarray
    metric: str

    def build_target(self, indices: Tensor) -> TargetDomain:
        """Build a site from the rows at `indices`."""
        samples = self.samples[indices]
        return TargetDomain(
            self.source, samples, self.source.compute_logits_per_score(samples.features, samples.logits)
        )

    def score(self, logits: Tensor, indices: Tensor) -> float:
        """Compute `metric` on the rows at `indices`, from `logits` of shape (row_count, class_count)."""
        labels = self.labels[indices].numpy()
        is_correct = logits.argmax(-1).numpy() == labels
        return float(is_correct @ compute_row_weights(np.zeros_like(labels), labels, self.metric))


@dataclass(frozen=True)
class _Split:
    """The indices of a domain's rows to adapt on, in random order, and of those to score."""

    train_indices: Tensor
    test_indices: Tensor


def cross_validate_adaptation(
    data: Dataset, validation: Validation, logits: Tensor, get_fold_features: View, metric: str
) -> tuple[AdaptationValidation, list[LearningCurvePoint]]:
    """Adapt the head to each held-out training domain, from labels and from class priors, and score the results.

    Args:
        data: The training rows.
        validation: The folds.
        logits: The out-of-fold logits of the rows of `validation`.
        get_fold_features: Called once for each fold.
        metric: "accuracy" or "balanced".

    Returns:
        The settings for `adapt`, and the learning curve. They are the defaults and an empty list if there are too many
        classes, or under two domains with enough rows.
    """
    if len(data.domain_names) < 2 or len(data.classes) > _MAX_CLASS_COUNT:
        return AdaptationValidation(), []
    domains = _iter_held_out_domains(data, validation, RowMap(validation.row_ids, logits), get_fold_features, metric)
    return _validate_on_domains(domains, metric, data.seed)


def find_default_learning_curve_point(learning_curve: Iterable[LearningCurvePoint]) -> LearningCurvePoint | None:
    """Find the point of `learning_curve` at the default `count` of `pick`."""
    return next((point for point in learning_curve if point.labels == _DEFAULT_LABEL_COUNT), None)


def _iter_held_out_domains(
    data: Dataset, validation: Validation, logits: RowMap[Tensor], get_fold_features: View, metric: str
) -> Iterator[_HeldOutDomain]:
    """Yield one domain for each group that a fold holds out."""
    for fold_index, fold in enumerate(validation.folds):
        moments, features = get_fold_features(fold_index, fold)
        source = SourceStatistics.from_moments(moments.to(CPU))
        for group in data.take(fold.validation_row_ids).split_by_group().values():
            domain = _sample_largest_domain(group, data.seed)
            whitened = source.whiten(features.get(domain.row_ids).cpu())
            domain_logits = logits.get(domain.row_ids)
            samples = WhitenedSamples(whitened, domain_logits - domain_logits.mean(1, keepdim=True))
            yield _HeldOutDomain(source, samples, torch.tensor(domain.labels), domain.units, metric)


def _sample_largest_domain(group: Dataset, seed: int) -> Dataset:
    """Sample the largest domain of `group`, since a group may have several and a site is one."""
    largest_domain_id = np.bincount(group.domains).argmax()
    sample = group.filter_rows(group.domains == largest_domain_id).sample(_MAX_DOMAIN_ROW_COUNT)
    if sample.sampling_weights is None:
        return sample
    # Rejection sampling restores the priors of the classes that `sample` overrepresents.
    acceptance_rates = sample.row_weights / sample.row_weights.max()
    return sample.filter_rows(np.random.default_rng(seed).random(len(sample)) < acceptance_rates)


def _validate_on_domains(
    domains: Iterable[_HeldOutDomain], metric: str, seed: int
) -> tuple[AdaptationValidation, list[LearningCurvePoint]]:
    """Run the trials on each of `domains`, and aggregate them to the result of `cross_validate_adaptation`."""
    rng = np.random.default_rng(seed)
    trials: list[LearningCurvePoint] = []
    domain_gains = []  # from self-training
    for domain in domains:
        splits = list(_draw_splits(domain, seed, rng))
        if not splits:
            continue
        trials += _run_trials(domain, splits)
        skewed_splits = [skewed for split in splits for skewed in _draw_skewed_splits(domain, split, rng)]
        split_gains = [_measure_self_training_gain(domain, split) for split in splits + skewed_splits]
        domain_gains.append(np.mean(split_gains))
    if len(domain_gains) < 2:
        return AdaptationValidation(), []
    # Self-training preserves the class fractions, which favors the frequent classes.
    self_trains = metric != "balanced" and _is_significant_gain(domain_gains)
    return AdaptationValidation(self_train_with_priors=self_trains), _build_learning_curve(trials)


def _is_significant_gain(gains: Sequence[float | np.floating]) -> bool:
    """Return whether the mean of `gains` exceeds its standard error."""
    values = np.asarray(gains)
    standard_error = values.std(ddof=1) / np.sqrt(len(values))
    return bool(values.mean() > standard_error)


def _build_learning_curve(trials: list[LearningCurvePoint]) -> list[LearningCurvePoint]:
    """Average the scores before and after adaptation, for each label count."""
    learning_curve = []
    for label_count in sorted({trial.labels for trial in trials}):
        score_pairs = [(trial.before, trial.after) for trial in trials if trial.labels == label_count]
        before, after = np.mean(score_pairs, 0).tolist()
        learning_curve.append(LearningCurvePoint(label_count, before, after))
    return learning_curve


def _draw_splits(domain: _HeldOutDomain, seed: int, rng: np.random.Generator) -> Iterator[_Split]:
    """Yield a split for each stratified fold of whole units, unless it leaves too few rows to adapt on."""
    fold_ids = assign_stratified_group_folds(domain.labels.numpy(), domain.unit_ids, _SPLIT_COUNT, seed)
    for fold_id in np.unique(fold_ids):
        train_indices = rng.permutation(np.flatnonzero(fold_ids != fold_id))
        test_indices = np.flatnonzero(fold_ids == fold_id)
        if len(train_indices) >= MIN_UNLABELLED_ROW_COUNT:
            yield _Split(torch.as_tensor(train_indices), torch.as_tensor(test_indices))


def _draw_skewed_splits(domain: _HeldOutDomain, split: _Split, rng: np.random.Generator) -> Iterator[_Split]:
    """Subsample `split` twice: at Dirichlet rates by class, and to one dominant class. Small results are skipped."""
    labels = domain.labels.numpy()
    class_counts = np.bincount(labels)
    dominant_class = rng.choice(labels)
    other_row_count = max(len(labels) - class_counts[dominant_class], 1)
    dominant_rates = np.full(len(class_counts), (1 - _DOMINANT_CLASS_FRACTION) / other_row_count)
    dominant_rates[dominant_class] = _DOMINANT_CLASS_FRACTION / class_counts[dominant_class]
    dirichlet_rates = rng.dirichlet(np.full(len(class_counts), _DIRICHLET_CONCENTRATION))
    for class_rates in (dirichlet_rates, dominant_rates):
        row_rates = class_rates[labels]
        is_kept = torch.as_tensor(rng.random(len(labels)) < row_rates / row_rates.max())
        train_indices = split.train_indices[is_kept[split.train_indices]]
        test_indices = split.test_indices[is_kept[split.test_indices]]
        if len(train_indices) >= MIN_UNLABELLED_ROW_COUNT and len(test_indices) > 0:
            yield _Split(train_indices, test_indices)


def _run_trials(domain: _HeldOutDomain, splits: list[_Split]) -> Iterator[LearningCurvePoint]:
    """Yield the test scores of each of `splits`, at each of `_LABEL_COUNTS` for which it has enough rows."""
    for split in splits:
        target = domain.build_target(split.train_indices)
        identity = target.build_identity_correction()
        test_samples = domain.samples[split.test_indices]
        before = domain.score(test_samples.logits, split.test_indices)
        for label_count in _LABEL_COUNTS:
            if label_count > len(split.train_indices):
                continue
            labels = domain.labels[split.train_indices[:label_count]]
            weights = compute_label_weights(labels, domain.metric)
            correction = fit_correction(target, identity, target.samples[:label_count], labels, weights).correction
            after = domain.score(correction.compute_logits(test_samples), split.test_indices)
            yield LearningCurvePoint(label_count, before, after)


def _measure_self_training_gain(domain: _HeldOutDomain, split: _Split) -> float:
    """Measure the score that self-training adds to matching the true class priors."""
    target = domain.build_target(split.train_indices)
    labels = domain.labels[split.train_indices]
    class_priors = torch.bincount(labels, minlength=target.samples.class_count) / len(labels)
    matched = match_class_priors(target, class_priors, domain.metric)
    self_trained = apply_self_training(target, matched)
    test_samples = domain.samples[split.test_indices]
    matched_score = domain.score(matched.compute_logits(test_samples), split.test_indices)
    self_trained_score = domain.score(self_trained.compute_logits(test_samples), split.test_indices)
    return self_trained_score - matched_score
