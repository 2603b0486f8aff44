"""DomainBed's protocol: its splits and selection rules, run as resumable jobs on every core or on Ray.

Gulrajani and Lopez-Paz, 2021, "In Search of Lost Domain Generalization".
"""

import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, Fold, RowIds, RowMap, split_into_chunks
from shiftzoo.data.folds import assign_groups, build_fold, compute_test_mask, list_group_names
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.encoders.catalogue import ModelSpec
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.features.store import FeatureStore, StoredFeatures
from shiftzoo.finetune.config import FineTuningConfig, FineTuningOptions, Hardware, resolve_image_model
from shiftzoo.finetune.method_search import NetworkSearch
from shiftzoo.finetune.network import TrainableEncoder
from shiftzoo.finetune.supervised import FineTuningSetup
from shiftzoo.heads.head import TUNED_HEAD
from shiftzoo.heads.method import Method
from shiftzoo.heads.search import Schedule, get_active_hyperparameters
from shiftzoo.methods.paper import ERM
from shiftzoo.methods.registry import METHODS
from shiftzoo.model.results import Profile
from shiftzoo.pipeline.benchmark_results import (
    Benchmark,
    FoldResult,
    FoldRoles,
    MethodFolds,
    StandardDataset,
    find_standard_dataset,
    summarize_method,
)
from shiftzoo.pipeline.stages import HeadConfig, Pipeline, Selection, assign_method_roles
from shiftzoo.ranking.profiles import Ranking, rank_zoo
from shiftzoo.ranking.roles import Roles, assign_roles
from shiftzoo.runtime.cache import compute_source_digest, open_cache_entry
from shiftzoo.runtime.checkpoints import Checkpoints
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import compute_json_digest
from shiftzoo.runtime.parallel import map_in_order
from shiftzoo.runtime.progress import suppress_progress, track_progress
from shiftzoo.shift.scores import measure_shift
from shiftzoo.stats.sampling import find_first_indices

SELECTION_RULES = ("leave-one-domain-out", "training-domain", "oracle")

_LOGIT_SHIFT_ROW_COUNT = 4000


class TrialFold(NamedTuple):
    """A trial, and the group of domains that is held out in it."""

    trial: int
    held_out_group: int


class LogitsFunction(Protocol):
    """Computes logits of shape (row_count, class_count). `whole_domain` says that the rows share a domain."""

    def __call__(self, row_ids: RowIds, whole_domain: bool = False) -> Tensor: ...


