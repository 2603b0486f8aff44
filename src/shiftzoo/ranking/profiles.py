"""Rank the zoo, and collect each model's accuracy, shift scores and metadata in a `ModelProfile`."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, Validation
from shiftzoo.features.store import FeatureStore
from shiftzoo.ranking.successive_halving import (
    ExtractionCallback,
    RidgeResult,
    compute_full_round_size,
    get_final_candidates,
    run_successive_halving,
    select_best_model,
    select_ensemble_member,
)
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.limits import MAX_WIDTH
from shiftzoo.runtime.progress import track_progress
from shiftzoo.shift.scores import Shift, measure_shift
from shiftzoo.stats.gaussian import Gaussian
from shiftzoo.stats.regression import Evidence, Spectrum

# A flattened profile has these keys, with the value None, even if no shift was measured.
_REQUIRED_SHIFT_KEYS = ("diversity_shift", "correlation_shift", "excess_correlation_shift", "correlation_p_value")
_ZOOD_SAMPLE_SIZE = 6_000


@dataclass(frozen=True)
class ZoodScore:
    """A reconstruction of the ZooD ranking score. The field names are stored keys.

    See Dong et al. (NeurIPS 2022), "ZooD: Exploiting Model Zoo for Out-of-Distribution Generalization", and You et al.
    (ICML 2021), "LogME: Practical Assessment of Pre-trained Models for Transfer Learning".

    Attributes:
        score: The sum of `discriminability` and `stability`, each divided by its standard deviation over the models.
        discriminability: The log evidence that a held-out group adds, per row, at the other groups' precisions.
        stability: The mean log density of a held-out group under the other groups' Gaussian, per feature.
        logme: The maximum log evidence of all rows, per row.
    """

    score: float
    discriminability: float
    stability: float
    logme: float


@dataclass(frozen=True)
class ModelProfile:
    """The measurements and the metadata of one model. The field names are public and stored.

    Attributes:
        name: The model's name in the zoo.
        rank: Its rank, where 1 is the best.
        score: The held-out accuracy of a ridge classifier on its features.
        rows: The number of rows on which `score` was measured.
        shift: The shift between domains in its features, if that was measured.
        zood: Its ZooD score, if that was requested.
        width: The number of features.
        gflops: Its cost per input, if known.
        megabytes: The size of its weights, if known.
        licence: The license of its weights.
        architecture: Its architecture family.
        algorithm: Its pretraining algorithm.
        pretraining: Its pretraining dataset.
        roles: The roles that it was assigned. Empty until the run is complete.
        rows_per_second: Its measured extraction throughput. None until the run is complete.
    """

    name: str
    rank: int
    score: float
    rows: int
    shift: Shift | None
    zood: ZoodScore | None
    width: int
    gflops: float | None
    megabytes: float | None
    licence: str
    architecture: str
    algorithm: str
    pretraining: str
    roles: list[str] = field(default_factory=list)
    rows_per_second: float | None = None

    def to_flat_dict(self) -> dict[str, Any]:
        """Return a JSON object with the fields of `shift` and `zood` at the top level.

        The row count of `shift` becomes "shift_rows", and the fields of `zood` other than "logme" get a prefix.
        """
        fields = asdict(self)
        shift_fields = fields.pop("shift") or dict.fromkeys(_REQUIRED_SHIFT_KEYS)
        shift_fields["shift_rows"] = shift_fields.pop("rows", None)
        zood_fields = fields.pop("zood") or {}
        prefixed_zood_fields = {key if key == "logme" else f"zood_{key}": value for key, value in zood_fields.items()}
        return fields | shift_fields | prefixed_zood_fields


@dataclass(frozen=True)
class Ranking:
    """The result of `rank_zoo`. The field names are keys in the checkpoints of `benchmark`.

    Attributes:
        models: The profile of each model, best first.
        eligible: The names of the models that may have the main role.
        optimism: The selection bias in the score of the best eligible model.
        partner: A second model that is worth ensembling with the best one, if there is any.
    """

    models: list[ModelProfile]
    eligible: list[str]
    optimism: float
    partner: str | None = None


def rank_zoo(
    data: Dataset,
    store: FeatureStore,
    shift_sample: Dataset | None,
    *,
    metric: str = "accuracy",
    top_k: int = 1,
    race: bool = True,
    zood: bool = False,
    max_gflops: float | None = None,
    on_extraction: ExtractionCallback | None = None,
) -> Ranking:
    """Rank the models of `store`, and profile each one.

    Args:
        data: The training rows.
        store: The features of every model.
        shift_sample: The rows on which to measure shift, or None to skip that.
        metric: "accuracy" or "balanced".
        top_k: The number of best models to identify.
        race: Whether to use successive halving.
        zood: Whether to compute ZooD scores too.
        max_gflops: The limit on the total cost of the main models.
        on_extraction: Called before each round of successive halving.
    """
    eligible_models = _list_eligible_models(store, max_gflops)
    results = run_successive_halving(data, store, metric, eligible_models, top_k, race, on_extraction)
    shifts = {}
    if shift_sample is not None:
        shifts = _measure_shifts(_assign_shift_samples(shift_sample, data, store, results), store)
    zood_scores = _compute_zood_scores(data, store) if zood else {}

    # The store removes any model whose extraction failed in the steps above.
    results = {name: result for name, result in results.items() if name in store.models}
    eligible_results = {name: result for name, result in results.items() if name in eligible_models}
    if not eligible_results:
        raise ShiftzooError(f"No model for the main role could run. {' '.join(store.failures.values())}")
    main_model = next(iter(eligible_results))
    correct_masks, validation, costs = get_final_candidates(eligible_results, store)

    def select_best_mask(reweighted_validation: Validation) -> np.ndarray:
        return correct_masks[select_best_model(correct_masks, reweighted_validation, costs)]

    affordable_masks = {
        name: mask
        for name, mask in correct_masks.items()
        if name == main_model or _is_pair_within_limits(store, main_model, name, max_gflops)
    }
    profiles = [
        _build_profile(store, name, rank, result, shifts.get(name), zood_scores.get(name))
        for rank, (name, result) in enumerate(results.items(), start=1)
    ]
    return Ranking(
        models=profiles,
        eligible=eligible_models,
        optimism=validation.estimate_optimism(select_best_mask),
        partner=select_ensemble_member(main_model, affordable_masks, validation, costs),
    )


def _list_eligible_models(store: FeatureStore, max_gflops: float | None) -> list[str]:
    """List the models whose cost is known to be within `max_gflops`. Raise `ShiftzooError` if there is none."""
    costs = {name: record.spec.gflops for name, record in store.models.items()}
    if max_gflops is None:
        return list(costs)
    eligible_models = [name for name, cost in costs.items() if cost is not None and cost <= max_gflops]
    if not eligible_models:
        cost_list = ", ".join(
            f"{name} unknown" if cost is None else f"{name} {cost:.3g}" for name, cost in costs.items()
        )
        raise ShiftzooError(f"No model is within `max_gflops={max_gflops:g}`. Their costs are: {cost_list}.")
    return eligible_models


def _is_pair_within_limits(store: FeatureStore, first: str, second: str, max_gflops: float | None) -> bool:
    """Return whether two models together are within `MAX_WIDTH` features and `max_gflops`."""
    records = [store.models[first], store.models[second]]
    total_width = sum(record.width for record in records)
    total_cost = sum(record.spec.gflops or 0 for record in records)
    return total_width <= MAX_WIDTH and (max_gflops is None or total_cost <= max_gflops)


def _build_profile(
    store: FeatureStore, name: str, rank: int, result: RidgeResult, shift: Shift | None, zood_score: ZoodScore | None
) -> ModelProfile:
    """Combine the measurements of the model `name` with its metadata in `store`."""
    record = store.models[name]
    return ModelProfile(
        name=name,
        rank=rank,
        score=result.score,
        rows=result.row_count,
        shift=shift,
        zood=zood_score,
        width=record.width,
        gflops=record.spec.gflops,
        megabytes=record.spec.megabytes,
        licence=record.spec.licence,
        architecture=record.spec.architecture,
        algorithm=record.spec.algorithm,
        pretraining=record.spec.pretraining,
    )


def _assign_shift_samples(
    shift_sample: Dataset, data: Dataset, store: FeatureStore, results: dict[str, RidgeResult]
) -> dict[str, Dataset]:
    """Choose the rows on which each model's shift is measured.

    A model that was eliminated in a preliminary round is limited to the rows that it has already extracted. But weak
    models are the best auxiliaries, so the cheapest of them get all of `shift_sample`: at least one, and more while
    their total cost is within that of the best model.
    """
    costs = {name: store.models[name].spec.gflops or 0 for name in results}
    best_model = next(iter(results))
    full_round_size = compute_full_round_size(data)
    eliminated_models = [name for name, result in results.items() if result.row_count < full_round_size]
    eliminated_models.sort(key=lambda name: costs[name])

    samples = dict.fromkeys(results, shift_sample)
    total_cost = 0.0
    for index, name in enumerate(eliminated_models):
        total_cost += costs[name]
        if index > 0 and total_cost > costs[best_model]:
            extracted_row_ids = data.sample(results[name].row_count).row_ids
            samples[name] = shift_sample.filter_rows(np.isin(shift_sample.row_ids, extracted_row_ids))
    return samples


def _measure_shifts(samples: dict[str, Dataset], store: FeatureStore) -> dict[str, Shift | None]:
    """Measure each model's shift on its sample, omitting the models that fail or whose sample has one domain."""
    samples = {name: sample for name, sample in samples.items() if len(np.unique(sample.domains)) > 1}
    for sample in set(samples.values()):
        store.prepare_rows([name for name in samples if samples[name] is sample], sample.row_ids)
    names = [name for name in samples if name in store.models]
    shifts = {}
    with track_progress("Measuring shift", len(names)) as advance:
        for name in names:
            sample = samples[name]
            shifts[name] = measure_shift(store.get(name, sample.row_ids), sample)
            advance(1)
    return shifts


