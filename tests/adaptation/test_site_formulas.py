"""The estimators of adaptation, against direct solutions in NumPy and the metrics of scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_classification_tensors
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, balanced_accuracy_score
from sklearn.utils.class_weight import compute_sample_weight

from shiftzoo.adaptation.correction import (
    ResidualRidge,
    TargetDomain,
    WhitenedSamples,
    compute_label_weights,
    fit_correction,
)
from shiftzoo.adaptation.unsupervised import TRAINING_PRIOR_TOLERANCE, match_class_priors
from shiftzoo.stats.regression import Moments
from shiftzoo.stats.whitening import SourceStatistics

LOGITS_PER_SCORE = 5.0


def make_target_domain(train_features, train_labels, site_features):
    """Build a site whose logits are those of the ridge classifier of the training rows."""
    source = SourceStatistics.from_moments(Moments.from_features(train_features, train_labels, 3))
    whitened = source.whiten(site_features)
    samples = WhitenedSamples(whitened, logits=LOGITS_PER_SCORE * whitened @ source.weight)
    return TargetDomain(source, samples, LOGITS_PER_SCORE)


def predict_with_matched_priors(target, class_priors, metric, **options):
    correction = match_class_priors(target, class_priors, metric, **options)
    return correction.compute_logits(target.samples).argmax(1)


def test_source_statistics_give_ridge_scores_in_whitened_coordinates():
    features, labels = make_classification_tensors(90)
    source = SourceStatistics.from_moments(Moments.from_features(features, labels, 3))
    matrix = features.double().numpy()
    centered = matrix - matrix.mean(0)
    covariance = np.cov(matrix.T, bias=True)
    precision = np.linalg.inv(covariance + np.diag(covariance).mean() * np.eye(30))
    expected_scores = centered @ precision @ centered.T @ np.eye(3)[labels] / 90
    np.testing.assert_allclose(source.whiten(features) @ source.weight, expected_scores, atol=1e-5)
    assert source.total_variance == pytest.approx(np.trace(precision @ covariance), rel=1e-4)


@given(row_count=st.integers(5, 45), unit_size=st.integers(1, 4), seed=st.integers(0, 99))
def test_residual_ridge_equals_scikit_learns_refitted_without_each_unit(row_count, unit_size, seed):
    rng = np.random.default_rng(seed)
    design = rng.normal(0, 0.3, (row_count, 20)).astype(np.float32)
    residuals = rng.normal(size=(row_count, 3)).astype(np.float32)
    weights = rng.choice([0, 0.5, 2], row_count).astype(np.float32)
    weights[[0, -1]] = 1
    unit_ids = np.arange(row_count) // unit_size
    ridge = ResidualRidge(torch.tensor(design), torch.tensor(weights))
    reference = Ridge(alpha=1, fit_intercept=False)
    expected_coefficients = reference.fit(design, residuals, weights).coef_.T
    np.testing.assert_allclose(ridge.fit(torch.tensor(residuals)), expected_coefficients, atol=1e-4)

    held_out = ridge.predict_held_out(torch.tensor(residuals), unit_ids)
    for unit_id in np.unique(unit_ids):
        is_train = unit_ids != unit_id
        reference.fit(design[is_train], residuals[is_train], weights[is_train])
        np.testing.assert_allclose(held_out[~is_train], reference.predict(design[~is_train]), atol=1e-4)


@pytest.mark.parametrize("metric", ["accuracy", "balanced"])
def test_labels_remove_a_shift_of_the_logits(metric):
    features, labels = make_classification_tensors(600)
    target = make_target_domain(features[:300], labels[:300], site_features=features[300:])
    shifted_logits = target.samples.logits + torch.tensor([4.0, -2, -2])
    target = replace(target, samples=replace(target.samples, logits=shifted_logits))
    site_labels = labels[300:]
    weights = compute_label_weights(site_labels[:25], metric)
    expected_weights = compute_sample_weight("balanced" if metric == "balanced" else None, site_labels[:25])
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5)
    fit = fit_correction(target, target.build_identity_correction(), target.samples[:25], site_labels[:25], weights)
    accuracy = accuracy_score(site_labels, fit.correction.compute_logits(target.samples).argmax(1))
    assert accuracy > accuracy_score(site_labels, shifted_logits.argmax(1)) + 0.2


def test_matching_moves_predictions_toward_priors_unless_metric_is_balanced():
    features, labels = make_classification_tensors(3000)
    indices = torch.arange(3000)
    is_site = (indices >= 1500) & ((labels == 0) | (indices % 30 < 3))
    shift = 2 * torch.randn(30, generator=torch.Generator().manual_seed(0))
    target = make_target_domain(features[:1500], labels[:1500], site_features=features[is_site] + shift)
    site_labels = labels[is_site].numpy()
    class_priors = torch.bincount(labels[is_site]) / len(site_labels)

    def compute_distance_to_priors(predictions):
        class_fractions = np.bincount(predictions) / len(predictions)
        return np.abs(class_fractions - class_priors.numpy()).sum()

    unadapted = target.samples.logits.argmax(1)
    matched = predict_with_matched_priors(target, class_priors, "accuracy")
    balanced = predict_with_matched_priors(target, class_priors, "balanced")
    assert compute_distance_to_priors(matched) < compute_distance_to_priors(unadapted) / 2
    assert accuracy_score(site_labels, matched) > accuracy_score(site_labels, balanced)
    assert balanced_accuracy_score(site_labels, balanced) > balanced_accuracy_score(site_labels, matched)
    assert balanced_accuracy_score(site_labels, balanced) > balanced_accuracy_score(site_labels, unadapted)


def test_inaccurate_training_priors_do_not_override_confident_predictions():
    features, labels = make_classification_tensors(600)
    target = make_target_domain(features, labels, site_features=features)
    confident_logits = 10 * torch.eye(3)[labels] + target.samples.logits / 10
    target = replace(target, samples=replace(target.samples, logits=confident_logits))
    class_priors = torch.tensor([0.5, 0.3, 0.2])
    predictions = predict_with_matched_priors(target, class_priors, "accuracy", tolerance=TRAINING_PRIOR_TOLERANCE)
    assert torch.equal(predictions, labels)
