"""An op reads its inputs and what it saved, wherever those lie, and never writes to them."""

import pytest
import torch

import opkit
from opkit.core.folder.scaffold import new_op
from opkit.errors import FolderError, LaunchError
from opkit.testing.cases import laid_out


@pytest.mark.parametrize("kind", ["elementwise", "rowwise", "custom"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_formula_that_writes_raises(kind, dtype, direction, tmp_path):
    formulas = new_op("writer", tmp_path, kind) / "cpu_kernel.py"
    name = "derivative" if (kind, direction) == ("elementwise", "backward") else direction
    with formulas.open("a") as file:
        file.write(f"\n_honest = {name}\n{name} = lambda first, *rest: _honest(first.mul_(2), *rest)\n")
    x = torch.ones(2, 4, dtype=dtype, requires_grad=True)
    with pytest.raises(FolderError, match=r"cpu_kernel\.py: it changed \w+ in place"):
        opkit.load(formulas.parent)(x.clone()).backward(torch.ones_like(x))


def test_a_formula_that_writes_raises_in_inference_mode(folder, edit):
    edit(folder / "cpu_kernel.py", "return limit *", "return x.mul_(2) * limit *")
    with torch.inference_mode(), pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
        opkit.load(folder)(torch.ones(3, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("old", "written", "message"),
    [
        ("scale(row) = s;", "x", "forward changed x"),
        ("along = opkit::block_sum(along);", "grad_out", "incoming gradient"),
    ],
)
def test_debug_mode_names_the_input_that_a_kernel_writes(old, written, message, tmp_path, edit, kernel_device):
    folder = new_op("writer", tmp_path, "custom")
    edit(folder / "op.cu", old, f"{old} const_cast<T&>({written}(row, 0)) = T(9);")
    x, grad = (torch.ones(2, 4, device=kernel_device) for _ in range(2))
    with opkit.debug(), pytest.raises(LaunchError, match=f"writer: .*{message}"):
        opkit.load(folder)(x.requires_grad_()).backward(grad)
    assert x.eq(1).all() and grad.eq(1).all()


@pytest.mark.parametrize("layout", ["misaligned", "transposed", "gapped"])
@pytest.mark.parametrize("name", ["TriangleMultiplicationOutgoing", "TriangleAttention"])
def test_saved_tensors_may_come_back_in_any_layout(name, layout, kernel_device):
    module = getattr(opkit.nn, name)(16, 8, *[2] * (name == "TriangleAttention")).to(kernel_device)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    z = torch.randn(1, 5, 5, 16, device=kernel_device, requires_grad=True)

    def gradients():
        return torch.autograd.grad(module(z).sin().sum(), [z, *module.parameters()])

    expected = gradients()
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda t: laid_out(t.cpu(), layout, kernel_device)):
        torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-4)
