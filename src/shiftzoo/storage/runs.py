"""The run directory: a JSON manifest, results and safetensors files, with no pickles."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import astuple, fields
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from safetensors import torch as safe_torch

from shiftzoo import migrations
from shiftzoo.data.dataset import LabelType
from shiftzoo.data.inputs import SampleFingerprints
from shiftzoo.data.screening import compute_file_digest
from shiftzoo.encoders.licences import find_license_files, format_license_notice
from shiftzoo.encoders.weights import TunedState, Weights
from shiftzoo.features.records import Digest, read_model_records
from shiftzoo.heads.head import Head
from shiftzoo.model.ensemble import Classifier, EnsembleMember, FeatureSpace
from shiftzoo.model.ood import CombinedOODScore, CorruptionDetector, OODDetector, ReferenceDomain
from shiftzoo.model.results import AdaptationValidation, FitResults
from shiftzoo.model.run import Run
from shiftzoo.model.site import SiteAdapter, SiteEvaluation, SiteMean, SiteOptions
from shiftzoo.model.training_index import LabelRecord, StoredLabels, TrainingFingerprints
from shiftzoo.runtime.cache import KEY_BYTES, compute_digest
from shiftzoo.runtime.checkpoints import Tensors, serialize_tensors
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import OutputDirectory, PathLike, encode_csv, read_json, read_manifest, write_json
from shiftzoo.stats.gaussian import Gaussian, LowRankGaussian
from shiftzoo.stats.regression import Moments
from shiftzoo.stats.scaling import Scaling

_RESULTS_FILE = "results.json"
_LABEL_ISSUES_FILE = "suspects.csv"
_LICENCE_NOTICE_FILE = "LICENSES.md"
_ENCODER_DIRECTORY = "encoders"

RunKind = Literal["fitted", "adapted", "bundle"]
_KIND_DESCRIPTIONS = {"fitted": "a run", "adapted": "an adapted run", "bundle": "a bundle"}

_Divisors = dict[str, float | None]  # a `FeatureSpace`: each model's divisor, in order


class _MemberRecord(msgspec.Struct):
    """An `EnsembleMember`, but for the tensors of its head."""

    divisors: _Divisors
    layer_count: int = msgspec.field(name="layers")
    weight: float


class _OODRecord(msgspec.Struct):
    """The inputs of an `OODDetector`."""

    distance_model: str
    divisors: _Divisors


class _SiteRecord(msgspec.Struct):
    """What an adapted run adds to its manifest. The first four fields describe the model that `fit` trained."""

    classes: list[str]
    label_type: LabelType
    members: list[_MemberRecord]
    ood: _OODRecord
    evaluation: SiteEvaluation = msgspec.field(name="verdict")
    options: SiteOptions
    label_records: list[LabelRecord]
    unit_digests: list[str] = []
    confidence_quantiles: list[float] = []


class _Manifest(msgspec.Struct, kw_only=True):
    """manifest.json, which describes the model that predicts. A new field needs a default."""

    classes: list[str]
    label_type: LabelType = "str"
    models: dict[str, migrations.Document]  # `ModelRecord`s. The `tuned` of each names its file of fine-tuned weights
    members: list[_MemberRecord]
    ood: _OODRecord
    domain_thresholds: dict[str, float] = msgspec.field(name="domains")
    is_bundle: bool = msgspec.field(name="bundled")
    has_encoders: bool
    fingerprint_model: str | None = msgspec.field(name="seen_by")  # whose features were digested, for lack of images
    checksum: Digest
    label_issues_checksum: str | None = msgspec.field(default=None, name="suspects")
    adaptation_validation: AdaptationValidation = msgspec.field(default_factory=AdaptationValidation, name="rehearsal")
    site: _SiteRecord | None = msgspec.field(default=None, name="adapted")
    metric: str = "accuracy"
    training_counts: dict[str, int] = {}


def open_run_directory(path: PathLike, kind: RunKind) -> OutputDirectory:
    """Open `path` for a run of this `kind`. Calling it before long work rejects a wrong directory early."""
    directory = OutputDirectory(path, "run")
    _require_replaceable(directory, kind)
    return directory


def write_run(
    run: Run, path: PathLike, write_report: Callable[[Run, Path], None], encoders: Sequence[Weights] = ()
) -> Path:
    """Write `run` to the directory `path` atomically, and return that directory.

    Args:
        run: What to write.
        path: A new or empty directory, or an earlier run of the same kind that has no label which `run` lacks.
        write_report: Adds the run's report to a staging directory.
        encoders: Files to copy in, so that the run needs no download.
    """
    if any(weights.spec.loader == "module" for weights in encoders):
        raise ShiftzooError("A bundle cannot hold your own module's code. Export to a path that ends in .onnx.")
    content = serialize_tensors(_collect_tensors(run))
    label_issues = _format_label_issues(run)
    manifest = _build_manifest(run, content, label_issues, has_encoders=bool(encoders))
    document = msgspec.to_builtins(manifest, enc_hook=np.generic.item)

    directory = OutputDirectory(path, "run")
    with directory.lock():
        _require_replaceable(directory, _get_kind(run.is_bundle, is_adapted=run.site is not None))
        _require_earlier_labels(directory, run.site.labels if run.site else None)
        with directory.publish(document) as staging:
            (staging / _format_file_name("weights", manifest.checksum)).write_bytes(content)
            for weights in run.finetuned_weights.values():
                (staging / _format_file_name("tuned", weights.checksum)).write_bytes(weights.content)
            if run.results:
                write_json(staging / _RESULTS_FILE, msgspec.to_builtins(run.results))
            if label_issues:
                (staging / _LABEL_ISSUES_FILE).write_bytes(label_issues)
            if encoders:
                _copy_encoders(encoders, staging)
            write_report(run, staging)
    return directory.path


def _format_file_name(prefix: str, checksum: str) -> str:
    """Name a tensor file by its content, so that new weights never overwrite those of the manifest still in use."""
    return f"{prefix}-{checksum}.safetensors"


def _get_kind(is_bundle: bool, is_adapted: bool) -> RunKind:
    """Return the kind of a run with these properties."""
    if is_bundle:
        return "bundle"
    return "adapted" if is_adapted else "fitted"


def _require_replaceable(directory: OutputDirectory, kind: RunKind) -> None:
    """Reject an earlier run of another `kind`, or one whose table of label issues the user has edited."""
    previous = directory.previous_manifest
    if directory.is_complete:
        previous_kind = _get_kind(migrations.is_bundle(previous), is_adapted=bool(previous.get("adapted")))
        if previous_kind != kind:
            raise ShiftzooError(
                f"{directory.path} is {_KIND_DESCRIPTIONS[previous_kind]}, which {_KIND_DESCRIPTIONS[kind]} cannot "
                "replace. Choose another `out=`."
            )
    path = directory.path / _LABEL_ISSUES_FILE
    checksum = previous.get("suspects")
    if checksum and path.exists() and compute_file_digest(path).hex() != checksum:
        raise ShiftzooError(f"{path} has changed since shiftzoo wrote it. Move it, or choose another `out=`.")


def _require_earlier_labels(directory: OutputDirectory, labels: StoredLabels | None) -> None:
    """Reject an earlier adapted run that has a labelled row which `labels` lacks."""
    site = read_run(directory.path).site if directory.previous_manifest.get("adapted") else None
    if site is None or site.labels is None:
        return
    is_kept = np.zeros(len(site.labels), dtype=bool)
    if labels:
        _, is_kept = site.labels.match(labels.features, labels.digests)
    if not is_kept.all():
        raise ShiftzooError(
            f"{directory.path} holds {(~is_kept).sum():,} labels of the site {site.name!r} that the new run lacks. "
            "Choose another `out=`, or adapt that run to add to its labels."
        )


def _format_label_issues(run: Run) -> bytes | None:
    """Format the run's label issues as CSV, or return None if it has no such list."""
    if run.results is None or run.results.suspects is None:
        return None
    return encode_csv([("id", "label", "suggested", "score"), *map(astuple, run.results.suspects)])


