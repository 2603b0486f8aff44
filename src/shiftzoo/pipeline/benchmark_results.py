"""The results of `benchmark`: each method's accuracy over held-out domains and trials, and the published ones."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from shiftzoo.data import Dataset
from shiftzoo.data.names import compute_name_key
from shiftzoo.heads.search import Hyperparameters
from shiftzoo.metrics.scores import Gain
from shiftzoo.model.results import Profile
from shiftzoo.ranking.roles import Roles


@dataclass(frozen=True)
class StandardDataset:
    """One of DomainBed's datasets, with the hyperparameters that the paper uses for it."""

    name: str
    domains: tuple[str, ...]
    class_count: int
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)


STANDARD_DATASETS = (
    StandardDataset("PACS", ("art_painting", "cartoon", "photo", "sketch"), 7),
    StandardDataset("VLCS", ("Caltech101", "LabelMe", "SUN09", "VOC2007"), 5),
    StandardDataset(
        "OfficeHome", ("Art", "Clipart", "Product", "Real World"), 65, Hyperparameters(5e-5, 1e-4, (0.5, 0.5))
    ),
    StandardDataset(
        "TerraIncognita",
        ("location_100", "location_38", "location_43", "location_46"),
        10,
        Hyperparameters(2e-4, 3e-6, (0.5, 0.5)),
    ),
    StandardDataset(
        "DomainNet",
        ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
        345,
        Hyperparameters(
            learning_rate=2e-4,
            weight_decay=3e-6,
            steps=15000,
            auxiliary_steps=5000,
            temperatures=(0.5, 1, 2, 4, 8, 16),
            anneals=(1000, 2000, 5000, 10000),
            penalties=(10, 50, 100, 200, 500, 1000),
            warmups=(500, 1000, 2000, 5000, 10000),
        ),
    ),
)

# Published accuracies in percent by method, in the order of STANDARD_DATASETS.
_AccuracyTable = dict[str, tuple[float | None, ...]]
_FINETUNED_ACCURACIES: _AccuracyTable = {
    "erm": (85.5, 77.5, 66.5, 46.1, 40.9),
    "irm": (83.5, 78.6, 64.3, 47.6, 33.9),
    "groupdro": (84.4, 76.7, 66.0, 43.2, 33.3),
    "mixup": (84.6, 77.4, 68.1, 47.9, 39.2),
    "mmd": (84.7, 77.5, 66.4, 42.2, 23.4),
    "sagnet": (86.3, 77.8, 68.1, 48.6, 40.3),
    "arm": (85.1, 77.6, 64.8, 45.5, 35.5),
    "vrex": (84.9, 78.3, 66.4, 46.4, 33.6),
    "rsc": (85.2, 77.1, 65.5, 46.6, 38.9),
    "swad": (88.1, 79.1, 70.6, 50.0, 46.5),
}
_SINGLE_MODEL_ACCURACIES: _AccuracyTable = {
    "zood-single": (96.0, 79.5, 84.6, 37.3, 48.2),
    "rew": (96.3, 81.2, 84.0, 52.0, 48.2),
    "hsic": (96.7, 81.5, 85.2, 52.3, 49.2),
    "both": (96.7, 81.4, 85.3, 53.0, 49.2),
}
_ENSEMBLE_ACCURACIES: _AccuracyTable = {
    "zood-ensemble": (95.5, 80.1, 85.0, 38.2, 50.5),
    "zood-select": (96.3, 80.6, 85.1, 42.3, 50.6),
    "ensemble-rew": (None, None, 85.1, None, 50.6),
    "ensemble-hsic": (None, None, 86.0, None, 51.4),
}
_SINGLE_MODEL_ENCODERS = ("CLIP ViT-B/16", "CLIP ViT-B/16", "Swin-B-22K", "Swin-B-22K", "ResNeXt-101")


def find_standard_dataset(data: Dataset) -> StandardDataset | None:
    """Find the standard dataset that has the domain names and the class count of `data`."""
    domain_keys = sorted(map(compute_name_key, data.domain_names))
    for dataset in STANDARD_DATASETS:
        if sorted(map(compute_name_key, dataset.domains)) == domain_keys and dataset.class_count == len(data.classes):
            return dataset
    return None


def find_published_accuracy(dataset: StandardDataset, method_name: str) -> tuple[float, str] | None:
    """Find the published accuracy of a method as a fraction, and a description of the encoder that it used."""
    index = STANDARD_DATASETS.index(dataset)
    tables_by_encoder = {
        "ResNet-50, fine-tuned": _FINETUNED_ACCURACIES,
        f"{_SINGLE_MODEL_ENCODERS[index]}, frozen": _SINGLE_MODEL_ACCURACIES,
        "top 3 of 35, frozen": _ENSEMBLE_ACCURACIES,
    }
    for encoder, table in tables_by_encoder.items():
        percent = table[method_name][index] if method_name in table else None
        if percent is not None:
            return round(percent / 100, 3), encoder
    return None


@dataclass(frozen=True)
class FoldResult:
    """The result of one method in one trial, with one group of domains held out.

    Attributes:
        head: The kind of head.
        trial: The index of the trial.
        held_out_group: The index of the held-out group.
        roles: The models that the method used.
        setting: The selected hyperparameters.
        step: The selected training step.
        accuracy: On the "in" split of the held-out group.
        in_split_accuracies: On the "in" split of each group, or None where no row is scored.
        out_split_accuracies: Likewise, on the "out" split.
        validation_scores: The score of `setting` on each validation group.
        logit_shift: The diversity and correlation shift of the logits (the paper's Table 4). Only trial 0 has it.
    """

    head: str
    trial: int
    held_out_group: int
    roles: Roles
    setting: dict[str, float]
    step: int
    accuracy: float
    in_split_accuracies: list[float | None]
    out_split_accuracies: list[float | None]
    validation_scores: list[float]
    logit_shift: tuple[float, float] | None


