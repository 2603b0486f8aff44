"""Each export format of the same images and labels gives the same dataset as domain/class/image."""

import itertools
import json
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import get_cli_error, make_color_image, make_textured_image, normalize_whitespace, run_cli, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shiftzoo
from shiftzoo.readers import read_dataset

DOMAINS = ("berlin", "lagos", "lima")
CLASSES = ("cat", "dog")


@dataclass(frozen=True)
class Row:
    """A sample. Its fields are the placeholders in path and cell patterns."""

    index: int
    domain: str
    label: str
    split: str


ROWS = [
    Row(index, domain, label, "test" if number == 3 else "train")
    for index, (domain, label, number) in enumerate(itertools.product(DOMAINS, CLASSES, range(4)))
]


def write_files(root, pattern):
    """Write each row's index as its file's content, since reading a layout decodes nothing."""
    for row in ROWS:
        path = root / pattern.format(**vars(row))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(row.index))
    return root


def write_table(path, /, rows=ROWS, **patterns):
    """Write a table with a column for each of `patterns`, in the format that the suffix of `path` specifies."""
    records = [{column: pattern.format(**vars(row)) for column, pattern in patterns.items()} for row in rows]
    frame = pd.DataFrame(records)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    else:
        frame.to_csv(path, index=False)
    return path


def assert_rows(data, has_domains=True, has_split=False):
    """Assert that `data` has exactly the samples in `ROWS`, with their domains, labels and splits."""
    encoded_rows = zip(data.row_ids, data.domains, data.labels, data.in_test_split, strict=True)
    actual = {
        int(data.inputs.items[row_id].read_text()): (data.domain_names[domain], data.classes[label], is_test)
        for row_id, domain, label, is_test in encoded_rows
    }
    expected = {
        row.index: (row.domain if has_domains else "all", row.label, has_split and row.split == "test") for row in ROWS
    }
    assert actual == expected
    assert len(data) == len(ROWS)


def assert_contains_all(text, *substrings):
    """Assert that each of `substrings` occurs in `text`."""
    for substring in substrings:
        assert substring in text


@pytest.mark.parametrize(
    "pattern",
    [
        "archive/{domain}/{label}/{index}.jpg",
        "download/data/v2/{domain}/{label}/{index}.jpg",
        "{domain}/images/{label}/{index}.jpg",
        "{domain}/{domain}/{label}/{index}.jpg",
        "{domain}/{label}/images/{index}.jpg",
        "archive/{split}/{domain}/images/{label}/{index}.jpg",
        "seg_{split}/{domain}/{label}/{index}.jpg",
        "seg_{split}/seg_{split}/{domain}/{label}/{index}.jpg",
        "{domain}/{split}_data/{label}/{index}.jpg",
    ],
)
def test_redundant_levels_are_ignored_and_splits_are_detected(pattern, tmp_path):
    data = read_dataset(write_files(tmp_path, pattern))
    assert_rows(data, has_split="{split}" in pattern)
    assert len(set(data.units)) == len(ROWS)


@given(st.lists(st.sampled_from(["data", "export 2", "images"]), max_size=3), st.booleans())
def test_any_common_prefix_gives_the_same_rows(tmp_path_factory, prefix, has_images_level):
    domain_level = "{domain}/images" if has_images_level else "{domain}"
    pattern = "/".join([*prefix, domain_level, "{label}", "{index}.jpg"])
    root = write_files(tmp_path_factory.mktemp("prefixed"), pattern)
    assert_rows(read_dataset(root))


def test_domain_names_containing_train_or_test_are_not_splits(tmp_path):
    write_files(tmp_path, "{domain}/{label}/{index}.jpg")
    (tmp_path / "berlin").rename(tmp_path / "train_station")
    (tmp_path / "lagos").rename(tmp_path / "test_track")
    assert read_dataset(tmp_path).domain_names == ("lima", "test_track", "train_station")


