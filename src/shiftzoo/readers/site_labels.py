"""Read a site's inputs, and labels for some of them from a table, class directories or Python values."""

import difflib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from shiftzoo.data.dataset import Dataset
from shiftzoo.data.inputs import Inputs
from shiftzoo.data.names import NO_TEST_SPLIT, compute_name_key, match_names, normalize_name
from shiftzoo.data.screening import compute_content_digest
from shiftzoo.readers import tables
from shiftzoo.readers.annotations import Annotations, ReadOptions, build_dataset, require_row_count
from shiftzoo.readers.dispatch import (
    is_parquet_directory,
    read_dataset,
    read_inputs,
    require_existing_path,
    to_row_values,
)
from shiftzoo.readers.feature_directories import SAMPLES_FILE_NAME, is_features_directory
from shiftzoo.readers.listing import list_path_candidates
from shiftzoo.readers.tables import RequiredRoles, Table
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import unescape_cell
from shiftzoo.runtime.progress import log

_ID_ROLES = ("id", "path", "image")
_REQUIRED_ROLES = [_ID_ROLES, ("label",)]
_SHARED_ROLES = (*_ID_ROLES, "unit")  # their columns may be in the input table, the label table, or both
_MIN_SUGGESTION_SIMILARITY = 0.4  # difflib's ratio between an unknown label and the class that is suggested for it
_CHECKED_ID_COUNT = 20  # the number of cells that are looked up to decide whether a column identifies the inputs
_MAX_LISTED_LABELS = 30
_MAX_LISTED_LOCATIONS = 5


@dataclass(frozen=True)
class _MatchedLabels:
    """Labels that are aligned with the rows of `inputs`.

    Attributes:
        inputs: The site's inputs, with any units and images that came with the labels.
        labels: Each row's label, or an empty string.
        locations: The source of each row's label, for messages.
    """

    inputs: Inputs
    labels: list[str]
    locations: list[str]


def read_site(data: Any, labels: Any, units: Any, options: ReadOptions, is_text: bool) -> tuple[Inputs, Dataset | None]:
    """Read a site's inputs and labels. `data`, `labels` and `units` are as in `Predictor.adapt`.

    Returns:
        All inputs with their units, and the labeled rows, or None if `labels` is None. Each label is one of
        `options.known_classes`.
    """
    labels = _align_with_index(labels, data)
    label_table = None if labels is None else _read_label_table(labels, options)
    inputs = _read_site_inputs(data, units, label_table, options, is_text)
    if labels is None:
        return inputs, None

    matched = _match_labels(inputs, labels, label_table, options)
    if not any(label.strip() for label in matched.labels):
        raise ShiftzooError("No row has a label yet. Fill in the column `label`, or leave out `labels=`.")
    class_names = _resolve_class_names(matched.labels, locations=matched.locations, classes=options.known_classes)
    annotations = Annotations(class_names, units=matched.inputs.units, known_classes=options.known_classes)
    return matched.inputs, build_dataset(matched.inputs, annotations, unit_scope="all")


def _align_with_index(labels: Any, data: Any) -> Any:
    """Reorder a Series of labels to match the rows of `data` if they share a pandas index."""
    if not (isinstance(labels, pd.Series) and isinstance(data, pd.DataFrame | pd.Series)):
        return labels
    has_shared_index = labels.index.is_unique and labels.index.isin(data.index).all()
    return labels.astype(object).reindex(data.index).tolist() if has_shared_index else labels


def _read_site_inputs(data: Any, units: Any, label_table: Table | None, options: ReadOptions, is_text: bool) -> Inputs:
    """Read the inputs and their units. They may lack a column in `options.columns` that `label_table` has."""
    columns = options.columns
    label_table_roles = []
    if label_table is not None:
        label_table_roles = [
            role for role in _SHARED_ROLES if role in columns and label_table.has_column(columns[role])
        ]
    inputs = read_inputs(
        data,
        is_text=is_text,
        columns={role: column_name for role, column_name in columns.items() if role != "label"},
        optional_roles=label_table_roles,
        encoding=options.encoding,
        image_directory=options.image_directory,
    )
    if units is not None:
        inputs = replace(inputs, units=_to_row_strings(units, "units", len(inputs)))
    if "unit" in columns and "unit" not in label_table_roles and inputs.units is None:
        raise ShiftzooError(
            f"Neither the inputs nor the labels have the column {columns['unit']!r}. Correct "
            "`columns={'unit': 'NAME'}`."
        )
    return inputs


