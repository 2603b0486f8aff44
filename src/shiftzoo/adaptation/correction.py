"""Linear corrections of a site's logits, and how to learn one: ridge regression on the classifier's residuals.

The rows are in whitened coordinates, where ridge scores are dot products.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shiftzoo.stats.uncertainty import compute_row_weights
from shiftzoo.stats.whitening import SourceStatistics, compute_top_margin

_LABEL_PRECISIONS = (0.03, 1, 30)  # relative to a coefficient's prior. At 1, a label halves its own row's residual
_OVERRULING_MARGIN = 4  # in ridge scores
_LOG_LOGIT_SCALES = torch.linspace(-2, 2.5, 10)  # searched under a standard normal prior
_LABEL_NOISE_RATE = 0.02  # bounds a row's log likelihood, so that one incorrect label cannot decide a comparison


@dataclass(frozen=True)
class WhitenedSamples:
    """Some rows of a site. `+` concatenates them.

    Attributes:
        features: Whitened by the moments of the training rows, of shape (row_count, width).
        logits: Of the unadapted classifier, of shape (row_count, class_count).
    """

    features: Tensor
    logits: Tensor

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, indices: Tensor | slice) -> WhitenedSamples:
        return WhitenedSamples(self.features[indices], self.logits[indices])

    def __add__(self, other: WhitenedSamples) -> WhitenedSamples:
        return WhitenedSamples(torch.cat([self.features, other.features]), torch.cat([self.logits, other.logits]))

    @property
    def class_count(self) -> int:
        """The number of columns of `logits`."""
        return self.logits.shape[1]


@dataclass(frozen=True)
class Correction:
    """The map logit_scale · logits + features · weight + bias, on `WhitenedSamples`. `+` and `*` act on its output.

    Attributes:
        weight: Of shape (width, class_count).
        bias: Of shape (class_count,).
        logit_scale: The factor on the unadapted logits.
    """

    weight: Tensor
    bias: Tensor
    logit_scale: float = 1.0

    def __add__(self, other: Correction) -> Correction:
        return Correction(self.weight + other.weight, self.bias + other.bias, self.logit_scale + other.logit_scale)

    def __mul__(self, factor: float) -> Correction:
        return Correction(factor * self.weight, factor * self.bias, factor * self.logit_scale)

    def compute_logits(self, samples: WhitenedSamples) -> Tensor:
        """Compute the corrected logits, of shape (row_count, class_count)."""
        return self.logit_scale * samples.logits + samples.features @ self.weight + self.bias

    def to_layer(self, source: SourceStatistics) -> tuple[Tensor, Tensor]:
        """Convert `weight` and `bias` to a linear layer on the features that `source` whitens."""
        weight = source.whitening_matrix @ self.weight
        return weight, self.bias - source.mean @ weight


@dataclass(frozen=True)
class TargetDomain:
    """A site, and the design matrix of the regressions on its rows.

    Attributes:
        source: The statistics of the training rows.
        samples: A random sample of the site's rows, labelled or not.
        logits_per_score: The factor from ridge scores to logits.
        intercept_scale: The constant column of the design matrix. At 0, a regression cannot shift the mean logits.
    """

    source: SourceStatistics
    samples: WhitenedSamples
    logits_per_score: float
    intercept_scale: float = 1.0

    @cached_property
    def mean(self) -> Tensor:
        """The mean of the whitened features, of shape (width,)."""
        return self.samples.features.mean(0)

    @cached_property
    def total_variance(self) -> float:
        """The mean squared distance from `mean`. That of the training rows is a prior with the weight of one row."""
        sum_of_squares = float((self.samples.features - self.mean).square().sum())
        return (sum_of_squares + self.source.total_variance) / len(self.samples)

    def build_design_matrix(self, samples: WhitenedSamples) -> Tensor:
        """Center `samples`, scale them to about unit norm and append the intercept, to shape (row_count, width + 1)."""
        standardized = (samples.features - self.mean) / self.total_variance**0.5
        intercept = torch.full((len(samples), 1), self.intercept_scale)
        return torch.cat([standardized, intercept], 1)

    def build_correction(self, coefficients: Tensor) -> Correction:
        """Convert `coefficients` on the design matrix, of shape (width + 1, class_count). `logit_scale` is 0."""
        weight = coefficients[:-1] / self.total_variance**0.5
        bias = self.intercept_scale * coefficients[-1] - self.mean @ weight
        return Correction(weight, bias, logit_scale=0.0)

    def build_identity_correction(self) -> Correction:
        """Build the correction that leaves the logits unchanged."""
        class_count = self.samples.class_count
        return Correction(weight=torch.zeros(len(self.mean), class_count), bias=torch.zeros(class_count))


class ResidualRidge:
    """The ridge regression B = (XᵀWX + I)⁻¹ XᵀWR, for any residuals R of shape (row_count, class_count).

    References:
        Hoerl and Kennard, 1970, "Ridge regression: biased estimation for nonorthogonal problems".
    """

    def __init__(self, design: Tensor, weights: Tensor) -> None:
        """Solve the smaller of the primal and the dual system. `design` is X, and `weights` the diagonal of W."""
        self._design = design
        sqrt_weights = weights.sqrt()
        weighted = design * sqrt_weights[:, None]
        row_count, width = design.shape
        if row_count < width:
            cholesky_factor = torch.linalg.cholesky(weighted @ weighted.T + torch.eye(row_count))
            solution = torch.cholesky_solve(weighted, cholesky_factor).T
        else:
            cholesky_factor = torch.linalg.cholesky(weighted.T @ weighted + torch.eye(width))
            solution = torch.cholesky_solve(weighted.T, cholesky_factor)
        self._projection = solution * sqrt_weights  # from R to B

    def fit(self, residuals: Tensor) -> Tensor:
        """Compute B, of shape (width, class_count)."""
        return self._projection @ residuals

    def predict_held_out(self, residuals: Tensor, unit_ids: np.ndarray | None = None) -> Tensor:
        """Predict each row's residuals from a fit without its unit, or by default without that row.

        No refit is needed. With the hat matrix H and the in-sample errors E = (I − H) R, the held-out errors of the
        rows g of one unit are (I − H[g, g])⁻¹ E[g].

        References:
            An, Liu and Venkatesh, 2007, "Fast cross-validation algorithms for least squares support vector machine
            and kernel ridge regression".
        """
        errors = residuals - self._design @ self.fit(residuals)
        leverages = (self._design * self._projection.T).sum(1, keepdim=True)
        held_out_errors = errors / (1 - leverages)
        if unit_ids is not None:
            for unit_id in np.flatnonzero(np.bincount(unit_ids) > 1):
                indices = torch.as_tensor(np.flatnonzero(unit_ids == unit_id))
                hat_block = self._design[indices] @ self._projection[:, indices]
                held_out_errors[indices] = torch.linalg.solve(torch.eye(len(indices)) - hat_block, errors[indices])
        return residuals - held_out_errors


def compute_label_weights(labels: Tensor, metric: str) -> Tensor:
    """Compute the weight of each of `labels` under `metric`. Their mean is 1."""
    normalized_weights = compute_row_weights(np.zeros(len(labels), dtype=int), labels.numpy(), metric)
    return torch.as_tensor(len(labels) * normalized_weights).float()


def compute_scale_posteriors(logits: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Find the most probable factor on each candidate's held-out `logits`, of shape (candidate, row, class).

    Returns:
        The factors, and the log posteriors at them, each of shape (candidate_count,).
    """
    class_count = logits.shape[2]
    log_posteriors = []
    for log_scale in _LOG_LOGIT_SCALES:
        label_probabilities = (log_scale.exp() * logits).softmax(2)[:, torch.arange(len(labels)), labels]
        log_likelihoods = (label_probabilities + _LABEL_NOISE_RATE / class_count).log() @ weights
        log_posteriors.append(log_likelihoods - log_scale.square() / 2)
    best_log_posteriors, scale_indices = torch.stack(log_posteriors).max(0)
    return _LOG_LOGIT_SCALES[scale_indices].exp(), best_log_posteriors


