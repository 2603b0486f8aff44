"""The resize mode and pixel range that convert images to model inputs. Both are inferred once, on the training rows."""

from dataclasses import dataclass, replace

import numpy as np

from shiftzoo.data.dataset import Dataset
from shiftzoo.images.intensity import PixelRange, find_dataset_extremes, select_pixel_range
from shiftzoo.runtime.errors import ShiftzooError, require_option
from shiftzoo.runtime.progress import log

RESIZE_MODES = ("auto", "crop", "whole")

# Above this aspect ratio, a center crop discards about a third of the longer side, or more.
_NON_SQUARE_ASPECT_RATIO = 1.25
_NON_SQUARE_IMAGE_FRACTION = 0.25  # of all images; from this fraction on, `resize="auto"` does not crop

_DARK_DOMAIN_RANGE_FRACTION = 1 / 8  # a domain is too dark if its intensities end within this fraction of the range
_DARK_DOMAIN_MIN_IMAGE_COUNT = 10
_MIN_CONTRAST_RANGE_FRACTION = 1 / 64  # the median image must span this fraction of the range
_MAX_DROPPED_FRACTION = 0.2  # of a domain's images


@dataclass(frozen=True)
class ImageInputConfig:
    """How images are converted to model inputs. The field names are stored keys.

    Attributes:
        resize: "crop" for each model's center crop, or "whole" to resize the entire image without cropping.
        pixel_range: The intensities that map to black and white, or None if every training image has 8 bits.
    """

    resize: str
    pixel_range: PixelRange | None = None


def validate_image_input_options(resize: str, pixel_range: tuple[float, float] | None) -> None:
    """Raise `ShiftzooError` if `resize` is unknown, or if `pixel_range` is not a finite, increasing pair."""
    require_option("resize", resize, RESIZE_MODES)
    if pixel_range is None:
        return
    is_valid = len(pixel_range) == 2 and -np.inf < pixel_range[0] < pixel_range[1] < np.inf
    if not is_valid:
        raise ShiftzooError(
            f"`pixel_range={pixel_range!r}` is invalid. Pass the value of black, then the larger value of white, "
            "as in `pixel_range=(0, 4095)`."
        )


def infer_image_input_config(
    training: Dataset, resize: str, pixel_range: tuple[float, float] | None
) -> ImageInputConfig:
    """Infer the resize mode (if `resize` is "auto") and the pixel range (if `pixel_range` is None) from `training`."""
    if training.image_metadata is None:
        return ImageInputConfig("crop")
    metadata = training.image_metadata[training.row_ids]
    if resize == "auto":
        resize = _infer_resize_mode(metadata["aspect_ratio"], training.domains)

    # One range cannot serve both integer and floating-point images, so it applies to the more frequent kind.
    is_wide_integer = metadata["is_high_bit_depth"] & ~metadata["is_float"]
    is_float_range = bool(metadata["is_float"].sum() > is_wide_integer.sum())
    if pixel_range:
        black, white = map(float, pixel_range)
        return ImageInputConfig(resize, PixelRange(black, white, is_float_range, is_users=True))

    uses_range = metadata["is_high_bit_depth"] & (metadata["is_float"] == is_float_range)
    if not uses_range.any():
        return ImageInputConfig(resize)
    return ImageInputConfig(
        resize, _infer_pixel_range(training.filter_rows(uses_range), metadata[uses_range], is_float_range)
    )


def _infer_resize_mode(aspect_ratios: np.ndarray, domains: np.ndarray) -> str:
    """Return "whole" if non-square images are frequent overall or the majority of any domain, and otherwise "crop"."""
    is_non_square = aspect_ratios > _NON_SQUARE_ASPECT_RATIO
    is_non_square_domain = 2 * np.bincount(domains, is_non_square) > np.bincount(domains)
    if is_non_square.mean() >= _NON_SQUARE_IMAGE_FRACTION or is_non_square_domain.any():
        return "whole"
    return "crop"


