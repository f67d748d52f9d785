"""Every private name of torch that opkit uses. If one has moved, opkit refuses to run rather than guess."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad, profiler
from torch.nn import Module, Parameter

from opkit.errors import OpkitError

F = TypeVar("F", bound=Callable[..., Any])


def _moved(path: str) -> OpkitError:
    return OpkitError(
        f"opkit does not support torch {torch.__version__}, which has no torch.{path}; "
        "upgrade opkit, or install a torch version that its README lists"
    )


def private(path: str) -> Any:
    try:
        return reduce(getattr, path.split("."), torch)
    except AttributeError:
        raise _moved(path) from None


def private_module(path: str) -> Any:
    """A module that `import torch` may not have loaded."""
    try:
        return import_module(f"torch.{path}")
    except ModuleNotFoundError as error:
        if f"torch.{path}.".startswith(f"{error.name}."):
            raise _moved(path) from None
        raise


def _require_attributes(instance: object, kind: str, names: Iterable[str]) -> None:
    """For attributes that only an instance of torch's class `kind` has."""
    for name in names:
        if not hasattr(instance, name):
            raise _moved(f"{kind}.{name}")


if TYPE_CHECKING:
    from torch.autograd.function import _SingleLevelFunction
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    SingleLevelFunction = _SingleLevelFunction
else:
    SingleLevelFunction = private("autograd.function._SingleLevelFunction")  # Function's base, unknown to torch.func
    TorchDispatchMode = private("utils._python_dispatch.TorchDispatchMode")

transforms_active = private("_C._are_functorch_transforms_active")
below_autograd = private("_C._AutoDispatchBelowAutograd")
without_autocast = private("_C._DisableAutocast")
any_autocast = private("_C._is_any_autocast_enabled")
# Function.apply without the Python preamble that it has before torch 2.14, which costs microseconds.
private("_C._FunctionBase.apply")
bare_apply = private("_C._FunctionBase").__dict__["apply"]
without_dispatch_modes = private("_C._DisableTorchDispatch")
without_function_modes = private("_C.DisableTorchFunction")
is_zero_tensor = private("Tensor._is_zerotensor")
jit_tracing = private("_C._is_tracing")
destroy_library = private("library.Library._destroy")
# The kernels behind torch's own autograd formulas and its attention, which have no public names.
softmax_backward = private("_softmax_backward_data")
log_softmax_backward = private("_log_softmax_backward_data")
cpu_attention = private("_scaled_dot_product_flash_attention_for_cpu")

_without_transforms = private("_C._DisableFuncTorch")
_keys_of = private("_C._dispatch_keys")
_key_bits = private("_C.DispatchKeySet.raw_repr")
dispatch_mode_count = private("_C._len_torch_dispatch_stack")
_mode_stack = private("utils._python_dispatch._get_current_dispatch_mode_stack")
_push_mode = private("_C._push_on_torch_dispatch_stack")
_pop_mode = private("_C._pop_torch_dispatch_stack")
_function_modes = private("_C._is_torch_function_mode_enabled")
_legacy_batched = private("_C._functorch.is_legacy_batchedtensor")
_backward_task = private("_C._current_graph_task_id")
_unpack_dual = private("_unpack_dual")
_make_dual = private("_make_dual")
_allow_single_level = private("_C._functorch.set_single_level_autograd_function_allowed")
_single_level_allowed = private("_C._functorch.get_single_level_autograd_function_allowed")
_allow_leaves = private("_C._functorch.set_inplace_requires_grad_allowed")
_leaves_allowed = private("_C._functorch.get_inplace_requires_grad_allowed")
_forward_grad_enabled = private("_C._is_fwd_grad_enabled")
_with_forward_grad = private("autograd.forward_ad._set_fwd_grad_enabled")
private("autograd.forward_ad._current_level")
private("autograd.profiler._is_profiler_enabled")
private("Tensor._base")
private("_C._FunctionBase.maybe_clear_saved_tensors")
private("Tensor._version")
private("nn.Module._load_from_state_dict")  # opkit.nn overrides it
# If this were renamed, clearing it would do nothing, and a copy of a module would run the original.
private("nn.Module._compiled_call_impl")


def _plain_bits() -> int:
    key_set = private("_C.DispatchKeySet")
    names = ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView")
    return reduce(lambda bits, name: bits | _key_bits(key_set(private(f"_C.DispatchKey.{name}"))), names, 0)


_UNUSUAL_BITS = ~_plain_bits()
_CONSTANT_TYPES = frozenset((float, int, bool, str, type(None)))


class EagerMode(TorchDispatchMode):
    """A mode that never meets torch.compile, so it need not import Dynamo and turn it off at each operation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def pushed(mode: EagerMode) -> Iterator[None]:
    """`with mode:` for this thread alone. That statement also sets flags which every thread's Dynamo reads."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode(None)


