"""Text summaries of `adapt`, `evaluate` and `check` at a new site."""

import math
from collections.abc import Mapping

from shiftzoo.adaptation.evaluation import THRESHOLD_CONFIDENCE_LEVEL, compute_min_label_count
from shiftzoo.adaptation.site_network import SKIP_MESSAGES
from shiftzoo.metrics.scores import Scores
from shiftzoo.model.site import DEFAULT_SITE_NAME, ConfidenceThreshold, SiteEvaluation
from shiftzoo.report.summary import (
    SCORE_TOLERANCE,
    Summary,
    describe_majority_baseline,
    describe_never_predicted,
    describe_scores,
    describe_weakest_classes,
    drop_empty_topics,
    format_names,
    join_sentences,
)
from shiftzoo.report.tables import get_metric_name
from shiftzoo.shift.scores import MIN_DOMAIN_ROW_COUNT

# More labels are recommended if the accuracy's interval is wider than this.
_MAX_INTERVAL_WIDTH = 0.2
# A larger fraction of out-of-distribution rows is reported.
_MAX_OOD_FRACTION = 0.05
# The total variation distance from the training priors that counts as label shift, in addition to sampling error.
_MAX_PRIOR_DISTANCE = 0.2
# A fraction of rows differs from that of an adapted site if it changes by this, plus `_Z_THRESHOLD` standard errors.
_MAX_FRACTION_CHANGE = 0.05
_Z_THRESHOLD = 3

# The keys are the values of `SiteEvaluation.step`, which runs store.
_ADAPTATION_DESCRIPTIONS = {
    "labels": "It learned from {label_count:,} labels of this site.",
    "recentre": "It shifted each class's score, going by {row_count:,} unlabelled rows.",
    "sharpen": "It was self-trained on {row_count:,} unlabelled rows.",
    "both": "It shifted each class's score, and was self-trained on {row_count:,} unlabelled rows.",
    "kept": "It keeps what it learned from earlier labels.",
    "none": "The labels showed no gain, so only the confidences changed.",
}


def _format_interval_suffix(interval: tuple[float, float] | None) -> str:
    """Format a 90% interval in parentheses after a leading space, or return an empty string if it is None."""
    if interval is None:
        return ""
    low, high = interval
    return f" (90% interval: {low:.0%} to {high:.0%})"


def format_site_title(evaluation: SiteEvaluation) -> str:
    """Format the title of an adapted run's report."""
    if evaluation.after is None or not evaluation.is_fair:
        return "Accuracy at this site is not known yet"
    low, high = evaluation.interval
    return f"About {evaluation.after.accuracy:.0%} accuracy at this site, likely {low:.0%} to {high:.0%}"


def summarize_adaptation(evaluation: SiteEvaluation) -> Summary:
    """Summarize the results of `adapt`."""
    bias_warning = "The labelled rows are no random sample of this site, so they cannot show how it does there."
    return drop_empty_topics(
        {
            "Site": "" if evaluation.site == DEFAULT_SITE_NAME else evaluation.site,
            "Warning": "" if evaluation.is_fair else bias_warning,
            "Accuracy": _describe_accuracy(evaluation),
            "Fails": _describe_failures(evaluation),
            "Accepts": _describe_threshold(evaluation.abstention, evaluation.is_fair) if evaluation.abstention else "",
            "Changed": _describe_changes(evaluation),
            "Tuning": _describe_tuning(evaluation),
            "Next": _describe_next_steps(evaluation),
        }
    )


def _describe_accuracy(evaluation: SiteEvaluation) -> str:
    """Describe the accuracy at the site before and after adaptation, or why it is unknown."""
    before = evaluation.before
    after = evaluation.after
    if before is None or after is None:
        text = "Not measured, since no new row from this site has a label."
        if evaluation.accuracy is not None:
            interval_suffix = _format_interval_suffix(evaluation.interval)
            text += f" Going by the training domains alone, {evaluation.accuracy:.0%}{interval_suffix}."
        return text
    if not evaluation.is_fair:
        return f"Not known at this site. Of the {after.rows:,} labelled rows, {after.accuracy:.0%} are right."

    sentences = [
        f"{after.accuracy:.0%} at this site{_format_interval_suffix(after.interval)}, "
        f"against {before.accuracy:.0%} before adapting{_format_interval_suffix(before.interval)}.",
        f"Each of {after.rows:,} labelled rows was scored by a model that had not learned from it or its unit.",
    ]
    low, high = after.interval or (0, 1)
    if before.accuracy != after.accuracy and low <= before.accuracy <= high:
        sentences.append("With so few, the difference may be chance.")
    if evaluation.metric == "balanced":
        sentences.append(
            f"It aimed at balanced accuracy: {after.balanced_accuracy:.0%}, against {before.balanced_accuracy:.0%}."
        )
    sentences.append(describe_majority_baseline(after, evaluation.metric))
    return join_sentences(*sentences)


