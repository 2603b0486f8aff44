"""Apply a run to new inputs: extract features that give float32's decisions, and score labelled rows."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, Inputs, RowIds
from shiftzoo.data.names import match_names
from shiftzoo.data.screening import describe_data, log_data_warnings
from shiftzoo.features.embedder import EmbeddedBatch, Embedder
from shiftzoo.metrics.scores import Scores, score_predictions
from shiftzoo.model.ensemble import Classifier, FeaturesByModel
from shiftzoo.model.run import Run
from shiftzoo.model.training_index import RowSignatures
from shiftzoo.runtime.progress import log, suppress_progress
from shiftzoo.stats.calibration import compute_top1

# The margin, in standard deviations of the int8 error on synthetic images. Real images have errors of a similar size.
_MARGIN_DEVIATIONS = 2.5


def extract_stable_features(
    classifier: Classifier,
    embedder: Embedder,
    inputs: Inputs,
    row_ids: RowIds | None = None,
    write_cache: bool = False,
    flagging_run: Run | None = None,
) -> Iterator[EmbeddedBatch]:
    """Extract batches of features on which `classifier` gives the labels that it would in float32.

    int8 rounds differently on each CPU, so rows near a decision boundary are encoded again in float32. If
    `flagging_run` has a confidence threshold, the boundaries of its two flags count too.
    """
    for batch in embedder.embed_batches(inputs, row_ids, write_cache=write_cache):
        yield _recompute_low_margin_features(classifier, flagging_run, embedder, inputs, batch, write_cache)


def _recompute_low_margin_features(
    classifier: Classifier,
    flagging_run: Run | None,
    embedder: Embedder,
    inputs: Inputs,
    batch: EmbeddedBatch,
    write_cache: bool,
) -> EmbeddedBatch:
    """Replace by float32 features those rows of `batch` whose decision the int8 error could change."""
    if inputs.modality == "features" or not embedder.quantization_noise or len(classifier.classes) < 2:
        return batch
    features = batch.features
    error_samples = [
        dict(zip(features, errors, strict=True)) for errors in zip(*embedder.quantization_noise, strict=True)
    ]
    is_low_margin = find_low_margin_labels(classifier, features, error_samples)
    if flagging_run and flagging_run.confidence_threshold:
        is_low_margin |= _find_low_margin_flags(flagging_run, features, error_samples)
    if not is_low_margin.any():
        return batch
    with suppress_progress():
        exact = embedder.float32_embedder.embed_rows(inputs, batch.row_ids[is_low_margin.numpy()], write_cache)
    stable = {name: block.index_put((is_low_margin,), exact.features[name]) for name, block in features.items()}
    return replace(batch, features=stable)


def find_low_margin_labels(
    classifier: Classifier, features: FeaturesByModel, error_samples: list[dict[str, Tensor]]
) -> Tensor:
    """Return whether errors like `error_samples`, each one vector per model, could swap a row's top two classes."""
    logits = classifier.compute_logits(features)
    variances = [(classifier.compute_logits(_perturb(features, errors)) - logits).var(1) for errors in error_samples]
    margin_std = (2 * torch.stack(variances).mean(0)).sqrt()
    best, runner_up = logits.topk(2).values.T
    return best - runner_up < _MARGIN_DEVIATIONS * margin_std


def _find_low_margin_flags(run: Run, features: FeaturesByModel, error_samples: list[dict[str, Tensor]]) -> Tensor:
    """Return whether errors like `error_samples` could change each row's `unfamiliar` or `accepted`."""
    margins = run.compute_flag_margins(run.predict_from_features(features))
    changes = [
        run.compute_flag_margins(run.predict_from_features(_perturb(features, errors))) - margins
        for errors in error_samples
    ]
    margin_std = torch.stack(changes).square().mean(0).sqrt()
    return (margins.abs() < _MARGIN_DEVIATIONS * margin_std).any(1)


