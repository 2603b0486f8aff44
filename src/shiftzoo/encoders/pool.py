"""Run encoders over items, on every core or across a Ray cluster. Each item is decoded once for all encoders."""

import functools
import hashlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import cast

import numpy as np
import torch
from cachetools import LRUCache

from shiftzoo.encoders.conversion_cache import Conversion
from shiftzoo.encoders.encoder import ConvertedEncoder, Encoder, ImageEncoder, load_encoder
from shiftzoo.encoders.precision import (
    ExtractionWorkload,
    PredictionWorkload,
    ResolvedPrecision,
    Workload,
    resolve_precision,
    select_encoder_device,
)
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.encoders.weights import Weights, locate_weights
from shiftzoo.images.decoding import Item, UnreadableError
from shiftzoo.runtime.device import CPU, get_native_precision, resolve_encoder_device
from shiftzoo.runtime.errors import ModelError, ShiftzooError
from shiftzoo.runtime.parallel import has_cluster_gpus, map_in_order
from shiftzoo.runtime.progress import log

MAX_LOADED_MODELS = 8
_LIBRARY_BY_LOADER = {
    "timm": "timm",
    "transformers": "transformers",
    "open_clip": "open_clip",
    "sentence": "sentence_transformers",
}
_DISTRIBUTION_BY_LIBRARY = {"open_clip": "open_clip_torch"}  # where pip's name differs from the import name
_DEFAULT_WORKLOAD = ExtractionWorkload()

Job = list[tuple[Item, tuple[str, ...]]]  # each item, with the names of the models that must encode it


@dataclass(frozen=True)
class EncoderConfig:
    """A model's weights, and how to run them."""

    weights: Weights
    preprocessing: Preprocessing | None  # None for text
    precision: str
    uses_onnx: bool = False  # whether ONNX Runtime runs it in place of PyTorch, as it always does in int8


@dataclass
class JobResult:
    """The output of one `Job`. `decode_errors` is keyed by an item's index in the job, and the rest by model name."""

    features: dict[str, np.ndarray] = field(default_factory=dict)  # each of shape (row_count, width)
    item_indices: dict[str, list[int]] = field(default_factory=dict)  # in the job, for each row of `features`
    seconds: dict[str, float] = field(default_factory=dict)
    decode_errors: dict[int, str] = field(default_factory=dict)
    model_errors: dict[str, str] = field(default_factory=dict)


