"""Co-training at a site: a network and a ridge head on the frozen zoo teach each other through pseudo-labels.

Each round mixes the logits of these two views, takes the most confident rows of each class as pseudo-labels, refits the
ridge head to them and trains the network on them. The views make different errors, so each corrects the other.

References:
    Blum and Mitchell, 1998, "Combining labeled and unlabeled data with co-training".
    Xie et al., 2020, "Self-training with noisy student improves ImageNet classification".
"""

import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shiftzoo.adaptation.correction import (
    Correction,
    LabelFit,
    TargetDomain,
    WhitenedSamples,
    compute_label_weights,
    compute_scale_posteriors,
    fit_correction,
)
from shiftzoo.adaptation.unsupervised import LOGIT_MARGIN, SHARPENING_EXPONENT, compute_prior_bias
from shiftzoo.data import RowIds
from shiftzoo.finetune.augmentation import Augmentation
from shiftzoo.finetune.loop import (
    Budget,
    ClassifierNetwork,
    OptimizerConfig,
    TrainingJob,
    TrainingState,
    estimate_learning_rate,
    finetune_network,
)
from shiftzoo.finetune.network import ImageBatch, TrainableEncoder
from shiftzoo.finetune.supervised import BATCH_SIZE, compute_cross_entropy
from shiftzoo.heads.head import Head
from shiftzoo.runtime.checkpoints import Checkpoints, Tensors
from shiftzoo.stats.regression import Moments, Ridge
from shiftzoo.stats.whitening import SourceStatistics, compute_top_margin

_LEARNING_RATE_FACTOR = 0.5  # relative to `fit`, since a site has fewer rows
_LABELLED_BATCH_FRACTION = 0.25
_PSEUDO_LABEL_WEIGHT = 0.5  # in the ridge regression, relative to a label
_NETWORK_WEIGHTS = torch.linspace(0, 1, 11)
_NETWORK_WEIGHT_PRIOR_STD = 0.25


@dataclass(frozen=True)
class Views:
    """The logits of both views for every row, with the scale `LOGIT_MARGIN`.

    Attributes:
        zoo_logits: Of shape (row_count, class_count). That of a training row comes from a fit without that row.
        network_logits: Of the same shape.
        is_training: A mask of the rows that the views may learn from.
        class_priors: The expected class fractions of those rows.
    """

    zoo_logits: Tensor
    network_logits: Tensor
    is_training: Tensor
    class_priors: Tensor

    def compute_bias(self, network_weight: float) -> Tensor:
        """Compute the class bias that moves the mixture's class fractions toward `class_priors`."""
        logits = torch.lerp(self.zoo_logits, self.network_logits, network_weight)
        return compute_prior_bias(logits[self.is_training], self.class_priors)

    def mix(self, network_weight: float, matches_priors: bool = True) -> Tensor:
        """Compute the weighted mean of the views' logits, with the bias of `compute_bias` if `matches_priors`."""
        logits = torch.lerp(self.zoo_logits, self.network_logits, network_weight)
        return logits + self.compute_bias(network_weight) if matches_priors else logits


def estimate_network_weight(
    compute_logits: Callable[[float], Tensor], labels: Tensor, prior_mean: float, metric: str
) -> float:
    """Compute the posterior mean of the network's weight in the mixture, from 0 to 1.

    Args:
        compute_logits: Maps a weight to logits of the rows of `labels`, from views that have not learned those labels.
        labels: Class indices. With none, the result is `prior_mean`.
        prior_mean: The weight that is expected without labels.
        metric: Weights the labels.
    """
    if not len(labels):
        return prior_mean
    logits = torch.stack([compute_logits(weight) for weight in _NETWORK_WEIGHTS.tolist()])
    _, log_likelihoods = compute_scale_posteriors(logits, labels, compute_label_weights(labels, metric))
    log_priors = -((_NETWORK_WEIGHTS - prior_mean) / _NETWORK_WEIGHT_PRIOR_STD).square() / 2
    return float((log_likelihoods + log_priors).softmax(0) @ _NETWORK_WEIGHTS)


