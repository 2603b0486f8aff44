"""Read CSV, TSV, JSON Lines, workbooks, Parquet and DataFrames into a `Table`.

A column's *role* is its meaning to shiftzoo, one of `ROLES`. Throughout this module, `column_by_role` is the user's
`columns` argument, which maps a role to a column name.
"""

import codecs
import csv
import functools
import io
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from shiftzoo.data.names import classify_split, compute_name_key
from shiftzoo.images.decoding import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from shiftzoo.runtime import limits
from shiftzoo.runtime.errors import ShiftzooError, require_choice, summarize_error

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile
    from python_calamine import CalamineSheet

ROLES = ("id", "path", "image", "text", "label", "domain", "unit", "split")
CONTENT_ROLES = ("path", "image", "text")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet", *_WORKBOOK_SUFFIXES)
# The column names that other tools use. They apply only if no column is named after the role itself.
_COLUMN_ALIASES = {
    "path": (
        "file_name",
        "filename",
        "file",
        "filepath",
        "file_path",
        "image_path",
        "img_path",
        "img_filename",
        "image_name",
        "image_id",
        "img",
    ),
    "label": ("class", "choice", "category", "labels", "target", "y"),
    "domain": ("site", "hospital", "center", "centre"),
    "unit": ("patient", "patient_id", "subject_id", "lesion_id"),
}
# The encodings that spreadsheet programs write. More candidates would make the detection less accurate.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "cp1250",
    "cp1251",
    "cp1252",
    "gb18030",
    "big5hkscs",
    "cp932",
    "cp949",
)
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINE_COUNT = 50
_MAX_HEADER_LENGTH = 100_000  # characters; below the `csv` module's field size limit
_MAX_LISTED_COLUMNS = 30
_IMAGE_SUFFIX_PATTERN = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_AND_LABEL = re.compile(rf'"?([^"]+?(?:{_IMAGE_SUFFIX_PATTERN}))"?[ \t,;]+"?([^\t,;"]+)"?', re.IGNORECASE)
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_SIZE_LIMIT_HINT = "Use a sample of it, or a features directory."

# Each tuple lists alternative roles, at least one of which must have a column.
RequiredRoles = Sequence[tuple[str, ...]]
# The header, and then each data row, as (location, cells). A location is for messages, such as "labels.csv line 3".
_RowIterator = Iterator[tuple[str, list[str]]]


class MissingColumnError(ShiftzooError):
    """A table has no column for a required role."""


@dataclass(frozen=True)
class Table:
    """The columns of a user's table that have a role.

    Attributes:
        cells: The cells of each role's column.
        row_locations: Each row's location, for messages.
        header: The names of all columns, including those without a role.
        role_sources: For each role whose column has another name, a description of that column.
        encoding: The encoding of a text table if it is not Unicode, and otherwise empty.
    """

    cells: dict[str, list[Any]]
    row_locations: list[str]
    header: list[str]
    role_sources: dict[str, str] = field(default_factory=dict)
    encoding: str = ""

    @property
    def has_content_column(self) -> bool:
        """Whether a column has one of `CONTENT_ROLES`. If none has, only the column `id` can identify the images."""
        return any(role in self.cells for role in CONTENT_ROLES)

    def describe_roles(self) -> str:
        """Format `role_sources` and `encoding` in parentheses, or return an empty string if both are empty."""
        details = [f"{role} from {source}" for role, source in self.role_sources.items()]
        if self.encoding:
            details.append(f"encoded as {self.encoding}")
        return f" ({', '.join(details)})" if details else ""

    def get_strings(self, role: str) -> list[str]:
        """Return the cells of `role` as strings."""
        return to_strings(self.cells[role])

    def get_strings_or_blanks(self, role: str) -> list[str]:
        """Return the cells of `role` as strings, or an empty string per row if `role` has no column."""
        return self.get_strings(role) if role in self.cells else [""] * len(self.row_locations)

    def has_column(self, column_name: str) -> bool:
        """Return whether the header contains `column_name`, ignoring case and spacing."""
        return compute_name_key(column_name) in map(compute_name_key, self.header)


