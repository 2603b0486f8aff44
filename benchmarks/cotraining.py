"""Measure `adapt` on images, with and without a network: adapt on one half of each domain, and score the other half.

Each finished row is appended to OUT/results.csv, and each fitted run is kept in OUT, so the same command resumes.
"""

import argparse
import copy
import logging
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from adapting import MIN_SITE_ROW_COUNT, split_site
from PIL import Image
from timm.data import create_transform
from torch.nn.functional import cross_entropy
from tuning import DEVICE, compute_learning_rate

import shiftzoo
from shiftzoo.encoders.loaders import load_tuned, load_with_image_size
from shiftzoo.encoders.weights import locate_weights

# Each case's class distribution at the site, and whether it has labels. A case without labels has the true priors.
CASES = {"labels": ("own", True), "priors": ("own", False), "dominant": ("dominant", True)}
KEY_COLUMNS = ["set", "domain", "case", "draw"]
BATCH_SIZE = 16
LEARNING_RATE = 2e-4
FIXMATCH_THRESHOLD = 0.95
FIXMATCH_UNLABELLED_RATIO = 3


@dataclass(frozen=True)
class Split:
    """The image paths and the class names of a site's two halves. The first `label_count` of `site` are labelled."""

    site: pd.DataFrame
    test: pd.DataFrame
    label_count: int


def build_baseline_network(predictor, adapted):
    """Build the network that `adapt` started from, with the head from `fit` if it has one, and its preprocessing."""
    *_, record = adapted.models.values()
    run = predictor.run
    weights = locate_weights(record.spec, record.revision)
    head = torch.nn.Linear(record.width, len(predictor.classes))
    if not run.finetuned_weights:
        encoder, preprocessing = load_with_image_size(weights, adapted.verdict.tuning.side)
        return torch.nn.Sequential(encoder, head), preprocessing
    ((name, state),) = run.finetuned_weights.items()
    encoder, preprocessing = load_tuned(weights.with_tuned_state(state, name))
    member = run.base_classifier.members[-1]
    ((weight, bias),) = member.head.layers
    feature_scale = member.feature_space.block_norm / member.feature_space.scaling.divisors[0]
    head.load_state_dict({"weight": feature_scale * weight.T, "bias": bias})
    return torch.nn.Sequential(encoder, head), preprocessing


