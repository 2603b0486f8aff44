import numpy as np
import pytest
from helpers import make_shifted_features

import shiftzoo
from shiftzoo.methods.registry import METHODS

# Of the three models, an ensemble that needs an auxiliary leaves one out of the main role. Other methods use one.
MAIN_MODEL_COUNTS = {
    "zood-ensemble": 3,
    "zood-select": 3,
    "ensemble-erm": 3,
    "ensemble-rew": 2,
    "ensemble-hsic": 2,
    "ensemble-both": 2,
}


@pytest.mark.parametrize("name", METHODS)
def test_every_method_generalizes_to_new_domains(name):
    data = make_shifted_features(domains="abcd")
    data.features["third"] = make_shifted_features(seed=1, domains="abcd").features["weak"]
    x = np.hstack(list(data.features.values()))
    is_training = data.domains < "c"
    estimator = shiftzoo.ZooClassifier([24, 24, 24], method=name, search="quick")
    estimator.fit(x[is_training], data.labels[is_training], data.domains[is_training])
    assert estimator.score(x[~is_training], data.labels[~is_training]) > 0.7
    assert len(estimator.roles_.main) == MAIN_MODEL_COUNTS.get(name, 1)


class LastCandidate(shiftzoo.Method):
    """Proposes one setting, and chooses its last checkpoint."""

    def propose(self, situation):
        return [{"weight_decay": 0.1 * situation.domains}]

    def choose(self, candidates, validation, situation):
        return shiftzoo.Choice(candidates[-1], "It trained longest.")


def test_custom_method_sets_the_settings_the_choice_and_the_reason(tmp_path):
    predictor = shiftzoo.fit(**make_shifted_features().fit_kwargs, method=LastCandidate, out=tmp_path / "run")
    summary = shiftzoo.load(tmp_path / "run").summary()
    assert "lastcandidate, mlp: weight decay 0.3, 500 steps. It trained longest." in summary
    assert predictor.results.validation.accuracy == pytest.approx(predictor.results.chosen.score, abs=0.01)
