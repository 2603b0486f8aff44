import numpy as np

from shiftzoo.features.store import StoredFeatures
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU


def test_stored_features_keep_the_named_models_in_order():
    matrices = {name: np.zeros((4, 2)) for name in "abc"}
    inputs = read_dataset(matrices, [0, 1, 0, 1], [0, 0, 1, 1]).inputs
    assert list(StoredFeatures(inputs, CPU).models) == ["a", "b", "c"]
    assert list(StoredFeatures(inputs, CPU, names=["c", "a"]).models) == ["c", "a"]