@dataclass(frozen=True)
class MethodFolds:
    """A method's result in each fold, ordered by trial, and those of its plain ERM baseline in the same order."""

    name: str
    results: Sequence[FoldResult]
    baseline_results: Sequence[FoldResult]


@dataclass(frozen=True)
class MethodResult:
    """A method's results over all folds. The field names are JSON keys.

    Attributes:
        method: Its name.
        head: The kind of head.
        accuracy: The mean over held-out domains and trials.
        error: DomainBed's standard error of `accuracy` over trials.
        domains: The mean accuracy by held-out domain.
        domain_errors: The standard errors of `domains`.
        main: The main models that any fold selected, the most frequent first.
        erm: The accuracy of plain ERM with the same head on the same features.
        gain: Over `erm`, paired by fold. None with a single fold.
        logit_shift: The mean diversity and correlation shift of the logits.
        published: The published accuracy, if every domain of a standard dataset was held out.
        published_encoder: The encoder that `published` used.
    """

    method: str
    head: str
    accuracy: float
    error: float
    domains: dict[str, float]
    domain_errors: dict[str, float]
    main: str
    erm: float
    gain: Gain | None
    logit_shift: tuple[float, float] | None
    published: float | None
    published_encoder: str | None


@dataclass(frozen=True)
class FoldRoles:
    """The main and the auxiliary models that the ranking of one fold selects. The field names are JSON keys."""

    trial: int
    held_out: str
    main: str
    diversity: str | None
    correlation: str | None


@dataclass(frozen=True)
class Benchmark:
    """The result of `benchmark`. The field names are JSON keys.

    Attributes:
        results: One for each method.
        roles: One for each fold.
        dataset: The name of the standard dataset, if the data is one.
        selection: The selection rule.
        trials: The number of trials.
        budget: A description of each method's search.
        profile: The zoo's ranking on the training rows of the first fold.
    """

    results: list[MethodResult]
    roles: list[FoldRoles]
    dataset: str | None
    selection: str
    trials: int
    budget: str
    profile: Profile

    def to_json(self) -> dict[str, Any]:
        """Convert to the document that `--json` prints."""
        return {**asdict(self), "profile": self.profile.to_json()}

    def to_frame(self) -> pd.DataFrame:
        """Convert to a table with a row for each method: its summary, then its accuracy on each held-out domain."""
        index = pd.Index([result.method for result in self.results], name="method")
        summaries = [
            {"head": result.head, "accuracy": result.accuracy, "error": result.error, "erm": result.erm}
            for result in self.results
        ]
        domain_accuracies = [result.domains for result in self.results]
        return pd.concat([pd.DataFrame(summaries), pd.DataFrame(domain_accuracies)], axis=1).set_axis(index)

    def _repr_html_(self) -> str:
        return self.to_frame().to_html()


def summarize_method(
    method: MethodFolds, domain_names: Sequence[str], standard_dataset: StandardDataset | None
) -> MethodResult:
    """Average the results of `method` over its folds. `domain_names` has the name of every group, held out or not."""
    held_out_groups = dict.fromkeys(result.held_out_group for result in method.results)
    held_out_names = [domain_names[group] for group in held_out_groups]
    shape = (-1, len(held_out_names))  # (trial_count, held_out_count)
    accuracies = np.reshape([result.accuracy for result in method.results], shape)
    baseline_accuracies = np.reshape([result.accuracy for result in method.baseline_results], shape)
    trial_count = len(accuracies)
    domain_errors = accuracies.std(0) / np.sqrt(trial_count)
    main_model_counts = Counter(" + ".join(sorted(result.roles.main)) for result in method.results)
    published = None
    if standard_dataset and len(held_out_names) == len(domain_names):
        published = find_published_accuracy(standard_dataset, method.name)
    return MethodResult(
        method=method.name,
        head=method.results[0].head,
        accuracy=float(accuracies.mean()),
        error=float(accuracies.mean(1).std() / np.sqrt(trial_count)),
        domains=dict(zip(held_out_names, accuracies.mean(0).tolist(), strict=True)),
        domain_errors=dict(zip(held_out_names, domain_errors.tolist(), strict=True)),
        main=", ".join(name for name, _ in main_model_counts.most_common()),
        erm=float(baseline_accuracies.mean()),
        gain=_estimate_mean_gain((accuracies - baseline_accuracies).ravel()),
        logit_shift=_average_logit_shifts(method.results),
        published=published[0] if published else None,
        published_encoder=published[1] if published else None,
    )


def _estimate_mean_gain(differences: np.ndarray) -> Gain | None:
    """Estimate the mean of paired `differences` with its 95% Student's t interval, if there are at least two."""
    fold_count = len(differences)
    if fold_count < 2:
        return None
    mean = float(differences.mean())
    margin = float(stdtrit(fold_count - 1, 0.975) * differences.std(ddof=1) / np.sqrt(fold_count))
    return Gain(mean, (mean - margin, mean + margin))


def _average_logit_shifts(results: Sequence[FoldResult]) -> tuple[float, float] | None:
    """Average the diversity and the correlation shift over the results that have them."""
    shifts = [result.logit_shift for result in results if result.logit_shift]
    if not shifts:
        return None
    diversity_shifts, correlation_shifts = zip(*shifts, strict=True)
    return fmean(diversity_shifts), fmean(correlation_shifts)
