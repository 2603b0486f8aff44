"""`fit`: from labelled data to a calibrated predictor, with a cross-validated estimate of its accuracy."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from shiftzoo.api.options import ExtractionTimeEstimator, ZooOptions, log_extraction_summary
from shiftzoo.api.predictor import Predictor
from shiftzoo.api.profile import build_profile
from shiftzoo.data.folds import build_test_fold, compute_test_mask
from shiftzoo.encoders.catalogue import Zoo
from shiftzoo.finetune.config import DEFAULT_MINUTES, SKIP_FINETUNING_ACCURACY, FineTuningOptions
from shiftzoo.heads.method import Method
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.registry import resolve_head, resolve_method
from shiftzoo.pipeline.assembly import build_run
from shiftzoo.pipeline.finetuning import FineTuningOutcome, run_finetuning
from shiftzoo.pipeline.frozen import FrozenFit, HeldOutTest, assess_frozen_head
from shiftzoo.pipeline.stages import HeadConfig, Pipeline, assign_method_roles, has_closed_form
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.files import PathLike
from shiftzoo.runtime.progress import log
from shiftzoo.storage.runs import open_run_directory


def fit(
    data: Any,
    *,
    labels: Any = None,
    domains: Any = None,
    units: Any = None,
    out: PathLike | None = None,
    zoo: Zoo = None,
    method: str | Method | type[Method] = "auto",
    head: str | None = None,
    test_domain: str | None = None,
    tune: str = "auto",
    minutes: float = DEFAULT_MINUTES,
    tune_plan: str | None = None,
    seed: int = 0,
    search: str = "quick",
    exhaustive: bool = False,
    metric: str = "accuracy",
    race: bool = True,
    all_rows: bool = False,
    max_gflops: float | None = None,
    columns: Mapping[str, str] | None = None,
    one_domain: bool = False,
    layout: str | None = None,
    test_split: str | None = None,
    encoding: str | None = None,
    image_directory: PathLike | None = None,
    unit_scope: str | None = None,
    resize: str = "auto",
    pixel_range: tuple[float, float] | None = None,
    commercial: bool = False,
    precision: str = "auto",
    device: str = "auto",
    ray: str | None = None,
) -> Predictor:
    """Choose a model and a head for the data, train it, and estimate how it will do on a new domain.

    Args:
        data: A directory domain/class/image, a table, a features directory or a DataFrame. With `labels`, also a list
            of paths or PIL images, an array or tensor of images, a feature matrix, or a dict of them by model.
        labels: Each row's class, in place of a column. `predict` gives back labels of the same type.
        domains: Each row's domain, in place of a column. Arrays without them count as one domain.
        units: Each row's patient, slide or video, in place of a column. No fold separates the rows of one.
        out: Save the run and its report to this directory, which must be new, empty or an earlier run.
        zoo: Presets, model names, hub ids, directories or `TorchModel`s, as a list or with commas. For stored
            features, the names of their files. By default, the preset `default` or `text`, or every file.
        method: How the head is trained and chosen: a method's name, `"module:Class"`, or a `Method`.
        head: "linear" or "mlp". By default, linear for `auto` and ZooD's methods, and the paper's MLP for the rest.
        test_domain: Keep this domain out of everything, and score it once at the end.
        tune: Whether to fine-tune a network: "auto" does if there are images and frozen features score under 92%, and
            "on" does whatever they score. Either keeps it only if it helps on held-out domains. "off" never does.
        minutes: The most wall-clock minutes that fine-tuning may take.
        tune_plan: "MODEL,PIXELS,STEPS", to tune exactly so, with no time limit. `results.tuning.plan` repeats a run.
        seed: Fixes every random choice.
        search: How many settings to try: "none" (the defaults), "quick", or "paper" (its Table 7).
        exhaustive: Train every setting to the end, instead of stopping losers early.
        metric: What to select by: "accuracy", or "balanced", in which every class counts equally.
        race: Drop losing models early, by successive halving. If false, each is scored on up to 20,000 rows.
        all_rows: Extract and train on every row, even once more rows no longer raise held-out accuracy.
        max_gflops: The most GFLOPs per input that the main models may cost, a fine-tuned one included.
        columns: Your table's names for the usual columns, as in `{"label": "species"}`.
        one_domain: The data has no domains: a directory is class/image.
        layout: What each level of a directory is, as in "domain/class/unit", where the rules cannot tell.
            "-" skips a level.
        test_split: The values of the split that mark test rows, with commas, or "none". By default,
            those that say "test".
        encoding: A text table's encoding. By default it is detected.
        image_directory: Where the images that a table names are. By default, they are looked for in the
            table's own directory.
        unit_scope: Whether a unit's name means the same in "all" domains, or only within its "domain". It is asked
            for when many names recur.
        resize: "crop" follows each model's own preprocessing, and "whole" keeps the edges of the image. "auto" keeps
            them if many training images are non-square.
        pixel_range: The values of black and white in images of more than 8 bits. By default, the training
            rows decide.
        commercial: Use only models whose licence allows commercial use.
        precision: How encoders compute: "int8", "bfloat16" or "float32". "auto" takes int8 on a CPU from 500 training
            rows, and otherwise the fastest that the hardware has.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        ray: The address of a Ray cluster to work on.
    """
    method = resolve_method(method)
    head = resolve_head(method, head)
    schedule = Schedule(search, exhaustive)
    options = ZooOptions(zoo, resize, commercial, device, ray, pixel_range, precision)
    tuning = FineTuningOptions.parse(tune, tune_plan, commercial, minutes, max_gflops)
    if out is not None:
        open_run_directory(out, "fitted")  # rejects a wrong directory before the long work
    read_arguments: dict[str, Any] = {
        "one_domain": one_domain,
        "unit_scope": unit_scope,
        "layout": layout,
        "test_split": test_split,
        "encoding": encoding,
        "image_directory": image_directory,
    }
    data = read_dataset(data, labels, domains, units, columns=columns, **read_arguments)
    compute_test_mask(data, test_domain)  # rejects an unknown `test_domain`
    tuning.require_applicable(data, zoo)
    data, store = options.screen_and_create_store(data, test_domain, race)
    test = HeldOutTest(data, store, build_test_fold(data, test_domain), test_domain, metric, device)

    pipeline = Pipeline(test.training_data, store, seed, metric, schedule, ray)
    # Only a closed-form head is cheap enough to refit along a learning curve.
    may_stop_early = has_closed_form(method, head) and not all_rows and not store.is_precomputed
    time_estimator = ExtractionTimeEstimator(store, pipeline.data, test.test_row_ids, race, may_stop_early)
    ranking = pipeline.rank_models(method, race=race, max_gflops=max_gflops, on_extraction=time_estimator)
    config = HeadConfig(method, head, assign_method_roles(ranking, method))
    settings = {
        "command": "fit",
        "method": method.name,
        "head": head,
        "search": search,
        "exhaustive": exhaustive,
        "seed": seed,
        "test_domain": test_domain,
        "metric": metric,
        "race": race,
        "max_gflops": max_gflops,
        "tune": tune,
        "minutes": minutes,
        "all_rows": all_rows,
        **read_arguments,
    }

    def fit_frozen_head(reduced: Pipeline) -> FrozenFit:
        time_estimator.log_final_estimate(config.roles.main, reduced.data)
        trained_head = reduced.train_head(reduced.select_head(config))
        profile = build_profile(
            data, store, ranking, config.roles, options.build_provenance(store, columns, **settings)
        )
        return assess_frozen_head(reduced, pipeline.data, ranking, profile, trained_head, test)

    @functools.cache
    def fit_complete_head() -> FrozenFit:
        if may_stop_early:
            return fit_frozen_head(pipeline.reduce_training_set(ranking, config.roles, time_estimator))
        return fit_frozen_head(pipeline)

    # A fine-tuned network may replace the frozen head, which therefore starts with only a subset of the rows.
    provisional = pipeline
    if may_stop_early and tuning.mode != "off" and data.inputs.modality == "image":
        max_score = SKIP_FINETUNING_ACCURACY if tuning.mode == "auto" else math.inf
        provisional = pipeline.reduce_before_finetuning(ranking, config.roles, max_score)
    frozen = fit_complete_head() if provisional is pipeline else fit_frozen_head(provisional)
    if any(record.key is None for record in frozen.validated.models.values()):
        log.info("Nothing records which model made these features, so the run takes only features.")

    finetuning = _finetune_if_needed(frozen, fit_complete_head, tuning, options, out)
    run = build_run(frozen if finetuning.replaces_frozen_head else fit_complete_head(), finetuning)
    log_extraction_summary(store)
    predictor = Predictor(run, device, precision)
    if out is not None:
        predictor.save(out)
    return predictor


def _finetune_if_needed(
    frozen: FrozenFit,
    fit_complete_head: Callable[[], FrozenFit],
    tuning: FineTuningOptions,
    options: ZooOptions,
    out: PathLike | None,
) -> FineTuningOutcome:
    """Fine-tune unless frozen features suffice. The frozen run is saved first, so that an interruption leaves a run."""
    if tuning.mode == "off" or frozen.full_training_set.inputs.modality != "image":
        return FineTuningOutcome()
    score = frozen.selection.score
    if tuning.mode == "auto" and score >= SKIP_FINETUNING_ACCURACY:
        return FineTuningOutcome(skip_reason=f"Frozen features already score {score:.0%} on held-out rows.")
    # An earlier run stays until the new one is complete.
    if out is not None and not open_run_directory(out, "fitted").is_complete:
        unfinished = FineTuningOutcome(skip_reason="It has not finished. Run the same command to resume it.")
        Predictor(build_run(frozen, unfinished), options.device, options.precision).save(out)
        log.info(f"Saved the frozen run in {out}. It scores {score:.0%} on held-out rows.")
    return run_finetuning(frozen, fit_complete_head, tuning, options.training_hardware)