def fast_tensor_functions(kind: str) -> dict[str, Any]:
    """What Inductor's code allocates and takes views with, at about half the cost of torch's public functions."""
    return {
        "empty": private(f"_C._dynamo.guards._empty_strided_{kind}"),
        "view": private("_C._dynamo.guards._reinterpret_tensor"),
        "current": private("_C._cuda_getDevice") if kind == "cuda" else None,
    }


def exporting_by_flags() -> Callable[[], bool]:
    """For code that Dynamo traces in a torch whose `is_exporting` says yes under torch.compile too."""
    private("compiler._is_exporting_flag")

    def is_exporting() -> bool:
        tracer = private_module("_dynamo.symbolic_convert").InstructionTranslator.current_tx()
        return bool(torch.compiler._is_exporting_flag or tracer.output.export)

    return constant_to_dynamo(is_exporting)


def constant_to_dynamo(function: F) -> F:
    """Dynamo then calls it in place of tracing it. torch.compiler.assume_constant_result would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def hidden_from_dynamo(function: Any) -> Any:
    """Dynamo then traces nothing that it calls. torch.compiler.disable would import Dynamo at once."""
    return private("_disable_dynamo")(lambda *args: function(*args))  # it sets an attribute, which no method takes


def raw_stream_getter() -> Any:
    """The function from a device index to torch's current stream there. CPU builds lack it."""
    return private("_C._cuda_getCurrentRawStream")


def add_inductor_decompositions(decompositions: dict[Any, Any]) -> None:
    private_module("_inductor.decomposition")
    # Asked for now, because an error inside a decomposition only keeps the kernel.
    private("fx.experimental.proxy_tensor.disable_proxy_modes_tracing")
    private("_inductor.decomposition.decompositions").update(decompositions)
    private("_inductor.decomposition.fast_random_decomps").cache_clear()  # a copy of that table


def order_reads_before_writes(operator: Any) -> None:
    """Mend Inductor for an operator that mutates, if it is loaded.

    It puts off `y = 2 * x` until y is needed. When an operator writes to x, it does so only after the call.
    """
    if "torch._inductor.lowering" not in sys.modules or operator in private("_inductor.lowering.lowerings"):
        return
    call, state = private("_inductor.lowering.fallback_handler")(operator), private("_inductor.virtualized.V")
    is_written = [bool(each.alias_info and each.alias_info.is_write) for each in operator._schema.arguments]

    def lower(*args: Any, **kwargs: Any) -> Any:
        for arg in compress(args, is_written):
            for box in arg if isinstance(arg, list | tuple) else [arg]:
                box.realize()
                state.graph.mark_buffer_mutated(box.get_name())
        return call(*args, **kwargs)

    private("_inductor.lowering.lowerings")[operator] = lower


def tracing_counted_sizes() -> Any:
    """A context in which Dynamo keeps an operator whose shapes depend on values. In torch 2.7 `fullgraph` does not."""
    return private_module("_dynamo.config").patch(capture_dynamic_output_shape_ops=True)


def without_proxy_tracing() -> Any:
    return private("fx.experimental.proxy_tensor.disable_proxy_modes_tracing")()


def bare_tensor(kind: type[Tensor]) -> Any:
    """An instance with no values, which no transform, mode or tracer has touched."""
    with _without_transforms(), without_dispatch_modes(), without_function_modes():
        return torch.empty((), device="meta").as_subclass(kind)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def version_of(value: object) -> int | None:
    """How often a tensor has been written to, where torch counts that."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def dispatch_modes() -> list[Any]:
    return list(_mode_stack()) if dispatch_mode_count() else []


def replicates_implicitly() -> bool:
    """Whether DTensor's `implicit_replication()` is on."""
    return bool(private("distributed.tensor.DTensor._op_dispatcher._allow_implicit_replication"))


def mutates(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def cpu_attention_backward(*args: Any, **options: Any) -> Any:
    return private("ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default")(*args, **options)


def cpu_multiplies_bf16() -> bool:
    """Whether this processor has fast matrix products in bf16."""
    return torch.backends.mkldnn.is_available() and bool(private("ops.mkldnn._is_mkldnn_bf16_supported")())


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_require_attributes(Module(), "nn.Module", (*_HOOK_TABLES, "_parameters", "_modules"))
_require_attributes(torch.ops.aten.neg.default, "_ops.OpOverload", ["_schema"])


def has_hooks(module: Module) -> bool:
    """Whether calling the module runs hooks of its own."""
    return any(getattr(module, table) for table in _HOOK_TABLES)


_require_attributes(torch.nn.modules.module, "nn.modules.module", [f"_global{table}" for table in _HOOK_TABLES])


def runs_only_forward(module: Module) -> bool:
    """Whether calling the module runs its class's `forward`, with no hook of any kind, and not compiled."""
    shared = any(getattr(torch.nn.modules.module, f"_global{table}") for table in _HOOK_TABLES)
    return not (shared or has_hooks(module) or "forward" in module.__dict__ or module._compiled_call_impl is not None)


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """`layer.weight, layer.bias`. A module finds a parameter only after a failed lookup, which is far slower."""
    own = getattr(layer, "_parameters", {})
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)


