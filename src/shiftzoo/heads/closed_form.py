"""The linear head in closed form: ridge regression on one-hot labels, with the paper's reweighting and HSIC penalty.

A setting has these hyperparameters, all optional except `strength`:

- `strength`: the ridge regularization strength.
- `power`: the exponent of p(y) / p_c(y | x) in the sample weights, where p_c uses the correlation auxiliary.
- `balance`: the exponent of the inverse class frequency in the sample weights.
- `penalty`: the weight of the linear-kernel HSIC between the logits and the diversity auxiliary's features.
- `conditional_penalty`: the same, after the class means are subtracted.
- `select`: 1 to use only the features from `select_features`.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from shiftzoo.data import Dataset, Fold, RowMap, Validation, split_into_chunks
from shiftzoo.data.inputs import CHUNK_ROW_COUNT, compute_scoring_chunk_size
from shiftzoo.features.store import Features, FeatureView
from shiftzoo.heads.head import Head, Layer
from shiftzoo.heads.penalties import compute_bias_ratios
from shiftzoo.heads.search import Candidate, FittedHead, Fitter, HeadFeatures, Setting, get_active_hyperparameters
from shiftzoo.stats.calibration import fit_logit_scale
from shiftzoo.stats.regression import Moments, Ridge, compute_linear_hsic_penalty, sum_moments
from shiftzoo.stats.scaling import scale_feature_block

_MAX_RATIO_OVER_MEDIAN = 50
_DISPLAY_NAMES = {
    "strength": "ridge",
    "power": "reweighting",
    "balance": "class balance",
    "penalty": "HSIC",
    "conditional_penalty": "conditional HSIC",
}

_MAX_SELECTION_ITERATIONS = 20
_SELECTION_TOLERANCE = 0.005  # changes to the selection in one iteration, as a fraction of the selected features


class ClosedFormFitter(Fitter):
    """Fits linear heads on `data` by solving linear systems."""

    def __init__(self, data: Dataset, features: HeadFeatures) -> None:
        self._data = data
        self._features = features
        self._group_moments: dict[bytes, Moments] = {}
        self._fold_layers: dict[tuple[bytes, str], Layer] = {}

    def search(self, settings: Sequence[Setting], validation: Validation) -> list[Candidate]:
        """Solve `settings` on each fold, and return one candidate for each setting."""
        fold_predictions = []
        for fold in validation.folds:
            layers = self._solve_layers(self._data.take(fold.train_row_ids), settings)
            for setting, layer in zip(settings, layers, strict=True):
                self._fold_layers[_make_layer_key(fold, setting)] = layer
            fold_predictions.append(self._predict_fold(fold, layers))
        correct_by_setting = validation.labels == np.concatenate(fold_predictions).T
        return [
            Candidate(setting, step=0, correct=correct, logits=None)
            for setting, correct in zip(settings, correct_by_setting, strict=True)
        ]

    def compute_validation_logits(self, candidate: Candidate, validation: Validation) -> Tensor:
        """Compute the out-of-fold logits of `candidate` with the layers that `search` cached."""
        fold_logits = []
        for fold in validation.folds:
            layer = self._fold_layers[_make_layer_key(fold, candidate.setting)]
            x = self._features.main.get(fold.validation_row_ids)
            fold_logits.append(Head([layer]).compute_logits(x).cpu())
        return torch.cat(fold_logits)

    def fit(self, candidate: Candidate) -> FittedHead:
        """Solve `candidate` on all rows."""
        head = Head(self._solve_layers(self._data, [candidate.setting]))
        ratios = self.ratios if candidate.setting.get("power") else None
        return FittedHead(head, ratios)

    @staticmethod
    def describe(setting: Setting, step: int) -> str:
        """Format the active hyperparameters, as in "ridge 1, reweighting 0.5". `step` is ignored."""
        return ", ".join(
            f"{_DISPLAY_NAMES.get(name, name)} {value:.3g}"
            for name, value in get_active_hyperparameters(setting).items()
        )

    @functools.cached_property
    def ratios(self) -> RowMap[Tensor]:
        """p(y) / p_c(y | x) of all rows. See `_fit_bias_ratios`."""
        return self._fit_bias_ratios(self._data)

    def compute_moments(self, train: Dataset) -> Moments:
        """Compute the moments of the main features of `train`, with no reweighting or class balancing.

        Folds consist of whole groups, so the moments are cached by group and each group's rows are read once.
        """
        groups = {group_data.row_ids.tobytes(): group_data for group_data in train.split_by_group().values()}
        for key, group_data in groups.items():
            if key not in self._group_moments:
                self._group_moments[key] = compute_dataset_moments(group_data, self._features.main)
        return sum_moments(self._group_moments[key] for key in groups)

    def _predict_fold(self, fold: Fold, layers: Sequence[Layer]) -> np.ndarray:
        """Predict the class codes of `fold`'s validation rows with each layer, with shape (row_count, layer_count)."""
        class_count = len(self._data.classes)
        weights, biases = zip(*layers, strict=True)
        # One matrix product evaluates all layers.
        concatenated_head = Head([(torch.cat(weights, dim=1), torch.cat(biases))])
        predictions = []
        for row_ids in split_into_chunks(
            fold.validation_row_ids, compute_scoring_chunk_size(class_count * len(layers))
        ):
            logits = concatenated_head.compute_logits(self._features.main.get(row_ids))
            logits_by_layer = logits.view(len(row_ids), len(layers), class_count).cpu().numpy()
            predictions.append(logits_by_layer.argmax(2))
        return np.concatenate(predictions)

    def _solve_layers(self, train: Dataset, settings: Sequence[Setting]) -> list[Layer]:
        """Solve for one layer per setting. Intermediate results that settings share are computed once."""

        @functools.cache
        def get_ratios() -> RowMap[Tensor]:
            return self.ratios if train is self._data else self._fit_bias_ratios(train)

        get_moments = functools.cache(functools.partial(self._compute_weighted_moments, train, get_ratios))
        get_hsic_matrix = functools.cache(functools.partial(self._compute_hsic_matrix, train))

        @functools.cache
        def build_system(
            power: float = 0, balance: float = 0, penalty: float = 0, conditional_penalty: float = 0, select: float = 0
        ) -> Ridge:
            penalty_terms = []
            if penalty:
                penalty_terms.append(penalty * get_hsic_matrix(is_conditional=False))
            if conditional_penalty:
                penalty_terms.append(conditional_penalty * get_hsic_matrix(is_conditional=True))
            penalty_matrix = torch.stack(penalty_terms).sum(0) if penalty_terms else None
            moments = get_moments(power=power, balance=balance)
            is_selected = select_features(moments) if select else None
            return Ridge(moments, penalty_matrix, is_selected)

        def solve_setting(strength: float, **system_hyperparameters: float) -> Layer:
            return build_system(**system_hyperparameters).solve(strength)

        return [solve_setting(**setting) for setting in settings]

    def _compute_weighted_moments(
        self, train: Dataset, get_ratios: Callable[[], RowMap[Tensor]], power: float, balance: float
    ) -> Moments:
        """Compute the moments of `train` with sample weights proportional to ratio ** power / class_size ** balance."""
        if not power and not balance:
            return self.compute_moments(train)
        class_sizes = np.bincount(train.labels, weights=train.row_weights)
        # A very rare class may be a labeling error, so its rows are weighted like those of a class of median size.
        median_class_size = np.median(class_sizes[class_sizes > 0])
        row_class_sizes = np.where(train.is_rare_class, median_class_size, class_sizes[train.labels])
        weights = torch.tensor(row_class_sizes).float() ** -balance
        if power:
            weights = weights * get_ratios().values.cpu() ** power
        return compute_dataset_moments(train, self._features.main, RowMap(train.row_ids, weights / weights.mean()))

    def _compute_hsic_matrix(self, train: Dataset, is_conditional: bool) -> Tensor:
        """Compute the matrix of the linear HSIC penalty, preferably on rows that need no further extraction."""
        features = self._features
        assert features.diversity is not None
        assert features.common_row_ids is not None
        extracted_row_ids = np.intersect1d(train.row_ids, features.common_row_ids)
        sample = train.take(extracted_row_ids if len(extracted_row_ids) else train.row_ids[:CHUNK_ROW_COUNT])
        x = features.main.get(sample.row_ids)
        auxiliary_features = scale_feature_block(features.diversity.get(sample.row_ids))
        y = torch.tensor(sample.labels, device=x.device) if is_conditional else None
        return compute_linear_hsic_penalty(x, auxiliary_features, y)

    def _fit_bias_ratios(self, train: Dataset) -> RowMap[Tensor]:
        """Compute p(y) / p_c(y | x) for each row of `train`, capped at `_MAX_RATIO_OVER_MEDIAN` times the median.

        p_c is a calibrated nearest-class-mean classifier on the correlation auxiliary's features. Such a low-capacity
        classifier relies on the dominant directions of those features, which is where shortcuts are.
        """
        features = self._features.correlation
        assert features is not None
        features.store.prepare_rows(features.names, self._data.row_ids)
        labels = RowMap(train.row_ids, torch.tensor(train.labels, device=features.store.device))
        class_counts = torch.bincount(labels.values, minlength=len(train.classes))
        class_priors = class_counts / len(train)
        log_priors = class_priors.clamp(min=1e-9).log()
        classifier = _fit_nearest_mean_classifier(features, labels, class_counts)

        # This stride gives an evenly spaced sample of at most one chunk.
        stride = len(split_into_chunks(train.row_ids))
        calibration_row_ids = train.row_ids[::stride]
        calibration_logits = classifier.compute_logits(features.get(calibration_row_ids))
        logit_scale = fit_logit_scale(calibration_logits, labels.get(calibration_row_ids), offset=log_priors)

        chunk_ratios = []
        for row_ids in split_into_chunks(train.row_ids, compute_scoring_chunk_size(len(class_counts))):
            logits = logit_scale * classifier.compute_logits(features.get(row_ids)) + log_priors
            chunk_ratios.append(compute_bias_ratios(logits, labels.get(row_ids), class_priors))
        ratios = torch.cat(chunk_ratios)
        max_ratio = _MAX_RATIO_OVER_MEDIAN * float(ratios.median())
        return RowMap(train.row_ids, ratios.clamp(max=max_ratio))


