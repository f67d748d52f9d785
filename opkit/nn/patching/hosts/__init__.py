"""The model families that `patch` knows, and the classes with which to describe another."""

from opkit.nn.patching.description import Attention, Host, Multiplication
from opkit.nn.patching.hosts.boltz import BOLTZ
from opkit.nn.patching.hosts.esmfold import ESMFOLD
from opkit.nn.patching.hosts.openfold import OPENFOLD
from opkit.nn.patching.hosts.openfold3 import OPENFOLD3
from opkit.nn.patching.hosts.protenix import PROTENIX
from opkit.nn.patching.layer_descriptions import (
    AdaptiveNorm,
    ConditionedTransition,
    DiffusionBlock,
    MSAAttention,
    OuterProduct,
    PairAveraging,
    PairBiasAttention,
    PairBlock,
    Transition,
)

__all__ = [
    "BOLTZ",
    "BUILT_IN",
    "ESMFOLD",
    "OPENFOLD",
    "OPENFOLD3",
    "PROTENIX",
    "AdaptiveNorm",
    "Attention",
    "ConditionedTransition",
    "DiffusionBlock",
    "Host",
    "MSAAttention",
    "Multiplication",
    "OuterProduct",
    "PairAveraging",
    "PairBiasAttention",
    "PairBlock",
    "Transition",
]

BUILT_IN = PROTENIX, OPENFOLD, OPENFOLD3, BOLTZ, ESMFOLD
