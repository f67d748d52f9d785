"""For each kind of layer: its patched class, the settings that that needs, and the calls on which it is tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from opkit.nn.pair_bias_attention import Attending
from opkit.nn.patching import layer_descriptions as kinds
from opkit.nn.patching import layers
from opkit.nn.patching.description import Host
from opkit.nn.patching.dropout import Dropout
from opkit.nn.patching.inspection import described, setting
from opkit.nn.patching.trial import Call, Drawn

# Chunks of 2 and blocks of 4 leave a remainder of the tokens. No two axes have one size, so that swapped ones show.
_BATCH, _SEQUENCES, _TOKENS, _QUERIES, _KEYS = 2, 3, 5, 4, 8
_NUMBER = float, int
_IN_PLACE, _CHUNKS = {"inplace_safe": True}, {"chunk_size": 2}


@dataclass(frozen=True)
class Found:
    """A module that has the parts of a description."""

    module: nn.Module
    host: Host
    layer: Any
    roles: Mapping[str, str]  # the path of each norm, Linear and triangle module
    inner: Mapping[str, Mapping[str, Any]]  # by its field, the attributes of each inner layer once it is swapped

    def width(self, role: str) -> int:
        """That of the input of a Linear."""
        return self.module.get_parameter(f"{self.roles[role]}.weight").shape[1]


@dataclass(frozen=True)
class Trial:
    kind: type
    inputs: Mapping[str, object]  # the tensors of a plain call
    calls: Sequence[Call] = ()  # beside those that every layer gets
    settings: Sequence[Mapping[str, object]] = ({},)  # the first with which the trial passes are taken
    in_fp32: Sequence[str] | None = None
    dropout: Dropout | None = None

    def all_calls(self) -> list[Call]:
        """Their options have opkit's names."""
        spoils = self.kind is layers.PatchedPairBlock
        return [
            Call("inference"),
            Call("training", training=True),
            Call("inference without a mask", {"mask": None}, optional=True),
            Call("an in-place call", _IN_PLACE, spoils=spoils),
            Call("a chunked call", _CHUNKS, optional=True),
            Call("a chunked in-place call", _IN_PLACE | _CHUNKS, optional=True, spoils=spoils),
            *self.calls,
            Call("inference under autocast", autocast=True, in_fp32=self.in_fp32),
            Call("training under autocast", training=True, autocast=True, in_fp32=self.in_fp32),
        ]


def _mask(*shape: int) -> Tensor:
    """It differs along each axis, and every row and column of its last two keeps a place."""
    places = torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)
    return (places % 7 % 4 != 1).to(torch.float32)


def _tokens(width: int, batch: int = _BATCH) -> Drawn:
    return Drawn((batch, _TOKENS, width))


def _pairs(width: int, batch: int = _BATCH) -> Drawn:
    return Drawn((batch, _TOKENS, _TOKENS, width))


def _msa(width: int) -> Drawn:
    return Drawn((_BATCH, _SEQUENCES, _TOKENS, width))


def _both_ways(name: str, options: Mapping[str, object]) -> list[Call]:
    return [Call(f"{mode} {name}", options, training=mode == "training") for mode in ("inference", "training")]


def _transition(found: Found) -> Trial:
    inputs = {"x": _msa(found.width("up")), "mask": _mask(_BATCH, _SEQUENCES, _TOKENS)}
    calls = [
        Call("training in chunks", {"ckpt_chunk_size": 2}, training=True, optional=True),
        Call("inference without a mask under autocast", {"mask": None}, autocast=True),
    ]
    return Trial(layers.PatchedTransition, inputs, calls)


def _adaptive_norm(found: Found) -> Trial:
    width, conditioning = found.module.get_parameter(f"{found.roles['scale']}.weight").shape
    return Trial(layers.PatchedAdaptiveNorm, {"x": _tokens(width), "conditioning": _tokens(conditioning)})


def _conditioned_transition(found: Found) -> Trial:
    inputs = {"x": _tokens(found.width("up")), "conditioning": _tokens(found.width("output_gate"))}
    return Trial(layers.PatchedConditionedTransition, {**inputs, "mask": _mask(_BATCH, _TOKENS)})


def _attending(found: Found) -> Attending:
    heads, inf = setting(found.module, found.layer.heads, int), described(found.module, found.layer.inf, _NUMBER)
    return Attending(heads, inf, in_fp32=getattr(found.layer, "in_fp32", False))


def _over_tokens(found: Found, prefix: str, attending: Attending, kind: type[layers.PatchedLayer]) -> Trial:
    """For an attention with a pair bias, or a block around one whose roles have this prefix."""
    width, has_bias = found.width(f"{prefix}q"), f"{prefix}pair_bias" in found.roles
    pair = found.width(f"{prefix}pair_bias") if has_bias else attending.heads
    widths = {"x": width, "keys": width}
    if f"{prefix}output_gate" in found.roles:
        widths["conditioning"] = found.width(f"{prefix}output_gate")
    inputs, samples = ({name: _tokens(size, batch) for name, size in widths.items()} for batch in (_BATCH, 2 * _BATCH))
    windows = {"n_queries": _QUERIES, "n_keys": _KEYS, "z": Drawn((_BATCH, 2, _QUERIES, _KEYS, pair))}
    calls = [
        Call("samples that share z", {"z": _pairs(pair, batch=1)}, training=True, optional=True),
        Call("samples that repeat z", {**samples, "mask": _mask(2 * _BATCH, _TOKENS), "repeats": 2}),
        *_both_ways("with a masked transition", {"masks_transition": True}),
        Call("attention in fp32", {"in_fp32": True}, optional=True),
        *_both_ways("in windows", windows),
        Call("a chunked in-place call in windows", {**windows, **_IN_PLACE, **_CHUNKS}, optional=True),
        *_both_ways("on a normalized z", {"normalized": True, "z": Drawn((_BATCH, pair, _TOKENS, _TOKENS))}),
    ]
    tensors = {**inputs, "z": _pairs(pair), "mask": _mask(_BATCH, _TOKENS)}
    return Trial(kind, tensors, calls, [{"attending": attending}], () if attending.in_fp32 else None)


