"""`opkit.fuse`: an op from a plain function."""

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.torch_private import constant_to_dynamo
from opkit.core.declare import layout
from opkit.core.declare.domains import as_number, reals
from opkit.core.declare.random import Random, random_like
from opkit.core.declare.tensors import TensorSpec, column, element, per_row, row
from opkit.core.elementwise import Elementwise
from opkit.core.folder.source import Unfiled, is_op_name
from opkit.core.graph import cuda, nodes, python
from opkit.core.graph.formulas import compiled
from opkit.core.graph.functions import binder_of, frozen
from opkit.core.graph.tracing import Graph, trace
from opkit.core.graph.values import Value
from opkit.core.rowwise import Rowwise
from opkit.core.rowwise.kernels import RESERVED
from opkit.errors import InputError, InputTypeError, UsageError

# What an argument is. None, a bool, a string or a dtype stands for itself, as a 1-tuple, with a kernel of its own.
Kind = str | tuple[Any]
Masks = tuple[int, ...]  # the positions of boolean tensors
_ROLES: dict[str, Callable[[], TensorSpec]] = {"row": row, "column": column, "per_row": per_row}
_NUMBERS = (float, int, torch.SymFloat, torch.SymInt)

_fused: "WeakValueDictionary[str, Fused]" = WeakValueDictionary()
_serials = itertools.count()


class Variant(NamedTuple):
    """The op for one kind of call."""

    op: Any
    graph: Graph  # a call must not read it, since torch 2.7's Dynamo cannot
    tensors: tuple[int, ...]  # the positions of its arguments among the function's
    scalars: tuple[int, ...]
    constants: tuple[int, ...] = ()  # the tensors that the function only reads detached
    random: tuple[tuple[int, ...], ...] = ()  # for each random input, the tensors whose joint shape it has
    keeps_axis: tuple[bool, ...] = ()  # for each result: it was reduced with keepdim
    is_tuple: bool = False  # the function returns one

    def keys(self, given: Sequence[Any]) -> list[Tensor]:
        return [random_like(torch.broadcast_tensors(*[given[i] for i in like])[0]) for like in self.random]

    def detached(self, given: Sequence[Any]) -> list[Any]:
        return [each.detach() if i in self.constants else each for i, each in enumerate(given)]


def fuse(function: Callable[..., Any]) -> "Fused":
    """Make an op of a function of tensors, which then runs as one kernel in each direction.

    Tensor arguments broadcast, and numbers build no new kernel. The function may reduce along the last axis, and may
    return several tensors.

    >>> @fuse
    ... def snake(x, alpha=1.0):
    ...     return x + torch.sin(alpha * x) ** 2 / alpha
    >>> snake(torch.zeros(2))
    tensor([0., 0.])
    """
    return Fused(function)


