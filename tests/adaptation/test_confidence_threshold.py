"""Accuracy intervals and the confidence threshold, against exact binomial tests and simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from shiftzoo.adaptation.evaluation import compute_min_label_count, fit_confidence_threshold
from shiftzoo.stats.uncertainty import compute_accuracy_interval


@given(row_count=st.integers(1, 200), accuracy=st.floats(0, 1))
def test_interval_of_independent_rows_is_clopper_pearson(row_count, accuracy):
    is_correct = np.arange(row_count) < accuracy * row_count
    expected = binomtest(int(is_correct.sum()), row_count).proportion_ci(0.9)
    actual = compute_accuracy_interval(is_correct, np.ones(row_count), np.arange(row_count))
    assert actual == pytest.approx(tuple(expected), abs=1e-6)


def test_interval_counts_perfectly_correlated_unit_once():
    unit_ids = np.arange(100) // 10
    expected = binomtest(7, 10).proportion_ci(0.9)
    assert compute_accuracy_interval(unit_ids < 7, np.ones(100), unit_ids) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("row_count", [40, 100, 300])
def test_threshold_has_type_1_error_rate_of_at_most_10_percent(row_count, rng):
    """At every threshold, the true accuracy is just under the target."""
    has_threshold = []
    for _ in range(600):
        confidence = 1 - rng.random(row_count) / 5
        is_correct = rng.random(row_count) < 0.899
        has_threshold.append(fit_confidence_threshold(0.9, confidence, is_correct).threshold is not None)
    assert np.mean(has_threshold) <= 0.12


def test_accepted_rows_reach_target_in_90_percent_of_draws(rng):
    """The confidence is uniform and calibrated, so the accuracy above a threshold t is (1 + t) / 2."""
    confidence_draws = 1 - rng.random((200, 300)) / 2
    selections = [
        fit_confidence_threshold(0.85, confidence, is_correct=rng.random(300) < confidence)
        for confidence in confidence_draws
    ]
    thresholds = np.array([selection.threshold for selection in selections if selection.threshold is not None])
    assert len(thresholds) > 180
    assert np.mean((1 + thresholds) / 2 >= 0.85) > 0.9
    assert np.median(thresholds) < 0.82


@given(row_count=st.integers(1, 150), target_accuracy=st.sampled_from([0.5, 0.8, 0.95]), seed=st.integers(0, 99))
def test_accepted_rows_pass_exact_binomial_test(row_count, target_accuracy, seed):
    rng = np.random.default_rng(seed)
    confidence = (1 - rng.random(row_count) ** 3 / 2).round(2)
    is_correct = rng.random(row_count) < confidence
    threshold = fit_confidence_threshold(target_accuracy, confidence, is_correct).threshold
    if threshold is not None:
        is_accepted = confidence >= threshold
        result = binomtest(int(is_correct[is_accepted].sum()), int(is_accepted.sum()), target_accuracy, "greater")
        assert result.pvalue <= 0.1 + 1e-9


def test_outcome_names_reason_for_missing_threshold(rng):
    min_count = compute_min_label_count(0.9)
    confidence = rng.random(min_count)
    at_min_count = fit_confidence_threshold(0.9, confidence, is_correct=np.ones(min_count, bool))
    assert at_min_count.threshold == confidence.min()
    below_min_count = fit_confidence_threshold(0.9, rng.random(min_count - 1), is_correct=np.ones(min_count - 1, bool))
    assert below_min_count.outcome == "too few labels"
    half_correct = fit_confidence_threshold(0.9, rng.random(200), is_correct=np.arange(200) % 2 == 0)
    assert half_correct.outcome == "out of reach"


def test_threshold_does_not_separate_equal_confidences():
    assert fit_confidence_threshold(0.9, confidence=np.ones(60), is_correct=np.arange(60) < 40).threshold is None
