"""What a declaration means, and that a wrong one is named when its folder is loaded."""

import pytest
import torch

import opkit
from opkit.errors import FolderError, InputError, InputTypeError

STATISTICS = 'statistics=["scale"],'

WRONG = [
    ("mod.py", '"x": row()', '"x": reals()', r"describe x with row\(\)"),
    ("mod.py", '"x": row()', '"x": column()', "the first tensor must be a row"),
    ("mod.py", '"x": row()', '"x": row(default=0.0)', "neither optional nor random"),
    ("mod.py", '"x": row()', '"x": row(reals(1.0, 0.0))', "the domain of x holds no valid value"),
    ("mod.py", '"x": row()', '"width": row()', r"\['width'\] are the family's own"),
    ("mod.py", '"eps":', '"dim":', r"\['dim'\] are the family's own"),
    ("mod.py", '["scale"]', '["gain"]', "distinct ASCII names"),
    ("mod.py", '["scale"]', '["grad_x"]', r"\['grad_x'\] are the family's own"),
    ("mod.py", "default=1.0", "default=float('inf')", "the default of gain must be finite"),
    ("mod.py", STATISTICS, 'outputs={"y": column()},', r"describe y with row\(\), per_row\(\) or, for an input"),
    ("mod.py", STATISTICS, "outputs={},", "needs an output"),
    ("mod.py", STATISTICS, 'saves=["z"],', r"saves names \['z'\]"),
    ("mod.py", STATISTICS, 'saves=["gain"], outputs={"y": opkit.core.per_row()},', r"saves must name a row\(\)"),
    ("mod.py", STATISTICS, 'same_gradient={"gain": "x"},', "gain and x, whose roles differ"),
    ("mod.py", STATISTICS, "passes_gradient=True,", "one input and one output"),
    ("mod.py", STATISTICS, "ignores_order=True,", r"ignores_order is for an op with no column\(\)"),
    ("mod.py", '"x": row()', '"x": row(broadcasts=True)', "x cannot broadcast"),
    ("mod.py", STATISTICS, 'outputs={"y": row(broadcasts=True)},', "y cannot broadcast"),
    ("cuda_kernel.py", "= 1, 1", "= 1", r"cuda_kernel.py:4: REDUCTIONS must say"),
    ("cuda_kernel.py", "= 1, 1", "= 1, -1", r"cuda_kernel.py:4: REDUCTIONS must say"),
    ("cpu_kernel.py", "backward(grad_y: Tensor, ", "backward(", r"backward must take \(grad_y, x, gain, eps\)"),
    ("cpu_kernel.py", "forward(x: Tensor, ", "forward(", r"forward must take \(x, gain, eps\)"),
]


@pytest.mark.parametrize(("file", "old", "new", "message"), WRONG, ids=[row[2] for row in WRONG])
def test_a_wrong_declaration_is_named(file, old, new, message, template, edit):
    edit(template / "mod.py", "import torch\n", "import opkit.core, torch\n")
    edit(template / file, old, new)
    with pytest.raises(FolderError, match=message):
        opkit.load(template)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("", r"forward must return one value for each of \['y', 'scale'\]"),
        (", scale[..., 0]", r"cpu_kernel.py: scale has the shape \(3,\), which does not broadcast to \(3, 1\)"),
    ],
)
def test_a_wrong_result_of_the_formula_is_named(new, message, template, edit):
    edit(template / "cpu_kernel.py", "gain, scale", f"gain{new}")
    with pytest.raises(FolderError, match=message):
        opkit.load(template)(torch.ones(3, 4))


def test_a_gradient_of_none_is_zero(template, edit):
    edit(template / "cpu_kernel.py", ", grad_y * unit", ", None")
    gain = torch.ones(4, requires_grad=True)
    assert torch.autograd.grad(opkit.load(template)(torch.ones(3, 4), gain).sum(), gain)[0].tolist() == [0] * 4


def test_columns_count_through_several_axes_in_their_own_order(scored, device):
    logits = torch.randn(4, 2, 3, dtype=torch.float64, device=device).permute(2, 1, 0)
    target, weight = torch.tensor([11, 4], device=device), logits.new_full((2,), 12)
    best, loss = scored.function(logits, None, target, weight, (0, 2), keepdim=True)
    rows = logits.transpose(0, 1).flatten(1)
    expected = rows.argmax(1), torch.nn.functional.cross_entropy(rows, target, reduction="none")
    torch.testing.assert_close([best, loss], [t.view(1, 2, 1) for t in expected])


def test_a_bad_per_row_input_is_named(scored):
    logits, target = torch.ones(3, 4), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(InputTypeError, match=r"target has the unsupported dtype torch\.int32; use int64"):
        scored.function(logits, None, target.int(), torch.ones(3))
    with pytest.raises(InputError, match=r"weight has the shape \(4,\).* must have \(3,\)"):
        scored.function(logits, None, target, torch.ones(4))
