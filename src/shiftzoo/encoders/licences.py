"""The terms of a model's license: commercial use, and redistribution of its weights."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from shiftzoo.encoders.catalogue import ModelSpec, load_catalogue
from shiftzoo.runtime.errors import ShiftzooError

if TYPE_CHECKING:  # `weights` imports PyTorch, which `shiftzoo zoo` does not need
    from shiftzoo.encoders.weights import Weights


_COMMERCIAL_LICENSES = frozenset({"apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "cc-by-4.0", "cc0-1.0"})
_LICENSE_FILE_PREFIXES = ("license", "licence", "notice", "copying")


def _get_current_spec(spec: ModelSpec) -> ModelSpec:
    """Return the catalogue's entry for `spec` if it has one, since a run's stored copy may predate a restriction."""
    catalogue_name = spec.name.partition("@")[0].removesuffix(" (tuned)")
    return load_catalogue().get(catalogue_name, spec)


def allows_commercial_use(spec: ModelSpec) -> bool:
    """Return whether both the license and the model card are known to allow commercial use."""
    return spec.licence in _COMMERCIAL_LICENSES and not _get_current_spec(spec).research_only


def describe_terms(spec: ModelSpec) -> str:
    """Name the license, with any restriction from the model card."""
    if _get_current_spec(spec).research_only:
        return f"{spec.licence}, for research only by its model card"
    return spec.licence


def explain_noncommercial(spec: ModelSpec) -> str:
    """Return the message for a model that fails `allows_commercial_use`."""
    return f"{spec.name} is not known to allow commercial use (licence: {describe_terms(spec)})."


def require_commercial_use(specs: Iterable[ModelSpec]) -> None:
    """Raise unless every model is known to allow commercial use."""
    for spec in specs:
        if not allows_commercial_use(spec):
            raise ShiftzooError(f"{explain_noncommercial(spec)} Fit again with `commercial=True`.")


def require_redistribution(specs: Iterable[ModelSpec]) -> None:
    """Raise for a model that is gated, or whose license forbids derivatives: its publisher controls distribution."""
    for spec in specs:
        if _get_current_spec(spec).gated or spec.gated or "-nd" in spec.licence:
            raise ShiftzooError(
                f"An export holds the weights of {spec.name}, which is gated or forbids derivatives (licence: "
                f"{describe_terms(spec)}). If you have the right to redistribute it, pass `may_redistribute=True`."
            )


def format_license_notice(specs: Iterable[ModelSpec]) -> str:
    """List each model with its license and its source, as a text to include in an export."""
    lines = ["This export holds these pretrained models. Each keeps its publisher's terms.", ""]
    for spec in specs:
        source = _get_current_spec(spec).source
        origin = f", from {source}" if source and not Path(source).is_absolute() else ""
        lines.append(f"- {spec.name}{origin}. Licence: {describe_terms(spec)}.")
    return "\n".join(lines) + "\n"


def find_license_files(weights: Weights) -> Iterator[Path]:
    """Yield the license and notice files in the directory of a model's weights."""
    for path in sorted(weights.root.glob("*")):
        if path.name.lower().startswith(_LICENSE_FILE_PREFIXES) and path.is_file():
            yield path
