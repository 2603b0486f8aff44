"""Regularized Gaussian models of features, which stay invertible with fewer rows than columns.

Throughout, `features` has shape (row_count, width).
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftzoo.stats.regression import Moments, Ridge, Spectrum, compute_mean_variance

# The fraction of a training row's residual that a principal subspace explains grows with rank / row_count.
ROWS_PER_COMPONENT = 100
# Each column's variance is increased by this fraction of the mean variance, and by more if there are few rows.
_VARIANCE_SHRINKAGE = 0.1
_NOISE_MARGIN = 1.2  # the factor by which a kept eigenvalue exceeds the Marchenko-Pastur edge
_OVERSAMPLING = 8  # extra columns in subspace iteration
_POWER_ITERATION_COUNT = 4


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian with the shrunk covariance Σ = (1 − s)·S + s·v·I, in float32.

    S is the sample covariance, v is the mean of its diagonal, and s is the shrinkage of Ledoit and Wolf, 2004, "A
    Well-Conditioned Estimator for Large-Dimensional Covariance Matrices".

    Σ is stored through A = (1 − s)·XᵀX / row_count + s·v·I, which shares its eigenvectors with XᵀX. Centering is a
    rank-one update of the precision: Σ⁻¹ = A⁻¹ + ccᵀ.
    """

    mean: Tensor  # μ, of shape (width,)
    basis: Tensor  # orthonormal eigenvectors of A, of shape (width, rank)
    variances: Tensor  # their eigenvalues, of shape (rank,)
    floor: Tensor  # s·v, the variance in every direction orthogonal to the basis
    correction: Tensor  # c, of shape (width,)
    log_determinant: Tensor  # log det Σ

    @classmethod
    def fit(cls, features: Tensor, spectrum: Spectrum | None = None) -> Gaussian:
        """Fit the Gaussian to `features`. Pass their `spectrum` if it is already computed."""
        spectrum = spectrum or Spectrum.from_features(features)
        row_count, width = features.shape
        mean = features.mean(0, dtype=torch.float64)
        squared_norms = (features - mean.to(features.dtype)).double().square().sum(1)
        second_moments = spectrum.eigenvalues / row_count
        projected_mean = spectrum.eigenvectors.T @ mean
        min_variance = 1e-10 * float(mean.square().mean()) + 1e-30
        mean_variance = (squared_norms.mean() / width).clamp(min=min_variance)

        # The squared Frobenius norms of S = XᵀX / row_count − μμᵀ, and of S − v·I.
        cross_term = (second_moments * projected_mean.square()).sum()
        covariance_norm = second_moments.square().sum() - 2 * cross_term + mean.square().sum().square()
        dispersion = (covariance_norm - width * mean_variance.square()).clamp(min=1e-300)
        estimation_error = (squared_norms.square().mean() - covariance_norm) / row_count
        shrinkage = (estimation_error / dispersion).clamp(1e-6, 1)

        sample_fraction = 1 - shrinkage
        floor = shrinkage * mean_variance
        variances = sample_fraction * second_moments + floor
        # det Σ / det A, which is also the denominator of the Sherman-Morrison formula.
        determinant_ratio = (1 - sample_fraction * (projected_mean.square() / variances).sum()).clamp(min=1e-14)
        correction = spectrum.eigenvectors @ (projected_mean / variances) * (sample_fraction / determinant_ratio).sqrt()
        log_determinant = variances.log().sum() + (width - len(variances)) * floor.log() + determinant_ratio.log()
        return cls(
            mean=mean.float().contiguous(),
            basis=spectrum.eigenvectors.float().contiguous(),
            variances=variances.float().contiguous(),
            floor=floor.float(),
            correction=correction.float().contiguous(),
            log_determinant=log_determinant.float(),
        )

    def compute_squared_distances(self, features: Tensor) -> Tensor:
        """Compute each row's squared Mahalanobis distance (x − μ)ᵀΣ⁻¹(x − μ), of shape (row_count,)."""
        centered = features - self.mean
        squared_projections = (centered @ self.basis).square_()
        distances = squared_projections @ self.variances.reciprocal() + (centered @ self.correction).square()
        width, rank = self.basis.shape
        if rank < width:
            squared_residuals = (centered.square().sum(1) - squared_projections.sum(1)).clamp(min=0)
            distances += squared_residuals / self.floor
        return distances

    def compute_log_densities(self, features: Tensor) -> Tensor:
        """Compute each row's −½ ((x − μ)ᵀΣ⁻¹(x − μ) + log det Σ + width·log 2π), of shape (row_count,)."""
        width = len(self.mean)
        return -0.5 * (self.compute_squared_distances(features) + self.log_determinant + width * math.log(2 * math.pi))

    def sample(self, row_count: int, generator: torch.Generator) -> Tensor:
        """Draw samples of shape (row_count, width)."""
        components = torch.randn(row_count, len(self.variances), generator=generator)
        noise = torch.randn(row_count, len(self.mean), generator=generator)
        component_stds = (self.variances - self.floor).clamp(min=0).sqrt()
        samples = (components * component_stds) @ self.basis.T + noise * self.floor.sqrt()
        # `samples` have covariance A. Conditioning on cᵀx + ε = 0, for standard normal ε, adds ccᵀ to the precision.
        observations = samples @ self.correction + torch.randn(row_count, generator=generator)
        cross_covariance = self.basis @ ((self.basis.T @ self.correction) * self.variances)
        observation_variance = 1 + self.correction @ cross_covariance
        return self.mean + samples - observations[:, None] * cross_covariance / observation_variance


