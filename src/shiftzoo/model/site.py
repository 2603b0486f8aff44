"""What an adapted run holds for its site. Runs store these types, so a new field needs a default."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from shiftzoo.metrics.scores import Scores
from shiftzoo.model.ensemble import Classifier
from shiftzoo.model.ood import OODDetector
from shiftzoo.model.results import LearningCurvePoint
from shiftzoo.model.training_index import StoredLabels
from shiftzoo.stats.whitening import SourceStatistics

DEFAULT_SITE_NAME = "default"
# The least squared shift of the mean, as a fraction of the rows' variance, that marks another site. Halves of one site
# differ by under 0.02, and by more only where their class priors are far apart.
_SITE_SHIFT_THRESHOLD = 0.1

ThresholdOutcome = Literal["reached", "too few labels", "out of reach", "too few rows"]
# Why `adapt` trained no network. It is empty if it did, or was not asked to.
SkipReason = Literal[
    "",
    "missing images",
    "too few rows",
    "too few units",
    "unknown class priors",
    "accurate",
    "too little time",
    "worse",
    "failed",
    "unfinished",
]


@dataclass(frozen=True)
class ConfidenceThreshold:
    """The confidence threshold for selective prediction.

    Attributes:
        target: The accuracy that accepted rows should have, as a fraction.
        outcome: Whether a threshold was found, or why not.
        threshold: The least confidence of an accepted row. With None, no row is accepted.
        answered: The coverage: the fraction of the site's rows that are accepted.
    """

    target: float
    outcome: ThresholdOutcome
    threshold: float | None = None
    answered: float = 0.0


@dataclass(frozen=True)
class CoTrainingResults:
    """The record of training a network at the site. Its accuracies are out of fold, and None without labels.

    Attributes:
        model: The name of the model that was trained.
        side: Its input size, in pixels.
        steps: The step count of each fold's network, and then of the final one.
        share: The network's weight in the ensemble, from 0 to 1. The frozen models have the rest.
        expected_share: That weight as the held-out scores of `fit` suggested it, before the site's labels.
        head_only: The accuracy of adapting the head alone, as `tune='off'` does.
        frozen: The accuracy of the frozen models after co-training.
        tuned: The accuracy of the network alone.
    """

    model: str
    side: int
    steps: list[int]
    share: float
    expected_share: float
    head_only: float | None
    frozen: float | None
    tuned: float | None


@dataclass(frozen=True)
class SiteEvaluation:
    """The evaluation of an adapted run at its site.

    Attributes:
        accuracy: Estimated from the site's labels, or without any from the results of `fit`. None if they are biased.
        interval: The 90% interval of `accuracy`.
        rows: The number of the site's rows that were sampled.
        labels: The number of labels learned from, including those of earlier rounds.
        step: The adaptation method: "none", "recentre", "sharpen", "both", "labels" or "kept".
        before: The scores of the run that was adapted.
        after: The out-of-fold scores of the adapted run.
        shares: The fraction of the site's rows that is predicted as each class.
        unfamiliar: The fraction of the site's rows that is out of distribution.
        new_classes: The classes that `fit` did not have.
        dropped_classes: The classes of `fit` that the site does not have.
        abstention: The confidence threshold, if there is a target accuracy.
        is_fair: False if the scored rows fail the test for a random sample of the site.
        site: The site's name.
        metric: The metric that adaptation optimized.
        label_worth: What a first round of labels gained on held-out training domains.
        tuning: The record of the network that was trained at the site, if one was.
        not_tuned: Why none was, although `tune` allowed it and the inputs were images.
    """

    accuracy: float | None
    interval: tuple[float, float]
    rows: int
    labels: int
    step: str
    before: Scores | None
    after: Scores | None
    shares: dict[str, float]
    unfamiliar: float
    new_classes: list[str]
    dropped_classes: list[str]
    abstention: ConfidenceThreshold | None
    is_fair: bool = True
    site: str = DEFAULT_SITE_NAME
    metric: str = "accuracy"
    label_worth: LearningCurvePoint | None = None
    tuning: CoTrainingResults | None = None
    not_tuned: SkipReason = ""

    @property
    def never_predicted(self) -> list[str]:
        """The classes that no row of the site is predicted as."""
        return [name for name, fraction in self.shares.items() if not fraction]

    def to_json(self) -> dict[str, Any]:
        """Convert to the document that `adapt --json` prints."""
        return asdict(self) | {
            "before": self.before.to_json() if self.before else None,
            "after": self.after.to_json() if self.after else None,
            "never_predicted": self.never_predicted,
        }


@dataclass(frozen=True)
class SiteMean:
    """The mean of a site's scaled features, which distinguishes it from other sites.

    Attributes:
        mean: Of shape (width,).
        sampling_variance: Of `mean`, clustered by unit, as a scalar fraction of the rows' variance.
    """

    mean: Tensor
    sampling_variance: Tensor

    @classmethod
    def from_features(cls, features: Tensor, unit_ids: np.ndarray) -> SiteMean:
        """Estimate from scaled `features` of shape (row_count, width)."""
        mean = features.mean(0)
        centered = features - mean
        unit_count = int(unit_ids.max()) + 1
        unit_sums = centered.new_zeros(unit_count, len(mean)).index_add_(0, torch.as_tensor(unit_ids), centered)
        design_effect = unit_sums.square().sum() / centered.square().sum().clamp(min=1e-30)
        correction = unit_count / max(unit_count - 1, 1)
        return cls(mean, (correction * design_effect).clamp(min=1) / len(features))

    def matches(self, features: Tensor, unit_ids: np.ndarray, source: SourceStatistics) -> bool:
        """Return whether sampling error and a change of class priors explain the shift to the mean of `features`."""
        other = SiteMean.from_features(features, unit_ids)
        shift = ((other.mean - self.mean) @ source.whitening_matrix)[:, None]
        class_means = source.class_means.T
        explained = class_means @ torch.linalg.lstsq(class_means, shift, rcond=1e-4, driver="gelsd").solution
        variance = max(float(source.whiten(features).var(0, correction=0).sum()), source.total_variance)
        sampling_error = 2 * float(self.sampling_variance + other.sampling_variance)
        return float((shift - explained).square().sum()) <= (sampling_error + _SITE_SHIFT_THRESHOLD) * variance


class SiteOptions(msgspec.Struct, frozen=True):
    """The arguments of `adapt` that carry over to its next round. None means not given.

    An empty `class_priors` stands for those of the training rows.
    """

    classes: list[str] | None = None
    target_accuracy: float | None = None
    class_priors: dict[str, float] | None = None

    def with_defaults(self, earlier: SiteOptions) -> SiteOptions:
        """Fill in the options that are None from `earlier`."""
        changes = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return msgspec.structs.replace(earlier, **changes)


@dataclass(frozen=True)
class SiteAdapter:
    """All that `adapt` adds to a run. The classifier and the detector that `fit` trained stay beside it, unchanged.

    Attributes:
        classifier: The ensemble with the site's heads and classes.
        ood_detector: The detector with the site's classes, Gaussian and thresholds.
        evaluation: Has the site's name, its accuracy, its predicted class fractions and its confidence threshold.
        options: The arguments that carry over.
        labels: The labelled rows. An export has none.
        mean: The reference for recognizing the site.
        unit_digests: The content digests of the rows whose unit has a label, for data that names no units.
        confidence_quantiles: Evenly spaced quantiles of the confidence on the site's rows.
    """

    classifier: Classifier
    ood_detector: OODDetector
    evaluation: SiteEvaluation
    options: SiteOptions = field(default_factory=SiteOptions)
    labels: StoredLabels | None = None
    mean: SiteMean | None = None
    unit_digests: list[str] = field(default_factory=list)
    confidence_quantiles: list[float] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The site's name."""
        return self.evaluation.site

    @property
    def has_discarded_labels(self) -> bool:
        """Whether its heads have learned from labels that it does not store, as in a bundle."""
        return self.labels is None and (self.evaluation.labels > 0 or self.evaluation.step == "kept")

    def is_better_sampled(self, row_count: int) -> bool:
        """Return whether its statistics come from over twice `row_count` rows, so that those must not replace them."""
        return self.evaluation.rows > 2 * row_count
