"""The readers' entry points, which select a reader by the type of the data.

`read_dataset` returns a labeled `Dataset`, and `read_inputs` returns unlabeled `Inputs`.
"""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from shiftzoo.data.dataset import Dataset, LabelType
from shiftzoo.data.inputs import Inputs
from shiftzoo.images import decoding
from shiftzoo.images.decoding import Item
from shiftzoo.readers import tables
from shiftzoo.readers.annotations import Annotations, ReadOptions, add_source_units, build_dataset
from shiftzoo.readers.feature_directories import is_features_directory, read_features_directory, require_feature_matrix
from shiftzoo.readers.image_directories import read_image_directory
from shiftzoo.readers.listing import is_image, is_possible_image, list_directory, locate_images
from shiftzoo.readers.tables import CONTENT_ROLES, RequiredRoles, Table
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import PathLike
from shiftzoo.runtime.progress import log

UNNAMED_MODEL = "features"  # the model name of a feature matrix that is passed without one
_CHANNEL_COUNTS = (1, 3, 4)
_LABEL_TYPE_BY_INFERRED_DTYPE: dict[str, LabelType] = {"integer": "int", "floating": "float", "boolean": "bool"}


def read_dataset(
    data: Any,
    labels: Any = None,
    domains: Any = None,
    units: Any = None,
    *,
    columns: Mapping[str, str] | None = None,
    one_domain: bool | None = False,
    unit_scope: str | None = None,
    layout: str | None = None,
    test_split: str | None = None,
    encoding: str | None = None,
    image_directory: PathLike | None = None,
    known_classes: Sequence[str] = (),
) -> Dataset:
    """Read labeled data. The parameters that are not listed here are as in `fit`.

    Args:
        data: An image directory, a table, a features directory or a DataFrame. With `labels`, also images or features.
        labels: One label per row. It overrides a table's column, as do `domains` and `units`.
        one_domain: With None, data that specifies no domains is read as a single domain.
        known_classes: The classes of a fitted run, which identify the class level of a directory tree.
    """
    if isinstance(data, Dataset):
        return data
    options = ReadOptions(
        image_directory=_resolve_image_directory(image_directory),
        columns=dict(columns or {}),
        one_domain=one_domain,
        unit_scope=unit_scope,
        layout=layout,
        encoding=encoding,
        known_classes=known_classes,
    )
    arrays = {"label": labels, "domain": domains, "unit": units}
    overrides = {role: to_row_values(values) for role, values in arrays.items() if values is not None}
    inputs, annotations = _read_annotated_inputs(data, overrides, options)
    test_split = None if test_split is None else str(test_split)
    return build_dataset(inputs, annotations, unit_scope=unit_scope, test_split=test_split)


def read_inputs(
    data: Any,
    *,
    is_text: bool = False,
    columns: Mapping[str, str] | None = None,
    row_count: int | None = None,
    is_sample: Callable[[Path], bool] = is_possible_image,
    optional_roles: Collection[str] = (),
    encoding: str | None = None,
    image_directory: PathLike | None = None,
) -> Inputs:
    """Read unlabeled data. `encoding` and `image_directory` are as in `fit`.

    Args:
        data: Features; or an image, a text, a table or a directory; or an iterable of those.
        is_text: Whether a string that names no table or directory is a text sample, rather than an image path.
        columns: The column name of each role. A table must have all of them, except those of `optional_roles`.
        row_count: The expected number of rows, if known. It disambiguates a three-dimensional array.
        is_sample: The predicate for a directory's files that have no image suffix.
        optional_roles: The roles in `columns` that a table may lack.
    """
    if isinstance(data, Inputs):
        return data
    if _is_numeric_frame(data) or isinstance(data, torch.Tensor):
        data = _to_array(data)
    if isinstance(data, np.ndarray) and data.ndim == 2:
        data = {UNNAMED_MODEL: data}
    if isinstance(data, Mapping):
        return _read_feature_matrices(data)
    is_single = isinstance(data, str | bytes | os.PathLike | Image | pd.DataFrame) or _is_single_image(data, row_count)
    sources = [data] if is_single else data
    options = ReadOptions(
        image_directory=_resolve_image_directory(image_directory), columns=dict(columns or {}), encoding=encoding
    )
    parts = [
        _read_source(source, index, options, is_text=is_text, optional_roles=optional_roles, is_sample=is_sample)
        for index, source in enumerate(sources)
    ]
    return add_source_units(_concatenate_inputs(parts))


