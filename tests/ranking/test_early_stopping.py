"""Early stopping of feature extraction."""

import numpy as np
import pytest
import torch
from helpers import CountingFeatureStore, make_shifted_features, make_shortcut_features

import shiftzoo
from shiftzoo.data.folds import prepare_training_set
from shiftzoo.ranking.early_stopping import select_training_subset
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU
from shiftzoo.stats.regression import predict_ridge_out_of_fold


def run_early_stopping(data):
    """Return the subset selected for the model "strong", and check that no more rows were extracted."""
    dataset = prepare_training_set(read_dataset(data.features, data.labels, data.domains), seed=0)
    store = CountingFeatureStore(dataset.inputs, CPU)
    subset = select_training_subset(
        dataset, store, ("strong",), "accuracy", extracted_row_count=0, on_extraction=lambda *_: None
    )
    assert store.extracted_row_counts["strong"] <= len(subset)
    return subset


def test_easy_task_stops_early_and_keeps_rare_classes_and_small_domains():
    data = make_shifted_features(rows_per_domain=600, domains="abcdefghij", feature_count=64)
    data.labels[:3000:100] = "rare"
    data.domains[-40:] = "small"
    data.features["strong"][data.labels == "rare"] += 3

    subset = run_early_stopping(data)

    assert 1536 < len(subset) < 1700
    assert subset.count_by_domain_and_class().sum(0)[subset.classes.index("rare")] == 30
    assert subset.count_by_domain_and_class().sum(1)[subset.domain_names.index("small")] == 40


def test_extraction_continues_while_accuracy_increases(rng):
    data = make_shifted_features(rows_per_domain=1500, feature_count=256)
    _, y = np.unique(data.labels, return_inverse=True)
    _, domains = np.unique(data.domains, return_inverse=True)
    data.features["strong"] = rng.normal(size=(4500, 256)) + np.eye(256)[y] + 4 * np.eye(256)[domains + 3]
    assert len(run_early_stopping(data)) == 4500


def test_indistinguishable_domains_disable_early_stopping():
    data = make_shortcut_features(rows_per_domain=800)
    class_signs = 2 * data.labels.astype(int) - 1
    data.features["strong"][:, :4] += 3 * class_signs[:, None]
    assert len(run_early_stopping(data)) == 3200


def test_rows_outside_train_mask_are_scored_but_not_fitted(rng):
    x = torch.tensor(rng.normal(size=(60, 5))).float()
    y = rng.integers(3, size=60)
    fold_ids = np.arange(60) % 3
    train_mask = rng.random(60) < 0.6
    scores = predict_ridge_out_of_fold(x, y, 3, fold_ids, train_mask)
    expected = predict_ridge_out_of_fold(x[train_mask], y[train_mask], 3, fold_ids[train_mask])
    np.testing.assert_allclose(scores[train_mask], expected, atol=1e-5)


@pytest.mark.parametrize("all_rows", [False, True])
def test_summary_reports_early_stopping_unless_all_rows_disables_it(all_rows, monkeypatch):
    monkeypatch.setattr("shiftzoo.api.options.StoredFeatures", CountingFeatureStore)
    data = make_shifted_features(rows_per_domain=900, domains="abcd", feature_count=64)

    predictor = shiftzoo.fit(**data.fit_kwargs, test_domain="d", all_rows=all_rows)

    assert float(predictor.run.moments.total_weight) == pytest.approx(2700 if all_rows else 1536)
    is_stop_reported = "Stopped at 1,536 training rows" in predictor.summary()
    assert is_stop_reported != all_rows
    assert predictor.results.test.scores.rows == 900


@pytest.mark.parametrize("metric", ["accuracy", "balanced"])
def test_subset_is_reweighted_to_class_priors_of_full_data(metric, monkeypatch, rng):
    monkeypatch.setattr("shiftzoo.api.options.StoredFeatures", CountingFeatureStore)
    monkeypatch.setattr("shiftzoo.ranking.early_stopping._NEGLIGIBLE_GAIN", 1)
    labels = rng.choice(7, 12000, p=[0.88] + [0.02] * 6)
    domains = np.repeat(list("abcd"), [1200, 1200, 1200, 8400])
    _, domain_codes = np.unique(domains, return_inverse=True)
    class_means = rng.normal(size=(7, 24)) * np.array([2, 2, 2, 0.1, 0.1, 0.1, 0.1])[:, None] + 4
    class_means[3:] = class_means[0] + 0.02 * rng.normal(size=(4, 24))  # these overlap with the majority class
    domain_offsets = rng.normal(size=(4, 24))[domain_codes]
    x = (class_means[labels] + 0.5 * domain_offsets + 0.3 * rng.normal(size=(12000, 24))).astype(np.float32)

    options = {"labels": labels, "domains": domains, "test_domain": "d", "metric": metric}
    subset_predictor = shiftzoo.fit(x, **options, all_rows=False)
    full_predictor = shiftzoo.fit(x, **options, all_rows=True)

    results = subset_predictor.results
    assert results.stopped_at < 2000
    np.testing.assert_allclose(
        subset_predictor.run.moments.class_priors, full_predictor.run.moments.class_priors, atol=1e-4
    )
    tolerance = 0.01 if metric == "accuracy" else 0.05
    assert results.expected == pytest.approx(full_predictor.results.expected, abs=tolerance)
    assert results.validation.majority[1] == pytest.approx(np.mean(labels[:3600] == 0))
    assert results.majority[1] == pytest.approx(0.88 if metric == "accuracy" else 1 / 7, abs=0.01)
    if metric == "accuracy":
        assert results.expected == pytest.approx(results.test.scores.accuracy, abs=0.02)
