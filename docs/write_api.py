"""Write api.md from the docstrings of the public names: python docs/write_api.py"""

import functools
import inspect
import re
from pathlib import Path

import shiftzoo

SECTION_ORDER = [
    "fit",
    "load",
    "Predictor",
    "inspect",
    "profile",
    "extract",
    "benchmark",
    "feature_shift",
    "ZooClassifier",
    "TorchModel",
    "HSICPenalty",
    "SampleReweighter",
    "Method",
    "Step",
    "Choice",
    "ShiftzooError",
]
PAGE_HEADER = (
    "# API reference\n\n"
    "Written from the docstrings by `python docs/write_api.py`. For examples, see [The Python API](python.md)."
)


def is_public_member(name, member):
    """Return whether a class member is a public property, or a public method that shiftzoo defines."""
    if name.startswith("_"):
        return False
    if inspect.isfunction(member):
        return member.__module__.startswith("shiftzoo")
    return isinstance(member, property | functools.cached_property)


def iterate_public_objects():
    """Yield the dotted name and the object of every public function, class, method and property."""
    for name in sorted(shiftzoo.__all__, key=SECTION_ORDER.index):
        public_object = getattr(shiftzoo, name)
        yield name, public_object
        if inspect.isclass(public_object):
            for member_name, member in vars(public_object).items():
                if is_public_member(member_name, member):
                    yield f"{name}.{member_name}", member


def get_parameters(public_object):
    """Return the parameters that a user passes. Properties and classes that users do not construct have none."""
    if not callable(public_object) or public_object in (shiftzoo.Predictor, shiftzoo.ShiftzooError):
        return []
    parameters = inspect.signature(public_object).parameters.values()
    return [parameter for parameter in parameters if parameter.name != "self"]


def parse_docstring(public_object):
    """Return the text before the Args or Attributes section, and that section's description of each name."""
    docstring = inspect.cleandoc(public_object.__doc__)
    summary, *sections = re.split(r"\n\n(?:Args|Attributes):", docstring)
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", "".join(sections), re.MULTILINE)
    descriptions = {name: " ".join(text.split()) for name, text in entries}
    return summary, descriptions


def format_signature(dotted_name, parameters):
    """Format a signature as inline code, without annotations."""
    unannotated_parameters = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    signature = str(inspect.Signature(unannotated_parameters))
    # A function that is a default value prints as <function name at address>.
    signature = re.sub("<.*?>", "...", signature)
    short_name = dotted_name.rpartition(".")[2]
    return f"`{short_name}{signature}`"


def format_table(name_header, descriptions):
    """Format a Markdown table of names and their descriptions."""
    rows = [f"| `{name}` | {description} |" for name, description in descriptions.items()]
    return "\n".join([f"| {name_header} | Meaning |", "| --- | --- |", *rows])


def render_page():
    """Return the Markdown text of api.md."""
    blocks = [PAGE_HEADER]
    for dotted_name, public_object in iterate_public_objects():
        summary, descriptions = parse_docstring(public_object)
        parameters = get_parameters(public_object)
        heading_marker = "###" if "." in dotted_name else "##"
        blocks.append(f"{heading_marker} `{dotted_name}`")
        if parameters:
            blocks.append(format_signature(dotted_name, parameters))
        blocks.append(summary)
        if descriptions:
            blocks.append(format_table("Argument" if parameters else "Attribute", descriptions))
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_page(), encoding="utf-8")
