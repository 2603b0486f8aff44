"""Find a model's files, download those that are missing, and fingerprint them."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from urllib.parse import urlparse

import torch

from shiftzoo.data.screening import compute_file_digest, compute_with_file_cache
from shiftzoo.encoders.catalogue import ModelSpec, TorchModel, find_similar_names
from shiftzoo.encoders.preprocessing import PREPROCESSING_VERSION
from shiftzoo.runtime.cache import compute_digest
from shiftzoo.runtime.errors import ModelError, build_unknown_name_error, summarize_error
from shiftzoo.runtime.files import compute_json_digest, read_json, write_atomically

# The files to download. Pickles are a fallback, so a repository with both formats downloads only the safe one.
_SAFETENSORS_PATTERNS = ["*model.safetensors", "model-*.safetensors"]
_PICKLE_PATTERNS = ["*pytorch_model*.bin"]
_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "README.md"]
_LICENSE_PATTERNS = ["LICEN[CS]E*", "NOTICE*"]
_OTHER_RUNTIME_PATTERNS = ["onnx/*", "openvino/*", "coreml/*"]

# The files on which the features depend: those of every model, and the additional ones of a text model.
_FINGERPRINT_PATTERNS = [
    "model.safetensors*",
    "model-*.safetensors",
    "pytorch_model*",
    "config.json",
    "*processor_config.json",
]
_TEXT_FINGERPRINT_PATTERNS = [
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "*vocab*",
    "merges.txt",
    "*.model",
]

_SINGLE_FILE_LOADERS = ("checkpoint", "torchvision")
_REQUIRED_FILE_BY_LOADER = {"sentence": "modules.json", "timm": "config.json", "open_clip": "open_clip_config.json"}
_MAX_FILE_SUBSETS = 4096  # to try against a fingerprint of preprocessing version 1

_DOWNLOAD_TIMEOUT_SECONDS = 30  # without any data from the server
_MAX_HUB_TIMEOUT_SECONDS = 24 * 3600
_DOWNLOAD_CHUNK_BYTES = 2**20
# By torch.hub's convention, a file named "name-HASH.ext" has a SHA-256 digest that starts with HASH.
_HASH_PREFIX_PATTERN = re.compile(r"-([0-9a-f]{8,})\.")


@dataclass(frozen=True)
class TunedState:
    """The state of a fine-tuned model."""

    content: bytes = field(repr=False)  # the whole state dict, serialized as safetensors
    image_size: int  # the side of its square input, in pixels

    @cached_property
    def checksum(self) -> str:
        """The digest of `content`, in hexadecimal."""
        return compute_digest(self.content).hex()


@dataclass(frozen=True)
class Weights:
    """A model's files on this machine."""

    spec: ModelSpec
    root: Path  # the model's directory, or its single file
    files: tuple[Path, ...]  # those that the fingerprint covers
    revision: str | None  # the commit on the hub
    fingerprint: str
    preprocessing_version: int = PREPROCESSING_VERSION  # selects how inputs are decoded and the output is pooled
    tuned: TunedState | None = None  # replaces the values in `files`, which still define the architecture
    pretrained: Weights | None = None  # with `tuned`, the same model without it

    def with_tuned_state(self, tuned: TunedState, name: str) -> Weights:
        """Return a copy with the fine-tuned state, under `name` and a fingerprint that reflects the state."""
        spec = replace(self.spec, name=name)
        fingerprint = compute_json_digest([self.fingerprint, tuned.checksum, tuned.image_size])
        return replace(self, spec=spec, fingerprint=fingerprint, tuned=tuned, pretrained=self)


def format_tuned_name(name: str) -> str:
    """Return the name under which a run stores the fine-tuned version of a model."""
    return f"{name} (tuned)"