def detached_copy(module: Module) -> Module:
    """A shallow copy whose parameters and children can be replaced without touching the module's."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module), _parameters=dict(module._parameters), _modules=dict(module._modules))
    copied._compiled_call_impl = None  # from `module.compile()`, and bound to the original
    return copied


def _mode_is_on(profiler_counts: bool = True) -> bool:
    return bool(
        transforms_active()
        or dispatch_mode_count()
        or _function_modes()
        or jit_tracing()
        or forward_ad._current_level >= 0
        or (profiler._is_profiler_enabled and profiler_counts)
    )


def nobody_watches(tensors: Iterable[Tensor | None], *, profiler_counts: bool = True) -> bool:
    """Whether a call may skip the dispatcher: no mode or transform is on, and each tensor is plain memory."""
    # The type alone would let through sparse, negated, zero and wrapped tensors.
    return not _mode_is_on(profiler_counts) and all(
        t is None or (type(t) in (Tensor, Parameter) and not _key_bits(_keys_of(t)) & _UNUSUAL_BITS) for t in tensors
    )


def call_key(
    args: Iterable[Any], backend: object, autocast: bool, profiler_counts: bool = True
) -> tuple[Any, ...] | None:
    """All that tells one call from another. Where nobody watched a call, nobody watches another of its key.

    Reading dispatch keys is slow, so this goes by their signs: an unusual tensor is negated or has no memory.
    """
    if _mode_is_on(profiler_counts):
        return None
    key = [backend, is_grad_enabled(), autocast and _autocast_state()]
    try:
        for arg in args:
            kind = type(arg)
            if kind is Tensor or kind is Parameter:
                if not (address := arg.data_ptr()) or arg.is_neg():
                    return None
                key += arg.shape, arg.stride(), arg.dtype, arg.device, address % 16, arg.requires_grad
            elif kind in _CONSTANT_TYPES:
                key += kind, arg or str(arg)  # 0.0 equals -0.0
            else:
                return None
    except RuntimeError:  # it has no address, or no strides
        return None
    return tuple(key)


def _autocast_state() -> tuple[Any, ...]:
    on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return on("cuda") and dtype("cuda"), on("cpu") and dtype("cpu")


def run_eagerly(tensors: Iterable[Tensor | None]) -> bool:
    """Whether these hold values now, under torch.func or not, and no tracer records what is done with them."""
    return not (dispatch_mode_count() or jit_tracing()) and all(
        t is None or (type(t) in (Tensor, Parameter) and not _legacy_batched(t)) for t in tensors
    )


def primal_and_tangent(tensor: Tensor | None, traced: bool = False) -> tuple[Any, Any]:
    """A tensor with no tangent stays the same object. `traced` is as in `is_transformed`."""
    if tensor is None or not (traced or dispatch_mode_count() or in_forward_mode()):
        return tensor, None
    primal, tangent = _unpack_dual(tensor, 0)
    return (tensor, None) if tangent is None else (primal, tangent)


def as_leaf(tensor: Tensor) -> Tensor:
    """`requires_grad_()`, at the present level of torch.func if there is one."""
    allowed = _leaves_allowed()
    _allow_leaves(True)
    try:
        return tensor.requires_grad_()
    finally:
        _allow_leaves(allowed)


def is_recomputing() -> bool:
    """Whether a checkpoint is running its function for the second time."""
    frame = sys._getframe() if _backward_task() != -1 else None
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.checkpoint":
        frame = frame.f_back
    return frame is not None


def in_custom_function() -> bool:
    """Whether an autograd.Function's forward is running. Only that and inference mode turn forward gradients off."""
    return not (_forward_grad_enabled() or torch.is_inference_mode_enabled())


def with_tangent(primal: Tensor, tangent: Tensor) -> Any:
    return _make_dual(primal, tangent, 0)


@contextmanager
def node_at_one_level() -> Iterator[Callable[..., Any]]:
    """Lets a node be recorded at the present level of torch.func alone.

    A node's forward runs with both kinds of gradient off, which the outer levels need. So this gives a function that
    calls another with them as they were.
    """
    allowed, forward_grad = _single_level_allowed(), _forward_grad_enabled()

    def as_outside(function: Callable[..., Any], *args: Any) -> Any:
        with torch.enable_grad(), _with_forward_grad(forward_grad):
            return function(*args)

    _allow_single_level(True)
    try:
        yield as_outside
    finally:
        _allow_single_level(allowed)


def is_transformed(tensors: Iterable[Tensor | None], *, traced: bool = False) -> bool:
    """Whether torch.func, forward mode or batched autograd needs to see the operations of this call.

    A graph from torch.compile opens dual levels without telling `forward_ad`, so while one is traced, or
    runs (`traced`), each tensor is asked.
    """
    if transforms_active():
        return True
    dual = traced or dispatch_mode_count() or forward_ad._current_level >= 0
    return any(
        _legacy_batched(tensor) or (dual and _unpack_dual(tensor, 0)[1] is not None)
        for tensor in tensors
        if tensor is not None
    )
