"""`inspect`: show how a dataset is read, and its images after preprocessing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shiftzoo.data.framing import (
    ImageInputConfig,
    drop_out_of_range_images,
    infer_image_input_config,
    validate_image_input_options,
)
from shiftzoo.data.screening import DataSummary, describe_data, validate_and_fingerprint
from shiftzoo.readers import read_dataset
from shiftzoo.report.contact_sheet import is_contact_sheet, write_contact_sheet
from shiftzoo.report.summary import describe_framing
from shiftzoo.report.tables import format_row_counts
from shiftzoo.runtime.files import PathLike, require_replaceable_file

_MAX_LISTED_COUNT = 50  # of skipped files, and of clusters of duplicates
_MAX_NAMES_PER_CLUSTER = 5


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`.

    Attributes:
        data: The counts, the skipped files and the duplicates.
        framing: How images are resized and scaled.
        contact_sheet: The PNG file, if one was written.
    """

    data: DataSummary
    framing: ImageInputConfig
    contact_sheet: Path | None

    def summary(self) -> str:
        """Format the layout, the counts, the notes, the skipped files and the duplicates."""
        data = self.data
        lines = [data.reading, format_row_counts(data), describe_framing(self.framing), *data.notes]
        lines += [f"Skipped {name}: {reason}." for name, reason in data.skipped[:_MAX_LISTED_COUNT]]
        if len(data.skipped) > _MAX_LISTED_COUNT:
            lines.append(f"Skipped {len(data.skipped) - _MAX_LISTED_COUNT:,} more.")
        for names in data.duplicates[:_MAX_LISTED_COUNT]:
            lines.append(f"Copies across domains or labels: {' = '.join(names[:_MAX_NAMES_PER_CLUSTER])}")
        if self.contact_sheet:
            lines.append(f"Contact sheet: {self.contact_sheet}")
        return "\n".join(line for line in lines if line)


def inspect(
    data: Any,
    *,
    out: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    one_domain: bool = False,
    layout: str | None = None,
    test_split: str | None = None,
    encoding: str | None = None,
    image_directory: PathLike | None = None,
    unit_scope: str | None = None,
    resize: str = "auto",
    pixel_range: tuple[float, float] | None = None,
) -> Inspection:
    """Read data as `fit` would, with no model. The result has `summary()`, and the counts and skipped files in `data`.

    Args:
        data: A directory, a table, a features directory or a DataFrame.
        out: Draw some images of each domain and class, after preprocessing, to this PNG file.
        columns: As for `fit`.
        one_domain: As for `fit`.
        layout: As for `fit`.
        test_split: As for `fit`.
        encoding: As for `fit`.
        image_directory: As for `fit`.
        unit_scope: As for `fit`.
        resize: As for `fit`.
        pixel_range: As for `fit`.
    """
    validate_image_input_options(resize, pixel_range)
    contact_sheet_path = None if out is None else Path(out).expanduser()
    if contact_sheet_path:
        require_replaceable_file(contact_sheet_path, is_contact_sheet)
    data = read_dataset(
        data,
        columns=columns,
        one_domain=one_domain,
        unit_scope=unit_scope,
        layout=layout,
        test_split=test_split,
        encoding=encoding,
        image_directory=image_directory,
    )
    data = validate_and_fingerprint(data)
    training = data if data.in_test_split.all() else data.filter_rows(~data.in_test_split)
    framing = infer_image_input_config(training, resize, pixel_range)
    data = drop_out_of_range_images(data, framing)
    if data.inputs.modality != "image":
        contact_sheet_path = None
    if contact_sheet_path:
        write_contact_sheet(data, framing, contact_sheet_path)
    return Inspection(describe_data(data), framing, contact_sheet_path)
