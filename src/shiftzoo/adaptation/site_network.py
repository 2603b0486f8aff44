"""The fine-tuning stage of `adapt`, which `train_site_network` performs in this order.

1. Load the run's fine-tuned network, or else a pretrained one that the time affords.
2. Co-train one network per fold of the labels, and weigh the network against the zoo by their out-of-fold logits.
3. Co-train a final network on every row, from the mean of the folds' weights, and add it to the ensemble.
"""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from shiftzoo.adaptation.cotraining import (
    CoTrainer,
    CoTrainingResult,
    CoTrainingTask,
    Schedule,
    estimate_network_weight,
)
from shiftzoo.adaptation.head import (
    AdaptedHead,
    HeadProblem,
    SiteNetwork,
    assign_label_folds,
    find_usable_rows,
    fit_confidence_scale,
    match_site_rows,
)
from shiftzoo.adaptation.labels import LabelledSamples
from shiftzoo.adaptation.sampling import SiteSample
from shiftzoo.adaptation.unsupervised import MIN_SAMPLED_LABEL_COUNT, MIN_UNLABELLED_ROW_COUNT
from shiftzoo.data import Dataset, Inputs
from shiftzoo.data.folds import prepare_training_set
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.data.names import match_names
from shiftzoo.data.screening import compute_content_digest
from shiftzoo.encoders.catalogue import resolve_model
from shiftzoo.encoders.weights import Weights, locate_weights
from shiftzoo.features.embedder import Embedder
from shiftzoo.finetune.augmentation import (
    SELECTION_PASS_COUNT,
    Augmentation,
    Transform,
    list_cautious_transforms,
    select_augmentation,
)
from shiftzoo.finetune.config import (
    SKIP_FINETUNING_ACCURACY,
    FineTuningConfig,
    Hardware,
    TimeBudget,
    list_candidate_models,
    load_first_config,
    measure_training_throughput,
    rank_configs,
)
from shiftzoo.finetune.loop import Budget, TrainingJob, average_parameters, train_networks
from shiftzoo.finetune.network import TIMED_ROW_COUNT, RowCost, TrainableEncoder
from shiftzoo.finetune.supervised import BATCH_SIZE, compute_feature_scale, draw_setup_sample
from shiftzoo.heads.head import Head
from shiftzoo.images.decoding import Item
from shiftzoo.model.ensemble import Classifier, EnsembleMember, FeatureSpace
from shiftzoo.model.run import Run
from shiftzoo.model.site import CoTrainingResults, SiteAdapter, SkipReason
from shiftzoo.model.training_index import LabelRecord
from shiftzoo.readers.annotations import Annotations, build_dataset
from shiftzoo.runtime.cache import compute_source_digest, open_cache_entry
from shiftzoo.runtime.checkpoints import Checkpoints, Tensors
from shiftzoo.runtime.files import compute_json_digest
from shiftzoo.runtime.progress import format_duration, log
from shiftzoo.stats.calibration import compute_top1, fit_scale_to_confidence
from shiftzoo.stats.scaling import Scaling
from shiftzoo.stats.uncertainty import compute_paired_difference, compute_row_weights

DEFAULT_SITE_MINUTES = 10
SKIP_MESSAGES: dict[SkipReason, str] = {
    "missing images": "Training a network needs the site's images, with those of all earlier labels among them.",
    "too few rows": f"Training a network needs {MIN_UNLABELLED_ROW_COUNT} images of the site.",
    "too few units": "Training a network needs images of several units, so that it can be scored on some.",
    "worse": "A network was trained and left out, since on held-out labels it did clearly worse than the head alone.",
    "unknown class priors": (
        f"Training a network needs the site's class proportions: pass `class_priors=`, or {MIN_SAMPLED_LABEL_COUNT} "
        "labels of a random sample, as `pick` draws."
    ),
    "accurate": "The head alone leaves few errors for a network to correct. To train one anyway, pass `tune='on'`.",
    "too little time": "The time is too short to train a network. Raise `minutes=`.",
    "failed": "Training a network failed.",
    "unfinished": "Training a network has not finished. Run the same command to resume it.",
}

