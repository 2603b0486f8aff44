"""Time feature extraction from files in shiftzoo, a plain float32 loop, and other runtimes at their defaults.

Imports and model loading are not timed.
"""

import importlib.util
import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image

from shiftzoo.data import split_into_chunks
from shiftzoo.encoders.catalogue import resolve_zoo
from shiftzoo.encoders.pool import open_pool
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.readers.listing import list_directory
from shiftzoo.runtime.device import resolve_device
from suites import time_call

DEVICE = resolve_device()
BATCH_SIZE = 32
WARMUP_IMAGE_COUNT = 8
DEFAULT_ZOO = "resnet50.a1_in1k,facebook/dinov2-small,google/siglip-base-patch16-224"


class PoolerOutput(torch.nn.Module):
    """A transformers vision model that returns only its pooled output."""

    def __init__(self, model):
        super().__init__()
        self.model = getattr(model, "vision_model", model)

    def forward(self, pixels):
        """Return one row of features for each image."""
        return self.model(pixel_values=pixels).pooler_output


def load_reference_model(spec):
    """Return the network and the batch preprocessing function from the model's own library."""
    if spec.loader == "timm":
        network = timm.create_model(spec.network, pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return network, lambda images: torch.stack([transform(image) for image in images])
    processor = transformers.AutoImageProcessor.from_pretrained(spec.source)
    network = PoolerOutput(transformers.AutoModel.from_pretrained(spec.source)).eval()
    return network, lambda images: processor(images, return_tensors="pt")["pixel_values"]


@torch.inference_mode()
def extract_sequentially(forward, preprocess, paths):
    """Decode, preprocess and encode the images one batch after another."""
    features = []
    for batch_paths in itertools.batched(paths, BATCH_SIZE, strict=False):
        images = [Image.open(path).convert("RGB") for path in batch_paths]
        features.append(forward(preprocess(images)))
    return torch.cat(features)


def make_torch_forward(network):
    """Move `network` to `DEVICE`, and return a forward function whose input and output are on the CPU."""
    network.to(DEVICE)
    return lambda pixels: network(pixels.to(DEVICE)).cpu()


def make_runtime_forwards(network):
    """Return forward functions by runtime name: ONNX Runtime, and OpenVINO if it is installed.

    Uninstall openvino-telemetry to keep OpenVINO offline.
    """
    import onnxruntime  # after shiftzoo, which disables its telemetry

    with tempfile.TemporaryDirectory() as temporary_directory:
        onnx_path = Path(temporary_directory) / "model.onnx"
        example_inputs = (torch.zeros(2, 3, 224, 224),)
        dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(
            network, example_inputs, onnx_path, input_names=["x"], dynamic_shapes=dynamic_shapes, verbose=False
        )
        session = onnxruntime.InferenceSession(onnx_path)
        forwards = {"ONNX Runtime": lambda pixels: torch.tensor(session.run(None, {"x": pixels.numpy()})[0])}
        if importlib.util.find_spec("openvino"):
            import openvino

            compiled_model = openvino.Core().compile_model(onnx_path, "CPU")
            forwards["OpenVINO"] = lambda pixels: torch.tensor(compiled_model(pixels.numpy())[0])
    return forwards


def make_shiftzoo_extractor(spec):
    """Return a function from paths to features, configured as for a dataset that is large enough for int8."""
    pool = open_pool("auto")
    weights = locate_weights(spec)
    model = pool.configure_encoder(weights, pool.get_torch_encoder(weights).preprocessing)

    def extract_features(paths):
        jobs = []
        for indices in split_into_chunks(np.arange(len(paths)), pool.get_job_size([model])):
            jobs.append([(paths[index], (spec.name,)) for index in indices])
        features = [result.features[spec.name] for result in pool.run_jobs([model], jobs)]
        return torch.tensor(np.concatenate(features))

    return extract_features


def make_extractors(spec):
    """Return the functions from paths to features by name, with shiftzoo's first."""
    network, preprocess = load_reference_model(spec)
    runtime_forwards = make_runtime_forwards(network) if DEVICE.type == "cpu" else {}
    extractors = {"shiftzoo": make_shiftzoo_extractor(spec)}
    forwards = {"plain float32": make_torch_forward(network), **runtime_forwards}
    for name, forward in forwards.items():
        extractors[name] = partial(extract_sequentially, forward, preprocess)
    return extractors


def sample_paths(image_directory, image_count):
    """Return a seeded random sample of the directory's image paths."""
    paths = list(list_directory(Path(image_directory)).iterate_paths())
    indices = np.random.default_rng(0).permutation(len(paths))[:image_count]
    return [paths[index] for index in indices]


def run_suite(image_directory, count=2000, zoo=DEFAULT_ZOO):
    """Print each extractor's throughput on `count` images, and the cosine similarity of its features to shiftzoo's."""
    paths = sample_paths(image_directory, count)
    print(f"{len(paths)} images on {DEVICE}")
    for spec in resolve_zoo(zoo):
        results = {}
        for name, extract_features in make_extractors(spec).items():
            extract_features(paths[:WARMUP_IMAGE_COUNT])
            results[name] = time_call(extract_features, paths)
            seconds, features = results[name]
            shiftzoo_seconds, shiftzoo_features = results["shiftzoo"]
            similarity = torch.cosine_similarity(features, shiftzoo_features).mean()
            print(
                f"{spec.name:32}{name:15}{len(paths) / seconds:7.1f} images/s  "
                f"shiftzoo is {seconds / shiftzoo_seconds:.2f}x  cosine {similarity:.4f}",
                flush=True,
            )
