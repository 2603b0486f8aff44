"""One interface for loaded models, which maps images or texts to rows of float32 features."""

import copy
import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from shiftzoo.encoders.loaders import IMAGE_LOADERS, PooledVisionModel, load_sentence_encoder, load_tuned
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.encoders.weights import Weights
from shiftzoo.images.decoding import Item, UnreadableError, decode_image
from shiftzoo.images.decoding_v1 import decode_image_v1
from shiftzoo.runtime import limits
from shiftzoo.runtime.device import CPU, is_out_of_memory, use_device
from shiftzoo.runtime.errors import ModelError, ShiftzooError, summarize_error

# ONNX Runtime sends telemetry to Microsoft unless this is set before anything imports it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

ONNX_INPUT_NAME = "pixels"
# A constant, so that an image's features do not depend on which other models share its decoding.
_MIN_DECODED_SIZE = 512
_EXAMPLE_TEXT = "word " * 128
_GPU_BATCH_SIZE = 64
_CPU_IMAGE_BATCH_SIZE = 8  # small, so that the activations stay in the processor's cache
_CPU_TEXT_BATCH_SIZE = 1  # padding a batch costs more than batching saves
_FOLDING_TOLERANCE = 1e-4  # relative to the norm of the output

Batch = Tensor | dict[str, Tensor]  # normalized pixels, or the tokens of texts


class Backend(Protocol):
    """A runtime for one network."""

    device: torch.device  # on which a batch must be
    batch_size: int

    def run(self, batch: Batch) -> Tensor:
        """Return the features, of shape (input_count, width), in float32 on the CPU."""


class TorchBackend:
    """A `Backend` that runs a network in PyTorch. It copies the network for any setting but float32 on the CPU."""

    def __init__(self, network: nn.Module, device: torch.device, precision: str, batch_size: int) -> None:
        self.device = device
        self.batch_size = batch_size
        self._dtype = getattr(torch, precision)
        is_reference = device.type == "cpu" and precision == "float32"
        self._network = network if is_reference else copy.deepcopy(network).to(device, self._dtype)

    def run(self, batch: Batch) -> Tensor:
        """Return the features, of shape (input_count, width), in float32 on the CPU."""
        if isinstance(batch, Tensor):
            batch = batch.to(self._dtype)
        return self._network(batch).float().cpu()


class OnnxBackend:
    """A `Backend` for an ONNX graph. It runs one image on one core, and any number of threads can share it."""

    device = CPU
    batch_size = 1

    def __init__(self, graph_path: Path) -> None:
        self._graph_path = graph_path
        self._session_lock = threading.Lock()
        self._session: Any = None

    def load_session(self) -> Any:
        """Return the graph's session, which is opened on the first call."""
        with self._session_lock:
            if self._session is None:
                self._session = open_session(self._graph_path)
            return self._session

    def run(self, batch: Batch) -> Tensor:
        """Return the features, of shape (1, width)."""
        assert isinstance(batch, Tensor)
        outputs = self.load_session().run(None, {ONNX_INPUT_NAME: batch.contiguous().numpy()})
        return torch.from_numpy(outputs[0])