def _describe_failures(evaluation: SiteEvaluation) -> str:
    """Name the weakest classes and the classes that are never predicted, and report a high OOD fraction."""
    sentences = []
    if evaluation.after:
        sentences.append(describe_weakest_classes(evaluation.after))
    if evaluation.never_predicted:
        sentences.append(f"Never predicted here: {format_names(evaluation.never_predicted)}.")
    if evaluation.unfamiliar > _MAX_OOD_FRACTION:
        sentences.append(f"{evaluation.unfamiliar:.0%} of the rows are unfamiliar.")
    return join_sentences(*sentences)


def _describe_threshold(abstention: ConfidenceThreshold, is_representative_sample: bool) -> str:
    """Describe the confidence threshold of selective prediction and its coverage, or why there is no threshold."""
    target = f"{100 * abstention.target:g}%"
    if abstention.threshold is not None:
        # The complement is rounded to three significant digits, so that a threshold of 0.9997 is not shown as 1.
        complement = float(f"{1 - abstention.threshold:.3g}")
        return (
            f"About {abstention.answered:.0%} of the rows: those that resemble this site, with a confidence of "
            f"{1 - complement:.8g} or more. With {THRESHOLD_CONFIDENCE_LEVEL:.0%} certainty, "
            f"at least {target} of such rows are right."
        )
    if not is_representative_sample:
        return f"No rows. It takes a random sample of labels to show the target of {target}."
    if abstention.outcome == "too few rows":
        return f"No rows. It takes {MIN_DOMAIN_ROW_COUNT} rows of the site to know which others resemble it."
    if abstention.outcome == "out of reach":
        return (
            f"No rows. The target of {target} can't be reached: even the most confident predictions are wrong too "
            "often."
        )
    min_label_count = compute_min_label_count(abstention.target)
    return (
        f"No rows. The target of {target} can't be shown with so few labels. It takes {min_label_count:,} if every "
        f"prediction is right, and usually {4 * min_label_count:,} or more."
    )


def _describe_changes(evaluation: SiteEvaluation) -> str:
    """Describe how adaptation changed the head and its set of classes."""
    if evaluation.step == "none" and not evaluation.labels:
        text = (
            "The head is unchanged, since images alone cannot tell a change in appearance from a change in class "
            "proportions. If you know the site's proportions, pass --class-priors."
        )
    else:
        template = _ADAPTATION_DESCRIPTIONS[evaluation.step]
        text = template.format(label_count=evaluation.labels, row_count=evaluation.rows)
    if evaluation.new_classes:
        text += f" New classes: {format_names(evaluation.new_classes)}."
    if evaluation.dropped_classes:
        text += f" It no longer predicts {format_names(evaluation.dropped_classes)}."
    return text


def _describe_tuning(evaluation: SiteEvaluation) -> str:
    """Describe the network that was trained at the site and the reason for its weight, or why there is none."""
    tuning = evaluation.tuning
    if tuning is None:
        return SKIP_MESSAGES.get(evaluation.not_tuned, "")
    action = (
        f"{tuning.model} was trained on this site's images at {tuning.side} pixels, with the frozen models as its "
        f"second teacher. It has {tuning.share:.0%} of the weight"
    )
    if tuning.tuned is None:
        return f"{action}, which no label of this site has checked."
    return (
        f"{action}, since on held-out labels it scores {tuning.tuned:.0%} and the frozen models {tuning.frozen:.0%}. "
        f"Before the labels, its weight was {tuning.expected_share:.0%}. Adapting only the head scores "
        f"{tuning.head_only:.0%}."
    )


def _describe_next_steps(evaluation: SiteEvaluation) -> str:
    """Recommend what to do with the adapted run. The report renders text in backticks as code."""
    scores = evaluation.after
    if scores is None or not evaluation.is_fair:
        return _describe_labeling_advice(evaluation)
    label_more = "Label more rows, from `shiftzoo pick` on this run, and adapt it again"
    _, majority_fraction = scores.majority
    if majority_fraction == 1:
        return f"Every label is of one class, so nothing shows that it tells the classes apart here. {label_more}."
    if scores.get_metric(evaluation.metric) <= scores.score_majority(evaluation.metric) + SCORE_TOLERANCE:
        return (
            f"Do not ship it yet: it does no better than always predicting one class. {label_more}, or fit with a "
            "stronger encoder."
        )
    if evaluation.abstention and evaluation.abstention.outcome != "reached":
        return f"{label_more}, or lower the target."
    low, high = evaluation.interval
    if high - low > _MAX_INTERVAL_WIDTH:
        return (
            f"If the low end of the interval is good enough, ship it with `shiftzoo export`. {label_more} to narrow it."
        )
    return "If that is good enough, ship it with `shiftzoo export`."


