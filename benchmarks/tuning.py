"""Compare `fit` on an image directory with its frozen run, and with a plain timm fine-tune that gets the same time.

Each domain is held out in turn. `adapted` is the accuracy on one half of it, from 25 random labels of the other half.
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from torch.nn.functional import cross_entropy

import shiftzoo
from shiftzoo.runtime.device import get_native_precision

ADAPTATION_DRAW_COUNT = 5
ADAPTATION_LABEL_COUNT = 25
BATCH_SIZE = 32
VALIDATION_FRACTION = 0.1
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
USE_BFLOAT16 = get_native_precision(torch.device(DEVICE)) == "bfloat16"  # the precision at which `fit` trains


def compute_learning_rate(peak_learning_rate, elapsed_fraction):
    """Compute the learning rate of a cosine schedule with a linear warm-up."""
    warmup_factor = 10 * elapsed_fraction
    cosine_factor = (1 + math.cos(math.pi * elapsed_fraction)) / 2
    return peak_learning_rate * min(warmup_factor, cosine_factor)


def measure_timm_baseline(samples, test_domain, *, budget_seconds, model_name, image_size, learning_rate, seed):
    """Fine-tune for `budget_seconds`, and return the accuracy on `test_domain`.

    Training uses timm's default crops, flips and color jitter, and AdamW. The best epoch on a random split is kept.
    """
    start_time = time.monotonic()
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    class_indices, classes = pd.factorize(samples.label, sort=True)
    labels = torch.tensor(class_indices, device=DEVICE)
    network = timm.create_model(model_name, pretrained=True, num_classes=len(classes))
    network = network.to(DEVICE, memory_format=torch.channels_last)
    data_config = resolve_model_data_config(network) | {"input_size": (3, image_size, image_size)}
    train_transform = create_transform(**data_config, is_training=True)
    eval_transform = create_transform(**data_config, is_training=False)
    images = [Image.open(path).convert("RGB") for path in samples.path]
    source_indices = rng.permutation(np.flatnonzero(samples.domain != test_domain))
    validation_count = int(VALIDATION_FRACTION * len(source_indices))
    validation_indices, train_indices = np.split(source_indices, [validation_count])

    def compute_logits(indices, transform):
        pixels = torch.stack([transform(images[index]) for index in indices])
        with torch.autocast(DEVICE, torch.bfloat16, enabled=USE_BFLOAT16):
            return network(pixels.to(DEVICE, memory_format=torch.channels_last)).float()

    @torch.no_grad()
    def compute_accuracy(indices):
        network.eval()
        batches = np.array_split(indices, 1 + len(indices) // BATCH_SIZE)
        predictions = torch.cat([compute_logits(batch, eval_transform).argmax(1) for batch in batches])
        return float((predictions == labels[indices]).double().mean())

    optimizer = create_optimizer_v2(network, "adamw", weight_decay=0.05, fused=True)
    best_accuracy = -1
    best_state = None
    while time.monotonic() - start_time < budget_seconds:
        network.train()
        for batch in np.array_split(rng.permutation(train_indices), len(train_indices) // BATCH_SIZE):
            elapsed_fraction = (time.monotonic() - start_time) / budget_seconds
            if elapsed_fraction >= 1:
                break
            for group in optimizer.param_groups:
                group["lr"] = compute_learning_rate(learning_rate, elapsed_fraction)
            optimizer.zero_grad()
            loss = cross_entropy(compute_logits(batch, train_transform), labels[batch], label_smoothing=0.1)
            loss.backward()
            optimizer.step()
        validation_accuracy = compute_accuracy(validation_indices)
        if validation_accuracy >= best_accuracy:
            best_accuracy = validation_accuracy
            best_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    network.load_state_dict(best_state)
    return compute_accuracy(np.flatnonzero(samples.domain == test_domain))


def measure_adapted_accuracy(predictor, site_samples):
    """Adapt on a random half of the site with few labels, and return the mean accuracy on the other half."""
    features = predictor.embed(list(site_samples.path))
    labels = site_samples.label.to_numpy()
    accuracies = []
    for seed in range(ADAPTATION_DRAW_COUNT):
        indices = np.random.default_rng(seed).permutation(len(site_samples))
        adaptation_indices, test_indices = np.array_split(indices, 2)
        known_labels = list(labels[adaptation_indices[:ADAPTATION_LABEL_COUNT]])
        missing_labels = [None] * (len(adaptation_indices) - ADAPTATION_LABEL_COUNT)
        adapted_predictor = predictor.adapt(features[adaptation_indices], known_labels + missing_labels)
        is_correct = adapted_predictor.predict(features[test_indices]).label == labels[test_indices]
        accuracies.append(is_correct.mean())
    return np.mean(accuracies)


def measure_domain(arguments, samples, test_domain):
    """Print and return one row of results, with the metrics in percent."""

    def fit_predictor(**options):
        return shiftzoo.fit(
            arguments.images, zoo=arguments.zoo, test_domain=test_domain, seed=arguments.seed, **options
        )

    # The frozen fit fills the feature cache, so that the timed fit does not include extraction.
    frozen_results = fit_predictor(tune="off").results
    start_time = time.monotonic()
    predictor = fit_predictor()
    fit_seconds = time.monotonic() - start_time

    results = predictor.results
    metrics = {
        "frozen": frozen_results.test.scores.accuracy,
        "fit": results.test.scores.accuracy,
        "expected": results.expected,
        "low": results.interval[0],
        "high": results.interval[1],
        "calibration": results.test.scores.calibration_error,
        "adapted": measure_adapted_accuracy(predictor, samples[samples.domain == test_domain]),
    }
    if arguments.plain:
        metrics["plain"] = measure_timm_baseline(
            samples,
            test_domain,
            budget_seconds=fit_seconds,
            model_name=arguments.model,
            image_size=arguments.side,
            learning_rate=arguments.rate,
            seed=arguments.seed,
        )
        half_time_results = fit_predictor(minutes=fit_seconds / 120).results
        metrics["fit_in_half"] = half_time_results.test.scores.accuracy
    row = {
        "held_out": test_domain,
        **{name: 100 * value for name, value in metrics.items()},
        "minutes": fit_seconds / 60,
        "share": results.tuning.share if results.tuning else np.nan,
        "plan": results.tuning.plan if results.tuning else None,
    }
    print(row, flush=True)
    return row


def main():
    """Print the results of each held-out domain, and their mean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--zoo")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--domains", nargs="*", help="hold out only these")
    parser.add_argument("--plain", action="store_true", help="also fine-tune with timm, and fit in half of the time")
    parser.add_argument("--model", default="convnext_atto.d2_in1k", help="the network of the plain fine-tune")
    parser.add_argument("--side", type=int, default=112, help="the image size of the plain fine-tune, in pixels")
    parser.add_argument("--rate", type=float, default=4e-4, help="the peak learning rate of the plain fine-tune")
    arguments = parser.parse_args()
    paths = sorted(arguments.images.glob("*/*/*"))
    samples = pd.DataFrame([{"path": str(path), "domain": path.parts[-3], "label": path.parts[-2]} for path in paths])
    test_domains = arguments.domains or samples.domain.unique()
    table = pd.DataFrame([measure_domain(arguments, samples, domain) for domain in test_domains])
    table.loc["mean"] = table.mean(numeric_only=True)
    print(table.round(2).to_string(na_rep="", index=False))


if __name__ == "__main__":
    main()
