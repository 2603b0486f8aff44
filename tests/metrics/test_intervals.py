"""The coverage of the intervals for a gain and for the accuracy in a new domain."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
from helpers import make_validation
from scipy.special import expit

from shiftzoo.metrics.scores import compute_new_domain_interval, compute_paired_gain
from shiftzoo.stats.uncertainty import compute_paired_difference


def test_new_domain_interval_has_nominal_coverage(rng):
    domains = np.repeat(np.arange(4), 400)
    validation = make_validation(domains)
    is_covered = []
    for _ in range(400):
        accuracies = expit(rng.normal(1.5, 0.6, 5))  # the last is that of the new domain
        is_correct = rng.random(len(domains)) < accuracies[domains]
        lower_bound, upper_bound = compute_new_domain_interval(is_correct, validation, domains)
        is_covered.append(lower_bound <= accuracies[-1] <= upper_bound)
    assert 0.74 <= np.mean(is_covered) <= 0.88


@pytest.mark.parametrize(("domain_count", "rows_per_domain"), [(60, 15), (30, 40)])
def test_new_domain_interval_has_nominal_coverage_with_many_small_domains(domain_count, rows_per_domain, rng):
    domains = np.repeat(np.arange(domain_count), rows_per_domain)
    validation = replace(make_validation(domains), groups=domains % 6)
    is_covered = []
    for _ in range(500):
        accuracies = expit(rng.normal(1, 1, domain_count + 1))  # the last is that of the new domain
        is_correct = rng.random(len(domains)) < accuracies[domains]
        lower_bound, upper_bound = compute_new_domain_interval(is_correct, validation, domains)
        observed_accuracy = rng.binomial(rows_per_domain, accuracies[-1]) / rows_per_domain
        is_covered.append(lower_bound <= observed_accuracy <= upper_bound)
    assert 0.74 <= np.mean(is_covered) <= 0.88


def test_gain_in_a_single_domain_is_not_significant():
    domains = np.repeat(np.arange(3), 500)
    validation = make_validation(domains)
    baseline = np.arange(1500) % 5 > 0
    perfect_in_one_domain = baseline | (domains == 0)
    perfect_in_all_domains = np.ones(1500, dtype=bool)
    assert compute_paired_gain(perfect_in_one_domain, baseline, validation).conclusion == "no clear gain"
    assert compute_paired_gain(perfect_in_all_domains, baseline, validation).conclusion == "a clear gain"


def test_gain_has_nominal_false_positive_rate_with_correlated_rows(rng):
    units = np.arange(1000) // 50
    validation = replace(make_validation(units // 10, units), groups=np.zeros_like(units), weights=np.full(1000, 1e-3))
    is_significant = []
    for _ in range(1000):
        is_unit_correct = rng.random((2, 20)) < 0.7
        first, second = is_unit_correct[:, units]
        is_significant.append(compute_paired_gain(first, second, validation).conclusion != "no clear gain")
    assert 0.03 <= np.mean(is_significant) <= 0.07


def test_clustered_error_matches_t_test_on_unit_means(rng):
    units = np.arange(120) // 10
    first = rng.random(120) < 0.8
    second = rng.random(120) < 0.6
    unit_means = (first.astype(float) - second).reshape(12, 10).mean(1)
    expected_interval = scipy.stats.ttest_1samp(unit_means, 0).confidence_interval()

    difference, standard_error = compute_paired_difference(first, second, np.full(120, 1 / 120), units)

    margin = 1.96 * standard_error
    assert (difference - margin, difference + margin) == pytest.approx(expected_interval, abs=1e-4)
