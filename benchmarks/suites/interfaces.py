"""Time the same fit through each interface, against a scikit-learn search over models and logistic regressions."""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
from shortcut_task import read_features_directory
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.preprocessing import normalize

from shiftzoo import ZooClassifier, fit
from suites import measure_seconds

HELP_REPEAT_COUNT = 5


def run_command(*arguments):
    """Run a shiftzoo command in a subprocess."""
    subprocess.run([sys.executable, "-m", "shiftzoo", *arguments], check=True, capture_output=True)


def search_with_sklearn(features, samples):
    """Run a leave-one-domain-out grid search of logistic regression on each model's features."""
    for matrix in features.values():
        search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": [0.1, 1, 10, 100]}, cv=LeaveOneGroupOut())
        search.fit(normalize(matrix), samples.label.to_numpy(str), groups=samples.domain)


def run_suite(features_directory, zoo=None):
    """Print the time of `--help` and of each interface."""
    samples, features = read_features_directory(features_directory, zoo)
    estimator = ZooClassifier([matrix.shape[1] for matrix in features.values()])
    help_seconds = min(measure_seconds(run_command, "--help") for _ in range(HELP_REPEAT_COUNT))
    print(f"--help: {help_seconds:.2f} s")
    concatenated_features = np.hstack(list(features.values()))
    with tempfile.TemporaryDirectory() as run_directory:
        fit_arguments = ["fit", features_directory, "--zoo", ",".join(features), "--out", run_directory]
        interfaces = {
            "scikit-learn": partial(search_with_sklearn, features, samples),
            "estimator": partial(estimator.fit, concatenated_features, samples.label, samples.domain),
            "Python": partial(fit, features_directory, zoo=zoo),
            "command, with report": partial(run_command, *fit_arguments),
            "predict command": partial(run_command, "predict", run_directory, features_directory),
        }
        for name, function in interfaces.items():
            print(f"{name}: {measure_seconds(function):.1f} s", flush=True)
