"""How a model family names its other layers and its blocks. The defaults are Protenix's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

from opkit.errors import InputError
from opkit.nn.patching.description import Layer, check_names, check_type


def _own(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_HEADS = _own("norm", "pair_norm", "pair_bias", "q", "k", "v", "gate", "out")
_IN_PLACE_OR_CHUNKED = {"inplace_safe": False, "chunk_size": None}
_WINDOWS = {"n_queries": None, "n_keys": None, "normalized": False}


@dataclass(frozen=True, kw_only=True)
class Composite(Layer):
    """A layer whose parts are norms, Linears and other layers. Each is a submodule's path, or None if there is none."""

    INPUTS: ClassVar = ()
    ROLES: ClassVar[Mapping[str, str]]
    """For each field that names a part, its role in opkit's function."""
    OPTIONAL: ClassVar[Sequence[str]] = ()
    """The parts that only some modules of the class have."""

    @property
    def paths(self) -> dict[str, str]:
        return {name: path for name in self.ROLES if (path := getattr(self, name)) is not None}

    @property
    def norms(self) -> tuple[str, ...]:
        return tuple(path for name, path in self.paths.items() if name.endswith("norm"))

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.paths.values())

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is bool:
                check_type(self, field.name, bool, "a bool")
            elif field.name in self.ROLES and field.name not in self.OPTIONAL:
                check_type(self, field.name, str, "the path of a submodule")
        if hasattr(self, "inf"):
            check_type(self, "inf", (str, float, int), "an attribute's name or a number")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Transition(Composite):
    """out(silu(gate(y)) * up(y)) with y = norm(x), or without a gate out(relu(up(y))). A mask multiplies it."""

    norm: str = "layernorm1"
    gate: str | None = "linear_no_bias_a"
    up: str = "linear_no_bias_b"
    out: str = "linear_no_bias"
    keeps_dtype: str = "in eval mode"
    """When the result has x's dtype under autocast: "always", "in eval mode" or "never"."""

    ROLES: ClassVar = _own("norm", "gate", "up", "out")
    OPTIONAL: ClassVar = ("gate",)
    OPTIONS: ClassVar = {"x": None, "mask": None, "chunk_size": None, "ckpt_chunk_size": None}

    def __post_init__(self) -> None:
        if self.keeps_dtype not in ("always", "in eval mode", "never"):
            raise InputError(f'Transition: keeps_dtype={self.keeps_dtype!r} is not "always", "in eval mode" or "never"')
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class AdaptiveNorm(Composite):
    """sigmoid(scale(y)) * norm(x) + shift(y), with y = conditioning_norm(conditioning)."""

    norm: str = "layernorm_a"
    conditioning_norm: str = "layernorm_s"
    scale: str = "linear_s"
    shift: str = "linear_nobias_s"

    ROLES: ClassVar = _own("norm", "conditioning_norm", "scale", "shift")
    OPTIONS: ClassVar = {"x": None, "conditioning": None}


@dataclass(frozen=True, kw_only=True)
class ConditionedTransition(Composite):
    """sigmoid(output_gate(conditioning)) * out(silu(gate(y)) * up(y)), where y is x's adaptive norm."""

    norm: str = "adaln"
    gate: str | None = "linear_nobias_a1"
    third_and_gate: str | None = None
    """In place of `gate`, a Linear whose first half is a third factor."""
    up: str = "linear_nobias_a2"
    out: str = "linear_nobias_b"
    output_gate: str = "linear_s"

    ROLES: ClassVar = _own("norm", "gate", "third_and_gate", "up", "out", "output_gate")
    OPTIONAL: ClassVar = ("gate", "third_and_gate")
    OPTIONS: ClassVar = {"x": None, "conditioning": None, "mask": None, "chunk_size": None}


@dataclass(frozen=True, kw_only=True)
class PairBiasAttention(Composite):
    """What `opkit.nn.AttentionPairBias` computes. Without `pair_bias`, z is the bias itself."""

    norm: str | None = "layernorm_a"
    key_norm: str | None = "layernorm_kv"
    pair_norm: str | None = "layernorm_z"
    pair_bias: str | None = "linear_nobias_z"
    q: str = "attention.linear_q"
    k: str = "attention.linear_k"
    v: str = "attention.linear_v"
    gate: str = "attention.linear_g"
    out: str = "attention.linear_o"
    output_gate: str | None = "linear_a_last"
    heads: str = "n_heads"
    """The attribute that holds their number."""
    inf: str | float = 1e9
    """The attribute that holds what is taken off a masked logit, or the value itself."""
    in_fp32: bool = False
    """Whether the attention itself stays in fp32 under autocast."""

    ROLES: ClassVar = _HEADS | _own("key_norm", "output_gate")
    OPTIONAL: ClassVar = ("norm", "key_norm", "pair_norm", "pair_bias", "output_gate")
    OPTIONS: ClassVar = {
        **dict.fromkeys(("x", "keys", "conditioning", "z", "mask")),
        **{"repeats": 1, "in_fp32": False, **_WINDOWS, **_IN_PLACE_OR_CHUNKED},
    }


