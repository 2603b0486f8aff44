"""The interface for feature matrices, in the conventions of scikit-learn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from shiftzoo.data.folds import prepare_training_set
from shiftzoo.features.store import StoredFeatures
from shiftzoo.heads.search import Schedule
from shiftzoo.methods.registry import resolve_head, resolve_method
from shiftzoo.pipeline.stages import HeadConfig, Pipeline, assign_method_roles
from shiftzoo.readers import read_dataset
from shiftzoo.readers.dispatch import UNNAMED_MODEL
from shiftzoo.runtime.device import resolve_device
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.shift.scores import MIN_DOMAIN_ROW_COUNT, PROFILE_ROWS_PER_DOMAIN, Shift, measure_shift, sample_per_domain


def feature_shift(X: Any, y: Any, domains: Any, *, units: Any = None, seed: int = 0, device: str = "auto") -> Shift:
    """Measure the diversity and correlation shift of a feature matrix, with intervals and a test of the latter.

    Args:
        X: Raw features, rows × columns.
        y: Each row's class.
        domains: Each row's domain. Two of them need at least 20 rows.
        units: Each row's patient, slide or video. A name means the same unit in every domain.
        seed: As for `fit`.
        device: As for `fit`.
    """
    data = read_dataset({UNNAMED_MODEL: X}, y, domains, units, unit_scope="all")
    data = prepare_training_set(data, seed)
    sample = sample_per_domain(data, PROFILE_ROWS_PER_DOMAIN)
    store = StoredFeatures(data.inputs, resolve_device(device))
    shift = measure_shift(store.get(UNNAMED_MODEL, sample.row_ids), sample)
    if shift is None:
        raise ShiftzooError(f"Shift needs two domains with at least {MIN_DOMAIN_ROW_COUNT} rows each.")
    return shift


class ZooClassifier(ClassifierMixin, BaseEstimator):
    """`shiftzoo.fit` as a scikit-learn classifier on features. After `fit`, `roles_` and `setting_` hold its choices.

    Args:
        blocks: Which columns belong to which model: a list of widths, or a mapping from names to slices or column
            indices. By default, all belong to one model.
        method: As for `shiftzoo.fit`.
        head: As for `shiftzoo.fit`.
        search: As for `shiftzoo.fit`.
        metric: As for `shiftzoo.fit`.
        device: As for `shiftzoo.fit`.
        random_state: A seed, or anything else that scikit-learn takes under this name.
        unit_scope: As for `shiftzoo.fit`.
    """

    __metadata_request__fit = {"groups": True}  # noqa: RUF012

    def __init__(
        self,
        blocks: Sequence[Any] | Mapping[str, Any] | None = None,
        method: Any = "auto",
        head: str | None = None,
        search: str = "quick",
        metric: str = "accuracy",
        device: str = "auto",
        random_state: Any = 0,
        unit_scope: str | None = None,
    ) -> None:
        self.blocks = blocks
        self.method = method
        self.head = head
        self.search = search
        self.metric = metric
        self.device = device
        self.random_state = random_state
        self.unit_scope = unit_scope

    def fit(self, X: Any, y: Any, groups: Any = None, units: Any = None) -> ZooClassifier:
        """Select among the blocks, and train a head.

        Args:
            X: The concatenated features of all models, rows × columns.
            y: Each row's class.
            groups: Each row's domain. Without them, all rows count as one domain.
            units: Each row's patient, slide or video. No fold splits the rows of a unit.
        """
        X, y = validate_data(self, _convert_tensor(X), _convert_tensor(y), ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        method = resolve_method(self.method)
        head = resolve_head(method, self.head)
        self.columns_ = self._resolve_columns(X.shape[1])
        seed = self._resolve_seed()
        labels = [f"{index:09}" for index in class_indices]  # padded, so that the names sort as the indices do
        features_by_model = {name: X[:, columns] for name, columns in self.columns_.items()}
        data = read_dataset(features_by_model, labels, groups, units, unit_scope=self.unit_scope)
        store = StoredFeatures(data.inputs, resolve_device(self.device))

        pipeline = Pipeline(data, store, seed, self.metric, Schedule(self.search))
        ranking = pipeline.rank_models(method, all_shifts=False)
        roles = assign_method_roles(ranking, method)
        selection = pipeline.select_head(HeadConfig(method, head, roles))
        self.classifier_ = pipeline.train_head(selection).classifier.to_cpu()
        self.roles_ = roles
        self.setting_ = dict(selection.chosen.setting)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute calibrated probabilities, rows × `classes_`.

        Args:
            X: The same columns as in `fit`.
        """
        check_is_fitted(self)
        X = validate_data(self, _convert_tensor(X), reset=False)
        features_by_model = {
            name: torch.from_numpy(np.array(X[:, self.columns_[name]], dtype=np.float64)) for name in self.roles_.main
        }
        logits = self.classifier_.compute_logits(features_by_model)
        class_indices = [int(name) for name in self.classifier_.classes]
        probabilities = np.zeros((len(X), len(self.classes_)))
        probabilities[:, class_indices] = logits.softmax(1).numpy()
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's most probable class.

        Args:
            X: The same columns as in `fit`.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def _resolve_seed(self) -> int:
        """Return `random_state` if it is an integer, and otherwise draw a seed from it."""
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _resolve_columns(self, column_count: int) -> dict[str, Any]:
        """Resolve `blocks` to a slice or an array of column indices for each model name."""
        blocks = [column_count] if self.blocks is None else self.blocks
        if isinstance(blocks, Mapping):
            blocks_by_name = {str(name): block for name, block in blocks.items()}
        else:
            blocks_by_name = {f"block{index}": block for index, block in enumerate(blocks)}
        has_only_widths = all(isinstance(block, int | np.integer) for block in blocks_by_name.values())
        if not has_only_widths:
            return {
                name: block if isinstance(block, slice) else np.asarray(block) for name, block in blocks_by_name.items()
            }
        ends = np.cumsum(list(blocks_by_name.values()))
        if ends[-1] != column_count:
            raise ShiftzooError(f"`blocks={self.blocks!r}` has {ends[-1]} columns in all, but X has {column_count}.")
        return {name: slice(end - width, end) for (name, width), end in zip(blocks_by_name.items(), ends, strict=True)}


def _convert_tensor(value: Any) -> Any:
    """Convert a tensor on any device to a NumPy array, and return any other value unchanged."""
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else value
