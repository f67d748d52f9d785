"""The graphs of a declared op's cpu_kernel.py, and the parts of its folder that follow from them."""

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opkit.core.declare.declaration import Alias, Declaration
from opkit.core.declare.domains import Choice, Flag, Integers
from opkit.core.declare.gradients import by_slope_of_one, is_alike
from opkit.core.graph import cuda, nodes, python, wrapping
from opkit.core.graph.derivatives import gradients
from opkit.core.graph.nodes import ONE, WIDTH, Node, ordered, tensors_in
from opkit.core.graph.tracing import Graph, definition, trace
from opkit.core.graph.writing import indented
from opkit.core.kernel import abi
from opkit.errors import FormulaError

Options = Mapping[str, Any]  # a value for each `one_of` scalar
Rename = Callable[[str], str]


class Formulas:
    """For an element-wise or row-wise op. With `gives_slopes`, its cpu_kernel.py has `derivative` for `backward`."""

    def __init__(self, declaration: Declaration, gives_slopes: bool = False, gates: bool = False) -> None:
        self.op, self.source, self.gives_slopes, self.gates = declaration, declaration.source, gives_slopes, gates
        self.along_rows = declaration.family == "rowwise"
        self.scalars = {
            name: domain for name, domain in declaration.scalars.items() if not self.along_rows or name != "dim"
        }
        self.backward_name = "derivative" if gives_slopes else "backward"
        self.backward_reads = [*([] if gives_slopes else declaration.incoming), *declaration.saves]
        self.all_options = [
            dict(zip(declaration.choices, each, strict=True)) for each in declaration.option_combinations()
        ]
        self._unread: set[str] = set()

    def is_wide(self, name: str) -> bool:
        return self.op.specs[name].extent not in ("per_row", "number") or not self.along_rows

    def leaf(self, name: str, rename: Rename = str) -> Node:
        if name in self.scalars:
            return nodes.scalar(rename(name))
        if self.op.keeps_integers(name):
            raise FormulaError(f"{self.source.cpu.__file__}: {name} holds integers, and opkit traces only floats")
        return nodes.tensor(rename(name), self.is_wide(name))

    def forward(self, options: Options, rename: Rename = str) -> Graph:
        """The outputs, and then the statistics."""
        for name in self.op.outputs:
            self.leaf(name)
        return self._traced("forward", [*self.op.tensors, *self.scalars], list(self.op.results), options, rename)

    def backward(self, options: Options, rename: Rename = str) -> Graph:
        """For each input that is no constant its gradient, or with `gives_slopes` its partial derivative."""
        names = [*self.backward_reads, *self.scalars]
        function = self.source.cpu_function(self.backward_name)
        if self.along_rows and "width" in inspect.signature(function).parameters:
            names.append("width")
        return self._traced(self.backward_name, names, self.op.variables, options, rename)

    def _traced(self, what: str, names: Sequence[str], results: list[str], options: Options, rename: Rename) -> Graph:
        flags = [name for name, domain in self.scalars.items() if isinstance(domain, Flag) and name not in options]
        if flags:  # the formula may branch on one, so it is traced both ways
            on, off = (self._traced(what, names, results, {**options, flags[0]: v}, rename) for v in (True, False))
            is_on = nodes.make("ne", self.leaf(flags[0], rename), 0)
            chosen = tuple(nodes.where(is_on, a, b) for a, b in zip(on.results, off.results, strict=True))
            return replace(on, results=chosen, names={**off.names, **on.names})
        special = {**options, "width": WIDTH} if self.along_rows else options
        arguments = [special[name] if name in special else self.leaf(name, rename) for name in names]
        graph = trace(self.source.cpu_function(what, names), arguments, self.along_rows, numbers=what != "forward")
        where = f"{definition(self.source.cpu_function(what))}: {what}"
        if what != "forward" and len(graph.results) == len(self.op.tensors):  # it has a None for each constant
            graph = graph.only([name in results for name in self.op.tensors])
        if len(graph.results) != len(results):
            raise FormulaError(
                f"{where} must return one value for each of {results}, but it returned {len(graph.results)}"
            )
        for name, wide, squeezed in zip(results, graph.wide, graph.squeezed, strict=True):
            if squeezed or (wide and not self.is_wide(name)):
                raise FormulaError(f"{where} must give {name} one value for each row, reduced with keepdim=True")
        for name, node, dtype in zip(results, graph.results, graph.dtypes, strict=True):
            is_mask = node.op == "real"  # which every dtype holds exactly
            if not (is_mask or dtype in (None, self.op.specs[name].dtype)):
                raise FormulaError(f"{where} gives {name} the dtype {dtype}, which mod.py must declare for it")
        if not self.along_rows and any(node.op == "rounded" for node in ordered(graph.results)):
            raise FormulaError(f"{where}: opkit generates `rounded` only in a row-wise op")
        return graph

    def complete(self) -> Declaration:
        """Give the source a derivative and a kernel where its author has not. Returns what is then known of the op."""
        source, op = self.source, self.op
        if op.lacks_gradient(self.backward_name):
            graphs = [(options, self._derived(options)) for options in self.all_options]
            text = source.generated["cpu_kernel.py"] = wrapping.python(self._derivative_text(graphs))
            setattr(
                source.cpu, self.backward_name, compiled(text, self.backward_name, f"{source.name}-{source.digest}")
            )
            op = replace(op, aliases={**self._passed_on([graph for _, graph in graphs]), **op.aliases})
        if "op.cu" in source.missing:
            source.generated["op.cu"] = wrapping.cxx(self._kernel_text())
        return replace(op, unread=frozenset(self._unread))

    def _passed_on(self, graphs: Sequence[Graph]) -> dict[str, Alias]:
        """The inputs whose gradient may be an incoming one, as that of a residual is."""
        op, aliases = self.op, {}
        for index, name in enumerate(op.variables):
            found = {graph.results[index] for graph in graphs}
            if self.gives_slopes and not any(node.has_tensor for node in found):
                aliases[name] = by_slope_of_one(self.source, next(iter(op.outputs)), index, len(op.saves))
            for output in () if self.gives_slopes else op.outputs:
                if f"grad_{output}" in op.incoming and found == {self.leaf(f"grad_{output}")}:
                    aliases[name] = Alias(output, is_alike)
        return aliases

    def differentiable(self, forward: Graph) -> list[Node]:
        """The outputs that have a gradient."""
        return [
            node for node, spec in zip(forward.results, self.op.outputs.values(), strict=False) if spec.differentiable
        ]

    def _derived(self, options: Options) -> Graph:
        op, forward = self.op, self.forward(options)
        seeds = [ONE] if self.gives_slopes else [self.leaf(name) for name in op.incoming]
        outputs, wide = self.differentiable(forward), [self.is_wide(name) for name in op.incoming]
        names = dict(forward.names)
        found = gradients(outputs, seeds, [self.leaf(name) for name in op.variables], wide, names)
        for name, gradient in zip(op.variables, found, strict=True):
            names.setdefault(gradient, f"grad_{name}")
            kept = {*op.incoming, *(op.needs[name] if op.needs else op.saves)}
            if lacking := sorted(set(tensors_in([gradient])) - kept):
                raise self.source.mistake(
                    f"the derived gradient of {name} reads {' and '.join(lacking)}, which saves= leaves out; "
                    f"save the inputs, or write {self.backward_name}() in cpu_kernel.py"
                )
        return Graph(tuple(found), names)

    def _derivative_text(self, graphs: Sequence[tuple[Options, Graph]]) -> str:
        parameters = dict.fromkeys(self.backward_reads, "Tensor")
        parameters |= {name: type(domain.example).__name__ for name, domain in self.scalars.items()}
        if any(WIDTH in ordered(graph.results) for _, graph in graphs):
            parameters["width"] = "int"
        return python.function(self.backward_name, parameters, graphs, numbers=not self.along_rows)

    def _kernel_text(self) -> str:
        functions = self._row_functions() if self.along_rows else self._elementwise_functions()
        text, family = "\n\n".join("\n".join(indented(lines, 2)) for lines in functions), self.op.family
        headers = [family, *(h for h, names in cuda.HEADERS.items() if any(f"opkit::{n}(" in text for n in names))]
        symbols = ", ".join(map(self.source.symbol, self.op.directions))
        includes = "".join(f"#include <opkit/{header}.cuh>\n" for header in sorted(headers))
        return f"{includes}\nstruct Op {{\n{text}\n}};\n\nOPKIT_{family.upper()}(Op, {symbols})\n"

    def _integers(self) -> list[str]:
        return [name for name, domain in self.scalars.items() if isinstance(domain, Integers)]

    def _elementwise_functions(self) -> list[list[str]]:
        numbers, functions = [name for name, domain in self.scalars.items() if not isinstance(domain, Choice)], []
        for name, reads, graph_for, several in (
            ("f", list(self.op.tensors), self.forward, "opkit::values"),
            ("df" if self.gives_slopes else "backward", self.backward_reads, self.backward, "opkit::partials"),
        )[: len(self.op.directions)]:
            names, integers = [*reads, *numbers], self._integers()
            graphs = [cuda.for_kernel(graph_for(options)) for options in self.all_options]
            body = self._by_option([cuda.elementwise_body(graph, names, integers, several) for graph in graphs])
            parameters = ", ".join(f"{'long long' if n in integers else 'T'} {cuda.identifier(n)}" for n in names)
            result = "T" if len(graphs[0].results) == 1 else "auto"
            functions.append(_function(f"template <class T> __device__ static {result} {name}({parameters})", body))
        return functions

    def _row_functions(self) -> list[list[str]]:
        op, integers, forwards, backwards = self.op, self._integers(), [], []
        self._unread = set(op.saves)
        for options in self.all_options:
            forward = self.forward(options)
            kept = zip(op.statistics, forward.results[len(op.outputs) :], strict=True)
            known = {node: self.leaf(name) for name, node in kept if node.args}
            forwards.append(cuda.RowBody(cuda.for_kernel(forward), self._targets(op.results), integers))
            if op.has_backward:
                backward, targets = self.backward(options), self._targets(f"grad_{name}" for name in op.variables)
                self._unread -= set(tensors_in(backward.results))
                backwards.append(cuda.RowBody(cuda.for_kernel(backward, known), targets, integers))
        counts = [max((body.reductions for body in bodies), default=0) for bodies in (forwards, backwards)]
        self.source.cuda.REDUCTIONS = tuple(counts)  # type: ignore[attr-defined]
        functions = [["using T = opkit::config::Real;"]]
        for name, bodies, count in zip(map(str.lower, op.directions), (forwards, backwards), counts, strict=False):
            idle = "row.sum([](auto) { return 0; });  // every option must make as many reductions"
            lines = self._by_option([[idle] * (count - body.reductions) + body.lines for body in bodies])
            head = f"template <class Row, class Values> __device__ static void {name}(Row& row, Values& v)"
            functions.append(_function(head, lines))
        return functions

    def _targets(self, names: Any) -> list[str]:
        return [f"{'e' if self.is_wide(name) else 'v'}.{name}" for name in names]

    def _by_option(self, bodies: Sequence[list[str]]) -> list[str]:
        if all(body == bodies[0] for body in bodies):
            return bodies[0]
        lines = []
        for index, (options, body) in enumerate(zip(self.all_options, bodies, strict=True)):
            condition = " && ".join(map(_variant_test, options, options.values()))
            test = f"if constexpr ({condition}) " if index + 1 < len(bodies) else ""
            lines += [f"{'} else ' * bool(index)}{test}{{", *indented(body, 2)]
        return [*lines, "}"]


def _variant_test(name: str, value: object) -> str:
    if isinstance(value, str):
        return f"variant::{name}_{abi.identifier(value)}"
    return f"variant::{name} == {str(value).lower()}"


def _function(head: str, body: Sequence[str]) -> list[str]:
    if len(body) == 1 and len(head) + len(body[0]) < 112:
        return [f"{head} {{ {body[0]} }}"]
    return [f"{head} {{", *indented(body, 2), "}"]


def compiled(text: str, name: str, label: str) -> Callable[..., Any]:
    """The function `name` of generated Python, whose lines tracebacks can show."""
    text, path = "\n".join([*python.imports(text), text]), f"<{name} of {label}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    names: dict[str, Any] = {"__name__": label}
    exec(compile(text, path, "exec"), names)
    function: Callable[..., Any] = names[name]
    return function
