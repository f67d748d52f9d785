"""OpenFold3. Its ending node is a starting node that is called with `transpose_bias`."""

from dataclasses import replace

from opkit.nn.patching.description import Host
from opkit.nn.patching.hosts.openfold import ATTENTION, FUSED_MULTIPLICATION, MULTIPLICATION

OPENFOLD3 = Host(
    layers=[replace(ATTENTION, pair_bias="linear_z"), MULTIPLICATION, FUSED_MULTIPLICATION],
    switches={
        "use_cueq_triangle_kernels": False,
        "use_deepspeed_evo_attention": False,
        "use_lma": False,
        "use_triton_triangle_kernels": False,
    },
    linears=["Linear"],
    containers=["Attention"],
)
