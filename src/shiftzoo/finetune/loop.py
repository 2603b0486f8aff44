"""The one training loop for whole networks.

No step depends on how many will follow: the learning rate is constant after its warm-up, and a moving average of the
weights takes the role of a decay. So training can stop at a deadline, and resume from a checkpoint exactly.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from shiftzoo.runtime.checkpoints import Tensors
from shiftzoo.runtime.device import use_device
from shiftzoo.runtime.errors import ModelError
from shiftzoo.runtime.parallel import map_concurrently
from shiftzoo.runtime.progress import track_progress

# Learning rates as fractions of the typical weight magnitude, which differs tenfold between families of checkpoints.
_CONVOLUTION_RELATIVE_RATE = 8e-3
_TRANSFORMER_RELATIVE_RATE = 2e-3
_FINITE_CHECK_INTERVAL = 50  # in steps. Each check waits for the device
_ENCODER_PREFIX = "encoder."
_OPTIMIZER_PREFIX = "optimizer."


class ClassifierNetwork(nn.Module):
    """An encoder and the named parameters of a head, which are trained together. The loss applies them."""

    def __init__(self, encoder: nn.Module, head: Tensors) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_()
        self.head_names = sorted(head)
        self.head = nn.ParameterList(head[name].clone() for name in self.head_names)

    def get_head_parameters(self) -> Tensors:
        """Return the head's parameters by name."""
        return dict(zip(self.head_names, self.head, strict=True))

    def get_parameters(self) -> Tensors:
        """Return the head's parameters by name, and the encoder's with the prefix "encoder."."""
        encoder = {_ENCODER_PREFIX + name: value for name, value in self.encoder.named_parameters()}
        return self.get_head_parameters() | encoder


def split_parameters(parameters: Tensors) -> tuple[Tensors, Tensors]:
    """Split the result of `ClassifierNetwork.get_parameters` into the encoder's and the head's, without the prefix."""
    head = {name: value for name, value in parameters.items() if not name.startswith(_ENCODER_PREFIX)}
    encoder = {name.removeprefix(_ENCODER_PREFIX): value for name, value in parameters.items() if name not in head}
    return encoder, head


def average_parameters(networks: Sequence[Tensors]) -> Tensors:
    """Average the parameters of `networks` with a common start (Wortsman et al., 2022, "Model soups")."""
    return {name: torch.stack([parameters[name] for parameters in networks]).mean(0) for name in networks[0]}


@dataclass(frozen=True)
class Budget:
    """When to stop: at step number `step_count` or at the `time.monotonic` value `deadline`, whichever is first."""

    step_count: int
    deadline: float = math.inf


@dataclass(frozen=True)
class OptimizerConfig:
    """The hyperparameters of AdamW (Loshchilov and Hutter, 2019) and of weight averaging.

    Attributes:
        encoder_learning_rate: As `estimate_learning_rate` gives it for the pretrained weights.
        head_learning_rate: For the head, which has no weight decay.
        weight_decay: On the encoder's matrices and kernels.
        warmup_step_count: Over which both learning rates rise linearly.
        max_gradient_norm: To which the gradient is clipped.
        averaging_fraction: The horizon of the moving average, as a fraction of the steps so far. 0 disables it.
    """

    encoder_learning_rate: float
    head_learning_rate: float = 2e-3
    weight_decay: float = 0.05
    warmup_step_count: int = 20
    max_gradient_norm: float = 1.0
    averaging_fraction: float = 0.2


def estimate_learning_rate(encoder: nn.Module) -> float:
    """Scale a relative rate by the median root mean square of the weight matrices of `encoder`."""
    matrices = [value.detach() for value in encoder.parameters() if value.dim() > 1]
    convolution_count = sum(isinstance(module, nn.Conv2d) for module in encoder.modules())
    is_convolutional = 4 * convolution_count >= len(matrices)
    relative_rate = _CONVOLUTION_RELATIVE_RATE if is_convolutional else _TRANSFORMER_RELATIVE_RATE
    magnitudes = [float(matrix.square().mean().sqrt()) for matrix in matrices]
    return relative_rate * float(np.median(magnitudes or [0]))


