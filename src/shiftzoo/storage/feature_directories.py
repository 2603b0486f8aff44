"""Write a features directory. Extracting into an existing one must not lose or misalign what its user added."""

import csv
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shiftzoo.data import Dataset, RowIds, split_into_chunks
from shiftzoo.data.inputs import SampleFingerprints
from shiftzoo.features.records import ModelRecord, read_model_records
from shiftzoo.features.store import FeatureStore
from shiftzoo.readers.feature_directories import (
    SAMPLES_FILE_NAME,
    compute_matrix_checksum,
    compute_order_checksums,
    read_fingerprints,
    write_fingerprints,
)
from shiftzoo.readers.tables import read_delimited, read_text
from shiftzoo.runtime.cache import compute_digest
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import OutputDirectory, compute_json_digest, escape_cell, unescape_cell

SampleTable = dict[str, list[str]]  # the cells of samples.csv as they are written, by column name

_UNSAFE_STEM_CHARACTER = re.compile(r"^\.|[^\w.-]")


@dataclass(frozen=True)
class _ExistingContents:
    """What a features directory already has, compared with the rows that are to be written.

    Attributes:
        current_models: The models whose matrices match the new rows, by file stem.
        outdated_models: The models that must be extracted again, by file stem.
        user_columns: The columns that the user added to samples.csv, aligned with the new rows.
    """

    current_models: dict[str, ModelRecord] = field(default_factory=dict)
    outdated_models: dict[str, ModelRecord] = field(default_factory=dict)
    user_columns: SampleTable = field(default_factory=dict)


class FeatureDirectoryWriter:
    """Writes the features of a screened dataset. It rejects a conflicting directory on construction, before extraction.

    Attributes:
        outdated_models: The directory's models that must be extracted again since the rows have changed, by file stem.
    """

    def __init__(self, directory: OutputDirectory, data: Dataset) -> None:
        assert data.fingerprints is not None
        self._directory = directory
        self._data = data
        self._fingerprints = data.fingerprints.take(data.row_ids)
        self._table = _build_sample_table(data)
        self.outdated_models = self._read_existing_contents().outdated_models

    def write_features(self, store: FeatureStore, model_names: Sequence[str]) -> None:
        """Write the table, the fingerprints and the matrices of `model_names`, and keep other current matrices."""
        stems = _assign_file_stems(model_names)
        stems |= {record.spec.name: stem for stem, record in self.outdated_models.items() if record.spec.name in stems}
        with self._directory.lock():
            existing = self._read_existing_contents()  # another writer may have finished in the meantime
            if stale_stems := existing.outdated_models.keys() - stems.values():
                raise ShiftzooError(
                    f"The rows have changed, and {self._directory.path / min(stale_stems)}.npy could not be extracted "
                    "again. Add its model to `zoo=`, delete it, or choose another `out=`."
                )
            retained = {stem: record for stem, record in existing.current_models.items() if stem not in stems.values()}
            records = retained | {stem: store.models[name] for name, stem in stems.items()}
            previous_checksums = self._directory.previous_manifest.get("marks", {})
            matrix_checksums = {stem: checksum for stem, checksum in previous_checksums.items() if stem in retained}
            manifest = {
                "content": _compute_content_checksum(self._fingerprints),
                "classes": self._data.classes,
                "models": {stem: record.to_json() for stem, record in records.items()},
                "marks": matrix_checksums,  # completed below: `publish` writes the manifest after its block
                "columns": _compute_column_checksums(self._table),
                "order": {
                    name: compute_order_checksums(map(unescape_cell, self._table[name])) for name in ("id", "label")
                },
            }
            retained_files = tuple(f"{stem}.npy" for stem in retained)
            with self._directory.publish(
                manifest, retained_files=retained_files, has_dependent_files=True
            ) as staging_directory:
                _write_sample_table(staging_directory / SAMPLES_FILE_NAME, self._table | existing.user_columns)
                write_fingerprints(staging_directory, self._data)
                for name, stem in stems.items():
                    matrix_path = staging_directory / f"{stem}.npy"
                    _write_matrix(matrix_path, store, name, self._data.row_ids)
                    matrix_checksums[stem] = compute_matrix_checksum(np.load(matrix_path, mmap_mode="r"))

    def _read_existing_contents(self) -> _ExistingContents:
        """Compare the directory with the new rows, and raise if writing them would lose or misalign a user's data."""
        manifest = self._directory.previous_manifest
        if not manifest:
            return _ExistingContents()
        is_complete = self._directory.is_complete
        table_path = self._directory.path / SAMPLES_FILE_NAME
        new_ids = [sample_id.strip() for sample_id in self._table["id"]]
        old_table = _read_sample_table(table_path) if table_path.exists() else {"id": new_ids}
        stems = {path.stem for path in self._directory.path.glob("[!.]*.npy")}
        records = {stem: record for stem, record in read_model_records(manifest).items() if stem in stems}

        written_order_checksum = manifest.get("order", {}).get("id", [None])[0]
        has_written_order = written_order_checksum == compute_order_checksums(map(unescape_cell, old_table["id"]))[0]
        has_same_order = has_written_order or old_table["id"] == new_ids
        has_same_rows = has_same_order and manifest.get("content") == _compute_content_checksum(self._fingerprints)
        user_stems = sorted(stem for stem in stems if f"{stem}.npy" not in manifest.get("files", []))
        if user_stems and not has_same_rows:
            raise ShiftzooError(
                f"The rows have changed, so your own {self._directory.path / user_stems[0]}.npy would no longer match "
                "them. Move it, or choose another `out=`."
            )

        user_columns = {}
        if table_path.exists():
            old_fingerprints = read_fingerprints(self._directory.path) if has_written_order and is_complete else None
            user_columns = _align_user_columns(
                old_table=old_table,
                new_table=self._table,
                old_indices=_match_rows(old_table["id"], new_ids, old_fingerprints, self._fingerprints),
                written_checksums=manifest.get("columns", {}),
                # An interrupted write can leave its new table with the old checksums, and that table has no edits.
                may_have_edits=is_complete,
                table_path=table_path,
            )
        # After an interrupted write, some matrices may have other rows.
        if has_same_rows and is_complete:
            return _ExistingContents(current_models=records, user_columns=user_columns)
        return _ExistingContents(outdated_models=records, user_columns=user_columns)


