"""Version 1 of image decoding, which reproduces the predictions of runs that release 0.1 stored."""

import contextlib
import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from shiftzoo.images.decoding import Item, UnreadableError, decode_image, open_with_pillow, translate_decode_errors
from shiftzoo.images.dicom import is_dicom_image


def decode_image_v1(item: Item, smallest_side: int) -> Image.Image:
    """Decode `item` to an upright RGB image, with no color profile and with a bit depth inferred per image.

    A large JPEG is decoded at a reduced size whose sides are at least `smallest_side`.
    """
    if isinstance(item, Path) and is_dicom_image(item):  # version 1 has no DICOM decoder
        return decode_image(item)
    with translate_decode_errors(item):
        image = _load_image(item, smallest_side)
        with contextlib.suppress(Exception):  # corrupt EXIF raises errors of many types
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I") or image.mode == "F":
            image = _reduce_to_8_bits(image)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        return image.convert("RGB")


def _load_image(item: Item, smallest_side: int) -> Image.Image:
    """Load `item` as a new Pillow image, which the caller may modify."""
    if isinstance(item, Image.Image):
        return item.copy()
    if isinstance(item, np.ndarray):
        return _convert_array(item)
    file = io.BytesIO(item) if isinstance(item, bytes) else Path(item)
    return open_with_pillow(file, smallest_side)


def _convert_array(array: np.ndarray) -> Image.Image:
    """Convert an `array` of shape (height, width, band_count): floats from 0 to 1, 8-bit values, or 16-bit gray."""
    if array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype == np.uint16 and array.ndim == 2:
        return Image.fromarray(array)
    maximum = 1 if array.dtype.kind == "f" else 255
    if not (array.min() >= 0 and array.max() <= maximum):
        raise UnreadableError(f"pixels of type {array.dtype} must lie between 0 and {maximum}")
    return Image.fromarray((array * (255 / maximum)).round().astype(np.uint8))


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a grayscale integer or float `image` by the smallest standard range that contains its values."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    candidates = (1, 255, 4095) if image.mode == "F" else (4095,)
    maximum = next((candidate for candidate in candidates if values.max() <= candidate), 65535)
    scaled_values = values * (255 / maximum)
    return Image.fromarray(scaled_values.round().clip(0, 255).astype(np.uint8))
