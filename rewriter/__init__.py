"""Rewrite an ONNX model so that NVIDIA's DLA or a given TensorRT takes all of it.

The names in `__all__` are public, and nothing else is.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rewriter.api import check, rewrite
    from rewriter.errors import CheckError, InputError
    from rewriter.results import Report

__all__ = ["CheckError", "InputError", "Report", "check", "rewrite"]

_HOMES = {
    "CheckError": "errors",
    "InputError": "errors",
    "Report": "results",
    "check": "api",
    "rewrite": "api",
}


def __getattr__(name: str) -> object:
    """Import on first use, so that `onnx-rewrite --help` need not wait for onnx."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
