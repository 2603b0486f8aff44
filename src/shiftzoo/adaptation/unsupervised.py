"""Learn from a site's unlabelled rows, by matching its class priors and by self-training."""

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from scipy.stats import dirichlet_multinomial
from torch import Tensor

from shiftzoo.adaptation.correction import Correction, ResidualRidge, TargetDomain, WhitenedSamples
from shiftzoo.data.names import match_names
from shiftzoo.readers.tables import to_strings
from shiftzoo.runtime.errors import ShiftzooError, build_unknown_name_error
from shiftzoo.stats.whitening import compute_logit_std, compute_top_margin

MIN_UNLABELLED_ROW_COUNT = 20
MIN_SAMPLED_LABEL_COUNT = 10  # to estimate a site's class priors from
LOGIT_MARGIN = 4.0  # the top margin of logits that give pseudo-labels, about that of a network with label smoothing
SHARPENING_EXPONENT = 2  # of the probabilities that serve as pseudo-labels

_PRIOR_BIAS_STRENGTH = 0.5  # of the log ratio of expected to predicted class fractions
_DIRICHLET_CONCENTRATIONS = np.array([1, 10, 100, 1000])
_LABEL_WEIGHT = 2  # relative to a pseudo-label

_MAX_SELF_TRAINING_ROW_COUNT = 1000
_SELF_TRAINING_ROUND_COUNT = 5
_SINKHORN_ITERATION_COUNT = 10
_PSEUDO_LABEL_LOGIT_STD = 4.0  # large enough that the pseudo-labels are nearly one-hot
_INITIAL_CORRECTION_WEIGHT = 0.3  # in the result of self-training

_MATCHING_ITERATION_COUNT = 60
_MATCHING_INVERSE_TEMPERATURE = 3  # above 1, so that the predicted labels follow the priors, as the probabilities do
# The relative deviation of a class's predicted fraction from its prior, per unit of its bias. The training priors are
# only an assumption, so they may override predictions of low confidence, but not those of high confidence.
EXPLICIT_PRIOR_TOLERANCE = 0.02
TRAINING_PRIOR_TOLERANCE = 0.2
_EPSILON = 1e-6

_TRAINING_PRIORS = "training"
_PRIOR_SUM_TOLERANCE = 0.02  # for fractions that the user has rounded


def estimate_class_priors(labels: np.ndarray, training_priors: np.ndarray) -> np.ndarray:
    """Estimate a site's class priors from a random sample of its `labels`, as their posterior mean.

    The prior is a mixture of Dirichlet distributions around `training_priors`. So counts that contradict those are
    believed, and counts that are only sparse, as with more classes than labels, are not.
    """
    counts = np.bincount(labels, minlength=len(training_priors))
    pseudo_counts = _DIRICHLET_CONCENTRATIONS[:, None] * training_priors.clip(min=1e-6)
    posterior = softmax(dirichlet_multinomial.logpmf(counts, pseudo_counts, counts.sum()))
    smoothed_counts = counts + pseudo_counts
    return posterior @ (smoothed_counts / smoothed_counts.sum(1, keepdims=True))


def compute_prior_bias(logits: Tensor, class_priors: Tensor) -> Tensor:
    """Compute the class bias that moves the mean probabilities of `logits` about half-way to `class_priors`."""
    class_fractions = logits.softmax(1).mean(0)
    return _PRIOR_BIAS_STRENGTH * ((class_priors + 1e-4) / (class_fractions + 1e-4)).log()


def add_pseudo_labels(
    target: TargetDomain,
    correction: Correction,
    labelled: WhitenedSamples,
    labels: Tensor,
    unlabelled: WhitenedSamples,
    class_priors: Tensor,
) -> Correction:
    """Average `correction`, which was fitted to `labels`, with a regression that also has its pseudo-labels."""
    unlabelled = unlabelled[:: math.ceil(len(unlabelled) / _MAX_SELF_TRAINING_ROW_COUNT)]
    logits = correction.compute_logits(unlabelled)
    margin = compute_top_margin(logits)
    logits = logits * (LOGIT_MARGIN / margin)
    pseudo_labels = (SHARPENING_EXPONENT * (logits + compute_prior_bias(logits, class_priors))).softmax(1)

    samples = labelled + unlabelled
    targets = torch.cat([torch.nn.functional.one_hot(labels, samples.class_count), pseudo_labels])
    weights = torch.ones(len(samples))
    weights[: len(labels)] = _LABEL_WEIGHT
    scores = samples.logits / target.logits_per_score
    residuals = targets - 1 / samples.class_count - scores
    ridge = ResidualRidge(target.build_design_matrix(samples), weights)
    regression = replace(target.build_correction(ridge.fit(residuals)), logit_scale=1 / target.logits_per_score)
    scale = margin / compute_top_margin(scores + ridge.predict_held_out(residuals))
    return (correction + regression * scale) * 0.5


