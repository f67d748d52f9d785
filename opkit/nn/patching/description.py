"""How a model family names its triangle modules, their parts and their arguments. The defaults are OpenFold's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from opkit.errors import InputError, InputTypeError


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    """What all descriptions of a module have in common."""

    classes: Sequence[str]
    """The names of its classes. A subclass that only chooses the constructor's arguments needs no mention."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    """For each argument of `forward` that opkit knows under another name, that name."""

    INPUTS: ClassVar[Sequence[str]] = ("x", "z")
    OPTIONS: ClassVar[Mapping[str, object]]
    """The arguments that opkit knows beside the input and `mask`, with their values in a plain call."""

    @property
    @abstractmethod
    def norms(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def parts(self) -> tuple[str, ...]:
        """The paths of the norms and Linears, in the order in which opkit's module reads them."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names that the first argument may have."""
        return *self.INPUTS, *(name for name, meaning in self.arguments.items() if meaning in self.INPUTS)

    def __post_init__(self) -> None:
        owner, known = type(self).__name__, dict.fromkeys((*self.INPUTS, "mask", *self.OPTIONS))
        check_names(self, "classes")
        if not self.classes:
            raise InputError(f"{owner}: classes is empty, so it describes nothing")
        check_type(self, "arguments", Mapping, "a dict")
        for name, meaning in self.arguments.items():
            if meaning not in known:
                raise InputError(f"{owner}: arguments maps {name!r} to {meaning!r}, not to one of {', '.join(known)}")
            if name in known and name != meaning:
                raise InputError(f"{owner}: arguments gives {name!r} another meaning, but opkit knows that name")
        for path in self.parts:
            if not isinstance(path, str) or not all(path.split(".")):
                raise InputError(f'{owner}: {path!r} is not the path of a submodule, such as "mha.linear_q"')
            if self.parts.count(path) > 1:
                raise InputError(f"{owner}: {path!r} is named for two parts")


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    """A module that computes what `opkit.nn.TriangleAttention` does. Each part is the path of a submodule."""

    norm: str = "layer_norm"
    pair_bias: str = "linear"
    q: str = "mha.linear_q"
    k: str = "mha.linear_k"
    v: str = "mha.linear_v"
    gate: str = "mha.linear_g"
    out: str = "mha.linear_o"
    starting: str | bool = "starting"
    """The attribute that tells a starting node from an ending one, or the value itself."""
    inf: str | float = "inf"
    """The attribute that holds what is taken off a masked logit, or the value itself."""
    unchunked_by: str | None = None
    """A switch under which the host ignores `chunk_size`."""

    OPTIONS: ClassVar = {"chunk_size": None, "inplace_safe": False, "transpose_bias": False}

    @property
    def norms(self) -> tuple[str, ...]:
        return (self.norm,)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.norm, self.pair_bias, self.q, self.k, self.v, self.gate, self.out

    def __post_init__(self) -> None:
        check_type(self, "starting", (str, bool), "an attribute's name or a bool")
        check_type(self, "inf", (str, float, int), "an attribute's name or a number")
        check_type(self, "unchunked_by", (str, type(None)), "a switch's name or None")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Multiplication(Layer):
    """A module that computes `opkit.triangle_multiplicative_update`. Each part is the path of a submodule.

    `p_in` and `g_in` each list a's Linear and b's, or one Linear that has a's rows first.
    """

    norm_in: str = "layer_norm_in"
    p_in: Sequence[str] = ("linear_a_p", "linear_b_p")
    g_in: Sequence[str] = ("linear_a_g", "linear_b_g")
    norm_out: str = "layer_norm_out"
    p_out: str = "linear_z"
    g_out: str = "linear_g"
    outgoing: str | bool = "_outgoing"
    """The attribute that tells the direction, or the value itself."""

    OPTIONS: ClassVar = {"inplace_safe": False, "_add_with_inplace": False, "_inplace_chunk_size": 256}

    @property
    def norms(self) -> tuple[str, ...]:
        return self.norm_in, self.norm_out

    @property
    def parts(self) -> tuple[str, ...]:
        return *self.norms, self.p_out, self.g_out, *self.p_in, *self.g_in

    def __post_init__(self) -> None:
        check_names(self, "p_in", "g_in")
        if not len(self.p_in) == len(self.g_in) in (1, 2):
            raise InputError("Multiplication: p_in and g_in must both list one Linear, or both list two")
        check_type(self, "outgoing", (str, bool), "an attribute's name or a bool")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class Host:
    """A model family. It only says where to look: a trial still decides whether a module is swapped."""

    layers: Sequence[Layer] = ()
    switches: Mapping[str, object] = field(default_factory=dict)
    """The arguments of `forward` that only choose a kernel, each with the value that asks for plain torch."""
    norms: Sequence[str] = ()
    """The names of its own norm classes. `LayerNorm` is always known."""
    linears: Sequence[str] = ()
    """The names of its subclasses of `torch.nn.Linear` that have a `forward` of their own, which only casts."""
    containers: Sequence[str] = ()
    """The names of the classes that hold a layer's parts. A subclass of one may add no code."""

    def options_of(self, layer: Layer) -> tuple[str, ...]:
        """The names that the layer's arguments may have after the first."""
        renamed = (name for name in layer.arguments if name not in layer.inputs)
        return "mask", *layer.OPTIONS, *renamed, *self.switches

    def __post_init__(self) -> None:
        check_names(self, "norms", "linears", "containers")
        check_type(self, "switches", Mapping, "a dict")
        check_type(self, "layers", (tuple, list), "a list")
        for layer in self.layers:
            if not isinstance(layer, Layer):
                kinds = "descriptions, such as Attention and Multiplication objects"
                raise InputTypeError(f"Host: layers must hold {kinds}, not {layer!r}")
            if both := sorted(self.switches.keys() & {*layer.INPUTS, "mask", *layer.OPTIONS, *layer.arguments}):
                raise InputError(f"Host: {both[0]} is an argument that opkit follows, so it cannot be a switch")
            unchunked_by = getattr(layer, "unchunked_by", None) or ()
            for name in [unchunked_by] if isinstance(unchunked_by, str) else unchunked_by:
                if name not in self.switches:
                    raise InputError(f"Host: unchunked_by={name!r} is not one of the switches")


def check_type(owner: object, name: str, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value := getattr(owner, name), kinds):
        raise InputTypeError(f"{type(owner).__name__}: {name} must be {wanted}, not {value!r}")


def check_names(owner: object, *fields: str) -> None:
    """A lone string would pass for a sequence, and match any part of itself."""
    for name in fields:
        value = getattr(owner, name)
        if not isinstance(value, tuple | list) or not all(isinstance(item, str) for item in value):
            raise InputTypeError(f"{type(owner).__name__}: {name} must be a list of strings, not {value!r}")
