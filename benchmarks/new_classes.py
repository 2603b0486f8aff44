"""Measure how often rows of an unseen class are flagged as unfamiliar, with each class left out of training in turn.

A third of the other classes' rows are held out, to count false alarms. "look alone" uses only the distance from the
nearest domain, at the threshold that gives the flag's false-alarm rate.
"""

import argparse
import logging

import numpy as np
import pandas as pd
import torch
from shortcut_task import read_features_directory

import shiftzoo

TRAINING_FRACTION = 2 / 3


def measure_unseen_class(features, labels, domains, unseen_class):
    """Fit without `unseen_class`, and return both detection rates and the false-alarm rate."""
    is_sampled = np.random.default_rng(0).random(len(labels)) < TRAINING_FRACTION
    is_train = is_sampled & (labels != unseen_class)
    predictor = shiftzoo.fit(features[is_train], labels=labels[is_train], domains=domains[is_train])

    run = predictor.run
    predictions = run.predict_from_features(run.feature_space.split(torch.from_numpy(features[~is_train])))
    is_unseen = labels[~is_train] == unseen_class
    is_flagged = predictions.is_ood.numpy()
    false_alarm_rate = is_flagged[~is_unseen].mean()
    domain_distances = predictions.mahalanobis_ratios.amin(1).numpy()
    distance_threshold = np.quantile(domain_distances[~is_unseen], 1 - false_alarm_rate)
    return {
        "flagged": is_flagged[is_unseen].mean(),
        "false alarms": false_alarm_rate,
        "look alone": np.mean(domain_distances[is_unseen] > distance_threshold),
    }


def main():
    """Print the rates of each class and their mean, in percent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features")
    parser.add_argument("model")
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    samples, features = read_features_directory(arguments.features, arguments.model)
    matrix = features[arguments.model]
    labels = samples.label.to_numpy(str)
    domains = samples.domain.to_numpy(str)
    rates = {name: measure_unseen_class(matrix, labels, domains, name) for name in np.unique(labels)}
    table = pd.DataFrame(rates).T
    table.loc["mean"] = table.mean()
    print((100 * table).round(1).to_string())


if __name__ == "__main__":
    main()
