"""Whether to fine-tune, and which network, at what image size and for how long."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from shiftzoo.data import Dataset
from shiftzoo.encoders.catalogue import ModelSpec, Zoo, load_catalogue, load_presets, resolve_model, resolve_zoo
from shiftzoo.encoders.licences import allows_commercial_use, require_commercial_use
from shiftzoo.encoders.precision import FineTuningWorkload, resolve_precision
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.features.records import ModelRecord
from shiftzoo.runtime.checkpoints import Checkpoints
from shiftzoo.runtime.device import resolve_encoder_device
from shiftzoo.runtime.errors import ModelError, ShiftzooError, require_option
from shiftzoo.runtime.progress import log

DEFAULT_MINUTES = 20
# Above this, frozen features leave too few errors for a few held-out domains to show a gain.
SKIP_FINETUNING_ACCURACY = 0.92

_CATALOGUE_IMAGE_SIZE = 224  # at which the catalogue states costs
_REDUCED_IMAGE_SIZES = (224, 112)  # both are multiples of the usual patch sizes
_MIN_IMAGE_SIZE = 16
_MIN_TRAINING_IMAGES = 10_000  # a network that sees fewer loses to a smaller one that sees more
_TRAINING_COST_RATIO = 3  # of a forward and a backward pass, to a forward pass
_TRAINING_EFFICIENCY = 0.08  # the throughput of training a small network, relative to one large matrix product
_CONFIG_PATTERN = re.compile(r"\s*(.+?)\s*,\s*(\d{1,4})\s*,\s*(\d{1,9}(?:\s*/\s*\d{1,9})*)\s*")


@dataclass(frozen=True)
class FineTuningConfig:
    """What to train. Its string form is the argument `tune_plan`.

    Attributes:
        model: A name that `zoo` would take.
        image_size: The side of the square input, in pixels.
        step_counts: Of each network in turn; the last applies to the rest. If empty, the time budget decides.
    """

    model: str
    image_size: int
    step_counts: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> FineTuningConfig:
        """Parse MODEL,PIXELS,STEPS, in which STEPS may be several numbers with slashes."""
        match = _CONFIG_PATTERN.fullmatch(str(text))
        if not match or int(match[2]) < _MIN_IMAGE_SIZE:
            raise ShiftzooError(f"`tune_plan={text!r}` is not MODEL,PIXELS,STEPS, as in resnet18.a1_in1k,112,300.")
        return cls(match[1], int(match[2]), tuple(map(int, match[3].split("/"))))

    def get_step_count(self, network_index: int) -> int | None:
        """Return the step count of that network, or None if the time budget decides."""
        if not self.step_counts:
            return None
        return self.step_counts[min(network_index, len(self.step_counts) - 1)]

    def __str__(self) -> str:
        return f"{self.model},{self.image_size},{'/'.join(map(str, self.step_counts))}"


@dataclass(frozen=True)
class FineTuningOptions:
    """The validated fine-tuning arguments of `fit` and `benchmark`.

    Attributes:
        mode: "auto", "on" or "off".
        minutes: The time budget. It does not apply if there is a `config`.
        config: From `tune_plan`.
        max_gflops: The bound on the cost per image of the frozen and the fine-tuned encoders together.
        commercial: Whether the model's licence must allow commercial use.
    """

    mode: str
    minutes: float
    config: FineTuningConfig | None
    max_gflops: float | None
    commercial: bool

    @classmethod
    def parse(
        cls,
        tune: str,
        tune_plan: str | None,
        commercial: bool,
        minutes: float = DEFAULT_MINUTES,
        max_gflops: float | None = None,
    ) -> FineTuningOptions:
        """Validate the arguments of these names."""
        require_option("tune", tune, ("auto", "on", "off"))
        if not 0 < minutes < math.inf:
            raise ShiftzooError(f"`minutes={minutes:g}` is not a positive number. To skip tuning, pass `tune='off'`.")
        if tune_plan is None:
            return cls(tune, minutes, None, max_gflops, commercial)
        if tune == "off":
            raise ShiftzooError("`tune_plan=` has no effect with `tune='off'`. Pass `tune='on'`, or leave it out.")
        return cls("on", minutes, FineTuningConfig.parse(tune_plan), max_gflops, commercial)

    @property
    def has_fixed_config(self) -> bool:
        """Whether `tune_plan` names the network and its steps, so that no time limit and no fallback applies."""
        return self.config is not None

    def require_applicable(self, data: Dataset, zoo: Zoo) -> None:
        """Reject, before any long work, data or a model that cannot be fine-tuned as requested."""
        if self.mode == "on" and data.inputs.modality != "image":
            raise ShiftzooError(f"`tune='on'` needs images, and this data has only {data.inputs.modality}.")
        if self.config:
            spec = resolve_image_model(self.config.model, resolve_zoo(zoo))
            if self.commercial:
                require_commercial_use([locate_weights(spec).spec])


@dataclass(frozen=True)
class Hardware:
    """The requested `device` and `precision`. They are resolved late, since a Ray worker has its own hardware."""

    device: str
    precision: str

    def resolve(self) -> tuple[torch.device, str]:
        """Return the device on which this machine fine-tunes, and the precision of its matrix products."""
        device = resolve_encoder_device(self.device)
        return device, resolve_precision(self.precision, device, FineTuningWorkload()).torch_precision


@dataclass
class TimeBudget:
    """A `time.monotonic` deadline that accounts for the time which interrupted calls have used."""

    deadline: float
    checkpoints: Checkpoints

    @classmethod
    def resume(cls, start_time: float, minutes: float, checkpoints: Checkpoints) -> TimeBudget:
        """Start with the time that the last call saved, or else with `minutes`."""
        return cls(start_time + (checkpoints.read_metadata("remaining seconds") or 60 * minutes), checkpoints)

    @property
    def remaining_seconds(self) -> float:
        """The time until the deadline."""
        return self.deadline - time.monotonic()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Postpone the deadline by the time that the block takes."""
        start_time = time.monotonic()
        yield
        self.deadline += time.monotonic() - start_time

    def save(self) -> None:
        """Store the remaining time for a later call."""
        self.checkpoints.write_metadata("remaining seconds", max(self.remaining_seconds, 1))


