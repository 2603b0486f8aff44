"""Read a labeled directory of images. Label tables inside it take precedence over its directory names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shiftzoo.data.inputs import Inputs
from shiftzoo.data.names import classify_split
from shiftzoo.images.decoding import ARCHIVE_SUFFIXES
from shiftzoo.readers import tables
from shiftzoo.readers.annotations import Annotations, ReadOptions
from shiftzoo.readers.layout import Layout, detect_layout, parse_layout
from shiftzoo.readers.listing import DirectoryParts, Listing, list_directory, locate_images
from shiftzoo.runtime.errors import ShiftzooError

_MAX_TABLES_PER_DIRECTORY = 20  # a directory with more has an annotation file per image, as in YOLO's format
_EXCLUDED_TABLE_NAME = re.compile(r".*(submission|readme|licen[cs]e|suspects).*", re.IGNORECASE)
_LABEL_TABLE_STEMS = ("metadata", "_classes", "labels", "train")  # a read error in such a file is not ignored
_PATH_ROLES = ("path", "image", "id")
_MAX_LISTED_TABLES = 5
_MIN_CLASS_AGREEMENT = 0.8  # the fraction of rows whose label must follow from their class directory


@dataclass(frozen=True)
class _ImageTable:
    """A table whose rows refer to images.

    Attributes:
        name: The table's path, relative to the root of the listing.
        image_paths: Each row's image, or None for an empty cell.
    """

    name: str
    table: tables.Table
    image_paths: list[Path | None]


def read_image_directory(directory: Path, options: ReadOptions) -> tuple[Inputs, Annotations]:
    """Read the images under `directory`, with annotations from its label tables or else from its layout."""
    listing = list_directory(directory.absolute())
    if not listing.image_names:
        hint = " Unpack its archives." if ARCHIVE_SUFFIXES & listing.ignored_counts.keys() else ""
        raise ShiftzooError(f"{directory} holds no images.{hint} Expected {directory}/domain/class/image.jpg.")
    layout = parse_layout(listing, options.layout) if options.layout else None
    has_explicit_class_level = layout is not None and "class" in layout.levels
    label_tables = [] if has_explicit_class_level else _find_label_tables(listing, options)
    table_count = sum(map(len, listing.table_names.values()))
    listing = listing.with_ignored("table or text file", table_count - len(label_tables))
    if label_tables:
        inputs, annotations = _read_from_tables(listing, label_tables, layout, options)
        unlabeled_paths = set(listing.iterate_paths()).difference(inputs.items)
        listing = listing.with_ignored("image that no table labels", len(unlabeled_paths))
    elif layout is not None and not has_explicit_class_level:
        raise ShiftzooError(
            f"`layout={options.layout!r}` has no level for the class, and {directory} no table of labels."
        )
    else:
        layout = layout or detect_layout(listing, options.one_domain, options.known_classes)
        inputs, annotations = _read_from_layout(listing, layout, options)
    return replace(inputs, origin=str(directory)), replace(annotations, notes=listing.describe_ignored())


def _read_from_layout(listing: Listing, layout: Layout, options: ReadOptions) -> tuple[Inputs, Annotations]:
    """Annotate each image with the names of its parent directories."""
    names: list[str] = []
    paths: list[Path] = []
    columns: dict[str, list[str]] = {role: [] for role in ("class", "domain", "unit", "split")}
    # By default, equally named unit directories in different domains are different units.
    has_per_domain_units = "domain" in layout.levels and options.unit_scope != "all"
    for directory, name_by_role in layout.annotations.items():
        file_names = listing.image_names[directory]
        names += ["/".join((*directory, file_name)) for file_name in file_names]
        paths += map(listing.root.joinpath(*directory).joinpath, file_names)
        if has_per_domain_units and "unit" in name_by_role:
            name_by_role = name_by_role | {"unit": f"{name_by_role['domain']}/{name_by_role['unit']}"}
        for role, column in columns.items():
            column.extend([name_by_role.get(role, "")] * len(file_names))
    skipped = [
        ("/".join((*directory, file_name)), reason)
        for directory, reason in layout.skip_reasons.items()
        for file_name in listing.image_names[directory]
    ]
    annotations = Annotations(
        labels=columns["class"],
        domains=columns["domain"] if any(columns["domain"]) and not options.one_domain else None,
        units=columns["unit"] if any(columns["unit"]) else None,
        splits=columns["split"],
        has_directory_labels=True,
        known_classes=options.known_classes,
        skipped=skipped,
        description=f"as {layout}",
    )
    return Inputs(names, "image", paths), annotations


# Finding label tables


def _find_label_tables(listing: Listing, options: ReadOptions) -> list[_ImageTable]:
    """Read the tables that label the images of `listing`. Raise if the directory names are as plausible a source."""
    candidate_paths = [
        listing.root.joinpath(*directory, file_name)
        for directory, file_names in listing.table_names.items()
        if len(file_names) <= _MAX_TABLES_PER_DIRECTORY
        for file_name in file_names
        if not _EXCLUDED_TABLE_NAME.fullmatch(file_name)
    ]
    if not candidate_paths:
        return []
    listed_paths = set(listing.iterate_paths())
    candidates = [_read_image_table(path, listing, listed_paths, options) for path in candidate_paths]
    image_tables = [candidate for candidate in candidates if candidate is not None]
    label_tables = [image_table for image_table in image_tables if "label" in image_table.table.cells]
    unlabeled_tables = [image_table for image_table in image_tables if "label" not in image_table.table.cells]

    labeled_paths = {path for label_table in label_tables for path in label_table.image_paths}
    labeled_count = len(labeled_paths & listed_paths)
    may_have_class_level = all(len(directory) > 1 for directory in listing.image_names)
    if 2 * labeled_count < len(listed_paths) and may_have_class_level and not options.layout:
        # A partial table that has only ids, such as the output of `pick`, is ignored. Any other is ambiguous.
        label_tables = [label_table for label_table in label_tables if label_table.table.has_content_column]
        if label_tables:
            raise ShiftzooError(
                f"{listing.root / label_tables[0].name} labels {labeled_count:,} of {len(listed_paths):,} images. To "
                "use only those, give that table as the data. To use the directories, name their levels, as in "
                "`layout='domain/class'`."
            )
    if not label_tables:
        _reject_unlabeled_tables(listing, unlabeled_tables, options, image_count=len(listed_paths))
    return label_tables


def _reject_unlabeled_tables(
    listing: Listing, unlabeled_tables: Sequence[_ImageTable], options: ReadOptions, image_count: int
) -> None:
    """Raise if a table lists most of the images and probably has their labels under an unrecognized column name."""
    for image_table in unlabeled_tables:
        has_most_images = 2 * len(image_table.image_paths) > image_count
        if has_most_images and (options.columns or not _has_domain_level(listing)):
            origin = str(listing.root / image_table.name)
            error = tables.build_missing_column_error(origin, ("label",), options.columns, image_table.table.header)
            raise ShiftzooError(f"{error} If the directories are the classes, pass `layout='class'`.")


def _has_domain_level(listing: Listing) -> bool:
    """Return whether the directory names alone give both domains and classes."""
    try:
        return "domain" in detect_layout(listing, one_domain=False).levels
    except ShiftzooError:
        return False


def _read_image_table(
    path: Path, listing: Listing, listed_paths: set[Path], options: ReadOptions
) -> _ImageTable | None:
    """Read the table `path`, or return None if it does not annotate the images in `listed_paths`."""
    try:
        table = _read_table_with_optional_labels(path, options)
    except tables.MissingColumnError:
        return None
    except ShiftzooError:
        if path.stem.lower() in _LABEL_TABLE_STEMS:
            raise
        return None
    is_prediction_output = table.has_column("confidence") and table.has_column("unfamiliar")
    if is_prediction_output:
        return None
    path_role = next(role for role in _PATH_ROLES if role in table.cells)
    cells = table.get_strings(path_role)
    if options.image_directory:
        image_paths = locate_images(cells, base_directory=options.image_directory, search_root=options.image_directory)
        match_count = len(image_paths)  # `image_directory` may be outside the listing
    else:
        image_paths = locate_images(cells, base_directory=path.parent, search_root=listing)
        match_count = sum(image_path in listed_paths for image_path in image_paths)
    if 2 * match_count <= len(image_paths):
        return None
    if "label" in table.cells and not any(table.get_strings("label")):
        return None
    return _ImageTable(path.relative_to(listing.root).as_posix(), table, image_paths)


def _read_table_with_optional_labels(path: Path, options: ReadOptions) -> tables.Table:
    """Read a table of image paths. Labels are required at first, because only then are one-hot columns decoded."""
    try:
        return tables.read_table(path, [_PATH_ROLES, ("label",)], options.columns, options.encoding)
    except tables.MissingColumnError:
        return tables.read_table(path, [_PATH_ROLES], options.columns, options.encoding)


# Combining label tables


def _read_from_tables(
    listing: Listing, label_tables: Sequence[_ImageTable], layout: Layout | None, options: ReadOptions
) -> tuple[Inputs, Annotations]:
    """Concatenate `label_tables`. The domains, units or splits that they lack come from the directory names."""
    root = listing.root
    _require_disjoint_tables(label_tables, root)
    _require_explicit_columns(label_tables, root, options)
    # A row with an empty path gets `root`, which is later reported as unreadable.
    paths = [path or root for label_table in label_tables for path in label_table.image_paths]
    relative_paths = [path.relative_to(root) if path.is_relative_to(root) else None for path in paths]
    directories = [() if path is None else path.parent.parts for path in relative_paths]
    labels = _concatenate_column(label_tables, "label")
    columns = {
        "domain": _concatenate_column(label_tables, "domain"),
        "unit": _concatenate_column(label_tables, "unit"),
        "split": _concatenate_splits(label_tables),
    }

    first_table = label_tables[0]
    table_names = ", ".join(label_table.name for label_table in label_tables[:_MAX_LISTED_TABLES])
    description = f"with the labels in {table_names}{first_table.table.describe_roles()}"
    layout = layout or _detect_consistent_layout(listing, directories, labels)
    if layout is not None:
        missing_roles = [role for role, column in columns.items() if role in layout.levels and not any(column)]
        for role in missing_roles:
            columns[role] = [layout.get_name(directory, role) for directory in directories]
            description += f", and the {role}s from directories"
    if not any(columns["domain"]) and not any(columns["split"]) and options.one_domain is False:
        origin = str(root / first_table.name)
        message = str(tables.build_missing_column_error(origin, ("domain",), {}, first_table.table.header))
        top_level_directories = {directory[:1] for directory in directories}
        if len(top_level_directories) > 1 and not options.layout:
            message += " If the directories are the domains, pass `layout='domain'`."
        raise ShiftzooError(message)

    names = [
        str(path) if relative_path is None else relative_path.as_posix()
        for path, relative_path in zip(paths, relative_paths, strict=True)
    ]
    annotations = Annotations(
        labels=labels,
        domains=columns["domain"] if any(columns["domain"]) and not options.one_domain else None,
        units=columns["unit"] if any(columns["unit"]) else None,
        splits=columns["split"],
        row_locations=[location for label_table in label_tables for location in label_table.table.row_locations],
        known_classes=options.known_classes,
        description=description,
    )
    return Inputs(names, "image", paths, image_directory=options.image_directory), annotations


def _require_disjoint_tables(label_tables: Sequence[_ImageTable], root: Path) -> None:
    """Raise if most of a table's images are also in an earlier table."""
    table_name_by_path: dict[Path | None, str] = {}
    for label_table in label_tables:
        shared_paths = [path for path in label_table.image_paths if path and path in table_name_by_path]
        if 2 * len(shared_paths) > len(label_table.image_paths):
            raise ShiftzooError(
                f"{table_name_by_path[shared_paths[0]]} and {label_table.name} in {root} label the same images. Give "
                "the table that you mean as the data."
            )
        table_name_by_path |= dict.fromkeys(label_table.image_paths, label_table.name)


