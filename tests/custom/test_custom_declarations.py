"""Bad arguments and bad folders get errors that say what is wrong."""

import pytest
import torch
from torch import ones

from opkit.errors import FolderError, InputError
from tests.custom.sample_ops import open_op

BAD_ARGUMENTS = [
    ([ones(4)], 'x has the shape (4,), but its layout is "... N D", which has at least 2 axes'),
    ([ones(3, 129)], 'x has the shape (3, 129), but its layout is "... N D", where D must lie in [1, 128]'),
    ([ones(3, 0)], "where D must lie in [1, 128]"),
    ([ones(3, 4), ones(5)], 'bias has the shape (5,), but its layout is "... N D", so beside x (3, 4) it must'),
    ([ones(3, 4), ones(2, 3, 4)], "it must broadcast to (3, 4)"),
    ([ones(3, 4).long()], "x has the unsupported dtype torch.int64"),
    ([ones(3, 4), ones(4).bool()], "bias has the unsupported dtype torch.bool"),
    ([None], "x must be a tensor, not NoneType"),
    ([ones(3, 4), 1.0], "bias must be a tensor, not float"),
    ([ones(3, 4), None, 3.0], "scale=3.0 is out of range"),
]


@pytest.mark.parametrize(("arguments", "words"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(arguments, words, attend, device):
    for place in (device, "meta"):
        with pytest.raises(InputError, match=r"^attend: ") as caught:
            attend.function(*[a.to(place) if isinstance(a, torch.Tensor) else a for a in arguments])
        assert words in str(caught.value)


def test_tensors_on_two_devices(attend):
    with pytest.raises(InputError, match="x is on meta and bias is on cpu"):
        attend.function(ones(3, 4, device="meta"), ones(4))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([ones(2, 1).long(), ones(2, 4), 3], 'index has the shape (2, 1), but its layout is "P", which has 1 axes'),
        ([ones(2).long(), ones(3, 4), 3], "so beside index (2,) it must be (2, 4)"),
        ([ones(2), ones(2, 4), 3], "index has the unsupported dtype torch.float32; use int64 or int32"),
        ([ones(2).long(), ones(2, 4), -1], "give the axis A the size -1"),
    ],
)
def test_bad_indexing(arguments, words, indexing):
    with pytest.raises(InputError, match=r"^scatter: ") as caught:
        indexing[1].function(*arguments)
    assert words in str(caught.value)


BIAS = 'shaped("... N D", values=values, optional=True, broadcasts=True, dtype="any")'


@pytest.mark.parametrize(
    ("spec", "bias", "words"),
    [
        ('shaped("... 1 D")', ones(2, 3, 4), "it must be (2, 1, 4)"),
        ('shaped("... 1 D")', ones(1, 1, 4), "it must be (2, 1, 4)"),
        ('shaped("D D")', ones(4, 3), "it must be (4, 4)"),
        ('shaped("D")', ones(4).half(), "use float32, as the op's dtype is float32"),
        ('shaped("D", dtype="real")', ones(4).double(), "use float32"),
    ],
)
def test_an_input_that_does_not_fit_the_others(spec, bias, words, tmp_path):
    with pytest.raises(InputError) as caught:
        open_op(tmp_path, "attend", ("mod.py", BIAS, spec)).function(ones(2, 3, 4), bias)
    assert words in str(caught.value)


def test_an_axis_with_a_few_sizes(tmp_path):
    attend = open_op(tmp_path, "attend", ("mod.py", "integers(1, 128)", "one_of(4, 8)")).function
    assert attend(ones(1, 8))[0].shape == (1, 8)
    with pytest.raises(InputError, match="where D must be one of 4, 8"):
        attend(ones(1, 5))


def test_the_ops_own_check_sees_every_new_scalar(tmp_path, device):
    check = "def check(t):\n    if t.scale * t.sizes.D > 4:\n        raise ValueError('too sharp')\n\n_op ="
    edits = ("mod.py", "_op =", check), ("mod.py", "autocast=", "check=check, autocast=")
    attend, x = open_op(tmp_path, "attend", *edits).function, ones(1, 4, device=device)
    assert attend(x, None, 1.0)[0].eq(0.25).all()
    with pytest.raises(ValueError, match="too sharp"):
        attend(x, None, 2.0)


BAD_FOLDERS = [
    ("mod.py", BIAS, "reals()", "describe the tensor bias with shaped()"),
    ("mod.py", '"lse": shaped("... N")', '"lse": shaped("... M")', "no input always gives the size M of lse"),
    ("mod.py", '"lse": shaped("... N")', '"lse": shaped("N ...")', "'...' cannot name an axis"),
    ("mod.py", '"lse": shaped("... N")', '"lse": shaped("... N", like="x")', "an input with as many axes"),
    ("mod.py", '"lse": shaped("... N")', '"lse": shaped("... N", dtype="any")', "lse needs one dtype"),
    ("mod.py", '"lse": shaped("... N")', '"lse": shaped("... N", optional=True)', "are for inputs"),
    ("mod.py", '"lse"', '"sizes"', "opkit needs the names ['sizes']"),
    ("mod.py", 'dtype="any"', 'dtype="float"', "the dtype of bias must be"),
    ("mod.py", 'axes={"D"', 'axes={"E"', "axes names E"),
    ("mod.py", 'drawn={"N"', 'drawn={"M"', "drawn must map some of the axes ['D', 'N']"),
    ("mod.py", "autocast=", 'saves=["totals"], autocast=', "saves names ['totals']"),
    ("mod.py", "autocast=", 'passes_gradient={"x": "lse"}, autocast=', "its layout and dtype, not x to lse"),
    ("mod.py", "autocast=", "dtypes=[torch.int32], autocast=", "dtypes must be some of"),
    ("cpu_kernel.py", "grad_lse, x", "x", "backward must take (grad_weights, grad_lse, x, bias, scale)"),
    ("cpu_kernel.py", ".log()).squeeze(-1)", ".log())", "forward gave (3, 1) as lse, whose shape is (3,)"),
    ("cpu_kernel.py", "scale * grad, grad", "grad[0], grad", "backward gave (4,) as the gradient of x"),
    ("cuda_kernel.py", '"width": int32', '"width": int', "KERNELS must map each symbol to its parameters"),
    ("cuda_kernel.py", "    BACKWARD: ", '    "other": ', "KERNELS does not declare attend_backward"),
    ("cuda_kernel.py", "def backward", "def other", "does not define backward(gpu, t)"),
    ("cuda_kernel.py", 'Variant("wide"', 'Variant("narrow"', "each variant needs its own name"),
    ("cuda_kernel.py", "kernels=[FORWARD]", 'kernels=["other"]', "names ['other']"),
    ("cuda_kernel.py", '"threads": 64', '"threads": "64"', "must be named integers or bools"),
]


@pytest.mark.parametrize(("file", "old", "new", "words"), BAD_FOLDERS, ids=[row[-1] for row in BAD_FOLDERS])
def test_a_bad_folder_is_named(file, old, new, words, tmp_path):
    with pytest.raises(FolderError) as caught:
        folder = open_op(tmp_path, "attend", (file, old, new))
        folder.units()
        folder.function(ones(3, 4, requires_grad=True))[1].sum().backward()
    assert words in str(caught.value) and str(tmp_path) in str(caught.value)
