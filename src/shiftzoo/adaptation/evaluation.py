"""Evaluate an adapted run: its accuracy at the site, and the confidence threshold for its target accuracy."""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy.special import pdtr
from torch import Tensor

from shiftzoo.adaptation.head import AdaptedHead
from shiftzoo.adaptation.labels import LabelledSamples, is_random_sample
from shiftzoo.adaptation.sampling import SiteSample
from shiftzoo.adaptation.validation import find_default_learning_curve_point
from shiftzoo.data import Dataset, Inputs
from shiftzoo.data.names import match_names
from shiftzoo.metrics.scores import score_predictions, widen_to_site_interval
from shiftzoo.model.run import Run
from shiftzoo.model.site import ConfidenceThreshold, SiteEvaluation
from shiftzoo.model.training_index import StoredLabels
from shiftzoo.readers.annotations import Annotations, build_dataset
from shiftzoo.stats.calibration import compute_top1
from shiftzoo.stats.uncertainty import (
    compute_binomial_lower_bound,
    count_effective_units,
    estimate_effective_sample_size,
    estimate_unit_count,
    has_same_frequencies,
)

THRESHOLD_CONFIDENCE_LEVEL = 0.9  # the confidence level at which the accepted rows reach the target accuracy
_UNINFORMATIVE_INTERVAL = (0.0, 1.0)
# Folds share their training rows, so their errors are correlated (Bates, Hastie and Tibshirani, 2024). This fraction of
# the binomial variance is added for that.
_CROSS_VALIDATION_VARIANCE = 0.5
_MIN_ACCEPTED_ROW_COUNT = 10  # for their observed accuracy to suggest that more labels would reach the target


def evaluate_at_site(
    earlier_run: Run, head: AdaptedHead, sample: SiteSample, labelled: LabelledSamples | None
) -> SiteEvaluation:
    """Score `head` and `earlier_run`, from which it was adapted. `complete_evaluation` sets the remaining fields."""
    site_predictions = head.compute_site_logits(sample).argmax(1).numpy()
    evaluation = _evaluate_without_labels(earlier_run, head, site_predictions)
    if head.method == "kept" and earlier_run.site:
        earlier = earlier_run.site.evaluation
        if head.classifier.classes != earlier_run.classifier.classes:
            return replace(evaluation, labels=earlier.labels)
        return replace(earlier, step="kept", before=earlier.after, rows=evaluation.rows, shares=evaluation.shares)
    if labelled is None:
        return evaluation
    evaluation = replace(evaluation, labels=len(labelled.stored))
    is_scored, is_random = _select_scored_rows(labelled.stored)
    if head.out_of_fold_logits is None or not is_scored.any():
        return evaluation

    classes = head.classifier.classes
    data = _build_scoring_dataset(labelled.stored.select(is_scored), classes)
    batch_size = _estimate_batch_size(head, sample, data)
    predictions, confidence = compute_top1(head.out_of_fold_logits[is_scored])
    after = score_predictions(data, predictions, confidence, classes, batch_size=batch_size)
    all_classes = list(dict.fromkeys([*earlier_run.classifier.classes, *classes]))
    predictions, confidence = _predict_before_adaptation(earlier_run, head, labelled, all_classes)
    before = score_predictions(data, predictions[is_scored], confidence[is_scored], all_classes, batch_size=batch_size)
    evaluation = replace(evaluation, before=before, after=after)

    if not (is_random and _matches_new_class_fraction(earlier_run, classes, data, site_predictions)):
        return replace(evaluation, accuracy=None, interval=_UNINFORMATIVE_INTERVAL, is_fair=False)
    return replace(evaluation, accuracy=after.accuracy, interval=after.interval or _UNINFORMATIVE_INTERVAL)


