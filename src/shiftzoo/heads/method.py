"""The `Method` interface: a method proposes settings, defines the loss of a training step and chooses a candidate.

The docstrings of `Method`, `Step` and `Choice` are the source of docs/api.md.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Validation
from shiftzoo.heads.head import Head, Network
from shiftzoo.heads.search import Candidate, Schedule, Setting
from shiftzoo.shift.separability import are_domains_indistinguishable

BEST_SCORE_REASON = "It had the best held-out score."


def build_grid(**values: Sequence[float]) -> list[Setting]:
    """Build one setting for each combination of `values`. The last keyword varies fastest."""
    return [dict(zip(values, combination, strict=True)) for combination in itertools.product(*values.values())]


@dataclass
class Step:
    """One training batch for a stack of heads.

    Batch tensors have shape (head_count, row_count, ...), and the rows of each domain are contiguous.

    Args:
        network: The heads. Call it on features to get logits. It also has `hidden(x)`, `classify(hidden)` and
            `layer(name, x)`.
        inputs: The input of `encode`: the main model's scaled features, or pixels if the encoder is trained too.
        y: The class codes.
        domains: The number of domains in the batch. All have the same number of rows.
        setting: The current value of each hyperparameter, of shape (head_count,).
        state: Tensors that the method keeps between steps. The first dimension of each must be `head_count`.
        index: The zero-based index of this step.
        seed: The random seed of the fit.
        schedule: The budget of the search: its grid, its training length and its pruning.
        diversity: The diversity auxiliary's unscaled features, if `Method.auxiliaries` has "diversity".
        ratios: Each row's class prior, divided by the probability of its class under the correlation auxiliary's
            classifier, if `Method.auxiliaries` has "correlation".
        encode: The function that maps `inputs`, or an interpolation of them, to features.
    """

    network: Network
    inputs: Tensor
    y: Tensor
    domains: int
    setting: dict[str, Tensor]
    state: dict[str, Tensor]
    index: int
    seed: int
    schedule: Schedule
    diversity: Tensor | None = None
    ratios: Tensor | None = None
    encode: Callable[[Tensor], Tensor] = torch.positive  # the identity

    @cached_property
    def x(self) -> Tensor:
        """The main model's scaled features, of shape (head_count, row_count, feature_count)."""
        return self.encode(self.inputs)

    @cached_property
    def random(self) -> np.random.Generator:
        """This step's random generator. Use each draw for all heads, so that a head does not depend on its stack."""
        return np.random.default_rng((self.seed, self.index))

    def cross_entropy(self, logits: Tensor, y: Tensor | None = None) -> Tensor:
        """Compute the cross-entropy of each head on each row, with shape (head_count, row_count).

        Args:
            logits: A tensor of shape (head_count, row_count, class_count).
            y: The target class codes. By default, those of the batch.
        """
        targets = self.y if y is None else y
        return -logits.log_softmax(-1).gather(-1, targets[..., None])[..., 0]

    def by_domain(self, values: Tensor) -> Tensor:
        """Reshape `values` to (head_count, domain_count, rows_per_domain, ...).

        Args:
            values: A tensor of shape (head_count, row_count, ...).
        """
        return values.unflatten(1, (self.domains, -1))


@dataclass
class Checkpoint:
    """A single head at a training step where it may be scored.

    Attributes:
        network: The head. Its parameters have no head dimension.
        setting: The current value of each hyperparameter.
        state: This head's slice of `Step.state`. Changes to it carry over to the next step.
        trail: The method's records from earlier checkpoints, to which it may append.
        x: The features of the rows that `Method.withheld` excludes from training, or else of some training rows.
        y: The class codes of those rows.
    """

    network: Network
    setting: Setting
    state: dict[str, Tensor]
    trail: list[Any]
    x: Tensor
    y: Tensor

    def build_final_head(self, method: Method) -> Head:
        """Replace `network` with one that has the parameters from `method.weights`, and build `method`'s head."""
        self.network = replace(self.network, parameters=method.weights(self))
        return method.head(self)


@dataclass(frozen=True)
class SearchContext:
    """The properties of a fit that `Method.propose` and `Method.choose` may depend on.

    Attributes:
        closed_form: Whether the head is solved in closed form, instead of trained by gradient steps.
        schedule: The budget of the search.
        metric: The name of the validation metric.
        domains: The number of training domains.
        has_auxiliary: Whether a model has an auxiliary role.
        measure_separability: A function that measures how separable the training domains are. It caches its result.
    """

    closed_form: bool
    schedule: Schedule
    metric: str
    domains: int
    has_auxiliary: bool
    measure_separability: Callable[[], float]

    @property
    def domains_are_alike(self) -> bool:
        """Whether there are several training domains and their features are hard to separate."""
        return are_domains_indistinguishable(self.domains, self.measure_separability)

    @property
    def class_balance_setting(self) -> Setting:
        """The hyperparameters that `metric` adds to every closed-form setting, including those of ERM."""
        return {"balance": 1} if self.metric == "balanced" else {}


