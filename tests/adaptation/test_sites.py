"""A site's identity: its labels, units, options and reference statistics, over several rounds of `adapt`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import (
    STORED_DIRECTORY,
    FeatureDataset,
    get_cli_error,
    make_shifted_features,
    make_textured_image,
    normalize_whitespace,
    run_cli,
    save_image,
    write_images,
)
from PIL import Image, ImageEnhance, ImageFilter
from sklearn.metrics import balanced_accuracy_score

import shiftzoo

WIDTH = 48
CLASS_MEANS = 0.35 * np.random.default_rng(0).normal(size=(3, WIDTH)) + 1
TRAINING_SITE_SEEDS = (101, 102, 103)
SKEWED_PRIORS = [0.9, 0.05, 0.05]


def draw_site(site_seed, row_count=400, class_priors=None, noise_std=1.0, row_seed=0):
    """Draw features and labels. `site_seed` sets the shift of `CLASS_MEANS`, and `row_seed` the sample."""
    site_rng = np.random.default_rng(site_seed)
    site_shift = site_rng.normal(size=WIDTH)
    class_shifts = 0.2 * site_rng.normal(size=CLASS_MEANS.shape)
    means = CLASS_MEANS + site_shift + class_shifts
    rng = np.random.default_rng([site_seed, row_seed])
    labels = rng.choice(len(means), row_count, p=class_priors)
    features = means[labels] + noise_std * rng.normal(size=(row_count, WIDTH))
    return features.astype(np.float32), labels


def draw_patients(seed, patient_count=30, rows_per_patient=30):
    """Draw features, labels and patient ids. A patient's rows share a class, and form a tight cluster."""
    centers, labels = draw_site(1, patient_count, noise_std=2.2, row_seed=seed)
    patient_ids = np.repeat(np.arange(patient_count), rows_per_patient)
    noise = 0.5 * np.random.default_rng(seed).normal(size=(len(patient_ids), WIDTH))
    return (centers[patient_ids] + noise).astype(np.float32), labels[patient_ids], patient_ids


def fit_on_training_sites(**fit_options):
    sites = [draw_site(site_seed, row_count=200) for site_seed in TRAINING_SITE_SEEDS]
    features = np.concatenate([site_features for site_features, _ in sites])
    labels = np.concatenate([site_labels for _, site_labels in sites])
    return shiftzoo.fit(features, labels=labels, domains=np.repeat(list("abc"), 200), **fit_options)


@pytest.fixture(scope="module")
def base_predictor():
    return fit_on_training_sites()


def write_site(directory, features, labels):
    return FeatureDataset({"features": features}, labels, ["site"] * len(features)).write_directory(directory)


def select_labels(labels, indices):
    return {index: labels[index] for index in indices}


def pick_labels(predictor, features, labels, count):
    return select_labels(labels, predictor.pick(features, count, seed=0).id.astype(int))


def measure_accuracy(predictor, features, labels):
    return (predictor.predict(features).label == labels).mean()


def test_interval_covers_new_patients_after_two_rounds_with_units(base_predictor):
    is_covered = []
    estimation_errors = []
    for seed in range(30):
        features, labels, patient_ids = draw_patients(seed)
        adapted = base_predictor
        for _ in range(2):
            indices = adapted.pick(features, 25, seed=seed).id.astype(int)
            table = pd.DataFrame({"id": indices, "label": labels[indices], "unit": patient_ids[indices]})
            adapted = adapted.adapt(features, table)
        test_features, test_labels, _ = draw_patients(100 + seed)
        accuracy = measure_accuracy(adapted, test_features, test_labels)
        lower, upper = adapted.verdict.interval
        is_covered.append(lower <= accuracy <= upper)
        estimation_errors.append(adapted.verdict.accuracy - accuracy)
        assert adapted.verdict.labels == adapted.verdict.after.rows == 50
    assert np.mean(is_covered) >= 0.85
    assert np.mean(estimation_errors) < 0.1