_FOLD_COUNT = 3
_MAX_UNLABELLED_ROW_COUNT = 1000
_KEPT_FRACTIONS = (0.4, 0.5, 0.65, 0.8, 0.9)
_TEACHING_FRACTIONS = (0.4, 0.4)  # the rounds that precede those, for a network that is new to the task
_FINAL_FRACTIONS = (0.9, 0.9, 0.9)  # for a network that starts from those of the folds
_MIN_STEPS_PER_ROUND = 64
_EPOCHS_PER_ROUND = 2
_STANDARD_ERRORS = 2
_UNTESTED_NETWORK_WEIGHT = 0.25  # before any label, for a network that knows only what the zoo has taught it
_MIN_STEP_COUNT = 40  # a network that has time for fewer is hardly past its warm-up
_MAX_SCORING_FRACTION = 0.3  # of the time. Fewer unlabelled rows are used where scoring all would take longer
_MAX_SELECTION_FRACTION = 0.2  # of the time, for selecting the augmentation


class NoNetworkError(Exception):
    """The stage ended without a network, for `reason`."""

    def __init__(self, reason: SkipReason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class SiteRows:
    """The rows to co-train on: the labelled ones, and then the site's others in random order.

    Attributes:
        items: The image of each row, or None for a label of an earlier round whose image is not among the inputs.
        digests: The content digest of each row.
        features: The raw features of the earlier run's models, of shape (row_count, width).
        unit_ids: As in `CoTrainingTask`.
        label_count: The number of labelled rows.
    """

    items: list[Item | None]
    digests: list[str]
    features: Tensor
    unit_ids: np.ndarray
    label_count: int

    @classmethod
    def collect(
        cls, inputs: Inputs, sample: SiteSample, labelled_data: Dataset | None, labelled: LabelledSamples | None
    ) -> SiteRows:
        """Join the labelled rows and those of `sample` that are no copy of one. `inputs` must be images."""
        indices = np.random.default_rng(0).permutation(len(sample.row_ids))
        sample_items = [inputs.items[row_id] for row_id in sample.row_ids]
        label_items: list[Item | None] = []
        label_digests = []
        label_features = sample.features[:0]
        label_unit_ids = np.zeros(0, dtype=int)
        site_unit_ids = np.full(len(indices), -1)
        if labelled:
            stored = labelled.stored
            item_by_digest = dict(zip(sample.digests, sample_items, strict=True))
            if labelled_data:
                new_items = [labelled_data.inputs.items[row_id] for row_id in labelled_data.row_ids]
                item_by_digest |= {compute_content_digest(item).hex(): item for item in new_items}
            label_items = list(map(item_by_digest.get, stored.digests))
            label_digests = stored.digests
            label_features = stored.features
            label_unit_ids = stored.cluster_ids
            site_unit_ids, is_copy = match_site_rows(stored, sample)
            indices = indices[~is_copy[indices]]
        return cls(
            items=label_items + [sample_items[index] for index in indices],
            digests=label_digests + [sample.digests[index] for index in indices],
            features=torch.cat([label_features, sample.features[torch.as_tensor(indices)]]),
            unit_ids=np.concatenate([label_unit_ids, site_unit_ids[indices]]),
            label_count=len(label_items),
        )

    def truncate(self, row_count: int) -> SiteRows:
        """Keep the first `row_count` rows, which must include the labelled ones."""
        rows = slice(row_count)
        return SiteRows(
            self.items[rows], self.digests[rows], self.features[rows], self.unit_ids[rows], self.label_count
        )

    def to_inputs(self) -> Inputs:
        """Convert to inputs whose row ids are the indices of these rows. No image may be missing."""
        return Inputs(self.digests, "image", cast("list[Item]", self.items))


def find_skip_reason(
    rows: SiteRows, labelled: LabelledSamples | None, has_priors: bool, head_only: SiteAdapter, is_forced: bool
) -> SkipReason:
    """Return why no network can be trained, or unless `is_forced` why none should be."""
    if any(item is None for item in rows.items):
        return "missing images"
    if len(rows.items) < MIN_UNLABELLED_ROW_COUNT:
        return "too few rows"
    if not has_priors:
        records = labelled.stored.records if labelled else []
        sampled_count = sum(record.is_sampled for record in records)
        if not records or (sampled_count < MIN_SAMPLED_LABEL_COUNT and not is_forced):
            return "unknown class priors"
    evaluation = head_only.evaluation
    accuracy = evaluation.accuracy or 0
    if evaluation.after:  # with few labels, two more correct and two more incorrect ones allow for chance
        accuracy = (accuracy * evaluation.after.rows + 2) / (evaluation.after.rows + 4)
    else:  # it is the estimate of `fit`, which knows nothing of this site
        accuracy = min(accuracy, float(np.mean(head_only.confidence_quantiles or [0])))
    return "accurate" if accuracy >= SKIP_FINETUNING_ACCURACY and not is_forced else ""


@dataclass(frozen=True)
class SiteNetworkRequest:
    """The inputs of `train_site_network`.

    Attributes:
        run: As `fit` made it.
        embedder: Has at least its models.
        zoo: The head on its frozen models, before any label.
        head_only: The result of adaptation without a network.
        inputs: The site's images.
        sample: A random sample of them.
        labelled: The site's labelled rows, if it has any.
        rows: To co-train on.
        minutes: The time budget.
    """

    run: Run
    embedder: Embedder
    zoo: HeadProblem
    head_only: AdaptedHead
    inputs: Inputs
    sample: SiteSample
    labelled: LabelledSamples | None
    rows: SiteRows
    minutes: float

    @property
    def hardware(self) -> Hardware:
        """Where the network trains."""
        return Hardware(self.embedder.device, self.embedder.precision)

    @property
    def labels(self) -> Tensor:
        """The class index of each labelled row."""
        names = self.labelled.stored.labels if self.labelled else []
        return torch.as_tensor(match_names(names, self.zoo.classifier.classes), dtype=torch.long)

    @property
    def records(self) -> list[LabelRecord]:
        """The record of each labelled row."""
        return self.labelled.stored.records if self.labelled else []


def train_site_network(request: SiteNetworkRequest) -> AdaptedHead:
    """Perform the three steps that the module's docstring lists.

    Raises:
        NoNetworkError: If the time or the rows are too few, or the head alone is clearly better.
        ModelError: If no network can be loaded, or training diverges.
    """
    start_time = time.monotonic()
    checkpoints = _open_checkpoints(request)
    encoder = _load_encoder(request, checkpoints)
    image_size = encoder.image_cache.image_size
    checkpoints = checkpoints.create_namespace([encoder.weights.fingerprint, image_size])
    log.info(
        f"Training {encoder.weights.spec.name} at {image_size} pixels on this site, for up to "
        f"{format_duration(60 * request.minutes)}. The same command resumes it, and `tune='off'` skips it."
    )
    time_budget = TimeBudget.resume(start_time, request.minutes, checkpoints)
    trainer = _SiteTrainer.prepare(request, encoder, time_budget, checkpoints)

    fold_results = trainer.train_folds()
    validation = _FoldValidation(trainer.task, trainer.fold_ids, fold_results)
    if validation.is_clearly_worse(request.head_only.out_of_fold_logits):
        raise NoNetworkError("worse")
    network_weight = validation.estimate_network_weight(np.ones(request.rows.label_count, dtype=bool))
    final = trainer.train_final_network(fold_results, network_weight)
    return _build_adapted_head(request, validation, final, network_weight)


def _open_checkpoints(request: SiteNetworkRequest) -> Checkpoints:
    """Open the cache entry that is keyed by all data, settings and code that the networks depend on."""
    rows = request.rows
    zoo = request.zoo
    zoo_logits = zoo.initial.compute_logits(zoo.prepare_samples(rows.features))
    arrays = [zoo_logits.numpy(), rows.unit_ids, request.labels.numpy(), zoo.training_priors]
    data_digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    flags = [(bool(record.unit), record.is_sampled, record.is_training_row) for record in request.records]
    is_earlier = request.labelled.is_earlier.tolist() if request.labelled else []
    fingerprints = [record.key.weights for record in request.run.models.values() if record.key]
    code_digest = compute_source_digest(Path(__file__).parents[1])
    settings = [request.minutes, request.run.metric, str(zoo.class_priors), str(request.hardware.resolve())]
    parts = [rows.digests, data_digest, flags, is_earlier, fingerprints, code_digest, torch.__version__, settings]
    return Checkpoints(open_cache_entry(compute_json_digest(parts), f"fine-tuning on {request.inputs.origin}"))


def _load_encoder(request: SiteNetworkRequest, checkpoints: Checkpoints) -> TrainableEncoder:
    """Load the run's fine-tuned network, or else the best pretrained one that can be loaded."""
    run = request.run
    weights_by_model = dict(zip(request.embedder.models, request.embedder.weights, strict=True))
    preprocessing = request.embedder.feature_keys[0].preprocessing
    assert preprocessing is not None
    framing = ImageInputConfig(preprocessing.resize_mode, preprocessing.pixel_range)
    inputs = request.rows.to_inputs()

    def load_encoder(weights: Weights, image_size: int) -> TrainableEncoder:
        return TrainableEncoder.load(
            weights, image_size, inputs.items, np.arange(len(inputs)), framing, request.hardware
        )

    for name, tuned_state in run.finetuned_weights.items():
        return load_encoder(weights_by_model[name], tuned_state.image_size)

    provenance = run.results.profile.provenance if run.results else {}
    candidates = list(list_candidate_models(list(run.models.values()), provenance.get("commercial", False)))
    seconds_per_network = 60 * request.minutes / (_FOLD_COUNT + 1)
    gflops_per_network = measure_training_throughput(request.hardware, checkpoints) * seconds_per_network
    max_gflops = provenance.get("max_gflops") or math.inf
    frozen_gflops = sum(record.spec.gflops or 0 for record in run.models.values())
    weights_by_name = {weights.spec.name: weights for weights in weights_by_model.values() if not weights.tuned}

    def load_config(config: FineTuningConfig) -> TrainableEncoder:
        weights = weights_by_name.get(config.model) or locate_weights(resolve_model(config.model))
        return load_encoder(weights, config.image_size)

    _, encoder = load_first_config(
        rank_configs(candidates, gflops_per_network, max_gflops - frozen_gflops), load_config
    )
    return encoder


@dataclass(frozen=True)
class _SiteTrainer:
    """Trains the networks of `task`, and divides the time among them.

    Attributes:
        task: The rows and the views.
        fold_ids: The fold of each labelled row.
        is_usable: A mask of the labelled rows that a fold may train on.
        schedule: Of a network that starts from that of `task`.
        reserved_seconds: For the work that follows training.
        time_budget: Of the whole stage.
        checkpoints: Of the whole stage.
    """

    task: CoTrainingTask
    fold_ids: np.ndarray
    is_usable: np.ndarray
    schedule: Schedule
    reserved_seconds: float
    time_budget: TimeBudget
    checkpoints: Checkpoints

    @classmethod
    def prepare(
        cls, request: SiteNetworkRequest, encoder: TrainableEncoder, time_budget: TimeBudget, checkpoints: Checkpoints
    ) -> _SiteTrainer:
        """Time `encoder`, and select as many unlabelled rows as every round can afford to score."""
        rows = request.rows
        total_seconds = 60 * request.minutes
        teaching_fractions = () if encoder.weights.tuned else _TEACHING_FRACTIONS
        kept_fractions = (*teaching_fractions, *_KEPT_FRACTIONS)
        pass_count = _FOLD_COUNT * len(kept_fractions) + len(_FINAL_FRACTIONS)

        # The measurement is stored, so that a resumed call selects the same rows.
        stored_cost = checkpoints.read_metadata("row cost")
        if stored_cost is None:
            timed_row_ids = np.arange(min(TIMED_ROW_COUNT, len(rows.items)))
            stored_cost = asdict(encoder.measure_row_cost(timed_row_ids, transform=None))
            checkpoints.write_metadata("row cost", stored_cost)
        row_cost = RowCost(**stored_cost)
        row_seconds = max(row_cost.encoding_seconds, 1e-6)
        affordable_row_count = int(_MAX_SCORING_FRACTION * total_seconds / (pass_count * row_seconds))
        if affordable_row_count < max(rows.label_count, MIN_UNLABELLED_ROW_COUNT):
            raise NoNetworkError("too little time")
        rows = rows.truncate(min(affordable_row_count, rows.label_count + _MAX_UNLABELLED_ROW_COUNT))

        selection_row_count = int(_MAX_SELECTION_FRACTION * total_seconds / (SELECTION_PASS_COUNT * row_seconds))
        augmentation = _find_augmentation(request, rows, encoder, selection_row_count, checkpoints)
        task = _build_task(request, rows, encoder, augmentation)
        steps_per_round = max(_MIN_STEPS_PER_ROUND, _EPOCHS_PER_ROUND * task.row_count // BATCH_SIZE)
        schedule = Schedule(
            kept_fractions=kept_fractions,
            steps_per_round=round(steps_per_round * max(1, request.minutes / DEFAULT_SITE_MINUTES)),
            teaching_round_count=len(teaching_fractions),
            scoring_seconds=row_seconds * task.row_count,
        )
        fold_ids = np.zeros(0, dtype=int)
        is_usable = np.zeros(0, dtype=bool)
        if request.labelled:
            fold_ids = assign_label_folds(rows.unit_ids[: rows.label_count], _FOLD_COUNT)
            is_usable = find_usable_rows(request.labelled)
        reserved_seconds = (row_cost.decoding_seconds + row_seconds) * (len(request.sample.row_ids) + rows.label_count)
        return cls(task, fold_ids, is_usable, schedule, reserved_seconds, time_budget, checkpoints)

    def train_folds(self) -> list[CoTrainingResult]:
        """Train one network per fold, on no row of that fold's units. Without labels, only their seeds differ."""
        task = self.task
        masks = [np.ones(task.row_count, dtype=bool)] * _FOLD_COUNT
        if len(self.fold_ids):
            is_excluded = (self.fold_ids == np.unique(self.fold_ids)[:, None]) | ~self.is_usable
            masks = [~np.isin(task.unit_ids, task.unit_ids[np.flatnonzero(mask)]) for mask in is_excluded]
        if any(mask.sum() < MIN_UNLABELLED_ROW_COUNT / 2 for mask in masks):
            raise NoNetworkError("too few units")
        round_count = len(masks) * len(self.schedule.kept_fractions)
        time_fraction = round_count / (round_count + len(_FINAL_FRACTIONS))
        return self._train_networks(f"Training on {len(masks)} folds", masks, self.schedule, time_fraction)

    def train_final_network(self, fold_results: Sequence[CoTrainingResult], network_weight: float) -> CoTrainingResult:
        """Train on every row, from the mean of the folds' weights."""
        schedule = replace(self.schedule, kept_fractions=_FINAL_FRACTIONS, teaching_round_count=0)
        initial = average_parameters([result.parameters for result in fold_results])
        masks = [np.ones(self.task.row_count, dtype=bool)]
        (result,) = self._train_networks("Training on every row", masks, schedule, 1, initial, network_weight)
        return result

    def _train_networks(
        self,
        description: str,
        masks: Sequence[np.ndarray],
        schedule: Schedule,
        time_fraction: float,
        initial: Tensors | None = None,
        network_weight: float | None = None,
    ) -> list[CoTrainingResult]:
        """Train one network on the rows of each of `masks`, in `time_fraction` of the remaining time."""

        def train_network(job: TrainingJob) -> CoTrainingResult:
            checkpoints = self.checkpoints.create_namespace([description, job.index])
            seed = job.index if initial is None else _FOLD_COUNT
            trainer = CoTrainer(self.task, masks[job.index], checkpoints, self.time_budget.save, seed)
            return trainer.train(schedule, job, initial, network_weight)

        seconds = time_fraction * (self.time_budget.remaining_seconds - self.reserved_seconds)
        total = Budget(len(masks) * schedule.step_count, time.monotonic() + seconds)
        results = train_networks(train_network, len(masks), total, self.task.encoder.device, description)
        if any(result.step_count < _MIN_STEP_COUNT for result in results) and initial is None:
            raise NoNetworkError("too little time")
        return results


def _find_augmentation(
    request: SiteNetworkRequest, rows: SiteRows, encoder: TrainableEncoder, max_row_count: int, checkpoints: Checkpoints
) -> Augmentation:
    """Return the augmentation that `fit` selected, or else select one by the unadapted zoo's predictions."""
    results = request.run.results
    if results and results.tuning:
        return Augmentation(Transform(name) for name, is_used in results.tuning.families.items() if is_used)
    transforms = checkpoints.read_metadata("augmentation")
    if transforms is None:
        # The site's labels are not used, since all folds share the result.
        zoo = request.zoo
        predictions = zoo.initial.compute_logits(zoo.prepare_samples(rows.features)).argmax(1)
        transforms = []
        if len(predictions.unique()) > 1:
            data = build_dataset(rows.to_inputs(), Annotations(list(map(str, predictions.tolist()))))
            sample = draw_setup_sample(prepare_training_set(data, seed=0)).sample(max_row_count)
            # Those predictions may be too poor to show that a transform is harmful, so only cautious ones are tested.
            candidates = list_cautious_transforms(encoder, sample.row_ids)
            transforms = list(select_augmentation(encoder, sample, candidates).transforms)
        checkpoints.write_metadata("augmentation", transforms)
    return Augmentation(map(Transform, transforms))


def _build_task(
    request: SiteNetworkRequest, rows: SiteRows, encoder: TrainableEncoder, augmentation: Augmentation
) -> CoTrainingTask:
    """Extract the network's features of `rows`, and collect what the networks share."""
    run = request.run
    zoo = request.zoo
    if not encoder.weights.tuned:
        encoder = encoder.with_instance_normalization(Transform.INSTANCE_NORMALIZATION in augmentation.transforms)
    raw_features = encoder.extract_features(np.arange(len(rows.items)))
    feature_scale = compute_feature_scale(raw_features)
    labels = request.labels
    is_sampled = np.array([record.is_sampled for record in request.records], dtype=bool)

    def get_class_priors(is_training: np.ndarray) -> Tensor:
        return zoo.get_class_priors(labels[torch.as_tensor(is_training & is_sampled)])

    return CoTrainingTask(
        encoder=encoder,
        head=_convert_finetuned_head(run, zoo.classifier.classes, feature_scale) if encoder.weights.tuned else None,
        features=feature_scale * raw_features,
        feature_scale=feature_scale,
        augmentation=augmentation,
        zoo_target=zoo.target,
        zoo_initial=zoo.initial,
        zoo_samples=zoo.prepare_samples(rows.features),
        labels=labels,
        unit_ids=rows.unit_ids,
        is_evidence=np.array([not record.is_training_row for record in request.records], dtype=bool),
        get_class_priors=get_class_priors,
        prior_network_weight=_compute_prior_network_weight(run),
        metric=run.metric,
    )


def _compute_prior_network_weight(run: Run) -> float:
    """Compute the weight whose odds are the ratio of the two views' odds of being correct on the folds of `fit`."""
    tuning = run.results.tuning if run.results else None
    if tuning is None:
        return _UNTESTED_NETWORK_WEIGHT
    tuned_log_odds, frozen_log_odds = logit(np.clip([tuning.tuned, tuning.frozen], 0.01, 0.99))
    return float(expit(tuned_log_odds - frozen_log_odds))


def _convert_finetuned_head(run: Run, classes: list[str], feature_scale: float) -> Tensors:
    """Express the head of the run's fine-tuned member for `classes`, on raw features times `feature_scale`."""
    member = run.base_classifier.members[-1]
    class_indices = torch.as_tensor(match_names(classes, run.base_classifier.classes))
    ((weight, bias),) = member.head.select_classes(class_indices, new_logit=0).layers
    (divisor,) = member.feature_space.scaling.divisors
    assert divisor is not None
    return {"weight": weight * (member.feature_space.block_norm / divisor / feature_scale), "bias": bias}


@dataclass(frozen=True)
class _FoldValidation:
    """The evidence from the `results` of the folds, where `fold_ids` has the fold of each labelled row of `task`."""

    task: CoTrainingTask
    fold_ids: np.ndarray
    results: list[CoTrainingResult]

    def compute_logits(self, network_weight: float) -> Tensor:
        """Mix the views of the network that held out each labelled row, to shape (label_count, class_count)."""
        logits = torch.empty(len(self.fold_ids), self.task.zoo_samples.class_count)
        for fold_id, result in zip(np.unique(self.fold_ids), self.results, strict=False):  # no fold without labels
            row_ids = torch.as_tensor(np.flatnonzero(self.fold_ids == fold_id))
            logits[row_ids] = result.views.mix(network_weight, self.task.metric != "balanced")[row_ids]
        return logits

    def estimate_network_weight(self, mask: np.ndarray) -> float:
        """Estimate the network's weight from the labelled rows where `mask` is true."""
        task = self.task
        row_ids = torch.as_tensor(np.flatnonzero(mask & task.is_evidence))
        return estimate_network_weight(
            lambda weight: self.compute_logits(weight)[row_ids],
            task.labels[row_ids],
            task.prior_network_weight,
            task.metric,
        )

    @cached_property
    def nested_logits(self) -> Tensor:
        """The logits of each fold at the weight that the other folds give, so that no row selects its own."""
        logits = self.compute_logits(0)
        for fold_id in np.unique(self.fold_ids):
            is_held_out = self.fold_ids == fold_id
            logits[is_held_out] = self.compute_logits(self.estimate_network_weight(~is_held_out))[is_held_out]
        return logits

    def is_clearly_worse(self, baseline_logits: Tensor | None) -> bool:
        """Return whether the out-of-fold `baseline_logits` are better by `_STANDARD_ERRORS`, clustered by unit."""
        task = self.task
        if baseline_logits is None or not task.is_evidence.any():
            return False
        row_ids = np.flatnonzero(task.is_evidence)
        labels = task.labels.numpy()[row_ids]
        is_baseline_correct = baseline_logits.argmax(1).numpy()[row_ids] == labels
        is_correct = self.nested_logits.argmax(1).numpy()[row_ids] == labels
        weights = compute_row_weights(np.zeros_like(labels), labels, task.metric)
        loss, standard_error = compute_paired_difference(
            is_baseline_correct, is_correct, weights, task.unit_ids[row_ids]
        )
        return loss > _STANDARD_ERRORS * standard_error

    def compute_accuracy(self, logits: Tensor | None) -> float | None:
        """Compute the accuracy of `logits` on the labelled rows that `fit` did not train on, if there are any."""
        if logits is None or not self.task.is_evidence.any():
            return None
        return float((logits.argmax(1) == self.task.labels)[self.task.is_evidence].double().mean())


def _build_adapted_head(
    request: SiteNetworkRequest, validation: _FoldValidation, final: CoTrainingResult, network_weight: float
) -> AdaptedHead:
    """Add `final` to the zoo's classifier as a member, and calibrate the confidence of the two together."""
    task = validation.task
    encoder = task.encoder.with_parameters(final.parameters)
    width = task.features.shape[1]
    record, tuned_state = encoder.serialize(width)
    name = f"{record.spec.name} (site)"
    directories = _find_encoder_directories(request.run, encoder.weights, name)
    embedder = Embedder({name: record}, directories, request.embedder.device, "auto", {name: tuned_state})
    site_features = embedder.embed_rows(request.inputs, request.sample.row_ids).features[name]
    label_features = site_features[:0]
    if request.labelled:
        label_features = embedder.embed_rows(request.rows.to_inputs(), np.arange(len(task.labels))).features[name]

    # The head reads raw features times `feature_scale`, which this divisor gives.
    space = FeatureSpace({name: width}, Scaling((Scaling.compute_block_norm([width]) / task.feature_scale,)))
    member = EnsembleMember(space, Head([(final.parameters["weight"], final.parameters["bias"])]))
    correction = final.zoo_correction * (1 - network_weight)
    if task.metric != "balanced":
        correction = replace(correction, bias=correction.bias + final.views.compute_bias(network_weight))

    def build_classifier(scale: float) -> Classifier:
        weighted_member = replace(member, weight=scale * network_weight * final.network_scale)
        return request.zoo.apply_correction(correction * scale).add_member(weighted_member, existing_scale=1)

    out_of_fold_logits = None
    if task.is_evidence.any():
        is_unseen = torch.as_tensor(task.is_evidence)
        unadapted_logits = task.zoo_samples.logits[: len(task.labels)]
        scale = fit_confidence_scale(
            validation.nested_logits[is_unseen], task.labels[is_unseen], unadapted_logits[is_unseen]
        )
        out_of_fold_logits = scale * validation.nested_logits
    else:  # nothing shows a higher accuracy than that of the head alone
        features = request.sample.features_by_model
        _, confidence = compute_top1(request.head_only.classifier.compute_logits(features))
        logits = build_classifier(1).compute_logits(features | {name: site_features})
        scale = fit_scale_to_confidence(logits, float(confidence.mean()))

    results = CoTrainingResults(
        model=record.spec.name,
        side=tuned_state.image_size,
        steps=[result.step_count for result in (*validation.results, final)],
        share=network_weight,
        expected_share=task.prior_network_weight,
        head_only=validation.compute_accuracy(request.head_only.out_of_fold_logits),
        frozen=validation.compute_accuracy(validation.compute_logits(0)),
        tuned=validation.compute_accuracy(validation.compute_logits(1)),
    )
    return replace(
        request.head_only,
        classifier=build_classifier(scale),
        out_of_fold_logits=out_of_fold_logits,
        network=SiteNetwork(name, record, tuned_state, directories, site_features, label_features, results),
    )


def _find_encoder_directories(run: Run, weights: Weights, name: str) -> dict[str, Path]:
    """Map `name` to the directory with the files of `weights`, if `run` came with them."""
    directories = [path for path in run.encoder_directories.values() if weights.root.is_relative_to(path)]
    return {name: directories[0]} if directories else {}
