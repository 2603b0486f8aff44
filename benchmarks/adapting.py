"""Measure `adapt` at each held-out domain: adapt on one half of its rows and score the other half, over several draws.

--skada adds four methods of skada, which must be installed. --bundle adapts from the statistics of an export.
--each-model compares only `adapt` and weighted ridge, for one model at a time.
"""

import argparse
import itertools
import logging
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from shortcut_task import read_features_directory
from sklearn.linear_model import RidgeClassifier
from sklearn.preprocessing import normalize

import shiftzoo
from shiftzoo.export.privacy import remove_private_data
from shiftzoo.readers.dispatch import read_inputs

TARGET_ACCURACY = 0.9
# The class distributions of a simulated site. "own", the domain's original distribution, is a row name in the output.
ORIGINAL_DISTRIBUTION = "own"
CLASS_DISTRIBUTIONS = ("dominant", "skewed", ORIGINAL_DISTRIBUTION)
DOMINANT_CLASS_FRACTION = 0.9
MIN_COMMON_CLASS_SIZE = 10
MIN_SITE_ROW_COUNT = 20
LABEL_COUNT = 25
SITE_SAMPLE_WEIGHT = 10  # of a labeled site row in the "tenfold" baseline, against 1 for a training row
MAX_SKADA_TRAINING_ROW_COUNT = 2000  # limits skada's running time
# skada marks source domains with positive integers, target domains with negative ones, and missing labels with -1.
SKADA_SOURCE_DOMAIN = 1
SKADA_TARGET_DOMAIN = -2
SKADA_MISSING_LABEL = -1


@dataclass(frozen=True)
class Samples:
    """The main models' concatenated features, and the labels.

    `normalized_features`, which the baselines use, has each model's block scaled to unit length.
    """

    features: np.ndarray
    normalized_features: np.ndarray
    labels: np.ndarray

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, indices):
        return Samples(self.features[indices], self.normalized_features[indices], self.labels[indices])


def split_site(labels, rng, distribution):
    """Subsample a domain to a class distribution, and return the indices of two random halves.

    "skewed" draws the class priors from Dirichlet(0.5), and "dominant" gives one class `DOMINANT_CLASS_FRACTION`. A
    rare class is never the dominant one.
    """
    classes, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    second_largest_size = np.sort(class_sizes)[-2]
    common_classes = np.flatnonzero(class_sizes >= min(MIN_COMMON_CLASS_SIZE, second_largest_size))
    keep_probabilities = np.ones(len(classes))
    if distribution == "skewed":
        keep_probabilities = rng.dirichlet(np.full(len(classes), 0.5)) / class_sizes
        keep_probabilities /= keep_probabilities[common_classes].max()
    elif distribution == "dominant":
        dominant_class = rng.choice(common_classes)
        keep_probabilities *= (1 - DOMINANT_CLASS_FRACTION) / (len(labels) - class_sizes[dominant_class])
        keep_probabilities[dominant_class] = DOMINANT_CLASS_FRACTION / class_sizes[dominant_class]
        keep_probabilities /= keep_probabilities.max()
    is_kept = rng.random(len(labels)) < keep_probabilities[class_indices]
    indices = rng.permutation(np.flatnonzero(is_kept))
    return indices[::2], indices[1::2]


def fit_ridge(features, labels, sample_weights=None):
    """Fit ridge with alpha equal to the mean weighted variance times the total weight."""
    if sample_weights is None:
        sample_weights = np.ones(len(features))
    mean = np.average(features, axis=0, weights=sample_weights)
    variance = np.average((features - mean) ** 2, axis=0, weights=sample_weights).mean()
    return RidgeClassifier(alpha=variance * sample_weights.sum()).fit(features, labels, sample_weights)


def measure_skada_gains(train, site, test, rng):
    """Return the test accuracy that each of skada's adapters adds to the same ridge head."""
    import skada

    adapters = {
        "CORAL": skada.CORALAdapter(),
        "linear OT": skada.LinearOTMappingAdapter(reg=float(train.normalized_features.var(0).mean())),
        "subspace": skada.SubspaceAlignmentAdapter(min(100, len(site) - 1)),
        "reweighting": skada.DiscriminatorReweightAdapter(),
    }
    source = train[rng.permutation(len(train))[:MAX_SKADA_TRAINING_ROW_COUNT]]
    _, class_indices = np.unique(np.concatenate([source.labels, test.labels]), return_inverse=True)
    source_labels, test_labels = np.split(class_indices, [len(source)])
    unadapted_accuracy = fit_ridge(source.normalized_features, source_labels).score(
        test.normalized_features, test_labels
    )

    alpha = source.normalized_features.var(0).mean() * len(source)
    domains = np.repeat([SKADA_SOURCE_DOMAIN, SKADA_TARGET_DOMAIN], [len(source), len(site)])
    gains = {}
    for name, adapter in adapters.items():
        head = RidgeClassifier(alpha=alpha).set_fit_request(sample_weight=True)
        model = skada.make_da_pipeline(adapter, head)
        features = np.concatenate([source.normalized_features, site.normalized_features])
        labels = np.concatenate([source_labels, np.full(len(site), SKADA_MISSING_LABEL)])
        model.fit(features, labels, sample_domain=domains)
        predictions = model.predict(test.normalized_features, sample_domain=np.full(len(test), SKADA_TARGET_DOMAIN))
        gains[f"skada {name} gain"] = np.mean(predictions == test_labels) - unadapted_accuracy
    return gains


