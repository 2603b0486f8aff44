"""The hyperparameter search for heads that are trained by gradient steps.

The search is a beam search over a tree. Settings share a branch, and so its training steps, until their effective
hyperparameters differ. Branches with low validation scores are pruned.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, Fold, RowMap, Validation
from shiftzoo.heads.head import Head
from shiftzoo.heads.method import Method
from shiftzoo.heads.search import (
    Candidate,
    FittedHead,
    Fitter,
    HeadFeatures,
    Schedule,
    Setting,
    get_active_hyperparameters,
)
from shiftzoo.heads.training import HeadTrainer, TrainingState
from shiftzoo.runtime.parallel import map_in_order
from shiftzoo.runtime.progress import track_progress

# By device type. A CPU is fastest while a stack's weights and Adam state fit in its cache.
_MAX_WEIGHTS_PER_STACK = {"cpu": 1_500_000, "cuda": 100_000_000}
# An exhaustive search prunes nothing, so it bounds its memory by training this many settings at a time.
_EXHAUSTIVE_BATCH_SIZE = 30


@dataclass
class _Branch:
    """Settings whose training has been identical so far.

    Attributes:
        settings: The settings.
        states: The training state on each fold.
        logits: The logits of each fold's validation rows, until they are scored.
        score: The latest validation score.
    """

    settings: list[Setting]
    states: list[TrainingState]
    logits: list[Tensor] = field(default_factory=list)
    score: float = 0.0


@dataclass(frozen=True)
class Sweep(Fitter):
    """Fits heads of the type `head` by gradient steps, on the Ray cluster `ray` if there is one."""

    data: Dataset
    features: HeadFeatures
    method: Method
    schedule: Schedule
    head: str
    ray: str | None = None

    def search(self, settings: Sequence[Setting], validation: Validation) -> list[Candidate]:
        """Train `settings` on each fold, and return a candidate for each branch at each checkpoint that it reached."""
        schedule = self.schedule
        trainer = self._create_trainer(validation.folds)
        batch_size = _EXHAUSTIVE_BATCH_SIZE if schedule.exhaustive else len(settings)
        setting_batches = [list(batch) for batch in itertools.batched(settings, batch_size, strict=False)]
        candidate_steps = [schedule.steps] if schedule.last_step_only else schedule.checkpoints
        candidates: list[Candidate] = []
        best_score = -1.0
        with track_progress(f"Training {self.method.name}", len(setting_batches) * schedule.steps) as advance_progress:
            for setting_batch in setting_batches:
                branches = [_Branch(setting_batch, trainer.create_initial_states())]
                for start, stop in _list_segments(trainer, setting_batch, schedule.steps):
                    trained_stacks = self._train_segment(trainer, validation, branches, start=start, stop=stop)
                    branches = []
                    for stack in trained_stacks:
                        for branch in stack:
                            candidate = _score_branch(branch, stop, validation)
                            if stop not in candidate_steps:
                                continue
                            if branch.score > best_score:
                                best_score = branch.score
                            else:
                                candidate.logits = None  # saves memory; `compute_validation_logits` can recompute them
                            candidates.append(candidate)
                        branches = _prune_branches(branches + stack, schedule.get_beam_width(stop))
                    advance_progress(stop - start)
        return candidates

    def fit(self, candidate: Candidate) -> FittedHead:
        """Train `candidate` on all rows."""
        trainer = HeadTrainer([self.data], self.features, self.method, self.schedule, self.head)
        (head,) = _train_candidate(trainer, candidate)
        final_setting = trainer.get_effective_setting(candidate.setting, candidate.step - 1)
        is_reweighted = "temperature" in get_active_hyperparameters(final_setting)
        ratios = trainer.ratios[0] if trainer.ratios and is_reweighted else None
        return FittedHead(head, ratios)

    def compute_validation_logits(self, candidate: Candidate, validation: Validation) -> Tensor:
        """Copy the out-of-fold logits of `candidate`, or retrain it on each fold if `search` discarded them."""
        if candidate.logits is not None:
            return candidate.logits.clone()
        trainer = self._create_trainer(validation.folds)
        heads = _train_candidate(trainer, candidate)
        fold_logits = [
            _compute_fold_logits(trainer, head, fold, validation)
            for head, fold in zip(heads, validation.folds, strict=True)
        ]
        return torch.cat(fold_logits).cpu()

    @staticmethod
    def describe(setting: Setting, step: int) -> str:
        """Format the active hyperparameters and the step count, as in "weight decay 0.01, 500 steps"."""
        parts = [f"{name.replace('_', ' ')} {value:.3g}" for name, value in get_active_hyperparameters(setting).items()]
        return ", ".join([*parts, f"{step:,} steps"])

    def _create_trainer(self, folds: Sequence[Fold]) -> HeadTrainer:
        """Create a trainer with one training set for each of `folds`."""
        training_sets = [self.data.take(fold.train_row_ids) for fold in folds]
        return HeadTrainer(training_sets, self.features, self.method, self.schedule, self.head)

    def _train_segment(
        self, trainer: HeadTrainer, validation: Validation, branches: list[_Branch], start: int, stop: int
    ) -> Iterator[list[_Branch]]:
        """Split `branches` at `start` and train them until `stop`, in parallel. Yield one trained stack at a time."""
        stacks = list(_group_into_stacks(trainer, _split_branches(trainer, branches, start)))
        train_stack = functools.partial(_train_stack, trainer, validation, start=start, stop=stop)
        is_gpu = trainer.device.type == "cuda"
        thread_count = 1 if is_gpu else torch.get_num_threads()
        return map_in_order(train_stack, stacks, thread_count=thread_count, ray_address=self.ray, use_gpu=is_gpu)


def compute_logits_by_domain(head: Head, x: Tensor, fold: Fold, validation: Validation) -> Tensor:
    """Compute the logits of `fold`'s validation rows from their features `x`, letting `head` adapt to each group."""
    _, output_bias = head.layers[-1]
    logits = x.new_empty(len(x), len(output_bias))
    groups = RowMap(validation.row_ids, validation.groups).get(fold.validation_row_ids)
    for group in np.unique(groups):
        is_in_group = groups == group
        logits[is_in_group] = head.compute_domain_logits(x[is_in_group])
    return logits


