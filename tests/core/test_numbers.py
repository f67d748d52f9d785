"""Python's numbers, NumPy's and symbolic ones mean the same, and none is frozen into a graph."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import opkit
from opkit.errors import InputError, InputTypeError

OLDEST = torch.__version__ < "2.8"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "most_compilations"),
    [
        (lambda x, s: opkit.mul(x * s, s), 2),
        (lambda x, s: opkit.add(x * s, x, alpha=s), None),
        (lambda x, s: opkit.rms_norm(x * s, 3, eps=s), None),
    ],
    ids=["operand", "fused scalar", "scalar"],
)
def test_a_compiled_function_follows_its_number(function, most_compilations):
    torch.compiler.reset()
    counter, x = CompileCounterWithBackend("inductor"), torch.ones(3)
    compiled = torch.compile(function, backend=counter, fullgraph=True)
    for number in (2.0, 3.0, 4.0, 5.0):
        torch.testing.assert_close(compiled(x, number), function(x, number))
    assert most_compilations is None or counter.frame_count <= most_compilations


class WithNumbers(torch.nn.Module):
    def __init__(self, real, whole):
        super().__init__()
        self.real, self.width = real(2), whole(4)

    def forward(self, x):
        x = opkit.layer_norm(opkit.mul(x, self.real), self.width, eps=self.real)
        return opkit.leaky_relu(opkit.add(x, self.width), self.real)


@pytest.mark.parametrize("how", ["eager", "compiled", "exported"])
def test_numpys_numbers(how):
    torch.compiler.reset()
    model, x = WithNumbers(np.float32, np.int64), torch.randn(3, 4)
    if how == "compiled":
        model = torch.compile(model, backend="aot_eager", fullgraph=not OLDEST)
    elif how == "exported":
        model = torch.export.export(model, (x,), strict=False).module()
    assert torch.equal(model(x), WithNumbers(float, int)(x))
    assert torch.equal(opkit.sum(x, np.int64(1)), opkit.sum(x, 1))


class WithSizes(torch.nn.Module):
    def forward(self, x):
        return opkit.leaky_relu(opkit.mul(x, x.shape[0]), x.shape[0] ** -0.5)


@pytest.mark.parametrize("how", ["make_fx", "compiled", "exported"])
def test_a_size_as_a_number(how):
    torch.compiler.reset()
    model, x = WithSizes(), -torch.ones(9)
    if how == "make_fx":
        traced = make_fx(model, tracing_mode="symbolic")(x)
    elif how == "compiled":
        traced = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    else:
        traced = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}], strict=False).module()
    assert [traced(-torch.ones(size))[0].item() for size in (9, 4)] == pytest.approx([-3, -2])


def test_a_symbol_is_checked_when_the_graph_runs(folder):
    softclip = opkit.load(folder)
    traced = make_fx(lambda x: softclip(x, x.shape[0]), tracing_mode="symbolic")(torch.ones(3))
    with pytest.raises(InputError, match=r"limit=101.* is out of range"):
        traced(torch.ones(101))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        *(
            (name, [dim], "dim must name an axis")
            for name in ("softmax", "log_softmax", "logsumexp")
            for dim in (None, ())
        ),
        ("sum", [True], "dim must be an integer, not bool"),
        ("softmax", [-1, 3], "dtype must be one of torch's, not 3"),
    ],
)
def test_an_argument_means_no_more_than_in_torch(name, arguments, message):
    with pytest.raises(InputTypeError, match=message):
        getattr(opkit, name)(torch.zeros(4, 8), *arguments)
