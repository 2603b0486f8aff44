"""Select the main models, which the predictor runs, and the auxiliary models, which are used only to train its head."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from shiftzoo.data import Dataset
from shiftzoo.data.folds import MAX_GROUP_COUNT
from shiftzoo.ranking.profiles import ModelProfile, Ranking
from shiftzoo.ranking.successive_halving import compute_full_round_size
from shiftzoo.shift.scores import Shift, sample_per_domain

AUXILIARY_ROLES = ("diversity", "correlation")
_MIN_FREE_ROWS_PER_DOMAIN = 512  # of the shift sample, if its features require no further extraction


@dataclass(frozen=True)
class Roles:
    """The names of the models in each role. The field names are public and stored.

    Attributes:
        main: The models whose concatenated features are the input of the head.
        diversity: The auxiliary model with the highest diversity shift, if one is used.
        correlation: The auxiliary model with the highest excess correlation shift, if one is used.
    """

    main: tuple[str, ...]
    diversity: str | None = None
    correlation: str | None = None

    def list_roles(self, name: str) -> list[str]:
        """List the roles of the model `name`."""
        has_role = {
            "main": name in self.main,
            "diversity": name == self.diversity,
            "correlation": name == self.correlation,
        }
        return [role for role in has_role if has_role[role]]


def select_shift_sample(data: Dataset, features_are_free: bool) -> Dataset:
    """Select the rows on which shift is measured. If features must be extracted, it has the size of a full round."""
    full_round_size = compute_full_round_size(data)
    domain_count = min(len(data.domain_names), MAX_GROUP_COUNT)
    rows_per_domain = math.ceil(full_round_size / domain_count)
    if features_are_free or full_round_size == len(data):
        rows_per_domain = max(rows_per_domain, _MIN_FREE_ROWS_PER_DOMAIN)
    return sample_per_domain(data, rows_per_domain)


def assign_roles(
    ranking: Ranking,
    main_model_count: int = 1,
    auxiliaries: Collection[str] = AUXILIARY_ROLES,
    by_zood: bool = False,
    with_partner: bool = False,
) -> Roles:
    """Assign the main role to the best eligible models, and each auxiliary role to the model with the most shift.

    Args:
        ranking: The ranked models.
        main_model_count: The maximum number of top-ranked main models. One model is reserved for `auxiliaries`.
        auxiliaries: The auxiliary roles to assign.
        by_zood: Whether to rank by ZooD score instead of held-out accuracy.
        with_partner: Whether to add `ranking.partner` to a single main model.
    """
    models = ranking.models
    if by_zood:
        models = sorted(models, key=lambda model: -model.zood.score if model.zood else math.inf)
    reserved_count = 1 if auxiliaries else 0
    main_model_count = max(1, min(main_model_count, len(models) - reserved_count))
    main_names = [model.name for model in models if model.name in ranking.eligible][:main_model_count]
    if with_partner and ranking.partner and len(main_names) == 1:
        main_names.append(ranking.partner)

    candidates = _list_auxiliary_candidates(models, main_names)
    auxiliary_by_role = {role: _select_auxiliary(candidates, role) for role in AUXILIARY_ROLES if role in auxiliaries}
    return Roles(
        main=tuple(main_names),
        diversity=auxiliary_by_role.get("diversity"),
        correlation=auxiliary_by_role.get("correlation"),
    )


def _list_auxiliary_candidates(ranked_models: list[ModelProfile], main_names: list[str]) -> list[ModelProfile]:
    """List the candidates in order of preference: cheapest first if all costs are known, and otherwise weakest first.

    Main models are excluded, and so are models whose shift was measured on fewer rows than that of the others.
    """
    candidates = [model for model in reversed(ranked_models) if model.name not in main_names]
    max_row_count = max((model.shift.rows for model in candidates if model.shift), default=0)
    candidates = [model for model in candidates if model.shift is None or model.shift.rows == max_row_count]
    if all(model.gflops is not None for model in candidates):
        candidates.sort(key=lambda model: model.gflops or 0)
    return candidates


def _select_auxiliary(candidates: list[ModelProfile], role: str) -> str | None:
    """Select the first candidate whose shift interval for `role` reaches the highest score.

    If no candidate has that score, select the first one. Return None if there are no candidates.
    """
    estimates = {}
    for model in candidates:
        estimate = _get_shift_estimate(model.shift, role)
        if estimate is not None:
            estimates[model.name] = estimate
    max_score = max((score for score, _ in estimates.values()), default=0)
    for name, (_, upper_bound) in estimates.items():
        if upper_bound >= max_score:
            return name
    return candidates[0].name if candidates else None


def _get_shift_estimate(shift: Shift | None, role: str) -> tuple[float, float] | None:
    """Return the shift score that decides `role` and the upper bound of its interval, or None if it is unmeasured."""
    if shift is None:
        return None
    if role == "diversity":
        return shift.diversity_shift, shift.diversity_interval[1]
    if shift.excess_correlation_shift is None or shift.excess_correlation_interval is None:
        return None
    return shift.excess_correlation_shift, shift.excess_correlation_interval[1]
