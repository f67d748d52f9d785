"""Element-wise ops: the author gives scalar maths, and this gives shapes, dtypes, gradients and launches."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor
from torch.fx import Proxy

from opkit.core.binding.fusion import Fusion
from opkit.core.binding.operators import Binding
from opkit.core.declare.declaration import Alias, Autocast, Declaration, Scalars, Spec
from opkit.core.declare.domains import Domain, Reals, as_number, is_symbolic
from opkit.core.declare.layout import same_shape
from opkit.core.declare.tensors import shaped
from opkit.core.declare.workload import Workload
from opkit.core.elementwise import workloads as bench_rows
from opkit.core.elementwise.kernels import MOST_TENSORS
from opkit.core.elementwise.planner import ElementwisePlanner
from opkit.core.elementwise.rule import Broadcasting, device_among
from opkit.core.folder.source import Source
from opkit.core.op import Op

Saves = Literal["inputs", "output", "nothing"] | Mapping[str, Sequence[str]]

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)


class Elementwise(Op):
    """An op whose result at each place depends on the broadcast inputs at that place.

    Args:
        file: `__file__` of the op's mod.py.
        tensors: each tensor input's name and the values that it may hold.
        scalars: each scalar's name and domain.
        saves: what `derivative` and `df` receive, and so all that backward keeps alive: "inputs", "output" or
            "nothing". A mapping is "inputs" with detail: for each input, the inputs that its partial reads.
        gates: a partial of 0 stops even an infinite or NaN gradient, as torch's relu does.
        keep_kernel: Inductor calls op.cu too. By default it fuses cpu_kernel.py's formula with its neighbours.
        autocast: "float32" or "lower" casts the inputs under autocast; by default they stay as they are.
        baseline: the same op in eager torch, for `opkit bench`; by default cpu_kernel.py's `forward`.
        workloads: rows for `opkit bench`, in place of the family's.
    """

    family = "elementwise"

    def __init__(
        self,
        file: str | os.PathLike[str],
        tensors: Mapping[str, Reals],
        scalars: Mapping[str, Domain] | None = None,
        *,
        saves: Saves = "inputs",
        gates: bool = False,
        keep_kernel: bool = False,
        autocast: Autocast = None,
        baseline: Callable[..., Any] | None = None,
        workloads: Sequence[Workload] = (),
    ) -> None:
        source, output = Source.around(file), "output"
        while {output, f"grad_{output}"} & {*tensors, *(scalars or {})}:
            output += "_"
        if problem := _problem(tensors, saves):
            raise source.mistake(problem)
        passed = {name: Alias(output, partial(_passes_on, source, index)) for index, name in enumerate(tensors)}
        declaration = Declaration(
            source,
            self.family,
            {name: shaped("...", values=values, broadcasts=True) for name, values in tensors.items()},
            dict(scalars or {}),
            {output: shaped("...")},
            saves=() if saves == "nothing" else (output,) if saves == "output" else tuple(tensors),
            needs=saves if isinstance(saves, Mapping) else None,
            aliases=passed if saves == "nothing" else {},
            autocast=autocast,
        )
        self.keep_kernel = keep_kernel
        super().__init__(Broadcasting(declaration, gates), ElementwisePlanner(declaration, gates), baseline, workloads)
        self.binding.on_trace.append(Fusion(self.binding, keep_kernel).offer)

    if TYPE_CHECKING:

        def __call__(self, *args: Any) -> Tensor: ...

    def checked_call(self, args: Sequence[Any], binding: Binding, key: object = None) -> Any:
        """Any tensor argument may be a Python number, as long as one is a tensor. A number promotes nothing."""
        tensors, scalars = [as_number(t) for t in args[: self._count]], args[self._count :]
        given = [t for t in tensors if isinstance(t, (Tensor, Proxy))]
        numbers = [t for t in tensors if isinstance(t, _NUMBERS)]
        if not (given and numbers) or len(tensors) < self._count:
            return super().checked_call(args, binding, key)
        if all(isinstance(t, Tensor) and t.dim() == 0 for t in given):  # among these, a float64 would promote the rest
            lifted = [t.to(device_among(given)).unsqueeze(0) if isinstance(t, Tensor) else t for t in tensors]
            return self(*lifted, *scalars).squeeze(0)
        return self(*[_as_tensor(t) if isinstance(t, _NUMBERS) else t for t in tensors], *scalars)

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        return self._workloads or bench_rows.default_workloads(self.declaration, self, function)

    rows = staticmethod(bench_rows.rows)


def _problem(tensors: Mapping[str, Reals], saves: Saves) -> str | None:
    if isinstance(saves, Mapping):
        if set(saves) != set(tensors) or any(set(read) - set(tensors) for read in saves.values()):
            return f"saves must map each of {list(tensors)} to some of those names"
    elif saves not in ("inputs", "output", "nothing"):
        return f'saves must be "inputs", "output", "nothing" or a dict, not {saves!r}'
    if len(tensors) > MOST_TENSORS:
        return f"an element-wise op takes at most {MOST_TENSORS} tensors"
    return next((f"describe the tensor {n} with reals()" for n, v in tensors.items() if not isinstance(v, Reals)), None)


def _passes_on(source: Source, index: int, grad: Tensor, spec: Spec, scalars: Scalars) -> bool:
    """Whether the incoming gradient is an input's own: its partial is the number 1, and it was not broadcast."""
    slopes = source.cpu.derivative(*scalars)
    slopes = slopes if isinstance(slopes, (tuple, list)) else (slopes,)
    slope = slopes[index] if index < len(slopes) else None  # the formula reports a missing one
    return isinstance(slope, (int, float)) and slope == 1 and grad.dtype == spec[1] and same_shape(grad.shape, spec[0])


def _as_tensor(number: Any) -> Tensor:
    if is_symbolic(number):  # torch.compile keeps a symbol through a product, and freezes it in scalar_tensor
        return torch.ones((), dtype=torch.float64, device="cpu") * torch.sym_float(number)  # type: ignore[no-any-return]
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")
