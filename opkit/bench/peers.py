"""What a workload is timed against: eager torch, torch.compile, and the peers that it declares."""

from dataclasses import replace
from importlib import metadata
from pkgutil import resolve_name
from typing import Any

import torch

from opkit.bench.calls import Call, Step
from opkit.bench.results import EAGER_TORCH, OPKIT, OWN_GPU_TIME, Kind
from opkit.core import Peer, Workload
from opkit.errors import FolderError, describe_error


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


EAGER = Peer(EAGER_TORCH, lambda eager: eager)
COMPILE = Peer("compile", _compiled)


def peers_of(op: str, workload: Workload, kind: Kind = "gpu") -> list[Peer]:
    """Those that run. Rows of host time are meant to be quick, so they wait for torch.compile only if they name it."""
    where = f"the workload {workload.label!r} of {op}"
    if not isinstance(workload.further_peers, tuple | list):
        raise FolderError(f"{where} must give its further_peers as a tuple")
    peers = {peer.name: peer for peer in (EAGER, COMPILE)}
    for peer in (_resolved(declared, where) for declared in workload.further_peers):
        if peer.name in (OPKIT, OWN_GPU_TIME, *peers):
            raise FolderError(f"{where} declares a peer {peer.name!r}, but that name is taken")
        peers[peer.name] = peer
    if workload.peers is None:
        return [peer for peer in peers.values() if kind == "gpu" or peer is not COMPILE]
    if unknown := [name for name in workload.peers if name not in peers]:
        raise FolderError(
            f"{where} names the peer {unknown[0]!r}; its peers are {', '.join(peers)}. Declare others in further_peers."
        )
    return [peer for name, peer in peers.items() if name in workload.peers]


def _resolved(declared: object, where: str) -> Peer:
    try:
        peer = resolve_name(declared) if isinstance(declared, str) else declared
    except (ImportError, AttributeError, ValueError) as error:
        raise FolderError(f"{where} cannot import its peer {declared!r}: {describe_error(error)}") from error
    if not isinstance(peer, Peer):
        raise FolderError(f'{where} has {declared!r} in further_peers, which is no Peer and no "module:NAME" of one')
    return peer


def is_installed(peer: Peer) -> bool:
    return any(metadata.distributions(name=peer.package))


def prepare(peer: Peer, eager: Call, device: torch.device, backward: bool) -> Step | None:
    """The peer's step, run once so that it is compiled."""
    # opkit tags the compile cache with the ops loaded so far. No peer uses them, and with the tag a process
    # would miss what another has warmed.
    with torch.compiler.config.patch(cache_key_tag=""):  # type: ignore[attr-defined]
        # A peer may ask L2 to keep its inputs, as Inductor does, which would change the others' times on them.
        call = peer.adapt(eager.on_copies())
        if call is None:
            return None
        if not isinstance(call, Call):
            raise FolderError(
                f"its adapt gave a {type(call).__name__}; it must give dataclasses.replace(call, function=...) or None"
            )
        step = Step(call, device, backward)
        step()
    return step
