"""Adapt a run's classifier to a site, from its labels or its class priors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shiftzoo.adaptation.correction import (
    Correction,
    TargetDomain,
    WhitenedSamples,
    compute_label_weights,
    fit_correction,
)
from shiftzoo.adaptation.labels import LabelledSamples
from shiftzoo.adaptation.sampling import SiteSample
from shiftzoo.adaptation.unsupervised import (
    EXPLICIT_PRIOR_TOLERANCE,
    MIN_SAMPLED_LABEL_COUNT,
    MIN_UNLABELLED_ROW_COUNT,
    TRAINING_PRIOR_TOLERANCE,
    add_pseudo_labels,
    apply_self_training,
    complete_class_priors,
    estimate_class_priors,
    match_class_priors,
)
from shiftzoo.data.names import match_names
from shiftzoo.encoders.weights import TunedState
from shiftzoo.features.records import ModelRecord
from shiftzoo.model.ensemble import Classifier, FeaturesByModel
from shiftzoo.model.run import Run
from shiftzoo.model.site import CoTrainingResults
from shiftzoo.model.training_index import StoredLabels
from shiftzoo.runtime import limits
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.stats.calibration import compute_top1, fit_scale_to_confidence
from shiftzoo.stats.regression import Moments
from shiftzoo.stats.sampling import assign_stratified_group_folds
from shiftzoo.stats.whitening import SourceStatistics, compute_logit_std

_RIDGE_LOGIT_SCALE = 10  # makes ridge scores about as confident as calibrated logits
_MAX_PSEUDO_LABELLING_LABEL_COUNT = 50  # with more labels, pseudo-labels gain little
_MAX_TEN_FOLD_LABEL_COUNT = 250  # with more labels, holding out a third of them costs little accuracy


@dataclass(frozen=True)
class SiteNetwork:
    """A network that was trained at the site.

    Attributes:
        name: Its key in `Run.models`.
        record: Its value there.
        state: Its weights.
        encoder_directories: Its entry in `Run.encoder_directories`, if it needs one.
        site_features: Its raw features of the site's sample.
        label_features: Its raw features of the labelled rows.
        results: The record for the report.
    """

    name: str
    record: ModelRecord
    state: TunedState
    encoder_directories: dict[str, Path]
    site_features: Tensor
    label_features: Tensor
    results: CoTrainingResults


@dataclass(frozen=True)
class AdaptedHead:
    """An adapted classifier, and the logits by which to evaluate it.

    Attributes:
        classifier: With the site's classes.
        method: The value of `SiteEvaluation.step`.
        out_of_fold_logits: Of shape (label_count, class_count), each row from a fit without its unit.
        earlier_logits: The same from the labels of earlier rounds alone, if there are any.
        network: The encoder of the last member of `classifier`, if that has just been trained.
    """

    classifier: Classifier
    method: str
    out_of_fold_logits: Tensor | None = None
    earlier_logits: Tensor | None = None
    network: SiteNetwork | None = None

    def get_site_features(self, sample: SiteSample) -> FeaturesByModel:
        """Return the features of `sample`, with those of `network`."""
        if self.network is None:
            return sample.features_by_model
        return sample.features_by_model | {self.network.name: self.network.site_features}

    def compute_site_logits(self, sample: SiteSample) -> Tensor:
        """Compute the logits of `sample`."""
        return self.classifier.compute_logits(self.get_site_features(sample))


@dataclass(frozen=True)
class HeadProblem:
    """A classifier at a site, before it learns from any label.

    Attributes:
        classifier: With the site's classes, but otherwise unadapted.
        target: The site, with the logits of `classifier`.
        initial: The correction that `class_priors` allows.
        method: The value of `AdaptedHead.method` for that correction.
        training_priors: Of the site's classes. A new class has the mean prior.
        class_priors: Of the site, if the user stated them.
    """

    classifier: Classifier
    target: TargetDomain
    initial: Correction
    method: str
    training_priors: np.ndarray
    class_priors: Tensor | None

    def prepare_samples(self, raw_features: Tensor) -> WhitenedSamples:
        """Whiten and classify rows from the concatenated `raw_features` of the run's models."""
        space = self.classifier.feature_space
        features = space.split(raw_features)
        whitened = self.target.source.whiten(space.transform(features))
        return WhitenedSamples(whitened, self.classifier.compute_logits(features))

    def get_class_priors(self, sampled_labels: Tensor) -> Tensor:
        """Return `class_priors`, or else estimate them from `sampled_labels`, the class indices of a random sample."""
        if self.class_priors is not None:
            return self.class_priors
        return torch.as_tensor(estimate_class_priors(sampled_labels.numpy(), self.training_priors)).float()

    def apply_correction(self, correction: Correction) -> Classifier:
        """Merge `correction` into the heads of `classifier`."""
        return self.classifier.add_linear_layer(correction.to_layer(self.target.source), correction.logit_scale)


