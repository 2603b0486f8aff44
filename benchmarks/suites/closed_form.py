"""Time the head search against GridSearchCV, and the shift scores against the same fits in scikit-learn."""

import numpy as np
import torch
from shortcut_task import read_features_directory
from sklearn.covariance import LedoitWolf
from sklearn.linear_model import BayesianRidge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.preprocessing import normalize

from shiftzoo import feature_shift
from shiftzoo.data import RowMap, Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds
from shiftzoo.heads.closed_form import ClosedFormFitter
from shiftzoo.heads.search import HeadFeatures
from shiftzoo.readers import read_dataset
from shiftzoo.shift.scores import SHIFT_SPLIT_COUNT
from suites import measure_seconds, time_call

RIDGE_STRENGTHS = np.logspace(-2, 2, 9)
REPEAT_COUNT = 3


def search_with_shiftzoo(features, dataset):
    """Return the best leave-one-domain-out accuracy over `RIDGE_STRENGTHS`, from shiftzoo's closed-form solver."""
    validation = Validation.from_folds(dataset, build_leave_one_group_out_folds(dataset), dataset.classes, "accuracy")
    head_features = HeadFeatures(RowMap(dataset.row_ids, torch.from_numpy(features)))
    fitter = ClosedFormFitter(dataset, head_features)
    candidates = fitter.search([{"strength": strength} for strength in RIDGE_STRENGTHS], validation)
    return max(validation.score(candidate.correct) for candidate in candidates)


def search_with_sklearn(features, labels, domains):
    """Return the best leave-one-domain-out accuracy over the equivalent alphas, from GridSearchCV."""
    training_fraction = 1 - 1 / (domains.max() + 1)
    alphas = RIDGE_STRENGTHS * features.var(0).mean() * len(features) * training_fraction
    search = GridSearchCV(RidgeClassifier(), {"alpha": alphas}, cv=LeaveOneGroupOut(), refit=False)
    return search.fit(features, labels, groups=domains).best_score_


def fit_shift_models_with_sklearn(features, labels, domains):
    """Fit the models of one split of `feature_shift`, without the floor and the calibration that it also computes."""
    for domain in np.unique(domains):
        indices = np.random.default_rng(0).permutation(np.flatnonzero(domains == domain))
        train_indices = indices[len(indices) // 5 :]
        gaussian = LedoitWolf().fit(features[train_indices])
        centered = features - gaussian.location_
        np.einsum("ij,ij->i", centered @ gaussian.precision_, centered)  # squared Mahalanobis distances
        for label in np.unique(labels):
            model = BayesianRidge(fit_intercept=False).fit(features[train_indices], labels[train_indices] == label)
            model.predict(features)


def time_search(search, features, *args):
    """Return the seconds and the score of the fastest of `REPEAT_COUNT` searches on normalized features."""
    return min(time_call(search, normalize(features), *args) for _ in range(REPEAT_COUNT))


def run_suite(features_directory, zoo=None):
    """Print both comparisons for each model."""
    samples, features_by_model = read_features_directory(features_directory, zoo)
    _, labels = np.unique(samples.label, return_inverse=True)
    _, domains = np.unique(samples.domain, return_inverse=True)
    for model_name, features in features_by_model.items():
        dataset = read_dataset(features, labels, domains)
        sklearn_seconds, sklearn_score = time_search(search_with_sklearn, features, labels, domains)
        shiftzoo_seconds, shiftzoo_score = time_search(search_with_shiftzoo, features, dataset)
        print(
            f"{model_name} search: {sklearn_seconds:.2f} s and {shiftzoo_seconds:.2f} s, "
            f"{sklearn_seconds / shiftzoo_seconds:.1f}x; {sklearn_score:.2%} and {shiftzoo_score:.2%}"
        )

        sklearn_seconds = SHIFT_SPLIT_COUNT * measure_seconds(fit_shift_models_with_sklearn, features, labels, domains)
        shiftzoo_seconds = measure_seconds(feature_shift, features, labels, domains)
        print(
            f"{model_name} shift: {sklearn_seconds:.1f} s (one split, scaled) and {shiftzoo_seconds:.1f} s, "
            f"{sklearn_seconds / shiftzoo_seconds:.1f}x",
            flush=True,
        )
