"""A real two-node cluster on loopback gives the local results, also when a worker dies."""

import os
import signal

import numpy as np
import pytest
import torch
from helpers import make_shifted_features, run_cli, write_images

import shiftzoo
from shiftzoo.encoders import pool
from shiftzoo.runtime.parallel import map_in_order

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray's head asks cloud metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds to loopback on every system
        patch.setenv("RAY_AUTH_MODE", "disabled")
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 2**28, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        cluster.add_node(**node, num_gpus=1)  # a logical resource, which needs no real GPU
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address
        ray.shutdown()
        cluster.shutdown()


def test_extraction_survives_a_killed_worker(address, models, tmp_path, monkeypatch):
    images = write_images(tmp_path / "data", images_per_class=60)
    driver_pid = os.getpid()
    marker_path = tmp_path / "killed"

    class CrashingNetwork(torch.nn.Module):
        call_count = 0

        def forward(self, x):
            self.call_count += 1
            if os.getpid() != driver_pid:
                import ray

                (tmp_path / f"node-{ray.get_runtime_context().get_node_id()}").touch()
                if self.call_count == 9 and not marker_path.exists():
                    marker_path.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            return x.mean(3)

    zoo = [models["conv"], shiftzoo.TorchModel(CrashingNetwork(), "crashing", size=8)]
    for name, ray in (("local", None), ("remote", address)):
        monkeypatch.setenv("SHIFTZOO_CACHE", str(tmp_path / f"cache-{name}"))
        shiftzoo.extract(images, zoo=zoo, out=tmp_path / name, ray=ray)
    assert marker_path.exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    for file_name in ("conv.npy", "crashing.npy"):
        expected = np.load(tmp_path / "local" / file_name)
        np.testing.assert_allclose(np.load(tmp_path / "remote" / file_name), expected, atol=1e-5)


def test_sweeps_and_benchmarks_match_a_local_run(address, tmp_path, monkeypatch):
    data = make_shifted_features()
    local_predictor = shiftzoo.fit(**data.fit_kwargs, method="both", ray=None)
    remote_predictor = shiftzoo.fit(**data.fit_kwargs, method="both", ray=address)
    expected = local_predictor.predict_proba(data.features)
    np.testing.assert_allclose(remote_predictor.predict_proba(data.features), expected, atol=1e-4)

    data_directory = data.write_directory(tmp_path / "data")
    outputs = {}
    for name, options in (("local", []), ("remote", ["--ray", address])):
        monkeypatch.setenv("SHIFTZOO_CACHE", str(tmp_path / f"cache-{name}"))
        outputs[name] = run_cli("benchmark", data_directory, "--methods", "auto,vrex", "--trials", 1, *options).stdout
    assert outputs["remote"] == outputs["local"]


def test_gpu_worker_is_reused_across_tasks(address):
    worker_pids = set(map_in_order(lambda job: os.getpid(), range(3), ray_address=address, use_gpu=True))
    assert len(worker_pids) == 1


def test_hardware_is_detected_on_a_worker_that_has_a_gpu(address, monkeypatch):
    def detect_fake_hardware(device_name):
        import ray

        return (torch.device("cuda"), "bfloat16") if ray.get_gpu_ids() else (torch.device("cpu"), "float32")

    monkeypatch.setattr(pool, "_detect_hardware", detect_fake_hardware)
    precisions = [pool.open_pool(device_name, address).precision for device_name in ("auto", "cuda", "cpu")]
    assert precisions == ["bfloat16", "bfloat16", "float32"]


def test_workers_compute_the_same_int8_features(address, images, models, tmp_path, monkeypatch):
    def extract_features(name, **options):
        monkeypatch.setenv("SHIFTZOO_CACHE", str(tmp_path / f"{name}-cache"))
        directory = shiftzoo.extract(images, zoo=models["vit"], out=tmp_path / name, precision="int8", **options)
        return np.load(directory / "vit.npy")

    np.testing.assert_allclose(extract_features("cluster", ray=address), extract_features("local"), atol=1e-5)
