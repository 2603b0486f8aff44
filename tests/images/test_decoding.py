"""Decoding of transparency, orientation, color profiles, extra bands and high bit depths."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import make_color_image, make_swapped_icc_profile, make_textured_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.images.decoding import UnreadableError, decode_image
from shiftzoo.images.intensity import find_image_extremes

ORIENTATION_TAG = 0x0112


def encode_and_decode(image, image_format="PNG", **save_options):
    """Save `image` with Pillow, and return the decoded RGB array."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **save_options)
    return np.asarray(decode_image(buffer.getvalue()))


def encode_tiff(samples, **write_options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **write_options)
    return buffer.getvalue()


def encode_png(samples):
    return bytes(imagecodecs.png_encode(samples))


def encode_png_without_pixels(size):
    """Encode a PNG whose header declares `size` × `size` RGB pixels, with an empty data chunk."""

    def encode_chunk(chunk_type, data):
        checksum = zlib.crc32(chunk_type + data)
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)

    header = struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", b"")


@pytest.mark.parametrize(
    ("mode", "background", "foreground", "save_options"),
    [
        ("RGBA", (0, 0, 0, 0), (0, 0, 0, 255), {}),
        ("LA", (0, 0), (0, 255), {}),
        ("P", 1, 0, {"transparency": 1}),
        ("L", 1, 0, {"transparency": 1}),
    ],
    ids=["RGBA", "LA", "P", "L"],
)
def test_transparent_background_is_composited_on_white(mode, background, foreground, save_options):
    image = Image.new(mode, (2, 1), background)
    if mode == "P":
        image.putpalette([0] * 6)
    image.putpixel((0, 0), foreground)
    assert encode_and_decode(image, **save_options).tolist() == [[[0] * 3, [255] * 3]]


def test_exif_orientation_is_applied_and_corrupt_exif_is_ignored():
    image = Image.new("RGB", (8, 4), "red")
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = 6
    assert encode_and_decode(image, "JPEG", exif=exif).shape == (8, 4, 3)
    assert encode_and_decode(image, "JPEG", exif=b"Exif\0\0MM\0*\xff\xff\xff\xffbroken").shape == (4, 8, 3)


def test_unusual_modes_and_aspect_ratios_are_preprocessed():
    preprocessing = Preprocessing((224, 224), 256, "bicubic", (0,) * 3, (1,) * 3)
    for image in (
        Image.new("CMYK", (9, 9), (0, 255, 255, 0)),
        Image.new("L", (1, 1), 255),
        Image.new("RGB", (60000, 1), "red"),
    ):
        decoded_image = Image.fromarray(encode_and_decode(image, "JPEG"))
        assert preprocessing.resize_and_crop(decoded_image)[100, 100, 0] > 250


def test_large_jpeg_is_decoded_at_reduced_size():
    buffer = io.BytesIO()
    Image.new("RGB", (6000, 4000)).save(buffer, "JPEG")
    assert decode_image(buffer.getvalue(), smallest_side=512).size == (1500, 1000)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [13_000, 100_000])
def test_image_over_pixel_limit_is_rejected_before_decoding(size):
    with pytest.raises(UnreadableError, match="limit of 150,000,000 pixels"):
        decode_image(encode_png_without_pixels(size))


