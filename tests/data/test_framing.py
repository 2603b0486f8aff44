"""Inference and enforcement of the pixel range of high-bit-depth images."""

import itertools

import helpers
import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from helpers import get_cli_error, normalize_whitespace, run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shiftzoo
from shiftzoo.images.intensity import select_pixel_range


def set_hot_pixel(pixels, intensity):
    pixels[3, 3] = intensity
    return pixels


def convert_to_12_bits(pixels):
    return (pixels / 255 * 4095).round().astype(np.uint16)


# For each format: the conversion from 8-bit RGB pixels, and the file suffix.
PIXEL_FORMATS = {
    "12-bit gray with a hot pixel": (lambda rgb: set_hot_pixel(convert_to_12_bits(rgb[..., 0]), 4096), "png"),
    "12-bit gray with a 16-bit hot pixel": (lambda rgb: set_hot_pixel(convert_to_12_bits(rgb[..., 0]), 65535), "tif"),
    "16-bit gray": (lambda rgb: rgb[..., 0].astype(np.uint16) * 257, "png"),
    "floats just over one": (lambda rgb: set_hot_pixel(rgb[..., 0].astype(np.float32) / 255, 1.001), "tif"),
    "12-bit color in a TIFF": (convert_to_12_bits, "tif"),
    "12-bit color in a PNG": (convert_to_12_bits, "png"),
    "8 bits in 32": (lambda rgb: rgb[..., 0].astype(np.int32), "tif"),
    "CT": (lambda rgb: (rgb[..., 0] / 255 * 3000 - 1000).round().astype(np.int16), "tif"),
    "negative floats": (lambda rgb: rgb.astype(np.float32) / 127.5 - 1, "tif"),
    "narrow range far from zero": (lambda rgb: (29000 + rgb[..., 0] / 255 * 2000).round().astype(np.uint16), "png"),
}


class RedChannel(torch.nn.Module):
    def forward(self, pixels):
        return pixels[:, 0].flatten(1)


# Its features are the red channel's 8-bit intensities.
PIXEL_MODEL = shiftzoo.TorchModel(RedChannel(), "pixels", size=24, mean=(0,) * 3, std=(1 / 255,) * 3)


