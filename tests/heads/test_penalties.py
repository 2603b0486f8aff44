import numpy as np
import pytest
import torch
from helpers import compute_dense_hsic, make_classification_tensors, make_shortcut_features
from torch.nn.functional import cross_entropy

from shiftzoo import HSICPenalty, SampleReweighter


def test_both_modules_improve_accuracy_in_a_custom_training_loop():
    data = make_shortcut_features()
    x = torch.tensor(data.features["strong"]).float()
    auxiliary_features = torch.tensor(data.features["weak"]).float()
    y = torch.tensor(data.labels.astype(int))
    is_test = data.domains == "new"
    training_indices = np.flatnonzero(~is_test)
    style_scores = auxiliary_features.mean(1)
    auxiliary_logits = torch.stack([-style_scores, style_scores], dim=1)
    reweighter = SampleReweighter(y[training_indices].bincount(), temperature=2)

    def compute_erm_loss(row_losses, logits, indices):
        return row_losses.mean()

    def compute_hsic_loss(row_losses, logits, indices):
        return row_losses.mean() + 10 * HSICPenalty()(logits, auxiliary_features[indices])

    def compute_reweighted_loss(row_losses, logits, indices):
        return reweighter(row_losses, auxiliary_logits[indices], y[indices])

    def train_and_score(compute_loss):
        torch.manual_seed(0)
        network = torch.nn.Linear(24, 2)
        optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
        for indices in np.random.default_rng(0).choice(training_indices, (300, 64)):
            optimizer.zero_grad()
            logits = network(x[indices])
            row_losses = cross_entropy(logits, y[indices], reduction="none")
            compute_loss(row_losses, logits, indices).backward()
            optimizer.step()
        is_correct = network(x).argmax(1) == y
        return float(is_correct[is_test].float().mean())

    erm_accuracy = train_and_score(compute_erm_loss)
    assert train_and_score(compute_hsic_loss) > erm_accuracy + 0.05
    assert train_and_score(compute_reweighted_loss) > erm_accuracy + 0.05


def compute_reference_kernel(x, gamma):
    """Compute the Gaussian kernel matrix pair by pair, with the median heuristic if `gamma` is None."""
    squared_distances = np.array([[float((a - b).square().sum()) for b in x] for a in x])
    if gamma is None:
        return np.exp(-squared_distances / np.median(squared_distances[np.triu_indices(len(x), 1)]))
    return np.exp(-squared_distances * gamma / x.shape[1])


@pytest.mark.parametrize(("logit_gamma", "feature_gamma"), [(0.1, 0.5), (None, None)])
def test_hsic_matches_the_trace_formula(logit_gamma, feature_gamma):
    logits, _ = make_classification_tensors(15, 4)
    features, _ = make_classification_tensors(15, 9, seed=1)
    logit_kernel = compute_reference_kernel(logits, logit_gamma)
    feature_kernel = compute_reference_kernel(features, feature_gamma)
    actual = HSICPenalty(logit_gamma, feature_gamma)(logits, features)
    assert float(actual) == pytest.approx(compute_dense_hsic(logit_kernel, feature_kernel), rel=1e-4)


def test_reweighter_matches_the_softmax_formula():
    probabilities = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.5, 0.5]])
    y = torch.tensor([0, 0, 1])
    losses = [1.0, 2.0, 3.0]
    ratios = np.array([0.75 / 0.9, 0.75 / 0.2, 0.25 / 0.5])
    weights = np.exp(ratios / 2)
    actual = SampleReweighter([30, 10], temperature=2)(torch.tensor(losses), probabilities.log(), y)
    assert float(actual) == pytest.approx(weights @ losses / weights.sum(), rel=1e-5)