def measure_weighted_ridge(train, site, test):
    """Return the test accuracy of ridge on the training rows and `LABEL_COUNT` upweighted site rows."""
    labeled = site[:LABEL_COUNT]
    features = np.concatenate([train.normalized_features, labeled.normalized_features])
    labels = np.concatenate([train.labels, labeled.labels])
    sample_weights = np.repeat([1, SITE_SAMPLE_WEIGHT], [len(train), LABEL_COUNT])
    return fit_ridge(features, labels, sample_weights).score(test.normalized_features, test.labels)


def measure_selective_prediction(predictions, labels):
    """Return the coverage at `TARGET_ACCURACY`, whether the target was met, and the best threshold's coverage."""
    is_correct = predictions.label.to_numpy() == labels
    is_accepted = predictions.accepted.to_numpy()
    confidence_order = np.argsort(-predictions.confidence.to_numpy())
    cumulative_accuracies = np.cumsum(is_correct[confidence_order]) / np.arange(1, len(labels) + 1)
    oracle_accepted_count = np.flatnonzero(cumulative_accuracies >= TARGET_ACCURACY).max(initial=-1) + 1
    return {
        "target answered": is_accepted.mean(),
        "target unfamiliar": predictions.unfamiliar.mean(),
        "target met": is_correct[is_accepted].mean() >= TARGET_ACCURACY if is_accepted.any() else np.nan,
        "target answered in hindsight": oracle_accepted_count / len(labels),
    }


class SiteExperiment:
    """Adapts a predictor on `site`, scores it on `test`, and collects the results in `metrics`."""

    def __init__(self, predictor, site, test, distribution):
        self.predictor = predictor
        self.site = site
        self.test = test
        self.distribution = distribution
        self.unadapted_accuracy = np.mean(predictor.predict(test.features).label.to_numpy() == test.labels)
        self.metrics = {"unadapted": self.unadapted_accuracy}

    def pick_indices(self, label_count, seed):
        """Return the indices of the site rows that `pick` selects."""
        return self.predictor.pick(self.site.features, label_count, seed=seed).id.astype(int)

    def measure_adaptation(self, name, labeled_indices=None, **options):
        """Adapt with these rows' labels, record the metrics under `name`, and return the test predictions."""
        labels = None if labeled_indices is None else {index: self.site.labels[index] for index in labeled_indices}
        adapted_predictor = self.predictor.adapt(self.site.features, labels, **options)
        predictions = adapted_predictor.predict(self.test.features)
        accuracy = np.mean(predictions.label.to_numpy() == self.test.labels)
        self.metrics[name] = accuracy
        self.metrics[f"{name} gain"] = accuracy - self.unadapted_accuracy
        if self.distribution == ORIGINAL_DISTRIBUTION and "class_priors" not in options:
            lower_bound, upper_bound = adapted_predictor.verdict.interval
            self.metrics[f"{name} held"] = lower_bound <= accuracy <= upper_bound
            self.metrics[f"{name} width"] = upper_bound - lower_bound
            self.metrics[f"{name} overconfidence"] = predictions.confidence.mean() - accuracy
        return predictions


def measure_draw(predictor, train, domain_samples, seed, use_skada):
    """Return the metrics of one random split of the held-out domain, for each of `CLASS_DISTRIBUTIONS`."""
    rng = np.random.default_rng(seed)
    metrics = {}
    for distribution in CLASS_DISTRIBUTIONS:
        site_indices, test_indices = split_site(domain_samples.labels, rng, distribution)
        if len(site_indices) < MIN_SITE_ROW_COUNT:
            continue
        site = domain_samples[site_indices]
        test = domain_samples[test_indices]
        true_priors = pd.Series(np.concatenate([site.labels, test.labels])).value_counts(normalize=True)

        experiment = SiteExperiment(predictor, site, test, distribution)
        experiment.measure_adaptation("no labels")
        experiment.measure_adaptation("true priors", class_priors=true_priors.to_dict())
        experiment.measure_adaptation("training priors", class_priors="training")
        experiment.measure_adaptation(f"{LABEL_COUNT} random", range(min(LABEL_COUNT, len(site))))
        baseline_metrics = measure_skada_gains(train, site, test, np.random.default_rng(seed)) if use_skada else {}
        if distribution == ORIGINAL_DISTRIBUTION:
            baseline_metrics["tenfold"] = measure_weighted_ridge(train, site, test)
            experiment.measure_adaptation(f"{LABEL_COUNT} picked", experiment.pick_indices(LABEL_COUNT, seed))
            picked_indices = experiment.pick_indices(100, seed)
            predictions = experiment.measure_adaptation("100 picked", picked_indices, target_accuracy=TARGET_ACCURACY)
            metrics |= measure_selective_prediction(predictions, test.labels)
        for name, value in (experiment.metrics | baseline_metrics).items():
            metrics[f"{distribution} {name}"] = value
    return metrics


