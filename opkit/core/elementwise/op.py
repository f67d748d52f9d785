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
from opkit.core.declare.declaration import Alias, Autocast, Declaration, Scalars, Spec, as_returned
from opkit.core.declare.domains import Domain, Reals, as_number, is_symbolic
from opkit.core.declare.layout import same_shape
from opkit.core.declare.tensors import shaped
from opkit.core.declare.workload import Workload
from opkit.core.elementwise import workloads as bench_rows
from opkit.core.elementwise.kernels import fits, most_axes
from opkit.core.elementwise.planner import ElementwisePlanner
from opkit.core.elementwise.rule import NUMBERS, Broadcasting, BroadcastingToOutputs, device_among
from opkit.core.folder.source import Source
from opkit.core.graph.formulas import Formulas
from opkit.core.graph.orders import Specs
from opkit.core.op import Op

Saves = Literal["inputs", "output", "nothing"] | Mapping[str, Sequence[str]]


class Elementwise(Op):
    """An op whose result at each place depends on the broadcast inputs at that place.

    Args:
        file: `__file__` of the op's mod.py.
        tensors: each tensor input's name and the values that it may hold.
        scalars: each scalar's name and domain.
        outputs: names for one output or more. The op then has `backward`, which gets a gradient for each, in place of
            `derivative` and `df`. It can neither save its output nor have `gates`.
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
        file: str | os.PathLike[str] | Source,
        tensors: Mapping[str, Reals],
        scalars: Mapping[str, Domain] | None = None,
        *,
        outputs: Sequence[str] | None = None,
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
        problem = None if outputs is None else _outputs_problem(outputs, [*tensors, *(scalars or {})], saves, gates)
        if problem := problem or _problem(tensors, saves):
            raise source.mistake(problem)
        passed = {name: Alias(output, partial(_passes_on, source, index)) for index, name in enumerate(tensors)}
        declaration = Declaration(
            source,
            self.family,
            {name: shaped("...", values=values, broadcasts=True) for name, values in tensors.items()},
            dict(scalars or {}),
            dict.fromkeys(outputs or (output,), shaped("...")),
            saves=() if saves == "nothing" else (output,) if saves == "output" else tuple(tensors),
            needs=saves if isinstance(saves, Mapping) else None,
            aliases=passed if saves == "nothing" and outputs is None else {},
            autocast=autocast,
        )
        if not most_axes(declaration):
            raise source.mistake(
                f"{len(tensors)} inputs, {len(declaration.saves)} saved tensors and {len(declaration.outputs)} outputs "
                "are too many tensors for the 4 KB of a kernel's parameters; split the op"
            )
        self.keep_kernel, self._names_outputs = keep_kernel, outputs is not None
        (formulas := Formulas(declaration, gives_slopes=outputs is None, gates=gates)).complete()
        rule = BroadcastingToOutputs(declaration) if self._names_outputs else Broadcasting(declaration, gates)
        super().__init__(rule, ElementwisePlanner(declaration, gates, self._names_outputs), baseline, workloads)
        self.binding.on_trace.append(Fusion(self.binding, keep_kernel).offer)
        self.derive_with(formulas, _derived)

    if TYPE_CHECKING:

        def __call__(self, *args: Any) -> Tensor: ...  # a tuple, where there are several outputs

    def checked_call(self, args: Sequence[Any], binding: Binding, key: object = None) -> Any:
        """Any tensor argument may be a Python number, as long as one is a tensor. A number promotes nothing."""
        tensors, scalars = [as_number(t) for t in args[: self._count]], args[self._count :]
        given = [t for t in tensors if isinstance(t, (Tensor, Proxy))]
        numbers = [t for t in tensors if isinstance(t, NUMBERS)]
        if not (given and numbers) or len(tensors) < self._count:
            return super().checked_call(args, binding, key)
        if all(isinstance(t, Tensor) and t.dim() == 0 for t in given):  # among these, a float64 would promote the rest
            lifted = [t.to(device_among(given)).unsqueeze(0) if isinstance(t, Tensor) else t for t in tensors]
            results = self(*lifted, *scalars)
            return as_returned([t.squeeze(0) for t in (results if isinstance(results, tuple) else (results,))])
        return self(*[_as_tensor(t) if isinstance(t, NUMBERS) else t for t in tensors], *scalars)

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        return self._workloads or bench_rows.default_workloads(self.declaration, self, function, self._names_outputs)

    rows = staticmethod(bench_rows.rows)


def _derived(source: Source, tensors: Specs, scalars: Mapping[str, Domain], outputs: Specs) -> Elementwise | None:
    if not fits(len(tensors), len(outputs), len(scalars)):
        return None
    return Elementwise(source, dict.fromkeys(tensors, Reals()), scalars, outputs=list(outputs))


def _problem(tensors: Mapping[str, Reals], saves: Saves) -> str | None:
    if isinstance(saves, Mapping):
        if set(saves) != set(tensors) or any(set(read) - set(tensors) for read in saves.values()):
            return f"saves must map each of {list(tensors)} to some of those names"
    elif saves not in ("inputs", "output", "nothing"):
        return f'saves must be "inputs", "output", "nothing" or a dict, not {saves!r}'
    return next((f"describe the tensor {n} with reals()" for n, v in tensors.items() if not isinstance(v, Reals)), None)


def _outputs_problem(outputs: Sequence[str], arguments: Sequence[str], saves: Saves, gates: bool) -> str | None:
    is_names = isinstance(outputs, (tuple, list)) and all(isinstance(name, str) for name in outputs)
    if not (is_names and 0 < len(set(outputs)) == len(outputs)):
        return f'outputs must be one or more distinct names, as in ("a", "b"), not {outputs!r}'
    if taken := {f"grad_{name}" for name in outputs} & set(arguments):
        return f"the names {sorted(taken)} are those of the outputs' gradients"
    if saves == "output":
        return 'with outputs=, saves must be "inputs", "nothing" or a dict'
    return "gates is for an op with a derivative; with outputs=, backward stops a gradient itself" if gates else None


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