@dataclass(frozen=True)
class LabelFit:
    """A correction, and for each row that it was fitted to, the logits from a fit without that row's unit."""

    correction: Correction
    held_out_logits: Tensor


def fit_correction(
    target: TargetDomain,
    initial: Correction,
    samples: WhitenedSamples,
    labels: Tensor,
    weights: Tensor,
    unit_ids: np.ndarray | None = None,
) -> LabelFit:
    """Regress the residuals R = margin · (Y − 1 / class_count) − Z, of one-hot `labels` Y and `initial` logits Z.

    The regressions for `_LABEL_PRECISIONS` and two margins are averaged by their held-out likelihood. The margin of a
    ridge target lets the labels overrule Z. That of Z itself leaves a correct row almost no residual, so it does not
    favor the classes that happen to have a label.

    Args:
        target: The site.
        initial: Gives Z.
        samples: The labelled rows.
        labels: The class index of each.
        weights: The weight of each, which is 1 for a typical label.
        unit_ids: The unit of each. By default, each row is a unit.
    """
    design = target.build_design_matrix(samples)
    ridges = [ResidualRidge(design, precision * weights) for precision in _LABEL_PRECISIONS]
    initial_logits = initial.compute_logits(samples)
    centered_labels = torch.nn.functional.one_hot(labels, samples.class_count) - 1 / samples.class_count
    margins = [target.logits_per_score, compute_top_margin(initial.compute_logits(target.samples))]
    if (centered_labels * initial_logits).sum() < 0:  # Z is worse than chance, as where two classes are swapped
        margins.append(_OVERRULING_MARGIN * target.logits_per_score)
    margin_residuals = [margin * centered_labels - initial_logits for margin in margins]
    candidates = list(itertools.product(ridges, margin_residuals))
    predicted_residuals = torch.stack([ridge.predict_held_out(residuals, unit_ids) for ridge, residuals in candidates])
    held_out_logits = initial_logits + predicted_residuals

    scales, log_posteriors = compute_scale_posteriors(held_out_logits, labels, weights)
    candidate_weights = scales * log_posteriors.softmax(0)
    candidate_coefficients = torch.stack([ridge.fit(residuals) for ridge, residuals in candidates])
    coefficients = torch.tensordot(candidate_weights, candidate_coefficients, dims=1)
    return LabelFit(
        correction=target.build_correction(coefficients) + initial * float(candidate_weights.sum()),
        held_out_logits=torch.tensordot(candidate_weights, held_out_logits, dims=1),
    )