def _make_layer_key(fold: Fold, setting: Setting) -> tuple[bytes, str]:
    """Make the cache key of the layer for `setting` on `fold`."""
    return fold.train_row_ids.tobytes(), str(setting)


def _fit_nearest_mean_classifier(features: FeatureView, labels: RowMap[Tensor], class_counts: Tensor) -> Head:
    """Fit the linear head whose logits are −‖x − class_mean‖² / 2, up to a constant for each row."""
    feature_count = features.store.models[features.names[0]].width
    class_sums = torch.zeros(len(class_counts), feature_count, device=class_counts.device)
    for row_ids in split_into_chunks(labels.row_ids):
        class_sums.index_add_(0, labels.get(row_ids), features.get(row_ids))
    class_means = class_sums / class_counts.clamp(min=1)[:, None]
    return Head([(class_means.T, -0.5 * class_means.square().sum(1))])


def compute_dataset_moments(data: Dataset, features: Features, weights: RowMap[Tensor] | None = None) -> Moments:
    """Compute the moments of `features` over `data`, in chunks. `weights` multiplies the row weights of `data`."""

    def compute_chunk_moments(chunk: Dataset) -> Moments:
        x = features.get(chunk.row_ids)
        y = torch.tensor(chunk.labels, device=x.device)
        sample_weights = torch.as_tensor(chunk.row_weights, dtype=x.dtype, device=x.device)
        if weights is not None:
            sample_weights = sample_weights * weights.get(chunk.row_ids).to(x.device)
        return Moments.from_features(x, y, len(data.classes), sample_weights)

    return sum_moments(compute_chunk_moments(data.take(row_ids)) for row_ids in split_into_chunks(data.row_ids))


