"""Metrics against values that were computed by hand."""

import numpy as np
import pytest

from shiftzoo.metrics.scores import compute_calibration_error, score_predictions
from shiftzoo.readers import read_dataset

CONFIDENCE = np.array([0.9, 0.9, 0.9, 0.5])


def test_accuracies_match_manual_computation():
    dataset = read_dataset(np.zeros((4, 1)), list("aaab"), list("xxyy"))
    scores = score_predictions(dataset, predictions=np.array([1, 1, 0, 0]), confidence=CONFIDENCE, classes=["b", "a"])
    assert scores.accuracy == 0.75
    assert scores.domains == {"x": 1, "y": 0.5}
    assert scores.worst_domain == "y"
    assert scores.balanced_accuracy == pytest.approx((2 / 3 + 1) / 2)


def test_calibration_error_matches_manual_computation():
    is_correct = np.array([1, 1, 0, 1])
    assert compute_calibration_error(CONFIDENCE, is_correct) == pytest.approx((0.7 + 0.5) / 4)
