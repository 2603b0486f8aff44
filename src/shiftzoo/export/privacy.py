"""Strip a run for export, so that it has no single row, no statistic that spans the rows, and no file name or path."""

from dataclasses import replace
from pathlib import Path

import torch

from shiftzoo.data.names import match_names
from shiftzoo.features.records import ModelRecord
from shiftzoo.finetune.config import FineTuningConfig
from shiftzoo.model.ensemble import Classifier
from shiftzoo.model.ood import SITE_DOMAIN_NAME, OODDetector, ReferenceDomain
from shiftzoo.model.results import FitResults
from shiftzoo.model.run import Run
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.progress import log
from shiftzoo.shift.scores import MIN_DOMAIN_ROW_COUNT, SHIFT_SPLIT_COUNT
from shiftzoo.stats.gaussian import Gaussian, remove_columns, truncate_gaussian, truncate_moments
from shiftzoo.stats.regression import Moments, build_class_score_layer

_HIDDEN_CLASS_MARGIN = 5  # by which a hidden class's logit is under the mean of the others


def remove_private_data(run: Run) -> Run:
    """Return what a bundle or an ONNX file may hold of `run`."""
    hidden_classes = _list_single_row_classes(run)
    single_training_classes = [name for name, count in run.training_counts.items() if count == 1]
    base_classes = run.base_classifier.classes
    is_single = torch.tensor([name in single_training_classes for name in base_classes])
    moments = truncate_moments(run.moments, is_single) if run.moments else None

    def strip_detector(detector: OODDetector, classes: list[str]) -> OODDetector:
        if moments and single_training_classes:
            detector = _rebuild_class_scores(run, detector, classes, moments)
        return replace(detector, domains=tuple(_truncate_domain(run, domain) for domain in detector.domains))

    site = run.site
    if site:
        site = replace(
            site,
            classifier=_hide_classes(site.classifier, hidden_classes),
            ood_detector=strip_detector(site.ood_detector, site.classifier.classes),
            labels=None,
            unit_digests=[],
            confidence_quantiles=[],
            mean=site.mean if site.evaluation.rows >= MIN_DOMAIN_ROW_COUNT else None,
        )
    return replace(
        run,
        models={name: _remove_local_path(record) for name, record in run.models.items()},
        base_classifier=_hide_classes(run.base_classifier, single_training_classes),
        base_ood_detector=strip_detector(run.base_ood_detector, base_classes),
        moments=moments,
        fingerprints=None,
        results=_keep_aggregate_metrics(run.results) if run.results else None,
        site=site,
        is_bundle=True,
    )


def _remove_local_path(record: ModelRecord) -> ModelRecord:
    """Clear the source of a model that was loaded from a local path."""
    if not Path(record.spec.source).is_absolute():
        return record
    return replace(record, spec=replace(record.spec, source=""))


def _list_single_row_classes(run: Run) -> list[str]:
    """List the classes that were learned from one row, whose weights are that row's features up to a linear map.

    Raises:
        ShiftzooError: If the site needs such a class, or if fewer than two others remain.
    """
    site = run.site
    site_labels = site.labels.labels if site and site.labels else []
    classes = run.classifier.classes
    names = [name for name in classes if run.training_counts.get(name, 0) + site_labels.count(name) == 1]
    needed = [name for name in names if site and (name in site_labels or site.evaluation.shares[name])]
    if site and site.has_discarded_labels:  # a class that it predicts may have had more rows among those labels
        return [name for name in names if name not in needed]
    if needed or len(classes) - len(names) < 2:
        raise ShiftzooError(
            f"The class {(needed or names)[0]!r} was learned from one row, whose features an export would reveal. "
            "Label more rows of it, or leave it out."
        )
    if names:
        log.warning(f"The export never predicts {', '.join(map(repr, names))}: it would reveal that class's only row.")
    return names


def _hide_classes(classifier: Classifier, names: list[str]) -> Classifier:
    """Remove the weights of the classes `names` from every head, so that they are never predicted."""
    is_hidden = torch.as_tensor(match_names(classifier.classes, names) >= 0)
    if not is_hidden.any():
        return classifier
    members = []
    for member in classifier.members:
        head = member.head
        *earlier_layers, (weight, bias) = head.layers
        margin = _HIDDEN_CLASS_MARGIN / member.weight if member is classifier.active_members[0] else 0.0
        last_layer = (remove_columns(weight, is_hidden), remove_columns(bias, is_hidden) - margin * is_hidden)
        bypass = None if head.bypass is None else remove_columns(head.bypass, is_hidden)
        members.append(replace(member, head=replace(head, layers=[*earlier_layers, last_layer], bypass=bypass)))
    return replace(classifier, members=tuple(members))


def _rebuild_class_scores(run: Run, detector: OODDetector, classes: list[str], moments: Moments) -> OODDetector:
    """Derive the scores of those `classes` that `fit` had from the exported `moments`, so that they add no information.

    Ridge weights sum to 0 over classes, so the original scores of the other classes would reveal a hidden one.
    """
    combined = detector.combined_score
    if combined is None:
        return detector
    class_indices = torch.as_tensor(match_names(classes, run.base_classifier.classes))
    weight, bias = build_class_score_layer(moments)
    weight = weight[:, class_indices]
    bias = bias[class_indices]
    if combined.is_new.any():
        weight = torch.where(combined.is_new, combined.weight, weight)
        bias = torch.where(combined.is_new, combined.bias, bias)
    return detector.with_class_scores(run.feature_space, (weight, bias), combined.is_new)


def _truncate_domain(run: Run, domain: ReferenceDomain) -> ReferenceDomain:
    """Replace a full-rank Gaussian of format 1 or 2, which spans its rows, by a low-rank one."""
    if not isinstance(domain.gaussian, Gaussian):
        return domain
    row_count = sum(run.training_counts.values()) / len(run.base_ood_detector.domains)
    if domain.name == SITE_DOMAIN_NAME and run.site:
        row_count = run.site.evaluation.rows
    gaussian, distance_ratio = truncate_gaussian(domain.gaussian, row_count * (1 - 1 / SHIFT_SPLIT_COUNT))
    return ReferenceDomain(domain.name, gaussian, domain.threshold * distance_ratio)


def _keep_aggregate_metrics(results: FitResults) -> FitResults:
    """Remove the examples, file names and paths from `results`."""
    profile = results.profile
    placeholders = {
        "data": "DATA",
        "zoo": [model.name for model in profile.models],
        "columns": {},
        "models": {},
        "image_directory": "",
    }
    profile = replace(
        profile,
        data=replace(profile.data, origin="", skipped=[], duplicates=[], notes=[], reading=""),
        failures={name: f"{name} could not be used." for name in profile.failures},
        provenance=profile.provenance | placeholders,
    )
    tuning = results.tuning
    if tuning:  # its plan may name the model by a path
        tuning = replace(tuning, plan=str(FineTuningConfig(tuning.model, tuning.side, tuple(tuning.steps))))
    return replace(
        results,
        profile=profile,
        tuning=tuning,
        not_tuned="",
        unfamiliar=[],
        raised=[],
        mistaken=[],
        suspects=None,
        suspected=[],
    )