def _copy_encoders(encoders: Sequence[Weights], directory: Path) -> None:
    """Copy the files and licences of `encoders` into `directory`."""
    notice = format_license_notice(weights.spec for weights in encoders)
    (directory / _LICENCE_NOTICE_FILE).write_text(notice, encoding="utf-8")
    for weights in encoders:
        for file in {*weights.files, *find_license_files(weights)}:
            relative_path = file.relative_to(weights.root) if weights.root.is_dir() else file.name
            target = directory / _ENCODER_DIRECTORY / weights.fingerprint / relative_path
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _build_manifest(run: Run, tensor_content: bytes, label_issues: bytes | None, has_encoders: bool) -> _Manifest:
    """Describe `run`, whose tensor file and label issues have the given contents."""
    site_record = None
    if site := run.site:
        site_record = _SiteRecord(
            classes=run.base_classifier.classes,
            label_type=run.base_classifier.label_type,
            members=_describe_members(run.base_classifier),
            ood=_describe_ood_inputs(run.base_ood_detector),
            evaluation=site.evaluation,
            options=site.options,
            label_records=site.labels.records if site.labels else [],
            unit_digests=site.unit_digests,
            confidence_quantiles=site.confidence_quantiles,
        )
    identities = run.fingerprints.identities if run.fingerprints else None
    return _Manifest(
        classes=run.classifier.classes,
        label_type=run.classifier.label_type,
        models={name: record.to_json() for name, record in run.models.items()},
        members=_describe_members(run.classifier),
        ood=_describe_ood_inputs(run.ood_detector),
        domain_thresholds={domain.name: domain.threshold for domain in run.ood_detector.domains},
        is_bundle=run.is_bundle,
        has_encoders=has_encoders,
        fingerprint_model=identities.model if identities else None,
        checksum=compute_digest(tensor_content).hex(),
        label_issues_checksum=compute_digest(label_issues).hex() if label_issues else None,
        adaptation_validation=run.adaptation_validation,
        site=site_record,
        metric=run.metric,
        training_counts=run.training_counts,
    )


