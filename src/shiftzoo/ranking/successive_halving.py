"""Rank models by the held-out accuracy of a ridge classifier, with successive halving where features are expensive.

The schedule follows Jamieson and Talwalkar (2016), "Non-stochastic Best Arm Identification and Hyperparameter
Optimization": each round doubles the sample, and only the remaining models are evaluated on it. In place of a fixed
half, a round eliminates the models that are significantly worse, as in Maron and Moore (1993), "Hoeffding Races:
Accelerating Model Selection Search for Classification and Function Approximation". With k the model at rank `top_k`,
a model m remains if

    score(k) − score(m) ≤ max(z · standard error over units, standard error between groups),

where z is 3 in a preliminary round and 2 in a full round.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shiftzoo.data import Dataset, RowMap, Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds
from shiftzoo.features.store import MAX_ROWS_IN_MEMORY, FeatureStore
from shiftzoo.runtime.progress import log
from shiftzoo.stats.regression import predict_ridge_out_of_fold
from shiftzoo.stats.scaling import scale_feature_block

MAX_SELECTION_ROW_COUNT = MAX_ROWS_IN_MEMORY  # no model selection uses more rows

_MIN_FULL_ROUND_SIZE = 384
_FULL_ROUND_ROWS_PER_CLASS = 10
_MAX_DOUBLING_COUNT = 3
_FULL_ROUND_Z_THRESHOLD = 2.0
# Smaller rounds come first. Small samples are biased toward some encoders, so their threshold is more conservative.
_PRELIMINARY_ROUND_COUNT = 2
_MIN_PRELIMINARY_ROUND_SIZE = 96
_PRELIMINARY_Z_THRESHOLD = 3.0
# More rows cannot resolve a difference whose error between groups exceeds its error over units by this factor.
_DOMINANT_GROUP_ERROR_RATIO = 2.0

# A model is large from this fraction of the largest cost. Smaller differences in cost do not predict accuracy.
_LARGE_MODEL_COST_FRACTION = 0.5
# A second model can double the cost of a prediction. That is justified only if the main model has a high error rate,
# and the second model corrects enough of those errors. Both limits are fractions of all rows.
_ENSEMBLE_MIN_ERROR_RATE = 0.25
_ENSEMBLE_MIN_CORRECTED_FRACTION = 0.05
_ENSEMBLE_Z_THRESHOLD = 2

# Called with model names and a sample, before the features of those models are extracted for that sample.
ExtractionCallback = Callable[[Sequence[str], Dataset], None]
CorrectMasks = Mapping[str, np.ndarray]  # by model name: whether each validation row was predicted correctly
Costs = Mapping[str, float | None]  # by model name: GFLOPs per input, if known


@dataclass(frozen=True)
class RidgeResult:
    """A model's result on the largest sample on which it was evaluated.

    Attributes:
        row_count: The size of that sample.
        validation: Its validation, which is the same for all models with the same `row_count`.
        is_correct: Whether each validation row was predicted correctly.
    """

    row_count: int
    validation: Validation
    is_correct: np.ndarray

    @property
    def score(self) -> float:
        """The held-out value of the selection metric."""
        return self.validation.score(self.is_correct)


def compute_full_round_size(data: Dataset) -> int:
    """Compute the smallest sample size that reliably ranks similar models and measures shift."""
    size = max(_MIN_FULL_ROUND_SIZE, _FULL_ROUND_ROWS_PER_CLASS * len(data.classes))
    if len(data) < 2 * size:
        size = len(data)
    return min(size, MAX_SELECTION_ROW_COUNT)


def list_round_sizes(data: Dataset, race: bool = True) -> list[int]:
    """List the sample size of each round, in increasing order. With `race=False`, there is one round."""
    max_size = min(len(data), MAX_SELECTION_ROW_COUNT)
    if not race:
        return [max_size]
    full_size = compute_full_round_size(data)
    halved_sizes = [full_size // 2**exponent for exponent in range(_PRELIMINARY_ROUND_COUNT, 0, -1)]
    preliminary_sizes = [size for size in halved_sizes if size >= _MIN_PRELIMINARY_ROUND_SIZE]
    doubled_sizes = {min(full_size * 2**exponent, max_size) for exponent in range(_MAX_DOUBLING_COUNT + 1)}
    return preliminary_sizes + sorted(doubled_sizes)


def run_successive_halving(
    data: Dataset,
    store: FeatureStore,
    metric: str,
    eligible_models: list[str],
    top_k: int = 1,
    race: bool = True,
    on_extraction: ExtractionCallback | None = None,
) -> dict[str, RidgeResult]:
    """Evaluate the models of `store` on samples of increasing size, and return their results, best first.

    Args:
        data: The training rows.
        store: The features of every model. If they cost nothing to read, there is only one round.
        metric: "accuracy" or "balanced".
        eligible_models: The candidates for the main role. The other models take part only in the first round.
        top_k: The number of best models to identify.
        race: Whether to eliminate models on smaller samples first.
        on_extraction: Called before each round.
    """
    sizes = list_round_sizes(data, race and not store.is_precomputed)
    full_round_size = compute_full_round_size(data)
    results: dict[str, RidgeResult] = {}
    remaining_models = list(store.models)
    for size in sizes:
        sample = data.sample(size)
        if on_extraction:
            on_extraction(remaining_models, sample)
        round_results = _run_round(sample, store, metric, remaining_models)
        results |= round_results
        remaining_models = [name for name in round_results if name in eligible_models]
        remaining_models.sort(key=lambda name: -round_results[name].score)

        is_preliminary = size < full_round_size
        if len(remaining_models) > top_k and size < sizes[-1]:
            z_threshold = _PRELIMINARY_Z_THRESHOLD if is_preliminary else _FULL_ROUND_Z_THRESHOLD
            reference = round_results[remaining_models[top_k - 1]]
            remaining_models = [
                name for name in remaining_models if _is_competitive(round_results[name], reference, z_threshold)
            ]
            log.info(f"After {size:,} rows, still in the race: {', '.join(remaining_models)}")
        if not remaining_models:
            break
        if not is_preliminary and _has_converged([round_results[name] for name in remaining_models], top_k):
            break
    return _sort_results(results, store, eligible_models)


def _run_round(sample: Dataset, store: FeatureStore, metric: str, names: list[str]) -> dict[str, RidgeResult]:
    """Extract the features of `sample` for the models `names`, and cross-validate each model that could run."""
    validation = Validation.from_folds(sample, build_leave_one_group_out_folds(sample), sample.classes, metric)
    results = {}
    for name in store.prepare_rows(names, sample.row_ids):
        x = scale_feature_block(store.get(name, sample.row_ids))
        results[name] = RidgeResult(len(sample), validation, evaluate_ridge(x, sample, validation))
    return results


def evaluate_ridge(
    x: Tensor, sample: Dataset, validation: Validation, train_mask: np.ndarray | None = None
) -> np.ndarray:
    """Return whether a ridge classifier predicts each validation row correctly when that row's group is held out.

    `x` holds the features of the rows of `sample`. If `train_mask` is given, only those rows are used for fitting.
    """
    scores = predict_ridge_out_of_fold(x, sample.labels, len(sample.classes), sample.groups, train_mask)
    predictions = scores.argmax(1).cpu().numpy()
    return RowMap(sample.row_ids, predictions == sample.labels).get(validation.row_ids)


def _is_competitive(result: RidgeResult, reference: RidgeResult, z_threshold: float) -> bool:
    """Return whether `result` is not significantly worse than `reference`.

    The error between groups retains a model that is better in some domains and worse in others, at any sample size.
    """
    difference, unit_error = reference.validation.gap(reference.is_correct, result.is_correct)
    group_error = reference.validation.compute_between_group_error(reference.is_correct, result.is_correct)
    return difference <= max(z_threshold * unit_error, group_error)


def _has_converged(ranked_results: list[RidgeResult], top_k: int) -> bool:
    """Return whether more rows could not separate any remaining model from the `top_k` best.

    That holds if no other model remains, or if the variation between domains dominates the error of each difference.
    """
    reference = ranked_results[:top_k][-1]

    def is_group_error_dominant(result: RidgeResult) -> bool:
        _, unit_error = reference.validation.gap(reference.is_correct, result.is_correct)
        group_error = reference.validation.compute_between_group_error(reference.is_correct, result.is_correct)
        return group_error > _DOMINANT_GROUP_ERROR_RATIO * unit_error

    return all(map(is_group_error_dominant, ranked_results[top_k:]))


def _sort_results(
    results: dict[str, RidgeResult], store: FeatureStore, eligible_models: list[str]
) -> dict[str, RidgeResult]:
    """Sort `results` by sample size and then by score, with the selected model before the other eligible ones.

    Models that failed, and are therefore no longer in `store`, are omitted.
    """
    names = [name for name in results if name in store.models]
    names.sort(key=lambda name: (-results[name].row_count, -results[name].score))
    eligible_results = {name: results[name] for name in names if name in eligible_models}
    if eligible_results:
        correct_masks, validation, costs = get_final_candidates(eligible_results, store)
        best_model = select_best_model(correct_masks, validation, costs)
        first_eligible_index = names.index(next(iter(eligible_results)))
        names.remove(best_model)
        names.insert(first_eligible_index, best_model)
    return {name: results[name] for name in names}


def get_final_candidates(
    results: Mapping[str, RidgeResult], store: FeatureStore
) -> tuple[CorrectMasks, Validation, Costs]:
    """Return the masks, the validation and the costs of the models that reached the round of the first result."""
    first_result = next(iter(results.values()))
    correct_masks = {
        name: result.is_correct for name, result in results.items() if result.row_count == first_result.row_count
    }
    costs = {name: store.models[name].spec.gflops for name in correct_masks}
    return correct_masks, first_result.validation, costs


def select_best_model(correct_masks: CorrectMasks, validation: Validation, costs: Costs) -> str:
    """Select the best large model among those within one standard error of the highest score.

    The data cannot distinguish those models, and larger encoders tend to be more robust in new domains.
    """
    tied_models = _find_tied_models(correct_masks, validation, standard_errors=1)
    return _select_best_large_model(tied_models, correct_masks, validation, costs)


def select_ensemble_member(
    main_model: str, correct_masks: CorrectMasks, validation: Validation, costs: Costs
) -> str | None:
    """Select a second model that could be much better than `main_model` in a new domain, or return None."""
    is_main_error = ~correct_masks[main_model]
    if validation.score(is_main_error) < _ENSEMBLE_MIN_ERROR_RATE:
        return None
    complementary_models = [
        name
        for name in _find_tied_models(correct_masks, validation, _ENSEMBLE_Z_THRESHOLD)
        if validation.score(correct_masks[name] & is_main_error) >= _ENSEMBLE_MIN_CORRECTED_FRACTION
    ]
    if not complementary_models:
        return None
    return _select_best_large_model(complementary_models, correct_masks, validation, costs)


def _find_tied_models(correct_masks: CorrectMasks, validation: Validation, standard_errors: float) -> list[str]:
    """List the models whose score is within `standard_errors` standard errors of the highest."""
    best_mask = max(correct_masks.values(), key=validation.score)
    return [name for name, mask in correct_masks.items() if validation.is_tied(best_mask, mask, standard_errors)]


def _select_best_large_model(
    names: list[str], correct_masks: CorrectMasks, validation: Validation, costs: Costs
) -> str:
    """Select the highest-scoring of `names` that costs at least `_LARGE_MODEL_COST_FRACTION` of their maximum."""
    max_cost = max(costs[name] or 0 for name in names)
    large_models = [name for name in names if (costs[name] or 0) >= _LARGE_MODEL_COST_FRACTION * max_cost]
    return max(large_models, key=lambda name: validation.score(correct_masks[name]))
