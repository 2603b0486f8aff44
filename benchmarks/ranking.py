"""Measure how well each ranking score predicts held-out accuracy, with each domain held out in turn.

python benchmarks/ranking.py FEATURES
"""

import argparse
import itertools

import numpy as np
import pandas as pd
from accuracy import compute_ridge_accuracy
from scipy.stats import kendalltau

from shiftzoo.data.folds import prepare_training_set
from shiftzoo.features.store import StoredFeatures
from shiftzoo.ranking.profiles import rank_zoo
from shiftzoo.readers.dispatch import read_dataset
from shiftzoo.runtime.device import CPU

SUBSET_SIZE = 3


def compute_mean_regret(scores, accuracies):
    """Compute the accuracy lost by selecting the top-scoring model, averaged over all subsets of `SUBSET_SIZE`."""
    regrets = []
    for subset in itertools.combinations(range(len(scores)), SUBSET_SIZE):
        indices = list(subset)
        selected_index = indices[scores[indices].argmax()]
        regrets.append(accuracies[indices].max() - accuracies[selected_index])
    return np.mean(regrets)


def measure_domain(dataset, store, domain_index):
    """Rank the models without one domain, and yield each score's agreement with ridge's accuracy on that domain."""
    is_test = dataset.domains == domain_index
    training_data = prepare_training_set(dataset.filter_rows(~is_test), 0)
    profiles = rank_zoo(training_data, store, None, zood=True).models
    accuracies = np.empty(len(profiles))
    for index, profile in enumerate(profiles):
        features = store.get(profile.name, dataset.row_ids).numpy()
        accuracies[index] = compute_ridge_accuracy(features, dataset.labels, ~is_test, is_test)
    scores_by_name = {
        "ours": -np.arange(len(profiles)),  # `profiles` is in rank order
        "LogME": np.array([profile.zood.logme for profile in profiles]),
        "ZooD": np.array([profile.zood.score for profile in profiles]),
    }
    for name, scores in scores_by_name.items():
        yield {
            "score": name,
            "Kendall's tau": kendalltau(scores, accuracies).statistic,
            "points lost": 100 * compute_mean_regret(scores, accuracies),
        }


def main():
    """Print each score's mean over the held-out domains."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features")
    arguments = parser.parse_args()
    dataset = read_dataset(arguments.features)
    store = StoredFeatures(dataset.inputs, CPU)
    rows = []
    for domain_index in range(len(dataset.domain_names)):
        rows.extend(measure_domain(dataset, store, domain_index))
    print(pd.DataFrame(rows).groupby("score").mean().round(3))


if __name__ == "__main__":
    main()
