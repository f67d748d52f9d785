"""NumPy's numbers work wherever Python's do. Each case takes the types of its integers and its floats."""

import numpy as np
import pytest
import torch
from torch import nn

import opkit
from opkit.compat import cuequivariance, protenix
from opkit.errors import InputError
from tests.nn import patch_hosts as hosts


def patched(module):
    assert not opkit.nn.patch(module).left
    return module


class Calling(nn.Module):
    def __init__(self, module, **options):
        super().__init__()
        self.module, self.options = module, options

    def forward(self, x):
        return self.module(x, **self.options)


def attend(x, scale):
    return cuequivariance.triangle_attention(x, x, x, x[..., :3], scale=scale)


CASES = {
    "LayerNorm": lambda i, f: opkit.nn.LayerNorm(i(8), f(0.25)),
    "RMSNorm": lambda i, f: opkit.nn.RMSNorm([i(3), i(8)], f(0.25)),
    "LeakyReLU": lambda i, f: opkit.nn.LeakyReLU(f(0.25)),
    "PReLU": lambda i, f: opkit.nn.PReLU(i(3), f(0.5)),
    "GPTBlock": lambda i, f: opkit.nn.GPTBlock(i(8), i(2), f(0), f(0), i(4)),
    "attention": lambda i, f: opkit.nn.TriangleAttention(i(8), i(4), i(2), inf=f(1e9)),
    "chunked block": lambda i, f: Calling(opkit.nn.PairBlock(i(8), i(4), i(4), i(2), i(2)), chunk_size=i(2)),
    "protenix's norm": lambda i, f: protenix.LayerNorm(i(8), eps=f(0.25)),
    "protenix's plain norm": lambda i, f: protenix.TorchLayerNorm(i(8), eps=f(0.25)),
    "cuequivariance": lambda i, f: Calling(attend, scale=f(0.25)),
    "patched torch norm": lambda i, f: patched(nn.LayerNorm(i(8), f(0.25))),
    "patched host norm": lambda i, f: patched(hosts.LayerNorm(i(8), f(0.25))),
    "patched attention": lambda i, f: Calling(
        patched(hosts.OPENFOLD.Ending(i(8), i(4), i(2), inf=f(1e9))), chunk_size=i(2)
    ),
}


def build(name, integer, real):
    torch.manual_seed(0)
    module = CASES[name](integer, real)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_eager_compiled_and_exported(name):
    module, x = build(name, np.int64, np.float32), torch.randn(3, 3, 8)
    expected = build(name, int, float)(x)
    torch.compiler.reset()
    torch.testing.assert_close(module(x), expected)
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(x), expected)
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), expected)


def test_a_narrow_integer_does_not_overflow():
    block = opkit.nn.PairBlock(*map(np.int8, (64, 8, 64, 4, 4)))
    assert block.transition.linear_up.out_features == block.tri_att_end.mha.linear_q.out_features == 256


@pytest.mark.parametrize("size", [np.float32(2), np.int64(0), np.True_])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(InputError, match="c_z must be a positive integer"):
        opkit.nn.TriangleMultiplicationOutgoing(size, 8)
