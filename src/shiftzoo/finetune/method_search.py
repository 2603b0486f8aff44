"""Train whole networks with a `Method`, as DomainBed does: on equal batches per domain, with no weight averaging."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shiftzoo.data import Dataset, RowIds, Validation
from shiftzoo.finetune.loop import Budget, ClassifierNetwork, OptimizerConfig, TrainingState, finetune_network
from shiftzoo.finetune.network import ImageBatch, TrainableEncoder
from shiftzoo.finetune.supervised import FineTuningSetup
from shiftzoo.heads.head import Head, Network, initialize_parameters
from shiftzoo.heads.method import Checkpoint, Method
from shiftzoo.heads.search import Candidate, HeadFeatures, Schedule, Setting
from shiftzoo.heads.sweep import Sweep, compute_logits_by_domain
from shiftzoo.heads.training import HeadTrainer
from shiftzoo.runtime.checkpoints import Tensors

_CHECKPOINT_ROW_COUNT = 256  # that `Method.head` may fit to; each costs a pass through the network


@dataclass(frozen=True)
class NetworkSnapshot:
    """A network at a checkpoint. Its `head` reads the features of `encoder` times `feature_scale`."""

    encoder: TrainableEncoder
    feature_scale: float
    head: Head

    def extract_features(self, row_ids: RowIds) -> Tensor:
        """Extract the input of `head`, on the encoder's device."""
        return _extract_scaled_features(self.encoder, self.feature_scale, row_ids)


class NetworkSearch:
    """A hyperparameter search that trains a whole network to the end for each setting and fold."""

    describe = staticmethod(Sweep.describe)

    def __init__(
        self, setup: FineTuningSetup, data: Dataset, features: HeadFeatures, method: Method, schedule: Schedule
    ) -> None:
        """`features` provides those of the auxiliary models."""
        self._setup = setup
        self._data = data
        self._features = features
        self._method = method
        self._schedule = schedule
        self._best: tuple[Candidate, NetworkSnapshot] | None = None

    def search(self, settings: Sequence[Setting], validation: Validation) -> list[Candidate]:
        """Score each of `settings` at each checkpoint."""
        schedule = self._schedule
        # If the only fold trains on every row, its best network is kept, and need not be trained again.
        keeps_best = len(validation.folds[0].train_row_ids) == len(self._data)
        best_score = -1.0
        candidates = []
        for setting in settings:
            trainings = [self._train_network(self._data.take(fold.train_row_ids), setting) for fold in validation.folds]
            for step, snapshots in zip(schedule.checkpoints, zip(*trainings, strict=True), strict=True):
                if schedule.last_step_only and step < schedule.steps:
                    continue
                logits = [
                    compute_logits_by_domain(
                        snapshot.head, snapshot.extract_features(fold.validation_row_ids), fold, validation
                    )
                    for snapshot, fold in zip(snapshots, validation.folds, strict=True)
                ]
                candidate = Candidate.from_logits(setting, step, logits, validation)
                candidates.append(candidate)
                score = validation.score(candidate.correct)
                if keeps_best and score > best_score:
                    best_score = score
                    self._best = (candidate, snapshots[0])
        return candidates

    def train_candidate(self, candidate: Candidate) -> NetworkSnapshot:
        """Return the network of `candidate`, trained on every row."""
        if self._best and self._best[0] is candidate:
            return self._best[1]
        snapshots = zip(self._schedule.checkpoints, self._train_network(self._data, candidate.setting), strict=True)
        return next(snapshot for step, snapshot in snapshots if step == candidate.step)

    def _train_network(self, data: Dataset, setting: Setting) -> Iterator[NetworkSnapshot]:
        """Train on `data`, and yield a snapshot at each checkpoint of the schedule."""
        setup = self._setup
        method = self._method
        trainer = HeadTrainer([data], features=self._features, method=method, schedule=self._schedule, head="one layer")
        objective = _MethodObjective(setup, method, trainer, setting)
        extra_layers = method.extra_layers([setup.feature_width, len(data.classes)])
        head = initialize_parameters(extra_layers, data.seed) | setup.fit_initial_head(data)
        network = setup.encoder.build_classifier_network(head)
        weight_decay = trainer.get_effective_setting(setting, 0)["weight_decay"]
        config = OptimizerConfig(setup.learning_rate, weight_decay=weight_decay, averaging_fraction=0)
        state = TrainingState(network, config)
        restart_steps = set(trainer.get_start_steps(setting).values()) if method.restarts_adam else set()

        def restart_if_due(state: TrainingState) -> None:
            if state.step_count in restart_steps:
                state.reset_optimizer()

        batches = setup.encoder.iterate_batches(trainer.get_batch_row_ids, setup.augmentation, data.seed)
        for step_count in self._schedule.checkpoints:
            finetune_network(network, batches, objective.compute_loss, Budget(step_count), state, restart_if_due)
            yield objective.build_snapshot(network, step_count)


class _MethodObjective:
    """Applies a `Method`, which expects a stack of heads, to one whole network, and holds the method's state."""

    def __init__(self, setup: FineTuningSetup, method: Method, trainer: HeadTrainer, setting: Setting) -> None:
        self._setup = setup
        self._method = method
        self._trainer = trainer
        self._setting = setting
        self._state: Tensors = {}  # `Step.state`, for a stack of one head
        self._history: list[object] = []

    def compute_loss(self, network: ClassifierNetwork, batch: ImageBatch) -> Tensor:
        """Compute the method's scalar loss on `batch`."""
        encoder = self._setup.encoder
        pixels = batch.pixels
        inputs = pixels.reshape(1, len(pixels), -1)

        def encode(values: Tensor) -> Tensor:
            # `pixels` has the memory layout that the network prefers.
            images = pixels if values is inputs else values.view(pixels.shape)
            return self._setup.feature_scale * encoder.run_network(network.encoder, images)[None]

        stacked_parameters = {name: value[None] for name, value in network.get_parameters().items()}
        stack = Network(stacked_parameters, depth=1, is_linear=True)
        setting = self._trainer.get_effective_setting(self._setting, batch.step)
        method_step = self._trainer.build_step(stack, inputs, setting, self._state, batch.step, encode=encode)
        return self._method.loss(method_step).sum()

    @torch.no_grad()
    def build_snapshot(self, network: ClassifierNetwork, step_count: int) -> NetworkSnapshot:
        """Let the method derive the weights and the head to score from `network` after `step_count` steps."""
        encoder = self._setup.encoder
        feature_scale = self._setup.feature_scale
        parameters = {name: value.clone() for name, value in network.get_parameters().items()}
        row_ids, labels = self._trainer.sample_checkpoint_rows(_CHECKPOINT_ROW_COUNT)
        checkpoint = Checkpoint(
            network=self._trainer.build_network(parameters),
            setting=self._trainer.get_effective_setting(self._setting, step_count - 1),
            state={name: value[0] for name, value in self._state.items()},
            trail=self._history,
            x=_extract_scaled_features(encoder.with_parameters(parameters), feature_scale, row_ids),
            y=labels,
        )
        head = checkpoint.build_final_head(self._method)
        self._state = {name: value[None] for name, value in checkpoint.state.items()}
        return NetworkSnapshot(encoder.with_parameters(checkpoint.network.parameters), feature_scale, head)


def _extract_scaled_features(encoder: TrainableEncoder, feature_scale: float, row_ids: RowIds) -> Tensor:
    """Extract the features of `row_ids` times `feature_scale`, on the encoder's device."""
    return (feature_scale * encoder.extract_features(row_ids)).to(encoder.device)
