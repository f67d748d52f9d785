"""Recognising the triangle modules of Protenix, RNAPro and OpenFold."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from opkit.kernels.attention.shapes import WIDTHS
from opkit.nn.attention_kernels import OLDEST_ARCHITECTURE, too_old
from opkit.nn.patching import gpus, modules
from opkit.nn.patching.inspection import Unsure, check_class, check_instance, forward_arguments, named_ancestor, setting
from opkit.nn.patching.norms import plan_norm
from opkit.nn.patching.swap import Swap
from opkit.nn.patching.trial import Call, Trials

ATTENTION_NAMES = ("TriangleAttention", "TriangleAttentionStartingNode", "TriangleAttentionEndingNode")
MULTIPLICATION_NAMES = (
    "TriangleMultiplicativeUpdate",
    "TriangleMultiplicationOutgoing",
    "TriangleMultiplicationIncoming",
)
_LINEAR_NAMES = ("Linear", "OpenfoldLinear")

# Each argument that a host may take beside its input and mask, with the value that asks for plain torch.
_ATTENTION_OPTIONS = {
    "chunk_size": None,
    "inplace_safe": False,
    "triangle_attention": "torch",
    "use_cuequivariance_attention": False,
    "use_deepspeed_evo_attention": False,
    "use_lma": False,
    "use_memory_efficient_kernel": False,
}
_MULTIPLICATION_OPTIONS = {
    "inplace_safe": False,
    "_add_with_inplace": False,
    "_inplace_chunk_size": 256,
    "triangle_multiplicative": "torch",
    "use_cuequivariance_multiplicative_update": False,
}

# A module is tried on each call whose options it takes. Chunks of 2 leave a remainder of the trial's 5 tokens.
_TOKENS = 5
_IN_PLACE, _ADDING = {"inplace_safe": True}, {"_add_with_inplace": True}
_CALLS = (
    Call("inference"),
    Call("inference without a mask", {"mask": None}),
    Call("training", training=True),
    Call("training", _ADDING, training=True),  # which means nothing without `inplace_safe`
    Call("an in-place call", _IN_PLACE),
    Call("an in-place call", _IN_PLACE | _ADDING),
    Call("a chunked call", {"chunk_size": 2}),
    Call("a chunked call in training", {"chunk_size": 2}, training=True),
    Call("a chunked in-place call", _IN_PLACE | {"chunk_size": 2}),
    Call("a chunked in-place call", _IN_PLACE | _ADDING | {"_inplace_chunk_size": 2}),
)


def plan_attention(module: nn.Module, known: type, kernel: str, trials: Trials) -> Swap:
    check_instance(module, "it", children=("layer_norm", "linear", "mha"))
    mha, projections = module.get_submodule("mha"), [f"linear_{letter}" for letter in "qkvgo"]
    check_instance(mha, "its mha", children=projections)
    check_class(mha, named_ancestor(mha, ["Attention"]) or type(mha), "its mha")
    _check_linears(module, ["linear", *(f"mha.{name}" for name in projections)])
    norms = _plan_norms(module, trials, "layer_norm")

    heads, width = module.get_parameter("linear.weight").shape
    head_width = len(mha.get_parameter("linear_q.weight")) // max(heads, 1)
    if kernel in ("opkit", "triattention"):
        _check_kernels_fit(head_width, module.get_parameter("linear.weight").device)
    if isinstance(module, modules.HostCall):
        return Swap(type(module), {"kernel": kernel})

    check_class(module, known, "it")
    inf, starting = setting(module, "inf", (float, int)), setting(module, "starting", bool)
    kind = modules.PatchedStartingNode if starting else modules.PatchedEndingNode
    swap = Swap(kind, {"c_in": width, "c_hidden": head_width, "no_heads": heads, "inf": inf, "starting": starting})
    return _tried(module, swap, norms, width, _ATTENTION_OPTIONS, kernel, trials)


def _check_kernels_fit(head_width: int, device: torch.device) -> None:
    if head_width > WIDTHS[-1]:
        raise Unsure(f"its heads are {head_width} wide, and opkit's kernels take at most {WIDTHS[-1]}")
    for index, arch in gpus.architectures(device).items():
        if arch < OLDEST_ARCHITECTURE:
            hint = "" if device.type == "cuda" else "; if the model is for another GPU, move it there before patch"
            raise Unsure(too_old(f"cuda:{index}", arch) + hint)


def plan_multiplication(module: nn.Module, known: type, kernel: str, trials: Trials) -> Swap:
    projections = [f"linear_{name}" for name in ("a_p", "a_g", "b_p", "b_g", "z", "g")]
    check_instance(module, "it", children=("layer_norm_in", "layer_norm_out", *projections))
    _check_linears(module, projections)
    norms = _plan_norms(module, trials, "layer_norm_in", "layer_norm_out")
    if len({module.get_submodule(name).eps for name in norms}) > 1:
        raise Unsure("its two norms differ in eps, and the fused kernels take one")
    if isinstance(module, modules.HostCall):
        return Swap(type(module), {"kernel": kernel})

    check_class(module, known, "it")
    width, hidden = module.get_parameter("linear_z.weight").shape
    outgoing = setting(module, "_outgoing", bool)
    kind = modules.PatchedOutgoing if outgoing else modules.PatchedIncoming

    def tried(writes_input: bool) -> Swap:
        swap = Swap(kind, {"c_z": width, "c_hidden": hidden, "_outgoing": outgoing, "writes_input": writes_input})
        return _tried(module, swap, norms, width, _MULTIPLICATION_OPTIONS, kernel, trials)

    with suppress(Unsure):
        return tried(writes_input=False)  # as opkit.nn's own modules, and some forks
    return tried(writes_input=True)


def _check_linears(module: nn.Module, names: list[str]) -> None:
    """opkit's modules read the parameters of these, and never call them."""
    for name in names:
        linear, subject = module.get_submodule(name), f"its {name}"
        if not isinstance(linear, nn.Linear):
            raise Unsure(f"{subject} is a {type(linear).__name__}, not a torch.nn.Linear")
        check_instance(linear, subject, parameters=("weight", "bias"))
        for kind in type(linear).__mro__:
            if kind is not nn.Module and "forward" in vars(kind) and kind.__name__ not in _LINEAR_NAMES:
                raise Unsure(f"{subject} is of the subclass {kind.__name__}, which has its own forward")
        if getattr(linear, "precision", None) is not None:
            raise Unsure(f"{subject} has its own precision")


