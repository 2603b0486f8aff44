"""Out-of-distribution (OOD) detection: whether a new row differs from the reference rows in appearance or in class."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shiftzoo.data import Dataset, RowMap
from shiftzoo.data.folds import list_group_names
from shiftzoo.features.store import FeatureStore
from shiftzoo.heads.head import Layer
from shiftzoo.model.ensemble import FeaturesByModel, FeatureSpace
from shiftzoo.shift.scores import IN_DISTRIBUTION_QUANTILE, MIN_DOMAIN_ROW_COUNT, SHIFT_SPLIT_COUNT
from shiftzoo.stats.gaussian import Gaussian, LowRankGaussian
from shiftzoo.stats.regression import Moments, build_class_score_layer, compute_class_means
from shiftzoo.stats.sampling import assign_stratified_group_folds
from shiftzoo.stats.whitening import SourceStatistics

SITE_DOMAIN_NAME = "the adapted site"  # stored in runs
_ROWS_PER_DOMAIN = 1500
_MIN_HELD_OUT_ROWS = 300  # per domain, after which no more folds are scored for its threshold
_FAR_OOD_RATIO = 1.5  # a row whose Mahalanobis ratios all exceed this is OOD, whatever its class score
_CLASS_SCORE_WEIGHT = 1.5  # relative to the distance, which a low-rank covariance makes the weaker signal
_CORRUPTION_QUANTILE = 0.99
_STANDARD_DEVIATIONS = 3


@dataclass(frozen=True)
class CombinedOODScore:
    """The score log(Mahalanobis ratio) − slope · min(largest class score, 1). The field names are stored.

    Attributes:
        weight: Of the class score layer, of shape (width, class_count).
        bias: Of that layer, of shape (class_count,).
        is_new: For each class, whether only the adapted site has it.
        slope: A scalar that sets the ratio of the two terms' standard deviations on the training rows.
        threshold: A scalar: the quantile of the score on held-out training rows.
        allowance: A scalar that is added to `threshold` at an adapted site.
    """

    weight: Tensor
    bias: Tensor
    is_new: Tensor
    slope: Tensor
    threshold: Tensor
    allowance: Tensor

    def score(self, mahalanobis_ratio: Tensor, max_class_score: Tensor) -> Tensor:
        """Combine the two signals, each of shape (row_count,)."""
        # Without the upper bound, a row far beyond a class's mean would count as in distribution.
        return mahalanobis_ratio.clamp(min=1e-30).log() - self.slope * max_class_score.clamp(max=1)


@dataclass(frozen=True)
class CorruptionDetector:
    """One linear discriminant per image corruption, scaled to 0 at the site's mean and 1 at its threshold.

    Blurred, faded, dark or noisy images often stay within the site's Mahalanobis threshold, but each corruption moves
    the features in a consistent direction. The field names are stored.

    Attributes:
        weight: Of shape (width, corruption_count).
        bias: Of shape (corruption_count,).
    """

    weight: Tensor
    bias: Tensor

    @classmethod
    def fit(cls, source: SourceStatistics, site_features: Tensor, feature_shifts: Tensor) -> CorruptionDetector:
        """Fit on scaled features. `feature_shifts`, of shape (corruption_count, width), has each one's mean effect."""
        directions = source.whitening_matrix @ (feature_shifts @ source.whitening_matrix).T
        scores = site_features @ directions
        mean = scores.mean(0)
        quantile_margin = scores.quantile(_CORRUPTION_QUANTILE, 0) - mean
        margin = torch.maximum(quantile_margin, _STANDARD_DEVIATIONS * scores.std(0))
        # Where the site's rows hardly vary, rounding errors must not exceed the margin.
        min_margin = 0.05 * (feature_shifts * directions.T).sum(1)
        margin = margin.maximum(min_margin).clamp(min=1e-6)
        return cls(directions / margin, -mean / margin)

    def score(self, features: Tensor) -> Tensor:
        """Score each row of scaled `features`. A score over 1 means corrupted."""
        return torch.addmm(self.bias, features, self.weight).amax(1)