@dataclass(frozen=True, kw_only=True)
class MSAAttention(Composite):
    """Gated attention along each row of an MSA, with or without a pair bias. The defaults are OpenFold's."""

    norm: str = "layer_norm_m"
    pair_norm: str | None = "layer_norm_z"
    pair_bias: str | None = "linear_z"
    q: str = "mha.linear_q"
    k: str = "mha.linear_k"
    v: str = "mha.linear_v"
    gate: str = "mha.linear_g"
    out: str = "mha.linear_o"
    heads: str = "no_heads"
    inf: str | float = "inf"

    ROLES: ClassVar = _HEADS
    OPTIONAL: ClassVar = ("pair_norm", "pair_bias")
    OPTIONS: ClassVar = {
        **dict.fromkeys(("m", "z", "mask", "_chunk_logits", "_checkpoint_chunks")),
        **{"use_flash": False, **_IN_PLACE_OR_CHUNKED},
    }


@dataclass(frozen=True, kw_only=True)
class OuterProduct(Composite):
    """What `opkit.nn.OuterProductMean` computes."""

    norm: str = "layer_norm"
    a: str = "linear_1"
    b: str = "linear_2"
    out: str = "linear_out"
    eps: str | float | None = "eps"
    """The attribute that holds what is added to the count, or the value. None divides by at least 1, before `out`."""

    ROLES: ClassVar = _own("norm", "a", "b", "out")
    OPTIONS: ClassVar = {"m": None, "mask": None, **_IN_PLACE_OR_CHUNKED}


@dataclass(frozen=True, kw_only=True)
class PairAveraging(Composite):
    """What `opkit.nn.PairWeightedAveraging` computes."""

    norm: str = "layernorm_m"
    pair_norm: str = "layernorm_z"
    pair_bias: str = "linear_no_bias_z"
    v: str = "linear_no_bias_mv"
    gate: str = "linear_no_bias_mg"
    out: str = "linear_no_bias_out"
    inf: str | float = 1e9

    ROLES: ClassVar = _own("norm", "pair_norm", "pair_bias", "v", "gate", "out")
    OPTIONS: ClassVar = {"m": None, "z": None, "mask": None, "chunk_size": None}


@dataclass(frozen=True, kw_only=True)
class DiffusionBlock(Composite):
    """Adds an attention with a pair bias to x, and then a conditioned transition."""

    attention: str = "attention_pair_bias"
    transition: str = "conditioned_transition_block"
    norm: str | None = None
    output_gate: str | None = None
    """These two are the attention's, where the block holds them."""
    post_norm: str | None = None
    returns_inputs: bool = True
    """Whether the conditioning and z follow the new x in the result."""

    ROLES: ClassVar = {
        **_own("attention", "transition", "post_norm"),
        **{"norm": "attention.norm", "output_gate": "attention.output_gate"},
    }
    OPTIONAL: ClassVar = ("norm", "output_gate", "post_norm")
    OPTIONS: ClassVar = {
        **dict.fromkeys(("x", "conditioning", "z", "mask", "to_keys")),
        **{"repeats": 1, "in_fp32": False, "masks_transition": False, **_WINDOWS, **_IN_PLACE_OR_CHUNKED},
    }


@dataclass(frozen=True, kw_only=True)
class PairBlock(Composite):
    """Adds both multiplications, both attentions and a transition to z. If it takes s, it returns s and z.

    With `attention`, it then adds that and `single_transition` to s.
    """

    outgoing: str = "tri_mul_out"
    incoming: str = "tri_mul_in"
    starting: str = "tri_att_start"
    ending: str = "tri_att_end"
    transition: str = "pair_transition"
    attention: str | None = "attention_pair_bias"
    single_transition: str | None = "single_transition"
    single_norm: str | None = None
    """The attention's norm, where the block holds it."""
    post_norm: str | None = None
    rate: str = "p_drop"
    """The path of the attribute that holds the rate of dropout."""
    shared_axes: Sequence[int] = (-3,)
    """The axes of z along which one draw of dropout serves all places. For the ending node, -3 and -2 change places."""
    transposes_bias: bool = False
    """Whether `ending` is called with `transpose_bias`."""
    in_fp32: bool = False
    """Whether z and s become fp32, and s is updated without autocast."""
    unchunked_by: Sequence[str] = ()
    """The switches under which the host ignores the chunk size."""

    TRIANGLES: ClassVar = ("outgoing", "incoming", "starting", "ending")
    ROLES: ClassVar = {
        **_own(*TRIANGLES, "transition", "post_norm"),
        **{"attention": "single.attention", "single_transition": "single.transition"},
        "single_norm": "single.attention.norm",
    }
    OPTIONAL: ClassVar = ("attention", "single_transition", "single_norm", "post_norm")
    OPTIONS: ClassVar = {
        **dict.fromkeys(("s", "z", "mask", "pair_mask", "attention_chunk_size")),
        **{"masks_transition": False, **_IN_PLACE_OR_CHUNKED},
    }

    def __post_init__(self) -> None:
        check_type(self, "rate", str, "the path of an attribute")
        check_type(self, "shared_axes", (tuple, list), "a list")
        if not self.shared_axes or not set(self.shared_axes) <= {-3, -2, -1}:
            raise InputError(f"PairBlock: shared_axes must list some of -3, -2 and -1, not {self.shared_axes!r}")
        check_names(self, "unchunked_by")
        super().__post_init__()