def open_session(graph_path: Path, thread_count: int = 1) -> Any:
    """Open an ONNX Runtime session on the CPU, with no telemetry and no log output."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller imported it before `ORT_DISABLE_TELEMETRY` was set
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4  # fatal errors only
    return onnxruntime.InferenceSession(graph_path, options, providers=["CPUExecutionProvider"])


@dataclass(frozen=True)
class EncoderMetadata:
    """The properties of a model that are known only after loading it."""

    width: int
    gflops: float  # per input
    megabytes: float  # of its parameters in float32
    preprocessing: Preprocessing | None
    pooling: str


class Encoder(ABC):
    """A loaded model. Each input goes through `decode` and `prepare`, and then a list of them through `encode`."""

    name: str
    preprocessing: Preprocessing | None = None
    pooling = ""  # how it differs from preprocessing version 1, if it does; see `FeatureKey`
    backend: Backend
    reference_backend: Backend  # float32 on the CPU, for a row for which `backend` gives non-finite values
    network: nn.Module  # in float32 on the CPU. A `ConvertedEncoder` has none

    @property
    def decoding_key(self) -> object:
        """A value that is equal for encoders that can share the result of `decode`."""
        return None

    @abstractmethod
    def decode(self, item: Item) -> Any:
        """Decode an image or a text, or raise `UnreadableError`."""

    def prepare(self, decoded: Any) -> Any:
        """Reduce a decoded input to what the model needs, so that a batch of large images is never in memory."""
        return decoded

    @abstractmethod
    def collate(self, prepared: list[Any], device: torch.device) -> Batch:
        """Combine prepared inputs into a batch on `device`."""

    @abstractmethod
    def create_example(self) -> Any:
        """Create a prepared input of typical cost."""

    def with_preprocessing(self, preprocessing: Preprocessing | None, use_reference: bool = False) -> Encoder:
        """Return a shallow copy with `preprocessing`. With `use_reference`, it runs on `reference_backend`."""
        encoder = copy.copy(self)
        encoder.preprocessing = preprocessing
        if use_reference:
            encoder.backend = self.reference_backend
        return encoder

    def encode(self, prepared: list[Any]) -> Tensor:
        """Compute finite features of shape (input_count, width). The batch size is halved if memory runs out."""
        batch_features = []
        start = 0
        while start < len(prepared):
            batch = prepared[start : start + self.backend.batch_size]
            try:
                batch_features.append(self._encode_batch(batch))
                start += len(batch)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise ModelError(f"{self.name} does not fit in the GPU's memory. Pass `device='cpu'`.") from error
                self.backend.batch_size = len(batch) // 2
        return torch.cat(batch_features)

    @torch.no_grad()
    def measure_metadata(self) -> EncoderMetadata:
        """Run `network` on an example to measure its width and its cost."""
        from torch.utils.flop_counter import FlopCounterMode  # slow to import

        try:
            with FlopCounterMode(display=False) as flop_counter:
                width = self.network(self.collate([self.create_example()], CPU)).shape[1]
        except RuntimeError as error:
            raise ModelError(f"{self.name} did not run: {summarize_error(error)}") from error
        if width > limits.MAX_WIDTH:
            raise ModelError(f"{self.name} gives {width:,} features; the limit is {limits.MAX_WIDTH:,}. Pool them.")
        parameter_count = sum(parameter.numel() for parameter in self.network.parameters())
        return EncoderMetadata(
            width=width,
            gflops=flop_counter.get_total_flops() / 1e9,
            megabytes=4 * parameter_count / 1e6,
            preprocessing=self.preprocessing,
            pooling=self.pooling,
        )

    @torch.no_grad()
    def _encode_batch(self, batch: list[Any]) -> Tensor:
        """Run one batch, and recompute each non-finite row on `reference_backend`."""
        with use_device(self.backend.device):
            features = self.backend.run(self.collate(batch, self.backend.device))
        is_non_finite = ~features.isfinite().all(1)
        for index in is_non_finite.nonzero()[:, 0].tolist():
            features[index] = self.reference_backend.run(self.collate([batch[index]], CPU))[0]
        if not features.isfinite().all():
            raise ModelError(f"{self.name} gives NaN or infinite features, even in float32.")
        return features

    def _init_torch_backends(
        self, network: nn.Module, device: torch.device, precision: str, cpu_batch_size: int
    ) -> None:
        """Freeze `network`, and create both backends for it."""
        self.network = network.eval().requires_grad_(False)
        self.reference_backend = TorchBackend(self.network, CPU, "float32", cpu_batch_size)
        batch_size = cpu_batch_size if device == CPU else _GPU_BATCH_SIZE
        self.backend = TorchBackend(self.network, device, precision, batch_size)


class ImageEncoder(Encoder):
    """The decoding and preprocessing for an image model. Subclasses add the backends."""

    preprocessing: Preprocessing

    def __init__(self, weights: Weights, preprocessing: Preprocessing) -> None:
        self.name = weights.spec.name
        self.preprocessing = preprocessing
        self.is_channels_last = weights.spec.loader != "module"  # a user's module may call `Tensor.view`
        self._preprocessing_version = weights.preprocessing_version
        self._decoded_size = max(_MIN_DECODED_SIZE, *preprocessing.size)

    @property
    def decoding_key(self) -> object:
        """The settings on which `decode` depends."""
        return self._decoded_size, self._preprocessing_version, self.preprocessing.pixel_range

    def decode(self, item: Item) -> Any:
        """Decode an item to an RGB image, as the model's preprocessing version specifies."""
        if self._preprocessing_version == 1:
            return decode_image_v1(item, self._decoded_size)
        return decode_image(
            item, self._decoded_size, self.preprocessing.pixel_range, uses_second_band=self._preprocessing_version > 2
        )

    def prepare(self, decoded: Any) -> Any:
        """Resize and crop an image to a uint8 array of the model's input size."""
        return self.preprocessing.resize_and_crop(decoded)

    def collate(self, prepared: list[Any], device: torch.device) -> Tensor:
        """Return normalized pixels of shape (image_count, 3, height, width), in the model's memory format."""
        pixels = self.preprocessing.normalize_batch(prepared, device)
        return pixels if self.is_channels_last else pixels.contiguous()

    def create_example(self) -> Any:
        """Create a prepared image with a different gradient in each channel."""
        gradient = Image.linear_gradient("L")
        return self.prepare(Image.merge("RGB", (gradient, gradient.rotate(90), Image.radial_gradient("L"))))


