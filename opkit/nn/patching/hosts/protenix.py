"""Protenix and RNAPro. The modules of opkit.nn have their names too."""

from opkit.nn.patching.description import Host
from opkit.nn.patching.hosts.openfold import ATTENTION, MULTIPLICATION, OPENFOLD

PROTENIX = Host(
    layers=[ATTENTION, MULTIPLICATION],
    # A fork may have kept some of OpenFold's switches beside these.
    switches={"triangle_attention": "torch", "triangle_multiplicative": "torch", **OPENFOLD.switches},
    norms=["OpenFoldLayerNorm", "FusedLayerNorm"],
    linears=["OpenfoldLinear", "Linear"],
    containers=["Attention"],
)
