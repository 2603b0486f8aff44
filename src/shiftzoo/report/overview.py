"""The title and overview of a `fit` report, for a non-specialist: the score, the failures, their cause and advice."""

from shiftzoo.adaptation.validation import find_default_learning_curve_point
from shiftzoo.metrics.scores import Scores
from shiftzoo.model.results import FineTuningResults, FitResults
from shiftzoo.report.summary import (
    LARGE_SCORE_DROP,
    Summary,
    count_training_domains,
    describe_confounding,
    describe_majority_baseline,
    describe_never_predicted,
    describe_weakest_classes,
    drop_empty_topics,
    format_majority_baseline,
    join_sentences,
)
from shiftzoo.report.tables import format_gain, get_metric_name

_GOOD_SCORE = 0.9
# Smaller differences between two scores are not reported.
_MIN_SCORE_DIFFERENCE = 0.02
# `--metric balanced` is recommended if the balanced accuracy is further below the accuracy than this.
_MAX_BALANCED_ACCURACY_GAP = 0.05
# A label issue whose score exceeds this is recommended for review.
_LABEL_ISSUE_THRESHOLD = 0.95


def format_fit_title(results: FitResults) -> str:
    """Format the report's title from the test score, or from the estimate if there is no test set."""
    metric_name = get_metric_name(results.metric)
    if results.test:
        return f"{results.test.scores.get_metric(results.metric):.0%} {metric_name} on {results.test.domain}"
    if count_training_domains(results) == 1:
        scope = "within your one domain"
    elif results.domains_are_alike:
        scope = "on domains like yours"
    else:
        scope = "on an unseen domain"
    return f"Expect about {results.expected:.0%} {metric_name} {scope}"


def build_overview(results: FitResults) -> Summary:
    """Build the summary at the top of the report."""
    return drop_empty_topics(
        {
            "Warning": describe_confounding(results.profile),
            "How good": _describe_performance(results),
            "Where it fails": _describe_failures(results),
            "Why": _explain_errors(results),
            "Next": describe_next_steps(results),
        }
    )


def _describe_performance(results: FitResults) -> str:
    """Describe the test score if there is one, the estimate, and the majority-class baseline."""
    metric = results.metric
    estimate = _describe_estimate(results)
    if results.test:
        test_scores = results.test.scores
        return join_sentences(
            f"On {results.test.domain}, which played no part in training, its {get_metric_name(metric)} is "
            f"{test_scores.get_metric(metric):.0%}.",
            describe_majority_baseline(test_scores, metric),
            estimate,
        )
    if results.majority:
        class_name, baseline_score = results.majority
    else:
        class_name, _ = results.validation.majority
        baseline_score = results.validation.score_majority(metric)
    baseline = format_majority_baseline(
        class_name, baseline_score=baseline_score, model_score=results.expected, metric=metric
    )
    return join_sentences(estimate, baseline)


def _describe_estimate(results: FitResults) -> str:
    """Describe the expected score on a new domain, in whole percent."""
    estimate = f"{results.expected:.0%} {get_metric_name(results.metric)}"
    low, high = results.interval
    if count_training_domains(results) == 1:
        text = f"Within your one domain, expect {estimate}. That says nothing of another."
    else:
        text = (
            f"Going by your training domains, each held out in turn, expect about {estimate} at a new one, most likely "
            f"between {low:.0%} and {high:.0%}."
        )
    if results.without_shortcut is not None:
        text += (
            " They look alike, so they may share a misleading cue. "
            f"Where that fails, expect nearer {results.without_shortcut:.0%}."
        )
    return text


def _describe_failures(results: FitResults) -> str:
    """Name the weakest classes, the classes that are never predicted, and the hardest training domain."""
    sentences = [describe_weakest_classes(results.scores), describe_never_predicted(results.scores)]
    accuracy_by_domain = results.validation.domains
    worst_domain = results.validation.worst_domain
    if len(accuracy_by_domain) > 1 and accuracy_by_domain[worst_domain] < 1:
        sentences.append(
            f"The hardest training domain is {worst_domain}, at {accuracy_by_domain[worst_domain]:.0%} accuracy."
        )
    return join_sentences(*sentences)


def _explain_errors(results: FitResults) -> str:
    """Name the likely cause of the errors, or return an empty string if there is no basis for comparison."""
    if results.within_domain is None or count_training_domains(results) == 1:
        return ""
    if results.test and _is_below_estimate(results.test.scores, results):
        return _explain_low_test_score(results, results.test.domain)
    if results.kept_tuning:
        return _explain_finetuning(results.kept_tuning)
    return _explain_domain_gap(in_domain_score=results.within_domain, cross_domain_score=results.chosen.score)


def _is_below_estimate(test_scores: Scores, results: FitResults) -> bool:
    """Return whether the test score is below the estimate by more than sampling error plus `_MIN_SCORE_DIFFERENCE`."""
    margin = test_scores.interval[1] - test_scores.accuracy if test_scores.interval else LARGE_SCORE_DROP
    return test_scores.get_metric(results.metric) + margin + _MIN_SCORE_DIFFERENCE < results.expected