@dataclass(frozen=True)
class CandidateModel:
    """A model that could be fine-tuned, with its cost in GFLOPs per image at its native `image_size`."""

    name: str
    image_size: int
    gflops: float

    def estimate_costs(self) -> dict[int, float]:
        """Estimate the GFLOPs per image at each image size to try, the largest first."""
        sizes = [self.image_size, *(size for size in _REDUCED_IMAGE_SIZES if size < self.image_size)]
        return {size: self.gflops * (size / self.image_size) ** 2 for size in sizes}


def resolve_image_model(name: str, zoo: Sequence[ModelSpec]) -> ModelSpec:
    """Look `name` up in `zoo`, or else resolve it as a new model."""
    spec = next((spec for spec in zoo if spec.name == name), None) or resolve_model(name)
    if spec.loader == "sentence":
        raise ShiftzooError(f"{name} cannot encode images. See `shiftzoo zoo`.")
    return spec


def list_candidate_models(ranked_records: Sequence[ModelRecord], commercial: bool) -> Iterator[CandidateModel]:
    """Yield the best-ranked model, then the preset "tuning", then the rest of the zoo.

    The preset is skipped for a zoo of only local files, whose user may not want a download.
    """
    zoo_candidates = [
        CandidateModel(record.spec.name, min(record.key.preprocessing.size), record.spec.gflops or 0)
        for record in ranked_records
        if record.key and record.key.preprocessing
    ]
    yield from zoo_candidates[:1]
    if any(record.spec.source and not Path(record.spec.source).is_absolute() for record in ranked_records):
        for name in load_presets()["tuning"]:
            spec = load_catalogue()[name]
            if allows_commercial_use(spec) or not commercial:
                yield CandidateModel(spec.name, _CATALOGUE_IMAGE_SIZE, spec.gflops or 0)
    yield from zoo_candidates[1:]


def rank_configs(
    candidates: Sequence[CandidateModel], gflops_per_network: float, max_gflops: float = math.inf
) -> list[FineTuningConfig]:
    """List the configs that cost at most `max_gflops` per image, the best first.

    Those that can see `_MIN_TRAINING_IMAGES` within `gflops_per_network` come first, in the order of `candidates`. The
    others follow from the cheapest.
    """
    costs = {
        FineTuningConfig(candidate.name, image_size): cost
        for candidate in candidates
        for image_size, cost in candidate.estimate_costs().items()
    }
    affordable_cost = gflops_per_network / (_TRAINING_COST_RATIO * _MIN_TRAINING_IMAGES)
    allowed = [config for config, cost in costs.items() if cost <= max_gflops]
    return sorted(allowed, key=lambda config: max(costs[config], affordable_cost))


def load_first_config[Loaded](
    configs: Sequence[FineTuningConfig], load: Callable[[FineTuningConfig], Loaded]
) -> tuple[FineTuningConfig, Loaded]:
    """Return the first of `configs` for which `load` raises no `ModelError`, with the result of that call."""
    last_error = ModelError("No model is within `max_gflops=`.")
    for config in configs:
        try:
            return config, load(config)
        except ModelError as error:
            log.info(f"Not tuning at {config.image_size} pixels: {error}")
            last_error = error
    raise last_error


def measure_training_throughput(hardware: Hardware, checkpoints: Checkpoints) -> float:
    """Estimate the GFLOPs per second of training, from the time of a matrix product.

    The result is stored in `checkpoints`, so that a resumed call selects the same config.
    """
    if stored_throughput := checkpoints.read_metadata("throughput"):
        return stored_throughput
    device, precision = hardware.resolve()
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=getattr(torch, precision))
    durations = []
    for _ in range(6):
        start_time = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # which waits for a GPU
        durations.append(time.perf_counter() - start_time)
    throughput = _TRAINING_EFFICIENCY * 2 * size**3 / min(durations) / 1e9
    checkpoints.write_metadata("throughput", throughput)
    return throughput
