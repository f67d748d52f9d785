"""Higher orders on kernels. An op's backward and its forward mode are ops of its own family, made when first needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkit.backends.selection import Backend
from opkit.backends.torch_private import run_eagerly
from opkit.build.target import default_compiler
from opkit.build.toolchain import find_compiler
from opkit.core.declare.declaration import Scalars, Tensors, Wanted
from opkit.core.declare.domains import Choice, Domain, Flag, Integers
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.tensors import TensorSpec, element, per_row, row
from opkit.core.folder.source import Source, Unfiled
from opkit.core.graph import python
from opkit.core.graph.derivatives import tangents
from opkit.core.graph.formulas import Formulas, compiled
from opkit.core.graph.nodes import ZERO, Node, make, rewritten, tensor, tensors_in, where
from opkit.core.graph.tracing import Graph
from opkit.errors import FormulaError, ToolchainError

Specs = Mapping[str, TensorSpec]
# The family's op for a source, its inputs, scalars and outputs; None if it cannot take so many tensors.
MakeOp = Callable[[Source, Specs, Mapping[str, Domain], Specs], Any]


class Derived(NamedTuple):
    op: Any
    positions: list[int]  # of its tensors, among those that it was asked for
    scalar_positions: list[int]

    def tensors(self, given: Tensors) -> list[Any]:
        return [given[position] for position in self.positions]

    def scalars(self, given: Scalars) -> tuple[Any, ...]:
        return tuple(given[position] for position in self.scalar_positions)


@dataclass(frozen=True)
class Whole:
    """The shape over which a backward runs. A derived op gives each gradient in that shape, before it is summed."""

    shape: Sequence[int]
    dtype: torch.dtype
    dim: int | None  # of the rows

    def _aligned(self, shape: Sequence[int], spec: TensorSpec) -> Sequence[int]:
        if self.dim is None or spec.extent != "column":
            return shape
        return [*shape, *[1] * (len(self.shape) - 1 - self.dim)]

    def is_summed(self, shape: Sequence[int], spec: TensorSpec) -> bool:
        return tuple(shape) != tuple(self.shape) and (self.dim is None or spec.extent != "per_row")

    def spread(self, grad: Tensor, spec: TensorSpec) -> Tensor:
        grad = grad if compute_dtype(grad.dtype) == compute_dtype(self.dtype) else grad.to(self.dtype)
        return (
            grad.view(self._aligned(grad.shape, spec)).expand(self.shape) if self.is_summed(grad.shape, spec) else grad
        )

    def summed(self, terms: Tensor, shape: Sequence[int], spec: TensorSpec) -> Tensor:
        return terms.sum_to_size(self._aligned(shape, spec)).view(shape) if self.is_summed(shape, spec) else terms


class Orders:
    def __init__(self, formulas: Formulas, make_op: MakeOp) -> None:
        self._formulas, self._op, self._make_op = formulas, formulas.op, make_op
        self._known: dict[object, Derived | None] = {}
        # The derived op's names must not meet the ones that a family makes, such as grad_<name>.
        self._numbers = {name: f"n{index}" for index, name in enumerate(formulas.scalars)}

    def obstacle(self) -> str | None:
        """Why the formula cannot be traced, so that torch evaluates its higher orders."""
        try:
            for options in self._formulas.all_options:
                self._formulas.backward(options)
                if not self._op.surrogate:  # which takes nothing from its forward
                    self._formulas.forward(options)
        except FormulaError as error:
            return str(error)
        return None

    def apply_to(self, backend: Backend, tensors: Tensors) -> bool:
        """Whether the call runs kernels now. A tracer must record only public operators, and so gets the formula."""
        kinds = {t.device.type for t in tensors if t is not None}
        return (
            backend.runs_kernels
            and ("cuda" in kinds or (kinds == {"cpu"} and backend.emulates))
            and run_eagerly(tensors)
        )

    def backward(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Derived | None:
        """The op from what backward reads to the wanted gradients."""
        absent, needed = tuple(t is None for t in reads), tuple(spec is not None for spec in wanted)
        return self._cached(self._make_backward, self._op.chosen_options(scalars), absent, needed)

    def forward_mode(self, moves: Tensors, scalars: Scalars) -> Derived | None:
        """The op from the inputs and then their tangents to the outputs and then theirs."""
        if self._op.surrogate:
            return None
        return self._cached(
            self._make_forward_mode, self._op.chosen_options(scalars), tuple(t is not None for t in moves)
        )

    def _cached(self, build: Callable[..., Derived | None], options: tuple[Any, ...], *details: Any) -> Derived | None:
        if (key := (build.__name__, options, details)) not in self._known:
            try:
                find_compiler(default_compiler())  # prebuilt PTX needs none, but holds no derived op
                self._known[key] = build(dict(zip(self._op.choices, options, strict=True)), *details)
            except (FormulaError, ToolchainError):  # `opkit check` and `opkit doctor` report these
                self._known[key] = None
        return self._known[key]

    def _make_backward(self, options: dict[str, Any], absent: Sequence[bool], needed: Sequence[bool]) -> Derived | None:
        op, formulas = self._op, self._formulas
        names = op.backward_reads[: len(op.outputs) + len(op.saves)]
        rename = ({name: f"t{index}" for index, name in enumerate(names)} | self._numbers).__getitem__
        results = formulas.backward(options, rename).results
        if formulas.gives_slopes:
            grad = formulas.leaf(names[0], rename)
            finite = make("abs", grad) < torch.inf
            results = tuple(
                (where(make("ne", s, 0) | finite, grad, 0) if formulas.gates else grad) * s for s in results
            )
        # An absent gradient is zero. Another absent tensor has its default, or feeds no gradient that is needed.
        lost = {i for i, name in enumerate(names) if absent[i] and (i < len(op.outputs) or not op.specs[name].optional)}
        zeros = {tensor(rename(names[index]), formulas.is_wide(names[index])) for index in lost}
        new = rewritten(results, lambda old, new: ZERO if old in zeros else new)
        gradients = dict(zip(op.variables, results, strict=True))
        kept = [
            (new[gradients[name]], self._result(name))
            for name, is_needed in zip(op.tensors, needed, strict=True)
            if is_needed
        ]
        used = tensors_in(node for node, _ in kept)
        specs = {index: self._input(name) for index, name in enumerate(names) if index not in lost}
        lead = next((i for i, spec in specs.items() if self._can_lead(spec)), None)
        if lead is None:  # the gradient is only a value of each row, spread along it
            return None
        return self._define("backward", {i: specs[i] for i in (lead, *specs) if i == lead or f"t{i}" in used}, kept)

    def _can_lead(self, spec: TensorSpec) -> bool:
        return spec.dtype is None and (not self._formulas.along_rows or (spec.extent == "row" and not spec.optional))

    def _input(self, name: str) -> TensorSpec:
        """A float may be of any dtype there, since it may be widened first."""
        spec = self._op.specs[name]
        return replace(spec, dtype=None) if spec.differentiable else spec

    def _result(self, name: str) -> TensorSpec:
        if not self._formulas.along_rows:
            return element()
        return row() if self._formulas.is_wide(name) else per_row()

    def _make_forward_mode(self, options: dict[str, Any], moving: Sequence[bool]) -> Derived | None:
        op, formulas, count = self._op, self._formulas, len(self._op.tensors)
        rename = ({name: f"t{index}" for index, name in enumerate(op.tensors)} | self._numbers).__getitem__
        forward = formulas.forward(options, rename)
        moved = {index + count: name for index, name in enumerate(op.tensors) if moving[index]}
        inputs = [formulas.leaf(name, rename) for name in moved.values()]
        moves = [formulas.leaf(name, {name: f"t{index}"}.__getitem__) for index, name in moved.items()]
        pushed = tangents(formulas.differentiable(forward), inputs, moves, list(map(formulas.is_wide, op.incoming)))
        results = [
            (node, replace(self._result(name), dtype=op.specs[name].dtype, constant=op.specs[name].constant))
            for name, node in zip(
                (*op.outputs, *op.incoming), (*forward.results[: len(op.outputs)], *pushed), strict=True
            )
        ]
        specs = dict(enumerate(op.tensors.values())) | {index: op.tensors[name] for index, name in moved.items()}
        return self._define("forward_mode", specs, results)

    def _define(
        self, kind: str, inputs: Mapping[int, TensorSpec], results: Sequence[tuple[Node, TensorSpec]]
    ) -> Derived | None:
        op = self._op
        tensors = {f"t{index}": spec for index, spec in inputs.items()}
        scalars = {
            self._numbers[n]: Integers(0, 1) if isinstance(domain, Flag) else domain  # the graph holds both branches
            for n, domain in self._formulas.scalars.items()
            if not isinstance(domain, Choice)
        }
        outputs = {f"r{i}": spec for i, (_, spec) in enumerate(results)}
        parameters = dict.fromkeys(tensors, "Tensor") | dict.fromkeys(scalars, "float")
        graph = Graph(tuple(node for node, _ in results))
        text, name = python.function("forward", parameters, [({}, graph)], next(iter(tensors))), f"{op.name}_{kind}"
        source = Unfiled(
            name,
            compiled(text, "forward", name),
            f"{name} {text} {tensors} {scalars} {outputs}",
            str(op.source.cpu.__file__),
        )
        passed = [index for index, domain in enumerate(op.scalars.values()) if not isinstance(domain, Choice)]
        return (made := self._make_op(source, tensors, scalars, outputs)) and Derived(made, list(inputs), passed)
