"""Output directories and atomic writes under conflicting files, full disks, signals and concurrent writers."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import get_cli_error, make_shifted_features, run_cli, write_images
from PIL import Image

import shiftzoo


def read_all_files(directory):
    """Map the path of every file under `directory` to its content."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_output_never_overwrites_user_files(run, images, zoo, tmp_path):
    for name in ("manifest.json", "labels.csv", "net.onnx"):
        (tmp_path / name).write_text('{"user_data": 1}')
    original_files = read_all_files(tmp_path)
    for command in ("fit", "extract", "profile", "benchmark"):
        assert "Choose another --out" in get_cli_error(command, images, "--zoo", zoo, "--out", tmp_path)
    assert "Choose another --out" in get_cli_error("demo", "--out", tmp_path / "labels.csv")
    assert "did not write it" in get_cli_error("predict", run, images, "--out", tmp_path / "labels.csv")
    assert "did not write it" in get_cli_error("export", run, "--out", tmp_path / "net.onnx")
    assert read_all_files(tmp_path) == original_files

    run_copy = shutil.copytree(run, tmp_path / "run")
    (run_copy / "notes.txt").write_text("user notes")
    shiftzoo.fit(**make_shifted_features().fit_kwargs, out=run_copy)
    assert (run_copy / "notes.txt").read_text() == "user notes"
    assert len(list(run_copy.glob("*.safetensors"))) == 1


def test_full_disk_leaves_existing_run_intact(run, images, zoo, tmp_path, cache, monkeypatch):
    run_copy = shutil.copytree(run, tmp_path / "run")
    original_files = read_all_files(run_copy)
    original_write_bytes = Path.write_bytes
    for full_directory in (cache, run_copy):

        def write_until_disk_full(path, content, full_directory=full_directory):
            if not path.is_relative_to(full_directory):
                return original_write_bytes(path, content)
            original_write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
        assert "No space left" in get_cli_error("fit", images, "--zoo", zoo, "--out", run_copy)
        assert read_all_files(run_copy) == original_files

    monkeypatch.setattr(Path, "write_bytes", original_write_bytes)
    refitted = shiftzoo.fit(images, zoo=zoo, test_domain="c", out=run_copy)
    actual = refitted.predict_proba(images)
    expected = shiftzoo.load(run).predict_proba(images)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_results_are_unchanged_after_kills_at_random_times(images, models, tmp_path):
    command = [sys.executable, Path(__file__).parent / "kill_driver.py", images, models["conv"], tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert process.returncode == 0, process.stderr[-3000:]
    assert process.stdout.splitlines()[-1] == "survived 30 kills"


def test_concurrent_writers_to_one_directory_both_succeed(images, models, tmp_path):
    def run_concurrently_per_model(function):
        with ThreadPoolExecutor(2) as executor:
            list(executor.map(function, models.values()))

    predictors = {model: shiftzoo.fit(images, zoo=model) for model in models.values()}

    features_directory = tmp_path / "features"
    run_concurrently_per_model(lambda model: shiftzoo.extract(images, zoo=model, out=features_directory))
    assert sorted(model.name for model in shiftzoo.profile(features_directory).models) == ["conv", "vit"]

    run_directory = tmp_path / "run"
    run_concurrently_per_model(lambda model: predictors[model].save(run_directory))
    assert len(list(run_directory.glob("*.safetensors"))) == 1
    assert shiftzoo.load(run_directory).predict(images / "a/red/0.png").label[0] == "red"


@pytest.mark.parametrize("header_suffix", [",reviewed", ""], ids=["named", "unnamed"])
def test_existing_csv_is_replaced_unless_user_added_column(header_suffix, run, images, tmp_path):
    output_path = tmp_path / "labels.csv"
    for options in (["--probabilities"], []):
        run_cli("predict", run, images / "c", "--out", output_path, *options)
    header, *lines = output_path.read_text().splitlines()
    edited_text = "\n".join([header + header_suffix, *(f"{line},yes" for line in lines)])
    output_path.write_text(edited_text)
    assert "has changed since" in get_cli_error("predict", run, images / "c", "--out", output_path)
    assert output_path.read_text() == edited_text


def test_unwritable_output_is_rejected_before_any_image_is_read(run, images, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(Image, "open", None)
    for command in (["fit"], ["extract"], ["profile"], ["benchmark"], ["predict", run], ["check", run]):
        assert "Cannot write to" in get_cli_error(*command, images, "--out", tmp_path / "file/below/out")
    assert "Cannot write to" in get_cli_error("export", run, "--out", tmp_path / "file/model.onnx")


def test_read_only_cache_serves_hits_and_rejects_misses(images, zoo, tmp_path, cache, monkeypatch):
    expected_profile = shiftzoo.profile(images, zoo=zoo)

    def make_read_only_in_cache(function):
        def call_outside_cache(path, *args, **kwargs):
            if Path(path).is_relative_to(cache):
                raise OSError(errno.EROFS, "Read-only file system")
            return function(path, *args, **kwargs)

        return call_outside_cache

    monkeypatch.setattr(Path, "mkdir", make_read_only_in_cache(Path.mkdir))
    monkeypatch.setattr(os, "open", make_read_only_in_cache(os.open))
    assert shiftzoo.profile(images, zoo=zoo).models == expected_profile.models
    run_cli("benchmark", images, "--zoo", zoo, "--methods", "erm", "--head", "linear", "--trials", 1)
    uncached_images = write_images(tmp_path / "new", seed=1)
    assert "Set SHIFTZOO_CACHE" in get_cli_error("profile", uncached_images, "--zoo", zoo)
