import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opkit
from opkit.core.discovery import open_folder
from opkit.errors import FormulaError

CAPTURED = torch.ones(4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, times):
        return x * times if times else x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


def or_one(number):
    try:
        return float(number)
    except Exception:
        return 1.0


BAD = [
    (lambda x, n: x.cumsum(-1), "cannot trace `cumsum`"),
    (lambda x, n: x @ x, "cannot trace `matmul`"),
    (lambda x, n: x[..., :2], "cannot trace `getitem`"),
    (lambda x, n: torch.cat([x, x]), "cannot trace `cat`"),
    (lambda x, n: torch.bernoulli(x), "cannot trace `bernoulli`"),
    (lambda x, n: x.round(decimals=2), "with these arguments"),
    (lambda x, n: F.gelu(x, approximate="fast"), "approximate must be"),
    (lambda x, n: F.mse_loss(x, x), 'reduction="none"'),
    (lambda x, n: x.max(-1).values, "use amax"),
    (lambda x, n: x if x.sum(-1) > 0 else -x, "use torch.where"),
    (lambda x, n: x if n else -x, "use torch.where"),
    (lambda x, n: x * max(n, 1), "use torch.where"),
    (lambda x, n: x * (n in (1, 2)), "use torch.where"),
    (lambda x, n: x.add_(1), "writes to an input"),
    (lambda x, n: x.__iadd__(1), "writes to an input"),
    (lambda x, n: x.__ipow__(2), "writes to an input"),
    (lambda x, n: F.relu(x, inplace=True), "writes to an input"),
    (lambda x, n: F.relu(x, True), "writes to an input"),
    (lambda x, n: x.detach().mul_(2), "shares memory"),
    (lambda x, n: (y := x * 2).contiguous().__imul__(2) + y, "shares memory"),
    (lambda x, n: torch.add(x, 1, out=x), "out="),
    (lambda x, n: x.__setitem__(x > 0, 1), "use torch.where"),
    (lambda x, n: x * CAPTURED, "not one of its arguments"),
    (lambda x, n: CAPTURED * x, "not one of its arguments"),
    (lambda x, n: x.clamp(max=CAPTURED), "not one of its arguments"),
    (lambda x, n: CAPTURED, "a tensor of its own"),
    (lambda x, n: x.sum(0), "write dim=-1"),
    (lambda x, n: x.sum(), "write dim=-1"),
    (lambda x, n: x.mean((-2, -1)), "write dim=-1"),
    (lambda x, n: x.softmax(1), "write dim=-1"),
    (lambda x, n: F.normalize(x), "write dim=-1"),
    (lambda x, n: x.sum(-1).sum(-1), "write dim=-1"),
    (lambda x, n: x - x.mean(-1), "keepdim=True"),
    (lambda x, n: F.layer_norm(x, x.shape), "only the size of its last axis"),
    (lambda x, n: x / x.shape[0], "only the size of its last axis"),
    (lambda x, n: x * (x.shape == (3, 4)), "only the size of its last axis"),
    (lambda x, n: x * math.sqrt(n), "into a Python number"),
    (lambda x, n: x * math.pow(2, n), "into a Python number"),
    (lambda x, n: x / math.sqrt(x.shape[-1]), "into a Python number"),
    (lambda x, n: x * int(n), "into a Python number"),
    (lambda x, n: x * len(range(n)), "into a Python number"),
    (lambda x, n: x * np.sqrt(n), "into a Python number"),
    (lambda x, n: x * {2: 3}.get(n, 1), "into a Python number"),
    (lambda x, n: x * or_one(n), "into a Python number"),
    (lambda x, n: x * x.sum(-1).item(), "into a Python number"),
    (lambda x, n: x * (str(n) == "2.0"), "into a Python number"),
    (lambda x, n: x * (f"{n}" == "2.0"), "into a Python number"),
    (lambda x, n: x * torch.full((), n), "into a Python number"),
    (lambda x, n: x.half() * x, "fixed dtype"),
    (lambda x, n: x.to("cpu", torch.half), "may cast only"),
    (lambda x, n: x + torch.finfo(x.dtype).eps, "another formula for each dtype"),
    (lambda x, n: n * 2, "not a number"),
    (lambda x, n: (), "must return tensors"),
    (lambda x, n: opkit.gelu(x), "opkit's own ops"),
    (lambda x, n: Reversed.apply(x, 2), "autograd.Function"),
    (lambda x, n: Reversed.apply(x, None), "autograd.Function"),
]


@pytest.mark.parametrize(("formula", "advice"), BAD)
def test_one_error_with_the_place_and_advice(formula, advice):
    fused = opkit.fuse(formula)
    for _ in range(2):  # the second call must not run it in plain torch either
        with pytest.raises(FormulaError, match=re.escape(advice)) as caught:
            fused(torch.ones(3, 4), 2.0)
    path, line = re.match(r"(.+?):(\d+): ", str(caught.value)).groups()
    assert path == __file__
    assert int(line) == formula.__code__.co_firstlineno or {"or_one", "Reversed"} & set(formula.__code__.co_names)


def test_inference_mode_neither_hides_a_function_nor_passes_for_one():
    def stopped(x):
        with torch.inference_mode():
            factor = x + 1
        return x * factor

    with torch.inference_mode():
        assert opkit.fuse(stopped)(torch.ones(1)).item() == 2
        with pytest.raises(FormulaError, match=r"autograd\.Function"):
            opkit.fuse(lambda x: Reversed.apply(x, 2))(torch.ones(1))


def folder_with(tmp_path, formulas, options=""):
    (folder := tmp_path / "cube").mkdir()
    (folder / "cpu_kernel.py").write_text(formulas)
    (folder / "mod.py").write_text(
        "from opkit.core import Elementwise, reals\n"
        f"_op = Elementwise(__file__, tensors={{'x': reals()}}, {options})\n"
        "def cube(x):\n    return _op(x)\n"
    )
    return folder


def test_a_folder_gets_the_line_too(tmp_path):
    with pytest.raises(FormulaError, match=r"cpu_kernel\.py:3: opkit cannot trace `lgamma`"):
        opkit.load(folder_with(tmp_path, "def forward(x):\n    y = x + 1\n    return y.lgamma()\n"))


@pytest.mark.parametrize("saves", ["output", "nothing"])
def test_saves_must_hold_what_the_derived_gradient_reads(tmp_path, saves):
    with pytest.raises(opkit.errors.FolderError, match="gradient of x reads x, which saves= leaves out"):
        opkit.load(folder_with(tmp_path, "def forward(x):\n    return x**3\n", f"saves={saves!r}"))


def test_a_written_derivative_wins_and_goes_into_the_kernel(tmp_path):
    folder = folder_with(tmp_path, "def forward(x):\n    return x**3\ndef derivative(x):\n    return 7 * x\n")
    x = torch.tensor(2.0, requires_grad=True)
    assert torch.autograd.grad(opkit.load(folder)(x), x)[0] == 14
    generated = open_folder(folder).op.source.generated
    assert list(generated) == ["op.cu"]
    assert "df(T x) { return x * 7; }" in generated["op.cu"]


def test_a_written_kernel_wins(tmp_path):
    folder = folder_with(tmp_path, "def forward(x):\n    return x**3\n")
    (folder / "op.cu").write_text("// the author's\n")
    assert list(open_folder(folder).op.source.generated) == ["cpu_kernel.py"]
