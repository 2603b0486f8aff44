"""Text summaries of `fit`, `profile` and `benchmark`, shared by the terminal and the HTML report."""

from collections.abc import Sequence

import numpy as np

from shiftzoo.data.folds import TEST_SPLIT
from shiftzoo.data.framing import ImageInputConfig
from shiftzoo.heads.head import TUNED_HEAD
from shiftzoo.metrics.scores import NEW_DOMAIN_COVERAGE, Gain, Scores
from shiftzoo.model.results import FineTuningResults, FitResults, HeldOutScores, Profile
from shiftzoo.pipeline.benchmark_results import Benchmark
from shiftzoo.report.tables import format_gain, get_metric_name
from shiftzoo.shift.scores import MIN_DOMAIN_ROW_COUNT

# Maps each topic label, such as "Model", to its paragraph, in display order.
type Summary = dict[str, str]

# A test score that is this far below the estimate is reported, even if it is within the estimate's interval.
LARGE_SCORE_DROP = 0.1
# Scores that differ by less than this are equal up to floating-point error.
SCORE_TOLERANCE = 1e-9

_MAX_LISTED_NAMES = 10
_MAX_WEAKEST_CLASSES = 3
_RECALL_PSEUDOCOUNT = 2

_AGREEMENT_DESCRIPTIONS = {
    "agree": "They agree on the classes.",
    "disagree": "They disagree on the classes: the same features have other labels in another domain.",
    "misleading": (
        "What tells the classes apart in one misleads in another. The cause may be their appearance, or their labels."
    ),
    "unknown": "These rows cannot tell whether they label things alike.",
}
# The keys are those of `FineTuningResults.families`, which runs store.
_AUGMENTATION_DISPLAY_NAMES = {
    "standardising": "instance normalisation",
    "colour": "colour jitter",
    "lighting": "brightness and contrast jitter",
    "blurring": "blur",
    "mirroring": "horizontal flip",
    "upending": "vertical flip",
    "turning": "rotation",
    "zooming": "scaling",
    "inverting": "colour inversion",
}


def join_sentences(*sentences: str) -> str:
    """Join the non-empty `sentences` with spaces."""
    return " ".join(sentence for sentence in sentences if sentence)


def drop_empty_topics(summary: Summary) -> Summary:
    """Return `summary` without the topics that have no text."""
    return {topic: text for topic, text in summary.items() if text}


