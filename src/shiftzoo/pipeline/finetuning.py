"""The fine-tuning stage of `fit`, which `run_finetuning` performs in this order.

1. Select a network and an image size that the time budget affords.
2. Train one network per fold, and select the ensemble weights on their out-of-fold logits.
3. If the network earns a weight, train a final one on every row, and add it to the ensemble as a member.
"""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from shiftzoo.adaptation.validation import cross_validate_adaptation
from shiftzoo.data import Dataset, Fold, RowMap, Validation
from shiftzoo.data.folds import build_fold
from shiftzoo.encoders.weights import format_tuned_name, locate_weights
from shiftzoo.finetune.augmentation import SELECTION_PASS_COUNT, Augmentation, Transform
from shiftzoo.finetune.config import (
    DEFAULT_MINUTES,
    FineTuningConfig,
    FineTuningOptions,
    Hardware,
    TimeBudget,
    list_candidate_models,
    load_first_config,
    measure_training_throughput,
    rank_configs,
    resolve_image_model,
)
from shiftzoo.finetune.loop import Budget, TrainingJob, average_parameters, train_networks
from shiftzoo.finetune.network import TIMED_ROW_COUNT, RowCost, TrainableEncoder
from shiftzoo.finetune.supervised import (
    BATCH_SIZE,
    FineTuningProcedure,
    FineTuningSetup,
    TrainingResult,
    draw_setup_sample,
)
from shiftzoo.heads.closed_form import compute_dataset_moments
from shiftzoo.heads.head import Head
from shiftzoo.metrics.scores import compute_paired_gain
from shiftzoo.model.ensemble import EnsembleMember, EnsembleWeights, FeatureSpace, select_ensemble_weights
from shiftzoo.model.results import FineTuningResults
from shiftzoo.pipeline.frozen import FrozenFit, ValidatedClassifier
from shiftzoo.runtime.cache import compute_source_digest, open_cache_entry
from shiftzoo.runtime.checkpoints import Checkpoints, Tensors
from shiftzoo.runtime.device import is_out_of_memory
from shiftzoo.runtime.errors import ModelError, summarize_error
from shiftzoo.runtime.files import compute_json_digest
from shiftzoo.runtime.progress import format_duration, log
from shiftzoo.stats.regression import Moments
from shiftzoo.stats.scaling import Scaling
from shiftzoo.stats.uncertainty import has_class_recall_collapse

_MAX_FOLD_COUNT = 3
_EVALUATION_ROW_COUNT = 1536  # on which every network is scored
_EVALUATION_ROWS_PER_CLASS = 12
_EPOCH_COUNT = 4  # of a fold's network, counted over all training rows
_MIN_STEP_COUNT = 250  # unless there are fewer rows than that
_ASSEMBLY_PASS_COUNT = 1  # building the run takes about as long as one pass over the evaluation sample
_FINAL_BUDGET_RATIO = 2  # the final network's steps and time, relative to those of a fold


@dataclass(frozen=True)
class FineTuningOutcome:
    """What the stage produced. By default, it was not requested.

    Attributes:
        validated: The ensemble with the fine-tuned network, if that was kept.
        results: The record for the report, if the folds were trained.
        skip_reason: Why they were not.
    """

    validated: ValidatedClassifier | None = None
    results: FineTuningResults | None = None
    skip_reason: str = ""

    @property
    def replaces_frozen_head(self) -> bool:
        """Whether the fine-tuned network was kept with the whole weight."""
        return self.results is not None and self.results.share == 1


