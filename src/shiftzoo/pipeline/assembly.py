"""`build_run`: the only place where the outputs of the stages become a run and its results."""

from dataclasses import dataclass, replace

import numpy as np

from shiftzoo.data import Validation
from shiftzoo.metrics.diagnostics import build_misclassified_examples, build_top_examples
from shiftzoo.metrics.scores import Scores, compute_new_domain_interval, score_predictions
from shiftzoo.model.results import FitResults
from shiftzoo.model.run import Run
from shiftzoo.pipeline.finetuning import FineTuningOutcome
from shiftzoo.pipeline.frozen import FrozenFit, ValidatedClassifier
from shiftzoo.shift.separability import are_domains_indistinguishable
from shiftzoo.stats.calibration import compute_top1


def build_run(frozen: FrozenFit, finetuning: FineTuningOutcome) -> Run:
    """Build the run of the fine-tuned ensemble if there is one, and otherwise of the frozen classifier."""
    validated = finetuning.validated or frozen.validated
    data = frozen.pipeline.data
    return Run(
        models=validated.models,
        base_classifier=validated.classifier,
        # A fine-tuned network fits its training rows too closely to set OOD thresholds, so the frozen models detect.
        base_ood_detector=frozen.ood_fit.detector,
        moments=validated.moments,
        fingerprints=frozen.fingerprints,
        results=_build_results(frozen, finetuning, validated),
        finetuned_weights=validated.finetuned_weights,
        adaptation_validation=validated.adaptation_validation,
        metric=frozen.pipeline.metric,
        training_counts=dict(zip(data.classes, data.count_by_domain_and_class().sum(0).tolist(), strict=True)),
    )


def _build_results(frozen: FrozenFit, finetuning: FineTuningOutcome, validated: ValidatedClassifier) -> FitResults:
    """Collect the results of the delivered classifier, and the diagnostics from the frozen features."""
    pipeline = frozen.pipeline
    data = pipeline.data
    selection = frozen.selection
    pixel_range = frozen.profile.pixel_range
    separability = pipeline.get_separability(frozen.roles)
    domains_are_alike = are_domains_indistinguishable(len(data.domain_names), lambda: separability)
    debiased_validation = None
    if frozen.roles.correlation and domains_are_alike:
        debiased_validation = pipeline.reweight_validation(validated.validation, frozen.roles, exponent=1)
    estimate = _estimate_accuracy(validated, debiased_validation)

    test = frozen.evaluate_on_test(validated) if finetuning.validated else frozen.test_result
    scored_rows = frozen.test.test_data if test else validated.data.take(validated.validation.row_ids)
    scored_logits = test.logits if test else validated.validation_logits
    density_ratios = frozen.trained_head.relative_density_ratios
    label_issues = frozen.label_validation.list_label_issues()
    issue_examples = build_top_examples(data, frozen.label_validation.rank_label_issues(), pixel_range)
    return FitResults(
        profile=frozen.profile,
        method=selection.config.method.name,
        head=selection.config.head,
        reason=selection.reason,
        metric=pipeline.metric,
        separability=separability,
        domains_are_alike=domains_are_alike,
        tried=selection.compare_candidates(frozen.baseline),
        expected=estimate.accuracy,
        interval=estimate.interval,
        optimism=validated.optimism,
        without_shortcut=estimate.debiased_accuracy,
        erm_expected=max(0.0, frozen.baseline.score - frozen.baseline.optimism - frozen.ranking.optimism),
        validation=_score_validation(validated),
        test=test.scores if test else None,
        unfamiliar=build_top_examples(data, frozen.ood_fit.other_domain_ratios, pixel_range),
        raised=build_top_examples(data, density_ratios, pixel_range) if density_ratios else [],
        unscored=len(pipeline.selection_sample) - len(pipeline.validation.row_ids),
        stopped_at=len(data) if len(data) < len(frozen.full_training_set) else None,
        within_domain=pipeline.validation.score(frozen.label_validation.get_correct_mask(pipeline.validation.row_ids)),
        label_worth=validated.learning_curve,
        suspects=label_issues,
        suspected=[
            replace(example, taken_for=issue.suggested)
            for example, issue in zip(issue_examples, label_issues, strict=False)
        ],
        mistaken=build_misclassified_examples(scored_rows, scored_logits, validated.classifier.classes, pixel_range),
        tuning=finetuning.results,
        not_tuned=finetuning.skip_reason,
        majority=_score_majority_class(validated),
    )


@dataclass(frozen=True)
class _Estimate:
    """The fields `expected`, `interval` and `without_shortcut` of `FitResults`."""

    accuracy: float
    interval: tuple[float, float]
    debiased_accuracy: float | None


def _estimate_accuracy(validated: ValidatedClassifier, debiased_validation: Validation | None) -> _Estimate:
    """Estimate the metric on a new domain. The interval extends down to the score under `debiased_validation`."""
    validation = validated.validation
    is_correct = validation.compute_correct_mask(validated.validation_logits)
    accuracy = max(0.0, validation.score(is_correct) - validated.optimism)
    low, high = compute_new_domain_interval(is_correct, validation, validated.data.take(validation.row_ids).domains)
    debiased_accuracy = None
    if debiased_validation:
        debiased_accuracy = min(accuracy, debiased_validation.score(is_correct))
        low = min(low, debiased_accuracy)
    low = max(0.0, min(low - validated.optimism, accuracy))
    high = max(high - validated.optimism, accuracy)
    return _Estimate(accuracy, (low, high), debiased_accuracy)


def _score_validation(validated: ValidatedClassifier) -> Scores:
    """Score the out-of-fold logits."""
    data = validated.data
    rare_classes = {data.classes[label] for label in data.labels[data.is_rare_class]}
    predictions, confidence = compute_top1(validated.validation_logits)
    return score_predictions(
        data.take(validated.validation.row_ids), predictions, confidence, data.classes, rare_classes
    )


def _score_majority_class(validated: ValidatedClassifier) -> tuple[str, float]:
    """Return the best constant prediction and its validation score."""
    labels = validated.data.take(validated.validation.row_ids).labels
    class_scores = np.bincount(labels, validated.validation.weights)
    # Under the metric "balanced" all classes tie, so the row count decides.
    majority = int(np.lexsort((np.bincount(labels), class_scores.round(9)))[-1])
    return validated.data.classes[majority], float(class_scores[majority])
