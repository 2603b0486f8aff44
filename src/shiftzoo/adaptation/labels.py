"""Merge the labels passed to `adapt` with those that the run stores, and test which of them are a random sample."""

from dataclasses import dataclass, replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from shiftzoo.adaptation.sampling import SiteSample
from shiftzoo.data import Dataset, Inputs
from shiftzoo.data.names import match_names
from shiftzoo.data.screening import compute_content_digest
from shiftzoo.features.embedder import Embedder
from shiftzoo.model.run import Run
from shiftzoo.model.training_index import LabelRecord, StoredLabels
from shiftzoo.runtime import limits
from shiftzoo.runtime.progress import log
from shiftzoo.stats.calibration import compute_top1
from shiftzoo.stats.scaling import MIN_EMBEDDING_WIDTH
from shiftzoo.stats.uncertainty import count_effective_units, has_same_distribution, has_same_frequencies


@dataclass(frozen=True)
class LabelledSamples:
    """All of a site's labelled rows.

    Attributes:
        stored: The rows of this round, followed by the remaining ones of earlier rounds.
        is_earlier: For each row, whether the run that is being adapted has learned from it.
    """

    stored: StoredLabels
    is_earlier: np.ndarray


def embed_labels(run: Run, embedder: Embedder, data: Dataset) -> StoredLabels:
    """Compute the features of newly labelled rows, and find the duplicates and the training rows among them."""
    limits.require_within_limit("The number of labels", len(data), limits.MAX_SITE_LABELS, limits.REFIT_HINT)
    training_index = run.training_index
    data = training_index.screen(data)
    batch = embedder.embed_rows(data.inputs, data.row_ids)
    batch.require_readable(data.inputs)
    first_block = next(iter(batch.features.values()))
    if data.fingerprints is None and first_block.shape[1] >= MIN_EMBEDDING_WIDTH:
        _, content_ids = first_block.unique(dim=0, return_inverse=True)
        data = replace(data, content_ids=content_ids.numpy())
    is_training_row = training_index.find_fit_duplicates(data, batch.features)
    if is_training_row.any():
        log.warning(f"{is_training_row.sum():,} labelled rows were in training, so they are not scored.")
    records = [
        LabelRecord(
            label=data.classes[data.labels[index]],
            digest=batch.digests[index],
            unit=unit_name,
            duplicate_id=int(data.duplicate_cluster_ids[index]),
            is_training_row=bool(is_training_row[index]),
        )
        for index, unit_name in enumerate(data.inputs.get_unit_names(data.row_ids))
    ]
    return StoredLabels(batch.concatenate_features(), records)


def collect_labelled_samples(
    run: Run, sample: SiteSample, new_labels: StoredLabels | None, classes: list[str] | None
) -> LabelledSamples | None:
    """Merge `new_labels` with the stored labels of `run` that are among `classes`. Return None if both are empty."""
    earlier = run.site.labels if run.site else None
    if earlier and classes:
        earlier = earlier.select(match_names(earlier.labels, classes) >= 0)
    if earlier:
        earlier = _fill_missing_units(earlier, sample)
    if not new_labels:
        return LabelledSamples(earlier, is_earlier=np.ones(len(earlier), dtype=bool)) if earlier else None
    if earlier:
        merged = _merge_labels(earlier, new_labels)
    else:
        merged = LabelledSamples(new_labels, is_earlier=np.zeros(len(new_labels), dtype=bool))
    is_current = np.arange(len(merged.stored)) < len(new_labels)
    is_random = _find_random_rows(run, sample, merged, is_current)
    return replace(merged, stored=_mark_sampled_rows(merged.stored, sample, is_random))


def list_unit_digests(run: Run, inputs: Inputs, stored: StoredLabels | None) -> list[str]:
    """List the content digests of the rows whose unit has a label, from `inputs` and from earlier rounds."""
    digests = set(run.site.unit_digests if run.site else [])
    if stored and inputs.units:
        row_ids = np.flatnonzero(stored.match_units(inputs.units) >= 0)
        if inputs.fingerprints:
            row_digests = inputs.fingerprints.take(row_ids).list_digests()
            digests.update(row_digest.hex() for row_digest in row_digests)
        elif inputs.items:
            digests.update(compute_content_digest(inputs.items[row_id]).hex() for row_id in row_ids.tolist())
    return sorted(digests - {""})


def is_random_sample(run: Run, site_features: Tensor, stored: StoredLabels) -> bool:
    """Test whether `stored` could be a random sample of the rows with the raw `site_features`.

    It compares all that a user could select rows by from `predict` and `check`: class, confidence and OOD score.
    """
    predictions, confidence, ood_scores = _compute_row_statistics(run, stored.features)
    site_predictions, site_confidence, site_ood_scores = _compute_row_statistics(run, site_features)
    unit_count = count_effective_units(stored.cluster_ids)
    return (
        has_same_frequencies(predictions, site_predictions, unit_count)
        and has_same_distribution(confidence, site_confidence, unit_count)
        and has_same_distribution(ood_scores, site_ood_scores, unit_count)
    )


