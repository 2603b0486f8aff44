"""The results of `profile` and `fit`, as plain data. Runs store the field names, so a new field needs a default."""

from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec
import pandas as pd

from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.data.screening import DataSummary
from shiftzoo.images.intensity import PixelRange
from shiftzoo.metrics.diagnostics import Example, LabelIssue
from shiftzoo.metrics.scores import Gain, Scores
from shiftzoo.ranking.profiles import ModelProfile


@dataclass(frozen=True)
class Profile:
    """A data set, and each model's rank and shift scores on it.

    Attributes:
        data: The counts and the notes from reading it.
        models: In the order of their rank.
        failures: By model name, why it could not be used.
        provenance: The JSON document of the arguments and versions that repeat the command.
        framing: How images became a model's input, or None if that is unknown.
    """

    data: DataSummary
    models: list[ModelProfile]
    failures: dict[str, str]
    provenance: dict[str, Any]
    framing: ImageInputConfig | None = None

    @property
    def pixel_range(self) -> PixelRange | None:
        """The intensity range of images with more than 8 bits."""
        return self.framing.pixel_range if self.framing else None

    def to_json(self) -> dict[str, Any]:
        """Convert to the document that `profile --json` prints."""
        return {**asdict(self), "models": [model.to_flat_dict() for model in self.models]}

    def to_frame(self) -> pd.DataFrame:
        """Convert to a table with one row per model."""
        frame = pd.DataFrame([model.to_flat_dict() for model in self.models])
        return frame.set_index("name").drop(columns="pairs", errors="ignore")

    def list_models_with_role(self, role: str) -> list[ModelProfile]:
        """List the models that have `role`."""
        return [model for model in self.models if role in model.roles]

    def _repr_html_(self) -> str:
        return self.to_frame()[["rank", "score", "diversity_shift", "excess_correlation_shift", "roles"]].to_html()


@dataclass(frozen=True)
class CandidateScore:
    """The validation score of one candidate head.

    Attributes:
        setting: Its hyperparameters.
        step: The number of gradient steps, or 0 for a closed-form head.
        description: `setting` and `step` in words.
        score: The fit's metric on held-out training rows.
        gain: Over plain ERM.
        chosen: Whether the method selected it.
    """

    setting: dict[str, float]
    step: int
    description: str
    score: float
    gain: Gain
    chosen: bool


@dataclass(frozen=True)
class HeldOutScores:
    """The scores on the test rows.

    Attributes:
        domain: The test domain's name, or `folds.TEST_SPLIT`.
        scores: Of the run.
        erm: Of plain ERM on the frozen features.
        gain: The paired difference of the two.
        copies_dropped: The number of test rows left out, since they copy training rows or share their units.
    """

    domain: str
    scores: Scores
    erm: Scores
    gain: Gain
    copies_dropped: int


@dataclass(frozen=True)
class FineTuningResults:
    """The record of fine-tuning. Its scores are the fit's metric on the same held-out training rows.

    Attributes:
        model: The name of the model that was fine-tuned.
        side: Its input size, in pixels.
        steps: The step count of each fold's network, and then of the final one.
        plan: The value of `tune_plan` that repeats it.
        families: By stored transform name, whether the augmentation used it.
        frozen: The score of the frozen classifier.
        tuned: The score of the fine-tuned networks alone.
        blended: The score of the ensemble of the two.
        share: The fine-tuned network's weight in that ensemble, from 0 to 1. At 0 it was not kept.
        over_frozen: The ensemble's gain over the frozen classifier.
        over_erm: The ensemble's gain over plain ERM.
        frozen_test: The frozen classifier's score on the test rows.
        rejection: Why the final network was not kept, although the folds supported it.
    """

    model: str
    side: int
    steps: list[int]
    plan: str
    families: dict[str, bool]
    frozen: float
    tuned: float
    blended: float
    share: float
    over_frozen: Gain
    over_erm: Gain
    frozen_test: float | None = None
    rejection: str = ""