class EncoderPool:
    """A cache of loaded encoders that runs jobs through them.

    Args:
        device: The device that runs the encoders. With `ray`, it is each worker's device.
        native: The fastest floating-point precision of `device`.
        ray: The address of a Ray cluster, or None to run in this process.
        requested_precision: The user's choice among `PRECISIONS`.
        workload: What the encoders are used for. It is the default for each of them.

    Attributes:
        precision: The precision in which PyTorch loads the encoders.
    """

    def __init__(
        self,
        device: torch.device,
        native: str,
        ray: str | None = None,
        requested_precision: str = "auto",
        workload: Workload = _DEFAULT_WORKLOAD,
    ) -> None:
        self.device = device
        self.ray = ray
        self._native_precision = native
        self._requested_precision = requested_precision
        self._workload = workload
        self.precision = self._resolve_precision(workload).torch_precision
        self._encoders: LRUCache[object, Encoder] = LRUCache(MAX_LOADED_MODELS)
        self._load_lock = threading.RLock()

    @property
    def thread_count(self) -> int:
        """The number of jobs that run at once in this process."""
        core_count = torch.get_num_threads()
        return core_count if self.device.type == "cpu" else min(8, core_count)

    def get_job_size(self, configs: Iterable[EncoderConfig]) -> int:
        """Return the number of items to put in each job for these encoders."""
        if self.device.type != "cpu" or self.ray is not None:
            return 64
        return 1 if all(config.uses_onnx for config in configs) else 8

    def get_torch_encoder(self, weights: Weights) -> Encoder:
        """Return the PyTorch encoder for `weights`, loading it if necessary."""
        # With a cluster, this process only measures and converts a model.
        device = CPU if self.ray else self.device
        precision = "float32" if self.ray else self.precision
        return self._get_or_load(weights, None, lambda: load_encoder(weights, device, precision))

    def get_code_versions(self, weights: Weights) -> list[str]:
        """Identify the code that computes a model's features.

        Cache keys include this in addition to the `FeatureKey`, since an upgraded library may compute other values.
        """
        libraries = ("torch", "pillow", _get_library_name(weights))
        versions = [metadata.version(_DISTRIBUTION_BY_LIBRARY.get(library, library)) for library in libraries]
        if (
            weights.spec.torch_model
        ):  # a change to the code of a user's module shows in its output, but not in its weights
            encoder = self.get_torch_encoder(weights)
            features = encoder.encode([encoder.create_example()])
            versions.append(hashlib.sha256(features.numpy().tobytes()).hexdigest())
        return versions

    def get_conversion(self, weights: Weights) -> Conversion:
        """Return the cache entry for the ONNX graphs of an image encoder."""
        return Conversion(
            weights, self.get_code_versions(weights), lambda: cast(ImageEncoder, self.get_torch_encoder(weights))
        )

    def configure_encoder(
        self, weights: Weights, preprocessing: Preprocessing | None, workload: Workload | None = None
    ) -> EncoderConfig:
        """Select an encoder's precision and runtime for `workload`, and convert it to ONNX if it needs that."""
        workload = workload or self._workload
        resolved = self._resolve_precision(workload)
        precision = resolved.torch_precision
        if preprocessing is None:
            return EncoderConfig(weights, preprocessing, precision)
        if resolved.prefers_int8:
            conversion_error = self.get_conversion(weights).try_convert("int8")
            if not conversion_error:
                return EncoderConfig(weights, preprocessing, "int8", uses_onnx=True)
            log.info(f"{weights.spec.name} runs in {precision}: {conversion_error.rstrip('.')}.")
        uses_onnx = (
            isinstance(workload, PredictionWorkload)
            and self._is_reference(precision)
            and self._try_float32_conversion(weights)
        )
        return EncoderConfig(weights, preprocessing, precision, uses_onnx)

    def get_configured_encoder(self, config: EncoderConfig) -> Encoder:
        """Return an encoder that runs as `config` specifies, loading it if necessary."""
        if config.uses_onnx:
            encoder = self._get_or_load(config.weights, config.precision, lambda: self._load_converted(config))
            return encoder.with_preprocessing(config.preprocessing)
        encoder = self.get_torch_encoder(config.weights)
        return encoder.with_preprocessing(config.preprocessing, use_reference=self._is_reference(config.precision))

    def run_jobs(self, configs: Sequence[EncoderConfig], jobs: Iterable[Job]) -> Iterator[JobResult]:
        """Run `jobs` through the encoders, and iterate over their results in order."""
        if self.ray is not None:
            encode_remotely = functools.partial(_encode_on_worker, configs, self.device, self.precision)
            return map_in_order(encode_remotely, jobs, ray_address=self.ray, use_gpu=self.device.type != "cpu")
        encoders = [self.get_configured_encoder(config) for config in configs]
        return map_in_order(functools.partial(_encode_job, encoders), jobs, thread_count=self.thread_count)

    def _resolve_precision(self, workload: Workload) -> ResolvedPrecision:
        """Apply the precision policy to this pool's hardware."""
        return resolve_precision(self._requested_precision, self.device, workload, self._native_precision)

    def _is_reference(self, precision: str) -> bool:
        """Return whether `precision` on this pool's device is the reference setting, float32 on the CPU."""
        return self.device == CPU and precision == "float32"

    def _try_float32_conversion(self, weights: Weights) -> bool:
        """Return whether a float32 graph is available, and create it if that saves time.

        In float32, ONNX Runtime saves only the import of the model's library, but it does so in every later process.
        """
        if weights.spec.torch_model:
            return False
        conversion = self.get_conversion(weights)
        if conversion.is_converted("float32"):
            return True
        if _get_library_name(weights) in sys.modules:
            return False
        return not conversion.try_convert("float32")

    def _load_converted(self, config: EncoderConfig) -> Encoder:
        """Open an encoder's ONNX graph, or fall back to PyTorch if it has none."""
        conversion = self.get_conversion(config.weights)
        # A Ray worker has a separate cache, in which the conversion may be missing or fail.
        if config.preprocessing is None or conversion.try_convert(config.precision):
            return self.get_torch_encoder(config.weights)
        return ConvertedEncoder(
            config.weights,
            config.preprocessing,
            graph_path=conversion.get_graph_path(config.precision),
            float32_graph_path=conversion.get_graph_path("float32"),
        )

    def _get_or_load(self, weights: Weights, onnx_precision: str | None, load: Callable[[], Encoder]) -> Encoder:
        """Return a cached encoder, or call `load` and cache its result. `onnx_precision` is None for PyTorch."""
        model_key = (weights.spec.name, weights.fingerprint, weights.preprocessing_version)
        with self._load_lock:
            if (model_key, onnx_precision) not in self._encoders:
                encoder = load()
                if onnx_precision:  # the PyTorch encoder was needed only for the conversion
                    self._encoders.pop((model_key, None), None)
                self._encoders[model_key, onnx_precision] = encoder
            return self._encoders[model_key, onnx_precision]


