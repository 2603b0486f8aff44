"""Comparison of the optimized statistics with dense reference implementations."""

import numpy as np
import pytest
import torch
from helpers import compute_dense_hsic, make_classification_tensors
from scipy.stats import multivariate_normal
from sklearn import linear_model
from sklearn.covariance import LedoitWolf

from shiftzoo.stats.calibration import fit_logit_scale
from shiftzoo.stats.gaussian import Gaussian, LowRankGaussian
from shiftzoo.stats.regression import Evidence, Moments, Ridge, compute_linear_hsic_penalty
from shiftzoo.stats.uncertainty import (
    compute_row_weights,
    estimate_selection_optimism,
    has_same_distribution,
    has_same_frequencies,
)

# The default width of the test features is 30.
parametrize_row_count = pytest.mark.parametrize("row_count", [12, 30, 90], ids=["n<d", "n=d", "n>d"])


@parametrize_row_count
def test_evidence_matches_dense_gaussian_density_and_is_maximized(row_count):
    features, labels = make_classification_tensors(row_count)
    dense_features = features.double().numpy()
    evidence = Evidence.from_features(features, labels, 3)

    def compute_log_density(targets, alpha, beta):
        covariance = dense_features @ dense_features.T / float(alpha) + np.eye(row_count) / float(beta)
        return multivariate_normal(np.zeros(row_count), covariance).logpdf(targets)

    alphas, betas = evidence.maximize()
    posterior_weights = evidence.compute_posterior_weights(alphas, betas)
    for label, actual in enumerate(evidence.compute_log_evidence(alphas, betas)):
        targets = (labels == label).numpy()
        alpha = alphas[label]
        beta = betas[label]
        assert float(actual) == pytest.approx(compute_log_density(targets, alpha, beta), abs=1e-3)
        for alpha_factor, beta_factor in [(1.3, 1), (0.7, 1), (1, 1.3), (1, 0.7)]:
            assert compute_log_density(targets, alpha_factor * alpha, beta_factor * beta) <= actual + 0.01
        system = dense_features.T @ dense_features + float(alpha / beta) * np.eye(30)
        expected_weights = np.linalg.solve(system, dense_features.T @ targets)
        np.testing.assert_allclose(posterior_weights[:, label], expected_weights, atol=1e-4)


@parametrize_row_count
@pytest.mark.parametrize("offset", [0, 100])
def test_mahalanobis_distance_and_density_match_ledoit_wolf(row_count, offset):
    training_features = make_classification_tensors(row_count)[0] + offset
    test_features = make_classification_tensors(20, seed=1)[0] + offset
    reference = LedoitWolf().fit(training_features.double().numpy())
    gaussian = Gaussian.fit(training_features)

    centered = test_features.double().numpy() - reference.location_
    expected_distances = np.einsum("ij,jk,ik->i", centered, np.linalg.inv(reference.covariance_), centered)
    np.testing.assert_allclose(gaussian.compute_squared_distances(test_features), expected_distances, rtol=2e-3)
    expected_densities = multivariate_normal(reference.location_, reference.covariance_).logpdf(test_features)
    np.testing.assert_allclose(gaussian.compute_log_densities(test_features), expected_densities, rtol=2e-3)


@parametrize_row_count
@pytest.mark.parametrize("width", [30, 450])
@pytest.mark.parametrize("strength", [0.3, 0.01, 0.003])
def test_weighted_ridge_from_summed_moments_matches_scikit_learn(row_count, width, strength):
    features, labels = make_classification_tensors(row_count, width)
    features = features + 1000
    weights = torch.linspace(0.2, 3, row_count)
    first_moments = Moments.from_features(features[:7], labels[:7], 3, weights[:7])
    second_moments = Moments.from_features(features[7:], labels[7:], 3, weights[7:])
    weight, bias = Ridge(first_moments + second_moments).solve(strength)

    mean_variance = np.cov(features.double().T, aweights=weights, ddof=0).diagonal().mean()
    reference = linear_model.Ridge(strength * mean_variance * float(weights.sum()))
    reference.fit(features.double(), np.eye(3)[labels], weights.numpy())
    np.testing.assert_allclose(weight.T, reference.coef_, atol=1e-4)
    np.testing.assert_allclose(features @ weight + bias, reference.predict(features.double()), atol=2e-3)


