"""The classifier: a weighted sum of the logits of its members. Every prediction goes through `compute_logits`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shiftzoo.data import RowIds, Validation, split_into_chunks
from shiftzoo.data.dataset import LabelType
from shiftzoo.data.names import match_names
from shiftzoo.features.store import FeatureStore
from shiftzoo.heads.head import Head, Layer
from shiftzoo.runtime.device import CPU
from shiftzoo.stats.calibration import fit_logit_scale
from shiftzoo.stats.scaling import Scaling
from shiftzoo.stats.uncertainty import has_class_recall_collapse

FeaturesByModel = Mapping[str, Tensor]  # raw features by model name, each of shape (row_count, width)

_FINETUNED_FRACTIONS = (1.0, 0.75, 0.5, 0.25)
_STANDARD_ERRORS = 2
_LABEL_PARSERS: dict[str, Callable[[str], Any]] = {"str": str, "int": int, "float": float, "bool": "True".__eq__}
_LABEL_PATTERNS = {"str": ".*", "int": r"-?\d+", "float": r"-?\d+(\.\d+)?", "bool": "True|False"}


@dataclass(frozen=True)
class FeatureSpace:
    """The scaled and concatenated features of some models, on which a linear layer or a head is defined.

    Attributes:
        widths: The number of columns of each model, by name, in the order of concatenation.
        scaling: Has one divisor for each model.
    """

    widths: dict[str, int]
    scaling: Scaling

    @classmethod
    def concatenate(cls, spaces: Sequence[FeatureSpace]) -> FeatureSpace:
        """Join `spaces`, which must have no model in common."""
        widths = {name: width for space in spaces for name, width in space.widths.items()}
        divisors = tuple(divisor for space in spaces for divisor in space.scaling.divisors)
        return cls(widths, Scaling(divisors))

    @property
    def width(self) -> int:
        """The total number of columns."""
        return sum(self.widths.values())

    @property
    def block_norm(self) -> float:
        """The typical Euclidean norm of one model's part of a scaled row."""
        return Scaling.compute_block_norm(list(self.widths.values()))

    def transform(self, features: FeaturesByModel) -> Tensor:
        """Scale and concatenate this space's models of `features`, to shape (row_count, width)."""
        return self.scaling([features[name] for name in self.widths])

    def split(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split the first `width` columns of `matrix` by model."""
        blocks = matrix[:, : self.width].split(list(self.widths.values()), dim=1)
        return dict(zip(self.widths, blocks, strict=True))


@dataclass(frozen=True)
class EnsembleMember:
    """An encoder's feature space, a head on it, and the weight of that head's logits.

    Attributes:
        feature_space: Names the encoder. It names several if one head was fitted on their concatenated features.
        head: Maps `feature_space` to logits.
        weight: The factor on those logits, which includes the inverse temperature. At 0, it needs no features.
    """

    feature_space: FeatureSpace
    head: Head
    weight: float = 1.0

    def compute_logits(self, features: FeaturesByModel, whole_domain: bool = False) -> Tensor:
        """Compute the weighted logits. With `whole_domain`, the head may use the other rows as its context."""
        scaled = self.feature_space.transform(features)
        if whole_domain:
            return self.weight * self.head.compute_domain_logits(scaled)
        return self.weight * self.head.to(scaled.device, scaled.dtype).compute_logits(scaled)


@dataclass(frozen=True)
class Classifier:
    """An ensemble whose logits are the sum of its members' weighted logits.

    Attributes:
        classes: The class names, in the order of the logits.
        members: At least one has a weight other than 0.
        label_type: The type of the labels that `fit` was given.
    """

    classes: list[str]
    members: tuple[EnsembleMember, ...]
    label_type: LabelType = "str"

    @property
    def typed_classes(self) -> list[Any]:
        """The classes, converted to `label_type`."""
        return list(map(_LABEL_PARSERS[self.label_type], self.classes))

    @property
    def active_members(self) -> list[EnsembleMember]:
        """The members whose weight is not 0."""
        return [member for member in self.members if member.weight]

    @property
    def required_models(self) -> list[str]:
        """The names of the models whose features `compute_logits` reads."""
        return [name for member in self.active_members for name in member.feature_space.widths]

    @property
    def feature_space(self) -> FeatureSpace:
        """The joint space of all members, active or not."""
        return FeatureSpace.concatenate([member.feature_space for member in self.members])

    def compute_logits(self, features: FeaturesByModel, whole_domain: bool = False) -> Tensor:
        """Compute logits of shape (row_count, class_count). `whole_domain` says that the rows share a domain."""
        first, *others = (member.compute_logits(features, whole_domain) for member in self.active_members)
        return sum(others, start=first)

    def compute_store_logits(self, store: FeatureStore, row_ids: RowIds, whole_domain: bool = False) -> Tensor:
        """Compute the logits of `row_ids` in chunks, from the features in `store`."""
        store.prepare_rows(self.required_models, row_ids)
        logits = []
        for chunk in split_into_chunks(row_ids):
            features = {name: store.get(name, chunk) for name in self.required_models}
            logits.append(self.compute_logits(features, whole_domain))
        return torch.cat(logits)

    def to_cpu(self) -> Classifier:
        """Copy the heads to the CPU."""
        members = tuple(replace(member, head=member.head.to(CPU)) for member in self.members)
        return replace(self, members=members)

    def add_member(self, member: EnsembleMember, existing_scale: float) -> Classifier:
        """Append `member`, and multiply the weights of the existing members by `existing_scale`."""
        existing = [replace(other, weight=existing_scale * other.weight) for other in self.members]
        return replace(self, members=(*existing, member))

    def select_classes(self, names: Sequence[str], new_logit: float = 0.0) -> Classifier:
        """Restrict or extend the outputs to the classes `names`.

        The logits are centered over the current classes. A class that is not among them gets the constant `new_logit`.
        """
        class_indices = torch.as_tensor(match_names(names, self.classes))
        members = []
        for member in self.members:
            new_bias = new_logit / member.weight if member is self.active_members[0] else 0.0
            members.append(replace(member, head=member.head.select_classes(class_indices, new_bias)))
        pattern = _LABEL_PATTERNS[self.label_type]
        keeps_type = all(re.fullmatch(pattern, name, re.DOTALL) for name in set(names) - set(self.classes))
        return Classifier(list(names), tuple(members), self.label_type if keeps_type else "str")

    def add_linear_layer(self, layer: Layer, existing_scale: float) -> Classifier:
        """Return the classifier whose logits are `existing_scale` times these, plus those of `layer`.

        `layer` is defined on the joint `feature_space`. Each member's head absorbs its own rows of the layer's weight.
        """
        weight, bias = layer
        member_weights = weight.split([member.feature_space.width for member in self.members])
        members = []
        for member, member_weight in zip(self.members, member_weights, strict=True):
            if not member.weight and not member_weight.any():
                members.append(member)
                continue
            norm_ratio = self.feature_space.block_norm / member.feature_space.block_norm
            member_bias = bias if member is self.active_members[0] else torch.zeros_like(bias)
            head = member.head.add_linear_layer(
                existing_scale * member.weight, (norm_ratio * member_weight, member_bias)
            )
            members.append(EnsembleMember(member.feature_space, head))
        return replace(self, members=tuple(members))


@dataclass(frozen=True)
class EnsembleWeights:
    """How to combine the logits of a frozen classifier and of a fine-tuned network.

    Attributes:
        finetuned_fraction: The fine-tuned network's weight in the convex combination. At 0 it did not help.
        frozen_scale: The resulting factor on the frozen logits, after temperature scaling.
        finetuned_scale: The resulting factor on the fine-tuned logits.
        logits: The combined out-of-fold logits, of shape (validation_row_count, class_count).
        optimism: The estimated bias of their score, from selecting on the same folds.
    """

    finetuned_fraction: float
    frozen_scale: float
    finetuned_scale: float
    logits: Tensor
    optimism: float


def select_ensemble_weights(frozen_logits: Tensor, finetuned_logits: Tensor, validation: Validation) -> EnsembleWeights:
    """Select among `_FINETUNED_FRACTIONS` and 0, from out-of-fold logits on the rows of `validation`.

    A fraction must beat the frozen classifier by `_STANDARD_ERRORS`, and lose none of its classes. The fraction 1 wins
    ties: the final network is stronger than those of the folds, and is trained for shifts that the folds do not show.
    """
    labels = torch.tensor(validation.labels)
    weights = torch.as_tensor(validation.weights)
    finetuned_inverse_temperature = fit_logit_scale(finetuned_logits, labels, weights)
    logits = {
        fraction: torch.lerp(frozen_logits, finetuned_inverse_temperature * finetuned_logits, fraction)
        for fraction in (*_FINETUNED_FRACTIONS, 0.0)
    }
    is_correct = {fraction: validation.compute_correct_mask(values) for fraction, values in logits.items()}
    safe_fractions = [
        fraction
        for fraction in _FINETUNED_FRACTIONS
        if not has_class_recall_collapse(is_correct[0], is_correct[fraction], validation.labels, validation.units)
    ]

    def select_fraction(subset: Validation) -> float:
        gaps = {fraction: subset.gap(is_correct[fraction], is_correct[0]) for fraction in safe_fractions}
        gains = {fraction: gap for fraction, (gap, error) in gaps.items() if gap > _STANDARD_ERRORS * error}
        if not gains:
            return 0.0
        best = max(gains, key=gains.__getitem__)
        return 1.0 if 1 in gains and subset.is_tied(is_correct[best], is_correct[1], _STANDARD_ERRORS) else best

    fraction = select_fraction(validation)
    inverse_temperature = fit_logit_scale(logits[fraction], labels, weights)
    return EnsembleWeights(
        finetuned_fraction=fraction,
        frozen_scale=inverse_temperature * (1 - fraction),
        finetuned_scale=inverse_temperature * fraction * finetuned_inverse_temperature,
        logits=inverse_temperature * logits[fraction],
        optimism=validation.estimate_optimism(lambda subset: is_correct[select_fraction(subset)]),
    )
