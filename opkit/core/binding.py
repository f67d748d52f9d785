"""How an op appears to torch: its schemas, and its rules for autograd, torch.func, autocast and tracing.

`torch.library.custom_op` is not enough: it gives zeros under forward mode, and torch.func refuses it. So opkit has
its own kernel at the Autograd key. That runs the plain formula whenever a transform must see inside the op, and
otherwise records one autograd node whose backward is the fused kernel.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import config, is_dynamo_compiling
from torch.library import Library

import opkit
from opkit.backends import torch_private
from opkit.backends.selection import chosen
from opkit.backends.torch_versions import KEEPS_STRIDES
from opkit.core import tools
from opkit.core.abi import FLOATS
from opkit.core.domains import Choice, Domain, Integers
from opkit.core.sharding import any_dtensor
from opkit.core.source import Source, enclosing_packages, is_op_name, path_tag
from opkit.errors import UsageError

if TYPE_CHECKING:
    from opkit.core.op import Gradients, Op, Plan, Scalars, Tensors, Wanted

Spec = tuple[Sequence[int], torch.dtype]

registering = threading.RLock()  # held while an op claims its names and defines its operators

_owners: dict[tuple[str, str], Path] = {}
_operators: dict[tuple[str, str], _Operator] = {}


class _Operator:
    """One torch operator. Loading its folder again points it at the new Binding."""

    def __init__(self, namespace: str, name: str, signature: str, binding: Binding) -> None:
        self.signature, self.binding = signature, binding
        self.library = Library(namespace, "FRAGMENT")
        self.library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, KEEPS_STRIDES))
        self.overload = getattr(getattr(torch.ops, namespace), name).default

    def route(self, method: str) -> Callable[..., Any]:
        return lambda *args: getattr(self.binding, method)(*args)

    def implement(self, real: str, fake: str) -> None:
        self.library.impl(self.overload, self.route(real), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self.route(fake), lib=self.library)

    def add_transforms(self) -> None:
        self.library.impl(self.overload, self.route("_autograd"), "Autograd")
        torch.library.register_vmap(self.overload, self.route("_vmap"), lib=self.library)
        for key in ("AutocastCPU", "AutocastCUDA"):
            self.library.impl(self.overload, self.route("_autocast"), key)


class Binding:
    """The four operators of an op.

    `public` has the op's own schema, and is all that an exported program records. The others serve torch.compile:
    `pinned` also takes the backend, so that a compiled backward runs what its forward ran; `_forward` also returns
    the statistics; `_backward` is the fused kernel. Their names hold a hash of the folder, so that no cache serves
    a graph from before an edit.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        name, returned, node = self._form()
        self._returned = len(returned)
        self._namespace = _claim_namespace(op.source)
        self.record = torch_private.bare_apply.__get__(None, type(name, (node,), {}))
        _compile_tags[op.source.folder] = op.source.digest
        self.superseded = False  # the folder has been edited and loaded again, and `public` runs that version
        self._earlier: list[Binding] = []

        tensors = [f"Tensor{'?' if name in op.optional else ''} {name}" for name in op.tensors]
        scalars = [f"{_schema_type(domain)} {name}" for name, domain in op.scalars.items()]
        arguments, backend = [*tensors, *scalars], "str _backend"
        outputs = f"({', '.join('Tensor' for _ in returned)})"
        state = ["Tensor?[] _grads", "Tensor?[] _saved", "SymInt[] _sizes", "int[] _ranks", "int[] _dtypes"]
        private = f"_{name}_{op.source.digest}"

        if earlier := _operators.get((self._namespace, name)):
            earlier.binding.supersede(self)
        self.public = self._define(name, arguments, outputs, "_run", "_fake", transforms=True)
        self.pinned = self._define(private, [*arguments, backend], outputs, "_run", "_fake_pinned", transforms=True)
        self._pass_arguments = [*arguments, backend], [*state, *scalars, backend]
        self._forward, self._backward = self._define_passes(private)

    def supersede(self, later: Binding) -> None:
        for binding in (self, *self._earlier):
            binding.superseded = binding.op.source.digest != later.op.source.digest
        later._earlier = [self, *self._earlier]

    def exportable(self) -> Any:
        if self.superseded:
            raise UsageError(
                f"{self.op.name}: {self.op.source.folder} was edited and loaded again, so a traced or exported "
                "program would run that version; use the function from the last opkit.load"
            )
        return self.public

    def dispatch(self, tensors: Tensors, scalars: Scalars) -> Any:
        """A call that a mode, a transform or a tracer watches."""
        if tools.exports_onnx():
            return self._formula(self.op.autocasted(tensors), scalars)
        if torch.is_inference_mode_enabled() and any_dtensor(tensors):  # that mode skips the Autograd kernel
            return self.on_shards(*self.op.autocasted(tensors), *scalars)
        self._meet_flop_counters()
        if self.superseded and not (torch.compiler.is_exporting() or torch_private.jit_tracing()):
            return self.pinned(*tensors, *scalars, chosen.name)
        return self.exportable()(*tensors, *scalars)

    def _meet_flop_counters(self) -> None:
        if self.op.flops:
            forward = dict.fromkeys((self.public, self.pinned, self._forward), self._forward_flops)
            tools.teach_flop_counters({**forward, self._backward: self._backward_flops})

    def _forward_flops(self, *args: Any, **result: Any) -> int:
        return self.op.count_flops(False, *self._split(args)[:2])  # type: ignore[attr-defined, no-any-return]

    def _backward_flops(self, grads: Tensors, saved: Tensors, *rest: Any, **result: Any) -> int:
        return self.op.count_flops(True, saved, rest[3:-1])  # type: ignore[attr-defined, no-any-return]

    def _define_passes(self, prefix: str) -> tuple[Any, Any]:
        forward, backward = self._pass_arguments
        return (
            self._define(f"{prefix}_forward", forward, "Tensor[]", "_run_all", "_fake_all"),
            self._define(f"{prefix}_backward", backward, "Tensor[]", "_run_backward", "_fake_backward"),
        )

    def _form(self) -> tuple[str, Sequence[str], type[Node]]:
        """The public operator's name, the results that it returns, and its autograd node."""
        return self.op.name, self.op.outputs, Node

    def _define(
        self, name: str, arguments: list[str], returns: str, real: str, fake: str, *, transforms: bool = False
    ) -> Any:
        key, signature = (self._namespace, name), f"({', '.join(arguments)}) -> {returns}"
        if key in _operators and _operators[key].signature != signature:
            torch_private.destroy_library(_operators.pop(key).library)
        if key not in _operators:
            operator = _operators[key] = _Operator(*key, signature, self)
            operator.implement(real, fake)
            if transforms:
                operator.add_transforms()
        _operators[key].binding = self
        return _operators[key].overload

    def _split(self, args: Sequence[Any]) -> tuple[Tensors, Scalars, str]:
        """The tensors, the scalars and the backend of a call to any of the forward operators."""
        middle, end = len(self.op.tensors), len(self.op.tensors) + len(self.op.scalars)
        return args[:middle], args[middle:end], args[end] if len(args) > end else chosen.name

    def _called(self, args: Sequence[Any]) -> Any:
        return self.pinned if len(args) > len(self.op.tensors) + len(self.op.scalars) else self.public

    def _run_all(self, *args: Any) -> list[Tensor]:
        tensors, scalars, backend = self._split(args)
        return list(self.op.forward(backend, tensors, self.op.accepted(scalars)))

    def _fake_all(self, *args: Any) -> list[Tensor]:
        _tag_compile_cache()
        return list(self.op.empty_results(*self._split(args)[:2]))

    def _run(self, *args: Any) -> Any:
        return self.op.visible(self._run_all(*args))

    def _fake(self, *args: Any) -> Any:
        return self.op.visible(self._fake_all(*args))

    def _fake_pinned(self, *args: Any) -> Any:
        return self._fake(*map(_guarded, args))

    def _formula(self, tensors: Tensors, scalars: Scalars) -> Any:
        return self.op.formula(*tensors, *scalars)

    def _batched(self, *args: Any) -> Any:
        return self.op.batched(*args)

    def _autograd(self, *args: Any) -> Any:
        called = self._called(args)
        args = tuple(map(_guarded, args)) if called is self.pinned else args
        tensors, scalars, backend = self._split(args)
        if any_dtensor(tensors):
            return self.on_shards(*args)
        self._meet_flop_counters()
        if torch_private.is_transformed(tensors, traced=called is self.pinned) or tools.exports_onnx():
            _tag_compile_cache()
            return self._formula(tensors, scalars)
        if wanted := wanted_gradients(tensors):
            return self.record((self.op, partial(self.forward, backend), backend, scalars, wanted), *tensors)
        with torch_private.below_autograd(), tools.shown_to_policies(self.pinned, self.public):
            return called(*args)

    def on_shards(self, *args: Any) -> Any:
        """A call with DTensors."""
        from opkit.core import shards

        tensors, scalars, _ = self._split(args)
        called, rest = self._called(args), args[len(tensors) :]
        return shards.call(self.op, lambda *local: called(*local, *rest), self._returned, tensors, scalars)

    def _autocast(self, *args: Any) -> Any:
        count = len(self.op.tensors)
        tensors = self.op.autocasted(args[:count])
        with torch_private.without_autocast():
            return self._called(args)(*tensors, *args[count:])

    def _vmap(self, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        tensors, scalars, _ = self._split(args)
        pin = args[len(tensors) + len(scalars) :]
        outputs = self._batched(
            lambda *inner: self._called(args)(*inner, *pin), info.batch_size, tensors, dims[: len(tensors)], scalars
        )
        return outputs, (0,) * len(outputs) if isinstance(outputs, tuple) else 0

    def forward(self, backend: str, tensors: Tensors, scalars: Scalars) -> list[Tensor]:
        """`Op.forward` through the dispatcher, where a tracer can see it."""
        with torch_private.below_autograd(), tools.shown_to_policies(self._forward, self.public):
            results: list[Tensor] = self._forward(*tensors, *scalars, backend)
        return results

    def backward(self, backend: str, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        """`Op.backward` through the dispatcher. Schemas have no nested lists, so `wanted` is flattened."""
        sizes = [size for spec in wanted if spec for size in spec[0]]
        ranks = [len(spec[0]) if spec else -1 for spec in wanted]
        dtypes = [FLOATS.index(spec[1]) if spec else -1 for spec in wanted]
        arguments = list(grads), list(saved), sizes, ranks, dtypes, *scalars, backend
        if is_dynamo_compiling():  # compiled autograd
            computed = iter(self._backward(*arguments))
        else:
            self._meet_flop_counters()
            with torch_private.below_autograd():
                computed = iter(self._backward(*arguments))
        return [next(computed) if spec else None for spec in wanted]

    def _run_backward(self, grads: Tensors, saved: Tensors, *rest: Any) -> list[Tensor]:
        gradients = self.op.backward(rest[-1], grads, saved, unflatten_wanted(*rest[:3]), rest[3:-1])
        return [gradient for gradient in gradients if gradient is not None]

    def _fake_backward(self, grads: Tensors, saved: Tensors, *rest: Any) -> list[Tensor]:
        gradients = self.op.empty_gradients(grads, saved, unflatten_wanted(*rest[:3]), rest[3:-1])
        return [gradient for gradient in gradients if gradient is not None]


def unflatten_wanted(sizes: Sequence[int], ranks: Sequence[int], dtypes: Sequence[int]) -> Wanted:
    remaining = iter(sizes)
    return [
        (tuple(next(remaining) for _ in range(rank)), FLOATS[dtype]) if rank >= 0 else None
        for rank, dtype in zip(ranks, dtypes, strict=True)
    ]


def wanted_gradients(tensors: Tensors) -> Wanted | None:
    wanted = [(t.shape, t.dtype) if t is not None and t.requires_grad else None for t in tensors]
    return wanted if torch.is_grad_enabled() and any(wanted) else None


class Node(torch.autograd.Function):
    """The autograd node of a call."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Op, Plan, str, Scalars, Wanted], *tensors: Any) -> Any:
        op, plan, _, scalars, wanted = ctx.call = call
        results = plan(tensors, scalars)
        ctx.save_for_backward(*op.saved(tensors, results, wanted))
        if len(op.outputs) == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        return op.visible(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call: tuple[Op, Plan, str, Scalars, Wanted] = ctx.call
        op, _, backend, scalars, wanted = call
        saved = ctx.saved_tensors

        def compute(wanted: Wanted) -> Gradients:
            if not any(wanted):
                return [None] * len(wanted)
            if is_dynamo_compiling() and not torch.is_grad_enabled():
                return op.binding.backward(backend, grads, saved, wanted, scalars)
            if torch.is_grad_enabled() or torch_private.is_transformed((*grads, *saved)):
                return op.differentiable_gradients(backend, grads, saved, wanted, scalars)
            runner = op if torch_private.nobody_watches((*grads, *saved)) else op.binding
            return runner.backward(backend, grads, saved, wanted, scalars)

        if all(grad is None for grad in grads):
            return (None,) * (1 + len(wanted))
        return None, *op.gradients(compute, grads, wanted, scalars)


def _guarded(argument: Any) -> Any:
    """A symbolic float as its value, under a guard. Left to itself, Inductor's cache can freeze it without one."""
    if not isinstance(argument, torch.SymFloat):
        return argument
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        return float(argument)
    except GuardOnDataDependentSymNode:  # it has no value yet, and so cannot be frozen
        return argument


def _schema_type(domain: Domain) -> str:
    if isinstance(domain, Choice) or (isinstance(domain, Integers) and domain.static):
        return type(domain.example).__name__
    return "SymInt" if isinstance(domain, Integers) else "Scalar"  # int and float would fix a symbol to its first value


def _claim_namespace(source: Source) -> str:
    """A package's ops go under its name, and loose ones under opkit_local. The second of a name gets its own."""
    packages = [path.name for path in enclosing_packages(source.folder)]
    namespace = "__".join(packages[:-1] if packages[1:] == ["ops"] else packages)
    if not is_op_name(namespace):
        namespace = "opkit_local"
    if _owners.get((namespace, source.name), source.folder) != source.folder or _is_foreign(namespace, source.name):
        namespace = f"{namespace}_{path_tag(source.folder)}"
    _owners[namespace, source.name] = source.folder
    return namespace


def _is_foreign(namespace: str, name: str) -> bool:
    """Whether something other than opkit has this name, as `torch.ops.x.name` itself does."""
    return (namespace, name) not in _owners and hasattr(getattr(torch.ops, namespace), name)


_compile_tags: dict[Path, str] = {}


def _tag_compile_cache() -> None:
    """torch.compile's disk cache knows the public operator by name alone, and would keep an old backward.

    The tag belongs to a thread, so it is set when an op is traced, which comes before the cache is asked.
    """
    others = [part for part in config.cache_key_tag.split("|") if part and not part.startswith("opkit-")]
    ours = "-".join(("opkit", opkit.__version__, *sorted(_compile_tags.values())))
    config.cache_key_tag = "|".join((*others, ours))