@dataclass(frozen=True)
class CoTrainingTask:
    """What all networks of a site share. The labelled rows come first, and the unlabelled ones follow.

    Attributes:
        encoder: The network to start from. Its row ids are the indices of the rows.
        head: Its head, as `weight` and `bias` on `features`, or None if it has none for this task yet.
        features: Its features of every row, scaled to a mean square of 1.
        feature_scale: The factor that does so.
        augmentation: For the network's batches.
        zoo_target: The site, as the frozen models see it.
        zoo_initial: The correction of their head before any label.
        zoo_samples: Every row, as they see it.
        labels: The class index of each labelled row.
        unit_ids: For each row, a code that it shares with the labelled rows of its unit, or -1 if there are none.
        is_evidence: For each labelled row, whether `fit` did not train on it, so that it can show a view's accuracy.
        get_class_priors: Maps a mask of the labelled rows to the site's class priors that those imply.
        prior_network_weight: The network's weight in the mixture before any label.
        metric: "accuracy" or "balanced".
    """

    encoder: TrainableEncoder
    head: Tensors | None
    features: Tensor
    feature_scale: float
    augmentation: Augmentation
    zoo_target: TargetDomain
    zoo_initial: Correction
    zoo_samples: WhitenedSamples
    labels: Tensor
    unit_ids: np.ndarray
    is_evidence: np.ndarray
    get_class_priors: Callable[[np.ndarray], Tensor]
    prior_network_weight: float
    metric: str

    @property
    def row_count(self) -> int:
        """The number of rows, labelled or not."""
        return len(self.unit_ids)


@dataclass(frozen=True)
class Schedule:
    """The rounds of one network.

    Attributes:
        kept_fractions: For each round, the fraction of each predicted class that gets a pseudo-label.
        steps_per_round: The most training steps of a round.
        teaching_round_count: In this many rounds at the start, the network learns only the zoo's pseudo-labels.
        scoring_seconds: The time to reserve for scoring the rows, until a round has measured it.
    """

    kept_fractions: tuple[float, ...]
    steps_per_round: int
    teaching_round_count: int = 0
    scoring_seconds: float = 0.0

    @property
    def step_count(self) -> int:
        """The most steps of all rounds together."""
        return len(self.kept_fractions) * self.steps_per_round


@dataclass(frozen=True)
class CoTrainingResult:
    """A trained network with its zoo view.

    Attributes:
        step_count: The steps that it took.
        parameters: Its averaged weights, named as in `ClassifierNetwork`.
        network_scale: The factor from its logits to those of `views`.
        zoo_correction: Gives the zoo's logits, at the scale of `views`.
        views: Of every row.
    """

    step_count: int
    parameters: Tensors
    network_scale: float
    zoo_correction: Correction
    views: Views


@dataclass(frozen=True)
class _PseudoLabels:
    """A class index for every row, and its weight: 1 for a label, and 0 for a row that is not trained on."""

    labels: Tensor
    weights: Tensor


