"""Seeded synthetic data with a known structure, and functions that run the command line."""

import contextlib
import io
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir
import pandas as pd
import torch
from PIL import Image, ImageCms, ImageEnhance, ImageOps

from shiftzoo.cli.app import main
from shiftzoo.data import Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds, prepare_training_set
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.encoders.catalogue import ModelSpec, resolve_model
from shiftzoo.encoders.encoder import load_encoder
from shiftzoo.encoders.pool import EncoderPool
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.features.store import StoredFeatures
from shiftzoo.finetune.config import Hardware
from shiftzoo.finetune.network import TrainableEncoder
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.device import CPU
from shiftzoo.runtime.progress import log

CLI_COMMAND = [sys.executable, "-m", "shiftzoo"]
STORED_DIRECTORY = Path(__file__).parent / "stored"


@dataclass
class FeatureDataset:
    """A feature matrix for each model name, and the label and the domain of each row."""

    features: dict
    labels: np.ndarray
    domains: np.ndarray

    @property
    def fit_kwargs(self):
        """The keyword arguments that pass this dataset to `shiftzoo.fit`."""
        return {"data": self.features, "labels": self.labels, "domains": self.domains}

    def write_directory(self, directory):
        """Write a features directory, and return its path."""
        directory.mkdir(parents=True)
        sample_ids = [f"r{index}" for index in range(len(self.labels))]
        samples = pd.DataFrame({"id": sample_ids, "label": self.labels, "domain": self.domains})
        samples.to_csv(directory / "samples.csv", index=False)
        for model_name, matrix in self.features.items():
            np.save(directory / f"{model_name}.npy", matrix)
        return directory


def make_shifted_features(seed=0, rows_per_domain=80, domains="abc", class_count=3, feature_count=24):
    """Make the features of a strong and a weak model, in domains that differ by a mean offset."""
    rng = np.random.default_rng(seed)
    domain_indices = np.repeat(np.arange(len(domains)), rows_per_domain)
    total_row_count = len(domain_indices)
    class_indices = rng.permutation(np.arange(total_row_count) % class_count)

    def draw_features(signal_scale):
        class_means = rng.normal(size=(class_count, feature_count))
        domain_offsets = rng.normal(size=(len(domains), feature_count))
        noise = rng.normal(size=(total_row_count, feature_count))
        matrix = signal_scale * class_means[class_indices] + domain_offsets[domain_indices] + noise
        return matrix.astype(np.float32)

    features = {"strong": draw_features(1.2), "weak": draw_features(0.25)}
    class_names = np.array([f"k{index}" for index in range(class_count)], dtype=object)
    domain_names = np.array(list(domains), dtype=object)
    return FeatureDataset(features, labels=class_names[class_indices], domains=domain_names[domain_indices])


def make_shortcut_features(seed=0, rows_per_domain=300, feature_count=24):
    """Make features in which a style predicts the class in the domains a, b and c, but not in the domain new.

    The strong model encodes the class and the style. The weak model encodes only the style.
    """
    rng = np.random.default_rng(seed)
    match_probabilities = {"a": 0.95, "b": 0.9, "c": 0.85, "new": 0.1}
    total_row_count = len(match_probabilities) * rows_per_domain
    labels = rng.integers(2, size=total_row_count)
    row_probabilities = np.repeat(list(match_probabilities.values()), rows_per_domain)
    is_matching = rng.random(total_row_count) < row_probabilities
    styles = np.where(is_matching, labels, 1 - labels)
    label_signs = 2 * labels[:, None] - 1
    style_signs = 2 * styles[:, None] - 1

    strong_features = rng.normal(size=(total_row_count, feature_count))
    strong_features[:, :4] += 0.7 * label_signs
    strong_features[:, 4:8] += 1.5 * style_signs
    weak_features = rng.normal(size=(total_row_count, 256))
    weak_features += style_signs
    features = {"strong": strong_features, "weak": weak_features}
    return FeatureDataset(
        features, labels=labels.astype(str), domains=np.repeat(list(match_probabilities), rows_per_domain)
    )


