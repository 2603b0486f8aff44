import numpy as np
import pytest
from helpers import make_shortcut_features

import shiftzoo
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.registry import METHODS


def test_paper_grid_matches_table_7():
    setting_counts = {name: len(METHODS[name]().settings(Schedule("paper"))) for name in ("rew", "hsic", "both")}
    assert setting_counts == {"rew": 20, "hsic": 36, "both": 720}


def test_search_none_tries_only_the_defaults():
    settings = METHODS["both"]().settings(Schedule("none"))
    assert settings == [{"penalty": 1, "warmup": 100, "temperature": 1, "anneal": 1000}]


def test_quick_search_tries_four_settings_of_every_method():
    setting_counts = {len(method_class().settings(Schedule("quick"))) for method_class in METHODS.values()}
    assert setting_counts == {4}


@pytest.mark.parametrize(
    ("method", "head"), [("rew", "linear"), ("hsic", "linear"), ("both", "linear"), ("both", "mlp")]
)
def test_each_module_outperforms_erm_on_a_synthetic_shortcut(method, head):
    gains = []
    for seed in range(3):
        predictor = shiftzoo.fit(**make_shortcut_features(seed).fit_kwargs, method=method, head=head, test_domain="new")
        test_results = predictor.results.test
        gains.append(test_results.scores.accuracy - test_results.erm.accuracy)
    assert np.mean(gains) > 0.01