def build_head_problem(
    run: Run,
    moments: Moments,
    source: SourceStatistics,
    classes: list[str],
    sample: SiteSample,
    labelled: LabelledSamples | None,
    class_priors: Mapping[str, float] | None,
) -> HeadProblem:
    """Set up the adaptation of `run.base_classifier` to a site.

    Args:
        run: The run to adapt.
        moments: Of the training rows, in `run.feature_space`.
        source: The statistics of `moments`.
        classes: The site's classes.
        sample: A random sample of the site's rows.
        labelled: The site's labelled rows, if it has any.
        class_priors: The result of `parse_class_priors`, or None if the priors are unknown.
    """
    classifier, target = _build_target_domain(run, source, classes, sample, labelled)
    class_indices = torch.as_tensor(match_names(classes, run.base_classifier.classes))
    is_new_class = class_indices < 0
    training_priors = torch.where(is_new_class, 1 / len(classes), moments.class_priors[class_indices]).numpy()
    training_priors = training_priors / training_priors.sum()
    problem = HeadProblem(classifier, target, target.build_identity_correction(), "none", training_priors, None)
    if class_priors is None:
        return problem

    priors = torch.as_tensor(complete_class_priors(class_priors, classes, training_priors)).float()
    if len(target.samples) < MIN_UNLABELLED_ROW_COUNT:
        raise ShiftzooError(
            f"`class_priors=` needs {MIN_UNLABELLED_ROW_COUNT} rows of the site, and it has {len(target.samples)}."
        )
    problem = replace(problem, class_priors=priors)
    if is_new_class.any():  # a new class has no logit to match
        return problem
    tolerance = EXPLICIT_PRIOR_TOLERANCE if class_priors else TRAINING_PRIOR_TOLERANCE
    matched = match_class_priors(target, priors, run.metric, tolerance)
    if run.adaptation_validation.self_train_with_priors and run.metric != "balanced":
        return replace(problem, initial=apply_self_training(target, matched), method="both")
    return replace(problem, initial=matched, method="recentre")


def adapt_head(run: Run, problem: HeadProblem, sample: SiteSample, labelled: LabelledSamples | None) -> AdaptedHead:
    """Solve `problem`, which was built from `run`, with the site's `labelled` rows if it has any."""
    if labelled is not None:
        return _learn_from_labels(run, problem, sample, labelled)
    if problem.method == "none":
        return AdaptedHead(problem.classifier, problem.method)
    return AdaptedHead(problem.apply_correction(problem.initial), problem.method)


