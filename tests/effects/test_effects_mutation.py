"""Ops that write to their inputs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opkit.backends.device import launch_counts
from opkit.core.binding.overlap import overlaps
from opkit.errors import InputError, InputTypeError, UsageError


def test_it_writes_through_views_and_bumps_the_version(sample, device):
    both = torch.tensor([[0.0, 4.0], [2.0, 6.0]], device=device)
    loss = (torch.ones(2, 2, device=device, requires_grad=True) * both).sum()
    for _ in range(6):  # the later calls are replays
        assert sample("averaged")(*both.unbind(1), 0.5) is None
    assert both.tolist() == [[3.9375, 4.0], [5.9375, 6.0]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outputs_come_from_the_old_values(sample, device):
    count = torch.tensor([2, 127], dtype=torch.int8, device=device)
    assert sample("exchanged")(torch.tensor([0.5], device=device), count).tolist() == [1.0, 63.5]
    assert count.tolist() == [3, 127]


def refusals(x):
    wide = torch.zeros(5)
    with torch.inference_mode():
        inferred = torch.zeros(4)
    return {
        "mean, which was made in inference mode": (inferred, x),
        "mean, which requires a gradient": (x.clone().requires_grad_(), x),
        "mean, which shares memory with x": (wide[1:], wide[:-1]),
        "mean, which shares memory with itself": (wide[:1].expand(4), x),
        r"mean is written to, so it must have the whole shape \(4,\)": (wide[:1], x),
    }


@pytest.mark.parametrize("message", refusals(torch.ones(4)))
@pytest.mark.parametrize("in_lists", [False, True])
def test_a_refusal_comes_before_any_write(sample, message, in_lists):
    (mean, x), first = refusals(torch.ones(4))[message], torch.zeros(3)
    before, pattern = mean.detach().clone(), message.replace("mean,", r"mean(\[1\])?,")
    with pytest.raises(InputError, match=pattern):
        sample("averaged")(*(([first, mean], [first + 1, x]) if in_lists else (mean, x)), 0.5)
    assert torch.equal(mean, before) and not first.any()


def test_an_earlier_call_of_the_same_layout_skips_no_check(sample):
    x, y = torch.ones(4), torch.ones(4)
    sample("averaged")(x, y, torch.tensor(0.5))
    with pytest.raises(InputError, match="shares memory with x"):
        sample("averaged")(x, x, torch.tensor(0.5))


def test_an_earlier_call_with_the_same_lists_skips_no_check(sample):
    x, y, mean = torch.ones(3, 4).unbind()
    sample("averaged")([mean, x], [y, y], 0.5)
    with torch.inference_mode():
        inferred = torch.zeros(4)
    for other, message in ((mean, "shares memory"), (inferred, "inference"), (x.clone().requires_grad_(), "gradient")):
        with pytest.raises(InputError, match=message):
            sample("averaged")([mean, other], [y, y], 0.5)


def test_bad_lists_are_named(sample):
    x, y = torch.zeros(3), torch.ones(3)
    with pytest.raises(InputError, match="equally long, but mean has 1, x has 2"):
        sample("averaged")([x], [y, y], 0.5)
    with pytest.raises(InputError, match=r"mean\[\d\], which shares memory with mean\[\d\]"):
        sample("averaged")([x, x], [y, y], 0.5)
    with pytest.raises(InputTypeError, match="x must be a list too"):
        sample("averaged")([x], y, 0.5)
    with pytest.raises(InputTypeError, match=r"x\[0\] must be a tensor, not NoneType"):
        sample("averaged")([x], [None], 0.5)
    sample("averaged")([], [], 0.5)
    assert not x.any()


def test_lists_of_any_sizes_share_a_few_launches(sample, kernel_device):
    sizes = [(), (0,), (1,), (7, 3), (1024,), (1025,), (3000,)] * 30
    means, xs = ([torch.randn(size, device=kernel_device) for size in sizes] for _ in range(2))
    means += [torch.randn(5, 4, device=kernel_device).t()[::2], torch.randn(9, device=kernel_device).bfloat16()]
    xs += [torch.randn(5, device=kernel_device), torch.randn(9, device=kernel_device)]
    expected = [mean.float().lerp(x, 0.25).to(mean.dtype) for mean, x in zip(means, xs, strict=True)]
    before = launch_counts.total()
    sample("averaged")(means, xs, torch.tensor(0.25, device=kernel_device))
    assert launch_counts.total() - before <= 5
    assert_close(means, expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled(sample, backend):
    averaged, exchanged = sample("averaged"), sample("exchanged")

    def step(mean, others, count, rate):
        before = mean * 1
        averaged(mean[1:], before[:-1], rate)
        averaged(others, [mean, mean.sum()], rate)
        return before + mean + exchanged(mean, count)

    def run(function):
        state = torch.arange(3.0), [torch.ones(3), torch.ones(2)], torch.ones(3, dtype=torch.int8)
        return [function(*state, rate) for rate in (0.5, 0.25)], state

    assert_close(run(torch.compile(step, fullgraph=True, backend=backend)), run(step))


@pytest.mark.slow
@pytest.mark.parametrize("listed", [False, True])
def test_inductor_reads_the_old_values_before_the_write(sample, listed):
    averaged = sample("averaged")

    def step(given):
        made = given.mT @ given
        olds = [2 * given.mT, 2 * made]
        for mean, old in zip((given, made), olds, strict=True):
            averaged(*(([mean], [old.mT]) if listed else (mean, old.mT)), 0.5)
        return olds[0].mT + given, olds[1] + made

    x = torch.randn(3, 4)
    assert_close(torch.compile(step, fullgraph=True)(x.clone()), step(x.clone()))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_public_schema_and_its_write(sample, strict):
    averaged = sample("averaged")

    class Averaging(torch.nn.Module):
        def forward(self, mean, x):
            averaged([mean], [x], 0.5)
            return mean + 1

    program, mean = torch.export.export(Averaging(), (torch.zeros(2), torch.ones(2)), strict=strict), torch.zeros(2)
    assert "averaged.default" in str(program.graph) and "._averaged" not in str(program.graph)
    assert program.run_decompositions().module()(mean, torch.ones(2)).tolist() == [1.5, 1.5]
    assert mean.tolist() == [0.5, 0.5]


def test_vmap_writes_to_each_sample_or_refuses(sample):
    mean, x = torch.zeros(2, 3), torch.ones(3)
    torch.vmap(lambda mean: sample("averaged")(mean, x, 0.5) or mean)(mean)
    assert (mean == 0.5).all()
    with pytest.raises(InputError, match="every sample would write to the same mean"):
        torch.vmap(lambda other: sample("averaged")(x, other, 0.5) or other)(mean)
    with pytest.raises(InputError, match="mean, which has a tangent"):
        torch.func.jvp(lambda mean: sample("averaged")(mean, x, 0.5) or mean, (mean,), (mean,))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_not_repeat_the_write(sample, reentrant):
    mean, x = torch.zeros(2), torch.ones(2, requires_grad=True)
    y = checkpoint(lambda x: sample("averaged")(mean, x, 0.5) or x.sin(), x, use_reentrant=reentrant)
    with pytest.raises(UsageError, match="a checkpoint is running it again"):
        y.sum().backward()
    assert mean.tolist() == [0.5, 0.5]


def test_a_hook_may_write_during_backward(sample):
    mean, x = torch.zeros(2), torch.ones(2, requires_grad=True)
    x.register_post_accumulate_grad_hook(lambda x: sample("averaged")(mean, x.grad, 0.5))
    checkpoint(torch.square, x, use_reentrant=False).sum().backward()
    assert mean.tolist() == [1.0, 1.0]


def test_a_row_wise_op_refuses_to_write_to_a_copy(sample):
    with pytest.raises(InputError, match="joins several axes into one, so it would write to a copy of x and seen"):
        sample("centered").__globals__["_op"].along((0, 2), torch.ones(2, 2, 2), torch.ones(2))


VIEWS = st.tuples(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 7)), max_size=3),
    st.integers(0, 8),
    st.sampled_from([torch.int16, torch.int32]),
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(VIEWS, VIEWS)
def test_overlap_is_exact(first, second):
    memory, views, places = torch.zeros(64, dtype=torch.int32), [], []
    for axes, offset, dtype in (first, second):
        layout = [size for size, _ in axes], [stride for _, stride in axes], offset
        views.append(memory.view(dtype).as_strided(*layout))
        starts = (torch.arange(128).as_strided(*layout) * dtype.itemsize).flatten().tolist()
        places.append([start + byte for start in starts for byte in range(dtype.itemsize)])
    expected = {(0, 0)} if len(set(places[0])) < len(places[0]) else set()
    assert set(overlaps(views, [True, False])) == expected | ({(0, 1)} if set(places[0]) & set(places[1]) else set())