def read_table(
    path: Path, required_roles: RequiredRoles, column_by_role: Mapping[str, str], encoding: str | None = None
) -> Table:
    """Read a table file of any format, or a directory of Parquet files.

    `encoding` applies to a text table, and is detected if it is None.
    """
    suffix = path.suffix.lower()
    if path.is_dir() or suffix == ".parquet":
        return _read_parquet(path, required_roles, column_by_role)
    byte_count = path.stat().st_size
    limits.require_within_limit(
        f"The size of {path} in bytes", byte_count, limits.MAX_TEXT_TABLE_BYTES, _SIZE_LIMIT_HINT
    )
    if suffix in _WORKBOOK_SUFFIXES:
        return _build_table_from_rows(path, _read_workbook(path, column_by_role), required_roles, column_by_role)
    text, encoding = read_text(path, encoding)
    rows = _read_json_lines(path, text) if suffix == ".jsonl" else read_delimited(path, text, column_by_role)
    table = _build_table_from_rows(path, rows, required_roles, column_by_role)
    is_unicode = codecs.lookup(encoding).name.startswith(("utf", "ascii"))
    return table if is_unicode else replace(table, encoding=encoding)


def read_frame(frame: pd.DataFrame, required_roles: RequiredRoles, column_by_role: Mapping[str, str]) -> Table:
    """Read a DataFrame. Its cells keep their types."""
    return _build_table(
        header=[str(column_name) for column_name in frame.columns],
        get_column=lambda index: frame.iloc[:, index].tolist(),
        row_locations=[f"row {index}" for index in frame.index],
        required_roles=required_roles,
        column_by_role=column_by_role,
        origin="The DataFrame",
    )


def to_strings(values: Iterable[Any]) -> list[str]:
    """Convert cells to strings as the user typed them: a missing value to "", and pandas' 3.0 back to "3"."""
    return [_format_cell(value) for value in values]


def _format_cell(value: Any) -> str:
    """Convert a single cell to a string."""
    if isinstance(value, str):
        return str(value)
    if pd.isna(value):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


# Column roles


def build_missing_column_error(
    origin: str, roles: tuple[str, ...], column_by_role: Mapping[str, str], header: Sequence[str]
) -> MissingColumnError:
    """Build the error for a table, named `origin`, whose `header` has a column for none of `roles`."""
    expected_names = " or ".join(repr(column_by_role.get(role, role)) for role in roles)
    actual_names = ", ".join(map(repr, header[:_MAX_LISTED_COLUMNS]))
    if roles[0] in column_by_role:
        hint = "Correct the name that you gave"
    else:
        hint = f"Name yours with `columns={{{roles[0]!r}: 'NAME'}}`"
        if roles == ("domain",):
            hint += ", or pass `one_domain=True`"
    return MissingColumnError(f"{origin} has no {expected_names} column; it has {actual_names}. {hint}.")


def _find_role_columns(header: Sequence[str], column_by_role: Mapping[str, str]) -> dict[str, list[int]]:
    """Return the indices of all columns that match each role, for the roles that have a match.

    A role matches the name in `column_by_role`, or else the role's name, or else one of its `_COLUMN_ALIASES`.
    """
    for role in column_by_role:
        require_choice("column role", role, ROLES)
    header_keys = [compute_name_key(column_name) for column_name in header]
    reserved_keys = {compute_name_key(column_name) for column_name in column_by_role.values()}
    key_by_role = {
        role: compute_name_key(column_by_role.get(role, role))
        for role in ROLES
        if role in column_by_role or role not in reserved_keys
    }
    has_image_or_text = any(key_by_role.get(role) in header_keys for role in ("image", "text"))
    for role, aliases in _COLUMN_ALIASES.items():
        if role in column_by_role or role in reserved_keys or role in header_keys:
            continue
        if role == "path" and has_image_or_text:
            continue
        matching_aliases = [alias for alias in aliases if alias in header_keys and alias not in reserved_keys]
        # Several path or unit columns are interchangeable. Several label or domain columns are ambiguous.
        if len(matching_aliases) == 1 or (matching_aliases and role in ("path", "unit")):
            key_by_role[role] = matching_aliases[0]
    return {
        role: [index for index, header_key in enumerate(header_keys) if header_key == key]
        for role, key in key_by_role.items()
        if key in header_keys
    }


