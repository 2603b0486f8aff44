"""`extract`, and extracting again into a features directory that its user has edited."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import STORED_DIRECTORY, get_cli_error, make_color_image, run_cli, save_image, write_images

import shiftzoo


@pytest.fixture
def image_directory(tmp_path):
    """Write 24 images that a test may change."""
    return write_images(tmp_path / "data", images_per_class=4)


@pytest.fixture
def features_directory(image_directory, models, tmp_path):
    """Extract the features of `image_directory` with both models."""
    return shiftzoo.extract(image_directory, zoo=list(models.values()), out=tmp_path / "features")


@pytest.fixture
def extract_arguments(image_directory, features_directory, models):
    """Return the command-line arguments that extract into `features_directory` again, with one of its models."""
    return ["extract", image_directory, "--zoo", models["vit"], "--out", features_directory]


def edit_table(directory, transform):
    """Replace the samples.csv of `directory` by the result of `transform` on its DataFrame."""
    path = directory / "samples.csv"
    transform(pd.read_csv(path)).to_csv(path, index=False)


def add_notes(table):
    """Add a user's column whose values identify their rows."""
    return table.assign(note="of " + table.id)


def read_files(directory):
    """Read the content of every file in `directory`, by path."""
    return {path: path.read_bytes() for path in directory.iterdir()}


def test_run_fitted_on_extracted_features_predicts_on_images(images, models, tmp_path):
    directory = tmp_path / "features"
    run_cli("extract", images, "--zoo", models["conv"], "--out", directory)
    run_cli("extract", images, "--zoo", models["vit"], "--out", directory)
    expected_names = [".shiftzoo-lock", "conv.npy", "identities.safetensors", "manifest.json", "samples.csv", "vit.npy"]
    assert sorted(path.name for path in directory.iterdir()) == expected_names
    predictor = shiftzoo.fit(directory)
    np.testing.assert_allclose(predictor.predict_proba(images), predictor.predict_proba(directory), atol=1e-4)


def test_added_image_updates_every_model_and_keeps_user_column(
    image_directory, features_directory, extract_arguments, zoo, tmp_path, rng
):
    edit_table(features_directory, add_notes)
    save_image(make_color_image(0, rng), image_directory / "a/green/00.png")
    run_cli(*extract_arguments)
    expected_directory = shiftzoo.extract(image_directory, zoo=zoo, out=tmp_path / "expected")
    for file_name in ("conv.npy", "vit.npy"):
        np.testing.assert_array_equal(np.load(features_directory / file_name), np.load(expected_directory / file_name))
    table = pd.read_csv(features_directory / "samples.csv")
    assert table.id[table.note != "of " + table.id].tolist() == ["a/green/00.png"]


@pytest.mark.parametrize(
    ("apply_edit", "message"),
    [
        (lambda directory: np.save(directory / "custom.npy", np.zeros((24, 2))), "your own"),
        (lambda directory: edit_table(directory, add_notes), "'note'"),
        (lambda directory: edit_table(directory, lambda table: table.assign(label="blue")), "may be your edit"),
    ],
    ids=["added matrix", "note on removed row", "corrected labels"],
)
def test_extract_rejects_losing_or_misaligning_user_data(
    apply_edit, message, image_directory, features_directory, extract_arguments
):
    apply_edit(features_directory)
    expected_files = read_files(features_directory)
    (image_directory / "a/green/0.png").unlink()
    assert message in get_cli_error(*extract_arguments)
    assert read_files(features_directory) == expected_files


def test_sorted_table_is_rejected_until_extracted_again(features_directory, extract_arguments):
    edit_table(features_directory, lambda table: add_notes(table).sort_values("label"))
    assert "no longer in the order" in get_cli_error("profile", features_directory)
    run_cli(*extract_arguments)
    table = pd.read_csv(features_directory / "samples.csv")
    assert (table.note == "of " + table.id).all()
    assert shiftzoo.profile(features_directory).models[0].score == pytest.approx(1)


def test_same_permutation_of_table_and_matrices_is_accepted(features_directory, extract_arguments, rng):
    permutation = rng.permutation(24)
    edit_table(features_directory, lambda table: table.iloc[permutation])
    for path in features_directory.glob("*.npy"):
        np.save(path, np.load(path)[permutation])
    assert shiftzoo.profile(features_directory).models[0].score == pytest.approx(1)
    run_cli(*extract_arguments)
    assert [model.score for model in shiftzoo.profile(features_directory).models] == pytest.approx([1, 1])


def test_sorted_table_of_format_1_is_rejected(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "1/features", tmp_path / "features")
    edit_table(directory, lambda table: table.sort_values("id", key=lambda ids: ids.str[::-1]))
    assert "no longer in the order" in get_cli_error("profile", directory)


def test_user_column_is_matched_by_content_when_ids_are_row_numbers(models, tmp_path, rng):
    pil_images = [make_color_image(index, rng) for index in range(5)]
    shiftzoo.extract(pil_images[1:], labels=list("abab"), zoo=models["conv"], out=tmp_path)
    edit_table(tmp_path, lambda table: table.assign(note=list("wxyz")))
    shiftzoo.extract(pil_images, labels=list("babab"), zoo=models["conv"], out=tmp_path)
    assert pd.read_csv(tmp_path / "samples.csv").note.fillna("").tolist() == ["", *"wxyz"]


def test_sorted_table_with_changed_ids_is_rejected(features_directory):
    edit_table(features_directory, lambda table: table.assign(id=table.id.str.upper()).sort_values("label"))
    assert "no longer in the order" in get_cli_error("profile", features_directory)


def test_edited_label_in_different_case_is_not_new_class(features_directory):
    edit_table(features_directory, lambda table: table.assign(label=["Red", *table.label[1:]]))
    assert shiftzoo.profile(features_directory).data.classes == ["green", "red"]
