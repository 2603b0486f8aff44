"""The permutation test for concept shift, and its summary."""

import json

import numpy as np
import pytest
import torch
from helpers import make_shifted_features, normalize_whitespace, run_cli

import shiftzoo
from shiftzoo.shift.concept_shift import run_concept_shift_test


def make_two_domains(shift_kind, seed, row_count=400):
    """Return the features, labels and domains of two domains that differ only by `shift_kind`."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=row_count)
    x = rng.normal(size=(row_count, 16)) + 2.5 * np.eye(16)[y] + 1
    second_domain_probability = np.array([0.15, 0.5, 0.85])[y] if shift_kind == "label" else 0.5
    domains = (rng.random(row_count) < second_domain_probability).astype(int)
    if shift_kind == "covariate":
        x[:, 5:] += 2 * domains[:, None]
    if shift_kind == "concept":
        is_relabeled = (domains == 1) & (rng.random(row_count) < 0.2)
        y = (y + is_relabeled) % 3
    return x, y, domains


@pytest.mark.parametrize("shift_kind", ["none", "label", "covariate", "concept"])
def test_only_concept_shift_is_significant(shift_kind):
    shifts = [shiftzoo.feature_shift(*make_two_domains(shift_kind, seed)) for seed in range(20)]
    rejection_rate = np.mean([shift.correlation_p_value <= 0.05 for shift in shifts])
    mean_excess = np.mean([shift.excess_correlation_shift for shift in shifts])
    if shift_kind == "concept":
        assert rejection_rate >= 0.8
        assert mean_excess > 0.08
    else:
        assert rejection_rate <= 0.15
        assert abs(mean_excess) < 0.02


def test_statistic_equals_overconfidence_gap(rng):
    y = np.arange(600) % 2
    domains = np.arange(600) // 300
    is_correct = rng.random(600) < np.where(domains == 0, 0.9, 0.6)
    margins = np.where(is_correct, 1, -1) * (2 * y - 1)
    scores = torch.tensor(np.stack([-margins, margins], 1)).float()

    result = run_concept_shift_test(
        scorer=lambda domain, fold_id, mask: scores[mask],
        fold_ids=np.zeros(600, int),
        labels=y,
        domains=domains,
        units=np.arange(600),
        seed=0,
    )

    # The closed form for a binary classifier with constant confidence that is calibrated in the source domain.
    source_accuracy = is_correct[domains == 0].mean()
    target_accuracy = is_correct[domains == 1].mean()
    expected = (2 * source_accuracy - 1) * (source_accuracy - target_accuracy)
    assert result.excess_shift == pytest.approx(expected, abs=0.03)
    assert result.interval[0] < result.excess_shift < result.interval[1]


def test_permuted_labels_are_detected_without_domain_overlap(tmp_path):
    data = make_shifted_features(domains="abcd")
    domain_offsets = 4 * np.repeat(np.eye(24)[:4], 80, 0)
    data.features = {"strong": data.features["strong"] + domain_offsets}
    assert "They agree on the classes" in shiftzoo.fit(**data.fit_kwargs).summary()

    _, y = np.unique(data.labels, return_inverse=True)
    domain_codes = np.arange(320) // 80
    data.labels = (y + domain_codes) % 3
    directory = data.write_directory(tmp_path / "data")
    assert "They disagree on the classes" in normalize_whitespace(
        run_cli("fit", directory, "--out", tmp_path / "run").stdout
    )
    (model,) = json.loads(run_cli("profile", directory, "--json").stdout)["models"]
    assert model["correlation_p_value"] < 0.01
    assert model["excess_correlation_shift"] > 0.3


def test_inconclusive_result_is_not_reported_as_agreement(rng):
    noise = rng.normal(size=(200, 20))
    domains = np.arange(200) // 100
    for labels in (np.arange(200) % 2, domains):
        summary = shiftzoo.fit(noise, labels=labels, domains=domains).summary()
        assert "cannot tell" in summary
        assert "agree" not in summary
