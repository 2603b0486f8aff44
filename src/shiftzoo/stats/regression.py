"""Linear regression on one-hot labels: sufficient statistics, a ridge solver and Bayesian evidence.

In the formulas, X is the feature matrix, of shape (row_count, width), and Y holds the one-hot labels, of shape
(row_count, class_count). In the signatures, `features` is X, and `labels` holds class indices, of shape (row_count,).
"""

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_GRAM_PANEL_WIDTH = 256

# From this ridge strength up, the error of a float32 Cholesky factor is no larger than that of the float32 products
# from which the moments were computed.
_MIN_FLOAT32_STRENGTH = 0.01

_MAX_EVIDENCE_ITERATIONS = 200
_EVIDENCE_TOLERANCE = 1e-4  # on the relative change of α/β
_EPSILON = 1e-12


@dataclass(frozen=True)
class Moments:
    """Sufficient statistics of weighted least squares, in float64. W is the diagonal matrix of row weights.

    They are additive, so the moments of any set of domains are the sum of the moments of each.
    """

    gram: Tensor  # XᵀWX, of shape (width, width)
    class_sums: Tensor  # XᵀWY, of shape (width, class_count)
    class_weights: Tensor  # the column sums of WY, of shape (class_count,)

    @classmethod
    def from_features(
        cls, features: Tensor, labels: Tensor, class_count: int, weights: Tensor | None = None
    ) -> Moments:
        """Compute the moments of labeled rows. `weights` has shape (row_count,), and defaults to ones."""
        weights = features.new_ones(len(features)) if weights is None else weights.to(features.dtype)
        # Products of centered rows avoid cancellation in float32. The center is added back in float64.
        center = features.mean(0)
        sqrt_weights = weights.sqrt()[:, None]
        weighted_rows = (features - center).mul_(sqrt_weights)
        gram = _compute_gram(weighted_rows).double()
        weighted_rows.mul_(sqrt_weights)
        centered_sums = _sum_by_class(weighted_rows, labels, class_count).T.double()
        class_weights = centered_sums.new_zeros(class_count).index_add_(0, labels, weights.double())

        center = center.double()
        class_sums = centered_sums + center[:, None] * class_weights
        gram.addr_(center, class_sums.sum(1))
        gram.addr_(centered_sums.sum(1), center)
        return cls(gram=gram, class_sums=class_sums, class_weights=class_weights)

    def __add__(self, other: Moments) -> Moments:
        return Moments(
            gram=self.gram + other.gram,
            class_sums=self.class_sums + other.class_sums,
            class_weights=self.class_weights + other.class_weights,
        )

    def to(self, device: torch.device) -> Moments:
        """Return these moments on `device`."""
        return Moments(
            gram=self.gram.to(device),
            class_sums=self.class_sums.to(device),
            class_weights=self.class_weights.to(device),
        )

    def pad_classes(self, class_count: int) -> Moments:
        """Return these moments with empty classes appended, up to `class_count`."""
        padding = (0, class_count - len(self.class_weights))
        return Moments(
            gram=self.gram, class_sums=pad(self.class_sums, padding), class_weights=pad(self.class_weights, padding)
        )

    @property
    def total_weight(self) -> Tensor:
        """The sum n of the row weights, a scalar."""
        return self.class_weights.sum()

    @property
    def mean(self) -> Tensor:
        """The weighted mean μ of the rows, of shape (width,)."""
        return self.class_sums.sum(1) / self.total_weight

    @property
    def class_priors(self) -> Tensor:
        """The fraction π of the total weight in each class, of shape (class_count,)."""
        return self.class_weights / self.total_weight

    def compute_covariance(self) -> Tensor:
        """Compute cov(X) = XᵀWX / n − μμᵀ, of shape (width, width)."""
        return (self.gram / self.total_weight).addr_(self.mean, self.mean, alpha=-1)

    def compute_label_covariance(self) -> Tensor:
        """Compute cov(X, Y) = XᵀWY / n − μπᵀ, of shape (width, class_count)."""
        return self.class_sums / self.total_weight - self.mean[:, None] * self.class_priors


def sum_moments(moments: Iterable[Moments]) -> Moments:
    """Sum `moments`, which must not be empty."""
    return functools.reduce(operator.add, moments)


