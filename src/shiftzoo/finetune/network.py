"""A pretrained encoder that is ready to be fine-tuned at some image size, and the batches of images that it sees."""

import copy
import functools
import itertools
import threading
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from shiftzoo.data import RowIds, RowMap, split_into_chunks
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.encoders.encoder import ImageEncoder, guard_model_loading
from shiftzoo.encoders.loaders import InstanceNormalizedEncoder, load_tuned, load_with_image_size
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.encoders.weights import TunedState, Weights
from shiftzoo.features.records import FeatureKey, ModelRecord
from shiftzoo.finetune.config import Hardware
from shiftzoo.finetune.loop import ClassifierNetwork, split_parameters
from shiftzoo.images.decoding import Item
from shiftzoo.runtime.checkpoints import Tensors, serialize_tensors
from shiftzoo.runtime.device import copy_to_device, is_out_of_memory, use_device
from shiftzoo.runtime.parallel import map_in_order

TIMED_ROW_COUNT = 32  # enough for `measure_row_cost`
_SOURCE_SCALE = 1.5  # of the images that augmentation starts from, so that zooming in finds detail
_IMAGE_CACHE_BYTES = 2**31
_CPU_INFERENCE_BATCH_SIZE = 16
_GPU_INFERENCE_BATCH_SIZE = 64

_load_lock = threading.Lock()  # the loaders temporarily change their libraries' global settings