def _pair_bias_attention(found: Found) -> Trial:
    return _over_tokens(found, "", _attending(found), layers.PatchedPairBiasAttention)


def _diffusion_block(found: Found) -> Trial:
    return _over_tokens(found, "attention.", found.inner["attention"]["attending"], layers.PatchedDiffusionBlock)


def _msa_attention(found: Found) -> Trial:
    z = _pairs(found.width("pair_bias")) if "pair_bias" in found.roles else None
    inputs = {"m": _msa(found.width("q")), "z": z, "mask": _mask(_BATCH, _SEQUENCES, _TOKENS)}
    return Trial(layers.PatchedMSAAttention, inputs, settings=[{"attending": _attending(found)}])


def _outer_product(found: Found) -> Trial:
    mask = _mask(_BATCH, _SEQUENCES, _TOKENS)
    mask[0, :, -1] = 0  # a count of 0 shows how it divides
    settings = [{"count_eps": described(found.module, found.layer.eps, _NUMBER)}]
    inputs = {"m": _msa(found.width("a")), "mask": _mask(_BATCH, _SEQUENCES, _TOKENS)}
    return Trial(layers.PatchedOuterProduct, inputs, [Call("inference with padding", {"mask": mask})], settings)


def _pair_averaging(found: Found) -> Trial:
    inputs = {"m": _msa(found.width("v")), "z": _pairs(found.width("pair_bias"))}
    settings = [{"masked_by": described(found.module, found.layer.inf, _NUMBER)}]
    return Trial(layers.PatchedPairAveraging, {**inputs, "mask": _mask(_BATCH, _TOKENS, _TOKENS)}, (), settings)


def _pair_block(found: Found) -> Trial:
    layer, z = found.layer, _pairs(found.width("transition.up"))
    setting(found.module, layer.rate, _NUMBER)
    attending = found.inner["attention"]["attending"] if "attention" in found.inner else None
    s = _tokens(found.width("single.attention.q")) if attending else None
    inputs = {"s": s, "z": z, "mask": _mask(_BATCH, _TOKENS), "pair_mask": _mask(_BATCH, _TOKENS, _TOKENS)}
    single = [path for role, path in found.roles.items() if role.startswith("single.")]
    in_fp32 = single if layer.in_fp32 else () if attending and attending.in_fp32 else None
    narrow = {name: drawn._replace(dtype=torch.bfloat16) for name, drawn in (("s", s), ("z", z)) if drawn}
    calls = [
        Call("inference without a mask", {"pair_mask": None}, optional=True),
        *_both_ways("with a masked transition", {"masks_transition": True}),
        Call("a chunked call", {"attention_chunk_size": 2}, optional=True),
        Call("bf16 inputs under autocast", narrow, autocast=True, in_fp32=in_fp32),
    ]
    common = {
        "attending": attending,
        "plain_switches": {name: found.host.switches[name] for name in layer.unchunked_by},
    }
    settings = [{**common, "writes_input": writes} for writes in (False, True)]
    last = [found.inner[name]["host_parts"][2 if name in ("outgoing", "incoming") else -1] for name in layer.TRIANGLES]
    dropped = tuple(f"{found.roles[name]}.{path}" for name, path in zip(layer.TRIANGLES, last, strict=True))
    dropout = Dropout(layer.rate, dropped, found.roles["transition.out"])
    return Trial(layers.PatchedPairBlock, inputs, calls, settings, in_fp32, dropout)


TRIALS: dict[type, Callable[[Found], Trial]] = {
    kinds.Transition: _transition,
    kinds.AdaptiveNorm: _adaptive_norm,
    kinds.ConditionedTransition: _conditioned_transition,
    kinds.PairBiasAttention: _pair_bias_attention,
    kinds.MSAAttention: _msa_attention,
    kinds.OuterProduct: _outer_product,
    kinds.PairAveraging: _pair_averaging,
    kinds.DiffusionBlock: _diffusion_block,
    kinds.PairBlock: _pair_block,
}


def host_calls(trial: Trial, found: Found, names: Mapping[str, str]) -> list[Call]:
    """Each call whose options the host takes, under its `names`. Inputs that it lacks are left out."""
    calls, plain = [], {**found.layer.OPTIONS, **found.host.switches, **trial.inputs}
    for call in trial.all_calls():
        asked = {meaning for meaning, value in call.options.items() if meaning not in trial.inputs or value is None}
        if asked <= names.keys():
            first, *others = [(name, {**plain, **call.options}[meaning]) for meaning, name in names.items()]
            calls.append(replace(call, input=first[1], options=dict(others)))
    return calls