@dataclass(frozen=True)
class CoTrainer:
    """Co-trains one network, and checkpoints each round so that a later call resumes.

    Attributes:
        task: The rows and the views.
        is_training: A mask of the rows that it may learn from. Nothing depends on the labels of the others.
        checkpoints: A namespace for this network alone.
        on_checkpoint: Called after each checkpoint.
        seed: For the batches.
    """

    task: CoTrainingTask
    is_training: np.ndarray
    checkpoints: Checkpoints
    on_checkpoint: Callable[[], None]
    seed: int = 0

    def train(
        self,
        schedule: Schedule,
        job: TrainingJob,
        initial: Tensors | None = None,
        network_weight: float | None = None,
    ) -> CoTrainingResult:
        """Run the rounds of `schedule`, which share the time of `job`.

        Args:
            schedule: The rounds.
            job: The deadline and the progress callback.
            initial: The parameters to start from. By default, those of the task.
            network_weight: In the pseudo-labels. By default, the labels decide before the network learns them.
        """
        task = self.task
        zoo_fit = self._fit_to_labels(task.zoo_target, task.zoo_initial, task.zoo_samples)
        zoo_logits = _compute_held_out_logits(task.zoo_samples, zoo_fit, self._label_row_ids)
        network_logits = None
        if initial is None:
            initial, network_logits = self._correct_head(task.head) if task.head else self._imitate_zoo(zoo_logits)
        network = task.encoder.build_classifier_network(initial)
        learning_rate = _LEARNING_RATE_FACTOR * estimate_learning_rate(task.encoder.module)
        state = TrainingState(network, OptimizerConfig(learning_rate))
        first_round = 0
        if checkpoint := self.checkpoints.read_tensors("round"):
            state.restore(checkpoint)
            first_round = int(checkpoint["next_round"])
            zoo_logits = checkpoint["zoo_logits"]
            network_logits = checkpoint["network_logits"]
            network_weight = float(checkpoint["network_weight"]) if "network_weight" in checkpoint else None
        if network_logits is None:
            network_logits = self._compute_network_logits(network)

        scoring_seconds = schedule.scoring_seconds
        for round_index in range(first_round, len(schedule.kept_fractions)):
            views = self._build_views(zoo_logits, network_logits)
            is_teaching = round_index < schedule.teaching_round_count
            if network_weight is None and not is_teaching:
                network_weight = self._estimate_network_weight(views)
            pseudo_labels = self._assign_pseudo_labels(views, network_weight or 0, schedule.kept_fractions[round_index])
            if not is_teaching:
                zoo_logits = _compute_held_out_logits(task.zoo_samples, *self._fit_zoo(pseudo_labels))

            now = time.monotonic()
            round_seconds = (job.deadline - now) / (len(schedule.kept_fractions) - round_index)
            budget = Budget(state.step_count + schedule.steps_per_round, now + round_seconds - scoring_seconds)
            self._train_round(network, state, pseudo_labels, not is_teaching, budget, job)
            if round_index + 1 == len(schedule.kept_fractions):
                state.reset_optimizer()  # which halves the checkpoint that stays in the cache

            scoring_start_time = time.monotonic()
            network_logits = self._compute_network_logits(state.averaged_network)
            self._save_round(state, round_index + 1, zoo_logits, network_logits, network_weight)
            scoring_seconds = time.monotonic() - scoring_start_time

        views = self._build_views(zoo_logits, network_logits)
        pseudo_labels = self._assign_pseudo_labels(views, network_weight or 0, schedule.kept_fractions[-1])
        zoo_fit, zoo_row_ids = self._fit_zoo(pseudo_labels)
        zoo_logits = _compute_held_out_logits(task.zoo_samples, zoo_fit, zoo_row_ids)
        return CoTrainingResult(
            step_count=state.step_count,
            parameters={name: value.detach().cpu() for name, value in state.averaged_network.get_parameters().items()},
            network_scale=self._compute_scale(network_logits),
            zoo_correction=zoo_fit.correction * self._compute_scale(zoo_logits),
            views=self._build_views(zoo_logits, network_logits),
        )

    @cached_property
    def _is_training_label(self) -> np.ndarray:
        """A mask of the labelled rows that it may learn from."""
        return self.is_training[: len(self.task.labels)]

    @cached_property
    def _label_row_ids(self) -> RowIds:
        """The ids of those rows."""
        return np.flatnonzero(self._is_training_label)

    def _compute_scale(self, logits: Tensor) -> float:
        """Compute the factor that gives the `logits` of the training rows the top margin `LOGIT_MARGIN`."""
        return LOGIT_MARGIN / compute_top_margin(logits[self.is_training])

    def _build_views(self, zoo_logits: Tensor, network_logits: Tensor) -> Views:
        """Scale the logits of both views."""
        return Views(
            zoo_logits=self._compute_scale(zoo_logits) * zoo_logits,
            network_logits=self._compute_scale(network_logits) * network_logits,
            is_training=torch.as_tensor(self.is_training),
            class_priors=self.task.get_class_priors(self._is_training_label),
        )

    def _estimate_network_weight(self, views: Views) -> float:
        """Weigh `views` by the training labels, which neither may have learned yet."""
        task = self.task
        row_ids = torch.as_tensor(np.flatnonzero(self._is_training_label & task.is_evidence))
        return estimate_network_weight(
            lambda weight: views.mix(weight)[row_ids], task.labels[row_ids], task.prior_network_weight, task.metric
        )

    def _assign_pseudo_labels(self, views: Views, network_weight: float, kept_fraction: float) -> _PseudoLabels:
        """Label the most confident `kept_fraction` of each predicted class, so that an easy class cannot take over."""
        label_count = len(self.task.labels)
        confidence, labels = (SHARPENING_EXPONENT * views.mix(network_weight)).softmax(1).max(1)
        is_candidate = torch.tensor(self.is_training)
        is_candidate[:label_count] = False
        weights = torch.zeros(len(labels))
        for label in labels[is_candidate].unique():
            (row_ids,) = (is_candidate & (labels == label)).nonzero(as_tuple=True)
            kept_row_ids = row_ids[confidence[row_ids].topk(math.ceil(kept_fraction * len(row_ids))).indices]
            weights[kept_row_ids] = _PSEUDO_LABEL_WEIGHT * confidence[kept_row_ids]
        label_row_ids = torch.as_tensor(self._label_row_ids)
        labels[label_row_ids] = self.task.labels[label_row_ids]
        weights[label_row_ids] = 1
        return _PseudoLabels(labels, weights)

    def _fit_to_labels(self, target: TargetDomain, initial: Correction, samples: WhitenedSamples) -> LabelFit:
        """Correct a view, whose `samples` are those of every row, by the training labels alone."""
        task = self.task
        row_ids = self._label_row_ids
        labelled_samples = samples[torch.as_tensor(row_ids)]
        if not len(row_ids):
            return LabelFit(initial, labelled_samples.logits)
        labels = task.labels[row_ids]
        weights = compute_label_weights(labels, task.metric)
        return fit_correction(target, initial, labelled_samples, labels, weights, task.unit_ids[row_ids])

    def _fit_zoo(self, pseudo_labels: _PseudoLabels) -> tuple[LabelFit, RowIds]:
        """Fit the zoo's head to the rows of `pseudo_labels` that have a weight, and return those rows too."""
        task = self.task
        (row_ids,) = pseudo_labels.weights.nonzero(as_tuple=True)
        labels = pseudo_labels.labels[row_ids]
        weights = pseudo_labels.weights[row_ids] * compute_label_weights(labels, task.metric)
        fit = fit_correction(task.zoo_target, task.zoo_initial, task.zoo_samples[row_ids], labels, weights)
        return fit, row_ids.numpy()

    def _correct_head(self, head: Tensors) -> tuple[Tensors, Tensor]:
        """Correct the network's `head` by the training labels, and return it with its held-out logits of every row."""
        features = self.task.features
        logits = torch.addmm(head["bias"], features, head["weight"])
        source = SourceStatistics.from_moments(Moments.from_features(features, logits.argmax(1), logits.shape[1]))
        samples = WhitenedSamples(source.whiten(features), logits)
        target = TargetDomain(source, samples, logits_per_score=LOGIT_MARGIN)
        fit = self._fit_to_labels(target, target.build_identity_correction(), samples)
        held_out_logits = _compute_held_out_logits(samples, fit, self._label_row_ids)
        correction = fit.correction * self._compute_scale(held_out_logits)
        corrected = Head([(head["weight"], head["bias"])]).add_linear_layer(
            correction.logit_scale, correction.to_layer(source)
        )
        ((weight, bias),) = corrected.layers
        return {"weight": weight, "bias": bias}, held_out_logits

    def _imitate_zoo(self, zoo_logits: Tensor) -> tuple[Tensors, Tensor]:
        """Fit a head to the zoo's predictions, and return it with its logits. A random one would distort features."""
        features = self.task.features
        predictions = zoo_logits[self.is_training].argmax(1)
        weight, bias = Ridge(
            Moments.from_features(features[self.is_training], predictions, zoo_logits.shape[1])
        ).solve()
        head = {"weight": LOGIT_MARGIN * weight.contiguous(), "bias": LOGIT_MARGIN * bias}
        return head, torch.addmm(bias, features, weight)

    @torch.no_grad()
    def _compute_network_logits(self, network: ClassifierNetwork) -> Tensor:
        """Compute the logits of every row, on the CPU."""
        task = self.task
        encoder = task.encoder.with_parameters(network.get_parameters())
        features = task.feature_scale * encoder.extract_features(np.arange(task.row_count))
        head = network.get_head_parameters()
        return torch.addmm(head["bias"].cpu(), features, head["weight"].cpu())

    def _train_round(
        self,
        network: ClassifierNetwork,
        state: TrainingState,
        pseudo_labels: _PseudoLabels,
        uses_labels: bool,
        budget: Budget,
        job: TrainingJob,
    ) -> None:
        """Train `network` on augmented images with `pseudo_labels`."""
        task = self.task
        encoder = task.encoder
        labels = pseudo_labels.labels.numpy()
        probabilities = self._compute_sampling_probabilities(pseudo_labels, uses_labels)

        def sample_rows(step: int) -> RowIds:
            return np.random.default_rng((self.seed, step, 1)).choice(len(labels), BATCH_SIZE, p=probabilities)

        def compute_loss(network: ClassifierNetwork, batch: ImageBatch) -> Tensor:
            parameters = network.get_head_parameters()
            head = (parameters["weight"], parameters["bias"])
            return compute_cross_entropy(
                encoder, network, batch.pixels, labels[batch.row_ids], task.feature_scale, head
            )

        batches = encoder.iterate_batches(sample_rows, task.augmentation, self.seed, state.step_count)
        with closing(batches):
            finetune_network(network, batches, compute_loss, budget, state, lambda _: job.report_step())

    def _compute_sampling_probabilities(self, pseudo_labels: _PseudoLabels, uses_labels: bool) -> np.ndarray:
        """Draw a class in proportion to the square root of its count, and labels in at least their batch fraction."""
        labels = pseudo_labels.labels.numpy()
        is_used = pseudo_labels.weights.numpy() > 0
        is_labelled = np.arange(len(labels)) < len(self.task.labels)
        class_counts = np.bincount(labels, is_used)
        weights = is_used / np.sqrt(class_counts[labels].clip(min=1))
        labelled_total = weights[is_labelled].sum()
        unlabelled_total = weights[~is_labelled].sum()
        if labelled_total and unlabelled_total:
            min_labelled_total = unlabelled_total * _LABELLED_BATCH_FRACTION / (1 - _LABELLED_BATCH_FRACTION)
            weights[is_labelled] *= max(1, min_labelled_total / labelled_total) if uses_labels else 0
        return weights / weights.sum()

    def _save_round(
        self,
        state: TrainingState,
        next_round: int,
        zoo_logits: Tensor,
        network_logits: Tensor,
        network_weight: float | None,
    ) -> None:
        """Checkpoint all that the round number `next_round` starts from."""
        tensors = {"next_round": torch.tensor(next_round), "zoo_logits": zoo_logits, "network_logits": network_logits}
        if network_weight is not None:
            tensors["network_weight"] = torch.tensor(network_weight, dtype=torch.float64)
        self.checkpoints.write_tensors("round", state.to_tensors() | tensors)
        self.on_checkpoint()


def _compute_held_out_logits(samples: WhitenedSamples, fit: LabelFit, fitted_row_ids: RowIds) -> Tensor:
    """Compute the logits of `samples`. A fitted row gets its held-out logits, so that it never confirms itself."""
    logits = fit.correction.compute_logits(samples)
    logits[fitted_row_ids] = fit.held_out_logits
    return logits