def _require_explicit_columns(label_tables: Sequence[_ImageTable], root: Path, options: ReadOptions) -> None:
    """Raise unless every table has every column in `options.columns`."""
    for role in options.columns:
        for label_table in label_tables:
            if role not in label_table.table.cells:
                origin = str(root / label_table.name)
                raise tables.build_missing_column_error(origin, (role,), options.columns, label_table.table.header)


def _concatenate_column(label_tables: Sequence[_ImageTable], role: str) -> list[str]:
    """Concatenate the cells of `role`, with empty strings for a table that lacks the column."""
    return [cell for label_table in label_tables for cell in label_table.table.get_strings_or_blanks(role)]


def _concatenate_splits(label_tables: Sequence[_ImageTable]) -> list[str]:
    """Concatenate the `split` columns. An empty cell defaults to the split in its table's path."""
    splits = []
    for label_table in label_tables:
        default_split = _infer_table_split(label_table.name)
        splits += [cell or default_split for cell in label_table.table.get_strings_or_blanks("split")]
    return splits


def _infer_table_split(table_name: str) -> str:
    """Return the split in a table's path, as in test/metadata.csv or sketch_test.txt, or an empty string."""
    path = Path(table_name)
    splits = (classify_split(part, allows_affix=True) for part in (*path.parent.parts, path.stem))
    return next(filter(None, splits), "")


def _detect_consistent_layout(
    listing: Listing, directories: Sequence[DirectoryParts], labels: Sequence[str]
) -> Layout | None:
    """Return the detected layout if its class level predicts `labels`, so that its other levels can be trusted.

    `directories` and `labels` have one entry per row.
    """
    try:
        layout = detect_layout(listing, one_domain=None)
    except ShiftzooError:
        return None
    directory_classes = (layout.get_name(directory, "class") for directory in directories)
    pair_counts = Counter(zip(directory_classes, labels, strict=True))
    majority_counts: Counter[str] = Counter()
    for (directory_class, _), count in pair_counts.items():
        majority_counts[directory_class] = max(majority_counts[directory_class], count)
    is_consistent = len(majority_counts) > 1 and majority_counts.total() > _MIN_CLASS_AGREEMENT * len(labels)
    return layout if is_consistent else None
