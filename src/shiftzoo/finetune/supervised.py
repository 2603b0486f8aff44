"""Supervised fine-tuning of one network: from a ridge head, on batches in which small domains and classes appear."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shiftzoo.data import Dataset, RowIds, RowMap
from shiftzoo.finetune.augmentation import Augmentation, Transform, select_augmentation
from shiftzoo.finetune.loop import (
    Budget,
    ClassifierNetwork,
    OptimizerConfig,
    TrainingState,
    estimate_learning_rate,
    finetune_network,
)
from shiftzoo.finetune.network import ImageBatch, TrainableEncoder
from shiftzoo.heads.head import Layer
from shiftzoo.runtime.checkpoints import Checkpoints, Tensors
from shiftzoo.runtime.device import copy_to_device
from shiftzoo.stats.regression import Moments, Ridge
from shiftzoo.stats.uncertainty import compute_row_weights

BATCH_SIZE = 16
# The names of a one-layer head in `heads.head.Network`, on which the methods of `benchmark` compute their losses.
_HEAD_WEIGHT = "0.weight"
_HEAD_BIAS = "0.bias"
_PARAMETER_PREFIX = "parameters."
_LABEL_SMOOTHING = 0.1
_SETUP_ROW_COUNT = 512
_SETUP_ROWS_PER_CLASS = 12  # enough to show that a transform loses a rare class
_RIDGE_LOGIT_SCALE = 5  # makes a ridge head about as confident as smoothed labels allow


def draw_setup_sample(data: Dataset) -> Dataset:
    """Draw `_SETUP_ROW_COUNT` rows, and up to as many again to give each class `_SETUP_ROWS_PER_CLASS`."""
    rows_per_class = min(_SETUP_ROWS_PER_CLASS, _SETUP_ROW_COUNT // len(data.classes))
    return data.sample_with_minimum(_SETUP_ROW_COUNT, rows_per_class)


def compute_feature_scale(features: Tensor) -> float:
    """Compute the factor that gives `features` a mean square of 1."""
    return float(features.square().mean().rsqrt().clamp(max=1e6))


def compute_cross_entropy(
    encoder: TrainableEncoder,
    network: ClassifierNetwork,
    pixels: Tensor,
    labels: np.ndarray,
    feature_scale: float,
    head: Layer,
) -> Tensor:
    """Compute the smoothed loss of `head`, a part of `network`, on its features of `pixels` times `feature_scale`."""
    weight, bias = head
    features = feature_scale * encoder.run_network(network.encoder, pixels)
    logits = torch.addmm(bias, features, weight)
    return cross_entropy(logits, copy_to_device(labels, encoder.device), label_smoothing=_LABEL_SMOOTHING)


@dataclass(frozen=True)
class FineTuningSetup:
    """What the networks of all folds share.

    Attributes:
        encoder: With instance normalization if `augmentation` has it.
        augmentation: As selected on a sample of the training rows.
        augmented_features: The pretrained encoder's raw features of that sample under `augmentation`.
    """

    encoder: TrainableEncoder
    augmentation: Augmentation
    augmented_features: RowMap[Tensor]

    @classmethod
    def prepare(cls, encoder: TrainableEncoder, data: Dataset, checkpoints: Checkpoints) -> FineTuningSetup:
        """Select the augmentation on `data` and extract the features, or read either from `checkpoints`."""
        sample = draw_setup_sample(data)
        transforms = checkpoints.read_metadata("augmentation")
        if transforms is None:
            transforms = select_augmentation(encoder, sample).transforms
            checkpoints.write_metadata("augmentation", transforms)
        augmentation = Augmentation(map(Transform, transforms))
        encoder = encoder.with_instance_normalization(Transform.INSTANCE_NORMALIZATION in augmentation.transforms)
        tensors = checkpoints.read_tensors("augmented")
        if tensors is None:
            tensors = {"features": encoder.extract_features(sample.row_ids, augmentation, data.seed)}
            checkpoints.write_tensors("augmented", tensors)
        return cls(encoder, augmentation, RowMap(sample.row_ids, tensors["features"]))

    @staticmethod
    def is_prepared(checkpoints: Checkpoints) -> bool:
        """Return whether an earlier call has stored the slow part of `prepare` in `checkpoints`."""
        return checkpoints.read_metadata("augmentation") is not None

    @property
    def feature_width(self) -> int:
        """The number of the encoder's features."""
        return self.augmented_features.values.shape[1]

    @cached_property
    def feature_scale(self) -> float:
        """The factor that gives the features a mean square of about 1, which a head in training sees."""
        return compute_feature_scale(self.augmented_features.values)

    @cached_property
    def learning_rate(self) -> float:
        """The encoder's learning rate."""
        return estimate_learning_rate(self.encoder.module)

    def fit_initial_head(self, data: Dataset) -> Tensors:
        """Fit a ridge head to those rows of `data` that have `augmented_features`.

        The gradients from a random head would distort the pretrained features (Kumar et al., 2022, "Fine-Tuning can
        Distort Pretrained Features and Underperform Out-of-Distribution").

        Returns:
            The named weight, of shape (feature_width, class_count), and bias, of shape (1, class_count).
        """
        class_count = len(data.classes)
        weight = torch.zeros(self.feature_width, class_count)
        bias = torch.zeros(class_count)
        rows = data.filter_rows(np.isin(data.row_ids, self.augmented_features.row_ids))
        if len(rows):
            features = self.feature_scale * self.augmented_features.get(rows.row_ids)
            weight, bias = Ridge(Moments.from_features(features, torch.tensor(rows.labels), class_count)).solve()
        return {_HEAD_WEIGHT: _RIDGE_LOGIT_SCALE * weight.contiguous(), _HEAD_BIAS: _RIDGE_LOGIT_SCALE * bias[None]}


