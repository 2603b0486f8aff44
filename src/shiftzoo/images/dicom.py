"""Decoding of a DICOM file's first frame, with the file's rescale, window and polarity applied.

Throughout, `header` is the file's pydicom data set without its pixel data. Section numbers refer to part 3 of the
DICOM standard.
"""

import os
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from scipy.special import expit

from shiftzoo.images.intensity import PixelRange
from shiftzoo.runtime.errors import import_extra
from shiftzoo.runtime.limits import MAX_PIXELS

_PREAMBLE_BYTES = 128
_SIGNATURE = b"DICM"
# A file with no preamble starts with an element of group 2 (file meta information) or group 8 (identification).
_LEADING_GROUPS = (b"\x02\x00", b"\x08\x00")
_STANDARD_UID_ROOT = b"1.2.840.10008"
_PALETTE_CHANNELS = ("Red", "Green", "Blue")


class NoImageError(ValueError):
    """A valid DICOM file contains something other than an image, such as a report."""


def is_dicom(file: BinaryIO) -> bool:
    """Return whether `file`, positioned at its start, is DICOM with or without a preamble, and rewind it."""
    prefix = file.read(_PREAMBLE_BYTES + len(_SIGNATURE))
    file.seek(0)
    if prefix[_PREAMBLE_BYTES:] == _SIGNATURE:
        return True
    # Without a preamble, the first element's number is below 256, and a UID that the standard defines soon follows.
    starts_with_element = prefix.startswith(_LEADING_GROUPS) and prefix[3:4] == b"\0"
    if not starts_with_element:
        return False
    has_standard_uid = _STANDARD_UID_ROOT in file.read(1024)
    file.seek(0)
    return has_standard_uid


def is_dicom_image(path: Path) -> bool:
    """Return whether `path` is a readable DICOM file, by content: scanners' file names have no usable suffix."""
    if not os.access(path, os.R_OK) or not path.is_file():
        return False
    with path.open("rb") as file:
        return is_dicom(file)


def read_dicom(file: BinaryIO) -> tuple[np.ndarray, np.ndarray | None]:
    """Read the first frame of `file`.

    Returns:
        The values, of shape (height, width, 1 or 3), with higher values brighter; and the same frame as uint8 after
        the file's window, or None if it has no window.
    """
    pydicom = _import_pydicom()
    try:
        header = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        _validate_header(header)
        file.seek(0)
        stored_values = _decode_first_frame(file, header)
        _merge_functional_groups(header)
        return _apply_display_transforms(stored_values, header)
    except (AttributeError, TypeError, KeyError, StopIteration, pydicom.errors.BytesLengthException) as error:
        raise ValueError(f"damaged DICOM ({error})") from error


def _import_pydicom() -> ModuleType:
    """Import the optional dependency pydicom."""
    return import_extra("pydicom", extra="dicom")


def _validate_header(header: Any) -> None:
    """Raise an error if the file contains no image, exceeds `MAX_PIXELS`, or is a tiled whole-slide image."""
    if "Rows" not in header:
        sop_class = header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID
        if "Storage" in sop_class.name and "Image" not in sop_class.name:
            raise NoImageError(f"DICOM with no image ({sop_class.name})")
    if header.Rows * header.Columns > MAX_PIXELS:
        raise Image.DecompressionBombError
    total_height = header.get("TotalPixelMatrixRows", 0)
    total_width = header.get("TotalPixelMatrixColumns", 0)
    if total_height > header.Rows or total_width > header.Columns:
        raise ValueError("a whole slide; cut it into tiles, and give each tile its slide as `unit`")


def _decode_first_frame(file: BinaryIO, header: Any) -> np.ndarray:
    """Decode the first frame's stored values, to shape (height, width), or (height, width, 3) for RGB."""
    pydicom = _import_pydicom()
    transfer_syntax = header.file_meta.get("TransferSyntaxUID")
    is_jpeg = transfer_syntax in (
        *pydicom.uid.JPEGTransferSyntaxes,
        *pydicom.uid.JPEGLSTransferSyntaxes,
        *pydicom.uid.JPEG2000TransferSyntaxes,
    )
    if transfer_syntax and header.preamble and not (is_jpeg or transfer_syntax.is_deflated):
        return pydicom.pixels.pixel_array(file, index=0)  # this reads no other frame from disk
    dataset = pydicom.dcmread(file, force=True)
    if is_jpeg:
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        encoded_frame = pydicom.encaps.get_frame(dataset.PixelData, 0, number_of_frames=frame_count)
        return _convert_jpeg_samples(_decode_jpeg(encoded_frame, header), header)
    dataset.file_meta.TransferSyntaxUID = transfer_syntax or pydicom.uid.ImplicitVRLittleEndian
    return pydicom.pixels.pixel_array(dataset, index=0)


