"""Diagnostics of single rows: probable label errors, and examples for the report."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, RowIds, RowMap, split_into_chunks
from shiftzoo.data.inputs import compute_scoring_chunk_size
from shiftzoo.features.store import Features
from shiftzoo.heads.closed_form import compute_dataset_moments
from shiftzoo.images.decoding import Item, decode_image
from shiftzoo.images.intensity import PixelRange
from shiftzoo.stats.calibration import compute_top1, fit_logit_scale
from shiftzoo.stats.regression import Ridge, build_class_score_layer, sum_moments
from shiftzoo.stats.sampling import assign_stratified_group_folds

_FOLD_COUNT = 5
_MAX_LABEL_ISSUE_COUNT = 10_000
_CONFIDENT_PROBABILITY_RATIO = 3  # a label that is this many times as probable as any other class is not an issue

_EXAMPLE_COUNT = 12
_CONFUSION_PAIR_COUNT = 3
_THUMBNAIL_SIZE = 112  # pixels
_EXCERPT_LENGTH = 160  # characters


@dataclass(frozen=True)
class LabelIssue:
    """A training row whose label may be wrong. The field names are the columns of suspects.csv.

    Attributes:
        id: The row's name.
        label: Its label.
        suggested: The most probable other class.
        score: One minus the out-of-fold probability of `label`.
    """

    id: str
    label: str
    suggested: str
    score: float


@dataclass(frozen=True)
class LabelCrossValidation:
    """Out-of-fold predictions for the training rows. Each array has one entry per row of `data`.

    Attributes:
        data: The training rows.
        label_probabilities: The probability of the row's label.
        runner_up_classes: The most probable class other than the label.
        probability_ratios: The probability of the label divided by that of the runner-up class.
        max_class_scores: The largest class score under `build_class_score_layer`, for out-of-distribution detection.
    """

    data: Dataset
    label_probabilities: np.ndarray
    runner_up_classes: np.ndarray
    probability_ratios: np.ndarray
    max_class_scores: np.ndarray

    def get_correct_mask(self, row_ids: RowIds) -> np.ndarray:
        """Return whether the label is the most probable class, for each of `row_ids`."""
        return RowMap(self.data.row_ids, self.probability_ratios > 1).get(row_ids)

    def rank_label_issues(self) -> RowMap[np.ndarray]:
        """Map the rows whose label may be wrong to one minus its probability, in decreasing order of that score."""
        indices = np.argsort(self.label_probabilities, kind="stable")
        is_issue = self.probability_ratios[indices] < _CONFIDENT_PROBABILITY_RATIO
        indices = indices[is_issue][:_MAX_LABEL_ISSUE_COUNT]
        return RowMap(self.data.row_ids[indices], 1 - self.label_probabilities[indices])

    def list_label_issues(self) -> list[LabelIssue]:
        """List the rows of `rank_label_issues`, in the same order, with their names and suggested classes."""
        issue_scores = self.rank_label_issues()
        row_ids = issue_scores.row_ids
        labels = self.data.take(row_ids).labels
        suggestions = RowMap(self.data.row_ids, self.runner_up_classes).get(row_ids)
        return [
            LabelIssue(
                id=self.data.inputs.names[row_id],
                label=self.data.classes[label],
                suggested=self.data.classes[suggestion],
                score=round(score, 6),
            )
            for row_id, label, suggestion, score in zip(
                row_ids, labels, suggestions, issue_scores.values.tolist(), strict=True
            )
        ]


def cross_validate_labels(data: Dataset, train_row_ids: RowIds, features: Features) -> LabelCrossValidation:
    """Predict every row of `data` out of fold with a ridge classifier.

    The folds consist of whole units and ignore domains, so each classifier is trained on every domain. Only
    `train_row_ids` are used for fitting, which bounds the cost.
    """
    fold_ids = assign_stratified_group_folds(data.labels, data.units, _FOLD_COUNT, data.seed)
    is_training_row = np.isin(data.row_ids, train_row_ids)
    moments_by_fold = {
        fold_id: compute_dataset_moments(data.filter_rows(is_training_row & (fold_ids == fold_id)), features)
        for fold_id in np.unique(fold_ids[is_training_row])
    }
    label_probabilities = np.empty(len(data))
    runner_up_classes = np.empty(len(data), dtype=int)
    probability_ratios = np.empty(len(data))
    max_class_scores = np.empty(len(data))
    chunk_size = compute_scoring_chunk_size(len(data.classes))
    logit_scale = None
    for fold_id in np.unique(fold_ids):
        other_moments = [moments for other_id, moments in moments_by_fold.items() if other_id != fold_id]
        train_moments = sum_moments(other_moments or moments_by_fold.values())
        weight, bias = Ridge(train_moments).solve()
        class_score_weight, class_score_bias = build_class_score_layer(train_moments, weight)
        # `logit_scale` is fitted once, on the first chunk, so that chunk must be a random sample.
        fold_indices = np.random.default_rng(data.seed).permutation(np.flatnonzero(fold_ids == fold_id))
        for indices in split_into_chunks(fold_indices, chunk_size):
            x = features.get(data.row_ids[indices])
            scores = torch.addmm(bias, x, weight).cpu()
            labels = torch.as_tensor(data.labels[indices])
            if logit_scale is None:
                logit_scale = fit_logit_scale(scores, labels)
            comparison = _compare_with_runner_up(logit_scale * scores, labels)
            label_probabilities[indices], runner_up_classes[indices], probability_ratios[indices] = comparison
            max_class_scores[indices] = torch.addmm(class_score_bias, x, class_score_weight).amax(1).cpu().numpy()
    return LabelCrossValidation(data, label_probabilities, runner_up_classes, probability_ratios, max_class_scores)


def _compare_with_runner_up(logits: Tensor, labels: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute each row's label probability, its most probable other class, and the ratio of their probabilities.

    `logits` has shape (row_count, class_count).
    """
    log_probabilities = logits.log_softmax(1)
    label_log_probabilities = log_probabilities.gather(1, labels[:, None])[:, 0]
    other_log_probabilities = log_probabilities.scatter(1, labels[:, None], -torch.inf)
    runner_up_log_probabilities, runner_up_classes = other_log_probabilities.max(1)
    label_probabilities = label_log_probabilities.double().exp()
    probability_ratios = (label_log_probabilities - runner_up_log_probabilities).double().exp()
    return label_probabilities.numpy(), runner_up_classes.numpy(), probability_ratios.numpy()


