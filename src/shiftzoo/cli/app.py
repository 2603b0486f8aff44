"""The commands and the entry point.

Each command imports its dependencies when it runs, so that `--help` does not load PyTorch. A command's docstring is
its help text, and its parameters' names are the names of its options.
"""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

import shiftzoo
from shiftzoo.cli import options
from shiftzoo.cli.output import (
    StderrHandler,
    format_message,
    print_json,
    print_summary,
    require_replaceable_csv,
    write_csv,
)
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.progress import log

_USER_ERROR_STATUS = 2

app = typer.Typer(
    help="Classifiers that work in the next domain, from a zoo of pretrained models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `--version` was passed."""
    if is_requested:
        from importlib.metadata import version

        print(version("shiftzoo"))
        raise typer.Exit


@app.callback()
def _add_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declare the options that precede the command's name."""


@app.command("demo")
def run_demo(
    out: Annotated[Path, Option(help="The directory for the digits and their run.")] = Path("shiftzoo-demo"),
    device: options.Device = "auto",
) -> None:
    """Show the method on digits whose colors are a shortcut, and adapt to a new site."""
    from shiftzoo.cli import demo, views

    log.info("At three sites, each digit mostly comes in its own colours. At new_site it never does.\n")
    predictor = demo.fit_demo(out, device)
    views.print_fit(predictor.results, out / "run")

    log.info(f"\nNow new_site labels {demo.LABEL_COUNT} of its digits, and the run adapts to it.\n")
    adapted, scores = demo.adapt_demo(predictor, out)
    views.print_adaptation(adapted.verdict, out / "adapted")
    assert scores.before is not None
    print(
        f"\nOf the other {scores.rows} digits, it got {scores.before.accuracy:.1%} right, "
        f"and now {scores.accuracy:.1%}."
    )


@app.command()
def inspect(
    data: options.Data,
    out: Annotated[Path, Option(help="The PNG file for the contact sheet.")] = Path("contact-sheet.png"),
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    one_domain: options.OneDomain = False,
    layout: options.Layout = None,
    test_split: options.TestSplit = None,
    unit_scope: options.UnitScope = None,
    resize: options.Resize = "auto",
    pixel_range: options.PixelRange = None,
) -> None:
    """Show how a data set is read, and draw what the model will see. It loads no model."""
    inspection = shiftzoo.inspect(**options.to_api_keywords(locals()))
    for line in inspection.summary().splitlines():
        print(format_message(line))


@app.command()
def fit(
    data: options.Data,
    out: Annotated[Path, Option(help="The directory for the predictor and its report.")],
    zoo: options.Zoo = None,
    method: Annotated[str, Option(help="auto, erm, rew, hsic, both, a comparison method, or module:Class.")] = "auto",
    head: options.Head = None,
    test_domain: options.TestDomain = None,
    tune: Annotated[
        Literal["auto", "on", "off"], Option(help="Fine-tune a network. auto: only if frozen features score low.")
    ] = "auto",
    minutes: Annotated[float, Option(help="The time budget for fine-tuning.")] = 20,
    tune_plan: options.TunePlan = None,
    seed: options.Seed = 0,
    max_gflops: Annotated[float | None, Option(help="The maximum cost of the main models per image.")] = None,
    search: options.Search = "quick",
    exhaustive: options.Exhaustive = False,
    metric: options.Metric = "accuracy",
    race: options.Race = True,
    all_rows: Annotated[bool, Option("--all-rows", help="Use every row, even once more no longer help.")] = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    one_domain: options.OneDomain = False,
    layout: options.Layout = None,
    test_split: options.TestSplit = None,
    unit_scope: options.UnitScope = None,
    resize: options.Resize = "auto",
    pixel_range: options.PixelRange = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    ray: options.Ray = None,
) -> None:
    """Choose a model, train a robust head, fine-tune if that helps, and estimate its accuracy."""
    predictor = shiftzoo.fit(**options.to_api_keywords(locals()))
    from shiftzoo.cli import views

    views.print_fit(predictor.results, out)


@app.command()
def predict(
    run: options.Run,
    inputs: options.Inputs,
    out: Annotated[Path | None, Option(help="Write the CSV here. If interrupted, the same command resumes.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a column for each class.")] = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
) -> None:
    """Label new inputs, one CSV row each."""
    predictor = shiftzoo.load(run, device=device, precision=precision, commercial=commercial)
    require_replaceable_csv(out, _list_prediction_headers(predictor.run.classifier.classes))
    batches = predictor.predict_batches(
        inputs,
        probabilities,
        options.parse_columns(column),
        resumable=out is not None,
        encoding=encoding,
        image_directory=image_directory,
    )
    write_csv(batches, out)


def _list_prediction_headers(classes: Sequence[str]) -> list[list[str]]:
    """List the headers that `predict` can write, with and without a target accuracy and `--probabilities`."""
    base_columns = ["id", "label", "confidence", "unfamiliar", "error"]
    probability_columns = [f"p_{name}" for name in classes]
    return [
        base_columns,
        [*base_columns, "accepted"],
        [*base_columns, *probability_columns],
        [*base_columns, "accepted", *probability_columns],
    ]


@app.command()
def evaluate(
    run: options.Run,
    data: options.Data,
    json: options.Json = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    one_domain: options.OneDomain = False,
    layout: options.Layout = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
) -> None:
    """Score a predictor on newly labeled data."""
    from shiftzoo.cli import views

    predictor = shiftzoo.load(run, device=device, precision=precision, commercial=commercial)
    scores = predictor.evaluate(
        data,
        columns=options.parse_columns(column),
        one_domain=one_domain,
        layout=layout,
        encoding=encoding,
        image_directory=image_directory,
    )
    if json:
        print_json(scores.to_json())
    else:
        views.print_evaluation(scores)


@app.command()
def check(
    run: options.Run,
    inputs: options.Inputs,
    out: Annotated[Path | None, Option(help="Also write every row's distance to this CSV.")] = None,
    json: options.Json = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
) -> None:
    """Measure how far unlabeled inputs lie from the training domains, or from an adapted run's site."""
    from shiftzoo.cli import views

    require_replaceable_csv(out, headers=[["id", "distance", "nearest_domain", "unfamiliar", "error"]])
    predictor = shiftzoo.load(run, device=device, precision=precision, commercial=commercial)
    result = predictor.check(inputs, options.parse_columns(column), encoding=encoding, image_directory=image_directory)
    if out:
        write_csv([result.table], out)
    unreadable_count = int((result.table["error"] != "").sum())
    if unreadable_count:
        log.warning(f"{unreadable_count:,} inputs cannot be read; --out lists them.")
    if json:
        views.print_check_json(result)
    else:
        views.print_check(result)


@app.command()
def pick(
    run: options.Run,
    inputs: options.Inputs,
    count: Annotated[int, Option(help="The number of rows to pick.")] = 25,
    out: Annotated[Path | None, Option(help="Write the CSV here, not to standard output.")] = None,
    seed: options.Seed = 0,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
) -> None:
    """List a new site's rows to label, as a CSV to fill in."""
    from shiftzoo.report.summary import format_names

    require_replaceable_csv(out, headers=[["id", "label"]], written_column_count=1)
    predictor = shiftzoo.load(run, device=device, precision=precision, commercial=commercial)
    picked = predictor.pick(
        inputs,
        count,
        seed=seed,
        columns=options.parse_columns(column),
        encoding=encoding,
        image_directory=image_directory,
    )
    write_csv([picked], out)
    class_names = format_names(predictor.run.classifier.classes)
    log.info(f"Fill in the labels ({class_names}), and pass the file to `shiftzoo adapt` as --labels.")


@app.command()
def adapt(
    run: options.Run,
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The directory for the adapted run and its report.")],
    labels: Annotated[
        Path | None, Option(help="A table of id and label, as from `pick`, or a directory class/image.")
    ] = None,
    site: Annotated[str | None, Option(help="The site's name. A new name drops an earlier site's labels.")] = None,
    classes: Annotated[
        str | None, Option(help="Predict only these comma-separated classes. Include any new class.")
    ] = None,
    target_accuracy: Annotated[
        float | None, Option(help="The accuracy, such as 0.95, of the rows that `predict` marks as accepted.")
    ] = None,
    class_priors: Annotated[
        str | None, Option(metavar="training|CLASS=SHARE,...", help="The site's class proportions, if you know them.")
    ] = None,
    tune: Annotated[
        Literal["auto", "on", "off"],
        Option(help="Train a network on the site's images. auto: with class priors or labels, if errors remain."),
    ] = "auto",
    minutes: Annotated[float, Option(help="The time budget for training that network.")] = 10,
    json: options.Json = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
) -> None:
    """Adapt a run to a new site, and estimate its accuracy there."""
    from shiftzoo.cli import views

    predictor = shiftzoo.load(run, device=device, precision=precision, commercial=commercial)
    adapted = predictor.adapt(
        inputs,
        labels,
        out=out,
        site=site,
        classes=classes,
        target_accuracy=target_accuracy,
        class_priors=class_priors,
        tune=tune,
        minutes=minutes,
        columns=options.parse_columns(column),
        encoding=encoding,
        image_directory=image_directory,
    )
    if json:
        print_json(adapted.verdict.to_json())
    else:
        views.print_adaptation(adapted.verdict, out)


@app.command()
def export(
    run: options.Run,
    out: Annotated[Path, Option(help="A directory for a bundle, or a file that ends in .onnx.")],
    may_redistribute: Annotated[
        bool, Option("--may-redistribute", help="State that you may redistribute a gated or no-derivatives encoder.")
    ] = False,
    commercial: options.Commercial = False,
) -> None:
    """Pack a predictor with its encoder, to run offline."""
    predictor = shiftzoo.load(run, commercial=commercial)
    export_path = predictor.export(out, may_redistribute=may_redistribute)
    print(export_path)


@app.command()
def extract(
    data: options.Data,
    out: Annotated[Path, Option(help="The features directory to write.")],
    zoo: options.Zoo = None,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    one_domain: options.OneDomain = False,
    layout: options.Layout = None,
    test_split: options.TestSplit = None,
    resize: options.Resize = "auto",
    pixel_range: options.PixelRange = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    ray: options.Ray = None,
) -> None:
    """Write every model's features to a directory."""
    features_directory = shiftzoo.extract(**options.to_api_keywords(locals()))
    print(features_directory)


@app.command()
def profile(
    data: options.Data,
    zoo: options.Zoo = None,
    out: Annotated[Path | None, Option(help="Write report.html and its figures to this directory.")] = None,
    json: options.Json = False,
    seed: options.Seed = 0,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    one_domain: options.OneDomain = False,
    layout: options.Layout = None,
    test_split: options.TestSplit = None,
    unit_scope: options.UnitScope = None,
    resize: options.Resize = "auto",
    pixel_range: options.PixelRange = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    ray: options.Ray = None,
) -> None:
    """Rank the models and measure their diversity and correlation shift."""
    result = shiftzoo.profile(**options.to_api_keywords(locals()))
    from shiftzoo.cli import views

    if json:
        print_json(result.to_json())
    else:
        views.print_profile(result, out)


@app.command()
def benchmark(
    data: options.Data,
    zoo: options.Zoo = None,
    methods: Annotated[str | None, Option(help="Comma-separated names or module:Class. By default, all.")] = None,
    head: options.Head = None,
    tune: Annotated[
        Literal["on", "off"], Option(help="on: train whole networks, as most methods were published. off: only heads.")
    ] = "off",
    tune_plan: options.TunePlan = None,
    trials: Annotated[int, Option(help="How many of DomainBed's splits to run.")] = 3,
    out: Annotated[Path | None, Option(help="Write tables, records and report.html to this directory.")] = None,
    json: options.Json = False,
    selection: Annotated[
        Literal["leave-one-domain-out", "training-domain", "oracle"],
        Option(help="DomainBed's model selection rule."),
    ] = "leave-one-domain-out",
    test_domain: Annotated[str | None, Option(help="Hold out only this domain.")] = None,
    seed: options.Seed = 0,
    search: options.Search = "quick",
    exhaustive: options.Exhaustive = False,
    column: options.Column = None,
    encoding: options.Encoding = None,
    image_directory: options.ImageDirectory = None,
    layout: options.Layout = None,
    test_split: options.TestSplit = None,
    unit_scope: options.UnitScope = None,
    resize: options.Resize = "auto",
    pixel_range: options.PixelRange = None,
    commercial: options.Commercial = False,
    precision: options.Precision = "auto",
    device: options.Device = "auto",
    ray: options.Ray = None,
) -> None:
    """Compare methods under DomainBed's protocol."""
    result = shiftzoo.benchmark(**options.to_api_keywords(locals()))
    from shiftzoo.cli import views

    if json:
        print_json(result.to_json())
    else:
        views.print_benchmark(result, out)


@app.command("zoo")
def list_zoo(json: options.Json = False, commercial: options.Commercial = False) -> None:
    """List the models and presets."""
    from shiftzoo.encoders.catalogue import load_catalogue, load_presets
    from shiftzoo.encoders.licences import allows_commercial_use, describe_terms
    from shiftzoo.report.tables import Table, format_optional

    specs = [spec for spec in load_catalogue().values() if not commercial or allows_commercial_use(spec)]
    if json:
        print_json({"presets": load_presets(), "models": [spec.to_json() for spec in specs]})
        return
    rows = [
        [
            spec.name,
            spec.algorithm,
            spec.pretraining,
            format_optional(spec.gflops, "g"),
            format_optional(spec.megabytes, "g"),
            describe_terms(spec),
            "gated" if spec.gated else "",
        ]
        for spec in specs
    ]
    print(Table(["model", "algorithm", "pretraining data", "GFLOPs", "MB", "licence", "access"], rows).to_text())
    preset_descriptions = {name: ", ".join(model_names) for name, model_names in load_presets().items()}
    preset_descriptions["paper"] = "The 35 models of the paper's Table 5: the last 35 above."
    print_summary(preset_descriptions)


@app.command("cache")
def list_or_prune_cache(
    prune: Annotated[
        bool, Option("--prune", help="Delete the listed entries. They are recomputed when needed.")
    ] = False,
    older_than: Annotated[float, Option(metavar="DAYS", help="Only entries unused for this long.")] = 0,
    matching: Annotated[str, Option(metavar="TEXT", help="Only entries whose description contains this.")] = "",
) -> None:
    """Show the feature cache, or prune it."""
    from shiftzoo.report.tables import Table
    from shiftzoo.runtime.cache import list_cache_entries
    from shiftzoo.runtime.files import get_cache_directory

    entries = list_cache_entries(older_than, matching)
    rows = [[entry.description, f"{entry.size_bytes / 1e6:,.1f}", f"{entry.idle_days:.0f}"] for entry in entries]
    print(Table(["entry", "MB", "days unused"], rows).to_text())
    total_megabytes = sum(entry.size_bytes for entry in entries) / 1e6
    total_description = f"{total_megabytes:,.1f} MB in {get_cache_directory()}"
    if prune:
        for entry in entries:
            entry.delete()
        print(f"Deleted {total_description}")
    else:
        print(total_description)


def _skip_final_garbage_collection() -> None:
    """Exclude all live objects from the garbage collection at interpreter exit."""
    # timm imports triton if it is installed, and triton prints a long leak warning if its objects are not freed.
    if "triton" not in sys.modules:
        gc.freeze()


def _configure_garbage_collector() -> None:
    """Collect less often. Importing PyTorch creates a million objects, and scanning them for cycles takes a second."""
    gc.set_threshold(100_000)
    atexit.register(_skip_final_garbage_collection)


def _configure_output() -> None:
    """Encode standard output as UTF-8 in every locale, and send log messages to standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    log.addHandler(StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False


def main() -> None:
    """Run the command line. An error that the user can fix is printed as one line, unless SHIFTZOO_DEBUG is set."""
    _configure_garbage_collector()
    _configure_output()
    try:
        app(prog_name="shiftzoo")
    except (ShiftzooError, OSError, MemoryError) as error:
        if os.environ.get("SHIFTZOO_DEBUG"):
            raise
        # A MemoryError usually has no message.
        message = str(error).replace("\n", " ") or "Out of memory. Use fewer or narrower models."
        print(f"Error: {format_message(message)}", file=sys.stderr)
        sys.exit(_USER_ERROR_STATUS)