# Labeled data


def _read_annotated_inputs(
    data: Any, overrides: dict[str, list[Any]], options: ReadOptions
) -> tuple[Inputs, Annotations]:
    """Read `data` and its annotations. `overrides` holds, by role, the arrays that the user passed with it."""
    has_label_array = "label" in overrides
    may_contain_labels = isinstance(data, str | os.PathLike | pd.DataFrame) and not _is_numeric_frame(data)
    required_roles = [] if has_label_array else [("label",)]
    tabular_data = _read_tabular_data(data, required_roles, options) if may_contain_labels else None
    if tabular_data is not None:
        inputs, table = tabular_data
    elif has_label_array:
        inputs = read_inputs(data, row_count=len(overrides["label"]), is_sample=is_image)
        table = Table(cells={}, row_locations=[], header=[])
    elif not may_contain_labels:
        raise ShiftzooError("Arrays and lists carry no labels. Pass `labels=` and `domains=` with them.")
    elif overrides:
        raise ShiftzooError(
            "A directory's layout gives its domains. To pass `domains=` or `units=`, pass `labels=` too."
        )
    else:
        return read_image_directory(require_existing_path(data), options)
    if options.layout:
        raise ShiftzooError("`layout=` names the levels of a directory of images, and this data is none. Leave it out.")

    cells = table.cells | overrides
    has_domains_or_splits = "domain" in cells or "split" in cells
    if options.one_domain is False and not has_domains_or_splits and not has_label_array:
        raise tables.build_missing_column_error(inputs.origin, ("domain",), options.columns, table.header)
    strings = {role: tables.to_strings(cells[role]) for role in ("label", "domain", "unit", "split") if role in cells}
    has_typed_labels = has_label_array or isinstance(data, pd.DataFrame)
    is_table = tabular_data is not None and inputs.modality != "features"
    annotations = Annotations(
        labels=strings["label"],
        domains=None if options.one_domain else strings.get("domain"),
        units=strings.get("unit"),
        splits=strings.get("split"),
        row_locations=table.row_locations,
        label_type=_infer_label_type(cells["label"]) if has_typed_labels else "str",
        known_classes=inputs.manifest.get("classes", options.known_classes),
        description=f"as a table{table.describe_roles()}" if is_table else "",
    )
    return inputs, annotations


def to_row_values(values: Any) -> list[Any]:
    """Convert an array-like, a single column or a list of tensors to a list with one Python scalar per row."""
    if isinstance(values, pd.DataFrame):
        values = values.to_numpy(object)
    if hasattr(values, "tolist"):
        values = values.tolist()
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in values]
    if any(isinstance(cell, list) and len(cell) != 1 for cell in cells):
        raise ShiftzooError("Labels, domains and units take one value per row. For one-hot labels, pass their argmax.")
    return [cell[0] if isinstance(cell, list) else cell for cell in cells]


def _infer_label_type(labels: list[Any]) -> LabelType:
    """Infer the type of `labels`, ignoring missing values, so that predictions can have the same type."""
    inferred_dtype = pd.api.types.infer_dtype(labels, skipna=True)
    return _LABEL_TYPE_BY_INFERRED_DTYPE.get(inferred_dtype, "str")


# Unlabeled data


def _read_feature_matrices(matrix_by_model: Mapping[Any, Any]) -> Inputs:
    """Read one array-like of shape (row_count, feature_count) per model. Rows are named by their index."""
    features = {str(name): _to_array(matrix) for name, matrix in matrix_by_model.items()}
    first_matrix = next(iter(features.values()), ())
    row_count = len(first_matrix)
    for name, matrix in features.items():
        require_feature_matrix(matrix, name, row_count)
    return Inputs([str(index) for index in range(row_count)], "features", features=features)


def _read_source(
    source: Any,
    index: int,
    options: ReadOptions,
    *,
    is_text: bool,
    optional_roles: Collection[str],
    is_sample: Callable[[Path], bool],
) -> Inputs:
    """Read the element at `index` of the data that was passed to `read_inputs`."""
    if isinstance(source, str | os.PathLike):
        name = str(os.fspath(source))  # a subclass of `str`, such as NumPy's, cannot be serialized
        if not _is_collection_path(name, is_text):
            return Inputs([name], "text", [name]) if is_text else Inputs([name], "image", [Path(name).absolute()])
    elif not isinstance(source, pd.DataFrame):
        return Inputs([str(index)], "image", [_to_image_item(source, Path())])
    tabular_data = _read_tabular_data(source, [], options, optional_roles)
    if tabular_data is None:
        return _read_unlabeled_directory(source, is_sample)
    inputs, table = tabular_data
    return replace(inputs, units=table.get_strings("unit") if "unit" in table.cells else None)


