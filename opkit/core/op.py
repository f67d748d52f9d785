"""What all ops share: the declaration, the call, and the hooks that a family fills in."""

import itertools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from opkit.backends.debugging import debugging, leaving_alone
from opkit.backends.selection import chosen
from opkit.backends.torch_private import any_autocast, call_key, nobody_watches, version_of
from opkit.backends.torch_versions import is_exporting
from opkit.build.unit import Unit
from opkit.core import abi
from opkit.core.binding import Binding, Spec, registering, wanted_gradients
from opkit.core.domains import Choice, Domain, Integers, Reals, as_number
from opkit.core.layout import layout_key
from opkit.core.recent import Recent
from opkit.core.sharding import Labels
from opkit.core.source import Source, is_op_name
from opkit.core.workload import Workload
from opkit.errors import FolderError, InputError, InputTypeError

Tensors = Sequence[Any]  # tensors, with None for an optional one that is absent
Scalars = Sequence[Any]
Wanted = Sequence[Spec | None]  # for each tensor input, the shape and dtype of its gradient if one is needed
Gradients = list[Tensor | None]
Plan = Callable[[Tensors, Scalars], list[Any]]

_FLOAT32_MAX = torch.finfo(torch.float32).max


class Op(ABC):
    """One op. Calling it with its tensors and then its scalars, in the declared order, runs it."""

    family: ClassVar[str]
    outputs: tuple[str, ...] = ("output",)
    statistics: tuple[str, ...] = ()  # further results of forward that only the backward kernel sees
    optional: tuple[str, ...] = ()
    saved_names: Sequence[str]  # of what `saved` returns
    flops: Callable[[Any], tuple[int, int]] | None = None
    dtypes: tuple[torch.dtype, ...] = abi.FLOATS  # those that have kernels
    fix_up: Callable[[Any], None] | None = None  # for tests: makes drawn tensors satisfy a joint condition
    canonical: Callable[..., Any] | None = None  # for tests: sorts outputs whose order is free

    def __init__(
        self,
        file: str | os.PathLike[str],
        tensors: Mapping[str, Any],
        scalars: Mapping[str, Domain] | None,
        autocast: Literal["float32", "lower"] | None,
        baseline: Callable[..., Any] | None,
        workloads: Sequence[Workload],
    ) -> None:
        self.source = Source(Path(file).resolve().parent)
        self.name = self.source.name
        self.tensors = dict(tensors)
        self.scalars = dict(scalars or {})
        self.choices = {name: domain for name, domain in self.scalars.items() if isinstance(domain, Choice)}
        self.autocast = autocast
        self.baseline = baseline or self.source.cpu_function("forward")
        self._workloads = tuple(workloads)
        self._check_declaration()
        self._count = len(self.tensors)
        self._acceptors = [(domain, f"{self.name}: {name}") for name, domain in self.scalars.items()]
        self._discrete_indices = [i for i, domain in enumerate(self.scalars.values()) if not isinstance(domain, Reals)]
        self._passed = [(i, where) for i, (d, where) in enumerate(self._acceptors) if not isinstance(d, Choice)]
        self._one_output = len(self.outputs) == 1
        self._plans: Recent[Plan] = Recent()
        self._calls: Recent[tuple[Plan, str, Wanted | None]] = Recent()
        self._units: dict[tuple[object, ...], Unit] = {}
        with registering:
            self.binding = self._bound()

    def _bound(self) -> Binding:
        return Binding(self)

    def declaration_error(self, problem: str) -> FolderError:
        return FolderError(f"{self.source.folder / 'mod.py'}: {problem}")

    def _check_declaration(self) -> None:
        names = [*self.tensors, *self.scalars]
        if not self.tensors:
            raise self.declaration_error("an op needs at least one tensor")
        if len(set(names)) != len(names) or not all(map(is_op_name, names)):
            raise self.declaration_error(f"arguments need distinct ASCII names that start with a letter, not {names}")
        if self.autocast not in (None, "float32", "lower"):
            raise self.declaration_error(f'autocast must be "float32", "lower" or None, not {self.autocast!r}')
        for name, domain in self.scalars.items():
            if not isinstance(domain, Domain):
                raise self.declaration_error(f"describe the scalar {name} with reals(), integers() or one_of()")
        for name, domain in (*self.tensors.items(), *self.scalars.items()):
            empty_range = isinstance(domain, Reals | Integers) and not domain.low <= domain.high
            if empty_range or (isinstance(domain, Choice) and not domain.options):
                raise self.declaration_error(f"the domain of {name} holds no valid value")

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self._first_call(args, None)
        # On small tensors this Python is most of a call's time, so a call like an earlier one skips every check.
        key = call_key(args, chosen.name)
        known = self._calls.get(key)
        if known is None or debugging.on or (self.autocast and any_autocast()):
            return self._first_call(args, key)
        plan, backend, wanted = known
        tensors, scalars = args[: self._count], args[self._count :]
        if wanted:
            return self.binding.record((self, plan, backend, scalars, wanted), *tensors)
        results = plan(tensors, scalars)
        return results[0] if self._one_output else self.visible(results)

    def _first_call(self, args: tuple[Any, ...], key: object, through: Binding | None = None) -> Any:
        """`through` is another binding of this op. A call to it never skips the dispatcher."""
        if len(args) != self._count + len(self._acceptors):
            names = ", ".join((*self.tensors, *self.scalars))
            raise InputTypeError(f"{self.name}: expected the arguments ({names}), but got {len(args)}")
        if any(isinstance(arg, Proxy) for arg in args):
            return (through or self.binding).exportable()(*self._for_fx(args))
        tensors, scalars = args[: self._count], self.accepted(args[self._count :])
        if any(t is not None or name not in self.optional for name, t in self._not_tensors(tensors)):
            return self._call_with_numbers(tensors, scalars)
        for name, tensor in zip(self.tensors, tensors, strict=True):
            if tensor is not None:
                self.check_dense(name, tensor)
        binding = self.binding if through is None else through
        if is_dynamo_compiling():
            if is_exporting():
                return binding.exportable()(*tensors, *scalars)
            return binding.pinned(*tensors, *scalars, chosen.name)
        if through is not None or not nobody_watches(tensors):
            return binding.dispatch(tensors, scalars)

        if self.autocast and any_autocast():
            tensors, key = self.autocasted(tensors), None
        backend, wanted = chosen.name, wanted_gradients(tensors)
        plan = self._forward_plan(backend, tensors, scalars)
        if key is not None and not debugging.on:
            self._calls.keep(key, (plan, backend, wanted))
        if wanted:
            return self.binding.record((self, plan, backend, scalars, wanted), *tensors)
        return self.visible(plan(tensors, scalars))

    def _forward_plan(self, backend: str, tensors: Tensors, scalars: Scalars) -> Plan:
        key = backend, layout_key(tensors), self._discrete(scalars)
        plan = self._plans.get(key) or self._plans.keep(key, self._plan_forward(backend, tensors, scalars))
        return partial(self._debugged, "forward", list(self.tensors), plan) if debugging.on else plan

    def _debugged(self, direction: str, names: list[str], plan: Plan, reads: Tensors, scalars: Scalars) -> list[Any]:
        named = dict(zip(names, reads, strict=False))
        return leaving_alone(f"{self.name}: {direction}", named, partial(plan, reads, scalars))

    def forward(self, backend: str, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
        """The outputs, then the statistics."""
        return self._forward_plan(backend, tensors, scalars)(tensors, scalars)

    def backward(self, backend: str, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        """The wanted gradients, each a fresh tensor."""
        reads = (*grads, *saved)
        key = backend, layout_key(reads), self._discrete(scalars), tuple(wanted)
        plan = self._plans.get(key) or self._plans.keep(key, self._plan_backward(backend, reads, wanted, scalars))
        if debugging.on:
            names = [*(f"the incoming gradient of {name}" for name in self.outputs), *self.saved_names]
            return self._debugged("backward", names, plan, reads, scalars)
        return plan(reads, scalars)

    def _discrete(self, scalars: Scalars) -> tuple[Any, ...]:
        """The scalars that a plan may depend on."""
        return tuple([scalars[index] for index in self._discrete_indices])

    def accepted(self, scalars: Scalars) -> tuple[Any, ...]:
        return tuple([domain.accept(scalars[index], where) for index, (domain, where) in enumerate(self._acceptors)])

    def _not_tensors(self, tensors: Tensors) -> list[tuple[str, object]]:
        return [(name, t) for name, t in zip(self.tensors, tensors, strict=True) if not isinstance(t, Tensor)]

    def _for_fx(self, args: Sequence[Any]) -> Sequence[Any]:
        """The arguments of the operator, where some are torch.fx's proxies."""
        return [as_number(arg) for arg in args]

    def _call_with_numbers(self, tensors: Tensors, scalars: Scalars) -> Any:
        """Called when something else stands in a tensor's place."""
        name, value = next((n, t) for n, t in self._not_tensors(tensors) if t is not None or n not in self.optional)
        raise self.not_a_tensor(name, value)

    def not_a_tensor(self, name: str, value: object) -> InputTypeError:
        return InputTypeError(f"{self.name}: {name} must be a tensor, not {type(value).__name__}")

    def refuse(self, **options: object) -> None:
        """Raise if any of these options, which torch's function has and this op lacks, is set."""
        for name, value in options.items():
            if value is not None and value is not False:
                raise InputError(f"{self.name}: {name}={value!r} is not supported")

    def evaluate(self, function: Callable[..., Any], names: Sequence[str], *arguments: Any) -> Any:
        """A function of cpu_kernel.py, which may not write to the arguments that have `names`."""
        if is_dynamo_compiling():  # compiled autograd, asking for constant partials
            return function(*arguments)
        if torch.is_inference_mode_enabled() and nobody_watches(()):  # outside it, torch refuses such writes
            with torch.inference_mode(False), torch.no_grad():
                return self.evaluate(function, names, *arguments)
        before = [version_of(argument) for argument in arguments]
        returned = function(*arguments)
        for name, argument, version in zip(names, arguments, before, strict=False):
            if version_of(argument) != version:
                raise FolderError(f"{self.source.cpu.__file__}: it changed {name} in place, which it may only read")
        return returned

    def visible(self, results: Sequence[Tensor]) -> Any:
        """What a caller gets of forward's results."""
        return results[0] if len(self.outputs) == 1 else tuple(results[: len(self.outputs)])

    def autocasted(self, tensors: Tensors) -> tuple[Any, ...]:
        """The inputs under the op's autocast rule. As in torch, "float32" holds on CUDA alone."""
        kind = next((t.device.type for t in tensors if t is not None and t.device.type != "cpu"), "cpu")
        if kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
            return tuple(tensors)
        if self.autocast is None or (self.autocast == "float32" and kind == "cpu"):
            return tuple(tensors)
        dtype = torch.float32 if self.autocast == "float32" else torch.get_autocast_dtype(kind)
        return tuple(t.to(dtype) if t is not None and t.dtype in abi.FLOATS[:3] else t for t in tensors)

    def check_dense(self, name: str, tensor: Tensor) -> None:
        if tensor.is_nested:
            raise InputTypeError(f"{self.name}: {name} is a nested tensor; pad it, or pass its values()")
        if tensor.layout != torch.strided:
            raise InputTypeError(f"{self.name}: {name} has the layout {tensor.layout}; use a dense tensor")

    def check_float(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in abi.FLOATS:
            raise InputTypeError(
                f"{self.name}: {name} has the unsupported dtype {tensor.dtype}; "
                "use float16, bfloat16, float32 or float64"
            )

    def common_device(self, tensors: Tensors) -> torch.device:
        """The one device of all inputs. As in torch, a 0-d CPU tensor goes with any."""
        named = [(name, t) for name, t in zip(self.tensors, tensors, strict=True) if t is not None]
        placed = [(name, t) for name, t in named if t.dim() or t.device.type != "cpu"] or named
        first_name, first = placed[0]
        for name, tensor in placed:
            if tensor.device != first.device:
                raise self.mixed_devices(first_name, first, name, tensor)
        device: torch.device = first.device
        return device

    def mixed_devices(self, first_name: str, first: Tensor, name: str, tensor: Tensor) -> InputError:
        return InputError(
            f"{self.name}: all tensors must be on the same device, "
            f"but {first_name} is on {first.device} and {name} is on {tensor.device}"
        )

    def runtime_scalars(self, scalars: Scalars, real: torch.dtype) -> list[Any]:
        """The scalars that a kernel takes as arguments, checked against its compute type."""
        values = []
        for index, where in self._passed:
            value = scalars[index]
            if isinstance(value, int | float) and _FLOAT32_MAX < abs(value) < math.inf and real != torch.float64:
                raise InputError(f"{where}={value} is out of range for float32 arithmetic")
            values.append(value)
        return values

    def chosen_options(self, scalars: Scalars) -> tuple[Any, ...]:
        return tuple(value for name, value in zip(self.scalars, scalars, strict=True) if name in self.choices)

    def unit(self, *variant: Any) -> Unit:
        """The compilation for one variant. It stays the same object, so that backends can keep it loaded."""
        if variant not in self._units:
            self.source.warn_if_kernel_edited()
            self._units[variant] = self._make_unit(*variant)
        return self._units[variant]

    def option_combinations(self) -> list[tuple[Any, ...]]:
        return list(itertools.product(*(choice.options for choice in self.choices.values())))

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        """What `opkit bench` measures for the folder whose public function is `function`."""
        return self._workloads

    def gradients(
        self, compute: Callable[[Wanted], Gradients], grads: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        """What autograd gets. A family may leave out of `compute` a gradient that is there already, or a view."""
        return compute(wanted)

    def scalars_checked(self, plan: Plan, real: torch.dtype) -> Plan:
        """A formula's plan that refuses the scalars that a kernel would."""

        def run(tensors: Tensors, scalars: Scalars) -> list[Any]:
            self.runtime_scalars(scalars, real)
            return plan(tensors, scalars)

        return run

    def differentiable_gradients(
        self, backend: str, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        """The gradients when they must have gradients of their own."""
        return self.formula_gradients(grads, saved, wanted, scalars)

    @abstractmethod
    def units(self) -> list[Unit]:
        """Every variant."""

    @abstractmethod
    def _make_unit(self, *variant: Any) -> Unit: ...

    @abstractmethod
    def formula(self, *args: Any) -> Any:
        """The outputs by cpu_kernel.py, on the inputs' device, differentiable to any order."""

    @abstractmethod
    def formula_results(self, function: Callable[..., Any], tensors: Tensors, scalars: Scalars) -> list[Tensor]:
        """The outputs and statistics by `function`, in their declared shapes and dtypes."""

    @abstractmethod
    def empty_results(self, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
        """Check the arguments, and make what `forward` would return, without values."""

    @abstractmethod
    def _plan_forward(self, backend: str, tensors: Tensors, scalars: Scalars) -> Plan:
        """Check the arguments, and make `forward` for all others of their layout."""

    @abstractmethod
    def saved(self, tensors: Tensors, results: Sequence[Tensor], wanted: Wanted) -> Tensors:
        """What backward needs."""

    @abstractmethod
    def formula_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        """The gradients by cpu_kernel.py, differentiable to any order."""

    @abstractmethod
    def empty_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        """What `backward` would return, without values."""

    @abstractmethod
    def _plan_backward(self, backend: str, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Plan:
        """The same for `backward`. `reads` holds the incoming gradients, then what was saved."""

    @abstractmethod
    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        """The sharding rule: labels for each of `tensors`, which are the inputs and then all of forward's results."""

    @abstractmethod
    def batched(
        self, call: Callable[..., Any], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Any:
        """The vmap rule: the outputs of `call` for a batch along `dims`, each with the batch axis first."""
