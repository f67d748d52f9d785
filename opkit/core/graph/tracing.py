"""Runs a formula once on traced values, which gives its graph."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opkit.core.graph.nodes import Node, as_node, make
from opkit.core.graph.values import READS_NUMBER, Tracing, Value
from opkit.core.graph.vocabulary import Refusal
from opkit.errors import FormulaError, describe_error

_CORE = Path(__file__).parent.parent
_NOT_THE_AUTHORS = f"{Path(torch.__file__).parent}/", f"{_CORE}/", "<frozen"


@dataclass(frozen=True)
class Graph:
    results: tuple[Node, ...]
    names: Mapping[Node, str] = field(default_factory=dict)  # that the formula gave to values
    wide: tuple[bool, ...] = ()  # for each result: it has a value for each column
    squeezed: tuple[bool, ...] = ()  # it was reduced without keepdim
    uses_rows: bool = False
    is_tuple: bool = False
    dtypes: tuple[torch.dtype | None, ...] = ()  # for each result: the one that the formula cast it to
    random: Mapping[Node, tuple[str, Node]] = field(default_factory=dict)  # each one's kind, and what it is like
    detaches: bool = False  # the formula itself stops a gradient

    def only(self, kept: Sequence[bool]) -> "Graph":
        by_result = {name: getattr(self, name) for name in ("results", "wide", "squeezed", "dtypes")}
        chosen: dict[str, Any] = {name: tuple(compress(each, kept)) for name, each in by_result.items()}
        return replace(self, **chosen)


def trace(
    function: Callable[..., Any], arguments: Sequence[Any], along_rows: bool, numbers: bool = False, draws: bool = False
) -> Graph:
    """Each Node among `arguments` becomes a traced value.

    With `numbers` a result may be a number, or None for 0. With `draws` the formula may draw random numbers.
    """
    graph, tracing = _run(function, arguments, Tracing(torch.float32, along_rows, draws), numbers)
    if not tracing.read_dtype:
        return graph
    other = _run(function, arguments, Tracing(torch.float64, along_rows, draws), numbers)[0]
    if other.results != graph.results:
        raise FormulaError(f"{definition(function)}: it gives another formula for each dtype; pass that as a number")
    # A cast to the dtype that the tensors claim shows only in the other trace.
    return replace(graph, dtypes=tuple(a or b for a, b in zip(graph.dtypes, other.dtypes, strict=True)))


@torch.inference_mode(False)  # both kinds of gradient are then on, unless the formula itself turns one off
def _run(
    function: Callable[..., Any], arguments: Sequence[Any], tracing: Tracing, numbers: bool
) -> tuple[Graph, Tracing]:
    values = [
        tracing.value(each, wide=each.varies, squeezed=False if each.has_tensor else None, shared=True)
        if isinstance(each, Node)
        else each
        for each in arguments
    ]
    try:
        returned = function(*values)
    except (Exception, Refusal) as error:
        raise FormulaError(_described(error, function)) from None
    is_tuple = isinstance(returned, tuple | list)
    listed = (returned or [None]) if is_tuple else [returned]
    results = [_result(each, tracing, function, numbers) for each in listed]
    names = {
        value.node: name
        for frame in tracing.frames
        for name, value in frame.f_locals.items()
        if isinstance(value, Value) and value.node.args
    }
    tracing.frames.clear()
    nodes = tuple(make("real", each.node) if each.node.is_condition else each.node for each in results)
    wide, squeezed = tuple(each.wide for each in results), tuple(bool(each.squeezed) for each in results)
    dtypes = tuple(torch.bool if each.node.is_condition else each.stored for each in results)
    graph = Graph(nodes, names, wide, squeezed, tracing.used_rows, is_tuple, dtypes, tracing.random, tracing.detached)
    return graph, tracing


def _described(error: BaseException, function: Callable[..., Any]) -> str:
    passed = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in passed if not frame.filename.startswith(_NOT_THE_AUTHORS)]
    problem = str(error) if isinstance(error, Refusal) else describe_error(error)
    if any(Path(frame.filename) == _CORE / "op.py" for frame in passed):
        frames = [frame for frame in frames if Path(frame.filename).name != "mod.py"]
        problem = "a formula cannot call opkit's own ops; call torch's function, or one that is fused"
    elif "meta tensor" in problem:  # torch has read a traced value in C++
        problem = READS_NUMBER
    return f"{frames[-1].filename}:{frames[-1].lineno}: {problem}" if frames else f"{definition(function)}: {problem}"


def _result(value: Any, tracing: Tracing, function: Callable[..., Any], numbers: bool) -> Value:
    if isinstance(value, Value):
        if numbers or not value.is_number:
            return value
        kind = "a number"
    elif numbers and isinstance(value, int | float | None):
        return tracing.value(as_node(value or 0))
    else:
        kind = "a tensor of its own" if isinstance(value, Tensor) else type(value).__name__
    raise FormulaError(f"{definition(function)}: it must return tensors made from its arguments, not {kind}")


def definition(function: Callable[..., Any]) -> str:
    """Its file and line."""
    code = getattr(getattr(function, "origin", function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)
