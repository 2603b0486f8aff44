"""Terminal output of each command's results. This module imports PyTorch, so commands import it only when they run."""

from pathlib import Path
from typing import Any

from shiftzoo.adaptation.drift import DriftCheck
from shiftzoo.cli.output import print_json, print_summary
from shiftzoo.metrics.scores import Scores
from shiftzoo.model.results import FitResults, Profile
from shiftzoo.model.site import SiteEvaluation
from shiftzoo.pipeline.benchmark_results import Benchmark
from shiftzoo.report import overview, site_summary, summary, tables
from shiftzoo.report.tables import Table

_MAX_CLASS_ROWS = 20
_MAX_OOD_ROWS = 10


def print_fit(results: FitResults, run_directory: Path) -> None:
    """Print the ranking and the summary of `fit`."""
    ranking = tables.build_ranking_table(results.profile)
    print(ranking.drop_columns("p", "correlation", "overlap", "rows/s", "MB", "licence").to_text())
    fit_summary = summary.summarize_fit(results) | {"Next": overview.describe_next_steps(results)}
    print_summary(fit_summary, run_directory)


def print_profile(profile: Profile, report_directory: Path | None) -> None:
    """Print the ranking and the summary of `profile`."""
    ranking = tables.build_ranking_table(profile)
    print(ranking.drop_columns("rows", "rows/s", "MB", "licence").to_text())
    print_summary(summary.summarize_profile(profile), report_directory)


def print_benchmark(benchmark: Benchmark, report_directory: Path | None) -> None:
    """Print the accuracy of each method and the summary of `benchmark`."""
    print(tables.build_method_table(benchmark).to_text())
    print_summary(summary.summarize_benchmark(benchmark), report_directory)


def print_adaptation(evaluation: SiteEvaluation, run_directory: Path) -> None:
    """Print the recall of each class, if the site has labels, and the summary of `adapt`."""
    if evaluation.after:
        recall_table = tables.build_recall_table(
            evaluation.after, scores_before=evaluation.before, max_rows=_MAX_CLASS_ROWS
        )
        print(recall_table.to_text())
    print_summary(site_summary.summarize_adaptation(evaluation), run_directory)


def print_evaluation(scores: Scores) -> None:
    """Print the accuracy in each domain, the recall of each class and the summary of `evaluate`."""
    print(tables.build_domain_accuracy_table(scores).to_text())
    print()
    print(tables.build_recall_table(scores, scores_before=scores.before, max_rows=_MAX_CLASS_ROWS).to_text())
    print_summary(site_summary.summarize_evaluation(scores))


def print_check(result: DriftCheck) -> None:
    """Print the out-of-distribution rows and the predicted class fractions that `check` found."""
    if result.site is None:
        expectation = "About 1% would be, from a training domain."
    else:
        expectation = "A few would be, from its own site."
    print(f"{result.unfamiliar:.1%} of the inputs are unfamiliar. {expectation}")

    domain_rows = [[domain, f"{ood_fraction:.1%}"] for domain, ood_fraction in result.domains.items()]
    print()
    print(Table(["domain", "beyond it"], domain_rows).to_text())

    ood_rows = [[row["id"], f"{row['distance']:.1f}×", row["nearest_domain"]] for row in _list_top_ood_rows(result)]
    if ood_rows:
        print()
        print(Table(["most unfamiliar", "of threshold", "nearest"], ood_rows).to_text())

    class_table = tables.build_class_fraction_table(
        result.shares,
        reference_fractions=result.site_shares or result.training_shares,
        reference_title="when adapted" if result.site_shares else "in training",
        max_rows=_MAX_CLASS_ROWS,
    )
    print()
    print(class_table.to_text())
    print_summary({"Next": result.next_step})


def print_check_json(result: DriftCheck) -> None:
    """Print the results of `check` as JSON."""
    print_json(
        {
            "unfamiliar": result.unfamiliar,
            "domains": result.domains,
            "shares": result.shares,
            "training_shares": result.training_shares,
            "site": result.site,
            "site_shares": result.site_shares,
            "next_step": result.next_step,
            "rows": _list_top_ood_rows(result),
        }
    )


def _list_top_ood_rows(result: DriftCheck) -> list[dict[str, Any]]:
    """List up to `_MAX_OOD_ROWS` out-of-distribution rows of `result.table`, in descending distance."""
    is_ood = result.table["unfamiliar"]
    return result.table[is_ood].head(_MAX_OOD_ROWS).to_dict("records")
