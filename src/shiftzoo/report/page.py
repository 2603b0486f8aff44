"""The output files of `fit`, `profile` and `benchmark`: the HTML report, its figures, and the benchmark's tables."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shiftzoo.metrics.diagnostics import encode_data_uri
from shiftzoo.model.results import FitResults, Profile
from shiftzoo.pipeline.benchmark_results import Benchmark, FoldResult
from shiftzoo.report import figures, overview, summary, tables
from shiftzoo.report.templating import write_html_report
from shiftzoo.runtime.files import write_json

type Results = Profile | FitResults | Benchmark

# The provenance keys that map to a command-line option with one value, and those that map to a flag.
_VALUE_OPTIONS = (
    "method",
    "head",
    "test_domain",
    "search",
    "selection",
    "trials",
    "metric",
    "max_gflops",
    "seed",
    "resize",
    "unit_scope",
    "layout",
    "test_split",
    "encoding",
    "image_directory",
    "precision",
    "tune",
    "minutes",
    "tune_plan",
)
_FLAG_OPTIONS = ("one_domain", "commercial", "exhaustive", "all_rows")


def write_report(results: Results, output_directory: Path) -> None:
    """Write report.html with its figures embedded, and save the figures in the subdirectory `figures` too."""
    profile = results if isinstance(results, Profile) else results.profile
    fit_results = results if isinstance(results, FitResults) else None
    metric_name = tables.get_metric_name(profile.provenance.get("metric", "accuracy"))

    figure_uris = {}
    for name, plot in _select_plots(results, profile, metric_name).items():
        svg = figures.save_figure(plot, output_directory / "figures" / name)
        figure_uris[name] = encode_data_uri(svg, "svg+xml")

    settings = profile.provenance
    if fit_results and fit_results.tuning:
        # A time budget is not reproducible, so the command fixes the step counts that were used.
        settings = settings | {"tune": None, "minutes": None, "tune_plan": fit_results.tuning.plan}

    write_html_report(
        "report.html.jinja",
        output_directory,
        profile=profile,
        main_model=profile.list_models_with_role("main")[0],
        metric_name=metric_name,
        summary=_summarize_results(results),
        fit=fit_results,
        title=overview.format_fit_title(fit_results) if fit_results else None,
        overview=overview.build_overview(fit_results) if fit_results else None,
        benchmark_tables=tables.build_benchmark_tables(results) if isinstance(results, Benchmark) else None,
        figure_uris=figure_uris,
        group_titles=figures.GROUP_TITLES,
        max_named_models=figures.MAX_NAMED_MODELS,
        command=_format_command(settings),
        provenance_json=json.dumps(profile.provenance, indent=2, ensure_ascii=False),
    )


def _summarize_results(results: Results) -> summary.Summary:
    """Build the report's technical summary."""
    if isinstance(results, FitResults):
        fit_summary = summary.summarize_fit(results)
        fit_summary.pop("Warning", None)  # the overview shows it
        return fit_summary
    if isinstance(results, Benchmark):
        return summary.summarize_benchmark(results)
    return summary.summarize_profile(results) | {"Next": "Train a predictor with `shiftzoo fit`."}


def _select_plots(results: Results, profile: Profile, metric_name: str) -> dict[str, figures.PlotFunction]:
    """Select the figures for which `results` have data, keyed by file stem."""
    models = profile.models
    plots: dict[str, figures.PlotFunction] = {}
    if len(models) > 1:
        plots["cost"] = partial(figures.plot_cost, models=models, metric_name=metric_name)
    if any(model.shift for model in models):
        plots["shift"] = partial(figures.plot_shift, models=models)
    if "shift" in plots and not isinstance(results, FitResults):
        for attribute in figures.GROUP_TITLES:
            groups = {getattr(model, attribute) for model in models}
            if len(groups) > 1:
                plots[f"shift-by-{attribute}"] = partial(figures.plot_shift, models=models, group_attribute=attribute)

    gains = {}
    if isinstance(results, FitResults):
        plots["confusion"] = partial(figures.plot_confusion_matrix, scores=results.scores)
        gains = {candidate.description: candidate.gain for candidate in results.tried}
    elif isinstance(results, Benchmark):
        gains = {f"{result.method} ({result.head})": result.gain for result in results.results if result.gain}
    if gains:
        plots["gains"] = partial(figures.plot_gains, gains=gains)
    return plots