def _is_collection_path(name: str, is_text: bool) -> bool:
    """Return whether `name` is the path of a table, an archive or a directory, rather than a single sample."""
    # The `os.path` functions accept a text that is too long for a path, on which the methods of `Path` may raise.
    is_archive = name.lower().endswith(tuple(decoding.ARCHIVE_SUFFIXES)) and os.path.isfile(name)  # noqa: PTH113
    is_table = name.lower().endswith(tables.SUFFIXES)
    if is_table and is_text and " " in name:  # possibly a sentence that ends with a file name
        is_table = os.path.exists(name)  # noqa: PTH110
    return is_table or is_archive or os.path.isdir(name)  # noqa: PTH112


def _read_unlabeled_directory(directory: PathLike, is_sample: Callable[[Path], bool]) -> Inputs:
    """Read all images under `directory`, whatever its layout."""
    listing = list_directory(Path(directory), is_sample)
    paths = list(listing.iterate_paths())
    if mask_count := listing.ignored_counts["mask"]:
        log.warning(f"Ignored {mask_count:,} masks in {directory}.")
    if not paths:
        raise ShiftzooError(f"{directory} holds no images.")
    return Inputs([str(path) for path in paths], "image", [path.absolute() for path in paths], origin=str(directory))


def _concatenate_inputs(parts: Sequence[Inputs]) -> Inputs:
    """Concatenate `parts`. Unless there is exactly one, they must be all images or all texts."""
    if len(parts) == 1:
        return parts[0]
    if {part.modality for part in parts} not in ({"image"}, {"text"}):
        raise ShiftzooError("Give one or more images, one or more texts, or a single features directory.")
    names = [name for part in parts for name in part.names]
    units = [unit for part in parts for unit in part.units or [""] * len(part)]
    items = [item for part in parts for item in part.items]
    return Inputs(names, parts[0].modality, items, units=units if any(units) else None)


def _is_single_image(data: Any, row_count: int | None) -> bool:
    """Return whether `data` is an array of shape (height, width, channel_count), rather than a grayscale batch."""
    if not isinstance(data, np.ndarray) or data.ndim != 3 or row_count == len(data):
        return False
    is_channels_last = data.shape[2] in _CHANNEL_COUNTS
    if len(data) in (3, 4) and not is_channels_last:
        raise ShiftzooError(
            f"An array of shape {data.shape} could be one colour image or {len(data)} grey ones. Pass [x] for one "
            "image, or list(x) for several."
        )
    return is_channels_last


# Tabular data


def _read_tabular_data(
    data: Any, required_roles: RequiredRoles, options: ReadOptions, optional_roles: Collection[str] = ()
) -> tuple[Inputs, Table] | None:
    """Read a DataFrame, a table file, or a directory of features or of Parquet. Return None for an image directory."""
    explicit_roles = [(role,) for role in options.columns if role not in optional_roles]
    if isinstance(data, pd.DataFrame):
        table = tables.read_frame(data, [*explicit_roles, CONTENT_ROLES, *required_roles], options.columns)
        return _build_table_inputs(table, options, table_directory=None, origin="The DataFrame"), table
    path = require_existing_path(data)
    if is_features_directory(path):
        return read_features_directory(path, [*explicit_roles, *required_roles], options.columns, options.encoding)
    if path.is_dir():
        if not is_parquet_directory(path):
            return None
    elif path.suffix.lower() in decoding.ARCHIVE_SUFFIXES:
        raise ShiftzooError(f"{path} is an archive. Unpack it, and give the directory.")
    elif path.suffix.lower() not in tables.SUFFIXES:
        raise ShiftzooError(f"{path} is not a directory or a table. Save a table as CSV, TSV, Excel or Parquet.")
    required_roles = [*explicit_roles, (*CONTENT_ROLES, "id"), *required_roles]
    table = tables.read_table(path, required_roles, options.columns, options.encoding)
    table_directory = path if path.is_dir() else path.parent
    return _build_table_inputs(table, options, table_directory=table_directory, origin=str(path)), table


