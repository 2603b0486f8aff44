"""The diversity shift and the correlation shift on synthetic features."""

import numpy as np
import pytest
from helpers import make_shift_dataset
from hypothesis import given
from hypothesis import strategies as st

import shiftzoo


@pytest.mark.parametrize("seed", range(3))
def test_each_kind_of_shift_increases_only_its_score(seed):
    unshifted = shiftzoo.feature_shift(*make_shift_dataset("none", seed))
    assert unshifted.diversity_shift < 0.03
    assert unshifted.correlation_shift < 0.06
    assert unshifted.correlation_shift == pytest.approx(unshifted.correlation_floor, abs=0.05)

    diversity_shifted = shiftzoo.feature_shift(*make_shift_dataset("diversity", seed))
    assert diversity_shifted.diversity_shift > 0.5
    assert diversity_shifted.correlation_shift < 0.1
    assert diversity_shifted.diversity_floor < 0.03

    correlation_shifted = shiftzoo.feature_shift(*make_shift_dataset("correlation", seed))
    assert correlation_shifted.diversity_shift < 0.03
    assert correlation_shifted.correlation_shift > 0.8


@given(
    seed=st.integers(0, 99),
    scale=st.sampled_from([1e-4, 1.0, 1e4]),
    shift_kind=st.sampled_from(["diversity", "correlation"]),
)
def test_scores_are_invariant_to_row_order_class_names_and_scale(seed, scale, shift_kind):
    x, y, domains = make_shift_dataset(shift_kind, rows_per_domain=400)
    order = np.random.default_rng(seed).permutation(len(y))
    renamed_labels = np.array(["z", "a"])[y]
    expected = shiftzoo.feature_shift(x, y, domains)
    actual = shiftzoo.feature_shift(scale * x[order], renamed_labels[order], domains[order])
    assert actual.diversity_shift == pytest.approx(expected.diversity_shift, abs=0.06)
    assert actual.correlation_shift == pytest.approx(expected.correlation_shift, abs=0.06)


@given(
    seed=st.integers(0, 999),
    rows_per_domain=st.integers(20, 50),
    feature_count=st.integers(1, 70),
    class_count=st.integers(2, 12),
    scale=st.sampled_from([0, 1, 1e4]),
)
def test_scores_are_between_zero_and_one(seed, rows_per_domain, feature_count, class_count, scale):
    rng = np.random.default_rng(seed)
    row_count = 2 * rows_per_domain
    x = scale * rng.standard_cauchy((row_count, feature_count)) + rng.integers(2)
    y = rng.permutation(row_count) % class_count
    shift = shiftzoo.feature_shift(x, y, np.arange(row_count) % 2)
    scores = [shift.diversity_shift, shift.correlation_shift, shift.overlap, shift.label_shift]
    assert all(0 <= value <= 1 for value in (*scores, *shift.diversity_interval, *shift.correlation_interval))
