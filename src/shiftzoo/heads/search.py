"""The types of the hyperparameter search, which closed-form and gradient-based fitting share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import RowIds, RowMap, Validation
from shiftzoo.features.store import Features, FeatureView
from shiftzoo.heads.head import Head
from shiftzoo.runtime.errors import require_option

SEARCH_MODES = ("none", "quick", "paper")
ROWS_PER_DOMAIN = 16  # in each training batch

Setting = dict[str, float]  # hyperparameter values by name. Runs and benchmark results store the names


def get_active_hyperparameters(setting: Setting) -> Setting:
    """Get the hyperparameters of `setting` that are enabled. A value of 0 or infinity disables one."""
    return {name: value for name, value in setting.items() if value and np.isfinite(value)}


@dataclass(frozen=True)
class HeadFeatures:
    """The features of each model role. An auxiliary model's features are extracted only if a setting needs them.

    Attributes:
        main: The scaled features that the head classifies.
        diversity: The diversity auxiliary's features. They are unscaled, as the paper's kernel bandwidths assume.
        correlation: The correlation auxiliary's scaled features.
        common_row_ids: The rows whose auxiliary features are already extracted.
    """

    main: Features
    diversity: FeatureView | None = None
    correlation: FeatureView | None = None
    common_row_ids: RowIds | None = None


@dataclass
class Candidate:
    """A setting and its validation results.

    Attributes:
        setting: The hyperparameters.
        step: The number of gradient steps taken, which is 0 for a closed-form head.
        correct: Whether each validation row was classified correctly.
        logits: The logits of the validation rows. `Sweep` keeps them only if the candidate was the best so far.
    """

    setting: Setting
    step: int
    correct: np.ndarray
    logits: Tensor | None

    @classmethod
    def from_logits(cls, setting: Setting, step: int, logits: Sequence[Tensor], validation: Validation) -> Candidate:
        """Create a candidate from `logits`, which has one tensor for the validation rows of each fold."""
        all_logits = torch.cat(list(logits)).cpu()
        predictions = all_logits.argmax(1).numpy()
        return cls(setting, step, correct=predictions == validation.labels, logits=all_logits)


@dataclass(frozen=True)
class FittedHead:
    """A head that was fitted on all training rows, with their p(y) / p_c(y | x) if it reweighted them."""

    head: Head
    ratios: RowMap[Tensor] | None


class Searcher(Protocol):
    """Evaluates settings by cross-validation."""

    def search(self, settings: Sequence[Setting], validation: Validation) -> list[Candidate]:
        """Fit `settings` on each fold's training rows, and score them on its validation rows."""

    def describe(self, setting: Setting, step: int) -> str:
        """Format a candidate's `setting` and `step` for the summary and the report."""


class Fitter(Searcher, Protocol):
    """A `Searcher` that can also refit a candidate on the whole data set."""

    def fit(self, candidate: Candidate) -> FittedHead:
        """Fit `candidate` on all rows."""

    def compute_validation_logits(self, candidate: Candidate, validation: Validation) -> Tensor:
        """Compute the out-of-fold logits of a candidate from `search`. The caller may modify them in place."""


@dataclass(frozen=True)
class Hyperparameters:
    """The values of the paper's Table 7 for one data set. The defaults are those of PACS and VLCS.

    Attributes:
        learning_rate: Adam's learning rate.
        weight_decay: Adam's weight decay.
        gammas: The `logit_gamma` and `feature_gamma` of `HSICPenalty`.
        steps: The number of training steps of a head.
        auxiliary_steps: The number of training steps of the classifier on the correlation auxiliary.
        temperatures: The grid of reweighting temperatures.
        anneals: The grid of steps at which reweighting starts.
        penalties: The grid of HSIC weights.
        warmups: The grid of steps at which the HSIC penalty starts.
    """

    learning_rate: float = 5e-5
    weight_decay: float = 0.0
    gammas: tuple[float, float] = (0.1, 0.5)
    steps: int = 5000
    auxiliary_steps: int = 1000
    temperatures: tuple[float, ...] = (0.5, 1, 2, 4, 8)
    anneals: tuple[int, ...] = (100, 500, 1000, 2000)
    penalties: tuple[float, ...] = (1, 5, 10, 50, 100, 200)
    warmups: tuple[int, ...] = (50, 100, 200, 500, 1000, 2000)


@dataclass(frozen=True)
class Schedule:
    """The budget of a search: its grid, its training length and its pruning.

    The field names, and those of `Hyperparameters`, are part of the key under which a benchmark resumes.

    Attributes:
        search: One of `SEARCH_MODES`.
        exhaustive: Whether pruning is disabled.
        hyperparameters: The values of Table 7.
        last_step_only: Whether only the last step gives a candidate, as DomainBed's oracle rule requires.
        sees_whole_domain: Whether a head may adapt to the other validation rows of a domain, as ARM does under
            DomainBed's protocol.
        length: The number of training steps of a fine-tuned network, if the user specified it.
    """

    search: str = "quick"
    exhaustive: bool = False
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    last_step_only: bool = False
    sees_whole_domain: bool = False
    length: int | None = None

    def __post_init__(self) -> None:
        require_option("search", self.search, SEARCH_MODES)

    @property
    def compression(self) -> float:
        """The factor that divides every step count and multiplies a head's learning rate."""
        if self.length:
            return self.hyperparameters.steps / self.length
        return 10 if self.search == "quick" else 1

    @property
    def steps(self) -> int:
        """The number of training steps."""
        return self.compress_step_count(self.hyperparameters.steps)

    @property
    def checkpoints(self) -> list[int]:
        """The evenly spaced steps at which heads become candidates. The last is `steps`."""
        checkpoint_count = 10 if self.compression > 1 else 20
        return sorted({math.ceil(self.steps * (index + 1) / checkpoint_count) for index in range(checkpoint_count)})

    @property
    def grid_description(self) -> str:
        """A description of the settings that the search tries."""
        descriptions = {
            "none": "each method's defaults",
            "quick": "4 settings per method",
            "paper": "Table 7's grid for the paper's methods and 4 settings for the others",
        }
        return descriptions[self.search]

    def compress_step_count(self, step_count: float) -> int:
        """Convert `step_count` from the scale of Table 7 to the scale of this schedule."""
        return round(step_count / self.compression)

    def get_beam_width(self, step: int) -> int | None:
        """Get the number of settings that continue to train after `step`, or None if all do."""
        if self.exhaustive:
            return None
        completed_fraction = step / self.steps
        if self.search != "quick":
            return 8 if completed_fraction < 0.6 else 4
        if completed_fraction < 0.3:
            return None
        return 2 if completed_fraction < 0.6 else 1

    def describe(self) -> str:
        """Format the search budget for a benchmark's results."""
        pruning = "" if self.exhaustive or self.search == "none" else ", losers stopped early"
        learning_rate = self.hyperparameters.learning_rate * self.compression
        training = f"up to {self.steps:,} steps at rate {learning_rate:g}"
        return f"{self.grid_description}; {training}, {len(self.checkpoints)} checkpoints{pruning}"
