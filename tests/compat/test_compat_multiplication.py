import enum
import inspect

import pytest
import torch

import opkit
from opkit.compat import cuequivariance
from opkit.errors import InputError

TriMulPrecision = enum.IntEnum("TriMulPrecision", ["NONE", "DEFAULT", "TF32", "TF32x3", "IEEE", "BFLOAT16"], start=-1)
N, C, D = 5, 8, 6
SHAPES = {"norm_in": (C,), "p_in": (2 * D, C), "g_in": (2 * D, C), "norm_out": (D,), "p_out": (C, D), "g_out": (C, C)}


@pytest.fixture
def parameters():
    return {
        f"{layer}_{part}": torch.randn(size) / 2
        for layer, shape in SHAPES.items()
        for part, size in (("weight", shape), ("bias", shape[0]))
    }


def test_arguments_come_in_cuequivariances_order(parameters):
    names = list(inspect.signature(cuequivariance.triangle_multiplicative_update).parameters)
    assert names == ["x", "direction", "mask", *parameters, "eps", "precision"]
    x, mask = torch.randn(2, N, N, C), torch.rand(2, N, N) < 0.7
    out = cuequivariance.triangle_multiplicative_update(x, "incoming", mask, *parameters.values(), 0.1)
    assert out.equal(opkit.triangle_multiplicative_update(x, "incoming", mask, eps=0.1, **parameters))


def test_protenixs_call(parameters):
    """It adds an axis to z and not to the mask, passes fp32 parameters beside bf16, and takes [0]."""
    z, mask = torch.randn(N, N, C).bfloat16(), (torch.rand(N, N) < 0.7).bfloat16()
    given = {name: value for name, value in parameters.items() if name.startswith("norm") or name.endswith("weight")}
    out = cuequivariance.triangle_multiplicative_update(z[None], direction="outgoing", mask=mask, eps=1e-5, **given)[0]
    torch.testing.assert_close(out, opkit.triangle_multiplicative_update(z, mask=mask, **given))


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("NONE", None),
        ("DEFAULT", None),
        ("TF32", "tf32"),
        ("TF32x3", "ieee"),
        ("IEEE", "ieee"),
        ("BFLOAT16", "bfloat16"),
    ],
)
def test_precision_is_a_member_or_its_name(name, meant, monkeypatch):
    monkeypatch.setattr(cuequivariance, "_multiplicative_update", lambda *arguments: arguments[-1])
    for precision in (TriMulPrecision[name], name, f" {name.lower()} "):
        assert cuequivariance.triangle_multiplicative_update(torch.ones(1), precision=precision) == meant


@pytest.mark.parametrize("precision", ["fp8", 3, torch.bfloat16])
def test_an_unknown_precision_lists_the_known(precision, parameters):
    with pytest.raises(InputError, match="is not one of none, default, tf32, tf32x3, ieee, bfloat16"):
        cuequivariance.triangle_multiplicative_update(torch.ones(N, N, C), precision=precision, **parameters)


def test_it_traces_as_one_graph(parameters):
    def update(x):
        return cuequivariance.triangle_multiplicative_update(x, precision=TriMulPrecision.IEEE, **parameters)

    x = torch.randn(N, N, C)
    torch.testing.assert_close(torch.compile(update, fullgraph=True, backend="eager")(x), update(x))