def _assign_file_stems(model_names: Sequence[str]) -> dict[str, str]:
    """Map each model name to a file stem, which omits the publisher unless two stems would then collide."""
    short_names = {name: name.rpartition("/")[2] for name in model_names}
    short_name_counts = Counter(short_name.casefold() for short_name in short_names.values())
    stems = {}
    for name, short_name in short_names.items():
        is_ambiguous = short_name_counts[short_name.casefold()] > 1
        stems[name] = _UNSAFE_STEM_CHARACTER.sub("_", name if is_ambiguous else short_name)
    return stems


def _build_sample_table(data: Dataset) -> SampleTable:
    """Build the cells of samples.csv, escaped for spreadsheets and encodable as UTF-8."""
    columns = {
        "id": [data.inputs.names[row_id] for row_id in data.row_ids],
        "label": [data.classes[code] for code in data.labels],
        "domain": [data.domain_names[code] for code in data.domains],
    }
    if data.inputs.units:
        columns["unit"] = data.inputs.get_unit_names(data.row_ids)
    if data.in_test_split.any():
        columns["split"] = ["test" if is_test else "train" for is_test in data.in_test_split]
    return {
        name: [escape_cell(cell).encode(errors="backslashreplace").decode() for cell in cells]
        for name, cells in columns.items()
    }


def _write_sample_table(path: Path, table: SampleTable) -> None:
    """Write `table` as CSV."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(table.keys())
        writer.writerows(zip(*table.values(), strict=True))


def _read_sample_table(path: Path) -> SampleTable:
    """Read an existing samples.csv, which must have the column "id"."""
    text = read_text(path)[0]
    header, *rows = (cells for _, cells in read_delimited(path, text, {}))
    if "id" not in header:
        raise ShiftzooError(f"{path} has lost its column 'id'. Move it, or choose another `out=`.")
    return {name: [row[index] for row in rows] for index, name in enumerate(header)}


def _write_matrix(path: Path, store: FeatureStore, model_name: str, row_ids: RowIds) -> None:
    """Write a model's features of `row_ids` in chunks, as a float32 .npy file."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(row_ids), store.models[model_name].width)}
    # On a full disk, a write raises OSError, whereas a memory map crashes the process.
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in split_into_chunks(row_ids):
            features = store.get(model_name, chunk).numpy(force=True)
            file.write(features.astype("<f4").tobytes())


