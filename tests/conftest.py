"""Settings and fixtures that all tests share."""

import os

import numpy as np
import pytest
import timm
import torch
from helpers import write_images
from huggingface_hub import constants as hub_constants
from hypothesis import HealthCheck, settings

import shiftzoo

SLOW_TEST_FILES = ("test_pretrained.py", "test_ray.py", "test_files.py", "test_finetuning.py")

settings.register_profile(
    "quick", max_examples=15, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Some tests import ONNX Runtime directly, and it reads this variable on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Some tests download through timm or transformers, where a larger `HF_HUB_ETAG_TIMEOUT` can overflow a socket timeout.
hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, 600)
# Each pytest-xdist worker, with its subprocesses, gets one core.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """Run `SLOW_TEST_FILES` first, so that no worker is idle while they finish."""
    items.sort(key=lambda item: item.path.name not in SLOW_TEST_FILES)


@pytest.fixture(scope="session", autouse=True)
def _isolate_session_cache(tmp_path_factory):
    """Use a temporary cache directory instead of the user's."""
    os.environ["SHIFTZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache directory for one test."""
    cache_directory = tmp_path / "cache"
    monkeypatch.setenv("SHIFTZOO_CACHE", str(cache_directory))
    return cache_directory


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The directories of two tiny networks with random weights: "conv" from timm and "vit" from transformers."""
    import transformers

    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", num_classes=3, zero_init_last=False)
    resnet.pretrained_cfg |= {"input_size": (3, 32, 32), "crop_pct": 0.9}
    # A forward pass in training mode updates the running statistics, so that the batch norms are not the identity.
    resnet(torch.randn(8, 3, 32, 32))
    timm.models.save_for_hf(resnet, root / "conv", safe_serialization=True)

    vit_config = transformers.ViTConfig(
        hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, image_size=32, patch_size=8
    )
    transformers.ViTForImageClassification(vit_config).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(root / "vit")
    return {name: str(root / name) for name in ("conv", "vit")}


@pytest.fixture(scope="session")
def zoo(models):
    """Both tiny networks, as a value for `zoo=` or `--zoo`."""
    return ",".join(models.values())


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """An image directory with the domains a, b and c, and the classes green and red."""
    return write_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def run(images, zoo, tmp_path_factory):
    """The directory of a run that was fitted on `images` with the test domain c."""
    run_directory = tmp_path_factory.mktemp("fitted") / "run"
    shiftzoo.fit(images, zoo=zoo, test_domain="c", out=run_directory)
    return run_directory


@pytest.fixture
def rng():
    """A NumPy random generator with the seed 0."""
    return np.random.default_rng(0)