def _match_header(
    header: Sequence[str], required_roles: RequiredRoles, column_by_role: Mapping[str, str], origin: str
) -> dict[str, int]:
    """Return each role's column index. Raise if a required role has no column, or if any role has several."""
    indices_by_role = _find_role_columns(header, column_by_role)
    for roles in required_roles:
        if indices_by_role.keys().isdisjoint(roles):
            raise build_missing_column_error(origin, roles, column_by_role, header)
    for role, indices in indices_by_role.items():
        if len(indices) > 1:
            raise ShiftzooError(f"{origin} has {len(indices)} columns named {role!r}. Rename all but one.")
    return {role: indices[0] for role, indices in indices_by_role.items()}


def _exclude_label(required_roles: RequiredRoles) -> RequiredRoles:
    """Remove the requirement of a label column, which one-hot columns can also satisfy."""
    return [roles for roles in required_roles if roles != ("label",)]


def _build_table_from_rows(
    path: Path, rows: _RowIterator, required_roles: RequiredRoles, column_by_role: Mapping[str, str]
) -> Table:
    """Build a table from the `rows` of the file `path`, holding in memory only the columns that may have a role."""
    _, header = next(rows, ("", list[str]()))
    index_by_role = _match_header(header, _exclude_label(required_roles), column_by_role, str(path))
    may_be_one_hot = ("label",) in required_roles and "label" not in index_by_role
    column_indices = range(len(header)) if may_be_one_hot else index_by_role.values()
    column_by_index: dict[int, list[str]] = {index: [] for index in column_indices}
    row_locations = []
    for location, cells in rows:
        for index, column in column_by_index.items():
            column.append(cells[index])
        row_locations.append(location)
        if len(row_locations) > limits.MAX_ROWS:
            raise ShiftzooError(f"{path} has more than the limit of {limits.MAX_ROWS:,} rows. {_SIZE_LIMIT_HINT}")
    return _build_table(
        header=header,
        get_column=column_by_index.__getitem__,
        row_locations=row_locations,
        required_roles=required_roles,
        column_by_role=column_by_role,
        origin=str(path),
    )


def _build_table(
    *,
    header: list[str],
    get_column: Callable[[int], list[Any]],
    row_locations: list[str],
    required_roles: RequiredRoles,
    column_by_role: Mapping[str, str],
    origin: str,
) -> Table:
    """Select each role's column by its index. Decode one-hot columns if a required label column is missing."""
    index_by_role = _match_header(header, _exclude_label(required_roles), column_by_role, origin)
    cells = {role: get_column(index) for role, index in index_by_role.items()}
    role_sources = {
        role: repr(header[index]) for role, index in index_by_role.items() if compute_name_key(header[index]) != role
    }
    if ("label",) in required_roles and "label" not in index_by_role:
        unassigned_columns = {
            column_name: to_strings(get_column(index))
            for index, column_name in enumerate(header)
            if index not in index_by_role.values()
        }
        labels = [] if "label" in column_by_role else _decode_one_hot(unassigned_columns, row_locations)
        if not labels:
            raise build_missing_column_error(origin, ("label",), column_by_role, header)
        cells["label"] = labels
        role_sources["label"] = "one-hot columns"
    return Table(cells=cells, row_locations=row_locations, header=header, role_sources=role_sources)


def _decode_one_hot(columns: Mapping[str, list[str]], row_locations: list[str]) -> list[str]:
    """Return each row's label, which is the name of the binary column that is 1.

    Return an empty list unless there are several binary columns and most rows have exactly one 1.
    """
    binary_columns = {}
    for column_name, cells in columns.items():
        values = list(map(_parse_binary_cell, cells))
        nonblank_count = sum(bool(cell.strip()) for cell in cells)
        # A minority of invalid cells does not disqualify a column. They raise an error below.
        if 2 * values.count(None) < nonblank_count:
            binary_columns[column_name] = values
    binary_rows = zip(*binary_columns.values(), strict=True)
    labels_by_row = [list(itertools.compress(binary_columns, row)) for row in binary_rows]
    single_label_count = sum(len(labels) == 1 for labels in labels_by_row)
    if len(binary_columns) < 2 or 2 * single_label_count <= len(labels_by_row):
        return []
    for column_name, values in binary_columns.items():
        if None in values:
            index = values.index(None)
            cell = columns[column_name][index]
            raise ShiftzooError(f"{row_locations[index]} has {cell!r} in the column {column_name!r}. Use 0 or 1.")
    for location, labels in zip(row_locations, labels_by_row, strict=True):
        if len(labels) > 1:
            raise ShiftzooError(f"{location} marks both {labels[0]!r} and {labels[1]!r}, but an image has one label.")
    return [labels[0] if labels else "" for labels in labels_by_row]


