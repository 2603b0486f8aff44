"""Normalization of each model's features to a common scale, before they are concatenated for a head.

A block is one model's feature matrix, of shape (row_count, width).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A block at least this wide is treated as an embedding, whose row norm is mostly a nuisance variable. A narrower one
# is treated as handcrafted features, which would lose their meaning if each row were normalized.
MIN_EMBEDDING_WIDTH = 16


@dataclass(frozen=True)
class Scaling:
    """A fitted scaler with one divisor per block: a constant for all rows, or None for each row's L2 norm."""

    divisors: tuple[float | None, ...]

    @classmethod
    def fit(cls, blocks: Sequence[Tensor]) -> Scaling:
        """Fit the divisor of each of `blocks`."""
        return cls(tuple(_fit_divisor(block) for block in blocks))

    @staticmethod
    def compute_block_norm(widths: Sequence[int]) -> float:
        """Compute √mean(widths), the L2 norm to which the rows of each block are scaled."""
        return (sum(widths) / len(widths)) ** 0.5

    def __call__(self, blocks: Sequence[Tensor]) -> Tensor:
        """Scale `blocks` to equal norms and concatenate them, to shape (row_count, sum of widths).

        The mean square of the result's entries is about 1.
        """
        target_norm = self.compute_block_norm([block.shape[1] for block in blocks])
        scaled_blocks = []
        for block, divisor in zip(blocks, self.divisors, strict=True):
            norm = divisor or block.norm(dim=1, keepdim=True).clamp(min=1e-30)
            scaled_blocks.append(block * (target_norm / norm))
        return scaled_blocks[0] if len(scaled_blocks) == 1 else torch.cat(scaled_blocks, 1)


def _fit_divisor(block: Tensor) -> float | None:
    """Return None for an embedding, and otherwise the mean row norm, or 1 if that is zero."""
    if block.shape[1] >= MIN_EMBEDDING_WIDTH:
        return None
    mean_norm = float(block.norm(dim=1).mean())
    return mean_norm or 1.0


def scale_feature_block(block: Tensor) -> Tensor:
    """Fit a scaler to one `block`, and return the scaled block."""
    scaling = Scaling.fit([block])
    return scaling([block])
