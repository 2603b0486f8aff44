import numpy as np
import torch

from shiftzoo.heads.closed_form import select_features
from shiftzoo.stats.regression import Moments


def test_feature_selection_recovers_informative_features(rng):
    y = np.arange(600) % 3
    x = rng.normal(size=(600, 60))
    informative_indices = [4, 17, 33]
    x[:, informative_indices] += 2 * np.eye(3)[y]
    moments = Moments.from_features(torch.tensor(x).float(), torch.tensor(y), 3)
    selected_indices = select_features(moments).nonzero()[:, 0].tolist()
    assert set(informative_indices) <= set(selected_indices)
    assert len(selected_indices) <= 5
