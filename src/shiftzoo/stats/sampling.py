"""Grouping of rows by integer codes, and seeded stratified splits and orderings.

Unless a docstring says otherwise, every array argument and result has shape (row_count,).
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

# A larger cluster comes from a template or a fixed camera, whose images differ in the region that determines the class.
_MAX_NEAR_DUPLICATE_CLUSTER_SIZE = 20


def find_first_indices(codes: np.ndarray) -> np.ndarray:
    """Find, for each row, the index of the first row with the same code."""
    _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
    return first_indices[inverse]


def rank_within_groups(codes: np.ndarray) -> np.ndarray:
    """Count, for each row, the earlier rows with the same code."""
    order = np.argsort(codes, kind="stable")
    sorted_codes = codes[order]
    group_starts = np.searchsorted(sorted_codes, sorted_codes)
    ranks = np.empty(len(codes), dtype=np.int64)
    ranks[order] = np.arange(len(codes)) - group_starts
    return ranks


def find_connected_components(*code_arrays: np.ndarray) -> np.ndarray:
    """Find each row's connected component, where rows are adjacent if their codes are equal in any of `code_arrays`."""
    row_count = len(code_arrays[0])
    sources = np.tile(np.arange(row_count), len(code_arrays))
    targets = np.concatenate([find_first_indices(codes) for codes in code_arrays])
    return _compute_component_ids(sources, targets, row_count)


def cluster_near_duplicates(content_ids: np.ndarray, near_duplicate_pairs: np.ndarray) -> np.ndarray:
    """Assign each row a cluster ID, shared by rows whose contents are equal or connected through near duplicates.

    `near_duplicate_pairs` holds content IDs, and has shape (pair_count, 2). A pair is ignored unless both are in
    `content_ids`. A cluster of more than `_MAX_NEAR_DUPLICATE_CLUSTER_SIZE` contents is split into single contents.
    """
    is_pair_present = np.isin(near_duplicate_pairs, content_ids).all(1)
    pairs = near_duplicate_pairs[is_pair_present]
    if not len(pairs):
        return content_ids
    content_count = content_ids.max() + 1
    component_ids = _compute_component_ids(pairs[:, 0], pairs[:, 1], content_count)
    component_sizes = np.bincount(component_ids)[component_ids]
    singleton_ids = content_count + np.arange(content_count)
    cluster_ids = np.where(component_sizes <= _MAX_NEAR_DUPLICATE_CLUSTER_SIZE, component_ids, singleton_ids)
    return cluster_ids[content_ids]


def _compute_component_ids(sources: np.ndarray, targets: np.ndarray, node_count: int) -> np.ndarray:
    """Compute each node's connected component. `sources` and `targets` have shape (edge_count,), and are undirected."""
    adjacency = coo_array((np.ones(len(sources)), (sources, targets)), shape=(node_count, node_count))
    _, component_ids = connected_components(adjacency, directed=False)
    return component_ids


def assign_stratified_group_folds(labels: np.ndarray, unit_ids: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Assign each row to one of at most `fold_count` folds, stratified by class, without splitting any unit.

    Units are sorted by the label of their first row, shuffled within each class, and assigned round-robin.
    """
    _, first_indices, unit_indices = np.unique(unit_ids, return_index=True, return_inverse=True)
    random_keys = np.random.default_rng(seed).random(len(first_indices))
    unit_order = np.lexsort((random_keys, labels[first_indices]))
    unit_folds = np.argsort(unit_order) % fold_count
    return unit_folds[unit_indices]


def draw_stratified_order(groups: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Draw a permutation of the row indices in which every prefix is a stratified sample.

    A prefix has about equally many rows from each group that is not exhausted, in that group's class proportions.
    """
    rng = np.random.default_rng(seed)
    strata = groups * (labels.max() + 1) + labels
    row_count = len(strata)
    permutation = rng.permutation(row_count)
    ranks = np.empty(row_count, dtype=np.int64)
    ranks[permutation] = rank_within_groups(strata[permutation])
    stratum_sizes = np.bincount(strata)[strata]
    group_sizes = np.bincount(groups)[groups]
    quantiles = (ranks + rng.random(row_count)) / stratum_sizes
    return np.argsort(quantiles * group_sizes, kind="stable")
