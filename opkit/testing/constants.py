"""The numbers at which a formula changes its behaviour. Random values almost never hit them."""

import ast
import inspect
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from opkit.backends.torch_private import EagerMode
from opkit.core.op import Op
from opkit.testing.cases import Case
from opkit.testing.trial import Trial

_EQUALITIES = ("eq", "ne")
_THRESHOLDS = ("lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max", "hardtanh", "threshold", "softplus")
_SHRINKS = ("softshrink", "hardshrink")
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")  # their targets come second, and ignore_index last
_COPIES = ("_to_copy", "clone", "_unsafe_view")
_MOST = 16  # of each kind, since each may cost a case


def written_constants(op: Op) -> list[float]:
    """The numbers in cpu_kernel.py's comparisons, which is where it branches on a scalar."""
    module, found = op.source.cpu, []
    for comparison in ast.walk(ast.parse(inspect.getsource(module))):
        for node in ast.walk(comparison) if isinstance(comparison, ast.Compare) else ():
            value: Any = vars(module).get(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
            if _is_number(value):
                found += [value, -value]
    return list(dict.fromkeys(found))[:_MOST]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


class Compared(EagerMode):
    """What the formula compares tensors with, in one run of a case."""

    def __init__(self, op: Op, case: Case) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers: list[float] = []
        self.markers: dict[int, list[float]] = {}  # by integer input: what it is tested to equal, as an ignore_index
        with suppress(Exception), torch.no_grad():  # the checks report a formula that raises, with its input
            trial = Trial(op, case, "reference")
            self._integers = [
                (t, i) for i, t in enumerate(trial.tensors) if t is not None and not t.is_floating_point()
            ]
            with self:
                op.formula(*trial.tensors, *trial.scalars)
        self.numbers = list(dict.fromkeys(self.numbers))[:_MOST]

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _LOSSES:
            self._note_markers(args[1], args[-1:])
        elif name in (*_EQUALITIES, *_THRESHOLDS, *_SHRINKS):
            self.numbers += filter(_is_number, args)
            if name in _EQUALITIES:
                self._note_markers(args[0], args[1:])
        elif (func.is_view or name in _COPIES) and isinstance(result, Tensor):
            self._integers += [(result, index) for tensor, index in self._integers if tensor is args[0]]
        return result

    def _note_markers(self, compared: Tensor, values: Sequence[Any]) -> None:
        for index in {index for tensor, index in self._integers if tensor is compared}:
            self.markers.setdefault(index, []).extend(filter(_is_number, values))
