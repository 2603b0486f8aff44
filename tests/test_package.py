"""Importing and using the package leaves the caller's global state unchanged."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import shiftzoo

# The dependencies are imported before the first snapshot, since some of them change global state themselves.
IMPORT_SCRIPT = """
import json, logging, os, sys, warnings
import numpy, pandas, scipy.optimize, scipy.sparse, sklearn.base, torch, torch.utils.flop_counter
from PIL import Image, ImageFile

def get_global_state():
    return {
        "torch thread count": torch.get_num_threads(),
        "torch grad mode": torch.is_grad_enabled(),
        "torch random state": torch.get_rng_state().tolist(),
        "numpy random state": numpy.random.get_state()[1].tolist(),
        "warning filters": list(warnings.filters),
        "root log handlers": list(logging.root.handlers),
        "Pillow pixel limit": Image.MAX_IMAGE_PIXELS,
        "Pillow truncated images": ImageFile.LOAD_TRUNCATED_IMAGES,
        "scikit-learn config": sklearn.get_config(),
        **{f"${name}": value for name, value in os.environ.items()},
    }

before = get_global_state()
from shiftzoo import *
after = get_global_state()
changes = {name: after.get(name) for name in before | after if before.get(name) != after.get(name)}
print(json.dumps({"changes": changes, "has_onnxruntime": "onnxruntime" in sys.modules}, default=repr))
"""
# What the interpreter needs to start and to find the package.
INHERITED_VARIABLES = ("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH", "SYSTEMROOT")


@pytest.fixture
def two_threads():
    """Set PyTorch's thread count to 2 for one test."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original_thread_count)


def test_import_changes_no_global_state_except_onnxruntime_telemetry():
    # This process has imported shiftzoo, so its environment already has every variable that the import sets.
    environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    output = subprocess.check_output([sys.executable, "-c", IMPORT_SCRIPT], env=environment)
    result = json.loads(output)
    # docs/your-data.md documents this exception.
    assert result["changes"] == {"$ORT_DISABLE_TELEMETRY": "1"}
    # The variable has no effect on an ONNX Runtime that was imported before it was set.
    assert not result["has_onnxruntime"]


@pytest.mark.usefixtures("cache", "two_threads")
def test_fit_is_deterministic_and_preserves_random_state_and_thread_count(images, zoo):
    random_state = torch.get_rng_state()
    with torch.no_grad():
        first_predictor = shiftzoo.fit(images, zoo=zoo, method="both", seed=3)
        second_predictor = shiftzoo.fit(images, zoo=zoo, method="both", seed=3)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == 2
    np.testing.assert_array_equal(first_predictor.predict_proba(images), second_predictor.predict_proba(images))