def locate_weights(
    spec: ModelSpec,
    revision: str | None = None,
    bundled_directory: Path | None = None,
    preprocessing_version: int = PREPROCESSING_VERSION,
    pinned_fingerprint: str = "",
) -> Weights:
    """Find or download a model's files, and fingerprint them. The optional arguments come from a stored run.

    Args:
        spec: The model.
        revision: The commit on the hub, which takes precedence over `spec.revision`.
        bundled_directory: A bundle's copy of the files, to use in place of `spec.source`.
        preprocessing_version: The version with which the run was fitted.
        pinned_fingerprint: The run's fingerprint of the model. For version 1, it identifies the files to hash.
    """
    if spec.loader == "module":
        if spec.torch_model is None:
            raise ModelError(f"{spec.name} is your own module. In Python, pass it: shiftzoo.load(run, modules=[...]).")
        return Weights(spec, Path(), (), None, _fingerprint_module(spec.torch_model), preprocessing_version)

    root, revision = _resolve_root(spec, revision, bundled_directory)
    if spec.loader in _SINGLE_FILE_LOADERS:
        if not root.is_file():
            raise ModelError(f"{spec.name}: there are no weights at {root}.")
        fingerprint = _fingerprint_files(spec, [""], list(_compute_file_digests([root]).values()))
        return Weights(spec, root, (root,), revision, fingerprint, preprocessing_version)

    present_files = _list_model_files(root)
    if not present_files:
        raise ModelError(f"{spec.name}: there are no weights at {root}.")
    digests = _compute_file_digests(present_files)

    def compute_fingerprint(paths: Sequence[Path]) -> str:
        names = [path.relative_to(root).as_posix() for path in paths]
        return _fingerprint_files(spec, names, [digests[path] for path in paths])

    completed_spec = _complete_spec(spec, root)
    files = _select_fingerprinted_files(present_files, root, completed_spec.loader)
    if preprocessing_version == 1:
        candidates = _iterate_version_1_file_lists(files, present_files)
        files = next((paths for paths in candidates if compute_fingerprint(paths) == pinned_fingerprint), files)
        is_mismatch = bool(pinned_fingerprint) and compute_fingerprint(files) != pinned_fingerprint
        is_from_hub = bundled_directory is None and not Path(spec.source).is_absolute()
        if is_mismatch and is_from_hub:
            # Version 1 also hashed the tokenizer's files, which other programs do not download.
            _download_config_files(spec, root)
            if _list_model_files(root) != present_files:
                return locate_weights(spec, revision, bundled_directory, preprocessing_version, pinned_fingerprint)
    return Weights(completed_spec, root, tuple(files), revision, compute_fingerprint(files), preprocessing_version)


def needs_download(spec: ModelSpec) -> bool:
    """Return whether `locate_weights` would download the model. This does not use the network."""
    if not spec.source or Path(spec.source).is_absolute():
        return False
    if spec.source.startswith("https://"):
        return not _is_checkpoint(_get_checkpoint_path(spec))
    return _find_cached_snapshot(spec) is None


def _resolve_root(spec: ModelSpec, revision: str | None, bundled_directory: Path | None) -> tuple[Path, str | None]:
    """Return the model's directory or single file, downloading it if necessary, and its revision."""
    if bundled_directory is not None:
        if spec.loader in _SINGLE_FILE_LOADERS:
            return next(bundled_directory.glob("*"), bundled_directory / "weights"), revision
        return bundled_directory, revision
    if not spec.source:
        raise ModelError(f"{spec.name} has no safe public download. Convert it, then pass `zoo='{spec.name}=FILE'`.")
    if Path(spec.source).is_absolute():
        return Path(spec.source), revision
    if spec.source.startswith("https://"):
        return download_checkpoint(spec), revision
    snapshot = _download_snapshot(spec, revision or spec.revision or None)
    return snapshot / spec.filename, snapshot.name


# Fingerprints


def _compute_file_digests(paths: Sequence[Path]) -> Mapping[Path, str]:
    """Compute each file's digest, in the textual form that fingerprints hash."""
    digests = compute_with_file_cache(paths, compute_file_digest, "weights")
    return dict(zip(paths, map(repr, digests), strict=True))


def _fingerprint_files(spec: ModelSpec, names: list[str], digests: list[str]) -> str:
    """Hash the names and digests of a model's files, with the fields of `spec` that affect its features."""
    parts: list[object] = [spec.network, spec.key_prefix, spec.prompt, spec.keep_head, names, digests]
    overrides = [spec.arguments, spec.transform, spec.tokens]
    if any(overrides):
        parts.append(overrides)
    return compute_json_digest(parts)


def _fingerprint_module(torch_model: TorchModel) -> str:
    """Hash the preprocessing and the state dict of a user's network."""
    if not isinstance(torch_model.module, torch.nn.Module):
        raise ModelError(f"`zoo=` takes names and torch modules, not {type(torch_model.module).__name__}.")
    checksum = hashlib.sha256(repr((torch_model.size, torch_model.mean, torch_model.std)).encode())
    for name, tensor in torch_model.module.state_dict().items():
        content = tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
        checksum.update(name.encode() + content)
    return checksum.hexdigest()[:32]


