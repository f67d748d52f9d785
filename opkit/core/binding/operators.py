"""An op's operators, and its rules for autograd, torch.func, autocast and tracing.

`torch.library.custom_op` is not enough: it gives zeros under forward mode, and torch.func refuses it. So opkit has
its own kernel at the Autograd key. That records one autograd node whose backward is the fused kernel. Where a
transform must see inside the op, it runs derived ops (higher.py), or else the plain formula.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends import torch_private
from opkit.backends.selection import BACKENDS, Backend, chosen
from opkit.core.binding import registry, surrogate, tools
from opkit.core.binding.autograd import Call, Node, NodeAtOneLevel, recorder
from opkit.core.binding.registry import Kernels
from opkit.core.declare.declaration import Gradients, Scalars, Tensors, Wanted, as_listed, as_returned
from opkit.core.declare.dtypes import BY_CODE, DTYPES
from opkit.core.declare.rule import empties
from opkit.core.declare.sharding import any_dtensor
from opkit.core.formula.native import formula_only
from opkit.core.runner import Runner
from opkit.errors import UsageError

_BACKEND = "str _backend"
_loaded: dict[tuple[str, str], list["Binding"]] = {}  # every version of each public operator


class Binding:
    """Four operators, for an op whose callers get the results named `returned`.

    `public` has the op's own schema, and is all that an exported program records. The others serve torch.compile:
    `pinned` also takes the backend, so that a compiled backward runs what its forward ran; `forward_pass` also
    returns the statistics; `backward_pass` is the fused kernel. Their names hold a hash of the folder, so that no
    cache serves a graph from before an edit.
    """

    def __init__(self, runner: Runner, name: str, returned: Sequence[str]) -> None:
        self.runner, self.returned = runner, returned
        self.declaration = op = runner.declaration
        self.record, self.record_at_one_level = recorder(Node, name), recorder(NodeAtOneLevel, name)
        self.superseded = False  # the folder has been edited and loaded again, and `public` runs that version
        self.higher: Any = None
        self.on_trace: list[Callable[[], None]] = []

        tensors = [f"{registry.tensor_type(op, own)} {own}" for own in op.tensors]
        self._scalars = [f"{registry.schema_type(domain)} {own}" for own, domain in op.scalars.items()]
        self._arguments, outputs = [*tensors, *self._scalars], f"({', '.join('Tensor' for _ in returned)})"
        public = Kernels(self._run, self._fake, self._autograd, self._vmap, self._autocast)
        pinned = public._replace(fake=lambda *args: self._fake(*map(_guarded, args)))
        if runner.rule.may_count:  # a graph may break at it, and Dynamo then calls it
            pinned = Kernels._make(map(torch_private.hidden_from_dynamo, pinned))
        with registry.registering:
            self._namespace, self._private = registry.claim_namespace(op.source), f"_{name}_{op.source.digest}"
            versions = _loaded.setdefault((self._namespace, name), [])
            for earlier in versions:
                earlier.superseded = earlier.declaration.source.digest != op.source.digest
            versions.append(self)
            self.public = registry.define(self._namespace, name, self._arguments, outputs, public)
            self.pinned = registry.define(self._namespace, self._private, [*self._arguments, _BACKEND], outputs, pinned)
            self.forward_pass, self.backward_pass = self.define_passes("")

    def define_passes(self, tag: str) -> tuple[Any, Any]:
        space, name = self._namespace, self._private + tag
        state = ["Tensor?[] _reads", "SymInt[] _sizes", "int[] _ranks", "int[] _dtypes", *self._scalars]
        forward, backward = Kernels(self._run_all, self.fake_all), Kernels(self._run_backward, self.fake_backward)
        return (
            registry.define(space, f"{name}_forward", [*self._arguments, _BACKEND], "Tensor[]", forward),
            registry.define(space, f"{name}_backward", [*state, _BACKEND], "Tensor[]", backward),
        )

    def define_private(self, tag: str, tensors: Sequence[str], returns: str, kernels: Kernels) -> Any:
        """A further operator for torch.compile, which takes `tensors`, the op's scalars and the backend."""
        arguments = [*tensors, *self._scalars, _BACKEND]
        return registry.define(self._namespace, self._private + tag, arguments, returns, kernels)

    def exportable(self) -> Any:
        if self.superseded:
            raise UsageError(
                f"{self.declaration.name}: {self.declaration.source.folder} was edited and loaded again, so a traced "
                "or exported program would run that version; use the function from the last opkit.load"
            )
        return self.public

    def dispatch(self, tensors: Tensors, scalars: Scalars) -> Any:
        """A call that a mode, a transform or a tracer watches."""
        if tools.exports_onnx():
            return self._formula(self.declaration.autocasted(tensors), scalars)
        if torch.is_inference_mode_enabled() and any_dtensor(tensors):  # that mode skips the Autograd kernel
            return self._on_shards(*self.declaration.autocasted(tensors), *scalars)
        self._meet_flop_counters()
        if self.superseded and not (torch.compiler.is_exporting() or torch_private.jit_tracing()):
            return self.pinned(*tensors, *scalars, chosen.backend.name)
        return self.exportable()(*tensors, *scalars)

    def _meet_flop_counters(self) -> None:
        if (flops := self.declaration.flops) is None:
            return

        def forward(*args: Any, **result: Any) -> int:
            return flops(self.runner.rule.forward(*self.split(args)[1:]).for_flops())[0]

        def backward(*args: Any, **result: Any) -> int:
            return flops(self.runner.rule.backward(*split_backward(args)[1:]).for_flops())[1]

        counted = dict.fromkeys((self.public, self.pinned, self.forward_pass), forward)
        tools.teach_flop_counters({**counted, self.backward_pass: backward})

    def split(self, args: Sequence[Any]) -> tuple[Backend, Tensors, Scalars]:
        """The backend, the tensors and the scalars of a call to any of the forward operators."""
        middle, end = len(self.declaration.tensors), len(self._arguments)
        return BACKENDS[args[end]] if len(args) > end else chosen.backend, args[:middle], args[middle:end]

    def _called(self, args: Sequence[Any]) -> Any:
        return self.pinned if len(args) > len(self._arguments) else self.public

    def _run_all(self, *args: Any) -> list[Tensor]:
        backend, tensors, scalars = self.split(args)
        # The statistics of native_forward serve native_backward alone.
        with formula_only() if len(self.returned) > len(self.declaration.outputs) else nullcontext():
            return list(self.runner.forward(backend, tensors, self.declaration.accepted(scalars)))

    def fake_all(self, *args: Any) -> list[Tensor]:
        registry.tag_compile_cache()
        for tell in self.on_trace:
            tell()
        _, tensors, scalars = self.split(args)
        return empties(self.runner.rule.forward(tensors, scalars).traced(), tensors)

    def _run(self, *args: Any) -> Any:
        return as_returned(self._run_all(*args)[: len(self.returned)])

    def _fake(self, *args: Any) -> Any:
        return as_returned(self.fake_all(*args)[: len(self.returned)])

    def _formula(self, tensors: Tensors, scalars: Scalars) -> Any:
        named = zip(self.returned, self.runner.formula.results(tensors, scalars), strict=False)
        return as_returned([t if f"grad_{name}" in self.declaration.incoming else t.detach() for name, t in named])

    def _autograd(self, *args: Any) -> Any:
        called = self._called(args)
        args = tuple(map(_guarded, args)) if called is self.pinned else args
        backend, tensors, scalars = self.split(args)
        if any_dtensor(tensors):
            return self._on_shards(*args)
        self._meet_flop_counters()
        op, traced, wanted = self.declaration, called is self.pinned, self.declaration.wanted(tensors)
        if tools.exports_onnx():
            return self._formula(tensors, scalars)
        if op.incoming and torch_private.is_transformed(tensors, traced=traced):
            for name, tensor in op.present(tensors).items():
                if op.tensors[name].constant and torch_private.primal_and_tangent(tensor, traced)[1] is not None:
                    raise op.no_gradient_for(name)
            registry.tag_compile_cache()
            if op.surrogate:
                rest = args[len(tensors) :]
                return surrogate.transformed(self, lambda *own: called(*own, *rest), backend, tensors, scalars, traced)
            on_kernels = self.higher and not traced and self.higher.transformed(backend, tensors, scalars)
            return on_kernels if isinstance(on_kernels, Tensor | tuple) else self._formula(tensors, scalars)
        if wanted:
            return Call(self, backend, tensors, wanted, scalars).apply(tensors)
        with torch_private.below_autograd(), tools.shown_to_policies(self.pinned, self.public):
            return called(*args)

    def _on_shards(self, *args: Any) -> Any:
        from opkit.core.binding import shards

        _, tensors, scalars = self.split(args)
        called, rest = self._called(args), args[len(tensors) :]
        return shards.call(self.runner.rule, lambda *local: called(*local, *rest), len(self.returned), tensors, scalars)

    def _autocast(self, *args: Any) -> Any:
        tensors = self.declaration.autocasted(self.split(args)[1])
        with torch_private.without_autocast():
            return self._called(args)(*tensors, *args[len(tensors) :])

    def _vmap(self, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        _, tensors, scalars = self.split(args)
        called, rest, size = self._called(args), args[len(tensors) :], info.batch_size
        mapped = list(zip(tensors, dims, strict=False))
        op, rule, dims = self.declaration, self.runner.rule, dims[: len(tensors)]
        # A sample counts its random numbers from 0, and a kernel takes one value for a number.
        has_numbers = any(
            spec.is_number and dim is not None for spec, dim in zip(op.tensors.values(), dims, strict=True)
        )
        apart = op.is_random or op.mutates or has_numbers
        joined = None if apart else rule.batched(self.returned, size, tensors, dims, scalars)
        if joined is not None:
            outputs = called(*joined, *rest[len(scalars) :])
        elif size == 0:
            example = [t if dim is None else t.new_empty(t.shape[:dim] + t.shape[dim + 1 :]) for t, dim in mapped]
            outputs = as_returned(
                [t.new_empty(0, *t.shape) for t in self.fake_all(*example, *rest)[: len(self.returned)]]
            )
        else:  # one call for each sample
            each = [called(*[t if dim is None else t.select(dim, i) for t, dim in mapped], *rest) for i in range(size)]
            outputs = as_returned([torch.stack(parts) for parts in zip(*map(as_listed, each), strict=True)])
        return outputs, as_returned([0] * len(self.returned))

    def forward(self, backend: Backend, tensors: Tensors, scalars: Scalars) -> list[Tensor]:
        with torch_private.below_autograd(), tools.shown_to_policies(self.forward_pass, self.public):
            results: list[Tensor] = self.forward_pass(*tensors, *scalars, backend.name)
        return results

    def backward(self, backend: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        """Schemas have no nested lists, so `wanted` is flattened."""
        sizes = [size for spec in wanted if spec for size in spec[0]]
        ranks = [len(spec[0]) if spec else -1 for spec in wanted]
        dtypes = [DTYPES[spec[1]].code if spec else -1 for spec in wanted]
        arguments = list(reads), sizes, ranks, dtypes, *scalars, backend.name
        if is_dynamo_compiling():  # compiled autograd
            computed = iter(self.backward_pass(*arguments))
        else:
            self._meet_flop_counters()
            with torch_private.below_autograd():
                computed = iter(self.backward_pass(*arguments))
        return [next(computed) if spec else None for spec in wanted]

    def _run_backward(self, *args: Any) -> list[Tensor]:
        return [gradient for gradient in self.runner.backward(*split_backward(args)) if gradient is not None]

    def fake_backward(self, *args: Any) -> list[Tensor]:
        gradients = empties(self.runner.rule.backward(*split_backward(args)[1:]), args[0])
        return [gradient for gradient in gradients if gradient is not None]


def split_backward(args: Sequence[Any]) -> tuple[Backend, Tensors, Wanted, Scalars]:
    reads, sizes, ranks, dtypes, *scalars, backend = args
    remaining = iter(sizes)
    wanted = [
        (tuple(next(remaining) for _ in range(rank)), BY_CODE[dtype]) if rank >= 0 else None
        for rank, dtype in zip(ranks, dtypes, strict=True)
    ]
    return BACKENDS[backend], reads, wanted, tuple(scalars)


def _guarded(argument: Any) -> Any:
    """A symbolic float as its value, under a guard. Left to itself, Inductor's cache can freeze it without one."""
    if not isinstance(argument, torch.SymFloat):
        return argument
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        return float(argument)
    except GuardOnDataDependentSymNode:  # it has no value yet, and so cannot be frozen
        return argument
