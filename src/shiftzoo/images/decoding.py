"""Decoding of image files, encoded bytes and arrays to upright 8-bit sRGB, as an image viewer would display them.

Throughout, `samples` is an array of shape (height, width, band_count).
"""

import contextlib
import functools
import io
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from shiftzoo.images.dicom import NoImageError, is_dicom, read_dicom
from shiftzoo.images.intensity import PixelRange, find_image_extremes, resolve_pixel_range
from shiftzoo.runtime.errors import ShiftzooError, summarize_error
from shiftzoo.runtime.limits import MAX_PIXELS

Item = Path | bytes | Image.Image | np.ndarray | str  # one input: an image file, an encoded or decoded image, or a text

IMAGE_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif",
    ".ppm", ".pgm", ".avif", ".jp2", ".heic", ".heif", ".hif", ".dcm", ".dicom",
}  # fmt: skip
ARCHIVE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"}

# An allowlist, because Pillow's other formats include EPS, whose decoder starts an external program.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
_ORIENTATION_TAG = 0x0112  # in EXIF and TIFF
_UPRIGHT_ORIENTATION = 1
_PNG_BIT_DEPTH_OFFSET = 24
# The repeated group matches the width, the height and the maximum value, and captures the last.
_PPM_HEADER_PATTERN = re.compile(rb"P6(?:(?:\s|#[^\n]*\n)+(\d+)){3}\s")

_JPEG_START_MARKER = b"\xff\xd8"
_JPEG_END_MARKER = b"\xff\xd9"
_JPEG_FILL_VALUE = 128  # of the blocks that are missing from a truncated file
_MAX_MISSING_ROW_FRACTION = 1 / 8

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
_PHOTOMETRIC_WHITE_IS_ZERO = 0
_PHOTOMETRIC_BLACK_IS_ZERO = 1
_PHOTOMETRIC_RGB = 2
_PHOTOMETRIC_YCBCR = 6
_JPEG_COMPRESSION = 7
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # none, fax, LZW, JPEG, deflate and PackBits
_IMAGE_AXES = "YXS"  # tifffile's codes for height, width and band
_MAX_BAND_COUNT = 32  # a last axis of at most this length is interpreted as bands, and not as the width
_GDAL_NO_DATA_TAG = 42113
_GDAL_BAND_PATTERN = re.compile(r'<Item [^<>]*sample="(\d+)"[^<>]*>(red|green|blue)<', re.IGNORECASE)
_RGB_BAND_NAMES = ("red", "green", "blue")

pillow_heif.register_heif_opener()


class UnreadableError(ShiftzooError):
    """One image or text cannot be used. The message gives only the reason, without the input's name."""


class NotASampleError(UnreadableError):
    """A valid file contains no image, such as a DICOM report. It is ignored, and not counted as corrupt."""


