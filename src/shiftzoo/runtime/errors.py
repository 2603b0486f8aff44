"""Errors that a user can fix, each with a one-line message.

A message names an argument as Python does, in backticks: `tune='off'`, or `zoo=` for any value. The command line
rewrites these as its options when it prints them.
"""

import difflib
import importlib
import textwrap
from collections.abc import Collection
from types import ModuleType

_MAX_SUMMARY_LENGTH = 500
_MAX_LISTED_CHOICES = 20


class ShiftzooError(ValueError):
    """Invalid input or settings. The message names the cause and the fix."""


class ModelError(ShiftzooError):
    """One model cannot be downloaded, loaded or run. The other models of the zoo are unaffected."""


def summarize_error(error: BaseException) -> str:
    """Collapse the message of a third-party `error` to one line, since the cause often follows its first line."""
    return textwrap.shorten(str(error), _MAX_SUMMARY_LENGTH, placeholder=" …") or type(error).__name__


def build_unknown_name_error(kind: str, name: str, choices: Collection[str]) -> ShiftzooError:
    """Build the error for a `name` that is not in `choices`. `kind` is a noun for the name, such as "model".

    The message lists all of `choices` if there are few, and otherwise the closest matches.
    """
    if len(choices) <= _MAX_LISTED_CHOICES:
        return ShiftzooError(f"Unknown {kind} {name!r}. Choose from: {', '.join(choices)}.")
    close_matches = difflib.get_close_matches(name, list(choices), n=5, cutoff=0.5)
    hint = f"Close matches: {', '.join(close_matches)}." if close_matches else "Nothing known is close to it."
    return ShiftzooError(f"Unknown {kind} {name!r}. {hint}")


def require_choice(kind: str, name: str, choices: Collection[str]) -> None:
    """Raise ShiftzooError unless `name` is in `choices`. For the value of a keyword argument, use `require_option`."""
    if name not in choices:
        raise build_unknown_name_error(kind, name, choices)


def require_option(keyword: str, value: object, choices: Collection[str]) -> None:
    """Raise ShiftzooError unless `value`, passed as the argument `keyword`, is in `choices`."""
    if value not in choices:
        raise ShiftzooError(f"`{keyword}={value!r}` is not valid. Choose from: {', '.join(choices)}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import the optional dependency `module`. If it is missing, the error names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ShiftzooError(f'This needs {module}. Run: pip install "shiftzoo[{extra}]"') from error
