"""The inputs that the attention ops declare let the checker find attention's usual faults."""

import shutil

import pytest
import torch

from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.testing.checks import Failure
from tests.testing.edited_ops import run_fixed

BACKWARD = "def backward(gpu: Gpu, t: Call) -> None:\n"
# fmt: off
FAULTS = {
    "a masked logit has a gradient": (
        "reference", "derivative", "cpu_kernel.py", "_masked(grad_logits, mask, 0)", "grad_logits"),
    "backward ignores the mask": (
        "emulator", "backward", "cuda_kernel.py", BACKWARD, f"{BACKWARD}    t.mask = None\n"),
    "backward loses the log of the sum": (
        "emulator", "backward", "cuda_kernel.py", BACKWARD, f"{BACKWARD}    t.log_total = t.log_total.clamp(max=0)\n"),
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_checker_catches(fault, tmp_path, edit):
    backend, check, file, old, new = FAULTS[fault]
    folder = shutil.copytree(BUILTIN_DIR / "triangle_attention", tmp_path / "triangle_attention")
    edit(folder / "mod.py", "drawn=", "dtypes=[torch.float32], drawn=")
    edit(folder / file, old, new)
    with pytest.raises(Failure, match=r"the gradient of .* should be"):
        run_fixed(open_folder(folder), f"{backend} {check}", torch.float64 if backend == "reference" else torch.float32)
