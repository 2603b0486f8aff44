"""Handling of unreadable inputs and exact duplicates."""

import shutil

from helpers import get_cli_error, write_images

import shiftzoo


def test_many_unreadable_images_are_an_error(tmp_path, models):
    root = write_images(tmp_path / "data")
    for path in list(root.rglob("*.png"))[:20]:
        path.write_text("no image")
    assert "20 of 72 inputs cannot be read" in get_cli_error("profile", root, "--zoo", models["conv"])


def test_duplicates_are_reported_and_dropped_only_from_scored_rows(tmp_path, models):
    root = write_images(tmp_path / "data")
    shutil.copy(root / "a/red/0.png", root / "c/red/copy.png")
    shutil.copy(root / "a/red/1.png", root / "b/green/copy.png")

    results = shiftzoo.fit(root, zoo=models["conv"], test_domain="c").results

    assert results.profile.data.duplicates == [["a/red/0.png", "c/red/copy.png"], ["a/red/1.png", "b/green/copy.png"]]
    assert results.test.copies_dropped == 1
    assert results.test.scores.rows == 24
    assert results.validation.rows == 47
    assert results.profile.models[0].rows == 49