def _compute_content_checksum(fingerprints: SampleFingerprints) -> str:
    """Compute a checksum of the contents of the rows, in order."""
    return compute_digest(fingerprints.digests.tobytes()).hex()


def _compute_column_checksums(table: SampleTable) -> dict[str, str]:
    """Compute a checksum of each column that changes with an edit, but not with the order of the rows."""
    checksums = {}
    for name, cells in table.items():
        pairs = [(sample_id.strip(), cell.strip()) for sample_id, cell in zip(table["id"], cells, strict=True)]
        checksums[name] = compute_json_digest(sorted(pairs))
    return checksums


def _match_rows(
    old_ids: list[str],
    new_ids: list[str],
    old_fingerprints: SampleFingerprints | None,
    new_fingerprints: SampleFingerprints,
) -> list[int | None]:
    """Return the index of each new row in the old table, or None. Each old row is matched at most once.

    Rows are matched by id and content together, then by content, and last by id, which may be only a row number.
    """
    key_pairs: list[tuple[Sequence[Hashable], Sequence[Hashable]]] = []
    if old_fingerprints is not None:
        old_digests = old_fingerprints.list_digests()
        new_digests = new_fingerprints.list_digests()
        old_joint_keys = list(zip(old_ids, old_digests, strict=True))
        new_joint_keys = list(zip(new_ids, new_digests, strict=True))
        key_pairs += [(old_joint_keys, new_joint_keys), (old_digests, new_digests)]
    key_pairs.append((old_ids, new_ids))

    old_by_new_index: dict[int, int] = {}
    for old_keys, new_keys in key_pairs:
        matched_old_indices = set(old_by_new_index.values())
        unmatched_by_key: dict[Hashable, deque[int]] = defaultdict(deque)
        for old_index, key in enumerate(old_keys):
            if old_index not in matched_old_indices:
                unmatched_by_key[key].append(old_index)
        for new_index, key in enumerate(new_keys):
            if new_index not in old_by_new_index and unmatched_by_key[key]:
                old_by_new_index[new_index] = unmatched_by_key[key].popleft()
    return [old_by_new_index.get(new_index) for new_index in range(len(new_ids))]


def _align_user_columns(
    old_table: SampleTable,
    new_table: SampleTable,
    old_indices: list[int | None],
    written_checksums: dict[str, str],
    may_have_edits: bool,
    table_path: Path,
) -> SampleTable:
    """Return the columns that the user added to `old_table`, in the row order of `new_table`.

    Args:
        old_table: As it is on disk.
        new_table: As it will be written.
        old_indices: The result of `_match_rows`.
        written_checksums: Of the columns of `old_table` when it was written.
        may_have_edits: Whether to treat a changed column that `new_table` also has as the user's edit.
        table_path: For error messages.

    Raises:
        ShiftzooError: If a removed row has a value in a user's column, or if an edit would be overwritten.
    """
    old_ids = old_table["id"]
    removed_indices = sorted(set(range(len(old_ids))) - set(old_indices))
    actual_checksums = _compute_column_checksums(old_table)
    user_columns = {}
    for name, old_cells in old_table.items():
        if name == "id" or actual_checksums[name] == written_checksums.get(name):
            continue
        if name not in new_table:
            lost_ids = [old_ids[index] for index in removed_indices if old_cells[index]]
            if lost_ids:
                raise ShiftzooError(
                    f"Your column {name!r} in {table_path} has a value for {lost_ids[0]}, which is no longer in the "
                    "data. Delete that row, or choose another `out=`."
                )
            user_columns[name] = ["" if index is None else old_cells[index] for index in old_indices]
        elif may_have_edits:
            edited_ids = [
                old_ids[index]
                for index, new_cell in zip(old_indices, new_table[name], strict=True)
                if index is not None and old_cells[index] != new_cell.strip()
            ]
            if edited_ids:
                raise ShiftzooError(
                    f"The {name} of {edited_ids[0]} in {table_path} is not the data's, and may be your edit. Make the "
                    "two agree, delete that file, or choose another `out=`."
                )
    return user_columns
