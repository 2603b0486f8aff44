"""A tiny random transformer cannot tell the direction of stripes, and a tiny convolutional network soon learns to."""

import functools
import json
import shlex
import shutil
import time
from dataclasses import replace
from html import unescape

import numpy as np
import onnx
import pytest
import torch
from helpers import (
    get_cli_error,
    intercept_steps,
    make_color_image,
    make_shifted_features,
    make_striped_image,
    normalize_whitespace,
    run_cli,
    save_image,
    write_striped_images,
)
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import shiftzoo
from shiftzoo.data.folds import build_leave_one_group_out_folds, prepare_training_set
from shiftzoo.encoders.encoder import open_session
from shiftzoo.encoders.pool import EncoderPool
from shiftzoo.finetune import supervised
from shiftzoo.finetune.config import CandidateModel
from shiftzoo.finetune.loop import OptimizerConfig
from shiftzoo.finetune.network import TrainableEncoder
from shiftzoo.pipeline import finetuning
from shiftzoo.readers import read_dataset
from shiftzoo.runtime.errors import ShiftzooError

STEPS = 25


@pytest.fixture(scope="module")
def stripe_images(tmp_path_factory):
    return write_striped_images(tmp_path_factory.mktemp("stripe_images"))


@pytest.fixture(scope="module")
def options(models):
    return {"zoo": models["vit"], "test_domain": "c", "tune_plan": f"{models['conv']},32,{STEPS}"}