def make_shift_dataset(shift_type, seed=0, rows_per_domain=600):
    """Make the features, labels and domains of two domains with a "correlation" shift, a "diversity" shift or none."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=2 * rows_per_domain)
    domains = np.repeat([0, 1], rows_per_domain)
    label_signs = 2 * labels - 1
    if shift_type == "correlation":
        label_signs[domains == 1] *= -1
    features = rng.normal(size=(2 * rows_per_domain, 8))
    features[:, 0] += 3
    features[:, 1] += 2 * label_signs
    if shift_type == "diversity":
        features[:, 2] += 4.5 * (domains - 0.5)
    return features, labels, domains


def make_classification_tensors(row_count, feature_count=30, seed=0):
    """Make a float32 feature tensor whose columns have unequal variances, and its labels in three classes."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 3
    noise = rng.normal(size=(row_count, feature_count)) * np.linspace(0.5, 2, feature_count)
    class_means = 0.5 * rng.normal(size=(3, feature_count))
    return torch.tensor(noise + class_means[labels], dtype=torch.float32), torch.tensor(labels)


def make_validation(groups, units=None):
    """Make a leave-one-group-out `Validation` over placeholder features, for tests of scoring."""
    features = np.zeros((len(groups), 1))
    labels = np.arange(len(groups)) % 2
    dataset = read_dataset(features, labels, groups, units)
    return Validation.from_folds(dataset, build_leave_one_group_out_folds(dataset), dataset.classes, "accuracy")


class CountingFeatureStore(StoredFeatures):
    """Stored features that act as extracted ones. `extracted_row_counts` has each model's largest request."""

    is_precomputed = False

    def _read_features(self, name, row_ids):
        self.extracted_row_counts[name] = max(self.extracted_row_counts[name], len(row_ids))
        return super()._read_features(name, row_ids)


def compute_dense_hsic(first_kernel, second_kernel):
    """Compute the biased HSIC estimate of two kernel matrices with an explicit centering matrix."""
    row_count = len(first_kernel)
    centering = np.eye(row_count) - 1 / row_count
    return np.trace(first_kernel @ centering @ second_kernel @ centering) / row_count**2


def assert_relatively_close(actual, expected, tolerance=5e-3):
    """Assert that the norm of the difference is at most `tolerance` times the norm of `expected`."""
    assert (actual - expected).norm() <= tolerance * expected.norm()


def make_color_image(channel_index, rng, size=(40, 36)):
    """Make a noise image in which the channel `channel_index % 3` dominates. `size` is (width, height)."""
    pixels = rng.integers(0, 70, (size[1], size[0], 3))
    pixels[..., channel_index % 3] += 150
    return Image.fromarray(pixels.astype(np.uint8))


def make_textured_image(rng, size=(96, 80)):
    """Make a random image with structure at two scales, so that it is no near duplicate of another."""
    layers = []
    for grid_size in (5, 14):
        grid = Image.fromarray(rng.integers(30, 200, (grid_size, grid_size, 3), np.uint8))
        layers.append(grid.resize(size, Image.Resampling.BICUBIC))
    return Image.blend(*layers, alpha=0.4)


def make_striped_image(is_vertical, rng, image_size=32):
    """Make an image of stripes in a random color, so that only their orientation predicts the class."""
    frequency = rng.uniform(0.5, 0.8)
    phase = rng.uniform(0, 7)
    wave = np.sin(np.arange(image_size) * frequency + phase)
    vertical_pattern = np.tile(wave, (image_size, 1))
    pattern = vertical_pattern if is_vertical else vertical_pattern.T
    color = rng.uniform(70, 180, 3)
    noise = rng.normal(0, 8, (image_size, image_size, 3))
    pixels = color + 50 * pattern[..., None] + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


IMAGE_EDITS = {
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90, expand=True),
    "upside down": lambda image: image.rotate(180),
    "resized": lambda image: image.resize((70, 58)),
    "cropped": lambda image: image.crop((5, 2, 93, 76)),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "saved again": lambda image: image,
}


