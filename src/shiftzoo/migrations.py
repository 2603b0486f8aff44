"""Every migration of a stored format: from the documents and tensors of a released format to those of the current one.

A migration works on JSON documents and named tensors, and has its own copy of any constant of an old release, so that
a later change to a stored type cannot change what an old file means. It takes only formulas from `stats`.

Format 1 is that of release 0.1, format 2 that of release 0.2, and format 3 is the current one.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftzoo.stats.regression import Moments, build_class_score_layer
from shiftzoo.stats.scaling import Scaling

Document = dict[str, Any]  # parsed JSON

_FORMAT_1_DIGEST_BYTES = 16
_FORMAT_1_HYPERPARAMETER_NAMES = {
    "strength": "ridge",
    "power": "reweighting",
    "balance": "class balance",
    "penalty": "HSIC",
    "conditional_penalty": "conditional HSIC",
}


@dataclass(frozen=True)
class StoredRun:
    """The contents of a run directory: manifest.json, the tensors of its weights file, and results.json if any."""

    manifest: Document
    tensors: dict[str, Tensor]
    results: Document | None


def upgrade_run(stored: StoredRun) -> StoredRun:
    """Convert a run of any released format to the current one."""
    if stored.manifest["format"] == 1:
        stored = _upgrade_run_from_format_1(stored)
    if stored.manifest["format"] == 2:
        stored = _upgrade_run_from_format_2(stored)
    return stored


def upgrade_model_records(manifest: Document) -> Document:
    """Return the `models` of a run's or a features directory's manifest, in the current format."""
    records = manifest.get("models", {})
    if manifest.get("format") != 1:
        return records
    upgraded = {}
    for name, record in records.items():
        # Format 1 has the fields of the feature key in the record itself.
        key = None
        if record.get("fingerprint"):
            key = {
                "weights": record["fingerprint"],
                "preprocessing": record.get("preprocessing"),
                "precision": record.get("precision"),
                "recipe": 1,
            }
        upgraded[name] = record | {"key": key}
    return upgraded


def is_bundle(manifest: Document) -> bool:
    """Return whether `export` wrote this run. Up to format 2, a run that was adapted from a bundle also says so."""
    site = manifest.get("adapted") or {}
    return manifest["bundled"] and not (manifest["format"] <= 2 and site.get("labels"))


def _upgrade_run_from_format_1(stored: StoredRun) -> StoredRun:
    """Add the feature keys and the descriptions that release 0.1 generated on printing, and unflatten the digests."""
    manifest = stored.manifest | {"format": 2, "models": upgrade_model_records(stored.manifest)}
    results = stored.results
    if results is not None:
        candidates = [entry | {"description": _describe_format_1_candidate(entry)} for entry in results["tried"]]
        results = results | {"tried": candidates, "reason": _explain_format_1_choice(results)}
    tensors = dict(stored.tensors)
    if "seen" in tensors:
        tensors["seen"] = tensors["seen"].reshape(-1, _FORMAT_1_DIGEST_BYTES)
    return StoredRun(manifest, tensors, results)


def _describe_format_1_candidate(candidate: Document) -> str:
    """List a candidate's active hyperparameters. A closed-form head has `step` 0."""
    setting = {name: value for name, value in candidate["setting"].items() if value and np.isfinite(value)}
    if not candidate["step"]:
        names = _FORMAT_1_HYPERPARAMETER_NAMES
        return ", ".join(f"{names.get(name, name)} {value:.3g}" for name, value in setting.items())
    parts = [f"{name.replace('_', ' ')} {value:.3g}" for name, value in setting.items()]
    return ", ".join([*parts, f"{candidate['step']:,} steps"])


def _explain_format_1_choice(results: Document) -> str:
    """State the rule by which release 0.1 selected its candidate."""
    chosen = next(candidate for candidate in results["tried"] if candidate["chosen"])
    if results["method"] != "auto" or chosen["step"]:
        return "It had the best held-out score."
    if len(results["validation"]["domains"]) == 1:
        return "One domain could hide a shortcut, and this was the strongest guard that cost next to nothing."
    if results["domains_are_alike"]:
        outcome = "but no auxiliary could guard cheaply"
        if "power" in chosen["setting"]:
            outcome = "and this guard against one cost next to nothing"
        return f"Your domains look alike, which could hide a shortcut, {outcome}."
    default_setting = {"strength": 1, "balance": 1} if results["metric"] == "balanced" else {"strength": 1}
    outcome = "it clearly beat the default"
    if chosen["setting"] == default_setting:
        outcome = "no other head was clearly better"
    return f"Your domains differ, so holding one out is a fair test, and {outcome}."


def _upgrade_run_from_format_2(stored: StoredRun) -> StoredRun:
    """Split the one head into ensemble members, name the OOD detector's encoders, and derive the new keys."""
    old = stored.manifest
    tensors = dict(stored.tensors)
    layout = _Format2Layout.from_manifest(old)
    manifest = {key: value for key, value in old.items() if key not in ("divisors", "layers", "calibration")}
    manifest |= {
        "format": 3,
        "bundled": is_bundle(old),
        "has_encoders": old["bundled"],
        "members": _split_head(tensors, "head", old.get("calibration", 1.0), layout),
        "ood": layout.describe_ood_inputs(layout.divisors),
    }
    if validation := old.get("rehearsal"):
        manifest["rehearsal"] = {"sharpen_with_priors": validation["step"] in ("sharpen", "both")}
    if old.get("adapted"):
        manifest["adapted"] = _upgrade_format_2_site(old, tensors, layout)
    elif layout.finetuned_model and "novelty.weight" in tensors:
        # The class scores read only the frozen models. Their weight was padded with zeros.
        tensors["novelty.weight"], _ = layout.split_rows(tensors["novelty.weight"])
        manifest["ood"] = layout.describe_ood_inputs(layout.frozen_divisors)

    if results := stored.results:
        data = results["profile"]["data"]
        manifest["metric"] = results["metric"]
        manifest["training_counts"] = dict(zip(data["classes"], np.sum(data["counts"], 0).tolist(), strict=True))
    if "moments.class_weights" in tensors:
        classes = (old.get("adapted") or old)["classes"]
        counts = tensors["moments.class_weights"].round().long().tolist()
        manifest["training_counts"] = dict(zip(classes, counts, strict=True))
    return StoredRun(manifest, tensors, stored.results)


