"""The catalogue of pretrained models, and the resolution of the entries of `zoo` to model specs."""

import difflib
import functools
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import msgspec

from shiftzoo.runtime.errors import ShiftzooError, build_unknown_name_error

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_HUB_ID = re.compile(r"(hf[-_]hub:)?(?P<source>\w[\w.-]*/[\w.-]+)(@(?P<revision>\w[\w./-]*))?")


@dataclass(frozen=True)
class TorchModel:
    """Your own network as a member of the zoo. It maps normalised RGB batches to one feature row per image.

    Args:
        module: A `torch.nn.Module`. shiftzoo runs a copy, and leaves yours as it is.
        name: What reports and `load` call it.
        size: The side of the square images that it takes, in pixels.
        mean: What is subtracted from each channel, on a scale of 0 to 1.
        std: What each channel is then divided by.
    """

    module: Any
    name: str
    size: int = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD


@dataclass(frozen=True)
class ModelSpec:
    """Where a model's files are, how to load them, and what reports say about the model."""

    name: str
    loader: str = "auto"  # a key of `IMAGE_LOADERS`, or "sentence"; "auto" detects it from the files
    source: str = ""  # a hub repository, a URL, or an absolute path
    revision: str = ""  # the branch, tag or commit that the user requested
    gated: bool = False  # whether its publisher must grant access
    network: str = ""  # timm's or torchvision's name for the architecture and weights
    filename: str = ""  # a single file of a hub repository
    key_prefix: str = ""  # of the backbone's keys in a checkpoint
    prompt: str = ""  # prepended to every text
    keep_head: bool = False
    # Overrides for models whose published usage differs from their config files:
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)  # of timm's constructor
    transform: dict[str, Any] = field(default_factory=dict, hash=False)  # keys of timm's `pretrained_cfg`
    # For a copy of the weights with no config.json: timm's `architecture`, and keys of its `pretrained_cfg`.
    fallback_config: dict[str, Any] = field(default_factory=dict, hash=False)
    tokens: Literal["", "class", "class and mean"] = ""  # the tokens that are pooled into the features
    architecture: str = "unknown"
    pretraining: str = "unknown"
    algorithm: str = "unknown"
    group: int | None = None  # in the paper's Table 5
    licence: str = "unknown"
    research_only: bool = False  # according to its model card, whatever its license allows
    gflops: float | None = None  # per image
    megabytes: float | None = None
    torch_model: TorchModel | None = field(
        default=None, compare=False, metadata={"is_transient": True}
    )  # a user's network

    def to_json(self) -> dict[str, Any]:
        """Convert the spec to its stored form, which omits a user's network."""
        names = [spec_field.name for spec_field in fields(self) if not spec_field.metadata.get("is_transient")]
        return msgspec.to_builtins({name: getattr(self, name) for name in names})


Zoo = str | Sequence[Any] | None


@functools.cache
def _read_catalogue_file() -> dict[str, Any]:
    """Parse catalogue.toml."""
    return tomllib.loads(resources.files(__package__).joinpath("catalogue.toml").read_text(encoding="utf-8"))


def load_catalogue() -> dict[str, ModelSpec]:
    """Return the spec of every model in the catalogue, by name."""
    return {name: ModelSpec(name, **entry) for name, entry in _read_catalogue_file()["models"].items()}


def load_presets() -> dict[str, list[str]]:
    """Return the model names of each preset."""
    paper_names = [name for name, spec in load_catalogue().items() if spec.group]
    return {**_read_catalogue_file()["presets"], "paper": paper_names}


def list_zoo_entries(zoo: Zoo) -> list[Any]:
    """Normalize `zoo` to a list of strings and modules. A single string is split at commas."""
    if zoo is None:
        return []
    if isinstance(zoo, str):
        return [name.strip() for name in zoo.split(",") if name.strip()]
    entries = zoo if isinstance(zoo, Sequence) else [zoo]
    return [os.fspath(entry) if isinstance(entry, os.PathLike) else entry for entry in entries]


