import numpy as np
import pytest
import torch
from helpers import make_validation
from hypothesis import given
from hypothesis import strategies as st

from shiftzoo.data import Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds, prepare_training_set
from shiftzoo.heads.head import Head
from shiftzoo.model.ensemble import Classifier, EnsembleMember, FeatureSpace, select_ensemble_weights
from shiftzoo.readers import read_dataset
from shiftzoo.stats.scaling import Scaling

WIDTHS = {"first": 20, "second": 30, "finetuned": 7}


def make_classifier(frozen_weight, hidden_widths):
    """Build a member on two unit-normalized models, and one on a model whose features are divided by 3."""
    torch.manual_seed(0)
    widths = [50, *hidden_widths, 3]
    layers = [(torch.randn(widths[index : index + 2]), torch.randn(width)) for index, width in enumerate(widths[1:])]
    frozen_space = FeatureSpace({"first": 20, "second": 30}, Scaling((None, None)))
    frozen = Classifier(list("abc"), (EnsembleMember(frozen_space, Head(layers), 2.0),))
    finetuned_space = FeatureSpace({"finetuned": 7}, Scaling((3.0,)))
    member = EnsembleMember(finetuned_space, Head([(torch.randn(7, 3), torch.randn(3))]), 0.7)
    features = {name: torch.randn(10, width) for name, width in WIDTHS.items()}
    return frozen.add_member(member, frozen_weight / 2), features


def normalize_rows(features):
    return features / features.norm(dim=1, keepdim=True)


def test_logits_are_the_weighted_sum_of_the_members():
    classifier, features = make_classifier(0.4, [])
    (frozen_layer,), (finetuned_layer,) = (member.head.layers for member in classifier.members)
    frozen_input = 25**0.5 * torch.cat([normalize_rows(features["first"]), normalize_rows(features["second"])], 1)
    finetuned_input = 7**0.5 * features["finetuned"] / 3
    expected = 0.4 * (frozen_input @ frozen_layer[0] + frozen_layer[1])
    expected += 0.7 * (finetuned_input @ finetuned_layer[0] + finetuned_layer[1])
    torch.testing.assert_close(classifier.compute_logits(features), expected)


def test_member_without_a_weight_needs_no_features():
    classifier, features = make_classifier(0.0, [])
    assert classifier.required_models == ["finetuned"]
    logits = classifier.compute_logits({"finetuned": features["finetuned"]})
    torch.testing.assert_close(logits, classifier.members[1].compute_logits(features))


@given(st.sampled_from([0.0, 0.4]), st.sampled_from([[], [8, 5]]), st.floats(0.1, 3))
def test_linear_layer_on_the_joint_space_is_absorbed_exactly(frozen_weight, hidden_widths, scale):
    classifier, features = make_classifier(frozen_weight, hidden_widths)
    weight = torch.randn(57, 3)
    bias = torch.randn(3)
    blocks = [normalize_rows(features["first"]), normalize_rows(features["second"]), features["finetuned"] / 3]
    expected = scale * classifier.compute_logits(features) + 19**0.5 * torch.cat(blocks, 1) @ weight + bias
    actual = classifier.add_linear_layer((weight, bias), scale).compute_logits(features)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("frozen_weight", [0.0, 0.4])
def test_selected_classes_keep_their_centered_logits_and_a_new_one_is_constant(frozen_weight):
    classifier, features = make_classifier(frozen_weight, [8])
    logits = classifier.compute_logits(features)
    centered = logits - logits.mean(1, keepdim=True)
    expected = torch.stack([centered[:, 2], torch.full((10,), -1.5), centered[:, 0]], 1)
    actual = classifier.select_classes(["c", "new", "a"], new_logit=-1.5).compute_logits(features)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_ensemble_weights_follow_the_held_out_rows(rng):
    validation = make_validation(np.repeat(list("abc"), 1000))
    one_hot = torch.eye(2)[validation.labels]
    frozen, finetuned = (one_hot + torch.tensor(rng.normal(size=(3000, 2)), dtype=torch.float32) for _ in range(2))
    weights = select_ensemble_weights(frozen, 7 * finetuned, validation)
    assert weights.finetuned_fraction == 0.5
    expected_logits = weights.frozen_scale * frozen + weights.finetuned_scale * 7 * finetuned
    np.testing.assert_allclose(weights.logits, expected_logits, atol=1e-4)
    np.testing.assert_allclose([weights.frozen_scale, weights.finetuned_scale], [1, 1 / 7], rtol=0.15)
    assert select_ensemble_weights(frozen, torch.zeros(3000, 2), validation).finetuned_fraction == 0


def test_network_that_is_noise_gets_no_weight(rng):
    validation = make_validation(np.repeat(list("abc"), 60))
    draws = torch.tensor(rng.normal(size=(60, 2, 180, 2)), dtype=torch.float32)
    fractions = [select_ensemble_weights(*logits, validation).finetuned_fraction for logits in draws]
    assert np.mean(np.array(fractions) > 0) <= 0.05


def test_network_that_loses_a_class_does_not_get_the_whole_weight(rng):
    labels = np.where(np.arange(600) % 20 == 0, 2, np.arange(600) % 2)
    data = prepare_training_set(read_dataset(np.zeros((600, 1)), labels, np.arange(600) // 200), 0)
    validation = Validation.from_folds(data, build_leave_one_group_out_folds(data), data.classes, "accuracy")
    one_hot = torch.eye(3)[validation.labels]
    noise = torch.tensor(rng.normal(size=(600, 3))).float()
    frozen = one_hot * torch.tensor([0.5, 0.5, 9]) + noise - torch.tensor([0, 0, 4])
    finetuned = one_hot * torch.tensor([3, 3, 0]) + torch.tensor([0.1, 0, -1])
    weights = select_ensemble_weights(frozen, finetuned, validation)
    assert 0 < weights.finetuned_fraction < 1
    assert (weights.logits.argmax(1)[validation.labels == 2] == 2).float().mean() > 0.5
