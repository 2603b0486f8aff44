"""The arguments and options that several commands share, and their conversion to the Python API's keywords."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from shiftzoo.runtime.errors import ShiftzooError

# The choices of each `Literal` repeat those that the Python API validates, because the modules that define them import
# PyTorch. tests/cli/test_app.py checks that they match.

Data = Annotated[
    Path, Argument(help="A directory domain/class/image, a table, another tool's export, or a features directory.")
]
Run = Annotated[Path, Argument(help="A directory written by `fit`, `adapt` or `export`.")]
Inputs = Annotated[
    list[str], Argument(help="Images, directories, tables or a features directory; for a text run, texts.")
]

# Reading the data.
Column = Annotated[
    list[str] | None, Option(metavar="ROLE=NAME", help="Your table's name for a column, as in label=species.")
]
Encoding = Annotated[str | None, Option(help="A text table's encoding, such as cp1251. By default it is detected.")]
ImageDirectory = Annotated[Path | None, Option(help="The directory of the images that a table names.")]
OneDomain = Annotated[bool, Option("--one-domain", help="The data has no domains: class/image.")]
Layout = Annotated[
    str | None,
    Option(metavar="LEVELS", help="The meaning of each directory level, as in domain/class/unit. - skips a level."),
]
TestSplit = Annotated[
    str | None, Option(metavar="VALUES", help="The values of the split that mark test rows, or none.")
]
UnitScope = Annotated[
    Literal["domain", "all"] | None,
    Option(help="Whether a unit's name means the same patient only within its domain, or in all domains."),
]
Resize = Annotated[
    Literal["auto", "crop", "whole"],
    Option(help="crop: the model's own preprocessing. whole: keep the edges. auto: whole for non-square images."),
]
PixelRange = Annotated[
    tuple[float, float] | None,
    Option(metavar="BLACK WHITE", help="For images of more than 8 bits. By default, estimated from the training rows."),
]

# Selecting and training models.
Zoo = Annotated[
    str | None, Option(help="Comma-separated presets, model names, hub ids or directories. See `shiftzoo zoo`.")
]
Commercial = Annotated[bool, Option("--commercial", help="Use only models whose licence allows commercial use.")]
Head = Annotated[
    Literal["linear", "mlp"] | None, Option(help="By default, linear for auto and ZooD, and mlp for other methods.")
]
TestDomain = Annotated[
    str | None, Option(help="Exclude this domain from training and selection, and score it at the end.")
]
TunePlan = Annotated[
    str | None,
    Option(
        metavar="MODEL,PIXELS,STEPS",
        help="Fine-tune with exactly these settings and no time limit. A report shows the plan of its run.",
    ),
]
Search = Annotated[
    Literal["none", "quick", "paper"], Option(help="The size of the hyperparameter search. paper: its Table 7.")
]
Exhaustive = Annotated[bool, Option("--exhaustive", help="Train every hyperparameter setting with no early stopping.")]
Metric = Annotated[
    Literal["accuracy", "balanced"], Option(help="The metric to select by. Use balanced if rare classes matter.")
]
Race = Annotated[
    bool,
    Option(help="Eliminate weak models by successive halving. With --no-race, each is scored on up to 20,000 rows."),
]
Seed = Annotated[int, Option(help="The seed of every random choice.")]

# Hardware and output.
Precision = Annotated[
    Literal["auto", "int8", "bfloat16", "float32"],
    Option(help="The encoders' numeric precision. auto: the fastest for the hardware and the number of rows."),
]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_columns(assignments: list[str] | None) -> dict[str, str]:
    """Parse the ROLE=NAME values of `--column` into a mapping from role to column name."""
    columns = {}
    for assignment in assignments or []:
        role, separator, name = assignment.partition("=")
        if not separator:
            raise ShiftzooError(f"--column takes ROLE=NAME, as in label=species, not {assignment!r}.")
        columns[role.strip().lower()] = name
    return columns


def to_api_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a command's arguments to the keywords of the API function of the same name.

    The names are the same, except that `column` becomes `columns`, and `json` is dropped. A command passes `locals()`
    as `arguments`, so it must call this before it binds any other local name, including by an import.
    """
    keywords = {name: value for name, value in arguments.items() if name not in ("column", "json")}
    keywords["columns"] = parse_columns(arguments["column"])
    return keywords
