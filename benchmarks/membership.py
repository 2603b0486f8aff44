"""Measure membership inference on an export: the ROC AUC of its training rows against others of the same domains.

The subspace attacks score a row by its distance from the span of a stored matrix. The other attacks threshold the OOD
score and the confidence. 0.5 is chance.
"""

import argparse
import itertools
import logging

import numpy as np
import pandas as pd
import torch
from shortcut_task import read_features_directory
from sklearn.metrics import roc_auc_score

import shiftzoo
from shiftzoo.export.privacy import remove_private_data

MEMBER_COUNTS = (30, 150, 1000)
NONMEMBER_COUNT = 400


def measure_residuals(features, basis):
    """Measure the fraction of each row's squared length that lies outside of the orthonormal columns of `basis`."""
    return 1 - (features @ basis).square().sum(1) / features.square().sum(1)


def compute_subspace_distances(run, features, member_count):
    """Compute each row's distance from the domains' bases, uncentered and centered, and from the Gram eigenvectors."""
    uncentered_distances = []
    centered_distances = []
    for domain in run.ood_detector.domains:
        gaussian = domain.gaussian
        standardized = (features - gaussian.mean) / getattr(gaussian, "scale", 1)
        uncentered_distances.append(measure_residuals(features, gaussian.basis))
        centered_distances.append(standardized.square().sum(1) * measure_residuals(standardized, gaussian.basis))
    scaled_features = run.feature_space.transform(run.feature_space.split(features))
    eigenvectors = torch.linalg.eigh(run.moments.gram).eigenvectors.flip(1).float()
    stored_rank = 1 + member_count // 100
    full_rank = min(member_count, len(eigenvectors) // 2)
    return {
        "subspace: bases": torch.stack(uncentered_distances).amin(0),
        "subspace: bases and means": torch.stack(centered_distances).amin(0),
        "subspace: Gram, its stored rank": measure_residuals(scaled_features, eigenvectors[:, :stored_rank]),
        "subspace: Gram, full rank": measure_residuals(scaled_features, eigenvectors[:, :full_rank]),
    }


def measure_draw(features, labels, domains, member_count, seed, is_exported):
    """Fit a run on `member_count` random rows, and return the ROC AUC of each attack."""
    rng = np.random.default_rng(seed)
    # No class may have a single row, which would be left out of the export.
    common_classes = pd.Series(labels).value_counts().index[: member_count // 10]
    candidate_indices = np.flatnonzero(np.isin(labels, common_classes))
    indices = rng.permutation(candidate_indices)[: member_count + NONMEMBER_COUNT]
    member_indices = indices[:member_count]
    run = shiftzoo.fit(features[member_indices], labels=labels[member_indices], domains=domains[member_indices]).run
    if is_exported:
        run = remove_private_data(run)

    query_features = torch.from_numpy(features[indices])
    is_member = np.arange(len(indices)) < member_count
    predictions = run.predict_from_features(run.feature_space.split(query_features))
    subspace_distances = compute_subspace_distances(run, query_features, member_count)
    membership_scores = {name: -distances for name, distances in subspace_distances.items()}
    membership_scores["OOD score"] = -predictions.ood_scores
    membership_scores["confidence"] = predictions.probabilities.amax(1)
    return {name: roc_auc_score(is_member, scores) for name, scores in membership_scores.items()}


def main():
    """Print each attack's mean and maximum ROC AUC by the number of training rows."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+")
    parser.add_argument("--zoo")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--run", action="store_true", help="attack the run itself, and not its export")
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    rows = []
    for directory in arguments.features:
        samples, features = read_features_directory(directory, arguments.zoo)
        labels = samples.label.to_numpy(str)
        domains = samples.domain.to_numpy(str)
        for matrix, member_count in itertools.product(features.values(), MEMBER_COUNTS):
            draws = [
                measure_draw(matrix, labels, domains, member_count, seed, is_exported=not arguments.run)
                for seed in range(arguments.draws)
            ]
            rows.append({"rows": member_count, **pd.DataFrame(draws).mean()})
    summary = pd.DataFrame(rows).groupby("rows").agg(["mean", "max"])
    print("The mean over sets and models, and the worst of them.")
    print(summary.T.round(3).to_string())


if __name__ == "__main__":
    main()