def _describe_space(space: FeatureSpace) -> _Divisors:
    """Convert `space` to its stored form."""
    return dict(zip(space.widths, space.scaling.divisors, strict=True))


def _describe_members(classifier: Classifier) -> list[_MemberRecord]:
    """Convert the members of `classifier` to their stored form."""
    return [
        _MemberRecord(_describe_space(member.feature_space), len(member.head.layers), member.weight)
        for member in classifier.members
    ]


def _describe_ood_inputs(detector: OODDetector) -> _OODRecord:
    """Convert the inputs of `detector` to their stored form."""
    return _OODRecord(detector.distance_model, _describe_space(detector.feature_space))


def _collect_tensors(run: Run) -> Tensors:
    """Name every tensor of `run`, but for its fine-tuned weights. `_RunLoader` is the inverse."""
    detector = run.ood_detector
    tensors = _collect_head_tensors(run.classifier, "head")
    tensors |= _collect_field_tensors(run.moments, "moments")
    tensors |= _collect_field_tensors(detector.combined_score, "novelty")
    tensors |= _collect_field_tensors(detector.corruption_detector, "corruptions")
    for index, domain in enumerate(detector.domains):
        tensors |= _collect_field_tensors(domain.gaussian, f"domain.{index}")
    if run.fingerprints:
        tensors |= _collect_fingerprint_tensors(run.fingerprints)
    if site := run.site:
        tensors |= _collect_head_tensors(run.base_classifier, "fitted")
        tensors |= _collect_field_tensors(run.base_ood_detector.combined_score, "fitted_novelty")
        tensors |= _collect_field_tensors(site.mean, "site")
        if site.labels:
            tensors["taught"] = site.labels.features
    return tensors


def _collect_field_tensors(instance: Any, prefix: str) -> Tensors:
    """Name the fields of `instance`, which is a dataclass of tensors or None."""
    if instance is None:
        return {}
    return {f"{prefix}.{field.name}": getattr(instance, field.name) for field in fields(instance)}


