"""A run: all that `fit` and `adapt` learned, and its predictions from features."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from shiftzoo.encoders.weights import TunedState
from shiftzoo.features.records import ModelRecord
from shiftzoo.model.ensemble import Classifier, FeaturesByModel, FeatureSpace
from shiftzoo.model.ood import OODDetector
from shiftzoo.model.results import AdaptationValidation, FitResults
from shiftzoo.model.site import ConfidenceThreshold, SiteAdapter
from shiftzoo.model.training_index import TrainingFingerprints, TrainingSetIndex
from shiftzoo.stats.regression import Moments


@dataclass(frozen=True)
class Predictions:
    """A run's outputs for some rows.

    Attributes:
        probabilities: Of shape (row_count, class_count).
        mahalanobis_ratios: Of shape (row_count, domain_count), as `OODDetector` computes them.
        ood_scores: Of shape (row_count,).
    """

    probabilities: Tensor
    mahalanobis_ratios: Tensor
    ood_scores: Tensor

    @property
    def is_ood(self) -> Tensor:
        """Whether each row is out of distribution: the column `unfamiliar`."""
        return self.ood_scores > 1

    def is_accepted(self, confidence_threshold: ConfidenceThreshold) -> Tensor:
        """Return whether each row is in distribution and reaches the threshold of `confidence_threshold`."""
        threshold = torch.inf if confidence_threshold.threshold is None else confidence_threshold.threshold
        return (self.probabilities.amax(1) >= threshold) & ~self.is_ood


@dataclass(frozen=True)
class Run:
    """A trained model with its results. Classifiers and detectors refer to its `models` by name.

    Attributes:
        models: The record of every encoder, in the order of the members of `classifier`.
        base_classifier: As `fit` trained it.
        base_ood_detector: As `fit` trained it.
        moments: Of the training rows in `feature_space`, for adapting without those rows. Format 1 has none.
        fingerprints: Of the training rows. An export has none.
        results: Only the summary and the report need them.
        finetuned_weights: By model name.
        encoder_directories: By model name, where a bundle holds the encoders' files.
        adaptation_validation: How each way of adapting did on held-out training domains.
        site: What `adapt` added.
        metric: The metric that `fit` selected by.
        training_counts: The number of training rows by class name.
        is_bundle: Whether `export` wrote it. A run that was adapted from a bundle is none, but has its encoders too.
    """

    models: dict[str, ModelRecord]
    base_classifier: Classifier
    base_ood_detector: OODDetector
    moments: Moments | None
    fingerprints: TrainingFingerprints | None
    results: FitResults | None = None
    finetuned_weights: dict[str, TunedState] = field(default_factory=dict)
    encoder_directories: dict[str, Path] = field(default_factory=dict)
    adaptation_validation: AdaptationValidation = field(default_factory=AdaptationValidation)
    site: SiteAdapter | None = None
    metric: str = "accuracy"
    training_counts: dict[str, int] = field(default_factory=dict)
    is_bundle: bool = False

    @property
    def classifier(self) -> Classifier:
        """The classifier that predicts: the site's, if there is one."""
        return self.site.classifier if self.site else self.base_classifier

    @property
    def ood_detector(self) -> OODDetector:
        """The detector that flags rows: the site's, if there is one."""
        return self.site.ood_detector if self.site else self.base_ood_detector

    @property
    def feature_space(self) -> FeatureSpace:
        """The joint space of the models of `fit`, in which a head is adapted."""
        return self.base_classifier.feature_space

    @property
    def confidence_threshold(self) -> ConfidenceThreshold | None:
        """The site's rule for selective prediction, if it has a target accuracy."""
        return self.site.evaluation.abstention if self.site else None

    @property
    def training_index(self) -> TrainingSetIndex:
        """The index of the rows that it has learned from."""
        fingerprints = self.fingerprints or TrainingFingerprints()
        if self.site is None:
            return TrainingSetIndex(fingerprints)
        return TrainingSetIndex(fingerprints, self.site.labels, self.site.unit_digests)

    def remove_site(self) -> Run:
        """Return the run as `fit` made it."""
        names = self.feature_space.widths
        return replace(
            self,
            site=None,
            models={name: self.models[name] for name in names},
            finetuned_weights={name: state for name, state in self.finetuned_weights.items() if name in names},
            encoder_directories={name: path for name, path in self.encoder_directories.items() if name in names},
        )

    def split_features(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split the concatenated raw features in `matrix` by model."""
        return self.classifier.feature_space.split(matrix)

    def predict_from_features(self, features: FeaturesByModel, dtype: torch.dtype = torch.float64) -> Predictions:
        """Compute the probabilities, in `dtype`, and the OOD scores."""
        mahalanobis_ratios = self.ood_detector.compute_mahalanobis_ratios(features)
        return Predictions(
            probabilities=self.classifier.compute_logits(features).to(dtype).softmax(1),
            mahalanobis_ratios=mahalanobis_ratios,
            ood_scores=self.ood_detector.score(features, mahalanobis_ratios),
        )

    def compute_flag_margins(self, predictions: Predictions) -> Tensor:
        """Compute each row's signed distance from the OOD threshold and any confidence threshold, one column each."""
        margins = [predictions.ood_scores.double() - 1]
        confidence_threshold = self.confidence_threshold
        if confidence_threshold and confidence_threshold.threshold is not None:
            margins.append(predictions.probabilities.amax(1) - confidence_threshold.threshold)
        return torch.stack(margins, 1)