def make_swapped_icc_profile():
    """Make an ICC profile in which the first channel is blue and the third is red."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


def save_image(image, path, **options):
    """Save `image`, creating the parent directories of `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write_images(root, domains="abc", classes=("green", "red"), images_per_class=12, seed=0):
    """Write domain/class/index.png, where the dominant color predicts the class, and return `root`."""
    rng = np.random.default_rng(seed)
    for domain in domains:
        for class_index, class_name in enumerate(classes):
            directory = root / domain / class_name
            directory.mkdir(parents=True, exist_ok=True)
            for index in range(images_per_class):
                make_color_image(1 - class_index, rng).save(directory / f"{index}.png")
    return root


def write_striped_images(root, domains="abc", images_per_class=16, seed=0):
    """Write domain/class/index.png, where the orientation of stripes predicts the class, and return `root`."""
    rng = np.random.default_rng(seed)
    for domain, class_name, index in itertools.product(domains, ("flat", "upright"), range(images_per_class)):
        image = make_striped_image(class_name == "upright", rng)
        save_image(image, root / domain / class_name / f"{index}.png")
    return root


@dataclass
class CliResult:
    """The exit status, standard output and standard error of a command."""

    exit_status: int
    stdout: str
    stderr: str

    def parse_csv(self):
        """Parse standard output as CSV, with every cell a string."""
        return pd.read_csv(io.StringIO(self.stdout), dtype=str, keep_default_na=False)


def run_cli(*arguments, expected_status=0) -> CliResult:
    """Run the command line's entry point in this process, and assert its exit status."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    exit_status = 0
    with (
        mock.patch.object(sys, "argv", ["shiftzoo", *map(str, arguments)]),
        mock.patch.multiple(log, handlers=[], propagate=True),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as system_exit:
            exit_status = system_exit.code or 0
    assert exit_status == expected_status, stderr.getvalue()
    return CliResult(exit_status, stdout.getvalue(), stderr.getvalue())


def get_cli_error(*arguments):
    """Run a command that must exit with status 2, and return its one-line error message."""
    last_line = run_cli(*arguments, expected_status=2).stderr.splitlines()[-1]
    assert last_line.startswith("Error: ")
    return last_line


def normalize_whitespace(output):
    """Replace each run of whitespace with one space, which undoes the terminal's line wrapping."""
    return " ".join(output.split())


def load_cpu_encoder(model, precision="float32", text=False):
    """Load the encoder of a `ModelSpec` or a model name on the CPU."""
    spec = model if isinstance(model, ModelSpec) else resolve_model(model, text)
    return load_encoder(locate_weights(spec), CPU, precision)


def encode_items(encoder, items):
    """Decode, preprocess and encode `items` as one batch."""
    inputs = [encoder.prepare(encoder.decode(item)) for item in items]
    return encoder.encode(inputs)


def compute_float32_and_int8_features(model_name):
    """Return the float32 features of six images from PyTorch, their int8 features, and the int8 ONNX graph."""
    pool = EncoderPool(CPU, "float32", requested_precision="int8")
    weights = locate_weights(resolve_model(model_name))
    float32_encoder = pool.get_torch_encoder(weights)
    int8_model = pool.configure_encoder(weights, float32_encoder.preprocessing)
    int8_encoder = pool.get_configured_encoder(int8_model)
    images = [make_color_image(index, np.random.default_rng(index)) for index in range(6)]
    inputs = [float32_encoder.prepare(image) for image in images]
    graph = onnx_ir.load(pool.get_conversion(weights).get_graph_path("int8")).graph
    return float32_encoder.encode(inputs).numpy(), int8_encoder.encode(inputs).numpy(), graph


def load_trainable_encoder(model_directory, images, labels, image_size=32):
    """Return the encoder, and the images as a data set of two domains."""
    domains = 2 * np.arange(len(labels)) // len(labels)
    data = prepare_training_set(read_dataset(images, labels, domains), 0)
    weights = locate_weights(resolve_model(str(model_directory)))
    framing = ImageInputConfig("crop", None)
    hardware = Hardware("cpu", "float32")
    return TrainableEncoder.load(weights, image_size, data.inputs.items, data.row_ids, framing, hardware), data


def intercept_steps(monkeypatch, module, callback):
    """Call `callback(network, batch)` before each training step that `module` takes."""
    finetune_network = module.finetune_network

    def run_loop(network, batches, loss, *arguments):
        def compute_loss(network, batch):
            callback(network, batch)
            return loss(network, batch)

        return finetune_network(network, batches, compute_loss, *arguments)

    monkeypatch.setattr(module, "finetune_network", run_loop)
