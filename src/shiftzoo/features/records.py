"""The description of a model's features, which the cache, features directories and runs all share."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec

from shiftzoo.encoders.catalogue import ModelSpec
from shiftzoo.encoders.preprocessing import PREPROCESSING_VERSION, Preprocessing
from shiftzoo.migrations import Document, upgrade_model_records
from shiftzoo.runtime.errors import ShiftzooError

Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]  # validated, so that it is safe as a file name


@dataclass(frozen=True)
class FeatureKey:
    """Everything that determines a model's features, other than the input."""

    weights: Digest  # the fingerprint of the model's files
    preprocessing: Preprocessing | None  # None for text
    precision: str
    recipe: int = PREPROCESSING_VERSION
    pooling: str = ""  # set where it differs from version 1, since a head of that version cannot use such features


@dataclass(frozen=True)
class ModelRecord:
    """A model whose features are available. With a `key`, they can be recomputed; a user's matrix has none."""

    spec: ModelSpec
    width: int
    key: FeatureKey | None = None
    revision: str | None = None  # the commit on the hub
    tuned: Digest | None = None  # the checksum of its fine-tuned weights, which the run stores

    def describe_difference(self, expected: ModelRecord) -> str | None:
        """Describe why a head that was trained on `expected` cannot use these features, or return None if it can.

        The precision is not compared, since it only rounds the features.
        """
        if self.key is None or expected.key is None:
            return "an unknown model"
        # Preprocessing version 1 hashed more files, so one revision on the hub may have two fingerprints.
        is_same_revision = (
            bool(self.revision) and self.revision == expected.revision and self.spec.name == expected.spec.name
        )
        is_fingerprint_equivalent = is_same_revision and self.key.recipe != expected.key.recipe
        if self.key.weights != expected.key.weights and not is_fingerprint_equivalent:
            return "other weights"
        if self.key.pooling != expected.key.pooling:
            return "another release's pooling"
        if self.key.preprocessing is None or expected.key.preprocessing is None:
            return None
        return _describe_preprocessing_difference(self.key.preprocessing, expected.key.preprocessing)

    def to_json(self) -> dict[str, Any]:
        """Convert the record to its stored form. `ModelSpec.to_json` converts the spec, which may hold a module."""
        document = msgspec.to_builtins(replace(self, spec=ModelSpec("")), enc_hook=float)  # for NumPy floats
        document["spec"] = self.spec.to_json()
        return document


def _describe_preprocessing_difference(actual: Preprocessing, expected: Preprocessing) -> str | None:
    """Name the setting in which `actual` differs from `expected`, or return None if they are compatible."""
    actual_range = actual.pixel_range
    expected_range = expected.pixel_range
    if replace(actual, pixel_range=expected_range) != expected:
        return f"a setting other than `resize={expected.resize_mode!r}`"
    if actual_range is None or expected_range is None:
        return None
    if (actual_range.black, actual_range.white) != (expected_range.black, expected_range.white):
        return f"a setting other than `pixel_range=({expected_range.black:g}, {expected_range.white:g})`"
    return None


def read_model_records(manifest: Document) -> dict[str, ModelRecord]:
    """Read the records of the models in a run's or a features directory's `manifest`, in any format."""
    try:
        return msgspec.convert(upgrade_model_records(manifest), dict[str, ModelRecord])
    except msgspec.ValidationError as error:
        raise ShiftzooError(f"The models in manifest.json are damaged ({error}). Copy the directory again.") from error
