"""Temperature scaling (Guo et al., 2017, "On Calibration of Modern Neural Networks").

The scale that these functions return is the inverse of the temperature.
"""

import math

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import cross_entropy

_MAX_LOGIT_COUNT = 2**21  # rows × classes that are processed at once


def fit_logit_scale(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, offset: Tensor | float = 0.0
) -> float:
    """Fit the scale s that minimizes the weighted cross-entropy of softmax(s·logits + offset).

    Args:
        logits: Shape (row_count, class_count).
        labels: Class indices, of shape (row_count,).
        weights: Row weights, of shape (row_count,). The default is uniform.
        offset: A scalar, or a tensor of shape (class_count,), that is not scaled.

    Returns:
        The scale, or 1 if every row's logits are constant.
    """
    # A subsample of the rows is enough to fit one parameter.
    stride = 1 + logits.numel() // _MAX_LOGIT_COUNT
    logits = logits[::stride].contiguous()
    labels = labels[::stride]
    centered_logits = logits - logits.mean(1, keepdim=True)
    logit_std = float(centered_logits.square().mean().sqrt())
    if not logit_std > 0:  # also true for NaN
        return 1.0
    row_count = len(labels)
    weights = torch.full_like(logits[:, 0], 1 / row_count) if weights is None else weights[::stride].to(logits)
    # Smoothing by one pseudo-observation keeps the scale finite when every row is classified correctly.
    label_smoothing = 1 / (row_count + 1)

    def compute_loss(log_scale: float) -> float:
        scaled_logits = logits * (math.exp(log_scale) / logit_std) + offset
        losses = cross_entropy(scaled_logits, labels, reduction="none", label_smoothing=label_smoothing)
        return float(losses @ weights)

    optimum = minimize_scalar(compute_loss, bounds=(-6, 4), method="bounded", options={"xatol": 1e-3})
    return math.exp(optimum.x) / logit_std


def fit_scale_to_confidence(logits: Tensor, mean_confidence: float) -> float:
    """Fit the scale s for which the mean over rows of max softmax(s·logits) is nearest to `mean_confidence`.

    `logits` has shape (row_count, class_count).
    """

    def compute_absolute_error(log_scale: float) -> float:
        confidences = (logits * math.exp(log_scale)).softmax(1).amax(1)
        return abs(float(confidences.mean()) - mean_confidence)

    # A confidence near 1 is flat in the scale, so the bounds follow the logits' standard deviation.
    logit_std = max(float(logits.std(1).mean()), 1e-6)
    log_std = math.log(logit_std)
    bounds = (-3 - log_std, 3 - log_std)
    optimum = minimize_scalar(compute_absolute_error, bounds=bounds, method="bounded", options={"xatol": 1e-4})
    return math.exp(optimum.x)


def compute_top1(logits: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Compute each row's predicted class and its float64 softmax probability, both of shape (row_count,).

    `logits` has shape (row_count, class_count).
    """
    batch_size = 1 + _MAX_LOGIT_COUNT // logits.shape[1]
    batch_maxima = [batch.double().softmax(1).max(1) for batch in logits.split(batch_size)]
    predictions = torch.cat([maxima.indices for maxima in batch_maxima])
    confidences = torch.cat([maxima.values for maxima in batch_maxima])
    return predictions.numpy(), confidences.numpy()
