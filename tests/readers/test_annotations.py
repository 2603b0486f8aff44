"""Encoding of labels, domains and units."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import get_cli_error, make_shifted_features, normalize_whitespace, run_cli, write_images

import shiftzoo
from shiftzoo.data.names import match_names
from shiftzoo.readers import read_dataset


def write_text_table(directory, **columns):
    """Write a CSV file with `columns` and a constant text column, and return its path."""
    path = directory / "t.csv"
    pd.DataFrame({"text": "a", **columns}).to_csv(path, index=False)
    return path


def test_notations_of_an_integer_are_the_same_name(tmp_path):
    labels = ["1", "007", "10", "1.0", "7.0", "10.00", "1.5", "1.50"]
    units = ["5", "6", "7", "5.0", "8", "9", "", ""]
    table_path = write_text_table(tmp_path, label=labels, unit=units, domain=list("aaabbbbb"))
    dataset = read_dataset(table_path, unit_scope="all")
    assert dataset.classes == ("1", "1.5", "1.50", "007", "7.0", "10")
    assert dataset.units[0] == dataset.units[3]

    notations = ["12", "1.200000e+01", "12.000000", "12,0", "\uff11\uff12"]
    assert read_dataset(write_text_table(tmp_path, label=notations, domain="a")).classes == ("12",)


def test_letter_case_separates_classes_only_within_a_domain(tmp_path, models):
    root = write_images(tmp_path / "data", "ab", ("a", "A", "dog"), images_per_class=6)
    if len(list((root / "a").iterdir())) < 3:
        pytest.skip("the file system is case-insensitive")
    (root / "b/dog").rename(root / "b/DOG")
    features_directory = shiftzoo.extract(root, zoo=models["conv"], out=tmp_path / "features")
    predictor = shiftzoo.fit(features_directory)
    assert predictor.classes == ["A", "DOG", "a"]
    test_directory = write_images(tmp_path / "new", "c", ("a", "A", "dog"), seed=1)
    assert predictor.evaluate(test_directory).accuracy == 1
    assert match_names(["A", "a", "Dog"], ["a", "dog"]).tolist() == [-1, 0, 1]


def test_table_labels_that_differ_in_case_are_separated_merged_or_rejected(tmp_path):
    def read_classes(labels):
        domains = np.repeat(["x", "y"], len(labels))
        return read_dataset(write_text_table(tmp_path, label=labels * 2, domain=domains)).classes

    assert read_classes(["a", "A"] * 10) == ("A", "a")
    assert read_classes(["Dog"] + ["dog"] * 19) == ("dog",)
    table_path = write_text_table(tmp_path, label=["no", "No", "no", "no"], domain=list("xxyy"))
    assert len(read_dataset(table_path).classes) == 1
    with pytest.raises(shiftzoo.ShiftzooError, match="both of the labels 'Dog' and 'dog'"):
        read_classes(["Dog", "dog"] * 10)


def test_units_shared_between_domains_require_unit_scope(tmp_path):
    directory = make_shifted_features().write_directory(tmp_path / "data")
    patient_ids = np.r_[np.arange(80), np.arange(80), np.arange(80) + 60] // 2
    samples = pd.read_csv(directory / "samples.csv")
    samples.assign(unit=patient_ids).to_csv(directory / "samples.csv", index=False)
    arguments = ["fit", directory, "--out", tmp_path / "run"]
    message = get_cli_error(*arguments)
    assert "same patients" in message
    assert "--unit-scope domain" in message
    assert "--unit-scope all" in message
    assert "of 240 rows" in run_cli(*arguments, "--unit-scope", "domain").stdout
    assert "Not scored: 180 rows" in normalize_whitespace(run_cli(*arguments, "--unit-scope", "all").stdout)


def test_arrays_override_only_their_columns(images):
    frame = pd.DataFrame({"text": list("abcd"), "label": list("xxyy"), "domain": list("ppqq"), "unit": [1, 1, 2, 3]})
    dataset = read_dataset(frame, labels=list("uvuv"))
    assert dataset.classes == ("u", "v")
    assert dataset.domain_names == ("p", "q")
    assert dataset.units.tolist() == [0, 0, 1, 2]

    dataset = read_dataset(frame, domains=list("rrrs"))
    assert dataset.classes == ("x", "y")
    assert dataset.domain_names == ("r", "s")

    assert read_dataset(np.zeros((4, 2)), list("xxyy"), units=[7, 8, 8, 9]).units.tolist() == [0, 1, 1, 2]
    with pytest.raises(shiftzoo.ShiftzooError, match="pass `labels=` too"):
        read_dataset(images, domains=range(72))


@pytest.mark.parametrize(
    "classes", [np.arange(12), np.arange(12) / 2, np.array([False, True])], ids=["int", "float", "bool"]
)
def test_predictions_keep_the_type_of_python_labels(classes, tmp_path):
    data = make_shifted_features(rows_per_domain=120, class_count=len(classes))
    codes = np.array([int(name[1:]) for name in data.labels])
    labels = classes[codes]
    shiftzoo.fit(data.features, labels=labels, domains=data.domains).save(tmp_path / "run")
    predictor = shiftzoo.load(tmp_path / "run")
    assert predictor.classes == classes.tolist()
    assert (predictor.predict_proba(data.features).argmax(1) == codes).mean() > 0.95
    assert predictor.predict(data.features).label.dtype == classes.dtype
    noisy_features = {
        name: matrix + np.random.default_rng(0).normal(size=matrix.shape) for name, matrix in data.features.items()
    }
    assert predictor.evaluate(noisy_features, labels=labels).accuracy > 0.8


def test_labels_are_read_from_a_single_column_or_from_tensors():
    features = np.zeros((3, 2))
    labels = np.array([2, 0, 1])
    containers = [
        labels[:, None],
        list(torch.tensor(labels)),
        pd.DataFrame(labels),
        pd.Series(labels, dtype="category"),
    ]
    for container in containers:
        dataset = read_dataset(features, container)
        assert dataset.labels.tolist() == [2, 0, 1]
        assert dataset.classes == ("0", "1", "2")
        assert dataset.label_type == "int"
    with pytest.raises(shiftzoo.ShiftzooError, match="one value per row"):
        read_dataset(features, np.eye(3))