def test_masks_thumbnails_and_unlabeled_images_are_excluded_and_counted(tmp_path):
    write_files(tmp_path, "{domain}/{label}/images/{index}.jpg")
    for pattern in ("images/{index}_mask.png", "masks/{index}.png", "images/@eaDir/{index}.jpg/SYNOFILE_THUMB_M.jpg"):
        write_files(tmp_path, "{domain}/{label}/" + pattern)
    write_files(tmp_path, "{domain}/no_label/images/{index}.jpg")
    data = read_dataset(tmp_path)
    assert_rows(data)
    assert Counter(reason for _, reason in data.skipped) == {"no label": 24}
    assert_contains_all(data.notes[0], "24 mask", "6 directory of masks", "6 hidden")


def test_class_named_mask_is_kept(tmp_path):
    write_files(tmp_path, "{domain}/mask/{index}_mask.jpg")
    write_files(tmp_path, "{domain}/no mask/{index}.jpg")
    assert read_dataset(tmp_path).count_by_domain_and_class().sum(0).tolist() == [24, 24]


ANNOTATION_COLUMNS = {"label": "{label}", "domain": "{domain}"}
TABLE_EXPORTS = {
    "imagefolder": (
        "train/{domain}/{index}.jpg",
        "train/metadata.csv",
        {"file_name": "{domain}/{index}.jpg", **ANNOTATION_COLUMNS},
    ),
    "JSON Lines": ("images/{index}.jpg", "metadata.jsonl", {"file_name": "images/{index}.jpg", **ANNOTATION_COLUMNS}),
    "Kaggle": ("train_images/{index}.jpg", "train.csv", {"image": "{index}.jpg", **ANNOTATION_COLUMNS}),
    "no suffix": ("train/LES_{index}.jpg", "train.csv", {"image_id": "LES_{index}", **ANNOTATION_COLUMNS}),
    "ids alone": ("train/{index}.jpg", "labels.xlsx", {"id": "{index}", "Class": "{label}", "Site": "{domain}"}),
    "wrong directories": (
        "dog/{domain}/{index}.jpg",
        "labels.csv",
        {"path": "dog/{domain}/{index}.jpg", **ANNOTATION_COLUMNS},
    ),
    "Label Studio": (
        "upload/3/0000abcd-{index}.jpg",
        "export.csv",
        {"id": "9{index}", "image": "/data/upload/3/0000abcd-{index}.jpg", "choice": "{label}", "site": "{domain}"},
    ),
    "Label Studio beside the originals": (
        "photos/my {index}.jpg",
        "export.csv",
        {
            "id": "9{index}",
            "image": "/data/upload/3/0000abcd-my%20{index}.jpg",
            "choice": "{label}",
            "site": "{domain}",
        },
    ),
}


@pytest.mark.parametrize("export_name", TABLE_EXPORTS)
def test_table_is_read_from_its_directory_or_its_path(export_name, tmp_path):
    pattern, table_name, columns = TABLE_EXPORTS[export_name]
    write_files(tmp_path, pattern)
    table_path = write_table(tmp_path / table_name, **columns)
    write_table(tmp_path / "sample_submission.csv", **columns)
    (tmp_path / "notes.txt").write_text('Some "notes, about\nthe data.')
    for data in (tmp_path, table_path):
        assert_rows(read_dataset(data))
    assert f"with the labels in {table_name}" in read_dataset(tmp_path).layout_description


@pytest.mark.parametrize("delimiter", [",", ", ", ";"])
def test_per_split_tables_with_one_hot_labels_are_read(delimiter, tmp_path):
    write_files(tmp_path, "{split}/{index}.jpg")
    for split in ("train", "test"):
        cells = [
            [f"{row.index}.jpg", *(str(int(row.label == name)) for name in CLASSES), "0"]
            for row in ROWS
            if row.split == split
        ]
        lines = [["filename", *CLASSES, "Unlabeled"], *cells]
        (tmp_path / split / "_classes.csv").write_text("\n".join(map(delimiter.join, lines)))
    assert_rows(read_dataset(tmp_path), has_domains=False, has_split=True)


def test_image_lists_take_domains_from_directories(tmp_path):
    write_files(tmp_path, "{domain}/{label}/my {index}.jpg")
    for domain, split in itertools.product(DOMAINS, ("train", "test")):
        rows = [row for row in ROWS if (row.domain, row.split) == (domain, split)]
        lines = [f"{row.domain}/{row.label}/my {row.index}.jpg {row.label}\n" for row in rows]
        (tmp_path / f"{domain}_{split}.txt").write_text("".join(lines))
    assert_rows(read_dataset(tmp_path), has_split=True)


