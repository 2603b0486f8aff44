"""The report's figures. They use matplotlib's object-oriented API, and so leave pyplot's global state unchanged."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, PercentFormatter

from shiftzoo.metrics.scores import Gain, Scores
from shiftzoo.ranking.profiles import ModelProfile
from shiftzoo.runtime.progress import escape_unprintable

type PlotFunction = Callable[[Axes], None]

# Maps each attribute of `ModelProfile` by which `plot_shift` can group models to its display name.
GROUP_TITLES = {"architecture": "architecture", "algorithm": "pretraining algorithm", "pretraining": "pretraining data"}

_RC_PARAMS = {
    # User-supplied names may contain dollar signs and backslashes.
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "shiftzoo",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BLUE = "#0b62a4"
_GRAY = "#8a939b"
_GROUP_COLOR_COUNT = 10  # matplotlib's default cycle, C0 to C9
_GROUP_MARKERS = "osD^"

# With more models than this, each point is annotated with the model's rank in place of its name.
MAX_NAMED_MODELS = 10
# The largest confusion matrices that are drawn, that have class names on the axes, and that have counts in the cells.
_MAX_MATRIX_CLASSES = 100
_MAX_CLASSES_WITH_NAMES = 25
_MAX_CLASSES_WITH_COUNTS = 12


class _RoleStyle(NamedTuple):
    """The legend label and the marker of the models that have a role."""

    label: str
    color: str
    marker: str
    size: int


_ROLE_STYLES = {
    "main": _RoleStyle("main model", _BLUE, "*", 260),
    "diversity": _RoleStyle("diversity auxiliary", "#d9730d", "^", 130),
    "correlation": _RoleStyle("correlation auxiliary", "#7b3fa0", "v", 130),
}


def save_figure(plot: PlotFunction, path: Path) -> bytes:
    """Call `plot` on a new figure, save it at `path` with the suffixes .svg and .pdf, and return the SVG."""
    path.parent.mkdir(exist_ok=True)
    svg_buffer = io.BytesIO()
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser renders the SVG's text with its own fonts, so a glyph that matplotlib lacks is harmless.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(5.6, 4), layout="constrained")
        plot(figure.subplots())
        figure.savefig(svg_buffer, format="svg", metadata={"Date": None})
        figure.set_layout_engine("none")  # the PDF reuses the SVG's layout
        figure.savefig(path.with_suffix(".pdf"), metadata={"CreationDate": None})
    svg = svg_buffer.getvalue()
    path.with_suffix(".svg").write_bytes(svg)
    return svg


def plot_shift(axes: Axes, models: Sequence[ModelProfile], group_attribute: str | None = None) -> None:
    """Plot each model's correlation shift against its diversity shift, with confidence intervals.

    The points are colored by `group_attribute`, a key of `GROUP_TITLES`, or by role if that is None.
    """
    # A model that successive halving eliminated early may have had too few rows to estimate the excess shift.
    models_with_excess = [model for model in models if model.shift and model.shift.excess_correlation_interval]
    plotted_models = models_with_excess or [model for model in models if model.shift]
    shifts = [model.shift for model in plotted_models if model.shift]

    # The columns of `x` and `y` are the estimate, the lower bound and the upper bound.
    x = np.array([(shift.diversity_shift, *shift.diversity_interval) for shift in shifts])
    if models_with_excess:
        y_label = "Excess correlation shift"
        y = np.array([(shift.excess_correlation_shift, *(shift.excess_correlation_interval or ())) for shift in shifts])
    else:
        y_label = "Correlation shift"
        y = np.array([(shift.correlation_shift, *shift.correlation_interval) for shift in shifts])

    x_errors = abs(x[:, 1:] - x[:, :1]).T
    y_errors = abs(y[:, 1:] - y[:, :1]).T
    axes.errorbar(x[:, 0], y[:, 0], yerr=y_errors, xerr=x_errors, fmt="none", ecolor=_GRAY, elinewidth=0.8, zorder=0)
    axes.axhline(0, color=_GRAY, linewidth=0.6, linestyle=":")
    axes.set(xlabel="Diversity shift", xlim=(0, max(0.1, 1.05 * x.max())))
    axes.set(ylabel=y_label, ylim=(min(0, 1.1 * y.min()), max(0.1, 1.1 * y.max())))
    points = np.stack([x[:, 0], y[:, 0]], axis=1)
    _plot_models(axes, plotted_models, points, group_attribute)


def plot_cost(axes: Axes, models: Sequence[ModelProfile], metric_name: str) -> None:
    """Plot each model's validation score against its GFLOPs, or against its feature width if any cost is unknown."""
    has_gflops = all(model.gflops for model in models)
    points = np.array([(model.gflops if has_gflops else model.width, model.score) for model in models])
    axes.set(xscale="log", ylabel=f"Held-out {metric_name}")
    _plot_models(axes, models, points)
    axes.set_xlabel("GFLOPs per input" if has_gflops else "Feature width (the encoders' cost is unknown)")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_models(
    axes: Axes, models: Sequence[ModelProfile], points: np.ndarray, group_attribute: str | None = None
) -> None:
    """Draw an annotated scatter plot with a legend. `points` has shape (model_count, 2)."""
    if group_attribute:
        groups = [getattr(model, group_attribute) for model in models]
        handles = _plot_points_by_group(axes, groups, points)
    else:
        handles = _plot_points_by_role(axes, models, points)
    axes.margins(0.12)
    if len(models) <= MAX_NAMED_MODELS:
        _add_name_annotations(axes, models, points)
    else:
        for model, point in zip(models, points, strict=True):
            axes.annotate(str(model.rank), point, xytext=(3, 3), textcoords="offset points", fontsize=8, ha="left")
    axes.figure.legend(
        list(handles.values()),
        list(handles),
        loc="outside upper center",
        ncols=3,
        frameon=False,
        fontsize=8,
        markerscale=0.7,
    )