@dataclass(frozen=True)
class LowRankGaussian:
    """Probabilistic PCA on standardized columns, in float32.

    z = (x − mean) / scale has the covariance Σ = basis·diag(variances − floor)·basisᵀ + floor·I. See Tipping and
    Bishop, 1999, "Probabilistic Principal Component Analysis".
    """

    mean: Tensor  # shape (width,)
    scale: Tensor  # the divisor of each column, of shape (width,)
    basis: Tensor  # orthonormal principal components, of shape (width, rank)
    variances: Tensor  # along the basis, of shape (rank,)
    floor: Tensor  # the variance in every direction orthogonal to the basis

    @classmethod
    def from_covariance(cls, mean: Tensor, covariance: Tensor, row_count: float) -> LowRankGaussian:
        """Fit the model to the `mean`, of shape (width,), and `covariance`, of shape (width, width), of some rows.

        The rank is at most `row_count / ROWS_PER_COMPONENT`.
        """
        shrinkage = _VARIANCE_SHRINKAGE + ROWS_PER_COMPONENT / row_count
        added_variance = shrinkage * compute_mean_variance(covariance, mean)
        scale = (covariance.diagonal().clamp(min=0) + added_variance).sqrt()
        standardized_covariance = covariance / scale / scale[:, None]
        basis, variances, floor = truncate_covariance(standardized_covariance.float(), row_count)
        return cls(mean=mean.float(), scale=scale.float(), basis=basis, variances=variances, floor=floor)

    def compute_squared_distances(self, features: Tensor) -> Tensor:
        """Compute each row's squared Mahalanobis distance zᵀΣ⁻¹z, of shape (row_count,)."""
        standardized = (features - self.mean) / self.scale
        isotropic_distances = standardized.square().sum(1) / self.floor
        if not len(self.variances):
            return isotropic_distances
        precision_reductions = 1 / self.floor - 1 / self.variances
        squared_projections = (standardized @ self.basis).square()
        return (isotropic_distances - squared_projections @ precision_reductions).clamp(min=0)

    def sample(self, row_count: int, generator: torch.Generator) -> Tensor:
        """Draw samples of shape (row_count, width)."""
        components = torch.randn(row_count, len(self.variances), generator=generator)
        noise = torch.randn(row_count, len(self.mean), generator=generator)
        component_stds = (self.variances - self.floor).sqrt()
        standardized = (components * component_stds) @ self.basis.T + noise * self.floor.sqrt()
        return self.mean + self.scale * standardized