@dataclass(frozen=True)
class ReferenceDomain:
    """A domain's Gaussian on raw features, and the squared Mahalanobis distance that marks its boundary."""

    name: str
    gaussian: LowRankGaussian | Gaussian  # formats 1 and 2 store full-rank ones
    threshold: float


@dataclass(frozen=True)
class OODDetector:
    """A detector that combines Mahalanobis distances (Lee et al., 2018) with linear class scores.

    It names its own encoders, which need not have a weight in the classifier.

    Attributes:
        distance_model: The name of the model on whose raw features `domains` are defined.
        feature_space: The input of `combined_score` and `corruption_detector`.
        domains: The training domains, followed by the adapted site if there is one.
        combined_score: None in format 1, which uses the distances alone.
        corruption_detector: Only at a site with a target accuracy.
    """

    distance_model: str
    feature_space: FeatureSpace
    domains: tuple[ReferenceDomain, ...]
    combined_score: CombinedOODScore | None = None
    corruption_detector: CorruptionDetector | None = None

    @property
    def required_models(self) -> list[str]:
        """The names of the models whose features it reads."""
        return list(dict.fromkeys([self.distance_model, *self.feature_space.widths]))

    @property
    def has_site(self) -> bool:
        """Whether the last of `domains` is an adapted site."""
        return self.domains[-1].name == SITE_DOMAIN_NAME

    @property
    def training_domains(self) -> tuple[ReferenceDomain, ...]:
        """The `domains` but for an adapted site."""
        return self.domains[:-1] if self.has_site else self.domains

    def compute_mahalanobis_ratios(self, features: FeaturesByModel) -> Tensor:
        """Compute each squared distance over its domain's threshold, with shape (row_count, domain_count)."""
        raw = features[self.distance_model].cpu()
        return torch.stack(
            [domain.gaussian.compute_squared_distances(raw) / domain.threshold for domain in self.domains], 1
        )

    def score(self, features: FeaturesByModel, mahalanobis_ratios: Tensor) -> Tensor:
        """Compute the OOD score of each row, which exceeds 1 for an OOD row.

        It is the largest of the distance, the combined score and the corruption score, each relative to its
        threshold. At an adapted site, the distance is from that site.
        """
        if self.has_site:
            scores = mahalanobis_ratios[:, -1]
        else:
            scores = mahalanobis_ratios.amin(1) / (_FAR_OOD_RATIO if self.combined_score else 1)
        scaled = self.feature_space.transform(features)
        if combined := self.combined_score:
            excess = self._compute_combined_score(scaled, mahalanobis_ratios) - combined.threshold - combined.allowance
            scores = excess.exp().maximum(scores)
        if self.corruption_detector:
            scores = scores.maximum(self.corruption_detector.score(scaled))
        return scores

    def with_class_scores(self, feature_space: FeatureSpace, layer: Layer, is_new_class: Tensor) -> OODDetector:
        """Replace the class score layer by `layer`, which is defined on `feature_space`."""
        if self.combined_score is None:
            return replace(self, feature_space=feature_space)
        weight, bias = layer
        combined_score = replace(self.combined_score, weight=weight, bias=bias, is_new=is_new_class)
        return replace(self, feature_space=feature_space, combined_score=combined_score)

    def fit_site(self, features: FeaturesByModel, unit_ids: np.ndarray) -> OODDetector:
        """Replace any earlier site by one with these rows. With under `MIN_DOMAIN_ROW_COUNT` rows, no site is added."""
        combined = self.combined_score
        if combined:
            combined = replace(combined, allowance=torch.zeros(()))
        detector = OODDetector(self.distance_model, self.feature_space, self.training_domains, combined)
        raw = features[self.distance_model]
        if len(raw) < MIN_DOMAIN_ROW_COUNT:
            return detector
        (site,), _ = _fit_reference_domains([SITE_DOMAIN_NAME], raw, np.zeros(len(raw), dtype=int), unit_ids, seed=0)
        detector = replace(detector, domains=(*detector.domains, site))
        if combined is None:
            return detector
        scaled = self.feature_space.transform(features)
        scores = detector._compute_combined_score(scaled, detector.compute_mahalanobis_ratios(features))
        # The standard deviation is estimated from the lower half, since an unlabelled new class lies in the upper one.
        lower_quantile, median = scores.quantile(torch.tensor([0.16, 0.5]))
        site_threshold = median + _STANDARD_DEVIATIONS * (median - lower_quantile)
        allowance = (site_threshold - combined.threshold).clamp(min=0)
        return replace(detector, combined_score=replace(combined, allowance=allowance))

    def _compute_combined_score(self, scaled: Tensor, mahalanobis_ratios: Tensor) -> Tensor:
        """Compute `combined_score` with the ratio of the nearest domain."""
        combined = self.combined_score
        assert combined is not None
        max_class_score, class_indices = torch.addmm(combined.bias, scaled, combined.weight).max(1)
        # The site's Gaussian may cover a class that has no labels, so it counts only for the site's new classes.
        training_ratio = mahalanobis_ratios[:, : len(self.training_domains)].amin(1)
        ratio = torch.where(combined.is_new[class_indices], mahalanobis_ratios.amin(1), training_ratio)
        return combined.score(ratio, max_class_score)


