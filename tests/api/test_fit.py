"""`fit`: its output, its isolation of the test domain, and the properties of its estimates."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    get_cli_error,
    make_color_image,
    make_shifted_features,
    make_shortcut_features,
    normalize_whitespace,
    run_cli,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import shiftzoo


def test_fit_prints_counts_and_summary_and_caches_features(images, zoo, tmp_path, cache):
    arguments = ["fit", images, "--zoo", zoo, "--test-domain", "c", "--out", tmp_path / "run"]
    first_result = run_cli(*arguments)
    assert "domain  green  red  rows" in first_result.stderr
    assert "c: 100.0% of 24 rows" in first_result.stdout
    for phrase in ("Expect", "Plain ERM", "Two domains tell little"):
        assert phrase in normalize_whitespace(first_result.stdout)
    assert "Extracted 120 feature rows" in first_result.stderr  # the test domain needs only the main model
    second_result = run_cli(*arguments)
    assert "Extracted 0 feature rows" in second_result.stderr
    assert second_result.stdout == first_result.stdout


@pytest.mark.parametrize("options", [{}, {"method": "both"}, {"method": "zood-select"}], ids=str)
@pytest.mark.parametrize("has_shortcut", [False, True])
def test_predictor_is_independent_of_test_domain(has_shortcut, options, rng):
    data = make_shortcut_features(rows_per_domain=60) if has_shortcut else make_shifted_features(rows_per_domain=60)
    test_domain = data.domains[-1]
    inputs = {name: matrix[:50].copy() for name, matrix in data.features.items()}
    original = shiftzoo.fit(**data.fit_kwargs, test_domain=test_domain, **options)

    is_test = data.domains == test_domain
    data.labels = np.where(is_test, rng.choice(["0", "k1", "unseen"], len(is_test)), data.labels)
    for matrix in data.features.values():
        matrix[is_test] = 100 * rng.normal(size=matrix[is_test].shape)
    perturbed = shiftzoo.fit(**data.fit_kwargs, test_domain=test_domain, **options)

    assert perturbed.classes == original.classes
    pd.testing.assert_frame_equal(perturbed.predict(inputs, True), original.predict(inputs, True), check_exact=True)
    assert perturbed.results.expected == original.results.expected
    assert perturbed.results.profile.models == original.results.profile.models
    assert perturbed.results.suspects == original.results.suspects
    assert perturbed.run.adaptation_validation == original.run.adaptation_validation
    assert perturbed.results.test.scores.accuracy < 0.6


def test_fit_accepts_images_in_memory_and_results_convert_to_frames(models, rng):
    labels = np.arange(48) % 2
    domains = torch.arange(48) // 24
    pil_images = [make_color_image(label, rng) for label in labels]
    predictor = shiftzoo.fit(pil_images, labels=labels, domains=domains, zoo=models["conv"])
    assert predictor.predict(make_color_image(1, rng)).label[0] == 1
    assert predictor.results.to_frame().chosen.sum() == 1
    assert list(predictor.results.profile.to_frame().index) == ["conv"]
    assert "<table" in predictor._repr_html_()


def test_probabilities_are_calibrated_for_new_domain():
    data = make_shifted_features(rows_per_domain=100, domains="abcdefgh")
    features = data.features["weak"]

    def measure_overconfidence(test_domain, use_domains):
        is_test = data.domains == test_domain
        domains = data.domains[~is_test] if use_domains else None
        predictor = shiftzoo.fit(features[~is_test], labels=data.labels[~is_test], domains=domains)
        predictions = predictor.predict(features[is_test])
        accuracy = (predictions.label == data.labels[is_test]).mean()
        return predictions.confidence.mean() - accuracy

    # The overconfidence varies widely between domains, so only its mean is tested.
    with_domains = [measure_overconfidence(name, use_domains=True) for name in "abcdefgh"]
    without_domains = [measure_overconfidence(name, use_domains=False) for name in "abcdefgh"]
    assert abs(np.mean(with_domains)) < 0.04
    assert np.mean(without_domains) > 0.06


def test_balanced_metric_raises_balanced_accuracy_with_rare_class():
    data = make_shifted_features(rows_per_domain=1500, class_count=2)
    mask = (data.labels == "k0") | (np.arange(4500) % 50 == 0)
    domain_means = data.features["weak"].reshape(3, 1500, -1).mean(1)
    features = data.features["weak"] - np.repeat(domain_means, 1500, axis=0)

    def measure_balanced_accuracy(metric):
        predictor = shiftzoo.fit(features[mask], labels=data.labels[mask], domains=data.domains[mask], metric=metric)
        return predictor.results.validation.balanced_accuracy

    assert measure_balanced_accuracy("balanced") > measure_balanced_accuracy("accuracy") + 0.1


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([1e-4, 1.0, 1e4]), st.sampled_from([6, 24]))
def test_predictions_are_invariant_to_row_order_class_names_and_scale(seed, scale, feature_count):
    data = make_shifted_features(feature_count=feature_count)
    new_names = {"k0": "z", "k1": "007", "k2": "NA"}
    expected = shiftzoo.fit(**data.fit_kwargs).predict(data.features).label.map(new_names)
    permutation = np.random.default_rng(seed).permutation(len(data.labels))
    scaled_features = {name: scale * matrix for name, matrix in data.features.items()}
    shuffled_features = {name: matrix[permutation] for name, matrix in scaled_features.items()}
    labels = [new_names[name] for name in data.labels[permutation]]
    predictor = shiftzoo.fit(shuffled_features, labels=labels, domains=data.domains[permutation])
    assert (predictor.predict(scaled_features).label == expected).mean() >= 0.99


def test_max_gflops_excludes_costlier_models(images, models, tmp_path):
    zoo = list(models.values())
    gflops = {model.name: model.gflops for model in shiftzoo.profile(images, zoo=zoo).models}
    cheapest_name = min(gflops, key=gflops.get)
    assert list(shiftzoo.fit(images, zoo=zoo, max_gflops=gflops[cheapest_name]).models) == [cheapest_name]
    error = get_cli_error("fit", images, "--zoo", models["vit"], "--max-gflops", 1e-9, "--out", tmp_path / "run")
    assert "--max-gflops" in error


def test_commercial_excludes_noncommercial_models(images, models, tmp_path):
    for name, license_id in (("conv", "cc-by-nc-4.0"), ("vit", "mit")):
        shutil.copytree(models[name], tmp_path / name)
        (tmp_path / name / "README.md").write_text(f"---\nlicense: {license_id}\n---\n")
    profile = shiftzoo.fit(images, zoo=[tmp_path / "conv", tmp_path / "vit"], commercial=True).results.profile
    assert [model.name for model in profile.models] == ["vit"]
    assert list(profile.failures) == ["conv"]


def test_fit_on_cached_features_logs_no_time_estimate(images, zoo, tmp_path, cache):
    arguments = ["fit", images, "--zoo", zoo, "--test-domain", "c", "--out", tmp_path / "run"]
    assert "takes about" in run_cli(*arguments).stderr
    assert "takes about" not in run_cli(*arguments).stderr


def test_balanced_metric_also_applies_to_erm_baseline(tmp_path):
    data = make_shifted_features(rows_per_domain=900, class_count=2, domains="abcd")
    mask = (data.labels == "k0") | (np.arange(3600) % 20 == 0)
    options = {"labels": data.labels[mask], "domains": data.domains[mask], "metric": "balanced", "search": "none"}
    predictor = shiftzoo.fit(data.features["weak"][mask], **options, test_domain="d", out=tmp_path / "run")
    results = predictor.results
    assert results.erm_expected == results.expected
    assert results.test.erm == results.test.scores
    sections = dict(line.split(": ", 1) for line in predictor.summary().splitlines())
    for title in ("Expect", "Plain ERM"):
        assert f"{results.expected:.1%} balanced accuracy" in sections[title]
    report = (tmp_path / "run/report.html").read_text()
    assert f"{results.test.scores.balanced_accuracy:.0%} balanced accuracy on d" in report


def test_single_label_typo_is_reported_and_barely_changes_results(caplog):
    data = make_shifted_features(rows_per_domain=500)
    data.features["strong"] += 2 * np.random.default_rng(0).normal(size=(1500, 24))
    original = shiftzoo.fit(**data.fit_kwargs, metric="balanced")
    data.labels[7] = "kO"
    with_typo = shiftzoo.fit(**data.fit_kwargs, metric="balanced")
    assert "'kO', as 7 has. Is it mistyped?" in caplog.text
    assert with_typo.results.expected == pytest.approx(original.results.expected, abs=0.003)
    actual_scores = with_typo.results.validation
    expected_scores = original.results.validation
    assert actual_scores.calibration_error == pytest.approx(expected_scores.calibration_error, abs=0.005)
    assert actual_scores.balanced_accuracy == pytest.approx(expected_scores.balanced_accuracy, abs=0.005)
    assert (with_typo.predict(data.features).label == original.predict(data.features).label).mean() > 0.995


def test_low_test_accuracy_is_report_heading(tmp_path):
    data = make_shifted_features(domains="abcd")
    is_test = data.domains == "d"
    k0_mean = data.features["strong"][data.labels == "k0"].mean(0)
    data.features["strong"][is_test] = k0_mean + 0.1 * data.features["weak"][is_test]
    data.labels[is_test] = np.where(np.arange(80) < 8, "k0", "k1")
    summary = normalize_whitespace(
        run_cli("fit", data.write_directory(tmp_path / "data"), "--test-domain", "d", "--out", tmp_path / "run").stdout
    )
    for phrase in ("points below the estimate", "majority class, k1", "Never predicted: k1"):
        assert phrase in summary
    report = (tmp_path / "run/report.html").read_text()
    assert "d differs from them" in report
    assert "<h1>10% accuracy on d</h1>" in report


def test_one_domain_selects_plain_ridge():
    data = make_shortcut_features()
    results = shiftzoo.fit(data.features, labels=data.labels).results
    assert results.chosen.setting == {"strength": 1}
    assert results.domains_are_alike is False
    assert results.without_shortcut is None
