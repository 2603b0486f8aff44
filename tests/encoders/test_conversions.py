import errno

import numpy as np
import pytest
import torch
from torch import nn

import shiftzoo
from shiftzoo import TorchModel
from shiftzoo.encoders import onnx_conversion
from shiftzoo.encoders.catalogue import resolve_model
from shiftzoo.encoders.pool import open_pool
from shiftzoo.encoders.weights import locate_weights
from shiftzoo.runtime.errors import ModelError


def make_model(*extra_layers):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), *extra_layers, nn.AdaptiveAvgPool2d(2)
    )
    return TorchModel(network, "custom", size=16)


def make_conversion():
    weights = locate_weights(resolve_model(make_model()))
    return open_pool("cpu", precision="int8").get_conversion(weights)


def write_stub_graph(encoder, graph_path):
    graph_path.write_bytes(b"a graph")


def test_model_is_converted_once_and_again_if_its_graph_is_corrupt(cache, monkeypatch):
    conversion = make_conversion()
    assert conversion.try_convert("int8") is None
    weights_path = conversion.get_graph_path("int8").with_suffix(".weights")
    original_content = weights_path.read_bytes()
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: pytest.fail("The network was traced again."))
    weights_path.write_bytes(original_content[::-1])
    assert not make_conversion().is_converted("int8")
    assert make_conversion().try_convert("int8") is None
    assert weights_path.read_bytes() == original_content


class DataDependentBranch(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class NoiseAmplifier(nn.Module):
    def forward(self, x):
        return (300 * x).sin()


@pytest.mark.parametrize(
    ("layer_class", "message"), [(DataDependentBranch, "cannot export"), (NoiseAmplifier, "changes its features")]
)
def test_unconvertible_model_runs_in_pytorch_and_is_not_retried(
    layer_class, message, images, cache, caplog, monkeypatch
):
    caplog.set_level("INFO", "shiftzoo")
    predictor = shiftzoo.fit(images, zoo=[make_model(layer_class())], precision="int8", tune="off")
    assert predictor.models["custom"].key.precision != "int8"
    assert message in caplog.text
    monkeypatch.setattr(onnx_conversion, "write_float32", lambda *_: pytest.fail("The conversion was retried."))
    monkeypatch.setattr(onnx_conversion, "write_int8", lambda *_: pytest.fail("The conversion was retried."))
    assert np.isfinite(predictor.predict_proba(images)).all()


def test_full_disk_error_is_not_cached(cache, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(onnx_conversion, "write_float32", raise_disk_full)
    assert "No space left" in make_conversion().try_convert("float32")
    monkeypatch.setattr(onnx_conversion, "write_float32", write_stub_graph)
    assert make_conversion().try_convert("float32") is None


@pytest.mark.parametrize(
    "error",
    [MemoryError(), RuntimeError("std::bad_alloc"), ModelError("PyTorch cannot export this: can't allocate memory")],
    ids=repr,
)
def test_out_of_memory_error_is_not_cached(error, cache, monkeypatch):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(onnx_conversion, "write_float32", raise_error)
    assert make_conversion().try_convert("int8")
    monkeypatch.setattr(onnx_conversion, "write_float32", write_stub_graph)
    assert make_conversion().try_convert("float32") is None
