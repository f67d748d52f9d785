"""What an op has declared, frozen. Every other part takes this, and none takes the op."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from opkit.core.declare.domains import Choice, Domain, Integers, Reals, as_number, is_symbolic
from opkit.core.declare.dtypes import DTYPES, FLOATS, compute_dtype, dtype_names
from opkit.core.declare.tensors import DTypeBy, TensorSpec, allowed_dtypes
from opkit.core.folder.source import Source, is_op_name
from opkit.errors import FolderError, InputError, InputTypeError

Tensors = Sequence[Any]  # with None for an optional one that is absent
Scalars = Sequence[Any]
Spec = tuple[Sequence[int], torch.dtype]
Wanted = Sequence[Spec | None]  # for each tensor input, the shape and dtype of its gradient if one is needed
Gradients = list[Tensor | None]
Plan = Callable[[Tensors, Scalars], list[Any]]  # one pass for one layout, from what it reads to what it makes
Autocast = Literal["float32", "lower"] | None

_FLOAT32_MAX = torch.finfo(torch.float32).max


class Alias(NamedTuple):
    """An input's gradient that exists already: that of the input `source`, or the incoming one of that output."""

    source: str
    # For an output. Each gets the incoming gradient, the input's shape and dtype, and the scalars.
    holds: Callable[[Tensor, Spec, Scalars], bool] | None = None  # by default always
    view: Callable[[Tensor, Spec, Scalars], Tensor] | None = None  # by default the gradient itself


