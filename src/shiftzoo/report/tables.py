"""Tables of results. Each is built once, and rendered as plain text, Markdown, LaTeX or (by the templates) HTML."""

import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import rich.box
import rich.console
import rich.table
import rich.text

from shiftzoo.data.screening import DataSummary
from shiftzoo.metrics.scores import Gain, Scores
from shiftzoo.model.results import FitResults, LearningCurvePoint, Profile
from shiftzoo.pipeline.benchmark_results import Benchmark, MethodResult
from shiftzoo.ranking.profiles import ModelProfile
from shiftzoo.runtime.progress import escape_unprintable
from shiftzoo.shift.scores import Shift

_MAX_CLASS_ROWS = 1000
_MAX_MISTAKE_ROWS = 10
_MAX_PRINTED_CLASS_COLUMNS = 12
_MAX_PRINTED_DOMAIN_ROWS = 20
_SHIFT_COLUMNS = ("diversity", "excess correlation", "p", "correlation", "overlap")

_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>|$&~]")
# `to_latex(escape=True)` is not enough: it skips < > | and ±, which the default font encoding lacks, and [ and *, which
# LaTeX parses as arguments of the previous row's \\.
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "±": r"$\pm$",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


@dataclass(frozen=True)
class Table:
    """A table of formatted cells. The cells may contain user-supplied names, so every renderer escapes them."""

    header: list[str]
    rows: list[list[str]]

    def drop_columns(self, *titles: str) -> Table:
        """Return a copy without the columns named in `titles`."""
        return self._select_columns([index for index, title in enumerate(self.header) if title not in titles])

    def drop_empty_columns(self) -> Table:
        """Return a copy without the columns that are empty in every row."""
        indices = range(len(self.header))
        return self._select_columns([index for index in indices if any(row[index] for row in self.rows)])

    def to_text(self) -> str:
        """Render the table as aligned columns for a terminal or a log."""
        rich_table = rich.table.Table(box=None, pad_edge=False)
        return self._render_with_rich(rich_table, _escape_control_characters)

    def to_markdown(self) -> str:
        """Render the table as GitHub-flavored Markdown."""
        rich_table = rich.table.Table(box=rich.box.MARKDOWN)
        # The top and bottom edges of this box style are blank lines.
        return self._render_with_rich(rich_table, _escape_markdown).strip()

    def to_latex(self) -> str:
        """Render the table as a `tabular` environment that requires the booktabs package."""
        frame = pd.DataFrame(self.rows, columns=self.header).map(_escape_latex).rename(columns=_escape_latex)
        return frame.to_latex(index=False, escape=False, column_format="l" * len(self.header)).rstrip()

    def _select_columns(self, indices: Sequence[int]) -> Table:
        """Return a copy with only the columns at `indices`."""
        header = [self.header[index] for index in indices]
        rows = [[row[index] for index in indices] for row in self.rows]
        return Table(header, rows)

    def _render_with_rich(self, rich_table: rich.table.Table, escape: Callable[[str], str]) -> str:
        """Fill the empty `rich_table` with the escaped cells, and render it without styles or trailing spaces."""
        # rich parses markup and emoji codes in a `str`, but not in a `Text`.
        for title in self.header:
            rich_table.add_column(rich.text.Text(escape(title)), no_wrap=True)
        for row in self.rows:
            rich_table.add_row(*(rich.text.Text(escape(cell)) for cell in row))
        buffer = io.StringIO()
        # The width is unlimited, so that no cell is wrapped or truncated. rich ignores it in a dumb terminal.
        console = rich.console.Console(
            file=buffer, width=sys.maxsize, color_system=None, force_terminal=False, force_jupyter=False
        )
        console.print(rich_table)
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _escape_control_characters(cell: str) -> str:
    """Escape the control characters in `cell`, and replace its line breaks with spaces."""
    return " ".join(escape_unprintable(cell).splitlines())


def _escape_markdown(cell: str) -> str:
    """Escape `cell` for a Markdown table."""
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", _escape_control_characters(cell))


def _escape_latex(cell: str) -> str:
    """Escape `cell` for a LaTeX table."""
    return _escape_control_characters(cell).translate(_LATEX_ESCAPES)


def format_optional(value: float | None, format_spec: str) -> str:
    """Format `value` with `format_spec`, or return an empty string if it is None."""
    return "" if value is None else format(value, format_spec)


def get_metric_name(metric: str) -> str:
    """Return the display name of a value of the `metric` option."""
    return "balanced accuracy" if metric == "balanced" else "accuracy"


def format_gain(gain: Gain) -> str:
    """Format `gain` and its interval in percentage points, as in "+1.2 (-0.3 to +2.7)"."""
    low, high = (100 * bound for bound in gain.interval)
    excludes_zero = low * high > 0
    # At one decimal, a bound under 0.05 rounds to 0.0, and the interval would appear to include zero.
    needs_two_decimals = excludes_zero and min(abs(low), abs(high)) < 0.05
    format_spec = "+.2f" if needs_two_decimals else "+z.1f"
    return f"{100 * gain.value:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


