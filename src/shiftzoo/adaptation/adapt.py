"""The steps of `adapt`: from a run and a site's inputs to a run with a `SiteAdapter`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch

from shiftzoo.adaptation.evaluation import complete_evaluation, evaluate_at_site
from shiftzoo.adaptation.head import AdaptedHead, adapt_head, build_head_problem, select_frozen_view
from shiftzoo.adaptation.labels import LabelledSamples, collect_labelled_samples, embed_labels, list_unit_digests
from shiftzoo.adaptation.sampling import SiteSample, fit_corruption_detector, sample_site
from shiftzoo.adaptation.site_network import (
    SKIP_MESSAGES,
    NoNetworkError,
    SiteNetworkRequest,
    SiteRows,
    find_skip_reason,
    train_site_network,
)
from shiftzoo.adaptation.unsupervised import parse_class_priors, split_comma_separated
from shiftzoo.data import Dataset, Inputs
from shiftzoo.data.names import compute_name_key, match_names, sort_class_names
from shiftzoo.features.embedder import Embedder
from shiftzoo.finetune.config import FineTuningOptions
from shiftzoo.model.ensemble import FeaturesByModel
from shiftzoo.model.ood import OODDetector
from shiftzoo.model.run import Run
from shiftzoo.model.site import DEFAULT_SITE_NAME, SiteAdapter, SiteMean, SiteOptions, SkipReason
from shiftzoo.model.training_index import StoredLabels
from shiftzoo.readers.tables import to_strings
from shiftzoo.runtime.device import is_out_of_memory
from shiftzoo.runtime.errors import ModelError, ShiftzooError, build_unknown_name_error, summarize_error
from shiftzoo.runtime.progress import log
from shiftzoo.stats.calibration import compute_top1
from shiftzoo.stats.regression import Moments, build_class_score_layer
from shiftzoo.stats.whitening import SourceStatistics

_QUANTILE_LEVELS = np.linspace(0.01, 0.99, 50)  # of `SiteAdapter.confidence_quantiles`
_SYNTHETIC_ROW_COUNT = 4096


def parse_site_options(
    classes: str | Sequence[Any] | None, target_accuracy: float | None, class_priors: str | Mapping[Any, float] | None
) -> SiteOptions:
    """Validate the arguments of `Predictor.adapt` that carry over to its next round."""
    if target_accuracy is not None and not 0 < target_accuracy < 1:
        raise ShiftzooError(f"`target_accuracy={target_accuracy:g}` is not a fraction between 0 and 1, such as 0.95.")
    if isinstance(classes, str):
        classes = split_comma_separated(classes)
    return SiteOptions(
        classes=None if classes is None else to_strings(classes),
        target_accuracy=None if target_accuracy is None else float(target_accuracy),
        class_priors=None if class_priors is None else parse_class_priors(class_priors),
    )


def adapt_run(
    run: Run,
    embedder: Embedder,
    inputs: Inputs,
    labelled_data: Dataset | None,
    site_name: str | None,
    options: SiteOptions,
    tuning: FineTuningOptions,
    save_head_only: Callable[[Run], None],
) -> Run:
    """Adapt `run` to the site of `inputs`.

    Each round starts from `run.base_classifier`, so that no label is scored by a head that has learned from it.

    Args:
        run: From `fit`, or from an earlier round of `adapt`.
        embedder: Extracts the features of its models.
        inputs: The site's rows.
        labelled_data: The rows that are labelled in this round, if there are any.
        site_name: With None, an adapted `run` infers from `inputs` whether the site is the same.
        options: Those that are None keep their values from an earlier round at the same site.
        tuning: Whether to train a network, and for how long.
        save_head_only: Called with the run that adapts only the head, before a network is trained.
    """
    if tuning.mode == "on" and inputs.modality != "image":
        raise ShiftzooError(f"`tune='on'` needs images, and these inputs are {inputs.modality}.")
    if site_name is not None and not site_name.strip():
        raise ShiftzooError(f"`site={site_name!r}` is empty. Pass a name, or omit it.")
    if run.moments is None:
        log.warning("This run predates `adapt`, and stores no moments of its training rows. Fitting again does better.")
    new_labels = embed_labels(run, embedder, labelled_data) if labelled_data else None
    sample = sample_site(embedder, inputs)
    moments = run.moments or _estimate_moments_from_gaussians(run, sample.features_by_model)
    source = SourceStatistics.from_moments(moments)

    run = _select_starting_run(run, site_name, sample, new_labels, source)
    earlier = run.site
    site_name = site_name or (earlier.name if earlier else DEFAULT_SITE_NAME)
    if earlier:
        options = options.with_defaults(earlier.options)
        if earlier.is_better_sampled(len(sample.row_ids)):
            sample = replace(sample, site_row_count=earlier.evaluation.rows)
        if earlier.has_discarded_labels and new_labels:
            _require_enough_labels(earlier, new_labels)
            run = run.remove_site()

    labelled = collect_labelled_samples(run, sample, new_labels, options.classes)
    context = _Round(run, earlier, embedder, inputs, sample, labelled, moments, source, site_name, options)
    if earlier and earlier.has_discarded_labels and not new_labels:
        if tuning.mode == "on":
            raise ShiftzooError("`tune='on'` needs the labels that this run learned from. Pass them in `labels=`.")
        return context.build_run(_reuse_site_head(earlier, options))
    label_names = labelled.stored.labels if labelled else []
    classes = _list_site_classes(run.base_classifier.classes, label_names, options.classes)
    problem = build_head_problem(run, moments, source, classes, sample, labelled, options.class_priors)
    head = adapt_head(run, problem, sample, labelled)
    return _add_network_if_needed(context, head, labelled_data, tuning, save_head_only)


@dataclass(frozen=True)
class _Round:
    """One call of `adapt`, once its rows are encoded. All features are those of the models of `embedder`.

    Attributes:
        run: The run to adapt, with its site only if this round builds on that site's labels.
        earlier: The result of the previous round at this site, if there was one.
        embedder: Of the run that was passed to `adapt`.
        inputs: The site's rows.
        sample: A random sample of them.
        labelled: The labelled rows of all rounds.
        moments: Of the training rows.
        source: The statistics of `moments`.
        site_name: The site's name.
        options: With the defaults from `earlier`.
    """

    run: Run
    earlier: SiteAdapter | None
    embedder: Embedder
    inputs: Inputs
    sample: SiteSample
    labelled: LabelledSamples | None
    moments: Moments
    source: SourceStatistics
    site_name: str
    options: SiteOptions

    def build_run(self, head: AdaptedHead) -> Run:
        """Build the run with the classifier of `head`, and its evaluation, detector and thresholds."""
        run = self.run
        sample = self.sample
        evaluation = replace(evaluate_at_site(run, head, sample, self.labelled), site=self.site_name)
        stored = _update_stored_labels(run, self.labelled.stored, head) if self.labelled else None
        site = SiteAdapter(
            classifier=head.classifier,
            ood_detector=_refit_class_scores(run, self.moments, head, sample),
            evaluation=replace(evaluation, tuning=head.network.results) if head.network else evaluation,
            options=self.options,
            labels=stored,
            unit_digests=list_unit_digests(run, self.inputs, stored),
        )
        if self.earlier and self.earlier.is_better_sampled(len(sample.row_ids)) and site.ood_detector.has_site:
            site = _inherit_site_statistics(site, self.earlier)
        else:
            site = _fit_site_statistics(run, site, head, sample)
        if _needs_corruption_detector(site):
            corruption_detector = fit_corruption_detector(run, self.source, self.embedder, self.inputs, sample)
            site = replace(site, ood_detector=replace(site.ood_detector, corruption_detector=corruption_detector))

        adapted_run = run if head.method == "kept" else run.remove_site()
        if network := head.network:
            adapted_run = replace(
                adapted_run,
                models=adapted_run.models | {network.name: network.record},
                finetuned_weights=adapted_run.finetuned_weights | {network.name: network.state},
                encoder_directories=adapted_run.encoder_directories | network.encoder_directories,
            )
        return complete_evaluation(replace(adapted_run, site=site, is_bundle=False), run, head, sample, self.labelled)


def _add_network_if_needed(
    context: _Round,
    head: AdaptedHead,
    labelled_data: Dataset | None,
    tuning: FineTuningOptions,
    save_head_only: Callable[[Run], None],
) -> Run:
    """Return the run with a network that is trained at the site, or else the run with `head` and the reason."""
    head_only_run = context.build_run(head)
    assert head_only_run.site is not None
    site = head_only_run.site
    # A site that has a network gets a new one, since silently dropping it would lose accuracy.
    is_required = tuning.mode == "on" or bool(context.earlier and context.earlier.evaluation.tuning)
    if tuning.mode == "off" or (context.inputs.modality != "image" and not is_required):
        return head_only_run

    def record_skip(reason: SkipReason) -> Run:
        return replace(head_only_run, site=replace(site, evaluation=replace(site.evaluation, not_tuned=reason)))

    def skip_network(reason: SkipReason) -> Run:
        if is_required:
            raise ShiftzooError(f"{SKIP_MESSAGES[reason]} To adapt only the head, pass `tune='off'`.")
        return record_skip(reason)

    if context.inputs.modality != "image":
        return skip_network("missing images")
    rows = SiteRows.collect(context.inputs, context.sample, labelled_data, context.labelled)
    class_priors = context.options.class_priors
    if reason := find_skip_reason(rows, context.labelled, class_priors is not None, site, is_required):
        return skip_network(reason)

    save_head_only(record_skip("unfinished"))
    base_run = context.run.remove_site()
    frozen_run, frozen_source = select_frozen_view(base_run, context.moments, context.source)
    classes = head.classifier.classes
    zoo = build_head_problem(
        frozen_run, context.moments, frozen_source, classes, context.sample, context.labelled, class_priors
    )
    request = SiteNetworkRequest(
        base_run, context.embedder, zoo, head, context.inputs, context.sample, context.labelled, rows, tuning.minutes
    )
    try:
        return context.build_run(train_site_network(request))
    except NoNetworkError as error:
        return record_skip(error.reason) if error.reason == "worse" else skip_network(error.reason)
    except (ModelError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not is_out_of_memory(error):
            raise
        log.warning(f"Training a network failed: {summarize_error(error)}")
        return skip_network("failed")


def _update_stored_labels(run: Run, stored: StoredLabels, head: AdaptedHead) -> StoredLabels:
    """Replace the features and the predictions of an earlier round's network in `stored` by those of `head`, if any."""
    features = stored.features[:, : run.feature_space.width]
    predictions: list[tuple[str, float] | None] = [None] * len(stored)
    if head.network:
        features = torch.cat([features, head.network.label_features], 1)
    if head.network and head.out_of_fold_logits is not None:
        class_indices, confidence = compute_top1(head.out_of_fold_logits)
        class_names = [head.classifier.classes[index] for index in class_indices]
        predictions = list(zip(class_names, confidence.tolist(), strict=True))
    records = [
        msgspec.structs.replace(record, held_out_prediction=prediction)
        for record, prediction in zip(stored.records, predictions, strict=True)
    ]
    return StoredLabels(features, records)