def _perturb(features: FeaturesByModel, errors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add each model's vector of `errors` to all its rows."""
    return {name: block + errors[name] for name, block in features.items()}


@dataclass(frozen=True)
class _Decisions:
    """What `evaluate_run` keeps of each row. The base fields are those of the classifier that `fit` trained."""

    predictions: np.ndarray
    confidence: np.ndarray
    base_predictions: np.ndarray
    base_confidence: np.ndarray
    is_accepted: np.ndarray

    @classmethod
    def from_features(cls, run: Run, features: FeaturesByModel) -> _Decisions:
        """Apply `run` to one batch."""
        top1 = compute_top1(run.classifier.compute_logits(features))
        base_top1 = compute_top1(run.base_classifier.compute_logits(features)) if run.site else top1
        is_accepted = np.ones(len(top1[0]), dtype=bool)
        if run.confidence_threshold:
            is_accepted = run.predict_from_features(features).is_accepted(run.confidence_threshold).numpy()
        return cls(*top1, *base_top1, is_accepted)

    @classmethod
    def concatenate(cls, batches: list[_Decisions], mask: np.ndarray) -> _Decisions:
        """Join `batches`, and keep the rows where `mask` is true."""
        columns = [np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls)]
        return cls(*(column[mask] for column in columns))


def evaluate_run(run: Run, embedder: Embedder, data: Dataset) -> Scores:
    """Score `run` on the rows of `data` that it has not learned from, or on all of them if it has learned from all."""
    index = run.training_index
    if data.layout_description:
        log.info(data.layout_description)
    data = index.screen(data)
    readable_count = len(data)
    log_data_warnings(describe_data(data))
    if run.fingerprints is None:
        log.warning(
            "An export keeps no trace of the training rows. If the data may hold some, evaluate the run from `fit`."
        )
    is_known_content = index.find_by_content(data)
    if not is_known_content.all():
        data = data.filter_rows(~is_known_content)

    signatures = []
    decisions = []
    for batch in embedder.embed_batches(data.inputs, data.row_ids, write_cache=True):
        batch.require_readable(data.inputs)
        signatures.append(index.compute_signatures(data, batch.features, batch.digests))
        stable_batch = _recompute_low_margin_features(
            run.classifier, run, embedder, data.inputs, batch, write_cache=True
        )
        decisions.append(_Decisions.from_features(run, stable_batch.features))

    is_learned = index.find_by_signatures(data, RowSignatures.concatenate(signatures))
    on_training_rows = bool(is_known_content.all() or is_learned.all())
    is_scored = ~is_learned | on_training_rows
    data = data.filter_rows(is_scored).remove_unused_categories()
    dropped_count = readable_count - len(data)
    if on_training_rows:
        log.warning(
            "Every row, or its unit, was learned from, so this is training accuracy and says nothing of new data."
        )
    elif dropped_count:
        dropped = "rows that the run has learned from" if index.site_labels else "copies of training rows"
        if data.inputs.units is not None:
            dropped += ", or rows of their units"
        log.warning(f"Left out {dropped_count:,} {dropped}.")
    scores = _score_decisions(run, data, _Decisions.concatenate(decisions, is_scored))
    return replace(scores, copies_dropped=dropped_count, on_training_rows=on_training_rows)


def _score_decisions(run: Run, data: Dataset, decisions: _Decisions) -> Scores:
    """Score `decisions`, which has one entry for each row of `data`."""
    classes = run.classifier.classes
    unknown_classes = np.array(data.classes)[match_names(data.classes, classes) < 0].tolist()
    if unknown_classes:
        log.warning(f"These classes were not in training, and count as mistakes: {', '.join(unknown_classes[:20])}.")
    scores = score_predictions(data, decisions.predictions, decisions.confidence, classes)
    if run.site:
        base_classes = run.base_classifier.classes
        base_scores = score_predictions(data, decisions.base_predictions, decisions.base_confidence, base_classes)
        scores = replace(scores, before=base_scores)
    if run.confidence_threshold:
        is_correct = decisions.predictions == data.encode_labels(classes)
        weights = data.duplicate_weights * decisions.is_accepted
        coverage = float(weights.sum() / data.duplicate_weights.sum())
        accuracy = float(np.average(is_correct, weights=weights)) if weights.any() else None
        scores = replace(scores, accepted=(coverage, accuracy))
    return scores
