"""Element-wise ops: the author gives scalar maths, and this gives shapes, dtypes, gradients and launches."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor
from torch.fx import Proxy

from opkit.core.binding.fusion import Fusion
from opkit.core.binding.operators import Binding
from opkit.core.declare.declaration import (
    Autocast,
    Declaration,
    as_listed,
    as_returned,
    number_as_tensor,
)
from opkit.core.declare.domains import Domain, Reals, as_number
from opkit.core.declare.effects import with_effects
from opkit.core.declare.gradients import by_slope_of_one
from opkit.core.declare.random import Random
from opkit.core.declare.tensors import TensorSpec, element
from opkit.core.declare.workload import Workload
from opkit.core.elementwise import workloads as bench_rows
from opkit.core.elementwise.kernels import fits, most_axes, takes_lists
from opkit.core.elementwise.lists import Lists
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
        tensors: each tensor input's name and the values that it may hold: reals(), or element(), number(), uniform()
            or normal().
        scalars: each scalar's name and domain.
        outputs: names for one output or more. The op then has `backward`, which gets a gradient for each, in place of
            `derivative` and `df`. It can neither save its output nor have `gates`. A mapping gives each an element().
        constants: the inputs and outputs that have no gradient. docs/effects.md explains this and the next two.
        surrogate: the derivative in cpu_kernel.py is the definition, though it is not that of `forward`.
        mutates: the inputs that get new values, which `forward` returns after the outputs.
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
        tensors: Mapping[str, Reals | Random | TensorSpec],
        scalars: Mapping[str, Domain] | None = None,
        *,
        outputs: Sequence[str] | Mapping[str, TensorSpec] | None = None,
        constants: Sequence[str] = (),
        surrogate: bool = False,
        mutates: Sequence[str] = (),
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
        if outputs is not None and (problem := _outputs_problem(outputs, [*tensors, *(scalars or {})], saves, gates)):
            raise source.mistake(problem)
        names_outputs = outputs is not None or bool(mutates)
        if not isinstance(outputs, Mapping):
            outputs = dict.fromkeys(outputs or (() if mutates else (output,)), element())
        inputs, results = with_effects(source, _specs(source, tensors), _specs(source, outputs), constants, mutates)
        variables = [name for name, spec in inputs.items() if not spec.constant]
        if problem := _saves_problem(list(inputs), variables, saves):
            raise source.mistake(problem)
        if not variables or all(spec.constant for spec in results.values()):
            saves, variables = "nothing", []
        saved = () if saves == "nothing" else (output,) if saves == "output" else tuple(tensors)
        passed = {
            name: by_slope_of_one(source, output, index, len(saved))
            for index, name in enumerate(variables)
            if not (names_outputs or (saves[name] if isinstance(saves, Mapping) else saved))
        }
        declaration = Declaration(
            source,
            self.family,
            inputs,
            dict(scalars or {}),
            {name: replace(spec, broadcasts=False) for name, spec in results.items()},
            saves=saved,
            needs=saves if isinstance(saves, Mapping) else None,
            aliases=passed,
            autocast=autocast,
            surrogate=surrogate,
            mutates=tuple(mutates),
        )
        if not most_axes(declaration):
            raise source.mistake(
                f"{len(tensors)} inputs, {len(declaration.saves)} saved tensors and {len(declaration.outputs)} outputs "
                "are too many tensors for the 4 KB of a kernel's parameters; split the op"
            )
        self._written = tuple(declaration.written.values())  # as torch 2.7's Dynamo can read it
        self.keep_kernel, self._names_outputs = keep_kernel, names_outputs
        declaration = (formulas := Formulas(declaration, gives_slopes=not names_outputs, gates=gates)).complete()
        rule = BroadcastingToOutputs(declaration) if self._names_outputs else Broadcasting(declaration, gates)
        super().__init__(rule, ElementwisePlanner(declaration, gates, self._names_outputs), baseline, workloads)
        if not (declaration.mutates or declaration.is_random):  # Inductor has no cheap form of either
            self.binding.on_trace.append(Fusion(self.binding, keep_kernel).offer)
        self.derive_with(formulas, _derived)
        self._lists = Lists(self) if takes_lists(declaration) else None

    if TYPE_CHECKING:

        def __call__(self, *args: Any) -> Tensor: ...  # a tuple, where there are several outputs

    def checked_call(self, args: Sequence[Any], binding: Binding, key: object = None) -> Any:
        """Any tensor argument may be a Python number, as long as one is a tensor. A number promotes nothing."""
        tensors, scalars = [as_number(t) for t in args[: self._count]], args[self._count :]
        if self._lists is not None and any(isinstance(t, (list, tuple)) for t in tensors):
            return self._lists(args)
        own = [i for i, spec in zip(range(len(tensors)), self.tensors.values(), strict=False) if spec.dtype is None]
        given = [tensors[i] for i in own if isinstance(tensors[i], (Tensor, Proxy))]
        numbers = [i for i in own if isinstance(tensors[i], NUMBERS) and i not in self._written]
        if not (given and numbers) or len(tensors) < self._count:
            return super().checked_call(args, binding, key)
        if all(isinstance(t, Tensor) and t.dim() == 0 for t in given):  # among these, a float64 would promote the rest
            for i in own:
                if isinstance(tensors[i], Tensor):
                    stays = i in self._written  # or the write would go to a copy
                    tensors[i] = (tensors[i] if stays else tensors[i].to(device_among(given))).unsqueeze(0)
            if any(isinstance(t, Tensor) and t.dim() for i, t in enumerate(tensors) if i not in own):
                return self(*tensors, *scalars)
            return as_returned([t.squeeze(0) for t in as_listed(self(*tensors, *scalars))])
        return self(*[number_as_tensor(t) if i in numbers else t for i, t in enumerate(tensors)], *scalars)

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        return self._workloads or bench_rows.default_workloads(self.declaration, self, function, self._names_outputs)

    rows = staticmethod(bench_rows.rows)


def _derived(source: Source, tensors: Specs, scalars: Mapping[str, Domain], outputs: Specs) -> Elementwise | None:
    if not fits(len(tensors), len(outputs), len(scalars)):
        return None
    return Elementwise(source, tensors, scalars, outputs=outputs)


def _specs(source: Source, described: Mapping[str, Reals | Random | TensorSpec]) -> dict[str, TensorSpec]:
    specs = {name: element(each) if isinstance(each, Reals | Random) else each for name, each in described.items()}
    for name, spec in specs.items():
        if not (isinstance(spec, TensorSpec) and (spec.is_number or (spec.layout == "..." and not spec.optional))):
            raise source.mistake(f"describe the tensor {name} with reals(), element(), number(), uniform() or normal()")
    return {name: spec if spec.is_number else replace(spec, broadcasts=True) for name, spec in specs.items()}


def _saves_problem(tensors: list[str], variables: list[str], saves: Saves) -> str | None:
    if isinstance(saves, Mapping):
        if not set(variables) <= set(saves) <= set(tensors) or any(set(read) - set(tensors) for read in saves.values()):
            return f"saves must map each of {variables} to some of {tensors}"
    elif saves not in ("inputs", "output", "nothing"):
        return f'saves must be "inputs", "output", "nothing" or a dict, not {saves!r}'
    return None


def _outputs_problem(outputs: Collection[str], arguments: Sequence[str], saves: Saves, gates: bool) -> str | None:
    is_names = isinstance(outputs, (tuple, list, Mapping)) and all(isinstance(name, str) for name in outputs)
    if not (is_names and 0 < len(set(outputs)) == len(outputs)):
        return f'outputs must be one or more distinct names, as in ("a", "b"), not {outputs!r}'
    if taken := {f"grad_{name}" for name in outputs} & set(arguments):
        return f"the names {sorted(taken)} are those of the outputs' gradients"
    if saves == "output":
        return 'with outputs=, saves must be "inputs", "nothing" or a dict'
    return "gates is for an op with a derivative; with outputs=, backward stops a gradient itself" if gates else None
