"""How each library is installed, imported and warmed.

List its package in the `bench` extra too, unless it is tied to one version of torch, as BioNeMo-IR and miniworld are.
"""

from functools import partial

from opkit.core import Peer

# Each makes a peer of an adapter.
bionemo = partial(Peer, "bionemo", package="bionemo-ir", warming="alone")
cuequivariance = partial(
    Peer, "cuequivariance", package="cuequivariance-torch", module="cuequivariance_torch", warming="alone"
)
flashpairformer = partial(Peer, "flashpairformer", package="bionemo-ir", warming="alone")
liger = partial(Peer, "liger", package="liger-kernel", module="liger_kernel.transformers.functional", warming="alone")
miniworld = partial(Peer, "miniworld", package="miniworld-engine", warming="alone")
trifast = partial(Peer, "trifast", package="trifast", module="trifast", warming="shared")
vesin = partial(Peer, "vesin", package="vesin", capturable=False)
