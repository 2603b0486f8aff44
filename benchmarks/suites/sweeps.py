"""Time the training of heads in the stacked sweep, against a plain PyTorch loop. The last domain is held out."""

import itertools

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from shiftzoo import HSICPenalty, SampleReweighter
from shiftzoo.features.store import StoredFeatures
from shiftzoo.heads.head import compute_layer_widths
from shiftzoo.heads.search import Hyperparameters, Schedule
from shiftzoo.methods.paper import Both
from shiftzoo.pipeline.stages import HeadConfig, Pipeline
from shiftzoo.ranking.roles import Roles
from shiftzoo.readers.dispatch import read_dataset
from shiftzoo.runtime.device import resolve_device
from shiftzoo.stats.scaling import scale_feature_block
from suites import measure_seconds

DEVICE = resolve_device()
BATCH_SIZE_PER_DOMAIN = 16
EVALUATION_COUNT = 20  # per head, as in the sweep


def train_single_head(features, labels, auxiliary_features, batch_size, step_count):
    """Train one setting on one fold in a plain PyTorch loop, with `EVALUATION_COUNT` validation passes."""
    class_count = int(labels.max()) + 1
    widths = compute_layer_widths(features.shape[1], class_count, "mlp")
    layers = [torch.nn.Linear(*shape) for shape in itertools.pairwise(widths)]
    network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2]).to(DEVICE)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-5)
    auxiliary_logits = torch.randn(len(labels), class_count, device=DEVICE)
    reweighter = SampleReweighter(labels.bincount())
    hsic_penalty = HSICPenalty(0.1, 0.5)
    evaluation_interval = step_count // EVALUATION_COUNT
    for step in range(step_count):
        indices = torch.randint(len(labels), (batch_size,), device=DEVICE)
        logits = network(features[indices])
        sample_losses = cross_entropy(logits, labels[indices], reduction="none")
        weighted_loss = reweighter(sample_losses, auxiliary_logits[indices], labels[indices])
        loss = weighted_loss + hsic_penalty(logits, auxiliary_features[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % evaluation_interval == 0:
            with torch.no_grad():
                network(features[: len(features) // 3])


def measure_plain_step_seconds(training_data, store, main_model, auxiliary_model, step_count):
    """Measure the seconds per step of `train_single_head`, after a warm-up."""
    features = scale_feature_block(store.get(main_model, training_data.row_ids))
    auxiliary_features = store.get(auxiliary_model, training_data.row_ids)
    labels = torch.tensor(training_data.labels, device=DEVICE)
    fold_domain_count = len(np.unique(training_data.domains)) - 1
    batch_size = BATCH_SIZE_PER_DOMAIN * fold_domain_count
    train_single_head(features, labels, auxiliary_features, batch_size, step_count=EVALUATION_COUNT)
    seconds = measure_seconds(train_single_head, features, labels, auxiliary_features, batch_size, step_count)
    return seconds / step_count


def measure_sweep(training_data, store, roles, schedule):
    """Return the seconds of one sweep, and the total number of steps that its heads would take separately."""
    pipeline = Pipeline(training_data, store, seed=0, schedule=schedule)
    head_count = len(Both().settings(schedule)) * len(pipeline.validation.folds)
    seconds = measure_seconds(pipeline.select_head, HeadConfig(Both(), "mlp", roles))
    return seconds, head_count * schedule.steps


def run_suite(features_directory, zoo, count=2000):
    """Print the comparison for a grid of `count` steps per head, and for the paper's Table 7."""
    main_model, auxiliary_model = zoo.split(",")
    roles = Roles((main_model,), auxiliary_model, auxiliary_model)
    dataset = read_dataset(features_directory)
    store = StoredFeatures(dataset.inputs, DEVICE)
    training_data = dataset.filter_rows(dataset.domains < dataset.domains.max())
    plain_step_seconds = measure_plain_step_seconds(training_data, store, main_model, auxiliary_model, count)

    # Reweighting and the penalty start at step 0 and no head stops early, so that every counted step is taken.
    grid = Hyperparameters(steps=count, penalties=(1, 5, 10, 50), temperatures=(1, 2), warmups=(0,), anneals=(0,))
    schedules = {"Stacked": Schedule("paper", True, grid), "Table 7": Schedule("paper")}
    for name, schedule in schedules.items():
        sweep_seconds, step_count = measure_sweep(training_data, store, roles, schedule)
        plain_seconds = plain_step_seconds * step_count
        print(
            f"{name}: plain {plain_seconds:.0f} s (scaled), ours {sweep_seconds:.0f} s; per run and step "
            f"{1e3 * plain_step_seconds:.2f} and {1e3 * sweep_seconds / step_count:.3f} ms, "
            f"{plain_seconds / sweep_seconds:.1f}x",
            flush=True,
        )