def test_evaluate_excludes_units_of_stored_labels(base_predictor, tmp_path):
    features, labels, patient_ids = draw_patients(0)
    site_directory = write_site(tmp_path / "site", features, labels)
    table = pd.read_csv(site_directory / "samples.csv")
    table["unit"] = [f"{patient_id:03}" for patient_id in patient_ids]
    table.to_csv(site_directory / "samples.csv", index=False)
    labels_path = tmp_path / "labels.csv"
    table[:300:30].assign(unit=range(10)).to_csv(labels_path, index=False)  # a spreadsheet saves 007 as 7
    run_directory = base_predictor.save(tmp_path / "run")
    adapted_directory = tmp_path / "adapted"
    run_cli("adapt", run_directory, site_directory, "--labels", labels_path, "--out", adapted_directory)
    assert json.loads(run_cli("evaluate", adapted_directory, site_directory, "--json").stdout)["rows"] == 600

    is_kept = np.arange(900) % 30 > 0  # excludes every labelled row
    adapted = shiftzoo.load(adapted_directory)
    scores = adapted.evaluate(features[is_kept], labels=labels[is_kept], units=patient_ids[is_kept])
    assert scores.rows == 20 * 29


def test_evaluate_excludes_training_units_of_same_domain():
    features, labels, patient_ids = draw_patients(0)
    domains = np.where(patient_ids < 15, "a", "b")
    is_train = (np.arange(900) % 2 == 0) & (patient_ids % 15 < 10)
    predictor = shiftzoo.fit(
        features[is_train], labels=labels[is_train], domains=domains[is_train], units=patient_ids[is_train]
    )
    options = {"labels": labels[1::2], "units": patient_ids[1::2]}
    assert predictor.evaluate(features[1::2], domains=domains[1::2], **options).rows == 150
    assert predictor.evaluate(features[1::2], domains=["c"] * 450, **options).rows > 400


