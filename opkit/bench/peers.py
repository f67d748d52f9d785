"""What opkit is timed against: eager torch and torch.compile for every op, and other libraries by op name."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, Literal

import torch

from opkit.bench import attention, liger, multiplication, vesin
from opkit.bench.calls import Call, Step
from opkit.errors import FolderError


@dataclass(frozen=True)
class Peer:
    name: str
    # From the eager call to the peer's own, or None if it does not do this workload. This is not timed, so it is the
    # place to import the peer, and to copy the arguments to new leaves in the layout that it prefers.
    adapt: Callable[[Call], Call | None]
    package: str = "torch"  # the distribution without which it is shown as missing
    capturable: bool = True  # False if it synchronises: its kernels' times are then summed by the profiler
    module: str | None = None  # imported ahead, if that is slow
    # If its first call fills a cache on disk: one process makes that call ahead, or all share its Triton autotuning.
    warming: Literal["alone", "shared"] | None = None

    @property
    def installed(self) -> bool:
        return any(metadata.distributions(name=self.package))

    def prepare(self, eager: Call, device: torch.device, backward: bool) -> Step | None:
        """The peer's step, run once so that it is compiled."""
        # opkit tags the compile cache with the ops loaded so far. No peer uses them, and with the tag a process
        # would miss what another has warmed.
        with torch.compiler.config.patch(cache_key_tag=""):  # type: ignore[attr-defined]
            # A peer may ask L2 to keep its inputs, as Inductor does, which would change the others' times on them.
            call = self.adapt(eager.on_copies())
            if call is None:
                return None
            step = Step(call, device, backward)
            step()
        return step


def _compiled(eager: Call) -> Call:
    # Else earlier workloads count against the limit on recompiles, past which the function runs eagerly.
    torch.compiler.reset()
    options: dict[str, Any] = {
        "max_autotune": False,
        "coordinate_descent_tuning": False,
        # Inductor still picks among a few block sizes. A pick made while warming, on a shared GPU, must not be kept.
        "autotune_local_cache": False,
    }
    return replace(eager, function=torch.compile(eager.function, dynamic=False, options=options))


def _cuequivariance(adapt: Callable[[Call], Call]) -> Peer:
    return Peer("cuequivariance", adapt, "cuequivariance-torch", module="cuequivariance_torch", warming="alone")


def _liger(adapt: Callable[[Call], Call | None]) -> Peer:
    return Peer("liger", adapt, "liger-kernel", module="liger_kernel.transformers.functional", warming="alone")


EAGER = Peer("eager", lambda eager: eager)
COMPILE = Peer("compile", _compiled)

# Further peers, by op name. List each one's package in the `bench` extra.
PEERS_BY_OP: dict[str, tuple[Peer, ...]] = {
    "attention_core": (Peer("sdpa", attention.core_sdpa), Peer("sdpa-efficient", attention.core_sdpa_efficient)),
    "layer_norm": (_liger(liger.layer_norm),),
    "pair_block": (_cuequivariance(multiplication.pair_block_cuequivariance),),
    "neighbor_pairs": (Peer("vesin", vesin.neighbor_pairs, "vesin", capturable=False),),
    "rms_norm": (_liger(liger.rms_norm),),
    "softmax": (_liger(liger.softmax),),
    "triangle_attention": (
        Peer("sdpa", attention.triangle_sdpa),
        Peer("trifast", attention.triangle_trifast, "trifast", module="trifast", warming="shared"),
        _cuequivariance(attention.triangle_cuequivariance),
    ),
    "triangle_multiplicative_update": (_cuequivariance(multiplication.update_cuequivariance),),
}


def peers_of(op: str, only: Collection[str] | None = None) -> tuple[Peer, ...]:
    peers = {peer.name: peer for peer in (EAGER, COMPILE, *PEERS_BY_OP.get(op.rpartition(".")[2], ()))}
    if unknown := [name for name in only or () if name not in peers]:
        raise FolderError(f"a workload of {op} names the peer {unknown[0]!r}; its peers are {', '.join(peers)}")
    return tuple(peer for name, peer in peers.items() if only is None or name in only)


def peer_names() -> list[str]:
    return list(dict.fromkeys(peer.name for peers in ((EAGER, COMPILE), *PEERS_BY_OP.values()) for peer in peers))
