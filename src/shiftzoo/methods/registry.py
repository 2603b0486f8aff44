"""The built-in methods by name, and the resolution of the `method=` and `head=` arguments."""

import pkgutil

from shiftzoo.heads.head import HEAD_TYPES
from shiftzoo.heads.method import Method
from shiftzoo.methods import comparison, paper
from shiftzoo.methods.auto import Auto
from shiftzoo.runtime.errors import ShiftzooError, require_choice, require_option, summarize_error

_PAPER_CLASSES: tuple[type[Method], ...] = (paper.ERM, paper.Rew, paper.HSIC, paper.Both)
_DEFAULT_CLASSES: tuple[type[Method], ...] = (
    Auto,
    *_PAPER_CLASSES,
    paper.ZoodSingle,
    paper.ZoodEnsemble,
    paper.ZoodSelect,
    comparison.IRM,
    comparison.GroupDRO,
    comparison.Mixup,
    comparison.MMD,
    comparison.CORAL,
    comparison.SagNet,
    comparison.ARM,
    comparison.VREx,
    comparison.RSC,
    comparison.SWAD,
)
_ENSEMBLE_CLASSES = tuple(paper.create_ensemble_class(method_class) for method_class in _PAPER_CLASSES)

DEFAULT_METHODS = [method_class.name for method_class in _DEFAULT_CLASSES]  # a benchmark's methods, in order
METHODS = {method_class.name: method_class for method_class in (*_DEFAULT_CLASSES, *_ENSEMBLE_CLASSES)}


def resolve_method(method: object) -> Method:
    """Resolve a key of `METHODS`, a "module:Class" string, a subclass of `Method` or an instance to an instance."""
    if isinstance(method, str) and ":" in method:
        try:
            method = pkgutil.resolve_name(method)
        except (ImportError, AttributeError, ValueError) as error:
            raise ShiftzooError(f"Cannot import {method}: {summarize_error(error)}. Is it on PYTHONPATH?") from error
    elif isinstance(method, str):
        require_choice("method", method, METHODS)
        method = METHODS[method]
    if isinstance(method, type):
        method = method()
    if not isinstance(method, Method):
        raise ShiftzooError(f"{method!r} is not a method. Subclass shiftzoo.Method.")
    return method


def resolve_head(method: Method, head: str | None) -> str:
    """Validate the head type `head` for `method` and return it. None gives the method's default."""
    default_head = method.heads[0]
    head = head or default_head
    require_option("head", head, HEAD_TYPES)
    if head not in method.heads:
        raise ShiftzooError(f"The method {method.name} does not support `head={head!r}`. Use `head={default_head!r}`.")
    return head