def select_features(moments: Moments) -> Tensor:
    """Select the features whose posterior inclusion probability is at least 0.5 for some class.

    This reconstructs the feature selection of Dong et al. (2022), "ZooD: Exploiting Model Zoo for Out-of-Distribution
    Generalization". Each class indicator is regressed on the features by variational EM under a spike-and-slab prior:
    a weight is drawn from N(0, 1 / slab_precision) with probability `inclusion_prior`, and is 0 otherwise.

    Returns:
        A boolean mask of shape (feature_count,). If no feature qualifies, all are selected.
    """
    # Coordinate ascent is sequential over the features, so it runs in NumPy and is vectorized over the classes.
    total_weight = float(moments.total_weight)
    has_label_variance = ((moments.class_priors > 0) & (moments.class_priors < 1)).cpu().numpy()
    # XᵀX, XᵀY and the diagonal of YᵀY, for centered X and Y.
    gram = total_weight * moments.compute_covariance().cpu().numpy()
    cross_products = total_weight * moments.compute_label_covariance().cpu().numpy()[:, has_label_variance]
    label_squares = total_weight * (moments.class_priors * (1 - moments.class_priors)).cpu().numpy()[has_label_variance]
    gram_diagonal = np.diag(gram)[:, None]
    feature_count, class_count = cross_products.shape

    noise_precision = total_weight / label_squares
    slab_precision = noise_precision * max(gram_diagonal.sum() / total_weight, 1e-30)
    inclusion_prior = np.full(class_count, 0.5)
    inclusion = np.zeros_like(cross_products)  # the posterior probability that a weight is not 0
    slab_mean = np.zeros_like(cross_products)  # the posterior mean of a weight, given that it is not 0
    expected_weights = np.zeros((class_count, feature_count))
    is_selected = np.zeros(feature_count, dtype=bool)

    for _ in range(_MAX_SELECTION_ITERATIONS):
        # E-step: update the posterior of one feature at a time.
        slab_variance = 1 / (noise_precision * gram_diagonal + slab_precision)
        shrinkage = slab_variance * noise_precision
        base_log_odds = logit(inclusion_prior) + np.log(slab_precision * slab_variance) / 2
        half_precision = 0.5 / slab_variance
        for index in range(feature_count):
            expected_weights[:, index] = 0
            mean = shrinkage[index] * (cross_products[index] - expected_weights @ gram[index])
            probability = expit(base_log_odds[index] + mean * mean * half_precision[index])
            slab_mean[index] = mean
            inclusion[index] = probability
            expected_weights[:, index] = probability * mean

        # M-step: update the hyperparameters of each class.
        first_moment = expected_weights.T
        second_moment = inclusion * (slab_mean**2 + slab_variance)
        explained_squares = (first_moment * (2 * cross_products - gram @ first_moment)).sum(0)
        variance_squares = (gram_diagonal * (second_moment - first_moment**2)).sum(0)
        residual_squares = label_squares - explained_squares + variance_squares
        noise_precision = total_weight / residual_squares.clip(min=1e-9)
        slab_precision = (inclusion.sum(0) + 1e-12) / (second_moment.sum(0) + 1e-12 / slab_precision)
        inclusion_prior = inclusion.mean(0).clip(1e-6, 1 - 1e-6)

        was_selected = is_selected
        is_selected = (inclusion >= 0.5).any(1)
        selected_count = is_selected.sum()
        changed_count = (was_selected != is_selected).sum()
        if 0 < selected_count < feature_count and changed_count <= _SELECTION_TOLERANCE * selected_count:
            break

    if not is_selected.any():
        is_selected = np.ones(feature_count, dtype=bool)
    return torch.as_tensor(is_selected, device=moments.gram.device)
