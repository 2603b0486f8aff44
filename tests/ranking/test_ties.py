"""Selection among models whose scores are statistically tied."""

import numpy as np
from helpers import make_shifted_features, make_validation

import shiftzoo
from shiftzoo.ranking.successive_halving import select_best_model, select_ensemble_member

VALIDATION = make_validation(np.repeat(list("abc"), 1000))


def make_correct_mask(*domain_accuracies, offset=0):
    """Build a mask with the given accuracy in each domain of `VALIDATION`. The correct rows start at `offset`."""
    return np.concatenate([np.roll(np.arange(1000) < 1000 * accuracy, offset) for accuracy in domain_accuracies])


def test_advantage_from_one_domain_counts_as_a_tie():
    costs = {"small": 3, "large": 30}
    better_in_one_domain = {"small": make_correct_mask(0.8, 0.4, 0.4), "large": make_correct_mask(0.4, 0.55, 0.5)}
    assert select_best_model(better_in_one_domain, VALIDATION, costs) == "large"
    better_in_all_domains = {"small": make_correct_mask(0.5, 0.6, 0.5), "large": make_correct_mask(0.45, 0.55, 0.45)}
    assert select_best_model(better_in_all_domains, VALIDATION, costs) == "small"


def test_score_breaks_tie_between_models_of_similar_cost():
    correct_masks = {"first": make_correct_mask(0.8, 0.4, 0.4), "second": make_correct_mask(0.4, 0.55, 0.5)}
    assert select_best_model(correct_masks, VALIDATION, {"first": 35, "second": 46}) == "first"
    assert select_best_model(correct_masks, VALIDATION, {"first": None, "second": None}) == "first"


def test_ensemble_member_must_be_tied_and_correct_frequent_errors():
    def select_member(main_mask, other_mask):
        correct_masks = {"main": main_mask, "other": other_mask}
        return select_ensemble_member("main", correct_masks, VALIDATION, costs={"main": 2, "other": 1})

    inaccurate_main = make_correct_mask(0.6, 0.4, 0.5)
    complementary = make_correct_mask(0.4, 0.6, 0.45, offset=300)
    assert select_member(inaccurate_main, complementary) == "other"
    significantly_worse = make_correct_mask(0.3, 0.1, 0.2, offset=600)
    assert select_member(inaccurate_main, significantly_worse) is None
    redundant = make_correct_mask(0.6, 0.41, 0.5)
    assert select_member(inaccurate_main, redundant) is None
    accurate_main = make_correct_mask(0.9, 0.85, 0.9)
    assert select_member(accurate_main, make_correct_mask(0.85, 0.9, 0.9, offset=300)) is None


def test_auto_ensembles_two_weak_models_and_erm_does_not(rng):
    data = make_shifted_features(rows_per_domain=500, domains="abcd")
    _, y = np.unique(data.labels, return_inverse=True)
    data.features = {name: rng.normal(size=(2000, 24)) + np.eye(24)[y] for name in ("first", "second")}

    auto_predictor = shiftzoo.fit(**data.fit_kwargs, test_domain="d", method="auto", head="linear")
    erm_predictor = shiftzoo.fit(**data.fit_kwargs, test_domain="d", method="erm", head="linear")

    assert len(auto_predictor.models) == 2
    assert len(erm_predictor.models) == 1
    assert auto_predictor.results.test.scores.accuracy > erm_predictor.results.test.scores.accuracy + 0.05
    assert "both are used" in auto_predictor.summary()