def _to_row_strings(values: Any, keyword: str, row_count: int) -> list[str]:
    """Convert `values`, which the user passed as `keyword`, to exactly `row_count` strings."""
    strings = tables.to_strings(to_row_values(values))
    require_row_count(strings, keyword, row_count)
    return strings


def _read_label_table(labels: Any, options: ReadOptions) -> Table | None:
    """Read `labels` if it is a table or a mapping from id to label, and otherwise return None."""
    if isinstance(labels, Mapping):
        frame = pd.DataFrame(list(labels.items()), columns=["id", "label"], dtype=object)
        table = tables.read_frame(frame, _REQUIRED_ROLES, {})
        return replace(table, row_locations=[f"labels[{name!r}]" for name in table.get_strings("id")])
    read_table: Callable[[RequiredRoles, Mapping[str, str]], Table]
    if isinstance(labels, pd.DataFrame):
        read_table = functools.partial(tables.read_frame, labels)
    elif isinstance(labels, str | os.PathLike):
        path = require_existing_path(labels)
        if is_features_directory(path):
            path /= SAMPLES_FILE_NAME
        elif path.is_dir() and not is_parquet_directory(path):
            return None
        read_table = functools.partial(tables.read_table, path, encoding=options.encoding)
    else:
        return None
    column_by_role = {role: name for role, name in options.columns.items() if role in (*_SHARED_ROLES, "label")}
    # A column in `options.columns` may exist only in the input table. Its role then keeps the default name here.
    present_roles = read_table([("label",)], column_by_role).cells.keys()
    return read_table(_REQUIRED_ROLES, {role: name for role, name in column_by_role.items() if role in present_roles})


# Matching labels to rows


def _match_labels(inputs: Inputs, labels: Any, label_table: Table | None, options: ReadOptions) -> _MatchedLabels:
    """Align `labels` with `inputs`: a table by id, class directories by file, and a sequence by position."""
    if isinstance(labels, pd.Series):
        is_indexed_by_id = len(labels) != len(inputs) or labels.index.inferred_type == "string"
        if is_indexed_by_id:
            label_table = _read_label_table(labels.to_dict(), options)
    if label_table is not None:
        return _match_table(inputs, label_table)
    if isinstance(labels, str | os.PathLike):
        return _match_class_directories(inputs, require_existing_path(labels), options)
    return _MatchedLabels(
        inputs,
        labels=_to_row_strings(labels, "labels", len(inputs)),
        locations=[f"id {name}" for name in inputs.names],
    )


def _match_table(inputs: Inputs, table: Table) -> _MatchedLabels:
    """Assign the label and the unit in each labeled row of `table` to the input with that id."""
    row_lookup = _RowLookup(inputs.names)
    table_rows = zip(
        _select_id_column(table, row_lookup),
        table.get_strings("label"),
        table.get_strings_or_blanks("unit"),
        table.row_locations,
        strict=True,
    )
    labels = [""] * len(inputs)
    locations = [""] * len(inputs)
    units = list(inputs.units or [""] * len(inputs))
    for name, label_cell, unit, location in table_rows:
        label = unescape_cell(label_cell).strip()
        if not label:
            continue
        row_ids = row_lookup.find_rows(unescape_cell(name))
        row_id = _require_single_row(inputs, row_ids, name=name, location=location)
        if labels[row_id] and compute_name_key(labels[row_id]) != compute_name_key(label):
            raise ShiftzooError(
                f"{location} labels {name!r} as {label!r}, and another as {labels[row_id]!r}. Keep one."
            )
        labels[row_id] = label
        locations[row_id] = location
        if unit:
            units[row_id] = unit
    return _MatchedLabels(replace(inputs, units=units), labels=labels, locations=locations)


def _select_id_column(table: Table, row_lookup: _RowLookup) -> list[str]:
    """Return the cells of the column that identifies the inputs."""
    # Label Studio's `id` is a task number, so a column of paths takes precedence if it matches the inputs.
    roles = [role for role in reversed(_ID_ROLES) if role in table.cells]
    image_cells = table.cells.get("image")
    if image_cells and not isinstance(image_cells[0], str | os.PathLike):
        roles.remove("image")  # embedded images are not ids
    id_columns = [table.get_strings(role) for role in roles]
    if not id_columns:
        raise ShiftzooError("The table of labels holds images, but no column `id` or `path` that names the inputs.")
    for column in id_columns:
        if any(map(row_lookup.find_rows, column[:_CHECKED_ID_COUNT])):
            return column
    return id_columns[0]


