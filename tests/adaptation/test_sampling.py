"""The stratified sample that `pick` draws."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from shiftzoo.adaptation.sampling import draw_stratified_sample


@given(row_count=st.integers(1, 60), count=st.integers(1, 70), is_constant=st.booleans())
def test_sample_has_distinct_rows_up_to_row_count(row_count, count, is_constant):
    features = torch.randn(row_count, 4, generator=torch.Generator().manual_seed(row_count))
    if is_constant:
        features.zero_()
    indices = draw_stratified_sample(features, logits=features[:, :2], count=count, seed=0)
    assert len(set(indices)) == min(row_count, count)


def test_sample_is_proportional_by_cluster_with_equal_inclusion_probabilities(rng):
    cluster_ids = np.repeat([0, 1, 2], [40, 20, 20])
    features = torch.tensor(10 * cluster_ids[:, None] + rng.normal(size=(80, 3)))
    logits = features * torch.tensor([1, 0, -1])
    draws = np.array([draw_stratified_sample(features, logits, count=8, seed=seed) for seed in range(300)])
    assert {tuple(np.bincount(cluster_ids[indices])) for indices in draws} == {(4, 2, 2)}
    inclusion_counts = np.bincount(draws.ravel(), minlength=80)
    binomial_std = np.sqrt(300 * 0.1 * 0.9)
    assert inclusion_counts.std() < 1.3 * binomial_std
