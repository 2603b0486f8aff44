"""What `fit` knows once it has trained a head on frozen features, and how it scores any classifier on the test rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shiftzoo.adaptation.validation import cross_validate_adaptation
from shiftzoo.data import Dataset, Fold, RowIds, RowMap, Validation
from shiftzoo.data.folds import TEST_SPLIT
from shiftzoo.encoders.precision import match_fitted_precision
from shiftzoo.encoders.weights import TunedState
from shiftzoo.features.embedder import Embedder
from shiftzoo.features.records import ModelRecord
from shiftzoo.features.store import Features, FeatureStore
from shiftzoo.methods.paper import ERM
from shiftzoo.metrics.diagnostics import LabelCrossValidation, cross_validate_labels
from shiftzoo.metrics.scores import compute_paired_gain, score_predictions
from shiftzoo.model.ensemble import Classifier
from shiftzoo.model.inference import extract_stable_features
from shiftzoo.model.ood import OODFit, fit_ood_detector
from shiftzoo.model.results import AdaptationValidation, HeldOutScores, LearningCurvePoint, Profile
from shiftzoo.model.training_index import TrainingFingerprints
from shiftzoo.pipeline.stages import Pipeline, Selection, TrainedHead
from shiftzoo.ranking.profiles import Ranking
from shiftzoo.ranking.roles import Roles
from shiftzoo.runtime.device import CPU
from shiftzoo.stats.calibration import compute_top1
from shiftzoo.stats.regression import Moments


@dataclass(frozen=True)
class ValidatedClassifier:
    """A classifier that `fit` could deliver, with the out-of-fold evidence for it.

    Attributes:
        classifier: On the CPU.
        models: The records of its encoders.
        finetuned_weights: By model name.
        data: The rows that `validation` and `moments` come from.
        validation: The folds that scored it.
        validation_logits: Out of fold and calibrated, of shape (validation_row_count, class_count).
        optimism: The estimated bias of their score, from all selections that were made on the same folds.
        moments: Of `data`, in the classifier's joint feature space.
        adaptation_validation: How each way of adapting it did on held-out domains.
        learning_curve: What labels gained there.
    """

    classifier: Classifier
    models: dict[str, ModelRecord]
    finetuned_weights: dict[str, TunedState]
    data: Dataset
    validation: Validation
    validation_logits: Tensor
    optimism: float
    moments: Moments
    adaptation_validation: AdaptationValidation
    learning_curve: list[LearningCurvePoint]


@dataclass(frozen=True)
class TestResult:
    """A classifier's scores on the test rows, and its logits of them."""

    scores: HeldOutScores
    logits: Tensor


@dataclass(frozen=True)
class HeldOutTest:
    """The test rows, which no selection has seen. There may be none.

    Attributes:
        data: The training rows and the test rows.
        store: The features of both.
        fold: Which are which.
        domain: The argument `test_domain`. If None, the test rows are those of the test split.
        metric: For the gain over ERM.
        device: The requested device for encoders.
    """

    data: Dataset
    store: FeatureStore
    fold: Fold
    domain: str | None
    metric: str
    device: str

    @property
    def training_data(self) -> Dataset:
        """The training rows."""
        return self.data.take(self.fold.train_row_ids)

    @property
    def test_row_ids(self) -> RowIds:
        """The ids of the test rows."""
        return self.fold.validation_row_ids

    @property
    def test_data(self) -> Dataset:
        """The test rows."""
        return self.data.take(self.test_row_ids)

    def evaluate(self, validated: ValidatedClassifier, baseline: Classifier) -> TestResult:
        """Score the classifier of `validated` beside `baseline`, which may use only encoders that it has too."""
        logits, baseline_logits = self._compute_logits(validated, [validated.classifier, baseline])
        data = self.data
        test_data = self.test_data
        classes = validated.classifier.classes
        # With one group, the gain weights rows equally, as the scores do.
        ungrouped_data = replace(data, groups=np.zeros_like(data.groups))
        validation = Validation.from_folds(ungrouped_data, [self.fold], classes, self.metric)
        is_correct = validation.compute_correct_mask(logits)
        is_baseline_correct = validation.compute_correct_mask(baseline_logits)
        is_held_out = data.in_test_split if self.domain is None else data.domains == test_data.domains[0]
        scores = HeldOutScores(
            domain=TEST_SPLIT if self.domain is None else data.domain_names[test_data.domains[0]],
            scores=score_predictions(test_data, *compute_top1(logits), classes),
            erm=score_predictions(test_data, *compute_top1(baseline_logits), classes),
            gain=compute_paired_gain(is_correct, is_baseline_correct, validation),
            copies_dropped=int(is_held_out.sum()) - len(test_data),
        )
        return TestResult(scores, logits)

    def _compute_logits(self, validated: ValidatedClassifier, classifiers: Sequence[Classifier]) -> list[Tensor]:
        """Compute each classifier's logits from the features that `predict` will compute for `validated`."""
        store = self.store
        row_ids = self.test_row_ids
        finetuned_weights = validated.finetuned_weights
        precisions = [record.key.precision for record in validated.models.values() if record.key]
        if store.is_precomputed or not (finetuned_weights or "int8" in precisions):
            return [classifier.compute_store_logits(store, row_ids).cpu() for classifier in classifiers]
        store.prepare_rows([name for name in validated.models if name not in finetuned_weights], row_ids)
        device, precision = match_fitted_precision(precisions, self.device)
        embedder = Embedder(validated.models, {}, device, precision, finetuned_weights)
        batches = extract_stable_features(validated.classifier, embedder, store.inputs, row_ids, write_cache=True)
        logits_by_batch = [
            [classifier.compute_logits(batch.features) for classifier in classifiers] for batch in batches
        ]
        return [torch.cat(logits) for logits in zip(*logits_by_batch, strict=True)]