def apply_self_training(target: TargetDomain, matched: Correction) -> Correction:
    """Self-train from `matched`, the result of `match_class_priors`, and preserve its predicted class fractions.

    A site's rows cluster by class, so their pseudo-labels correct each other. Let S be the unadapted logits, centered
    and in units of ridge scores. From the logits Z of `matched`, each round computes

        Q = sinkhorn(softmax(Z / temperature), class_fractions)    the pseudo-labels
        Z = S + the leave-one-out ridge predictions of Q − S

    The result is a convex combination of `matched` and of the last regression, at the scale of the former.

    References:
        Scudder, 1965, "Probability of error of some adaptive pattern-recognition machines".
        Asano, Rupprecht and Vedaldi, 2020, "Self-labelling via simultaneous clustering and representation learning".
    """
    class_fractions = (_MATCHING_INVERSE_TEMPERATURE * matched.compute_logits(target.samples)).softmax(1).mean(0)
    stride = math.ceil(len(target.samples) / _MAX_SELF_TRAINING_ROW_COUNT)
    samples = target.samples[::stride]
    ridge = ResidualRidge(target.build_design_matrix(samples), torch.ones(len(samples)))
    mean_scores = samples.logits.mean(0) / target.logits_per_score
    centered_scores = samples.logits / target.logits_per_score - mean_scores

    initial_logits = matched.compute_logits(samples)
    scores = initial_logits
    for _ in range(_SELF_TRAINING_ROUND_COUNT):
        inverse_temperature = _PSEUDO_LABEL_LOGIT_STD / compute_logit_std(scores - scores.mean(0))
        probabilities = (scores * inverse_temperature).softmax(1) + 1e-12
        # Without this constraint, the pseudo-labels would collapse to the most frequent classes.
        residuals = _apply_sinkhorn_scaling(probabilities, class_fractions) - centered_scores
        # Leave-one-out, since in-sample predictions would reinforce an incorrect pseudo-label.
        scores = centered_scores + ridge.predict_held_out(residuals)

    regression = target.build_correction(ridge.fit(residuals))
    self_trained = Correction(regression.weight, regression.bias - mean_scores, logit_scale=1 / target.logits_per_score)
    scale = compute_logit_std(initial_logits) / compute_logit_std(scores)
    return matched * _INITIAL_CORRECTION_WEIGHT + self_trained * ((1 - _INITIAL_CORRECTION_WEIGHT) * scale)


def _apply_sinkhorn_scaling(probabilities: Tensor, class_priors: Tensor) -> Tensor:
    """Scale the matrix P of n rows to diag(u) P diag(v), whose rows sum to 1 and have the mean `class_priors`.

    The iteration is u = 1 / (P v), v = n · class_priors / (Pᵀ u), from Sinkhorn and Knopp, 1967, "Concerning
    nonnegative matrices and doubly stochastic matrices".
    """
    column_factors = torch.ones_like(class_priors)
    for _ in range(_SINKHORN_ITERATION_COUNT):
        row_factors = (probabilities @ column_factors).reciprocal()
        column_factors = class_priors * len(probabilities) / (row_factors @ probabilities)
    return torch.nn.functional.normalize(probabilities * column_factors, p=1)


def match_class_priors(
    target: TargetDomain, class_priors: Tensor, metric: str, tolerance: float = EXPLICIT_PRIOR_TOLERANCE
) -> Correction:
    """Fit a bias for each class, so that the predicted class fractions at the site approach `class_priors`.

    With `metric="balanced"`, the bias excludes the log priors, so that it corrects only the site's covariate shift.
    """
    logits = target.samples.logits
    if metric == "balanced":
        log_priors = (class_priors + _EPSILON).log()
        bias = _fit_matching_bias(logits + log_priors, class_priors, tolerance, inverse_temperature=1)
    else:
        bias = _fit_matching_bias(logits, class_priors, tolerance, inverse_temperature=_MATCHING_INVERSE_TEMPERATURE)
    return replace(target.build_identity_correction(), bias=bias - bias.mean())


