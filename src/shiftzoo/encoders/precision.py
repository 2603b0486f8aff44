"""The policy that selects the numeric precision at which an encoder runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shiftzoo.runtime.device import CPU, get_native_precision
from shiftzoo.runtime.errors import ShiftzooError, require_option

PRECISIONS = ("auto", "int8", "bfloat16", "float32")

# Conversion to int8 takes a few seconds, and more for a large model. A smaller extraction does not amortize it.
_INT8_MIN_ROW_COUNT = 500
_INT8_MIN_GFLOPS = 2000
# A smaller extraction takes about a second in float32, which is the precision at which its run predicts.
_BFLOAT16_MIN_GFLOPS = 200


@dataclass(frozen=True)
class ExtractionWorkload:
    """The extraction of training features. By default, its size exceeds every threshold."""

    row_count: float = math.inf
    gflops_per_row: float = math.inf


@dataclass(frozen=True)
class PredictionWorkload:
    """Prediction with a head that was trained on features of `fitted_precision`."""

    fitted_precision: str = "float32"


@dataclass(frozen=True)
class FineTuningWorkload:
    """The training of an encoder's weights."""


Workload = ExtractionWorkload | PredictionWorkload | FineTuningWorkload


@dataclass(frozen=True)
class ResolvedPrecision:
    """The result of `resolve_precision`."""

    torch_precision: str  # "bfloat16" or "float32", for whatever PyTorch runs
    prefers_int8: bool = False  # whether to run an image encoder in int8 instead, if it can be converted


def resolve_precision(
    requested: str, device: torch.device, workload: Workload, native: str | None = None
) -> ResolvedPrecision:
    """Select the precision for `workload`. The first row that matches applies.

    | `requested`       | `device` | `workload`  | `torch_precision`         | `prefers_int8`                 |
    |-------------------|----------|-------------|---------------------------|--------------------------------|
    | bfloat16, float32 | any      | any         | `requested`               | no                             |
    | auto, int8        | any      | fine-tuning | `native`                  | no                             |
    | int8              | CPU      | any         | `native`                  | yes                            |
    | auto              | GPU      | any         | `native`                  | no                             |
    | auto              | CPU      | prediction  | float32                   | if `fitted_precision` is int8  |
    | auto              | CPU      | extraction  | `native` from 200 GFLOPs, | from 500 rows and 2,000 GFLOPs |
    |                   |          |             | float32 below             |                                |

    GFLOPs are totals over all rows. A text encoder, or one whose conversion fails, runs at `torch_precision` even if
    `prefers_int8` is set. `select_encoder_device` moves an int8 request to the CPU, and `match_fitted_precision` gives
    the request with which `fit` scores its test rows.

    Args:
        requested: The user's choice among `PRECISIONS`.
        device: The device that runs the encoder.
        workload: What the encoder is used for.
        native: The fastest floating-point precision of `device`. Pass it if `device` is on another machine.
    """
    if requested in ("bfloat16", "float32"):
        return ResolvedPrecision(requested)
    native = native or get_native_precision(device)
    if isinstance(workload, FineTuningWorkload):
        return ResolvedPrecision(native)
    if requested == "int8":
        return ResolvedPrecision(native, prefers_int8=True)
    if device != CPU:
        return ResolvedPrecision(native)
    if isinstance(workload, PredictionWorkload):
        # bfloat16 would give other labels on another CPU.
        return ResolvedPrecision("float32", prefers_int8=workload.fitted_precision == "int8")
    total_gflops = workload.row_count * workload.gflops_per_row
    return ResolvedPrecision(
        native if total_gflops >= _BFLOAT16_MIN_GFLOPS else "float32",
        prefers_int8=workload.row_count >= _INT8_MIN_ROW_COUNT and total_gflops >= _INT8_MIN_GFLOPS,
    )


def require_precision(precision: str, device: str) -> None:
    """Raise unless `precision` is one of `PRECISIONS` and can run on the device named `device`."""
    require_option("precision", precision, PRECISIONS)
    if precision == "int8" and device not in ("auto", "cpu"):
        raise ShiftzooError(f"`precision='int8'` runs only on a CPU. Omit `precision=` or `device={device!r}`.")


def select_encoder_device(precision: str, device: str) -> str:
    """Return the name of the device on which to extract features, given the requested `precision` and `device`."""
    require_precision(precision, device)
    return "cpu" if precision == "int8" else device


def match_fitted_precision(fitted_precisions: Sequence[str], device: str) -> tuple[str, str]:
    """Return the device name and the precision to request so that prediction matches the training features.

    `fitted_precisions` has one entry for each model. If any is int8, "auto" on the CPU runs just those in int8.
    """
    if "int8" in fitted_precisions:
        return "cpu", "auto"
    return device, fitted_precisions[0]