def _describe_labeling_advice(evaluation: SiteEvaluation) -> str:
    """Recommend labeling a random sample. For a site with no labels, add the gain that cross-validation measured."""
    advice = "Label the 25 rows that `shiftzoo pick` lists, and pass them to `shiftzoo adapt` as `--labels`."
    curve_point = evaluation.label_worth
    if evaluation.labels or curve_point is None:
        return advice
    return (
        f"{advice} They measure it here. On your training domains, so many took {get_metric_name(evaluation.metric)} "
        f"from {curve_point.before:.0%} to {curve_point.after:.0%}."
    )


def summarize_evaluation(scores: Scores) -> Summary:
    """Summarize the results of `evaluate`."""
    accuracy_topic = "Training accuracy" if scores.on_training_rows else "Accuracy"
    summary = {
        accuracy_topic: describe_scores(scores, _format_interval_suffix(scores.interval)),
        "Baseline": describe_majority_baseline(scores),
    }
    if scores.before:
        interval_suffix = _format_interval_suffix(scores.before.interval)
        summary["Before"] = f"{scores.before.accuracy:.1%}{interval_suffix} without adapting."
    if scores.accepted:
        coverage, accuracy = scores.accepted
        if accuracy is None:
            summary["Accepts"] = "No rows."
        else:
            summary["Accepts"] = f"{coverage:.1%} of the rows, of which {accuracy:.1%} are right."
    summary["Fails"] = join_sentences(describe_weakest_classes(scores), describe_never_predicted(scores))
    return drop_empty_topics(summary)


def describe_drift(
    ood_fraction: float,
    class_fractions: Mapping[str, float],
    row_count: int,
    training_priors: Mapping[str, float],
    site_evaluation: SiteEvaluation | None,
    has_score_shift: bool,
) -> str:
    """Describe how a batch differs from the adapted site, or else from the training data, and recommend a next step.

    Args:
        ood_fraction: The fraction of the batch that is out of distribution.
        class_fractions: The fraction of the batch that is predicted as each class.
        row_count: The number of readable rows in the batch.
        training_priors: The class priors of the training data. Empty if they are unknown.
        site_evaluation: The evaluation of the adapted site, or None if the run is not adapted.
        has_score_shift: Whether the mean linear class scores differ significantly from those of the adapted site.
    """
    if site_evaluation:
        # The site's statistics come from the same head as the batch's, so a smaller change is significant.
        ood_tolerance = _compute_tolerance(
            (ood_fraction, site_evaluation.unfamiliar), row_counts=(row_count, site_evaluation.rows)
        )
        has_many_ood_rows = ood_fraction - site_evaluation.unfamiliar > ood_tolerance
        has_label_shift = has_score_shift or _has_label_shift_from_site(class_fractions, row_count, site_evaluation)
        label_shift_finding = "the classes seem to have other shares than when it was adapted"
    else:
        has_many_ood_rows = ood_fraction > _MAX_OOD_FRACTION
        has_label_shift = _has_label_shift_from_training(class_fractions, row_count, training_priors)
        label_shift_finding = "the predicted classes have other shares than in training"

    findings = []
    if has_many_ood_rows:
        findings.append("many rows are unfamiliar")
    if has_label_shift:
        findings.append(label_shift_finding)
    advice = "Only labels settle it. Label the rows that `shiftzoo pick` lists, then run `shiftzoo adapt`."
    if findings:
        return f"Expect trouble: {' and '.join(findings)}. {advice}"
    if site_evaluation:
        return (
            "Nothing stands out against the site that it was adapted to. Only new labels can show that it still works."
        )
    return f"Nothing stands out, but a site can look familiar and fail. {advice}"


def _has_label_shift_from_training(
    class_fractions: Mapping[str, float], row_count: int, training_priors: Mapping[str, float]
) -> bool:
    """Return whether the total variation distance between `class_fractions` and `training_priors` is significant."""
    if not training_priors:
        return False
    distance = sum(abs(fraction - training_priors.get(name, 0)) for name, fraction in class_fractions.items()) / 2
    sampling_error = math.sqrt(len(class_fractions) / row_count) / 2
    return distance > _MAX_PRIOR_DISTANCE + sampling_error


def _has_label_shift_from_site(
    class_fractions: Mapping[str, float], row_count: int, evaluation: SiteEvaluation
) -> bool:
    """Return whether any of `class_fractions` differs significantly from that of the adapted site."""
    for name, fraction in class_fractions.items():
        site_fraction = evaluation.shares[name]
        tolerance = _compute_tolerance((fraction, site_fraction), row_counts=(row_count, evaluation.rows))
        if abs(fraction - site_fraction) > tolerance:
            return True
    return False


def _compute_tolerance(fractions: tuple[float, float], row_counts: tuple[int, int]) -> float:
    """Compute the largest difference between the `fractions` of two samples that is not significant."""
    pooled_fraction = (fractions[0] + fractions[1]) / 2
    standard_error = math.sqrt(pooled_fraction * (1 - pooled_fraction) * (1 / row_counts[0] + 1 / row_counts[1]))
    return _MAX_FRACTION_CHANGE + _Z_THRESHOLD * standard_error
