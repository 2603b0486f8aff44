"""`Predictor`: predicting, evaluating, checking and embedding with a saved run."""

import errno
import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLI_COMMAND, get_cli_error, make_shifted_features, run_cli
from PIL import Image

import shiftzoo
from shiftzoo.features.extractor import FeatureExtractor


def test_new_process_gives_same_probabilities_with_only_main_model(images, models, tmp_path):
    model_copies = [str(shutil.copytree(directory, tmp_path / name)) for name, directory in models.items()]
    predictor = shiftzoo.fit(images, zoo=model_copies, out=tmp_path / "run")
    shutil.rmtree(tmp_path / predictor.results.profile.models[1].name)
    output_path = tmp_path / "predictions.csv"
    command = [*CLI_COMMAND, "predict", tmp_path / "run", images / "a", "--probabilities", "--out", output_path]
    subprocess.run(command, check=True)
    table = pd.read_csv(output_path)
    assert list(table) == ["id", "label", "confidence", "unfamiliar", "error", "p_green", "p_red"]
    np.testing.assert_allclose(table[["p_green", "p_red"]], predictor.predict_proba(images / "a"), atol=1e-6)


def test_predict_keeps_order_and_unreadable_rows(run, images, tmp_path):
    (tmp_path / "bad.jpg").write_text("no image")
    paths = [images / "c/red/0.png", tmp_path / "bad.jpg", tmp_path / "missing.jpg", images / "c/green/0.png"]
    table = run_cli("predict", run, *paths).parse_csv()
    assert table.id.tolist() == list(map(str, paths))
    assert table.label.tolist() == ["red", "", "", "green"]
    assert table.error.tolist() == ["", "empty, or not an image", "No such file or directory", ""]


def test_every_image_input_type_gives_same_probabilities(run, images):
    predictor = shiftzoo.load(run)
    path = images / "c/red/0.png"
    pixels = np.array(Image.open(path))
    tensor = torch.tensor(pixels).permute(2, 0, 1) / 255
    equivalent_inputs = [
        str(path),
        [path],
        path.read_bytes(),
        Image.open(path),
        pixels,
        pixels[None],
        [tensor],
        tensor[None],
        pixels.astype(np.int64),
        pd.DataFrame({"Path": [path]}),
        pd.DataFrame({"image": [Image.open(path)]}),
    ]
    expected = predictor.predict_proba(path)
    for inputs in equivalent_inputs:
        np.testing.assert_allclose(predictor.predict_proba(inputs), expected, atol=1e-6)
    assert "Do not normalise" in predictor.predict([tensor - 0.5]).error[0]


def test_run_without_model_records_accepts_only_features(tmp_path, images):
    data = make_shifted_features()
    directory = data.write_directory(tmp_path / "data")
    assert "takes only features" in run_cli("fit", directory, "--out", tmp_path / "run").stderr
    assert "takes only features" in get_cli_error("predict", tmp_path / "run", images / "a/red/0.png")
    pd.read_csv(directory / "samples.csv")[["id"]].to_csv(directory / "samples.csv", index=False)
    predictions = run_cli("predict", tmp_path / "run", directory).parse_csv()
    assert (predictions.label == data.labels).mean() > 0.95


def test_evaluate_excludes_training_rows(run, images):
    result = run_cli("evaluate", run, images, "--json")
    assert json.loads(result.stdout)["domains"] == {"c": 1.0}
    assert "Left out 48 copies" in result.stderr
    assert "100.0% of 24 rows" in run_cli("evaluate", run, images / "c").stdout


def test_check_and_predict_flag_same_ood_rows(tmp_path):
    data = make_shifted_features(rows_per_domain=400)
    features = data.features["strong"]
    is_training = np.arange(1200) % 4 > 0
    options = {"labels": data.labels[is_training], "domains": data.domains[is_training]}
    shiftzoo.fit({"strong": features[is_training]}, **options).save(tmp_path / "run")
    predictor = shiftzoo.load(tmp_path / "run")
    new_features = features[~is_training]
    assert predictor.check(new_features).unfamiliar < 0.04
    new_features[7] += 30
    drift_check = predictor.check(new_features)
    assert drift_check.to_frame().id[0] == "7"
    assert predictor.predict(new_features).unfamiliar.mean() == pytest.approx(drift_check.unfamiliar)
    data.features["strong"] += 30
    assert run_cli("check", tmp_path / "run", data.write_directory(tmp_path / "shifted")).stdout.startswith(
        "100.0% of the inputs"
    )


