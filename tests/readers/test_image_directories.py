"""Directories of images whose labels are directory names."""

import io
import itertools
import unicodedata

import pytest
from helpers import get_cli_error, make_color_image, run_cli, save_image, write_images

import shiftzoo
from shiftzoo.readers import read_dataset

NON_SAMPLE_FILES = (
    ".DS_Store",
    "a/dog/._0.png",
    "a/dog/Thumbs.db",
    "README.md",
    "__MACOSX/a/x.jpg",
    "a/.ipynb_checkpoints/x.png",
)


def test_fit_handles_name_variants_symlinks_non_samples_and_corrupt_images(tmp_path, models, rng):
    root = write_images(tmp_path / "data", "ab", ("café", "dog"), images_per_class=4)
    (root / "b/dog").rename(root / "b/Dog ")
    (root / "b/café").rename(root / "b" / unicodedata.normalize("NFD", "café"))
    for name in NON_SAMPLE_FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("junk")
    (root / "a/empty").mkdir()
    (root / "a/007/deeper").mkdir(parents=True)
    for name in ("x.JPG", "x.jpeg", "x.webp", "x.tif", "x.bmp", "deeper/犬 1.png"):
        make_color_image(2, rng).save(root / "a/007" / name)
    make_color_image(2, rng).save(root / "a/007/really-png.jpg", "PNG")
    make_color_image(2, rng).save(tmp_path / "outside.png")
    (root / "a/007/link.png").symlink_to(tmp_path / "outside.png")
    (root / "a/007/loop").symlink_to(root / "a")
    make_color_image(0, rng).save(root / "a/no-class.png")
    jpeg_buffer = io.BytesIO()
    make_color_image(0, rng, (200, 200)).save(jpeg_buffer, "JPEG")
    (root / "a/dog/cut.jpg").write_bytes(jpeg_buffer.getvalue()[:-6000])
    (root / "a/dog/empty.jpg").touch()

    stderr = run_cli("fit", root, "--zoo", models["conv"], "--tune", "off", "--out", tmp_path / "run").stderr
    summary = shiftzoo.load(tmp_path / "run").results.profile.data
    class_names = [unicodedata.normalize("NFC", name).lower() for name in summary.classes]
    domain_counts = zip(*summary.counts, strict=True)
    assert dict(zip(class_names, domain_counts, strict=True)) == {"007": (8, 0), "café": (4, 4), "dog": (4, 4)}
    assert [name for name, _ in summary.skipped] == ["a/no-class.png", "a/dog/cut.jpg", "a/dog/empty.jpg"]
    assert "Ignored 8 entries" in stderr
    assert "as one class" in stderr
    assert "a/dog/cut.jpg: image file is truncated" in stderr


def test_directory_without_domains_requires_one_domain(images, models, tmp_path):
    message = get_cli_error("fit", images / "a", "--out", tmp_path / "run")
    assert "domain/class/image" in message
    assert "--one-domain" in message
    stdout = run_cli("fit", images / "a", "--one-domain", "--zoo", models["conv"], "--out", tmp_path / "run").stdout
    assert "in-domain" in stdout


@pytest.mark.parametrize(
    ("pattern", "expected_domains"),
    [
        ("{split}/{label}/{domain}{index}.png", ["all"]),
        ("{label}/{split}/{domain}{index}.png", ["all"]),
        ("{split}/{label}/patient-{split}-{label}-{domain}/{index}.png", ["all"]),
        ("{split}/{domain}/{label}/{index}.png", ["a", "b"]),
        ("{domain}/{split}/{label}/{index}.png", ["a", "b"]),
        ("{domain}/{label}/{split}/{index}.png", ["a", "b"]),
    ],
)
def test_split_directories_are_detected_and_test_split_is_held_out(pattern, expected_domains, tmp_path, models, rng):
    root = tmp_path / "data"
    for split, domain, code, index in itertools.product(["train", "val", "Test"], "ab", range(2), range(4)):
        path = pattern.format(split=split, domain=domain, label=["bus", "train"][code], index=index)
        color = code + 1 if split == "Test" else code
        save_image(make_color_image(color, rng), root / path)
    if pattern.startswith("{split}"):
        save_image(make_color_image(0, rng), root / "unlabelled/0.png")
    features_directory = shiftzoo.extract(root, zoo=models["conv"], out=tmp_path / "features")
    for data, zoo in ((root, models["conv"]), (features_directory, None)):
        predictor = shiftzoo.fit(data, zoo=zoo)
        results = predictor.results
        assert predictor.classes == ["bus", "train"]
        assert results.profile.data.domains == expected_domains
        assert float(predictor.run.moments.total_weight) == 32
        assert results.test.scores.rows == 16
        assert results.test.scores.accuracy <= 0.5 < results.expected


def test_classes_named_like_splits_remain_classes(tmp_path):
    classes = ("bus", "test", "train")
    root = write_images(tmp_path / "classes", "ab", classes, images_per_class=2)
    assert read_dataset(root).classes == classes


def test_unlabeled_test_directory_is_skipped(tmp_path, rng):
    root = write_images(tmp_path / "contest", ["train"], images_per_class=2)
    for index in range(9):
        save_image(make_color_image(0, rng), root / f"test/{index}.png")
    dataset = read_dataset(root)
    assert dataset.classes == ("green", "red")
    assert len(dataset) == 4
    assert len(dataset.skipped) == 9
