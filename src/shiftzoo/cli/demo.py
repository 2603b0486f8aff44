"""The data and the steps of `demo`: digits whose colors predict the class at every training site, but not at a new one.

The digits are scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998).
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from shiftzoo.api.fit import fit
from shiftzoo.api.predictor import Predictor
from shiftzoo.metrics.scores import Scores
from shiftzoo.runtime.files import OutputDirectory, PathLike

ZOO = ("mobilenetv3_small_100.lamb_in1k", "resnet18.a1_in1k")
NEW_SITE = "new_site"
LABEL_COUNT = 100

# The probability, at each site, that a digit is drawn in the palette of its class.
_SHORTCUT_PROBABILITIES = {"site_a": 0.95, "site_b": 0.9, "site_c": 0.8, NEW_SITE: 0.0}
# Pairs of background and foreground colors. The palette of a class is at index `digit % len(_PALETTES)`.
_PALETTES = (("white", "black"), ("black", "white"), ("navy", "gold"), ("mistyrose", "crimson"), ("darkgreen", "cyan"))
_MAX_INTENSITY = 16  # in scikit-learn's 8 × 8 images
_IMAGE_SIZE = 96


def draw_digits(output_directory: Path, seed: int = 0) -> None:
    """Write the digits as SITE/DIGIT/INDEX.png, split evenly among the sites."""
    digits = load_digits()
    rng = np.random.default_rng(seed)
    sites = list(_SHORTCUT_PROBABILITIES)
    for position, image_index in enumerate(rng.permutation(len(digits.target))):
        site = sites[position % len(sites)]
        digit = digits.target[image_index]
        has_shortcut = rng.random() < _SHORTCUT_PROBABILITIES[site]
        palette_offset = 0 if has_shortcut else rng.integers(1, len(_PALETTES))
        palette = _PALETTES[(digit + palette_offset) % len(_PALETTES)]
        path = output_directory / site / str(digit) / f"{image_index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        _render_digit(digits.images[image_index], palette).save(path)


def _render_digit(intensities: np.ndarray, palette: tuple[str, str]) -> Image.Image:
    """Pad, upscale and colorize a digit. `intensities` has shape (8, 8)."""
    background, foreground = palette
    image = Image.fromarray((intensities * 255 / _MAX_INTENSITY).astype(np.uint8))
    image = ImageOps.expand(image, border=2)
    image = image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC)
    return ImageOps.colorize(image, black=background, white=foreground)


def fit_demo(output_directory: PathLike, device: str = "auto") -> Predictor:
    """Write the digits to `output_directory`, and fit a run there with `NEW_SITE` as the test domain."""
    output = OutputDirectory(output_directory, "demo")
    with output.publish({}) as staging_directory:
        draw_digits(staging_directory / "digits")
    return fit(
        output.path / "digits", out=output.path / "run", zoo=ZOO, test_domain=NEW_SITE, tune="off", device=device
    )


def adapt_demo(predictor: Predictor, output_directory: PathLike) -> tuple[Predictor, Scores]:
    """Adapt `predictor` to `NEW_SITE`, and return the adapted predictor and its scores on the site's other digits."""
    site_directory = Path(output_directory).expanduser() / "digits" / NEW_SITE
    picked = predictor.pick(site_directory, LABEL_COUNT)
    # The name of each image's directory simulates a human annotator.
    labels = {image_path: Path(image_path).parent.name for image_path in picked["id"]}
    adapted_directory = Path(output_directory) / "adapted"
    adapted = predictor.adapt(site_directory, labels, out=adapted_directory, target_accuracy=0.95, tune="off")
    return adapted, adapted.evaluate(site_directory, one_domain=True)
