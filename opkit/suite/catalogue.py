"""What `opkit bench` takes a name to mean: one of opkit's models, a built-in op, or any other op folder."""

from dataclasses import replace

from opkit._first_ops import FIRST_OPS, reference_to
from opkit.bench.peers import EAGER
from opkit.bench.subjects import Subject, open_op
from opkit.core import Peer
from opkit.core.discovery import builtin_names
from opkit.suite import attention, liger, multiplication, vesin
from opkit.suite.models import MODELS

# A folder with one of these names may use the peers without declaring them, as those written for opkit 0.1 do.
# A new peer needs no entry: its workloads declare it.
PEERS_BY_FOLDER_NAME: dict[str, tuple[Peer, ...]] = {
    "attention_core": (attention.CORE_SDPA, attention.CORE_SDPA_EFFICIENT),
    "layer_norm": (liger.LAYER_NORM,),
    "neighbor_pairs": (vesin.NEIGHBOR_PAIRS,),
    "pair_block": (multiplication.PAIR_BLOCK_CUEQUIVARIANCE,),
    "rms_norm": (liger.RMS_NORM,),
    "softmax": (liger.SOFTMAX,),
    "triangle_attention": (attention.TRIANGLE_SDPA, attention.TRIANGLE_TRIFAST, attention.TRIANGLE_CUEQUIVARIANCE),
    "triangle_multiplicative_update": (multiplication.UPDATE_CUEQUIVARIANCE,),
}


def names() -> list[str]:
    return [*map(reference_to, builtin_names()), *MODELS]


def peer_names() -> list[str]:
    """`--peers` takes these whichever ops are measured."""
    return [peer.name for peers in PEERS_BY_FOLDER_NAME.values() for peer in peers]


def open_subject(source: str) -> Subject:
    if source in MODELS:
        return Subject(source, MODELS[source]())
    subject = open_op(source)
    assert subject.folder is not None
    by_name = PEERS_BY_FOLDER_NAME.get(subject.folder.name, ())
    rows = [replace(row, further_peers=row.further_peers or by_name) for row in subject.workloads]
    # The element-wise catalogue is held to eager torch, unless a row names its peers. A user's op gets them all.
    if subject.folder.op.family == "elementwise" and source in FIRST_OPS:
        rows = [replace(row, peers=(EAGER.name,)) if row.peers is None else row for row in rows]
    return replace(subject, workloads=rows)
