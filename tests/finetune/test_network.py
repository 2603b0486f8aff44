import itertools

import numpy as np
import pytest
import timm
import torch
from helpers import load_trainable_encoder, make_striped_image

from shiftzoo.encoders.loaders import InstanceNormalizedEncoder
from shiftzoo.finetune.augmentation import Augmentation
from shiftzoo.finetune.supervised import compute_prior_correction
from shiftzoo.heads.head import Network, initialize_parameters
from shiftzoo.heads.method import Step
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.comparison import Mixup

LABELS = np.arange(8) % 2


@pytest.fixture
def images(rng):
    return [make_striped_image(label, rng) for label in LABELS]


@pytest.fixture
def encoder(models, images):
    return load_trainable_encoder(models["conv"], images, LABELS)[0]


def test_batch_depends_only_on_the_seed_and_the_step(encoder):
    def load_batches(first_step, count):
        batches = encoder.iterate_batches(lambda step: np.array([step % 8, 0]), Augmentation(), 0, first_step)
        return list(itertools.islice(batches, count))

    generator_state = torch.get_rng_state()
    batches = load_batches(0, 4)
    (resumed,) = load_batches(3, 1)
    assert (resumed.step, resumed.row_ids.tolist()) == (3, [3, 0])
    assert torch.equal(resumed.pixels, batches[3].pixels)
    assert not torch.equal(batches[2].pixels[1], batches[3].pixels[1])
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_mixup_interpolates_the_pixels(encoder):
    pixels = next(encoder.iterate_batches(lambda step: np.arange(8), Augmentation(), 0)).pixels
    inputs = pixels.reshape(1, 8, -1)
    encoded_inputs = []

    def encode(values):
        encoded_inputs.append(values)
        return values[..., :4]

    head = {name: value[None] for name, value in initialize_parameters({"0": (4, 2)}, 0).items()}
    setting = {"alpha": torch.tensor([1e6])}  # so that every mixing coefficient is one half
    labels = torch.tensor(LABELS)[None]
    Mixup().loss(Step(Network(head, 1, True), inputs, labels, 2, setting, {}, 0, 0, Schedule(), encode=encode))
    torch.testing.assert_close(encoded_inputs[0], (inputs + inputs.roll(4, 1)) / 2, atol=0.02, rtol=0)


def test_instance_normalization_removes_each_channels_mean_and_scale():
    network = InstanceNormalizedEncoder(torch.nn.Identity())
    pixels = 3 * torch.randn(2, 3, 8, 8) + 5
    assert torch.equal(network(pixels), pixels)
    network = InstanceNormalizedEncoder(torch.nn.Identity(), normalizes_instances=True)
    values = pixels.numpy()
    expected = (values - values.mean((2, 3), keepdims=True)) / (values.std((2, 3), keepdims=True) + 0.1)
    np.testing.assert_allclose(network(pixels), expected, atol=1e-5)


def test_transformers_of_both_libraries_accept_another_image_size(models, images, tmp_path):
    network = timm.create_model("test_vit", num_classes=2)
    timm.models.save_for_hf(network, tmp_path / "test_vit", safe_serialization=True)
    for directory in (models["vit"], tmp_path / "test_vit"):
        encoder, data = load_trainable_encoder(directory, images, LABELS, image_size=48)
        assert encoder.extract_features(data.row_ids).isfinite().all()


def test_images_of_other_rows_are_rejected(models, images):
    encoder, _ = load_trainable_encoder(models["conv"], images, LABELS)
    with pytest.raises(LookupError):
        encoder.with_rows(np.arange(4)).extract_features(np.array([5]))


@pytest.mark.parametrize(("metric", "expected_priors"), [("accuracy", [2 / 3, 1 / 3]), ("balanced", [0.5, 0.5])])
def test_prior_correction_maps_the_sampled_priors_to_those_of_the_metric(metric, expected_priors, models, rng):
    labels = [0, 0, 0, 1] * 3
    _, data = load_trainable_encoder(models["conv"], [make_striped_image(label, rng) for label in labels], labels)
    correction = compute_prior_correction(data, np.where(data.labels, 2.0, 1.0), metric)
    np.testing.assert_allclose(correction.exp() * torch.tensor([0.6, 0.4]), expected_priors, rtol=1e-5)