def _select_fingerprinted_files(paths: list[Path], directory: Path, loader: str) -> list[Path]:
    """Select the files on which the features depend, so that a license or an unrelated file has no effect."""
    if loader == "open_clip":
        return [path for path in paths if path.name.startswith("open_clip_")]
    patterns = list(_FINGERPRINT_PATTERNS)
    if loader == "sentence":
        patterns += _TEXT_FINGERPRINT_PATTERNS
    standard_paths = {directory / "model.safetensors", directory / "model.safetensors.index.json"}
    if standard_paths.isdisjoint(paths):
        patterns += ["*model.safetensors", "*pytorch_model*.bin"]
    visible_paths = [path for path in paths if not path.name.startswith(".")]
    return [path for path in visible_paths if any(fnmatchcase(path.name, pattern) for pattern in patterns)]


def _iterate_version_1_file_lists(required_files: list[Path], present_files: list[Path]) -> Iterator[list[Path]]:
    """Yield the lists of files that a fingerprint of preprocessing version 1 may cover.

    That version hashed every file that was present, in the operating system's sort order. More may have been added.
    """
    optional_files = [path for path in present_files if path not in required_files]
    subsets_by_size = (itertools.combinations(optional_files, size) for size in range(len(optional_files) + 1))
    subsets = itertools.chain([optional_files], *subsets_by_size)
    for subset in itertools.islice(subsets, _MAX_FILE_SUBSETS):
        paths = [*required_files, *subset]
        yield sorted(paths, key=lambda path: path.parts)
        yield sorted(paths, key=lambda path: [part.lower() for part in path.parts])


# Model directories


def _find_files(directory: Path, patterns: list[str]) -> list[Path]:
    """List the files that match any of `patterns`, in `directory` or in the stages of a sentence encoder."""
    stage_patterns = ["[0-9]_*/" + pattern for pattern in patterns]
    return [path for pattern in patterns + stage_patterns for path in directory.glob(pattern)]


def _find_weight_files(directory: Path) -> list[Path]:
    """List the weight files of the first format that has a file that is not hidden."""
    for patterns in (_SAFETENSORS_PATTERNS, _PICKLE_PATTERNS):
        paths = _find_files(directory, patterns)
        if any(not path.name.startswith(".") for path in paths):
            return paths
    return []


def _list_model_files(directory: Path) -> list[Path]:
    """List the weight files and every possible config file, or nothing if any weight file is missing."""
    weight_files = set(_find_weight_files(directory))
    shard_index = read_json(directory / "model.safetensors.index.json") or {}
    shard_files = {directory / name for name in shard_index.get("weight_map", {}).values()}
    if not weight_files or not shard_files <= weight_files:
        return []
    config_files = set(_find_files(directory, _CONFIG_PATTERNS)) - {directory / "README.md"}
    return sorted(weight_files | config_files, key=lambda path: path.parts)


def _detect_loader(spec: ModelSpec, directory: Path) -> str:
    """Return `spec.loader`, or if that is "auto", the loader that the files in `directory` require."""
    if spec.loader != "auto":
        return spec.loader
    if "architecture" in (read_json(directory / "config.json") or {}):
        return "timm"
    # Some repositories support both open_clip and transformers, with separate weights for each.
    weight_names = [path.name for path in _list_model_files(directory) if path.suffix in (".safetensors", ".bin")]
    is_open_clip = bool(weight_names) and all(name.startswith("open_clip_") for name in weight_names)
    return "open_clip" if is_open_clip else "transformers"


def _complete_spec(spec: ModelSpec, directory: Path) -> ModelSpec:
    """Fill in the loader, license and architecture of `spec` from the model's files, where they are unknown."""
    license_name = spec.licence
    model_card = directory / "README.md"
    if license_name == "unknown" and model_card.is_file():
        from huggingface_hub import metadata_load

        card_metadata = metadata_load(model_card) or {}
        license_name = str(card_metadata.get("license", "unknown"))
    architecture = spec.architecture
    if architecture == "unknown":
        config = read_json(directory / "config.json") or {}
        architecture = str(config.get("architecture") or config.get("model_type") or "unknown")
    return replace(spec, loader=_detect_loader(spec, directory), licence=license_name, architecture=architecture)


# The Hugging Face hub


def _find_cached_snapshot(spec: ModelSpec, revision: str | None = None) -> Path | None:
    """Return the model's directory in the hub's cache, if it is complete. This does not use the network."""
    from huggingface_hub import try_to_load_from_cache

    revision = revision or spec.revision or None
    file_names = [spec.filename] if spec.filename else ["config.json", _REQUIRED_FILE_BY_LOADER["open_clip"]]
    lookups = (try_to_load_from_cache(spec.source, file_name, revision=revision) for file_name in file_names)
    cached_file = next((lookup for lookup in lookups if isinstance(lookup, str)), None)
    if cached_file is None:
        return None
    snapshot = Path(cached_file).parent
    if spec.filename:
        return snapshot
    required_file = _REQUIRED_FILE_BY_LOADER.get(_detect_loader(spec, snapshot), "preprocessor_config.json")
    is_complete = bool(_list_model_files(snapshot)) and (snapshot / required_file).exists()
    return snapshot if is_complete else None


