"""Unlabeled inputs, and containers that are indexed by row id."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shiftzoo.images.decoding import Item
from shiftzoo.runtime.cache import KEY_BYTES

RowIds = NDArray[np.int64]
Modality = Literal["image", "text", "features"]

CHUNK_ROW_COUNT = 8192
_SCORES_PER_CHUNK = 2**20


def split_into_chunks(row_ids: RowIds, size: int = CHUNK_ROW_COUNT) -> list[RowIds]:
    """Split `row_ids` into consecutive chunks of at most `size` rows."""
    return [row_ids[start : start + size] for start in range(0, len(row_ids), size)]


def compute_scoring_chunk_size(class_count: int) -> int:
    """Compute how many rows to score at once, so that their class scores fit in the CPU cache."""
    return min(CHUNK_ROW_COUNT, 1 + _SCORES_PER_CHUNK // class_count)


class RowMap[Values: (np.ndarray, Tensor)]:
    """A mapping from row ids to values, with vectorized lookup. `values[i]` belongs to `row_ids[i]`."""

    def __init__(self, row_ids: RowIds, values: Values) -> None:
        self.row_ids = row_ids
        self.values: Values = values
        # The last entry is a sentinel of -1, to which `get` clips every id above the maximum.
        self._index_by_row_id = np.full(row_ids.max(initial=0) + 2, -1)
        self._index_by_row_id[row_ids] = np.arange(len(row_ids))

    def get(self, row_ids: RowIds) -> Values:
        """Return the values of `row_ids`, in that order.

        Raises:
            LookupError: If a row id is not in the mapping, which indicates a bug in the caller.
        """
        indices = self._index_by_row_id.take(row_ids, mode="clip")
        is_missing = indices < 0
        if is_missing.any():
            raise LookupError(f"Row {row_ids[is_missing][0]} is outside this set of rows.")
        return self.values[indices]


@dataclass(frozen=True)
class SampleFingerprints:
    """The fingerprints from which duplicates are found, indexed by row id. A row that was not read has zeros.

    Attributes:
        digests: Digests of the exact content, as bytes of shape (row_count, KEY_BYTES).
        thumbnail_signatures: For images, the results of `compute_thumbnail_signature`, as bytes of shape
            (row_count, SIGNATURE_BYTES).
        model: The model whose features were digested, if neither images nor texts were available.
        near_duplicates: The digests of near-duplicate pairs, as a features directory stores them, of shape
            (pair_count, 2, KEY_BYTES).
    """

    digests: np.ndarray
    thumbnail_signatures: np.ndarray | None = None
    model: str | None = None
    near_duplicates: np.ndarray | None = None

    def take(self, row_ids: RowIds) -> SampleFingerprints:
        """Return the fingerprints of `row_ids`, in that order."""
        signatures = None if self.thumbnail_signatures is None else self.thumbnail_signatures[row_ids]
        return replace(self, digests=self.digests[row_ids], thumbnail_signatures=signatures)

    def list_digests(self) -> list[bytes]:
        """List each row's digest as a hashable `bytes` object."""
        packed_digests = np.ascontiguousarray(self.digests).view(f"V{KEY_BYTES}")
        return packed_digests[:, 0].tolist()


@dataclass(frozen=True)
class Inputs:
    """Unlabeled rows: either items, or one feature matrix per model.

    A row id indexes `names`, `items`, `units` and every feature matrix.

    Attributes:
        names: Each row's name, which users see in the column `id`.
        modality: Whether the rows are images, texts or stored features.
        items: The images or texts. Empty for stored features.
        features: By model name, a matrix of shape (row_count, feature_count). Empty for images and texts.
        manifest: The manifest of a features directory that `extract` wrote.
        fingerprints: The fingerprints of the images or texts from which that directory was extracted.
        origin: The source of the rows, for messages and reports.
        units: Each row's unit name, or an empty string for a row that has none.
        image_directory: The directory of a table's image paths, if the user passed one.
    """

    names: list[str]
    modality: Modality
    items: Sequence[Item] = ()
    features: dict[str, np.ndarray] = field(default_factory=dict)
    manifest: dict[str, Any] = field(default_factory=dict)
    fingerprints: SampleFingerprints | None = None
    origin: str = "data"
    units: Sequence[str] | None = None
    image_directory: Path | None = None

    def __len__(self) -> int:
        return len(self.names)

    def get_unit_names(self, row_ids: RowIds) -> list[str]:
        """Return the unit of each of `row_ids`, or an empty string for a row that has none."""
        return [self.units[row_id] if self.units else "" for row_id in row_ids]