def test_missing_column_errors_name_the_option_for_each_interpretation(tmp_path):
    write_files(tmp_path, "{domain}/{index}.jpg")
    write_table(tmp_path / "metadata.csv", file_name="{domain}/{index}.jpg", label="{label}")
    assert_contains_all(get_cli_error("inspect", tmp_path), "--one-domain", "--layout domain")
    assert_rows(read_dataset(tmp_path, layout="domain"))
    assert_rows(read_dataset(tmp_path, one_domain=True), has_domains=False)
    write_table(tmp_path / "metadata.csv", file_name="{domain}/{index}.jpg", species="{label}", lab="{domain}")
    assert "--column label=NAME" in get_cli_error("inspect", tmp_path, "--one-domain")
    assert_rows(read_dataset(tmp_path, columns={"label": "species", "domain": "lab"}))


def test_non_label_tables_do_not_override_directory_names(tmp_path):
    pattern = "{domain}/{label}/{index}.jpg"
    write_files(tmp_path, pattern)
    write_table(tmp_path / "metadata.csv", file_name=pattern, width="64")
    write_table(tmp_path / "picked.csv", ROWS[:3], id=pattern, label="dog")
    write_table(tmp_path / "answers.csv", id=pattern, label="dog", confidence="1", unfamiliar="false")
    assert_rows(read_dataset(tmp_path))
    write_table(tmp_path / "few.csv", ROWS[:3], path=pattern, label="dog")
    assert_contains_all(get_cli_error("inspect", tmp_path), "labels 3 of 24 images", "--layout domain/class")
    assert_rows(read_dataset(tmp_path, layout="domain/class"))


@pytest.mark.parametrize(
    ("split_names", "is_recognized"), [(("0", "2"), False), (("train", "holdout"), False), (("train", "id_test"), True)]
)
def test_unrecognized_split_names_require_test_split(split_names, is_recognized, tmp_path):
    train_name, test_name = split_names
    write_files(tmp_path, "{index}.jpg")
    table_path = write_table(tmp_path / "metadata.csv", path="{index}.jpg", **ANNOTATION_COLUMNS, split="{split}")
    table_path.write_text(table_path.read_text().replace("train", train_name).replace("test", test_name))
    if not is_recognized:
        assert f"--test-split {test_name}" in get_cli_error("inspect", tmp_path)
        assert_rows(read_dataset(tmp_path, test_split="none"))
    assert_rows(read_dataset(tmp_path, test_split=None if is_recognized else test_name), has_split=True)


def test_ambiguous_or_missing_images_require_image_directory(tmp_path):
    for directory in ("small", "large"):
        write_files(tmp_path, directory + "/{index}.jpg")
    table_path = write_table(tmp_path / "train.csv", image="{index}.jpg", **ANNOTATION_COLUMNS)
    assert "--image-directory" in get_cli_error("inspect", table_path)
    for data in (tmp_path, table_path):
        assert_rows(read_dataset(data, image_directory=tmp_path / "large"))
    detached_table = write_table(
        tmp_path / "tables/train.csv", id="9{index}", image="{index}.jpg", **ANNOTATION_COLUMNS
    )
    assert_contains_all(get_cli_error("inspect", detached_table), str(tmp_path / "tables/0.jpg"), "--image-directory")


