"""Emulate CUDA's device rules on the CPU, so that a tensor on the wrong device fails on a machine with no GPU.

A fake CUDA tensor is a CPU tensor whose storage has the attribute `is_fake_cuda`. CUDA's kernels are not tested.
"""

import torch
from torch.overrides import TorchFunctionMode

_CUDA = torch.device("cuda")
_CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
_NUMPY_CONVERSIONS = {"numpy", "__array__"}


class FakeCudaMode(TorchFunctionMode):
    """A mode that tracks each tensor's device. Modes are thread-local, so the code under test must use one thread."""

    cuda_operation_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "pin_memory":
            return args[0]
        inputs = list(_iterate_tensors([args, list(kwargs.values())]))
        is_cuda = any(map(_is_fake_cuda, inputs))
        if name == "__get__" and function.__self__ is torch.Tensor.device:
            return _CUDA if is_cuda else function(*args)

        target_device = torch.device(kwargs["device"]) if kwargs.get("device") else None
        if name == "cpu":
            target_device = torch.device("cpu")
        elif name == "to" and len(args) > 1:
            target_device = _resolve_target_device(args[1])
            if target_device and not isinstance(args[1], torch.Tensor):
                args = (args[0], "cpu", *args[2:])
        if target_device and target_device.type != "meta":
            if "device" in kwargs:
                kwargs["device"] = "cpu"
            result = function(*args, **kwargs)
            is_cuda = target_device.type == "cuda"
            if any(result is tensor and _is_fake_cuda(tensor) != is_cuda for tensor in inputs):
                result = result.clone()
        else:
            if is_cuda:
                _require_same_device(name, args, kwargs, inputs)
            result = function(*args, **kwargs)
            if name == "copy_":
                is_cuda = _is_fake_cuda(args[0])
        for tensor in _iterate_tensors(result):
            tensor.untyped_storage().is_fake_cuda = is_cuda
        if is_cuda:
            self.cuda_operation_count += 1
        return result


def _iterate_tensors(value):
    """Yield the tensors in `value`, which may be nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_tensors(item)


def _is_fake_cuda(tensor):
    """Return whether `tensor` is on the emulated GPU."""
    return getattr(tensor.untyped_storage(), "is_fake_cuda", False)


def _resolve_target_device(argument):
    """Return the device that the first argument of `Tensor.to` specifies, or None for a dtype."""
    if isinstance(argument, torch.Tensor):
        return torch.device("cuda" if _is_fake_cuda(argument) else "cpu")
    if isinstance(argument, torch.device) or argument in ("cpu", "cuda"):
        return torch.device(argument)
    return None


def _require_same_device(function_name, args, kwargs, inputs):
    """Raise where CUDA would, for a call with at least one CUDA tensor among its `inputs`."""
    if function_name in _NUMPY_CONVERSIONS and not kwargs.get("force"):
        raise TypeError("A tensor on the GPU cannot become a NumPy array.")
    if function_name in ("__getitem__", "__setitem__") and _is_fake_cuda(args[0]):
        inputs = list(_iterate_tensors(args[2:]))  # indices may stay on the CPU
    has_cpu_input = any(tensor.dim() and not _is_fake_cuda(tensor) for tensor in inputs)
    if has_cpu_input and function_name not in _CROSS_DEVICE_FUNCTIONS:
        raise RuntimeError(f"{function_name} got tensors on two devices.")