def _select_starting_run(
    run: Run, site_name: str | None, sample: SiteSample, new_labels: StoredLabels | None, source: SourceStatistics
) -> Run:
    """Return `run` if `sample` is from its site, and `run` without that site if it is from another."""
    site = run.site
    if site is None:
        return run
    if site_name is not None and compute_name_key(site_name) == compute_name_key(site.name):
        return run
    if site.labels and _compute_label_overlap(site.labels, sample, new_labels) > 0.5:
        return run
    if site_name is None:
        scaled = run.feature_space.transform(sample.features_by_model)
        if site.mean is None or site.mean.matches(scaled, sample.unit_ids, source):
            return run
        if site.evaluation.labels or site.options != SiteOptions():
            raise ShiftzooError(
                f"This run is adapted to the site {site.name!r}, and these inputs appear to be from another. For "
                f"another site, pass `site=` with a new name. If it is the same site, pass `site={site.name!r}`."
            )
    log.info(f"These inputs are not from the site {site.name!r}, so adaptation starts from the result of `fit`.")
    return run.remove_site()


def _compute_label_overlap(stored: StoredLabels, sample: SiteSample, new_labels: StoredLabels | None) -> float:
    """Compute the fraction of the rows of `stored` that are also in `sample` or in `new_labels`."""
    _, is_present = stored.match(sample.features, sample.digests)
    if new_labels:
        _, is_relabelled = stored.match(new_labels.features, new_labels.digests)
        is_present |= is_relabelled
    return float(is_present.mean())