def truncate_covariance(covariance: Tensor, row_count: float) -> tuple[Tensor, Tensor, Tensor]:
    """Approximate `covariance` as basis·diag(variances − floor)·basisᵀ + floor·I by randomized subspace iteration.

    Args:
        covariance: A float32 matrix of shape (width, width).
        row_count: The number of rows from which it was estimated, which limits the rank.

    Returns:
        The leading eigenvectors, of shape (width, rank); their eigenvalues in descending order, of shape (rank,);
        and the floor, which is the mean of the other eigenvalues.
    """
    width = len(covariance)
    max_rank = min(int(row_count) // ROWS_PER_COMPONENT, width - 1)
    generator = torch.Generator().manual_seed(0)
    subspace = torch.randn(width, min(max_rank + _OVERSAMPLING, width), generator=generator)
    for _ in range(_POWER_ITERATION_COUNT):
        subspace = torch.linalg.qr(covariance @ subspace).Q
    eigenvalues, rotation = torch.linalg.eigh(subspace.T @ covariance @ subspace)

    # A component below the Marchenko-Pastur edge is sampling noise, and describes only the training rows themselves.
    mean_variance = covariance.diagonal().mean()
    noise_edge = mean_variance * (1 + (width / row_count) ** 0.5) ** 2
    signal_count = int((eigenvalues > _NOISE_MARGIN * noise_edge).sum())
    rank = min(max_rank, signal_count)
    basis = (subspace @ rotation.flip(1)[:, :rank]).contiguous()
    variances = eigenvalues.flip(0)[:rank]
    min_floor = 1e-3 * float(mean_variance) + 1e-6
    floor = ((covariance.trace() - variances.sum()) / (width - rank)).clamp(min=min_floor)
    return basis, variances.maximum(floor), floor


def truncate_gaussian(gaussian: Gaussian, row_count: float) -> tuple[LowRankGaussian, float]:
    """Convert a full-rank `gaussian`, which was fitted on about `row_count` rows, to a low-rank one.

    Returns:
        The low-rank Gaussian, and the factor by which it changes the mean squared distance of held-out rows.
    """
    width, stored_rank = gaussian.basis.shape
    basis = gaussian.basis.double()
    floor = gaussian.floor.double()
    correction = gaussian.correction.double()
    identity = torch.eye(width, dtype=torch.float64)
    uncentered = (basis * (gaussian.variances - floor)) @ basis.T + floor * identity
    # The Sherman-Morrison formula: Σ = A − (Ac)(Ac)ᵀ / (1 + cᵀAc).
    update = uncentered @ correction
    covariance = uncentered - torch.outer(update, update) / (1 + correction @ update)
    truncated = LowRankGaussian.from_covariance(gaussian.mean.double(), covariance, stored_rank)

    # Generalized cross-validation: a held-out row is farther than a training row by 1 / (1 − mean leverage).
    row_count = stored_rank if stored_rank < width else max(row_count, width)
    degrees_of_freedom = float((1 - floor / gaussian.variances).sum())
    mean_leverage = degrees_of_freedom / row_count
    unshrunk_fraction = max(1 - float(floor / covariance.diagonal().mean()), 1e-3)
    full_rank_distance = degrees_of_freedom / unshrunk_fraction / max(1 - mean_leverage, 1e-2)
    truncated_distance = width * (1 + 2 * (len(truncated.variances) + 1) / row_count)
    return truncated, truncated_distance / max(full_rank_distance, 1.0)


def truncate_moments(moments: Moments, is_hidden_class: Tensor) -> Moments:
    """Build moments with a low-rank covariance C, whose class sums reveal no more than the ridge classifier does.

    cov(X, Y) becomes (C + c·I)·B, where B is the ridge weight of `moments` and c is their mean variance. Classes where
    `is_hidden_class`, of shape (class_count,), is true get the mean of all rows.
    """
    covariance = moments.compute_covariance()
    mean_variance = compute_mean_variance(covariance, moments.mean)
    basis, variances, floor = truncate_covariance((covariance / mean_variance).float(), float(moments.total_weight))
    normalized_covariance = (basis * (variances - floor)) @ basis.T + floor * torch.eye(len(covariance))
    low_rank_covariance = mean_variance * normalized_covariance.double()

    ridge_weight, _ = Ridge(moments).solve()
    ridge_weight = remove_columns(ridge_weight, is_hidden_class).double()
    label_covariance = low_rank_covariance @ ridge_weight + mean_variance * ridge_weight
    return replace(
        moments,
        gram=moments.total_weight * low_rank_covariance.addr(moments.mean, moments.mean),
        class_sums=moments.total_weight * label_covariance.addr(moments.mean, moments.class_priors),
    )


def remove_columns(weight: Tensor, is_removed: Tensor) -> Tensor:
    """Zero the columns where `is_removed` is true, and center the others, whose sum would reveal the removed ones.

    `weight` has shape (..., class_count), and `is_removed` has shape (class_count,).
    """
    centered = weight - weight[..., ~is_removed].mean(-1, keepdim=True)
    return centered.masked_fill(is_removed, 0)