def _explain_low_test_score(results: FitResults, test_domain: str) -> str:
    """Attribute a low test score to a shortcut if the training domains look alike, and otherwise to a new shift."""
    validation_score = results.kept_tuning.blended if results.kept_tuning else results.chosen.score
    if results.domains_are_alike:
        cause = f"a cue that they all share, a shortcut, probably fails at {test_domain}"
    else:
        cause = f"{test_domain} differs from them in a way that they do not differ from each other"
    return f"Your training domains score {validation_score:.0%} when held out, so {cause}. Labels from there will help."


def _explain_finetuning(tuning: FineTuningResults) -> str:
    """Compare the fine-tuned score with the frozen score. It is called a gain only if its interval excludes zero."""
    text = f"Frozen encoders get {tuning.frozen:.0%} in domains that they have not seen."
    if tuning.over_frozen.interval[0] > 0:
        return f"{text} Fine-tuning a network on your images raised that to {tuning.blended:.0%}."
    return (
        f"{text} With a fine-tuned network it is {tuning.blended:.0%}, a difference of "
        f"{format_gain(tuning.over_frozen)} points that another domain may not repeat."
    )


def _explain_domain_gap(in_domain_score: float, cross_domain_score: float) -> str:
    """Attribute most errors either to domain shift or to the encoder and the labels, unless there are almost none."""
    if cross_domain_score > 1 - _MIN_SCORE_DIFFERENCE:
        return ""
    text = (
        f"A plain classifier gets {in_domain_score:.0%} in domains that it has seen; this one gets "
        f"{cross_domain_score:.0%} in others."
    )
    shift_error = in_domain_score - cross_domain_score
    in_domain_error = 1 - in_domain_score
    if shift_error > in_domain_error:
        return f"{text} So most mistakes come from the shift between domains, and labels from the new one will help."
    text += " So most mistakes come from the encoder or from wrong labels."
    if shift_error > _MIN_SCORE_DIFFERENCE:
        text += " The shift between domains adds the rest."
    return text


def describe_next_steps(results: FitResults) -> str:
    """Recommend what to do with the run. The report renders text in backticks as code."""
    if describe_confounding(results.profile):
        return "Do not ship it. Collect every class at each domain, and fit again."
    return join_sentences(
        _describe_deployment_advice(results),
        _describe_encoder_advice(results),
        _describe_adaptation_advice(results),
        _describe_label_advice(results),
    )


def _describe_deployment_advice(results: FitResults) -> str:
    """Name the first obstacle to deploying the run. If there is none, recommend exporting a run that scores well."""
    shift = results.profile.list_models_with_role("main")[0].shift
    if shift and shift.agreement == "disagree":
        return "Look at some rows of each class from each domain, and see that their labels mean the same."
    min_test_score = min(_GOOD_SCORE, results.expected - LARGE_SCORE_DROP)
    if results.test and results.test.scores.get_metric(results.metric) < min_test_score:
        return f"Do not ship it for {results.test.domain} as it is."
    if results.domains_are_alike or len(results.profile.data.domains) < 3:
        return "Try it on a domain that really differs before you trust it."
    min_balanced_accuracy = results.validation.accuracy - _MAX_BALANCED_ACCURACY_GAP
    if results.validation.balanced_accuracy < min_balanced_accuracy and results.metric != "balanced":
        return "Rare classes do worse than common ones; if they matter, fit with `--metric balanced`."
    return "Ship it with `shiftzoo export`." if results.expected >= _GOOD_SCORE else ""


def _describe_encoder_advice(results: FitResults) -> str:
    """Recommend other encoders and fine-tuning if the frozen features score below `_GOOD_SCORE`."""
    if results.chosen.score >= _GOOD_SCORE:
        return ""
    text = (
        "An encoder from your own field may gain a lot: try `--zoo pathology`, `radiology`, `wildlife` or `aerial`, or "
        "see `shiftzoo zoo`."
    )
    if results.tuning is None:
        text += " So may fine-tuning, which `fit` tries when it has the images."
    return text


def _describe_adaptation_advice(results: FitResults) -> str:
    """Recommend adapting to each new site, with the gain that cross-validation measured, if any."""
    advice = "At each new site, label the 25 rows that `shiftzoo pick` lists and run `shiftzoo adapt`"
    curve_point = find_default_learning_curve_point(results.label_worth)
    if curve_point and curve_point.after > curve_point.before + _MIN_SCORE_DIFFERENCE:
        return (
            f"{advice}: on your domains, that raised {get_metric_name(results.metric)} from {curve_point.before:.0%} "
            f"to {curve_point.after:.0%}."
        )
    return f"{advice}, which also measures it there."


def _describe_label_advice(results: FitResults) -> str:
    """Recommend reviewing the label issues that score above `_LABEL_ISSUE_THRESHOLD`, if there are any."""
    label_issues = results.suspects or []
    issue_count = sum(issue.score > _LABEL_ISSUE_THRESHOLD for issue in label_issues)
    if not issue_count:
        return ""
    return f"suspects.csv lists training labels that may be wrong; start with the top {issue_count:,}."