def select_frozen_view(run: Run, moments: Moments, joint_source: SourceStatistics) -> tuple[Run, SourceStatistics]:
    """Return `run` with a classifier that reads only its frozen models, and the statistics of only their features.

    Beside a fine-tuned network, the frozen head may have had no weight, so ridge regression on `moments` replaces it.
    `joint_source` has the statistics of all of `moments`.
    """
    if not run.finetuned_weights:
        return run, joint_source
    frozen_member, finetuned_member = run.base_classifier.members
    frozen = slice(frozen_member.feature_space.width)
    frozen_moments = Moments(moments.gram[frozen, frozen], moments.class_sums[frozen], moments.class_weights)
    source = SourceStatistics.from_moments(frozen_moments).pad_columns(finetuned_member.feature_space.width)
    weight = _RIDGE_LOGIT_SCALE * source.whitening_matrix @ source.weight
    bias = _RIDGE_LOGIT_SCALE * moments.class_priors.float() - source.mean @ weight
    members = (replace(frozen_member, weight=1.0), replace(finetuned_member, weight=0.0))
    classifier = replace(run.base_classifier, members=members).add_linear_layer((weight, bias), existing_scale=0)
    return replace(run, base_classifier=classifier), source


def _build_target_domain(
    run: Run, source: SourceStatistics, classes: list[str], sample: SiteSample, labelled: LabelledSamples | None
) -> tuple[Classifier, TargetDomain]:
    """Return the unadapted classifier for `classes`, and the site with that classifier's logits."""
    base = run.base_classifier
    whitened = source.whiten(run.feature_space.transform(sample.features_by_model))
    logits_per_score = source.compute_logits_per_score(whitened, base.compute_logits(sample.features_by_model))
    # A new class starts at the uncentered ridge score 0, which is the regression target of an incorrect class.
    classifier = base.select_classes(classes, new_logit=-logits_per_score / len(base.classes))

    intercept_scale = 1.0
    if labelled is not None:
        is_new_class = match_names(labelled.stored.labels, base.classes) < 0
        # Labels that are mostly of new classes were chosen as examples, and must not shift the site's class priors.
        if is_new_class.mean() > 0.5:
            intercept_scale = 0.0

    class_indices = torch.as_tensor(match_names(classes, base.classes))
    target = TargetDomain(
        source=source.select_classes(class_indices[class_indices >= 0]),
        samples=WhitenedSamples(whitened, classifier.compute_logits(sample.features_by_model)),
        logits_per_score=logits_per_score,
        intercept_scale=intercept_scale,
    )
    return classifier, target


def _learn_from_labels(run: Run, problem: HeadProblem, sample: SiteSample, labelled: LabelledSamples) -> AdaptedHead:
    """Fit a correction to `labelled`, cross-validate it, and calibrate its confidence."""
    classifier = problem.classifier
    target = problem.target
    initial = problem.initial
    stored = labelled.stored
    logit_count = len(stored) * len(classifier.classes)
    limits.require_within_limit("Labels times classes", logit_count, limits.MAX_SITE_CELLS, limits.REFIT_HINT)
    samples = problem.prepare_samples(stored.features)
    labels = torch.as_tensor(match_names(stored.labels, classifier.classes))
    unit_ids = stored.cluster_ids

    site_unit_ids, is_copy = match_site_rows(stored, sample)
    is_sampled = np.array([record.is_sampled for record in stored.records])
    # Pseudo-labels follow the class priors, which must be known, and which the metric "balanced" ignores.
    has_priors = problem.class_priors is not None or is_sampled.sum() >= MIN_SAMPLED_LABEL_COUNT
    uses_pseudo_labels = has_priors and run.metric != "balanced" and len(stored) <= _MAX_PSEUDO_LABELLING_LABEL_COUNT

    def fit_rows(is_train: np.ndarray) -> Correction:
        if not is_train.any():
            return initial
        indices = torch.as_tensor(np.flatnonzero(is_train))
        weights = compute_label_weights(labels[indices], run.metric)
        fit = fit_correction(target, initial, samples[indices], labels[indices], weights, unit_ids[is_train])
        is_unlabelled = ~is_copy & ~np.isin(site_unit_ids, unit_ids[~is_train])
        if not uses_pseudo_labels or is_unlabelled.sum() < MIN_UNLABELLED_ROW_COUNT:
            return fit.correction
        unlabelled = target.samples[torch.as_tensor(is_unlabelled)]
        class_priors = problem.get_class_priors(labels[torch.as_tensor(is_train & is_sampled)])
        return add_pseudo_labels(target, fit.correction, samples[indices], labels[indices], unlabelled, class_priors)

    correction = fit_rows(np.ones(len(stored), dtype=bool))
    final_std = compute_logit_std(correction.compute_logits(target.samples))
    fold_ids = assign_label_folds(unit_ids, fold_count=10 if len(stored) <= _MAX_TEN_FOLD_LABEL_COUNT else 3)

    def predict_out_of_fold(is_usable: np.ndarray) -> Tensor:
        logits = torch.empty_like(samples.logits)
        for fold_id in np.unique(fold_ids):
            fold_correction = fit_rows((fold_ids != fold_id) & is_usable)
            # At the scale of the final logits, so that a confidence threshold transfers to those.
            fold_scale = final_std / compute_logit_std(fold_correction.compute_logits(target.samples))
            is_held_out = torch.as_tensor(fold_ids == fold_id)
            logits[is_held_out] = fold_scale * fold_correction.compute_logits(samples[is_held_out])
        return logits

    is_usable = find_usable_rows(labelled)
    logits = predict_out_of_fold(is_usable)
    scale = 1.0
    is_unseen = torch.tensor([not record.is_training_row for record in stored.records])
    if is_unseen.any():
        scale = fit_confidence_scale(logits[is_unseen], labels[is_unseen], samples.logits[is_unseen])

    earlier_logits = None
    if labelled.is_earlier.all():
        earlier_logits = scale * logits
    elif labelled.is_earlier.any():
        earlier_logits = scale * predict_out_of_fold(is_usable & labelled.is_earlier)
    return AdaptedHead(
        classifier=problem.apply_correction(correction * scale),
        method="labels",
        out_of_fold_logits=scale * logits,
        earlier_logits=earlier_logits,
    )


