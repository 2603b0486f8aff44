"""`Predictor`, which applies a run to new inputs, and `load`."""

import html
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from shiftzoo.adaptation.adapt import adapt_run, parse_site_options
from shiftzoo.adaptation.drift import DriftCheck, check_inputs
from shiftzoo.adaptation.sampling import pick_rows
from shiftzoo.adaptation.site_network import DEFAULT_SITE_MINUTES
from shiftzoo.data import Inputs
from shiftzoo.data.names import NO_TEST_SPLIT, match_names
from shiftzoo.encoders.catalogue import resolve_model
from shiftzoo.encoders.licences import require_commercial_use, require_redistribution
from shiftzoo.encoders.precision import require_precision
from shiftzoo.export.privacy import remove_private_data
from shiftzoo.features.embedder import EmbeddedBatch, Embedder
from shiftzoo.features.records import ModelRecord
from shiftzoo.finetune.config import FineTuningOptions
from shiftzoo.metrics.scores import Scores
from shiftzoo.model.inference import evaluate_run, extract_stable_features
from shiftzoo.model.results import FitResults
from shiftzoo.model.run import Run
from shiftzoo.model.site import SiteEvaluation
from shiftzoo.readers import read_dataset, read_inputs
from shiftzoo.readers.annotations import ReadOptions
from shiftzoo.readers.dispatch import require_existing_path
from shiftzoo.readers.site_labels import read_site
from shiftzoo.report.site_summary import describe_drift, summarize_adaptation
from shiftzoo.report.summary import summarize_fit
from shiftzoo.report.templating import write_site_report
from shiftzoo.runtime.device import limit_threads_to_quota
from shiftzoo.runtime.errors import ShiftzooError
from shiftzoo.runtime.files import PathLike
from shiftzoo.runtime.progress import log
from shiftzoo.storage.runs import open_run_directory, read_run, write_run


