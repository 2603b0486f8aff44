"""Detection of near-duplicate images, and their effect on folds and metrics."""

import io
import shutil

import numpy as np
import pytest
from helpers import IMAGE_EDITS, get_cli_error, make_textured_image, save_image
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

import shiftzoo
from shiftzoo.cli.demo import draw_digits
from shiftzoo.data.near_duplicates import compute_thumbnail_signature, find_near_duplicates
from shiftzoo.data.screening import validate_and_fingerprint
from shiftzoo.readers import read_dataset
from shiftzoo.stats.sampling import cluster_near_duplicates


def find_duplicate_pairs(images):
    """Return the near duplicates among `images`, as a set of sorted index pairs."""
    signatures = np.array([np.frombuffer(compute_thumbnail_signature(image), np.uint8) for image in images])
    return {tuple(sorted(pair)) for pair in find_near_duplicates(signatures).tolist()}


def compress_as_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80)
    return Image.open(buffer)


def write_duplicated_domains(root, rng, edit_names, independent_domains=()):
    """Write one domain per edit, all from the same 56 images, and `independent_domains` with unrelated images."""
    for index in range(56):
        image = make_textured_image(rng)
        label = rng.choice(["x", "y"])
        for domain, edit_name in enumerate(edit_names):
            save_image(IMAGE_EDITS[edit_name](image), root / f"{domain}/{label}/{index}.jpg", quality=90)
        for domain in independent_domains:
            save_image(make_textured_image(rng), root / f"{domain}/{label}/{index}.jpg")
    return root


@pytest.mark.parametrize("edit_name", IMAGE_EDITS)
def test_each_edit_is_detected_without_false_positives(edit_name, rng):
    originals = [make_textured_image(rng) for _ in range(40)]
    duplicates = [compress_as_jpeg(IMAGE_EDITS[edit_name](image)) for image in originals]
    pairs = find_duplicate_pairs(originals + duplicates)
    assert pairs <= {(index, index + 40) for index in range(40)}
    assert len(pairs) >= 38


def test_images_from_one_template_are_not_duplicates(rng):
    def draw_square_on_noise(color):
        pixels = rng.normal(128, 12, (64, 64, 3))
        pixels[20:40, 20:40] = color
        return Image.fromarray(pixels.astype(np.uint8))

    def draw_ellipse(color):
        image = Image.new("RGB", (64, 64), "white")
        ImageDraw.Draw(image).ellipse((10, 14, 40, 50), color)
        return image

    squares = [draw_square_on_noise((200, 30, 30)) for _ in range(12)]
    assert find_duplicate_pairs(squares) == set()

    ellipses = [draw_ellipse((200, 40, 40)), draw_ellipse((40, 200, 40))]
    uniform_images = [Image.new("RGB", (9, 9), "black"), Image.new("RGB", (9, 9), "gray")]
    assert find_duplicate_pairs(ellipses + uniform_images) == set()


def test_similar_digits_on_uniform_background_are_not_duplicates(tmp_path):
    draw_digits(tmp_path)
    images = [Image.open(path) for path in sorted(tmp_path.glob("site_?/[14]/*.png"))]
    assert find_duplicate_pairs(images) == set()


def test_features_directory_preserves_duplicate_clusters_without_thumbnails(models, tmp_path, cache, rng):
    root = write_duplicated_domains(tmp_path / "images", rng, ["mirrored", "brightened"], independent_domains=["new"])
    features_directory = shiftzoo.extract(root, zoo=models["conv"], out=tmp_path / "features")
    shutil.rmtree(cache)  # simulates another machine
    assert set(load_file(features_directory / "identities.safetensors")) == {"digests", "near_duplicates"}

    image_dataset = validate_and_fingerprint(read_dataset(root))
    feature_dataset = validate_and_fingerprint(read_dataset(features_directory))
    assert feature_dataset.fingerprints.thumbnail_signatures is None
    assert len(set(feature_dataset.duplicate_cluster_ids)) < 120
    np.testing.assert_array_equal(feature_dataset.duplicate_cluster_ids, image_dataset.duplicate_cluster_ids)


def test_fit_rejects_domains_that_all_duplicate_each_other(tmp_path, zoo, rng):
    root = write_duplicated_domains(tmp_path / "data", rng, ["saved again", "mirrored", "resized"])
    assert "No row can be held out" in get_cli_error("fit", root, "--zoo", zoo, "--out", tmp_path / "run")
    features_directory = shiftzoo.extract(root, zoo=zoo, out=tmp_path / "features")
    assert "No row can be held out" in get_cli_error("fit", features_directory, "--out", tmp_path / "run")
    assert "has a copy" in get_cli_error("fit", root, "--zoo", zoo, "--out", tmp_path / "run", "--test-domain", 1)


def test_only_the_domain_without_duplicates_is_validated(tmp_path, zoo, rng):
    root = write_duplicated_domains(tmp_path / "data", rng, ["saved again", "cropped"], independent_domains=["new"])
    save_image(make_textured_image(rng), root / "1/x/undetected-duplicate.jpg")
    predictor = shiftzoo.fit(root, zoo=zoo, tune_plan="conv,32,20")
    assert list(predictor.results.validation.domains) == ["new"]
    assert "Not scored: 113 rows" in predictor.summary()


def test_duplicates_stay_in_one_fold_and_count_once(tmp_path, zoo, rng):
    root = tmp_path / "data"
    for index in range(40):
        image = make_textured_image(rng)
        label = rng.choice(["x", "y"])
        for edit_name, edit in IMAGE_EDITS.items():
            save_image(edit(image), root / f"{label}/{index}-{edit_name}.png")
    predictor = shiftzoo.fit(root, zoo=zoo, one_domain=True, tune_plan="conv,32,20")
    assert predictor.results.expected < 0.7  # the labels are random, so only leakage could score high

    # A correctly predicted cluster of duplicates and one misclassified image have equal weight.
    duplicated_image = make_textured_image(rng)
    unique_image = make_textured_image(rng)
    batch = [edit(duplicated_image) for edit in IMAGE_EDITS.values()] + [unique_image]
    labels = predictor.predict(batch).label.tolist()
    labels[-1] = {"x": "y", "y": "x"}[labels[-1]]
    assert predictor.evaluate(batch, labels=labels).accuracy == pytest.approx(0.5)


def test_held_out_row_does_not_connect_two_training_rows():
    content_ids = np.array([0, 1, 2])
    pairs = np.array([[0, 2], [1, 2]])
    assert len(set(cluster_near_duplicates(content_ids, pairs))) == 1
    assert len(set(cluster_near_duplicates(content_ids[:2], pairs))) == 2


def test_long_chain_of_near_duplicates_is_not_a_cluster():
    # Such a chain indicates a fixed camera, and not 30 duplicates of one image.
    pairs = np.stack([np.arange(29), np.arange(1, 30)], 1)
    assert len(set(cluster_near_duplicates(np.arange(30), pairs))) == 30
