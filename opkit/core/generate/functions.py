"""A whole op folder from a function."""

import inspect
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opkit.core.declare.domains import as_number
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import make_folder
from opkit.core.folder.source import describe_failure
from opkit.core.fuse import Fused, Kind, Variant
from opkit.core.generate.forward import cpu_kernel, literal, parameters, returned
from opkit.core.generate.missing import write_missing
from opkit.core.graph import nodes, wrapping
from opkit.errors import OpkitError, UsageError, describe_error

_DESCRIPTORS = "column", "element", "normal", "per_row", "reals", "row", "uniform"
_SPREAD = 4  # checks draw a number within this factor of its default


def find_function(place: str) -> Fused:
    """Runs the file of "FILE.py:FUNCTION" as an import would."""
    file, _, name = place.rpartition(":")
    if not (file and name.isidentifier()):
        raise UsageError(f"name the function as FILE.py:FUNCTION, not {place!r}")
    if not (path := Path(file).expanduser().resolve()).is_file():
        raise UsageError(f"there is no file {path}")
    module = sys.modules["_opkit_from"] = ModuleType("_opkit_from")
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise OpkitError(describe_failure(error, path.parent) or f"{path}: {describe_error(error)}") from error
    finally:
        sys.path.remove(str(path.parent))
    if not hasattr(module, name):
        raise UsageError(f"{path} does not define {name}")
    function = getattr(module, name)
    if not (isinstance(function, Fused) or inspect.isfunction(function)):
        raise UsageError(f"{name} in {path} must be a function, not {type(function).__name__}")
    return function if isinstance(function, Fused) else Fused(function)


def usual_kinds(fused: Fused) -> tuple[Kind, ...]:
    usual = fused.variant()
    return next(kinds for kinds, variant in fused.variants.items() if variant is usual)


def fixed_arguments(fused: Fused, kinds: tuple[Kind, ...]) -> dict[str, Any]:
    """Those that are None, a bool or a string. The folder's formula holds for these values alone."""
    return {name: kind[0] for name, kind in zip(fused.parameters, kinds, strict=False) if isinstance(kind, tuple)}


def new_op_from(fused: Fused, name: str, directory: Path, kinds: tuple[Kind, ...] | None = None) -> Path:
    """Make directory/name. With `kinds`, its op is declared exactly as that variant's, and so has the same kernels."""
    exact, kinds = kinds is not None, kinds or usual_kinds(fused)
    texts = {"mod.py": _mod(fused, kinds, name, exact), "cpu_kernel.py": cpu_kernel(fused, kinds)}
    with make_folder(name, directory, texts) as folder:
        write_missing(open_folder(folder).op.source)
    return folder


def _mod(fused: Fused, kinds: tuple[Kind, ...], name: str, exact: bool) -> str:
    variant, fixed = fused.variant(kinds), fixed_arguments(fused, kinds)
    family, arguments = variant.op.family.capitalize(), list(_declared(fused, kinds, exact))
    used = [each for each in _DESCRIPTORS if any(re.search(rf"\b{each}\(", text) for text in arguments)]
    used = sorted([*used, *["random_like"] * bool(variant.random)])
    declaration = f"_op = {family}(__file__, {', '.join(arguments)})"
    if len(declaration) > 120:
        lines = [wrapping.cxx(f"    {text},") for text in ("__file__", *arguments)]  # brackets are open, as in C++
        declaration = "\n".join([f"_op = {family}(", *lines, ")"])
    body = []
    for key, value in fixed.items():
        problem = literal(f"{name}: this op was made for {key}={value!r}")
        test = f"!= {literal(value)}" if isinstance(value, str) else f"is not {value}"
        body += [f"if {key} {test}:", f"    raise InputError({problem})"]
    body += _call(variant, _arguments(variant, list(fused.parameters)))
    head = f"def {name}{_signature(fused, kinds)} -> {returned(len(variant.graph.results), variant.graph.is_tuple)}:"
    summary = (inspect.getdoc(fused.__wrapped__) or "").partition("\n")[0].replace("\\", "\\\\").replace('"', '\\"')
    imports = ["from torch import Tensor", "", f"from opkit.core import {', '.join([family, *used])}"]
    imports += ["from opkit.errors import InputError"] * bool(fixed)
    function = [wrapping.python(head), *[f'    """{summary}"""'] * bool(summary)]
    function += [wrapping.python(f"    {line}") for line in body]
    imports = ["import torch"] * any("torch." in text for text in (*arguments, head, *body)) + imports
    return "\n".join([*imports, "", declaration, "", "", *function, ""])


