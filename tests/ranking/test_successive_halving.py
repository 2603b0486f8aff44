"""The ranking that successive halving finds, and the number of rows that it extracts."""

import numpy as np
from helpers import CountingFeatureStore, make_shifted_features

from shiftzoo.data.folds import prepare_training_set
from shiftzoo.encoders.catalogue import ModelSpec
from shiftzoo.features.records import ModelRecord
from shiftzoo.ranking.profiles import rank_zoo
from shiftzoo.ranking.roles import assign_roles, select_shift_sample
from shiftzoo.ranking.successive_halving import run_successive_halving
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU


def make_dataset_and_store(data, costs):
    """Build a training set and a store that counts extracted rows. `costs` gives GFLOPs by model name."""
    dataset = prepare_training_set(read_dataset(data.features, data.labels, data.domains), seed=0)
    records = {name: ModelRecord(ModelSpec(name, gflops=cost), 24) for name, cost in costs.items()}
    return dataset, CountingFeatureStore(dataset.inputs, CPU, records)


def rank_models(data, costs=None, race=True):
    """Return the results of successive halving, and the number of rows extracted for each model."""
    dataset, store = make_dataset_and_store(data, costs or {})
    results = run_successive_halving(dataset, store, "accuracy", list(data.features), race=race)
    return results, store.extracted_row_counts


def test_halving_eliminates_weak_model_and_matches_full_ranking():
    data = make_shifted_features(rows_per_domain=1000)
    data.features = dict(reversed(data.features.items()))
    halving_results, halving_row_counts = rank_models(data)
    full_results, full_row_counts = rank_models(data, race=False)
    assert list(halving_results) == list(full_results) == ["strong", "weak"]
    assert halving_row_counts["weak"] == 96
    assert full_row_counts["weak"] == 3000


def test_only_competitive_models_reach_later_rounds(rng):
    data = make_shifted_features(rows_per_domain=2000)
    _, y = np.unique(data.labels, return_inverse=True)
    signal = rng.normal(size=(6000, 24)) + 2 * np.eye(24)[y]
    noise = rng.normal(size=(6000, 24))
    data.features = {"noise": noise, "runner-up": signal + 0.4 * noise, "best": signal}

    results, row_counts = rank_models(data)

    assert list(results) == ["best", "runner-up", "noise"]
    assert row_counts["noise"] == 96
    assert 384 < row_counts["runner-up"] == row_counts["best"] == results["best"].row_count < 6000


def test_identical_models_stop_after_three_doublings():
    data = make_shifted_features(rows_per_domain=2000)
    data.features["duplicate"] = data.features["strong"]
    _, row_counts = rank_models(data)
    assert row_counts == {"strong": 3072, "duplicate": 3072, "weak": 96}


def test_larger_model_is_preferred_only_in_a_tie():
    data = make_shifted_features()
    data.features["duplicate"] = data.features["strong"]
    results, _ = rank_models(data, costs={"strong": 1, "duplicate": 5, "weak": 50})
    assert list(results) == ["duplicate", "strong", "weak"]


def test_cheap_eliminated_models_get_full_shift_sample():
    data = make_shifted_features(rows_per_domain=1000)
    data.features |= {"cheap": data.features["weak"] * 2, "expensive": data.features["weak"] + 1}
    dataset, store = make_dataset_and_store(data, costs={"strong": 10, "cheap": 1, "weak": 8, "expensive": 20})

    ranking = rank_zoo(dataset, store, select_shift_sample(dataset, features_are_free=False))

    assert store.extracted_row_counts == {"strong": 384, "cheap": 384, "weak": 384, "expensive": 96}
    assert {model.name: model.shift.rows for model in ranking.models} == store.extracted_row_counts
    assert assign_roles(ranking).list_roles("expensive") == []
