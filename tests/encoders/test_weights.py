import hashlib
import http.server
import selectors
import shutil
import socket
import threading
import time
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from helpers import STORED_DIRECTORY, run_cli
from huggingface_hub.errors import GatedRepoError

import shiftzoo
from shiftzoo.encoders import weights
from shiftzoo.encoders.catalogue import ModelSpec, resolve_model
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.runtime.cache import compute_digest
from shiftzoo.runtime.errors import ModelError
from shiftzoo.runtime.files import compute_json_digest


def test_failed_download_drops_only_its_model_and_is_retried(images, models, tmp_path, monkeypatch):
    snapshot = tmp_path / "hub/models--someone--conv/snapshots" / ("a" * 40)
    hub = SimpleNamespace(is_available=False)

    def download_snapshot(repository, revision, allow_patterns, ignore_patterns):
        shutil.copytree(models["conv"], snapshot, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
        (snapshot.parents[1] / "refs").mkdir(exist_ok=True)
        (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
        if "*model.safetensors" in allow_patterns:
            if not hub.is_available:
                raise ConnectionError("the connection broke")
            shutil.copy(f"{models['conv']}/model.safetensors", snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    output = run_cli("fit", images, "--zoo", f"someone/conv,{models['vit']}", "--out", tmp_path / "run").stdout
    assert "someone/conv did not download" in output
    assert "the connection broke" in (tmp_path / "run/report.html").read_text()

    hub.is_available = True
    predictor = shiftzoo.fit(images, zoo="someone/conv", out=tmp_path / "run")
    assert predictor.models["someone/conv"].revision == snapshot.name

    monkeypatch.setattr("huggingface_hub.snapshot_download", None)  # any further download fails
    assert run_cli("predict", tmp_path / "run", images / "a/red/0.png").parse_csv().label[0] == "red"
    assert not shiftzoo.profile(images, zoo="someone/conv").failures


def test_hub_timeout_of_decades_is_reduced_to_one_that_a_socket_accepts(tmp_path, models, monkeypatch):
    def download_snapshot(*arguments, **keywords):
        reader, writer = socket.socketpair()
        with reader, writer, selectors.DefaultSelector() as selector:
            selector.register(writer, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return models["conv"]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    assert locate_weights(resolve_model("someone/conv")).files


@pytest.fixture
def download_from_loopback(tmp_path, monkeypatch):
    """A function that downloads a checkpoint into `tmp_path` from a server that answers one request with `body`."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def download(file_name, body, content_length):
        class RequestHandler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                if body is None:
                    time.sleep(1)
                    return
                self.send_response(200)
                self.send_header("Content-Length", content_length)
                self.end_headers()
                self.wfile.write(body)

        with http.server.HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
            threading.Thread(target=server.handle_request).start()
            url = f"http://127.0.0.1:{server.server_port}/{file_name}"
            return weights.download_checkpoint(ModelSpec("model", source=url))

    return download


@pytest.mark.parametrize(
    ("file_name", "body", "content_length", "message"),
    [
        ("model.pth", b"PK half", 99, "Connection broken"),
        ("model.pth", b"<html>", 6, "web page"),
        ("model.pth", None, 6, "timed out"),
        ("model-0123abcd.pth", b"PK other", 8, "does not start with 0123abcd"),
    ],
    ids=["truncated", "web page", "timeout", "wrong hash"],
)
def test_invalid_download_is_discarded(
    file_name, body, content_length, message, download_from_loopback, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "_DOWNLOAD_TIMEOUT_SECONDS", 0.3)
    with pytest.raises(ModelError, match=message):
        download_from_loopback(file_name, body, content_length)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "file_name", ["model_800ep.pth.tar", f"model-{hashlib.sha256(b'PK data').hexdigest()[:8]}.pth"]
)
def test_valid_download_is_stored_under_its_file_name(file_name, download_from_loopback):
    path = download_from_loopback(file_name, b"PK data", content_length=7)
    assert path.name == file_name
    assert path.read_bytes() == b"PK data"


def test_gated_model_error_explains_how_to_get_access(monkeypatch):
    gated_error = GatedRepoError("403 Client Error.\n\nCannot access gated repo", response=mock.MagicMock())
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=gated_error))
    with pytest.raises(ModelError, match=r"gated.*hf auth login"):
        locate_weights(ModelSpec("someone/gated", source="someone/gated"))


UNRELATED_FILE_NAMES = [
    "tokenizer.json",
    "LICENSE.txt",
    "._config.json",
    "._model.safetensors",
    "Zebra.json",
    "ema_model.safetensors",
]


def test_unrelated_files_in_the_model_directory_have_no_effect(images, models, tmp_path):
    model_directory = shutil.copytree(models["vit"], tmp_path / "vit")
    expected = shiftzoo.fit(images, zoo=model_directory, out=tmp_path / "run").predict_proba(images / "a")
    bundle = shutil.copytree(STORED_DIRECTORY / "1/bundle", tmp_path / "bundle")
    bundled_model_directory = next((bundle / "encoders").iterdir())
    for file_name in UNRELATED_FILE_NAMES:
        (model_directory / file_name).write_text("{}")
        (bundled_model_directory / file_name).write_text("{}")
    np.testing.assert_array_equal(shiftzoo.load(tmp_path / "run").predict_proba(images / "a"), expected)
    assert shiftzoo.load(bundle).predict(STORED_DIRECTORY / "1/images/a/red/0.png").label[0] == "red"


@pytest.mark.parametrize("sort_key", [str, str.lower], ids=["Linux order", "Windows order"])
def test_format_1_fingerprint_of_additional_files_is_recognized(sort_key, models, tmp_path):
    directory = shutil.copytree(models["vit"], tmp_path / "vit")
    (directory / "Zebra.json").write_text("{}")
    names = sorted((path.name for path in directory.iterdir()), key=sort_key)
    digests = [repr(hashlib.sha256((directory / name).read_bytes()).digest()[:16]) for name in names]
    fingerprint = compute_json_digest(["", "", "", False, names, digests])
    (directory / "LICENSE.txt").write_text("added after the fingerprint")
    spec = ModelSpec("vit", source=str(directory))
    assert locate_weights(spec, preprocessing_version=1, pinned_fingerprint=fingerprint).fingerprint == fingerprint


def test_files_pinned_by_a_format_1_run_are_downloaded_if_missing(models, tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = shutil.copytree(models["vit"], tmp_path / "models--someone--vit/snapshots" / commit)

    def download_snapshot(*_, **__):
        (snapshot / "tokenizer.json").write_text("{}")
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    contents = {path.name: path.read_bytes() for path in snapshot.iterdir()} | {"tokenizer.json": b"{}"}
    names = sorted(contents)
    fingerprint = compute_json_digest(
        ["", "", "", False, names, [repr(compute_digest(contents[name])) for name in names]]
    )
    spec = ModelSpec("vit", "transformers", source="someone/vit")
    assert (
        locate_weights(spec, commit, preprocessing_version=1, pinned_fingerprint=fingerprint).fingerprint == fingerprint
    )
