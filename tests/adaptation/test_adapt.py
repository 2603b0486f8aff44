"""`pick` and `adapt` through the public interfaces: accuracy, classes, class priors, bundles and invalid arguments."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from helpers import (
    STORED_DIRECTORY,
    FeatureDataset,
    get_cli_error,
    make_color_image,
    make_shifted_features,
    normalize_whitespace,
    run_cli,
    save_image,
    write_images,
)

import shiftzoo
from shiftzoo.encoders.pool import EncoderPool


@dataclass
class ShiftedSite:
    """A predictor, and a site at which each class has a different shift. The rows from 200 on are the test rows."""

    predictor: shiftzoo.Predictor
    features: np.ndarray
    labels: np.ndarray

    @property
    def train_features(self):
        return self.features[:200]

    def get_labels(self, start, stop):
        return dict(zip(range(start, stop), self.labels[start:stop], strict=True))

    def measure_accuracy(self, predictor):
        return (predictor.predict(self.features[200:]).label == self.labels[200:]).mean()

    def write_train_rows(self, directory):
        return FeatureDataset({"features": self.train_features}, self.labels[:200], ["site"] * 200).write_directory(
            directory
        )


def make_shifted_site(**fit_options):
    data = make_shifted_features(rows_per_domain=400, domains="abcd", class_count=4)
    features = data.features["strong"]
    is_site = data.domains == "d"
    _, class_indices = np.unique(data.labels, return_inverse=True)
    class_means = np.stack([features[class_indices == index].mean(0) for index in range(4)])
    noise = 0.6 * np.random.default_rng(0).normal(size=class_means.shape)
    class_shifts = (np.roll(class_means, 1, 0) - class_means) / 2 + noise
    features[is_site] += class_shifts[class_indices[is_site]]
    is_train = ~is_site & (np.arange(1600) % 3 == 0)
    predictor = shiftzoo.fit(
        features[is_train], labels=data.labels[is_train], domains=data.domains[is_train], **fit_options
    )
    return ShiftedSite(predictor, features[is_site], data.labels[is_site])


@pytest.fixture(scope="module")
def site():
    return make_shifted_site()


def test_cli_workflow_from_pick_to_accepted_rows(site, tmp_path):
    run_directory = site.predictor.save(tmp_path / "run")
    site_directory = site.write_train_rows(tmp_path / "site")
    adapted_directory = tmp_path / "adapted"
    labels_path = tmp_path / "labels.csv"
    adapt_arguments = ["adapt", run_directory, site_directory, "--labels", labels_path, "--out", adapted_directory]

    run_cli("pick", run_directory, site_directory, "--count", 60, "--out", labels_path)
    picked = pd.read_csv(labels_path)
    assert list(picked) == ["id", "label"]
    assert len(picked) == 60
    assert picked.label.isna().all()
    assert "No row has a label" in get_cli_error(*adapt_arguments)
    picked_labels = [site.labels[int(row_name[1:])] for row_name in picked.id]
    picked.assign(label=picked_labels).to_csv(labels_path, index=False)
    assert "changed since" in get_cli_error("pick", run_directory, site_directory, "--out", labels_path)

    adapt_arguments += ["--target-accuracy", 0.8]
    evaluation = json.loads(run_cli(*adapt_arguments, "--json").stdout)
    lower, upper = evaluation["interval"]
    assert site.measure_accuracy(site.predictor) < 0.8
    assert 0.7 < lower < site.measure_accuracy(shiftzoo.load(adapted_directory)) <= upper
    assert evaluation["before"]["accuracy"] < 0.8
    assert set(evaluation["after"]["recall"]) == set(site.labels)
    summary = normalize_whitespace(run_cli(*adapt_arguments).stdout)
    for phrase in ("90% interval", "majority", "Accepts"):
        assert phrase in summary
    assert "before adapting" in (adapted_directory / "report.html").read_text()

    assert "accepted" not in run_cli("predict", run_directory, site_directory).parse_csv()
    predictions = run_cli("predict", adapted_directory, site_directory).parse_csv()
    assert (predictions.accepted == "true").mean() > 0.9
    scores = json.loads(run_cli("evaluate", adapted_directory, site_directory, "--json").stdout)
    assert scores["rows"] == 140
    assert scores["copies_dropped"] == 60
    assert scores["before"]["accuracy"] < 0.8 < scores["accepted"][1]
    picked_again = run_cli("pick", adapted_directory, site_directory, "--count", 100).parse_csv()
    assert set(picked_again.id).isdisjoint(picked.id)


def test_mlp_head_adapts_and_round_trips(tmp_path):
    site = make_shifted_site(head="mlp", method="erm")
    adapted = site.predictor.adapt(site.train_features, site.get_labels(0, 25), out=tmp_path / "adapted")
    assert site.measure_accuracy(adapted) >= max(0.9, site.measure_accuracy(site.predictor) + 0.1)
    loaded = shiftzoo.load(tmp_path / "adapted")
    np.testing.assert_array_equal(loaded.predict_proba(site.features), adapted.predict_proba(site.features))


def test_random_labels_are_evaluated_at_chance_accuracy(site, rng):
    """With 24 columns, a linear model fits almost any labels of 30 rows, so an in-sample accuracy would be high."""
    accuracies = []
    for _ in range(8):
        labels = dict(enumerate(rng.choice(site.predictor.classes, 30)))
        accuracies.append(site.predictor.adapt(site.train_features, labels).verdict.accuracy)
    assert np.mean(accuracies) < 0.33


@pytest.mark.parametrize("has_units", [False, True], ids=["copies", "units"])
def test_cross_validation_holds_out_copies_and_units_together(has_units, site, rng):
    noise = 0.01 * rng.normal(size=(60, 24))
    features = np.repeat(site.features[:12], 5, 0)
    table = pd.DataFrame({"id": range(60), "label": np.repeat(rng.choice(site.predictor.classes, 12), 5)})
    if has_units:
        features = features + noise
        table["unit"] = table.id // 5
    evaluation = site.predictor.adapt(features, table).verdict
    lower, upper = evaluation.interval
    assert evaluation.accuracy < 0.6
    assert upper - lower > 0.3


def test_second_round_merges_labels_and_scores_them_out_of_fold(site, tmp_path):
    features = site.train_features
    first = site.predictor.adapt(features, site.get_labels(0, 20), out=tmp_path / "first")
    perturbed = features * (1 + 1e-3 * np.sin(features))  # like the rounding errors of another CPU
    repeated = shiftzoo.load(tmp_path / "first").adapt(perturbed, site.get_labels(0, 20))
    assert repeated.verdict.labels == 20
    assert repeated.verdict.accuracy == first.verdict.accuracy
    extended = first.adapt(features, site.get_labels(10, 40))
    assert extended.verdict.labels == 40
    assert extended.verdict.after.rows == 40
    assert site.measure_accuracy(first.adapt(features)) == site.measure_accuracy(first)


def test_training_rows_are_not_scored(run, images):
    site_directory = images / "a"
    labels = {str(path): path.parent.name for path in site_directory.rglob("*.png")}
    assert shiftzoo.load(run).adapt(site_directory, labels).verdict.after is None


def test_in_distribution_site_without_labels_keeps_predictions():
    data = make_shifted_features(rows_per_domain=300, domains="abcd", feature_count=48)
    features = data.features["strong"]
    is_train = np.arange(1200) % 2 == 0
    predictor = shiftzoo.fit(features[is_train], labels=data.labels[is_train], domains=data.domains[is_train])
    adapted = predictor.adapt(features[~is_train & (data.labels != "k0")])
    assert adapted.verdict.step == "none"
    np.testing.assert_allclose(adapted.predict_proba(features), predictor.predict_proba(features), atol=1e-5)
    assert adapted.verdict.interval[0] <= predictor.results.interval[0]
    assert "Not measured" in adapted.summary()
    assert adapted.verdict.never_predicted == ["k0"]


def test_shifted_site_without_labels_improves_only_with_class_priors(tmp_path):
    data = make_shifted_features(rows_per_domain=200, domains="abcd", feature_count=48)
    features = data.features["strong"] + 20
    is_site = data.domains == "d"
    class_direction = features[data.labels == "k0"].mean(0) - features.mean(0)
    features[is_site] += 1.2 * class_direction + 3 * np.random.default_rng(0).normal(size=48)
    predictor = shiftzoo.fit(
        features[~is_site], labels=data.labels[~is_site], domains=data.domains[~is_site], out=tmp_path / "run"
    )
    site_features = features[is_site]
    site_labels = data.labels[is_site]
    before = predictor.predict(site_features).label

    without_priors = predictor.adapt(site_features)
    assert without_priors.predict(site_features).label.equals(before)
    assert "--class-priors" in without_priors.summary()
    assert "On your training domains, so many took" in without_priors.summary()

    site_directory = FeatureDataset({"features": site_features}, site_labels, data.domains[is_site]).write_directory(
        tmp_path / "site"
    )
    run_cli("adapt", tmp_path / "run", site_directory, "--class-priors", "training", "--out", tmp_path / "adapted")
    after = shiftzoo.load(tmp_path / "adapted").predict(site_features).label
    assert (after == site_labels).mean() > (before == site_labels).mean() + 0.15


@pytest.mark.parametrize("class_priors", [None, "k1=0.9", "K1 = 90%, k0=0.04", {"k1": 0.9}], ids=str)
def test_imbalanced_site_keeps_accuracy_and_improves_with_explicit_priors(class_priors, site):
    is_kept = (site.labels == "k1") | (np.arange(400) % 27 == 0)
    features = site.features[is_kept]
    labels = site.labels[is_kept]
    adapted = site.predictor.adapt(features, class_priors=class_priors)
    accuracy_before = (site.predictor.predict(features).label == labels).mean()
    accuracy_after = (adapted.predict(features).label == labels).mean()
    if class_priors is None:
        assert accuracy_after == accuracy_before
    else:
        assert accuracy_after > max(accuracy_before, 0.9)


def test_new_class_is_ood_until_labelled():
    data = make_shifted_features(rows_per_domain=1500, domains="ab", class_count=5, feature_count=64)
    features = data.features["strong"]
    labels = np.array([int(label[1]) for label in data.labels])
    is_train = (np.arange(3000) % 2 == 0) & (labels != 4)
    base = shiftzoo.fit(features[is_train], labels=labels[is_train], domains=data.domains[is_train])
    site_indices = np.arange(1, 1500, 2)
    site_features = features[site_indices]
    site_labels = labels[site_indices]
    is_new_class = site_labels == 4

    known_class_labels = {index: label for index, label in enumerate(site_labels[:60]) if label != 4}
    with_known_classes = base.adapt(site_features, known_class_labels, target_accuracy=0.9)
    for predictor in (base, with_known_classes):
        is_ood = predictor.predict(site_features).unfamiliar
        assert is_ood[is_new_class].mean() > 0.9
        assert is_ood[~is_new_class].mean() < 0.04
    predictions = with_known_classes.predict(site_features)
    assert predictions.accepted.mean() > 0.7
    assert not (predictions.accepted & predictions.unfamiliar).any()

    new_class_labels = dict.fromkeys(np.flatnonzero(is_new_class)[:12], 4)
    with_examples = base.adapt(site_features, new_class_labels, classes=range(5))
    assert (with_examples.predict(site_features).label == site_labels).mean() > 0.95
    assert "no random sample" in with_examples.summary()

    with_random_sample = base.adapt(site_features, dict(enumerate(site_labels[:40])), classes=range(5))
    assert with_random_sample.verdict.is_fair
    assert with_random_sample.classes == [0, 1, 2, 3, 4]
    assert with_random_sample.verdict.new_classes == ["4"]
    predictions = with_random_sample.predict(site_features)
    assert (predictions.label == site_labels).mean() > 0.97
    assert predictions.unfamiliar.mean() < 0.04


def test_classes_restrict_predictions(site):
    adapted = site.predictor.adapt(site.features, classes="K2, k0")
    assert adapted.classes == ["k0", "k2"]
    assert set(adapted.predict(site.features).label) == {"k0", "k2"}


def test_target_accuracy_with_too_few_labels_accepts_no_row(site):
    for labels in (None, site.get_labels(0, 10)):
        adapted = site.predictor.adapt(site.features, labels, target_accuracy=0.95)
        assert "can't be shown with so few labels" in adapted.summary()
        assert not adapted.predict(site.features).accepted.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"nowhere": "k0"}}, "not among the inputs"),
        ({"labels": pd.DataFrame({"id": [1, 1], "label": ["k0", "k1"]})}, "Keep one"),
        ({"labels": ["k0", "k1"]}, "400 rows but 2 labels"),
        ({"labels": {1: "k3"}, "classes": ["k0", "k1"]}, "not in `classes=`"),
        ({"labels": {1: "k3", 2: "?"}}, "leave such cells empty"),
        ({"class_priors": "k0=0.7,k1=0.7"}, "add up to 1.4"),
        ({"class_priors": "k0=95"}, "from 0 to 1"),
        ({"class_priors": "0.5,0.5"}, "CLASS=SHARE"),
        ({"class_priors": {"k9": 1}}, "'k9'"),
        ({"units": [1, 2]}, "400 rows but 2 units"),
        ({"site": " "}, "`site=' '` is empty"),
        ({"classes": "k0,k9"}, "Unknown class 'k9'"),
        ({"classes": "k0"}, "at least two"),
        ({"target_accuracy": 95}, "such as 0.95"),
    ],
)
def test_adapt_rejects_invalid_argument(options, message, site):
    with pytest.raises(shiftzoo.ShiftzooError, match=message):
        site.predictor.adapt(site.features, **options)


def test_labels_table_may_use_spreadsheet_conventions(run, tmp_path, monkeypatch):
    """The table has a byte order mark, semicolons, Windows paths, uppercase labels, padding and empty cells."""
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path, ["site"], seed=5)
    predictor = shiftzoo.load(run)
    paths = sorted(path.relative_to(tmp_path) for path in tmp_path.rglob("*.png"))
    expected = predictor.adapt("site", {str(path): path.parent.name for path in paths[::2]}, tune="off").verdict
    lines = ["ID;Species"]
    for index, path in enumerate(paths):
        label = path.parent.name.upper() if index % 2 == 0 else ""
        lines.append(f"./{path};{label} ".replace("/", "\\"))
    (tmp_path / "labels.csv").write_text("\r\n".join(lines), encoding="utf-8-sig")
    assert (
        predictor.adapt(tmp_path / "site", "labels.csv", columns={"label": "species"}, tune="off").verdict == expected
    )
    with pytest.raises(shiftzoo.ShiftzooError, match="close to 'green'"):
        predictor.adapt("site", {str(paths[0]): "gren"})


def test_bundle_adapts_standalone_and_stores_no_labelled_rows(run, tmp_path, rng):
    site_directory = write_images(tmp_path / "secret", ["site"], ("green", "red", "blue"), seed=5) / "site"
    (site_directory / "broken.png").touch()
    labels = {str(path): path.parent.name for path in site_directory.glob("*/[0-4].png")}
    bundle_directory = shiftzoo.load(run).export(tmp_path / "bundle")
    adapted_directory = tmp_path / "adapted"
    shiftzoo.load(bundle_directory).adapt(
        site_directory, labels, classes="green,red,blue", tune="off", out=adapted_directory
    )
    manifest = json.loads((adapted_directory / "manifest.json").read_text())
    assert not manifest["bundled"]
    assert "is an adapted run" in get_cli_error("export", bundle_directory, "--out", adapted_directory)

    shutil.rmtree(bundle_directory)
    exported_directory = shiftzoo.load(adapted_directory).export(tmp_path / "exported")
    exported = shiftzoo.load(exported_directory)
    exported_bytes = b"".join(path.read_bytes() for path in exported_directory.rglob("*") if path.is_file())
    assert b"secret" not in exported_bytes
    assert exported.run.site.labels is None
    too_few_labels = dict(list(labels.items())[:3])
    with pytest.raises(shiftzoo.ShiftzooError, match="15 labels that its bundle does not store"):
        exported.adapt(site_directory, too_few_labels)

    adapted_once = exported.adapt(site_directory)
    adapted_twice = adapted_once.adapt(site_directory)
    relabelled = exported.adapt(site_directory, labels, tune="off")
    for predictor in (exported, adapted_once, adapted_twice, relabelled):
        assert predictor.predict(make_color_image(2, rng)).label[0] == "blue"


def test_format_1_run_adapts_with_refit_warning(tmp_path):
    image_directory = STORED_DIRECTORY / "1/images"
    labels_path = tmp_path / "labels.csv"
    other_class = {"red": "green", "green": "red"}
    swapped_labels = {str(path): other_class[path.parent.name] for path in image_directory.rglob("*.png")}
    pd.DataFrame(swapped_labels.items(), columns=["id", "label"]).to_csv(labels_path, index=False)
    result = run_cli(
        "adapt", STORED_DIRECTORY / "1/bundle", image_directory, "--labels", labels_path, "--out", tmp_path / "adapted"
    )
    assert "Fitting again does better" in result.stderr
    predictions = shiftzoo.load(tmp_path / "adapted").predict(list(swapped_labels))
    assert predictions.label.tolist() == list(swapped_labels.values())


def test_site_commands_encode_each_image_once(run, tmp_path, cache, monkeypatch, rng):
    site_directory = write_images(tmp_path, ["site"], seed=5) / "site"
    expected = run_cli("predict", run, site_directory).parse_csv()
    check_output = run_cli("check", run, site_directory).stdout
    assert "predicted  in training" in check_output
    assert "shiftzoo pick" in normalize_whitespace(check_output)

    monkeypatch.setattr(EncoderPool, "run_jobs", lambda *_: pytest.fail("The encoder ran again."))
    run_cli("pick", run, site_directory)
    run_cli("adapt", run, site_directory, "--out", tmp_path / "adapted")
    run_cli("evaluate", tmp_path / "adapted", site_directory)
    pd.testing.assert_frame_equal(run_cli("predict", run, site_directory).parse_csv(), expected)

    monkeypatch.undo()
    overwritten_path = save_image(make_color_image(1, rng), site_directory / "red/0.png")
    assert shiftzoo.load(run).predict(overwritten_path).label[0] == "green"