def write_tiff(path, pixels):
    tifffile.imwrite(path, pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")


def write_dataset(root, pixel_format, rng, domains="abc"):
    """Write a bright class, which reaches white, and a dark class. Return the 8-bit originals."""
    convert, suffix = PIXEL_FORMATS[pixel_format]
    write_image = write_tiff if suffix == "tif" else imagecodecs.imwrite
    max_intensities = {"bright": 255, "dark": 14}
    originals = []
    for domain, label, index in itertools.product(domains, max_intensities, range(8)):
        pixels = rng.integers(0, max_intensities[label] + 1, (24, 24, 3))
        directory = root / domain / label
        directory.mkdir(parents=True, exist_ok=True)
        write_image(directory / f"{index}.{suffix}", convert(pixels))
        originals.append(pixels)
    return np.array(originals)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
def test_one_pixel_range_applies_to_all_images_and_is_saved(pixel_format, tmp_path, rng):
    originals = write_dataset(tmp_path / "data", pixel_format, rng)
    shiftzoo.fit(tmp_path / "data", zoo=PIXEL_MODEL, tune="off", out=tmp_path / "run")
    predictor = shiftzoo.load(tmp_path / "run", modules=[PIXEL_MODEL])
    assert "black to white is" in predictor.summary()

    actual = predictor.embed(tmp_path / "data").reshape(-1, 24, 24)
    actual[:, 3, 3] = originals[:, 3, 3, 0]  # ignore the hot pixel
    np.testing.assert_allclose(actual, originals[..., 0], atol=1.01)

    (dark_image_path,) = (tmp_path / "data/a/dark").glob("0.*")
    assert predictor.predict(dark_image_path).label[0] == "dark"


def test_pixel_range_is_inferred_from_arrays(rng):
    images = rng.integers(-1000, 2001, (40, 24, 24))
    predictor = shiftzoo.fit(images, labels=np.arange(40) % 2, zoo=PIXEL_MODEL, tune="off")
    actual = predictor.embed(images[:5].astype(float))
    expected = (images[:5].reshape(5, -1) + 1000) / 3000 * 255
    np.testing.assert_allclose(actual, expected, atol=0.51)


def test_training_or_test_domain_on_another_scale_is_rejected(tmp_path, models, rng):
    data = tmp_path / "data"
    write_dataset(data, "12-bit color in a PNG", rng, domains="ab")
    write_dataset(data, "16-bit gray", rng, domains="c")
    command = ["fit", data, "--zoo", models["conv"], "--tune", "off", "--out", tmp_path / "run"]
    assert "run from 0 to 4095, but many images of c" in get_cli_error(*command, "--test-domain", "c")
    assert "nearly black" in get_cli_error(*command)
    assert "-5 to 70000" in normalize_whitespace(run_cli(*command, "--pixel-range", -5, 70000).stdout)
    with pytest.raises(shiftzoo.ShiftzooError, match="out of range: the run takes 0 to 4095"):
        shiftzoo.benchmark(data, zoo=models["conv"], methods="erm", head="linear", trials=1, test_domain="c")


@pytest.mark.parametrize("pixel_range", [None, (0, 4095)], ids=str)
def test_out_of_range_image_is_skipped_in_fit_and_fails_in_predict(pixel_range, tmp_path, models, rng):
    write_dataset(tmp_path / "data", "12-bit color in a PNG", rng)
    outlier_path = tmp_path / "data/a/dark/outlier.png"
    imagecodecs.imwrite(outlier_path, rng.integers(0, 65536, (24, 24), np.uint16))

    predictor = shiftzoo.fit(tmp_path / "data", zoo=models["conv"], pixel_range=pixel_range, out=tmp_path / "run")
    assert predictor.results.profile.data.skipped == [("a/dark/outlier.png", "out of the range 0 to 4095")]

    table = run_cli("predict", tmp_path / "run", outlier_path, outlier_path.with_name("0.png")).parse_csv()
    assert table.label.tolist() == ["", "dark"]
    assert "out of range: the run takes 0 to 4095" in table.error[0]


def test_predict_rejects_features_extracted_with_another_pixel_range(tmp_path, models, rng):
    data = tmp_path / "data"
    write_dataset(data, "16-bit gray", rng)
    predictor = shiftzoo.fit(data, zoo=models["conv"])
    features_directory = shiftzoo.extract(data, zoo=models["conv"], pixel_range=(0, 9000), out=tmp_path / "features")
    with pytest.raises(shiftzoo.ShiftzooError, match=r"other than `pixel_range=\(0, 65535\)`"):
        predictor.predict(features_directory)
    assert "black to white is 0 to 9000" in shiftzoo.fit(features_directory).summary()


@given(minimum=st.floats(-1e6, 1e6), span=st.floats(0, 1e6), is_float=st.booleans())
def test_inferred_range_is_nonempty_and_contains_its_values(minimum, span, is_float):
    maximum = minimum + span
    pixel_range = select_pixel_range(minimum, maximum, is_float)
    tolerance = 0.021 * (pixel_range.white - pixel_range.black)
    assert pixel_range.black - tolerance <= minimum <= maximum <= pixel_range.white + tolerance
    assert pixel_range.black < pixel_range.white


def test_format_1_run_keeps_its_16_bit_scaling(rng):
    predictor = shiftzoo.load(helpers.STORED_DIRECTORY / "1/bundle")
    pixels = set_hot_pixel(rng.integers(0, 4096, (16, 16)).astype(np.uint16), 4096)
    format_1_pixels = (pixels / 257).round().astype(np.uint8)
    actual = predictor.embed([Image.fromarray(pixels)])
    expected = predictor.embed([Image.fromarray(format_1_pixels)])
    np.testing.assert_array_equal(actual, expected)
