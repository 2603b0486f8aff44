import json
import os
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLI_COMMAND, STORED_DIRECTORY, get_cli_error, make_shifted_features, run_cli
from safetensors.torch import load_file

import shiftzoo
from shiftzoo import migrations


@pytest.mark.parametrize("version", sorted(path.name for path in STORED_DIRECTORY.iterdir()))
def test_each_released_format_opens(version, tmp_path):
    stored = STORED_DIRECTORY / version
    images = STORED_DIRECTORY / "1/images"
    expected = pd.read_csv(stored / "predictions.csv").filter(like="p_")
    bundle = shiftzoo.load(stored / "bundle")
    np.testing.assert_allclose(bundle.predict_proba(images), expected, atol=0.02)
    np.testing.assert_allclose(shiftzoo.load(stored / "run").predict_proba(stored / "features"), expected, atol=1e-4)
    assert shiftzoo.fit(stored / "features").classes == bundle.classes
    assert "Expect" in (bundle.save(tmp_path / "again") / "report.html").read_text()
    again = shiftzoo.load(tmp_path / "again")
    assert (again.results, again.models) == (bundle.results, bundle.models)
    np.testing.assert_array_equal(again.predict_proba(images), bundle.predict_proba(images))


STORED_RUNS = sorted(path.parent for path in STORED_DIRECTORY.glob("*/*/weights-*.safetensors"))
# Keys of a released manifest that its migration converts or drops, and keys that describe the files.
CONVERTED_KEYS = (
    "format",
    "checksum",
    "files",
    "divisors",
    "layers",
    "calibration",
    "rehearsal.step",
    "rehearsal.drift",
    "rehearsal.accuracies",
    "rehearsal.sharpen",
    "adapted.calibration",
    "adapted.labels",
)
FORMAT_1_KEY_FIELDS = ("fingerprint", "preprocessing", "precision", "resize")  # of a model; its `key` has them


def flatten_document(value, path=()):
    """Map the dotted path of each scalar in a JSON document to that scalar."""
    if not isinstance(value, dict | list) or not value:
        return {".".join(map(str, path)): value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, child in items for key, leaf in flatten_document(child, (*path, name)).items()}


def read_stored_run(directory):
    manifest, results = (json.loads((directory / name).read_text()) for name in ("manifest.json", "results.json"))
    return migrations.StoredRun(manifest, load_file(directory / f"weights-{manifest['checksum']}.safetensors"), results)


def assert_has_every_key(actual, expected, ignored_prefixes=()):
    actual = flatten_document(actual)
    expected = {key: value for key, value in flatten_document(expected).items() if not key.startswith(ignored_prefixes)}
    assert {key: actual.get(key, "<missing>") for key in expected} == expected


@pytest.mark.parametrize("directory", STORED_RUNS, ids=lambda path: str(path.relative_to(STORED_DIRECTORY)))
def test_every_stored_key_survives_loading_and_saving(directory, tmp_path):
    """msgspec ignores an unknown key, so a renamed field would otherwise load silently as its default."""
    stored = read_stored_run(directory)
    upgraded = migrations.upgrade_run(stored)
    saved = read_stored_run(shiftzoo.load(directory).save(tmp_path / "run"))
    moved_keys = ()
    if stored.manifest["format"] == 1:
        moved_keys = tuple(f"models.{name}.{key}" for name in stored.manifest["models"] for key in FORMAT_1_KEY_FIELDS)

    assert_has_every_key(saved.results, stored.results)
    assert_has_every_key(saved.manifest, stored.manifest, CONVERTED_KEYS + moved_keys)
    assert_has_every_key(saved.manifest, upgraded.manifest, ("checksum", "files", *moved_keys))
    torch.testing.assert_close(saved.tensors, upgraded.tensors, atol=0, rtol=0)
    converted_tensors = ("head.", "fitted.", "novelty.weight")
    for name, tensor in stored.tensors.items():
        assert name.startswith(converted_tensors) or torch.equal(saved.tensors[name].flatten(), tensor.flatten())


def test_stored_adapted_run_still_predicts_and_adapts():
    adapted = shiftzoo.load(STORED_DIRECTORY / "2/adapted")
    features = STORED_DIRECTORY / "2/features"
    expected = pd.read_csv(STORED_DIRECTORY / "2/adapted.csv", keep_default_na=False)
    pd.testing.assert_frame_equal(adapted.predict(features), expected, check_dtype=False, atol=1e-4)
    assert adapted.adapt(features).verdict.labels == adapted.verdict.labels == 4


def test_stored_tuned_bundle_still_predicts():
    tuned = shiftzoo.load(STORED_DIRECTORY / "2/tuned")
    expected = pd.read_csv(STORED_DIRECTORY / "2/tuned.csv").filter(like="p_")
    np.testing.assert_allclose(tuned.predict_proba(STORED_DIRECTORY / "1/images"), expected, atol=1e-3)
    assert tuned.run.classifier.required_models == ["conv (tuned)"]
    assert "conv was fine-tuned at 32 pixels" in tuned.summary()