def _collect_head_tensors(classifier: Classifier, prefix: str) -> Tensors:
    """Name the tensors of each head as PREFIX.MEMBER.LAYER.weight and so on."""
    tensors = {}
    for index, member in enumerate(classifier.members):
        if member.head.bypass is not None:
            tensors[f"{prefix}.{index}.bypass"] = member.head.bypass
        for depth, (weight, bias) in enumerate(member.head.layers):
            tensors[f"{prefix}.{index}.{depth}.weight"] = weight
            tensors[f"{prefix}.{index}.{depth}.bias"] = bias
    return tensors


def _collect_fingerprint_tensors(fingerprints: TrainingFingerprints) -> Tensors:
    """Name the arrays that `fingerprints` has."""
    identities = fingerprints.identities or SampleFingerprints(np.empty((0, KEY_BYTES), np.uint8))
    arrays = {
        "seen": identities.digests,
        "seen.sketches": identities.thumbnail_signatures,
        "seen.directions": fingerprints.projection,
        "seen.points": fingerprints.points,
        "seen.units": fingerprints.unit_name_digests,
    }
    return {name: torch.as_tensor(array) for name, array in arrays.items() if array is not None}


def read_run(directory: Path) -> Run:
    """Read the run or the bundle in `directory`, in any released format."""
    manifest = read_manifest(directory, "run")
    if manifest is None or not manifest.get("complete"):
        raise ShiftzooError(f"{directory} is not a finished run. Make one with `shiftzoo fit DATA --out {directory}`.")
    try:
        checksum = msgspec.convert(manifest["checksum"], Digest)
        tensors = safe_torch.load(_read_verified_file(directory, "weights", checksum))
        stored = migrations.StoredRun(manifest, tensors, read_json(directory / _RESULTS_FILE))
        return _RunLoader(directory, migrations.upgrade_run(stored)).load_run()
    except ShiftzooError:
        raise
    except (ValueError, KeyError, TypeError, StopIteration, RuntimeError, FileNotFoundError) as error:
        raise ShiftzooError(f"{directory} is damaged ({error!r}). Copy it again, or fit again.") from error


def _read_verified_file(directory: Path, prefix: str, checksum: str) -> bytes:
    """Read a tensor file, and verify its `checksum`."""
    content = (directory / _format_file_name(prefix, checksum)).read_bytes()
    if compute_digest(content).hex() != checksum:
        raise ShiftzooError(
            f"{directory} is damaged: its files are not as they were saved. Copy it again, or fit again."
        )
    return content