def _fit_matching_bias(logits: Tensor, class_priors: Tensor, tolerance: float, inverse_temperature: float) -> Tensor:
    """Solve mean softmax(inverse_temperature · (logits + bias)) + penalties · bias = class_priors for the bias.

    This is `_apply_sinkhorn_scaling` in the log domain, with damped steps and an L2 penalty on the bias.
    """
    initial_fractions = (inverse_temperature * logits).softmax(1).mean(0)
    penalties = tolerance * class_priors.maximum(initial_fractions)
    bias = torch.zeros(logits.shape[1])
    for _ in range(_MATCHING_ITERATION_COUNT):
        class_fractions = (inverse_temperature * (logits + bias)).softmax(1).mean(0)
        # The penalty goes to the side of the equation on which it is positive, so that the logarithm exists.
        actual = class_fractions + penalties * bias.clamp(min=0)
        expected = class_priors - penalties * bias.clamp(max=0)
        bias += ((expected + _EPSILON) / (actual + _EPSILON)).log() / max(inverse_temperature, 2)
    return bias


def parse_class_priors(value: str | Mapping[Any, float]) -> dict[str, float]:
    """Convert `value` to fractions by class name. "training" gives an empty dict, since it overrides no prior."""
    if not isinstance(value, str):
        fraction_texts = map(str, dict(value).values())  # `values` is no method on a pandas Series
        pairs = list(zip(to_strings(value.keys()), fraction_texts, strict=True))
    elif value.strip().casefold() == _TRAINING_PRIORS:
        return {}
    else:
        partitions = [entry.rpartition("=") for entry in split_comma_separated(value)]
        pairs = [(name, text) for name, _, text in partitions]
    fractions = {name.strip(): _parse_fraction(text) for name, text in pairs}
    has_valid_names = "" not in fractions and len(fractions) == len(pairs)
    if not fractions or not has_valid_names or any(map(math.isnan, fractions.values())):
        raise ShiftzooError(
            f"`class_priors={value!r}` is invalid. Pass {_TRAINING_PRIORS!r}, or CLASS=SHARE pairs such as "
            "good=0.95,defective=0.05, with each class once and each share from 0 to 1."
        )
    return fractions


def split_comma_separated(text: str) -> list[str]:
    """Split `text` as one CSV row, so that an entry in quotes may contain a comma. Blank entries are dropped."""
    entries = next(csv.reader([text], skipinitialspace=True), [])
    return [entry for entry in entries if entry.strip()]


def _parse_fraction(text: str) -> float:
    """Parse a fraction from 0 to 1, such as "0.05" or "5%". Return NaN for any other `text`."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        return math.nan
    fraction = number / 100 if "%" in text else number
    return fraction if 0 <= fraction <= 1 else math.nan


def complete_class_priors(
    explicit_priors: Mapping[str, float], classes: Sequence[str], training_priors: np.ndarray
) -> np.ndarray:
    """Return a prior for each of `classes`. Those not in `explicit_priors` split the remainder by `training_priors`."""
    names = list(explicit_priors)
    class_indices = match_names(names, classes)
    unknown_names = np.array(names)[class_indices < 0].tolist()
    if unknown_names:
        raise build_unknown_name_error("class in `class_priors=`:", unknown_names[0], classes)
    priors = training_priors.astype(float)
    priors[class_indices] = 0
    remainder = 1 - sum(explicit_priors.values())
    has_unassigned_remainder = remainder > _PRIOR_SUM_TOLERANCE and not priors.any()
    if remainder < -_PRIOR_SUM_TOLERANCE or has_unassigned_remainder:
        raise ShiftzooError(f"The fractions in `class_priors=` add up to {1 - remainder:g}. They must add up to 1.")
    priors *= max(remainder, 0) / (priors.sum() or 1)
    priors[class_indices] = list(explicit_priors.values())
    return priors / priors.sum()
