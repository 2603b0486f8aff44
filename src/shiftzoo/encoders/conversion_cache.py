"""The cache entry for a model's ONNX graphs, which also records why a model cannot be converted."""

import functools
import re
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock

from shiftzoo.data.screening import compute_file_digest, compute_with_file_cache
from shiftzoo.encoders.encoder import ImageEncoder
from shiftzoo.encoders.weights import Weights
from shiftzoo.runtime.cache import open_cache_entry, read_cached_json, write_cached_json
from shiftzoo.runtime.errors import ModelError, summarize_error
from shiftzoo.runtime.files import compute_json_digest
from shiftzoo.runtime.progress import log

_CONVERTER_VERSION = 1  # increment it when the calibration images, tracing or quantization change
_OUT_OF_MEMORY_PATTERN = re.compile(r"allocat|bad_alloc|out of memory|not enough memory", re.IGNORECASE)


def get_converter_versions() -> list[str]:
    """Return the versions on which a converted graph's output depends, in addition to the network."""
    return [str(_CONVERTER_VERSION), metadata.version("onnxruntime")]


class _TransientConversionError(Exception):
    """A failure that may be unrelated to the model, and so is not cached."""


class _ConversionRecord(msgspec.Struct, omit_defaults=True):
    """The stored outcome of one conversion. It has either `error` or `digests`."""

    error: str | None = msgspec.field(default=None, name="refusal")
    noise: list[list[float]] | None = None  # for int8; see `Conversion.get_quantization_noise`
    digests: list[str] | None = None  # of the graph's files


class Conversion:
    """A model's ONNX graphs in "float32" and "int8", each of which is created on first use.

    Args:
        weights: The model's weights.
        code_versions: The result of `EncoderPool.get_code_versions`.
        load_encoder: A function that returns the PyTorch encoder. It is called only to convert.
    """

    def __init__(self, weights: Weights, code_versions: list[str], load_encoder: Callable[[], ImageEncoder]) -> None:
        self._name = weights.spec.name
        self._load_encoder = load_encoder
        self._entry_key = compute_json_digest(
            [get_converter_versions(), weights.fingerprint, weights.preprocessing_version, code_versions]
        )

    def get_graph_path(self, precision: str) -> Path:
        """Return the path of the graph, which need not exist."""
        return self._directory / f"{precision}.onnx"

    def get_quantization_noise(self) -> np.ndarray:
        """Return the error that int8 adds to the features of synthetic images, of shape (image_count, width)."""
        noise = self._get_or_convert("int8").noise
        assert noise is not None
        return np.array(noise, np.float32)

    def is_converted(self, precision: str) -> bool:
        """Return whether the cache has an intact graph."""
        record = self._read_record(precision)
        return record is not None and record.digests is not None

    def try_convert(self, precision: str) -> str | None:
        """Create the graph unless it is cached. Return None on success, and otherwise the reason for the failure."""
        try:
            return self._get_or_convert(precision).error
        except OSError as error:
            return f"the cache cannot hold its converted form ({error.strerror})"
        except _TransientConversionError as error:
            return str(error)

    @functools.cached_property
    def _directory(self) -> Path:
        """The directory of the cache entry."""
        return open_cache_entry(self._entry_key, f"{self._name} converted for ONNX Runtime")

    def _get_or_convert(self, precision: str) -> _ConversionRecord:
        """Return the cached record, or run the conversion and cache its record."""
        if precision == "int8":
            float32_record = self._get_or_convert("float32")
            if float32_record.error is not None:
                return float32_record
        record = self._read_record(precision)
        if record is not None:
            return record
        with FileLock(self._directory / "lock"):
            record = self._read_record(precision)  # another process may have converted it meanwhile
            if record is None:
                record = self._convert(precision)
                # The record is written last and holds the files' digests, so a partly written graph is never used.
                write_cached_json(self._directory / f"{precision}.json", msgspec.to_builtins(record))
        return record

    def _read_record(self, precision: str) -> _ConversionRecord | None:
        """Return the stored record, or None if it is missing or its digests do not match the files."""
        stored = read_cached_json(self._directory / f"{precision}.json")
        if not stored:
            return None
        record = msgspec.convert(stored, _ConversionRecord)
        is_valid = record.error is not None or record.digests == self._compute_digests(precision)
        return record if is_valid else None

    def _convert(self, precision: str) -> _ConversionRecord:
        """Write the graph. A failure that is due to the model is returned in the record, and any other is raised."""
        from shiftzoo.encoders import onnx_conversion  # slow to import

        encoder = self._load_encoder()
        self._delete_files(precision)  # not overwritten, since another process may have them memory-mapped
        noise = None
        try:
            if precision == "int8":
                noise = onnx_conversion.write_int8(
                    encoder, self.get_graph_path("float32"), self.get_graph_path("int8")
                ).tolist()
            else:
                log.info(f"Converting {self._name} for this CPU, once.")
                onnx_conversion.write_float32(encoder, self.get_graph_path(precision))
        except Exception as error:  # the exporter and the runtime each define separate exception types
            self._delete_files(precision)
            if isinstance(error, OSError):
                raise
            if not isinstance(error, ModelError) or _is_resource_failure(error):
                raise _TransientConversionError(summarize_error(error)) from error
            return _ConversionRecord(error=summarize_error(error))
        return _ConversionRecord(noise=noise, digests=self._compute_digests(precision))

    def _list_files(self, precision: str) -> list[Path]:
        """List those of the graph's files that exist."""
        paths = (self._directory / f"{precision}{suffix}" for suffix in (".onnx", ".weights"))
        return [path for path in paths if path.exists()]

    def _compute_digests(self, precision: str) -> list[str]:
        """Compute the digest of each of the graph's files."""
        return [
            repr(digest)
            for digest in compute_with_file_cache(self._list_files(precision), compute_file_digest, "weights")
        ]

    def _delete_files(self, precision: str) -> None:
        """Delete the graph's files."""
        for path in self._list_files(precision):
            path.unlink()


def _is_resource_failure(error: BaseException | None) -> bool:
    """Search the chain of causes for exhausted memory or disk space, which libraries wrap in other exceptions."""
    while error is not None:
        if isinstance(error, MemoryError | OSError) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
            return True
        error = error.__cause__ or error.__context__
    return False
