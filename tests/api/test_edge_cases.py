"""`fit` on data with extreme numbers of domains, classes, rows and columns."""

import numpy as np
import pytest
from helpers import FeatureDataset, make_shifted_features, normalize_whitespace, run_cli

import shiftzoo


def fit_with_cli(data, tmp_path):
    """Fit on a features directory, and return the summary summary on one line, and the results."""
    output = run_cli("fit", data.write_directory(tmp_path / "data"), "--out", tmp_path / "run").stdout
    return normalize_whitespace(output), shiftzoo.load(tmp_path / "run").results


def test_one_domain_summary_states_its_limits(tmp_path):
    summary, results = fit_with_cli(make_shifted_features(domains="a"), tmp_path)
    assert "in-domain only" in summary
    assert "cannot be measured" in summary
    assert results.expected > 0.9


def test_fit_handles_300_domains_of_uneven_size(tmp_path):
    data = make_shifted_features(rows_per_domain=24, domains=[f"camera{index}" for index in range(300)])
    row_indices = np.arange(7200)
    mask = (row_indices % 24 < 3) | (row_indices < 24 * 40)  # all but the first 40 domains keep 3 rows
    data = FeatureDataset(
        {name: matrix[mask] for name, matrix in data.features.items()}, data.labels[mask], data.domains[mask]
    )
    _, results = fit_with_cli(data, tmp_path)
    assert len(results.validation.domains) == 300
    assert not results.domains_are_alike
    assert len(results.profile.models[0].shift.pairs) == 15
    assert results.expected > 0.9


def test_fit_handles_many_classes_and_single_row_class(tmp_path):
    data = make_shifted_features(rows_per_domain=690, class_count=345, feature_count=48)
    data.labels[0] = "singleton"
    summary, results = fit_with_cli(data, tmp_path)
    assert len(results.profile.data.classes) == 346
    assert results.expected > 0.5
    assert "balanced accuracy" in summary
    assert "worst domain" in summary


@pytest.mark.parametrize("method", ["auto", "both", "swad", "zood-select"])
def test_fit_handles_eight_rows(method):
    data = make_shifted_features(rows_per_domain=4, domains="ab", class_count=2)
    predictions = shiftzoo.fit(**data.fit_kwargs, method=method).predict(data.features)
    assert predictions.label.tolist() == data.labels.tolist()
    assert predictions.confidence.between(0.5, 1).all()


def test_fit_handles_constant_features_and_more_columns_than_rows(tmp_path):
    data = make_shifted_features(rows_per_domain=25, feature_count=200)
    data.features["strong"][:, :50] = 3
    data.features["constant"] = np.ones((75, 20), np.float16)
    data.features["zero"] = np.zeros((75, 4))
    _, results = fit_with_cli(data, tmp_path)
    assert results.profile.models[0].name == "strong"
    assert results.expected > 0.9
    assert shiftzoo.profile(tmp_path / "data").models[0].name == "strong"
