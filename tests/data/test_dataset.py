"""Subsets, samples and class order of a `Dataset`."""

import numpy as np
import pytest

import shiftzoo
from shiftzoo.readers import read_dataset


def test_fit_rejects_too_many_classes():
    with pytest.raises(shiftzoo.ShiftzooError, match="the limit is 5,000"):
        shiftzoo.fit(np.zeros((5001, 2)), labels=range(5001))


def test_subset_keeps_row_ids_and_rejects_other_rows():
    dataset = read_dataset(np.zeros((6, 1)), list("aabbcc"), list("xyxyxz"))
    subset = dataset.take(np.array([4, 1, 2])).remove_unused_categories()
    assert subset.row_ids.tolist() == [4, 1, 2]
    assert subset.domain_names == ("x", "y")
    labels = subset.take(np.array([2, 4])).labels
    assert [subset.classes[code] for code in labels] == ["b", "c"]
    for missing_row_id in (0, 5):
        with pytest.raises(LookupError):
            subset.take(np.array([missing_row_id]))
    with pytest.raises(ValueError, match="read-only"):
        subset.labels[0] = 1


def test_samples_are_nested_and_balanced_over_domains():
    dataset = read_dataset(np.zeros((900, 1)), np.arange(900) % 3, np.arange(900) < 100)
    small_sample = dataset.sample(60)
    large_sample = dataset.sample(120)
    assert set(small_sample.row_ids) < set(large_sample.row_ids)
    assert np.abs(small_sample.count_by_domain_and_class() - 10).max() <= 1


def test_held_out_class_does_not_affect_class_order():
    dataset = read_dataset(np.zeros((3, 1)), ["10", "9", "unseen"], list("aab"))
    subset = dataset.filter_rows(dataset.domains == 0).remove_unused_categories()
    assert subset.classes == ("9", "10")
    assert subset.labels.tolist() == [1, 0]
