"""Classifiers that work in the next domain, from a zoo of pretrained models."""

import lazy_loader

# The names in __init__.pyi are imported on first use, since PyTorch takes seconds and `--help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
