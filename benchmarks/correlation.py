"""Measure how often the test of correlation shift rejects at the 5% level, on 600 rows of real features.

Two domains are drawn at random from one features directory. They are left unchanged, or given different class priors,
or a fifth of one domain's labels are changed to the next class.

    python benchmarks/correlation.py FEATURES... [--zoo A,B] [--draws 40]
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import pandas as pd
from shortcut_task import read_features_directory

from shiftzoo import feature_shift

ROW_COUNT = 600
SIGNIFICANCE_LEVEL = 0.05
RELABELED_FRACTION = 0.2
CASES = ("random halves", "class shares", "moved labels")


def draw_domains(labels, case, rng):
    """Draw `ROW_COUNT` rows for one of `CASES`, and return their indices, labels and domains (0 or 1)."""
    class_count = labels.max() + 1
    indices = rng.choice(len(labels), ROW_COUNT, replace=False)
    sample_labels = labels[indices]
    domains = np.arange(ROW_COUNT) % 2
    if case == "class shares":
        second_domain_probabilities = rng.permutation(np.linspace(0.15, 0.85, class_count))
        domains = (rng.random(ROW_COUNT) < second_domain_probabilities[sample_labels]).astype(int)
    elif case == "moved labels":
        is_relabeled = (domains == 1) & (rng.random(ROW_COUNT) < RELABELED_FRACTION)
        sample_labels = (sample_labels + is_relabeled) % class_count
    return indices, sample_labels, domains


def measure_draw(features, labels, case, seed):
    """Return whether the test rejects (0 or 100), and both estimates of correlation shift."""
    indices, sample_labels, domains = draw_domains(labels, case, np.random.default_rng(seed))
    shift = feature_shift(features[indices], sample_labels, domains, seed=seed)
    return {
        "alarms, %": 100 * (shift.correlation_p_value <= SIGNIFICANCE_LEVEL),
        "paper": shift.correlation_shift,
        "excess": shift.excess_correlation_shift,
    }


def main():
    """Print the mean over draws for each dataset, model and case."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", nargs="+", type=Path)
    parser.add_argument("--zoo")
    parser.add_argument("--draws", type=int, default=40)
    arguments = parser.parse_args()
    rows = []
    for directory in arguments.features:
        samples, features = read_features_directory(directory, arguments.zoo)
        _, labels = np.unique(samples.label, return_inverse=True)
        for model_name, case, seed in itertools.product(features, CASES, range(arguments.draws)):
            metrics = measure_draw(features[model_name], labels, case, seed)
            rows.append({"data": directory.name, "model": model_name, "case": case, **metrics})
    means = pd.DataFrame(rows).groupby(["data", "model", "case"]).mean()
    print(means.unstack().round(2).to_string())


if __name__ == "__main__":
    main()
