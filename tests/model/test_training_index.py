"""`evaluate` recognizes the rows that a run was trained on."""

import json
import shutil

import numpy as np
import pytest
from helpers import IMAGE_EDITS, make_textured_image, run_cli, save_image

import shiftzoo

INPUT_TYPES = ["images", "features", "features_without_fingerprints"]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, models):
    """Write "train" and "new" in each of `INPUT_TYPES`. "new" has 20 exact and 10 mirrored training images."""
    directory = tmp_path_factory.mktemp("training_index")
    rng = np.random.default_rng(0)
    for index in range(60):
        image = make_textured_image(rng)
        label = "xy"[index % 2]
        save_image(image, directory / f"train/images/{index % 3}/{label}/{index}.png")
        if index < 30:
            duplicate = image if index < 20 else IMAGE_EDITS["mirrored"](image)
            save_image(duplicate, directory / f"new/images/z/{label}/old{index}.png")
            save_image(make_textured_image(rng), directory / f"new/images/z/{label}/{index}.png")
    for split_directory in (directory / "train", directory / "new"):
        features_directory = split_directory / "features"
        shiftzoo.extract(split_directory / "images", zoo=models["conv"], out=features_directory)
        stripped_directory = shutil.copytree(features_directory, split_directory / "features_without_fingerprints")
        (stripped_directory / "identities.safetensors").unlink()
        matrix_path = stripped_directory / "conv.npy"
        np.save(matrix_path, np.load(matrix_path).astype(np.float16))
    return directory


@pytest.mark.parametrize("evaluation_type", INPUT_TYPES)
@pytest.mark.parametrize("training_type", INPUT_TYPES)
def test_training_rows_are_dropped_for_every_input_type(
    training_type, evaluation_type, data_directory, models, tmp_path
):
    zoo = [models["conv"]] if training_type == "images" else []
    shiftzoo.fit(data_directory / "train" / training_type, zoo=zoo, tune="off").save(tmp_path / "run")
    result = run_cli("evaluate", tmp_path / "run", data_directory / "new" / evaluation_type, "--json")
    scores = json.loads(result.stdout)
    if "features_without_fingerprints" in (training_type, evaluation_type):
        # Features identify every exact duplicate, but not every near duplicate.
        assert 20 <= scores["copies_dropped"] <= 30
    else:
        assert scores["copies_dropped"] == 30
    assert scores["rows"] == 60 - scores["copies_dropped"]
    assert "copies of training rows" in result.stderr


def test_score_on_only_training_rows_is_labeled_training_accuracy(run, images):
    assert "Training accuracy" in run_cli("evaluate", run, images / "a").stdout
    assert shiftzoo.load(run).evaluate(images / "a").on_training_rows