def is_parquet_directory(path: Path) -> bool:
    """Return whether `path` holds Parquet files and no image files, as a Hugging Face dataset does."""
    # Stop at the first directory with data files, so that a tree of images is not traversed.
    for _, directory_names, file_names in path.walk():
        directory_names[:] = sorted(name for name in directory_names if not name.startswith("."))
        suffixes = {name[name.rfind(".") :].lower() for name in file_names if not name.startswith(".")}
        if suffixes & {".parquet", *decoding.IMAGE_SUFFIXES}:
            return ".parquet" in suffixes and not list_directory(path).image_names
    return False


def _build_table_inputs(table: Table, options: ReadOptions, table_directory: Path | None, origin: str) -> Inputs:
    """Build the images or texts of `table`. `table_directory` contains its file, and is None for a DataFrame."""
    if not table.row_locations:
        raise ShiftzooError(f"{origin} has no rows.")
    content_role = _select_content_role(table, options.columns)
    cells = table.cells[content_role]
    if "id" in table.cells:
        names = table.get_strings("id")
    else:
        # An image is named by its path. A text or an embedded image is named by its 1-based row number.
        names = [
            str(cell) if content_role != "text" and isinstance(cell, str | Path) and cell else str(row_number)
            for row_number, cell in enumerate(cells, 1)
        ]
    if content_role == "text":
        return Inputs(names, "text", table.get_strings("text"), origin=origin)

    search_root = options.image_directory or table_directory
    base_directory = search_root or Path()
    items: list[Item]
    if all(isinstance(cell, str | int) or cell is None for cell in cells):
        paths = locate_images(tables.to_strings(cells), base_directory=base_directory, search_root=search_root)
        items = [path or b"" for path in paths]
    else:
        items = [_to_image_item(cell, base_directory) for cell in cells]
    if not table.has_content_column:
        has_existing_file = any(isinstance(item, Path) and os.path.isfile(item) for item in items)  # noqa: PTH113
        if not has_existing_file:
            raise tables.build_missing_column_error(origin, CONTENT_ROLES, {}, table.header)
    return Inputs(names, "image", items, origin=origin, image_directory=options.image_directory)


def _select_content_role(table: Table, column_by_role: Mapping[str, str]) -> str:
    """Return the role of the column that holds the samples, or "id" if `table` has none of `CONTENT_ROLES`."""
    preferred_roles = [role for role in column_by_role if role in CONTENT_ROLES]
    # Embedded images take precedence over paths. An `image` column of strings does not, since it may hold only names.
    if "image" in table.cells and not isinstance(table.cells["image"][0], str):
        preferred_roles.append("image")
    preferred_roles += CONTENT_ROLES
    return next((role for role in preferred_roles if role in table.cells), "id")


# Conversions


def require_existing_path(path_like: Any) -> Path:
    """Return `path_like` as a `Path` with "~" expanded. Raise if it does not exist."""
    path = Path(path_like).expanduser()
    if not path.exists():
        raise ShiftzooError(f"{path} does not exist.")
    return path


def _resolve_image_directory(image_directory: PathLike | None) -> Path | None:
    """Check that `image_directory` exists, and make it absolute."""
    return None if image_directory is None else require_existing_path(image_directory).absolute()


def _to_image_item(value: Any, base_directory: Path) -> Item:
    """Convert bytes, a PIL image, an array or a path relative to `base_directory` to an item that can be decoded."""
    if isinstance(value, Mapping):  # a cell of a Hugging Face image column
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes | Image):
        return value
    if isinstance(value, str | os.PathLike) and value:
        path = Path(os.fspath(value).replace("\\", "/")).expanduser()
        return (base_directory / path).absolute()
    if isinstance(value, np.ndarray | torch.Tensor | list):
        return decoding.convert_to_channels_last(_to_array(value))
    return b""  # fails to decode, so that its row is reported as unreadable


def _to_array(value: Any) -> np.ndarray:
    """Convert an array-like or a tensor on any device to a NumPy array."""
    if not isinstance(value, torch.Tensor):
        return np.asanyarray(value)
    if value.dtype == torch.bfloat16:  # NumPy has no bfloat16
        value = value.float()
    return value.numpy(force=True)


def _is_numeric_frame(data: Any) -> bool:
    """Return whether `data` is a DataFrame with only numeric columns, which is read as a feature matrix."""
    return isinstance(data, pd.DataFrame) and all(dtype.kind in "fiub" for dtype in data.dtypes)
