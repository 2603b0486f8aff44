"""Convert a features directory into the shortcut task.

Each class is assigned one of the original domains as its majority style. Three sites show a class in that style 95%,
90% and 80% of the time, and `new_site` never does.

    python benchmarks/shortcut_task.py FEATURES OUT [SEED]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

MAJORITY_STYLE_FRACTIONS = {"site_0": 0.95, "site_1": 0.9, "site_2": 0.8}
NEW_SITE = "new_site"
MAX_TRAINING_SITE_ROWS_PER_CLASS = 70
MAX_NEW_SITE_ROWS_PER_CLASS = 300


def read_features_directory(directory, zoo=None):
    """Return the table of samples, and the float32 feature matrix of each model in `zoo` (by default, of all)."""
    directory = Path(directory)
    samples = pd.read_csv(directory / "samples.csv", dtype=str, keep_default_na=False)
    model_names = zoo.split(",") if zoo else sorted(path.stem for path in directory.glob("*.npy"))
    features = {name: np.load(directory / f"{name}.npy").astype(np.float32) for name in model_names}
    return samples, features


def make_shortcut_task(samples, features, seed):
    """Return the samples and the features of one random draw of the shortcut task."""
    rng = np.random.default_rng(seed)
    styles = np.resize(samples.domain.unique(), samples.label.nunique())
    majority_styles = rng.permutation(styles)
    samples_by_class = samples.sample(frac=1, random_state=seed).groupby("label")
    parts = []
    for style, (_, class_samples) in zip(majority_styles, samples_by_class, strict=True):
        majority_samples = class_samples[class_samples.domain == style]
        minority_samples = class_samples[class_samples.domain != style]
        row_count = min(MAX_TRAINING_SITE_ROWS_PER_CLASS, len(majority_samples) // len(MAJORITY_STYLE_FRACTIONS))
        for site, fraction in MAJORITY_STYLE_FRACTIONS.items():
            majority_count = round(row_count * fraction)
            minority_count = row_count - majority_count
            parts.append(majority_samples[:majority_count].assign(domain=site))
            parts.append(minority_samples[:minority_count].assign(domain=site))
            majority_samples = majority_samples[majority_count:]
            minority_samples = minority_samples[minority_count:]
        parts.append(minority_samples[:MAX_NEW_SITE_ROWS_PER_CLASS].assign(domain=NEW_SITE))
    task_samples = pd.concat(parts).sort_index()
    task_features = {name: matrix[task_samples.index] for name, matrix in features.items()}
    return task_samples.reset_index(drop=True), task_features


def main():
    """Write one draw of the task as a features directory."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features")
    parser.add_argument("out", type=Path)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    samples, features = read_features_directory(arguments.features)
    task_samples, task_features = make_shortcut_task(samples, features, arguments.seed)
    arguments.out.mkdir()
    task_samples.to_csv(arguments.out / "samples.csv", index=False)
    for name, matrix in task_features.items():
        np.save(arguments.out / f"{name}.npy", matrix)


if __name__ == "__main__":
    main()
