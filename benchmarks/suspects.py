"""Compare the average precision of suspects.csv with cleanlab's, when a tenth of the labels are flipped.

cleanlab must be installed. It ranks every row, from five-fold logistic regression on the features of the model that
`fit` selected. It is shown at its defaults, and at the best combination of raw or normalized features and its three
scoring methods.
"""

import argparse
import logging
import warnings

import numpy as np
import pandas as pd
from cleanlab.rank import get_label_quality_scores
from shortcut_task import read_features_directory
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

import shiftzoo

FLIPPED_FRACTION = 0.1
DEFAULT_CLEANLAB_METHOD = "self_confidence"
CLEANLAB_METHODS = (DEFAULT_CLEANLAB_METHOD, "normalized_margin", "confidence_weighted_entropy")


def flip_labels(labels, rng):
    """Change a random `FLIPPED_FRACTION` of the labels, and return all class indices and the mask of changed rows."""
    classes, true_labels = np.unique(labels, return_inverse=True)
    is_flipped = rng.random(len(true_labels)) < FLIPPED_FRACTION
    offsets = rng.integers(1, len(classes), len(true_labels))
    wrong_labels = (true_labels + offsets) % len(classes)
    return np.where(is_flipped, wrong_labels, true_labels), is_flipped


def measure_draw(samples, features, seed):
    """Return the average precision of shiftzoo and of each cleanlab variant, on one draw of flipped labels."""
    noisy_labels, is_flipped = flip_labels(samples.label, np.random.default_rng(seed))
    predictor = shiftzoo.fit(features, labels=noisy_labels, domains=samples.domain)
    issue_scores = np.zeros(len(noisy_labels))
    for suspect in predictor.results.suspects:
        issue_scores[int(suspect.id)] = suspect.score
    average_precisions = {"shiftzoo": average_precision_score(is_flipped, issue_scores)}

    main_model = next(iter(predictor.models))
    feature_variants = {"raw": features[main_model], "normalized": normalize(features[main_model])}
    for variant_name, matrix in feature_variants.items():
        folds = StratifiedKFold(5, shuffle=True, random_state=seed)
        probabilities = cross_val_predict(LogisticRegression(), matrix, noisy_labels, cv=folds, method="predict_proba")
        for method in CLEANLAB_METHODS:
            quality_scores = get_label_quality_scores(noisy_labels, probabilities, method=method)
            average_precisions[f"{variant_name} {method}"] = average_precision_score(is_flipped, -quality_scores)
    return average_precisions


def main():
    """Print each dataset's mean average precision, in percent."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+")
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")  # logistic regression at its defaults may not converge
    for directory in arguments.features:
        samples, features = read_features_directory(directory)
        draws = [measure_draw(samples, features, seed) for seed in range(arguments.draws)]
        means = 100 * pd.DataFrame(draws).mean()
        default_score = means[f"raw {DEFAULT_CLEANLAB_METHOD}"]
        best_score = means.drop("shiftzoo").max()
        print(f"{directory}: ours {means['shiftzoo']:.1f}, cleanlab {default_score:.1f}, at its best {best_score:.1f}")


if __name__ == "__main__":
    main()