def _require_enough_labels(site: SiteAdapter, new_labels: StoredLabels) -> None:
    """Raise if `new_labels` are fewer than the discarded labels of `site` that they would replace."""
    if len(new_labels) < site.evaluation.labels:
        raise ShiftzooError(
            f"This run learned from {site.evaluation.labels:,} labels that its bundle does not store, and "
            f"{len(new_labels):,} would replace them. Include the earlier labels in `labels=`, or adapt the run "
            "that the bundle was exported from."
        )


def _reuse_site_head(site: SiteAdapter, options: SiteOptions) -> AdaptedHead:
    """Reuse the classifier of `site`, which cannot be refitted, since its labels are not stored."""
    if options.class_priors != site.options.class_priors:
        raise ShiftzooError(
            "This run's head has learned from labels. To apply `class_priors=`, also pass those labels in `labels=`."
        )
    classes = _list_site_classes(site.classifier.classes, labels=[], requested_classes=options.classes)
    return AdaptedHead(site.classifier.select_classes(classes), "kept")


def _list_site_classes(
    known_classes: Sequence[str], labels: Sequence[str], requested_classes: Sequence[str] | None
) -> list[str]:
    """List the classes of the adapted classifier: by default, `known_classes` and any new ones among `labels`."""
    if requested_classes is None and set(labels) <= set(known_classes):
        return list(known_classes)
    available_classes = sort_class_names({*known_classes, *labels})
    if requested_classes is None:
        return available_classes
    class_indices = match_names(requested_classes, available_classes)
    unknown_classes = np.array(requested_classes)[class_indices < 0].tolist()
    if unknown_classes:
        raise build_unknown_name_error("class", unknown_classes[0], available_classes)
    classes = [available_classes[index] for index in np.unique(class_indices)]
    if len(classes) < 2:
        raise ShiftzooError(f"`classes={','.join(requested_classes)!r}` needs at least two classes.")
    excluded_labels = set(labels) - set(classes)
    if excluded_labels:
        raise ShiftzooError(
            f"A row is labelled {min(excluded_labels)!r}, which is not in `classes=`. Add it there, or correct the "
            "label."
        )
    return classes


