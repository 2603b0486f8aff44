"""The HSIC penalty and the sample reweighting of Chen et al. (2023) as PyTorch modules.

In every function, any leading dimensions are independent batches.
"""

import torch
from torch import Tensor, nn


def compute_squared_distances(x: Tensor) -> Tensor:
    """Compute the squared Euclidean distances between the rows of `x`, with shape (..., row_count, row_count)."""
    # Centering leaves the distances unchanged and reduces the cancellation error of the subtraction below.
    centered = x - x.detach().mean(-2, keepdim=True)
    squared_norms = centered.square().sum(-1, keepdim=True)
    return (squared_norms + squared_norms.mT - 2 * centered @ centered.mT).clamp(min=0)


def compute_gaussian_kernel(x: Tensor, gamma: float | None) -> Tensor:
    """Compute exp(−γ‖a − b‖² / width) for all rows a and b of `x`, which has shape (..., row_count, width).

    If `gamma` is None, use the median heuristic: exp(−‖a − b‖² / the median of ‖a − b‖² over pairs of rows).
    """
    row_count, width = x.shape[-2:]
    distances = compute_squared_distances(x)
    if gamma is not None:
        return (distances * (-gamma / width)).exp()
    row_indices, column_indices = torch.triu_indices(row_count, row_count, offset=1, device=x.device)
    median = distances.detach()[..., row_indices, column_indices].median(-1).values
    bandwidth = median.clamp(min=1e-20)[..., None, None]
    return (distances / -bandwidth).exp()


class HSICPenalty(nn.Module):
    """A penalty on the dependence between logits and an auxiliary model's features (Chen et al., 2023, section 4.1).

    It is the biased HSIC estimate tr(KHLH)/m² (Gretton et al., 2005, "Measuring Statistical Dependence with
    Hilbert-Schmidt Norms"), where K and L are the Gaussian kernel matrices of m rows and H is the centering matrix.
    By default, each kernel's bandwidth is the median squared distance in the batch.

    Args:
        logit_gamma: The paper's γ₁, in the kernel exp(−γ‖a − b‖² / width) on the logits.
        feature_gamma: The paper's γ₂, in the same kernel on the auxiliary model's features.
    """

    def __init__(self, logit_gamma: float | None = None, feature_gamma: float | None = None) -> None:
        super().__init__()
        self.logit_gamma = logit_gamma
        self.feature_gamma = feature_gamma

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        """Compute the penalty to add to a batch's loss. No gradient flows to `features`.

        Args:
            logits: The output of the network in training, of shape (row_count, class_count).
            features: The output of the frozen auxiliary model, of shape (row_count, feature_count).
        """
        if logits.shape[-2] < 2:
            return 0 * logits.sum((-2, -1))  # a zero that still supports `backward`
        dtype = torch.promote_types(logits.dtype, torch.float32)
        with torch.autocast(logits.device.type, enabled=False):
            feature_kernel = compute_gaussian_kernel(features.detach().to(dtype), self.feature_gamma)
            feature_kernel = feature_kernel - feature_kernel.mean(-1, keepdim=True)
            feature_kernel = feature_kernel - feature_kernel.mean(-2, keepdim=True)
            logit_kernel = compute_gaussian_kernel(logits.to(dtype), self.logit_gamma)
            return (logit_kernel * feature_kernel).mean((-2, -1))


def compute_bias_ratios(auxiliary_logits: Tensor, y: Tensor, prior: Tensor) -> Tensor:
    """Compute p(y) / p_c(y | x) for each row. It is large where the auxiliary classifier is wrong.

    Args:
        auxiliary_logits: The logits of p_c, of shape (..., row_count, class_count).
        y: The class codes, of shape (..., row_count).
        prior: The class priors p(y), of shape (class_count,).
    """
    log_probabilities = auxiliary_logits.float().log_softmax(-1)
    losses = -log_probabilities.gather(-1, y[..., None])[..., 0]
    return prior[y] * losses.clamp(max=30).exp()


def compute_reweighted_mean(losses: Tensor, ratios: Tensor, temperature: Tensor | float) -> Tensor:
    """Average `losses` over the last dimension with the weights softmax(`ratios` / `temperature`)."""
    weights = (ratios / temperature).softmax(-1)
    return (weights * losses).sum(-1)


class SampleReweighter(nn.Module):
    """The mean of a batch's losses, weighted by softmax(p(y) / p_c(y | x) / T) (Chen et al., 2023, section 4.2).

    p_c is a classifier on an auxiliary model's features. Train it for only a few steps: if it is confident, a single
    misclassified row gets all the weight of its batch.

    Args:
        class_counts: The number of training rows in each class, which determines p(y).
        temperature: T. A higher value makes the weights more uniform.
    """

    prior: Tensor

    def __init__(self, class_counts: Tensor | list[float], temperature: float = 1.0) -> None:
        super().__init__()
        counts = torch.as_tensor(class_counts, dtype=torch.float32)
        self.register_buffer("prior", counts / counts.sum())
        self.temperature = temperature

    def forward(self, losses: Tensor, auxiliary_logits: Tensor, y: Tensor) -> Tensor:
        """Compute the weighted loss of a batch.

        Args:
            losses: The loss of each row, of shape (row_count,).
            auxiliary_logits: The logits of p_c, of shape (row_count, class_count).
            y: The class codes, of shape (row_count,).
        """
        ratios = compute_bias_ratios(auxiliary_logits.detach(), y, self.prior.to(y.device))
        return compute_reweighted_mean(losses, ratios, self.temperature)
