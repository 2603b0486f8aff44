"""`benchmark`: compare methods under DomainBed's protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

from shiftzoo.api.options import ZooOptions, log_time_estimate
from shiftzoo.api.profile import build_profile
from shiftzoo.data.folds import compute_test_mask
from shiftzoo.encoders.catalogue import Zoo, list_zoo_entries
from shiftzoo.finetune.config import FineTuningOptions
from shiftzoo.heads.method import Method
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.registry import DEFAULT_METHODS, METHODS, resolve_head, resolve_method
from shiftzoo.pipeline.benchmark_results import Benchmark
from shiftzoo.pipeline.domainbed import SELECTION_RULES, DomainBedProtocol, DomainBedSplits, run_benchmark
from shiftzoo.ranking.roles import assign_roles
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.errors import ShiftzooError, require_option
from shiftzoo.runtime.files import OutputDirectory, PathLike
from shiftzoo.runtime.progress import log


def benchmark(
    data: Any,
    *,
    labels: Any = None,
    domains: Any = None,
    units: Any = None,
    zoo: Zoo = None,
    methods: str | Sequence[str | Method | type[Method]] | None = None,
    head: str | None = None,
    tune: str = "off",
    tune_plan: str | None = None,
    trials: int = 3,
    selection: str = "leave-one-domain-out",
    search: str = "quick",
    exhaustive: bool = False,
    test_domain: str | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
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
) -> Benchmark:
    """Hold out each domain in turn, and score each method on it. A repeated call resumes an interrupted one.

    Args:
        data: As for `fit`, with at least two domains.
        labels: As for `fit`.
        domains: As for `fit`.
        units: As for `fit`.
        zoo: As for `fit`.
        methods: Several of what `fit` takes as `method`, as a list or with commas. By default, the built-in ones.
        head: "linear" or "mlp" for every method. By default, each method's default.
        tune: With "on", methods train the whole network, as most were published. Those with closed-form heads, such
            as `auto`, and ensembles stay frozen.
        tune_plan: "MODEL,PIXELS,STEPS" for those networks. By default, each fold's main model at its own size, for as
            many steps as `search` gives a head.
        trials: How many of DomainBed's splits to run.
        selection: Which rows select the hyperparameters: "leave-one-domain-out", "training-domain", or "oracle", which
            validates on the held-out domain.
        search: As for `fit`.
        exhaustive: As for `fit`.
        test_domain: Hold out only this domain.
        out: A directory for the tables, DomainBed's records and report.html.
        seed: As for `fit`.
        columns: As for `fit`.
        layout: As for `fit`.
        test_split: As for `fit`.
        encoding: As for `fit`.
        image_directory: As for `fit`.
        unit_scope: As for `fit`.
        resize: As for `fit`.
        pixel_range: As for `fit`.
        commercial: As for `fit`.
        precision: As for `fit`.
        device: As for `fit`.
        ray: As for `fit`.
    """
    require_option("selection", selection, SELECTION_RULES)
    if trials < 1:
        raise ShiftzooError(f"`trials={trials}` must be at least 1.")
    schedule = Schedule(search, exhaustive, last_step_only=selection == "oracle", sees_whole_domain=True)
    require_option("tune", tune, ("on", "off"))
    tuning = FineTuningOptions.parse(tune, tune_plan, commercial)
    method_heads = [(method, resolve_head(method, head)) for method in map(resolve_method, list_zoo_entries(methods))]
    output_directory = None if out is None else OutputDirectory(out, "benchmark")
    options = ZooOptions(
        zoo=zoo,
        resize=resize,
        commercial=commercial,
        device=device,
        ray=ray,
        pixel_range=pixel_range,
        precision=precision,
    )
    read_arguments: dict[str, Any] = {
        "layout": layout,
        "test_split": test_split,
        "encoding": encoding,
        "image_directory": image_directory,
    }
    data = read_dataset(data, labels, domains, units, columns=columns, unit_scope=unit_scope, **read_arguments)
    listed_data = data.filter_rows(~compute_test_mask(data, None)).remove_unused_categories()
    if len(listed_data.domain_names) < 2:
        raise ShiftzooError("A benchmark holds out a domain, so it needs at least two.")
    compute_test_mask(listed_data, test_domain)  # rejects an unknown `test_domain` before the long work
    tuning.require_applicable(listed_data, zoo)
    screened_data = options.screen_dataset(listed_data)
    splits = DomainBedSplits.create(listed_data, screened_data, trial_count=trials, seed=seed, test_domain=test_domain)

    # Each fold infers the framing without its held-out group. The folds usually agree, and then share one store.
    framings = {group: options.infer_framing(splits.exclude_group(group)) for group in splits.held_out_groups}
    stores_by_framing = {
        framing: options.create_feature_store(splits.data, framing, training_row_count=len(splits.data))
        for framing in dict.fromkeys(framings.values())
    }
    for store in stores_by_framing.values():
        log_time_estimate(store, splits.data.row_ids)
    protocol = DomainBedProtocol.create(
        splits, framings, stores_by_framing, selection, schedule, tuning, options.training_hardware
    )
    first_store = stores_by_framing[framings[splits.held_out_groups[0]]]
    method_heads = method_heads or _list_default_methods(head, model_count=len(first_store.models))
    outcome = run_benchmark(protocol, method_heads, ray)

    provenance = options.build_provenance(
        first_store,
        columns,
        command="benchmark",
        unit_scope=unit_scope,
        methods=[method.name for method, _ in method_heads],
        head=head,
        trials=trials,
        seed=seed,
        selection=selection,
        search=search,
        exhaustive=exhaustive,
        test_domain=test_domain,
        tune=tune,
        tune_plan=tune_plan,
        **read_arguments,
    )
    first_ranking = outcome.rankings[0]
    profile = build_profile(screened_data, first_store, first_ranking, assign_roles(first_ranking), provenance)
    result = outcome.build_benchmark(profile)
    if output_directory:
        from shiftzoo.report.page import write_benchmark  # matplotlib is slow to import

        with output_directory.publish({}) as staging_directory:
            write_benchmark(result, outcome.list_fold_results(), staging_directory)
    return result


def _list_default_methods(head: str | None, model_count: int) -> list[tuple[Method, str]]:
    """List the default methods that support `head` and a zoo of `model_count` models, each with its head."""
    methods = [METHODS[name]() for name in DEFAULT_METHODS if head is None or head in METHODS[name].heads]
    if model_count == 1:
        log.warning("With one model there is no auxiliary, so rew, hsic and both are left out.")
        methods = [method for method in methods if method.works_alone or not method.auxiliaries]
    return [(method, resolve_head(method, head)) for method in methods]
