"""Training a network at the site. `fit` sees upright and flat stripes, and the site's are finer and fainter."""

import json
import shutil
import time
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    STORED_DIRECTORY,
    get_cli_error,
    intercept_steps,
    normalize_whitespace,
    run_cli,
    save_image,
    write_striped_images,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import gammaln

import shiftzoo
from shiftzoo.adaptation import cotraining, site_network
from shiftzoo.adaptation.cotraining import estimate_network_weight
from shiftzoo.adaptation.unsupervised import estimate_class_priors
from shiftzoo.encoders.encoder import open_session
from shiftzoo.runtime.errors import ModelError, ShiftzooError

# One worker runs these tests, so that they share the runs of the fixtures.
pytestmark = pytest.mark.xdist_group("cotraining")

CLASSES = ["flat", "upright"]
LABEL_COUNT = 24


def write_site(directory, image_count, seed, is_diagonal=False):
    """Write faint stripes behind strong, irrelevant ones, or else diagonal stripes. Return paths and labels."""
    rng = np.random.default_rng(seed)
    rows, columns = np.mgrid[:32, :32]
    paths = []
    labels = []
    for index in range(image_count):
        label = rng.integers(2)
        if is_diagonal:
            pattern = 50 * np.sin((rows + (1, -1)[label] * columns) * rng.uniform(0.35, 0.55) + rng.uniform(0, 7))
        else:
            pattern = 12 * np.sin((rows, columns)[label] * rng.uniform(1, 1.3) + rng.uniform(0, 7))
            pattern += 50 * np.sin((rows, columns)[rng.integers(2)] * rng.uniform(0.15, 0.3) + rng.uniform(0, 7))
        pixels = rng.uniform(70, 180, 3) + pattern[..., None] + rng.normal(0, 8, (32, 32, 3))
        paths.append(str(directory / f"{index}.png"))
        labels.append(CLASSES[label])
        save_image(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), directory / f"{index}.png")
    return SimpleNamespace(directory=directory, paths=paths, labels=labels)


def get_labels(site, start=0, stop=LABEL_COUNT):
    return dict(zip(site.paths[start:stop], site.labels[start:stop], strict=True))


def measure_accuracy(predictor, site):
    return (predictor.predict(site.paths).label == site.labels).mean()


def get_checksum(predictor):
    return predictor.models["conv (site)"].tuned


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("cotraining")


@pytest.fixture(scope="module")
def site(root):
    return write_site(root / "site", 72, seed=1)


@pytest.fixture(scope="module")
def test_site(root):
    return write_site(root / "test", 80, seed=2)


@pytest.fixture(scope="module")
def tuned(root, models):
    images = write_striped_images(root / "training")
    return shiftzoo.fit(images, zoo=models["vit"], tune_plan=f"{models['conv']},32,25", out=root / "tuned")


@pytest.fixture(scope="module")
def adapted(root, tuned, site):
    return tuned.adapt(site.paths, get_labels(site), tune="on", target_accuracy=0.8, out=root / "adapted")


@pytest.fixture
def short_schedule(monkeypatch):
    """Rounds of few steps, for tests that do not measure accuracy."""
    monkeypatch.setattr(site_network, "_MIN_STEPS_PER_ROUND", 2)
    monkeypatch.setattr(site_network, "_EPOCHS_PER_ROUND", 0)
    monkeypatch.setattr(site_network, "_MIN_STEP_COUNT", 1)
    monkeypatch.setattr(site_network, "_STANDARD_ERRORS", np.inf)


@given(st.lists(st.integers(0, 3), max_size=40))
def test_class_priors_equal_the_posterior_mean_of_the_dirichlet_mixture(labels):
    training_priors = np.array([0.1, 0.2, 0.3, 0.4])
    counts = np.bincount(np.array(labels, dtype=int), minlength=4)
    evidences = []
    means = []
    for concentration in (1, 10, 100, 1000):
        alpha = concentration * training_priors
        log_ratio = gammaln(concentration) - gammaln(concentration + len(labels))
        evidences.append(np.exp(log_ratio + (gammaln(alpha + counts) - gammaln(alpha)).sum()))
        means.append((alpha + counts) / (concentration + len(labels)))
    actual = estimate_class_priors(np.array(labels, dtype=int), training_priors)
    np.testing.assert_allclose(actual, np.average(means, axis=0, weights=evidences), rtol=1e-6)


def test_class_priors_follow_a_dominant_class_but_not_sparse_counts():
    assert estimate_class_priors(np.array([0] * 23 + [1, 2]), np.full(5, 0.2))[0] > 0.85
    sparse_priors = estimate_class_priors(np.arange(25), np.full(40, 1 / 40))
    assert sparse_priors.max() < 1.25 * sparse_priors.min()