def _refit_class_scores(run: Run, moments: Moments, head: AdaptedHead, sample: SiteSample) -> OODDetector:
    """Return the detector of `run` with scores for the classes of `head`, so that any other class is OOD.

    The moments of a new class come from the rows of `sample` that are predicted as it.
    """
    class_indices = torch.as_tensor(match_names(head.classifier.classes, run.base_classifier.classes))
    is_new_class = class_indices < 0
    base_class_count = len(run.base_classifier.classes)
    class_count = base_class_count + int(is_new_class.sum())
    class_indices[is_new_class] = torch.arange(base_class_count, class_count)

    moments = moments.pad_classes(class_count)
    predictions = head.compute_site_logits(sample).argmax(1)
    has_new_class = is_new_class[predictions]
    if has_new_class.any():
        scaled = run.feature_space.transform(sample.features_by_model)
        pseudo_labels = class_indices[predictions]
        moments += Moments.from_features(scaled[has_new_class], pseudo_labels[has_new_class], class_count)
    weight, bias = build_class_score_layer(moments)
    layer = (weight[:, class_indices], bias[class_indices])
    return run.ood_detector.with_class_scores(run.feature_space, layer, is_new_class)


def _fit_site_statistics(run: Run, site: SiteAdapter, head: AdaptedHead, sample: SiteSample) -> SiteAdapter:
    """Fit the reference Gaussian, the mean and the confidence quantiles of `site` to `sample`."""
    features = sample.features_by_model
    _, confidence = compute_top1(head.compute_site_logits(sample))
    return replace(
        site,
        ood_detector=site.ood_detector.fit_site(features, sample.unit_ids),
        mean=SiteMean.from_features(run.feature_space.transform(features), sample.unit_ids),
        confidence_quantiles=np.quantile(confidence, _QUANTILE_LEVELS).tolist(),
    )


def _inherit_site_statistics(site: SiteAdapter, earlier: SiteAdapter) -> SiteAdapter:
    """Copy the statistics of `earlier` to `site`. The class fractions are copied only if the classes are the same."""
    evaluation = replace(site.evaluation, rows=earlier.evaluation.rows)
    if earlier.evaluation.shares.keys() == evaluation.shares.keys():
        evaluation = replace(evaluation, shares=earlier.evaluation.shares)
    return replace(site, evaluation=evaluation, mean=earlier.mean, confidence_quantiles=earlier.confidence_quantiles)


def _needs_corruption_detector(site: SiteAdapter) -> bool:
    """Return whether `site` may get a confidence threshold, and has no corruption detector yet."""
    can_accept_rows = site.options.target_accuracy and site.ood_detector.has_site and site.evaluation.after
    return bool(can_accept_rows) and site.ood_detector.corruption_detector is None


def _estimate_moments_from_gaussians(run: Run, site_features: FeaturesByModel) -> Moments:
    """Estimate the moments that format 1 lacks, from rows drawn from its Gaussians and labelled by its classifier."""
    generator = torch.Generator().manual_seed(0)
    detector = run.base_ood_detector
    rows_per_domain = _SYNTHETIC_ROW_COUNT // len(detector.domains)
    synthetic_rows = torch.cat([domain.gaussian.sample(rows_per_domain, generator) for domain in detector.domains])
    features = {detector.distance_model: synthetic_rows}
    # Only `distance_model` has Gaussians, so the other models' features are resampled from the site's rows.
    for name, block in site_features.items():
        if name not in features:
            row_indices = torch.randint(len(block), (len(synthetic_rows),), generator=generator)
            features[name] = block[row_indices]
    labels = run.base_classifier.compute_logits(features).argmax(1)
    return Moments.from_features(run.feature_space.transform(features), labels, len(run.base_classifier.classes))