def _evaluate_without_labels(run: Run, head: AdaptedHead, site_predictions: np.ndarray) -> SiteEvaluation:
    """Build an evaluation from the predicted class indices of the site's rows, and from the results of `fit`."""
    classes = head.classifier.classes
    base_classes = run.base_classifier.classes
    class_fractions = np.bincount(site_predictions, minlength=len(classes)) / len(site_predictions)
    results = run.results
    return SiteEvaluation(
        accuracy=results.expected if results else None,
        interval=widen_to_site_interval(results.interval, len(results.validation.domains))
        if results
        else _UNINFORMATIVE_INTERVAL,
        rows=len(site_predictions),
        labels=0,
        step=head.method,
        before=None,
        after=None,
        shares=dict(zip(classes, class_fractions.tolist(), strict=True)),
        unfamiliar=0.0,
        new_classes=[name for name in classes if name not in base_classes],
        dropped_classes=[name for name in base_classes if name not in classes],
        abstention=None,
        metric=run.metric,
        label_worth=find_default_learning_curve_point(results.label_worth) if results else None,
    )


def _select_scored_rows(stored: StoredLabels) -> tuple[np.ndarray, bool]:
    """Return a mask of the rows to score, and whether they are a random sample.

    The rows that `fit` trained on are never scored. Of the others, those of a random sample are preferred.
    """
    is_unseen = np.array([not record.is_training_row for record in stored.records])
    is_sampled = is_unseen & np.array([record.is_sampled for record in stored.records])
    if is_sampled.any():
        return is_sampled, True
    return is_unseen, False


def _build_scoring_dataset(stored: StoredLabels, classes: list[str]) -> Dataset:
    """Build a data set with the labels, units and duplicates of `stored`, and no features."""
    inputs = Inputs([str(index) for index in range(len(stored))], "features")
    data = build_dataset(inputs, Annotations(stored.labels, known_classes=classes))
    return replace(data, units=stored.cluster_ids, content_ids=stored.duplicate_ids)


def _estimate_batch_size(head: AdaptedHead, sample: SiteSample, data: Dataset) -> float:
    """Estimate the effective size of the batch that the prediction interval is for, from the scored rows `data`.

    That batch has as many independent units as the site's inputs. For a cross-validated head, the size is reduced by
    the equivalent of `_CROSS_VALIDATION_VARIANCE`.
    """
    named_unit_count = sample.site_row_count * len(np.unique(sample.unit_ids)) / len(sample.row_ids)
    batch_size = min(named_unit_count, estimate_unit_count(data.independent_cluster_ids))
    if head.method != "labels":
        return batch_size
    return 1 / (1 / batch_size + _CROSS_VALIDATION_VARIANCE / count_effective_units(data.independent_cluster_ids))