class Predictor:
    """A fitted classifier with its encoder, from `fit` or `load`.

    Its methods take the same `inputs`: a path or a list of paths to images, directories or tables; a features
    directory; a DataFrame; PIL images, or an array or tensor of images; a feature matrix, or a dict of them by model.
    A predictor for text also takes the texts themselves.
    """

    def __init__(
        self, run: Run, device: str = "auto", precision: str = "auto", *, embedder: Embedder | None = None
    ) -> None:
        """`embedder` is that of another predictor with the same models, whose loaded encoders this one shares."""
        require_precision(precision, device)
        limit_threads_to_quota()
        self.run = run
        self._embedder = embedder or Embedder(
            run.models, run.encoder_directories, device, precision, run.finetuned_weights
        )

    @property
    def classes(self) -> list[Any]:
        """The classes, in the order of the columns of `predict_proba`. Numbers given in Python are numbers again."""
        return self.run.classifier.typed_classes

    @property
    def models(self) -> dict[str, ModelRecord]:
        """The main models by name, in the order of the columns of `embed`."""
        return self.run.models

    @property
    def results(self) -> FitResults:
        """All that the report shows: `expected`, `interval`, `validation`, `test`, `profile` and more."""
        if self.run.results is None:
            raise ShiftzooError("This run has no results.json. It can predict, but has no results to show.")
        return self.run.results

    @property
    def verdict(self) -> SiteEvaluation:
        """What `adapt` found at its site: `accuracy`, `interval`, `before`, `after`, `abstention` and more."""
        if self.run.site is None:
            raise ShiftzooError("This run has not been adapted to a site, so it has no verdict for one.")
        return self.run.site.evaluation

    def predict(
        self,
        inputs: Any,
        probabilities: bool = False,
        columns: Mapping[str, str] | None = None,
        *,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> pd.DataFrame:
        """Predict one row per input, in order: `id`, `label`, `confidence`, `unfamiliar` and `error`.

        A run that was adapted with a target accuracy also gives `accepted`. The rows of a DataFrame or a Series keep
        their index.

        Args:
            inputs: What to label. One that cannot be read keeps its row, with the reason in `error`.
            probabilities: Add a column `p_<class>` for each class.
            columns: Your table's names for the usual columns, as in `{"path": "file"}`.
            encoding: As for `fit`.
            image_directory: As for `fit`.
        """
        return pd.concat(
            self.predict_batches(inputs, probabilities, columns, encoding=encoding, image_directory=image_directory)
        )

    def predict_batches(
        self,
        inputs: Any,
        probabilities: bool = False,
        columns: Mapping[str, str] | None = None,
        resumable: bool = False,
        *,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> Iterator[pd.DataFrame]:
        """Yield the rows of `predict`, a batch at a time in bounded memory.

        Args:
            inputs: As for `predict`.
            probabilities: As for `predict`.
            columns: As for `predict`.
            resumable: Keep the features in the cache, so that a call after an interruption encodes only the rest.
            encoding: As for `fit`.
            image_directory: As for `fit`.
        """
        rows = self._read_inputs(inputs, columns, encoding, image_directory)
        index = _get_pandas_index(inputs, rows)
        batches = extract_stable_features(
            self.run.classifier, self._embedder, rows, write_cache=resumable, flagging_run=self.run
        )
        for batch in batches:
            table = self._build_table(rows, batch, probabilities)
            row_range = pd.RangeIndex(batch.row_ids[0], batch.row_ids[-1] + 1)
            yield table.set_axis(row_range if index is None else index[row_range])

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Predict calibrated probabilities, inputs × `classes`. An encoder with no weight in the ensemble is not run.

        Args:
            inputs: What to label. The row of one that cannot be read is NaN.
        """
        rows = self._read_inputs(inputs)
        classifier = self.run.classifier
        if rows.modality != "features" and classifier.required_models != list(self.models):
            # No flag is computed, so the encoders of members without a weight are not run.
            batches = extract_stable_features(classifier, self._classifier_embedder, rows)
        else:
            batches = extract_stable_features(classifier, self._embedder, rows, flagging_run=self.run)
        logits = [classifier.compute_logits(batch.features) for batch in batches]
        return torch.cat(logits).double().softmax(1).numpy()

    def embed(self, inputs: Any, columns: Mapping[str, str] | None = None) -> np.ndarray:
        """Compute the models' concatenated raw features, inputs × columns. Every method takes them as `inputs`.

        Args:
            inputs: What to encode. The row of one that cannot be read is NaN.
            columns: As for `predict`.
        """
        batches = self._embedder.embed_batches(self._read_inputs(inputs, columns))
        return torch.cat([batch.concatenate_features() for batch in batches]).numpy()

    def check(
        self,
        inputs: Any,
        columns: Mapping[str, str] | None = None,
        *,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> DriftCheck:
        """Measure how far unlabelled inputs lie from the training rows, and the fraction predicted as each class.

        An adapted run compares them with its site instead.

        Args:
            inputs: Rows from the new domain.
            columns: As for `predict`.
            encoding: As for `fit`.
            image_directory: As for `fit`.
        """
        rows = self._read_inputs(inputs, columns, encoding, image_directory)
        return check_inputs(self.run, self._embedder, rows, _get_pandas_index(inputs, rows), describe_drift)

    def pick(
        self,
        inputs: Any,
        count: int = 25,
        *,
        seed: int = 0,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> pd.DataFrame:
        """Select which of a site's rows to label: `id`, and an empty `label` to fill in and give to `adapt`.

        Args:
            inputs: The site's rows.
            count: How many. An adapted run skips those whose labels it has.
            seed: Fixes the draw.
            columns: As for `predict`.
            encoding: As for `fit`.
            image_directory: As for `fit`.
        """
        rows = self._read_inputs(inputs, columns, encoding, image_directory)
        row_ids = pick_rows(self.run, self._embedder, rows, count, seed)
        table = pd.DataFrame({"id": [rows.names[row_id] for row_id in row_ids], "label": None})
        index = _get_pandas_index(inputs, rows)
        return table if index is None else table.set_axis(index[row_ids])

    def adapt(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        out: PathLike | None = None,
        site: str | None = None,
        units: Any = None,
        classes: str | Sequence[Any] | None = None,
        target_accuracy: float | None = None,
        class_priors: str | Mapping[Any, float] | None = None,
        tune: str = "auto",
        minutes: float = DEFAULT_SITE_MINUTES,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> Predictor:
        """Create a predictor for one site, whose `verdict` says how well it does there. It needs no training data.

        Adapted again at the same site, it keeps its labels, `classes`, `target_accuracy` and `class_priors`.

        Args:
            inputs: The site's rows, labelled or not.
            labels: For some of them: a table or DataFrame of `id` and `label`, as from `pick`; a directory laid out as
                class/image; a dict from id to label; or one value per row, with None for the unlabelled.
            out: Save the new run and its report to this directory.
            site: The site's name. Given another site's, an adapted run starts from the head that `fit` trained.
            units: Each input's patient, slide or video, in place of a column.
            classes: Predict only these, as a list or with commas. A new class must be listed here.
            target_accuracy: A fraction. `predict` then marks as `accepted` a subset of rows that should reach it.
            class_priors: The site's class fractions, if you know them: "training", "CLASS=SHARE,...", or a dict. With
                them, it also learns from the unlabelled rows.
            tune: Whether to train a network on the site's images too: "on", "off" or "auto". "auto" does if it has
                `class_priors` or 10 labels of a random sample, and the head alone leaves room.
            minutes: The time budget for that. The same call resumes it after an interruption.
            columns: As for `predict`. They also apply to the table of labels.
            encoding: As for `fit`.
            image_directory: As for `fit`.
        """
        options = parse_site_options(classes, target_accuracy, class_priors)
        tuning = FineTuningOptions.parse(tune, tune_plan=None, commercial=False, minutes=minutes)
        if out is not None:
            open_run_directory(out, "adapted")  # rejects a wrong directory before the long work
        known_classes = sorted({*self.run.base_classifier.classes, *self.run.classifier.classes})
        listed_classes = options.classes or []
        is_new = match_names(listed_classes, known_classes) < 0
        known_classes += itertools.compress(listed_classes, is_new)
        directory = None if image_directory is None else require_existing_path(image_directory).absolute()
        read_options = ReadOptions(
            dict(columns or {}), encoding=encoding, image_directory=directory, known_classes=known_classes
        )
        rows, labelled = read_site(inputs, labels, units, read_options, self._embedder.takes_text)
        site_name = None if site is None else str(site)

        def save_head_only(run: Run) -> None:
            # An earlier run stays until the new one is complete.
            if out is not None and not open_run_directory(out, "adapted").is_complete:
                self._with_run(run).save(out)
                log.info(f"Saved the run with only its head adapted in {out}.")

        run = adapt_run(self.run, self._embedder, rows, labelled, site_name, options, tuning, save_head_only)
        adapted = self._with_run(run)
        if out is not None:
            adapted.save(out)
        return adapted

    def evaluate(
        self,
        data: Any,
        *,
        labels: Any = None,
        domains: Any = None,
        units: Any = None,
        columns: Mapping[str, str] | None = None,
        one_domain: bool = False,
        layout: str | None = None,
        device: str | None = None,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> Scores:
        """Score newly labelled data. Rows that the run has learned from are left out, with their copies and units.

        Args:
            data: As for `fit`, but it need not name its domains.
            labels: As for `fit`.
            domains: As for `fit`.
            units: As for `fit`.
            columns: As for `fit`.
            one_domain: Read a directory as class/image, whatever its depth, and ignore a table's domains.
            layout: As for `fit`.
            device: Where to run the encoder for this call. By default, the predictor's own device.
            encoding: As for `fit`.
            image_directory: As for `fit`.
        """
        data = read_dataset(
            data,
            labels,
            domains,
            units,
            columns=columns,
            one_domain=one_domain or None,
            unit_scope="all",
            layout=layout,
            test_split=NO_TEST_SPLIT,
            encoding=encoding,
            image_directory=image_directory,
            known_classes=self.run.classifier.classes,
        )
        embedder = self._embedder if device is None else replace(self._embedder, device=device)
        return evaluate_run(self.run, embedder, data)

    def save(self, out: PathLike) -> Path:
        """Write a run, with its report. It names its encoder and pins the weights.

        Args:
            out: A new or empty directory, or an earlier run of the same kind with no labels that this one lacks.
        """
        encoders = self._embedder.weights if self.run.encoder_directories else []
        return write_run(self.run, out, _write_report, encoders)

    def export(self, out: PathLike, *, may_redistribute: bool = False) -> Path:
        """Write a bundle, which holds its encoder too, or one ONNX file. Neither holds any single training row.

        Args:
            out: A directory for a bundle, or a file that ends in .onnx.
            may_redistribute: State that you may pass on an encoder that is gated, or whose licence forbids derivatives.
        """
        if Path(out).suffix.lower() != ".onnx":
            if not may_redistribute:
                require_redistribution(record.spec for record in self.models.values())
            return write_run(remove_private_data(self.run), out, _write_report, self._embedder.weights)
        from shiftzoo.export.onnx_model import export_onnx, list_exported_models  # slow to import

        embedder = self._select_embedder(list_exported_models(self.run))
        if not may_redistribute:
            require_redistribution(record.spec for record in embedder.models.values())
        return export_onnx(remove_private_data(self.run), embedder, Path(out))

    def summary(self) -> str:
        """Describe what was chosen and why, and the expected accuracy. For an adapted run, describe its verdict."""
        sections = summarize_adaptation(self.verdict) if self.run.site else summarize_fit(self.results)
        return "\n".join(f"{topic}: {text}" for topic, text in sections.items())

    def __repr__(self) -> str:
        return f"<Predictor: {len(self.classes)} classes on {' + '.join(self.models)}>"

    def _repr_html_(self) -> str | None:
        if self.run.results is None and self.run.site is None:
            return None
        paragraphs = "".join(f"<p>{html.escape(line)}</p>" for line in self.summary().splitlines())
        return paragraphs if self.run.site else paragraphs + self.results._repr_html_()

    def _with_run(self, run: Run) -> Predictor:
        """Create a predictor for `run`, which shares the loaded encoders if it has the same models."""
        embedder = self._embedder if run.models == self.run.models else None
        return Predictor(run, self._embedder.device, self._embedder.precision, embedder=embedder)

    def _build_table(self, rows: Inputs, batch: EmbeddedBatch, with_probabilities: bool) -> pd.DataFrame:
        """Build the table of `predict` for one batch of `rows`."""
        predictions = self.run.predict_from_features(batch.features)
        probabilities = predictions.probabilities.numpy()
        is_readable = np.array(batch.errors) == ""
        labels = np.array(self.classes, dtype=object)[probabilities.argmax(1)]
        table = {
            "id": [rows.names[row_id] for row_id in batch.row_ids],
            "label": pd.Series(np.where(is_readable, labels, None), dtype=object).infer_objects(),
            "confidence": probabilities.max(1),
            "unfamiliar": pd.arrays.BooleanArray(predictions.is_ood.numpy(), mask=~is_readable),
            "error": batch.errors,
        }
        if self.run.confidence_threshold:
            table["accepted"] = predictions.is_accepted(self.run.confidence_threshold).numpy()
        if with_probabilities:
            classes = self.run.classifier.classes
            table |= {f"p_{name}": column for name, column in zip(classes, probabilities.T, strict=True)}
        return pd.DataFrame(table)

    @cached_property
    def _classifier_embedder(self) -> Embedder:
        """An embedder with only the models of the members that have a weight."""
        return self._select_embedder(self.run.classifier.required_models)

    def _select_embedder(self, model_names: list[str]) -> Embedder:
        """Create an embedder with only these models."""
        return replace(self._embedder, models={name: self.models[name] for name in model_names})

    def _read_inputs(
        self,
        inputs: Any,
        columns: Mapping[str, str] | None = None,
        encoding: str | None = None,
        image_directory: PathLike | None = None,
    ) -> Inputs:
        """Read `inputs` as the images, texts or features that the run takes."""
        return read_inputs(
            inputs,
            is_text=self._embedder.takes_text,
            columns=columns,
            encoding=encoding,
            image_directory=image_directory,
        )


def _write_report(run: Run, directory: Path) -> None:
    """Write the report of the site of `run`, or else that of its fit."""
    if run.site:
        write_site_report(run.site.evaluation, run.results, directory)
    elif run.results:
        from shiftzoo.report.page import write_report  # matplotlib is slow to load

        write_report(run.results, directory)


def _get_pandas_index(inputs: Any, rows: Inputs) -> pd.Index | None:
    """Return the index of `inputs`, if it is a DataFrame or a Series with one entry for each of `rows`."""
    return inputs.index if isinstance(inputs, pd.DataFrame | pd.Series) and len(inputs) == len(rows) else None


def load(
    run: PathLike,
    *,
    device: str = "auto",
    precision: str = "auto",
    modules: Sequence[Any] = (),
    commercial: bool = False,
) -> Predictor:
    """Open a run or a bundle. No code is run from it.

    Args:
        run: The directory that `fit`, `adapt`, `save` or `export` wrote, with this release or an earlier one.
        device: Where to run the encoder: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "int8", "bfloat16" or "float32". On a CPU, "auto" gives float32's labels: a run that was fitted in
            int8 uses that, and float32 for rows near a decision boundary. Any other uses float32.
        modules: If the main model is a network of your own, that `TorchModel` or module again.
        commercial: Refuse a run with a model that is not known to allow commercial use.
    """
    stored = read_run(Path(run).expanduser())
    torch_models = {spec.name: spec.torch_model for spec in map(resolve_model, modules)}
    if commercial:
        require_commercial_use(record.spec for record in stored.models.values())
    models = {
        name: replace(record, spec=replace(record.spec, torch_model=torch_models.get(record.spec.name)))
        for name, record in stored.models.items()
    }
    return Predictor(replace(stored, models=models), device, precision)
