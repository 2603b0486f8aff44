import json
from dataclasses import replace

import pytest
from helpers import STORED_DIRECTORY

import shiftzoo
from shiftzoo.features.records import read_model_records


def read_records(directory):
    return read_model_records(json.loads((directory / "manifest.json").read_text()))


def test_run_and_features_directory_record_the_same_key(images, models, tmp_path):
    for resize in ("crop", "whole"):
        shiftzoo.extract(images, zoo=models["conv"], resize=resize, out=tmp_path / resize)
    crop_record = read_records(tmp_path / "crop")["conv"]
    whole_record = read_records(tmp_path / "whole")["conv"]
    predictor = shiftzoo.fit(images, zoo=models["conv"], out=tmp_path / "run")
    assert read_records(tmp_path / "run")["conv"].key == predictor.models["conv"].key == crop_record.key

    compatible_key = replace(crop_record.key, precision="other", recipe=1)
    assert replace(crop_record, key=compatible_key).describe_difference(crop_record) is None
    assert whole_record.describe_difference(crop_record) == "a setting other than `resize='crop'`"
    with pytest.raises(shiftzoo.ShiftzooError, match="other than `resize="):
        predictor.predict(tmp_path / "whole")


def test_format_1_record_is_converted_to_a_key():
    key = read_records(STORED_DIRECTORY / "1/features")["tiny"].key
    assert (key.weights, key.precision, key.recipe) == ("2742d6faced6b5ca7c64b0077f7d2847", "float32", 1)
    assert (key.preprocessing.size, key.preprocessing.mean) == ((16, 16), (0.5, 0.5, 0.5))
