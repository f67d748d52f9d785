"""Workloads of whole modules, which have no op folder to declare them in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from opkit.core import Sample, Workload, reals
from opkit.suite.formulas import fused_formulas, higher_orders
from opkit.suite.multiplication import PAIR_BLOCK_CUEQUIVARIANCE
from opkit.suite.nodes import attention_nodes
from opkit.suite.plain_gpt import PlainGPTBlock
from opkit.suite.potential import potential
from opkit.suite.regenerated import regenerated

KERNELBENCH_SHAPE, KERNELBENCH_HEADS, KERNELBENCH_TOLERANCE = (128, 512, 768), 8, 1e-4
PAIR_SIZES = 128, 128, 32, 4  # c_z, the multiplications' hidden width, a head's width, and the heads


def gpt_block(shape: tuple[int, int, int] = KERNELBENCH_SHAPE, heads: int = KERNELBENCH_HEADS) -> list[Workload]:
    from opkit.nn import GPTBlock

    def row(name: str, dtype: torch.dtype, precision: Literal["bf16x3"] | None = None, **fields: Any) -> Workload:
        settings = shape[2], heads, 0.0, 0.0, 1024
        return Workload(
            f"{'x'.join(map(str, shape))} {name}",
            (Sample(shape, dtype, reals(0, 1)),),
            function=partial(GPTBlock, *settings, precision=precision),
            baseline=partial(PlainGPTBlock, *settings),
            module_dtype=dtype,
            floor=False,
            **fields,
        )

    return [
        row("bf16", torch.bfloat16),
        row("fp32", torch.float32, backward=False),
        row(
            "fp32 as bf16x3", torch.float32, "bf16x3", backward=False, target=(2.4, 1), tolerance=KERNELBENCH_TOLERANCE
        ),
    ]


def _gpt_block_and_neighbour() -> list[Workload]:
    awkward_bf16 = gpt_block((32, 500, 833), heads=7)[0]
    return [*gpt_block(), replace(awkward_bf16, peers=("eager",))]


def pair_block(tokens: int, sizes: tuple[int, int, int, int] = PAIR_SIZES, **fields: Any) -> Workload:
    """A bf16 pair and fp32 parameters under autocast."""
    from opkit.kernels.multiplication.samples import random_mask
    from opkit.nn import PairBlock
    from opkit.suite.plain_pair import PlainPairBlock

    return Workload(
        f"N={tokens} C={sizes[0]} H={sizes[3]} D={sizes[2]} bf16 autocast",
        (Sample((1, tokens, tokens, sizes[0]), torch.bfloat16), partial(random_mask, tokens, torch.bfloat16)),
        function=partial(PairBlock, *sizes),
        baseline=partial(PlainPairBlock, *sizes),
        module_dtype=torch.float32,
        autocast=torch.bfloat16,
        further_peers=(PAIR_BLOCK_CUEQUIVARIANCE,),
        peers_in_target=("cuequivariance",),
        floor=False,
        **fields,
    )


def _pair_blocks() -> list[Workload]:
    peers = "eager", "cuequivariance"
    return [
        pair_block(384, target=(1.0, 1.4), peers=peers, host_target=(1.15, 1.15)),
        pair_block(768, target=(4.0, 4.0), peers=peers),
        pair_block(500, peers=peers),
    ]


def against_itself(workload: Workload, name: str) -> Workload:
    """A row in which "opkit" is opkit's module under torch.compile, and "eager" is the same module without."""

    def eager() -> nn.Module:
        assert workload.function is not None and workload.baseline is not None
        module: nn.Module = workload.function()
        module.load_state_dict(workload.baseline().state_dict())  # whose weights are random
        return module

    def compiled() -> nn.Module:
        module = eager()
        module.compile(fullgraph=True, dynamic=False)
        return module

    fields: dict[str, Any] = {"target": (1.0, 1.0), "peers": ("eager",), "peers_in_target": None}
    return replace(workload, label=f"{name} {workload.label}", function=compiled, baseline=eager, **fields)


def _compiled_blocks() -> list[Workload]:
    return [against_itself(gpt_block()[0], "GPT"), against_itself(pair_block(384), "pair")]


# `opkit bench` takes these names beside those of ops.
MODELS: dict[str, Callable[[], list[Workload]]] = {
    "gpt_block": _gpt_block_and_neighbour,
    "pair_block": _pair_blocks,
    "attention_node": attention_nodes,
    "compiled_block": _compiled_blocks,
    "higher_orders": higher_orders,
    "fused_formulas": fused_formulas,
    "regenerated": regenerated,
    "potential": potential,
}
