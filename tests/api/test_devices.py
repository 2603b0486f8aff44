"""Every command keeps its tensors on the requested device, and gives the same results there as on the CPU."""

import contextlib

import numpy as np
import pytest
import torch
from fake_cuda import FakeCudaMode
from helpers import make_shifted_features, make_shortcut_features, write_striped_images

import shiftzoo
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.registry import DEFAULT_METHODS
from shiftzoo.runtime.device import CPU, get_native_precision, resolve_device, resolve_encoder_device


@pytest.fixture
def enable_cuda(monkeypatch):
    """Return a context manager in which `device="cuda"` works: on a real GPU if there is one, and else emulated."""
    if torch.cuda.is_available():
        return contextlib.nullcontext

    @contextlib.contextmanager
    def emulate_cuda():
        with monkeypatch.context() as patch, FakeCudaMode() as mode:
            patch.setattr(torch.cuda, "device_count", lambda: 1)
            patch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
            patch.setattr(torch, "get_num_threads", lambda: 1)
            yield
        assert mode.cuda_operation_count > 0

    return emulate_cuda


def test_tensor_on_wrong_device_raises(enable_cuda):
    with enable_cuda():
        cuda_tensor = torch.ones(3, device="cuda") * 2
        cpu_tensor = torch.ones(3)
        assert (cuda_tensor.cpu() + cpu_tensor).numpy().tolist() == [3, 3, 3]
        with pytest.raises(RuntimeError, match="device"):
            cuda_tensor + cpu_tensor
        with pytest.raises(RuntimeError, match="device"):
            cpu_tensor[cuda_tensor.long()]
        with pytest.raises(TypeError):
            np.asarray(cuda_tensor)


@pytest.mark.parametrize(("method", "head"), [("auto", "linear"), ("both", "linear"), ("both", "mlp")])
def test_fit_on_cuda_matches_cpu(enable_cuda, method, head, monkeypatch):
    monkeypatch.setattr(Schedule, "steps", 150)
    data = make_shortcut_features(rows_per_domain=60)
    options = data.fit_kwargs | {"method": method, "head": head, "test_domain": "new"}
    with enable_cuda():
        actual = shiftzoo.fit(**options, device="cuda").predict_proba(data.features)
    expected = shiftzoo.fit(**options, device="cpu").predict_proba(data.features)
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_profile_and_estimator_on_cuda_match_cpu(enable_cuda):
    data = make_shifted_features()
    features = np.hstack(list(data.features.values()))

    def compute_outputs(device):
        table = shiftzoo.profile(**data.fit_kwargs, device=device).to_frame()
        estimator = shiftzoo.ZooClassifier([24, 24], device=device).fit(features, data.labels, data.domains)
        return np.append(table[["score", "diversity_shift", "correlation_shift"]], estimator.predict_proba(features))

    with enable_cuda():
        actual = compute_outputs("cuda")
    np.testing.assert_allclose(actual, compute_outputs("cpu"), atol=0.02)


def test_benchmark_on_cuda_matches_cpu_for_every_method(enable_cuda, monkeypatch):
    monkeypatch.setattr(Schedule, "steps", 12)
    monkeypatch.setattr(Schedule, "checkpoints", [3, 6, 9, 12])
    options = make_shifted_features(rows_per_domain=40).fit_kwargs | {"trials": 1, "test_domain": "c"}
    with enable_cuda():
        actual = shiftzoo.benchmark(**options, device="cuda").to_frame().accuracy
    expected = shiftzoo.benchmark(**options, device="cpu").to_frame().accuracy
    assert list(actual.index) == DEFAULT_METHODS
    np.testing.assert_allclose(actual, expected, atol=0.1)


def test_features_and_labels_on_cuda_match_cpu(enable_cuda, images, zoo, run, tmp_path):
    with enable_cuda():
        cuda_directory = shiftzoo.extract(images, zoo=zoo, out=tmp_path / "cuda", device="cuda")
        cuda_labels = shiftzoo.load(run, device="cuda").predict(images).label
    cpu_directory = shiftzoo.extract(images, zoo=zoo, out=tmp_path / "cpu", device="cpu")
    for file_name in ("conv.npy", "vit.npy"):
        cuda_features = torch.tensor(np.load(cuda_directory / file_name))
        cpu_features = torch.tensor(np.load(cpu_directory / file_name))
        assert torch.cosine_similarity(cuda_features, cpu_features).min() > 0.998
    assert cuda_labels.equals(shiftzoo.load(run, device="cpu").predict(images).label)


def test_finetuning_on_cuda_learns_task(enable_cuda, models, tmp_path):
    directory = write_striped_images(tmp_path / "striped")
    options = {"zoo": models["vit"], "test_domain": "c", "tune_plan": f"{models['conv']},32,20", "device": "cuda"}
    benchmark_options = {"methods": "arm,swad", "trials": 1, "search": "none", "selection": "training-domain"}
    with enable_cuda():
        shiftzoo.fit(directory, **options, out=tmp_path / "run")
        table = shiftzoo.benchmark(directory, **options, **benchmark_options, tune="on", precision="float32").to_frame()
    predictor = shiftzoo.load(tmp_path / "run", device="cpu")
    assert predictor.evaluate(directory / "c", one_domain=True).accuracy > 0.85
    assert table.accuracy.min() > 0.75


def test_adapt_trains_a_network_on_cuda(enable_cuda, models, tmp_path, monkeypatch):
    monkeypatch.setattr("shiftzoo.adaptation.site_network._MIN_STEPS_PER_ROUND", 6)
    directory = write_striped_images(tmp_path / "striped")
    shiftzoo.fit(directory, zoo=models["conv"], test_domain="c", tune="off", out=tmp_path / "run")
    with enable_cuda():
        predictor = shiftzoo.load(tmp_path / "run", device="cuda", precision="float32")
        predictor.adapt(directory / "c", class_priors="training", tune="on", out=tmp_path / "adapted")
    adapted = shiftzoo.load(tmp_path / "adapted", device="cpu")
    assert adapted.verdict.tuning.steps == [42, 42, 42, 18]
    assert adapted.evaluate(directory / "c", one_domain=True).accuracy > 0.7


def test_native_precision_depends_on_selected_gpu(monkeypatch):
    capabilities = [(7, 5), (9, 0)]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index])
    assert get_native_precision(torch.device("cuda", 0)) == "float32"
    assert get_native_precision(torch.device("cuda", 1)) == "bfloat16"


def test_mps_runs_only_encoders(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_encoder_device("mps").type == "mps"
    assert resolve_device("mps") == CPU