def _compute_fold_logits(trainer: HeadTrainer, head: Head, fold: Fold, validation: Validation) -> Tensor:
    """Compute the logits of `fold`'s validation rows."""
    x = trainer.main_features.get(fold.validation_row_ids)
    if trainer.schedule.sees_whole_domain:
        return compute_logits_by_domain(head, x, fold, validation)
    return head.compute_logits(x)


def _list_segments(trainer: HeadTrainer, settings: Sequence[Setting], step_count: int) -> list[tuple[int, int]]:
    """Split `range(step_count)` into (start, stop) pairs at each checkpoint and each delayed hyperparameter's start."""
    start_steps = {step for setting in settings for step in trainer.get_start_steps(setting).values()}
    boundaries = {0, step_count, *trainer.schedule.checkpoints, *start_steps}
    return list(itertools.pairwise(sorted(step for step in boundaries if step <= step_count)))


def _train_candidate(trainer: HeadTrainer, candidate: Candidate) -> Sequence[Head]:
    """Train one head on each training set of `trainer`. `candidate.step` must be a checkpoint."""
    states: Sequence[TrainingState] = trainer.create_initial_states()
    for start, stop in _list_segments(trainer, [candidate.setting], candidate.step):
        states = [trainer.apply_setting(state, candidate.setting, start) for state in states]
        states = trainer.run_steps(states, start, stop)
        if stop in trainer.schedule.checkpoints:
            checkpoints = [trainer.take_checkpoint(state) for state in states]
            states, heads = zip(*checkpoints, strict=True)
    return heads


def _split_branches(trainer: HeadTrainer, branches: list[_Branch], step: int) -> Iterator[_Branch]:
    """Split each branch into branches whose settings make the same update at `step`."""
    for branch in branches:
        settings_by_update: dict[object, list[Setting]] = defaultdict(list)
        for setting in branch.settings:
            resets_optimizer = trainer.should_reset_optimizer(setting, step)
            effective_setting = trainer.get_effective_setting(setting, step)
            settings_by_update[resets_optimizer, *effective_setting.items()].append(setting)
        for settings in settings_by_update.values():
            states = [trainer.apply_setting(state, settings[0], step) for state in branch.states]
            yield _Branch(settings, states)


def _group_into_stacks(trainer: HeadTrainer, branches: Iterable[_Branch]) -> Iterator[Sequence[_Branch]]:
    """Group `branches` into stacks that have one `optimizer_key` and fit in `_MAX_WEIGHTS_PER_STACK`."""
    branches_by_optimizer: dict[object, list[_Branch]] = defaultdict(list)
    for branch in branches:
        branches_by_optimizer[branch.states[0].optimizer_key].append(branch)
    for compatible_branches in branches_by_optimizer.values():
        weights_per_branch = trainer.weight_count * len(compatible_branches[0].states)
        branches_per_stack = max(1, _MAX_WEIGHTS_PER_STACK[trainer.device.type] // weights_per_branch)
        yield from itertools.batched(compatible_branches, branches_per_stack, strict=False)


@torch.no_grad()
def _train_stack(
    trainer: HeadTrainer, validation: Validation, stack: Sequence[_Branch], *, start: int, stop: int
) -> list[_Branch]:
    """Train `stack` for the steps `range(start, stop)`, and return new branches that have validation logits."""
    states = [state for branch in stack for state in branch.states]
    trained_states = trainer.run_steps(states, start, stop)
    is_checkpoint = stop in trainer.schedule.checkpoints
    trained_branches = [_Branch(branch.settings, states=[]) for branch in stack]
    branch_fold_pairs = itertools.product(trained_branches, validation.folds)
    for (branch, fold), state in zip(branch_fold_pairs, trained_states, strict=True):
        checkpointed_state, head = trainer.take_checkpoint(state)
        # Between checkpoints, the head is scored only for pruning, which must not affect the training state.
        branch.states.append(checkpointed_state if is_checkpoint else state)
        branch.logits.append(_compute_fold_logits(trainer, head, fold, validation))
    return trained_branches


def _score_branch(branch: _Branch, step: int, validation: Validation) -> Candidate:
    """Set `branch.score`, and move `branch.logits` into a new candidate."""
    candidate = Candidate.from_logits(branch.settings[0], step, branch.logits, validation)
    branch.score = validation.score(candidate.correct)
    branch.logits = []
    return candidate


def _prune_branches(branches: list[_Branch], beam_width: int | None) -> list[_Branch]:
    """Keep the `beam_width` branches with the highest scores, or all if `beam_width` is None.

    The branch with the most settings is always kept if it has several. Their delayed hyperparameters have not taken
    effect, so its score is no evidence against them.
    """
    if beam_width is None or len(branches) <= beam_width:
        return branches
    largest_branch = max(branches, key=lambda branch: len(branch.settings))
    protected_branch = largest_branch if len(largest_branch.settings) > 1 else None
    ranked_branches = sorted(branches, key=lambda branch: (branch is not protected_branch, -branch.score))
    return ranked_branches[:beam_width]