@dataclass(frozen=True)
class OODFit:
    """A fitted detector, and for a sample of the training rows the Mahalanobis ratio of the nearest other domain."""

    detector: OODDetector
    other_domain_ratios: RowMap[np.ndarray]


def fit_ood_detector(
    data: Dataset,
    store: FeatureStore,
    feature_space: FeatureSpace,
    moments: Moments,
    max_class_scores: RowMap[np.ndarray],
) -> OODFit:
    """Fit a detector to the training rows.

    Args:
        data: The training rows.
        store: Their features.
        feature_space: For the class scores. Its first model also gives the distances.
        moments: Of `data` in `feature_space`.
        max_class_scores: Each row's largest out-of-fold class score.
    """
    distance_model = next(iter(feature_space.widths))
    names = list_group_names(data) if len(data.domain_names) > 1 else list(data.domain_names)
    sample = data.sample(_ROWS_PER_DOMAIN * len(names))
    raw = store.get(distance_model, sample.row_ids).cpu()
    masks = _assign_reference_domains(sample, names)

    is_member = torch.as_tensor(np.stack(list(masks.values()), 1))
    row_indices, domain_indices = is_member.nonzero().T
    domains, held_out_ratios = _fit_reference_domains(
        list(masks), raw[row_indices], domain_indices.numpy(), sample.units[row_indices.numpy()], data.seed
    )
    detector = OODDetector(distance_model, feature_space, domains)
    ratios = detector.compute_mahalanobis_ratios({distance_model: raw})

    nearest_ratios = ratios.index_put((row_indices, domain_indices), held_out_ratios).amin(1)
    is_held_out = ~nearest_ratios.isnan()
    class_scores = torch.as_tensor(max_class_scores.get(sample.row_ids)).float()
    combined_score = _fit_combined_score(moments, nearest_ratios[is_held_out], class_scores[is_held_out])

    other_ratios = ratios.masked_fill(is_member, torch.inf) if len(domains) > 1 else ratios
    other_domain_ratios = RowMap(sample.row_ids, other_ratios.amin(1).numpy())
    return OODFit(replace(detector, combined_score=combined_score), other_domain_ratios)


def _assign_reference_domains(sample: Dataset, names: list[str]) -> dict[str, np.ndarray]:
    """Return the row mask of each group in `names` that has enough rows, or else one mask of all rows."""
    group_ids = sample.groups if len(names) > 1 else sample.domains
    masks = {name: group_ids == group_id for group_id, name in enumerate(names)}
    large_masks = {name: mask for name, mask in masks.items() if mask.sum() >= MIN_DOMAIN_ROW_COUNT}
    return large_masks or {"all": np.ones(len(sample), dtype=bool)}