class Fused:
    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isfunction(function):
            raise UsageError(f"opkit.fuse takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function)
        self.parameters = inspect.signature(function).parameters
        self.name = function.__name__ if is_op_name(function.__name__) else "fused"
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in self.parameters.values()):
            raise UsageError(f"{self.name}: a fused function must name each argument, with no *args or **kwargs")
        self._names = tuple(self.parameters)
        self._in_order = binder_of(function)
        self._serial = str(next(_serials))  # Dynamo would make a symbol of a number that changes
        self.variants: dict[tuple[Any, ...], Variant] = {}  # by the kinds, which the masks follow
        _fused[self._serial] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = [each if isinstance(each, Tensor) else as_number(each) for each in self._in_order(*args, **kwargs)]
        if not is_dynamo_compiling() and Value in map(type, given):  # it becomes a part of the formula that calls it
            return self.__wrapped__(*args, **kwargs)
        kinds = tuple([self._kind(each) for each in given])
        masks = tuple([i for i, each in enumerate(given) if kinds[i] == "tensor" and not each.is_floating_point()])
        if masks:
            given = self._with_float_masks(given, masks)
        variant = self._variant_for(kinds, masks)
        if variant.op is None:
            return self._along_rows(given, kinds, masks, variant)
        given = variant.detached(given) if variant.constants else given
        tensors = [given[i] for i in variant.tensors]
        results = variant.op(*tensors, *variant.keys(given), *[given[i] for i in variant.scalars])
        return (results,) if variant.is_tuple and isinstance(results, Tensor) else results

    def _kind(self, value: Any) -> Kind:
        if isinstance(value, Tensor):
            return "tensor"
        if value is None or isinstance(value, (bool, str, torch.dtype)):
            return (value,)
        if isinstance(value, _NUMBERS):
            return "number"
        raise InputTypeError(
            f"{self.name}: an argument must be a tensor, number, bool, string, dtype or None, "
            f"not {type(value).__name__}"
        )

    def _with_float_masks(self, given: list[Any], masks: Masks) -> list[Any]:
        """The families take only floats."""
        for i in masks:
            if given[i].dtype != torch.bool:
                raise InputTypeError(
                    f"{self.name}: {self._names[i]} has the dtype {given[i].dtype}; cast it to a floating-point one"
                )
        if not (floats := [t for t in given if isinstance(t, Tensor) and t.is_floating_point()]):
            raise InputTypeError(f"{self.name}: at least one argument must be a floating-point tensor")
        return [each.to(layout.promoted_dtype(floats)) if i in masks else each for i, each in enumerate(given)]

    def _variant_for(self, kinds: tuple[Kind, ...], masks: Masks) -> Variant:
        if not is_dynamo_compiling():
            return self.variant(kinds, masks)
        variant: Variant = getattr(self, _attribute_with(self._serial, kinds, masks))
        return variant

    def _along_rows(self, given: list[Any], kinds: tuple[Kind, ...], masks: Masks, traced: Variant) -> Any:
        """Each tensor gets the role that its shape allows."""
        tensors = [given[i] for i in traced.tensors]
        if not (shape := layout.broadcast_shape([t.shape for t in tensors])):
            shapes = ", ".join([str(tuple(t.shape)) for t in tensors])
            raise InputError(f"{self.name}: the shapes must broadcast to at least one axis, but are {shapes}")
        roles = [_role(t, shape) for t in tensors]
        if "row" not in roles:
            roles[roles.index("column")] = "row"
        remaining = iter(roles)
        variant = self._variant_for(tuple([next(remaining) if kind == "tensor" else kind for kind in kinds]), masks)
        by_position = dict(zip(traced.tensors, roles, strict=True))
        given, keys = variant.detached(given), variant.keys(given)
        if not all(layout.same_shape(key.shape, shape) for key in keys):
            raise InputError(f"{self.name}: it reduces, so its random numbers must have the whole shape {shape}")
        first, *others = [_in_role(given[i], by_position[i], shape) for i in variant.tensors]
        results = variant.op(
            first.to(layout.promoted_dtype(tensors)), *others, *keys, *[given[i] for i in variant.scalars], -1
        )
        results = results if isinstance(results, tuple) else (results,)
        shaped = [t.unsqueeze(-1) if variant.keeps_axis[i] else t for i, t in enumerate(results)]
        return tuple(shaped) if variant.is_tuple else shaped[0]

    def variant(self, kinds: tuple[Kind, ...] | None = None, masks: Masks = ()) -> Variant:
        """By default, that for tensors of one shape and the other arguments' defaults."""
        if kinds is None:
            kinds = tuple(map(self._usual_kind, self.parameters.values()))
            if self.variant(kinds).op is None:
                kinds = tuple("row" if kind == "tensor" else kind for kind in kinds)
        if (known := self.variants.get(kinds + masks)) is None:
            known = self.variants.setdefault(kinds + masks, self._build(kinds, masks))
        return known

    def _usual_kind(self, parameter: inspect.Parameter) -> Kind:
        if parameter.default is not parameter.empty:
            return self._kind(parameter.default)
        return "number" if parameter.annotation in (float, int, "float", "int") else "tensor"

    @property
    def source(self) -> str:
        """The CUDA that opkit has written for it."""
        text: str = self.variant().op.source.generated["op.cu"]
        return text

    def _build(self, kinds: tuple[Kind, ...], masks: Masks) -> Variant:
        """Where the function reduces and the tensors have no roles yet, the variant has no op."""
        names = _op_names(list(self.parameters))
        tensors = [i for i, kind in enumerate(kinds) if kind == "tensor" or kind in _ROLES]
        scalars = [i for i, kind in enumerate(kinds) if kind == "number"]
        if not tensors:
            raise InputTypeError(f"{self.name}: at least one argument must be a tensor")
        if "row" in kinds:  # the first tensor of a row-wise op gives the shape
            tensors.insert(0, tensors.pop(tensors.index(kinds.index("row"))))
        leaves = [nodes.tensor(names[i], kinds[i] != "per_row") for i in tensors] + [
            nodes.scalar(names[i]) for i in scalars
        ]
        call = self._by_position(kinds, [*tensors, *scalars], masks)
        graph = trace(call, leaves, along_rows=True, draws=True)
        if graph.uses_rows and "row" not in kinds:
            return Variant(None, graph, tuple(tensors), tuple(scalars))
        # The CPU runs the graph too. The function itself could read a global that has changed since it was traced.
        noise = {node.value: Random(kind) for node, (kind, _) in graph.random.items()}
        parameters = dict.fromkeys([*(names[i] for i in tensors), *noise], "Tensor")
        parameters |= {names[i]: "float" for i in scalars}
        text = python.function("forward", parameters, [({}, graph)], names[tensors[0]])
        forward, identity = compiled(text, "forward", self.name), f"{self.name} {kinds} {text} {graph.dtypes} {noise}"
        source = Unfiled(self.name, forward, identity, self.__wrapped__.__code__.co_filename)
        outputs = _op_names(
            [*names, *(f"y{i + 1}" if len(graph.results) > 1 else "y" for i in range(len(graph.results)))]
        )[len(names) :]
        numbers = {names[i]: reals() for i in scalars}
        constants = _constants(graph, [names[i] for i in tensors], outputs)
        results = list(zip(outputs, graph.wide, graph.dtypes, strict=True))
        op: Any
        if "row" in kinds:
            inputs = {names[i]: _ROLES[str(kinds[i])]() for i in tensors} | {n: row(each) for n, each in noise.items()}
            roles = {name: (row if wide else per_row)(dtype=dtype) for name, wide, dtype in results}
            op = Rowwise(source, inputs, numbers, outputs=roles, constants=constants)
        else:
            inputs = {names[i]: element() for i in tensors} | {name: element(each) for name, each in noise.items()}
            roles = {name: element(dtype=dtype) for name, _, dtype in results}
            op = Elementwise(source, inputs, numbers, outputs=roles, constants=constants)
        like: dict[str, tuple[int, ...]] = {names[i]: (i,) for i in tensors}
        for node, (_, model) in graph.random.items():
            like[node.value] = tuple(i for name in nodes.tensors_in([model]) for i in like[name])
        detached = tuple(i for i in tensors if names[i] in constants)
        keeps_axis = tuple(not (wide or squeezed) for wide, squeezed in zip(graph.wide, graph.squeezed, strict=True))
        random = tuple(like[name] for name in noise)
        return Variant(op, graph, tuple(tensors), tuple(scalars), detached, random, keeps_axis, graph.is_tuple)

    def _by_position(self, kinds: Sequence[Kind], positions: Sequence[int], masks: Masks) -> Callable[..., Any]:
        """The function, taking only the arguments at `positions`."""
        function, parameters = frozen(self.__wrapped__), list(self.parameters.values())
        count = sum(each.kind != each.KEYWORD_ONLY for each in parameters)

        def call(*values: Any) -> Any:
            given = [kind[0] for kind in kinds]
            for position, value in zip(positions, values, strict=True):
                given[position] = value != 0 if position in masks else value
            return function(*given[:count], **{parameters[i].name: given[i] for i in range(count, len(given))})

        call.origin = function  # type: ignore[attr-defined]
        return call

    def __reduce__(self) -> Any:
        """By name, as a function is. If that name is the plain function's, it is fused again."""
        named: Any = functools.reduce(
            lambda owner, part: getattr(owner, part, None),
            self.__qualname__.split("."),
            sys.modules.get(self.__module__),
        )
        return (fuse, (self.__wrapped__,)) if named is self.__wrapped__ else self.__qualname__

    def __repr__(self) -> str:
        return f"<fused function {self.__qualname__}>"