def _compute_gram(features: Tensor) -> Tensor:
    """Compute XᵀX, of shape (width, width), with little over half the operations of a general product.

    PyTorch has no symmetric product, so each column panel of the lower triangle is computed and then mirrored.
    """
    width = features.shape[1]
    gram = features.new_empty(width, width)
    for start in range(0, width, _GRAM_PANEL_WIDTH):
        stop = start + _GRAM_PANEL_WIDTH
        panel = features[:, start:].T @ features[:, start:stop]
        gram[start:, start:stop] = panel
        gram[start:stop, start:] = panel.T
    return gram


def _sum_by_class(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Compute YᵀX, of shape (class_count, width)."""
    return features.new_zeros(class_count, features.shape[1]).index_add_(0, labels, features)


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Compute each class's mean row, of shape (class_count, width). A class with no rows gets zeros."""
    row_counts = torch.bincount(labels, minlength=class_count).clamp(min=1)
    return _sum_by_class(features, labels, class_count) / row_counts[:, None]


def compute_mean_variance(covariance: Tensor, mean: Tensor) -> Tensor:
    """Compute the scalar tr(covariance) / width. `covariance` has shape (width, width), and `mean` (width,)."""
    # A lower bound at the level of float32 rounding keeps the system solvable for constant features.
    min_variance = 1e-12 * float(mean.square().mean()) + 1e-30
    return covariance.diagonal().mean().clamp(min=min_variance)


class Ridge:
    """A ridge classifier, with the weight B = (C + strength·c·I + c·width·penalty)⁻¹ cov(X, Y).

    C is cov(X), and c is the mean of its diagonal, which makes `strength` independent of the features' scale.

    Args:
        moments: The moments of the training rows.
        penalty: A quadratic penalty on B, of shape (width, width).
        column_mask: A mask of shape (width,). Features where it is false get zero weight.
    """

    def __init__(self, moments: Moments, penalty: Tensor | None = None, column_mask: Tensor | None = None) -> None:
        self._mean = moments.mean
        self._class_priors = moments.class_priors
        covariance = moments.compute_covariance()
        mean_variance = compute_mean_variance(covariance, self._mean)
        system = covariance.div_(mean_variance)
        target = moments.compute_label_covariance() / mean_variance
        if penalty is not None:
            system += len(system) * penalty
        if column_mask is not None:
            system = system * column_mask * column_mask[:, None]
            target = target * column_mask[:, None]
        self._system = system
        self._target = target

    def solve(self, strength: float = 1.0) -> tuple[Tensor, Tensor]:
        """Solve for the float32 weight B, of shape (width, class_count), and bias π − μᵀB, of shape (class_count,)."""
        dtype = torch.float32 if strength >= _MIN_FLOAT32_STRENGTH else torch.float64
        system = self._system.to(dtype, copy=True)
        system.diagonal().add_(strength)
        # `system` is symmetric, so its transpose is the same matrix in LAPACK's column-major order.
        cholesky_factor = torch.linalg.cholesky(system.mT)
        forward_solution = torch.linalg.solve_triangular(cholesky_factor, self._target.to(dtype), upper=False)
        weight = torch.linalg.solve_triangular(cholesky_factor.mT, forward_solution, upper=True).float()
        bias = self._class_priors - self._mean @ weight.double()
        return weight, bias.float()


def predict_ridge_out_of_fold(
    features: Tensor,
    labels: np.ndarray,
    class_count: int,
    fold_ids: np.ndarray,
    training_mask: np.ndarray | None = None,
) -> Tensor:
    """Score each row with a ridge classifier that is fitted on the other folds, or on the only fold if there is one.

    Args:
        features: Shape (row_count, width).
        labels: Class indices, of shape (row_count,).
        class_count: The number of classes.
        fold_ids: Each row's fold, of shape (row_count,).
        training_mask: The rows that may be fitted on, of shape (row_count,). The default is all rows.

    Returns:
        Class scores of shape (row_count, class_count), in input order.
    """
    device = features.device
    row_count = len(features)
    label_tensor = torch.tensor(labels, device=device)
    weights = features.new_ones(row_count) if training_mask is None else torch.as_tensor(training_mask, device=device)
    fold_indices = [torch.as_tensor(np.flatnonzero(fold_ids == fold), device=device) for fold in np.unique(fold_ids)]
    fold_moments = [
        Moments.from_features(features[indices], label_tensor[indices], class_count, weights[indices])
        for indices in fold_indices
    ]
    scores = features.new_zeros(row_count, class_count)
    for fold, indices in enumerate(fold_indices):
        other_moments = fold_moments[:fold] + fold_moments[fold + 1 :]
        weight, bias = Ridge(sum_moments(other_moments or fold_moments)).solve()
        scores[indices] = features[indices] @ weight + bias
    return scores


def build_class_score_layer(moments: Moments, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Build a linear layer in which each class scores 0 at the mean of all rows and 1 at the mean of that class.

    Column k of the weight B is divided by (μₖ − μ)ᵀBₖ, or set to zero if that is not positive.

    Args:
        moments: The moments of the training rows.
        weight: B, of shape (width, class_count). The default is the weight of the ridge classifier.

    Returns:
        The float32 weight, of shape (width, class_count), and bias, of shape (class_count,).
    """
    if weight is None:
        weight, _ = Ridge(moments).solve()
    weight = weight.double()
    class_mean_scores = (moments.compute_label_covariance() * weight).sum(0) / moments.class_priors.clamp(min=1e-12)
    weight = weight * torch.where(class_mean_scores > 1e-9, 1 / class_mean_scores, 0)
    bias = -moments.mean @ weight
    return weight.float(), bias.float()


def compute_linear_hsic_penalty(features: Tensor, auxiliary: Tensor, labels: Tensor | None = None) -> Tensor:
    """Compute the matrix P for which tr(BᵀPB) is proportional to the linear-kernel HSIC of XB and `auxiliary`.

    P = KKᵀ / ‖K‖², where K = XᵀA for centered X and A. See Gretton et al., 2005, "Measuring Statistical Dependence
    with Hilbert-Schmidt Norms".

    Args:
        features: X, of shape (row_count, width).
        auxiliary: A, of shape (row_count, auxiliary_width).
        labels: If passed, rows are centered within each class, so that the information in A about the label is not
            penalized.

    Returns:
        P, in float64, with shape (width, width) and unit trace.
    """
    if labels is None:
        labels = torch.zeros(len(features), dtype=torch.long, device=features.device)
    class_count = int(labels.max()) + 1
    centered_features = features - compute_class_means(features, labels, class_count)[labels]
    centered_auxiliary = auxiliary - compute_class_means(auxiliary, labels, class_count)[labels]
    cross_product = centered_features.T @ centered_auxiliary
    normalized = (cross_product / cross_product.norm().clamp(min=1e-30)).double()
    return normalized @ normalized.T


@dataclass(frozen=True)
class Spectrum:
    """The eigendecomposition XᵀX = V diag(λ) Vᵀ, in float64.

    With fewer rows than columns, only the nonzero eigenvalues are kept. Otherwise rank equals width.
    """

    eigenvalues: Tensor  # λ, ascending, of shape (rank,)
    eigenvectors: Tensor  # V, of shape (width, rank)
    row_count: int

    @classmethod
    def from_features(cls, features: Tensor) -> Spectrum:
        """Decompose XᵀX, through XXᵀ if that is the smaller matrix."""
        row_count, width = features.shape
        if row_count >= width:
            constant_labels = torch.zeros(row_count, dtype=torch.long, device=features.device)
            gram = Moments.from_features(features, constant_labels, 1).gram
            eigenvalues, eigenvectors = torch.linalg.eigh(gram)
            return cls(eigenvalues.clamp(min=0), eigenvectors, row_count)
        features = features.double()
        eigenvalues, left_vectors = torch.linalg.eigh(features @ features.T)
        is_nonzero = eigenvalues > 1e-13 * eigenvalues[-1]
        eigenvalues = eigenvalues[is_nonzero]
        eigenvectors = features.T @ (left_vectors[:, is_nonzero] / eigenvalues.sqrt())
        return cls(eigenvalues, eigenvectors, row_count)


@dataclass(frozen=True)
class Evidence:
    """Bayesian linear regression of each column y of Y on X, with w ~ N(0, I/α) and y ~ N(Xw, I/β).

    The precisions `alpha` and `beta` have shape (class_count,). See MacKay, 1992, "Bayesian Interpolation", and You
    et al., 2021, "LogME: Practical Assessment of Pre-trained Models for Transfer Learning".
    """

    spectrum: Spectrum
    projected_targets: Tensor  # VᵀXᵀY, of shape (rank, class_count)
    class_counts: Tensor  # each class's row count, which equals ‖y‖²

    @classmethod
    def from_features(
        cls, features: Tensor, labels: Tensor, class_count: int, spectrum: Spectrum | None = None
    ) -> Evidence:
        """Set up the regression. Pass the `spectrum` of `features` if it is already computed."""
        spectrum = spectrum or Spectrum.from_features(features)
        class_counts = torch.bincount(labels, minlength=class_count).double()
        class_sums = compute_class_means(features.double(), labels, class_count).T * class_counts
        projected_targets = spectrum.eigenvectors.T @ class_sums
        return cls(spectrum, projected_targets, class_counts)

    def maximize(self) -> tuple[Tensor, Tensor]:
        """Find the `alpha` and `beta` of maximum evidence by MacKay's fixed-point iteration.

        With γ = Σ λ / (λ + α/β) and the posterior mean m, it sets α = γ / ‖m‖² and β = (row_count − γ) / ‖y − Xm‖².
        """
        eigenvalues = self.spectrum.eigenvalues[:, None]
        mean_eigenvalue = float(eigenvalues.sum()) / max(len(eigenvalues), 1)
        if mean_eigenvalue == 0:
            mean_eigenvalue = 1.0
        precision_ratio = torch.full_like(self.class_counts, mean_eigenvalue)
        for _ in range(_MAX_EVIDENCE_ITERATIONS):
            coefficients, squared_residuals = self._compute_posterior(precision_ratio)
            degrees_of_freedom = (eigenvalues / (eigenvalues + precision_ratio)).sum(0)
            squared_norms = coefficients.square().sum(0).clamp(min=_EPSILON**2 / mean_eigenvalue)
            alpha = degrees_of_freedom / squared_norms
            beta = (self.spectrum.row_count - degrees_of_freedom).clamp(min=_EPSILON) / squared_residuals
            previous_ratio = precision_ratio
            # A class that X fits exactly, or not at all, reaches these bounds.
            precision_ratio = (alpha / beta).clamp(1e-8 * mean_eigenvalue, 1e8 * mean_eigenvalue)
            relative_change = (precision_ratio / previous_ratio - 1).abs().max()
            if relative_change < _EVIDENCE_TOLERANCE:
                break
        return precision_ratio * beta, beta

    def compute_posterior_weights(self, alpha: Tensor, beta: Tensor) -> Tensor:
        """Compute the posterior mean m = (XᵀX + (α/β)·I)⁻¹ XᵀY, in float32, of shape (width, class_count)."""
        coefficients, _ = self._compute_posterior(alpha / beta)
        return (self.spectrum.eigenvectors @ coefficients).float()

    def compute_log_evidence(self, alpha: Tensor, beta: Tensor) -> Tensor:
        """Compute each class's log marginal likelihood, of shape (class_count,).

        It is ½ (row_count·log(β / 2π) − β‖y − Xm‖² − α‖m‖² − Σ log(1 + λβ/α)).
        """
        coefficients, squared_residuals = self._compute_posterior(alpha / beta)
        normalization = self.spectrum.row_count * (beta / (2 * math.pi)).log()
        regularized_error = beta * squared_residuals + alpha * coefficients.square().sum(0)
        complexity = torch.log1p(self.spectrum.eigenvalues[:, None] * beta / alpha).sum(0)
        return 0.5 * (normalization - regularized_error - complexity)

    def _compute_posterior(self, precision_ratio: Tensor) -> tuple[Tensor, Tensor]:
        """Compute Vᵀm, of shape (rank, class_count), and each class's ‖y − Xm‖², at α/β = `precision_ratio`."""
        eigenvalues = self.spectrum.eigenvalues[:, None]
        coefficients = self.projected_targets / (eigenvalues + precision_ratio)
        explained = (coefficients * (2 * self.projected_targets - eigenvalues * coefficients)).sum(0)
        squared_residuals = (self.class_counts - explained).clamp(min=_EPSILON)
        return coefficients, squared_residuals
