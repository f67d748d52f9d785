"""`attention_inputs(..., carry=True)` without the copy.

An operator may not return its input, but an autograd node may. So this node runs the op's forward without `carry` and
its backward with it, and the residual's gradient joins that of x in the kernel that writes it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.replay import is_recording
from opkit.backends.selection import chosen
from opkit.core.binding.autograd import Call
from opkit.kernels.projections.declaring import with_autocast
from opkit.nn.projections import Weights
from opkit.ops.attention_inputs.mod import _op


def can_carry(x: Tensor) -> bool:
    """Only in a layer that is being recorded, which no compiler or transform sees."""
    return not is_dynamo_compiling() and is_recording() and x.requires_grad and torch.is_grad_enabled()


def inputs_carrying(x: Tensor, norm: Weights, linears: Sequence[Weights], eps: float) -> Sequence[Tensor]:
    x, autocast = with_autocast(x)
    tensors, backend = (x, *norm, *(tensor for linear in linears for tensor in linear)), chosen.backend
    plain, carrying = (_op.declaration.accepted((eps, autocast, carry)) for carry in (False, True))
    wanted = _op.declaration.wanted(tensors)
    assert wanted is not None
    call = Call(_op.binding, backend, tensors, wanted, carrying)
    call.forward = lambda tensors: [*_op.binding.forward(backend, tensors, plain)[:-1], tensors[0]]
    results: Sequence[Tensor] = call.apply(tensors)
    return results