@pytest.mark.parametrize("is_network_better", [False, True])
def test_labels_move_the_weight_to_the_better_view_against_the_prior(is_network_better):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(60) % 3
    good_logits = 4 * torch.eye(3)[labels] + 1.5 * torch.randn(60, 3, generator=generator)
    random_logits = 3 * torch.randn(60, 3, generator=generator)
    zoo_logits, network_logits = (random_logits, good_logits) if is_network_better else (good_logits, random_logits)
    prior_mean = 0.2 if is_network_better else 0.8
    weight = estimate_network_weight(
        lambda weight: zoo_logits.lerp(network_logits, weight), labels, prior_mean, "accuracy"
    )
    assert weight > 0.65 if is_network_better else weight < 0.35
    assert estimate_network_weight(None, labels[:0], prior_mean, "accuracy") == prior_mean


def test_network_beats_the_head_alone_and_the_verdict_says_so(tuned, adapted, site, test_site, root):
    head_only = tuned.adapt(site.paths, get_labels(site), tune="off")
    accuracy = measure_accuracy(adapted, test_site)
    assert accuracy > max(0.9, measure_accuracy(head_only, test_site) + 0.1)
    verdict = adapted.verdict
    assert verdict.interval[0] <= accuracy
    assert verdict.tuning.head_only == head_only.verdict.accuracy
    assert verdict.tuning.share > 0.5
    assert list(adapted.models) == ["vit", "conv (tuned)", "conv (site)"]
    assert list(head_only.models) == ["vit", "conv (tuned)"]
    assert "conv was trained on this site" in adapted.summary()
    assert "second teacher" in (root / "adapted/report.html").read_text()


def test_flags_hold_for_the_new_network(adapted, test_site, rng):
    predictions = adapted.predict(test_site.paths)
    assert predictions.unfamiliar.mean() < 0.2
    assert predictions.accepted.mean() > 0.5
    assert (predictions.label == test_site.labels)[predictions.accepted].mean() >= 0.8
    noise = [Image.fromarray(rng.integers(0, 255, (32, 32, 3), dtype=np.uint8)) for _ in range(10)]
    assert not adapted.predict(noise).accepted.any()


def test_run_reopens_evaluates_and_exports(adapted, site, test_site, root, models, tmp_path):
    loaded = shiftzoo.load(root / "adapted")
    expected = adapted.predict_proba(test_site.paths)
    assert loaded.verdict.tuning == adapted.verdict.tuning
    np.testing.assert_allclose(loaded.predict_proba(test_site.paths), expected, atol=1e-5)
    np.testing.assert_allclose(loaded.predict_proba(loaded.embed(test_site.paths)), expected, atol=1e-5)
    assert loaded.evaluate(site.paths, labels=site.labels).rows == len(site.paths) - LABEL_COUNT
    assert loaded.check(test_site.paths).unfamiliar < 0.2
    assert not set(loaded.pick(site.paths, 10).id) & set(get_labels(site))

    bundle = shiftzoo.load(loaded.export(tmp_path / "bundle"))
    assert all(models["conv"].encode() not in path.read_bytes() for path in (tmp_path / "bundle").glob("*.*"))
    np.testing.assert_allclose(bundle.predict_proba(test_site.paths), expected, atol=1e-4)
    assert get_checksum(bundle.adapt(site.paths, target_accuracy=0.8)) == get_checksum(adapted)
    session = open_session(bundle.export(tmp_path / "model.onnx"))
    (probabilities,) = session.run(["probabilities"], {"image": np.asarray(Image.open(test_site.paths[0]))})
    np.testing.assert_allclose(probabilities, expected[0], atol=0.02)


def test_no_fold_trains_on_or_depends_on_the_units_that_it_scores(tuned, site, short_schedule, monkeypatch):
    trainers = []
    results = []
    row_ids_by_network = defaultdict(set)
    train = cotraining.CoTrainer.train

    def record_training(trainer, *arguments):
        trainers.append(trainer)
        results.append(train(trainer, *arguments))
        return results[-1]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(cotraining.CoTrainer, "train", record_training)
    intercept_steps(monkeypatch, cotraining, lambda network, batch: row_ids_by_network[network].update(batch.row_ids))
    units = np.arange(len(site.paths)) % 36
    labels = get_labels(site)
    tuned.adapt(site.paths, labels, units=units, tune="on")
    unit_by_path = dict(zip(site.paths, units, strict=True))
    row_units = np.array([unit_by_path[str(item)] for item in trainers[0].task.encoder.image_cache.items])
    scored_units = [set(row_units[:LABEL_COUNT][~trainer.is_training[:LABEL_COUNT]]) for trainer in trainers[:3]]
    assert set.union(*scored_units) == set(units[:LABEL_COUNT])
    for held_out_units, row_ids in zip(scored_units, row_ids_by_network.values(), strict=False):
        assert not held_out_units & set(row_units[list(row_ids)])

    for path in labels:
        if unit_by_path[path] in scored_units[0]:
            labels[path] = CLASSES[labels[path] == "flat"]
    tuned.adapt(site.paths, labels, units=units, tune="on")
    assert torch.equal(results[0].views.mix(0.5), results[4].views.mix(0.5))
    assert not torch.equal(results[1].views.mix(0.5), results[5].views.mix(0.5))


