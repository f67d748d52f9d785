"""cuEquivariance in place of the eager triangle multiplication, alone and in a pair block."""

import copy
from dataclasses import replace
from typing import Any

from opkit.bench.calls import Call
from opkit.suite import libraries

_ROLES = "norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out"
_NAMES = "direction", "mask", *(f"{role}_{kind}" for role in _ROLES for kind in ("weight", "bias"))


def update_cuequivariance(eager: Call) -> Call:
    from cuequivariance_torch import triangle_multiplicative_update

    x, *rest = eager.args
    named = dict(zip(_NAMES, rest, strict=False))
    return replace(eager, function=triangle_multiplicative_update, args=(x,), kwargs={**named, **eager.kwargs})


def sum_cuequivariance(eager: Call) -> Call:
    update = update_cuequivariance(replace(eager, kwargs={}))
    return replace(update, function=lambda x, **named: x + update.function(x, **named))


def pair_block_cuequivariance(eager: Call) -> Call:
    block: Any = copy.deepcopy(eager.function)
    block.kernels = "cuequivariance"
    return replace(eager, function=block)


UPDATE_CUEQUIVARIANCE = libraries.cuequivariance(update_cuequivariance)
SUM_CUEQUIVARIANCE = libraries.cuequivariance(sum_cuequivariance)
PAIR_BLOCK_CUEQUIVARIANCE = libraries.cuequivariance(pair_block_cuequivariance)
