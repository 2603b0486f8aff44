import numpy as np
import pytest
from helpers import make_shifted_features, make_shortcut_features, make_validation

import shiftzoo
from shiftzoo.heads.search import Candidate
from shiftzoo.methods.auto import select_default_unless_outperformed, select_strongest_within_tolerance

ROWS_PER_GROUP = 500
GROUPS = np.repeat(np.arange(4), ROWS_PER_GROUP)


def make_candidate(accuracy):
    """Create a candidate with `accuracy`, which is one value for all four domains or a list of one per domain."""
    row_accuracies = np.broadcast_to(accuracy, 4)[GROUPS]
    indices_in_group = np.arange(len(GROUPS)) % ROWS_PER_GROUP
    return Candidate(setting={}, step=0, correct=indices_in_group < ROWS_PER_GROUP * row_accuracies, logits=None)


def test_auto_debiases_against_a_shortcut():
    debiased = shiftzoo.fit(**make_shortcut_features().fit_kwargs, test_domain="new").results
    assert debiased.test.gain.conclusion == "a clear gain"
    assert debiased.interval[0] <= debiased.without_shortcut <= debiased.expected
    baseline = shiftzoo.fit(**make_shortcut_features().fit_kwargs, test_domain="new", search="none").results
    assert baseline.without_shortcut < baseline.expected - 0.05


def test_auto_keeps_ridge_under_natural_shift():
    predictor = shiftzoo.fit(**make_shifted_features(domains="abcd").fit_kwargs)
    assert predictor.results.chosen.setting == {"strength": 1}
    assert "no clear gain" in predictor.summary()


@pytest.mark.parametrize(
    ("alternative_accuracies", "expected_index"),
    [
        pytest.param([0.9], 1, id="significant gain"),
        pytest.param([0.85, 0.9, 0.7], 2, id="largest significant gain"),
        pytest.param([0.802], 0, id="gain within the standard error over rows"),
        pytest.param([[1, 0.8, 0.8, 0.8]], 0, id="gain in one domain only"),
        pytest.param([[1, 1, 0.8, 0.8], 0.85], 2, id="consistent gain over a larger inconsistent gain"),
    ],
)
def test_default_is_kept_unless_outperformed_over_rows_and_domains(alternative_accuracies, expected_index):
    candidates = [make_candidate(accuracy) for accuracy in (0.8, *alternative_accuracies)]
    assert select_default_unless_outperformed(candidates, make_validation(GROUPS)) is candidates[expected_index]


def test_strongest_debiasing_within_tolerance_is_selected():
    candidates = [make_candidate(accuracy) for accuracy in (0.9, 0.91, 0.896, 0.88)]
    assert select_strongest_within_tolerance(candidates, make_validation(GROUPS)) is candidates[2]
