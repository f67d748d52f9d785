"""Holding a triangle module to the hosts' descriptions, and planning its swap."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from opkit.kernels.attention.shapes import WIDTHS
from opkit.nn.attention_kernels import OLDEST_ARCHITECTURE, OWN_KERNELS, too_old
from opkit.nn.patching import gpus, modules
from opkit.nn.patching.description import Attention, Host, Layer, Multiplication
from opkit.nn.patching.inspection import (
    Unsure,
    by_meaning,
    check_class,
    check_instance,
    check_linear,
    defaults_of,
    described,
    first_sure,
    forward_arguments,
    named_ancestor,
)
from opkit.nn.patching.norms import plan_norm
from opkit.nn.patching.swap import Swap
from opkit.nn.patching.trial import Call, Drawn, Trials

# A module is tried on each call whose options it takes. Chunks of 2 leave a remainder of the trial's 5 tokens.
_TOKENS = 5
_IN_PLACE, _ADDING = {"inplace_safe": True}, {"_add_with_inplace": True}
_CHUNKS, _TRANSPOSED = {"chunk_size": 2}, {"transpose_bias": True}
_CALLS = (
    Call("inference"),
    Call("inference without a mask", {"mask": None}),
    Call("training", training=True),
    Call("training", _ADDING, training=True),  # which means nothing without `inplace_safe`
    Call("an in-place call", _IN_PLACE),
    Call("an in-place call", _IN_PLACE | _ADDING),
    Call("a chunked call", _CHUNKS, optional=True),
    Call("a chunked call in training", _CHUNKS, training=True, optional=True),
    Call("a chunked in-place call", _IN_PLACE | _CHUNKS, optional=True),
    Call("a chunked in-place call", _IN_PLACE | _ADDING | {"_inplace_chunk_size": 2}),
    Call("a call with a transposed bias", _TRANSPOSED),
    Call("training with a transposed bias", _TRANSPOSED, training=True),
    Call("a chunked call with a transposed bias", _TRANSPOSED | _CHUNKS, optional=True),
    Call("inference under autocast", autocast=True),
    Call("training under autocast", training=True, autocast=True),
)
# What an in-place call does to z. The trial finds out. A module that does none of these gets the first one's reason.
_WRITES = (
    {"writes_input": True, "writes_only_sums": False},
    {"writes_input": True, "writes_only_sums": True},  # as the fused multiplications of OpenFold and OpenFold3
    {"writes_input": False, "writes_only_sums": False},  # as opkit.nn's own modules, and some forks
)


class Triangles:
    """Plans the swaps of one model's triangle modules."""

    def __init__(self, hosts: Sequence[Host], attention: str, multiplication: str, trials: Trials) -> None:
        self._hosts, self._attention, self._multiplication, self._trials = hosts, attention, multiplication, trials

    def plan(self, module: nn.Module) -> Swap | None:
        """None if no host has a triangle module of that name."""
        if isinstance(module, modules.HostCall):
            return self._with_another_kernel(module)
        # Hosts share their class names, so it is the parts and arguments that tell them apart.
        named = [
            (_misfits(module, host, layer), partial(self._plan_as, module, host, layer, known))
            for host in self._hosts
            for layer in host.layers
            if isinstance(layer, Attention | Multiplication) and (known := named_ancestor(module, layer.classes))
        ]
        if not named:
            return None
        fewest = min(misfits for misfits, _ in named)
        return first_sure(plan for misfits, plan in named if misfits == fewest)

    def _with_another_kernel(self, module: nn.Module) -> Swap:
        if isinstance(module, modules.PatchedAttention):
            if self._attention in OWN_KERNELS:
                check_attention_fits(module.c_hidden, next(module.parameters()).device)
            return Swap(type(module), {"kernel": self._attention})
        return Swap(type(module), {"kernel": self._multiplication})

    def _plan_as(self, module: nn.Module, host: Host, layer: Attention | Multiplication, known: type) -> Swap:
        _check_parts(module, host, layer)
        norms = {
            path: plan_norm(module.get_submodule(path), self._hosts, self._trials, f"its {path}")
            for path in layer.norms
        }
        check_class(module, known, "it")
        if isinstance(layer, Attention):
            kernel, swaps = self._attention, [_attention_swap(module, host, layer, self._attention)]
        else:
            kernel, swaps = self._multiplication, _multiplication_swaps(module, layer)
        swap = first_sure(partial(self._tried, module, host, layer, swap, norms) for swap in swaps)
        return swap.having(kernel=kernel)

    def _tried(self, module: nn.Module, host: Host, layer: Layer, swap: Swap, norms: Mapping[str, Swap]) -> Swap:
        """The swap with the host's calling convention, once it has passed a trial."""
        arguments = forward_arguments(module, layer.inputs, host.options_of(layer))
        defaults, names = defaults_of(arguments), by_meaning(list(arguments)[1:], layer.arguments)
        swap = swap.having(
            host_parts=layer.parts,
            host_arguments=tuple(arguments),
            host_defaults=defaults,
            host_names={meaning: name for meaning, name in names.items() if meaning != name},
            kernel="torch",
        )

        # Not symmetric, so that swapped axes show, and every row and column keeps a pair.
        mask = torch.ones(2, _TOKENS, _TOKENS, dtype=torch.float32, device="cpu").tril(1)
        plain = {"mask": mask, **layer.OPTIONS, **host.switches}
        optional = {meaning for meaning, name in names.items() if meaning != "mask" or name in defaults}
        calls = [
            replace(call, options={name: call.options.get(meaning, plain[meaning]) for meaning, name in names.items()})
            for call in _CALLS
            if call.options.keys() <= optional
        ]
        width = swap.attributes["c_in" if isinstance(layer, Attention) else "c_z"]
        shape: Any = *mask.shape, width
        self._trials.compare(module, swap, [replace(call, input=Drawn(shape)) for call in calls], norms)
        return swap


