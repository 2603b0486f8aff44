import numpy as np
import pytest
import timm
from helpers import make_color_image, save_image

import shiftzoo


@pytest.mark.parametrize("size", [(200, 40), (40, 200), (64, 48)])
def test_subject_at_the_edge_of_a_non_square_image_is_not_cropped(size, tmp_path, models, rng):
    subject_size = [length // 7 if length == max(size) else length for length in size]
    for index in range(96):
        image = make_color_image(2, rng, size)
        image.paste(make_color_image(index % 2, rng, subject_size))
        save_image(image, tmp_path / f"data/{index // 32}/{index % 2}/{index}.png")
    options = {"zoo": models["conv"], "test_domain": "2", "tune": "off"}
    crop_predictor = shiftzoo.fit(tmp_path / "data", resize="crop", **options)
    default_predictor = shiftzoo.fit(tmp_path / "data", **options)
    assert crop_predictor.results.expected < 0.75
    assert default_predictor.results.expected > 0.9
    assert default_predictor.evaluate(tmp_path / "data/2").accuracy > 0.9
    assert "resized whole" in default_predictor.summary()


def test_run_keeps_its_preprocessing_when_the_library_default_changes(images, models, tmp_path, monkeypatch):
    expected = shiftzoo.fit(images, zoo=models["conv"], out=tmp_path / "run").embed(images / "a")
    resolve_config = timm.data.resolve_model_data_config
    monkeypatch.setattr(
        timm.data, "resolve_model_data_config", lambda network: resolve_config(network) | {"crop_pct": 0.5}
    )
    np.testing.assert_array_equal(shiftzoo.load(tmp_path / "run").embed(images / "a"), expected)
