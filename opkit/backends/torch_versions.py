"""What differs between the versions of torch that opkit runs on. No other module asks for torch's version."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from opkit.backends.torch_private import exporting_by_flags
from opkit.errors import OpkitError

if torch.__version__ < "2.7":
    raise OpkitError(f"opkit needs torch 2.7 or later, and this is {torch.__version__}")

_BEFORE_2_8, _BEFORE_2_9 = torch.__version__ < "2.8", torch.__version__ < "2.9"

MM_TAKES_OUT_DTYPE = not _BEFORE_2_8

# From 2.14, clamp, fmax and fmin share a gradient between tensors that tie, and a value at a number's bound gets none.
SHARES_TIES = torch.__version__ >= "2.14"

# Before 2.8 Inductor promises an operator only the order of its inputs' strides. It asserts the strides of the results.
KEEPS_STRIDES = torch.Tag.needs_fixed_stride_order if _BEFORE_2_8 else torch.Tag.needs_exact_strides


def tf32_allowed() -> bool:
    """Whether torch's fp32 products on a GPU may use TF32. From 2.9 the older flag raises if the newer one was set."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.allow_tf32 if _BEFORE_2_9 else matmul.fp32_precision == "tf32")


@contextmanager
def allowing_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    name, allowed = ("allow_tf32", True) if _BEFORE_2_9 else ("fp32_precision", "tf32")
    previous = getattr(matmul, name)
    setattr(matmul, name, allowed)
    try:
        yield
    finally:
        setattr(matmul, name, previous)


def guard_or_false(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental import symbolic_shapes  # slow to import, and loaded by whoever made the condition

    if not _BEFORE_2_8:
        return symbolic_shapes.guard_or_false(condition)
    try:
        return True if condition else False  # noqa: SIM210 (that Dynamo cannot trace `bool`)
    except symbolic_shapes.GuardOnDataDependentSymNode:
        return False


def statically_known_true(condition: bool | torch.SymBool) -> bool:
    from torch.fx.experimental import symbolic_shapes

    if _BEFORE_2_8 and torch.compiler.is_dynamo_compiling():  # which cannot trace the function, so this adds a guard
        return True if condition else False  # noqa: SIM210
    return symbolic_shapes.statically_known_true(condition)


is_exporting = torch.compiler.is_exporting if torch.__version__ >= "2.13" else exporting_by_flags()
