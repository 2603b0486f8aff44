"""Folds partition the rows without splitting a unit."""

import numpy as np
import pandas as pd
from helpers import make_shifted_features
from hypothesis import given
from hypothesis import strategies as st

import shiftzoo
from shiftzoo.data.folds import assign_groups, build_leave_one_group_out_folds, prepare_training_set
from shiftzoo.pipeline.domainbed import select_out_split
from shiftzoo.readers.dispatch import read_dataset


def test_no_partition_splits_a_unit(tmp_path):
    directory = make_shifted_features().write_directory(tmp_path / "data")
    table = pd.read_csv(directory / "samples.csv")
    table["unit"] = (np.arange(240) + 2) // 4
    table.to_csv(directory / "samples.csv", index=False)

    single_domain_groups = assign_groups(read_dataset(directory, one_domain=True), seed=0).groups
    is_in_out_split = np.isin(range(240), select_out_split(read_dataset(directory), 0))
    for partition in (single_domain_groups, is_in_out_split):
        assert pd.Series(partition).groupby(table.unit).nunique().max() == 1

    # Two units of four rows span two domains each, so none of their rows may be used for validation.
    assert shiftzoo.fit(directory).results.validation.rows == 240 - 8
    assert shiftzoo.fit(directory, test_domain="c").results.test.copies_dropped == 2


@given(seed=st.integers(0, 999), domain_count=st.integers(1, 9), unit_size=st.integers(1, 4))
def test_folds_partition_input_row_ids_without_splitting_units(seed, domain_count, unit_size):
    rng = np.random.default_rng(seed)
    units = np.arange(200) // unit_size
    labels = rng.integers(3, size=200)
    domains = units % domain_count
    dataset = read_dataset(pd.DataFrame({"text": "a", "label": labels, "domain": domains, "unit": units}))
    subset = dataset.filter_rows(rng.random(200) < 0.7)

    folds = build_leave_one_group_out_folds(prepare_training_set(subset, seed))

    expected_row_ids = subset.row_ids.tolist()
    assert sorted(np.concatenate([fold.validation_row_ids for fold in folds])) == expected_row_ids
    for fold in folds:
        assert sorted([*fold.train_row_ids, *fold.validation_row_ids]) == expected_row_ids
        assert set(units[fold.train_row_ids]).isdisjoint(units[fold.validation_row_ids])
        if domain_count > 1:
            assert set(domains[fold.train_row_ids]).isdisjoint(domains[fold.validation_row_ids])
