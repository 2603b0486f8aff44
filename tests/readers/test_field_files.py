"""Each file format decodes to the same pixels, and so gives the same predictions, as a PNG of the same image."""

import io
import shutil
import sys

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from helpers import STORED_DIRECTORY, get_cli_error, make_textured_image, normalize_whitespace, run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.uid import RLELossless, SecondaryCaptureImageStorage, generate_uid

import shiftzoo
from shiftzoo.images.decoding import UnreadableError, decode_image
from shiftzoo.images.intensity import PixelRange


def write_dicom(path, stored_values, photometric="MONOCHROME2", bit_depth=None, is_compressed=False, **tags):
    """Write a DICOM file with `stored_values` as its pixel data, and return its path."""
    file = pydicom.Dataset()
    file.SOPClassUID = SecondaryCaptureImageStorage
    file.set_pixel_data(stored_values, photometric, bit_depth or 8 * stored_values.itemsize)
    file.update(tags)
    if is_compressed:
        file.compress(RLELossless)
    file.SOPInstanceUID = generate_uid()
    file.save_as(path, enforce_file_format=True)
    return path


def make_sequence(**tags):
    """Return a DICOM sequence with a single item that has `tags`."""
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def decode_gray(path, pixel_range=None):
    """Decode a grayscale image to integers of shape (height, width)."""
    return np.asarray(decode_image(path, None, pixel_range))[..., 0].astype(int)


STORED_VALUES = np.arange(0, 4096, 16, np.uint16).reshape(16, 16)
HOUNSFIELD_TAGS = {"RescaleSlope": 1, "RescaleIntercept": -1024}


@given(st.sampled_from([0.5, 1, 2]), st.integers(-500, 500), st.integers(2, 3000), st.booleans(), st.booleans())
def test_dicom_rescale_window_and_polarity_follow_the_standard(
    tmp_path, slope, center, width, is_inverted, is_multiframe
):
    rescale = {"RescaleSlope": slope, "RescaleIntercept": -1024}
    window = {"WindowCenter": [center, 0], "WindowWidth": [width, 9]}
    groups = make_sequence(
        PixelValueTransformationSequence=make_sequence(**rescale), FrameVOILUTSequence=make_sequence(**window)
    )
    stored_values = np.stack([STORED_VALUES, 0 * STORED_VALUES]) if is_multiframe else STORED_VALUES
    tags = {"SharedFunctionalGroupsSequence": groups} if is_multiframe else rescale | window
    photometric = "MONOCHROME1" if is_inverted else "MONOCHROME2"
    path = write_dicom(tmp_path / "scan.dcm", stored_values, photometric, 12, **tags)
    rescaled = slope * STORED_VALUES.astype(float) - 1024
    windowed = np.clip((rescaled - (center - 0.5)) / (width - 1) + 0.5, 0, 1)
    expected = 1 - windowed if is_inverted else windowed
    np.testing.assert_allclose(decode_gray(path), 255 * expected, atol=0.51)