@dataclass(frozen=True)
class LearningCurvePoint:
    """A point of the learning curve of adaptation, in the mean of the held-out training domains.

    Attributes:
        labels: The number of labels.
        before: The fit's metric without them.
        after: The fit's metric with them.
    """

    labels: int
    before: float
    after: float


class AdaptationValidation(msgspec.Struct, frozen=True):
    """The outcome of leave-one-domain-out validation of `adapt`. The defaults apply where it could not be run.

    Attributes:
        self_train_with_priors: Whether self-training helped after matching known class priors.
    """

    self_train_with_priors: bool = msgspec.field(default=False, name="sharpen_with_priors")


@dataclass(frozen=True)
class FitResults:
    """All that the report of `fit` shows.

    Attributes:
        profile: The data and the ranked zoo.
        method: The method's name.
        head: "linear" or "mlp".
        reason: Why the method selected its candidate.
        metric: "accuracy" or "balanced".
        separability: How well a linear classifier tells the training domains apart.
        domains_are_alike: Whether that is too poorly for held-out domains to reveal a shortcut.
        tried: The selected candidate head, then up to 7 other settings by their score, each at its best step.
        expected: The estimate of `metric` on an unseen domain, less `optimism`.
        interval: The 90% prediction interval of `expected`.
        optimism: The estimated bias from selecting on the same folds.
        without_shortcut: `expected` on rows reweighted so that the correlation auxiliary does not predict the class.
        erm_expected: `expected` for plain ERM.
        validation: The out-of-fold scores.
        test: The scores on the test rows, if there are any.
        unfamiliar: The training rows that are farthest from the other domains.
        raised: The training rows that reweighting favors most.
        unscored: The number of training rows that no fold scored, since a copy or their unit was always in training.
        stopped_at: The number of training rows that the frozen head used, if it did not need them all.
        within_domain: `metric` of a ridge head that also trained on the other rows of the same domain.
        label_worth: The learning curve of adaptation.
        suspects: The likely label errors.
        suspected: Previews of the first of those.
        mistaken: Previews of the most frequent confusions, on the test rows if there are any.
        tuning: The record of fine-tuning, if it ran.
        not_tuned: Why it did not run, if `tune` allowed it.
        majority: The best constant prediction, and its `metric` on the rows of `expected`.
    """

    profile: Profile
    method: str
    head: str
    reason: str
    metric: str
    separability: float
    domains_are_alike: bool
    tried: list[CandidateScore]
    expected: float
    interval: tuple[float, float]
    optimism: float
    without_shortcut: float | None
    erm_expected: float
    validation: Scores
    test: HeldOutScores | None
    unfamiliar: list[Example]
    raised: list[Example]
    unscored: int = 0
    stopped_at: int | None = None
    within_domain: float | None = None
    label_worth: list[LearningCurvePoint] = field(default_factory=list)
    suspects: list[LabelIssue] | None = None
    suspected: list[Example] = field(default_factory=list)
    mistaken: list[Example] = field(default_factory=list)
    tuning: FineTuningResults | None = None
    not_tuned: str = ""
    majority: tuple[str, float] | None = None

    @property
    def kept_tuning(self) -> FineTuningResults | None:
        """`tuning`, if the run has the fine-tuned network."""
        return self.tuning if self.tuning and self.tuning.share else None

    @property
    def chosen(self) -> CandidateScore:
        """The selected candidate."""
        return next(candidate for candidate in self.tried if candidate.chosen)

    @property
    def scores(self) -> Scores:
        """The test scores, or without test rows the validation scores."""
        return self.test.scores if self.test else self.validation

    def to_frame(self) -> pd.DataFrame:
        """Convert to a table with one row per entry of `tried`."""
        settings = [candidate.setting for candidate in self.tried]
        scores = [
            {"step": candidate.step, "score": candidate.score, "gain": candidate.gain.value, "chosen": candidate.chosen}
            for candidate in self.tried
        ]
        return pd.DataFrame(settings).join(pd.DataFrame(scores))

    def _repr_html_(self) -> str:
        return self.profile._repr_html_() + self.to_frame().to_html()
