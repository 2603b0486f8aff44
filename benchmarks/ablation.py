"""Measure what each component of `auto` adds, under natural shift and on five draws of the shortcut task.

python benchmarks/ablation.py FEATURES MAIN,AUXILIARY
"""

import argparse

import numpy as np
import pandas as pd
from shortcut_task import NEW_SITE, make_shortcut_task, read_features_directory

from shiftzoo.features.store import StoredFeatures
from shiftzoo.methods.auto import Auto
from shiftzoo.methods.paper import Both
from shiftzoo.pipeline.stages import HeadConfig, Pipeline
from shiftzoo.ranking.roles import Roles
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU

SHORTCUT_DRAW_COUNT = 5
HEAD_SETTINGS = {
    "ridge": {"strength": 1},
    "+ reweighting": {"strength": 1, "power": 0.5},
    "+ weaker ridge, HSIC 0.1": {"strength": 0.3, "power": 0.5, "penalty": 0.1},
    "+ HSIC 0.3": {"strength": 0.3, "power": 0.5, "penalty": 0.3},
}


def make_method(*settings):
    """Make a method that selects among these closed-form settings by validation score."""
    method = Both()
    method.closed_form = settings
    return method


def measure_accuracies(samples, features, test_domain):
    """Return each method's accuracy on `test_domain`, in percent. `features` has the main model, then the auxiliary."""
    main_model, auxiliary_model = features
    roles = Roles((main_model,), auxiliary_model, auxiliary_model)
    is_test = (samples.domain == test_domain).to_numpy()
    dataset = read_dataset(features, samples.label, samples.domain)
    store = StoredFeatures(dataset.inputs, CPU)
    pipeline = Pipeline(dataset.filter_rows(~is_test), store, seed=0)

    methods = {name: make_method(setting) for name, setting in HEAD_SETTINGS.items()}
    methods["best validation score"] = make_method(*HEAD_SETTINGS.values())
    methods["auto"] = Auto()
    accuracies = {}
    for name, method in methods.items():
        selection = pipeline.select_head(HeadConfig(method, "linear", roles))
        classifier = pipeline.train_head(selection).classifier
        predictions = classifier.compute_store_logits(store, dataset.row_ids[is_test]).argmax(1).numpy()
        accuracies[name] = 100 * np.mean(predictions == dataset.labels[is_test])
    return accuracies


def main():
    """Print each method's mean accuracy on both tasks."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features")
    parser.add_argument("zoo", nargs="?")
    arguments = parser.parse_args()
    samples, features = read_features_directory(arguments.features, arguments.zoo)
    natural_results = [measure_accuracies(samples, features, domain) for domain in samples.domain.unique()]
    shortcut_results = []
    for seed in range(SHORTCUT_DRAW_COUNT):
        task_samples, task_features = make_shortcut_task(samples, features, seed)
        shortcut_results.append(measure_accuracies(task_samples, task_features, NEW_SITE))
    means = {"natural": pd.DataFrame(natural_results).mean(), "shortcut": pd.DataFrame(shortcut_results).mean()}
    print(pd.DataFrame(means).round(1))


if __name__ == "__main__":
    main()
