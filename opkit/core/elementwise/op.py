"""Element-wise ops: the author gives scalar maths, and this gives shapes, dtypes, gradients and launches."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from opkit.backends.selection import kernel_device
from opkit.backends.torch_private import without_autocast
from opkit.build.unit import Unit
from opkit.core import abi, layout, reference
from opkit.core.binding import Binding
from opkit.core.domains import Domain, Reals, as_number, is_symbolic
from opkit.core.elementwise import kernels
from opkit.core.elementwise.fusion import FusingBinding
from opkit.core.elementwise.launch import Launch
from opkit.core.op import Gradients, Op, Plan, Scalars, Tensors, Wanted
from opkit.core.sharding import Labels
from opkit.core.workload import Sample, Workload
from opkit.errors import FolderError, InputError

Saves = Literal["inputs", "output", "nothing"] | Mapping[str, Sequence[str]]

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_BENCH_SHAPE = (32768, 3072)
_BENCH_SIZE = "x".join(map(str, _BENCH_SHAPE))
_BENCH_LAYOUTS = {
    "bf16": (torch.bfloat16, False),
    "fp32": (torch.float32, False),
    "bf16 transposed": (torch.bfloat16, True),
}


class Elementwise(Op):
    """An op whose result at each place depends on the broadcast inputs at that place.

    Args:
        file: `__file__` of the op's mod.py.
        tensors: each tensor input's name and the values that it may hold.
        scalars: each scalar's name and domain.
        saves: what `derivative` and `df` receive, and so all that backward keeps alive: "inputs", "output" or
            "nothing". A mapping is "inputs" with detail: for each input, the inputs that its partial reads.
        gates: a partial of 0 stops even an infinite or NaN gradient, as torch's relu does.
        keep_kernel: Inductor calls op.cu too. By default it fuses cpu_kernel.py's formula with its neighbours.
        autocast: "float32" or "lower" casts the inputs under autocast; by default they stay as they are.
        baseline: the same op in eager torch, for `opkit bench`; by default cpu_kernel.py's `forward`.
        workloads: rows for `opkit bench`, in place of the family's.
    """

    family = "elementwise"

    def __init__(
        self,
        file: str | os.PathLike[str],
        tensors: Mapping[str, Reals],
        scalars: Mapping[str, Domain] | None = None,
        *,
        saves: Saves = "inputs",
        gates: bool = False,
        keep_kernel: bool = False,
        autocast: Literal["float32", "lower"] | None = None,
        baseline: Callable[..., Any] | None = None,
        workloads: Sequence[Workload] = (),
    ) -> None:
        self.saves = "inputs" if isinstance(saves, Mapping) else saves
        self._reads = saves if isinstance(saves, Mapping) else None
        self.gates, self.keep_kernel = gates, keep_kernel
        super().__init__(file, tensors, scalars, autocast, baseline, workloads)

    def _bound(self) -> Binding:
        return FusingBinding(self)

    @cached_property
    def saved_count(self) -> int:
        return {"inputs": len(self.tensors), "output": 1, "nothing": 0}[self.saves]

    def _check_declaration(self) -> None:
        super()._check_declaration()
        if self.saves not in ("inputs", "output", "nothing"):
            raise self.declaration_error(f'saves must be "inputs", "output", "nothing" or a dict, not {self.saves!r}')
        if self._reads is not None and (
            set(self._reads) != set(self.tensors) or any(set(r) - set(self.tensors) for r in self._reads.values())
        ):
            raise self.declaration_error(f"saves must map each of {list(self.tensors)} to some of those names")
        if len(self.tensors) > kernels.MOST_TENSORS:
            raise self.declaration_error(f"an element-wise op takes at most {kernels.MOST_TENSORS} tensors")
        for name, domain in self.tensors.items():
            if not isinstance(domain, Reals):
                raise self.declaration_error(f"describe the tensor {name} with reals()")
        self.source.symbol("FORWARD"), self.source.symbol("BACKWARD")
        saved = {"inputs": list(self.tensors), "output": ["output"], "nothing": []}[self.saves]
        self.saved_names = saved
        self._formula = self.source.cpu_function("forward", [*self.tensors, *self.scalars])
        self._derivative = self.source.cpu_function("derivative", [*saved, *self.scalars])

    def units(self) -> list[Unit]:
        precisions = [p for p in abi.PRECISIONS if p is not abi.MIXED or len(self.tensors) > 1]
        return [self.unit(precision, options) for precision in precisions for options in self.option_combinations()]

    def _make_unit(self, *variant: Any) -> Unit:
        return kernels.make_unit(self, *variant)

    if TYPE_CHECKING:

        def __call__(self, *args: Any) -> Tensor: ...

    def _call_with_numbers(self, tensors: Tensors, scalars: Scalars) -> Any:
        """A Python number may stand for any tensor but one. It keeps its precision and promotes nothing."""
        tensors = [as_number(t) for t in tensors]
        given = [t for t in tensors if isinstance(t, Tensor)]
        others = [(name, t) for name, t in self._not_tensors(tensors) if not isinstance(t, _NUMBERS)]
        if not given or others:
            name, value = (others or self._not_tensors(tensors))[0]
            raise self.not_a_tensor(name, value)
        if all(t.dim() == 0 for t in given):  # among 0-d tensors alone, a float64 one would promote the rest
            lifted = [t.to(self.common_device_of(given)).unsqueeze(0) if isinstance(t, Tensor) else t for t in tensors]
            return self(*lifted, *scalars).squeeze(0)
        return self(*[t if isinstance(t, Tensor) else _as_tensor(t) for t in tensors], *scalars)

    def _for_fx(self, args: Sequence[Any]) -> Sequence[Any]:
        args = super()._for_fx(args)
        return [*(_as_tensor(t) if isinstance(t, _NUMBERS) else t for t in args[: self._count]), *args[self._count :]]

    @staticmethod
    def common_device_of(tensors: Sequence[Tensor]) -> torch.device:
        return next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)

    def _result_type(self, tensors: Tensors) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
        for name, tensor in zip(self.tensors, tensors, strict=True):
            self.check_float(name, tensor)
        device = self.common_device(tensors)
        shape = layout.broadcast_shape([tensor.shape for tensor in tensors])
        if shape is None:
            shapes = ", ".join(f"{name} {tuple(t.shape)}" for name, t in zip(self.tensors, tensors, strict=True))
            raise InputError(f"{self.name}: the shapes do not broadcast: {shapes}")
        return shape, layout.promoted_dtype(tensors), device

    def empty_results(self, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
        shape, dtype, device = self._result_type(tensors)
        return (torch.empty_strided(shape, layout.result_strides(shape, tensors), dtype=dtype, device=device),)

    def formula(self, *args: Any) -> Tensor:
        return self._evaluate(self._formula, args[: self._count], args[self._count :])

    def formula_results(self, function: Callable[..., Any], tensors: Tensors, scalars: Scalars) -> list[Tensor]:
        return [self._evaluate(function, tensors, scalars)]

    def _evaluate(self, function: Callable[..., Tensor], tensors: Tensors, scalars: Scalars) -> Tensor:
        shape, dtype, device = self._result_type(tensors)
        with without_autocast():
            widened = [t.to(device, abi.compute_dtype(dtype)) for t in tensors]
            value = self.evaluate(function, list(self.tensors), *widened, *scalars)
        if not isinstance(value, Tensor):
            raise FolderError(f"{self.source.cpu.__file__}: forward must return a tensor, not {type(value).__name__}")
        return value.to(dtype) if layout.same_shape(value.shape, shape) else value.to(dtype).expand(shape).clone()

    def _plan_forward(self, backend: str, tensors: Tensors, scalars: Scalars) -> Plan:
        shape, dtype, place = self._result_type(tensors)
        device = kernel_device(self.name, backend, place)
        if device is None:
            return self.scalars_checked(reference.forward_plan(self, tensors, scalars), abi.compute_dtype(dtype))
        target = (shape, layout.result_strides(shape, tensors), dtype)
        return Launch(self, device, place, "FORWARD", target, tensors, [target], scalars).run

    def saved(self, tensors: Tensors, results: Sequence[Tensor], wanted: Wanted) -> Tensors:
        if self.saves != "inputs":
            return results[: self.saved_count]
        if self._reads is None:
            return tensors
        read = {name for own, spec in zip(self.tensors, wanted, strict=True) if spec for name in self._reads[own]}
        return [tensor if name in read else None for name, tensor in zip(self.tensors, tensors, strict=True)]

    def partials(self, saved: Tensors, scalars: Scalars) -> Sequence[Tensor | float]:
        """cpu_kernel.py's derivative, as one partial for each tensor input."""
        slopes = self.evaluate(self._derivative, self.saved_names, *saved, *scalars)
        slopes = slopes if isinstance(slopes, (tuple, list)) else (slopes,)
        if len(slopes) != self._count:
            raise FolderError(
                f"{self.source.cpu.__file__}: derivative must return one partial for each of {list(self.tensors)}, "
                f"but it returned {len(slopes)}"
            )
        return slopes

    def gradients(
        self, compute: Callable[[Wanted], Gradients], grads: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        if self.saves != "nothing":
            return compute(wanted)
        passes = [
            spec and isinstance(slope, (int, float)) and slope == 1 and _matches(grads[0], *spec)
            for spec, slope in zip(wanted, self.partials((), scalars), strict=True)
        ]
        found = compute([None if passed else spec for passed, spec in zip(passes, wanted, strict=True)])
        return [grads[0] if passed else gradient for passed, gradient in zip(passes, found, strict=True)]

    def formula_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        grad = grads[0].to(abi.compute_dtype(grads[0].dtype))
        # An input that was not saved feeds only partials that nobody wants.
        unsaved = partial(torch.ones, (), dtype=grad.dtype, device=grad.device)
        with without_autocast():
            slopes = self.partials([unsaved() if t is None else t.to(grad.device, grad.dtype) for t in saved], scalars)
        return [
            self._chain(grad, slope).sum_to_size(spec[0]).to(spec[1]) if spec else None
            for slope, spec in zip(slopes, wanted, strict=True)
        ]

    def _chain(self, grad: Tensor, slope: Tensor | float) -> Tensor:
        if not self.gates:
            return grad * slope
        # Only what the product would turn into NaN is stopped, which keeps the second derivative where a slope is 0.
        return grad.masked_fill((slope == 0) & ~grad.isfinite(), 0) * slope

    def _gradient_targets(self, grad: Tensor, saved: Tensors, wanted: Wanted) -> tuple[Any, list[Any]]:
        """The layout to run in, and that of each gradient: the same, unless the gradient is a sum."""
        shape = tuple(grad.shape)
        strides = layout.result_strides(shape, [*(t for t in saved if t is not None), grad])

        def strides_for(own: Sequence[int]) -> Sequence[int]:
            missing = len(shape) - len(own)
            return strides[missing:] if layout.same_shape((*[1] * missing, *own), shape) else layout.dense_strides(own)

        return (shape, strides, grad.dtype), [spec and (spec[0], strides_for(spec[0]), spec[1]) for spec in wanted]

    def empty_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        _, targets = self._gradient_targets(grads[0], saved, wanted)
        return [t and torch.empty_strided(t[0], t[1], dtype=t[2], device=grads[0].device) for t in targets]

    def _plan_backward(self, backend: str, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Plan:
        device = kernel_device(self.name, backend, reads[0].device)
        if device is None:
            return reference.backward_plan(self, reads, wanted, scalars)
        space, targets = self._gradient_targets(reads[0], reads[1:], wanted)
        return Launch(self, device, reads[0].device, "BACKWARD", space, reads, targets, scalars).run

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        return [range(-tensor.dim(), 0) for tensor in tensors]

    def batched(
        self, call: Callable[..., Any], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Any:
        ranks = [tensor.dim() - (dim is not None) for tensor, dim in zip(tensors, dims, strict=True)]
        deciding = [tensor for tensor, rank in zip(tensors, ranks, strict=True) if rank or not any(ranks)]
        dtype = layout.promoted_dtype([tensor.unsqueeze(0) for tensor in deciding])
        aligned = []
        for tensor, dim, rank in zip(tensors, dims, ranks, strict=True):
            if dim is not None:
                if rank == 0:  # with its batch axis it would take part in promotion
                    tensor = tensor.to(self.common_device_of(tensors), dtype)
                tensor = tensor.movedim(dim, 0)[(slice(None), *[None] * (max(ranks) - rank))]
            aligned.append(tensor)
        return call(*aligned, *scalars)

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        if self._workloads:
            return self._workloads
        defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
        usual = {
            name: defaults[name] if isinstance(defaults.get(name), int | float | str) else domain.example
            for name, domain in self.scalars.items()
        }
        # Where every partial is 0 backward reads nothing, so there is no floor to hold it to.
        sloped = self.saves != "nothing" or any(self.partials((), list(usual.values())))
        rows = []
        for options in self.option_combinations():
            scalars = (usual | dict(zip(self.choices, options, strict=True))).values()
            for label, samples in self._bench_layouts().items():
                label = " ".join((*map(str, options), _BENCH_SIZE, label))
                rows.append(Workload(label, (*samples, *scalars), function=self, backward=sloped))
        return rows

    @staticmethod
    def rows(label: str, arguments: Callable[[Sample], tuple[Any, ...]], values: Reals | None = None) -> list[Workload]:
        """The family's usual bench rows, for a public function whose `arguments` are made around one large sample."""
        return [
            Workload(f"{label} {_BENCH_SIZE} {name}", arguments(Sample(_BENCH_SHAPE, dtype, values or Reals(), swap)))
            for name, (dtype, swap) in _BENCH_LAYOUTS.items()
        ]

    def _bench_layouts(self) -> dict[str, list[Sample]]:
        def samples(dtype: torch.dtype, transposed: bool = False) -> list[Sample]:
            return [Sample(_BENCH_SHAPE, dtype, domain, transposed) for domain in self.tensors.values()]

        layouts = {name: samples(*form) for name, form in _BENCH_LAYOUTS.items()}
        if self._count > 1:
            *full, last = samples(torch.bfloat16)
            layouts["bf16 broadcast"] = [*full, Sample(_BENCH_SHAPE[1:], last.dtype, last.values)]
        return layouts


def _as_tensor(number: Any) -> Tensor:
    if is_symbolic(number):  # torch.compile keeps a symbol through a product, and freezes it in scalar_tensor
        return torch.ones((), dtype=torch.float64, device="cpu") * torch.sym_float(number)  # type: ignore[no-any-return]
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _matches(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> bool:
    return tensor.dtype == dtype and layout.same_shape(tensor.shape, shape)