def test_closed_form_penalty_is_proportional_to_linear_hsic(rng):
    features, _ = make_classification_tensors(40)
    auxiliary, _ = make_classification_tensors(40, 8, seed=1)
    penalty = compute_linear_hsic_penalty(features, auxiliary).numpy()
    auxiliary_kernel = (auxiliary @ auxiliary.T).numpy()
    ratios = []
    for weight in rng.normal(size=(3, 30, 2)):
        logits = features.numpy() @ weight
        hsic = compute_dense_hsic(logits @ logits.T, auxiliary_kernel)
        ratios.append(np.trace(weight.T @ penalty @ weight) / hsic)
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)
    assert np.trace(penalty) == pytest.approx(1, rel=1e-5)


def test_calibration_recovers_known_temperature():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 4, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert fit_logit_scale(logits / 7, labels) == pytest.approx(7, rel=0.05)


def test_optimism_correction_removes_selection_bias(rng):
    groups = np.repeat(np.arange(4), 50)
    weights = compute_row_weights(groups, groups)
    apparent_scores = []
    corrected_scores = []
    # In each of 100 trials, each of 20 candidates is correct on each of 200 rows with probability 0.5.
    for is_correct in rng.random((100, 20, 200)) < 0.5:

        def select_best_candidate(selection_weights, is_correct=is_correct):
            return is_correct[(is_correct @ selection_weights).argmax()]

        apparent_score = (is_correct @ weights).max()
        optimism = estimate_selection_optimism(select_best_candidate, weights, groups)
        apparent_scores.append(apparent_score)
        corrected_scores.append(apparent_score - optimism)
    assert np.mean(apparent_scores) > 0.55
    assert np.mean(corrected_scores) == pytest.approx(0.5, abs=0.015)


def test_gaussian_samples_match_its_mean_and_covariance():
    features = make_classification_tensors(20)[0] + 3
    samples = Gaussian.fit(features).sample(100_000, torch.Generator().manual_seed(0))
    reference = LedoitWolf().fit(features)
    np.testing.assert_allclose(samples.mean(0), reference.location_, atol=0.03)
    np.testing.assert_allclose(samples.T.cov(), reference.covariance_, atol=0.06)


@pytest.mark.parametrize("row_count", [30, 450])
def test_low_rank_gaussian_matches_probabilistic_pca_on_standardized_columns(row_count, rng):
    noise = rng.normal(size=(row_count, 40))
    signal = rng.normal(size=(row_count, 3)) @ rng.normal(size=(3, 40))
    features = noise + signal
    mean = features.mean(0)
    covariance = np.cov(features.T, bias=True)
    gaussian = LowRankGaussian.from_covariance(torch.tensor(mean), torch.tensor(covariance), row_count)

    scale = gaussian.scale.numpy()
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(scale, scale))
    rank = 0 if row_count < 100 else 3  # the fourth component, which 450 rows would allow, is noise
    eigenvalues[: 40 - rank] = eigenvalues[: 40 - rank].mean()
    test_features = rng.normal(size=(20, 40))
    projections = ((test_features - mean) / scale) @ eigenvectors
    expected = (np.square(projections) / eigenvalues).sum(1)
    np.testing.assert_allclose(
        gaussian.compute_squared_distances(torch.tensor(test_features).float()), expected, rtol=1e-3
    )

    samples = gaussian.sample(5000, torch.Generator().manual_seed(0))
    assert float(gaussian.compute_squared_distances(samples).mean()) == pytest.approx(40, rel=0.03)


def test_sampling_bias_tests_accept_random_samples_and_reject_biased_samples(rng):
    population = rng.random(1000)
    random_samples = [rng.choice(population, 25, replace=False) for _ in range(500)]
    assert np.mean([has_same_distribution(values, population, 25) for values in random_samples]) > 0.99
    lower_half_sample = np.sort(population)[:500:20]
    assert not has_same_distribution(lower_half_sample, population, 25)

    population_codes = (population > 0.9).astype(int)
    random_codes = [(values > 0.9).astype(int) for values in random_samples]
    assert np.mean([has_same_frequencies(codes, population_codes, 25) for codes in random_codes]) > 0.99
    balanced_codes = np.arange(24) % 2
    assert not has_same_frequencies(balanced_codes, population_codes, 24)