def build_row_count_table(data: DataSummary, max_classes: int, max_domains: int) -> Table:
    """Tabulate the row counts of the first `max_domains` domains, by class if there are at most `max_classes`."""
    has_class_columns = len(data.classes) <= max_classes
    rows = []
    for domain, class_counts in zip(data.domains[:max_domains], data.counts, strict=False):
        total = f"{sum(class_counts):,}"
        if has_class_columns:
            rows.append([domain, *(f"{count:,}" for count in class_counts), total])
        else:
            present_class_count = sum(count > 0 for count in class_counts)
            rows.append([domain, total, str(present_class_count)])
    header = ["domain", *data.classes, "rows"] if has_class_columns else ["domain", "rows", "classes"]
    return Table(header, rows)


def format_row_counts(data: DataSummary) -> str:
    """Format the size of a dataset and its row counts per domain and class, for a terminal or a log."""
    row_count = sum(map(sum, data.counts))
    table = build_row_count_table(data, max_classes=_MAX_PRINTED_CLASS_COLUMNS, max_domains=_MAX_PRINTED_DOMAIN_ROWS)
    lines = [
        f"{data.origin} (rows: {row_count:,}, domains: {len(data.domains)}, classes: {len(data.classes)})",
        table.to_text(),
    ]
    omitted_count = len(data.domains) - _MAX_PRINTED_DOMAIN_ROWS
    if omitted_count > 0:
        lines.append(f"... and {omitted_count} more domains")
    return "\n".join(lines)


def build_ranking_table(profile: Profile) -> Table:
    """Tabulate each model's rank, roles, score, shift and cost."""
    metric_name = get_metric_name(profile.provenance.get("metric", "accuracy"))
    header = ["#", "model", "role", metric_name, "rows", *_SHIFT_COLUMNS, "ZooD", "GFLOPs", "rows/s", "MB", "licence"]
    rows = [_format_model_row(model) for model in profile.models]
    return Table(header, rows).drop_empty_columns()


def _format_model_row(model: ModelProfile) -> list[str]:
    """Format one row of the ranking table."""
    zood_score = model.zood.score if model.zood else None
    has_no_metadata = model.licence == "unknown" and model.gflops is None
    return [
        str(model.rank),
        model.name,
        ", ".join(model.roles),
        f"{model.score:.1%}",
        f"{model.rows:,}",
        *_format_shift_cells(model.shift),
        format_optional(zood_score, ".2f"),
        format_optional(model.gflops, ".3g"),
        format_optional(model.rows_per_second, ",.0f"),
        format_optional(model.megabytes, ",.0f"),
        "" if has_no_metadata else model.licence,
    ]


def _format_shift_cells(shift: Shift | None) -> list[str]:
    """Format one cell for each of `_SHIFT_COLUMNS`."""
    if shift is None:
        return [""] * len(_SHIFT_COLUMNS)
    diversity_low, diversity_high = shift.diversity_interval
    excess_cell = ""
    if shift.excess_correlation_interval:
        excess_low, excess_high = shift.excess_correlation_interval
        excess_cell = f"{shift.excess_correlation_shift:z.2f} ({excess_low:z.2f} to {excess_high:z.2f})"
    return [
        f"{shift.diversity_shift:.2f} ({diversity_low:.2f} to {diversity_high:.2f})",
        excess_cell,
        format_optional(shift.correlation_p_value, ".3f"),
        f"{shift.correlation_shift:.2f}",
        f"{shift.overlap:.0%}",
    ]


def build_domain_pair_table(shift: Shift) -> Table:
    """Tabulate the shift between each pair of domains."""
    header = ["domain", "against", "diversity", "excess correlation", "correlation", "overlap", "label shift"]
    rows = [
        [
            pair.first,
            pair.second,
            f"{pair.diversity_shift:.2f}",
            format_optional(pair.excess_correlation_shift, "z.2f"),
            f"{pair.correlation_shift:.2f}",
            f"{pair.overlap:.0%}",
            f"{pair.label_shift:.2f}",
        ]
        for pair in shift.pairs
    ]
    return Table(header, rows).drop_empty_columns()


def build_candidate_table(results: FitResults) -> Table:
    """Tabulate each candidate head's validation score and its gain over plain ERM."""
    header = ["head", "", f"held-out {get_metric_name(results.metric)}", "points over plain ERM (95%)"]
    rows = [
        [
            candidate.description,
            "chosen" if candidate.chosen else "",
            f"{candidate.score:.1%}",
            format_gain(candidate.gain),
        ]
        for candidate in results.tried
    ]
    return Table(header, rows)


def build_domain_accuracy_table(scores: Scores) -> Table:
    """Tabulate the accuracy in each domain, in ascending order."""
    domains = sorted(scores.domains, key=scores.domains.__getitem__)
    rows = [[domain, f"{scores.domains[domain]:.1%}"] for domain in domains]
    return Table(["domain", "accuracy"], rows)