class TorchImageEncoder(ImageEncoder):
    """An image model that PyTorch runs."""

    def __init__(self, weights: Weights, device: torch.device, precision: str) -> None:
        load_network = load_tuned if weights.tuned else IMAGE_LOADERS[weights.spec.loader]
        network, preprocessing = load_network(weights)
        super().__init__(weights, preprocessing)
        example_batch = preprocessing.normalize_batch([self.create_example()], CPU)
        network = _fold_batch_norms(network.eval().cpu(), example_batch)
        if isinstance(network, PooledVisionModel) and network.averages_tokens:
            self.pooling = "mean of the tokens"
        if self.is_channels_last:
            network = network.to(memory_format=torch.channels_last)
        self._init_torch_backends(network, device, precision, _CPU_IMAGE_BATCH_SIZE)


class ConvertedEncoder(ImageEncoder):
    """An image model that runs from a cached ONNX graph, and so needs neither its library nor its weight files."""

    def __init__(
        self, weights: Weights, preprocessing: Preprocessing, graph_path: Path, float32_graph_path: Path
    ) -> None:
        super().__init__(weights, preprocessing)
        backend = OnnxBackend(graph_path)
        backend.load_session()  # now, so that the time of the first job excludes it
        self.backend = backend
        self.reference_backend = OnnxBackend(float32_graph_path)


class TextEncoder(Encoder):
    """A sentence-transformers model."""

    def __init__(self, weights: Weights, device: torch.device, precision: str) -> None:
        self.name = weights.spec.name
        self._model = load_sentence_encoder(weights).float()
        self._prompt = weights.spec.prompt
        self._tokenizer_lock = threading.Lock()  # a fast tokenizer is not thread-safe
        width = None
        if weights.preprocessing_version > 1:  # apply the defaults of `SentenceTransformer.encode`
            width = self._model.truncate_dim
            default_prompt = self._model.prompts.get(self._model.default_prompt_name)
            if default_prompt and not self._prompt:
                self._prompt = default_prompt
                self.pooling = "its default prompt"
        self._model.register_forward_hook(lambda model, tokens, outputs: outputs["sentence_embedding"][:, :width])
        self._init_torch_backends(self._model, device, precision, _CPU_TEXT_BATCH_SIZE)

    def decode(self, item: Item) -> Any:
        """Return the item as a string, which must not be blank."""
        text = str(item)
        if not text.strip():
            raise UnreadableError("empty text")
        return text

    def collate(self, prepared: list[Any], device: torch.device) -> Batch:
        """Tokenize texts, each with the model's prompt."""
        with self._tokenizer_lock:
            tokens = self._model.preprocess(prepared, prompt=self._prompt or None)
        return {key: value.to(device) if torch.is_tensor(value) else value for key, value in tokens.items()}

    def create_example(self) -> Any:
        """Return a text of typical length."""
        return _EXAMPLE_TEXT


def load_encoder(weights: Weights, device: torch.device, precision: str) -> Encoder:
    """Load a model that PyTorch runs on `device` at `precision`."""
    encoder_class = TextEncoder if weights.spec.loader == "sentence" else TorchImageEncoder
    with guard_model_loading(weights):
        return encoder_class(weights, device, precision)


@contextmanager
def guard_model_loading(weights: Weights) -> Iterator[None]:
    """Preserve the global random state while a model loads, and convert a library's exception to `ModelError`."""
    try:
        # Building a network draws random numbers, which must not change the caller's sequence.
        with torch.random.fork_rng(devices=[]):
            yield
    except ShiftzooError:
        raise
    except Exception as error:  # each library has separate exception types for a file that it cannot use
        raise ModelError(f"{weights.spec.name} did not load: {summarize_error(error)}") from error


@torch.no_grad()
def _fold_batch_norms(network: nn.Module, example_batch: Tensor) -> nn.Module:
    """Fold each batch norm into the convolution that feeds it, unless that changes the output for `example_batch`."""
    norm_by_convolution: dict[str, str] = {}
    last_convolution_name = ""
    last_convolution_output: Tensor | None = None

    def record_call(name: str, module: nn.Module, inputs: Any, output: Tensor) -> None:
        nonlocal last_convolution_name, last_convolution_output
        if type(module) is nn.Conv2d:
            last_convolution_name = name
            last_convolution_output = output
        elif inputs[0] is last_convolution_output:
            norm_by_convolution[last_convolution_name] = name

    hooks = [
        module.register_forward_hook(functools.partial(record_call, name))
        for name, module in network.named_modules()
        if type(module) is nn.Conv2d or (type(module) is nn.BatchNorm2d and module.track_running_stats)
    ]
    expected = network(example_batch.contiguous())
    for hook in hooks:
        hook.remove()
    if not norm_by_convolution:
        return network

    folded_network = copy.deepcopy(network)
    for convolution_name, norm_name in norm_by_convolution.items():
        convolution: Any = network.get_submodule(convolution_name)
        norm: Any = network.get_submodule(norm_name)
        folded_network.set_submodule(convolution_name, fuse_conv_bn_eval(convolution, norm))
        folded_network.set_submodule(norm_name, nn.Identity())
    error = (folded_network(example_batch.contiguous()) - expected).norm()
    return folded_network if error <= _FOLDING_TOLERANCE * expected.norm() else network
