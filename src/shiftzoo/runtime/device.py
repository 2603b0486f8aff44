"""Device selection, and the precision at which encoders run on each device."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shiftzoo.runtime.errors import ShiftzooError

CPU = torch.device("cpu")
_MIN_BFLOAT16_COMPUTE_CAPABILITY = 8  # CUDA's major version

_gpu_lock = threading.RLock()


@functools.cache
def _count_usable_cores() -> int:
    """Count the CPU cores available to this process, allowing for its affinity mask and cgroup quota."""
    import joblib

    return joblib.cpu_count()


def limit_threads_to_quota() -> None:
    """Lower PyTorch's thread count to a container's CPU quota, which PyTorch does not detect."""
    core_count = _count_usable_cores()
    if torch.get_num_threads() > core_count:
        torch.set_num_threads(core_count)


@contextmanager
def use_device(device: torch.device) -> Iterator[None]:
    """Serialize GPU access between threads, as MPS requires, and disable TF32 in cuDNN's float32 convolutions."""
    if device.type == "cpu":
        yield
        return
    with _gpu_lock:
        convolution_settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        previous_precision = convolution_settings.fp32_precision
        convolution_settings.fp32_precision = "ieee"
        try:
            yield
        finally:
            convolution_settings.fp32_precision = previous_precision


def copy_to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Convert `array` to a tensor on `device`. With CUDA, the call does not wait for the kernels already queued."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` reports exhausted device memory. MPS raises a plain RuntimeError for that."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def resolve_encoder_device(name: str = "auto") -> torch.device:
    """Resolve `name` to the device that runs encoders. "auto" selects CUDA if it is available, and else the CPU."""
    limit_threads_to_quota()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    available_names = _list_device_names()
    indexed_name = "cuda:0" if name == "cuda" else name
    if indexed_name not in available_names:
        choices = ", ".join(["auto", *available_names])
        raise ShiftzooError(f"There is no device {name!r} here. Set `device=` to one of: {choices}.")
    return torch.device(name)


def _list_device_names() -> list[str]:
    """List the names of the available devices."""
    names = ["cpu"]
    names.extend(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    if torch.backends.mps.is_available():
        names.append("mps")
    return names


def resolve_device(name: str = "auto") -> torch.device:
    """Resolve `name` to the device that computes heads and statistics. They need float64, which MPS lacks."""
    device = resolve_encoder_device(name)
    return CPU if device.type == "mps" else device


def get_native_precision(device: torch.device) -> str:
    """Return "bfloat16" if `device` supports it in hardware, and else "float32", which is faster than emulation."""
    if device.type == "cuda":
        major_version = torch.cuda.get_device_capability(device)[0]
        has_bfloat16 = major_version >= _MIN_BFLOAT16_COMPUTE_CAPABILITY
    elif device.type == "mps":
        has_bfloat16 = False
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))
    return "bfloat16" if has_bfloat16 else "float32"