def _get_library_name(weights: Weights) -> str:
    """Return the import name of the library that builds the model."""
    return _LIBRARY_BY_LOADER.get(weights.spec.loader, "torchvision")


def open_pool(
    device: str, ray: str | None = None, precision: str = "auto", workload: Workload = _DEFAULT_WORKLOAD
) -> EncoderPool:
    """Create a pool from the user's `device`, `ray` and `precision` arguments."""
    device_name = select_encoder_device(precision, device)
    torch_device, native = _detect_hardware(device_name) if ray is None else _detect_worker_hardware(device_name, ray)
    return EncoderPool(torch_device, native, ray=ray, requested_precision=precision, workload=workload)


def _detect_hardware(device_name: str) -> tuple[torch.device, str]:
    """Return this machine's device for `device_name`, and its native precision."""
    device = resolve_encoder_device(device_name)
    return device, get_native_precision(device)


def _detect_worker_hardware(device_name: str, ray: str) -> tuple[torch.device, str]:
    """Run `_detect_hardware` on a worker of the cluster at `ray`, whose hardware may differ from this machine's."""
    if device_name not in ("auto", "cpu", "cuda"):
        raise ShiftzooError(
            f"With `ray=`, the device is auto, cpu or cuda, not `device={device_name!r}`: Ray assigns the GPUs."
        )
    uses_gpu = device_name != "cpu" and has_cluster_gpus(ray)
    if device_name == "cuda" and not uses_gpu:
        raise ShiftzooError(f"The Ray cluster at {ray} has no GPU. Omit `device='cuda'`.")
    (hardware,) = map_in_order(
        _detect_hardware, [device_name if uses_gpu else "cpu"], ray_address=ray, use_gpu=uses_gpu
    )
    return hardware


def _encode_job(encoders: Sequence[Encoder], job: Job) -> JobResult:
    """Encode a job's items, and decode each only once for all encoders that have the same `decoding_key`."""
    result = JobResult()
    for decoding_key in {encoder.decoding_key for encoder in encoders}:
        matching_encoders = [encoder for encoder in encoders if encoder.decoding_key == decoding_key]
        _encode_with_shared_decoding(matching_encoders, job, result)
    return result


def _encode_with_shared_decoding(encoders: Sequence[Encoder], job: Job, result: JobResult) -> None:
    """Encode a job's items with encoders that decode alike, and add the features and errors to `result`."""
    prepared_by_model: dict[str, dict[int, object]] = {encoder.name: {} for encoder in encoders}
    for item_index, (item, model_names) in enumerate(job):
        item_encoders = [encoder for encoder in encoders if encoder.name in model_names]
        if not item_encoders:
            continue
        try:
            decoded = encoders[0].decode(item)
        except UnreadableError as error:
            result.decode_errors[item_index] = str(error)
            continue
        for encoder in item_encoders:
            prepared_by_model[encoder.name][item_index] = encoder.prepare(decoded)

    for encoder in encoders:
        prepared_by_index = prepared_by_model[encoder.name]
        if not prepared_by_index:
            continue
        start_time = time.perf_counter()
        try:
            features = encoder.encode(list(prepared_by_index.values()))
        except ModelError as error:
            result.model_errors[encoder.name] = str(error)
            continue
        result.features[encoder.name] = features.numpy()
        result.item_indices[encoder.name] = list(prepared_by_index)
        result.seconds[encoder.name] = time.perf_counter() - start_time


@functools.cache
def _get_worker_pool(device: torch.device, precision: str) -> EncoderPool:
    """Return this Ray worker's pool. A worker outlives its tasks, so it keeps the encoders that it has loaded."""
    return EncoderPool(device, precision, requested_precision=precision)


def _encode_on_worker(configs: Sequence[EncoderConfig], device: torch.device, precision: str, job: Job) -> JobResult:
    """Encode a job on a Ray worker, with that node's copy of the weights."""
    encoders = []
    for config in configs:
        driver_weights = config.weights
        worker_weights = locate_weights(
            driver_weights.spec,
            driver_weights.revision,
            preprocessing_version=driver_weights.preprocessing_version,
            pinned_fingerprint=driver_weights.fingerprint,
        )
        if worker_weights.fingerprint != driver_weights.fingerprint:
            raise ModelError(f"A Ray node has other weights for {driver_weights.spec.name} than this machine has.")
        worker_config = replace(config, weights=worker_weights)
        encoders.append(_get_worker_pool(device, precision).get_configured_encoder(worker_config))
    return _encode_job(encoders, job)