@dataclass(frozen=True)
class DecodedImage:
    """An image as it is stored, before its intensity range, color profile, alpha and orientation are applied."""

    pixels: Image.Image | np.ndarray  # an array, of shape (height, width, 1 to 3), only if it has more than 8 bits
    alpha: Image.Image | None = None
    icc_profile: bytes | None = None
    orientation: int = _UPRIGHT_ORIENTATION  # the EXIF value
    windowed: Image.Image | None = None  # the 8-bit rendering that a DICOM file specifies
    is_truncated: bool = False  # whether it is a JPEG file that lacks its last bytes
    band_count: int = 3
    no_data_mask: np.ndarray | None = None  # the samples of the array that are rendered black

    def convert_to_srgb(self, pixel_range: PixelRange | None = None) -> Image.Image:
        """Convert to an upright 8-bit sRGB image, with any transparency composited on white.

        `pixel_range` scales an image of more than 8 bits. Without it, a standard range is inferred from the image.
        """
        image = self._convert_to_8_bits(pixel_range)
        color_transform = _build_srgb_transform(self.icc_profile, image.mode) if self.icc_profile else None
        image = image.convert("RGB") if color_transform is None else color_transform.apply(image)
        if self.alpha is not None:
            background = Image.new("RGB", image.size, "white")
            image = Image.composite(image, background, mask=self.alpha)
        image.info = {}
        image.getexif()[_ORIENTATION_TAG] = self.orientation
        return ImageOps.exif_transpose(image)

    def _convert_to_8_bits(self, pixel_range: PixelRange | None) -> Image.Image:
        """Apply the DICOM window or `pixel_range`. Raise UnreadableError if the values are on another scale."""
        overrides_window = pixel_range is not None and pixel_range.is_users
        if self.windowed is not None and not overrides_window:
            return self.windowed
        if not isinstance(self.pixels, np.ndarray):
            return self.pixels
        low, high = find_image_extremes(self.pixels)
        resolved_range = resolve_pixel_range(self.pixels, pixel_range)
        if resolved_range is None:
            raise UnreadableError(f"values from {low:.4g} to {high:.4g}, unlike any in training. Do not normalise")
        if resolved_range.excludes(low, high):
            raise UnreadableError(f"values from {low:.5g} to {high:.5g}, out of range: the run takes {resolved_range}")
        samples = resolved_range.scale(self.pixels)
        if self.no_data_mask is not None:
            samples = samples * ~self.no_data_mask
        return _convert_to_pillow(samples)


def decode_image(
    item: Item, smallest_side: int | None = None, pixel_range: PixelRange | None = None, uses_second_band: bool = True
) -> Image.Image:
    """Decode `item` to an upright 8-bit sRGB image, or raise UnreadableError.

    Args:
        item: A path, encoded bytes, a Pillow image, or an array of shape (height, width, band_count).
        smallest_side: If passed, a large JPEG is decoded at a reduced size whose sides are at least this long.
        pixel_range: The range that scales an image of more than 8 bits.
        uses_second_band: If false, a two-band file is rendered as its first band in grayscale, as runs with a
            preprocessing version below 3 require.
    """
    stored_image = read_stored_image(item, smallest_side)
    image = stored_image.convert_to_srgb(pixel_range)
    if stored_image.band_count == 2 and not uses_second_band:
        return image.getchannel(0).convert("RGB")
    return image


def read_stored_image(item: Item, smallest_side: int | None = None) -> DecodedImage:
    """Read `item` without converting it for display, or raise UnreadableError.

    If `smallest_side` is passed, a large JPEG is decoded at a reduced size whose sides are at least that long.
    """
    with translate_decode_errors(item):
        if isinstance(item, np.ndarray):
            return _build_from_samples(item, may_have_alpha=item.shape[2] == 4)
        if isinstance(item, Image.Image):
            return _build_from_pillow(item.copy())
        with io.BytesIO(item) if isinstance(item, bytes) else Path(item).open("rb") as file:
            return _read_file(file, smallest_side)


def convert_to_channels_last(array: np.ndarray) -> np.ndarray:
    """Convert an image `array` to shape (height, width, channel_count), and booleans to uint8.

    `array` has that shape, or (height, width), or (channel_count, height, width). `channel_count` is 1, 3 or 4.
    """
    channel_counts = (1, 3, 4)
    is_channels_first = array.ndim == 3 and array.shape[0] in channel_counts and array.shape[2] not in channel_counts
    if is_channels_first:
        array = array.transpose(1, 2, 0)
    has_image_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channel_counts)
    if array.dtype.kind not in "fiub" or not has_image_shape:
        raise ShiftzooError(f"An array of shape {array.shape} is not an image. Give height × width × 1, 3 or 4.")
    if array.dtype == bool:
        array = array * np.uint8(255)
    return np.atleast_3d(array)