def _plan_norms(module: nn.Module, trials: Trials, *names: str) -> dict[str, Swap]:
    return {name: plan_norm(module.get_submodule(name), trials, f"its {name}") for name in names}


def _tried(
    module: nn.Module,
    swap: Swap,
    norms: Mapping[str, Swap],
    width: int,
    plain: Mapping[str, object],
    kernel: str,
    trials: Trials,
) -> Swap:
    """The swap with the host's calling convention and the kernel, once it has passed a trial."""
    arguments = forward_arguments(module, ("x", "z"), ("mask", *plain))
    defaults = {name: given.default for name, given in arguments.items() if given.default is not given.empty}
    attributes = {**swap.attributes, "host_arguments": tuple(arguments), "host_defaults": defaults}

    # Not symmetric, so that swapped axes show, and every row and column keeps a pair.
    mask = torch.ones(2, _TOKENS, _TOKENS, dtype=torch.float32, device="cpu").tril(1)
    usual = {name: value for name, value in {"mask": mask, **plain}.items() if name in arguments}
    optional = arguments.keys() if "mask" in defaults else arguments.keys() - {"mask"}
    calls = [replace(call, options={**usual, **call.options}) for call in _CALLS if call.options.keys() <= optional]
    in_torch = replace(swap, attributes={**attributes, "kernel": "torch"})
    trials.compare(module, in_torch, lambda: torch.randn(*mask.shape, width, dtype=torch.float32), calls, norms)
    return replace(swap, attributes={**attributes, "kernel": kernel})