@pytest.mark.parametrize("unit_source", ["labels table", "input tables"])
def test_unit_column_is_read_from_labels_or_inputs(unit_source, run, tmp_path, rng):
    paths = [save_image(make_textured_image(rng), tmp_path / f"{index}.png") for index in range(24)]
    table = pd.DataFrame({"path": list(map(str, paths)), "patient": np.arange(24) // 4, "label": ["red", "green"] * 12})
    if unit_source == "labels table":
        inputs = paths
        labels = table
    else:
        inputs = [tmp_path / "0.csv", tmp_path / "1.csv"]
        table[["path", "patient"]][:10].to_csv(inputs[0], index=False)
        table[["path", "patient"]][10:].to_csv(inputs[1], index=False)
        labels = table[["path", "label"]]
    predictor = shiftzoo.load(run)
    stored = predictor.adapt(inputs, labels, columns={"unit": "patient"}, tune="off").run.site.labels
    assert [record.unit for record in stored.records] == table.patient.astype(str).tolist()
    with pytest.raises(shiftzoo.ShiftzooError, match="'subject'"):
        predictor.adapt(inputs, labels, columns={"unit": "subject"})


def test_evaluate_excludes_labelled_units_from_directory_without_units(run, tmp_path):
    site_directory = write_images(tmp_path, ["site"], seed=5) / "site"
    paths = sorted(site_directory.glob("*/*"))
    labels = {str(path): path.parent.name for path in (paths[0], paths[-1])}
    shiftzoo.load(run).adapt(paths, labels, units=np.arange(24) // 4, out=tmp_path / "adapted")
    assert shiftzoo.load(tmp_path / "adapted").evaluate(site_directory).rows == 16


@pytest.mark.parametrize("order", ["least confident", "most confident", "farthest"])
def test_biased_sample_gives_no_accuracy_or_threshold_until_random_sample_follows(order, base_predictor):
    features, labels = draw_site(1, row_count=1000)
    confidence = base_predictor.predict(features).confidence.to_numpy()
    indices_by_order = {
        "least confident": confidence.argsort(),
        "most confident": (-confidence).argsort(),
        "farthest": base_predictor.check(features).table.id.astype(int),
    }
    biased = base_predictor.adapt(features, select_labels(labels, indices_by_order[order][:60]), target_accuracy=0.7)
    assert not biased.verdict.is_fair
    assert biased.verdict.accuracy is None
    assert biased.verdict.interval == (0, 1)
    assert biased.verdict.abstention.threshold is None
    assert "at this site (" not in biased.summary()
    assert not biased.predict(features).accepted.any()

    second = biased.adapt(features, pick_labels(biased, features, labels, count=80))
    assert second.verdict.labels == 140
    assert 80 <= second.verdict.after.rows < 95
    test_features, test_labels = draw_site(1, row_count=2000, row_seed=1)
    lower, upper = second.verdict.interval
    assert lower < measure_accuracy(second, test_features, test_labels) < upper
    assert second.verdict.abstention.outcome == "reached"


def test_round_of_low_confidence_rows_keeps_scored_rows_and_site_statistics(base_predictor):
    features, labels = draw_site(1, row_count=1000)
    first = base_predictor.adapt(features, pick_labels(base_predictor, features, labels, count=80), target_accuracy=0.7)
    least_confident = first.predict(features).confidence.to_numpy().argsort()[:15]
    stored_features = first.run.site.labels.features.numpy()
    indices = [index for index in least_confident if not (features[index] == stored_features).all(1).any()]
    second = first.adapt(features[indices], labels[indices])
    assert second.verdict.labels == 80 + len(indices)
    assert second.verdict.after.rows == 80
    assert second.verdict.rows == 1000
    assert second.predict(features).accepted.mean() > 0.5
    assert "Nothing stands out" in second.check(features).next_step


def test_biased_labels_are_scored_when_resubmitted_in_random_sample(base_predictor):
    features, labels = draw_site(1, row_count=120)
    first = base_predictor.adapt(features, dict.fromkeys(np.flatnonzero(labels == 0), 0))
    assert not first.verdict.is_fair
    assert first.adapt(features, labels).verdict.after.rows == 120


def test_low_error_count_does_not_cause_overconfidence(base_predictor):
    features, labels = draw_site(1, row_count=2000, noise_std=0.9)
    adapted = base_predictor.adapt(features, pick_labels(base_predictor, features, labels, count=100))
    is_correct = (adapted.predict(features).label == labels).to_numpy()
    adapted_on_correct_rows = base_predictor.adapt(features, select_labels(labels, np.flatnonzero(is_correct)[:100]))
    assert adapted_on_correct_rows.verdict.after.accuracy > 0.95
    for predictor in (adapted, adapted_on_correct_rows):
        accuracy = measure_accuracy(predictor, features, labels)
        assert predictor.predict(features).confidence.mean() < min(accuracy + 0.06, 0.98)


def test_other_site_requires_name_and_starts_from_base_run(base_predictor, tmp_path):
    features, labels = draw_site(1)
    picked_labels = pick_labels(base_predictor, features, labels, count=60)
    first = base_predictor.adapt(features, picked_labels, site="Oslo", target_accuracy=0.8, out=tmp_path / "oslo")
    other_features, other_labels = draw_site(2)
    other_directory = write_site(tmp_path / "other", other_features, other_labels)
    error = get_cli_error("adapt", tmp_path / "oslo", other_directory, "--out", tmp_path / "adapted")
    assert "adapted to the site 'Oslo'" in error

    new_labels = dict(enumerate(other_labels[:25]))
    second = first.adapt(other_features, new_labels, site="Lima")
    assert second.verdict == base_predictor.adapt(other_features, new_labels, site="Lima").verdict
    assert second.verdict.labels == 25
    assert second.verdict.abstention is None
    assert first.adapt(other_features, new_labels, site="oslo").verdict.labels == 85

    later_features, later_labels = draw_site(1, row_count=100, class_priors=[0.8, 0.1, 0.1], row_seed=1)
    later = first.adapt(later_features, dict(enumerate(later_labels[:25])))
    assert later.verdict.site == "Oslo"
    assert later.verdict.labels == 85


def test_options_carry_over_and_before_scores_previous_round(base_predictor, tmp_path):
    features, labels = draw_site(3, class_priors=[0.5, 0.5, 0])
    options = {"classes": [0, 1], "target_accuracy": 0.8, "class_priors": {0: 0.5, 1: 0.5}}
    first_labels = pick_labels(base_predictor, features, labels, count=50)
    base_predictor.adapt(features, first_labels, **options, out=tmp_path / "first")
    first = shiftzoo.load(tmp_path / "first")
    second_labels = pick_labels(first, features, labels, count=50)
    second = first.adapt(features, second_labels, out=tmp_path / "first")
    assert second.run.site.options == first.run.site.options
    assert second.classes == [0, 1]
    assert second.predict(features).accepted.mean() > 0.5
    accuracy_on_new_rows = measure_accuracy(first, features[list(second_labels)], list(second_labels.values()))
    expected_accuracy = (first.verdict.accuracy + accuracy_on_new_rows) / 2
    assert second.verdict.before.accuracy == pytest.approx(expected_accuracy, abs=0.03)
    assert second.verdict.before.accuracy > measure_accuracy(base_predictor, features, labels) + 0.03


def test_adapt_optimizes_balanced_metric_of_fit(base_predictor, tmp_path):
    balanced_base = fit_on_training_sites(metric="balanced", out=tmp_path / "run")
    (tmp_path / "run/results.json").unlink()
    site_options = {"row_count": 2000, "class_priors": SKEWED_PRIORS, "noise_std": 1.5}
    features, labels = draw_site(1, **site_options)
    test_features, test_labels = draw_site(1, **site_options, row_seed=1)
    new_labels = dict(enumerate(labels[:150]))
    accuracy_adapted = base_predictor.adapt(features, new_labels)
    balanced_adapted = shiftzoo.load(tmp_path / "run").adapt(features, new_labels)

    def measure_balanced_accuracy(predictor):
        return balanced_accuracy_score(test_labels, predictor.predict(test_features).label)

    score = measure_balanced_accuracy(balanced_adapted)
    assert score > measure_balanced_accuracy(accuracy_adapted) + 0.05
    assert score > measure_balanced_accuracy(balanced_base) - 0.02
    assert "aimed at balanced accuracy" in balanced_adapted.summary()


def test_check_compares_with_adapted_site(base_predictor, tmp_path):
    features, labels = draw_site(1, class_priors=SKEWED_PRIORS)
    picked_labels = pick_labels(base_predictor, features, labels, count=50)
    run_directory = tmp_path / "run"
    adapted = base_predictor.adapt(features, picked_labels, site="Oslo", out=run_directory)
    unshifted_features, _ = draw_site(1, row_count=200, class_priors=SKEWED_PRIORS, row_seed=1)
    assert "Expect trouble" in base_predictor.check(unshifted_features).next_step
    assert "Nothing stands out" in adapted.check(unshifted_features).next_step

    uniform_features, uniform_labels = draw_site(1, row_count=200, row_seed=1)
    uniform_directory = write_site(tmp_path / "uniform", uniform_features, uniform_labels)
    assert "other shares than when it was adapted" in normalize_whitespace(
        run_cli("check", run_directory, uniform_directory).stdout
    )
    assert json.loads(run_cli("check", run_directory, uniform_directory, "--json").stdout)["site"] == "Oslo"

    training_site_features, _ = draw_site(TRAINING_SITE_SEEDS[0], row_count=200, class_priors=SKEWED_PRIORS, row_seed=1)
    assert base_predictor.check(training_site_features).unfamiliar < 0.05
    assert "many rows are unfamiliar" in adapted.check(training_site_features).next_step


def test_corrupted_images_are_not_accepted(run, tmp_path):
    site_directory = write_images(tmp_path, ["site"], images_per_class=40, seed=3) / "site"
    shiftzoo.load(run).adapt(site_directory, labels=site_directory, target_accuracy=0.9).save(tmp_path / "adapted")
    adapted = shiftzoo.load(tmp_path / "adapted")
    write_images(tmp_path, ["later"], images_per_class=20, seed=4)
    images = [Image.open(path) for path in tmp_path.glob("later/*/*.png")]
    assert adapted.predict(images).accepted.mean() > 0.8
    corruptions = [
        lambda image: image.filter(ImageFilter.BoxBlur(2)),
        lambda image: ImageEnhance.Contrast(image).enhance(0.5),
        lambda image: Image.blend(image, Image.new("RGB", image.size, "lightgray"), 0.4),
        lambda image: Image.new("RGB", image.size, "gray"),
    ]
    for corrupt in corruptions:
        assert adapted.predict(list(map(corrupt, images))).accepted.mean() < 0.15


def test_labels_without_leading_zeros_match_classes():
    data = make_shifted_features(class_count=3)
    _, class_indices = np.unique(data.labels, return_inverse=True)
    labels = np.array(["01", "02", "03"])[class_indices]
    features = data.features["strong"]
    is_site = data.domains == "c"
    predictor = shiftzoo.fit(features[~is_site], labels=labels[~is_site], domains=data.domains[~is_site])
    integer_labels = labels[is_site].astype(int)
    adapted = predictor.adapt(features[is_site], dict(enumerate(integer_labels[:30])))
    assert adapted.classes == ["01", "02", "03"]
    assert adapted.verdict.accuracy > 0.9
    assert predictor.evaluate(features[is_site], labels=integer_labels).accuracy > 0.9


def test_error_lists_every_unknown_label(tmp_path):
    data = make_shifted_features(class_count=3)
    features = data.features["strong"]
    predictor = shiftzoo.fit(features, labels=np.where(data.labels == "k0", "dog", "eosinophil"))
    labels = ["EOS", "dogs", "dogs", "dogs", "#REF!", "TBD", "dog"]
    pd.DataFrame({"id": range(7), "label": labels}).to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(shiftzoo.ShiftzooError) as error:
        predictor.adapt(features, tmp_path / "labels.csv")
    for phrase in ("'EOS' (labels.csv line 2), close to 'eosinophil'", "line 5), close to 'dog'", "'#REF!'", "'TBD'"):
        assert phrase in str(error.value)
    adapted = predictor.adapt(features, {0: "dog", 1: "cat"}, classes="dog,cat,eosinophil")
    assert adapted.verdict.new_classes == ["cat"]


def test_labels_may_be_class_directories_or_file_names(run, tmp_path):
    site_directory = write_images(tmp_path / "new", ["oslo"], seed=5)
    for path in list(site_directory.rglob("*.png")):
        path.rename(path.with_name(f"{path.parent.name}-{path.name}"))
    paths = sorted(site_directory.rglob("*.png"))
    predictor = shiftzoo.load(run)
    expected = predictor.adapt(site_directory, {str(path): path.parent.name for path in paths}).verdict
    copied_directory = shutil.copytree(site_directory / "oslo", tmp_path / "sorted")
    labels_by_name = {path.name: path.parent.name for path in paths}
    labels_by_stem = {path.stem: path.parent.name for path in paths}
    for labels in (site_directory, site_directory / "oslo", copied_directory, labels_by_name, labels_by_stem):
        assert predictor.adapt(site_directory, labels).verdict == expected
    result = run_cli("adapt", run, site_directory, "--labels", site_directory, "--out", tmp_path / "adapted")
    assert "24 labels" in normalize_whitespace(result.stdout)
    assert predictor.adapt(paths[:4], copied_directory).verdict.labels == 24

    shutil.copy(paths[0], site_directory / "oslo/red")
    with pytest.raises(shiftzoo.ShiftzooError, match="2 inputs have that id"):
        predictor.adapt(site_directory, labels_by_name)


def test_results_keep_index_of_filtered_frame(base_predictor):
    features, labels = draw_site(1)
    frame = pd.DataFrame(features)[labels != 1]
    assert base_predictor.predict(frame).label.equals(base_predictor.predict(features).label[frame.index])
    assert sorted(base_predictor.check(frame).table.index) == list(frame.index)
    picked = base_predictor.pick(frame, 30)
    assert list(frame.index[picked.id.astype(int)]) == list(picked.index)
    from_series = base_predictor.adapt(frame, pd.Series(labels)[picked.index])
    from_table = base_predictor.adapt(frame, picked.assign(label=pd.Series(labels)))
    assert from_series.verdict == from_table.verdict


def test_output_never_overwrites_other_run_kind_or_stored_labels(base_predictor, tmp_path):
    features, labels = draw_site(1)
    site_directory = write_site(tmp_path / "site", features, labels)
    run_directory = base_predictor.save(tmp_path / "run")
    adapted_directory = base_predictor.adapt(features, select_labels(labels, range(30))).save(tmp_path / "adapted")
    assert "is an adapted run" in get_cli_error("fit", site_directory, "--one-domain", "--out", adapted_directory)
    assert "is a run" in get_cli_error("adapt", run_directory, site_directory, "--out", run_directory)
    assert "holds 30 labels" in get_cli_error("adapt", run_directory, site_directory, "--out", adapted_directory)
    with pytest.raises(shiftzoo.ShiftzooError, match="holds 10 labels"):
        base_predictor.adapt(features, select_labels(labels, range(10, 90)), out=adapted_directory)
    assert shiftzoo.load(adapted_directory).verdict.labels == 30
    base_predictor.adapt(features, select_labels(labels, range(40)), out=adapted_directory)
    assert shiftzoo.load(adapted_directory).verdict.labels == 40


def test_format_2_site_keeps_labels_and_target_accuracy():
    evaluation = shiftzoo.load(STORED_DIRECTORY / "2/adapted").adapt(STORED_DIRECTORY / "2/features").verdict
    assert evaluation.labels == 4
    assert evaluation.abstention.target == 0.5
