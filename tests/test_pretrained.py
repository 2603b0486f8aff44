"""The public API and the command line, with real pretrained weights that are downloaded from the hub by name.

The images are scikit-learn's digits and sample photographs.
"""

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import run_cli
from PIL import Image, ImageOps
from sklearn.datasets import load_digits, load_sample_image

import shiftzoo

# One worker runs all of these tests, so that they share its cache of features and int8 conversions.
pytestmark = pytest.mark.xdist_group("pretrained")

RESNET = "resnet18.a1_in1k"
DINOV2 = "facebook/dinov2-small"
DIGIT_IMAGE_SIZE = 64


def extract_features(images, model_name, output_directory, precision):
    """Return the feature matrix that `extract` writes for one model."""
    labels = np.arange(len(images)) % 2
    shiftzoo.extract(
        images, labels=labels, zoo=model_name, out=output_directory, resize="crop", precision=precision, device="cpu"
    )
    (matrix_path,) = output_directory.glob("*.npy")
    return np.load(matrix_path)


@torch.no_grad()
def compute_timm_features(model_name, images):
    """Compute pooled features with timm's own preprocessing and forward pass."""
    network = timm.create_model(model_name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    pixels = torch.stack([transform(image) for image in images])
    return network(pixels).numpy()


@torch.no_grad()
def compute_transformers_features(model_name, images):
    """Compute pooled features with transformers' own preprocessing and forward pass."""
    processor = transformers.AutoImageProcessor.from_pretrained(model_name)
    network = transformers.AutoModel.from_pretrained(model_name).eval()
    inputs = processor(images, return_tensors="pt")
    return network(**inputs).pooler_output.numpy()


def compute_cosine_similarities(first, second):
    """Compute the cosine similarity of each row of `first` with the same row of `second`."""
    return torch.cosine_similarity(torch.tensor(first), torch.tensor(second)).numpy()


def sample_digits(classes, image_count, rng):
    """Return `image_count` grayscale digit images of the given classes, and their labels."""
    digits = load_digits()
    candidate_indices = np.flatnonzero(np.isin(digits.target, classes))
    indices = rng.permutation(candidate_indices)[:image_count]
    images = []
    for index in indices:
        pixels = (digits.images[index] * 255 / 16).astype(np.uint8)
        padded_image = ImageOps.expand(Image.fromarray(pixels), border=1)
        images.append(padded_image.resize((DIGIT_IMAGE_SIZE, DIGIT_IMAGE_SIZE), Image.Resampling.BICUBIC))
    return images, digits.target[indices]


def add_block_noise(digit_image, rng):
    """Dim a grayscale digit, and add color noise of a random block size and amplitude."""
    grid_size = int(rng.choice([16, 32, 64]))
    amplitude = int(rng.integers(60, 150))
    grid = Image.fromarray(rng.integers(0, amplitude, (grid_size, grid_size, 3), np.uint8))
    noise = np.asarray(grid.resize(digit_image.size, Image.Resampling.NEAREST))
    pixels = noise + 0.4 * np.asarray(digit_image)[..., None]
    return Image.fromarray(pixels.astype(np.uint8))


@pytest.mark.parametrize(
    ("model_name", "compute_reference_features"),
    [(RESNET, compute_timm_features), (DINOV2, compute_transformers_features)],
    ids=["timm", "transformers"],
)
def test_extract_matches_reference_library(model_name, compute_reference_features, tmp_path):
    temple = Image.fromarray(load_sample_image("china.jpg"))
    flower = Image.fromarray(load_sample_image("flower.jpg"))
    portrait_crop = temple.crop((60, 0, 361, 427))
    small_crop = flower.crop((250, 150, 400, 260))  # smaller than the models' inputs, so it is upsampled
    images = [temple, flower, portrait_crop, small_crop]

    actual = extract_features(images, model_name, tmp_path / "features", precision="float32")
    expected = compute_reference_features(model_name, images)

    assert actual.shape == expected.shape
    relative_errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # Resizing and cropping in one step rounds some pixels differently, which gives errors of up to 0.008.
    assert relative_errors.max() < 0.015


@pytest.mark.parametrize("model_name", [RESNET, DINOV2])
def test_int8_preserves_float32_features_and_labels(model_name, tmp_path, rng):
    grayscale_images, labels = sample_digits(classes=[0, 1, 4, 7], image_count=80, rng=rng)
    images = [ImageOps.colorize(image, black="white", white="navy") for image in grayscale_images]
    train_images, test_images = images[:40], images[40:]
    train_labels, test_labels = labels[:40], labels[40:]
    run_directory = tmp_path / "run"
    options = {"zoo": model_name, "tune": "off", "precision": "int8", "device": "cpu"}
    int8_predictor = shiftzoo.fit(train_images, labels=train_labels, out=run_directory, **options)
    float32_predictor = shiftzoo.load(run_directory, precision="float32", device="cpu")

    int8_features = extract_features(test_images, model_name, tmp_path / "int8", precision="int8")
    float32_features = extract_features(test_images, model_name, tmp_path / "float32", precision="float32")
    # A model that fails to convert falls back to float32, which would pass every other assertion.
    assert not np.allclose(int8_features, float32_features, atol=1e-3)
    similarities = compute_cosine_similarities(int8_features, float32_features)
    assert similarities.min() > 0.98
    # All digits have similar features, so the mean is removed to compare the part that differs between images.
    mean = float32_features.mean(axis=0)
    centered_similarities = compute_cosine_similarities(int8_features - mean, float32_features - mean)
    assert centered_similarities.mean() > 0.9

    expected_labels = float32_predictor.predict(test_images).label.to_numpy()
    labels_from_int8_features = int8_predictor.predict(int8_features).label.to_numpy()
    # Given images, `predict` recomputes low-margin rows in float32.
    labels_from_images = int8_predictor.predict(test_images).label.to_numpy()
    assert np.mean(expected_labels == test_labels) >= 0.8
    assert np.mean(labels_from_int8_features == expected_labels) >= 0.9
    assert np.mean(labels_from_images == expected_labels) >= 0.97


def test_demo_beats_erm_at_new_site_and_improves_after_adaptation(tmp_path):
    run_cli("demo", "--out", tmp_path, "--device", "cpu")

    # docs/benchmarks.md reports 88.0%, against 73.9% for ERM, and 94.8% after adaptation.
    test_results = shiftzoo.load(tmp_path / "run").results.test
    assert test_results.domain == "new_site"
    assert test_results.scores.accuracy > 0.82
    assert test_results.scores.accuracy > test_results.erm.accuracy + 0.05
    adapted_predictor = shiftzoo.load(tmp_path / "adapted", device="cpu")
    adapted_scores = adapted_predictor.evaluate(tmp_path / "digits" / "new_site", one_domain=True)
    assert adapted_scores.accuracy > 0.9
    assert adapted_scores.accuracy > adapted_scores.before.accuracy


def test_finetuning_is_kept_and_improves_test_accuracy(tmp_path, rng):
    # The noise dominates ResNet-18's frozen features, but a few training steps teach the network to ignore it.
    digit_images, labels = sample_digits(classes=[2, 3, 5, 8, 9], image_count=360, rng=rng)
    images = [add_block_noise(image, rng) for image in digit_images]
    domains = np.repeat(["a", "b", "c"], 120)
    options = {"zoo": RESNET, "tune_plan": f"{RESNET},32,80", "test_domain": "c", "device": "cpu"}

    results = shiftzoo.fit(images, labels=labels, domains=domains, out=tmp_path / "run", **options).results

    assert results.tuning.share > 0
    assert results.tuning.steps == [80, 80, 80]
    assert results.tuning.frozen_test < 0.6
    assert results.test.scores.accuracy > 0.8
    predicted_labels = shiftzoo.load(tmp_path / "run", device="cpu").predict(images[240:]).label
    assert np.mean(predicted_labels == labels[240:]) > 0.8