def _compute_zood_scores(data: Dataset, store: FeatureStore) -> dict[str, ZoodScore]:
    """Compute the ZooD score of every model that can run, on a sample of `data`."""
    sample = data.sample(_ZOOD_SAMPLE_SIZE)
    names = store.prepare_rows(list(store.models), sample.row_ids)
    terms = np.array([_compute_zood_terms(store.get(name, sample.row_ids), sample) for name in names])
    summed_terms = terms[:, :2]  # discriminability and stability
    standard_deviations = summed_terms.std(0)
    scores = (summed_terms / np.where(standard_deviations > 0, standard_deviations, 1)).sum(1)
    return {
        name: ZoodScore(float(score), *model_terms.tolist())
        for name, score, model_terms in zip(names, scores, terms, strict=True)
    }


def _compute_zood_terms(x: Tensor, sample: Dataset) -> tuple[float, float, float]:
    """Compute the discriminability, the stability and LogME from `x`, the features of the rows of `sample`."""
    y = torch.tensor(sample.labels, device=x.device)
    class_count = len(sample.classes)
    # Without unit mean variance, the stability would mostly measure the scale of the features.
    x = x / x.var(0).mean().sqrt().clamp(min=1e-20)
    full_evidence = Evidence.from_features(x, y, class_count)

    group_terms = []
    for group in np.unique(sample.groups):
        is_held_out = sample.groups == group
        train_x = x[~is_held_out]
        spectrum = Spectrum.from_features(train_x)
        train_evidence = Evidence.from_features(train_x, y[~is_held_out], class_count, spectrum)
        alpha, beta = train_evidence.maximize()
        added_evidence = full_evidence.compute_log_evidence(alpha, beta) - train_evidence.compute_log_evidence(
            alpha, beta
        )
        evidence_per_row = added_evidence[train_evidence.class_counts > 0].mean() / is_held_out.sum()
        density_per_feature = Gaussian.fit(train_x, spectrum).compute_log_densities(x[is_held_out]).mean() / x.shape[1]
        group_terms.append((float(evidence_per_row), float(density_per_feature)))
    discriminability, stability = np.mean(group_terms, 0)

    alpha, beta = full_evidence.maximize()
    logme = full_evidence.compute_log_evidence(alpha, beta)[full_evidence.class_counts > 0].mean() / len(x)
    return discriminability, stability, float(logme)
