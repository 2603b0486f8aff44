"""`ZooClassifier` as a scikit-learn estimator."""

import numpy as np
import sklearn
import torch
from helpers import make_shifted_features, make_shortcut_features
from sklearn.model_selection import LeaveOneGroupOut, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import shiftzoo
from shiftzoo import ZooClassifier


@parametrize_with_checks([ZooClassifier()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


def test_estimator_receives_groups_in_sklearn_pipeline():
    data = make_shifted_features(domains="abcd")
    features = np.hstack([data.features["weak"], data.features["strong"]])
    classifier = ZooClassifier({"weak": slice(0, 24), "strong": range(24, 48)})
    pipeline = make_pipeline(StandardScaler(), classifier)
    with sklearn.config_context(enable_metadata_routing=True):
        cv_results = cross_validate(
            pipeline,
            features,
            data.labels,
            cv=LeaveOneGroupOut(),
            params={"groups": data.domains},
            return_estimator=True,
        )
    assert cv_results["test_score"].mean() > 0.85
    assert {fitted[-1].roles_.main for fitted in cv_results["estimator"]} == {("strong",)}


def test_estimator_matches_fit():
    data = make_shortcut_features()
    features = np.hstack(list(data.features.values()))
    estimator = ZooClassifier([24, 256]).fit(torch.tensor(features), data.labels, groups=data.domains)
    expected = shiftzoo.fit(**data.fit_kwargs).predict_proba(data.features)
    np.testing.assert_allclose(estimator.predict_proba(features), expected, atol=1e-4)
