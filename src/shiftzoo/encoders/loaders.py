"""Build networks that map inputs to feature rows from files on disk. No loader runs code from those files.

The attribute names of the modules defined here are keys in stored fine-tuned weights.
"""

import argparse
import copy
import inspect
import json
import math
import pickle
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import torch as safetensors_torch
from torch import Tensor, nn

from shiftzoo.encoders.catalogue import IMAGENET_MEAN, IMAGENET_STD
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.encoders.weights import Weights
from shiftzoo.runtime.errors import ModelError, import_extra
from shiftzoo.runtime.files import read_json

_MAX_LISTED_KEYS = 3  # in an error message
# Components that serve only pretraining or a task, for a transformers checkpoint that does not identify them.
_HEAD_NAMES = {"pooler", "cls", "classifier", "lm_head", "head", "mask_token", "position_ids"}
_CHECKPOINT_HEAD_PREFIXES = ("fc.", "projection_head.", "prototypes.", "head.", "head_jig.")
_CLASS_TOKEN_PATTERN = re.compile(r"cls_?token|class_(embedding|token)")
_PREPROCESSING_TOLERANCE = 0.02  # the mean absolute error, relative to the standard deviation of the pixels
_STD_OFFSET = 0.1  # in normalized pixel values, so that the noise in a blank image is not amplified

LoadedNetwork = tuple[nn.Module, Preprocessing]


# timm


class TokenPooling(nn.Module):
    """A timm transformer that returns its class token and, if `includes_mean`, the mean of its patch tokens.

    Register tokens are excluded from both.
    """

    def __init__(self, model: Any, includes_mean: bool) -> None:
        super().__init__()
        self.model = model
        self.includes_mean = includes_mean

    def forward(self, pixels: Tensor) -> Tensor:
        """Map pixels of shape (image_count, 3, height, width) to features of shape (image_count, feature_count)."""
        tokens = self.model.forward_features(pixels)
        patch_tokens = tokens[:, self.model.num_prefix_tokens :]
        return torch.cat([tokens[:, 0], patch_tokens.mean(1)], 1) if self.includes_mean else tokens[:, 0]


def load_timm(weights: Weights) -> LoadedNetwork:
    """Load a timm model, with the overrides in its spec."""
    import timm

    spec = weights.spec
    arguments = dict(spec.arguments)
    if not spec.keep_head:
        arguments["num_classes"] = 0
    if arguments.get("mlp_layer") == "SwiGLUPacked":
        arguments["mlp_layer"] = timm.layers.SwiGLUPacked

    overlay = spec.transform | {"custom_load": False}
    if spec.network:
        # timm's registry defines the architecture, since some names share one repository of weights.
        model_name = spec.network
        overlay["file"] = str(_get_weights_file(weights))
    elif spec.fallback_config and not (weights.root / "config.json").exists():
        overlay = spec.fallback_config | overlay | {"file": str(_get_weights_file(weights)), "num_classes": 0}
        model_name = str(overlay.pop("architecture"))
    else:
        model_name = f"local-dir:{weights.root}"
    with _enforce_strict_loading(spec.name):  # timm loads with `strict=False` when it drops the classifier
        network = timm.create_model(
            model_name, pretrained=True, pretrained_cfg_overlay=overlay, checkpoint_path=None, **arguments
        )

    preprocessing = _convert_timm_preprocessing(timm.data.resolve_model_data_config(network), spec.name)
    if spec.tokens:
        network = TokenPooling(network, includes_mean=spec.tokens == "class and mean")
    return network, preprocessing


