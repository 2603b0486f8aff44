"""Synthetic calibration images, and image corruptions that simulate covariate shift.

Activation statistics are measured on the calibration images instead of on a user's data, so that a converted model
does not depend on any data set.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

_IMAGE_SIZE = 256
_ZOOM_FACTORS = (1, 3, 8)


def generate_calibration_image(seed: int) -> Image.Image:
    """Generate an RGB image of overlapping shapes whose sizes follow a power law, as in photographs.

    Depending on `seed`, the image is a line drawing on white, is grayscale, or is an enlarged and so nearly uniform
    crop.
    """
    rng = np.random.default_rng(seed)
    is_line_drawing = seed % 4 == 3
    variant = seed % 3
    image = _draw_shapes(rng, is_line_drawing)

    blur_radius = 0.5 * 2**variant
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(blur_radius)))
    noise_std = 0 if is_line_drawing else rng.uniform(0, 8)
    noise = rng.normal(0, noise_std, (_IMAGE_SIZE, _IMAGE_SIZE, 1))
    image = Image.fromarray((blurred + noise).clip(0, 255).astype(np.uint8))

    crop_size = _IMAGE_SIZE // _ZOOM_FACTORS[variant]
    image = ImageOps.crop(image, border=(_IMAGE_SIZE - crop_size) // 2).resize(image.size)
    is_grayscale = variant == 1
    return image.convert("L").convert("RGB") if is_grayscale else image


def _draw_shapes(rng: np.random.Generator, is_line_drawing: bool) -> Image.Image:
    """Draw random shapes, largest first: black lines on white, or colored circles and quadrilaterals."""
    base_color = rng.uniform(40, 215, 3)
    contrast = rng.uniform(25, 90)
    background = "white" if is_line_drawing else tuple(base_color.astype(int))
    image = Image.new("RGB", (_IMAGE_SIZE, _IMAGE_SIZE), background)
    canvas = ImageDraw.Draw(image)
    shape_count = 40 if is_line_drawing else 300
    radii = _IMAGE_SIZE / 2 / rng.uniform(1, 40, shape_count) ** 0.9
    for radius in np.sort(radii)[::-1]:
        color_offset = contrast * (rng.normal() + 0.5 * rng.normal(size=3))
        color = tuple((base_color + color_offset).clip(0, 255).astype(int))
        center = rng.uniform(0, _IMAGE_SIZE, 2)
        if is_line_drawing:
            vertices = center + 3 * radius * rng.normal(size=(4, 2))
            canvas.line(vertices.ravel().tolist(), fill="black", width=int(rng.integers(1, 5)))
        elif rng.random() < 0.5:
            canvas.circle(center.tolist(), radius, fill=color)
        else:
            vertices = center + radius * rng.normal(size=(4, 2))
            canvas.polygon(vertices.ravel().tolist(), fill=color)
    return image


def _add_noise(image: Image.Image) -> Image.Image:
    """Add Gaussian noise with a fixed seed to an RGB `image`."""
    noise = np.random.default_rng(0).normal(0, 25, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


CORRUPTIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(0.025 * min(image.size))),
    "haze": lambda image: Image.blend(image, Image.new("RGB", image.size, "white"), 0.6),
    "low contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.3),
    "darkness": lambda image: ImageEnhance.Brightness(image).enhance(0.35),
    "noise": _add_noise,
}