def test_dicom_lookup_table_palette_and_padding_are_applied(tmp_path):
    curve = (4095 * np.linspace(0, 1, 4096) ** 2).astype("<u2")
    table = make_sequence(LUTDescriptor=[4096, 0, 12])
    table[0].add_new("LUTData", "OW", curve.tobytes())
    path = write_dicom(tmp_path / "a.dcm", STORED_VALUES, bit_depth=12, VOILUTSequence=table)
    np.testing.assert_allclose(decode_gray(path), 255 * (STORED_VALUES / 4095) ** 2, atol=0.6)

    indices = (STORED_VALUES // 16).astype(np.uint8)
    ramp = 257 * np.arange(256, dtype="<u2")
    palette = {}
    for channel, entries in {"Red": ramp[::-1], "Green": ramp, "Blue": 0 * ramp}.items():
        palette[f"{channel}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        palette[f"{channel}PaletteColorLookupTableData"] = entries.tobytes()
    decoded = decode_image(write_dicom(tmp_path / "b.dcm", indices, "PALETTE COLOR", **palette))
    assert np.array_equal(decoded, np.dstack([255 - indices, indices, 0 * indices]))

    padded = np.where(STORED_VALUES == 0, -2000, STORED_VALUES.astype(np.int16))
    path = write_dicom(tmp_path / "c.dcm", padded, PixelPaddingValue=-2000)
    assert decode_gray(path)[0, :2].tolist() == [1, 1]


def test_only_an_explicit_pixel_range_overrides_the_dicom_window(tmp_path):
    unwindowed_path = write_dicom(tmp_path / "unwindowed.dcm", STORED_VALUES, **HOUNSFIELD_TAGS)
    windowed_path = write_dicom(
        tmp_path / "windowed.dcm", STORED_VALUES, **HOUNSFIELD_TAGS, WindowCenter=-600, WindowWidth=1500
    )
    soft_tissue = 255 * np.clip((STORED_VALUES - 1024.0 + 160) / 400, 0, 1)
    np.testing.assert_allclose(
        decode_gray(unwindowed_path, PixelRange(-160, 240, is_users=True)), soft_tissue, atol=0.51
    )
    np.testing.assert_allclose(decode_gray(windowed_path, PixelRange(-160, 240, is_users=True)), soft_tissue, atol=0.51)
    assert np.array_equal(decode_gray(windowed_path, PixelRange(-160, 240)), decode_gray(windowed_path))
    inverted_path = write_dicom(tmp_path / "inverted.dcm", 4095 - STORED_VALUES, "MONOCHROME1", 12)
    np.testing.assert_allclose(decode_gray(inverted_path), STORED_VALUES / 4095 * 255, atol=0.51)


def make_gdal_tags(*names):
    """Return the TIFF tag in which GDAL stores the color interpretation of each band."""
    items = (
        f'<Item name="COLORINTERP" sample="{index}" role="colorinterp">{name}</Item>'
        for index, name in enumerate(names)
    )
    return [(42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>", True)]


def add_bands(pixels):
    """Append two bands to RGB `pixels`."""
    return np.dstack([pixels, 255 - pixels[..., :2]])


def write_rotated_heic(path, pixels):
    """Write a lossless HEIC file whose EXIF orientation undoes a rotation of `pixels`."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path, exif=exif.tobytes(), quality=-1, chroma=444, matrix_coefficients=0)


GRAYSCALE_TIFF = {"photometric": "minisblack"}
WRITER_BY_FILE_NAME = {
    "phone.HEIC": write_rotated_heic,
    "color.dcm": lambda path, pixels: write_dicom(path, pixels, "RGB"),
    "1.2.840.77": lambda path, pixels: write_dicom(path, pixels, "RGB", is_compressed=True),
    "bands.tif": lambda path, pixels: tifffile.imwrite(
        path, add_bands(pixels), **GRAYSCALE_TIFF, planarconfig="contig"
    ),
    "array.tif": lambda path, pixels: tifffile.imwrite(path, add_bands(pixels)),
    "planes.tif": lambda path, pixels: tifffile.imwrite(
        path, 257 * add_bands(pixels).transpose(2, 0, 1).astype(np.uint16), **GRAYSCALE_TIFF, planarconfig="separate"
    ),
    "channels.ome.tif": lambda path, pixels: tifffile.imwrite(
        path, np.stack([pixels, 0 * pixels]).transpose(0, 3, 1, 2), **GRAYSCALE_TIFF, metadata={"axes": "ZCYX"}
    ),
    "imagej.tif": lambda path, pixels: tifffile.imwrite(
        path, add_bands(pixels).transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}
    ),
    "satellite.tif": lambda path, pixels: tifffile.imwrite(
        path,
        add_bands(pixels)[..., ::-1],
        **GRAYSCALE_TIFF,
        planarconfig="contig",
        extratags=make_gdal_tags("Undefined", "Undefined", "Blue", "Green", "Red"),
    ),
}


@pytest.mark.parametrize("name", WRITER_BY_FILE_NAME)
def test_each_format_matches_png_pixels_and_probabilities(name, run, tmp_path, rng):
    image = make_textured_image(rng)
    image.save(tmp_path / "0.png")
    WRITER_BY_FILE_NAME[name](tmp_path / name, np.asarray(image))
    assert np.array_equal(decode_image(tmp_path / name), image)
    np.testing.assert_allclose(*shiftzoo.load(run).predict_proba(tmp_path), atol=1e-5)


@pytest.fixture
def scan_directories(images, tmp_path):
    """Return a DICOM directory and a PNG directory of the same images.

    Each site's DICOM files have a different scale and polarity, and no suffix, as scanners write them.
    """
    dicom_directory = shutil.copytree(images, tmp_path / "dicom")
    for path in dicom_directory.glob("*/*/*.png"):
        levels = np.asarray(Image.open(path))[..., 0].astype(np.uint16)
        site_index = "abc".index(path.parts[-3])
        Image.fromarray(levels.astype(np.uint8)).save(path)
        is_inverted = site_index == 1
        stored_values = 255 - levels if is_inverted else levels
        photometric = "MONOCHROME1" if is_inverted else "MONOCHROME2"
        scale = 4**site_index
        window = {"WindowCenter": 127.5 * scale + 0.5, "WindowWidth": 255 * scale + 1}
        write_dicom(path.with_name(f"IM{path.stem}"), scale * stored_values, photometric, **window)
    png_directory = shutil.copytree(dicom_directory, tmp_path / "png", ignore=shutil.ignore_patterns("IM*"))
    for path in dicom_directory.glob("*/*/*.png"):
        path.unlink()
    return dicom_directory, png_directory


def test_fit_on_dicom_matches_fit_on_png(scan_directories, models):
    dicom_directory, png_directory = scan_directories
    dicom_predictor = shiftzoo.fit(dicom_directory, zoo=models["conv"], tune="off")
    png_predictor = shiftzoo.fit(png_directory, zoo=models["conv"], tune="off")
    np.testing.assert_allclose(
        dicom_predictor.predict_proba(dicom_directory), png_predictor.predict_proba(png_directory), atol=1e-4
    )


def test_missing_dicom_extra_error_names_the_install_command(scan_directories, run, monkeypatch):
    dicom_directory, png_directory = scan_directories
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert 'pip install "shiftzoo[dicom]"' in get_cli_error("profile", dicom_directory)
    (png_directory / "a/red/scan.dcm").write_bytes((dicom_directory / "a/red/IM0").read_bytes())
    predictions = run_cli("predict", run, png_directory / "a/red").parse_csv()
    assert 'pip install "shiftzoo[dicom]"' in "".join(predictions.error)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["phone.HEIC", "color.dcm", "1.2.840.77", "channels.ome.tif"]), st.floats(0, 0.95))
def test_truncated_file_decodes_or_raises_unreadable_error(tmp_path, name, kept_fraction):
    image = make_textured_image(np.random.default_rng(0))
    path = tmp_path / name
    WRITER_BY_FILE_NAME[name](path, np.asarray(image))
    content = path.read_bytes()
    try:
        decoded = decode_image(content[: int(kept_fraction * len(content))])
    except UnreadableError:
        return
    assert decoded.size == image.size


RAMP = np.tile(np.linspace(0, 4095, 256).round().astype(np.uint16), (32, 1))
RAMP_LEVELS = np.tile(np.arange(256), (32, 1))


def write_encoded_dicom(path, stored_values, syntax, encode, photometric="MONOCHROME2", bit_depth=12, **tags):
    """Write a DICOM file with the transfer syntax `syntax`. `encode`, unless it is None, compresses the pixel data."""
    file = pydicom.dcmread(write_dicom(path, stored_values, photometric, bit_depth, **tags))
    file.file_meta.TransferSyntaxUID = syntax
    if encode:
        file.PixelData = encapsulate([bytes(encode(stored_values))])
        file["PixelData"].VR = "OB"
    file.save_as(path)
    return path


def encode_lossless_jpeg(values):
    """Encode 8-bit RGB or 12-bit grayscale `values`."""
    if values.ndim == 3:
        return imagecodecs.jpeg8_encode(values, lossless=True, colorspace="RGB", outcolorspace="RGB")
    return imagecodecs.jpeg8_encode(values.astype(np.uint16) % 4096, lossless=True, bitspersample=12)


ENCODER_BY_SYNTAX = {
    uid.JPEGExtended12Bit: lambda values: imagecodecs.jpeg8_encode(values, level=100, bitspersample=12),
    uid.JPEGLosslessSV1: encode_lossless_jpeg,
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(values, level=0, codecformat="j2k"),
    uid.HTJ2KLossless: lambda values: imagecodecs.htj2k_encode(values, reversible=True),
    uid.DeflatedExplicitVRLittleEndian: None,
}


@pytest.mark.parametrize("syntax", ENCODER_BY_SYNTAX, ids=lambda syntax: syntax.keyword)
def test_each_dicom_compression_is_read(syntax, tmp_path, rng):
    path = write_encoded_dicom(tmp_path / "gray.dcm", RAMP, syntax, ENCODER_BY_SYNTAX[syntax])
    np.testing.assert_allclose(decode_gray(path), RAMP_LEVELS, atol=1)
    if syntax != uid.JPEGExtended12Bit:
        pixels = np.asarray(make_textured_image(rng))
        path = write_encoded_dicom(tmp_path / "color.dcm", pixels, syntax, ENCODER_BY_SYNTAX[syntax], "RGB", 8)
        np.testing.assert_array_equal(decode_image(path), pixels)


def test_dicom_with_baseline_jpeg_or_signed_values_is_read(tmp_path, rng):
    pixels = np.asarray(make_textured_image(rng))
    jpeg = bytes(imagecodecs.jpeg8_encode(pixels, level=95))
    path = write_encoded_dicom(tmp_path / "a.dcm", pixels, uid.JPEGBaseline8Bit, lambda _: jpeg, "YBR_FULL", 8)
    np.testing.assert_allclose(np.asarray(decode_image(path), int), Image.open(io.BytesIO(jpeg)), atol=2)
    signed = RAMP.astype(np.int16) - 2048
    window = {"WindowCenter": 0, "WindowWidth": 4096}
    path = write_encoded_dicom(tmp_path / "b.dcm", signed, uid.JPEGLosslessSV1, encode_lossless_jpeg, **window)
    np.testing.assert_allclose(decode_gray(path), RAMP_LEVELS, atol=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("syntax", ENCODER_BY_SYNTAX, ids=lambda syntax: syntax.keyword)
@given(st.integers(0, 999))
def test_corrupt_dicom_decodes_or_raises_unreadable_error(syntax, tmp_path, seed):
    path = write_encoded_dicom(tmp_path / "a.dcm", RAMP, syntax, ENCODER_BY_SYNTAX[syntax])
    content = np.fromfile(path, np.uint8)
    rng = np.random.default_rng(seed)
    content[rng.integers(132, min(len(content), 900), 3)] = rng.integers(256, size=3)
    try:
        image = decode_image(content.tobytes())
    except UnreadableError:
        return
    assert image.mode == "RGB"


def make_lookup_table(descriptor, entries):
    """Return a DICOM lookup table sequence."""
    table = make_sequence(LUTDescriptor=descriptor)
    table[0].add_new("LUTData", "US", entries.tolist())
    return table


@pytest.mark.parametrize(
    "tags",
    [
        {"VOILUTSequence": make_lookup_table([4096, 0, 8], np.arange(4096) // 16)},
        {"VOILUTSequence": make_lookup_table([4096, 0, 16], np.arange(4096))},
        {"ModalityLUTSequence": make_lookup_table([4096, 0, 12], np.arange(4096))},
        {"WindowCenter": 2048, "WindowWidth": 4096, "VOILUTFunction": ""},
    ],
    ids=["8-bit table", "12 bits in 16", "12-bit modality table", "empty function"],
)
def test_nonstandard_dicom_lookup_tables_and_windows_are_read(tags, tmp_path):
    path = write_dicom(tmp_path / "a.dcm", RAMP, bit_depth=12, **tags)
    np.testing.assert_allclose(decode_gray(path), RAMP_LEVELS, atol=1)


@pytest.mark.parametrize(("byte_order", "bit_depth"), [("<", 8), (">", 16)], ids=["8 bits in 16", "big-endian"])
def test_nonstandard_dicom_palettes_are_read(byte_order, bit_depth, tmp_path):
    file = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", RAMP_LEVELS.astype(np.uint8), "PALETTE COLOR"))
    entries = (np.arange(256) << (bit_depth - 8)).astype(f"{byte_order}u2")
    for channel in ("Red", "Green", "Blue"):
        file.add_new(f"{channel}PaletteColorLookupTableDescriptor", "US", [256, 0, bit_depth])
        file.add_new(f"{channel}PaletteColorLookupTableData", "OW", entries.tobytes())
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if byte_order == "<" else uid.ExplicitVRBigEndian
    file["PixelData"].VR = "OB"
    pydicom.dcmwrite(tmp_path / "a.dcm", file, implicit_vr=False, little_endian=byte_order == "<", force_encoding=True)
    np.testing.assert_allclose(decode_gray(tmp_path / "a.dcm"), RAMP_LEVELS, atol=1)


def test_window_is_applied_to_floating_point_dicom(tmp_path):
    window = {"WindowCenter": 0.5, "WindowWidth": 1, "VOILUTFunction": "LINEAR_EXACT"}
    file = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", RAMP, **window))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    file.update({"BitsAllocated": 32, "FloatPixelData": (RAMP / 4095).astype("<f4").tobytes()})
    file.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(decode_gray(tmp_path / "a.dcm"), RAMP_LEVELS, atol=1)


def test_dicom_without_preamble_is_read_and_reports_and_whole_slides_are_skipped(scan_directories, tmp_path):
    dicom_directory, png_directory = scan_directories
    for path in dicom_directory.glob("a/*/*"):
        file = pydicom.dcmread(path)
        file.preamble = None
        file.file_meta = pydicom.FileMetaDataset()
        pydicom.dcmwrite(path, file, implicit_vr=True, little_endian=True)
    assert np.array_equal(decode_image(dicom_directory / "a/red/IM0"), decode_image(png_directory / "a/red/0.png"))
    report = pydicom.Dataset()
    report.update({"SOPClassUID": uid.ComprehensiveSRStorage, "SOPInstanceUID": generate_uid()})
    for index in range(30):
        report.save_as(dicom_directory / f"b/red/report{index}.dcm", implicit_vr=True, enforce_file_format=True)
    write_dicom(dicom_directory / "b/red/slide.dcm", RAMP, TotalPixelMatrixRows=9000, TotalPixelMatrixColumns=9000)
    stdout = normalize_whitespace(run_cli("inspect", dicom_directory, "--out", tmp_path / "sheet.png").stdout)
    assert "rows: 72" in stdout
    assert "Ignored 30 DICOM files" in stdout
    assert "slide.dcm: a whole slide; cut it" in stdout


@pytest.mark.parametrize(
    ("compression", "has_thumbnail"), [("jpeg2000", False), ("lerc", False), ("zstd", False), (None, True)]
)
def test_tiff_variants_that_pillow_misreads_are_decoded(compression, has_thumbnail, tmp_path, rng):
    pixels = np.asarray(make_textured_image(rng))
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        if has_thumbnail:
            tiff.write(pixels[::8, ::8], subfiletype=1, metadata=None)
        tiff.write(pixels, tile=(32, 32), compression=compression, metadata=None)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif"), pixels)


def test_two_bands_decode_as_red_and_green_but_as_gray_for_format_2(tmp_path, rng):
    pixels = np.asarray(make_textured_image(rng))
    tifffile.imwrite(tmp_path / "a.tif", pixels[..., :2].transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif"), pixels * [1, 1, 0])
    predictor = shiftzoo.load(STORED_DIRECTORY / "2/bundle")
    np.testing.assert_array_equal(predictor.embed([tmp_path / "a.tif"]), predictor.embed([pixels[..., 0]]))


@pytest.mark.parametrize(
    ("nodata_value", "is_tagged"), [(-99999, False), (-5555, False), (-200, True), (9e9, True), (9e9, False)]
)
def test_nodata_values_do_not_affect_the_pixel_range(nodata_value, is_tagged, tmp_path, rng):
    extra_tags = [(42113, "s", 0, str(nodata_value), True)] if is_tagged else []  # GDAL_NODATA
    for index in range(40):
        values = np.asarray(make_textured_image(rng), np.float32)[..., 0] / 255
        if index % 5 == 0:
            values[:, :20] = nodata_value
        directory = tmp_path / "ab"[index % 2] / "xy"[index // 20]
        directory.mkdir(parents=True, exist_ok=True)
        tifffile.imwrite(directory / f"{index}.tif", values, extratags=extra_tags)
    if nodata_value > 0 and not is_tagged:
        with pytest.raises(shiftzoo.ShiftzooError, match=r"flat|nearly black"):
            shiftzoo.inspect(tmp_path)
        return
    pixel_range = shiftzoo.inspect(tmp_path).framing.pixel_range
    assert pixel_range.black == 0
    assert pixel_range.white == 1
    assert not decode_gray(tmp_path / "a/x/0.tif", pixel_range)[:, :20].any()


def test_16_bit_png_alpha_is_composited_on_white():
    distances = np.abs(np.mgrid[:32, :32] - 15.5).max(0)
    alpha = ((15.5 - distances) / 15 * 65535).round().astype(np.uint16)
    foreground = np.tile(np.linspace(0, 65535, 32).astype(np.uint16), (32, 1))
    png = bytes(imagecodecs.png_encode(np.dstack([foreground, foreground, foreground, alpha])))
    np.testing.assert_allclose(decode_gray(png), (foreground * (alpha / 65535) + 65535 - alpha) / 257, atol=2)


def test_slightly_truncated_jpeg_files_are_read_and_counted(tmp_path, rng):
    for index, missing_count in enumerate([2, 20, 150] * 4 + [4000]):
        buffer = io.BytesIO()
        make_textured_image(rng, (256, 256)).save(buffer, "JPEG", quality=90)
        directory = tmp_path / "ab"[index % 2] / "xy"[index // 6 % 2]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / f"{index}.jpg").write_bytes(buffer.getvalue()[:-missing_count])
        if missing_count < 200:
            actual = np.asarray(decode_image(directory / f"{index}.jpg"))
            expected = np.asarray(Image.open(buffer))
            np.testing.assert_array_equal(actual[:230], expected[:230])
    data = shiftzoo.inspect(tmp_path).data
    assert data.notes == ["Read 12 JPEG files that lack their last bytes."]
    assert [name for name, _ in data.skipped] == ["a/x/12.jpg"]