def _require_single_row(inputs: Inputs, row_ids: list[int], name: str, location: str) -> int:
    """Return the only element of `row_ids`, which are the rows that match the id `name` at `location`."""
    if len(row_ids) > 1:
        raise ShiftzooError(
            f"{location} labels {name!r}, but {len(row_ids)} inputs have that id, such as "
            f"{inputs.names[row_ids[0]]!r} and {inputs.names[row_ids[1]]!r}. Give each its own."
        )
    if not row_ids:
        raise ShiftzooError(
            f"{location} labels {name!r}, which is not among the inputs. Their ids are like {inputs.names[0]!r}. "
            "Give the inputs as you gave them to `pick`."
        )
    return row_ids[0]


def _match_class_directories(inputs: Inputs, directory: Path, options: ReadOptions) -> _MatchedLabels:
    """Read the labels and units of the images under `directory` as `fit` does, and match the images to `inputs`.

    An image matches an input if it is the same file, or a copy with the same name. Any other is appended to the inputs.
    """
    if inputs.modality != "image":
        raise ShiftzooError(
            f"`labels={str(directory)!r}` is a directory of images, but the inputs are {inputs.modality}."
        )
    dataset = read_dataset(
        directory,
        columns=options.columns,
        one_domain=None,
        unit_scope="all",
        test_split=NO_TEST_SPLIT,
        encoding=options.encoding,
        known_classes=options.known_classes,
    )
    log.info(dataset.layout_description)
    labeled_paths = [Path(str(dataset.inputs.items[row_id])) for row_id in dataset.row_ids.tolist()]
    labeled_images = zip(
        labeled_paths,
        _match_files(labeled_paths, inputs),
        [dataset.classes[code] for code in dataset.labels],
        dataset.inputs.get_unit_names(dataset.row_ids),
        strict=True,
    )
    labels = [""] * len(inputs)
    units = list(inputs.units or [""] * len(inputs))
    added_paths = []
    for path, row_id, label, unit in labeled_images:
        if row_id is None:
            added_paths.append(path)
            labels.append(label)
            units.append(unit)
        elif labels[row_id] and labels[row_id] != label:
            raise ShiftzooError(f"{path} is labelled {label!r}, and a copy of it {labels[row_id]!r}. Keep one.")
        else:
            labels[row_id] = label
            units[row_id] = units[row_id] or unit
    extended_inputs = replace(
        inputs,
        names=[*inputs.names, *map(str, added_paths)],
        items=[*inputs.items, *(path.absolute() for path in added_paths)],
        units=units if any(units) else None,
    )
    return _MatchedLabels(extended_inputs, labels=labels, locations=extended_inputs.names)


def _match_files(paths: Sequence[Path], inputs: Inputs) -> list[int | None]:
    """Return, for each path, the row of `inputs` that is the same file or a copy with the same name, or None."""
    path_by_row = {row_id: item for row_id, item in enumerate(inputs.items) if isinstance(item, Path)}
    row_by_path = {path.resolve(): row_id for row_id, path in path_by_row.items()}
    row_ids = [row_by_path.get(path.resolve()) for path in paths]
    # Hash only the inputs that could be copies of an unmatched path.
    unmatched_names = {path.name for path, row_id in zip(paths, row_ids, strict=True) if row_id is None}
    row_by_name_and_digest = {
        (path.name, compute_content_digest(path)): row_id
        for row_id, path in path_by_row.items()
        if path.name in unmatched_names
    }
    for index, path in enumerate(paths):
        if row_ids[index] is None:
            row_ids[index] = row_by_name_and_digest.get((path.name, compute_content_digest(path)))
    return row_ids