def _fit_combined_score(moments: Moments, mahalanobis_ratio: Tensor, max_class_score: Tensor) -> CombinedOODScore:
    """Fit the slope and the threshold to the two signals of held-out rows."""
    weight, bias = build_class_score_layer(moments)
    distance_std = mahalanobis_ratio.clamp(min=1e-30).log().std(correction=0)
    class_score_std = max_class_score.std(correction=0).clamp(min=1e-3)
    combined = CombinedOODScore(
        weight=weight,
        bias=bias,
        is_new=torch.zeros(len(bias), dtype=torch.bool),
        slope=_CLASS_SCORE_WEIGHT * distance_std / class_score_std,
        threshold=torch.zeros(()),
        allowance=torch.zeros(()),
    )
    threshold = combined.score(mahalanobis_ratio, max_class_score).quantile(IN_DISTRIBUTION_QUANTILE)
    return replace(combined, threshold=threshold)


def _fit_reference_domains(
    names: list[str], raw: Tensor, domain_indices: np.ndarray, unit_ids: np.ndarray, seed: int
) -> tuple[tuple[ReferenceDomain, ...], Tensor]:
    """Fit each domain's Gaussian to all its rows, and its threshold to the distances of held-out units.

    Returns:
        The domains, and each row's Mahalanobis ratio when it was held out, or NaN if it never was.
    """
    masks = [domain_indices == index for index in range(len(names))]
    fold_ids = np.empty(len(raw), dtype=int)
    for mask in masks:
        has_enough_units = len(np.unique(unit_ids[mask])) >= SHIFT_SPLIT_COUNT
        fold_units = unit_ids[mask] if has_enough_units else np.arange(mask.sum())
        fold_ids[mask] = assign_stratified_group_folds(np.zeros(mask.sum()), fold_units, SHIFT_SPLIT_COUNT, seed)

    distances = torch.full((len(raw),), torch.nan)
    for fold_id in range(fold_ids.max() + 1):
        train_indices = np.flatnonzero((fold_ids != fold_id) | (len(raw) == 1))
        gaussians = _fit_pooled_gaussians(raw[torch.as_tensor(train_indices)], domain_indices[train_indices])
        for mask, gaussian in zip(masks, gaussians, strict=True):
            is_held_out = torch.as_tensor(mask & (fold_ids == fold_id))
            distances[is_held_out] = gaussian.compute_squared_distances(raw[is_held_out])
        if all((fold_ids[mask] <= fold_id).sum() >= _MIN_HELD_OUT_ROWS for mask in masks):
            break

    quantiles = [
        distances[torch.as_tensor(mask)].nanquantile(IN_DISTRIBUTION_QUANTILE, interpolation="higher") for mask in masks
    ]
    thresholds = torch.stack(quantiles).clamp(1e-30, 1e30)
    gaussians = _fit_pooled_gaussians(raw, domain_indices)
    domains = tuple(map(ReferenceDomain, names, gaussians, thresholds.tolist(), strict=True))
    return domains, distances / thresholds[domain_indices]


def _fit_pooled_gaussians(raw: Tensor, domain_indices: np.ndarray) -> list[LowRankGaussian]:
    """Fit a mean for each domain and one shared covariance, whose rank can then depend on the count of all rows."""
    indices = torch.as_tensor(domain_indices)
    means = compute_class_means(raw, indices, int(indices.max()) + 1)
    covariance = Moments.from_features(raw - means[indices], torch.zeros_like(indices), 1).compute_covariance()
    pooled = LowRankGaussian.from_covariance(raw.mean(0).double(), covariance, len(raw))
    return [replace(pooled, mean=mean) for mean in means]