def _decode_jpeg(encoded_frame: bytes, header: Any) -> np.ndarray:
    """Decode a JPEG, JPEG-LS or JPEG 2000 frame, with any channels last."""
    import imagecodecs

    pydicom = _import_pydicom()
    transfer_syntax = header.file_meta.TransferSyntaxUID
    if transfer_syntax in pydicom.uid.JPEG2000TransferSyntaxes:
        return imagecodecs.jpeg2k_decode(encoded_frame)
    has_end_marker = encoded_frame.rstrip(b"\0\xff").endswith(b"\xd9")
    if not has_end_marker:  # libjpeg would silently fill in the missing blocks
        raise ValueError("its JPEG data is truncated")
    if transfer_syntax in pydicom.uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(encoded_frame)
        is_channels_last = samples.shape[:2] == (header.Rows, header.Columns)
        return samples if is_channels_last else np.moveaxis(samples, 0, -1)
    # The header, and not the JPEG stream, says whether the samples are RGB or YCbCr. Passing the same input and output
    # color space stops the decoder from converting them.
    is_lossless = transfer_syntax not in (pydicom.uid.JPEGBaseline8Bit, pydicom.uid.JPEGExtended12Bit)
    color_space = None
    if header.SamplesPerPixel != 1:
        color_space = "RGB" if is_lossless else "YCbCr"
    return imagecodecs.jpeg8_decode(encoded_frame, colorspace=color_space, outcolorspace=color_space)


def _convert_jpeg_samples(samples: np.ndarray, header: Any) -> np.ndarray:
    """Convert decoded JPEG `samples` from YCbCr to RGB, or from unsigned to signed, as `header` requires."""
    if samples.shape[:2] != (header.Rows, header.Columns):
        raise ValueError(f"its JPEG data is {samples.shape[1]} × {samples.shape[0]}, unlike its header")
    if header.PhotometricInterpretation.startswith("YBR_FULL"):
        return _import_pydicom().pixels.convert_color_space(samples, "YBR_FULL", "RGB")
    if header.get("PixelRepresentation") and samples.dtype.kind == "u":
        # JPEG has no signed samples, so these are two's complement bit patterns.
        sign_bit = 2 ** (header.BitsStored - 1)
        return (samples.astype(np.int32) + sign_bit) % (2 * sign_bit) - sign_bit
    return samples


def _merge_functional_groups(header: Any) -> None:
    """Copy the first frame's rescale and window from a multi-frame file's functional groups to the top of `header`."""
    for groups_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        groups = header.get(groups_keyword, [])
        if len(groups) == 0:
            continue
        for transform_keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
            transforms = groups[0].get(transform_keyword, [])
            if len(transforms) > 0:
                header.update(transforms[0])


