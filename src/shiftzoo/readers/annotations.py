"""Combine `Inputs` with the labels, domains, units and splits that a reader found into a `Dataset`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from shiftzoo.data.dataset import Dataset, LabelType
from shiftzoo.data.inputs import Inputs
from shiftzoo.data.names import (
    compute_name_key,
    encode_names,
    encode_values,
    find_case_sensitive_keys,
    find_case_variant_keys,
    find_test_rows,
)
from shiftzoo.readers.listing import find_source_names
from shiftzoo.runtime import limits
from shiftzoo.runtime.errors import ShiftzooError, require_option

_DEFAULT_DOMAIN_NAME = "all"
_UNIT_SCOPES = ("domain", "all")
# If more than this fraction of a domain's rows have a unit that occurs in another domain, the unit scope is ambiguous.
_MAX_SHARED_UNIT_FRACTION = 0.25
_PLACEHOLDER_LABEL = re.compile(r"_?(no[ _-]?labels?|unlabell?ed)")  # CVAT's and Roboflow's names for unlabeled rows
_LABEL_SEPARATOR = re.compile(r"""["']?\s*[|;,]\s*["']?""")


@dataclass(frozen=True)
class ReadOptions:
    """The options that control how data is read. All but `known_classes` are keywords of `fit`.

    Attributes:
        one_domain: With None, data that specifies no domains is read as a single domain.
        known_classes: The classes of a fitted run, which identify the class level of a directory tree.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    one_domain: bool | None = False
    unit_scope: str | None = None
    layout: str | None = None
    encoding: str | None = None
    image_directory: Path | None = None
    known_classes: Sequence[str] = ()


@dataclass(frozen=True)
class Annotations:
    """A reader's result, apart from the inputs. The first five attributes have one entry per row.

    Attributes:
        row_locations: Each row's location, for messages. It defaults to the row's name.
        label_type: The type in which a Python caller passed the labels.
        has_directory_labels: Whether the labels are directory names, which cannot have typos in single rows.
        known_classes: Labels that are known to be separate classes, such as those of a fitted run.
        skipped: The (name, reason) of each file that the reader excluded.
        notes: Messages for the user.
        description: How the data was interpreted, as a phrase that follows "Read DATA".
    """

    labels: Sequence[str]
    domains: Sequence[str] | None = None
    units: Sequence[str] | None = None
    splits: Sequence[str] | None = None
    row_locations: Sequence[str] | None = None
    label_type: LabelType = "str"
    has_directory_labels: bool = False
    known_classes: Sequence[str] = ()
    skipped: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()
    description: str = ""


def build_dataset(
    inputs: Inputs, annotations: Annotations, unit_scope: str | None = None, test_split: str | None = None
) -> Dataset:
    """Build a dataset from `inputs` and their `annotations`. `unit_scope` and `test_split` are as in `fit`.

    Rows without a label or a domain are excluded, and listed by their location in `Dataset.skipped`.
    """
    domains = [_DEFAULT_DOMAIN_NAME] * len(inputs) if annotations.domains is None else annotations.domains
    for keyword, values in (("labels", annotations.labels), ("domains", domains), ("units", annotations.units)):
        if values is not None:
            require_row_count(values, keyword, len(inputs))
    row_locations = annotations.row_locations or inputs.names
    labels = _clear_placeholder_labels(annotations.labels, known_classes=annotations.known_classes)
    if not annotations.has_directory_labels:
        _reject_multiple_labels(labels, row_locations=row_locations, known_classes=annotations.known_classes)
    inputs = add_source_units(replace(inputs, units=annotations.units))

    row_ids = []
    skipped = list(annotations.skipped)
    for row_id, (label, domain) in enumerate(zip(labels, domains, strict=True)):
        if not label.strip():
            skipped.append((row_locations[row_id], "no label"))
        elif not domain.strip():
            skipped.append((row_locations[row_id], "no domain"))
        else:
            row_ids.append(row_id)
    if not row_ids:
        raise ShiftzooError(f"{inputs.origin} has no row with both a label and a domain.")
    labels = [labels[row_id] for row_id in row_ids]
    domains = [domains[row_id] for row_id in row_ids]

    notes = list(annotations.notes)
    domain_codes, domain_names = encode_names(domains, "domain", notes)
    case_sensitive_keys = find_case_sensitive_keys(
        labels, domain_codes, annotations.has_directory_labels, find_case_variant_keys(annotations.known_classes)
    )
    label_codes, classes = encode_names(labels, "class", notes, case_sensitive_keys)
    limits.require_within_limit("The number of classes", len(classes), limits.MAX_CLASSES, "Is the label column right?")
    splits = annotations.splits or [""] * len(inputs)
    in_test_split = find_test_rows(splits, test_split)[row_ids]

    unique_codes = np.arange(len(row_ids))
    unit_codes = unique_codes
    if inputs.units is not None:
        unit_names = [inputs.units[row_id] for row_id in row_ids]
        # Units that `add_source_units` inferred from file names are local to their domain.
        unit_codes = _encode_units(unit_names, domain_codes, unit_scope if annotations.units else "domain")

    summary = _format_summary(inputs, annotations, unit_codes, in_test_split, skipped_count=len(skipped))
    return Dataset(
        inputs=inputs,
        row_ids=np.array(row_ids),
        labels=label_codes,
        domains=domain_codes,
        groups=domain_codes,
        units=unit_codes,
        content_ids=unique_codes,
        in_test_split=in_test_split,
        classes=classes,
        domain_names=domain_names,
        label_type=annotations.label_type,
        skipped=tuple(skipped),
        notes=tuple(notes),
        layout_description=summary,
    )


def require_row_count(values: Sequence[str], keyword: str, row_count: int) -> None:
    """Raise unless `values`, which the user passed as `keyword`, has `row_count` entries."""
    if len(values) != row_count:
        raise ShiftzooError(f"There are {row_count:,} rows but {len(values):,} {keyword}. Give one per row.")


def add_source_units(inputs: Inputs) -> Inputs:
    """If `inputs` has no units, assign the augmented copies of each source image to a common unit."""
    if inputs.modality == "text" or (inputs.units and any(inputs.units)):
        return inputs
    file_names = [item.name if isinstance(item, Path) else "" for item in inputs.items]
    source_names = find_source_names(file_names or inputs.names)
    return replace(inputs, units=source_names) if any(source_names) else inputs


def _clear_placeholder_labels(labels: Sequence[str], known_classes: Sequence[str]) -> Sequence[str]:
    """Replace labels such as "no_label" with an empty string, unless they are in `known_classes`."""
    placeholders = {label for label in set(labels) if _PLACEHOLDER_LABEL.fullmatch(compute_name_key(label))}
    placeholders.difference_update(known_classes)
    if not placeholders:
        return labels
    return ["" if label in placeholders else label for label in labels]


def _reject_multiple_labels(labels: Sequence[str], row_locations: Sequence[str], known_classes: Sequence[str]) -> None:
    """Raise if a label is a list of classes, each of which also occurs in other labels."""
    parts_by_label = {label: _LABEL_SEPARATOR.split(compute_name_key(label).strip("[]\"'")) for label in set(labels)}
    part_counts = Counter(part for parts in parts_by_label.values() for part in set(parts))
    single_labels = {parts[0] for parts in parts_by_label.values() if len(parts) == 1}
    for label, parts in sorted(parts_by_label.items()):
        has_recurring_parts = len(parts) > 1 and all(part_counts[part] > 1 for part in parts)
        is_class_list = has_recurring_parts and not single_labels.isdisjoint(parts)
        is_label_studio_list = label.startswith('{"choices"')
        if label not in known_classes and (is_class_list or is_label_studio_list):
            raise ShiftzooError(
                f"{row_locations[labels.index(label)]} has several labels, {label!r}, but an image has one label. "
                "Keep one, or give the combination a name of its own."
            )


def _encode_units(unit_names: Sequence[str], domain_codes: np.ndarray, unit_scope: str | None) -> np.ndarray:
    """Return each row's unit code. A row with an empty unit name gets a unique code.

    With `unit_scope=None`, equal names in different domains are the same unit, and an error is raised if they are
    frequent enough to suggest that each domain numbers its units independently.
    """
    global_codes = encode_values(compute_name_key(name) or index for index, name in enumerate(unit_names))
    per_domain_codes = encode_values(zip(global_codes.tolist(), domain_codes.tolist(), strict=True))
    if unit_scope is not None:
        require_option("unit_scope", unit_scope, _UNIT_SCOPES)
        return global_codes if unit_scope == "all" else per_domain_codes
    global_unit_sizes = np.bincount(global_codes)[global_codes]
    per_domain_unit_sizes = np.bincount(per_domain_codes)[per_domain_codes]
    is_shared = global_unit_sizes > per_domain_unit_sizes
    shared_counts = np.bincount(domain_codes, weights=is_shared)
    if (shared_counts > _MAX_SHARED_UNIT_FRACTION * np.bincount(domain_codes)).any():
        raise ShiftzooError(
            f"{is_shared.sum():,} of {len(is_shared):,} rows have a unit that another domain has too, such as "
            f"{unit_names[is_shared.argmax()]!r}. Are those the same patients, slides or videos? If so, pass "
            "`unit_scope='all'`. If each domain numbers its own, pass `unit_scope='domain'`."
        )
    return global_codes


def _format_summary(
    inputs: Inputs, annotations: Annotations, unit_codes: np.ndarray, in_test_split: np.ndarray, skipped_count: int
) -> str:
    """Format the sentence that reports how the data was read. It is empty if `annotations` has no description."""
    if not annotations.description:
        return ""
    details = [f"{len(unit_codes):,} rows"]
    if inputs.units is not None:
        unit_source = "" if annotations.units else " by their source images' names"
        details.append(f"{unit_codes.max() + 1:,} units{unit_source}")
    if in_test_split.any():
        details.append(f"{in_test_split.sum():,} rows in a test split")
    if skipped_count:
        details.append(f"{skipped_count:,} rows left out")
    return f"Read {inputs.origin} {annotations.description}: {', '.join(details)}."