@dataclass(frozen=True, eq=False)
class Declaration:
    """Forward reads the tensors, and makes the outputs and then the statistics.

    Backward reads the incoming gradients, `saves`, the statistics, and a stand-in for each of `stand_ins`. The
    formula's backward never sees the statistics: to autograd they are constants, so every higher derivative would
    be wrong.
    """

    source: Source
    family: str
    tensors: Mapping[str, TensorSpec]
    scalars: Mapping[str, Domain]
    outputs: Mapping[str, TensorSpec]
    saves: tuple[str, ...]
    statistics: Mapping[str, TensorSpec] = field(default_factory=dict)
    needs: Mapping[str, Sequence[str]] | None = None  # for each input, the saved tensors that its gradient reads
    stand_ins: tuple[str, ...] = ()  # inputs of which backward needs only the shape and dtype
    aliases: Mapping[str, Alias] = field(default_factory=dict)
    unread: frozenset[str] = frozenset()  # saved, though its generated kernel is known not to read them
    delegate: Callable[..., Any] | None = None  # computes the gradients with other ops
    autocast: Autocast = None
    dtypes: tuple[torch.dtype, ...] = FLOATS  # those that have kernels
    flops: Callable[[Any], tuple[int, int]] | None = None
    replay: bool = True  # its launches may be recorded once and replayed
    deterministic: bool = True  # its kernels can give the same bits in each run
    surrogate: bool = False  # the derivative in cpu_kernel.py is the definition, whatever forward's own would be
    mutates: tuple[str, ...] = ()  # these inputs get the values of the last outputs

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise self.source.mistake(problem)

    def _problems(self) -> Iterator[str]:
        declared = {**self.tensors, **self.results}
        names = [*self.tensors, *self.scalars, *self.outputs, *self.statistics]
        if not self.tensors or not self.outputs:
            yield "an op needs at least one tensor, and it needs an output"
        if len(set(names)) != len(names) or not all(map(is_op_name, names)):
            yield f"arguments and results need distinct ASCII names that start with a letter, not {names}"
        if self.autocast not in (None, "float32", "lower"):
            yield f'autocast must be "float32", "lower" or None, not {self.autocast!r}'
        if not self.dtypes or not set(self.dtypes) <= set(FLOATS):
            yield f"dtypes must be some of {FLOATS}"
        for name, scalar in self.scalars.items():
            if not isinstance(scalar, Domain):
                yield f"describe the scalar {name} with reals(), integers() or one_of()"
        for name, domain in ({name: spec.values for name, spec in declared.items()} | dict(self.scalars)).items():
            empty_range = isinstance(domain, Reals | Integers) and not domain.low <= domain.high
            if empty_range or (isinstance(domain, Choice) and not domain.options):
                yield f"the domain of {name} holds no valid value"
        if unknown := set(self.saves) - {*self.tensors, *self.outputs}:
            yield f"saves names {sorted(unknown)}, which is neither an input nor an output"
        if self.mutates and (self.autocast or self.statistics):
            yield "an op that mutates can have no autocast, which would write to a copy, and no statistics"
        for name, spec in self.results.items():
            if spec.random or spec.is_number:
                yield f"{name}: only an input can be random or a number()"
        for name, spec in declared.items():
            if isinstance(by := spec.dtype, DTypeBy):
                choice, dtypes = self.choices.get(by.scalar), dict(by.options)
                if not (name in self.outputs and choice and set(choice.options) == set(dtypes)):
                    yield f"{name}: dtype_by is for an output, and needs a dtype for each option of a one_of() scalar"
                if not set(dtypes.values()) <= set(DTYPES) - set(FLOATS):
                    yield f"{name}: dtype_by chooses among integers, bool and fp8"
            elif self.family != "custom" and not spec.is_number and by not in (None, "real", *DTYPES):
                yield f'{name} needs one dtype: "real", or {dtype_names(list(DTYPES))}'

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def results(self) -> dict[str, TensorSpec]:
        return {**self.outputs, **self.statistics}

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """Of every tensor, and of its gradient as grad_<name>."""
        declared = {**self.tensors, **self.results}
        return {f"grad_{name}": spec for name, spec in declared.items()} | declared

    @cached_property
    def incoming(self) -> list[str]:
        """The names of the gradients that cpu_kernel.py's backward gets: those of the outputs that have one."""
        return [f"grad_{name}" for name, spec in self.outputs.items() if spec.differentiable]

    @cached_property
    def has_backward(self) -> bool:
        return bool(self.incoming and self.variables)

    @cached_property
    def directions(self) -> tuple[str, ...]:
        return ("FORWARD", "BACKWARD") if self.has_backward else ("FORWARD",)

    @cached_property
    def variables(self) -> list[str]:
        """The inputs that have a gradient."""
        return [name for name, spec in self.tensors.items() if spec.differentiable]

    @cached_property
    def returned(self) -> list[str]:
        """The outputs that a caller gets."""
        return list(self.outputs)[: len(self.outputs) - len(self.mutates)]

    @cached_property
    def written(self) -> dict[int, int]:
        """For the position of each mutated input's new value among the results, that of the input."""
        return {len(self.returned) + i: list(self.tensors).index(name) for i, name in enumerate(self.mutates)}

    @cached_property
    def is_random(self) -> bool:
        return any(spec.random for spec in self.tensors.values())

    def keeps_integers(self, name: str) -> bool:
        """Whether the formula and the kernel see this tensor as integers or bools, and not as floats."""
        spec = self.specs[name]
        if self.family == "custom":
            return not (spec.random or all(dtype.is_floating_point for dtype in allowed_dtypes(spec.dtype, FLOATS[0])))
        return self.family == "rowwise" and spec.is_index

    def wanted(self, tensors: Tensors) -> Wanted | None:
        """The gradients that a call owes, if it owes any."""
        wanted = [(t.shape, t.dtype) if t is not None and t.requires_grad else None for t in tensors]
        if not (torch.is_grad_enabled() and self.incoming and any(wanted)):
            return None
        for (name, spec), want in zip(self.tensors.items(), wanted, strict=True):
            if want and not spec.differentiable:
                raise self.no_gradient_for(name)
        return wanted

    def lacks_gradient(self, name: str) -> bool:
        """Whether the function `name` of cpu_kernel.py is to be derived. That must not hide one that was misnamed."""
        if not self.has_backward or hasattr(self.source.cpu, name):
            return False
        if hasattr(self.source.cpu, other := "derivative" if name == "backward" else "backward"):
            raise FolderError(
                f"{self.source.cpu.__file__} defines `{other}`, but this op needs `{name}`. An element-wise op without "
                "outputs= has `derivative`, which gives slopes. Every other op has `backward`, which takes the "
                "outputs' gradients first and gives the inputs'."
            )
        return True

    def no_gradient_for(self, name: str) -> InputError:
        return InputError(f"{self.name}: {name} is a constant, but it requires a gradient; pass {name}.detach()")

    @cached_property
    def backward_reads(self) -> list[str]:
        """Without the stand-ins, which follow."""
        return [*(f"grad_{name}" for name in self.outputs), *self.saves, *self.statistics]

    @cached_property
    def choices(self) -> dict[str, Choice]:
        return {name: domain for name, domain in self.scalars.items() if isinstance(domain, Choice)}

    def chosen_options(self, scalars: Scalars) -> tuple[Any, ...]:
        return tuple(value for name, value in zip(self.scalars, scalars, strict=True) if name in self.choices)

    def option_combinations(self) -> list[tuple[Any, ...]]:
        return list(itertools.product(*(choice.options for choice in self.choices.values())))

    def accepted(self, scalars: Scalars) -> tuple[Any, ...]:
        named = enumerate(self.scalars.items())
        return tuple([domain.accept(scalars[index], f"{self.name}: {name}") for index, (name, domain) in named])

    def runtime_scalars(self, scalars: Scalars, real: torch.dtype) -> list[Any]:
        """The scalars that a kernel takes as arguments, checked against its compute type."""
        values = []
        for name, value in zip(self.scalars, scalars, strict=True):
            if isinstance(value, float) and _FLOAT32_MAX < abs(value) < math.inf and real != torch.float64:
                raise InputError(f"{self.name}: {name}={value} is out of range for float32 arithmetic")
            if name not in self.choices:
                values.append(value)
        return values

    def with_numbers(self, tensors: Tensors) -> list[Any]:
        """Each `number()` as an fp32 or fp64 tensor that the kernel can read. Other arguments stay as they are."""
        specs = self.tensors.values()
        others = [t for t, spec in zip(tensors, specs, strict=True) if isinstance(t, Tensor) and not spec.is_number]
        return [
            self._number(name, value, others[0]) if spec.is_number and others else value
            for (name, spec), value in zip(self.tensors.items(), tensors, strict=True)
        ]

    def _number(self, name: str, value: Any, beside: Tensor) -> Tensor:
        by_value = self.family == "elementwise"  # its kernels take a number on the CPU as an argument
        if not isinstance(value, Tensor):
            # The operator gets a tensor, so it cannot check a symbol when it runs, as it does a scalar.
            value = self.tensors[name].reals.accept(as_number(value), f"{self.name}: {name}", guards=True)
            return number_as_tensor(value, "cpu" if by_value else beside.device)
        if value.dim():
            raise InputError(f"{self.name}: {name} must be a number or 0-d, but has the shape {tuple(value.shape)}")
        if value.is_complex():
            raise InputTypeError(f"{self.name}: {name} must be real, not {value.dtype}")
        dtype = compute_dtype(value.dtype) if value.is_floating_point() else torch.float64
        place = beside.device if value.is_cpu and not by_value else value.device
        return value if (value.dtype, value.device) == (dtype, place) else value.to(place, dtype)

    def refuse_copy(self, why: str) -> None:
        if self.mutates:
            raise InputError(f"{self.name}: {why}, so it would write to a copy of {' and '.join(self.mutates)}")

    def not_a_tensor(self, name: str, value: object) -> InputTypeError:
        return InputTypeError(f"{self.name}: {name} must be a tensor, not {type(value).__name__}")

    def check_dense(self, name: str, tensor: Any) -> None:
        if not isinstance(tensor, Tensor):
            raise self.not_a_tensor(name, tensor)
        if tensor.is_nested:
            raise InputTypeError(f"{self.name}: {name} is a nested tensor; pad it, or pass its values()")
        if tensor.layout != torch.strided:
            raise InputTypeError(f"{self.name}: {name} has the layout {tensor.layout}; use a dense tensor")

    def check_dtype(self, name: str, dtype: torch.dtype, allowed: Sequence[torch.dtype], why: str = "") -> None:
        if dtype not in allowed:
            raise InputTypeError(
                f"{self.name}: {name} has the unsupported dtype {dtype}; use {dtype_names(allowed)}{why}"
            )

    def present(self, tensors: Tensors) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in zip(self.tensors, tensors, strict=True) if tensor is not None}

    def common_device(self, named: Mapping[str, Tensor]) -> torch.device:
        if not named:
            raise InputError(f"{self.name}: it needs a tensor to tell the device, but none is given")
        (first_name, first), *others = named.items()
        for name, tensor in others:
            if tensor.device != first.device:
                raise InputError(
                    f"{self.name}: all tensors must be on the same device, "
                    f"but {first_name} is on {first.device} and {name} is on {tensor.device}"
                )
        return first.device

    def autocasted(self, tensors: Tensors) -> list[Any]:
        """The inputs under the autocast rule, which casts those of the op's own dtype."""
        kind = next((t.device.type for t in tensors if t is not None and t.device.type != "cpu"), "cpu")
        # As in torch, "float32" holds on CUDA alone.
        applies = self.autocast and (kind == "cuda" or (kind == "cpu" and self.autocast == "lower"))
        if not (applies and torch.is_autocast_enabled(kind)):
            return list(tensors)
        dtype = torch.float32 if self.autocast == "float32" else torch.get_autocast_dtype(kind)
        return [
            t.to(dtype) if t is not None and spec.dtype is None and t.dtype in FLOATS and t.itemsize < 8 else t
            for t, spec in zip(tensors, self.tensors.values(), strict=True)
        ]


def number_as_tensor(number: Any, device: str | torch.device = "cpu") -> Tensor:
    if is_symbolic(number):  # torch.compile keeps a symbol through a product, and freezes it in scalar_tensor
        return torch.ones((), dtype=torch.float64, device=device) * torch.sym_float(number)  # type: ignore[no-any-return]
    return torch.scalar_tensor(number, dtype=torch.float64, device=device)


def as_listed(returned: Any) -> list[Any]:
    """The reverse of `as_returned`."""
    return list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]


def as_returned(results: Sequence[Any]) -> Any:
    """One tensor alone, several as a tuple, and None for none."""
    return results[0] if len(results) == 1 else tuple(results) or None
