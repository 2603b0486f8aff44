"""The documentation's examples run on small data and tiny models, its links resolve, and api.md is current."""

import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import write_api
from helpers import make_color_image, run_cli, write_images, write_striped_images
from PIL import Image

import shiftzoo
from shiftzoo.cli import demo
from shiftzoo.encoders import catalogue

PROJECT_ROOT = Path(__file__).parents[1]
PAGES = [PROJECT_ROOT / "README.md", *sorted((PROJECT_ROOT / "docs").glob("*.md"))]
TUNING_PAGE = PROJECT_ROOT / "docs" / "tuning.md"


def find_example_blocks(page):
    """Return the language and the code of each `python` and `console` block."""
    return re.findall(r"^```(python|console)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def find_commands(code):
    """Return the argument list of each `$ shiftzoo` line."""
    command_lines = re.findall(r"^\$ shiftzoo (.*)", code, re.MULTILINE)
    return [shlex.split(command_line, comments=True) for command_line in command_lines]


def read_without_code_blocks(page):
    """Return the page's text without its fenced code blocks, whose comments resemble headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def find_anchors(page):
    """Return the anchors that GitHub generates for the page's headings."""
    anchors = set()
    slug_counts = Counter()
    for heading in re.findall(r"^#{1,6} +(.*?) *$", read_without_code_blocks(page), re.MULTILINE):
        slug = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchors.add(f"{slug}-{slug_counts[slug]}" if slug_counts[slug] else slug)
        slug_counts[slug] += 1
    return anchors


def find_broken_links(page):
    """Return the relative links whose file does not exist, or whose anchor matches no heading."""
    broken_links = []
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", read_without_code_blocks(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and anchor not in find_anchors(target)):
            broken_links.append(link)
    return broken_links


def check_readme_results(namespace):
    assert shiftzoo.load("run").predict("photo.jpg").label[0] == "red"
    assert Path("model.onnx").exists()


def check_paper_results(namespace):
    assert re.search(r"\| both +\| mlp +\|", Path("comparison/results.md").read_text())


def check_python_results(namespace):
    assert namespace["table"].label[0] == "red"
    assert namespace["accuracies"].min() > 0.9


def check_walkthrough_results(namespace):
    assert shiftzoo.load("bundle").predict("new").accepted.mean() > 0.5


def check_your_data_results(namespace):
    assert namespace["label"] == "red"


# Each function checks the files and the variables that a page's examples create.
RESULT_CHECKS = {
    "README.md": check_readme_results,
    "paper.md": check_paper_results,
    "python.md": check_python_results,
    "walkthrough.md": check_walkthrough_results,
    "your-data.md": check_your_data_results,
}
# `TUNING_PAGE` needs other images, and has a separate test.
EXAMPLE_PAGES = [page for page in PAGES if page != TUNING_PAGE and find_example_blocks(page)]


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_examples_run(page, models, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue, "load_presets", lambda: {"small": list(models.values())})
    write_images(tmp_path / "photos", ["berlin", "lagos", "lima"])
    write_images(tmp_path / "new", ["oslo"], seed=1)
    make_color_image(0, rng).save("photo.jpg")
    namespace = {"__name__": "example"}
    for language, code in find_example_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        for arguments in find_commands(code):
            run_cli(*arguments)
    RESULT_CHECKS[page.name](namespace)


def test_tuning_examples_finetune_unless_tuning_is_off(models, tmp_path, monkeypatch):
    # Random frozen features score about 82% on the stripes, under the 92% below which `--tune auto` fine-tunes.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(catalogue, "load_presets", lambda: {"small": [models["conv"]]})
    write_striped_images(tmp_path / "photos")
    ((_, code),) = find_example_blocks(TUNING_PAGE)
    tuning_arguments, frozen_arguments = find_commands(code)

    run_cli(*tuning_arguments)
    tuning = shiftzoo.load("run").results.tuning
    assert tuning.share > 0
    assert tuning.blended > tuning.frozen + 0.1
    assert list(Path("run").glob("tuned-*.safetensors"))

    run_cli(*frozen_arguments)
    assert shiftzoo.load("run").results.tuning is None
    assert not list(Path("run").glob("tuned-*.safetensors"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    (tmp_path / "target.md").write_text("# The `fit` command\n## Usage\n## Usage\n```sh\n# comment\n```\n")
    valid_links = ["target.md", "target.md#the-fit-command", "target.md#usage-1", "#title"]
    broken_links = ["missing.md", "target.md#comment", "target.md#usage-2", "#usage"]
    page = tmp_path / "page.md"
    page.write_text("# Title\n" + "\n".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(page) == broken_links


def test_demo_generates_color_shortcut_and_fits(models, tmp_path, monkeypatch):
    digits = demo.load_digits()
    digits.target = digits.target[:480]
    monkeypatch.setattr(demo, "load_digits", lambda: digits)
    monkeypatch.setattr(demo, "ZOO", list(models.values()))
    output = run_cli("demo", "--out", tmp_path).stdout
    assert re.search(r"new_site:.*before adapting.*Of the other", output, re.DOTALL)

    def read_background_colors(site):
        paths = (tmp_path / "digits" / site / "0").iterdir()
        return [Image.open(path).getpixel((0, 0)) for path in paths]

    white = (255, 255, 255)
    assert np.mean([color == white for color in read_background_colors("site_a")]) > 0.8
    assert white not in read_background_colors("new_site")


@pytest.mark.parametrize(
    "public_object",
    [pytest.param(public_object, id=name) for name, public_object in write_api.iterate_public_objects()],
)
def test_public_parameters_are_annotated_and_documented(public_object):
    summary, descriptions = write_api.parse_docstring(public_object)
    assert summary
    parameters = write_api.get_parameters(public_object)
    if parameters:
        assert list(descriptions) == [parameter.name for parameter in parameters]
    for parameter in parameters:
        assert parameter.annotation is not parameter.empty
        assert parameter.kind != parameter.VAR_KEYWORD


def test_method_attributes_are_documented():
    members = vars(shiftzoo.Method)
    attribute_names = [name for name, value in members.items() if not name.startswith("_") and not callable(value)]
    _, descriptions = write_api.parse_docstring(shiftzoo.Method)
    assert list(descriptions) == attribute_names


def test_api_reference_is_up_to_date():
    committed_page = (PROJECT_ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert committed_page == write_api.render_page(), "Run: python docs/write_api.py"