@dataclass(frozen=True)
class Example:
    """A row that the report displays. The field names are stored keys.

    Attributes:
        id: The row's name.
        label: Its label.
        value: The score by which it was selected.
        thumbnail: For an image, a JPEG thumbnail as a data URI.
        excerpt: For a text, its first characters.
        taken_for: The class that was predicted or suggested in place of `label`, if any.
    """

    id: str
    label: str
    value: float
    thumbnail: str | None
    excerpt: str | None
    taken_for: str | None = None


def encode_data_uri(content: bytes, subtype: str) -> str:
    """Encode an image file's `content` as a data URI. `subtype` is its MIME subtype, such as "jpeg"."""
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def build_top_examples(
    data: Dataset, values: RowMap[np.ndarray], pixel_range: PixelRange | None, count: int = _EXAMPLE_COUNT
) -> list[Example]:
    """Build examples of the `count` rows with the highest `values`, in decreasing order."""
    inputs = data.inputs
    top_indices = np.argsort(-values.values, kind="stable")[:count]
    top_rows = data.take(values.row_ids[top_indices])
    top_values = values.get(top_rows.row_ids).tolist()
    return [
        Example(
            id=inputs.names[row_id],
            label=data.classes[label],
            value=value,
            thumbnail=_encode_thumbnail(inputs.items[row_id], pixel_range) if inputs.modality == "image" else None,
            excerpt=str(inputs.items[row_id])[:_EXCERPT_LENGTH] if inputs.modality == "text" else None,
        )
        for row_id, label, value in zip(top_rows.row_ids, top_rows.labels, top_values, strict=True)
    ]


def _encode_thumbnail(item: Item, pixel_range: PixelRange | None) -> str:
    """Decode the image `item`, and encode a JPEG thumbnail of it as a data URI."""
    image = decode_image(item, _THUMBNAIL_SIZE, pixel_range)
    image.thumbnail((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", comment=b"")  # Pillow would otherwise copy the comment of the original file
    return encode_data_uri(buffer.getvalue(), "jpeg")


def build_misclassified_examples(
    data: Dataset, logits: Tensor, classes: Sequence[str], pixel_range: PixelRange | None
) -> list[Example]:
    """Build examples of the most confident errors, for the most frequent pairs of true and predicted class.

    `logits` has shape (len(data), len(classes)).
    """
    predictions, confidence = compute_top1(logits)
    is_error = predictions != data.encode_labels(classes)
    pair_counts = Counter(zip(data.labels[is_error], predictions[is_error], strict=True))
    examples = []
    for (label, prediction), _ in pair_counts.most_common(_CONFUSION_PAIR_COUNT):
        is_in_pair = (data.labels == label) & (predictions == prediction)
        pair_confidence = RowMap(data.row_ids[is_in_pair], confidence[is_in_pair])
        pair_examples = build_top_examples(data, pair_confidence, pixel_range, _EXAMPLE_COUNT // _CONFUSION_PAIR_COUNT)
        examples += [replace(example, taken_for=classes[prediction]) for example in pair_examples]
    return examples
