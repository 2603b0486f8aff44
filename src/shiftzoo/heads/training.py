"""The training loop for heads on frozen features. It trains many heads at once as one stacked batch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from shiftzoo.data import Dataset, RowIds, RowMap, split_into_chunks
from shiftzoo.features.store import Features
from shiftzoo.heads.head import Head, Network, compute_layer_shapes, compute_layer_widths, initialize_parameters
from shiftzoo.heads.method import Checkpoint, Method, Step
from shiftzoo.heads.penalties import compute_bias_ratios
from shiftzoo.heads.search import ROWS_PER_DOMAIN, HeadFeatures, Schedule, Setting
from shiftzoo.runtime.checkpoints import Tensors

_OPTIMIZER_HYPERPARAMETERS = ("learning_rate", "weight_decay")
_MAX_CHECKPOINT_ROWS_PER_GROUP = 1024
_AUXILIARY_LEARNING_RATE = 1e-5
_MIN_MOMENTUM = 1e-20  # smaller magnitudes are flushed to zero


@dataclass(frozen=True)
class TrainingState:
    """A head and its optimizer state. The tensors are never modified in place, so states can share them.

    Attributes:
        training_set_index: The index of the head's training set in its `HeadTrainer`.
        parameters: The weights and biases by name.
        momentum: Adam's first moment estimate for each parameter.
        variance: Adam's second moment estimate for each parameter.
        adam_step_count: The number of steps since Adam was last reset.
        setting: The current value of each hyperparameter.
        method_state: This head's slice of `Step.state`.
        trail: The method's records from earlier checkpoints.
    """

    training_set_index: int
    parameters: Tensors
    momentum: Tensors
    variance: Tensors
    adam_step_count: int = 0
    setting: Setting = field(default_factory=dict)
    method_state: Tensors = field(default_factory=dict)
    trail: tuple[Any, ...] = ()

    @property
    def optimizer_key(self) -> tuple[float, ...]:
        """The scalars of an Adam update. Only states with equal keys can be trained in one stack."""
        return (*(self.setting[name] for name in _OPTIMIZER_HYPERPARAMETERS), self.adam_step_count)


def draw_batches(data: Dataset, step_count: int, holdout_fraction: float = 0) -> tuple[RowIds, RowIds]:
    """Draw the rows of every training step, and the rows for checkpoints.

    Each group has a separate generator, so its draws do not depend on which other groups `data` has.

    Returns:
        The batches, of shape (step_count, group_count * ROWS_PER_DOMAIN), and the checkpoint rows. A group's checkpoint
        rows are from its holdout rows, or from its training rows if `holdout_fraction` leaves it no holdout rows.
    """
    batches = []
    checkpoint_row_ids = []
    for group, group_data in data.split_by_group().items():
        rng = np.random.default_rng((data.seed, group))
        row_ids = rng.permutation(group_data.row_ids)
        holdout_count = int(holdout_fraction * len(group_data))
        eligible_row_ids = row_ids[:holdout_count] if holdout_count else row_ids
        checkpoint_row_ids.append(eligible_row_ids[:_MAX_CHECKPOINT_ROWS_PER_GROUP])
        batches.append(rng.choice(row_ids[holdout_count:], (step_count, ROWS_PER_DOMAIN)))
    return np.hstack(batches), np.concatenate(checkpoint_row_ids)


class HeadTrainer:
    """Trains heads on several training sets at once. It keeps no `Dataset`, so that it is cheap to send to Ray.

    Args:
        training_sets: The training sets, which have the same classes, seed and number of groups.
        features: The features of each model role.
        method: The method whose loss is minimized.
        schedule: The budget of the search.
        head: The head type, as for `compute_layer_widths`.

    Attributes:
        weight_count: The number of weights in one head.
        ratios: p(y) / p_c(y | x) of the rows of each training set, if `method` uses a correlation auxiliary.
    """

    def __init__(
        self, training_sets: Sequence[Dataset], features: HeadFeatures, method: Method, schedule: Schedule, head: str
    ) -> None:
        self.method = method
        self.schedule = schedule
        self.main_features = features.main
        self._seed = training_sets[0].seed
        self._is_linear = head != "mlp"

        row_ids, first_indices = np.unique(np.concatenate([data.row_ids for data in training_sets]), return_index=True)
        first_row = features.main.get(row_ids[:1])
        self.device = first_row.device
        labels = np.concatenate([data.labels for data in training_sets])[first_indices]
        self._labels = RowMap(row_ids, torch.as_tensor(labels, device=self.device))

        self._widths = compute_layer_widths(first_row.shape[1], len(training_sets[0].classes), head)
        self._shapes = compute_layer_shapes(self._widths) | method.extra_layers(self._widths)
        self.weight_count = sum(input_count * output_count for input_count, output_count in self._shapes.values())

        draws = [draw_batches(data, schedule.steps, method.withheld) for data in training_sets]
        self._batches, self._checkpoint_row_ids = zip(*draws, strict=True)

        self._diversity_features = None
        if features.diversity and "diversity" in method.auxiliaries:
            self._diversity_features = features.diversity.load_rows(row_ids)
        self.ratios = None
        if features.correlation and "correlation" in method.auxiliaries:
            self.ratios = self._fit_bias_ratios(training_sets, features.correlation.load_rows(row_ids))

    def create_initial_states(self) -> list[TrainingState]:
        """Create one untrained state for each training set. All have the same parameters."""
        cpu_parameters = initialize_parameters(self._shapes, self._seed)
        parameters = {name: value.to(self.device) for name, value in cpu_parameters.items()}
        zeros = _create_zeros_like(parameters)
        return [TrainingState(index, parameters, momentum=zeros, variance=zeros) for index in range(len(self._batches))]

    def build_network(self, parameters: Tensors) -> Network:
        """Build a network with this trainer's architecture and `parameters`."""
        return Network(parameters, depth=len(self._widths) - 1, is_linear=self._is_linear)

    def get_start_steps(self, setting: Setting) -> dict[str, int]:
        """Get the step at which each delayed hyperparameter of `setting` takes effect."""
        return {
            name: self.schedule.compress_step_count(setting[delay_name])
            for name, (delay_name, _) in self.method.delays.items()
        }

    def get_effective_setting(self, setting: Setting, step: int) -> Setting:
        """Get the hyperparameter values that apply at `step`, including the optimizer's and excluding the delays.

        Settings with equal results make the same update at `step`.
        """
        optimizer_defaults = {name: getattr(self.schedule.hyperparameters, name) for name in _OPTIMIZER_HYPERPARAMETERS}
        effective_setting = optimizer_defaults | setting
        for name, start_step in self.get_start_steps(setting).items():
            delay_name, initial_value = self.method.delays[name]
            effective_setting.pop(delay_name, None)
            effective_setting[name] = initial_value if step < start_step else setting[name]
        return effective_setting

    def should_reset_optimizer(self, setting: Setting, step: int) -> bool:
        """Check whether the method resets Adam at `step`, because a delayed hyperparameter takes effect."""
        return self.method.restarts_adam and step in self.get_start_steps(setting).values()

    def apply_setting(self, state: TrainingState, setting: Setting, step: int) -> TrainingState:
        """Return a copy of `state` that is ready to train from `step` with `setting`."""
        state = replace(state, setting=self.get_effective_setting(setting, step))
        if not self.should_reset_optimizer(setting, step):
            return state
        zeros = _create_zeros_like(state.parameters)
        return replace(state, momentum=zeros, variance=zeros, adam_step_count=0)

    @torch.enable_grad()
    def run_steps(self, states: Sequence[TrainingState], start: int, stop: int) -> list[TrainingState]:
        """Train `states` as one stack for the steps `range(start, stop)`, and return their successors.

        All `states` must have the same `optimizer_key`.
        """
        parameters = _stack_tensors([state.parameters for state in states])
        momentum = _stack_tensors([state.momentum for state in states])
        variance = _stack_tensors([state.variance for state in states])
        method_state = _stack_tensors([state.method_state for state in states])
        setting = self._stack_settings([state.setting for state in states])
        trainable_tensors = [value.requires_grad_() for value in parameters.values()]
        network = self.build_network(parameters)
        apply_adam = self._create_adam_update(states[0], momentum=momentum, variance=variance)

        # The shape is (step_count, head_count, row_count). Only the features of these rows are read.
        batch_row_ids = np.stack([self._batches[state.training_set_index][start:stop] for state in states], axis=1)
        unique_row_ids, inverse_indices = np.unique(batch_row_ids, return_inverse=True)
        batch_indices = torch.as_tensor(inverse_indices.reshape(batch_row_ids.shape), device=self.device)
        x = self.main_features.get(unique_row_ids)
        y = self._labels.get(batch_row_ids)
        diversity = self._diversity_features.get(unique_row_ids) if self._diversity_features else None
        ratios = self._gather_ratios(states, batch_row_ids)

        for offset, indices in enumerate(batch_indices):
            step = Step(
                network=network,
                inputs=torch.embedding(x, indices),
                y=y[offset],
                domains=batch_row_ids.shape[2] // ROWS_PER_DOMAIN,
                setting=setting,
                state=method_state,
                index=start + offset,
                seed=self._seed,
                schedule=self.schedule,
                diversity=None if diversity is None else torch.embedding(diversity, indices),
                ratios=None if ratios is None else ratios[offset],
            )
            # The heads share no parameters, so the gradient of the sum is the gradient of each head's loss.
            total_loss = self.method.loss(step).sum()
            gradients = torch.autograd.grad(total_loss, trainable_tensors, materialize_grads=True)
            with torch.no_grad():
                apply_adam(trainable_tensors, [gradient.contiguous() for gradient in gradients])

        # The momentum of a dead ReLU unit decays to subnormal numbers, which are slow on CPUs.
        flush_to_zero = functools.partial(torch.hardshrink, lambd=_MIN_MOMENTUM)
        return [
            replace(
                state,
                parameters=_copy_head_tensors(parameters, index),
                momentum=_copy_head_tensors(momentum, index, copy=flush_to_zero),
                variance=_copy_head_tensors(variance, index),
                method_state=_copy_head_tensors(method_state, index),
                adam_step_count=state.adam_step_count + stop - start,
            )
            for index, state in enumerate(states)
        ]

    @torch.no_grad()
    def take_checkpoint(self, state: TrainingState) -> tuple[TrainingState, Head]:
        """Build the method's head from `state`. Also return a copy of `state` with the method's changes to it."""
        row_ids = self._checkpoint_row_ids[state.training_set_index]
        checkpoint = Checkpoint(
            network=self.build_network(state.parameters),
            setting=state.setting,
            state=dict(state.method_state),
            trail=list(state.trail),
            x=self.main_features.get(row_ids),
            y=self._labels.get(row_ids),
        )
        head = checkpoint.build_final_head(self.method)
        return replace(state, method_state=checkpoint.state, trail=tuple(checkpoint.trail)), head

    def get_batch_row_ids(self, index: int) -> RowIds:
        """Get the first training set's batch for the step `index`.

        `index` wraps around, because a prefetching loop may request batches beyond the last step.
        """
        batches = self._batches[0]
        return batches[index % len(batches)]

    def build_step(
        self,
        network: Network,
        inputs: Tensor,
        setting: Setting,
        state: Tensors,
        index: int,
        *,
        encode: Callable[[Tensor], Tensor] = torch.positive,
    ) -> Step:
        """Build the step `index` of the first training set, for a stack of one head that another loop trains.

        `inputs` must hold the rows `rows_of(index)`. The other arguments are as for `Step`, except that the values of
        `setting` are scalars.
        """
        row_ids = self.get_batch_row_ids(index)
        return Step(
            network=network,
            inputs=inputs,
            y=self._labels.get(row_ids)[None],
            domains=len(row_ids) // ROWS_PER_DOMAIN,
            setting=self._stack_settings([setting]),
            state=state,
            index=index,
            seed=self._seed,
            schedule=self.schedule,
            diversity=self._diversity_features.get(row_ids)[None] if self._diversity_features else None,
            ratios=self.ratios[0].get(row_ids)[None] if self.ratios else None,
            encode=encode,
        )

    def sample_checkpoint_rows(self, max_row_count: int) -> tuple[RowIds, Tensor]:
        """Select up to `max_row_count` evenly spaced checkpoint rows of the first training set, with their labels."""
        all_row_ids = self._checkpoint_row_ids[0]
        stride = 1 + len(all_row_ids) // max_row_count
        row_ids = all_row_ids[::stride]
        return row_ids, self._labels.get(row_ids)

    def _fit_bias_ratios(self, training_sets: Sequence[Dataset], features: Features) -> list[RowMap[Tensor]]:
        """Compute p(y) / p_c(y | x) for the rows of each training set.

        p_c is the paper's briefly trained linear classifier (appendix B.1) on the correlation auxiliary's `features`.
        """
        hyperparameters = replace(
            self.schedule.hyperparameters,
            steps=self.schedule.hyperparameters.auxiliary_steps,
            learning_rate=_AUXILIARY_LEARNING_RATE,
            weight_decay=0,
        )
        schedule = replace(self.schedule, hyperparameters=hyperparameters, length=None)
        trainer = HeadTrainer(training_sets, HeadFeatures(features), Method(), schedule, head="one layer")

        initial_states = []
        for state in trainer.create_initial_states():
            # After `auxiliary_steps` at this learning rate, a random initialization would still dominate the weights.
            zeroed_state = replace(state, parameters=_create_zeros_like(state.parameters))
            initial_states.append(trainer.apply_setting(zeroed_state, setting={}, step=0))
        trained_states = trainer.run_steps(initial_states, start=0, stop=schedule.steps)

        ratios = []
        for data, state in zip(training_sets, trained_states, strict=True):
            head = trainer.build_network(state.parameters).as_head()
            class_priors = torch.bincount(self._labels.get(data.row_ids), minlength=len(data.classes)) / len(data)
            chunk_ratios = [
                compute_bias_ratios(head.compute_logits(features.get(row_ids)), self._labels.get(row_ids), class_priors)
                for row_ids in split_into_chunks(data.row_ids)
            ]
            ratios.append(RowMap(data.row_ids, torch.cat(chunk_ratios)))
        return ratios

    def _gather_ratios(self, states: Sequence[TrainingState], batch_row_ids: RowIds) -> Tensor | None:
        """Look up `ratios` for `batch_row_ids`, of shape (step_count, head_count, row_count)."""
        if not self.ratios:
            return None
        ratios_by_head = [
            self.ratios[state.training_set_index].get(batch_row_ids[:, index]) for index, state in enumerate(states)
        ]
        return torch.stack(ratios_by_head, dim=1)

    def _stack_settings(self, settings: Sequence[Setting]) -> Tensors:
        """Convert one setting per head to one tensor of shape (head_count,) per hyperparameter."""
        return {
            name: torch.tensor([float(setting[name]) for setting in settings], device=self.device)
            for name in settings[0]
        }

    def _create_adam_update(
        self, state: TrainingState, momentum: Tensors, variance: Tensors
    ) -> Callable[[list[Tensor], list[Tensor]], None]:
        """Create a function of parameters and gradients that takes one Adam step in place.

        It also updates the stacked `momentum` and `variance` in place. `state` supplies the scalars of the update.
        """
        return functools.partial(
            adam,
            exp_avgs=list(momentum.values()),
            exp_avg_sqs=list(variance.values()),
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(float(state.adam_step_count), device=self.device) for _ in momentum],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=state.setting["learning_rate"] * self.schedule.compression,
            weight_decay=state.setting["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def _create_zeros_like(tensors: Tensors) -> Tensors:
    """Create zero tensors with the names and shapes of `tensors`."""
    return {name: torch.zeros_like(value) for name, value in tensors.items()}


def _stack_tensors(tensors_by_head: Sequence[Tensors]) -> Tensors:
    """Stack the tensors of each name along a new leading head dimension."""
    return {name: torch.stack([tensors[name] for tensors in tensors_by_head]) for name in tensors_by_head[0]}


def _copy_head_tensors(stacked: Tensors, head_index: int, copy: Callable[[Tensor], Tensor] = torch.clone) -> Tensors:
    """Copy one head's slice of each tensor in `stacked`, so that the slice does not keep the stack in memory."""
    return {name: copy(value.detach()[head_index]) for name, value in stacked.items()}