class TrainingState:
    """The step count, the optimizer and the weight average with which the training of one network continues."""

    def __init__(self, network: ClassifierNetwork, config: OptimizerConfig) -> None:
        from timm.optim import create_optimizer_v2, param_groups_weight_decay  # slow to import
        from timm.utils import ModelEmaV3

        self.config = config
        self.step_count = 0
        self._network = network
        self._average = ModelEmaV3(network) if config.averaging_fraction else None
        groups = param_groups_weight_decay(network.encoder, config.weight_decay)
        groups.append({"params": list(network.head), "weight_decay": 0.0, "lr": config.head_learning_rate})
        self.optimizer = create_optimizer_v2(groups, "adamw", lr=config.encoder_learning_rate, fused=True)

    @property
    def averaged_network(self) -> ClassifierNetwork:
        """The moving average of the network, or without averaging the network itself."""
        return self._average.module if self._average else self._network

    def record_step(self) -> None:
        """Count an optimizer step, and add the new weights to the average."""
        if self._average:
            self._average.decay = 1 - 1 / (1 + self.config.averaging_fraction * self.step_count)
            self._average.update(self._network)
        self.step_count += 1

    def reset_optimizer(self) -> None:
        """Discard the optimizer's moment estimates."""
        self.optimizer.state.clear()

    def to_tensors(self) -> Tensors:
        """Collect all that `restore` needs, the network's weights included."""
        tensors = {"step_count": torch.tensor(self.step_count)} | self._list_modules().state_dict()
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{_OPTIMIZER_PREFIX}{index}.{name}": value for name, value in moments.items()}
        return tensors

    def restore(self, tensors: Tensors) -> None:
        """Load the result of `to_tensors` into this state and its network."""
        self.step_count = int(tensors["step_count"])
        modules = self._list_modules()
        modules.load_state_dict({name: tensors[name] for name in modules.state_dict()})
        parameters = [value for group in self.optimizer.param_groups for value in group["params"]]
        moments: dict[int, Tensors] = {}
        for key, value in tensors.items():
            if key.startswith(_OPTIMIZER_PREFIX):
                _, index, name = key.split(".")
                # The fused optimizer reads memory in order, so a moment needs the memory layout of its parameter.
                moment = torch.empty_like(parameters[int(index)]).copy_(value) if value.dim() else value
                moments.setdefault(int(index), {})[name] = moment
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _list_modules(self) -> nn.ModuleList:
        """List the network and its average."""
        return nn.ModuleList([self._network, self._average] if self._average else [self._network])


def finetune_network[Batch](
    network: ClassifierNetwork,
    batches: Iterable[Batch],
    loss: Callable[[ClassifierNetwork, Batch], Tensor],
    budget: Budget,
    state: TrainingState | None = None,
    on_step: Callable[[TrainingState], None] | None = None,
) -> TrainingState:
    """Train `network` in place, one step per batch, until `budget` or `batches` runs out.

    Args:
        network: On the device to train on.
        batches: Those from the step `state.step_count` on. No batch is taken that is not trained on.
        loss: Computes the scalar loss of the network on one batch.
        budget: When to stop.
        state: To continue from, or to set the hyperparameters. It is updated in place.
        on_step: Called after each step, for progress and checkpoints.

    Returns:
        The state, whose `averaged_network` is the result.

    Raises:
        ModelError: If a gradient is NaN or infinite.
    """
    state = state or TrainingState(network, OptimizerConfig(estimate_learning_rate(network.encoder)))
    config = state.config
    first_step = state.step_count
    warmup = LambdaLR(state.optimizer, lambda offset: min(1, (first_step + offset + 1) / config.warmup_step_count))
    parameters = list(network.parameters())
    device = parameters[0].device
    gradient_norm_sum = torch.zeros((), device=device)
    batches = iter(batches)
    while state.step_count < budget.step_count and time.monotonic() < budget.deadline:
        batch = next(batches, None)
        if batch is None:
            break
        with use_device(device), torch.enable_grad():
            state.optimizer.zero_grad()
            loss(network, batch).backward()
            gradient_norm_sum += nn.utils.clip_grad_norm_(parameters, config.max_gradient_norm)
            state.optimizer.step()
            warmup.step()
            state.record_step()
        if state.step_count % _FINITE_CHECK_INTERVAL == 0:
            _require_finite(gradient_norm_sum, state.step_count)
        if on_step:
            on_step(state)
    _require_finite(gradient_norm_sum, state.step_count)
    return state


def _require_finite(gradient_norm_sum: Tensor, step_count: int) -> None:
    """Raise if a gradient of the first `step_count` steps was NaN or infinite."""
    if not gradient_norm_sum.isfinite():
        raise ModelError(f"Fine-tuning gave NaN or infinite values within {step_count} steps.")


@dataclass(frozen=True)
class TrainingJob:
    """One of the networks of `train_networks`.

    Attributes:
        index: Its number, from 0.
        deadline: The `time.monotonic` value at which its part of the time ends.
        report_step: To call after each step. It raises if the whole call has been interrupted.
    """

    index: int
    deadline: float
    report_step: Callable[[], None]


def train_networks[Result](
    train: Callable[[TrainingJob], Result], network_count: int, total: Budget, device: torch.device, description: str
) -> list[Result]:
    """Call `train` for each of `network_count` networks, which share the steps and the time of `total`.

    On a CPU with several cores they train concurrently, since the small kernels of one network do not keep those
    busy. Otherwise they train in turn. `description` is for the progress bar.
    """
    stop_event = threading.Event()
    with track_progress(description, total.step_count) as advance:

        def report_step() -> None:
            if stop_event.is_set():
                raise CancelledError
            advance(1)

        if device.type == "cpu" and network_count > 1 and torch.get_num_threads() > 1:
            jobs = [TrainingJob(index, total.deadline, report_step) for index in range(network_count)]
            return map_concurrently(train, jobs, stop_event)
        results = []
        for index in range(network_count):
            now = time.monotonic()
            deadline = now + (total.deadline - now) / (network_count - index)
            results.append(train(TrainingJob(index, deadline, report_step)))
        return results