def assign_label_folds(unit_ids: np.ndarray, fold_count: int) -> np.ndarray:
    """Assign whole units to folds. Stratified folds would underrepresent each held-out row's class in training."""
    return assign_stratified_group_folds(np.zeros(len(unit_ids)), unit_ids, fold_count, seed=0)


def match_site_rows(stored: StoredLabels, sample: SiteSample) -> tuple[np.ndarray, np.ndarray]:
    """Match the rows of `sample` with the labelled ones.

    Returns:
        The cluster id of a labelled row that each copies or shares a unit with, or -1; and whether each is a copy.
    """
    copy_indices, _ = stored.match(sample.features, sample.digests, with_copies=True)
    unit_indices = stored.match_units(sample.unit_names)
    indices = np.where(copy_indices >= 0, copy_indices, unit_indices)
    return np.where(indices >= 0, stored.cluster_ids[indices], -1), copy_indices >= 0


def find_usable_rows(labelled: LabelledSamples) -> np.ndarray:
    """Return a mask of the rows that a cross-validation fold may train on.

    If this round names units, an earlier row with no unit is excluded, since it may belong to any of them.
    """
    has_unit = np.array([bool(record.unit) for record in labelled.stored.records])
    is_new = ~labelled.is_earlier
    if has_unit[is_new].any():
        return has_unit | is_new
    return np.ones_like(has_unit)


def fit_confidence_scale(logits: Tensor, labels: Tensor, unadapted_logits: Tensor) -> float:
    """Fit the factor on out-of-fold `logits` at which their mean confidence equals their estimated accuracy.

    The estimate is (correct_count + 2) / (label_count + 4), so that a low error count never gives a confidence of 1
    (Agresti and Coull, 1998, "Approximate is better than 'exact' for interval estimation of binomial proportions").
    It is raised only as far as both the observed accuracy and the mean confidence of `unadapted_logits` are higher.
    """
    correct_count = int((logits.argmax(1) == labels).sum())
    posterior_mean = (correct_count + 2) / (len(labels) + 4)
    _, unadapted_confidence = compute_top1(unadapted_logits)
    supported_accuracy = min(correct_count / len(labels), float(unadapted_confidence.mean()))
    return fit_scale_to_confidence(logits, max(posterior_mean, supported_accuracy))
