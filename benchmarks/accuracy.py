"""Compare `fit` at its defaults with scikit-learn's ridge, tuned ridge and logistic regression on the zoo's best model.

Each domain is held out in turn. With --shortcut N, `new_site` is held out, on N draws of the shortcut task.
"""

import argparse
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from shortcut_task import NEW_SITE, make_shortcut_task, read_features_directory
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.preprocessing import normalize

import shiftzoo
from shiftzoo.metrics.scores import compute_calibration_error
from shiftzoo.readers.dispatch import read_inputs

RIDGE_STRENGTHS = (1, 0.3, 0.1, 0.01)


@dataclass(frozen=True)
class Task:
    """A table of samples, each model's features of them, and the domain to hold out."""

    samples: pd.DataFrame
    features: dict[str, np.ndarray]
    test_domain: str


def compute_ridge_accuracy(features, labels, is_train, is_test, strength=1.0):
    """Fit ridge on the L2-normalized training rows, and return its accuracy on the test rows."""
    features = normalize(features)
    alpha = strength * features[is_train].var(0).mean() * is_train.sum()
    model = RidgeClassifier(alpha=alpha).fit(features[is_train], labels[is_train])
    return model.score(features[is_test], labels[is_test])


def compute_tuned_ridge_accuracy(features, labels, domains, is_test):
    """Return the test accuracy of ridge at the strength that leave-one-domain-out validation selects."""

    def cross_validate(strength):
        accuracies = []
        for domain in np.unique(domains[~is_test]):
            is_validation = domains == domain
            is_train = ~is_test & ~is_validation
            accuracies.append(compute_ridge_accuracy(features, labels, is_train, is_validation, strength))
        return np.mean(accuracies)

    best_strength = max(RIDGE_STRENGTHS, key=cross_validate)
    return compute_ridge_accuracy(features, labels, ~is_test, is_test, best_strength)


def compute_oracle_score(tasks, model_name):
    """Return ridge's mean test accuracy on one model's features, by which the baselines' model is selected."""
    accuracies = []
    for task in tasks:
        labels = task.samples.label.to_numpy(str)
        is_test = (task.samples.domain == task.test_domain).to_numpy()
        accuracies.append(compute_ridge_accuracy(task.features[model_name], labels, ~is_test, is_test))
    return np.mean(accuracies)


def measure_task(task, baseline_model, manifest):
    """Return one row of results, with the metrics in percent. `manifest` gives `fit` each model's cost."""
    labels = task.samples.label.to_numpy(str)
    domains = task.samples.domain.to_numpy(str)
    is_test = domains == task.test_domain

    inputs = replace(read_inputs(task.features), manifest=manifest)
    predictor = shiftzoo.fit(inputs, labels=labels, domains=domains, test_domain=task.test_domain)
    results = predictor.results
    predictions = predictor.predict({name: matrix[is_test] for name, matrix in task.features.items()})
    is_wrong = predictions.label.to_numpy() != labels[is_test]
    is_flagged = predictions.unfamiliar.to_numpy(bool)

    baseline_features = task.features[baseline_model]
    logistic_model = LogisticRegression(max_iter=1000).fit(baseline_features[~is_test], labels[~is_test])
    is_logistic_correct = logistic_model.predict(baseline_features[is_test]) == labels[is_test]
    logistic_confidences = logistic_model.predict_proba(baseline_features[is_test]).max(1)

    metrics = {
        "auto": 1 - is_wrong.mean(),
        "ridge": compute_ridge_accuracy(baseline_features, labels, ~is_test, is_test),
        "tuned": compute_tuned_ridge_accuracy(baseline_features, labels, domains, is_test),
        "logistic": is_logistic_correct.mean(),
        "expected": results.expected,
        "low": results.interval[0],
        "high": results.interval[1],
        "ece": compute_calibration_error(predictions.confidence.to_numpy(), ~is_wrong),
        "logistic_ece": compute_calibration_error(logistic_confidences, is_logistic_correct),
        "flagged": is_flagged.mean(),
        "wrong_if_flagged": is_wrong[is_flagged].mean() if is_flagged.any() else np.nan,
        "wrong_if_not": is_wrong[~is_flagged].mean() if not is_flagged.all() else np.nan,
        "separability": results.separability,
    }
    return {
        "held_out": task.test_domain,
        **{name: 100 * value for name, value in metrics.items()},
        "main": next(iter(predictor.models)),
        "setting": str(results.chosen.setting),
    }


def make_tasks(samples, features, shortcut_draw_count):
    """Make the draws of the shortcut task, or else one task for `new_site` or for each domain."""
    if shortcut_draw_count:
        return [Task(*make_shortcut_task(samples, features, seed), NEW_SITE) for seed in range(shortcut_draw_count)]
    if NEW_SITE in set(samples.domain):
        return [Task(samples, features, NEW_SITE)]
    return [Task(samples, features, domain) for domain in sorted(samples.domain.unique())]


def main():
    """Print the results of each task, and their mean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("--zoo")
    parser.add_argument("--shortcut", type=int, default=0)
    arguments = parser.parse_args()
    samples, features = read_features_directory(arguments.features, arguments.zoo)
    tasks = make_tasks(samples, features, arguments.shortcut)
    baseline_model = max(features, key=lambda model_name: compute_oracle_score(tasks, model_name))
    manifest = read_inputs(arguments.features).manifest
    table = pd.DataFrame([measure_task(task, baseline_model, manifest) for task in tasks])
    table.loc["mean"] = table.mean(numeric_only=True)
    print(f"Baselines on {baseline_model}")
    print(table.round(2).to_string(na_rep="", index=False))


if __name__ == "__main__":
    main()