def test_format_1_run_keeps_its_summary():
    head = "auto, linear: ridge 0.1. Your domains look alike, which could hide a shortcut, but no auxiliary could guard"
    assert head in shiftzoo.load(STORED_DIRECTORY / "1/run").summary()


def test_run_predicts_without_its_results_and_report(run, images, tmp_path):
    bare = shutil.copytree(
        run, tmp_path / "run", ignore=shutil.ignore_patterns("results.json", "report.html", "figures")
    )
    assert run_cli("predict", bare, images / "c").stdout == run_cli("predict", run, images / "c").stdout
    assert shiftzoo.load(shiftzoo.load(bare).export(tmp_path / "bundle")).evaluate(images / "c").accuracy == 1
    with pytest.raises(shiftzoo.ShiftzooError, match="no results"):
        shiftzoo.load(bare).summary()


def test_field_that_is_new_or_absent_does_not_damage_a_run(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    results, manifest = (json.loads((copy / name).read_text()) for name in ("results.json", "manifest.json"))
    del results["profile"]["models"][0]["rows_per_second"]
    for name, stored in (("results.json", results), ("manifest.json", manifest)):
        (copy / name).write_text(json.dumps(stored | {"from_a_later_release": 1}))
    assert shiftzoo.load(copy).summary() == shiftzoo.load(run).summary()


@pytest.mark.parametrize("head", ["linear", "mlp"])
def test_run_keeps_the_moments_of_its_training_rows_alone(head, tmp_path):
    data = make_shifted_features()
    shiftzoo.fit(**data.fit_kwargs, test_domain="c", head=head, out=tmp_path / "run")
    moments = shiftzoo.load(tmp_path / "run").run.moments
    trained = data.domains != "c"
    x = data.features["strong"][trained]
    y = pd.get_dummies(data.labels[trained]).to_numpy(float)
    x = 24**0.5 * x / np.linalg.norm(x, axis=1, keepdims=True)
    np.testing.assert_allclose(moments.gram, x.T @ x, atol=1e-3)
    np.testing.assert_allclose(moments.class_sums, x.T @ y, atol=1e-3)


@pytest.mark.parametrize("kind", ["run", "features"])
def test_newer_format_gets_a_clear_message(kind, tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "1" / kind, tmp_path / kind)
    manifest = json.loads((directory / "manifest.json").read_text())
    (directory / "manifest.json").write_text(json.dumps({**manifest, "format": 99}))
    assert "Upgrade shiftzoo" in (
        get_cli_error("predict", directory, "x.png") if kind == "run" else get_cli_error("profile", directory)
    )


def test_damaged_or_tampered_run_is_refused(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (weights,) = copy.glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"!")
    assert "damaged" in get_cli_error("predict", copy, "x.png")
    manifest = json.loads((copy / "manifest.json").read_text())
    (tmp_path / "thesis.txt").write_text("mine")
    (copy / "manifest.json").write_text(json.dumps({**manifest, "checksum": "../x", "files": ["../thesis.txt"]}))
    assert "damaged" in get_cli_error("predict", copy, "x.png")
    shutil.rmtree(copy / "figures")
    for name in ("report.html", "results.json", "suspects.csv", weights.name):
        (copy / name).unlink()
    shiftzoo.load(run).save(copy)
    assert (tmp_path / "thesis.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("is_format_2", "changes"),
    [
        (True, {"divisors": [None, None]}),
        (True, {"divisors": [], "models": {}}),
        (False, {"members": []}),
        (False, {"ood": {"distance_model": "other", "divisors": {}}}),
    ],
    ids=str,
)
def test_inconsistent_manifest_is_rejected_on_loading(is_format_2, changes, run, tmp_path):
    copy = shutil.copytree(STORED_DIRECTORY / "2/run" if is_format_2 else run, tmp_path / "run")
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | changes))
    with pytest.raises(shiftzoo.ShiftzooError, match="damaged"):
        shiftzoo.load(copy)


def test_changed_weights_are_noticed_and_a_bundle_needs_nothing_else(images, models, tmp_path):
    model = shutil.copytree(models["vit"], tmp_path / "model")
    expected = shiftzoo.fit(images, zoo=model, out=tmp_path / "run").predict_proba(images / "a")
    run_cli("export", tmp_path / "run", "--out", tmp_path / "bundle")
    content = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert "weights of model have changed" in get_cli_error("predict", tmp_path / "run", images / "a")
    shutil.rmtree(model)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub"), "SHIFTZOO_CACHE": str(tmp_path / "cache")}
    command = [
        *CLI_COMMAND,
        "predict",
        (tmp_path / "bundle").rename(tmp_path / "moved"),
        images / "a",
        "--probabilities",
    ]
    subprocess.run([*command, "--out", tmp_path / "p.csv"], check=True, env=os.environ | offline)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv").filter(like="p_"), expected, atol=1e-5)