def _infer_pixel_range(data: Dataset, metadata: np.ndarray, is_float: bool) -> PixelRange:
    """Infer one pixel range for the high-bit-depth images in `data`. `metadata` has one record per row of `data`."""
    min_intensity, max_intensity = find_dataset_extremes(metadata["min_intensity"], metadata["max_intensity"])
    pixel_range = select_pixel_range(min_intensity, max_intensity, is_float)
    _validate_domain_brightness(data, metadata, pixel_range)
    _validate_image_contrast(data, metadata, pixel_range)
    return replace(pixel_range, black=float(pixel_range.black), white=float(pixel_range.white))


def _validate_domain_brightness(data: Dataset, metadata: np.ndarray, pixel_range: PixelRange) -> None:
    """Raise `ShiftzooError` if `pixel_range` would map the images of a domain to nearly black."""
    dark_threshold = _DARK_DOMAIN_RANGE_FRACTION * (pixel_range.white - pixel_range.black)
    for domain in np.unique(data.domains):
        domain_metadata = metadata[data.domains == domain]
        _, max_intensity = find_dataset_extremes(domain_metadata["min_intensity"], domain_metadata["max_intensity"])
        is_dark = max_intensity - pixel_range.black < dark_threshold
        if is_dark and len(domain_metadata) >= _DARK_DOMAIN_MIN_IMAGE_COUNT:
            raise ShiftzooError(
                f"Pixel values run from {pixel_range}, but those of {data.domain_names[domain]} end at "
                f"{max_intensity:g}, so it would be nearly black. Save all domains on one scale, or pass "
                f"`pixel_range=({pixel_range.black:g}, {pixel_range.white:g})` if it really is that dark."
            )


def _validate_image_contrast(data: Dataset, metadata: np.ndarray, pixel_range: PixelRange) -> None:
    """Raise `ShiftzooError` if `pixel_range` would leave most non-constant images with almost no contrast."""
    contrasts = metadata["max_intensity"] - metadata["min_intensity"]
    positive_contrasts = contrasts[contrasts > 0]
    if len(positive_contrasts) == 0:
        return
    min_contrast = _MIN_CONTRAST_RANGE_FRACTION * (pixel_range.white - pixel_range.black)
    if np.quantile(positive_contrasts, 0.5) < min_contrast:
        outlier_name = data.inputs.names[data.row_ids[contrasts.argmax()]]
        raise ShiftzooError(
            f"Pixel values run from {pixel_range}, which would leave most images flat. {outlier_name} has the "
            "widest range. If it contains a no-data value, pass the range of the valid values as `pixel_range=`."
        )


def drop_out_of_range_images(data: Dataset, config: ImageInputConfig) -> Dataset:
    """Skip the images whose intensities are on another scale than `config.pixel_range`.

    Raises:
        ShiftzooError: If that applies to more than `_MAX_DROPPED_FRACTION` of a domain.
    """
    pixel_range = config.pixel_range
    if pixel_range is None or data.image_metadata is None:
        return data
    metadata = data.image_metadata[data.row_ids]
    uses_range = metadata["is_high_bit_depth"] & (metadata["is_float"] == pixel_range.floats)
    is_dropped = uses_range & pixel_range.excludes(metadata["min_intensity"], metadata["max_intensity"])
    if not is_dropped.any():
        return data

    dropped_counts = np.bincount(data.domains, is_dropped)
    has_other_scale = dropped_counts > _MAX_DROPPED_FRACTION * np.bincount(data.domains)
    if has_other_scale.any():
        raise ShiftzooError(
            f"Pixel values run from {pixel_range}, but many images of {data.domain_names[has_other_scale.argmax()]} "
            "are far out of that range. Save all domains on one scale."
        )

    reason = f"out of the range {pixel_range}"
    dropped_names = [data.inputs.names[row_id] for row_id in data.row_ids[is_dropped]]
    log.warning(f"Skipped {len(dropped_names):,} images, such as {dropped_names[0]}: {reason}.")
    skipped = [(name, reason) for name in dropped_names]
    remaining = data.filter_rows(~is_dropped).remove_unused_categories()
    return replace(remaining, skipped=(*data.skipped, *skipped))