def _compute_row_statistics(run: Run, features: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute the predicted class, the confidence and the OOD score of each row of the raw `features`."""
    predictions = run.predict_from_features(run.split_features(features))
    confidence, class_indices = predictions.probabilities.max(1)
    return class_indices.numpy(), confidence.numpy(), predictions.ood_scores.numpy()


def _fill_missing_units(stored: StoredLabels, sample: SiteSample) -> StoredLabels:
    """Give each row of `stored` that has no unit the one of the same row in `sample`."""
    records = list(stored.records)
    if any(sample.unit_names):
        indices, _ = stored.match(sample.features, sample.digests)
        for index, unit_name in zip(indices, sample.unit_names, strict=True):
            if index >= 0 and not records[index].unit:
                records[index] = msgspec.structs.replace(records[index], unit=unit_name)
    return StoredLabels(stored.features, records)


def _merge_labels(earlier: StoredLabels, new_labels: StoredLabels) -> LabelledSamples:
    """Concatenate `new_labels` and the rest of `earlier`. A relabelled row inherits all that the run found."""
    earlier_indices, is_replaced = earlier.match(new_labels.features, new_labels.digests)
    records = []
    for record, earlier_index in zip(new_labels.records, earlier_indices, strict=True):
        previous = earlier.records[earlier_index] if earlier_index >= 0 else record
        unit_name = record.unit or previous.unit
        records.append(
            msgspec.structs.replace(
                record, unit=unit_name, is_sampled=previous.is_sampled, held_out_prediction=previous.held_out_prediction
            )
        )
    remaining = earlier.select(~is_replaced)
    records += remaining.records

    earlier_ids, new_ids = _align_duplicate_ids(earlier, new_labels)
    duplicate_ids = np.concatenate([new_ids, earlier_ids[~is_replaced]]).tolist()
    records = [
        msgspec.structs.replace(record, duplicate_id=duplicate_id)
        for record, duplicate_id in zip(records, duplicate_ids, strict=True)
    ]
    features = torch.cat([new_labels.features, remaining.features])
    is_earlier = np.concatenate([earlier_indices >= 0, np.ones(len(remaining), dtype=bool)])
    return LabelledSamples(StoredLabels(features, records), is_earlier)


def _align_duplicate_ids(earlier: StoredLabels, new_labels: StoredLabels) -> tuple[np.ndarray, np.ndarray]:
    """Renumber the duplicate ids of both arguments, so that they share an id only where rows are copies."""
    new_ids = new_labels.duplicate_ids
    earlier_ids = earlier.duplicate_ids + new_ids.max() + 1
    earlier_indices, _ = earlier.match(new_labels.features, new_labels.digests, with_copies=True)
    is_copy = earlier_indices >= 0
    aligned_ids = new_ids.copy()
    for duplicate_id, earlier_index in zip(new_ids[is_copy], earlier_indices[is_copy], strict=True):
        aligned_ids[aligned_ids == duplicate_id] = earlier_ids[earlier_index]
    return earlier_ids, aligned_ids


def _find_random_rows(run: Run, sample: SiteSample, labelled: LabelledSamples, is_current: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of this round, which `is_current` marks, that pass the test for a random sample."""
    stored = labelled.stored
    is_random = np.zeros(len(stored), dtype=bool)
    is_new = is_current & ~labelled.is_earlier
    if is_new.any():
        new_rows = stored.select(is_new)
        if is_random_sample(run, sample.features, new_rows) and _matches_site_confidence(run, sample, new_rows):
            is_random |= is_new

    is_sampled = np.array([record.is_sampled for record in stored.records])
    is_resubmitted = is_current & labelled.is_earlier & ~is_sampled
    if is_resubmitted.any():
        is_retested = is_resubmitted | (is_new & ~is_random)
        # The adapted classifier is overconfident on the rows that it has learned from, so the base one is used.
        if is_random_sample(run.remove_site(), sample.features, stored.select(is_retested)):
            is_random |= is_retested
    return is_random


def _matches_site_confidence(run: Run, sample: SiteSample, stored: StoredLabels) -> bool:
    """Test the confidence on `stored` against the site's quantiles, if `sample` is too small to be the reference."""
    site = run.site
    if site is None or not site.confidence_quantiles or len(sample.row_ids) > 2 * len(stored):
        return True
    _, confidence = compute_top1(run.classifier.compute_logits(run.split_features(stored.features)))
    unit_count = count_effective_units(stored.cluster_ids)
    return has_same_distribution(confidence, np.array(site.confidence_quantiles), unit_count)


def _mark_sampled_rows(stored: StoredLabels, sample: SiteSample, is_random: np.ndarray) -> StoredLabels:
    """Set `is_sampled` on the records where `is_random` is true, and on a random subset of the others.

    `pick` skips the rows that have a label. Those that were selected manually therefore join the random sample at the
    sampling rate of the site's other rows.
    """
    if not is_random.any():
        return stored
    is_sampled = np.array([record.is_sampled for record in stored.records]) | is_random
    _, is_in_site_sample = stored.match(sample.features, sample.digests)
    is_skipped = ~is_sampled & is_in_site_sample
    sampling_rate = is_sampled.sum() / max(sample.site_row_count - is_skipped.sum(), 1)
    is_drawn = np.random.default_rng(0).random(len(stored)) < sampling_rate
    is_sampled |= is_skipped & is_drawn
    records = [
        msgspec.structs.replace(record, is_sampled=flag)
        for record, flag in zip(stored.records, is_sampled.tolist(), strict=True)
    ]
    return StoredLabels(stored.features, records)
