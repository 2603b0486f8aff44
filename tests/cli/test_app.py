import re
import subprocess
import sys

import pytest
from helpers import get_cli_error, make_shifted_features, run_cli

import shiftzoo

COMMAND_NAMES = [
    "demo",
    "inspect",
    "fit",
    "predict",
    "evaluate",
    "check",
    "pick",
    "adapt",
    "export",
    "extract",
    "profile",
    "benchmark",
    "zoo",
    "cache",
]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--method", "hsci"], "Close matches: hsic"),
        (["--head", "deep"], "'linear', 'mlp'"),
        (["--test-domain", "z"], "Choose from: a, b, c"),
        (["--zoo", "strnog"], "strong, weak"),
        (["--zoo", "strong", "--method", "rew"], "needs an auxiliary"),
        (["--device", "tpu"], "no device"),
        (["--search", "all"], "'none', 'quick', 'paper'"),
        (["--column", "species"], "ROLE=NAME"),
    ],
)
def test_invalid_argument_prints_error_line_with_fix(arguments, expected_message, tmp_path):
    data_directory = make_shifted_features().write_directory(tmp_path / "data")
    error_line = get_cli_error("fit", data_directory, "--out", tmp_path / "run", *arguments)
    assert expected_message in error_line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command_name", "keyword"),
    [
        ("fit", "head"),
        ("fit", "tune"),
        ("fit", "search"),
        ("fit", "metric"),
        ("fit", "unit_scope"),
        ("fit", "resize"),
        ("fit", "precision"),
        ("benchmark", "tune"),
        ("benchmark", "selection"),
    ],
)
def test_option_lists_same_choices_as_python_api(command_name, keyword, tmp_path):
    data = make_shifted_features()
    api_function = getattr(shiftzoo, command_name)
    with pytest.raises(shiftzoo.ShiftzooError) as api_error:
        api_function(**data.fit_kwargs, units=range(len(data.labels)), **{keyword: "invalid"})
    expected_choices = re.search(r"Choose from: (.*)\.", str(api_error.value))[1]

    option = "--" + keyword.replace("_", "-")
    error_line = get_cli_error(command_name, tmp_path / "data", "--out", tmp_path / "out", option, "invalid")
    assert option in error_line
    assert error_line.replace("'", "").endswith(f"is not one of {expected_choices}.")


def test_help_lists_commands_without_importing_slow_libraries():
    # With `-X importtime`, each line of standard error ends with the name of an imported module.
    command = [sys.executable, "-X", "importtime", "-m", "shiftzoo", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "matplotlib", "numpy", "pandas"}

    command_section = process.stdout.partition("Commands:")[2]
    assert re.findall(r"^  (\w+)", command_section, re.MULTILINE) == COMMAND_NAMES


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_command_prints_help(command_name):
    help_text = run_cli(command_name, "--help").stdout
    assert help_text.startswith(f"Usage: shiftzoo {command_name} ")
    assert "Options:" in help_text


def test_benchmark_has_no_one_domain_option(tmp_path):
    assert "No such option" in get_cli_error("benchmark", tmp_path, "--one-domain")
