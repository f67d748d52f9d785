"""opkit's kernels under other libraries' names and calling conventions. Each member is loaded on first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opkit.compat import cuequivariance, deepspeed, nnpops, openfold, protenix

__all__ = ["cuequivariance", "deepspeed", "nnpops", "openfold", "protenix"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