def test_interrupted_call_leaves_the_head_only_run_and_resumes_exactly(
    tuned, site, short_schedule, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    options = {"labels": get_labels(site), "tune": "on"}
    monkeypatch.setenv("SHIFTZOO_CACHE", str(tmp_path / "first"))
    expected = tuned.adapt(site.paths, **options)
    steps = []

    def count_and_interrupt(network, batch):
        steps.append(batch.step)
        if len(steps) == 16:
            raise KeyboardInterrupt

    intercept_steps(monkeypatch, cotraining, count_and_interrupt)
    monkeypatch.setenv("SHIFTZOO_CACHE", str(tmp_path / "second"))
    with pytest.raises(KeyboardInterrupt):
        tuned.adapt(site.paths, **options, out=tmp_path / "run")
    head_only = shiftzoo.load(tmp_path / "run")
    assert "Run the same command to resume" in head_only.summary()
    assert head_only.verdict.accuracy == expected.verdict.tuning.head_only
    tuned.adapt(site.paths, **options, out=tmp_path / "run")
    assert get_checksum(shiftzoo.load(tmp_path / "run")) == get_checksum(expected)
    assert len(steps) == sum(expected.verdict.tuning.steps) + 2


def test_frozen_bundle_gets_a_network_from_its_own_files(root, tuned, site, models, short_schedule, tmp_path):
    model_directory = shutil.copytree(models["conv"], tmp_path / "models/conv")
    shiftzoo.fit(root / "training", zoo=str(model_directory), tune="off").export(tmp_path / "bundle")
    shutil.rmtree(model_directory)
    arguments = ["--class-priors", "training", "--tune", "on", "--minutes", 5, "--json", "--out", tmp_path / "run"]
    verdict = json.loads(run_cli("adapt", tmp_path / "bundle", site.directory, *arguments).stdout)
    assert (verdict["tuning"]["model"], verdict["tuning"]["tuned"]) == ("conv", None)
    shutil.rmtree(tmp_path / "bundle")
    predictor = shiftzoo.load(tmp_path / "run")
    assert "no label of this site has checked" in predictor.summary()
    assert predictor.predict(site.paths).label.value_counts(normalize=True).min() > 0.25


@pytest.mark.parametrize("stored_run", ["1/bundle", "2/bundle", "2/tuned"])
def test_bundles_of_earlier_releases_get_a_network(stored_run, site, short_schedule, tmp_path):
    predictor = shiftzoo.load(STORED_DIRECTORY / stored_run)
    adapted = predictor.adapt(site.paths, class_priors="training", tune="on", out=tmp_path / "run")
    assert len(adapted.models) == len(predictor.models) + 1
    reloaded = shiftzoo.load(tmp_path / "run")
    np.testing.assert_allclose(reloaded.predict_proba(site.paths), adapted.predict_proba(site.paths), atol=1e-5)


def test_site_whose_labels_have_one_class_is_predicted_as_that_class(tuned, site, short_schedule):
    paths = [path for path, label in zip(site.paths, site.labels, strict=True) if label == "flat"]
    predictor = tuned.adapt(paths, dict.fromkeys(paths[:12], "flat"), tune="on")
    assert (predictor.predict(paths).label == "flat").mean() > 0.9


def test_unreadable_labelled_file_does_not_shift_the_other_labels(tuned, site, tmp_path, monkeypatch):
    requests = []

    def record_request(request):
        requests.append(request)
        raise site_network.NoNetworkError("worse")

    monkeypatch.setattr("shiftzoo.adaptation.adapt.train_site_network", record_request)
    broken_path = tmp_path / "broken.png"
    broken_path.write_bytes(b"not an image")
    labels = {str(broken_path): "flat"} | get_labels(site)
    tuned.adapt([broken_path, *site.paths], labels, tune="on")
    (request,) = requests
    assert [labels[str(item)] for item in request.rows.items[:LABEL_COUNT]] == request.labelled.stored.labels


def test_second_round_trains_again_and_never_drops_the_network_silently(adapted, site, test_site, short_schedule):
    second = adapted.adapt(site.paths, get_labels(site, LABEL_COUNT, LABEL_COUNT + 12))
    assert second.verdict.labels == LABEL_COUNT + 12
    assert get_checksum(second) != get_checksum(adapted)
    new_correct_count = (adapted.predict(site.paths).label == site.labels)[LABEL_COUNT : LABEL_COUNT + 12].sum()
    expected_before = (LABEL_COUNT * adapted.verdict.accuracy + new_correct_count) / (LABEL_COUNT + 12)
    assert second.verdict.before.accuracy == pytest.approx(expected_before)

    for inputs in (test_site.paths, adapted.embed(site.paths)):
        with pytest.raises(ShiftzooError, match=r"earlier labels among them.*`tune='off'`"):
            adapted.adapt(inputs, site="default")
    head_only = adapted.adapt(site.paths, tune="off")
    assert (list(head_only.models), head_only.verdict.labels) == (["vit", "conv (tuned)"], LABEL_COUNT)
    assert len(head_only.adapt(site.paths, tune="off").predict(site.paths)) == len(site.paths)
    assert list(adapted.adapt(test_site.paths, site="other").models) == ["vit", "conv (tuned)"]


def test_network_that_is_worse_than_the_head_alone_is_left_out(tuned, tmp_path, short_schedule, monkeypatch):
    train = cotraining.CoTrainer.train

    def train_useless_views(*arguments):
        result = train(*arguments)
        zeros = torch.zeros_like(result.views.zoo_logits)
        return replace(result, views=replace(result.views, zoo_logits=zeros, network_logits=zeros))

    monkeypatch.setattr(cotraining.CoTrainer, "train", train_useless_views)
    monkeypatch.setattr(site_network, "_STANDARD_ERRORS", 2)
    site = write_site(tmp_path, 72, seed=1, is_diagonal=True)
    predictor = tuned.adapt(site.paths, get_labels(site), tune="on")
    assert (predictor.verdict.not_tuned, predictor.verdict.tuning) == ("worse", None)
    assert measure_accuracy(predictor, site) > 0.9


def test_new_class_is_learned(tuned, site, short_schedule):
    labels = {path: label.replace("upright", "slanted") for path, label in get_labels(site).items()}
    predictor = tuned.adapt(site.paths, labels, classes=["flat", "slanted"], tune="on")
    assert predictor.classes == ["flat", "slanted"]
    assert np.isfinite(predictor.predict_proba(site.paths)).all()


def test_auto_says_why_it_trains_no_network(tuned, site, root, monkeypatch):
    monkeypatch.setattr(cotraining, "finetune_network", None)
    assert tuned.adapt(site.paths).verdict.not_tuned == "unknown class priors"
    assert tuned.adapt(site.paths, get_labels(site, stop=6)).verdict.not_tuned == "unknown class priors"
    assert tuned.adapt(site.paths[:15], get_labels(site, stop=15)).verdict.not_tuned == "too few rows"
    one_unit = ["patient"] * len(site.paths)
    assert tuned.adapt(site.paths, get_labels(site), units=one_unit).verdict.not_tuned == "too few units"
    assert "Raise `minutes=`" in tuned.adapt(site.paths, get_labels(site), minutes=1e-5).summary()
    assert not tuned.adapt(tuned.embed(site.paths), site.labels).verdict.not_tuned
    easy_paths = sorted(write_striped_images(root / "easy", "d", images_per_class=30, seed=3).glob("*/*/*"))
    assert tuned.adapt(easy_paths, [path.parent.name for path in easy_paths]).verdict.not_tuned == "accurate"


def test_failure_leaves_the_head_only_run(tuned, site, cache, monkeypatch):
    def fail(*_):
        raise ModelError("It gave NaN.")

    intercept_steps(monkeypatch, cotraining, fail)
    predictor = tuned.adapt(site.paths, get_labels(site))
    assert (predictor.verdict.not_tuned, list(predictor.models)) == ("failed", ["vit", "conv (tuned)"])


def test_minutes_bound_the_time(tuned, site, cache, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    intercept_steps(monkeypatch, cotraining, lambda *_: now.append(now.pop() + 1))
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    step_counts = tuned.adapt(site.paths, get_labels(site), minutes=3).verdict.tuning.steps
    assert 170 <= sum(step_counts) <= 181


def test_wrong_options_are_refused(tuned, site, root, tmp_path):
    with pytest.raises(ShiftzooError, match="`tune='on'` needs images"):
        tuned.adapt(tuned.embed(site.paths), tune="on")
    with pytest.raises(ShiftzooError, match="`minutes=0`"):
        tuned.adapt(site.paths, minutes=0)
    error = normalize_whitespace(
        get_cli_error("adapt", root / "tuned", site.directory, "--tune", "on", "--out", tmp_path)
    )
    assert "--class-priors" in error
    assert "--tune off" in error
