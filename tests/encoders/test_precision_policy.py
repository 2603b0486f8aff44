import pytest
import torch

from shiftzoo.encoders.precision import (
    ExtractionWorkload,
    FineTuningWorkload,
    PredictionWorkload,
    ResolvedPrecision,
    match_fitted_precision,
    resolve_precision,
)


@pytest.mark.parametrize(
    ("requested", "device", "workload", "torch_precision", "prefers_int8"),
    [
        ("float32", "cuda", ExtractionWorkload(), "float32", False),
        ("float32", "cuda", FineTuningWorkload(), "float32", False),
        ("bfloat16", "cpu", PredictionWorkload("int8"), "bfloat16", False),
        ("auto", "cpu", FineTuningWorkload(), "bfloat16", False),
        ("int8", "cuda", FineTuningWorkload(), "bfloat16", False),
        ("int8", "cpu", ExtractionWorkload(1, 1), "bfloat16", True),
        ("int8", "cpu", PredictionWorkload("float32"), "bfloat16", True),
        ("auto", "cuda", ExtractionWorkload(1, 1), "bfloat16", False),
        ("auto", "cuda", PredictionWorkload("int8"), "bfloat16", False),
        ("auto", "cpu", PredictionWorkload("bfloat16"), "float32", False),
        ("auto", "cpu", PredictionWorkload("int8"), "float32", True),
        ("auto", "cpu", ExtractionWorkload(199, 1), "float32", False),
        ("auto", "cpu", ExtractionWorkload(200, 1), "bfloat16", False),
        ("auto", "cpu", ExtractionWorkload(499, 100), "bfloat16", False),
        ("auto", "cpu", ExtractionWorkload(1999, 1), "bfloat16", False),
        ("auto", "cpu", ExtractionWorkload(500, 4), "bfloat16", True),
    ],
)
def test_policy_matches_its_table(requested, device, workload, torch_precision, prefers_int8):
    resolved = resolve_precision(requested, torch.device(device), workload, native="bfloat16")
    assert resolved == ResolvedPrecision(torch_precision, prefers_int8)


def test_test_rows_are_encoded_at_the_fitted_precision():
    assert match_fitted_precision(["bfloat16", "float32"], "cuda") == ("cuda", "bfloat16")
    assert match_fitted_precision(["bfloat16", "int8"], "cuda") == ("cpu", "auto")