class _RowLookup:
    """A lookup from an id in a label table to the rows of the inputs. Each index is built on first use."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def find_rows(self, name: str) -> list[int]:
        """Return the rows that match `name` exactly, or else as a normalized path, or else by its trailing parts."""
        row_ids = self._rows_by_name.get(name) or self._rows_by_normalized_id.get(_normalize_id(name))
        if row_ids:
            return row_ids
        for candidate in list_path_candidates(name):
            if row_ids := self._find_by_trailing_parts(candidate):
                return row_ids
        return []

    def _find_by_trailing_parts(self, name: str) -> list[int]:
        """Return the rows whose path ends as `name` does. `name` may omit the file suffix."""
        *directory_names, file_name = _split_path(name)
        candidate_row_ids = {*self._rows_by_stem.get(_get_stem(name), []), *self._rows_by_stem.get(file_name, [])}
        row_ids = []
        for row_id in candidate_row_ids:
            *row_directory_names, row_file_name = _split_path(self._names[row_id])
            directory_pairs = zip(reversed(row_directory_names), reversed(directory_names), strict=False)
            has_same_directories = all(actual == expected for actual, expected in directory_pairs)
            if has_same_directories and file_name in (row_file_name, _get_stem(row_file_name)):
                row_ids.append(row_id)
        return row_ids

    @functools.cached_property
    def _rows_by_name(self) -> dict[str, list[int]]:
        return self._build_index(str)

    @functools.cached_property
    def _rows_by_normalized_id(self) -> dict[str, list[int]]:
        return self._build_index(_normalize_id)

    @functools.cached_property
    def _rows_by_stem(self) -> dict[str, list[int]]:
        return self._build_index(_get_stem)

    def _build_index(self, get_key: Callable[[str], str]) -> dict[str, list[int]]:
        """Group the row ids by the key of their name."""
        rows_by_key = defaultdict(list)
        for row_id, name in enumerate(self._names):
            rows_by_key[get_key(name)].append(row_id)
        return rows_by_key


def _normalize_id(name: str) -> str:
    """Convert an id to an absolute path, after removing a number's leading zeros."""
    normalized_name = normalize_name(name).replace("\\", "/")
    if normalized_name.isdigit():
        normalized_name = normalized_name.lstrip("0")
    return os.path.abspath(normalized_name)  # noqa: PTH100 - unlike `Path.absolute`, it collapses ".."


def _split_path(name: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into at least one component."""
    return PurePosixPath(normalize_name(name).replace("\\", "/")).parts or ("",)


def _get_stem(name: str) -> str:
    """Return the last component of a POSIX or Windows path, without its suffix."""
    return PurePosixPath(_split_path(name)[-1]).stem


# Matching labels to classes


def _resolve_class_names(labels: Sequence[str], locations: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Replace each label with the spelling in `classes`. Raise for an unknown label, which would become a new class."""
    code_by_label = {label: match_names([label], classes)[0] for label in set(labels) if label.strip()}
    locations_by_unknown_label = defaultdict(list)
    for label, location in zip(labels, locations, strict=True):
        if label in code_by_label and code_by_label[label] < 0:
            locations_by_unknown_label[label].append(location)
    if locations_by_unknown_label:
        descriptions = [
            _describe_unknown_label(label, locations=label_locations, classes=classes)
            for label, label_locations in locations_by_unknown_label.items()
        ]
        raise ShiftzooError(
            f"These labels are no class of this run: {_join_truncated(descriptions, '; ', _MAX_LISTED_LABELS)}. "
            "Correct them, or leave such cells empty. To add a class, list all of the site's classes with `classes=`."
        )
    return [classes[code_by_label[label]] if label in code_by_label else "" for label in labels]


def _describe_unknown_label(label: str, locations: Sequence[str], classes: Sequence[str]) -> str:
    """Format `label` with its `locations`, and with the class that it abbreviates or most resembles."""
    label_key = compute_name_key(label)
    class_by_key = {compute_name_key(name): name for name in classes}
    similar_keys = [key for key in class_by_key if key.startswith(label_key)]
    similar_keys += difflib.get_close_matches(label_key, class_by_key, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY)
    suggestion = f", close to {class_by_key[similar_keys[0]]!r}" if similar_keys else ""
    return f"{label!r} ({_join_truncated(locations, ', ', _MAX_LISTED_LOCATIONS)}){suggestion}"


def _join_truncated(entries: Sequence[str], separator: str, max_count: int) -> str:
    """Join the first `max_count` entries, and append the number of omitted entries."""
    text = separator.join(entries[:max_count])
    if len(entries) > max_count:
        text += f" and {len(entries) - max_count:,} more"
    return text
