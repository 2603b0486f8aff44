import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import CLI_COMMAND, make_color_image, run_cli, write_images
from PIL import Image
from safetensors.numpy import load_file

import shiftzoo
from shiftzoo.data import screening
from shiftzoo.encoders import pool, precision
from shiftzoo.runtime.device import CPU


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: content[:-900] + bytes(byte ^ 1 for byte in content[-900:]),
    ],
    ids=["truncated", "empty", "flipped bits"],
)
def test_corrupt_cache_is_never_used(corrupt, images, zoo, tmp_path, cache):
    expected_directory = shiftzoo.extract(images, zoo=zoo, out=tmp_path / "expected")
    for path in [*cache.rglob("*.safetensors"), *cache.rglob("*.json")]:
        path.write_bytes(corrupt(path.read_bytes()))
    assert "Extracted 144" in run_cli("extract", images, "--zoo", zoo, "--out", tmp_path / "actual").stderr
    np.testing.assert_array_equal(np.load(tmp_path / "actual/conv.npy"), np.load(expected_directory / "conv.npy"))


def test_concurrent_processes_share_a_cache(images, models, tmp_path, cache):
    def extract_in_subprocess(name):
        command = [*CLI_COMMAND, "extract", images, "--zoo", models["conv"], "--out", tmp_path / name]
        process = subprocess.run(command, check=True, capture_output=True, text=True)
        assert "leaked" not in process.stderr
        return np.load(tmp_path / name / "conv.npy")

    with ThreadPoolExecutor(2) as executor:
        first_features, second_features = executor.map(extract_in_subprocess, ["first", "second"])
    np.testing.assert_allclose(first_features, second_features, atol=1e-5)
    assert "Extracted 0" in run_cli("extract", images, "--zoo", models["conv"], "--out", tmp_path / "first").stderr


def test_model_that_returns_nan_is_dropped_and_never_cached(images, models, cache):
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Threshold(0, torch.nan))
    profile = shiftzoo.profile(images, zoo=[models["conv"], shiftzoo.TorchModel(network, "broken", size=8)])
    assert "NaN" in profile.failures["broken"]
    assert all(np.isfinite(load_file(shard)["values"]).all() for shard in cache.rglob("*.safetensors"))


def test_only_changed_rows_are_extracted(tmp_path, models, cache, rng, monkeypatch):
    data_directory = write_images(tmp_path / "data", images_per_class=3)
    model_directory = shutil.copytree(models["conv"], tmp_path / "model")

    def count_extracted_rows(*options):
        log = run_cli(
            "extract", data_directory, "--zoo", model_directory, "--out", tmp_path / "features", *options
        ).stderr
        return int(log.split("Extracted ")[1].split()[0])

    monkeypatch.setattr(pool, "_detect_hardware", lambda device_name: (CPU, "float32"))
    assert count_extracted_rows() == 18
    assert count_extracted_rows() == 0
    (data_directory / "a/red/0.png").rename(data_directory / "a/red/renamed.png")
    assert count_extracted_rows() == 0
    make_color_image(0, rng).save(data_directory / "a/red/1.png")
    make_color_image(0, rng).save(data_directory / "a/red/added.png")
    assert count_extracted_rows() == 2
    assert count_extracted_rows("--resize", "whole") == 19
    config_path = model_directory / "config.json"
    config_path.write_text(config_path.read_text().replace('"crop_pct": 0.9', '"crop_pct": 0.8'))
    assert count_extracted_rows() == 19
    monkeypatch.setattr(pool, "_detect_hardware", lambda device_name: (CPU, "bfloat16"))
    assert count_extracted_rows() == 0  # the workload is below the threshold for bfloat16
    monkeypatch.setattr(precision, "_BFLOAT16_MIN_GFLOPS", 0)
    assert count_extracted_rows() == 19
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert count_extracted_rows() == 19


def test_warm_cache_opens_no_image(images, models, cache, monkeypatch):
    monkeypatch.setattr(screening, "_MIN_FILE_AGE_SECONDS", 0)
    expected = shiftzoo.profile(images, zoo=models["conv"])
    monkeypatch.setattr(Image, "open", None)
    assert shiftzoo.profile(images, zoo=models["conv"]).models == expected.models
