"""The exported ONNX file: its outputs, its preprocessing, and its verification."""

import json
import re
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import onnx
import pytest
import tifffile
from helpers import make_color_image, make_swapped_icc_profile
from PIL import Image

import shiftzoo
from shiftzoo.encoders.encoder import open_session
from shiftzoo.encoders.preprocessing import Preprocessing
from shiftzoo.export import onnx_model


@pytest.mark.parametrize("options", [{"method": "ensemble-erm"}, {"resize": "whole"}], ids=str)
def test_onnx_probabilities_match_predictor(options, images, zoo, tmp_path, rng):
    import onnxruntime

    predictor = shiftzoo.fit(images, zoo=zoo, **options)
    predictor.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["green", "red"]
    sizes = [(40, 36), (20, 77), (301, 200), (32, 32)]
    pil_images = [make_color_image(index, rng, size) for index, size in enumerate(sizes)]
    actual = [session.run(None, {"image": np.asarray(image)})[0] for image in pil_images]
    np.testing.assert_allclose(actual, predictor.predict_proba(pil_images), atol=0.01)
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize("pixel_range", [None, (-1000, 3000)], ids=["8-bit run", "CT run"])
def test_documented_example_decodes_images_as_predictor_does(pixel_range, images, models, tmp_path, rng, monkeypatch):
    monkeypatch.chdir(tmp_path)
    predictor = shiftzoo.fit(images, zoo=models["vit"], pixel_range=pixel_range)
    predictor.export("model.onnx")
    markdown = (Path(__file__).parents[2] / "docs/your-data.md").read_text()
    code_blocks = re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)
    (example,) = [code for code in code_blocks if "onnxruntime" in code]
    rgb_pixels = np.asarray(make_color_image(0, rng, (32, 32)))
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotated by 90 degrees
    alpha = np.where(np.arange(32) < 20, 0, np.full((32, 32), 255)).astype(np.uint8)
    writers = [
        lambda file: Image.fromarray(np.dstack([rgb_pixels, alpha])).save(file, "PNG"),
        lambda file: Image.fromarray(rgb_pixels).save(file, "JPEG", icc_profile=make_swapped_icc_profile(), exif=exif),
        lambda file: Image.fromarray(rgb_pixels).quantize(4).save(file, "PNG", transparency=0),
        lambda file: file.write(imagecodecs.png_encode(rgb_pixels[..., 0].astype(np.uint16) * 16)),
        lambda file: tifffile.imwrite(file, rgb_pixels.astype(np.uint16) * 16),
    ]
    for write_image in writers:
        with Path("photo.jpg").open("wb") as file:
            write_image(file)
        namespace = {}
        exec(example, namespace)
        expected = predictor.predict_proba("photo.jpg")[0]
        np.testing.assert_allclose(np.log(namespace["probabilities"]), np.log(expected), atol=0.02)


def test_adapted_run_exports_flags(run, tmp_path, rng):
    import onnxruntime

    site_images = [make_color_image(index % 2, rng, (32, 32)) for index in range(40)]
    adapted = shiftzoo.load(run).adapt(site_images, ["red", "green"] * 20, target_accuracy=0.9, tune="off")
    session = onnxruntime.InferenceSession(adapted.export(tmp_path / "model.onnx"))
    ood_image = make_color_image(2, rng, (32, 32))
    pil_images = [*site_images[:6], ood_image]
    flag_names = ["unfamiliar", "accepted"]
    actual = np.array([session.run(flag_names, {"image": np.asarray(image)}) for image in pil_images]).tolist()
    assert actual == adapted.predict(pil_images)[flag_names].to_numpy().tolist()
    assert actual[0] == [False, True]
    assert actual[-1] == [True, False]


def test_file_that_fails_verification_is_not_written(run, tmp_path, monkeypatch):
    build_nodes = onnx_model._build_preprocessing_nodes

    def build_nodes_with_wrong_mean(preprocessing, output_name):
        return build_nodes(replace(preprocessing, mean=(3, -3, 0)), output_name)

    monkeypatch.setattr(onnx_model, "_build_preprocessing_nodes", build_nodes_with_wrong_mean)
    with pytest.raises(shiftzoo.ShiftzooError, match="would not give this run's labels"):
        shiftzoo.load(run).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("size", [(19, 23), (101, 77), (101, 40), (35, 21)])
def test_onnx_resize_matches_pillow_on_sharp_edges(size, rng):
    preprocessing = Preprocessing((32, 32), (32, 32), "bicubic", (0,) * 3, (1 / 255,) * 3)
    graph = onnx.helper.make_graph(
        nodes=onnx_model._build_preprocessing_nodes(preprocessing, "pixels"),
        name="resize",
        inputs=[onnx.helper.make_tensor_value_info("image", onnx.TensorProto.UINT8, [*size, 3])],
        outputs=[onnx.helper.make_tensor_value_info("pixels", onnx.TensorProto.FLOAT, None)],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10)
    binary_image = 255 * rng.integers(2, size=(*size, 3), dtype=np.uint8)
    (batch,) = open_session(model.SerializeToString()).run(None, {"image": binary_image})
    (channels_first,) = batch
    expected = preprocessing.resize_and_crop(Image.fromarray(binary_image))
    assert np.abs(channels_first.transpose(1, 2, 0) - expected).mean() < 0.01


def test_verification_fails_if_one_image_differs(run, tmp_path, monkeypatch):
    class FaultySession:
        def __init__(self, path, thread_count):
            self.session = open_session(path, thread_count)

        def run(self, output_names, inputs):
            probabilities, *flags = self.session.run(output_names, inputs)
            if inputs["image"].shape[0] == 500:  # only one of the verification images has this height
                probabilities = probabilities + 0.1
            return [probabilities, *flags]

    monkeypatch.setattr(onnx_model, "open_session", FaultySession)
    with pytest.raises(shiftzoo.ShiftzooError, match=r"differ by up to 0\.1"):
        shiftzoo.load(run).export(tmp_path / "model.onnx")


def test_oversized_network_is_rejected_before_tracing(run, tmp_path, monkeypatch):
    monkeypatch.setattr("shiftzoo.runtime.limits.MAX_ONNX_MEGABYTES", -1)
    monkeypatch.setattr("shiftzoo.export.onnx_model.trace_network", None)
    with pytest.raises(shiftzoo.ShiftzooError, match=r"ONNX file.*Export a bundle"):
        shiftzoo.load(run).export(tmp_path / "model.onnx")