@dataclass(frozen=True)
class _Format2Layout:
    """The input columns of a format 2 head: the frozen models, and then at most one fine-tuned model."""

    widths: dict[str, int]
    divisors: dict[str, float | None]
    finetuned_model: str | None
    layer_count: int

    @classmethod
    def from_manifest(cls, manifest: Document) -> _Format2Layout:
        """Read the layout from a format 2 `manifest`."""
        records = manifest["models"]
        return cls(
            widths={name: record["width"] for name, record in records.items()},
            divisors=dict(zip(records, manifest["divisors"], strict=True)),
            finetuned_model=next((name for name, record in records.items() if record.get("tuned")), None),
            layer_count=manifest["layers"],
        )

    @property
    def frozen_divisors(self) -> dict[str, float | None]:
        """The `divisors` of the frozen models."""
        return {name: divisor for name, divisor in self.divisors.items() if name != self.finetuned_model}

    def describe_ood_inputs(self, divisors: dict[str, float | None]) -> Document:
        """Build the record of an OOD detector whose class scores read the models of `divisors`."""
        return {"distance_model": next(iter(self.widths)), "divisors": divisors}

    def split_rows(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Split `weight` into one on the frozen models and one on the fine-tuned model, each scaled by itself."""
        *frozen_widths, finetuned_width = self.widths.values()
        joint_norm = Scaling.compute_block_norm(list(self.widths.values()))
        frozen, finetuned = weight.split([sum(frozen_widths), finetuned_width])
        return (
            frozen * (joint_norm / Scaling.compute_block_norm(frozen_widths)),
            finetuned * (joint_norm / Scaling.compute_block_norm([finetuned_width])),
        )


def _split_head(tensors: dict[str, Tensor], prefix: str, calibration: float, layout: _Format2Layout) -> list[Document]:
    """Replace the head `prefix` in `tensors` by the heads of its members, and return the members' records."""
    names = [name for name in tensors if name.startswith(f"{prefix}.")]
    head = {name.removeprefix(f"{prefix}."): tensors.pop(name) for name in names}
    members = [{"divisors": layout.frozen_divisors, "layers": layout.layer_count, "weight": calibration}]
    if name := layout.finetuned_model:
        last = layout.layer_count - 1
        head["0.weight"], finetuned_weight = layout.split_rows(head["0.weight"])
        if "bypass" in head:  # an MLP reads the fine-tuned features through its bypass alone
            head["bypass"], finetuned_weight = layout.split_rows(head["bypass"])
        tensors[f"{prefix}.1.0.weight"] = finetuned_weight
        tensors[f"{prefix}.1.0.bias"] = head[f"{last}.bias"]
        head[f"{last}.bias"] = torch.zeros_like(head[f"{last}.bias"])
        if not any(head[key].any() for key in (f"{last}.weight", "bypass") if key in head):
            members[0]["weight"] = 0.0
        members.append({"divisors": {name: layout.divisors[name]}, "layers": 1, "weight": calibration})
    tensors |= {f"{prefix}.0.{key}": value for key, value in head.items()}
    return members


def _upgrade_format_2_site(manifest: Document, tensors: dict[str, Tensor], layout: _Format2Layout) -> Document:
    """Return the record `adapted` in format 3, and update its tensors in `tensors`."""
    site = manifest["adapted"]
    verdict = site["verdict"]
    labels = site["labels"] or []
    digests = site.get("digests") or [""] * len(labels)
    if "novelty.weight" in tensors:
        # Format 2 overwrote the class scores of `fit` with the site's, so they are derived from the moments.
        moments = Moments(*(tensors[f"moments.{name}"] for name in ("gram", "class_sums", "class_weights")))
        weight, bias = build_class_score_layer(moments)
        tensors |= {
            "fitted_novelty.weight": weight,
            "fitted_novelty.bias": bias,
            "fitted_novelty.is_new": torch.zeros(len(bias), dtype=torch.bool),
            "fitted_novelty.slope": tensors["novelty.slope"],
            "fitted_novelty.threshold": tensors["novelty.threshold"],
            "fitted_novelty.allowance": torch.zeros(()),
        }
    if labels:
        # The labelled rows, which have no units in format 2, stand in for the site.
        blocks = tensors["taught"].split(list(layout.widths.values()), dim=1)
        tensors["site.mean"] = Scaling(tuple(layout.divisors.values()))(blocks).mean(0)
        tensors["site.sampling_variance"] = torch.tensor(1 / max(len(labels) - 1, 1))
    return {
        "classes": site["classes"],
        "label_type": site["label_type"],
        "members": _split_head(tensors, "fitted", site["calibration"], layout),
        "ood": layout.describe_ood_inputs(layout.divisors),
        "verdict": verdict,
        "label_records": [{"label": label, "digest": digest} for label, digest in zip(labels, digests, strict=True)],
        "options": {
            "classes": manifest["classes"] if verdict["dropped_classes"] else None,
            "target_accuracy": verdict["abstention"]["target"] if verdict["abstention"] else None,
        },
    }