def _format_command(provenance: Mapping[str, Any]) -> str:
    """Format the shell command that reproduces the results with this `provenance`."""
    arguments = ["shiftzoo", provenance["command"], provenance["data"], "--out", "again"]
    arguments += ["--zoo", ",".join(provenance["zoo"])]
    for keyword in _VALUE_OPTIONS:
        if provenance.get(keyword) is not None:
            arguments += [_to_option_name(keyword), str(provenance[keyword])]
    if provenance.get("pixel_range"):
        arguments += ["--pixel-range", *map(str, provenance["pixel_range"])]
    if "methods" in provenance:
        arguments += ["--methods", ",".join(provenance["methods"])]
    arguments += [f"--column={role}={name}" for role, name in provenance["columns"].items()]
    arguments += [_to_option_name(keyword) for keyword in _FLAG_OPTIONS if provenance.get(keyword)]
    if provenance.get("race") is False:
        arguments.append("--no-race")
    return shlex.join(arguments)


def _to_option_name(keyword: str) -> str:
    """Convert a Python keyword, such as `test_domain`, to the name of its command-line option."""
    return "--" + keyword.replace("_", "-")


def write_benchmark(
    benchmark: Benchmark, fold_results: Sequence[tuple[str, FoldResult]], output_directory: Path
) -> None:
    """Write the results as Markdown, LaTeX, DomainBed records, JSON and HTML.

    Each item of `fold_results` pairs a method's name with its result in one trial and fold.
    """
    _write_benchmark_tables(benchmark, output_directory)
    _write_domainbed_records(benchmark, fold_results, output_directory / "domainbed" / "shiftzoo")
    write_json(output_directory / "results.json", benchmark.to_json())
    write_report(benchmark, output_directory)


def _write_benchmark_tables(benchmark: Benchmark, output_directory: Path) -> None:
    """Write results.md and results.tex, each with the tables and with notes on the protocol."""
    tables_by_title = tables.build_benchmark_tables(benchmark)
    benchmark_summary = summary.summarize_benchmark(benchmark)
    notes = [f"{topic}: {benchmark_summary[topic]}" for topic in ("Protocol", "Search", "Caveat")]

    markdown_sections = [f"## {title}\n\n{table.to_markdown()}" for title, table in tables_by_title.items()]
    markdown = "\n\n".join([*markdown_sections, *notes])
    (output_directory / "results.md").write_text(markdown + "\n", encoding="utf-8")

    latex_comments = [f"% {note}" for note in ["Needs the package booktabs.", *notes]]
    latex_sections = [f"% {title}\n{table.to_latex()}" for title, table in tables_by_title.items()]
    latex = "\n".join([*latex_comments, *latex_sections])
    (output_directory / "results.tex").write_text(latex + "\n", encoding="utf-8")


def _write_domainbed_records(
    benchmark: Benchmark, fold_results: Sequence[tuple[str, FoldResult]], output_directory: Path
) -> None:
    """Write results.jsonl in the format that DomainBed's `collect_results` script reads."""
    output_directory.mkdir(parents=True)
    with (output_directory / "results.jsonl").open("w", encoding="utf-8") as file:
        for method_name, fold_result in fold_results:
            for record in _generate_domainbed_records(benchmark, method_name, fold_result):
                file.write(json.dumps(record) + "\n")


def _generate_domainbed_records(
    benchmark: Benchmark, method_name: str, fold_result: FoldResult
) -> Iterator[dict[str, Any]]:
    """Yield the records of one fold, at its selected hyperparameters and step.

    The first has the accuracy on every domain. Leave-one-domain-out selection adds one for each validation domain.
    """
    test_domain = fold_result.held_out_group
    domains = range(len(fold_result.in_split_accuracies))

    def build_record(held_out_domains: list[int], accuracies: Mapping[str, float]) -> dict[str, Any]:
        arguments = {
            "dataset": benchmark.dataset or "custom",
            "algorithm": method_name,
            "trial_seed": fold_result.trial,
            # Each fold assigns the models' roles separately, so it counts as a separate hyperparameter draw.
            "hparams_seed": test_domain,
            "test_envs": held_out_domains,
        }
        return {"args": arguments, "hparams": fold_result.setting, "step": fold_result.step, **accuracies}

    in_accuracies = {f"env{domain}_in_acc": fold_result.in_split_accuracies[domain] or 0.0 for domain in domains}
    out_accuracies = {f"env{domain}_out_acc": fold_result.out_split_accuracies[domain] or 0.0 for domain in domains}
    yield build_record([test_domain], in_accuracies | out_accuracies)

    validation_domains = [domain for domain in domains if domain != test_domain]
    if benchmark.selection == "leave-one-domain-out" and len(validation_domains) == len(fold_result.validation_scores):
        for domain, accuracy in zip(validation_domains, fold_result.validation_scores, strict=True):
            yield build_record(sorted([test_domain, domain]), {f"env{domain}_in_acc": accuracy})