def test_embed_matches_extract_and_is_accepted_as_input(images, zoo, tmp_path):
    predictor = shiftzoo.fit(images, zoo=zoo, method="ensemble-erm", head="linear")
    directory = shiftzoo.extract(images, zoo=zoo, out=tmp_path / "features")
    embedded = predictor.embed(images)
    extracted = np.hstack([np.load(directory / f"{name}.npy") for name in predictor.models])
    np.testing.assert_allclose(embedded, extracted, atol=0.02)
    np.testing.assert_allclose(predictor.predict_proba(embedded), predictor.predict_proba(images), atol=1e-5)
    assert np.isnan(predictor.embed([b"no image", images / "a/red/0.png"])).all(1).tolist() == [True, False]


def test_evaluate_uses_device_argument(run, images):
    with pytest.raises(shiftzoo.ShiftzooError, match="no device 'tpu'"):
        shiftzoo.load(run).evaluate(images, device="tpu")
    assert shiftzoo.load(run, device="tpu").evaluate(images, device="cpu").accuracy == 1


def test_unsupported_file_gets_error_row(run, images, tmp_path):
    directory = shutil.copytree(images / "c/red", tmp_path / "new")
    for name in ("camera.CR3", "scan.dcm", "README.md", "Thumbs.db", ".DS_Store"):
        (directory / name).write_bytes(b"\0\0\0\x18ftypheic")
    table = run_cli("predict", run, directory).parse_csv()
    assert len(table) == 14
    assert [Path(name).name for name in table.id[table.error != ""]] == ["camera.CR3", "scan.dcm"]
    assert ".cr3 files are not read" in "".join(table.error)
    assert (shiftzoo.load(run).check(directory).to_frame().error != "").sum() == 2


@pytest.mark.parametrize("image_count", [2, 3, 4, 5])
@pytest.mark.parametrize("convert_array", [np.array, torch.tensor])
def test_grayscale_stack_is_never_read_as_one_image(image_count, convert_array, run, rng):
    predictor = shiftzoo.load(run)
    stack = convert_array(rng.integers(0, 256, (image_count, 32, 32), np.uint8))
    assert len(predictor.predict(list(stack))) == image_count
    if image_count in (3, 4):
        with pytest.raises(shiftzoo.ShiftzooError, match=f"or {image_count} grey ones"):
            predictor.predict(stack)
    else:
        assert len(predictor.predict(stack)) == image_count


def test_predictor_works_after_cache_is_deleted(run, images, cache):
    predictor = shiftzoo.load(run)
    predictor.check(images / "c")
    shutil.rmtree(cache)
    assert predictor.predict(images / "c/red").label.eq("red").all()


def test_interrupted_predict_leaves_no_partial_file_and_resumes(run, images, tmp_path, cache, monkeypatch):
    encoded_counts = []
    encode = FeatureExtractor._encode

    def encode_until_interrupted(embedder, items, is_missing, *arguments):
        assert not list(tmp_path.glob("out/*"))  # so a killed process would leave no file either
        if len(encoded_counts) == 2:
            encoded_counts.append(0)
            raise KeyboardInterrupt
        encoded_counts.append(int(is_missing.any(0).sum()))
        return encode(embedder, items, is_missing, *arguments)

    expected = run_cli("predict", run, images).stdout
    monkeypatch.setattr("shiftzoo.features.embedder._JOBS_PER_THREAD", 1)
    monkeypatch.setattr(FeatureExtractor, "_encode", encode_until_interrupted)
    output_path = tmp_path / "out/labels.csv"
    run_cli("predict", run, images, "--out", output_path, expected_status=130)
    run_cli("predict", run, images, "--out", output_path)
    assert sum(encoded_counts) == 72
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["labels.csv"]
    pd.testing.assert_frame_equal(pd.read_csv(output_path), pd.read_csv(io.StringIO(expected)), atol=1e-5)


def test_write_error_names_output_file(run, images, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", raise_disk_full)
    assert "labels.csv" in get_cli_error("predict", run, images / "c", "--out", tmp_path / "labels.csv")
    assert not list(tmp_path.iterdir())


def test_fit_with_numpy_arguments_is_saved(images, models, tmp_path):
    paths = sorted(images.rglob("*.png"))
    labels = np.array([path.parent.name for path in paths])
    labels[0] = "red"  # a wrong label, so that the results store this row's id
    options = {
        "domains": np.array([path.parts[-3] for path in paths]),
        "seed": np.int64(1),
        "test_domain": np.str_("c"),
    }
    path_array = np.array([str(path) for path in paths])
    shiftzoo.fit(path_array, labels=labels, zoo=models["conv"], **options, out=tmp_path / "run")
    assert shiftzoo.load(tmp_path / "run").results.suspects[0].id == str(paths[0])
