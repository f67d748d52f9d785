"""Protenix and RNAPro. The modules of opkit.nn have their names too."""

from opkit.nn.patching import layer_descriptions as layers
from opkit.nn.patching.description import Host
from opkit.nn.patching.hosts.openfold import ATTENTION, MULTIPLICATION, OPENFOLD

_CONDITIONED = {"a": "x", "s": "conditioning"}
_ATTENDING = {**_CONDITIONED, "enable_efficient_fusion": "normalized"}

PROTENIX = Host(
    layers=[
        ATTENTION,
        MULTIPLICATION,
        layers.Transition(classes=["Transition"]),
        layers.AdaptiveNorm(classes=["AdaptiveLayerNorm"], arguments=_CONDITIONED),
        layers.ConditionedTransition(classes=["ConditionedTransitionBlock"], arguments=_CONDITIONED),
        layers.PairBiasAttention(classes=["AttentionPairBias"], arguments=_ATTENDING),
        layers.OuterProduct(classes=["OuterProductMean"]),
        layers.PairAveraging(classes=["MSAPairWeightedAveraging"]),
        layers.DiffusionBlock(classes=["DiffusionTransformerBlock"], arguments=_ATTENDING),
        layers.PairBlock(classes=["PairformerBlock"]),
    ],
    # A fork may have kept some of OpenFold's switches beside these.
    switches={"triangle_attention": "torch", "triangle_multiplicative": "torch", **OPENFOLD.switches},
    norms=["OpenFoldLayerNorm", "FusedLayerNorm"],
    linears=["OpenfoldLinear", "Linear"],
    containers=["Attention"],
)