def _predict_before_adaptation(
    earlier_run: Run, head: AdaptedHead, labelled: LabelledSamples, classes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Predict the labelled rows with `earlier_run`, but out of fold on the units that it has learned from.

    Returns:
        Each row's index in `classes`, which must start with the classes of `earlier_run`, and its confidence.
    """
    stored = labelled.stored
    logits = earlier_run.classifier.compute_logits(earlier_run.split_features(stored.features))
    predictions, confidence = compute_top1(logits)
    if head.earlier_logits is not None:
        is_learned = np.isin(stored.cluster_ids, stored.cluster_ids[labelled.is_earlier])
        held_out_predictions, held_out_confidence = compute_top1(head.earlier_logits[torch.as_tensor(is_learned)])
        predictions[is_learned] = match_names(head.classifier.classes, classes)[held_out_predictions]
        confidence[is_learned] = held_out_confidence
    # The earlier run's network cannot be refitted here, so its folds' predictions were stored.
    for index, record in enumerate(stored.records):
        if record.held_out_prediction and earlier_run.site:
            class_name, confidence[index] = record.held_out_prediction
            predictions[index] = classes.index(class_name)
    return predictions, confidence


def _matches_new_class_fraction(run: Run, classes: list[str], data: Dataset, site_predictions: np.ndarray) -> bool:
    """Test whether new classes are as frequent in the labels of `data` as in the adapted `site_predictions`.

    `is_random_sample` cannot test this, since it uses a classifier that does not have those classes.
    """
    is_new_class = (match_names(classes, run.base_classifier.classes) < 0).astype(int)
    labels = data.encode_labels(classes)
    unit_count = count_effective_units(data.independent_cluster_ids)
    return has_same_frequencies(is_new_class[labels], is_new_class[site_predictions], unit_count)


def complete_evaluation(
    run: Run, earlier_run: Run, head: AdaptedHead, sample: SiteSample, labelled: LabelledSamples | None
) -> Run:
    """Set the OOD fraction and the confidence threshold of `run`, which was adapted from `earlier_run`."""
    site = run.site
    assert site is not None
    predictions = run.predict_from_features(head.get_site_features(sample))
    target_accuracy = site.options.target_accuracy
    selection = None
    if target_accuracy:
        selection = _find_reusable_threshold(earlier_run, head, target_accuracy)
        if selection is None:
            in_distribution_features = sample.features[~predictions.is_ood]
            selection = _fit_site_threshold(run, earlier_run, head, labelled, in_distribution_features, target_accuracy)
        coverage = float(predictions.is_accepted(selection).double().mean())
        selection = replace(selection, answered=coverage)
    ood_fraction = float(predictions.is_ood.double().mean())
    evaluation = replace(site.evaluation, abstention=selection, unfamiliar=ood_fraction)
    return replace(run, site=replace(site, evaluation=evaluation))


def _find_reusable_threshold(earlier_run: Run, head: AdaptedHead, target_accuracy: float) -> ConfidenceThreshold | None:
    """Return the threshold of `earlier_run`, if it was fitted for the same head and `target_accuracy`."""
    selection = earlier_run.confidence_threshold
    has_same_head = head.method == "kept" and head.classifier.classes == earlier_run.classifier.classes
    if has_same_head and selection and selection.target == target_accuracy:
        return selection
    return None


def _fit_site_threshold(
    run: Run,
    earlier_run: Run,
    head: AdaptedHead,
    labelled: LabelledSamples | None,
    in_distribution_features: Tensor,
    target_accuracy: float,
) -> ConfidenceThreshold:
    """Fit the threshold to the scored rows that are in distribution, if they are a random sample of such rows."""
    site = run.site
    assert site is not None
    if site.labels is None or labelled is None or head.out_of_fold_logits is None:
        return ConfidenceThreshold(target_accuracy, "too few labels")
    if not run.ood_detector.has_site:
        return ConfidenceThreshold(target_accuracy, "too few rows")
    is_scored, _ = _select_scored_rows(site.labels)
    is_ood = run.predict_from_features(run.split_features(site.labels.features)).is_ood.numpy()
    is_tested = is_scored & ~is_ood
    if not is_tested.any():
        return ConfidenceThreshold(target_accuracy, "too few labels")
    tested = labelled.stored.select(is_tested)  # with the features of the models of `earlier_run`
    # Labels that omit only OOD rows, such as those of an unknown class, are still representative of the accepted rows.
    if not (site.evaluation.is_fair or is_random_sample(earlier_run, in_distribution_features, tested)):
        return ConfidenceThreshold(target_accuracy, "too few labels")

    classes = run.classifier.classes
    data = _build_scoring_dataset(tested, classes)
    predictions, confidence = compute_top1(head.out_of_fold_logits[is_tested])
    is_correct = predictions == data.encode_labels(classes)
    row_weight = estimate_effective_sample_size(is_correct, data.duplicate_weights, data.independent_cluster_ids) / len(
        data
    )
    return fit_confidence_threshold(target_accuracy, confidence, is_correct, row_weight)


def compute_min_label_count(target_accuracy: float) -> int:
    """Compute the least number of labels that passes the test for `target_accuracy`, if all are predicted correctly."""
    return math.ceil(math.log(1 - THRESHOLD_CONFIDENCE_LEVEL) / math.log(target_accuracy))


def fit_confidence_threshold(
    target_accuracy: float, confidence: np.ndarray, is_correct: np.ndarray, row_weight: float = 1.0
) -> ConfidenceThreshold:
    """Find the lowest threshold whose accepted rows reach `target_accuracy`, by fixed-sequence testing.

    A threshold that accepts n rows, of which k are correct, passes if the Clopper-Pearson lower bound satisfies

        BetaQuantile(1 − THRESHOLD_CONFIDENCE_LEVEL; w·k, w·(n − k) + 1) ≥ target_accuracy,    with w = row_weight.

    Thresholds are tested in descending order until one fails, which controls the family-wise error rate with no
    correction for their number.

    Args:
        target_accuracy: A fraction between 0 and 1.
        confidence: Of each held-out row.
        is_correct: Whether each row's prediction is correct.
        row_weight: The effective sample size divided by the row count.

    References:
        Angelopoulos et al., 2021, "Learn then Test: calibrating predictive algorithms to achieve risk control".
    """
    order = np.argsort(-confidence, kind="stable")
    thresholds = confidence[order]
    accepted_counts = np.arange(1, len(order) + 1)
    correct_counts = np.cumsum(is_correct[order])
    error_counts = accepted_counts - correct_counts
    # A threshold cannot separate equal confidences, so only the last index of each value is valid.
    is_valid = np.diff(thresholds, append=-1) < 0
    max_error_counts = _compute_max_error_counts(target_accuracy, accepted_counts, row_weight)
    candidate_indices = np.flatnonzero(is_valid & (max_error_counts >= 0))
    test_indices = _select_test_sequence(thresholds, max_error_counts, candidate_indices)
    has_passed = np.logical_and.accumulate(error_counts[test_indices] <= max_error_counts[test_indices])
    if has_passed.any():
        last_index = test_indices[has_passed][-1]
        return ConfidenceThreshold(target_accuracy, "reached", float(thresholds[last_index]))

    meets_target = correct_counts >= target_accuracy * accepted_counts
    is_plausible = (is_valid & (accepted_counts >= _MIN_ACCEPTED_ROW_COUNT) & meets_target).any()
    if is_plausible or row_weight * len(order) < compute_min_label_count(target_accuracy):
        return ConfidenceThreshold(target_accuracy, "too few labels")
    return ConfidenceThreshold(target_accuracy, "out of reach")


def _compute_max_error_counts(target_accuracy: float, row_counts: np.ndarray, row_weight: float) -> np.ndarray:
    """For each of `row_counts`, bisect for the largest error count that passes the test, or -1 if 0 errors fail."""
    low = np.full(len(row_counts), -1)
    high = row_counts.copy()
    while (high - low > 1).any():
        is_unresolved = high - low > 1
        middle = (low + high) // 2
        correct_counts = row_counts - middle.clip(min=0)
        bounds = compute_binomial_lower_bound(
            row_weight * correct_counts, row_weight * row_counts, 1 - THRESHOLD_CONFIDENCE_LEVEL
        )
        low = np.where(is_unresolved & (bounds >= target_accuracy), middle, low)
        high = np.where(is_unresolved & (bounds < target_accuracy), middle, high)
    return low


def _select_test_sequence(
    sorted_confidence: np.ndarray, max_error_counts: np.ndarray, candidate_indices: np.ndarray
) -> np.ndarray:
    """Select which of `candidate_indices` to test, independently of the labels.

    A test has the most power at the first index that allows one more error. The sequence starts at the test with the
    highest probability of passing under a Poisson model of the errors, since few rows could fail on a single error.
    """
    if not len(candidate_indices):
        return candidate_indices
    _, first_occurrences = np.unique(max_error_counts[candidate_indices], return_index=True)
    test_indices = np.union1d(candidate_indices[first_occurrences], candidate_indices[-1:])
    expected_error_counts = np.cumsum(1 - sorted_confidence)[test_indices]
    pass_probabilities = pdtr(max_error_counts[test_indices], expected_error_counts)
    return test_indices[pass_probabilities.argmax() :]
