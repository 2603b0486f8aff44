"""Intensity ranges, which map images of more than 8 bits to 8 bits. One range applies to a whole data set.

Throughout, `values` holds the samples of one image, and has shape (height, width, band_count).
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_OUTLIER_PIXEL_FRACTION = 0.0005  # trimmed from each end of an image's values, for hot and dead pixels
_OUTLIER_IMAGE_FRACTION = 0.02  # trimmed from each end of a data set's extremes

_NO_DATA_VALUES = (-9999, -32767, -32768, -99999, -999999)  # conventional sentinels for unmeasured pixels
# Any other negative sentinel lies below the valid values by more than this multiple of their range.
_NO_DATA_GAP_RATIO = 4

_STANDARD_MAXIMA = (255, 1023, 4095, 16383, 65535)  # of 8, 10, 12, 14 and 16 bits
# Fewer bit depths are inferred from a single image, since a dark image would be mistaken for one with fewer bits.
_SINGLE_IMAGE_MAXIMA = (255, 4095, 65535)
_OVERSHOOT_TOLERANCE = 0.02  # the fraction by which values may exceed a standard range


@dataclass(frozen=True)
class PixelRange:
    """The linear mapping of sample values to 8 bits."""

    black: float  # the value that maps to 0
    white: float  # the value that maps to 255
    floats: bool = False  # whether the range was inferred from floating-point images
    is_users: bool = False  # whether the user specified the range, which then overrides a DICOM file's window

    def scale(self, values: np.ndarray) -> np.ndarray:
        """Scale `values` to uint8. Values outside the range are clipped, and NaN becomes 0."""
        fractions = (values.astype(np.float32) - self.black) / (self.white - self.black)
        clipped = np.nan_to_num(fractions).clip(0, 1)
        return (255 * clipped).round().astype(np.uint8)

    def excludes(self, low: ArrayLike, high: ArrayLike) -> np.ndarray:
        """Return whether images with the extremes `low` and `high` exceed this range by more than its width.

        Such images are on another scale. A user's range that is not a bit depth is a window, which clips
        intentionally, and so excludes nothing.
        """
        is_bit_depth = self.black == 0 and self.white in (1, *_STANDARD_MAXIMA)
        is_window = self.is_users and not is_bit_depth
        margin = np.inf if is_window else self.white - self.black
        return (np.asarray(low) < self.black - margin) | (np.asarray(high) > self.white + margin)

    def __str__(self) -> str:
        return f"{self.black:g} to {self.white:g}"


def find_image_extremes(values: np.ndarray) -> tuple[float, float]:
    """Find an image's minimum and maximum, ignoring outliers, non-finite values and no-data sentinels."""
    samples = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not samples.size:
        return 0.0, 0.0
    is_no_data = _find_no_data_sentinels(samples)
    if not is_no_data.all():
        samples = samples[~is_no_data]
    band_count = values.shape[2]
    outlier_count = min(band_count + math.ceil(_OUTLIER_PIXEL_FRACTION * samples.size), samples.size // 8)
    partitioned = np.partition(samples, (outlier_count, -1 - outlier_count))
    return float(partitioned[outlier_count]), float(partitioned[-1 - outlier_count])


def _find_no_data_sentinels(samples: np.ndarray) -> np.ndarray:
    """Return a mask of the `samples`, a flat array of finite values, that denote unmeasured pixels."""
    is_no_data = np.isin(samples, _NO_DATA_VALUES) | (samples < np.float64(-1e30))

    # 12-bit cameras use the 16-bit maximum as their sentinel.
    is_16_bit_maximum = samples == 65535
    if is_16_bit_maximum.any() and 0 < samples[samples < 65535].max(initial=0) <= 4095:
        is_no_data |= is_16_bit_maximum

    minimum = float(samples.min())
    if minimum <= -999:
        other_samples = samples[samples > minimum]
        if other_samples.size:
            other_minimum = float(other_samples.min())
            other_range = float(other_samples.max()) - other_minimum
            if other_range > 0 and other_minimum - minimum > _NO_DATA_GAP_RATIO * other_range:
                is_no_data |= samples == minimum
    return is_no_data


def find_dataset_extremes(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    """Find a data set's minimum and maximum, ignoring outlier images. `lows` and `highs` have shape (image_count,)."""
    image_count = len(lows)
    outlier_count = min(math.ceil(_OUTLIER_IMAGE_FRACTION * image_count), image_count // 8)
    return float(np.sort(lows)[outlier_count]), float(np.sort(highs)[-1 - outlier_count])


def select_pixel_range(low: float, high: float, is_float: bool) -> PixelRange:
    """Select a range for values from `low` to `high`, in floating-point images if `is_float`.

    It is a standard range, such as 12 bits, if the values span at least an eighth of it, and otherwise their own
    range, rounded outward. Either way a few more images seldom change it, so cached features stay valid and are
    comparable between sites.
    """
    span = high - low
    maximum = _find_standard_maximum(low, high, _STANDARD_MAXIMA, is_float)
    if maximum is not None:
        # Integers up to 255 are 8-bit values in a wider dtype, however dark the images are.
        is_8_bit = maximum == 255 and not is_float
        if span >= maximum / 8 or is_8_bit or high == low:
            return PixelRange(0, maximum, floats=is_float)
    magnitude = span or abs(high)
    step = 10 ** math.floor(math.log10(magnitude / 5))
    rounded_low = step * math.floor(low / step)
    rounded_high = step * max(math.ceil(high / step), low // step + 1)  # at least one step above `rounded_low`
    return PixelRange(rounded_low, rounded_high, floats=is_float)


def resolve_pixel_range(values: np.ndarray, training_range: PixelRange | None) -> PixelRange | None:
    """Resolve the range for one image: `training_range` if it applies to the dtype of `values`, or a standard range.

    Returns None if a standard range is needed and none contains `values`.
    """
    is_float = values.dtype.kind == "f"
    if training_range is not None and training_range.floats == is_float:
        return training_range
    low, high = find_image_extremes(values)
    maximum = _find_standard_maximum(low, high, _SINGLE_IMAGE_MAXIMA, is_float)
    # The same sensor counts may be stored as integers or as floats, but values from 0 to 1 are not counts.
    if training_range is not None and maximum != 1 and training_range.white - training_range.black > 2:
        return training_range
    return None if maximum is None else PixelRange(0, maximum, floats=is_float)


def _find_standard_maximum(low: float, high: float, maxima: tuple[int, ...], is_float: bool) -> int | None:
    """Find the first of `maxima`, or 1 if `is_float`, whose range from 0 contains `low` and `high` within tolerance."""
    candidates = (1, *maxima) if is_float else maxima
    if low >= -_OVERSHOOT_TOLERANCE * max(high, 1):
        for maximum in candidates:
            if high <= (1 + _OVERSHOOT_TOLERANCE) * maximum:
                return maximum
    return None