def _misfits(module: nn.Module, host: Host, layer: Layer) -> int:
    """How many described parts the module lacks, and how many of its arguments are not described."""
    present = dict(module.named_modules(remove_duplicate=False))
    arguments = inspect.signature(module.forward).parameters.keys()
    return len(layer.parts - present.keys()) + len(arguments - {*layer.inputs, *host.options_of(layer)})


def _check_parts(module: nn.Module, host: Host, layer: Layer) -> None:
    """Raise unless the module holds the described parts, and nothing else."""
    children: dict[str, list[str]] = {}
    for names in (path.split(".") for path in layer.parts):
        for depth, name in enumerate(names):
            children.setdefault(".".join(names[:depth]), []).append(name)
    for path, names in children.items():  # a parent comes before its children, so each is known to exist
        container, subject = module.get_submodule(path), f"its {path}" if path else "it"
        check_instance(container, subject, children=names)
        if path and (known := named_ancestor(container, host.containers)):
            check_class(container, known, subject)
    for path in layer.parts:
        if path not in layer.norms:
            check_linear(module.get_submodule(path), host.linears, f"its {path}")


def _weight(module: nn.Module, path: str) -> torch.Tensor:
    return module.get_parameter(f"{path}.weight")


def _attention_swap(module: nn.Module, host: Host, layer: Attention, kernel: str) -> Swap:
    heads, width = _weight(module, layer.pair_bias).shape
    head_width = len(_weight(module, layer.q)) // max(heads, 1)
    if kernel in OWN_KERNELS:
        check_attention_fits(head_width, _weight(module, layer.q).device)
    inf, starting = described(module, layer.inf, (float, int)), described(module, layer.starting, bool)
    kind = modules.PatchedStartingNode if starting else modules.PatchedEndingNode
    swap = Swap(kind, {"c_in": width, "c_hidden": head_width, "no_heads": heads, "inf": inf, "starting": starting})
    if layer.unchunked_by and layer.unchunked_by in inspect.signature(module.forward).parameters:
        return swap.having(unchunked_by=(layer.unchunked_by, host.switches[layer.unchunked_by]))
    return swap


def check_attention_fits(head_width: int, device: torch.device) -> None:
    if head_width > WIDTHS[-1]:
        raise Unsure(f"its heads are {head_width} wide, and opkit's kernels take at most {WIDTHS[-1]}")
    for index, arch in gpus.architectures(device).items():
        if arch < OLDEST_ARCHITECTURE:
            hint = "" if device.type == "cuda" else "; if the model is for another GPU, move it there before patch"
            raise Unsure(too_old(f"cuda:{index}", arch) + hint)


def _multiplication_swaps(module: nn.Module, layer: Multiplication) -> list[Swap]:
    """One for each way of writing to z."""
    if len({module.get_submodule(path).eps for path in layer.norms}) > 1:
        raise Unsure("its two norms differ in eps, and the fused kernels take one")
    width, hidden = _weight(module, layer.p_out).shape
    outgoing = described(module, layer.outgoing, bool)
    kind = modules.PatchedOutgoing if outgoing else modules.PatchedIncoming
    return [Swap(kind, {"c_z": width, "c_hidden": hidden, "_outgoing": outgoing, **writes}) for writes in _WRITES]
