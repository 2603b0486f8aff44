import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import make_color_image, run_cli, write_images
from PIL import Image

import shiftzoo
from shiftzoo.runtime.errors import ShiftzooError


@pytest.fixture(scope="module")
def int8_run(images, models, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("int8") / "run"
    run_cli("fit", images, "--zoo", models["conv"], "--test-domain", "c", "--precision", "int8", "--out", run_directory)
    return run_directory


def test_int8_features_do_not_depend_on_the_other_images(int8_run, rng):
    predictor = shiftzoo.load(int8_run)
    inputs = [make_color_image(color_index, rng) for color_index in range(5)]
    batch_features = predictor.embed([Image.new("RGB", (40, 40), "white"), *inputs])[1:]
    single_features = np.concatenate([predictor.embed([image]) for image in inputs])
    assert np.array_equal(batch_features, single_features)
    assert not np.allclose(batch_features, shiftzoo.load(int8_run, precision="float32").embed(inputs), atol=1e-5)


def test_held_out_domain_does_not_affect_the_quantized_model(int8_run, models, cache, tmp_path, rng):
    data_directory = write_images(tmp_path / "data")
    for path in (data_directory / "c").glob("*/*"):
        make_color_image(2, rng).save(path)
    predictor = shiftzoo.fit(data_directory, zoo=models["conv"], test_domain="c", precision="int8")
    features = predictor.embed(data_directory / "a")
    expected = shiftzoo.load(int8_run).predict_proba(features)
    np.testing.assert_allclose(predictor.predict_proba(features), expected, atol=1e-4)


def test_only_low_margin_rows_are_recomputed_in_float32(int8_run, rng):
    int8_predictor = shiftzoo.load(int8_run)
    float32_predictor = shiftzoo.load(int8_run, precision="float32")
    red_image = make_color_image(0, rng)
    green_image = make_color_image(1, rng)
    lower_alpha = 0.0
    upper_alpha = 1.0
    for _ in range(8):  # bisect to the decision boundary
        alpha = (lower_alpha + upper_alpha) / 2
        if float32_predictor.predict([Image.blend(red_image, green_image, alpha)]).label[0] == "red":
            lower_alpha = alpha
        else:
            upper_alpha = alpha
    blends = [Image.blend(red_image, green_image, lower_alpha + offset) for offset in np.linspace(-0.01, 0.01, 9)]
    inputs = [red_image, green_image, *blends]

    actual = int8_predictor.predict_proba(inputs)
    expected = float32_predictor.predict_proba(inputs)
    assert np.array_equal(actual.argmax(1), expected.argmax(1))
    np.testing.assert_allclose(actual[6], expected[6], atol=1e-4)
    assert np.array_equal(actual[:2], int8_predictor.predict_proba(int8_predictor.embed(inputs))[:2])


def test_auto_selects_int8_only_above_both_thresholds(images, models, monkeypatch):
    def get_fitted_precision(**options):
        return shiftzoo.fit(images, zoo=models["conv"], **options).models["conv"].key.precision

    monkeypatch.setattr("shiftzoo.encoders.precision._INT8_MIN_ROW_COUNT", 60)
    assert get_fitted_precision() != "int8"
    monkeypatch.setattr("shiftzoo.encoders.precision._INT8_MIN_GFLOPS", 0)
    assert get_fitted_precision() == "int8"
    assert get_fitted_precision(precision="bfloat16") == "bfloat16"
    assert get_fitted_precision(test_domain="c") != "int8"


def test_invalid_precision_is_rejected(run, images):
    assert (
        "is not one of 'auto', 'int8'"
        in run_cli("predict", run, images, "--precision", "int4", expected_status=2).stderr
    )
    with pytest.raises(ShiftzooError, match="only on a CPU"):
        shiftzoo.fit(images, precision="int8", device="cuda")


AUDITED_PREDICTION_SCRIPT = """
import os, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print("SOCKET", event))
import shiftzoo
print(shiftzoo.load(sys.argv[1]).predict(sys.argv[2]).label[0], {"timm", "transformers"} & set(sys.modules))
if os.path.isdir("/proc/self/fd"):  # the audit hook does not see sockets that native code opens
    print(*("SOCKET" for entry in os.scandir("/proc/self/fd") if "socket" in os.readlink(entry)))
"""


def test_cached_model_predicts_without_model_library_socket_or_telemetry_file(int8_run, tmp_path, rng):
    make_color_image(0, rng).save(tmp_path / "new.png")
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_"))}
    environment["HOME"] = str(home_directory)
    command = [sys.executable, "-c", AUDITED_PREDICTION_SCRIPT, int8_run, tmp_path / "new.png"]
    process = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert process.stdout.strip() == "red set()", process.stderr
    assert not list(home_directory.iterdir())


def test_labeled_images_are_recognized_by_digest_when_int8_features_differ(int8_run, tmp_path):
    site_directory = write_images(tmp_path / "site", domains="d", seed=5)
    paths = sorted(site_directory.glob("d/*/[0-2].png"))
    adapted = shiftzoo.load(int8_run).adapt(paths, [path.parent.name for path in paths])
    adapted.run.site.labels.features.add_(100)
    reloaded = shiftzoo.load(adapted.save(tmp_path / "adapted"))
    assert reloaded.evaluate(site_directory).copies_dropped == 6
    assert len(reloaded.pick(site_directory, 24)) == 18
    assert len(reloaded.adapt(paths[:2], ["red", "red"]).run.site.labels) == 6
