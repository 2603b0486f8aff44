"""Whitening of features with the moments of the training rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from shiftzoo.stats.regression import Moments, compute_mean_variance


def compute_logit_std(logits: Tensor) -> float:
    """Compute the root mean square of `logits`, of shape (row_count, class_count), after centering each row.

    The result is at least 1e-6, so it is safe to divide by.
    """
    centered = logits - logits.mean(1, keepdim=True)
    return max(float(centered.square().mean().sqrt()), 1e-6)


def compute_top_margin(logits: Tensor) -> float:
    """Compute by how much a row's largest logit exceeds the mean of its others, on average. It is at least 1e-6."""
    class_count = logits.shape[1]
    margin = (logits.amax(1) - logits.mean(1)).mean() * class_count / max(class_count - 1, 1)
    return max(float(margin), 1e-6)


@dataclass(frozen=True)
class SourceStatistics:
    """The float32 statistics of the training rows that adaptation to a new domain uses.

    A row x is whitened as (x − μ)·A, where AAᵀ = (C + c·I)⁻¹, C is the covariance, and c is the mean of its diagonal.
    """

    mean: Tensor  # μ, of shape (width,)
    whitening_matrix: Tensor  # A, of shape (width, width)
    class_means: Tensor  # whitened, of shape (class_count, width)
    weight: Tensor  # of the ridge classifier on whitened rows, Aᵀ cov(X, Y), of shape (width, class_count)
    total_variance: float  # the mean squared norm of a whitened row, tr(AᵀCA)

    @classmethod
    def from_moments(cls, moments: Moments) -> SourceStatistics:
        """Compute the statistics from the `moments` of the training rows."""
        covariance = moments.compute_covariance()
        width = len(covariance)
        mean_variance = compute_mean_variance(covariance, moments.mean)
        regularized_covariance = (covariance / mean_variance).float()
        regularized_covariance.diagonal().add_(1)
        cholesky_factor = torch.linalg.cholesky(regularized_covariance)
        inverse_factor = torch.linalg.solve_triangular(cholesky_factor, torch.eye(width), upper=False)
        whitening_matrix = inverse_factor.T / float(mean_variance.sqrt())

        weight = whitening_matrix.T @ moments.compute_label_covariance().float()
        class_priors = moments.class_priors.float().clamp(min=1e-12)
        class_means = weight.T / class_priors[:, None]
        # The whitened covariance is I − L⁻¹L⁻ᵀ, where L is `cholesky_factor`.
        total_variance = max(width - float(inverse_factor.square().sum()), 1e-6)
        return cls(moments.mean.float(), whitening_matrix, class_means, weight, total_variance)

    def whiten(self, features: Tensor) -> Tensor:
        """Whiten `features`, of shape (row_count, width)."""
        return (features - self.mean) @ self.whitening_matrix

    def pad_columns(self, count: int) -> SourceStatistics:
        """Return the statistics of rows that have `count` more columns at their end, which whitening ignores."""
        whitening_matrix = pad(self.whitening_matrix, (0, 0, 0, count))
        return replace(self, mean=pad(self.mean, (0, count)), whitening_matrix=whitening_matrix)

    def select_classes(self, class_indices: Tensor) -> SourceStatistics:
        """Return the statistics of only the classes `class_indices`, in that order."""
        return replace(self, class_means=self.class_means[class_indices], weight=self.weight[:, class_indices])

    def compute_logits_per_score(self, whitened: Tensor, logits: Tensor) -> float:
        """Compute the factor from ridge scores to a head's logits, as the ratio of their standard deviations.

        `whitened`, of shape (row_count, width), and `logits`, of shape (row_count, class_count), are of the same rows.
        """
        ridge_scores = whitened @ self.weight
        return compute_logit_std(logits) / compute_logit_std(ridge_scores)
