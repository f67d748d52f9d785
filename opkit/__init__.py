"""Custom PyTorch ops, one folder each. Everything here is loaded on first use, torch included."""

import importlib
import os

from opkit import _moved  # noqa: F401 (it forwards released paths)

__version__ = "0.1.0"

_EXPORTS = {
    "backend": "opkit.backends.selection",
    "debug": "opkit.backends.debugging",
    "fuse": "opkit.core.fuse",
    "load": "opkit.core.discovery",
    "register_all": "opkit.core.discovery",
    "OpkitError": "opkit.errors",
}
_HERE = os.path.dirname(__file__)
_SUBMODULES = [name.removesuffix(".py") for name in os.listdir(_HERE) if not name.startswith("_")]

RESERVED_NAMES = frozenset((*_EXPORTS, *_SUBMODULES))


def _op_names() -> list[str]:
    folder = os.path.join(_HERE, "ops")
    return [name for name in os.listdir(folder) if name[0] != "_" and os.path.isfile(f"{folder}/{name}/mod.py")]


def __getattr__(name: str) -> object:
    if name in _EXPORTS:
        value = getattr(importlib.import_module(_EXPORTS[name]), name)
    elif name in _SUBMODULES:
        value = importlib.import_module(f"opkit.{name}")
    elif name in _op_names():
        value = importlib.import_module("opkit.core.discovery").open_builtin(name).function
    else:
        raise AttributeError(f"module 'opkit' has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS, *_op_names()})