def resolve_zoo(zoo: Zoo, is_text: bool = False) -> list[ModelSpec]:
    """Resolve `zoo` to distinct specs, with presets expanded. `is_text` is whether they must encode texts or images."""
    default_preset = "text" if is_text else "default"
    specs: dict[str, ModelSpec] = {}
    for entry in list_zoo_entries(zoo) or [default_preset]:
        members = load_presets().get(entry, [entry]) if isinstance(entry, str) else [entry]
        for member in members:
            spec = resolve_model(member, is_text)
            if spec.loader != "auto" and (spec.loader == "sentence") != is_text:
                raise ShiftzooError(f"{spec.name} cannot encode {'text' if is_text else 'images'}. See `shiftzoo zoo`.")
            first_spec = specs.setdefault(spec.name, spec)
            if first_spec != spec or first_spec.torch_model is not spec.torch_model:
                raise ShiftzooError(f"Two different models are named {spec.name!r}. Rename one.")
    return list(specs.values())


def resolve_model(entry: Any, is_text: bool = False) -> ModelSpec:
    """Resolve one entry of `zoo`.

    In order of precedence, it is a module or `TorchModel`, a name in the catalogue, such a name with "=PATH" for its
    weights, a directory, a hub repository, or the name of a timm model.
    """
    if not isinstance(entry, str | os.PathLike):
        torch_model = entry if isinstance(entry, TorchModel) else TorchModel(entry, type(entry).__name__)
        return ModelSpec(
            torch_model.name, "module", architecture=type(torch_model.module).__name__, torch_model=torch_model
        )
    name = os.fspath(entry)
    catalogue_specs = load_catalogue()
    if name in catalogue_specs:
        return catalogue_specs[name]
    model_name, _, weights_path = name.partition("=")
    if weights_path and model_name in catalogue_specs:
        return replace(catalogue_specs[model_name], source=str(Path(weights_path).expanduser().resolve()), filename="")
    loader = "sentence" if is_text else "auto"
    directory = Path(name).expanduser()
    if directory.is_dir():
        directory = directory.resolve()
        return ModelSpec(directory.name, loader, source=str(directory))
    if hub_id := _HUB_ID.fullmatch(name):
        return _resolve_hub_model(hub_id["source"], revision=hub_id["revision"], loader=loader)
    if os.sep in name:
        raise ShiftzooError(f"The model directory {name} does not exist.")
    return _resolve_timm_model(name)


def _resolve_hub_model(repository: str, revision: str | None, loader: str) -> ModelSpec:
    """Return the spec for a hub repository, from the catalogue if it is there."""
    # The hub ignores letter case, and a model in the catalogue must get its settings under every spelling.
    matching_specs = (spec for name, spec in load_catalogue().items() if name.lower() == repository.lower())
    spec = next(matching_specs, ModelSpec(repository, loader, source=repository))
    return replace(spec, name=f"{spec.name}@{revision}", revision=revision) if revision else spec


def _resolve_timm_model(name: str) -> ModelSpec:
    """Return the spec for one of timm's pretrained models, whose name has the form "architecture.tag"."""
    import timm

    pretrained_names = timm.list_pretrained()
    if name not in pretrained_names:
        tagged_names = [pretrained for pretrained in pretrained_names if pretrained.startswith(name + ".")]
        if tagged_names:
            raise ShiftzooError(f"{name!r} is an architecture. Name its weights too: {', '.join(tagged_names[:6])}.")
        raise build_unknown_name_error(
            "model", name, dict.fromkeys([*load_presets(), *load_catalogue(), *pretrained_names])
        )
    config = timm.get_pretrained_cfg(name)
    if not config.hf_hub_id:
        raise ShiftzooError(f"timm keeps {name} outside the hub. Save it to a directory, and pass that in `zoo=`.")
    return ModelSpec(
        name,
        "timm",
        source=config.hf_hub_id,
        network=name,
        architecture=name.partition(".")[0],
        licence=config.license or "unknown",
    )


def find_similar_names(name: str) -> list[str]:
    """Return the names in the catalogue of which `name` may be a typo. The result is empty for an exact match."""
    return [] if name in load_catalogue() else difflib.get_close_matches(name, load_catalogue(), cutoff=0.95)