@contextlib.contextmanager
def translate_decode_errors(item: Item) -> Iterator[None]:
    """Convert the exceptions that decoders raise for `item` to an UnreadableError with a short reason."""
    try:
        yield
    except NoImageError as error:
        raise NotASampleError(str(error)) from error
    except Image.DecompressionBombError as error:
        raise UnreadableError(f"more than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        suffix = item.suffix.lower() if isinstance(item, Path) else ""
        if suffix and suffix not in IMAGE_SUFFIXES:
            hint = "unpack it, and pass the directory" if suffix in ARCHIVE_SUFFIXES else "save it as JPEG or PNG"
            raise UnreadableError(f"{suffix} files are not read; {hint}") from error
        raise UnreadableError("empty, or not an image") from error
    except (struct.error, IndexError) as error:
        raise UnreadableError("its header is damaged") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, zlib.error) as error:
        raise UnreadableError(getattr(error, "strerror", None) or summarize_error(error)) from error


def open_with_pillow(file: BinaryIO | Path, smallest_side: int | None) -> Image.Image:
    """Load `file` with Pillow, at a reduced size whose sides are at least `smallest_side` if the format has one."""
    with Image.open(file, formats=_PILLOW_FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if smallest_side and image.format != "HEIF":  # a HEIF draft is an embedded thumbnail, of different quality
            image.draft(None, (smallest_side, smallest_side))
        image.load()
        return image


def _read_file(file: BinaryIO, smallest_side: int | None) -> DecodedImage:
    """Detect the format of `file` from its content, and read it with the decoder that preserves its samples."""
    if is_dicom(file):
        return _read_dicom_file(file)
    signature = file.read(4)
    file.seek(0)
    if signature.startswith(_TIFF_SIGNATURES):
        tiff_image = _read_scientific_tiff(file)
        if tiff_image is not None:
            return tiff_image
    try:
        image = open_with_pillow(file, smallest_side)
    except OSError:
        if signature.startswith(_JPEG_START_MARKER):
            recovered_image = _read_truncated_jpeg(file, smallest_side)
            if recovered_image is not None:
                return recovered_image
        raise
    samples = _read_high_bit_depth_samples(file, image)
    if samples is None:
        return _build_from_pillow(image)
    may_have_alpha = samples.shape[2] in (2, 4)
    return _build_from_samples(samples, may_have_alpha, metadata_source=image, allows_smooth_alpha=True)


def _read_dicom_file(file: BinaryIO) -> DecodedImage:
    """Read the first frame of a DICOM `file`, with its windowed rendering if it has one."""
    samples, windowed_samples = read_dicom(file)
    image = _build_from_samples(samples, may_have_alpha=False)
    if windowed_samples is None:
        return image
    return replace(image, windowed=_convert_to_pillow(windowed_samples))


def _read_truncated_jpeg(file: BinaryIO, smallest_side: int | None) -> DecodedImage | None:
    """Decode a JPEG `file` with its end marker restored, or return None if too many pixel rows are missing."""
    file.seek(0)
    repaired_file = io.BytesIO(file.read() + _JPEG_END_MARKER)
    image = open_with_pillow(repaired_file, smallest_side)
    if image.mode not in ("L", "RGB"):
        return None
    is_filled_row = (np.asarray(image) == _JPEG_FILL_VALUE).reshape(image.height, -1).all(1)
    missing_row_count = np.logical_and.accumulate(is_filled_row[::-1]).sum()  # consecutive, from the bottom
    if missing_row_count > _MAX_MISSING_ROW_FRACTION * image.height:
        return None
    return replace(_build_from_pillow(image), is_truncated=True)


def _read_high_bit_depth_samples(file: BinaryIO, image: Image.Image) -> np.ndarray | None:
    """Read a multi-band `file` of more than 8 bits per band, of which Pillow's `image` keeps only the top 8.

    Returns None for any other file.
    """
    if image.format not in ("PNG", "JPEG2000", "PPM") or len(image.getbands()) == 1:
        return None
    if image.format == "PNG":
        file.seek(_PNG_BIT_DEPTH_OFFSET)
        bit_depth = file.read(1)[0]
        if bit_depth != 16:
            return None
    import imagecodecs

    file.seek(0)
    content = file.read()
    if image.format == "PNG":
        return np.atleast_3d(imagecodecs.png_decode(content))
    if image.format == "JPEG2000":
        samples = imagecodecs.jpeg2k_decode(content)
        return samples if samples.itemsize > 1 else None
    header = _PPM_HEADER_PATTERN.match(content)
    if header is None or int(header[1]) <= 255:
        return None
    samples = np.frombuffer(content, ">u2", count=3 * image.width * image.height, offset=header.end())
    return samples.reshape(image.height, image.width, 3).astype(np.uint16)


def _read_scientific_tiff(file: BinaryIO) -> DecodedImage | None:
    """Read a multi-band or high-bit-depth TIFF `file` with tifffile, or return None if Pillow should read it."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series = _find_main_series(tiff)
        samples = _read_tiff_samples(tiff, series)
        if samples is None:
            return None
        page = series.keyframe
        no_data_mask = None
        if _GDAL_NO_DATA_TAG in page.tags and samples.dtype != np.uint8:
            no_data_mask = samples == page.nodata
            samples = _fill_no_data(samples, no_data_mask)
        may_have_alpha = samples.shape[2] in (2, 4) and any(page.extrasamples)
        image = _build_from_samples(samples, may_have_alpha)
        return replace(
            image,
            icc_profile=page.iccprofile,
            orientation=int(page.tags.valueof(_ORIENTATION_TAG, _UPRIGHT_ORIENTATION)),
            no_data_mask=None if no_data_mask is None else no_data_mask[..., : image.band_count],
        )


def _find_main_series(tiff: Any) -> Any:
    """Find the first series in `tiff` that is not marked as a thumbnail, or else its first series."""
    return next((series for series in tiff.series if not series.keyframe.is_reduced), tiff.series[0])


def _read_tiff_samples(tiff: Any, series: Any) -> np.ndarray | None:
    """Read the samples of `series`, with the displayed bands first, or return None if Pillow should read the file."""
    page = series.keyframe
    axes = series.axes
    # tifffile saves a plain array of shape (height, width, band_count) with one page for each pixel row.
    has_page_per_row = (
        series.kind == "shaped" and axes == "QYX" and series.shape[2] <= _MAX_BAND_COUNT < min(series.shape[:2])
    )
    has_page_per_channel = "C" in axes and page.samplesperpixel == 1
    is_multi_page = has_page_per_row or has_page_per_channel
    if _should_use_pillow(page, is_multi_page=is_multi_page, is_first_series=series is tiff.series[0]):
        return None

    if has_page_per_row:
        axes = _IMAGE_AXES
    elif has_page_per_channel:
        axes = axes.replace("C", "S")
    else:
        axes = page.axes
    source = series if is_multi_page else page
    if max(page.imagewidth * page.imagelength, source.size / 4) > MAX_PIXELS:
        raise Image.DecompressionBombError
    samples = _select_image_axes(source.asarray(), axes)
    if samples.dtype.kind not in "fiu":
        raise ValueError(f"its values are {samples.dtype}")
    if page.photometric == _PHOTOMETRIC_WHITE_IS_ZERO and samples.dtype.kind == "u":
        samples = 2**page.bitspersample - 1 - samples
    band_order = _parse_band_order(tiff.gdal_metadata or "", band_count=samples.shape[2])
    return samples[..., band_order]


def _should_use_pillow(page: Any, is_multi_page: bool, is_first_series: bool) -> bool:
    """Return whether a TIFF `page` is neither gray nor RGB, or is a plain 8-bit image that Pillow can decompress."""
    is_ycbcr_jpeg = page.photometric == _PHOTOMETRIC_YCBCR and page.compression == _JPEG_COMPRESSION
    is_rgb = page.photometric == _PHOTOMETRIC_RGB or is_ycbcr_jpeg
    is_grayscale = page.photometric in (_PHOTOMETRIC_WHITE_IS_ZERO, _PHOTOMETRIC_BLACK_IS_ZERO)
    if not (is_rgb or is_grayscale):
        return True
    color_band_count = 3 if is_rgb else 1
    is_plain_8_bit = page.bitspersample <= 8 and page.samplesperpixel <= color_band_count and not is_multi_page
    return is_plain_8_bit and page.compression in _PILLOW_COMPRESSIONS and is_first_series


def _select_image_axes(array: np.ndarray, axes: str) -> np.ndarray:
    """Reduce `array`, whose `axes` are in tifffile's codes, to shape (height, width, band_count).

    Of every other axis, such as depth or time, the first index is taken.
    """
    index = tuple(slice(None) if axis in _IMAGE_AXES else 0 for axis in axes)
    remaining_axes = [axis for axis in axes if axis in _IMAGE_AXES]
    axis_order = [remaining_axes.index(axis) for axis in _IMAGE_AXES if axis in remaining_axes]
    return np.atleast_3d(array[index].transpose(axis_order))


def _parse_band_order(gdal_metadata: str, band_count: int) -> list[int]:
    """List the band indices with red, green and blue first, if `gdal_metadata` names all three.

    A satellite image's first three bands are seldom those.
    """
    named_bands = _GDAL_BAND_PATTERN.findall(gdal_metadata)
    indices_by_name = {name.lower(): int(index) for index, name in named_bands if int(index) < band_count}
    has_rgb_bands = len(indices_by_name) == len(_RGB_BAND_NAMES)
    rgb_indices = [indices_by_name[name] for name in _RGB_BAND_NAMES] if has_rgb_bands else []
    return rgb_indices + [index for index in range(band_count) if index not in rgb_indices]


def _fill_no_data(samples: np.ndarray, no_data_mask: np.ndarray) -> np.ndarray:
    """Replace the masked `samples` with the minimum of the others, so that they do not affect the intensity range."""
    if no_data_mask.all():
        return np.zeros_like(samples)
    return np.where(no_data_mask, np.nanmin(samples[~no_data_mask]), samples)


def _build_from_pillow(image: Image.Image) -> DecodedImage:
    """Separate a Pillow `image` into its color, alpha and metadata."""
    if image.mode.startswith("I") or image.mode == "F":
        samples = np.atleast_3d(np.asarray(image))
        return _build_from_samples(samples, may_have_alpha=False, metadata_source=image)
    if image.has_transparency_data:
        alpha_mode = "LA" if image.mode in ("L", "LA") else "RGBA"
        samples = np.asarray(image.convert(alpha_mode))
        return _build_from_samples(samples, may_have_alpha=True, metadata_source=image, allows_smooth_alpha=True)
    color_image = image.convert("RGB") if image.mode == "P" else image
    icc_profile, orientation = _read_metadata(image)
    return DecodedImage(color_image, icc_profile=icc_profile, orientation=orientation)


def _build_from_samples(
    samples: np.ndarray,
    may_have_alpha: bool,
    metadata_source: Image.Image | None = None,
    allows_smooth_alpha: bool = False,
) -> DecodedImage:
    """Separate `samples` into color and alpha.

    The first three bands are the color. Two bands are red and green, unless the second is alpha.

    Args:
        samples: The image's bands.
        may_have_alpha: Whether the last band is stored as alpha, which it may or may not represent.
        metadata_source: The image that supplies the color profile and the orientation.
        allows_smooth_alpha: Whether the format is one for display, in which alpha may be a smooth gradient.
    """
    band_count = samples.shape[2]
    color_bands = samples[..., :3] if band_count >= 3 else samples[..., :1]
    alpha = _extract_alpha(samples[..., -1:], color_bands, allows_smooth_alpha) if may_have_alpha else None
    if band_count == 2 and alpha is None:
        color_bands = samples
    icc_profile, orientation = _read_metadata(metadata_source)
    return DecodedImage(
        _convert_to_pillow(color_bands) if color_bands.dtype == np.uint8 else color_bands,
        alpha=alpha,
        icc_profile=icc_profile,
        orientation=orientation,
        band_count=color_bands.shape[2],
    )


def _extract_alpha(band: np.ndarray, color_bands: np.ndarray, allows_smooth_alpha: bool) -> Image.Image | None:
    """Convert `band`, of shape (height, width, 1), to an 8-bit alpha mask, or return None if it is a measurement.

    A measurement such as near infrared is often stored as the alpha band. `band` is true alpha if it is mostly binary,
    if `color_bands` are constant, or, with `allows_smooth_alpha`, if it is smooth and not all zero.
    """
    band_maximum = band.max()
    standard_maxima = (1, 255, 4095, 65535) if band.dtype.kind == "f" else (255, 4095, 65535)
    standard_maximum = next((maximum for maximum in standard_maxima if band_maximum == maximum), None)
    if standard_maximum is not None:
        opaque_value = standard_maximum
    elif band.dtype in (np.uint8, np.uint16):
        opaque_value = np.iinfo(band.dtype).max
    else:
        opaque_value = max(1, band_maximum)
    alpha = PixelRange(0, opaque_value).scale(band)

    is_mostly_binary = standard_maximum is not None and ((band == 0) | (band == opaque_value)).mean() >= 0.5
    has_constant_color = (color_bands == color_bands[0, 0]).all()
    if is_mostly_binary or has_constant_color or (allows_smooth_alpha and _is_smooth(alpha) and alpha.any()):
        return _convert_to_pillow(alpha)
    return None


def _is_smooth(alpha: np.ndarray) -> bool:
    """Return whether the median absolute second difference of the uint8 `alpha` is at most 1 along both image axes."""
    for axis in (0, 1):
        if alpha.shape[axis] > 2:
            second_differences = np.diff(alpha.astype(int), n=2, axis=axis)
            if np.median(np.abs(second_differences)) > 1:
                return False
    return True


def _convert_to_pillow(samples: np.ndarray) -> Image.Image:
    """Convert uint8 `samples` with 1 to 3 bands to a Pillow image. Two bands become red and green."""
    if samples.shape[2] == 1:
        return Image.fromarray(samples[..., 0])
    if samples.shape[2] == 2:
        samples = np.pad(samples, ((0, 0), (0, 0), (0, 1)))
    return Image.fromarray(samples)


def _read_metadata(image: Image.Image | None) -> tuple[bytes | None, int]:
    """Read the ICC profile and the EXIF orientation of `image`. The defaults are no profile, and upright."""
    if image is None:
        return None, _UPRIGHT_ORIENTATION
    icc_profile = image.info.get("icc_profile")
    try:
        orientation = int(image.getexif().get(_ORIENTATION_TAG, _UPRIGHT_ORIENTATION))
    except Exception:  # corrupt EXIF raises errors of many types, and the pixels are still valid
        orientation = _UPRIGHT_ORIENTATION
    return icc_profile, orientation


@functools.lru_cache(maxsize=16)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Build the transform from `icc_profile` to sRGB, for images of the Pillow `mode`.

    Returns None if the profile is already sRGB, or if it is corrupt or for another mode, which viewers ignore too.
    """
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        description = source_profile.profile.profile_description or ""
        if description.startswith("sRGB IEC61966"):
            return None
        srgb_profile = ImageCms.createProfile("sRGB")
        # NOCACHE makes the transform safe to share between threads.
        return ImageCms.buildTransform(source_profile, srgb_profile, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except ImageCms.PyCMSError, OSError:
        return None