def _plot_points_by_group(axes: Axes, groups: Sequence[str], points: np.ndarray) -> dict[str, PathCollection]:
    """Draw the `points` of each of `groups` in a distinct style, and return the legend handles by label."""
    handles = {}
    for group_index, group in enumerate(sorted(set(groups))):
        marker_index, color_index = divmod(group_index, _GROUP_COLOR_COUNT)
        marker = _GROUP_MARKERS[marker_index % len(_GROUP_MARKERS)]
        x, y = points[[point_group == group for point_group in groups]].T
        handles[_truncate_label(group, max_length=32)] = axes.scatter(x, y, color=f"C{color_index}", marker=marker)
    return handles


def _plot_points_by_role(axes: Axes, models: Sequence[ModelProfile], points: np.ndarray) -> dict[str, PathCollection]:
    """Draw all `points` in gray, highlight the models that have a role, and return the legend handles by label."""
    axes.scatter(points[:, 0], points[:, 1], color=_GRAY, s=22)
    handles = {}
    for role, style in _ROLE_STYLES.items():
        has_role = [role in model.roles for model in models]
        if any(has_role):
            x, y = points[has_role].T
            handles[style.label] = axes.scatter(
                x, y, color=style.color, marker=style.marker, s=style.size, alpha=0.85, linewidths=0
            )
    return handles


def _add_name_annotations(axes: Axes, models: Sequence[ModelProfile], points: np.ndarray) -> None:
    """Write each model's name next to its point: on the left for points in the rightmost fifth of the axes."""
    x_min, x_max = axes.get_xlim()
    x_threshold = x_min**0.2 * x_max**0.8 if axes.get_xscale() == "log" else 0.2 * x_min + 0.8 * x_max
    for model, point in zip(models, points, strict=True):
        is_near_right_edge = point[0] > x_threshold
        x_offset = -6 if is_near_right_edge else 6
        # Models of adjacent rank tend to be close together, so their names alternate above and below the points.
        y_offset = 4 if model.rank % 2 else -10
        base_name = model.name.rpartition("/")[2]
        axes.annotate(
            _truncate_label(base_name, max_length=26),
            point,
            xytext=(x_offset, y_offset),
            textcoords="offset points",
            fontsize=8,
            ha="right" if is_near_right_edge else "left",
        )


def plot_gains(axes: Axes, gains: Mapping[str, Gain]) -> None:
    """Plot each named gain over plain ERM with its interval, in gray if the interval includes zero."""
    cast(Figure, axes.figure).set_figheight(1 + 0.28 * len(gains))
    axes.axvline(0, color=_GRAY, linewidth=1)
    for index, gain in enumerate(gains.values()):
        color = _GRAY if gain.conclusion == "no clear gain" else _BLUE
        axes.plot(100 * np.array(gain.interval), [index, index], color=color)
        axes.plot(100 * gain.value, index, "o", color=color)
    labels = [_truncate_label(name, max_length=40) for name in gains]
    axes.set_yticks(range(len(gains)), labels, fontsize=8)
    axes.set(xlabel="Points over plain ERM", ylim=(len(gains) - 0.5, -0.5))


def plot_confusion_matrix(axes: Axes, scores: Scores) -> None:
    """Plot the confusion matrix, with each row normalized by the size of its true class."""
    class_names = _select_confused_classes(scores)
    counts = _build_confusion_matrix(scores, class_names)
    class_sizes = scores.class_counts
    fractions = counts / np.array([[class_sizes[name] or 1] for name in class_names])
    axes.imshow(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
    axes.set(xlabel="Predicted", ylabel="True class")
    if len(class_names) <= _MAX_CLASSES_WITH_NAMES:
        labels = [_truncate_label(name, max_length=16) for name in class_names]
        axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", fontsize=8)
        axes.set_yticks(range(len(labels)), labels, fontsize=8)
    if len(class_names) <= _MAX_CLASSES_WITH_COUNTS:
        for row, column in np.argwhere(counts).tolist():
            color = "white" if fractions[row, column] > 0.35 else "black"
            axes.text(column, row, f"{counts[row, column]:.0f}", ha="center", va="center", fontsize=8, color=color)


def _select_confused_classes(scores: Scores) -> list[str]:
    """Select up to `_MAX_MATRIX_CLASSES` classes, preferring those of the most frequent mistakes, and sort them."""
    names_by_priority = []
    for true_class, predicted_class, _ in [*scores.misclassifications, *scores.confusion]:
        names_by_priority += [true_class, predicted_class]
    unique_names = list(dict.fromkeys(names_by_priority))
    return sorted(unique_names[:_MAX_MATRIX_CLASSES])


def _build_confusion_matrix(scores: Scores, class_names: Sequence[str]) -> np.ndarray:
    """Build the dense matrix of row counts among `class_names`, indexed by true class and then by predicted class."""
    index_by_class = {name: index for index, name in enumerate(class_names)}
    counts = np.zeros((len(class_names), len(class_names)), np.float32)
    for true_class, predicted_class, row_count in scores.confusion:
        if true_class in index_by_class and predicted_class in index_by_class:
            counts[index_by_class[true_class], index_by_class[predicted_class]] = row_count
    return counts


def _truncate_label(text: str, max_length: int) -> str:
    """Convert `text` to one printable line of at most `max_length` characters."""
    label = escape_unprintable(text).replace("\n", " ")
    return label if len(label) <= max_length else label[: max_length - 1] + "…"
