"""A replay does what a fresh run would, and what cannot be replayed keeps running afresh."""

import weakref

import pytest
import torch

import opkit
from opkit.backends import replay
from opkit.backends.device import launch_counts
from opkit.core.discovery import builtin_names, open_folder
from opkit.core.folder.scaffold import new_op
from opkit.testing.checks import inputs_for
from opkit.testing.draw import Wish
from opkit.testing.trial import Trial

RUNS = 6  # enough to record, and then to replay


def replayed(plan, *calls, settings=tuple):
    """The results of the last call, and how often `plan` itself ran. The first call is the one recorded."""
    runs = []
    run = replay.replaying(lambda reads, scalars: runs.append(1) or plan(*reads), (), settings, None)
    with replay.recording_after(0):
        return [run(reads) for reads in calls][-1], len(runs)


def test_views_offsets_and_torch_operations_follow_the_new_tensors():
    def plan(x, y):
        out = torch.empty(3, 2)
        out[1:].copy_((x[2:, 1:].mT @ y[2:, :2])[:2])
        out[0].zero_()
        values, order = y.flatten().sort()
        return [out, values[1:] * order[1:]]

    first, second = torch.randn(2, 4, 3), torch.randn(3, 4, 3)[1:]
    found, runs = replayed(plan, tuple(first), tuple(second))
    torch.testing.assert_close(found, plan(*second))
    assert runs == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_reshape_that_copies_and_a_question_about_dtypes_are_replayed(mode):
    def plan(x):
        return [x.mT.reshape(-1).to(torch.promote_types(x.dtype, torch.float64))]

    with mode():
        first, second = torch.randn(2, 3, 4)
        found, runs = replayed(plan, [first], [second])
    torch.testing.assert_close(found, plan(second))
    assert runs == 1


def test_inputs_that_were_one_tensor_may_be_two():
    x, y = torch.randn(2, 5)
    found, runs = replayed(lambda a, b: [a - 2 * b], (x, x), (x, y))
    torch.testing.assert_close(found, [x - 2 * y])
    assert runs == 1


OUTSIDE = torch.ones(3)


@pytest.mark.parametrize(
    "plan",
    [
        lambda x: [x * x.sum().item()],
        lambda x: [x[x > 0]],
        lambda x: [x + 1 if torch.equal(x, x.abs()) else x - 1],
        lambda x: [x * OUTSIDE],
        lambda x: [x.view(torch.int32) + 1],
        lambda x: [torch.add(x, 1, out=torch.empty(0))],
    ],
)
def test_what_a_replay_cannot_repeat_runs_afresh(plan):
    second = torch.tensor([1.0, -2.0, -3.0])
    found, runs = replayed(plan, [torch.ones(3)], [second])
    torch.testing.assert_close(found, plan(second))
    assert runs == 2


def test_each_setting_has_its_own_recording():
    settings = iter("abab")
    assert replayed(lambda x: [x + 1], *[[torch.ones(1)]] * 4, settings=settings.__next__)[1] == 2


def test_a_recording_keeps_no_tensor_alive():
    run, x = replay.replaying(lambda reads, scalars: [reads[0] * 2], (), tuple, None), torch.ones(3)
    with replay.recording_after(0):
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, *run([x]))]
    del x
    assert [storage() for storage in storages] == [None, None]


def test_scalars_are_never_stale(kernel_device):
    x = torch.tensor([-1.0, 2.0], device=kernel_device)
    for slope in (0.0, -0.0, 0.5, 0.0):
        for _ in range(RUNS):
            found = opkit.leaky_relu(x, slope)
        assert str(found.tolist()) == str([-slope, 2.0])


def test_the_dtype_of_autocast_is_never_stale(kernel_device):
    q = torch.randn(1, 4, 8, device=kernel_device)
    for dtype in (torch.bfloat16, torch.float16, None):
        with torch.autocast(kernel_device, dtype, enabled=dtype is not None):
            assert {opkit.attention_core(q, q, q).dtype for _ in range(RUNS)} == {dtype or torch.float32}


def test_deterministic_mode_changes_a_replayed_op_s_launches(kernel_device):
    arguments = torch.zeros(2, 300, dtype=torch.int64), torch.ones(300, 4), torch.ones(3, 4)
    counts = []
    for deterministic in (False, True, False):
        torch.use_deterministic_algorithms(deterministic)
        try:
            for _ in range(RUNS):
                before = launch_counts.total()
                opkit.pass_messages(*(each.to(kernel_device) for each in arguments))
        finally:
            torch.use_deterministic_algorithms(False)
        counts.append(launch_counts.total() - before)
    assert counts == [1, 3, 1]


@pytest.mark.parametrize(("asks", "fresh_runs"), [(True, 4), (False, 10)])
def test_a_custom_op_is_replayed_only_if_it_asks(asks, fresh_runs, tmp_path, edit, kernel_device):
    folder = new_op("unit", tmp_path, "custom")
    edit(folder / "mod.py", "replay=True", f"replay={asks}")
    with (folder / "cuda_kernel.py").open("a") as file:
        file.write("runs, _forward = [], forward\ndef forward(gpu, t):\n    runs.append(1)\n    _forward(gpu, t)\n")
    unit = open_folder(folder)
    for _ in range(10):
        x = torch.randn(3, 5, device=kernel_device)
        torch.testing.assert_close(unit.function(x), unit.op.formula(x, 1e-6))
    assert len(unit.op.source.cuda.runs) == fresh_runs


@pytest.mark.parametrize("name", [name for name in builtin_names() if open_folder(name).op.family != "elementwise"])
def test_a_built_in_can_be_recorded(name, kernel_device, monkeypatch):
    op, replays, record = open_folder(name).op, [], replay.record
    monkeypatch.setattr(replay, "record", lambda *args: (found := record(*args), replays.append(found[1]))[0])
    op.calls.clear(), op.runner.plans.clear()
    trial = Trial(op, inputs_for(op).usual(Wish()), "cuda" if kernel_device == "cuda" else "emulator")
    with replay.recording_after(0):
        trial.everything()
    assert replays and all(replays)
