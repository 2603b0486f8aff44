"""DomainBed's splits, and the detection of its standard datasets."""

import numpy as np
import pytest

from shiftzoo.pipeline.benchmark_results import STANDARD_DATASETS, find_published_accuracy, find_standard_dataset
from shiftzoo.pipeline.domainbed import select_out_split
from shiftzoo.readers.dispatch import read_dataset

PACS_ROW_COUNTS = {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929}


def test_splits_match_domainbed_seeds():
    domains = np.repeat(list(PACS_ROW_COUNTS), list(PACS_ROW_COUNTS.values()))
    dataset = read_dataset(np.zeros((9991, 1)), np.arange(9991) % 7, domains)
    is_out = np.isin(dataset.row_ids, select_out_split(dataset, 0))
    assert (~is_out).sum() == 7995
    for domain, seed in (("art_painting", 894182419), ("cartoon", 1514274641)):
        indices = list(range(PACS_ROW_COUNTS[domain]))
        np.random.RandomState(seed).shuffle(indices)
        expected = sorted(indices[: int(0.2 * len(indices))])
        assert np.flatnonzero(is_out[domains == domain]).tolist() == expected
    assert not is_out[select_out_split(dataset, 1)].all()


@pytest.mark.parametrize("standard_dataset", STANDARD_DATASETS, ids=lambda dataset: dataset.name)
def test_standard_dataset_is_found_by_domain_names_and_class_count(standard_dataset):
    indices = np.arange(700)
    features = indices[:, None]
    domains = np.array(standard_dataset.domains)[indices % len(standard_dataset.domains)]
    matching_data = read_dataset(features, indices % standard_dataset.class_count, domains)
    three_class_data = read_dataset(features, indices % 3, domains)
    assert find_standard_dataset(matching_data) is standard_dataset
    assert find_standard_dataset(three_class_data) is None
    both_accuracy, _ = find_published_accuracy(standard_dataset, "both")
    erm_accuracy, _ = find_published_accuracy(standard_dataset, "erm")
    assert both_accuracy > erm_accuracy