def build_mistake_table(scores: Scores) -> Table:
    """Tabulate the largest off-diagonal entries of the confusion matrix."""
    rows = [
        [true_class, predicted_class, f"{row_count:,}"]
        for true_class, predicted_class, row_count in scores.misclassifications[:_MAX_MISTAKE_ROWS]
    ]
    return Table(["true class", "predicted as", "rows"], rows)


def build_recall_table(scores: Scores, scores_before: Scores | None = None, max_rows: int = _MAX_CLASS_ROWS) -> Table:
    """Tabulate each class's recall in ascending order, next to its recall before adaptation if that is given."""
    recall = scores.recall
    recall_before = scores_before.recall if scores_before else {}
    class_sizes = scores.class_counts
    class_names = sorted(recall, key=recall.__getitem__)[:max_rows]
    rows = [
        [name, f"{class_sizes[name]:,}", format_optional(recall_before.get(name), ".0%"), f"{recall[name]:.0%}"]
        for name in class_names
    ]
    return Table(["class", "rows", "before adapting", "recall"], rows).drop_empty_columns()


def build_coverage_table(scores: Scores) -> Table:
    """Tabulate the accuracy of selective prediction at each coverage."""
    rows = [[f"{coverage:.0%}", f"{accuracy:.1%}"] for coverage, accuracy in scores.answered]
    return Table(["share answered", "accuracy"], rows)


def build_learning_curve_table(learning_curve: Sequence[LearningCurvePoint]) -> Table:
    """Tabulate the score before and after adaptation for each label count."""
    rows = [[str(point.labels), f"{point.before:.1%}", f"{point.after:.1%}"] for point in learning_curve]
    return Table(["labels", "without them", "with them"], rows)


def build_class_fraction_table(
    fractions: Mapping[str, float],
    reference_fractions: Mapping[str, float],
    reference_title: str = "",
    max_rows: int = _MAX_CLASS_ROWS,
) -> Table:
    """Tabulate the fraction of rows predicted as each class, in descending distance from `reference_fractions`."""
    distances = {name: abs(fraction - reference_fractions.get(name, 0)) for name, fraction in fractions.items()}
    class_names = sorted(distances, key=distances.__getitem__, reverse=True)[:max_rows]
    rows = [
        [name, f"{fractions[name]:.1%}", format_optional(reference_fractions.get(name), ".1%")] for name in class_names
    ]
    return Table(["class", "predicted", reference_title], rows).drop_empty_columns()


def build_method_table(benchmark: Benchmark) -> Table:
    """Tabulate each method's accuracy in percent on every held-out domain, next to the published result."""
    domains = list(benchmark.results[0].domains)
    header = ["method", "head", *domains, "mean", "plain ERM", "gain (95%)", "our encoder", "published", "its encoder"]
    rows = [_format_method_row(result, domains, has_errors=benchmark.trials > 1) for result in benchmark.results]
    return Table(header, rows).drop_empty_columns()


def _format_method_row(result: MethodResult, domains: Sequence[str], has_errors: bool) -> list[str]:
    """Format one row of the method table. With `has_errors`, each accuracy is followed by its standard error."""

    def format_accuracy(accuracy: float, standard_error: float) -> str:
        return f"{100 * accuracy:.1f} ± {100 * standard_error:.1f}" if has_errors else f"{100 * accuracy:.1f}"

    return [
        result.method,
        result.head,
        *(format_accuracy(result.domains[domain], result.domain_errors[domain]) for domain in domains),
        format_accuracy(result.accuracy, result.error),
        f"{100 * result.erm:.1f}",
        format_gain(result.gain) if result.gain else "",
        result.main,
        "" if result.published is None else f"{100 * result.published:.1f}",
        result.published_encoder or "",
    ]


def build_role_table(benchmark: Benchmark) -> Table:
    """Tabulate how many trials chose each assignment of models to roles, for each held-out domain."""
    trial_counts = Counter(
        (fold.held_out, fold.main, fold.diversity or "", fold.correlation or "") for fold in benchmark.roles
    )
    rows = [[*assignment, str(trial_count)] for assignment, trial_count in sorted(trial_counts.items())]
    return Table(["held out", "main", "diversity auxiliary", "correlation auxiliary", "trials"], rows)


def build_logit_shift_table(benchmark: Benchmark) -> Table:
    """Tabulate the diversity and correlation shift of each method's logits."""
    rows = [
        [result.method, *(f"{shift:.3f}" for shift in result.logit_shift)]
        for result in benchmark.results
        if result.logit_shift
    ]
    return Table(["method", "diversity shift", "correlation shift"], rows)


def build_benchmark_tables(benchmark: Benchmark) -> dict[str, Table]:
    """Build the non-empty tables of a benchmark, keyed by title."""
    tables = {
        "Accuracy on held-out domains (%)": build_method_table(benchmark),
        "Roles in each fold": build_role_table(benchmark),
        "Shift of each trained head's logits": build_logit_shift_table(benchmark),
    }
    return {title: table for title, table in tables.items() if table.rows}
