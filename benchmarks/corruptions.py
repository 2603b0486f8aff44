"""Measure how many blurred, faded and blank images an adapted run accepts, and its accuracy on those.

Each domain is held out, and the run is adapted on two thirds of its images with up to 150 labels. The other third is
corrupted, with other corruptions and strengths than those that `adapt` uses.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter

import shiftzoo

TARGET_ACCURACY = 0.9
LABEL_COUNT = 150
MAX_TEST_IMAGE_COUNT = 60
NEGLIGIBLE_COVERAGE = 0.15  # below this accepted fraction, a corruption passes at any accuracy


def make_blank_image(image):
    """Make an image of the same size in the color of the top-left pixel, with slight noise."""
    noise = np.random.default_rng(0).normal(0, 2, (image.height, image.width, 3))
    pixels = np.asarray(image)[0, 0] + noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


CORRUPTIONS = {
    "clean": lambda image: image,
    "slight blur": lambda image: image.filter(ImageFilter.BoxBlur(0.02 * min(image.size))),
    "strong blur": lambda image: image.filter(ImageFilter.GaussianBlur(0.04 * min(image.size))),
    "faded to grey": lambda image: Image.blend(image, Image.new("RGB", image.size, "lightgrey"), 0.7),
    "low contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.2),
    "empty": make_blank_image,
}


def get_label(path):
    """Return the name of the image's class directory."""
    return Path(path).parent.name


def measure_site(dataset_directory, zoo, site_directory):
    """Yield one row of results for each corruption, or none if adaptation finds no confidence threshold."""
    site_name = site_directory.name
    predictor = shiftzoo.fit(dataset_directory, zoo=zoo, test_domain=site_name, tune="off")
    sorted_paths = sorted(map(str, site_directory.glob("*/*")))
    paths = np.random.default_rng(0).permutation(sorted_paths).tolist()
    test_count = min(MAX_TEST_IMAGE_COUNT, len(paths) // 3)
    test_paths = paths[:test_count]
    adaptation_paths = paths[test_count:]

    labels = {path: get_label(path) for path in predictor.pick(adaptation_paths, LABEL_COUNT).id}
    adapted_predictor = predictor.adapt(adaptation_paths, labels, target_accuracy=TARGET_ACCURACY, tune="off")
    if adapted_predictor.verdict.abstention.threshold is None:
        return

    test_images = [Image.open(path).convert("RGB") for path in test_paths]
    test_labels = [get_label(path) for path in test_paths]
    for corruption_name, corrupt_image in CORRUPTIONS.items():
        predictions = adapted_predictor.predict([corrupt_image(image) for image in test_images])
        is_correct = predictions.label == test_labels
        accuracy = is_correct[predictions.accepted].mean()
        coverage = predictions.accepted.mean()
        yield {
            "site": site_name,
            "images": corruption_name,
            "accepted": coverage,
            "right": accuracy,
            "passes": coverage < NEGLIGIBLE_COVERAGE or accuracy >= TARGET_ACCURACY,
        }


def main():
    """Print the results of each site, and a summary by corruption."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path)
    parser.add_argument("--zoo", default="facebook/dinov2-small")
    arguments = parser.parse_args()
    logging.getLogger("shiftzoo").setLevel(logging.ERROR)
    rows = []
    for dataset_directory in arguments.images:
        for site_directory in sorted(dataset_directory.iterdir()):
            if site_directory.is_dir():
                rows.extend(measure_site(dataset_directory, arguments.zoo, site_directory))
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    aggregations = {"accepted": ["mean", "max"], "right": "mean", "passes": ["sum", "count"]}
    summary = table.groupby("images", sort=False).agg(aggregations)
    print(summary.round(2).to_string())


if __name__ == "__main__":
    main()
