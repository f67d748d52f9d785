"""The tensors that a formula gets while it is traced. They hold a node, and no numbers."""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import Tensor

from opkit.backends.torch_private import bare_tensor, in_custom_function
from opkit.core.declare.dtypes import DTYPES
from opkit.core.graph import nodes
from opkit.core.graph.nodes import ONE, WIDTH, Node
from opkit.core.graph.rows import Row
from opkit.core.graph.vocabulary import POINTWISE, SYNONYMS, Refusal, truth

_WRITE = "it writes to an input, or to a tensor that shares memory; make a new value, as in `x = x + 1`"
_AXIS = "a formula may reduce only along its last axis; write dim=-1"
_SHAPE = "a formula may read only the size of its last axis, as `x.shape[-1]` or `x.shape[-1:]`"
READS_NUMBER = "it turns a value into a Python number; use torch's functions and operators, as in `x ** 0.5`"
_FIXED_DTYPE = "it casts to a fixed dtype, which only a result may: opkit works in fp32 or fp64 and rounds once"
_KEEP_DTYPE = "detach", "squeeze", "unsqueeze"
_RANDOM = {"rand_like": "uniform", "randn_like": "normal"}
_REFUSED = {
    "__bool__": "it branches on a value, which a kernel only knows later; use torch.where, or pass a bool or a string",
    **dict.fromkeys(
        ("__float__", "__int__", "__index__", "__complex__", "__array__", "__format__", "item", "tolist", "numpy"),
        READS_NUMBER,
    ),
    **dict.fromkeys(("max", "min"), "use amax or amin along the last axis, or maximum or minimum of two values"),
    "__setitem__": "it writes to a part of a tensor; use torch.where",
    **dict.fromkeys(("dim", "ndim", "numel", "__len__"), _SHAPE),
}
_OPERATORS = "add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_IN_PLACE = {f"__i{name}__": name for name in _OPERATORS}
# In torch, these may give the same memory back.
_VIEWS = {"detach", "data", "contiguous", "pos", "positive", "to", "type", "type_as", "float", "double"}
_VIEWS |= {"expand_as", "broadcast_tensors", "squeeze", "unsqueeze", "getitem"}
_ALIASES = {"axis": "dim", "keepdims": "keepdim", "ord": "p", "x": "input", "x1": "input", "y": "other", "x2": "other"}
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"bool": torch.bool, "int": torch.int32, "long": torch.int64}
# After the input, in torch's order. Others are (dim, keepdim).
_POSITIONS = {
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), ("dim", "unbiased", "keepdim")),
    **dict.fromkeys(("softmax", "log_softmax", "softmin"), ("dim", "dtype")),
    **dict.fromkeys(("norm", "vector_norm"), ("p", "dim", "keepdim")),
    **dict.fromkeys(("cosine_similarity", "vecdot"), ("other", "dim", "eps")),
    "normalize": ("p", "dim", "eps"),
    "layer_norm": ("normalized_shape", "weight", "bias", "eps", "cudnn_enable"),
    "rms_norm": ("normalized_shape", "weight", "eps"),
}


@dataclass
class Tracing:
    """One run of a formula."""

    dtype: torch.dtype  # that its tensors claim
    along_rows: bool  # whether it may reduce
    draws: bool = False  # whether it may draw random numbers
    random: dict[Node, tuple[str, Node]] = field(default_factory=dict)
    detached: bool = False
    read_dtype: bool = False
    used_rows: bool = False
    frames: dict[FrameType, None] = field(default_factory=dict)  # whose local names are kept

    def value(
        self, node: nodes.Operand, *, wide: bool = False, squeezed: bool | None = None, shared: bool = False
    ) -> "Value":
        value: Value = bare_tensor(Value)
        node = nodes.as_node(node)
        value.node = node if torch.is_grad_enabled() else nodes.as_node(POINTWISE["detach"](node))
        self.detached |= not torch.is_grad_enabled()
        value.tracing, value.wide, value.squeezed, value.shared = self, wide, squeezed, shared
        return value

    def require_rows(self) -> None:
        if not self.along_rows:
            raise Refusal("an element-wise formula sees one value at a time; declare the op with Rowwise")
        self.used_rows = True


class _Shape:
    """Only its last size is known."""

    def __init__(self, value: "Value") -> None:
        self._value = value

    def __getitem__(self, index: object) -> Any:
        if index not in (-1, slice(-1, None)) or self._value.squeezed is not False:
            raise Refusal(_SHAPE)
        self._value.tracing.require_rows()
        width = self._value.tracing.value(WIDTH) if self._value.wide else 1
        return width if index == -1 else (width,)

    def _refuse(self, *_: object) -> NoReturn:
        raise Refusal(_SHAPE)

    __eq__ = __hash__ = __len__ = _refuse


