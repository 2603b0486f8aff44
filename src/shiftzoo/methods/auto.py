"""The default method, which chooses between plain ridge regression and debiased closed-form heads.

If the training domains differ, a held-out domain is representative of the next one, so the default setting is kept
unless another is significantly better. If they are alike, validation cannot detect a shortcut that they all share, but
it does measure the accuracy that debiasing costs. The strongest debiasing whose cost is negligible is then chosen.
"""

import math
from collections.abc import Mapping, Sequence

from shiftzoo.data import Validation
from shiftzoo.heads.method import Choice, SearchContext, build_grid
from shiftzoo.heads.search import Candidate, Schedule, Setting
from shiftzoo.methods.paper import Both

_SIGNIFICANCE_THRESHOLD = 3.0  # in standard errors
_ACCURACY_TOLERANCE = 0.005  # the loss of validation accuracy that is always acceptable for debiasing

_DEFAULT_SETTING: Setting = {"strength": 1.0}
# The alternatives to the default. Those for alike domains are ordered from the weakest debiasing to the strongest.
_ALIKE_DOMAIN_SETTINGS: list[Setting] = [{"strength": 0.3}, {"strength": 0.1}]
_ALIKE_DOMAIN_AUXILIARY_SETTINGS: list[Setting] = [
    {"strength": 1, "power": 0.5},
    {"strength": 0.3, "power": 0.5, "penalty": 0.1},
    {"strength": 0.3, "power": 0.5, "penalty": 0.3},
]
_DISTINCT_DOMAIN_SETTINGS: list[Setting] = [{"strength": 10}, {"strength": 0.1}, {"strength": 1, "balance": 1}]
_DISTINCT_DOMAIN_AUXILIARY_SETTINGS: list[Setting] = [
    {"strength": 1, "conditional_penalty": 1},
    {"strength": 1, "penalty": 1},
]


class Auto(Both):
    """The default method. With an MLP head, it searches over ERM, reweighting, the HSIC penalty, and both together."""

    heads = ("linear", "mlp")
    works_alone = True
    blends_ties = True
    defaults: Mapping[str, float] = {**Both.defaults, "penalty": 0, "temperature": math.inf}
    quick = build_grid(penalty=[0, 10], temperature=[math.inf, 2])

    def paper_grid(self, schedule: Schedule) -> Sequence[Setting]:
        """List `defaults`, which is ERM, followed by the grid of Table 7."""
        return [{}, *super().paper_grid(schedule)]

    def propose(self, situation: SearchContext) -> Sequence[Setting]:
        """List the default setting, followed by the alternatives for alike or for distinct domains."""
        if not situation.closed_form:
            return super().propose(situation)
        if situation.domains_are_alike:
            settings = [_DEFAULT_SETTING, *_ALIKE_DOMAIN_SETTINGS]
            auxiliary_settings = _ALIKE_DOMAIN_AUXILIARY_SETTINGS
        else:
            settings = [_DEFAULT_SETTING, *_DISTINCT_DOMAIN_SETTINGS]
            auxiliary_settings = _DISTINCT_DOMAIN_AUXILIARY_SETTINGS
        # Validation within a single domain cannot show whether an auxiliary model helps in another domain.
        if situation.has_auxiliary and situation.domains > 1:
            settings += auxiliary_settings
        return [setting | situation.class_balance_setting for setting in settings]

    def choose(self, candidates: Sequence[Candidate], validation: Validation, situation: SearchContext) -> Choice:
        """Choose a closed-form candidate by the rule in the module docstring, and any other by its score."""
        if not situation.closed_form:
            return super().choose(candidates, validation, situation)
        domains_are_alike = situation.domains_are_alike
        if domains_are_alike:
            chosen = select_strongest_within_tolerance(candidates, validation)
        else:
            chosen = select_default_unless_outperformed(candidates, validation)
        is_default = chosen is candidates[0]
        return Choice(chosen, explain_choice(chosen.setting, is_default, domains_are_alike, situation.domains))


def explain_choice(setting: Setting, is_default: bool, domains_are_alike: bool, domain_count: int) -> str:
    """Format the reason why `Auto` chose the closed-form `setting`, for the summary and the report.

    Args:
        setting: The chosen setting.
        is_default: Whether it is the default setting.
        domains_are_alike: Whether the training domains are alike.
        domain_count: The number of training domains.
    """
    if domains_are_alike:
        premise = "Your domains look alike, which could hide a shortcut"
        if "power" in setting:
            return f"{premise}, and this guard against one cost next to nothing."
        return f"{premise}, but no auxiliary could guard cheaply."
    if domain_count == 1:
        premise = "One domain shows no shift to guard against"
    else:
        premise = "Your domains differ, so holding one out is a fair test"
    outcome = "no other head was clearly better" if is_default else "it clearly beat the default"
    return f"{premise}, and {outcome}."


def select_strongest_within_tolerance(candidates: Sequence[Candidate], validation: Validation) -> Candidate:
    """Select the last candidate that scores within one standard error, or `_ACCURACY_TOLERANCE`, of the first or above.

    `candidates` must be ordered from the default to the strongest debiasing.
    """
    default = candidates[0]

    def is_within_tolerance(candidate: Candidate) -> bool:
        gain, standard_error = validation.gap(candidate.correct, default.correct)
        return gain >= -max(standard_error, _ACCURACY_TOLERANCE)

    return next(candidate for candidate in reversed(candidates) if is_within_tolerance(candidate))


def select_default_unless_outperformed(candidates: Sequence[Candidate], validation: Validation) -> Candidate:
    """Select the best candidate that is significantly better than the first, or else the first.

    A gain is significant if it exceeds `_SIGNIFICANCE_THRESHOLD` standard errors both over units and over domains.
    """
    default, *alternatives = candidates

    def is_significantly_better(candidate: Candidate) -> bool:
        gain, error_over_units = validation.gap(candidate.correct, default.correct)
        error_over_domains = validation.compute_between_group_error(candidate.correct, default.correct)
        return gain > _SIGNIFICANCE_THRESHOLD * max(error_over_units, error_over_domains)

    eligible_candidates = [default, *filter(is_significantly_better, alternatives)]
    return max(eligible_candidates, key=lambda candidate: validation.score(candidate.correct))