class _RunLoader:
    """Builds a `Run` from the contents of its directory, in the current format."""

    def __init__(self, directory: Path, stored: migrations.StoredRun) -> None:
        self._directory = directory
        self._manifest = msgspec.convert(stored.manifest, _Manifest)
        self._models = read_model_records(stored.manifest)
        self._tensors = stored.tensors
        self._results = stored.results

    def load_run(self) -> Run:
        """Build the run."""
        manifest = self._manifest
        active_classifier = self._load_classifier(manifest, "head")
        corruption_detector = self._load_fields(CorruptionDetector, "corruptions")
        active_detector = self._load_detector(manifest.ood, "novelty", self._load_domains(), corruption_detector)
        if record := manifest.site:
            site = self._load_site(record, active_classifier, active_detector)
            base_classifier = self._load_classifier(record, "fitted")
            base_detector = self._load_detector(record.ood, "fitted_novelty", active_detector.training_domains)
        else:
            site = None
            base_classifier = active_classifier
            base_detector = active_detector
        return Run(
            models=self._models,
            base_classifier=base_classifier,
            base_ood_detector=base_detector,
            moments=self._load_fields(Moments, "moments"),
            fingerprints=self._load_fingerprints(),
            results=None if self._results is None else msgspec.convert(self._results, FitResults),
            finetuned_weights=self._load_finetuned_weights(),
            encoder_directories=self._locate_encoders(),
            adaptation_validation=manifest.adaptation_validation,
            site=site,
            metric=manifest.metric,
            training_counts=manifest.training_counts,
            is_bundle=manifest.is_bundle,
        )

    def _load_fields[T](self, dataclass_type: type[T], prefix: str) -> T | None:
        """Build a dataclass of tensors, or return None if not all its fields are stored."""
        keys = {field.name: f"{prefix}.{field.name}" for field in fields(dataclass_type)}  # type: ignore[arg-type]
        if not all(key in self._tensors for key in keys.values()):
            return None
        return dataclass_type(**{name: self._tensors[key] for name, key in keys.items()})

    def _load_space(self, divisors: _Divisors) -> FeatureSpace:
        """Build the feature space of the models in `divisors`."""
        widths = {name: self._models[name].width for name in divisors}
        return FeatureSpace(widths, Scaling(tuple(divisors.values())))

    def _load_classifier(self, record: _Manifest | _SiteRecord, prefix: str) -> Classifier:
        """Build the classifier that `record` describes, whose tensor names start with `prefix`."""
        members = []
        for index, member in enumerate(record.members):
            layer_names = [f"{prefix}.{index}.{depth}" for depth in range(member.layer_count)]
            layers = [(self._tensors[f"{name}.weight"], self._tensors[f"{name}.bias"]) for name in layer_names]
            head = Head(layers, bypass=self._tensors.get(f"{prefix}.{index}.bypass"))
            members.append(EnsembleMember(self._load_space(member.divisors), head, member.weight))
        if not any(member.weight for member in members):
            raise ValueError("no member has a weight")
        return Classifier(record.classes, tuple(members), record.label_type)

    def _load_detector(
        self,
        record: _OODRecord,
        prefix: str,
        domains: tuple[ReferenceDomain, ...],
        corruption_detector: CorruptionDetector | None = None,
    ) -> OODDetector:
        """Build the detector that `record` describes, with the combined score whose tensors have this `prefix`."""
        if record.distance_model not in self._models:
            raise KeyError(record.distance_model)
        combined_score = self._load_fields(CombinedOODScore, prefix)
        return OODDetector(
            record.distance_model, self._load_space(record.divisors), domains, combined_score, corruption_detector
        )

    def _load_domains(self) -> tuple[ReferenceDomain, ...]:
        """Build the OOD detector's domains."""
        domains = []
        for index, (name, threshold) in enumerate(self._manifest.domain_thresholds.items()):
            prefix = f"domain.{index}"
            gaussian = self._load_fields(LowRankGaussian, prefix) or self._load_fields(Gaussian, prefix)
            if gaussian is None:
                raise KeyError(prefix)
            domains.append(ReferenceDomain(name, gaussian, threshold))
        return tuple(domains)

    def _load_site(self, record: _SiteRecord, classifier: Classifier, detector: OODDetector) -> SiteAdapter:
        """Build the site whose adapted model is `classifier` and `detector`."""
        return SiteAdapter(
            classifier=classifier,
            ood_detector=detector,
            evaluation=record.evaluation,
            options=record.options,
            labels=StoredLabels(self._tensors["taught"], record.label_records) if record.label_records else None,
            mean=self._load_fields(SiteMean, "site"),
            unit_digests=record.unit_digests,
            confidence_quantiles=record.confidence_quantiles,
        )

    def _load_fingerprints(self) -> TrainingFingerprints | None:
        """Build the fingerprints of the training rows, or return None for an export."""
        tensors = self._tensors
        if "seen" not in tensors:
            return None
        digests = tensors["seen"].numpy()
        thumbnails = tensors["seen.sketches"].numpy() if "seen.sketches" in tensors else None
        return TrainingFingerprints(
            identities=SampleFingerprints(digests, thumbnails, self._manifest.fingerprint_model),
            projection=tensors.get("seen.directions"),
            points=tensors.get("seen.points"),
            unit_name_digests=tensors["seen.units"].numpy() if "seen.units" in tensors else None,
        )

    def _load_finetuned_weights(self) -> dict[str, TunedState]:
        """Read the weights file of each fine-tuned model."""
        weights = {}
        for name, record in self._models.items():
            if record.tuned and record.key and record.key.preprocessing:
                content = _read_verified_file(self._directory, "tuned", record.tuned)
                weights[name] = TunedState(content, record.key.preprocessing.size[0])
        return weights

    def _locate_encoders(self) -> dict[str, Path]:
        """Return the directory of each encoder whose files the run holds."""
        if not self._manifest.has_encoders:
            return {}
        root = self._directory / _ENCODER_DIRECTORY
        return {name: root / record.key.weights for name, record in self._models.items() if record.key}