@pytest.mark.parametrize("label", ["cat|dog", "cat;dog", '"[""cat"", ""dog""]"', "one-hot"])
def test_multiple_labels_for_an_image_are_rejected(label, tmp_path):
    lines = ["path,label,domain", "0.jpg,cat,a", "1.jpg,dog,a", f"2.jpg,{label},a"]
    if label == "one-hot":
        lines = ["path,cat,dog,domain", "0.jpg,1,0,a", "1.jpg,0,1,a", "2.jpg,1,1,a"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert_contains_all(get_cli_error("inspect", tmp_path / "t.csv"), "t.csv line 4", "an image has one label")


def write_one_hot_table(path, first_cell):
    """Write ten rows with three one-hot columns, of which the first starts with `first_cell`."""
    one_hot_rows = [f"{first_cell},0,0", *["1,0,0", "0,1,0", "0,0,1"] * 3]
    lines = [f"{index}.jpg,{'ab'[index % 2]},{cells}," for index, cells in enumerate(one_hot_rows)]
    path.write_text("\n".join(["path,domain,cat,dog,emu,notes", *lines]) + "blurred")
    return path


@pytest.mark.parametrize(("cell", "row_count"), [("1.0E+00", 10), ("TRUE", 10), ('"1,0"', 10), ("", 9)])
def test_one_hot_cells_are_read_in_any_notation(cell, row_count, tmp_path):
    data = read_dataset(write_one_hot_table(tmp_path / "t.csv", cell))
    assert list(data.classes) == ["cat", "dog", "emu"]
    assert len(data) == row_count


@pytest.mark.parametrize("cell", ["#DIV/0!", "NaN", "2"])
def test_invalid_one_hot_cell_error_names_its_line(cell, tmp_path):
    table_path = write_one_hot_table(tmp_path / "t.csv", cell)
    assert f"t.csv line 2 has '{cell}' in the column 'cat'" in get_cli_error("inspect", table_path)


@pytest.mark.parametrize("kind", ["augmented export", "specimen directories"])
def test_random_labels_per_unit_give_chance_accuracy(kind, models, tmp_path, rng):
    for index in range(60):
        image = make_textured_image(rng)
        label = rng.choice(CLASSES)
        for version in range(3):
            name = (
                f"train/{label}/im{index}_jpg.rf.{version:032x}.jpg"
                if kind == "augmented export"
                else f"{label}/specimen{index}/{version}.jpg"
            )
            save_image(image.rotate(8 * version), tmp_path / name)
    if kind == "specimen directories":
        assert_contains_all(get_cli_error("inspect", tmp_path), "--one-domain", "--layout domain/class")
    predictor = shiftzoo.fit(tmp_path, zoo=models["conv"], tune="off", one_domain=kind == "specimen directories")
    assert predictor.results.expected < 0.65
    assert "180 rows, 60 units" in predictor.summary()


def test_label_studio_export_is_read_by_evaluate_and_adapt(run, tmp_path, rng):
    names = [f"{index}.png" for index in range(24)]
    for index, name in enumerate(names):
        save_image(make_color_image(index % 2, rng), tmp_path / "site/photos" / name)
    columns = {"id": range(500, 524), "image": [f"/data/upload/1/0000abcd-{name}" for name in names]}
    table_path = tmp_path / "site/export.csv"
    pd.DataFrame(columns | {"choice": ["red", "green"] * 12}).to_csv(table_path, index=False)
    assert json.loads(run_cli("evaluate", run, tmp_path / "site", "--json").stdout)["accuracy"] == 1
    for options in (
        ["--labels", table_path],
        ["--labels", table_path, "--column", "id=image"],
        ["--labels", table_path.parent],
    ):
        arguments = [*options, "--tune", "off", "--out", tmp_path / "new", "--json"]
        stdout = run_cli("adapt", run, tmp_path / "site/photos", *arguments).stdout
        evaluation = json.loads(stdout)
        assert evaluation["labels"] == 24
        assert evaluation["accuracy"] == pytest.approx(1)


def test_inspect_prints_summary_and_draws_contact_sheet_without_loading_a_model(images, tmp_path, monkeypatch):
    monkeypatch.setattr("shiftzoo.api.options.open_pool", None)
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(images, tmp_path / "photos")
    (data / "a/red/broken.png").touch()
    for _ in range(2):  # the second call overwrites the contact sheet
        stdout = normalize_whitespace(run_cli("inspect", "photos").stdout)
    assert_contains_all(stdout, "Read photos as domain/class/image: 73 rows", "rows: 72", "broken.png: empty")
    sheet = np.asarray(Image.open("contact-sheet.png"))
    dominant_channels = [int(sheet[50 + 100 * row, 240:300].mean(0).argmax()) for row in range(6)]
    assert dominant_channels == [1, 0] * 3
    assert "did not write it" in get_cli_error("inspect", "photos", "--out", Path("photos/a/red/0.png"))