def select_out_split(data: Dataset, trial: int) -> RowIds:
    """Select the "out" split: the first fifth of each domain after DomainBed's seeded shuffle. The rest is "in".

    `data` must have every listed row, unreadable ones too, since DomainBed shuffles them all. All rows of a unit are
    in the split of its first row.
    """
    is_out = np.zeros(len(data), dtype=bool)
    for domain in range(len(data.domain_names)):
        indices = np.flatnonzero(data.domains == domain)
        seed_digest = hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest()
        rng = np.random.RandomState(int(seed_digest, 16) % 2**31)
        shuffled_indices = indices[rng.permutation(len(indices))]
        is_out[shuffled_indices[: len(indices) // 5]] = True
    return data.row_ids[is_out[find_first_indices(data.units)]]


@dataclass(frozen=True)
class DomainBedSplits:
    """The rows of a benchmark, and how each trial splits them.

    Attributes:
        data: The screened rows, with their groups.
        out_row_ids: The "out" split of each trial.
        held_out_groups: The groups that are held out in turn.
        standard_dataset: The published dataset that `data` is, if any.
    """

    data: Dataset
    out_row_ids: list[RowIds]
    held_out_groups: list[int]
    standard_dataset: StandardDataset | None

    @classmethod
    def create(
        cls, listed_data: Dataset, screened_data: Dataset, trial_count: int, seed: int, test_domain: str | None
    ) -> DomainBedSplits:
        """Split `screened_data`, which is `listed_data` with its duplicates identified and no unreadable row."""
        out_row_ids = [select_out_split(listed_data, trial) for trial in range(trial_count)]
        standard_dataset = find_standard_dataset(listed_data)
        data = assign_groups(screened_data, seed)
        if standard_dataset:  # the published splits do not remove duplicates
            data = replace(data, content_ids=np.arange(len(data)), near_duplicate_pairs=data.near_duplicate_pairs[:0])
        groups = data.groups[compute_test_mask(data, test_domain)] if test_domain else data.groups
        return cls(data, out_row_ids, np.unique(groups).tolist(), standard_dataset)

    def list_folds(self) -> list[TrialFold]:
        """List every combination of a trial and a held-out group, ordered by trial."""
        return [TrialFold(trial, group) for trial in range(len(self.out_row_ids)) for group in self.held_out_groups]

    def exclude_group(self, group: int) -> Dataset:
        """Return the rows of all other groups."""
        return self.data.filter_rows(self.data.groups != group)

    def build_selection_fold(self, fold: TrialFold, selection_rule: str) -> Fold:
        """Build the training and validation rows. "leave-one-domain-out" cross-validates, so it has none of those."""
        is_out = np.isin(self.data.row_ids, self.out_row_ids[fold.trial])
        is_held_out = self.data.groups == fold.held_out_group
        is_training = ~is_held_out & ~is_out
        if selection_rule == "leave-one-domain-out":
            return build_fold(self.data, is_training, np.zeros_like(is_out))
        is_validation_domain = is_held_out if selection_rule == "oracle" else ~is_held_out
        selection_fold = build_fold(self.data, is_training, is_out & is_validation_domain)
        if not len(selection_fold.validation_row_ids):
            raise ShiftzooError(f"The domains are too small for `selection={selection_rule!r}`. Leave it out.")
        return selection_fold

    def compute_accuracies(
        self, trial: int, training: Dataset, compute_logits: LogitsFunction
    ) -> tuple[list[float | None], list[float | None]]:
        """Compute each group's accuracy on its "in" split and on its "out" split, or None where no row is scored.

        A row outside `training` is not scored if it duplicates a training row or shares a unit with one.
        """
        is_training = np.isin(self.data.row_ids, training.row_ids)
        independent_row_ids = build_fold(self.data, is_training, np.ones(len(self.data), dtype=bool)).validation_row_ids
        in_accuracies = []
        out_accuracies = []
        for group_data in self.data.split_by_group().values():
            # A head may use the other rows of a chunk as its context, so a chunk must not be sorted by class.
            shuffled = group_data.take(np.random.default_rng(0).permutation(group_data.row_ids))
            predictions = [
                compute_logits(chunk, whole_domain=True).argmax(1).cpu().numpy()
                for chunk in split_into_chunks(shuffled.row_ids)
            ]
            is_correct = np.concatenate(predictions) == shuffled.encode_labels(training.classes)
            is_out = np.isin(shuffled.row_ids, self.out_row_ids[trial])
            is_scored = np.isin(shuffled.row_ids, independent_row_ids) | np.isin(shuffled.row_ids, training.row_ids)
            in_accuracies.append(_compute_masked_accuracy(shuffled, is_correct, mask=is_scored & ~is_out))
            out_accuracies.append(_compute_masked_accuracy(shuffled, is_correct, mask=is_scored & is_out))
        return in_accuracies, out_accuracies


def _compute_masked_accuracy(data: Dataset, is_correct: np.ndarray, mask: np.ndarray) -> float | None:
    """Compute the accuracy on the rows in `mask`, if there are any. A cluster of duplicates counts once."""
    if not mask.any():
        return None
    return float(np.average(is_correct[mask], weights=data.filter_rows(mask).duplicate_weights))


def _measure_logit_shift(data: Dataset, compute_logits: LogitsFunction) -> tuple[float, float] | None:
    """Measure the diversity and correlation shift of the logits between the groups of `data`."""
    sample = data.take(data.shuffle_stratified().row_ids[:_LOGIT_SHIFT_ROW_COUNT])
    shift = measure_shift(compute_logits(sample.row_ids), replace(sample, domains=sample.groups))
    return (shift.diversity_shift, shift.correlation_shift) if shift else None


@dataclass(frozen=True)
class Job:
    """One call of a function.

    Attributes:
        key: Identifies the result, as JSON. Jobs with equal keys run once.
        arguments: The positional arguments of the call.
        is_cacheable: False for a user's method, whose code may change between runs.
    """

    key: object
    arguments: tuple[Any, ...]
    is_cacheable: bool = True


@dataclass(frozen=True)
class ResumableJobs:
    """Runs jobs in parallel, and stores each result in `checkpoints`, so that a later call skips that job."""

    checkpoints: Checkpoints
    ray_address: str | None
    use_gpu: bool

    def run_jobs[Result](
        self, title: str, function: Callable[..., Any], result_type: type[Result], jobs: Sequence[Job]
    ) -> list[Result]:
        """Return the result of `function`, a dataclass of `result_type`, for each job. `title` labels the progress."""
        digests = [compute_json_digest(job.key) for job in jobs]
        unique_jobs = dict(zip(digests, jobs, strict=True))
        results = {
            digest: self.checkpoints.read_metadata(digest) for digest, job in unique_jobs.items() if job.is_cacheable
        }
        pending_jobs = {digest: job for digest, job in unique_jobs.items() if results.get(digest) is None}
        thread_count = 1 if self.use_gpu else torch.get_num_threads()
        with track_progress(title, len(pending_jobs)) as advance:
            new_results = map_in_order(
                functools.partial(_call_without_progress, function),
                [job.arguments for job in pending_jobs.values()],
                thread_count=thread_count,
                ray_address=self.ray_address,
                use_gpu=self.use_gpu,
            )
            for (digest, job), result in zip(pending_jobs.items(), new_results, strict=True):
                results[digest] = asdict(result)
                if job.is_cacheable:
                    self.checkpoints.write_metadata(digest, results[digest])
                advance(1)
        return [msgspec.convert(results[digest], result_type) for digest in digests]


def _call_without_progress(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Call `function` with its progress bars suppressed."""
    with suppress_progress():
        return function(*arguments)


def _open_checkpoints(data: Dataset, stores: Sequence[FeatureStore], settings: object) -> Checkpoints:
    """Open the cache entry whose key covers all that a result depends on, including the features and this package."""
    checksum = hashlib.sha256()
    for codes in (data.labels, data.domains, data.units, data.content_ids, data.near_duplicate_pairs):
        checksum.update(codes.tobytes())
    for store in stores:
        for name, row_ids in itertools.product(store.models, split_into_chunks(data.row_ids)):
            checksum.update(store.get(name, row_ids).numpy(force=True).tobytes())
    checksum.update(compute_source_digest(Path(__file__).parents[1]).encode())
    last_store = stores[-1]
    models = [(name, record.to_json()) for name, record in last_store.models.items()]
    key = [checksum.hexdigest(), models, data.domain_names, settings, last_store.device.type, torch.__version__]
    return Checkpoints(open_cache_entry(compute_json_digest(key), f"benchmark progress on {data.inputs.origin}"))


@dataclass(frozen=True)
class BenchmarkFineTuning:
    """How a benchmark with `tune="on"` trains whole networks.

    Attributes:
        config: From `tune_plan`. If None, each fold trains its main model at that model's image size.
        spec: The model that `config` names.
        framings: By held-out group.
        hardware: Where networks train.
    """

    config: FineTuningConfig | None
    spec: ModelSpec | None
    framings: Mapping[int, ImageInputConfig]
    hardware: Hardware

    @classmethod
    def create(
        cls,
        config: FineTuningConfig | None,
        store: FeatureStore,
        framings: Mapping[int, ImageInputConfig],
        hardware: Hardware,
    ) -> BenchmarkFineTuning:
        """Validate `config`, and resolve its model, first among the models of `store`."""
        if config is None:
            return cls(None, None, framings, hardware)
        if len(config.step_counts) > 1 or not config.step_counts[0]:
            raise ShiftzooError(
                f"A benchmark trains every network alike. Give `tune_plan={str(config)!r}` one number of steps, "
                "above 0."
            )
        zoo_specs = [record.spec for record in store.models.values()]
        return cls(config, resolve_image_model(config.model, zoo_specs), framings, hardware)

    def build_cache_key(self) -> object:
        """Build a JSON value of what a result depends on, other than the zoo's features."""
        config = asdict(self.config) if self.config else None
        fingerprint = locate_weights(self.spec).fingerprint if self.spec else None
        return ["tuned", config, fingerprint, self.hardware.precision]

    def describe_budget(self, schedule: Schedule) -> str:
        """Describe the search grid, the network and the length of its training."""
        network = f"{self.config.model} at {self.config.image_size} pixels" if self.config else "the main model"
        schedule = self._apply_step_count(schedule)
        checkpoint_count = len(schedule.checkpoints)
        length = f"{schedule.steps:,} steps, {checkpoint_count} checkpoints"
        return f"{schedule.grid_description}; tuning {network} for {length}"

    def train_network(
        self, pipeline: Pipeline, head_config: HeadConfig, data: Dataset, held_out_group: int, checkpoints: Checkpoints
    ) -> tuple[Selection, LogitsFunction]:
        """Select and train a network on the rows of `pipeline`. The returned function accepts any row of `data`."""
        main_record = pipeline.store.models[head_config.roles.main[0]]
        assert main_record.key is not None
        assert main_record.key.preprocessing is not None
        weights = locate_weights(self.spec) if self.spec else locate_weights(main_record.spec, main_record.revision)
        image_size = self.config.image_size if self.config else min(main_record.key.preprocessing.size)
        framing = self.framings[held_out_group]
        encoder = TrainableEncoder.load(
            weights, image_size, data.inputs.items, pipeline.row_ids, framing, self.hardware
        )
        setup = FineTuningSetup.prepare(
            encoder, pipeline.data, checkpoints.create_namespace([weights.fingerprint, image_size])
        )
        head_features = pipeline.get_features(head_config.roles)
        schedule = self._apply_step_count(pipeline.schedule)
        search = NetworkSearch(setup, pipeline.data, head_features, head_config.method, schedule)
        selection = pipeline.select_head(head_config, search)

        network = search.train_candidate(selection.chosen)
        raw_features = network.encoder.with_rows(data.row_ids).extract_features(data.row_ids)
        scaled_features = RowMap(data.row_ids, setup.feature_scale * raw_features)

        @torch.no_grad()
        def compute_network_logits(row_ids: RowIds, whole_domain: bool = False) -> Tensor:
            features = scaled_features.get(row_ids).to(encoder.device)
            logits = (
                network.head.compute_domain_logits(features) if whole_domain else network.head.compute_logits(features)
            )
            return logits.to(pipeline.store.device)

        return selection, compute_network_logits

    def _apply_step_count(self, schedule: Schedule) -> Schedule:
        """Set the length of `schedule` to the step count of `config`, if there is one."""
        return replace(schedule, length=self.config.step_counts[0]) if self.config else schedule


@dataclass(frozen=True)
class DomainBedProtocol:
    """The pipeline as two kinds of job, so that all methods share a fold's ranking. It is sent to Ray's workers.

    Attributes:
        splits: The rows and their splits.
        stores: By held-out group, since the framing of images is inferred without that group.
        selection_rule: One of `SELECTION_RULES`.
        schedule: The length and the breadth of each search.
        finetuning: None if only heads are trained.
        checkpoints: Has the results of jobs, and the setup that the fine-tuned methods of a fold share.
    """

    splits: DomainBedSplits
    stores: dict[int, FeatureStore]
    selection_rule: str
    schedule: Schedule
    finetuning: BenchmarkFineTuning | None
    checkpoints: Checkpoints

    @classmethod
    def create(
        cls,
        splits: DomainBedSplits,
        framings: Mapping[int, ImageInputConfig],
        stores_by_framing: Mapping[ImageInputConfig, FeatureStore],
        selection_rule: str,
        schedule: Schedule,
        tuning: FineTuningOptions,
        hardware: Hardware,
    ) -> DomainBedProtocol:
        """Extract every model's features, and open the checkpoints. `framings` is indexed by held-out group."""
        data = splits.data
        if splits.standard_dataset:
            schedule = replace(schedule, hyperparameters=splits.standard_dataset.hyperparameters)
        loaded_stores = {framing: _load_into_memory(store, data) for framing, store in stores_by_framing.items()}
        stores = {group: loaded_stores[framing] for group, framing in framings.items()}
        finetuning = None
        if tuning.mode == "on":
            first_store = stores[splits.held_out_groups[0]]
            finetuning = BenchmarkFineTuning.create(tuning.config, first_store, framings, hardware)
        finetuning_key = finetuning.build_cache_key() if finetuning else None
        settings = [selection_rule, asdict(schedule), data.seed, splits.out_row_ids[0].tolist(), finetuning_key]
        checkpoints = _open_checkpoints(data, list(loaded_stores.values()), settings)
        worker_data = replace(data, fingerprints=None, image_metadata=None)  # these are large, and no job reads them
        return cls(replace(splits, data=worker_data), stores, selection_rule, schedule, finetuning, checkpoints)

    def rank_models(self, fold: TrialFold, use_zood: bool) -> Ranking:
        """Rank the zoo on the training rows of `fold`."""
        pipeline = self._create_pipeline(fold)
        return rank_zoo(pipeline.data, pipeline.store, pipeline.shift_sample, zood=use_zood)

    def evaluate_method(self, fold: TrialFold, head_config: HeadConfig) -> FoldResult:
        """Select and train `head_config` on the training rows of `fold`, and score it on every group."""
        pipeline = self._create_pipeline(fold)
        selection, compute_logits = self._train_classifier(pipeline, fold, head_config)
        in_accuracies, out_accuracies = self.splits.compute_accuracies(fold.trial, pipeline.data, compute_logits)
        accuracy = in_accuracies[fold.held_out_group]
        if accuracy is None:
            raise ShiftzooError("A held-out domain has only copies of training rows. Remove that domain.")
        return FoldResult(
            head=head_config.head,
            trial=fold.trial,
            held_out_group=fold.held_out_group,
            roles=head_config.roles,
            setting=get_active_hyperparameters(selection.chosen.setting),
            step=selection.chosen.step,
            accuracy=accuracy,
            in_split_accuracies=in_accuracies,
            out_split_accuracies=out_accuracies,
            validation_scores=pipeline.validation.group_scores(selection.chosen.correct).tolist(),
            logit_shift=_measure_logit_shift(self.splits.data, compute_logits) if fold.trial == 0 else None,
        )

    def describe_budget(self) -> str:
        """Describe the search that each method gets."""
        return self.finetuning.describe_budget(self.schedule) if self.finetuning else self.schedule.describe()

    def _create_pipeline(self, fold: TrialFold) -> Pipeline:
        """Create the pipeline on the training and validation rows of `fold`."""
        data = self.splits.data
        selection_fold = self.splits.build_selection_fold(fold, self.selection_rule)
        return Pipeline(
            data.take(selection_fold.train_row_ids),
            self.stores[fold.held_out_group],
            seed=data.seed + fold.trial,
            schedule=self.schedule,
            validation_data=data.take(selection_fold.validation_row_ids),
        )

    def _train_classifier(
        self, pipeline: Pipeline, fold: TrialFold, head_config: HeadConfig
    ) -> tuple[Selection, LogitsFunction]:
        """Select and train a whole network or a head, as `head_config` specifies."""
        if self.finetuning and head_config.head == TUNED_HEAD:
            checkpoints = self.checkpoints.create_namespace(fold)
            return self.finetuning.train_network(
                pipeline, head_config, self.splits.data, fold.held_out_group, checkpoints
            )
        selection = pipeline.select_head(head_config)
        classifier = pipeline.train_head(selection).classifier
        return selection, functools.partial(classifier.compute_store_logits, self.stores[fold.held_out_group])


def _load_into_memory(store: FeatureStore, data: Dataset) -> FeatureStore:
    """Extract every model's features of `data` into a store that can be sent to Ray's workers."""
    if store.is_precomputed:
        return store
    matrices = {}
    for name in store.prepare_rows(list(store.models), data.row_ids):
        matrices[name] = np.zeros((len(data.inputs), store.models[name].width), np.float32)
        matrices[name][data.row_ids] = store.get(name, data.row_ids).numpy(force=True)
    return StoredFeatures(replace(data.inputs, items=(), features=matrices), store.device, store.models)


@dataclass(frozen=True)
class BenchmarkOutcome:
    """The results of all jobs of `protocol`: the ranking of each fold, and the fold results of each method."""

    protocol: DomainBedProtocol
    rankings: list[Ranking]
    methods: list[MethodFolds]

    def list_fold_results(self) -> list[tuple[str, FoldResult]]:
        """List each fold result with the name of its method, without the baselines."""
        return [(method.name, result) for method in self.methods for result in method.results]

    def build_benchmark(self, profile: Profile) -> Benchmark:
        """Average each method over the folds."""
        splits = self.protocol.splits
        names = list_group_names(splits.data)
        fold_roles = []
        for fold, ranking in zip(splits.list_folds(), self.rankings, strict=True):
            roles = assign_roles(ranking)
            fold_roles.append(
                FoldRoles(
                    trial=fold.trial,
                    held_out=names[fold.held_out_group],
                    main=roles.main[0],
                    diversity=roles.diversity,
                    correlation=roles.correlation,
                )
            )
        return Benchmark(
            results=[summarize_method(method, names, splits.standard_dataset) for method in self.methods],
            roles=fold_roles,
            dataset=splits.standard_dataset.name if splits.standard_dataset else None,
            selection=self.protocol.selection_rule,
            trials=len(splits.out_row_ids),
            budget=self.protocol.describe_budget(),
            profile=profile,
        )


def run_benchmark(
    protocol: DomainBedProtocol, method_heads: Sequence[tuple[Method, str]], ray_address: str | None
) -> BenchmarkOutcome:
    """Rank the zoo in every fold, then evaluate each method with its head, and plain ERM as its baseline."""
    folds = protocol.splits.list_folds()
    use_gpu = protocol.stores[folds[0].held_out_group].device.type == "cuda"
    runner = ResumableJobs(protocol.checkpoints, ray_address, use_gpu)
    use_zood = any(method.ranking == "zood" for method, _ in method_heads)
    ranking_jobs = [Job(key=[fold, use_zood], arguments=(fold, use_zood)) for fold in folds]
    rankings = runner.run_jobs("Ranking", protocol.rank_models, Ranking, ranking_jobs)

    training_jobs = []
    for method, frozen_head in method_heads:
        head = TUNED_HEAD if protocol.finetuning and _supports_finetuning(method) else frozen_head
        roles_by_fold = {
            fold: assign_method_roles(ranking, method) for fold, ranking in zip(folds, rankings, strict=True)
        }
        training_jobs += [_create_training_job(fold, method, head, roles) for fold, roles in roles_by_fold.items()]
        # The baseline has the same head on the same main features, and no auxiliary.
        training_jobs += [
            _create_training_job(fold, ERM(), head, Roles(roles.main)) for fold, roles in roles_by_fold.items()
        ]
    fold_results = runner.run_jobs("Training", protocol.evaluate_method, FoldResult, training_jobs)

    batches = list(itertools.batched(fold_results, len(folds), strict=True))  # each method, then its baseline
    methods = [
        MethodFolds(method.name, results=batches[2 * index], baseline_results=batches[2 * index + 1])
        for index, (method, _) in enumerate(method_heads)
    ]
    return BenchmarkOutcome(protocol, rankings, methods)


def _supports_finetuning(method: Method) -> bool:
    """Return whether `method` trains by gradient steps by default, and on a single main model."""
    return method.heads[0] == "mlp" and method.main_models == 1


def _create_training_job(fold: TrialFold, method: Method, head: str, roles: Roles) -> Job:
    """Create the job of `evaluate_method`. It is cacheable only for a built-in method with no instance attributes."""
    is_builtin = type(method) is METHODS.get(method.name) and not vars(method)
    # Plain ERM is trained once, even under another name or as the baseline of several methods.
    if is_builtin and isinstance(method, ERM) and method.closed_form is ERM.closed_form:
        method = ERM()
    method_key = method.name if is_builtin else id(method)
    return Job(
        key=[method_key, head, fold, asdict(roles)],
        arguments=(fold, HeadConfig(method, head, roles)),
        is_cacheable=is_builtin,
    )
