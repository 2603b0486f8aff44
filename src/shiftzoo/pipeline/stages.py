"""The stages on frozen features: rank the zoo, assign roles, select a head, and train it.

`fit`, `ZooClassifier` and `benchmark` differ only in the rows that they pass and in what they do with the result.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch

from shiftzoo.data import Dataset, Fold, RowIds, RowMap, Validation
from shiftzoo.data.folds import build_leave_one_group_out_folds, prepare_training_set
from shiftzoo.features.store import FeatureStore, FeatureView
from shiftzoo.heads.closed_form import ClosedFormFitter
from shiftzoo.heads.method import Method, SearchContext
from shiftzoo.heads.search import Candidate, Fitter, HeadFeatures, Schedule, Searcher, get_active_hyperparameters
from shiftzoo.heads.sweep import Sweep
from shiftzoo.metrics.scores import compute_paired_gain
from shiftzoo.model.ensemble import Classifier, EnsembleMember, FeatureSpace
from shiftzoo.model.results import CandidateScore
from shiftzoo.ranking.early_stopping import select_provisional_subset, select_training_subset
from shiftzoo.ranking.profiles import Ranking, rank_zoo
from shiftzoo.ranking.roles import Roles, assign_roles, select_shift_sample
from shiftzoo.ranking.successive_halving import MAX_SELECTION_ROW_COUNT, ExtractionCallback
from shiftzoo.runtime import limits
from shiftzoo.runtime.errors import ShiftzooError, require_option
from shiftzoo.shift.separability import measure_separability
from shiftzoo.stats.calibration import fit_logit_scale
from shiftzoo.stats.regression import Moments
from shiftzoo.stats.scaling import Scaling
from shiftzoo.stats.uncertainty import METRICS

_SCALING_ROW_COUNT = 256
_REPORTED_CANDIDATE_COUNT = 8


@dataclass(frozen=True)
class HeadConfig:
    """A method, the kind of head that it trains, and the roles of the models that it uses."""

    method: Method
    head: str
    roles: Roles

    @property
    def is_closed_form(self) -> bool:
        """Whether the head needs no gradient steps."""
        return has_closed_form(self.method, self.head)


def has_closed_form(method: Method, head: str) -> bool:
    """Return whether `method` fits this kind of `head` without gradient steps."""
    return head == "linear" and bool(method.closed_form)


@dataclass(frozen=True)
class Selection:
    """The outcome of a hyperparameter search.

    Attributes:
        config: What was searched.
        searcher: What trained the candidates.
        validation: What scored them.
        candidates: All of them.
        chosen: The one that the method selected.
        reason: The method's explanation.
        optimism: The estimated bias of `score`, from selecting on the same folds.
    """

    config: HeadConfig
    searcher: Searcher
    validation: Validation
    candidates: list[Candidate]
    chosen: Candidate
    reason: str
    optimism: float

    @property
    def score(self) -> float:
        """The validation score of `chosen`."""
        return self.validation.score(self.chosen.correct)

    @property
    def reweighting_exponent(self) -> float:
        """The exponent on the sample weights with which `chosen` counters a shortcut, or 0."""
        return self.chosen.setting.get("power", 0)

    def compare_candidates(self, baseline: Selection) -> list[CandidateScore]:
        """Compare `chosen` and then the best other settings, each at its best step, with the choice of `baseline`."""

        def get_rank_key(candidate: Candidate) -> tuple[bool, float]:
            return candidate is self.chosen, self.validation.score(candidate.correct)

        # A later entry replaces an earlier one with the same setting.
        best_by_setting = {str(candidate.setting): candidate for candidate in sorted(self.candidates, key=get_rank_key)}
        ranked = sorted(best_by_setting.values(), key=get_rank_key, reverse=True)
        return [
            CandidateScore(
                setting=get_active_hyperparameters(candidate.setting),
                step=candidate.step,
                description=self.searcher.describe(candidate.setting, candidate.step),
                score=self.validation.score(candidate.correct),
                gain=compute_paired_gain(candidate.correct, baseline.chosen.correct, self.validation),
                chosen=candidate is self.chosen,
            )
            for candidate in ranked[:_REPORTED_CANDIDATE_COUNT]
        ]


@dataclass(frozen=True)
class TrainedHead:
    """A selected head, trained on every row.

    Attributes:
        classifier: Has the head as its one member.
        selection: How it was selected.
        validation_logits: Out of fold, of shape (validation_row_count, class_count), scaled like `classifier`.
        density_ratios: p(y) / p_c(y | x) of each training row, if the head reweighted them.
    """

    classifier: Classifier
    selection: Selection
    validation_logits: torch.Tensor
    density_ratios: RowMap[torch.Tensor] | None

    @property
    def relative_density_ratios(self) -> RowMap[np.ndarray] | None:
        """`density_ratios` over their median."""
        if self.density_ratios is None:
            return None
        ratios = self.density_ratios.values.cpu().numpy()
        return RowMap(self.density_ratios.row_ids, ratios / np.median(ratios))


def assign_method_roles(ranking: Ranking, method: Method) -> Roles:
    """Assign the roles that `method` needs to the models of `ranking`."""
    if method.auxiliaries and len(ranking.models) < 2 and not method.works_alone:
        raise ShiftzooError(f"{method.name} needs an auxiliary model. Give `zoo=` at least two, or use `method='erm'`.")
    return assign_roles(ranking, method.main_models, method.auxiliaries, method.ranking == "zood", method.blends_ties)


class Pipeline:
    """The stages on one set of training rows. It has no other row's label, and its store rejects every other row.

    Attributes:
        data: The training rows, with their groups and units.
        selection_sample: The rows of `data` on which heads are selected: all, unless they are very many.
        shift_sample: The rows that every model sees, for the shift scores and the HSIC penalty.
        validation: The folds on which heads are selected.
        row_ids: All rows that it may read.
        store: The features of those rows.
    """

    def __init__(
        self,
        training: Dataset,
        store: FeatureStore,
        seed: int,
        metric: str = "accuracy",
        schedule: Schedule | None = None,
        ray: str | None = None,
        validation_data: Dataset | None = None,
        shift_sample: Dataset | None = None,
    ) -> None:
        """Create the folds.

        Args:
            training: The training rows.
            store: Their features.
            seed: For every sample and split.
            metric: What to select by.
            schedule: The length and the breadth of a search.
            ray: The address of a cluster for gradient-based searches.
            validation_data: Rows to select on, for two of DomainBed's rules. By default, each group in turn.
            shift_sample: The `select_shift_sample` of an earlier pipeline, whose features are already extracted.
        """
        require_option("metric", metric, METRICS)
        self.metric = metric
        self.schedule = schedule or Schedule()
        self.ray = ray
        self.data = prepare_training_set(training, seed)
        self.selection_sample = (
            self.data.sample(MAX_SELECTION_ROW_COUNT) if len(self.data) > MAX_SELECTION_ROW_COUNT else self.data
        )
        self.shift_sample = shift_sample or select_shift_sample(self.data, store.is_precomputed)
        self._is_cross_validated = not validation_data
        if validation_data:
            folds = [Fold(self.selection_sample.row_ids, validation_data.row_ids)]
        else:
            folds = build_leave_one_group_out_folds(self.selection_sample)
        self.validation = Validation.from_folds(
            validation_data or self.selection_sample, folds, self.data.classes, metric
        )
        self.row_ids = np.union1d(self.data.row_ids, self.validation.row_ids)
        self.store = store.restrict_to_rows(self.row_ids)
        # Configs with the same roles share these results, as a method and its ERM baseline do.
        self.get_separability = functools.cache(self._measure_separability)
        self._get_scaling = functools.cache(self._fit_scaling)
        self._get_features = functools.cache(self._prepare_features)
        self._get_closed_form = functools.cache(self._create_closed_form)

    def rank_models(
        self,
        method: Method,
        *,
        race: bool = True,
        max_gflops: float | None = None,
        all_shifts: bool = True,
        on_extraction: ExtractionCallback | None = None,
    ) -> Ranking:
        """Rank the zoo for `method`. Without `all_shifts`, shift is measured only if a role depends on it."""
        measures_shift = all_shifts or (len(self.store.models) > 2 and method.auxiliaries)
        return rank_zoo(
            self.data,
            self.store,
            self.shift_sample if measures_shift else None,
            metric=self.metric,
            top_k=method.main_models,
            race=race,
            zood=method.ranking == "zood",
            max_gflops=max_gflops,
            on_extraction=on_extraction,
        )

    def reduce_training_set(self, ranking: Ranking, roles: Roles, on_extraction: ExtractionCallback) -> Pipeline:
        """Return a pipeline on a subset if more rows would not raise held-out accuracy, and otherwise this one."""
        extracted_count = max(model.rows for model in ranking.models)
        subset = select_training_subset(self.data, self.store, roles.main, self.metric, extracted_count, on_extraction)
        return self._restrict_to_subset(subset)

    def reduce_before_finetuning(self, ranking: Ranking, roles: Roles, max_score: float) -> Pipeline:
        """Return a pipeline on a subset if frozen features score under `max_score` there, and otherwise this one."""
        extracted_count = max(model.rows for model in ranking.models)
        subset = select_provisional_subset(self.data, self.store, roles.main, self.metric, extracted_count, max_score)
        return self._restrict_to_subset(subset)

    def _restrict_to_subset(self, subset: Dataset) -> Pipeline:
        """Return the pipeline on `subset` of its rows."""
        if subset is self.data:
            return self
        return Pipeline(
            subset, self.store, self.data.seed, self.metric, self.schedule, self.ray, shift_sample=self.shift_sample
        )

    def select_head(self, config: HeadConfig, searcher: Searcher | None = None) -> Selection:
        """Let the method propose settings and choose among the results. `searcher` is for training whole networks."""
        method = config.method
        context = SearchContext(
            closed_form=config.is_closed_form,
            schedule=self.schedule,
            metric=self.metric,
            domains=len(self.data.domain_names),
            has_auxiliary=bool(config.roles.diversity or config.roles.correlation),
            measure_separability=functools.partial(self.get_separability, config.roles),
        )
        searcher = searcher or self._create_fitter(config, self.selection_sample)
        settings = method.propose(context)
        if self.schedule.search == "none":
            settings = settings[:1]
        candidates = searcher.search(settings, self.validation)
        choice = method.choose(candidates, self.validation, context)
        optimism = self.validation.estimate_optimism(
            lambda subset: method.choose(candidates, subset, context).candidate.correct
        )
        return Selection(config, searcher, self.validation, candidates, choice.candidate, choice.reason, optimism)

    def train_head(self, selection: Selection) -> TrainedHead:
        """Train the chosen candidate on every row.

        Under cross-validation, it is calibrated by temperature scaling (Guo et al., 2017).
        """
        config = selection.config
        fitted = self._create_fitter(config, self.data).fit(selection.chosen)
        selection_fitter = self._create_fitter(config, self.selection_sample)
        logits = selection_fitter.compute_validation_logits(selection.chosen, self.validation)
        inverse_temperature = 1.0
        if self._is_cross_validated:
            # A reweighted head expects the shortcut to weaken, so it is calibrated under the same weights.
            validation = self.reweight_validation(self.validation, config.roles, selection.reweighting_exponent)
            inverse_temperature = fit_logit_scale(
                logits, torch.tensor(validation.labels), torch.as_tensor(validation.weights)
            )
        widths = {name: self.store.models[name].width for name in config.roles.main}
        member = EnsembleMember(
            FeatureSpace(widths, self._get_scaling(config.roles.main)), fitted.head, inverse_temperature
        )
        classifier = Classifier(list(self.data.classes), (member,), self.data.label_type)
        logits *= inverse_temperature  # in place, since many classes make it large
        return TrainedHead(classifier, selection, logits, fitted.ratios)

    def reweight_validation(self, validation: Validation, roles: Roles, exponent: float) -> Validation:
        """Multiply each row's weight by (p(y) / p_c(y | x)) ** `exponent`, which is large where a shortcut fails."""
        if not exponent:
            return validation
        ratios = self._get_closed_form(roles, self.selection_sample).ratios.get(validation.row_ids)
        weights = validation.weights * ratios.cpu().numpy() ** exponent
        return replace(validation, weights=weights / weights.sum())

    def compute_moments(self, roles: Roles, fold_row_ids: RowIds | None = None) -> Moments:
        """Compute the moments of the scaled main features, over every training row or over `fold_row_ids`."""
        if fold_row_ids is None:
            return self._get_closed_form(roles, self.data).compute_moments(self.data)
        return self._get_closed_form(roles, self.selection_sample).compute_moments(
            self.selection_sample.take(fold_row_ids)
        )

    def get_features(self, roles: Roles) -> HeadFeatures:
        """Return the main and the auxiliary features of every training row."""
        return self._get_features(roles, self.data)

    def _create_fitter(self, config: HeadConfig, data: Dataset) -> Fitter:
        """Create the closed-form or the gradient-based fitter of `config` on `data`."""
        if config.is_closed_form:
            return self._get_closed_form(config.roles, data)
        return Sweep(data, self._get_features(config.roles, data), config.method, self.schedule, config.head, self.ray)

    def _create_closed_form(self, roles: Roles, data: Dataset) -> ClosedFormFitter:
        """Create the closed-form fitter on `data`."""
        return ClosedFormFitter(data, self._get_features(roles, data))

    def _measure_separability(self, roles: Roles) -> float:
        """Measure how well the main features tell the training domains apart."""
        return measure_separability(self.data, self._create_scaled_view(roles.main))

    def _fit_scaling(self, model_names: tuple[str, ...]) -> Scaling:
        """Fit the scaling of these models on a sample of the training rows."""
        row_ids = self.data.sample(_SCALING_ROW_COUNT).row_ids
        return Scaling.fit([self.store.get(name, row_ids) for name in model_names])

    def _create_scaled_view(self, model_names: tuple[str, ...]) -> FeatureView:
        """Create a view of these models' scaled and concatenated features."""
        return FeatureView(self.store, model_names, self._get_scaling(model_names))

    def _prepare_features(self, roles: Roles, data: Dataset) -> HeadFeatures:
        """Extract the main features of `data`, and create views of the auxiliary ones."""
        width = sum(self.store.models[name].width for name in roles.main)
        limits.require_within_limit("The main models' joint width", width, limits.MAX_WIDTH, "Use a single main model.")
        self.store.prepare_rows(roles.main, self.data.row_ids)
        return HeadFeatures(
            main=self._create_scaled_view(roles.main).load_rows(np.union1d(data.row_ids, self.validation.row_ids)),
            diversity=FeatureView(self.store, (roles.diversity,)) if roles.diversity else None,
            correlation=self._create_scaled_view((roles.correlation,)) if roles.correlation else None,
            common_row_ids=self.shift_sample.row_ids,
        )
