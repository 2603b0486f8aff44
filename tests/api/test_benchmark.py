"""`benchmark`: its output files, its selection rules, and users' methods."""

import json

import numpy as np
import pytest
import torch
from helpers import FeatureDataset, make_shifted_features, run_cli, write_images

import shiftzoo
from shiftzoo.pipeline.domainbed import DomainBedProtocol

PACS_DOMAINS = ["art_painting", "cartoon", "photo", "sketch"]


class SignedLogits(shiftzoo.Method):
    """Trains on the logits times the hyperparameter `sign`, so that -1 learns the opposite of two labels."""

    quick = ({"sign": 1}, {"sign": -1})

    def loss(self, step):
        logits = step.setting["sign"][:, None, None] * step.network(step.x)
        return step.cross_entropy(logits).mean(1)


class Negated(shiftzoo.Method):
    """Maximizes the loss of plain ERM."""

    quick = ({"sign": -1},)

    def loss(self, step):
        return step.setting["sign"] * torch.tanh(super().loss(step))


def read_domainbed_records(output_directory):
    """Read the records that a benchmark wrote in DomainBed's format."""
    lines = (output_directory / "domainbed/shiftzoo/results.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_benchmark_writes_every_format_and_resumes(tmp_path, cache, monkeypatch):
    data_directory = make_shifted_features(rows_per_domain=70, class_count=7, domains=PACS_DOMAINS).write_directory(
        tmp_path / "PACS"
    )
    output_directory = tmp_path / "out"
    arguments = ["benchmark", data_directory, "--methods", "auto,both,zood-single", "--head", "linear", "--trials", 2]
    document = json.loads(run_cli(*arguments, "--json", "--out", output_directory).stdout)
    results = document["results"]
    assert [result["method"] for result in results] == ["auto", "both", "zood-single"]
    for result in results:
        assert result["accuracy"] == pytest.approx(np.mean([result["domains"][name] for name in PACS_DOMAINS]))
        assert 0.8 < result["accuracy"] <= 1
    assert results[1]["published"] == 0.967
    assert json.loads((output_directory / "results.json").read_text()) == document
    assert "CLIP ViT-B/16, frozen" in (output_directory / "results.md").read_text()
    assert r"art\_painting & cartoon" in (output_directory / "results.tex").read_text()
    records = read_domainbed_records(output_directory)
    assert len(records) == 3 * 2 * 4 * 4  # methods, trials, folds, and records per fold
    sketch_accuracies = [record["env3_in_acc"] for record in records if record["args"]["test_envs"] == [3]]
    assert np.mean(sketch_accuracies[:2]) == pytest.approx(results[0]["domains"]["sketch"])

    monkeypatch.setattr(DomainBedProtocol, "evaluate_method", None)
    monkeypatch.setattr(DomainBedProtocol, "rank_models", None)
    assert json.loads(run_cli(*arguments, "--json").stdout) == document
    assert "4 settings per method" in run_cli(*arguments).stdout


@pytest.mark.parametrize("selection", ["leave-one-domain-out", "training-domain", "oracle"])
def test_only_oracle_selection_uses_held_out_labels(selection, tmp_path):
    def compute_first_record(data, output_directory):
        options = {"methods": [SignedLogits], "trials": 1, "test_domain": "c", "selection": selection}
        shiftzoo.benchmark(**data.fit_kwargs, **options, out=output_directory)
        return read_domainbed_records(output_directory)[0]

    data = make_shifted_features(class_count=2)
    original = compute_first_record(data, tmp_path / "original")
    data.labels = np.where((data.domains == "c") == (data.labels == "k0"), "k1", "k0")  # swaps the labels only in c
    swapped = compute_first_record(data, tmp_path / "swapped")
    assert original["hparams"] == {"sign": 1}
    if selection == "oracle":
        assert swapped["hparams"] == {"sign": -1}
        assert swapped["step"] == 500
        assert swapped["env2_in_acc"] > 0.8
    else:
        for key in ("step", "hparams", "env0_in_acc", "env1_out_acc"):
            assert swapped[key] == original[key]
        assert swapped["env2_in_acc"] == pytest.approx(1 - original["env2_in_acc"])


def test_each_fold_ranks_models_separately(rng):
    data = make_shifted_features(rows_per_domain=150, domains="ab")
    signal = data.features["strong"]
    noise = rng.normal(size=signal.shape)
    is_domain_a = (data.domains == "a")[:, None]
    features = {"for_a": np.where(is_domain_a, signal, noise), "for_b": np.where(is_domain_a, noise, signal)}
    data = FeatureDataset(features, data.labels, data.domains)
    result = shiftzoo.benchmark(**data.fit_kwargs, methods="erm", head="linear", trials=1)
    assert {fold.held_out: fold.main for fold in result.roles} == {"a": "for_b", "b": "for_a"}
    assert sorted(result.results[0].main.split(", ")) == ["for_a", "for_b"]


def test_user_method_is_compared_with_erm(images, zoo, tmp_path):
    (result,) = shiftzoo.benchmark(images, zoo=zoo, methods=[Negated], trials=1, test_domain="a").results
    assert result.method == "negated"
    assert result.accuracy <= 0.5 < result.erm
    directory = make_shifted_features().write_directory(tmp_path / "data")
    output = run_cli(
        "benchmark", directory, "--methods", "test_benchmark:Negated", "--trials", 1, "--test-domain", "a"
    ).stdout
    assert "negated" in output


def test_unreadable_image_does_not_change_splits(tmp_path, models, monkeypatch):
    pipelines = []
    create_pipeline = DomainBedProtocol._create_pipeline

    def record_pipeline(protocol, fold):
        pipeline = create_pipeline(protocol, fold)
        pipelines.append(pipeline)
        return pipeline

    monkeypatch.setattr(DomainBedProtocol, "_create_pipeline", record_pipeline)
    directory = write_images(tmp_path / "data")
    options = {"zoo": models["conv"], "methods": "erm", "head": "linear", "trials": 1, "test_domain": "c"}
    shiftzoo.benchmark(directory, **options)
    truncated_path = directory / "a/green/1.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    shiftzoo.benchmark(directory, **options)
    assert set(pipelines[-1].data.row_ids) == set(pipelines[0].data.row_ids) - {1}
    assert len(pipelines[-1].data.inputs) == 72