def _parse_binary_cell(cell: str) -> bool | None:
    """Return a cell's truth value, or None if it is neither 0 nor 1. An empty cell is 0."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return {"": False, "false": False, "true": True}.get(cell.strip().lower())


# Text formats


def read_text(path: Path, encoding: str | None = None) -> tuple[str, str]:
    """Return the decoded content of a text file, and its encoding. If `encoding` is None, chardet detects it."""
    import chardet  # slow to import

    content = path.read_bytes()
    if not encoding:
        detection = chardet.detect(content, max_bytes=max(len(content), 1), include_encodings=_ENCODINGS)
        encoding = detection["encoding"] or "utf-8"
    try:
        return content.decode(encoding).removeprefix("\ufeff"), encoding
    except (UnicodeError, LookupError) as error:
        raise ShiftzooError(f"{path} cannot be read as {encoding}: {error}. Save it as CSV UTF-8.") from error


def read_delimited(path: Path, text: str, column_by_role: Mapping[str, str]) -> _RowIterator:
    """Yield the header and each nonblank row of `text`, the content of `path`, as (location, cells)."""
    lines = io.StringIO(text, newline="").readlines()
    nonblank_indices = [index for index, line in enumerate(lines[:_HEADER_SEARCH_LINE_COUNT]) if line.strip()]
    if not nonblank_indices:
        raise ShiftzooError(f"{path} is empty.")
    if all(_PATH_AND_LABEL.fullmatch(lines[index].strip()) for index in nonblank_indices):
        yield from _parse_image_list(path, lines)
    else:
        header_index, delimiter = _detect_header(lines, nonblank_indices, column_by_role)
        yield from _parse_delimited_lines(path, lines, header_index, delimiter)


def _detect_header(
    lines: list[str], candidate_indices: list[int], column_by_role: Mapping[str, str]
) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that matches the most roles under any delimiter."""

    def count_roles_and_cells(index: int, delimiter: str) -> tuple[int, int]:
        reader = csv.reader([lines[index][:_MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True)
        cells = next(reader, [])
        return len(_find_role_columns(cells, column_by_role)), len(cells)

    delimiters = {
        index: max(_DELIMITERS, key=functools.partial(count_roles_and_cells, index)) for index in candidate_indices
    }
    header_index = max(candidate_indices, key=lambda index: count_roles_and_cells(index, delimiters[index])[0])
    return header_index, delimiters[header_index]


def _parse_delimited_lines(path: Path, lines: list[str], header_index: int, delimiter: str) -> _RowIterator:
    """Yield the rows from `header_index` on, padded to the header's width. Skip blank rows and repeated headers."""
    table_lines = lines[header_index:]
    # Programs write TSV without quoting, so a text cell may start with a quote. All lines then have equally many tabs.
    is_unquoted_tsv = delimiter == "\t" and len({line.count("\t") for line in table_lines if line.strip()}) == 1
    quoting: Any = csv.QUOTE_NONE if is_unquoted_tsv else csv.QUOTE_MINIMAL
    reader = csv.reader(table_lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    header = None
    next_line_index = header_index
    try:
        for cells in reader:
            location = f"{path.name} line {next_line_index + 1}"
            row_lines = lines[next_line_index : header_index + reader.line_num]
            next_line_index = header_index + reader.line_num
            if is_unquoted_tsv:
                cells = list(map(_unquote_cell, cells))
            if not "".join(cells).strip() or cells == header:
                continue
            if header is None:
                header = cells
            if "".join(cells[len(header) :]).strip():
                raise ShiftzooError(f"{location} has more cells than the header. Quote cells that hold {delimiter!r}.")
            if len(row_lines) > 1 and _has_unclosed_quote(row_lines, cells, delimiter, len(header)):
                raise ShiftzooError(f"{location} opens a quote that it does not close. Double it, and quote the cell.")
            padding = [""] * (len(header) - len(cells))
            yield location, [cell.rstrip("\0").strip() for cell in cells] + padding
    except csv.Error as error:
        raise ShiftzooError(f"{path.name} line {next_line_index + 1}: {error}. Is a quote left open?") from error


def _unquote_cell(cell: str) -> str:
    """Remove CSV quoting if it encloses the whole of `cell`."""
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _has_unclosed_quote(row_lines: list[str], cells: list[str], delimiter: str, column_count: int) -> bool:
    """Return whether a row spans several lines because of an unclosed quote, rather than a cell with line breaks."""
    try:
        list(csv.reader(row_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return len(cells) < column_count or (delimiter == "\t" and any("\t" in cell for cell in cells))


def _parse_image_list(path: Path, lines: list[str]) -> _RowIterator:
    """Yield a header and the rows of a headerless file that has an image path and a label on each line."""
    yield "", ["path", "label"]
    for line_number, line in enumerate(lines, 1):
        location = f"{path.name} line {line_number}"
        if match := _PATH_AND_LABEL.fullmatch(line.strip()):
            yield location, [match[1], match[2]]
        elif line.strip(" ,;\t\r\n"):
            raise ShiftzooError(f"{location} is not an image's path and a label, as the first line is.")


def _read_json_lines(path: Path, text: str) -> _RowIterator:
    """Yield the union of the records' keys as a header, and then each record. A list is joined with "|", as in CSV."""
    record_by_location = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path.name} line {line_number}"
        try:
            record_by_location[location] = msgspec.json.decode(line, type=dict)
        except msgspec.MsgspecError as error:
            raise ShiftzooError(f"{location}: {error}.") from error
    header = list(dict.fromkeys(key for record in record_by_location.values() for key in record))
    yield "", header
    for location, record in record_by_location.items():
        values = map(record.get, header)
        yield location, to_strings("|".join(map(str, value)) if isinstance(value, list) else value for value in values)


# Workbooks


def _read_workbook(path: Path, column_by_role: Mapping[str, str]) -> _RowIterator:
    """Yield the header and the data rows of the sheet whose header matches the most roles."""
    rows_by_sheet = {name: _list_nonblank_rows(rows) for name, rows in _read_sheets(path).items()}
    role_counts_by_sheet = {
        name: [len(_find_role_columns(cells, column_by_role)) for _, cells in rows[:_HEADER_SEARCH_LINE_COUNT]]
        for name, rows in rows_by_sheet.items()
        if rows
    }
    if not role_counts_by_sheet:
        raise ShiftzooError(f"{path} is empty.")
    max_role_count = max(map(max, role_counts_by_sheet.values()))
    best_sheets = [name for name, role_counts in role_counts_by_sheet.items() if max_role_count in role_counts]
    if len(best_sheets) > 1 and max_role_count > 0:
        raise ShiftzooError(
            f"{path} has a table in each of the sheets {', '.join(map(repr, best_sheets))}. Join them in one "
            "sheet, or hide all but one."
        )
    rows = rows_by_sheet[best_sheets[0]]
    header_index = role_counts_by_sheet[best_sheets[0]].index(max_role_count)
    header_number, header = rows[header_index]
    yield f"{path.name} row {header_number}", header
    for row_number, cells in rows[header_index + 1 :]:
        if cells != header:
            yield f"{path.name} row {row_number}", cells


def _list_nonblank_rows(rows: list[list[Any]]) -> list[tuple[int, list[str]]]:
    """Return each nonblank row as its 1-based number and its cells, converted to stripped strings."""
    stripped_rows = ([cell.strip() for cell in to_strings(row)] for row in rows)
    return [(row_number, cells) for row_number, cells in enumerate(stripped_rows, 1) if any(cells)]


def _read_sheets(path: Path) -> dict[str, list[list[Any]]]:
    """Return the rows of each visible worksheet, by sheet name."""
    import python_calamine as calamine

    try:
        with calamine.load_workbook(path) as workbook:
            sheets = [
                workbook.get_sheet_by_name(sheet.name, load_merged_cells=path.suffix.lower() != ".ods")
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            ]
            return {sheet.name: _read_sheet_rows(sheet) for sheet in sheets}
    except calamine.PasswordError as error:
        raise ShiftzooError(f"{path} has a password. Save a copy without it.") from error
    except calamine.CalamineError as error:
        raise ShiftzooError(f"{path} is not a readable workbook: {summarize_error(error)}") from error


def _read_sheet_rows(sheet: CalamineSheet) -> list[list[Any]]:
    """Return a sheet's rows. Leading blank rows are kept, so that row numbers match those that the user sees."""
    last_row, last_column = sheet.end or (0, 0)
    cell_count = (last_row + 1) * (last_column + 1)
    hint = "Delete stray cells, or save it as CSV."
    limits.require_within_limit(
        f"The number of cells in the sheet {sheet.name!r}", cell_count, limits.MAX_SHEET_CELLS, hint
    )
    rows = sheet.to_python(skip_empty_area=False)
    # The value of a vertically merged cell applies to each of its rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if left <= last_column:
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    return rows


# Parquet


def _read_parquet(source: Path, required_roles: RequiredRoles, column_by_role: Mapping[str, str]) -> Table:
    """Read a Parquet file, or concatenate all Parquet files under a directory."""
    import pyarrow
    from pyarrow import parquet

    paths = sorted(source.rglob("[!.]*.parquet")) if source.is_dir() else [source]
    splits = [_infer_parquet_split(path, source) for path in paths]
    cells: dict[str, list[Any]] = defaultdict(list)
    row_locations: list[str] = []
    header: list[str] = []
    try:
        files = [parquet.ParquetFile(path) for path in paths]
        _require_parquet_within_limits(files)
        for path, file, split in zip(paths, files, splits, strict=True):
            header = file.schema_arrow.names
            row_count = file.metadata.num_rows
            index_by_role = _match_header(header, required_roles, column_by_role, str(path))
            for role, index in index_by_role.items():
                cells[role] += _read_parquet_column(file, header[index])
            if "test" in splits and "split" not in index_by_role:
                cells["split"] += [split] * row_count
            row_locations += [f"{path.name} row {index + 1}" for index in range(row_count)]
    except pyarrow.ArrowException as error:
        raise ShiftzooError(f"{paths[0]} is not readable Parquet: {summarize_error(error)}") from error
    if any(len(column) != len(row_locations) for column in cells.values()):
        raise ShiftzooError(f"The Parquet files in {paths[0].parent} do not all have the same columns.")
    return Table(cells=dict(cells), row_locations=row_locations, header=header)


def _infer_parquet_split(path: Path, root: Path) -> str:
    """Return the split that the Hugging Face Hub encodes in a file's name prefix or directory, or an empty string."""
    name_prefix = re.split(r"[.\d_-]", path.name)[0]
    directory_names = path.relative_to(root).parent.parts
    splits = map(classify_split, (name_prefix, *directory_names))
    return next(filter(None, splits), "")


def _require_parquet_within_limits(files: Sequence[ParquetFile]) -> None:
    """Check the total row count and the uncompressed size from the metadata, before any column is read."""
    row_groups = [file.metadata.row_group(index) for file in files for index in range(file.num_row_groups)]
    row_count = sum(group.num_rows for group in row_groups)
    limits.require_within_limit("The number of rows", row_count, limits.MAX_ROWS, _SIZE_LIMIT_HINT)
    byte_count = sum(group.total_byte_size for group in row_groups)
    limits.require_within_limit(
        "The table's unpacked size in bytes", byte_count, limits.MAX_PARQUET_BYTES, _SIZE_LIMIT_HINT
    )


def _read_parquet_column(file: ParquetFile, column_name: str) -> list[Any]:
    """Read a column. A Hugging Face `ClassLabel`, stored as an index or as -1 for none, is decoded to class names."""
    values = file.read([column_name]).column(0).to_pylist()
    schema_metadata = file.schema_arrow.metadata or {}
    hub_metadata = json.loads(schema_metadata.get(b"huggingface", "{}"))
    hub_features = hub_metadata.get("info", {}).get("features", {})
    class_names = hub_features.get(column_name, {}).get("names")
    if not class_names:
        return values
    return [class_names[value] if value is not None and value >= 0 else None for value in values]
