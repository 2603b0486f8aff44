"""Detect drift without labels, by comparing new rows with the training rows or with an adapted run's site."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from shiftzoo.data import Inputs
from shiftzoo.features.embedder import Embedder, find_readable_rows
from shiftzoo.model.ensemble import FeaturesByModel
from shiftzoo.model.run import Run
from shiftzoo.model.site import SiteEvaluation
from shiftzoo.shift.scores import MIN_DOMAIN_ROW_COUNT

# Maps (ood_fraction, class_fractions, row_count, training_priors, site_evaluation, has_score_shift) to a message.
NextStepRecommender = Callable[[float, Mapping[str, float], int, Mapping[str, float], SiteEvaluation | None, bool], str]

_MIN_CLASS_SCORE_SHIFT = 0.1  # for scale, a class's score is about 1 higher on its rows than on a typical row
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class DriftCheck:
    """The result of `check`: how far new rows are from the training rows, or for an adapted run from its site.

    Attributes:
        table: The columns `id`, `distance`, `nearest_domain`, `unfamiliar` and `error`, by descending `distance`.
        unfamiliar: The fraction of rows that `predict` flags as out of distribution.
        domains: By reference domain, the fraction of rows beyond its threshold: their term of the diversity shift.
        shares: The fraction of rows that is predicted as each class.
        training_shares: The class priors of the training rows.
        next_step: The findings and a recommendation, in words.
        site: The name of an adapted run's site.
        site_shares: The value of `shares` at that site, when the run was adapted.
    """

    table: pd.DataFrame
    unfamiliar: float
    domains: dict[str, float]
    shares: dict[str, float]
    training_shares: dict[str, float]
    next_step: str
    site: str | None = None
    site_shares: dict[str, float] | None = None

    def to_frame(self) -> pd.DataFrame:
        """Return `table`."""
        return self.table

    def _repr_html_(self) -> str:
        return f"<p>{self.unfamiliar:.1%} of rows are unfamiliar.</p>{self.table.head(10).to_html()}"


@dataclass(frozen=True)
class _InputScores:
    """What `check_inputs` keeps of the features of all rows.

    Attributes:
        errors: Why each row is unreadable, or an empty string.
        mahalanobis_ratios: Of shape (row_count, domain_count).
        ood_scores: Of shape (row_count,).
        class_indices: Each row's predicted class.
        deviation_sums: The sums of the class score deviations and of their squares, of shape (2, class_count).
    """

    errors: np.ndarray
    mahalanobis_ratios: np.ndarray
    ood_scores: np.ndarray
    class_indices: np.ndarray
    deviation_sums: Tensor


def check_inputs(
    run: Run, embedder: Embedder, inputs: Inputs, index: pd.Index | None, recommend_next_step: NextStepRecommender
) -> DriftCheck:
    """Compare `inputs` with the reference domains and the class priors of `run`.

    Args:
        run: The run to check.
        embedder: Extracts the features of its models.
        inputs: The new rows.
        index: The pandas index of `inputs`, if they have one.
        recommend_next_step: Formats `next_step` from the statistics.
    """
    scores = _score_inputs(run, embedder, inputs)
    is_readable = find_readable_rows(inputs, range(len(inputs)), scores.errors.tolist())
    row_count = int(is_readable.sum())

    domain_names = [domain.name for domain in run.ood_detector.domains]
    nearest_domains = np.array(domain_names)[scores.mahalanobis_ratios.argmin(1)]
    is_ood = scores.ood_scores > 1
    columns = {
        "id": inputs.names,
        "distance": scores.ood_scores.astype(float),
        "nearest_domain": np.where(is_readable, nearest_domains, ""),
        "unfamiliar": is_ood,
        "error": scores.errors,
    }
    table = pd.DataFrame(columns, index)
    ood_fraction = float(is_ood[is_readable].mean())
    fractions_beyond_domains = (scores.mahalanobis_ratios[is_readable] > 1).mean(0)

    classes = run.classifier.classes
    class_counts = np.bincount(scores.class_indices[is_readable], minlength=len(classes))
    class_fractions = dict(zip(classes, (class_counts / row_count).tolist(), strict=True))
    training_priors = _get_training_priors(run)
    has_shift = _has_class_score_shift(run, scores.deviation_sums, row_count)
    evaluation = run.site.evaluation if run.site else None
    return DriftCheck(
        table=table.sort_values("distance", ascending=False, ignore_index=index is None, kind="stable"),
        unfamiliar=ood_fraction,
        domains=dict(zip(domain_names, fractions_beyond_domains.tolist(), strict=True)),
        shares=class_fractions,
        training_shares=training_priors,
        next_step=recommend_next_step(ood_fraction, class_fractions, row_count, training_priors, evaluation, has_shift),
        site=evaluation.site if evaluation else None,
        site_shares=evaluation.shares if evaluation else None,
    )


def _score_inputs(run: Run, embedder: Embedder, inputs: Inputs) -> _InputScores:
    """Encode and score `inputs` in batches, so that their features need not fit in memory."""
    errors = []
    mahalanobis_ratios = []
    ood_scores = []
    class_indices = []
    deviation_sums = torch.zeros(2, len(run.classifier.classes), dtype=torch.float64)
    for batch in embedder.embed_batches(inputs, write_cache=True):
        features = batch.features
        deviations = _compute_class_score_deviations(run, features)
        deviation_sums += torch.stack([deviations.nansum(0), deviations.square().nansum(0)])
        predictions = run.predict_from_features(features)
        errors.append(batch.errors)
        mahalanobis_ratios.append(predictions.mahalanobis_ratios)
        ood_scores.append(predictions.ood_scores)
        class_indices.append(predictions.probabilities.argmax(1))
    return _InputScores(
        errors=np.concatenate(errors),
        mahalanobis_ratios=np.concatenate(mahalanobis_ratios),
        ood_scores=np.concatenate(ood_scores),
        class_indices=np.concatenate(class_indices),
        deviation_sums=deviation_sums,
    )


def _compute_class_score_deviations(run: Run, features: FeaturesByModel) -> Tensor:
    """Compute each row's linear class scores minus their means at the site of `run`. With no site, return zeros."""
    site_mean = run.site.mean if run.site else None
    combined_score = run.ood_detector.combined_score
    if site_mean is None or combined_score is None:
        return torch.zeros(1, len(run.classifier.classes))
    return (run.feature_space.transform(features) - site_mean.mean) @ combined_score.weight


def _has_class_score_shift(run: Run, deviation_sums: Tensor, row_count: int) -> bool:
    """Test whether the mean score of any class differs significantly from its mean at the run's site.

    A head that was adapted where a class was rare seldom predicts it, but its linear score follows its true prior.
    """
    if run.site is None or run.site.mean is None or row_count < MIN_DOMAIN_ROW_COUNT:
        return False
    mean, mean_square = deviation_sums / row_count
    variance = (mean_square - mean.square()).clamp(min=0)
    sampling_variance = 1 / row_count + run.site.mean.sampling_variance
    standard_error = (variance * sampling_variance).sqrt()
    return bool((mean.abs() > _MIN_CLASS_SCORE_SHIFT + _STANDARD_ERRORS * standard_error).any())


def _get_training_priors(run: Run) -> dict[str, float]:
    """Return the class priors of the training rows by class name, or an empty dict if `run` does not store them."""
    if run.moments:
        return dict(zip(run.base_classifier.classes, run.moments.class_priors.tolist(), strict=True))
    return run.results.validation.class_fractions if run.results else {}