@pytest.fixture(scope="module")
def tuned(stripe_images, options, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned") / "run"
    shiftzoo.fit(stripe_images, **options, out=out)
    return out


def get_checksum(predictor):
    return predictor.models["conv (tuned)"].tuned


@given(st.integers(1, 9), st.integers(0, 99))
def test_merged_folds_score_each_row_once_and_train_on_none_of_its_unit(domain_count, seed):
    rng = np.random.default_rng(seed)
    row_ids = np.arange(180)
    domains = row_ids % domain_count
    units = domains * 100 + rng.integers(12, size=180)
    data = prepare_training_set(read_dataset(rng.normal(size=(180, 2)), row_ids // 90, domains, units), seed)
    sample = data.sample(100)
    folds = finetuning.merge_folds(data, sample, build_leave_one_group_out_folds(data))
    assert len(folds) == (2 if domain_count == 2 else 3)
    assert sorted(np.concatenate([fold.validation_row_ids for fold in folds])) == list(sample.row_ids)
    for fold in folds:
        assert not set(units[fold.train_row_ids]) & set(units[fold.validation_row_ids])
        assert domain_count == 1 or not set(domains[fold.train_row_ids]) & set(domains[fold.validation_row_ids])


def test_member_without_a_weight_is_neither_run_nor_exported(tuned, stripe_images, tmp_path, cache, monkeypatch):
    predictor = shiftzoo.load(tuned)
    assert [member.weight > 0 for member in predictor.run.classifier.members] == [False, True]
    graph = onnx.load(predictor.export(tmp_path / "model.onnx"))
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert list(metadata["licences"]) == ["conv (tuned)"]
    assert len(metadata["preprocessing"]) == 1

    expected = predictor.predict(stripe_images / "c", probabilities=True).filter(like="p_")
    model_names = set()
    run_jobs = EncoderPool.run_jobs

    def record_models(pool, models, *arguments):
        model_names.update(model.weights.spec.name for model in models)
        return run_jobs(pool, models, *arguments)

    monkeypatch.setattr(EncoderPool, "run_jobs", record_models)
    np.testing.assert_allclose(shiftzoo.load(tuned).predict_proba(stripe_images / "c"), expected, atol=1e-6)
    assert model_names == {"conv (tuned)"}


def test_tuning_wins_where_frozen_features_fail_and_says_so(tuned, stripe_images):
    predictor = shiftzoo.load(tuned)
    results = predictor.results
    scores = predictor.evaluate(stripe_images / "c", one_domain=True)
    assert results.tuning.frozen_test < 0.75 < 0.9 < results.test.scores.accuracy == scores.accuracy
    assert results.test.scores.calibration_error == pytest.approx(scores.calibration_error, abs=0.02)
    assert results.tuning.frozen < 0.75 < results.expected
    assert results.tuning.steps == [STEPS] * 3
    assert not results.tuning.families["turning"]
    assert all(fact in predictor.summary() for fact in ("conv was fine-tuned at 32", "hiding the class"))
    (file,) = tuned.glob("tuned-*.safetensors")
    assert "network.conv1.0.weight" in load_file(file)


def test_held_out_domain_has_no_part_in_the_tuned_network(tuned, stripe_images, options, tmp_path, cache, rng):
    other = shutil.copytree(stripe_images, tmp_path / "other")
    shutil.rmtree(other / "c")
    for index in range(9):  # and it now comes first, which moves every row id
        save_image(make_color_image(index, rng, (90, 30)), other / "0" / ("flat", "unseen")[index % 2] / f"{index}.png")
    before = shiftzoo.load(tuned)
    after = shiftzoo.fit(other, **options | {"test_domain": "0"})
    assert get_checksum(after) == get_checksum(before)
    assert (after.results.expected, after.run.adaptation_validation) == (
        before.results.expected,
        before.run.adaptation_validation,
    )
    np.testing.assert_allclose(
        after.predict_proba(stripe_images / "c"), before.predict_proba(stripe_images / "c"), atol=1e-4
    )


def test_no_network_is_scored_on_units_that_it_learned(stripe_images, options, monkeypatch):
    units_by_network = {}
    folds = []
    merge_folds = finetuning.merge_folds

    def record_folds(*arguments):
        folds.extend(merge_folds(*arguments))
        return folds

    def record_units(network, batch):
        units_by_network.setdefault(network, set()).update(batch.row_ids // 2)

    intercept_steps(monkeypatch, supervised, record_units)
    monkeypatch.setattr(finetuning, "merge_folds", record_folds)
    paths = sorted(stripe_images.glob("a/*/*"))
    arguments = {"labels": [path.parent.name for path in paths], "units": np.arange(len(paths)) // 2}
    shiftzoo.fit(paths, **arguments, **options | {"test_domain": None, "tune": "on"})
    assert len(folds) == 3
    for fold, units in zip(folds, list(units_by_network.values())[:3], strict=True):
        assert units == set(arguments["units"]) - set(fold.validation_row_ids // 2)


def test_interrupted_fit_leaves_the_frozen_run_and_resumes_exactly(
    tuned, stripe_images, options, tmp_path, cache, monkeypatch
):
    steps = []

    def count_and_interrupt(network, batch):
        steps.append(batch.step)
        if len(steps) == STEPS + 10:
            raise KeyboardInterrupt

    intercept_steps(monkeypatch, supervised, count_and_interrupt)
    always_saving = functools.partial(
        supervised.FineTuningProcedure, checkpoint_seconds=0, max_checkpoint_overhead=np.inf
    )
    monkeypatch.setattr(finetuning, "FineTuningProcedure", always_saving)
    with pytest.raises(KeyboardInterrupt):
        shiftzoo.fit(stripe_images, **options, out=tmp_path / "run")
    frozen = shiftzoo.load(tmp_path / "run")
    assert len(frozen.predict(stripe_images / "c")) == 32
    assert "Run the same command to resume" in frozen.summary()
    monkeypatch.setattr(finetuning, "FineTuningProcedure", supervised.FineTuningProcedure)
    for _ in range(2):  # the second call finds everything done
        assert get_checksum(shiftzoo.fit(stripe_images, **options, out=tmp_path / "run")) == get_checksum(
            shiftzoo.load(tuned)
        )
        assert len(steps) == 3 * STEPS + 1


def test_interrupted_fit_leaves_an_earlier_tuned_run_whole(tuned, stripe_images, options, tmp_path, cache, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    intercept_steps(monkeypatch, supervised, interrupt)
    earlier = shutil.copytree(tuned, tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        shiftzoo.fit(stripe_images, **options, out=earlier)
    assert get_checksum(shiftzoo.load(earlier)) == get_checksum(shiftzoo.load(tuned))


def test_last_network_that_is_broken_is_rejected(tuned, stripe_images, options, monkeypatch):
    train_final_network = finetuning.CrossValidatedFineTuning.train_final_network

    def train_broken_network(*arguments):
        network = train_final_network(*arguments)
        return replace(network, head=(-network.head[0], -network.head[1]))

    monkeypatch.setattr(finetuning.CrossValidatedFineTuning, "train_final_network", train_broken_network)
    predictor = shiftzoo.fit(stripe_images, **options)
    assert list(predictor.models) == ["vit"]
    assert "The final network" in predictor.summary()


def test_preparation_obeys_the_time_limit(stripe_images, models, cache, monkeypatch):
    now = [0.0]
    extract = TrainableEncoder.extract_features

    def extract_slowly(encoder, row_ids, *arguments):
        now[0] += 0.05 * len(row_ids)
        return extract(encoder, row_ids, *arguments)

    monkeypatch.setattr(TrainableEncoder, "extract_features", extract_slowly)
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    assert "preparing and scoring alone take" in shiftzoo.fit(stripe_images, zoo=models["vit"], minutes=0.25).summary()
    assert now[0] < 15


def test_the_clock_bounds_the_steps_and_the_reports_command_repeats_them(
    stripe_images, models, tmp_path, cache, monkeypatch
):
    now = [0.0]
    intercept_steps(monkeypatch, supervised, lambda *_: now.append(now.pop() + 1))
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(finetuning, "list_candidate_models", lambda *_: [CandidateModel(models["conv"], 32, 0)])
    run_cli(
        "fit", stripe_images, "--zoo", models["vit"], "--test-domain", "c", "--minutes", 1.5, "--out", tmp_path / "run"
    )
    first = shiftzoo.load(tmp_path / "run")
    assert 85 <= sum(first.results.tuning.steps) <= 90

    monkeypatch.chdir(tmp_path)
    command = unescape((tmp_path / "run/report.html").read_text()).split("<pre>shiftzoo ")[1].split("</pre>")[0]
    run_cli(*shlex.split(command))
    assert get_checksum(shiftzoo.load("again")) == get_checksum(first)


@pytest.mark.parametrize("step_count", [STEPS, 0], ids=["network replaces the head", "network is not kept"])
def test_frozen_features_of_every_row_are_extracted_only_if_the_head_is_kept(
    step_count, models, cache, rng, monkeypatch
):
    monkeypatch.setattr("shiftzoo.ranking.early_stopping._PROVISIONAL_SUBSET_SIZE", 96)
    monkeypatch.setattr("shiftzoo.ranking.early_stopping.are_domains_indistinguishable", lambda *_: False)
    train_folds = finetuning.CrossValidatedFineTuning.train_folds

    def train_uninformative_folds(trainer):
        return [replace(result, features=torch.zeros_like(result.features)) for result in train_folds(trainer)]

    if not step_count:
        monkeypatch.setattr(finetuning.CrossValidatedFineTuning, "train_folds", train_uninformative_folds)
    labels = np.arange(800) % 2
    images = [make_striped_image(label, rng) for label in labels]
    options = {"zoo": models["vit"], "tune_plan": f"{models['conv']},32,{step_count}"}
    predictor = shiftzoo.fit(images, labels=labels, domains=np.arange(800) // 400, **options)
    results = predictor.results
    if step_count:
        assert (results.tuning.share, results.stopped_at < 800) == (1, True)
        assert "replaces the frozen head" in predictor.summary()
    else:
        assert (results.tuning.share, results.stopped_at) == (0, None)


def test_more_minutes_than_the_default_allow_more_steps(stripe_images, models, monkeypatch):
    monkeypatch.setattr(finetuning, "_MIN_STEP_COUNT", 1)
    monkeypatch.setattr(finetuning, "_EPOCH_COUNT", 1)
    monkeypatch.setattr(finetuning, "list_candidate_models", lambda *_: [CandidateModel(models["conv"], 32, 0)])
    default, longer = (shiftzoo.fit(stripe_images, zoo=models["vit"], minutes=minutes) for minutes in (20, 60))
    assert longer.results.tuning.steps[0] == 3 * default.results.tuning.steps[0]


def test_where_frozen_is_enough_or_tuning_is_off_nothing_is_trained(images, stripe_images, zoo, models, monkeypatch):
    monkeypatch.setattr(supervised, "finetune_network", None)
    assert "already score 100%" in shiftzoo.fit(images, zoo=zoo).summary()
    assert "Tuning" not in shiftzoo.fit(stripe_images, zoo=models["vit"], tune="off").summary()


def test_network_that_does_not_help_is_not_kept(images, models):
    predictor = shiftzoo.fit(images, zoo=models["conv"], tune_plan="conv,32,2")
    assert (list(predictor.models), predictor.results.tuning.share) == (["conv"], 0)
    assert "the run stays frozen" in predictor.summary()


def test_failure_or_too_little_time_leaves_the_frozen_run(stripe_images, models, monkeypatch):
    assert "Raise `minutes=`" in shiftzoo.fit(stripe_images, zoo=models["vit"], minutes=1e-4).summary()
    monkeypatch.setattr(supervised, "OptimizerConfig", functools.partial(OptimizerConfig, head_learning_rate=np.inf))
    predictor = shiftzoo.fit(stripe_images, zoo=models["vit"])
    assert list(predictor.models) == ["vit"]
    assert "NaN or infinite" in predictor.summary()


def test_tuned_run_checks_adapts_and_exports(tuned, stripe_images, models, tmp_path, rng):
    site = write_striped_images(tmp_path / "site", "d", seed=1) / "d"
    labels = {str(path): {"flat": "upright", "upright": "flat"}[path.parent.name] for path in site.glob("*/*")}
    predictor = shiftzoo.load(tuned)
    assert predictor.check(site).unfamiliar < 0.2
    assert predictor.predict(predictor.embed(site)).label.equals(predictor.predict(site).label)
    frozen = shiftzoo.fit(stripe_images, zoo=models["vit"], test_domain="c", tune="off")
    np.testing.assert_allclose(*(model.check(site).table.distance for model in (predictor, frozen)), rtol=1e-3)
    assert predictor.adapt(site, labels, tune="off", out=tmp_path / "adapted").verdict.accuracy > 0.85

    run_cli("export", tmp_path / "adapted", "--out", tmp_path / "bundle")
    assert all(models["conv"].encode() not in path.read_bytes() for path in (tmp_path / "bundle").glob("*.*"))
    upright = make_striped_image(True, rng)
    expected = shiftzoo.load(tmp_path / "adapted").predict_proba([upright])[0]
    assert expected[0] > 0.5
    np.testing.assert_allclose(shiftzoo.load(tmp_path / "bundle").predict_proba([upright])[0], expected, atol=1e-4)
    session = open_session(shiftzoo.load(tmp_path / "bundle").export(tmp_path / "model.onnx"))
    np.testing.assert_allclose(session.run(["probabilities"], {"image": np.asarray(upright)})[0], expected, atol=0.02)


def test_int8_runs_the_tuned_weights(tuned, stripe_images):
    fast, exact = (shiftzoo.load(tuned, precision=precision) for precision in ("int8", "float32"))
    assert fast.predict(stripe_images / "c").label.equals(exact.predict(stripe_images / "c").label)
    assert not np.array_equal(*(predictor.embed(stripe_images / "c")[:, 24:] for predictor in (fast, exact)))


def test_tuned_run_refuses_other_features_and_damaged_weights(tuned, stripe_images, models, tmp_path):
    features = shiftzoo.extract(stripe_images, zoo=list(models.values()), out=tmp_path / "features")
    assert "--tune off" in get_cli_error("predict", tuned, features)
    (file,) = shutil.copytree(tuned, tmp_path / "run").glob("tuned-*")
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    assert "damaged" in get_cli_error("predict", tmp_path / "run", stripe_images)


def test_custom_module_is_tuned_as_a_copy(stripe_images, models, tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 16, 5, 2), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1)]
    torch_model = shiftzoo.TorchModel(torch.nn.Sequential(*layers), "mine", 32)
    before = layers[0].weight.clone()
    options = {
        "zoo": [models["vit"], torch_model],
        "tune_plan": "mine,24,20",
        "head": "mlp",
        "search": "quick",
    }
    predictor = shiftzoo.fit(stripe_images, **options, out=tmp_path / "run")
    assert torch.equal(layers[0].weight, before)
    loaded = shiftzoo.load(tmp_path / "run", modules=[torch_model])
    np.testing.assert_allclose(loaded.predict_proba(stripe_images), predictor.predict_proba(stripe_images), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"tune": "yes"}, "auto"),
        ({"minutes": 0}, "`minutes=0`"),
        ({"minutes": np.nan}, "`minutes=nan`"),
        ({"tune": "on"}, "needs images"),
        ({"tune_plan": "resnet18.a1_in1k,112"}, "MODEL,PIXELS,STEPS"),
        ({"tune": "off", "tune_plan": "resnet18.a1_in1k,112,5"}, "`tune='on'`"),
    ],
    ids=str,
)
def test_wrong_options_are_refused(options, expected_message):
    with pytest.raises(ShiftzooError, match=expected_message):
        shiftzoo.fit(**make_shifted_features().fit_kwargs, **options)


def test_every_compared_method_trains_the_network_in_a_benchmark(stripe_images, options, tmp_path):
    names = "erm,irm,groupdro,mixup,mmd,coral,sagnet,arm,vrex,rsc,swad,auto"
    arguments = {"methods": names, "trials": 1, "search": "none", "selection": "training-domain"}
    result = shiftzoo.benchmark(stripe_images, **options | arguments, tune="on", out=tmp_path / "out")
    table = result.to_frame()
    assert list(table["head"]) == ["tuned"] * 11 + ["linear"]
    assert table.accuracy["auto"] < 0.75 < table.accuracy.drop("auto").min()
    assert f"at 32 pixels for {STEPS} steps" in json.loads((tmp_path / "out/results.json").read_text())["budget"]


def test_the_papers_modules_tune_the_main_model_under_its_selection_rule(images, zoo, monkeypatch):
    monkeypatch.setattr("shiftzoo.heads.search.Schedule.steps", 2)
    arguments = ["--methods", "both", "--tune", "on", "--trials", 1, "--search", "none", "--test-domain", "c"]
    assert "both tuned" in normalize_whitespace(run_cli("benchmark", images, "--zoo", zoo, *arguments).stdout)
