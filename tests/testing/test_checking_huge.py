"""The huge check's own logic, with a few rows in place of billions of elements."""

import weakref

import pytest
import torch

import opkit
from opkit.core.discovery import open_folder
from opkit.testing import gpu_checks, jobs
from opkit.testing.accuracy import Mismatch
from opkit.testing.checks import CHECKS, Skip, inputs_for, rerun
from opkit.testing.trial import Trial


def run_small(op, monkeypatch):
    monkeypatch.setattr(gpu_checks, "HUGE_ELEMENTS", 2**13)
    case, repeated = inputs_for(op).huge()
    with opkit.backend("emulator"):
        gpu_checks.huge(Trial(op, case, "emulator"), repeated)
    return dict(zip(op.tensors, repeated, strict=True))


@pytest.mark.parametrize("name", ["attention_core", "triangle_attention"])
def test_attention_grows_its_tokens_and_not_its_biases(name, monkeypatch):
    repeated = run_small(open_folder(name).op, monkeypatch)
    assert [name for name, grown in repeated.items() if grown] == ["q", "k", "v"]


def test_an_offset_that_wraps_is_caught(folder, edit, monkeypatch):
    edit(folder / "op.cu", "{ return limit *", "{ return blockIdx.x >= 4 ? 0 : limit *")
    with pytest.raises(Mismatch, match="output"):
        run_small(open_folder(folder).op, monkeypatch)


def test_running_out_of_memory_is_a_skip(folder, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    monkeypatch.setattr(gpu_checks, "huge", exhausted)
    with pytest.raises(Skip, match="out of memory"):
        rerun(folder, "huge", "emulator")


def test_a_skipped_check_lets_go_of_its_tensors_before_the_cache_is_emptied(folder, monkeypatch):
    """Else they stay in the worker's cache, and starve every other process."""
    made, alive = [], []

    def exhausted(*arguments):
        tensor = torch.ones(1)
        made.append(weakref.ref(tensor))
        raise Skip("the GPU ran out of memory")

    monkeypatch.setattr(type(CHECKS[-1]), "run", exhausted)
    monkeypatch.setattr(jobs, "_release_gpu", lambda backend: alive.append(made[0]() is not None))
    assert jobs.run_check(folder, "cuda", "huge", 0, False, print).status == "skipped"
    assert alive == [False]