@constant_to_dynamo
def _attribute_with(serial: str, kinds: tuple[Kind, ...], masks: Masks) -> str:
    """Builds a variant outside Dynamo's trace, which then finds it as an attribute: its view of a dict would be old."""
    fused = _fused[serial]
    variant = fused.variant(kinds, masks)
    setattr(fused, name := f"_variant_{list(fused.variants).index(kinds + masks)}", variant)
    return name


def _constants(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> list[str]:
    """The outputs that `detach` cuts off from every input, and the inputs that it cuts off from every output."""

    def moved_by(result: nodes.Node) -> set[str]:
        reached = nodes.ordered([result], lambda node: node.op == "detach")
        return {node.value for node in reached if node.op == "tensor"} & set(inputs)

    moving = [moved_by(result) for result in graph.results]
    unreached = set(nodes.tensors_in(graph.results)).difference(*moving)
    still = [name for name, by in zip(outputs, moving, strict=True) if not by]
    return [*(name for name in inputs if name in unreached), *still] if graph.detaches else []


def _op_names(wished: Sequence[str]) -> list[str]:
    """Distinct names that an op may have, and C++ too."""
    names: list[str] = []
    for name in wished:
        name = re.sub(r"^(?=grad_|[^A-Za-z])", "a", re.sub(r"\W", "_", name, flags=re.ASCII))
        while name in names or name in RESERVED or cuda.identifier(name) != name or python.identifier(name) != name:
            name += "_"
        names.append(name)
    return names


def _role(tensor: Tensor, shape: Sequence[int]) -> str:
    if (not tensor.dim() or tensor.shape[-1] == 1) and shape[-1] != 1:
        return "per_row"
    return "column" if tensor.dim() == 1 < len(shape) else "row"


def _in_role(tensor: Tensor, role: str, shape: Sequence[int]) -> Tensor:
    if role == "per_row":
        return tensor.expand(*shape[:-1], 1).squeeze(-1)
    return tensor if role == "column" or layout.same_shape(tensor.shape, shape) else tensor.expand(shape)