def _download_hub_files(spec: ModelSpec, revision: str | None, patterns: list[str]) -> Path:
    """Download the repository's files that match `patterns`, and return the snapshot's directory."""
    from huggingface_hub import constants, snapshot_download

    # Some mirrors document an `HF_HUB_ETAG_TIMEOUT` of decades, which overflows the socket timeout of the HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_HUB_TIMEOUT_SECONDS)
    snapshot = snapshot_download(
        spec.source, revision=revision, allow_patterns=patterns, ignore_patterns=_OTHER_RUNTIME_PATTERNS
    )
    return Path(snapshot)


def _download_snapshot(spec: ModelSpec, revision: str | None) -> Path:
    """Return the model's directory in the hub's cache, downloading the model unless it is complete there."""
    from huggingface_hub.errors import GatedRepoError

    try:
        if cached_snapshot := _find_cached_snapshot(spec, revision):
            return cached_snapshot
        if spec.filename:
            return _download_hub_files(spec, revision, [spec.filename])
        # The config files come first, so that cached weights imply a finished download.
        _download_hub_files(spec, revision, _CONFIG_PATTERNS + _LICENSE_PATTERNS)
        snapshot = _download_hub_files(spec, revision, _SAFETENSORS_PATTERNS)
        return snapshot if _list_model_files(snapshot) else _download_hub_files(spec, revision, _PICKLE_PATTERNS)
    except Exception as error:  # the hub's client raises both its exception types and those of its HTTP library
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise ModelError(
                f"{spec.name} is gated, and did not download. Ask for access on the Hugging Face hub's page for "
                f"{spec.source}, then run `hf auth login`."
            ) from error
        similar_names = [] if spec.revision else find_similar_names(spec.name)
        if similar_names:
            raise build_unknown_name_error("model", spec.name, similar_names) from error
        raise ModelError(f"{spec.name} did not download: {summarize_error(error)}") from error


def _download_config_files(spec: ModelSpec, snapshot: Path) -> None:
    """Download the config files that are missing from `snapshot`."""
    try:
        _download_hub_files(spec, snapshot.name, _CONFIG_PATTERNS)
    except Exception as error:  # the hub's client raises both its exception types and those of its HTTP library
        raise ModelError(
            f"{spec.name} lacks files that this run needs, and they did not download: {summarize_error(error)}"
        ) from error


# Checkpoints at a URL


def download_checkpoint(spec: ModelSpec) -> Path:
    """Download the file at the URL `spec.source` into torch.hub's cache unless it is there, and return its path."""
    checkpoint_path = _get_checkpoint_path(spec)
    if _is_checkpoint(checkpoint_path):
        return checkpoint_path
    import pooch

    # `pooch.retrieve` accepts only a complete hash, and it would publish the file before `_verify_download` has run.
    download = pooch.HTTPDownloader(timeout=_DOWNLOAD_TIMEOUT_SECONDS, chunk_size=_DOWNLOAD_CHUNK_BYTES)
    try:
        with write_atomically(checkpoint_path) as temporary_path:
            download(spec.source, temporary_path, pooch=None)
            _verify_download(temporary_path, checkpoint_path.name)
    except Exception as error:  # requests and urllib3 each define separate exception types
        raise ModelError(
            f"{spec.name} did not download: {summarize_error(error)}. "
            f"Download it yourself and pass `zoo='{spec.name}=FILE'`."
        ) from error
    return checkpoint_path


def _verify_download(path: Path, file_name: str) -> None:
    """Raise unless the file at `path` is a checkpoint, and matches the hash prefix in `file_name` if there is one."""
    import pooch

    if not _is_checkpoint(path):
        raise OSError("its URL returns a web page or another file that is not a checkpoint")
    prefix_match = _HASH_PREFIX_PATTERN.search(file_name)
    if prefix_match and not pooch.file_hash(str(path), "sha256").startswith(prefix_match[1]):
        raise OSError(f"its SHA-256 hash does not start with {prefix_match[1]}, as its file name specifies")


def _get_checkpoint_path(spec: ModelSpec) -> Path:
    """Return the path at which torch.hub caches the file at the URL `spec.source`."""
    return Path(torch.hub.get_dir()) / "checkpoints" / Path(urlparse(spec.source).path).name


def _is_checkpoint(path: Path) -> bool:
    """Return whether `path` starts as a zip file or a pickle does. A URL may return a web page instead."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2).startswith((b"PK", b"\x80"))