def _declared(fused: Fused, kinds: tuple[Kind, ...], exact: bool) -> Iterator[str]:
    """The keyword arguments of the family's class."""
    variant = fused.variant(kinds)
    op, graph, defaults = variant.op, variant.graph, [each.default for each in fused.parameters.values()]
    if op.family == "elementwise":
        roles = ["reals()"] * len(variant.tensors)
    else:  # without a call, nothing tells a weight from a second row
        roles = [
            f"{kinds[i]}()" if exact or i == variant.tensors[0] else "row(broadcasts=True)" for i in variant.tensors
        ]
    drawn = [f"{spec.random.kind}()" for spec in op.tensors.values() if spec.random]
    roles += drawn if op.family == "elementwise" else [f"row({each})" for each in drawn]
    yield f"tensors={_mapping(op.tensors, roles)}"
    if numbers := list(parameters(variant))[len(roles) :]:
        yield f"scalars={_mapping(numbers, [_domain(as_number(defaults[i])) for i in variant.scalars])}"
    dtypes = [f"dtype={dtype}" if dtype else "" for dtype in graph.dtypes]
    if op.family == "rowwise":
        if graph.wide != (True,) or op.outputs != ("y",) or any(dtypes):
            roles = [f"{'row' if wide else 'per_row'}({dtype})" for wide, dtype in zip(graph.wide, dtypes, strict=True)]
            yield f"outputs={_mapping(op.outputs, roles)}"
    elif any(dtypes):
        yield f"outputs={_mapping(op.outputs, [f'element({dtype})' for dtype in dtypes])}"
    elif exact or graph.is_tuple or graph.detaches:
        yield f"outputs=[{', '.join(map(literal, op.outputs))}]"
    declared = {**op.tensors, **op.declaration.outputs}
    if constants := [name for name, spec in declared.items() if spec.constant and spec.is_floating]:
        yield f"constants=[{', '.join(map(literal, constants))}]"
    moving = [node for node, name in zip(graph.results, op.outputs, strict=True) if declared[name].differentiable]
    stopped = nodes.tensors_in(node for node in nodes.ordered(moving) if node.op == "detach")
    if graph.detaches and set(stopped) & set(op.declaration.variables):  # so its gradient is not its values' slope
        yield "surrogate=True"


def _arguments(variant: Variant, names: list[str]) -> list[str]:
    tensors = [names[i] + ".detach()" * (i in variant.constants) for i in variant.tensors]
    likes = [list(dict.fromkeys(names[i] for i in like)) for like in variant.random]
    models = [like[0] if len(like) == 1 else f"torch.broadcast_tensors({', '.join(like)})[0]" for like in likes]
    return [*tensors, *(f"random_like({model})" for model in models), *(names[i] for i in variant.scalars)]


def _mapping(names: Any, values: list[str]) -> str:
    return "{" + ", ".join(f'"{name}": {value}' for name, value in zip(names, values, strict=True)) + "}"


def _domain(default: Any) -> str:
    middle = default if type(default) in (int, float) and math.isfinite(default) else 1
    low, high = sorted((middle / _SPREAD, middle * _SPREAD)) if middle else (0, 1)
    return f"reals({float(low)!r}, {float(high)!r}, strict=False)"


class _Text(str):
    """Shows as it is in a signature."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _signature(fused: Fused, kinds: tuple[Kind, ...]) -> str:
    shown = []
    for each, kind in zip(fused.parameters.values(), kinds, strict=False):
        annotation = "float" if kind == "number" else "Tensor"
        if isinstance(kind, tuple):
            annotation = "None" if kind[0] is None else type(kind[0]).__name__.replace("dtype", "torch.dtype")
        default = as_number(each.default)
        if default is not each.empty:
            if not isinstance(default, int | float | str | torch.dtype | None):
                raise UsageError(
                    f"{fused.name}: the default of {each.name} must be a number, bool, string, dtype or None"
                )
            default = _Text(literal(default))
        shown.append(each.replace(annotation=_Text(annotation), default=default))
    return str(inspect.Signature(shown))


def _call(variant: Variant, arguments: list[str]) -> list[str]:
    graph, listed = variant.graph, ", ".join(arguments)
    kept = [not (wide or squeezed) for wide, squeezed in zip(graph.wide, graph.squeezed, strict=True)]
    if variant.op.family == "elementwise":
        call = f"_op({listed})"
    else:
        call = f"_op.along(-1, {listed}{', keepdim=True' * any(kept)})"
        if any(kept) and any(graph.squeezed):
            results = [f"results[{i}]{'.squeeze(-1)' * squeezed}" for i, squeezed in enumerate(graph.squeezed)]
            return [f"results = {call}", f"return {', '.join(results)}"]
    return [f"return ({call},)" if graph.is_tuple and len(kept) == 1 else f"return {call}"]