def format_names(names: Sequence[str]) -> str:
    """Join the first `_MAX_LISTED_NAMES` of `names` with commas, and count the rest."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def count_training_domains(results: FitResults) -> int:
    """Count the domains in the data, excluding a test domain."""
    domain_count = len(results.profile.data.domains)
    has_test_domain = results.test is not None and results.test.domain != TEST_SPLIT
    return domain_count - 1 if has_test_domain else domain_count


def describe_scores(scores: Scores, interval_suffix: str = "") -> str:
    """Describe the main metrics in one sentence. `interval_suffix` is inserted after the accuracy."""
    clauses = [
        f"{scores.accuracy:.1%} of {scores.rows:,} rows are right{interval_suffix}",
        f"balanced accuracy {scores.balanced_accuracy:.1%}",
    ]
    if len(scores.domains) > 1:
        clauses.append(f"worst domain's accuracy: {scores.worst_domain} {scores.domains[scores.worst_domain]:.1%}")
    clauses.append(f"calibration error {scores.calibration_error:.3f}")
    return "; ".join(clauses) + "."


def describe_never_predicted(scores: Scores) -> str:
    """List the true classes that were never predicted, or return an empty string if there are none."""
    class_names = scores.never_predicted
    return f"Never predicted: {format_names(class_names)}." if class_names else ""


def describe_majority_baseline(scores: Scores, metric: str = "accuracy") -> str:
    """Compare `scores` with always predicting their majority class."""
    class_name, _ = scores.majority
    return format_majority_baseline(
        class_name, baseline_score=scores.score_majority(metric), model_score=scores.get_metric(metric), metric=metric
    )


def format_majority_baseline(class_name: str, baseline_score: float, model_score: float, metric: str) -> str:
    """Compare `model_score` with the `baseline_score` of always predicting `class_name`. Both measure `metric`."""
    is_baseline_better = baseline_score > model_score + SCORE_TOLERANCE
    if metric == "balanced":
        outcome = f"{'a higher' if is_baseline_better else 'a'} balanced accuracy of {baseline_score:.0%}"
    else:
        outcome = f"more right: {baseline_score:.1%}" if is_baseline_better else f"{baseline_score:.0%} right"
    return f"Always predicting the majority class, {class_name}, would get {outcome}."


def describe_weakest_classes(scores: Scores) -> str:
    """Name the classes with the lowest recall, and the most frequent mistake. Return "" if there are no mistakes."""
    mistakes = scores.misclassifications
    if not mistakes:
        return ""
    recall = scores.recall
    class_sizes = scores.class_counts
    correct_counts = {name: recall[name] * class_sizes[name] for name in recall}
    # Shrinking toward the overall accuracy keeps a small class with one mistake from ranking as the weakest.
    prior_correct_count = _RECALL_PSEUDOCOUNT * scores.accuracy
    smoothed_recall = {
        name: (correct_counts[name] + prior_correct_count) / (class_sizes[name] + _RECALL_PSEUDOCOUNT)
        for name in recall
    }
    weakest_classes = sorted(smoothed_recall, key=smoothed_recall.__getitem__)[:_MAX_WEAKEST_CLASSES]
    class_descriptions = [
        f"{name} ({round(correct_counts[name]):,} of {class_sizes[name]:,} right)"
        for name in weakest_classes
        if recall[name] <= scores.accuracy
    ]

    sentences = []
    if class_descriptions:
        sentences.append(f"Weakest on {', '.join(class_descriptions)}.")
    true_class, predicted_class, row_count = mistakes[0]
    if row_count > 1:
        sentences.append(
            f"The commonest mistake is {true_class} predicted as {predicted_class}, in {row_count:,} rows."
        )
    return join_sentences(*sentences)


def describe_confounding(profile: Profile) -> str:
    """Warn if the domain is confounded with the class, and otherwise return an empty string.

    They count as confounded if predicting each domain's majority class avoids over half of the errors of predicting
    the overall majority class.
    """
    counts = np.array(profile.data.counts)  # (domain_count, class_count)
    # One row of each domain is excluded. Otherwise a domain of a single row would always predict its class.
    correct_count = (counts.max(axis=1) - 1).sum()
    row_count = int((counts.sum(axis=1) - 1).sum())
    domain_majority_accuracy = correct_count / max(row_count, 1)
    majority_accuracy = counts.sum(axis=0).max() / counts.sum()
    if len(counts) < 2 or domain_majority_accuracy - majority_accuracy <= (1 - majority_accuracy) / 2:
        return ""
    return (
        f"Site and class go together: a row's domain alone predicts its class in {domain_majority_accuracy:.0%} of "
        "rows. The model may have learned to tell the domains apart and not the classes, and these figures cannot show "
        "which."
    )


def describe_framing(framing: ImageInputConfig | None) -> str:
    """Describe the intensity range and the resize mode, or return an empty string if both are the defaults."""
    if framing is None:
        return ""
    sentences = []
    if framing.pixel_range:
        sentences.append(f"In images of more than 8 bits, black to white is {framing.pixel_range}.")
    if framing.resize == "whole":
        sentences.append("Images are resized whole, so that nothing at an edge is cropped away.")
    return join_sentences(*sentences)


def summarize_profile(profile: Profile) -> Summary:
    """Summarize the results of `profile`."""
    validation_set = "held-out domains" if len(profile.data.domains) > 1 else "held-out rows of the one domain"
    return {
        "Model": _describe_models(profile),
        "Accuracy": f"{profile.models[0].score:.1%} on {validation_set}, with a plain linear head.",
        "Shift": _describe_shift(profile),
        **_summarize_notes(profile),
    }


def _describe_models(profile: Profile) -> str:
    """Name the main models and the auxiliary models."""
    main_models = profile.list_models_with_role("main")
    text = " + ".join(model.name for model in main_models)
    if len(profile.models) > 1:
        text += f", chosen from {len(profile.models)} models."
    if len(main_models) > 1 and profile.provenance.get("method") == "auto":
        text += " Held-out domains cannot tell these two apart, and they fail on different rows, so both are used."
    auxiliary_models = [model for model in profile.models if model.roles and model not in main_models]
    if auxiliary_models:
        descriptions = [f"{model.name} ({', '.join(model.roles)})" for model in auxiliary_models]
        text += f" Auxiliary, for training only: {', '.join(descriptions)}."
    return text


def _describe_shift(profile: Profile) -> str:
    """Describe the shift between the training domains, in the features of the first main model."""
    shift = profile.list_models_with_role("main")[0].shift
    if shift is None:
        return f"It cannot be measured: that takes two training domains of at least {MIN_DOMAIN_ROW_COUNT} rows."
    agreement = _AGREEMENT_DESCRIPTIONS[shift.agreement]
    if shift.has_covariate_shift:
        interpretation = f"The domains look different. {agreement}"
    else:
        interpretation = (
            f"The domains show no clear difference in appearance. {agreement} "
            "A shortcut that they all share would not show here."
        )
    measurements = [f"Diversity shift {shift.diversity_shift:.2f}"]
    if shift.excess_correlation_shift is not None:
        measurements.append(
            f"excess correlation shift {shift.excess_correlation_shift:z.2f} (p = {shift.correlation_p_value:.3g})"
        )
    measurements.append(f"label shift {shift.label_shift:.2f}")
    return f"{interpretation} {', '.join(measurements)}."


def _summarize_notes(profile: Profile) -> Summary:
    """Summarize how the data was read, which models failed, and any confounding."""
    return drop_empty_topics(
        {
            "Data": profile.data.reading,
            "Images": describe_framing(profile.framing),
            "Left out": " ".join(profile.failures.values()),
            "Warning": describe_confounding(profile),
        }
    )


def summarize_fit(results: FitResults) -> Summary:
    """Summarize the results of `fit`."""
    summary = {
        "Model": _describe_models(results.profile),
        "Head": f"{results.method}, {results.head}: {results.chosen.description}. {results.reason}",
        **_summarize_finetuning(results),
        "Shift": _describe_shift(results.profile),
        "Expect": _describe_estimate(results),
        "Validation": _describe_validation(results),
        "Plain ERM": _describe_erm_baseline(results),
    }
    if results.stopped_at:
        reason = "more no longer raised held-out accuracy"
        if results.tuning and results.tuning.share == 1:
            reason = "a network that learned from every row replaces the frozen head"
        summary["Rows"] = (
            f"Stopped at {results.stopped_at:,} training rows, since {reason}. Only those were checked for wrong "
            "labels. --all-rows uses every row."
        )
    if results.test:
        summary["Test"] = _describe_test(results, results.test)
    return summary | _summarize_notes(results.profile)


def _describe_estimate(results: FitResults) -> str:
    """Describe the expected score on a new domain, with its interval and its caveats."""
    domain_count = count_training_domains(results)
    estimate = f"{results.expected:.1%} {get_metric_name(results.metric)}"
    low, high = results.interval
    if domain_count == 1:
        text = f"{estimate}, in-domain only: one domain says nothing of another."
    elif results.without_shortcut is not None:
        text = f"{estimate} on a new domain like yours ({low:.1%} to {high:.1%})."
    else:
        text = (
            f"{estimate} on an unseen domain. {NEW_DOMAIN_COVERAGE:.0%} of new domains that differ from yours as yours "
            f"do from each other should score {low:.1%} to {high:.1%}."
        )
    if domain_count == 2:
        text += " Two domains tell little about a third."
    if results.without_shortcut is not None:
        text += f" If your rows share a shortcut and it fails, expect nearer {results.without_shortcut:.1%}."
    return text


def _describe_validation(results: FitResults) -> str:
    """Describe the validation scores, and count the rows that were excluded to prevent leakage."""
    text = describe_scores(results.validation)
    if results.unscored:
        text += f" Not scored: {results.unscored:,} rows whose unit or duplicate is in another domain too."
    return text


def _describe_erm_baseline(results: FitResults) -> str:
    """Compare the validation score of the final predictor with that of plain ERM on frozen features."""
    tuning = results.kept_tuning
    if tuning:
        erm_features = "the frozen features"
        score = tuning.blended
        gain = tuning.over_erm
    else:
        erm_features = "the same features"
        score = results.chosen.score
        gain = results.chosen.gain
    return (
        f"{score - gain.value:.1%} {get_metric_name(results.metric)} on {erm_features}, against our {score:.1%}, in "
        f"the mean of the held-out folds; {_describe_gain(gain)}."
    )


def _describe_gain(gain: Gain) -> str:
    """Describe the paired difference from plain ERM, and whether it is significant."""
    difference = "the two are level" if gain.interval == (0, 0) else f"ours differs by {format_gain(gain)} points"
    return f"{difference}: {gain.conclusion}"


def _describe_test(results: FitResults, test: HeldOutScores) -> str:
    """Describe the test scores, including the failures that the accuracy alone would not show."""
    metric = results.metric
    metric_name = get_metric_name(metric)
    score = test.scores.get_metric(metric)
    interval_low, _ = results.interval

    sentences = [f"{test.domain}: {describe_scores(test.scores)}"]
    if score < interval_low or score < results.expected - LARGE_SCORE_DROP:
        sentences.append(f"Its {metric_name} is {100 * (results.expected - score):.0f} points below the estimate.")
    if score < test.scores.score_majority(metric) - SCORE_TOLERANCE:
        sentences.append(describe_majority_baseline(test.scores, metric))
    sentences.append(describe_never_predicted(test.scores))
    sentences.append(f"Plain ERM has {test.erm.get_metric(metric):.1%} {metric_name}; {_describe_gain(test.gain)}.")
    if test.copies_dropped:
        sentences.append(f"Left out {test.copies_dropped:,} rows related to training rows.")
    return join_sentences(*sentences)


def _summarize_finetuning(results: FitResults) -> Summary:
    """Summarize fine-tuning and its augmentation, or the reason why it was skipped."""
    tuning = results.tuning
    if tuning is None:
        return {"Tuning": f"None. {results.not_tuned}"} if results.not_tuned else {}
    description = join_sentences(
        f"{tuning.model} was fine-tuned at {tuning.side} pixels.",
        f"On held-out rows it scores {tuning.tuned:.1%}, and frozen features {tuning.frozen:.1%}.",
        _describe_ensemble(tuning),
    )
    return {"Tuning": description, "Augmenting": _describe_augmentation(tuning)}


def _describe_ensemble(tuning: FineTuningResults) -> str:
    """State whether the fine-tuned network was rejected, is used alone, or is ensembled with the frozen models."""
    if not tuning.share:
        reason = tuning.rejection or "No ensemble of the two did clearly better and kept every class"
        return f"{reason}, so the run stays frozen."
    gain = f"{format_gain(tuning.over_frozen)} points over frozen features"
    if tuning.share == 1:
        text = f"It predicts alone, at {gain}; the frozen models still serve `check` and `adapt`."
    else:
        text = (
            f"The run combines them, with an ensemble weight of {tuning.share:.0%} for the tuned one: "
            f"{tuning.blended:.1%}, {gain}."
        )
    if tuning.frozen_test is not None:
        text += f" On the test rows, frozen features have {tuning.frozen_test:.1%}."
    return text


def _describe_augmentation(tuning: FineTuningResults) -> str:
    """List the augmentations that were used, and those that were disabled because they reduced accuracy."""
    # A run that a later release wrote may have keys with no display name.
    is_used_by_name = {_AUGMENTATION_DISPLAY_NAMES.get(key, key): is_used for key, is_used in tuning.families.items()}
    used_names = [name for name, is_used in is_used_by_name.items() if is_used]
    disabled_names = [name for name, is_used in is_used_by_name.items() if not is_used]
    sentences = []
    if used_names:
        sentences.append(f"Used: {', '.join(used_names)}.")
    if disabled_names:
        sentences.append(f"Left out, as hiding the class: {', '.join(disabled_names)}.")
    return join_sentences(*sentences)


def summarize_benchmark(benchmark: Benchmark) -> Summary:
    """Summarize the results of `benchmark`."""
    best = max(benchmark.results, key=lambda result: result.accuracy)
    better_methods = [result.method for result in benchmark.results if result.gain and result.gain.interval[0] > 0]
    gains = f"A clear gain: {', '.join(better_methods)}." if better_methods else "No method shows a clear gain."
    selection = benchmark.selection
    if selection == "oracle":
        selection += " (it selects on the held-out domain, so these are upper bounds)"
    if any(result.head == TUNED_HEAD for result in benchmark.results):
        caveat = "A tuned method trains the whole network, and any other only a head on the zoo's frozen features."
    else:
        caveat = (
            "Every method trains only a head on frozen features. With --tune on, they train the network, as published."
        )
    return {
        "Best": f"{best.method} ({best.head}), {best.accuracy:.1%}; plain ERM on the same features has {best.erm:.1%}.",
        "Over plain ERM": gains,
        "Protocol": f"DomainBed's splits, trials: {benchmark.trials}, selection: {selection}.",
        "Search": f"{benchmark.budget}. Closed-form heads take no steps; auto picks its own few settings.",
        "Caveat": caveat,
        **_summarize_notes(benchmark.profile),
    }