@dataclass(frozen=True)
class TrainingResult:
    """The result of `FineTuningProcedure.train`.

    Attributes:
        step_count: The steps that it took.
        parameters: The averaged weights, named as in `ClassifierNetwork`.
        head: On raw features: a weight of shape (width, class_count), and a bias with the class prior correction.
        features: The raw features of the procedure's `evaluation_row_ids`, of shape (row_count, width).
    """

    step_count: int
    parameters: Tensors
    head: Layer
    features: Tensor

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> TrainingResult:
        """Invert `to_tensors`."""
        parameters = {
            name.removeprefix(_PARAMETER_PREFIX): value
            for name, value in tensors.items()
            if name.startswith(_PARAMETER_PREFIX)
        }
        return cls(int(tensors["step_count"]), parameters, (tensors["weight"], tensors["bias"]), tensors["features"])

    def to_tensors(self) -> Tensors:
        """Convert to a checkpoint."""
        weight, bias = self.head
        step_count = torch.tensor(self.step_count)
        parameters = {_PARAMETER_PREFIX + name: value for name, value in self.parameters.items()}
        return {"step_count": step_count, "weight": weight, "bias": bias, "features": self.features} | parameters

    def compute_logits(self) -> Tensor:
        """Compute the logits of `features`."""
        weight, bias = self.head
        return torch.addmm(bias, self.features, weight)


