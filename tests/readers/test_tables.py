"""Tables in each format: delimited text, workbooks, Parquet and DataFrames."""

import json
import resource
import subprocess

import openpyxl
import pandas as pd
import pyarrow
import pytest
from helpers import CLI_COMMAND, get_cli_error, run_cli
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

import shiftzoo
from shiftzoo.data.screening import describe_data, validate_and_fingerprint
from shiftzoo.readers.dispatch import read_dataset

CSV_TEXT = "path,label,domain\nx/1.jpg,007,NA\nx/2.jpg,None,NA\nx/3.jpg,100,train\n"
CSV_ROWS = [("x/1.jpg", "007", "NA"), ("x/2.jpg", "None", "NA"), ("x/3.jpg", "100", "train")]


def decode_rows(dataset):
    """Return each row as (name, class, domain)."""
    names = [dataset.inputs.names[row_id] for row_id in dataset.row_ids]
    labels = [dataset.classes[code] for code in dataset.labels]
    domains = [dataset.domain_names[code] for code in dataset.domains]
    return list(zip(names, labels, domains, strict=True))


@given(
    st.sampled_from([",", ";", "\t", "|", ", "]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from(["", "\ufeff", "Our labels, by domain\n\n", "label\n", ",,\n"]),
    st.sampled_from([str, str.upper, lambda header: header.replace("label", " Label ")]),
    st.booleans(),
)
def test_csv_dialects_give_the_same_rows(tmp_path, delimiter, newline, preamble, format_header, is_quoted):
    header, *lines = CSV_TEXT.splitlines()
    lines = [format_header(header), *lines, ",,"]
    lines = [delimiter.join(f'"{cell}"' if is_quoted else cell for cell in line.split(",")) for line in lines]
    (tmp_path / "t.csv").write_bytes((preamble + newline.join(lines)).encode())
    dataset = read_dataset(tmp_path / "t.csv")
    assert decode_rows(dataset) == CSV_ROWS
    assert dataset.skipped == ()
    assert dataset.inputs.items[0] == tmp_path / "x/1.jpg"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"photo,species,lab\na,b,c\n", "it has 'photo', 'species', 'lab'. Name yours with --column path=NAME"),
        (b"path,label\na,b\n", "--one-domain"),
        (b'text\tlabel\tdomain\n"a\tb\nc"\td\te\n', "line 2 opens a quote"),
        (b'text,label,domain\n"a,b,c\nsay "d,e,f\n', "line 2 opens a quote"),
        (b"path,label,Label,domain\na,b,c,d\n", "2 columns named 'label'"),
        (b"path,label,domain\na,b,c,d\n", "line 2 has more cells"),
        (b'path,label,domain\na,"b,c\nd,e,f\n', "line 2 opens a quote"),
        (b"", "is empty"),
        (b"path,label,domain\n", "has no rows"),
    ],
)
def test_invalid_table_error_names_the_cause(content, expected_message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    assert expected_message in get_cli_error("profile", tmp_path / "t.csv")


def test_missing_column_error_names_keywords_in_python_and_options_on_the_command_line(tmp_path):
    table_path = tmp_path / "t.csv"
    table_path.write_text("path,label\na,b\n")
    with pytest.raises(shiftzoo.ShiftzooError) as error_info:
        read_dataset(table_path)
    assert str(error_info.value).endswith("Name yours with `columns={'domain': 'NAME'}`, or pass `one_domain=True`.")
    assert get_cli_error("profile", table_path).endswith("Name yours with --column domain=NAME, or pass --one-domain.")


def test_custom_columns_are_read_and_incomplete_rows_are_skipped(images, models, tmp_path):
    paths = sorted(images.rglob("*.png"))
    species_by_color = {"red": "007", "green": "NA"}
    table = pd.DataFrame({"file": paths, "species": [species_by_color[path.parent.name] for path in paths]})
    table["domain"] = [path.parts[-3] for path in paths]
    table.loc[3, "species"] = None
    table.loc[5, "domain"] = None
    table.to_csv(tmp_path / "t.csv", index=False)
    path_option = ["--column", "path=file"]
    options = [*path_option, "--column", "label=Species"]
    stderr = run_cli("fit", tmp_path / "t.csv", *options, "--zoo", models["conv"], "--out", tmp_path / "run").stderr
    assert "t.csv line 5: no label" in stderr
    assert "t.csv line 7: no domain" in stderr
    predictions = run_cli("predict", tmp_path / "run", tmp_path / "t.csv", *path_option).parse_csv()
    assert set(predictions.label) == {"007", "NA"}
    assert read_dataset(table, columns={"path": "file", "label": "species"}).classes == ("007", "NA")
    frame = pd.DataFrame({"text": list("abc"), "label": [1, None, 2], "domain": 0})
    assert read_dataset(frame).classes == ("1", "2")


def test_hugging_face_parquet_with_embedded_images_is_read(images, models, tmp_path):
    paths = sorted(images.rglob("*.png"))
    class_names = ["red", "green"]
    hub_metadata = {"info": {"features": {"label": {"names": class_names, "_type": "ClassLabel"}}}}
    table = pyarrow.table(
        {
            "image": [{"bytes": path.read_bytes(), "path": path.name} for path in paths],
            "label": [class_names.index(path.parent.name) for path in paths],
            "domain": [path.parts[-3] for path in paths],
        },
        metadata={"huggingface": json.dumps(hub_metadata)},
    )
    (tmp_path / "set/data").mkdir(parents=True)
    for shard in range(2):
        parquet.write_table(table.slice(36 * shard, 36), tmp_path / f"set/data/train-0000{shard}-of-00002.parquet")
    predictor = shiftzoo.fit(tmp_path / "set", zoo=models["conv"])
    assert predictor.predict(paths[-1]).label[0] == "red"


def test_oversized_table_is_rejected_under_a_memory_limit(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(8 * 2**30)
    process = subprocess.run(
        [*CLI_COMMAND, "profile", tmp_path / "t.csv"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
    )
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert "the limit is 1,073,741,824" in process.stderr


@pytest.mark.parametrize(
    "pattern", ["data/{}-00000-of-00001.parquet", "data/{}/0000.parquet", "{}.parquet", "blood_test/{}-0.parquet"]
)
def test_parquet_path_determines_the_test_split(pattern, tmp_path):
    for split in ("train", "validation", "test"):
        path = tmp_path / pattern.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame({"text": [split] * 2, "label": [0, 1]}).to_parquet(path)
    dataset = read_dataset(tmp_path)
    assert [dataset.inputs.items[row_id] for row_id in dataset.row_ids[dataset.in_test_split]] == ["test"] * 2
    assert len(dataset) == 6
    assert dataset.domain_names == ("all",)


TEXTS_WITH_QUOTES = ['"Great" value', '"never closed', "plain", 'ends so"', '5" nails']


@pytest.mark.parametrize("is_quoted", [False, True], ids=["unquoted", "quoted"])
def test_tsv_with_quotes_in_texts_keeps_every_row(is_quoted, tmp_path):
    texts = [*TEXTS_WITH_QUOTES, "two\nlines"] if is_quoted else TEXTS_WITH_QUOTES
    frame = pd.DataFrame({"text": texts, "label": "x", "domain": "d"})
    unquoted_content = "text\tlabel\tdomain\n" + "".join(f"{text}\tx\td\n" for text in texts)
    (tmp_path / "t.tsv").write_text(frame.to_csv(sep="\t", index=False) if is_quoted else unquoted_content)
    assert read_dataset(tmp_path / "t.tsv").inputs.items == texts


def test_texts_that_differ_only_in_case_or_spacing_are_duplicates():
    frame = pd.DataFrame({"text": ["A fine  book", "dull", "a fine book"], "label": list("xyx"), "domain": list("ppq")})
    assert describe_data(validate_and_fingerprint(read_dataset(frame))).duplicates == [["1", "3"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("site", ["Zürich", "São Paulo", "Besançon – €"])
def test_windows_excel_encodings_are_detected(tmp_path, encoding, site):
    content = CSV_TEXT.replace("NA", site).replace(",", "\t").replace("\n", "\r\n")
    (tmp_path / "t.txt").write_bytes(content.encode(encoding))
    expected_rows = [tuple(cell.replace("NA", site) for cell in row) for row in CSV_ROWS]
    assert decode_rows(read_dataset(tmp_path / "t.txt")) == expected_rows


def write_workbook(path, edit_workbook):
    """Write a sheet of notes and a sheet of `CSV_ROWS` with merged cells. Call `edit_workbook` before saving."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on each label"])
    sheet = workbook.create_sheet("Rows")
    for row in [["Our labels"], [], [None, "Path", "Label ", "Domain"], *([None, *row] for row in CSV_ROWS)]:
        sheet.append(row)
    sheet["C6"] = 100
    sheet.merge_cells("D4:D5")
    edit_workbook(workbook)
    workbook.save(path)
    return path


def test_workbook_gives_the_same_rows_as_csv(tmp_path):
    def add_hidden_sheet_and_unlabeled_row(workbook):
        workbook.copy_worksheet(workbook["Rows"]).sheet_state = "hidden"
        workbook["Rows"].append([None, "x/4.jpg", None, "NA"])

    dataset = read_dataset(write_workbook(tmp_path / "t.xlsx", add_hidden_sheet_and_unlabeled_row))
    assert decode_rows(dataset) == CSV_ROWS
    assert dataset.skipped[0][0] == "t.xlsx row 7"


@pytest.mark.parametrize(
    ("edit_workbook", "expected_message"),
    [
        (lambda workbook: workbook.copy_worksheet(workbook["Rows"]), "each of the sheets 'Rows', 'Rows Copy'"),
        (lambda workbook: workbook.remove(workbook["Rows"]), "it has 'Notes on each label'"),
        (lambda workbook: workbook["Rows"].cell(60_000, 1_000, "stray"), "Delete stray cells"),
    ],
)
def test_invalid_workbook_error_names_the_cause(edit_workbook, expected_message, tmp_path):
    assert expected_message in get_cli_error("profile", write_workbook(tmp_path / "t.xlsx", edit_workbook))


def test_corrupt_workbook_and_archive_have_specific_errors(run, tmp_path):
    for name in ("t.xlsx", "photos.zip"):
        (tmp_path / name).write_bytes(b"PK")
    assert "not a readable workbook" in get_cli_error("profile", tmp_path / "t.xlsx")
    assert "Unpack it" in get_cli_error("profile", tmp_path / "photos.zip")
    assert "Unpack it" in get_cli_error("predict", run, tmp_path / "photos.zip")
    assert "Unpack its archives" in get_cli_error("profile", tmp_path)


@pytest.mark.parametrize(
    ("encoding", "classes"), [("cp1251", ("кошка", "собака")), ("gbk", ("正常", "缺陷", "裂纹"))], ids=["cp1251", "gbk"]
)
def test_code_page_is_detected_reported_and_overridable(encoding, classes, tmp_path):
    lines = [f"{index}.jpg,{classes[index % len(classes)]},a" for index in range(30)]
    (tmp_path / "t.csv").write_bytes("\r\n".join(["path,label,domain", *lines]).encode(encoding))
    dataset = read_dataset(tmp_path / "t.csv")
    assert dataset.classes == classes
    assert "encoded as" in describe_data(dataset).reading
    misdecoded_classes = [name.encode(encoding).decode("latin-1") for name in classes]
    assert read_dataset(tmp_path / "t.csv", encoding="latin-1").classes[0] in misdecoded_classes
    assert "cannot be read as utf-8" in get_cli_error("inspect", tmp_path / "t.csv", "--encoding", "utf-8")
