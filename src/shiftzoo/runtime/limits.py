"""Documented limits on input size, which are checked before any long computation."""

from shiftzoo.runtime.errors import ShiftzooError

MAX_PIXELS = 150_000_000  # per image
MAX_CLASSES = 5_000
MAX_WIDTH = 8_192  # feature columns
MAX_TEXT_TABLE_BYTES = 2**30
MAX_PARQUET_BYTES = 2**34  # uncompressed
MAX_SHEET_CELLS = 50_000_000
MAX_ONNX_MEGABYTES = 2_100  # a single ONNX file cannot exceed 2 GiB
MAX_ROWS = 5_000_000
MAX_SITE_LABELS = 10_000
MAX_SITE_CELLS = 1_000_000  # label count × class count

REFIT_HINT = "With so many, add the site to the training data and fit again."


def require_within_limit(quantity: str, value: int, limit: int, hint: str) -> None:
    """Raise ShiftzooError if `value` exceeds `limit`. The message starts with `quantity` and ends with `hint`."""
    if value > limit:
        raise ShiftzooError(f"{quantity} is {value:,}; the limit is {limit:,}. {hint}")