class ImageCache:
    """The images of some rows, decoded on first use. Any other row raises, which keeps out a held-out domain."""

    def __init__(self, items: Sequence[Item], row_ids: RowIds, weights: Weights, preprocessing: Preprocessing) -> None:
        self.items = items
        self.encoder = ImageEncoder(weights, preprocessing)
        self.image_size = preprocessing.size[0]
        self._allowed_row_ids = RowMap(row_ids, row_ids)
        source_size = round(_SOURCE_SCALE * self.image_size)
        self._source_preprocessing = preprocessing.with_image_size(source_size, preprocessing.resize_mode)
        bytes_per_row = 3 * (self.image_size**2 + source_size**2)
        self._get_images = functools.lru_cache(_IMAGE_CACHE_BYTES // bytes_per_row)(self._decode_images)

    def load_eval_images(self, row_ids: RowIds) -> np.ndarray:
        """Load the images as `predict` prepares them: bytes of shape (row_count, image_size, image_size, 3)."""
        return np.stack([self._get_images(row_id)[0] for row_id in row_ids.tolist()])

    def load_source_images(self, row_ids: RowIds) -> np.ndarray:
        """Load the larger images that augmentation starts from, in the same layout."""
        return np.stack([self._get_images(row_id)[1] for row_id in row_ids.tolist()])

    def _decode_images(self, row_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Decode a row's evaluation image and source image."""
        (row_id,) = self._allowed_row_ids.get(np.array([row_id]))
        image = self.encoder.decode(self.items[row_id])
        return self.encoder.prepare(image), self._source_preprocessing.resize_and_crop(image)


class ImageTransform(Protocol):
    """A transform of a batch of images on the device."""

    @property
    def uses_source_images(self) -> bool:
        """Whether it takes those of `ImageCache.load_source_images`, instead of the evaluation images."""

    def __call__(self, images: Tensor, image_size: int, seed: tuple[int, ...]) -> Tensor:
        """Map bytes of shape (image_count, 3, side, side) to values up to 255 with the side `image_size`."""


@dataclass(frozen=True)
class ImageBatch:
    """The input of the training step `step`. `pixels` are augmented, normalized and on the device."""

    step: int
    row_ids: RowIds
    pixels: Tensor


@dataclass(frozen=True)
class RowCost:
    """The seconds that it takes to decode one image, and to transform and encode it."""

    decoding_seconds: float
    encoding_seconds: float


@dataclass(frozen=True)
class TrainableEncoder:
    """A pretrained encoder with its images. Training works on copies, so `module` keeps the published weights.

    Attributes:
        weights: The files that it was loaded from.
        module: In evaluation mode, so batch norms keep their published statistics, which a few domains would narrow.
        image_cache: The rows that it may see.
        device: Where it runs.
        precision: Of the matrix products. The weights are always float32.
    """

    weights: Weights
    module: InstanceNormalizedEncoder
    image_cache: ImageCache
    device: torch.device
    precision: str

    @classmethod
    def load(
        cls,
        weights: Weights,
        image_size: int,
        items: Sequence[Item],
        row_ids: RowIds,
        framing: ImageInputConfig,
        hardware: Hardware,
    ) -> TrainableEncoder:
        """Load `weights`, with any fine-tuned state, for those of `items` that have `row_ids`.

        Raises:
            ModelError: If the network cannot take square images of `image_size` pixels.
        """
        device, precision = hardware.resolve()
        with _load_lock, guard_model_loading(weights):
            network, preprocessing = load_tuned(weights) if weights.tuned else load_with_image_size(weights, image_size)
            image_cache = ImageCache(items, row_ids, weights, preprocessing.with_framing(framing))
            network = network.eval().requires_grad_(False).to(device)
            if image_cache.encoder.is_channels_last:
                network = network.to(memory_format=torch.channels_last)
            encoder = cls(weights, network, image_cache, device, precision)
            encoder.extract_features(row_ids[:1])
        return encoder

    def with_rows(self, row_ids: RowIds) -> TrainableEncoder:
        """Return the encoder for other rows of the same items."""
        cache = self.image_cache
        return replace(self, image_cache=ImageCache(cache.items, row_ids, self.weights, cache.encoder.preprocessing))

    def with_instance_normalization(self, is_enabled: bool) -> TrainableEncoder:
        """Return the encoder with or without the normalization of each image's channels. It shares the weights."""
        network = InstanceNormalizedEncoder(self.module.network, normalizes_instances=is_enabled).eval().to(self.device)
        return replace(self, module=network)

    def with_parameters(self, parameters: Tensors) -> TrainableEncoder:
        """Return a copy with the encoder's part of `parameters`, which are named as in `ClassifierNetwork`."""
        values, _ = split_parameters(parameters)
        network = copy.deepcopy(self.module)
        for name, parameter in network.named_parameters():
            parameter.copy_(values.get(name, parameter).detach())
        return replace(self, module=network)

    def build_classifier_network(self, parameters: Tensors) -> ClassifierNetwork:
        """Build a network to train from `parameters`, which has a head's and may have the encoder's."""
        _, head = split_parameters(parameters)
        return ClassifierNetwork(self.with_parameters(parameters).module, head).to(self.device)

    def serialize(self, width: int) -> tuple[ModelRecord, TunedState]:
        """Return the record of this encoder, which gives `width` features, and the safetensors content of `module`."""
        weights = self.weights.pretrained or self.weights
        tuned_state = TunedState(serialize_tensors(self.module.state_dict()), self.image_cache.image_size)
        fingerprint = weights.with_tuned_state(tuned_state, weights.spec.name).fingerprint
        key = FeatureKey(fingerprint, self.image_cache.encoder.preprocessing, precision="float32")
        return ModelRecord(weights.spec, width, key, weights.revision, tuned_state.checksum), tuned_state

    def iterate_batches(
        self, sample_rows: Callable[[int], RowIds], transform: ImageTransform, seed: int, first_step: int = 0
    ) -> Generator[ImageBatch]:
        """Yield the batch of every step from `first_step` on. `sample_rows` gives the row ids of a step.

        A batch depends on `seed` and its step alone, so training can resume at any step.
        """

        def load_batch(step: int) -> tuple[int, RowIds, np.ndarray]:
            row_ids = sample_rows(step)
            return step, row_ids, self._load_images(row_ids, transform)

        # A GPU would wait for its images, and a CPU needs every core for the network. Unlike the worker processes of
        # a DataLoader, threads share the image cache and need no fork.
        thread_count = 1 if self.device.type == "cpu" else torch.get_num_threads()
        for step, row_ids, images in map_in_order(load_batch, itertools.count(first_step), thread_count=thread_count):
            yield ImageBatch(step, row_ids, self._compute_pixels(images, transform, (seed, step)))

    def run_network(self, network: nn.Module, pixels: Tensor) -> Tensor:
        """Run `network`, which is `self.module` or a copy, at `precision`. The features are float32."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bfloat16"):
            return network(pixels).float()

    def extract_features(self, row_ids: RowIds, transform: ImageTransform | None = None, seed: int = 0) -> Tensor:
        """Extract raw features to the CPU, with shape (row_count, width)."""
        batch_size = _CPU_INFERENCE_BATCH_SIZE if self.device.type == "cpu" else _GPU_INFERENCE_BATCH_SIZE
        batches = split_into_chunks(row_ids, batch_size)

        @torch.no_grad()
        def encode_batch(index: int) -> Tensor:
            images = self._load_images(batches[index], transform)
            return self._encode_pixels(self._compute_pixels(images, transform, (seed, index)))

        return torch.cat(list(map_in_order(encode_batch, range(len(batches)), thread_count=torch.get_num_threads())))

    def measure_row_cost(self, row_ids: RowIds, transform: ImageTransform | None) -> RowCost:
        """Time the rows `row_ids`, which must not have been decoded yet."""
        decoding_seconds = _measure_seconds(lambda: self.image_cache.load_eval_images(row_ids))
        encode_rows = functools.partial(self.extract_features, row_ids, transform)
        encoding_seconds = min(_measure_seconds(encode_rows), _measure_seconds(encode_rows))  # the first pass warms up
        return RowCost(decoding_seconds / len(row_ids), encoding_seconds / len(row_ids))

    def _load_images(self, row_ids: RowIds, transform: ImageTransform | None) -> np.ndarray:
        """Load the version of the images that `transform` takes."""
        if transform and transform.uses_source_images:
            return self.image_cache.load_source_images(row_ids)
        return self.image_cache.load_eval_images(row_ids)

    def _compute_pixels(self, images: np.ndarray, transform: ImageTransform | None, seed: tuple[int, ...]) -> Tensor:
        """Copy `images` to the device, and transform and normalize them there, in the network's memory format."""
        image_encoder = self.image_cache.encoder
        memory_format = torch.channels_last if image_encoder.is_channels_last else torch.contiguous_format
        with use_device(self.device):
            batch = copy_to_device(images, self.device).permute(0, 3, 1, 2)
            if transform:
                batch = transform(batch, self.image_cache.image_size, seed)
            return image_encoder.preprocessing.normalize(batch).contiguous(memory_format=memory_format)

    def _encode_pixels(self, pixels: Tensor) -> Tensor:
        """Encode one batch, in halves if it does not fit in the device's memory."""
        try:
            with use_device(self.device):
                return self.run_network(self.module, pixels).cpu()
        except RuntimeError as error:
            if len(pixels) == 1 or not is_out_of_memory(error):
                raise
        return torch.cat([self._encode_pixels(half) for half in pixels.chunk(2)])


def _measure_seconds(function: Callable[[], object]) -> float:
    """Measure how long a call of `function` takes."""
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time