@dataclass(frozen=True)
class FineTuningProcedure:
    """Trains one network with cross-entropy, and checkpoints it so that a later call resumes.

    Attributes:
        setup: The encoder and its augmentation.
        evaluation_row_ids: The rows whose features the trained network returns.
        metric: The metric that the class prior correction optimizes.
        checkpoints: A namespace for this network alone.
        on_checkpoint: Called after each checkpoint.
        checkpoint_seconds: The least time between two checkpoints.
        max_checkpoint_overhead: The most of the time that writing checkpoints may take, as a fraction.
    """

    setup: FineTuningSetup
    evaluation_row_ids: RowIds
    metric: str
    checkpoints: Checkpoints
    on_checkpoint: Callable[[], None]
    checkpoint_seconds: float = 30
    max_checkpoint_overhead: float = 0.03

    def train(
        self,
        data: Dataset,
        sample_weights: np.ndarray,
        budget: Budget,
        report_step: Callable[[], None],
        initial: Tensors | None = None,
    ) -> TrainingResult:
        """Train one network on `data`, or read it from its checkpoint.

        Args:
            data: The training rows.
            sample_weights: A factor on each row's sampling probability, of shape (row_count,).
            budget: When to stop.
            report_step: Called after each step.
            initial: The parameters to start from. By default, the pretrained ones and a ridge head.
        """
        if finished := self.checkpoints.read_tensors("finished"):
            return TrainingResult.from_tensors(finished)
        setup = self.setup
        network = setup.encoder.build_classifier_network(initial or setup.fit_initial_head(data))
        state = TrainingState(network, OptimizerConfig(setup.learning_rate))
        if unfinished := self.checkpoints.read_tensors("unfinished"):
            state.restore(unfinished)

        # A domain's class is drawn in proportion to the square root of its row count.
        sampling_weights = (
            sample_weights
            * data.duplicate_weights
            / np.sqrt(data.count_by_domain_and_class()[data.domains, data.labels])
        )
        sampler = _create_sampler(data, sampling_weights)
        batches = setup.encoder.iterate_batches(sampler, setup.augmentation, data.seed, state.step_count)
        with closing(batches):
            on_step = self._create_step_callback(report_step)
            finetune_network(network, batches, self._create_loss(data), budget, state, on_step)

        parameters = {key: value.detach().cpu() for key, value in state.averaged_network.get_parameters().items()}
        weight = setup.feature_scale * parameters[_HEAD_WEIGHT]
        bias = parameters[_HEAD_BIAS][0] + compute_prior_correction(data, sampling_weights, self.metric)
        features = setup.encoder.with_parameters(parameters).extract_features(self.evaluation_row_ids)
        trained = TrainingResult(state.step_count, parameters, (weight, bias), features)
        self.checkpoints.write_tensors("finished", trained.to_tensors())
        self.checkpoints.delete_tensors("unfinished")
        self.on_checkpoint()
        return trained

    def _create_loss(self, data: Dataset) -> Callable[[ClassifierNetwork, ImageBatch], Tensor]:
        """Create the cross-entropy loss on batches of `data`."""
        encoder = self.setup.encoder
        labels = RowMap(data.row_ids, data.labels.astype(np.int64))

        def compute_loss(network: ClassifierNetwork, batch: ImageBatch) -> Tensor:
            parameters = network.get_head_parameters()
            head = (parameters[_HEAD_WEIGHT], parameters[_HEAD_BIAS])
            batch_labels = labels.get(batch.row_ids)
            return compute_cross_entropy(encoder, network, batch.pixels, batch_labels, self.setup.feature_scale, head)

        return compute_loss

    def _create_step_callback(self, report_step: Callable[[], None]) -> Callable[[TrainingState], None]:
        """Create the callback that calls `report_step` and periodically writes a checkpoint."""
        next_checkpoint_time = time.monotonic() + self.checkpoint_seconds

        def on_step(state: TrainingState) -> None:
            nonlocal next_checkpoint_time
            report_step()
            start_time = time.monotonic()
            if start_time < next_checkpoint_time:
                return
            self.checkpoints.write_tensors("unfinished", state.to_tensors())
            self.on_checkpoint()
            write_seconds = time.monotonic() - start_time
            interval = max(self.checkpoint_seconds, write_seconds / self.max_checkpoint_overhead)
            next_checkpoint_time = start_time + interval

        return on_step


def _create_sampler(data: Dataset, sampling_weights: np.ndarray) -> Callable[[int], RowIds]:
    """Create the map from a step to its batch's row ids. It stratifies, so each batch covers domains and classes."""
    cumulative_weights = sampling_weights.cumsum()

    def sample_rows(step: int) -> RowIds:
        offsets = np.random.default_rng((data.seed, step, 1)).random(BATCH_SIZE)
        quantiles = (np.arange(BATCH_SIZE) + offsets) / BATCH_SIZE
        return data.row_ids[cumulative_weights.searchsorted(quantiles * cumulative_weights[-1])]

    return sample_rows


def compute_prior_correction(data: Dataset, sampling_weights: np.ndarray, metric: str) -> Tensor:
    """Compute the logit adjustment log(target prior / sampled prior), of shape (class_count,) (Menon et al., 2021).

    The sampled priors follow from `sampling_weights`, and the target priors are those under which `metric` scores.
    """
    class_count = len(data.classes)
    group_ids = data.groups if metric == "accuracy" else np.zeros_like(data.groups)
    metric_weights = compute_row_weights(group_ids, data.labels, metric, data.duplicate_weights)
    sampled_priors = np.bincount(data.labels, sampling_weights / sampling_weights.sum(), class_count)
    target_priors = np.bincount(data.labels, metric_weights / metric_weights.sum(), class_count)
    domain_count = len(np.unique(data.domains))
    if domain_count > 1:
        # A few domains say little of the next one's priors, so they are smoothed by one domain with uniform priors.
        target_priors = (domain_count * target_priors + 1 / class_count) / (domain_count + 1)
    is_rare_class = np.isin(np.arange(class_count), data.labels[data.is_rare_class])
    is_adjusted = (sampled_priors > 0) & ~is_rare_class
    ratios = np.divide(target_priors, sampled_priors, out=np.ones_like(sampled_priors), where=is_adjusted)
    return torch.tensor(np.log(ratios)).float()
