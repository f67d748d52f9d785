"""The cpu_kernel.py for one variant of a fused function."""

import ast
import builtins
import dis
import inspect
import sys
import textwrap
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from opkit.core.fuse import Fused, Kind, Variant
from opkit.core.graph import nodes, python, wrapping
from opkit.core.graph.tracing import trace
from opkit.errors import FormulaError

_TENSOR = "from torch import Tensor"


def parameters(variant: Variant) -> dict[str, str]:
    """Those of `forward`, with their annotations."""
    names = [*variant.op.tensors, *list(variant.op.scalars)[: len(variant.scalars)]]
    return {name: "Tensor" if name in variant.op.tensors else "float" for name in names}


def returned(count: int, is_tuple: bool) -> str:
    return f"tuple[{', '.join(['Tensor'] * count)}]" if is_tuple else "Tensor"


def cpu_kernel(fused: Fused, kinds: tuple[Kind, ...]) -> str:
    """With the function's own source if that stands alone, and else with its graph written out."""
    variant = fused.variant(kinds)
    has_masks = len(kinds) > len(fused.parameters)  # like draws and casts, opkit has changed these for the graph
    text = None if has_masks or variant.random or any(variant.graph.dtypes) else _own_text(fused, kinds)
    if text and _gives_the_graph(text, variant, kinds):
        return text
    row = next(iter(variant.op.tensors))
    text = wrapping.python(python.function("forward", parameters(variant), [({}, variant.graph)], row))
    return "\n".join([*python.imports(text), "", "", text])


def _own_text(fused: Fused, kinds: tuple[Kind, ...]) -> str | None:
    variant, function = fused.variant(kinds), fused.__wrapped__
    if (imports := _imports(function)) is None or (body := _body(function.__code__)) is None:
        return None
    graph, taken, positions = variant.graph, parameters(variant), [*variant.tensors, *variant.scalars]
    signature = ", ".join(f"{name}: {kind}" for name, kind in taken.items())
    head = wrapping.python(f"def forward({signature}) -> {returned(len(graph.results), graph.is_tuple)}:")
    if list(fused.parameters) == list(taken) and not any(graph.squeezed):
        return f"{imports}\n\n\n{head}\n{body}"
    names = dict(zip(positions, taken, strict=True))
    call = f"formula({', '.join(names.get(i) or literal(kind[0]) for i, kind in enumerate(kinds))})"
    lines = [f"return {call}{'.unsqueeze(-1)' * graph.squeezed[0]}"]
    if graph.is_tuple:
        results = [f"results[{i}]{'.unsqueeze(-1)' * squeezed}" for i, squeezed in enumerate(graph.squeezed)]
        lines = [f"results = {call}", f"return {', '.join(results)}{',' * (len(results) == 1)}"]
    outer = wrapping.python("".join(f"    {line}\n" for line in lines))
    return f"{imports}\n\n\ndef formula({', '.join(fused.parameters)}):\n{body}\n\n{head}\n{outer}"


def literal(value: Any) -> str:
    text = repr(value)
    if isinstance(value, str):
        return text if '"' in text or "\\'" in text else f'"{text[1:-1]}"'
    return f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _imports(function: Any) -> str | None:
    """None if it uses anything but torch and the standard library, which a folder could not count on."""
    instructions = list(_instructions(function.__code__))
    if function.__closure__ or any(each.opname == "IMPORT_NAME" for each in instructions):
        return None
    standard, of_torch = list[str](), list[str]()
    for name in sorted({each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}):
        if name not in function.__globals__ and hasattr(builtins, name):
            continue
        if not isinstance(module := function.__globals__.get(name), ModuleType):
            return None
        if (top := module.__name__.partition(".")[0]) != "torch" and top not in sys.stdlib_module_names:
            return None
        line = f"import {name}" if name == module.__name__ else f"import {module.__name__} as {name}"
        (of_torch if top == "torch" else standard).append(line)
    return "\n".join([*sorted(standard), *[""] * bool(standard), *sorted(of_torch), _TENSOR])


def _body(code: CodeType) -> str | None:
    """As it was written, without its docstring."""
    try:
        text = textwrap.dedent(inspect.getsource(code))
        definition = ast.parse(text).body[0]
    except (OSError, SyntaxError, IndexError):  # as for a function typed at a prompt, or a lambda within a call
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
        return None
    statements, lines = definition.body[ast.get_docstring(definition) is not None :], text.split("\n")
    start = statements[0].lineno - 1
    if lines[start].encode()[: statements[0].col_offset].strip():  # it shares a line with `def`
        return "".join(f"    {ast.unparse(each)}\n" for each in statements)
    while lines[start - 1].lstrip().startswith("#"):
        start -= 1
    return textwrap.indent(textwrap.dedent("\n".join(lines[start:])), "    ")


def _gives_the_graph(text: str, variant: Variant, kinds: tuple[Kind, ...]) -> bool:
    """It does not if the function's file has changed since it ran, or if it uses a submodule that nothing imports."""
    tensors = zip(variant.op.tensors, variant.tensors, strict=True)
    leaves = [nodes.tensor(name, kinds[position] != "per_row") for name, position in tensors]
    leaves += [nodes.scalar(name) for name in list(parameters(variant))[len(leaves) :]]
    names: dict[str, Any] = {"__name__": "cpu_kernel"}
    try:
        exec(text, names)
        return trace(names["forward"], leaves, along_rows=True).results == variant.graph.results
    except (SyntaxError, ImportError, FormulaError):
        return False
