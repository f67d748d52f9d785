"""`patch` beside a GPU that is too old for opkit's attention."""

import pytest
import torch

from opkit.nn import patch
from opkit.nn.patching import gpus
from tests.nn.patch_hosts import PROTENIX, PairBlock


def pretend(monkeypatch, *capabilities):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capabilities[index])


def test_a_model_on_the_cpu_keeps_its_attention_if_any_gpu_is_old(monkeypatch):
    pretend(monkeypatch, (9, 0), (7, 5))
    model = PairBlock(PROTENIX)
    report = patch(model)
    assert list(report.left) == ["tri_att_start", "tri_att_end"] and "tri_mul_in" in report.swapped
    assert "needs compute capability 8.0, and cuda:1 has 7.5; if the model is for" in report.left["tri_att_end"]
    assert "tri_att_end" in patch(model, triangle_attention="torch").swapped


def test_compute_capability_8_is_enough(monkeypatch):
    pretend(monkeypatch, (8, 0))
    assert not patch(PairBlock(PROTENIX)).left


def test_a_model_on_a_gpu_is_judged_by_that_one(monkeypatch):
    pretend(monkeypatch, (9, 0), (7, 5))
    assert gpus.architectures(torch.device("cuda:0")) == {0: 90}


@pytest.mark.parametrize(("answer", "expected"), [("print(70); print(86)", {0: 70, 1: 86}), ("raise OSError", {})])
def test_before_cuda_has_started_another_process_asks(answer, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(gpus, "_ASK_THE_DRIVER", answer)
    monkeypatch.setattr(gpus, "_from_another_process", gpus._from_another_process.__wrapped__)
    assert gpus.architectures(torch.device("cpu")) == expected


@pytest.mark.gpu
def test_patching_on_the_cpu_sees_the_gpus_and_does_not_start_cuda(run_python):
    code = """
        import torch, opkit
        from opkit.nn.patching import gpus

        opkit.nn.patch(opkit.nn.PairBlock(16, 8, 8, 2))
        seen = gpus.architectures(torch.device("cpu"))
        assert not torch.cuda.is_initialized()
        torch.cuda.init()
        print(len(seen) > 0, seen == gpus.architectures(torch.device("cpu")))
    """
    assert run_python(code).split() == ["True", "True"]


def test_a_model_patched_elsewhere_names_the_fix(run_python):
    """In a new process, since an op remembers the limits of a device that it has run on."""
    code = """
        import dataclasses, torch, opkit
        from opkit.backends.emulator import emulator

        module, x = opkit.nn.TriangleAttention(16, 8, 2), torch.randn(3, 3, 16)
        opkit.nn.patch(module)
        emulator().limits = dataclasses.replace(emulator().limits, arch=75)
        with opkit.backend("emulator"):
            try:
                module(x)
            except opkit.OpkitError as error:
                print(error)
            opkit.nn.patch(module, triangle_attention="torch")
            assert module(x).shape == x.shape
    """
    assert 'has 7.5. Call opkit.nn.patch(model, triangle_attention="torch")' in run_python(code)