class Value(Tensor):
    tracing: Tracing
    node: Node
    wide: bool  # its last axis is the row's; otherwise that has the size 1
    squeezed: bool | None  # a reduction has taken its last axis. A number has None.
    shared: bool  # it is an input, or in torch it would share memory with another tensor
    stored: torch.dtype | None = None  # it was cast to this
    is_rounded = False  # by that cast, so it can only be returned

    @property
    def is_number(self) -> bool:
        return self.squeezed is None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(eps, float)` takes the branch that it takes on the CPU."""
        return Value if not self.is_number else int if self.node is WIDTH else float

    def __hash__(self) -> int:
        if self.is_number:  # no dict or set would hold it
            raise Refusal(READS_NUMBER)
        return id(self)

    def __str__(self) -> str:
        if self.is_number:
            raise Refusal(READS_NUMBER)
        return repr(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a traced value>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        options = {name: option for name, option in (kwargs or {}).items() if not name.startswith("_")}
        given = [each for each in (*args, *options.values()) if isinstance(each, Tensor)]
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if not all(isinstance(each, Value) for each in given):
            raise Refusal("it uses a tensor that is not one of its arguments; pass that in, or use a Python number")
        values: list[Value] = given  # type: ignore[assignment]
        if not values:
            raise _unknown(name)
        if any(each.is_rounded for each in values) and name not in _KEEP_DTYPE:
            raise Refusal(_FIXED_DTYPE)
        if options.pop("out", None) is not None:
            raise Refusal("it writes to out=; use the value that the function returns")
        if name == "__bool__" and values[0].node is WIDTH:  # an empty row runs the same code as any other
            return True
        if name in ("max", "min") and len(values) == 2:
            name += "imum"
        if name in _REFUSED:
            raise Refusal(_REFUSED[name])
        writes = options.pop("inplace", False) or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        name = _IN_PLACE.get(name, name).strip("_").removeprefix("special_").removeprefix("linalg_")
        if name == "where" and func is not torch.where:  # the method's own tensor comes first
            args = [*args[1:2], args[0], *args[2:]] if len(args) > 1 else [options.pop("condition"), args[0]]
        if in_custom_function():
            raise Refusal("it calls an autograd.Function, whose backward a trace would miss; use detach, or a folder")
        _note_frames(values[0].tracing, sys._getframe(1))
        result = _apply(SYNONYMS.get(name, name), values, args, options)
        if name in _KEEP_DTYPE:
            result.stored, result.is_rounded = values[0].stored, values[0].is_rounded
        values[0].tracing.detached |= name in ("detach", "data")
        if name in _VIEWS:
            for each in (*values, *(result if isinstance(result, tuple) else [result])):
                each.shared = True
        return _written(values[0], result) if writes else result


def _written(target: Value, result: Value) -> Value:
    """`y += 1` changes every name for that tensor, as in torch. A Python number is never changed."""
    if target.is_number:
        return result
    if target.shared or target.wide != result.wide or not torch.is_grad_enabled():
        raise Refusal(_WRITE)
    target.node = result.node
    return target


def _note_frames(tracing: Tracing, frame: FrameType | None) -> None:
    while frame is not None and (module := frame.f_globals.get("__name__")) != "opkit.core.graph.tracing":
        if not f"{module}.".startswith(("torch.", "opkit.core.")):
            tracing.frames[frame] = None
        frame = frame.f_back


def _unknown(name: str) -> Refusal:
    return Refusal(f"opkit cannot trace `{name}`; write it with the functions that docs/formulas.md lists")


def _apply(name: str, values: list[Value], args: Sequence[Any], options: dict[str, Any]) -> Any:
    first, tracing = values[0], values[0].tracing
    if name in Row.REDUCING | Row.SPREADING | Row.NORMS:
        return _along_row(name, values, args, options)
    if name in _RANDOM:
        return _drawn(first, _RANDOM[name], args, options)
    if name in POINTWISE:
        _check_dtype(tracing, options.pop("dtype", None))
        return _like(values, _called(name, POINTWISE[name], args, options))
    if name in ("to", "type", "type_as", *_CASTS):
        return _cast(first, [_CASTS[name]] if name in _CASTS else [*args[1:], *options.values()])
    if name == "dtype":
        tracing.read_dtype = True
        return torch.bool if first.node.is_condition else tracing.dtype
    if name in ("shape", "size"):
        return _Shape(first)[(*args[1:], *options.values())[0]] if len(args) + len(options) > 1 else _Shape(first)
    if name in ("broadcast_tensors", "expand_as"):
        results = tuple(_like(values, value.node) for value in values)
        return results if name == "broadcast_tensors" else results[0]
    if name == "new_tensor" and not options and isinstance(args[1], int | float):
        return tracing.value(_operand(args[1]))
    if name in ("new_full", "new_zeros", "new_ones") and not options and args[1] == ():
        return tracing.value(_operand(args[2]) if name == "new_full" else float(name == "new_ones"))
    if (name, (*args[1:], *options.values())) in (("unsqueeze", (-1,)), ("getitem", ((..., None),))) and first.squeezed:
        return tracing.value(first.node, squeezed=False)
    if name == "squeeze" and (*args[1:], *options.values()) == (-1,) and first.squeezed is False and not first.wide:
        return tracing.value(first.node, squeezed=True)
    raise _unknown(name)


def _cast(value: Value, targets: Sequence[Any]) -> Value:
    if len(targets) != 1 or not isinstance(target := targets[0], torch.dtype | Value):
        raise Refusal("a formula may cast only as in `mask.to(x.dtype)`; its tensors are on one device already")
    if target.node.is_condition if isinstance(target, Value) else target is torch.bool:
        return _like([value], truth(value.node))
    dtype = value.tracing.dtype if isinstance(target, Value) else target
    if dtype not in DTYPES:
        raise Refusal(f"opkit has no kernels for {dtype}")
    value.tracing.read_dtype |= not isinstance(target, Value)
    if value.node.is_condition:  # 0 and 1 are exact in every dtype
        result = _like([value], nodes.make("real", value.node))
    else:
        result = _like([value], value.node if dtype.is_floating_point else nodes.make("trunc", value.node))
    if dtype != value.tracing.dtype:
        result.stored, result.is_rounded = dtype, not value.node.is_condition
    return result


def _drawn(like: Value, kind: str, args: Sequence[Any], options: dict[str, Any]) -> Value:
    tracing = like.tracing
    if not tracing.draws:
        raise Refusal(f"a folder's formula draws no random numbers; declare an input with {kind}() in mod.py")
    if len(args) != 1 or options or not like.wide or not like.node.has_tensor:
        raise Refusal("a formula may draw only as in `torch.rand_like(x)`, for an x that is not reduced")
    node = nodes.tensor(f"noise_{len(tracing.random)}_")
    tracing.random[node] = kind, like.node
    return _like([like], node)


def _check_dtype(tracing: Tracing, dtype: torch.dtype | None) -> None:
    """The formula is then traced in the other precision too, where a fixed dtype shows."""
    tracing.read_dtype |= dtype is not None
    if dtype not in (None, tracing.dtype):
        raise Refusal(_FIXED_DTYPE)


def _operand(argument: Any) -> Any:
    return argument.node if isinstance(argument, Value) else argument


def _called(name: str, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    operands, named = [_operand(each) for each in args], {key: _operand(each) for key, each in options.items()}
    if operands and not isinstance(operands[0], Node):
        operands[0] = nodes.as_node(operands[0])
    try:
        inspect.signature(function).bind(*operands, **named)
    except TypeError as error:
        raise Refusal(f"opkit cannot trace `{name}` with these arguments ({error})") from None
    return function(*operands, **named)


def _like(values: Sequence[Value], node: nodes.Operand) -> Value:
    """A result in the shape that `values` broadcast to."""
    ranks = {value.squeezed for value in values} - {None}
    if len(ranks) > 1:
        raise Refusal("it combines a reduced value with one that still has its last axis; reduce with keepdim=True")
    return values[0].tracing.value(node, wide=any(value.wide for value in values), squeezed=next(iter(ranks), None))


def _along_row(name: str, values: list[Value], args: Sequence[Any], options: dict[str, Any]) -> Any:
    options = {_ALIASES.get(key, key): option for key, option in options.items()}
    options = dict(zip(("input", *_POSITIONS.get(name, ("dim", "keepdim"))), args, strict=False)) | options
    input: Value = options.pop("input")
    input.tracing.require_rows()
    _check_dtype(input.tracing, options.pop("dtype", None))
    options.pop("cudnn_enable", None)
    keepdim = options.pop("keepdim", False)
    axes = options.pop("normalized_shape" if name in Row.NORMS else "dim", -1 if name == "vecdot" else None)
    if isinstance(axes, _Shape):  # it may have several axes
        raise Refusal(_SHAPE)
    axes = axes if isinstance(axes, list | tuple) else [axes]
    if (
        len(axes) != 1
        or input.squeezed is not False
        or not (name in Row.NORMS or (type(axes[0]) is int and axes[0] == -1))
    ):
        raise Refusal(_AXIS)
    wide = _like(values, ONE).wide if "other" in options else input.wide
    found = _called(name, getattr(Row(WIDTH if wide else ONE), name), [input], options)
    if name not in Row.REDUCING:
        return _like(values, found)
    if isinstance(found, tuple):
        return tuple(input.tracing.value(node, squeezed=not keepdim) for node in found)
    return input.tracing.value(found, squeezed=not keepdim)
