"""Measure two rounds of `pick` and `adapt` at sites whose rows are grouped in units, scored on unseen units.

Each held-out domain becomes 60 simulated patients of 30 rows. A patient's rows are one real row's features plus noise.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from shortcut_task import read_features_directory

import shiftzoo

PATIENT_COUNT = 30  # for adaptation, and as many again for the test
ROWS_PER_PATIENT = 30
ROUND_COUNT = 2
LABELS_PER_ROUND = 25
NOISE_SCALE = 0.5  # within a patient, as a fraction of each column's standard deviation


def measure_draw(predictor, domain_features, domain_labels, seed):
    """Adapt on simulated patients, and compare the estimated accuracy with the accuracy on unseen patients."""
    rng = np.random.default_rng(seed)
    source_indices = rng.choice(len(domain_features), 2 * PATIENT_COUNT, replace=False)
    patient_ids = np.repeat(source_indices, ROWS_PER_PATIENT)
    patient_means = domain_features[patient_ids]
    noise = NOISE_SCALE * domain_features.std(0) * rng.normal(size=patient_means.shape)
    features = (patient_means + noise).astype(np.float32)
    labels = domain_labels[patient_ids]
    site_indices, test_indices = np.split(np.arange(len(patient_ids)), 2)

    for _ in range(ROUND_COUNT):
        picked_indices = predictor.pick(features[site_indices], LABELS_PER_ROUND, seed=seed).id.astype(int)
        label_table = pd.DataFrame(
            {"id": picked_indices, "label": labels[picked_indices], "unit": patient_ids[picked_indices]}
        )
        predictor = predictor.adapt(features[site_indices], label_table)

    test_accuracy = np.mean(predictor.predict(features[test_indices]).label == labels[test_indices])
    estimated_accuracy = predictor.verdict.accuracy
    lower_bound, upper_bound = predictor.verdict.interval
    return {
        "verdict": estimated_accuracy,
        "new patients": test_accuracy,
        "held": lower_bound <= test_accuracy <= upper_bound,
        "width": upper_bound - lower_bound,
        "no verdict": estimated_accuracy is None,
    }


def measure_dataset(directory, model_name, draw_count):
    """Yield the metrics of each draw at each held-out domain of a features directory."""
    samples, features = read_features_directory(directory, model_name)
    matrix = features[model_name]
    labels = samples.label.to_numpy(str)
    domains = samples.domain.to_numpy(str)
    for domain in np.unique(domains):
        is_site = domains == domain
        predictor = shiftzoo.fit(matrix[~is_site], labels=labels[~is_site], domains=domains[~is_site])
        for seed in range(draw_count):
            metrics = measure_draw(predictor, matrix[is_site], labels[is_site], seed)
            yield {"set": directory.name, **metrics}


def main():
    """Print each dataset's mean metrics, in percent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+", type=Path)
    parser.add_argument("--model", default="dinov2-small")
    parser.add_argument("--draws", type=int, default=10)
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    rows = []
    for directory in arguments.features:
        rows.extend(measure_dataset(directory, arguments.model, arguments.draws))
    table = pd.DataFrame(rows).set_index("set").astype(float)
    means = 100 * table.groupby("set", sort=False).mean()
    means.loc["mean"] = means.mean()
    print(means.round(1).to_string())


if __name__ == "__main__":
    main()