def print_adaptation_time(directory, predictor, samples):
    """Print the time that `adapt` takes on up to 1,000 rows with `LABEL_COUNT` labels."""
    features = samples.features[:1000]
    labels = dict(enumerate(samples.labels[:LABEL_COUNT]))
    start_time = time.perf_counter()
    predictor.adapt(features, labels)
    seconds = time.perf_counter() - start_time
    print(f"{directory}: adapting to {len(features):,} rows took {seconds:.2f} s")


def measure_dataset(directory, arguments):
    """Yield the metrics of each draw at each held-out domain of a features directory."""
    table, features = read_features_directory(directory, arguments.zoo)
    inputs = replace(read_inputs(features), manifest=read_inputs(directory).manifest)
    labels = table.label.to_numpy(str)
    domains = table.domain.to_numpy(str)
    for test_domain in np.unique(domains):
        predictor = shiftzoo.fit(inputs, labels=labels, domains=domains, test_domain=test_domain)
        if arguments.bundle:
            predictor = shiftzoo.Predictor(remove_private_data(predictor.run))
        blocks = [features[model_name] for model_name in predictor.models]
        normalized_blocks = [normalize(block) for block in blocks]
        samples = Samples(np.hstack(blocks), np.hstack(normalized_blocks), labels)
        is_test = domains == test_domain
        train = samples[~is_test]
        for seed in range(arguments.draws):
            metrics = measure_draw(predictor, train, samples[is_test], seed, arguments.skada)
            yield {"set": Path(directory).name, **metrics}
    print_adaptation_time(directory, predictor, samples)


def compare_each_model(directory, draw_count):
    """Yield the accuracy of `adapt` and of weighted ridge, for each model, held-out domain and draw."""
    table, features = read_features_directory(directory, None)
    labels = table.label.to_numpy(str)
    domains = table.domain.to_numpy(str)
    for (model_name, matrix), test_domain in itertools.product(features.items(), np.unique(domains)):
        samples = Samples(matrix, normalize(matrix), labels)
        train = samples[domains != test_domain]
        domain_samples = samples[domains == test_domain]
        predictor = shiftzoo.fit(train.features, labels=train.labels, domains=domains[domains != test_domain])
        for seed in range(draw_count):
            indices = split_site(domain_samples.labels, np.random.default_rng(seed), ORIGINAL_DISTRIBUTION)
            site, test = (domain_samples[half] for half in indices)
            adapted_predictor = predictor.adapt(site.features, dict(enumerate(site.labels[:LABEL_COUNT])))
            accuracy = np.mean(adapted_predictor.predict(test.features).label == test.labels)
            metrics = {"tenfold": 100 * measure_weighted_ridge(train, site, test), "adapt": 100 * accuracy}
            yield {"set": Path(directory).name, "model": model_name, **metrics}


def print_summary(rows):
    """Print each metric's mean by dataset, and then how often and how much each method loses accuracy."""
    percentages = 100 * pd.DataFrame(rows).set_index("set").astype(float)
    means = percentages.groupby("set", sort=False).mean()
    means.loc["mean"] = means.mean()
    print("Per cent.")
    print(means.T.sort_index().round(1).to_string())
    gains = percentages.filter(like=" gain")
    losses = {"sites": gains.count(), "worst": gains.min(), "% losing 5": 100 * (gains <= -5).sum() / gains.count()}
    print(pd.DataFrame(losses).sort_index().round(1).to_string())


def main():
    """Measure each features directory, and print the summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="+")
    parser.add_argument("--zoo")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--skada", action="store_true")
    parser.add_argument("--bundle", action="store_true")
    parser.add_argument("--each-model", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")  # skada emits many warnings
    rows = []
    if arguments.each_model:
        for directory in arguments.features:
            rows.extend(compare_each_model(directory, arguments.draws))
        means = pd.DataFrame(rows).groupby(["set", "model"]).mean()
        print(means.round(1).to_string(), means.mean().round(1).to_string(), sep="\n")
        return
    for directory in arguments.features:
        rows.extend(measure_dataset(directory, arguments))
    print_summary(rows)


if __name__ == "__main__":
    main()