@pytest.mark.parametrize(
    "encode",
    [
        lambda bands: encode_tiff(bands, photometric="rgb", extrasamples=["unassalpha"]),
        lambda bands: encode_tiff(bands, photometric="rgb", extrasamples=["unspecified"], compression="lzw"),
        lambda bands: encode_tiff(bands.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        lambda bands: encode_tiff(bands.astype(np.uint16) * 257, photometric="rgb", extrasamples=["unassalpha"]),
        lambda bands: encode_tiff(np.dstack([bands, bands[..., :2]]), photometric="minisblack", planarconfig="contig"),
        encode_png,
        lambda bands: bands,
        lambda bands: bands / 255,
    ],
    ids=["tagged as alpha", "untagged", "planar", "16 bits", "six bands", "PNG", "array", "floats"],
)
def test_near_infrared_band_is_not_treated_as_alpha(encode, rng):
    rgb = np.asarray(make_textured_image(rng))
    infrared = np.asarray(make_color_image(0, rng, (96, 80)))[..., 0]
    encoded = encode(np.dstack([rgb, infrared]))
    np.testing.assert_array_equal(decode_image(encoded), rgb)


@pytest.mark.parametrize(
    "encode",
    [encode_tiff, lambda bands: encode_png(bands.astype(np.uint16) * 257), np.array],
    ids=["TIFF", "16-bit PNG", "array"],
)
def test_binary_alpha_is_composited_on_white(encode, rng):
    rgb = np.asarray(make_textured_image(rng))
    alpha = np.full((80, 96), 255, np.uint8)
    alpha[:30] = 0
    encoded = encode(np.dstack([rgb, alpha]))
    np.testing.assert_array_equal(decode_image(encoded), np.where(alpha[..., None], rgb, 255))


def test_uniform_partial_alpha_in_png_is_composited_on_white(rng):
    image = make_textured_image(rng)
    image.putalpha(51)
    expected = 204 + 0.2 * np.asarray(image)[..., :3]
    np.testing.assert_allclose(encode_and_decode(image), expected, atol=1)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
def test_color_profile_is_applied_unless_corrupt(image_format, rng):
    image = make_textured_image(rng)
    swapped_image = Image.merge("RGB", image.split()[::-1])
    actual = encode_and_decode(swapped_image, image_format, icc_profile=make_swapped_icc_profile(), lossless=True)
    np.testing.assert_allclose(actual, image, atol=2)
    np.testing.assert_array_equal(encode_and_decode(swapped_image, "PNG", icc_profile=b"broken"), swapped_image)


@pytest.mark.parametrize(
    "encode",
    [
        lambda samples: b"P6\n# a comment\n96 80\n65535\n" + samples.astype(">u2").tobytes(),
        lambda samples: bytes(imagecodecs.jpeg2k_encode(samples, level=0, codecformat="jp2")),
        lambda samples: encode_png(np.dstack([samples, np.full((80, 96), 4095, np.uint16)])),
        lambda samples: encode_tiff(samples, photometric="rgb", byteorder=">", tile=(16, 16), compression="zlib"),
    ],
    ids=["PPM", "JPEG 2000", "PNG with 12-bit alpha", "tiled big-endian TIFF"],
)
def test_12_bit_color_is_scaled_to_full_range(encode, rng):
    rgb = np.asarray(make_textured_image(rng))
    samples = (rgb / 255 * 4095).round().astype(np.uint16)
    np.testing.assert_array_equal(decode_image(encode(samples)), rgb)


def test_no_data_value_does_not_extend_intensity_range(rng):
    expected = np.asarray(make_textured_image(rng))[..., 0] * (np.arange(96) >= 30)
    encoded = encode_tiff(np.where(expected, expected / 255, -9999))
    actual = np.asarray(decode_image(encoded))[..., 0]
    np.testing.assert_array_equal(actual, expected)


@given(st.integers(0, 600))
def test_truncated_tiff_is_unreadable(byte_count):
    encoded = encode_tiff(np.arange(400, dtype=np.uint16).reshape(20, 20))
    with pytest.raises(UnreadableError):
        decode_image(encoded[:byte_count])


def test_mostly_dark_infrared_band_is_not_treated_as_alpha(rng):
    rgb = np.asarray(make_textured_image(rng))
    is_water = np.arange(96) < 60
    infrared = np.where(is_water, rng.integers(20, 120, (80, 96)), 3000)
    samples = np.dstack([(rgb / 255 * 4095).round(), infrared]).astype(np.uint16)
    np.testing.assert_array_equal(decode_image(samples), rgb)


@pytest.mark.parametrize(
    ("sentinel", "dtype"), [(-9999, np.int16), (-32768, np.int16), (65535, np.uint16), (-3.4e38, np.float32)]
)
def test_common_no_data_sentinels_are_ignored(sentinel, dtype):
    values = np.where(np.arange(100) < 30, sentinel, np.linspace(0, 3000, 100)[:, None]).astype(dtype)
    assert find_image_extremes(values[..., None]) == (0, 3000)
