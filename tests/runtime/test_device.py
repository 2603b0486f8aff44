"""Thread limits, serialized GPU access, and recovery from out-of-memory errors."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import load_cpu_encoder, load_trainable_encoder, make_color_image

from shiftzoo.runtime import device


def test_cpu_quota_limits_thread_count(monkeypatch):
    thread_counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(device, "_count_usable_cores", lambda: 3)
    device.resolve_device("cpu")
    assert thread_counts == [3]


def test_use_device_serializes_gpu_access_and_disables_tf32():
    active_jobs = []
    observed_states = []
    original_precision = torch.backends.cudnn.conv.fp32_precision

    def run_job(index):
        with device.use_device(torch.device("mps")):
            active_jobs.append(index)
            time.sleep(0.005)
            observed_states.append((len(active_jobs), torch.backends.cudnn.conv.fp32_precision))
            active_jobs.pop()

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_job, range(8)))
    assert observed_states == [(1, "ieee")] * 8
    assert torch.backends.cudnn.conv.fp32_precision == original_precision


@pytest.mark.parametrize("stage", ["extraction", "tuning"])
def test_batch_size_halves_on_mps_out_of_memory_error(stage, models, rng):
    def require_small_batch(module, inputs):
        if len(inputs[0]) > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")

    images = [make_color_image(index, rng) for index in range(8)]
    if stage == "tuning":
        model, dataset = load_trainable_encoder(models["conv"], images, [0, 1] * 4)
        network = model.module

        def extract_features():
            return model.extract_features(dataset.row_ids)
    else:
        encoder = load_cpu_encoder(models["conv"])
        network = encoder.network

        def extract_features():
            return encoder.encode([encoder.prepare(image) for image in images])

    expected = extract_features()
    network.register_forward_pre_hook(require_small_batch)
    torch.testing.assert_close(extract_features(), expected, atol=1e-4, rtol=1e-4)