def _apply_display_transforms(stored_values: np.ndarray, header: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Convert a frame's `stored_values` to the two arrays that `read_dicom` returns."""
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return _apply_palette(stored_values, header), None
    if stored_values.ndim == 3:  # RGB
        return stored_values, None
    is_inverted = header.PhotometricInterpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    stored_values = _fill_padding(stored_values, header, is_inverted)
    values = _apply_modality_transform(stored_values[..., None], header)
    windowed_values = _apply_window(values, header)
    if is_inverted:
        value_range = _apply_modality_transform(_compute_stored_range(stored_values, header), header)
        values = value_range.sum() - values
        if windowed_values is not None:
            windowed_values = 255 - windowed_values
    return _convert_to_compact_dtype(values, stored_values.dtype), windowed_values


def _fill_padding(stored_values: np.ndarray, header: Any, is_inverted: bool) -> np.ndarray:
    """Replace padding pixels with the stored value that is displayed darkest."""
    is_padding = stored_values == header.get("PixelPaddingValue")
    if not is_padding.any() or is_padding.all():
        return stored_values
    valid_values = stored_values[~is_padding]
    darkest_value = valid_values.max() if is_inverted else valid_values.min()
    return np.where(is_padding, darkest_value, stored_values)


def _compute_stored_range(stored_values: np.ndarray, header: Any) -> np.ndarray:
    """Compute [minimum, maximum] of the frame's bit depth, or of `stored_values` if they are floating-point."""
    if "BitsStored" not in header:  # floating-point pixel data has no bit depth
        return np.array([stored_values.min(), stored_values.max()])
    unsigned_range = np.array([0, 2**header.BitsStored - 1])
    signed_offset = 2 ** (header.BitsStored - 1) * header.PixelRepresentation
    return unsigned_range - signed_offset


def _convert_to_compact_dtype(values: np.ndarray, stored_dtype: np.dtype) -> np.ndarray:
    """Cast `values` to uint8 or int32 if they were stored as such integers and that is lossless, or else to float32."""
    if stored_dtype.kind == "f":
        return values.astype(np.float32)
    integers = values.astype(np.int32)
    if not (values == integers).all():
        return values.astype(np.float32)
    if stored_dtype == np.uint8 and (integers == integers.astype(np.uint8)).all():
        return integers.astype(np.uint8)
    return integers


def _apply_modality_transform(stored_values: np.ndarray, header: Any) -> np.ndarray:
    """Convert `stored_values` to physical units with the first lookup table or the rescale (section C.11.1)."""
    if tables := header.get("ModalityLUTSequence"):
        entries, _ = _apply_lookup_table(stored_values, tables[0].LUTDescriptor, tables[0].LUTData, header)
        return entries.astype(float)
    slope = float(header.get("RescaleSlope") or 1)
    intercept = float(header.get("RescaleIntercept") or 0)
    return stored_values * slope + intercept


def _apply_window(values: np.ndarray, header: Any) -> np.ndarray | None:
    """Convert `values` to uint8 with the first lookup table or window (section C.11.2), or return None if none."""
    if tables := header.get("VOILUTSequence"):
        entries, max_entry = _apply_lookup_table(values, tables[0].LUTDescriptor, tables[0].LUTData, header)
        return _scale_table_entries(entries, max_entry)
    if header.get("WindowCenter") is None or not header.get("WindowWidth"):
        return None
    center = float(np.ravel(header.WindowCenter)[0])
    width = float(np.ravel(header.WindowWidth)[0])
    window_function = header.get("VOILUTFunction") or "LINEAR"
    if window_function == "SIGMOID":
        return PixelRange(0, 1).scale(expit(4 * (values - center) / width))
    low = center - width / 2
    high = center + width / 2
    is_exact = window_function == "LINEAR_EXACT" or width <= 1
    if not is_exact:  # the function LINEAR spans `width` − 1
        high -= 1
    return PixelRange(low, high).scale(values)


def _apply_palette(indices: np.ndarray, header: Any) -> np.ndarray:
    """Convert palette `indices`, of shape (height, width), to uint8 RGB."""
    is_segmented = "RedPaletteColorLookupTableData" not in header
    if is_segmented:
        colors = _import_pydicom().pixels.apply_color_lut(indices, header)[..., :3]
        return _scale_table_entries(colors, int(colors.max()))
    descriptor = header.RedPaletteColorLookupTableDescriptor
    channels = []
    max_entries = []
    for channel_name in _PALETTE_CHANNELS:
        table = header[f"{channel_name}PaletteColorLookupTableData"].value
        channel, max_entry = _apply_lookup_table(indices, descriptor, table, header)
        channels.append(channel)
        max_entries.append(max_entry)
    return _scale_table_entries(np.dstack(channels), max(max_entries))


def _apply_lookup_table(values: np.ndarray, descriptor: Any, table: Any, header: Any) -> tuple[np.ndarray, int]:
    """Look up `values` in `table`, whose `descriptor` starts with its entry count and the first value that it maps.

    Returns:
        The entries, in the shape of `values`, and the table's largest entry.
    """
    entry_count = descriptor[0] % 2**16 or 2**16  # the count may have been parsed as signed, and 0 means 2**16
    first_mapped_value = descriptor[1]
    if isinstance(table, bytes):
        is_big_endian = header.original_encoding[1] is False
        word_dtype = ">u2" if is_big_endian else "<u2"
        has_byte_entries = len(table) < 2 * entry_count
        table = np.frombuffer(table, "u1" if has_byte_entries else word_dtype)
    entries = np.atleast_1d(np.asarray(table))[:entry_count]
    offsets = values.astype(float).round() - first_mapped_value
    indices = offsets.clip(0, len(entries) - 1).astype(np.intp)
    return entries[indices], int(entries.max())


def _scale_table_entries(entries: np.ndarray, max_entry: int) -> np.ndarray:
    """Scale `entries` to uint8 by the bit length of `max_entry`, since a table's declared bit depth is often wrong."""
    bit_depth = max(max_entry.bit_length(), 8)
    return PixelRange(0, 2**bit_depth - 1).scale(entries)