def run_finetuning(
    frozen: FrozenFit, fit_complete_head: Callable[[], FrozenFit], options: FineTuningOptions, hardware: Hardware
) -> FineTuningOutcome:
    """Fine-tune a network. A failure to load or to train it is an error only if `options` names that network.

    `frozen` may have been fitted to a provisional subset of the rows. `fit_complete_head` replaces it if it earns a
    weight in the ensemble.
    """
    try:
        return _run_stage(frozen, fit_complete_head, options, hardware)
    except (ModelError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        if options.has_fixed_config:
            raise ModelError(summarize_error(error)) from error
        log.warning(f"Fine-tuning failed: {summarize_error(error)}")
        return FineTuningOutcome(skip_reason=f"It failed: {summarize_error(error)}")


def _run_stage(
    frozen: FrozenFit, fit_complete_head: Callable[[], FrozenFit], options: FineTuningOptions, hardware: Hardware
) -> FineTuningOutcome:
    """Perform the three steps that the module's docstring lists."""
    task = FineTuningTask.from_frozen_fit(frozen)
    if not task.folds:
        return FineTuningOutcome(skip_reason="No validation fold can be built.")
    trainer = _create_trainer(frozen, task, options, hardware)
    too_short = f"{format_duration(60 * options.minutes)} is too short to train. Raise `minutes=`"
    overhead_seconds = trainer.estimate_overhead_seconds()
    if overhead_seconds > trainer.time_budget.remaining_seconds and not options.has_fixed_config:
        reason = f"{too_short}: preparing and scoring alone take {format_duration(overhead_seconds)}."
        return FineTuningOutcome(skip_reason=reason)

    fold_results = trainer.train_folds()
    if not all(result.step_count for result in fold_results) and not options.has_fixed_config:
        return FineTuningOutcome(skip_reason=f"{too_short}.")
    cross_validation = _cross_validate(frozen, task, fold_results)
    if cross_validation.ensemble_weights.finetuned_fraction < 1:
        with trainer.time_budget.pause():
            frozen = fit_complete_head()
        cross_validation = _cross_validate(frozen, task, fold_results)
    if not cross_validation.ensemble_weights.finetuned_fraction:
        return FineTuningOutcome(results=_summarize_finetuning(frozen, trainer, cross_validation))

    final = trainer.train_final_network(fold_results)
    rejection = _find_rejection_reason(frozen, task, cross_validation, final)
    results = _summarize_finetuning(frozen, trainer, cross_validation, final, rejection)
    if rejection:
        return FineTuningOutcome(results=results)
    return FineTuningOutcome(_extend_ensemble(frozen, task, cross_validation, trainer.setup.encoder, final), results)


def _create_trainer(
    frozen: FrozenFit, task: FineTuningTask, options: FineTuningOptions, hardware: Hardware
) -> CrossValidatedFineTuning:
    """Start the clock, load the best network that the time affords, and open its checkpoints."""
    start_time = time.monotonic()
    checkpoints = _open_checkpoints(frozen, task, options, hardware)
    config, encoder = _load_best_encoder(frozen, options, hardware, checkpoints, len(task.folds))
    checkpoints = checkpoints.create_namespace([encoder.weights.fingerprint, config.image_size])
    time_limit = "" if options.has_fixed_config else f", for up to {format_duration(60 * options.minutes)}"
    log.info(f"Fine-tuning {config.model} at {config.image_size} pixels{time_limit}. The same command resumes it.")
    time_budget = TimeBudget.resume(start_time, options.minutes, checkpoints)
    row_cost = encoder.measure_row_cost(task.evaluation_sample.sample(TIMED_ROW_COUNT).row_ids, Augmentation())
    return CrossValidatedFineTuning(task, encoder, config, options.minutes, time_budget, checkpoints, row_cost)


@dataclass(frozen=True)
class FineTuningTask:
    """The rows of the stage.

    Attributes:
        data: Every training row.
        evaluation_sample: The rows of `data` whose features each trained network returns.
        folds: Each trains on rows of `data`, and scores rows of `evaluation_sample`.
        sample_weights: A factor on each row's sampling probability.
        metric: The fit's metric.
    """

    data: Dataset
    evaluation_sample: Dataset
    folds: list[Fold]
    sample_weights: RowMap[np.ndarray]
    metric: str

    @classmethod
    def from_frozen_fit(cls, frozen: FrozenFit) -> FineTuningTask:
        """Use the folds of `frozen`, and the sample weights with which its head counters a shortcut."""
        pipeline = frozen.pipeline
        data = frozen.full_training_set
        row_count = max(_EVALUATION_ROW_COUNT, _EVALUATION_ROWS_PER_CLASS * len(data.classes))
        sampled_row_ids = pipeline.selection_sample.sample_with_minimum(row_count, _EVALUATION_ROWS_PER_CLASS).row_ids
        sample = data.take(sampled_row_ids)
        if len(sample) < len(data):
            sample = sample.reweight_to(data)
        weights = np.ones(len(data.inputs))
        if ratios := frozen.trained_head.relative_density_ratios:
            weights[ratios.row_ids] = ratios.values**frozen.selection.reweighting_exponent
        folds = merge_folds(data, sample, pipeline.validation.folds)
        return cls(data, sample, folds, RowMap(data.row_ids, weights[data.row_ids]), pipeline.metric)


def merge_folds(data: Dataset, sample: Dataset, folds: Sequence[Fold]) -> list[Fold]:
    """Merge `folds` into at most `_MAX_FOLD_COUNT`, which train on rows of `data` and score only rows of `sample`."""
    largest_first = sorted(folds, key=lambda fold: -len(fold.validation_row_ids))
    cluster_ids = data.domains if len(data.domain_names) > 1 else data.units
    is_sampled = np.isin(data.row_ids, sample.row_ids)
    merged = []
    for offset in range(min(_MAX_FOLD_COUNT, len(folds))):
        held_out_row_ids = np.concatenate([fold.validation_row_ids for fold in largest_first[offset::_MAX_FOLD_COUNT]])
        is_held_out = np.isin(data.row_ids, held_out_row_ids)
        is_training = ~np.isin(cluster_ids, cluster_ids[is_held_out])
        merged.append(build_fold(data, is_training, is_held_out & is_sampled))
    return [fold for fold in merged if len(fold.train_row_ids) and len(fold.validation_row_ids)]


def _open_checkpoints(
    frozen: FrozenFit, task: FineTuningTask, options: FineTuningOptions, hardware: Hardware
) -> Checkpoints:
    """Open the cache entry that is keyed by all data, settings and code that the networks depend on."""
    data = task.data
    assert data.fingerprints is not None
    columns = [
        data.fingerprints.take(data.row_ids).digests,
        np.unique(data.units, return_inverse=True)[1],
        data.labels,
        data.domains,
        data.duplicate_weights,
        task.sample_weights.values,
        np.isin(data.row_ids, task.evaluation_sample.row_ids),
        *(np.isin(data.row_ids, fold.validation_row_ids) for fold in frozen.pipeline.validation.folds),
    ]
    data_digest = hashlib.sha256(b"".join(column.tobytes() for column in columns)).hexdigest()
    code_digest = compute_source_digest(Path(__file__).parents[1])
    settings = [asdict(options), repr(frozen.pipeline.store.framing), task.metric, data.seed]
    key = compute_json_digest([data_digest, code_digest, torch.__version__, str(hardware.resolve()), settings])
    return Checkpoints(open_cache_entry(key, f"fine-tuning on {data.inputs.origin}"))


def _load_best_encoder(
    frozen: FrozenFit, options: FineTuningOptions, hardware: Hardware, checkpoints: Checkpoints, fold_count: int
) -> tuple[FineTuningConfig, TrainableEncoder]:
    """Load the first config whose model can be loaded and accepts its image size."""
    store = frozen.pipeline.store
    framing = store.framing
    assert framing is not None
    data = frozen.full_training_set
    zoo = [record.spec for record in store.models.values()]

    def load_config(config: FineTuningConfig) -> TrainableEncoder:
        weights = locate_weights(resolve_image_model(config.model, zoo))
        return TrainableEncoder.load(weights, config.image_size, data.inputs.items, data.row_ids, framing, hardware)

    configs = [options.config] if options.config else _list_configs(frozen, options, hardware, checkpoints, fold_count)
    return load_first_config(configs, load_config)


def _list_configs(
    frozen: FrozenFit, options: FineTuningOptions, hardware: Hardware, checkpoints: Checkpoints, fold_count: int
) -> list[FineTuningConfig]:
    """Rank the configs for the time that one fold has."""
    gflops_per_second = measure_training_throughput(hardware, checkpoints)
    seconds_per_fold = 60 * options.minutes / (fold_count + _FINAL_BUDGET_RATIO)
    frozen_gflops = sum(record.spec.gflops or 0 for record in frozen.validated.models.values())
    max_gflops = math.inf if options.max_gflops is None else options.max_gflops - frozen_gflops
    ranked_records = [frozen.pipeline.store.models[model.name] for model in frozen.profile.models]
    candidates = list(list_candidate_models(ranked_records, options.commercial))
    return rank_configs(candidates, gflops_per_second * seconds_per_fold, max_gflops)


@dataclass(frozen=True)
class CrossValidatedFineTuning:
    """Trains the networks of `task` from the pretrained `encoder`, and divides the steps and the time among them."""

    task: FineTuningTask
    encoder: TrainableEncoder
    config: FineTuningConfig
    minutes: float
    time_budget: TimeBudget
    checkpoints: Checkpoints
    row_cost: RowCost

    @cached_property
    def setup(self) -> FineTuningSetup:
        """The augmentation and the features for the initial heads."""
        return FineTuningSetup.prepare(self.encoder, self.task.evaluation_sample, self.checkpoints)

    def estimate_overhead_seconds(self) -> float:
        """Estimate the time that the setup and the scoring take. It is 0 once an earlier call has made the setup."""
        if FineTuningSetup.is_prepared(self.checkpoints):
            return 0.0
        sample = self.task.evaluation_sample
        setup_row_count = (SELECTION_PASS_COUNT + 1) * len(draw_setup_sample(sample))
        setup_seconds = self.row_cost.decoding_seconds * len(sample) + self.row_cost.encoding_seconds * setup_row_count
        return setup_seconds + self._estimate_scoring_seconds(network_count=len(self.task.folds) + 1)

    def train_folds(self) -> list[TrainingResult]:
        """Train one network per fold, from the pretrained weights."""
        datasets = [self.task.data.take(fold.train_row_ids) for fold in self.task.folds]
        return self._train_networks(f"Tuning on {len(datasets)} folds", 0, datasets)

    def train_final_network(self, fold_results: Sequence[TrainingResult]) -> TrainingResult:
        """Train on every row, from the mean of the folds' weights."""
        mean_parameters = average_parameters([result.parameters for result in fold_results])
        (result,) = self._train_networks("Tuning on every row", len(fold_results), [self.task.data], mean_parameters)
        return result

    def _train_networks(
        self, description: str, first_index: int, datasets: Sequence[Dataset], initial: Tensors | None = None
    ) -> list[TrainingResult]:
        """Train one network on each of `datasets`, numbered from `first_index`. `description` is for progress."""
        setup = self.setup  # before the deadline is set, since it uses some of the time
        indices = range(first_index, first_index + len(datasets))
        step_counts = [self._get_step_count(index) for index in indices]

        def train_network(job: TrainingJob) -> TrainingResult:
            procedure = FineTuningProcedure(
                setup=setup,
                evaluation_row_ids=self.task.evaluation_sample.row_ids,
                metric=self.task.metric,
                checkpoints=self.checkpoints.create_namespace(indices[job.index]),
                on_checkpoint=self.time_budget.save,
            )
            data = datasets[job.index]
            budget = Budget(step_counts[job.index], job.deadline)
            return procedure.train(data, self.task.sample_weights.get(data.row_ids), budget, job.report_step, initial)

        total = Budget(sum(step_counts), self._allocate_deadline(indices))
        return train_networks(train_network, len(datasets), total, self.encoder.device, description)

    @property
    def _budget_ratios(self) -> list[int]:
        """The relative steps and time of each network in turn."""
        return [1] * len(self.task.folds) + [_FINAL_BUDGET_RATIO]

    def _get_step_count(self, index: int) -> int:
        """Return the most steps of the network number `index`. Beyond `DEFAULT_MINUTES`, they grow with `minutes`."""
        step_count = self.config.get_step_count(index)
        if step_count is not None:
            return step_count
        row_count = len(self.task.data)
        fold_step_count = max(min(_MIN_STEP_COUNT, row_count), _EPOCH_COUNT * row_count // BATCH_SIZE)
        return round(self._budget_ratios[index] * fold_step_count * max(1, self.minutes / DEFAULT_MINUTES))

    def _allocate_deadline(self, indices: range) -> float:
        """Give the networks with `indices` their part of the remaining time."""
        if self.config.step_counts:
            return math.inf
        remaining_ratios = self._budget_ratios[indices.start :]
        training_seconds = self.time_budget.remaining_seconds - self._estimate_scoring_seconds(len(remaining_ratios))
        return time.monotonic() + training_seconds * sum(remaining_ratios[: len(indices)]) / sum(remaining_ratios)

    def _estimate_scoring_seconds(self, network_count: int) -> float:
        """Estimate the time to score `network_count` networks on the evaluation sample, and then to build the run."""
        pass_seconds = self.row_cost.encoding_seconds * len(self.task.evaluation_sample)
        return pass_seconds * (network_count + _ASSEMBLY_PASS_COUNT)


@dataclass(frozen=True)
class _CrossValidationResult:
    """The evidence from the folds.

    Attributes:
        fold_results: One for each fold.
        validation: The rows that they scored.
        logits: Out of fold, of shape (validation_row_count, class_count).
        ensemble_weights: As selected on those logits.
    """

    fold_results: list[TrainingResult]
    validation: Validation
    logits: Tensor
    ensemble_weights: EnsembleWeights


def _cross_validate(
    frozen: FrozenFit, task: FineTuningTask, fold_results: list[TrainingResult]
) -> _CrossValidationResult:
    """Select the ensemble weights, under the sample weights with which the frozen head was calibrated."""
    sample = task.evaluation_sample
    # A frozen head that was refitted to more rows may have been scored on another sample of them.
    scored_row_ids = frozen.pipeline.validation.row_ids
    folds = [
        replace(fold, validation_row_ids=fold.validation_row_ids[np.isin(fold.validation_row_ids, scored_row_ids)])
        for fold in task.folds
    ]
    validation = Validation.from_folds(sample, folds, task.data.classes, task.metric)
    logits_by_fold = [
        RowMap(sample.row_ids, result.compute_logits()).get(fold.validation_row_ids)
        for result, fold in zip(fold_results, folds, strict=True)
    ]
    logits = torch.cat(logits_by_fold)
    reweighted = frozen.pipeline.reweight_validation(validation, frozen.roles, frozen.selection.reweighting_exponent)
    ensemble_weights = select_ensemble_weights(frozen.get_validation_logits(validation), logits, reweighted)
    return _CrossValidationResult(fold_results, validation, logits, ensemble_weights)


def _find_rejection_reason(
    frozen: FrozenFit, task: FineTuningTask, cross_validation: _CrossValidationResult, final: TrainingResult
) -> str:
    """Return why `final` must be rejected, or an empty string. It has no held-out rows, so this catches only faults."""
    validation = cross_validation.validation
    ensemble_weights = cross_validation.ensemble_weights
    final_logits = RowMap(task.evaluation_sample.row_ids, final.compute_logits()).get(validation.row_ids)

    def compute_correct_masks(frozen_logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
        logits = ensemble_weights.frozen_scale * frozen_logits + ensemble_weights.finetuned_scale * final_logits
        return validation.compute_correct_mask(frozen_logits), validation.compute_correct_mask(logits)

    is_frozen_correct, is_ensemble_correct = compute_correct_masks(frozen.get_validation_logits(validation))
    if validation.score(is_ensemble_correct) <= validation.score(is_frozen_correct):
        return "The final network, which learned from every row, did no better than frozen features"
    # The head that was trained on every row also knows the classes of a single domain, which no fold can score.
    head_logits = frozen.validated.classifier.compute_store_logits(frozen.pipeline.store, validation.row_ids).cpu()
    if has_class_recall_collapse(*compute_correct_masks(head_logits), validation.labels, validation.units):
        return "The final network, which learned from every row, lost a class that frozen features find"
    return ""


def _summarize_finetuning(
    frozen: FrozenFit,
    trainer: CrossValidatedFineTuning,
    cross_validation: _CrossValidationResult,
    final: TrainingResult | None = None,
    rejection: str = "",
) -> FineTuningResults:
    """Build the record for the report. `final` and any `rejection` of it are given if it was trained."""
    validation = cross_validation.validation
    results = [*cross_validation.fold_results, final] if final else cross_validation.fold_results
    config = replace(trainer.config, step_counts=tuple(result.step_count for result in results))
    is_frozen_correct = validation.compute_correct_mask(frozen.get_validation_logits(validation))
    is_ensemble_correct = validation.compute_correct_mask(cross_validation.ensemble_weights.logits)
    is_erm_correct = RowMap(frozen.pipeline.validation.row_ids, frozen.baseline.chosen.correct).get(validation.row_ids)
    return FineTuningResults(
        model=trainer.encoder.weights.spec.name,
        side=config.image_size,
        steps=list(config.step_counts),
        plan=str(config),
        families={transform.value: transform in trainer.setup.augmentation.transforms for transform in Transform},
        frozen=validation.score(is_frozen_correct),
        tuned=validation.score(validation.compute_correct_mask(cross_validation.logits)),
        blended=validation.score(is_ensemble_correct),
        share=0.0 if rejection else cross_validation.ensemble_weights.finetuned_fraction,
        over_frozen=compute_paired_gain(is_ensemble_correct, is_frozen_correct, validation),
        over_erm=compute_paired_gain(is_ensemble_correct, is_erm_correct, validation),
        frozen_test=frozen.test_result.scores.scores.get_metric(frozen.pipeline.metric) if frozen.test_result else None,
        rejection=rejection,
    )


def _extend_ensemble(
    frozen: FrozenFit,
    task: FineTuningTask,
    cross_validation: _CrossValidationResult,
    encoder: TrainableEncoder,
    final: TrainingResult,
) -> ValidatedClassifier:
    """Add `final` to the frozen classifier as a member.

    `build_run` passes the result's `finetuned_weights` on unchanged, and `storage.runs.write_run` writes them.
    """
    finetuned_name = format_tuned_name(encoder.weights.spec.name)
    record, tuned_state = encoder.with_parameters(final.parameters).serialize(width=final.features.shape[1])
    ensemble_weights = cross_validation.ensemble_weights
    member = _build_member(finetuned_name, final, ensemble_weights.finetuned_scale)
    classifier = frozen.validated.classifier.add_member(member, ensemble_weights.frozen_scale)

    # Adaptation works on the joint features of all members.
    sample = task.evaluation_sample
    frozen_features = {name: frozen.pipeline.store.get(name, sample.row_ids).cpu() for name in frozen.roles.main}

    def compute_joint_features(result: TrainingResult) -> RowMap[Tensor]:
        features = classifier.feature_space.transform(frozen_features | {finetuned_name: result.features})
        return RowMap(sample.row_ids, features)

    def compute_fold_inputs(index: int, fold: Fold) -> tuple[Moments, RowMap[Tensor]]:
        features = compute_joint_features(cross_validation.fold_results[index])
        training_rows = sample.filter_rows(np.isin(sample.row_ids, fold.train_row_ids))
        return compute_dataset_moments(training_rows, features), features

    adaptation_validation, learning_curve = cross_validate_adaptation(
        sample, cross_validation.validation, ensemble_weights.logits, compute_fold_inputs, task.metric
    )
    return ValidatedClassifier(
        classifier=classifier,
        models=frozen.validated.models | {finetuned_name: record},
        finetuned_weights={finetuned_name: tuned_state},
        data=sample,
        validation=cross_validation.validation,
        validation_logits=ensemble_weights.logits,
        optimism=ensemble_weights.optimism + (1 - ensemble_weights.finetuned_fraction) * frozen.validated.optimism,
        moments=compute_dataset_moments(sample, compute_joint_features(final)),
        adaptation_validation=adaptation_validation,
        learning_curve=learning_curve,
    )


def _build_member(name: str, result: TrainingResult, ensemble_weight: float) -> EnsembleMember:
    """Express the head of `result`, which reads raw features, on features that are scaled by their mean norm."""
    mean_norm = float(result.features.norm(dim=1).mean()) or 1.0
    space = FeatureSpace({name: result.features.shape[1]}, Scaling((mean_norm,)))
    weight, bias = result.head
    return EnsembleMember(space, Head([(weight * (mean_norm / space.block_norm), bias)]), ensemble_weight)