def _convert_timm_preprocessing(config: Mapping[str, Any], model_name: str) -> Preprocessing:
    """Convert timm's data config, or raise if `Preprocessing` cannot express it."""
    channel_count, height, width = config["input_size"]
    is_squashed = config["crop_mode"] == "squash"
    if channel_count != 3 or config["crop_mode"] == "border" or (height != width and not is_squashed):
        raise ModelError(f"{model_name} needs preprocessing that shiftzoo does not have: {config}.")
    resized_height = math.floor(height / config["crop_pct"])
    resized_width = math.floor(width / config["crop_pct"])
    return Preprocessing(
        size=(height, width),
        resize=(resized_height, resized_width) if is_squashed else resized_height,
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


# open_clip


def load_open_clip(weights: Weights) -> LoadedNetwork:
    """Load the image tower of an open_clip model."""
    import open_clip

    config = json.loads((weights.root / "open_clip_config.json").read_bytes())
    model_config = config["model_cfg"]
    vision_config = model_config["vision_cfg"] | {"timm_model_pretrained": False}
    # The real text tower is large, and may need another repository.
    stub_text_config = {"vocab_size": 1, "width": 1, "heads": 1, "layers": 1}
    quick_gelu = model_config.get("quick_gelu", False)
    network = open_clip.CLIP(model_config["embed_dim"], vision_config, stub_text_config, quick_gelu).visual

    stored_state = _read_state_dict(_get_weights_file(weights))
    state = {key.removeprefix("module."): value for key, value in stored_state.items()}
    missing_keys, unexpected_keys = network.load_state_dict(_select_by_prefix(state, "visual."), strict=False)
    _require_matching_keys(weights.spec.name, missing_keys, unexpected_keys)

    image_size = network.image_size
    size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
    settings = config.get("preprocess_cfg", {})
    resize_mode = settings.get("resize_mode", "shortest")
    is_supported = resize_mode == "squash" or (resize_mode == "shortest" and size[0] == size[1])
    if not is_supported:
        raise ModelError(f"{weights.spec.name} needs preprocessing that shiftzoo does not have: {settings}.")
    return network, Preprocessing(
        size=size,
        resize=size if resize_mode == "squash" else size[0],
        interpolation=settings.get("interpolation", "bicubic"),
        mean=tuple(settings.get("mean", open_clip.OPENAI_DATASET_MEAN)),
        std=tuple(settings.get("std", open_clip.OPENAI_DATASET_STD)),
    )


# transformers and sentence-transformers


class PooledVisionModel(nn.Module):
    """A transformers vision model that returns one row per image: its pooler's output, its class token, or the mean.

    Attributes:
        averages_tokens: Whether it returns the mean of the tokens. The first call of `forward` determines this.
        forward_arguments: Additional keyword arguments for `model`.
    """

    def __init__(self, model: nn.Module, projection: nn.Module, has_pooler: bool, has_class_token: bool) -> None:
        super().__init__()
        self.model = model
        self.projection = projection
        self.has_pooler = has_pooler
        self.has_class_token = has_class_token
        self.averages_tokens = False
        self.forward_arguments: dict[str, bool] = {}

    def forward(self, pixels: Tensor) -> Tensor:
        """Map pixels of shape (image_count, 3, height, width) to features of shape (image_count, feature_count)."""
        output = self.model(pixel_values=pixels, **self.forward_arguments)
        pooled = getattr(output, "pooler_output", None) if self.has_pooler else None
        if pooled is None:
            hidden_state = output.last_hidden_state
            if hidden_state.ndim != 3:  # a convolutional feature map
                pooled = hidden_state.mean((2, 3))
            elif self.has_class_token:
                pooled = hidden_state[:, 0]
            else:
                pooled = hidden_state.mean(1)
                self.averages_tokens = True
        return self.projection(pooled.flatten(1))

    def enable_position_interpolation(self) -> None:
        """Make `model` interpolate its position embeddings to the input's size, if it supports that."""
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self.forward_arguments["interpolate_pos_encoding"] = True


def load_transformers(weights: Weights) -> LoadedNetwork:
    """Load a transformers vision model, or the image tower of a multimodal one."""
    from transformers import AutoImageProcessor, AutoModel

    name = weights.spec.name
    _reject_custom_code(name, weights.root)
    safe_options = {"local_files_only": True, "trust_remote_code": False}
    with _silence_transformers():
        # `attn_implementation=None` keeps a config file from requesting a kernel from the hub.
        model, loading_info = AutoModel.from_pretrained(
            weights.root, dtype=torch.float32, output_loading_info=True, attn_implementation=None, **safe_options
        )
        processor = AutoImageProcessor.from_pretrained(weights.root, **safe_options)
    _check_transformers_keys(name, model, loading_info)
    if getattr(model.config, "mask_ratio", 0):
        raise ModelError(f"{name} masks patches at random. Use timm's port of it.")

    vision_model = getattr(model, "vision_model", model)
    # Preprocessing version 1 treats the first token as a class token, even where it is the top-left patch.
    has_class_token = weights.preprocessing_version == 1 or any(
        _CLASS_TOKEN_PATTERN.search(key) for key in vision_model.state_dict()
    )
    # A classifier's checkpoint has no trained pooler.
    has_pooler = not loading_info["missing_keys"] and weights.spec.tokens != "class"
    projection = getattr(model, "visual_projection", nn.Identity())
    network = PooledVisionModel(vision_model, projection, has_pooler=has_pooler, has_class_token=has_class_token)

    preprocessing = _convert_processor_settings(processor.to_dict(), name)
    _require_same_pixels(preprocessing, processor, name)
    return network, preprocessing


def _convert_processor_settings(settings: Mapping[str, Any], model_name: str) -> Preprocessing:
    """Convert the settings of a transformers image processor."""
    if "max_num_patches" in settings:
        raise ModelError(f"{model_name} varies the number of patches by image. Use a version of it with a fixed size.")
    resize = settings["size"].get("shortest_edge") or (settings["size"]["height"], settings["size"]["width"])
    crop_size = settings.get("crop_size") if settings.get("do_center_crop") else None
    if crop_size:
        size = (crop_size["height"], crop_size["width"])
    elif isinstance(resize, int):
        size = (resize, resize)
    else:
        size = resize
    if settings.get("crop_pct") and isinstance(resize, int):  # the rule of ConvNeXt's processor, which ResNets share
        resize = int(resize / settings["crop_pct"]) if resize < 384 else size
    is_normalized = settings.get("do_normalize")
    return Preprocessing(
        size=size,
        resize=resize,
        interpolation=Image.Resampling(settings["resample"]).name.lower(),
        mean=tuple(settings["image_mean"]) if is_normalized else (0, 0, 0),
        std=tuple(settings["image_std"]) if is_normalized else (1, 1, 1),
        round_crop=False,
    )


def _require_same_pixels(preprocessing: Preprocessing, processor: Any, model_name: str) -> None:
    """Raise if `processor` does more than its settings specify, since the features would then be wrong."""
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((400, 300))
    expected = processor(image, return_tensors="pt")["pixel_values"]
    actual = preprocessing.normalize_batch([preprocessing.resize_and_crop(image)], torch.device("cpu"))
    if expected.shape != actual.shape or (expected - actual).abs().mean() > _PREPROCESSING_TOLERANCE * expected.std():
        raise ModelError(f"{model_name} needs preprocessing that shiftzoo does not have. Use timm's port of it.")


def load_sentence_encoder(weights: Weights) -> Any:
    """Load a `SentenceTransformer` on the CPU."""
    name = weights.spec.name
    stages_path = weights.root / "modules.json"
    stages = json.loads(stages_path.read_bytes()) if stages_path.exists() else []
    for stage in stages:
        is_inside_root = (weights.root / stage["path"]).resolve().is_relative_to(weights.root.resolve())
        if not is_inside_root or not stage["type"].startswith("sentence_transformers."):
            raise ModelError(f"{name} asks for code or files from elsewhere: {stage['type']}.")
    sentence_transformers = import_extra("sentence_transformers", "text")
    transformer_directory = weights.root / stages[0]["path"] if stages else weights.root
    _reject_custom_code(name, transformer_directory)
    with _silence_transformers():
        model = sentence_transformers.SentenceTransformer(
            str(weights.root), device="cpu", local_files_only=True, trust_remote_code=False
        )
        transformer = getattr(model[0], "auto_model", None)
        if transformer is not None:
            # `SentenceTransformer` does not report missing keys, so the transformer is loaded a second time.
            reloaded_transformer, loading_info = type(transformer).from_pretrained(
                transformer_directory, config=transformer.config, output_loading_info=True, local_files_only=True
            )
            _check_transformers_keys(name, reloaded_transformer, loading_info)
    return model


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


def _reject_custom_code(model_name: str, directory: Path) -> None:
    """Raise if a config file in `directory` refers to code that comes with the model."""
    for file_name in ("config.json", "preprocessor_config.json"):
        config = read_json(directory / file_name) or {}
        if auto_map := config.get("auto_map"):
            raise ModelError(
                f"{model_name} needs custom code, which shiftzoo never runs: auto_map in {file_name} has "
                f"{', '.join(map(str, auto_map))}. Use a port of it that the library has built in."
            )


def _check_transformers_keys(model_name: str, model: Any, loading_info: Mapping[str, Any]) -> None:
    """Raise if `from_pretrained` reported a missing key outside the pooler, or an unexpected one outside a head."""
    import transformers

    head_names = set(_HEAD_NAMES)
    for architecture in model.config.architectures or []:
        if hasattr(transformers, architecture) and architecture != type(model).__name__:
            with torch.device("meta"):
                saved_model = getattr(transformers, architecture)(model.config)
            head_names |= {key.partition(".")[0] for key in saved_model.state_dict()} - {model.base_model_prefix}
    backbone_names = {child_name for child_name, _ in model.named_children()} - {"pooler"}
    head_names -= backbone_names

    def is_head_key(key: str) -> bool:
        components = key.removeprefix(f"{model.base_model_prefix}.").split(".")
        return components[0] in head_names or components[-1] in _HEAD_NAMES

    missing_keys = [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]
    unexpected_keys = [key for key in loading_info["unexpected_keys"] if not is_head_key(key)]
    _require_matching_keys(model_name, missing_keys, unexpected_keys)


# torchvision, and a user's module


def load_torchvision(weights: Weights) -> LoadedNetwork:
    """Load one of torchvision's published models, without its classifier."""
    from torchvision import models

    architecture, _, tag = weights.spec.network.partition(".")
    # torchvision sets these for GoogLeNet only when it downloads the weights itself.
    googlenet_arguments = {"transform_input": True, "aux_logits": True, "init_weights": False}
    arguments = googlenet_arguments if architecture == "googlenet" else {}
    network = models.get_model(architecture, **arguments)
    missing_keys, unexpected_keys = network.load_state_dict(_read_state_dict(weights.root), strict=False)
    _require_matching_keys(weights.spec.name, missing_keys, unexpected_keys)
    classifier_name = "fc" if hasattr(network, "fc") else "classifier"
    setattr(network, classifier_name, nn.Identity())

    transform = models.get_model_weights(architecture)[tag].transforms()
    return network, Preprocessing(
        size=(transform.crop_size[0], transform.crop_size[0]),
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )


def load_checkpoint(weights: Weights) -> LoadedNetwork:
    """Load the backbone from a training checkpoint of a torchvision ResNet."""
    from torchvision import models

    state = _read_state_dict(weights.root)
    is_converted = "conv1.weight" in state
    prefix = "" if is_converted else weights.spec.key_prefix
    encoder_state = _select_by_prefix(state, prefix)
    backbone_state = {
        key: value for key, value in encoder_state.items() if not key.startswith(_CHECKPOINT_HEAD_PREFIXES)
    }
    network = models.get_model(weights.spec.network)
    network.fc = nn.Identity()
    missing_keys, unexpected_keys = network.load_state_dict(backbone_state, strict=False)
    _require_matching_keys(
        weights.spec.name,
        missing_keys=[prefix + key for key in missing_keys],
        unexpected_keys=[prefix + key for key in unexpected_keys] if encoder_state else list(state),
    )
    return network, Preprocessing(
        size=(224, 224), resize=256, interpolation="bilinear", mean=IMAGENET_MEAN, std=IMAGENET_STD
    )


def load_module(weights: Weights) -> LoadedNetwork:
    """Copy a user's network, and flatten its output."""
    torch_model = weights.spec.torch_model
    assert torch_model is not None
    network = nn.Sequential(copy.deepcopy(torch_model.module).float(), nn.Flatten())
    return network, Preprocessing(
        size=(torch_model.size, torch_model.size),
        resize=torch_model.size,
        interpolation="bicubic",
        mean=torch_model.mean,
        std=torch_model.std,
    )


IMAGE_LOADERS: dict[str, Callable[[Weights], LoadedNetwork]] = {
    "timm": load_timm,
    "transformers": load_transformers,
    "open_clip": load_open_clip,
    "torchvision": load_torchvision,
    "checkpoint": load_checkpoint,
    "module": load_module,
}


# Fine-tuned networks


class InstanceNormalizedEncoder(nn.Module):
    """A network for fine-tuning, with optional instance normalization of its input.

    If the buffer `standardises` is 1, each channel of each image is shifted to zero mean and divided by its standard
    deviation, which removes much of the variation in staining and illumination. If it is 0, the input is unchanged.
    """

    standardises: Tensor

    def __init__(self, network: nn.Module, normalizes_instances: bool = False) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("standardises", torch.tensor(float(normalizes_instances)))

    def forward(self, pixels: Tensor) -> Tensor:
        """Map pixels of shape (image_count, 3, height, width) to features of shape (image_count, feature_count)."""
        mean = pixels.mean((2, 3), keepdim=True)
        std = (pixels - mean).square().mean((2, 3), keepdim=True).sqrt() + _STD_OFFSET
        return self.network((pixels - self.standardises * mean) / std**self.standardises)


def load_with_image_size(weights: Weights, image_size: int) -> tuple[InstanceNormalizedEncoder, Preprocessing]:
    """Load a model's published weights, adapted to a square input of `image_size` pixels."""
    network, preprocessing = IMAGE_LOADERS[weights.spec.loader](weights)
    if preprocessing.size != (image_size, image_size):
        _resize_position_embeddings(network, image_size)
    return InstanceNormalizedEncoder(network), preprocessing.with_image_size(image_size)


def load_tuned(weights: Weights) -> tuple[InstanceNormalizedEncoder, Preprocessing]:
    """Load a model with the fine-tuned state in `weights.tuned`."""
    assert weights.tuned is not None
    network, preprocessing = load_with_image_size(weights, weights.tuned.image_size)
    network.load_state_dict(safetensors_torch.load(weights.tuned.content))
    return network, preprocessing


def _resize_position_embeddings(network: nn.Module, image_size: int) -> None:
    """Adapt a transformer to another input size, in place. A convolutional network accepts any size as it is."""
    if isinstance(network, PooledVisionModel):
        network.enable_position_interpolation()
    elif isinstance(network, TokenPooling):
        _resize_position_embeddings(network.model, image_size)
    else:
        set_input_size = getattr(network, "set_input_size", None)
        if callable(set_input_size):
            set_input_size(img_size=(image_size, image_size))


# State dicts


def _get_weights_file(weights: Weights) -> Path:
    """Return the first of the model's files that holds tensors."""
    return next(path for path in weights.files if path.suffix in (".safetensors", ".bin"))


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the state dict from a safetensors file, or from a PyTorch checkpoint without running code from it."""
    if path.suffix == ".safetensors":
        return safetensors_torch.load_file(path)
    try:
        # Training scripts save their arguments with the weights, and a `Namespace` only holds values.
        with torch.serialization.safe_globals([argparse.Namespace]):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ModelError(f"{path} holds more than tensors and could run code. Save its state dict alone.") from error
    for key in ("state_dict", "model"):
        if isinstance(checkpoint.get(key), dict):
            return checkpoint[key]
    return checkpoint


def _select_by_prefix(state: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the entries whose key starts with `prefix`, with that prefix removed."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _require_matching_keys(model_name: str, missing_keys: Collection[str], unexpected_keys: Collection[str]) -> None:
    """Raise if a checkpoint has any missing or unexpected keys, and name a few of each."""

    def describe_keys(keys: Collection[str]) -> str:
        return f"{len(keys)} weights, such as {', '.join(sorted(keys)[:_MAX_LISTED_KEYS])}"

    problems = []
    if missing_keys:
        problems.append(f"lacks {describe_keys(missing_keys)}")
    if unexpected_keys:
        problems.append(f"has no parameters for {describe_keys(unexpected_keys)}")
    if problems:
        raise ModelError(f"{model_name} {' and '.join(problems)}. Save the whole model again, with its library's keys.")


@contextmanager
def _enforce_strict_loading(model_name: str) -> Iterator[None]:
    """Raise on exit if a network that was built in this context and loaded with `strict=False` has missing keys."""
    load_results = []
    load_hooks = {}

    def add_load_hook(parent: nn.Module, _name: str, _child: nn.Module) -> None:
        if parent not in load_hooks:
            load_hooks[parent] = parent.register_load_state_dict_post_hook(lambda _, keys: load_results.append(keys))

    registration_hook = nn.modules.module.register_module_module_registration_hook(add_load_hook)
    try:
        yield
    finally:
        for hook in (registration_hook, *load_hooks.values()):
            hook.remove()
    if load_results and load_results[-1].missing_keys:
        _require_matching_keys(model_name, load_results[-1].missing_keys, load_results[-1].unexpected_keys)
