"""Measure how many edited copies are detected, and how many of a dataset's original images are matched with another.

Each dataset gains 70 copies with each edit, saved as JPEG.

    python benchmarks/copies.py IMAGES...
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import ImageEnhance, ImageOps

from shiftzoo.data.screening import validate_and_fingerprint
from shiftzoo.images.decoding import decode_image
from shiftzoo.readers import read_dataset
from shiftzoo.readers.listing import list_directory

COPIES_PER_EDIT = 70
JPEG_QUALITY = 85
RECOMPRESSION_EDIT = "saved again"


def crop_image(image, margin_fractions):
    """Remove the left, top, right and bottom margins, which are given as fractions of the image's size."""
    left, top, right, bottom = margin_fractions * np.tile(image.size, 2)
    return image.crop((round(left), round(top), image.width - round(right), image.height - round(bottom)))


def resize_image(image, factor):
    """Scale both dimensions by `factor`."""
    return image.resize((round(factor * image.width), round(factor * image.height)))


def brighten_image(image, factor):
    """Multiply the brightness by `factor`."""
    return ImageEnhance.Brightness(image).enhance(factor)


def apply_combined_edit(image, rng):
    """Mirror, crop, shrink and brighten the image."""
    image = ImageOps.mirror(image)
    image = crop_image(image, rng.uniform(0, 0.05, 4))
    image = resize_image(image, 0.8)
    return brighten_image(image, 1.15)


EDITS = {
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "turned": lambda image, rng: image.rotate(90 * int(rng.integers(1, 4)), expand=True),
    "resized": lambda image, rng: resize_image(image, rng.uniform(0.5, 1.3)),
    "centre crop": lambda image, rng: crop_image(image, np.full(4, rng.uniform(0.01, 0.06))),
    "any crop": lambda image, rng: crop_image(image, rng.uniform(0, 0.08, 4)),
    "brightened": lambda image, rng: brighten_image(image, rng.uniform(1.05, 1.3)),
    RECOMPRESSION_EDIT: lambda image, rng: image,
    "all at once": apply_combined_edit,
}


def make_edited_copy(path, edit_name, rng):
    """Return the JPEG bytes of an edited copy of the image at `path`."""
    image = EDITS[edit_name](decode_image(path), rng)
    quality = int(rng.integers(40, 80)) if edit_name == RECOMPRESSION_EDIT else JPEG_QUALITY
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def find_duplicate_clusters(images):
    """Return each image's cluster id. Duplicates have the same id."""
    dataset = read_dataset(images, labels=np.zeros(len(images)))
    return validate_and_fingerprint(dataset).duplicate_cluster_ids


def measure_dataset(directory, rng):
    """Return the detection rate of each edit in percent, and the number of original images that are clustered."""
    paths = list(list_directory(directory).iterate_paths())
    edit_names = np.repeat(list(EDITS), COPIES_PER_EDIT)
    source_indices = rng.choice(len(paths), len(edit_names), replace=False)

    start_time = time.perf_counter()
    original_cluster_ids = find_duplicate_clusters(paths)
    seconds = time.perf_counter() - start_time
    cluster_sizes = np.bincount(original_cluster_ids)
    clustered_count = (cluster_sizes[original_cluster_ids] > 1).sum()

    edited_copies = [
        make_edited_copy(paths[index], edit_name, rng)
        for index, edit_name in zip(source_indices, edit_names, strict=True)
    ]
    cluster_ids = find_duplicate_clusters([*paths, *edited_copies])
    is_detected = cluster_ids[len(paths) :] == cluster_ids[source_indices]
    detection_percentages = pd.Series(100.0 * is_detected)
    return {
        **detection_percentages.groupby(edit_names, sort=False).mean(),
        "found, %": detection_percentages.mean(),
        "images": len(paths),
        "joined": clustered_count,
        "seconds": seconds,
    }


def main():
    """Print the results of each image directory, and their totals."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+", type=Path)
    arguments = parser.parse_args()
    rng = np.random.default_rng(1)
    table = pd.DataFrame({directory.name: measure_dataset(directory, rng) for directory in arguments.images}).T
    print(table.round(1).to_string())
    detection_percentage = table["found, %"].mean()
    clustered_fraction = table["joined"].sum() / table["images"].sum()
    print(f"Found {detection_percentage:.1f}% in the mean over sets; joined {clustered_fraction:.2%} of all images")


if __name__ == "__main__":
    main()
