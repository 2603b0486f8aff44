import html.parser
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import STORED_DIRECTORY, make_shifted_features, make_shortcut_features, run_cli, write_images

import shiftzoo
from shiftzoo.metrics.scores import Gain
from shiftzoo.report.overview import build_overview
from shiftzoo.report.page import write_report
from shiftzoo.report.summary import summarize_fit

# Each has a special meaning in HTML, spreadsheets, LaTeX, rich markup, paths, terminals or Markdown.
SPECIAL_NAMES = ["<script>", "=1+1", "a_b$", "[red]", "../x", r"$\bad{$", "\x1b[31m", "犬|%"]


class ParsedPage(html.parser.HTMLParser):
    """The tag names, link targets and text of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_has_every_section(run):
    page = ParsedPage(run / "report.html")
    assert all(link.startswith("data:image/") for link in page.links)
    assert sum(link.startswith("data:image/jpeg") for link in page.links) >= 12
    expected_phrases = [
        "100% accuracy on c",
        "Next",
        "The zoo",
        "licence",
        "Shift between",
        "against plain ERM",
        "Mistakes on c",
        "unfamiliar",
        "Skipped",
        "Duplicates",
        "--test-domain c",
    ]
    assert all(phrase in page.text for phrase in expected_phrases)

    figure_names = ("shift", "cost", "gains", "confusion")
    expected_files = {f"{name}.{suffix}" for name in figure_names for suffix in ("svg", "pdf")}
    assert {path.name for path in (run / "figures").iterdir()} == expected_files

    overview = page.text[: page.text.index("How it was made")]
    assert all(phrase in overview for phrase in ("How good", "recall", "share answered"))
    assert not any(term in overview for term in ("ridge", "ERM", "uxiliary", "Warning"))


def test_report_shows_misclassified_images_and_label_issues(models, tmp_path):
    image_directory = write_images(tmp_path / "photos")
    (image_directory / "a/red/0.png").rename(image_directory / "a/green/mislabeled.png")
    shiftzoo.fit(image_directory, zoo=models["conv"], out=tmp_path / "run")
    text = ParsedPage(tmp_path / "run/report.html").text
    assert "green, predicted as reda/green/mislabeled.png" in text
    assert "green, but looks like reda/green/mislabeled.png" in text


def test_report_warns_when_domain_and_class_are_confounded(tmp_path):
    data = make_shifted_features(domains="abcd")
    data.labels = np.where(np.isin(data.domains, ["a", "b"]), "healthy", "ill")
    predictor = shiftzoo.fit(**data.fit_kwargs, out=tmp_path / "run")
    assert "Site and class go together" in predictor.summary()
    assert "Do not ship it" in ParsedPage(tmp_path / "run/report.html").text


@pytest.mark.parametrize("metric", ["accuracy", "balanced"])
def test_compared_scores_use_one_metric_and_match_reported_gain(metric, rng):
    data = make_shifted_features(rows_per_domain=200, domains="abcd", class_count=5)
    is_kept = (data.labels == "k0") | (rng.random(800) < 0.25)
    results = shiftzoo.fit(
        data.features["weak"][is_kept],
        labels=data.labels[is_kept],
        domains=data.domains[is_kept],
        test_domain="d",
        metric=metric,
        method="zood-single",
    ).results

    summary = summarize_fit(results)
    percentages = re.findall(r"([\d.]+)%", summary["Plain ERM"])
    erm_score, model_score = map(float, percentages[:2])
    assert model_score - erm_score == pytest.approx(100 * results.chosen.gain.value, abs=0.11)
    assert model_score == pytest.approx(100 * results.chosen.score, abs=0.051)
    for variant in (results, replace(results, test=None)):
        text = build_overview(variant)["How good"]
        assert ("would get a balanced accuracy of 20%" in text) == (metric == "balanced")
    assert metric == "accuracy" or "more right" not in summary["Test"]


@pytest.mark.parametrize(("lower_bound", "is_significant"), [(-0.038, False), (0.01, True)])
def test_overview_reports_finetuning_gain_only_if_interval_excludes_zero(lower_bound, is_significant):
    results = shiftzoo.load(STORED_DIRECTORY / "2/tuned").results
    tuning = replace(results.tuning, over_frozen=Gain(0.034, (lower_bound, 0.106)))
    overview = build_overview(replace(results, tuning=tuning, test=None))
    assert ("raised" in overview["Why"]) == is_significant


def test_summary_shows_display_names_of_augmentations():
    results = shiftzoo.load(STORED_DIRECTORY / "2/tuned").results
    tuning = replace(results.tuning, families={"mirroring": True, "upending": False, "unknown": True})
    summary = summarize_fit(replace(results, tuning=tuning))
    assert summary["Augmenting"] == "Used: horizontal flip, unknown. Left out, as hiding the class: vertical flip."


def test_overview_attributes_low_test_score_to_shortcut():
    results = shiftzoo.fit(**make_shortcut_features().fit_kwargs, test_domain="new").results
    assert "a shortcut, probably fails at new" in build_overview(results)["Why"]


def test_command_in_report_reproduces_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = ParsedPage(run / "report.html")
    arguments = re.search(r"shiftzoo (fit \S+ --out .*)", page.text)[1]
    run_cli(*shlex.split(arguments))
    assert shiftzoo.load("again").results.test == shiftzoo.load(run).results.test


def test_special_characters_in_names_are_escaped_in_every_output(tmp_path):
    data = make_shifted_features(rows_per_domain=64, class_count=len(SPECIAL_NAMES), domains=SPECIAL_NAMES[:5])
    data.labels = np.array([SPECIAL_NAMES[int(label[1:])] for label in data.labels])
    data.features["<b>$x_$"] = data.features.pop("strong")
    data_directory = data.write_directory(tmp_path / "data")
    run_directory = tmp_path / "run"

    fit_output = run_cli("fit", data_directory, "--out", run_directory)
    assert all(name in fit_output.stderr for name in SPECIAL_NAMES[:6])
    assert "\x1b" not in fit_output.stderr + fit_output.stdout
    page = ParsedPage(run_directory / "report.html")
    assert "script" not in page.tags
    assert all(name in page.text for name in SPECIAL_NAMES)
    svg = ElementTree.parse(run_directory / "figures/confusion.svg").getroot()
    svg_text = "".join(svg.itertext())
    assert all(name in svg_text for name in SPECIAL_NAMES[:6])

    csv_predictions = run_cli("predict", run_directory, data_directory).parse_csv()
    assert set(csv_predictions.label) == {*SPECIAL_NAMES, "'=1+1"} - {"=1+1"}
    api_predictions = shiftzoo.load(run_directory).predict(data_directory)
    assert set(api_predictions.label) == set(SPECIAL_NAMES)

    picked = run_cli("pick", run_directory, data_directory, "--count", 40).parse_csv()
    picked["label"] = [data.labels[int(row_id[1:])] for row_id in picked.id]
    labels_path = data_directory / "labels.csv"
    picked.to_csv(labels_path, index=False)
    adapt_options = ["--labels", labels_path, "--out", tmp_path / "site", "--site", SPECIAL_NAMES[0]]
    adapt_output = run_cli("adapt", run_directory, data_directory, *adapt_options)
    assert "\x1b" not in adapt_output.stderr + adapt_output.stdout
    assert "script" not in ParsedPage(tmp_path / "site/report.html").tags
    assert set(shiftzoo.load(tmp_path / "site").classes) == set(SPECIAL_NAMES)

    run_cli(
        "benchmark", data_directory, "--methods", "erm", "--head", "linear", "--trials", 1, "--out", tmp_path / "out"
    )
    assert r"\textless{}script\textgreater{} & =1+1 & {[}red{]} & a\_b\$" in (tmp_path / "out/results.tex").read_text()
    unpadded_markdown = re.sub(" +", " ", (tmp_path / "out/results.md").read_text())
    assert r"\<script\> | =1+1 | \[red\] | a\_b\$" in unpadded_markdown
    assert "script" not in ParsedPage(tmp_path / "out/report.html").tags
    assert {path.name for path in tmp_path.iterdir()} == {"data", "run", "site", "out"}


def make_large_results():
    """Build fit results with 35 models, 345 classes and 300 domains."""
    data = make_shifted_features(
        rows_per_domain=24, class_count=345, domains=[f"camera-trap-{index}" for index in range(300)], feature_count=16
    )
    results = shiftzoo.fit(**data.fit_kwargs).results
    rng = np.random.default_rng(0)
    best_model = results.profile.models[0]
    extra_models = [
        replace(
            best_model,
            name=f"publisher/a-rather-long-model-name.{rank}",
            rank=rank,
            gflops=35.4,
            megabytes=813,
            rows_per_second=1234,
            licence="cc-by-nc-sa-4.0",
            roles=[],
            width=int(rng.integers(300, 2000)),
            score=rng.random() * best_model.score,
            shift=replace(best_model.shift, diversity_shift=rng.random(), correlation_shift=rng.random() / 2),
        )
        for rank in range(3, 36)
    ]
    profile = replace(results.profile, models=results.profile.models + extra_models)
    return replace(results, profile=profile)


def render_in_chromium(path, profile_directory):
    """Load the HTML file at `path` in headless Chromium with no network, and return the resulting DOM."""
    disabled_features = ["background-networking", "component-update", "sync", "quic", "gpu"]
    flags = [
        "--headless",
        "--no-first-run",
        "--allow-file-access-from-files",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        *(f"--disable-{feature}" for feature in disabled_features),
        f"--user-data-dir={profile_directory}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_large_report_does_not_overflow_desktop_or_phone_viewport(tmp_path):
    write_report(make_large_results(), tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 2e6
    frames = "".join(f'<iframe src="report.html" width="{width}" height="800"></iframe>' for width in (1100, 375))
    script = """onload = () => document.body.textContent = [...document.querySelectorAll("iframe")].map(frame => {
        const page = frame.contentDocument;
        const root = page.documentElement;
        const imageCount = [...page.images].filter(image => image.naturalWidth > 0).length;
        const wideTables = [...page.querySelectorAll(".scroll")].filter(box => box.scrollWidth > box.clientWidth);
        const overflow = root.scrollWidth - root.clientWidth + (frame.width > 1000 ? wideTables.length : 0);
        return `overflow=${overflow} images=${imageCount} short=${root.scrollHeight < 12000}`
    }).join(" ")"""
    harness_path = tmp_path / "harness.html"
    harness_path.write_text(f"<body>{frames}<script>{script}</script>")
    dom = render_in_chromium(harness_path, tmp_path / "profile")
    assert dom.count("overflow=0 images=4 short=true") == 2, dom


def test_shift_figure_omits_model_without_excess_correlation_shift(tmp_path):
    profile = shiftzoo.profile(**make_shifted_features().fit_kwargs)
    strong_model, weak_model = profile.models
    shift = replace(weak_model.shift, excess_correlation_shift=None, excess_correlation_interval=None)
    models = [strong_model, replace(weak_model, shift=shift)]
    write_report(replace(profile, models=models), tmp_path)
    svg = (tmp_path / "figures" / "shift.svg").read_text()
    assert "strong" in svg
    assert "weak" not in svg
