"""Domain separability. If the training domains are indistinguishable, holding one out cannot reveal a shortcut."""

from collections.abc import Callable

import numpy as np
import torch

from shiftzoo.data import Dataset
from shiftzoo.data.folds import MAX_GROUP_COUNT
from shiftzoo.features.store import FeatureView
from shiftzoo.stats.regression import compute_class_means, predict_ridge_out_of_fold
from shiftzoo.stats.sampling import assign_stratified_group_folds
from shiftzoo.stats.scaling import scale_feature_block
from shiftzoo.stats.uncertainty import compute_row_weights

_MIN_SEPARABILITY = 0.5  # halfway between chance and perfect accuracy
_SAMPLE_SIZE = 2048


def measure_separability(data: Dataset, features: FeatureView) -> float:
    """Measure the two-fold accuracy of a linear domain classifier, scaled so that 0 is chance and 1 is perfect.

    The class means are subtracted first, so that label shift has no effect.
    """
    sample = _sample_largest_domains(data)
    present_domains, domain_codes = np.unique(sample.domains, return_inverse=True)
    domain_count = len(present_domains)
    fold_ids = assign_stratified_group_folds(domain_codes, sample.units, 2, data.seed)
    if domain_count < 2 or fold_ids.max() == 0:
        return 0.0

    x = scale_feature_block(features.get(sample.row_ids))
    y = torch.tensor(sample.labels, device=x.device)
    residuals = x - compute_class_means(x, y, len(data.classes))[y]
    scores = predict_ridge_out_of_fold(residuals, domain_codes, domain_count, fold_ids).cpu().numpy()
    # Dividing by the domain sizes removes the prior, under which a small domain would never be predicted.
    predictions = (scores / np.bincount(domain_codes)).argmax(1)
    accuracy = compute_row_weights(domain_codes, sample.labels) @ (predictions == domain_codes)
    chance_accuracy = 1 / domain_count
    return float(np.clip((accuracy - chance_accuracy) / (1 - chance_accuracy), 0, 1))


def _sample_largest_domains(data: Dataset) -> Dataset:
    """Sample up to `_SAMPLE_SIZE` rows from the `MAX_GROUP_COUNT` largest domains."""
    if len(data.domain_names) <= MAX_GROUP_COUNT:
        return data.sample(_SAMPLE_SIZE)
    # The groups cannot replace the domains here: mixtures of many domains would be indistinguishable.
    largest_domains = np.argsort(-np.bincount(data.domains), kind="stable")[:MAX_GROUP_COUNT]
    shuffled_data = data.shuffle_stratified()
    row_ids = shuffled_data.row_ids[np.isin(shuffled_data.domains, largest_domains)]
    return data.take(row_ids[:_SAMPLE_SIZE])


def are_domains_indistinguishable(domain_count: int, get_separability: Callable[[], float]) -> bool:
    """Return whether there are several domains, and their separability is below `_MIN_SEPARABILITY`.

    `get_separability` is expensive, so it is not called for a single domain.
    """
    return domain_count > 1 and get_separability() < _MIN_SEPARABILITY
