"""Checkpoints of fine-tuning, stored in the cache so that an interrupted command resumes when it is run again."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import torch as safe_torch
from torch import Tensor

from shiftzoo.runtime.cache import KEY_BYTES, compute_digest, read_cached_json, write_cached_json
from shiftzoo.runtime.files import compute_json_digest, write_atomically

Tensors = dict[str, Tensor]


def serialize_tensors(tensors: Tensors) -> bytes:
    """Serialize `tensors` in the safetensors format. They may be on any device, and may share storage."""
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safe_torch.save(copies)


@dataclass(frozen=True)
class Checkpoints:
    """Named tensor checkpoints and JSON metadata in one directory, with file names that start with `prefix`.

    A corrupt checkpoint reads as missing and a failed write is ignored, so either costs only recomputation.
    """

    directory: Path
    prefix: str = ""

    def create_namespace(self, key: object) -> Checkpoints:
        """Create a nested namespace in the same directory, identified by the JSON-serializable `key`."""
        namespace_digest = compute_json_digest([self.prefix, key])
        return Checkpoints(self.directory, prefix=f"{namespace_digest} ")

    def read_metadata(self, name: str) -> Any:
        """Read the JSON value `name`, or return None if it is missing or corrupt."""
        return read_cached_json(self._get_path(name, "json"))

    def write_metadata(self, name: str, value: Any) -> None:
        """Store the JSON-serializable `value` as `name`."""
        write_cached_json(self._get_path(name, "json"), value)

    def read_tensors(self, name: str) -> Tensors | None:
        """Read the checkpoint `name`, or return None if it is missing or corrupt."""
        try:
            content = self._get_path(name).read_bytes()
        except OSError:
            return None
        checksum = content[:KEY_BYTES]
        payload = content[KEY_BYTES:]
        return safe_torch.load(payload) if compute_digest(payload) == checksum else None

    def write_tensors(self, name: str, tensors: Tensors) -> None:
        """Store `tensors` as the checkpoint `name`: a checksum, followed by the safetensors payload."""
        payload = serialize_tensors(tensors)
        with contextlib.suppress(OSError), write_atomically(self._get_path(name)) as temporary_path:
            temporary_path.write_bytes(compute_digest(payload) + payload)

    def delete_tensors(self, name: str) -> None:
        """Delete the checkpoint `name`, if it exists."""
        with contextlib.suppress(OSError):
            self._get_path(name).unlink()

    def _get_path(self, name: str, suffix: str = "checkpoint") -> Path:
        """Return the path of the file that stores `name` in this namespace."""
        return self.directory / f"{self.prefix}{name}.{suffix}"