@dataclass(frozen=True)
class Choice:
    """The result of `Method.choose`.

    Args:
        candidate: The chosen element of `candidates`.
        reason: A sentence that explains the choice in the summary and the report.
    """

    candidate: Candidate
    reason: str


class Method:
    """The base class of all methods. Its default behavior is empirical risk minimization (ERM).

    Most subclasses override only `loss`, and declare their hyperparameters in `defaults` and `quick`. A setting is a
    dictionary of hyperparameter values by name.

    Attributes:
        name: The method's name in results. By default, the class name in lower case.
        defaults: The default value of every hyperparameter, which `search="none"` uses.
        quick: The settings that `search="quick"` tries. Each overrides `defaults`.
        delays: For each hyperparameter that takes effect late: the name of the hyperparameter that holds its start
            step, and its value before that step.
        restarts_adam: Whether the optimizer's state is reset when a delayed hyperparameter takes effect.
        withheld: The fraction of training rows that is excluded from training and passed to `weights` and `head`.
        auxiliaries: The auxiliary roles that the method uses: "diversity", "correlation" or both.
        works_alone: Whether the method also runs without its `auxiliaries`, in a zoo of one model.
        main_models: The number of top-ranked models whose features are concatenated.
        blends_ties: Whether a second model may be added to the main model if they tie on held-out domains.
        ranking: The score that ranks the models: "accuracy" or "zood".
        heads: The head types that the method supports. The first is the default.
        closed_form: The settings of the linear head, with the default first, if that head is solved in closed form.
    """

    name = "erm"
    defaults: Mapping[str, float] = {}
    quick: Sequence[Setting] = build_grid(weight_decay=[0, 1e-4, 1e-3, 1e-2])
    delays: Mapping[str, tuple[str, float]] = {}
    restarts_adam = False
    withheld = 0.0
    auxiliaries: tuple[str, ...] = ()
    works_alone = False
    main_models = 1
    blends_ties = False
    ranking = "accuracy"
    heads: tuple[str, ...] = ("mlp", "linear")
    closed_form: Sequence[Setting] = ()

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()

    def loss(self, step: Step) -> Tensor:
        """Compute the loss of each head, with shape (head_count,). By default, it is the mean cross-entropy.

        Args:
            step: The batch, the heads and their hyperparameters.
        """
        logits = step.network(step.x)
        return step.cross_entropy(logits).mean(1)

    def propose(self, situation: SearchContext) -> Sequence[Setting]:
        """List the settings to try, with the default first. `search="none"` tries only the first.

        Args:
            situation: The properties of the fit: `closed_form`, `schedule`, `metric`, `domains`, `has_auxiliary` and
                `domains_are_alike`.
        """
        if not situation.closed_form:
            return self.settings(situation.schedule)
        return [setting | situation.class_balance_setting for setting in self.closed_form]

    def choose(self, candidates: Sequence[Candidate], validation: Validation, situation: SearchContext) -> Choice:
        """Choose the candidate to refit on all rows, and give the reason. By default, the highest score wins.

        It is called again with each fold left out, to estimate the optimism of the choice.

        Args:
            candidates: The search results. Each has a `setting`, a `step`, and `correct`: whether each validation row
                was classified correctly.
            validation: The validation rows. It has `score(correct)`, `group_scores(correct)` and `gap(first, second)`.
            situation: As for `propose`.
        """
        best_candidate = max(candidates, key=lambda candidate: validation.score(candidate.correct))
        return Choice(best_candidate, BEST_SCORE_REASON)

    def settings(self, schedule: Schedule) -> list[Setting]:
        """List the settings that `propose` returns for a head that is trained by gradient steps.

        Args:
            schedule: The budget of the search. Its `search` is "none", "quick" or "paper".
        """
        grids = {"none": [{}], "quick": self.quick, "paper": self.paper_grid(schedule)}
        overrides = grids[schedule.search] or [{}]
        return [{**self.defaults, **override} for override in overrides]

    def paper_grid(self, schedule: Schedule) -> Sequence[Setting]:
        """List the settings that `search="paper"` tries. By default, they are `quick`.

        Args:
            schedule: The budget of the search. Its `hyperparameters` are the values of the paper's Table 7.
        """
        return self.quick

    def extra_layers(self, widths: Sequence[int]) -> dict[str, tuple[int, int]]:
        """Declare more trainable layers for `step.network.layer(name, x)`, as (input_count, output_count) by name.

        Args:
            widths: The widths of the head's layers, from the features to the logits.
        """
        return {}

    def weights(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """Return the parameters to score or to save, including a fine-tuned encoder's. By default, the current ones.

        Args:
            checkpoint: As for `head`, which then receives a network with the returned parameters.
        """
        return checkpoint.network.parameters

    def head(self, checkpoint: Checkpoint) -> Head:
        """Build the head to score or to save. By default, it has the layers of `checkpoint.network`.

        Args:
            checkpoint: A single head's `network`, `setting` and `state`; `trail`, a list that the method may append to
                and that is kept between checkpoints; and the features `x` and class codes `y` of some rows.
        """
        return checkpoint.network.as_head()