@dataclass(frozen=True)
class FrozenFit:
    """The selected head on frozen features, and all that `assess_frozen_head` derives from it.

    Attributes:
        pipeline: On the rows that the head was trained on.
        full_training_set: Every training row. Early stopping may have left `pipeline` with fewer.
        ranking: Of the zoo.
        profile: The data and the ranking, as the report shows them.
        trained_head: The head, with its selection.
        validated: Its classifier, with the out-of-fold evidence.
        baseline: The selection of plain ERM with the same roles.
        label_validation: Each row's class scores from a ridge head that was fitted to other rows of every domain.
        ood_fit: The OOD detector on the main models.
        fingerprints: Of `full_training_set`.
        test: The test rows.
        baseline_classifier: Plain ERM, trained on every row. None without test rows.
        test_result: Of `validated`. None without test rows.
    """

    pipeline: Pipeline
    full_training_set: Dataset
    ranking: Ranking
    profile: Profile
    trained_head: TrainedHead
    validated: ValidatedClassifier
    baseline: Selection
    label_validation: LabelCrossValidation
    ood_fit: OODFit
    fingerprints: TrainingFingerprints
    test: HeldOutTest
    baseline_classifier: Classifier | None
    test_result: TestResult | None

    @property
    def selection(self) -> Selection:
        """How the head was selected."""
        return self.trained_head.selection

    @property
    def roles(self) -> Roles:
        """The main and the auxiliary models."""
        return self.selection.config.roles

    def evaluate_on_test(self, validated: ValidatedClassifier) -> TestResult | None:
        """Score another classifier beside plain ERM on the test rows, or return None if there are none."""
        return self.test.evaluate(validated, self.baseline_classifier) if self.baseline_classifier else None

    def get_validation_logits(self, validation: Validation) -> Tensor:
        """Return the head's out-of-fold logits for the rows of `validation`, which the pipeline must have scored."""
        return RowMap(self.pipeline.validation.row_ids, self.validated.validation_logits).get(validation.row_ids)


def assess_frozen_head(
    pipeline: Pipeline,
    full_training_set: Dataset,
    ranking: Ranking,
    profile: Profile,
    trained_head: TrainedHead,
    test: HeldOutTest,
) -> FrozenFit:
    """Compare `trained_head` with plain ERM, fit the diagnostics on its features, and score it on the test rows."""
    data = pipeline.data
    selection = trained_head.selection
    roles = selection.config.roles
    is_erm = type(selection.config.method) is ERM
    baseline = selection if is_erm else pipeline.select_head(replace(selection.config, method=ERM()))
    validated = _validate_head(pipeline, trained_head, ranking.optimism)

    main_features = pipeline.get_features(roles).main
    label_validation = cross_validate_labels(data, pipeline.selection_sample.row_ids, main_features)
    max_class_scores = RowMap(data.row_ids, label_validation.max_class_scores)
    feature_space = validated.classifier.feature_space
    ood_fit = fit_ood_detector(data, pipeline.store, feature_space, validated.moments, max_class_scores)

    baseline_classifier = None
    test_result = None
    if len(test.test_row_ids):
        baseline_head = trained_head if is_erm else pipeline.train_head(baseline)
        baseline_classifier = baseline_head.classifier.to_cpu()
        test_result = test.evaluate(validated, baseline_classifier)
    return FrozenFit(
        pipeline=pipeline,
        full_training_set=full_training_set,
        ranking=ranking,
        profile=profile,
        trained_head=trained_head,
        validated=validated,
        baseline=baseline,
        label_validation=label_validation,
        ood_fit=ood_fit,
        fingerprints=TrainingFingerprints.from_dataset(full_training_set, data, pipeline.store, roles.main[0]),
        test=test,
        baseline_classifier=baseline_classifier,
        test_result=test_result,
    )


def _validate_head(pipeline: Pipeline, trained_head: TrainedHead, ranking_optimism: float) -> ValidatedClassifier:
    """Collect the out-of-fold evidence for `trained_head`, and cross-validate its adaptation."""
    roles = trained_head.selection.config.roles

    def compute_fold_inputs(_: int, fold: Fold) -> tuple[Moments, Features]:
        return pipeline.compute_moments(roles, fold.train_row_ids), pipeline.get_features(roles).main

    adaptation_validation, learning_curve = cross_validate_adaptation(
        pipeline.data, pipeline.validation, trained_head.validation_logits, compute_fold_inputs, pipeline.metric
    )
    return ValidatedClassifier(
        classifier=trained_head.classifier.to_cpu(),
        models={name: pipeline.store.models[name] for name in roles.main},
        finetuned_weights={},
        data=pipeline.data,
        validation=pipeline.validation,
        validation_logits=trained_head.validation_logits,
        optimism=trained_head.selection.optimism + ranking_optimism,
        moments=pipeline.compute_moments(roles).to(CPU),
        adaptation_validation=adaptation_validation,
        learning_curve=learning_curve,
    )
