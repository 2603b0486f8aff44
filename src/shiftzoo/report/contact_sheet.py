"""The contact sheet of `inspect`: sample images of each domain and class, decoded and resized as for a model."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin, UnidentifiedImageError

from shiftzoo.data import Dataset
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.images.decoding import decode_image
from shiftzoo.runtime.files import write_atomically
from shiftzoo.runtime.progress import escape_unprintable

# The PNG metadata entry that marks a file as safe to overwrite.
_SOFTWARE_KEY = "Software"
_SOFTWARE_NAME = "shiftzoo"

# In pixels.
_TILE_SIZE = 96
_TILE_GAP = 4
_TILE_STRIDE = _TILE_SIZE + _TILE_GAP
_CAPTION_WIDTH = 220
_FONT_SIZE = 14

_MAX_CAPTION_LINE_LENGTH = 24
_COLUMN_COUNT = 8
_MAX_ROW_COUNT = 40


def is_contact_sheet(path: Path) -> bool:
    """Return whether `write_contact_sheet` wrote the file at `path`."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get(_SOFTWARE_KEY) == _SOFTWARE_NAME
    except UnidentifiedImageError:
        return False


def write_contact_sheet(data: Dataset, framing: ImageInputConfig, path: Path) -> None:
    """Write a PNG with one row of randomly sampled images for each (domain, class) pair."""
    pairs = _select_domain_class_pairs(data)
    width = _CAPTION_WIDTH + _COLUMN_COUNT * _TILE_STRIDE
    height = len(pairs) * _TILE_STRIDE + _TILE_GAP
    sheet = Image.new("RGB", (width, height), "gainsboro")
    font = _load_font()
    preprocessing = Preprocessing((_TILE_SIZE, _TILE_SIZE), _TILE_SIZE, "bicubic", (), ()).with_framing(framing)
    rng = np.random.default_rng(0)

    for row_index, (domain, label) in enumerate(pairs):
        row_ids = data.row_ids[(data.domains == domain) & (data.labels == label)]
        top = _TILE_GAP + row_index * _TILE_STRIDE
        caption_lines = [data.domain_names[domain], data.classes[label], f"rows: {len(row_ids):,}"]
        caption = "\n".join(escape_unprintable(line)[:_MAX_CAPTION_LINE_LENGTH] for line in caption_lines)
        ImageDraw.Draw(sheet).text((2 * _TILE_GAP, top + 4 * _TILE_GAP), caption, fill="black", font=font)
        sampled_row_ids = rng.permutation(row_ids)[:_COLUMN_COUNT].tolist()
        for column_index, row_id in enumerate(sampled_row_ids):
            image = decode_image(data.inputs.items[row_id], _TILE_SIZE, framing.pixel_range)
            tile = Image.fromarray(preprocessing.resize_and_crop(image))
            sheet.paste(tile, (_CAPTION_WIDTH + column_index * _TILE_STRIDE, top))

    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(_SOFTWARE_KEY, _SOFTWARE_NAME)
    with write_atomically(path) as temporary_path:
        sheet.save(temporary_path, "PNG", pnginfo=metadata)


def _select_domain_class_pairs(data: Dataset) -> np.ndarray:
    """Select up to `_MAX_ROW_COUNT` evenly spaced (domain, class) pairs that have rows. The shape is (count, 2)."""
    pairs = np.argwhere(data.count_by_domain_and_class())
    indices = np.linspace(0, len(pairs) - 1, _MAX_ROW_COUNT).round().astype(int)
    return pairs[np.unique(indices)]


def _load_font() -> ImageFont.FreeTypeFont:
    """Load the font that ships with matplotlib, which covers more scripts than Pillow's default."""
    import matplotlib  # slow to import

    font_path = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(font_path, _FONT_SIZE)
