"""Kernels in the styles that people bring run as they are, and the emulator's checks find no fault in them."""

from pathlib import Path

import pytest
import torch

import opkit
from tests.ordinary.pasted.cpu_kernel import FORMULAS

pytestmark = pytest.mark.xdist_group("pasted")  # they share their compilations

FOLDER = Path(__file__).with_name("pasted")
# Those that Hopper compiles to other instructions: bulk copies, mbarrier waits and native conversions.
OTHER_ON_HOPPER = ["group_copy", "barrier_copy", "pipeline_copy", "rms_norm", "wmma", "fp8", "bfloat_pairs"]
OTHER_ON_HOPPER += ["packed_integers"]


@pytest.fixture(scope="module")
def pasted():
    return opkit.load(FOLDER)


def assert_right(pasted, case, device="cpu"):
    x = torch.randn(96, 80)
    exact = case in ("fp8", "bfloat_pairs")  # their formulas round as the kernels do
    expected = FORMULAS[case](x if exact else x.double()).float()
    atol = 0 if exact else 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(pasted(x.to(device), case).cpu(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("case", FORMULAS)
def test_it_gives_the_formulas_result(pasted, case, kernel_device):
    assert_right(pasted, case, kernel_device)


@pytest.mark.parametrize(
    ("case", "arch"), [*((case, 80) for case in FORMULAS), *((case, 90) for case in OTHER_ON_HOPPER)]
)
def test_the_checks_report_nothing(pasted, case, arch):
    with opkit.backend(f"sanitized:{arch}"):
        assert_right(pasted, case)
