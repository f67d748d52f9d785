"""What users stored with release 0.1.0 on torch 2.11. Never write these files again: migrate, and add newer ones."""

import json
from pathlib import Path

import pytest
import torch

import opkit
from opkit.build import Target
from opkit.build.prebuilt import Prebuilt, find_prebuilt
from opkit.core.discovery import open_folder

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="torch cannot read a later torch's programs")
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_exported_program_loads_in_a_new_process(run_python, place):
    code = """
        import sys, torch, opkit
        from torch.export.passes import move_to_device_pass
        from opkit.backends.device import launch_counts

        folder, place = sys.argv[1:]
        opkit.register_all()
        model = move_to_device_pass(torch.export.load(f"{folder}/program.pt2"), place).module()
        stored = torch.load(f"{folder}/program_values.pt", place)
        out = model(stored["x"])
        out.square().sum().backward()
        torch.testing.assert_close((out, model.w.grad), (stored["out"], stored["gradient"]), rtol=1e-3, atol=1e-3)
        print(launch_counts.total() > 0)
    """
    assert run_python(code, HERE, place).strip() == str(place == "cuda")


@pytest.mark.slow
def test_a_program_saved_now_loads_in_a_new_process(run_python, tmp_path):
    model, x = (
        torch.nn.Sequential(opkit.nn.PairBlock(4, 2, 2, 2, 1), opkit.nn.GPTBlock(4, 2, 0, 0, 3)),
        torch.randn(3, 3, 4),
    )
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x).detach()), tmp_path / "values.pt")
    code = """
        import sys, torch, opkit

        opkit.register_all()
        x, expected = torch.load(f"{sys.argv[1]}/values.pt")
        print(torch.export.load(f"{sys.argv[1]}/model.pt2").module()(x).allclose(expected, atol=1e-5))
    """
    assert run_python(code, tmp_path).strip() == "True"


def test_a_state_dict_loads_strictly():
    stored = torch.load(HERE / "blocks.pt")
    blocks = torch.nn.ModuleDict({"pair": opkit.nn.PairBlock(4, 2, 2, 2, 1), "gpt": opkit.nn.GPTBlock(4, 2, 0, 0, 3)})
    blocks.load_state_dict(stored["state"])
    torch.testing.assert_close(blocks["gpt"](blocks["pair"](stored["x"])), stored["out"], rtol=1e-4, atol=1e-4)


def test_a_manifest_vouches_for_its_ptx():
    """With the sources that it was built from. Newer headers make opkit build the op again."""
    prebuilt = HERE / "softclip" / "prebuilt"
    (entry,) = json.loads((prebuilt / "manifest.json").read_text())["entries"].values()
    (unit,) = (unit for unit in open_folder(prebuilt.parent).units() if unit.variant == entry["variant"])
    code = (prebuilt / "softclip-f32.ptx").read_bytes().replace(b"\r\n", b"\n")
    assert find_prebuilt(unit, entry["source_hash"], Target(arch=90)) == Prebuilt(code, "75")


def test_an_op_folder_with_prebuilt_ptx_runs(kernel_device):
    x = torch.randn(5, device=kernel_device, requires_grad=True)
    found, expected = opkit.load(HERE / "softclip")(x, 2.0), 2 * (x / 2).tanh()
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (found, expected)))