def measure_baseline(initial_network, preprocessing, classes, split, budget_seconds, uses_fixmatch):
    """Fine-tune on the site's labels for `budget_seconds`, and return the test accuracy.

    It uses timm's default crops, flips and color jitter, and AdamW. FixMatch (Sohn et al., 2020) adds the confident
    predictions on unlabelled images, as the labels of their RandAugment copies.
    """
    start_time = time.monotonic()
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    network = copy.deepcopy(initial_network).eval().requires_grad_().to(DEVICE, memory_format=torch.channels_last)
    config = {"input_size": preprocessing.size[0], "mean": preprocessing.mean, "std": preprocessing.std, "crop_pct": 1}
    weak_transform = create_transform(**config, is_training=True, scale=(0.5, 1))
    strong_transform = create_transform(**config, is_training=True, scale=(0.5, 1), auto_augment="rand-m9-n2")
    images = [Image.open(path).convert("RGB") for path in split.site.path]
    labels = torch.tensor([classes.index(name) for name in split.site.label[: split.label_count]], device=DEVICE)

    def compute_logits(batch_images, transform):
        pixels = torch.stack([transform(image) for image in batch_images])
        return network(pixels.to(DEVICE, memory_format=torch.channels_last))

    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    while (elapsed_fraction := (time.monotonic() - start_time) / budget_seconds) < 1:
        optimizer.param_groups[0]["lr"] = compute_learning_rate(LEARNING_RATE, elapsed_fraction)
        indices = rng.integers(len(labels), size=BATCH_SIZE)
        logits = compute_logits([images[index] for index in indices], weak_transform)
        loss = cross_entropy(logits, labels[indices], label_smoothing=0 if uses_fixmatch else 0.1)
        if uses_fixmatch:
            indices = rng.integers(len(images), size=FIXMATCH_UNLABELLED_RATIO * BATCH_SIZE)
            unlabelled_images = [images[index] for index in indices]
            with torch.no_grad():
                confidence, pseudo_labels = compute_logits(unlabelled_images, weak_transform).softmax(1).max(1)
            losses = cross_entropy(compute_logits(unlabelled_images, strong_transform), pseudo_labels, reduction="none")
            loss += (losses * (confidence > FIXMATCH_THRESHOLD)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    eval_transform = create_transform(**config)
    with torch.no_grad():
        logits = [compute_logits([Image.open(path).convert("RGB")], eval_transform) for path in split.test.path]
    return np.mean(np.array(classes)[torch.cat(logits).argmax(1).cpu()] == split.test.label)


def measure_split(predictor, split, with_baselines):
    """Return the metrics of one split, in percent but for `minutes`."""
    site_paths = list(split.site.path)
    if split.label_count:
        options = {"labels": dict(zip(site_paths[: split.label_count], split.site.label, strict=False))}
    else:
        labels = pd.concat([split.site, split.test]).label
        options = {"class_priors": dict.fromkeys(predictor.classes, 0) | labels.value_counts(normalize=True).to_dict()}

    def measure_accuracy(model):
        return np.mean(model.predict(list(split.test.path)).label.to_numpy() == split.test.label)

    head_only = predictor.adapt(site_paths, **options, tune="off")  # which also caches the frozen features
    start_time = time.monotonic()
    adapted = predictor.adapt(site_paths, **options)
    seconds = time.monotonic() - start_time
    verdict = adapted.verdict
    accuracy = measure_accuracy(adapted)
    metrics = {
        "unadapted": measure_accuracy(predictor),
        "off": measure_accuracy(head_only),
        "adapt": accuracy,
        "held": verdict.interval[0] <= accuracy <= verdict.interval[1] if split.label_count else np.nan,
        "share": verdict.tuning.share if verdict.tuning else np.nan,
        "plain": np.nan,
        "fixmatch": np.nan,
    }
    if with_baselines and verdict.tuning:
        network, preprocessing = build_baseline_network(predictor, adapted)
        for name in ("plain", "fixmatch"):
            metrics[name] = measure_baseline(network, preprocessing, predictor.classes, split, seconds, name != "plain")
    percentages = {name: round(100 * value, 2) for name, value in metrics.items()}
    return percentages | {"minutes": round(seconds / 60, 1), "not_tuned": verdict.not_tuned}


def load_or_fit_run(directory, domain, arguments):
    """Return the run that holds out `domain`, fitting it unless an earlier call has."""
    run_directory = arguments.out / directory.name / domain
    if not (run_directory / "manifest.json").exists():
        options = {"zoo": arguments.zoo, "tune": arguments.fit_tune, "tune_plan": arguments.tune_plan}
        # It is saved only when it is complete, so that an interrupted fit leaves no frozen run to be reused.
        shiftzoo.fit(directory, test_domain=domain, **options).save(run_directory)
    return shiftzoo.load(run_directory)


def measure_dataset(directory, arguments, finished_keys):
    """Yield a row for each domain, case and draw of `directory` that is not among `finished_keys`."""
    paths = sorted(directory.glob("*/*/*"))
    samples = pd.DataFrame([{"path": str(path), "domain": path.parts[-3], "label": path.parts[-2]} for path in paths])
    for domain, domain_samples in samples.groupby("domain"):
        if arguments.domains and domain not in arguments.domains:
            continue
        predictor = load_or_fit_run(directory, domain, arguments)
        for draw in range(arguments.draws):
            for case in arguments.cases:
                distribution, has_labels = CASES[case]
                key = (directory.name, domain, case, draw)
                site_indices, test_indices = split_site(domain_samples.label, np.random.default_rng(draw), distribution)
                if key in finished_keys or len(site_indices) < MIN_SITE_ROW_COUNT:
                    continue
                label_count = min(arguments.labels, len(site_indices)) if has_labels else 0
                split = Split(domain_samples.iloc[site_indices], domain_samples.iloc[test_indices], label_count)
                metrics = measure_split(predictor, split, arguments.baselines and case == "labels")
                yield dict(zip(KEY_COLUMNS, key, strict=True)) | metrics


def print_summary(table):
    """Print the means by case and set, with the worst gain over `tune='off'` of any single site and draw."""
    table = table.assign(gain=table["adapt"] - table["off"])
    groups = table.groupby(["case", "set"])
    summary = groups.mean(numeric_only=True).drop(columns="draw").assign(worst=groups.gain.min(), rows=groups.size())
    print(summary.round(1).to_string(na_rep=""))


def main():
    """Measure each directory of images, and print the summary of all rows so far."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--zoo")
    parser.add_argument("--fit-tune", default="auto", help="the argument `tune` of `fit`")
    parser.add_argument("--tune-plan", help="as for `fit`")
    parser.add_argument("--domains", nargs="*", help="hold out only these")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--labels", type=int, default=25)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--baselines", action="store_true", help="also a plain fine-tune and FixMatch, for as long")
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    results_path = arguments.out / "results.csv"
    finished = pd.read_csv(results_path) if results_path.exists() else pd.DataFrame(columns=KEY_COLUMNS)
    finished_keys = set(finished[KEY_COLUMNS].itertuples(index=False, name=None))
    for directory in arguments.images:
        for row in measure_dataset(directory, arguments, finished_keys):
            print(row, flush=True)
            pd.DataFrame([row]).to_csv(results_path, mode="a", header=not results_path.exists(), index=False)
    print_summary(pd.read_csv(results_path))


if __name__ == "__main__":
    main()
