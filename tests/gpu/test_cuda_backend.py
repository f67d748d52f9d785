"""What only a GPU can show: streams, graphs, threads, faults and huge tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opkit
from opkit.backends.device import launch_counts
from opkit.errors import BuildError, InputError

pytestmark = pytest.mark.gpu


def step(x, bias):
    result = opkit.bias_gelu(x, bias)
    return result, *torch.autograd.grad(result, (x, bias), result.detach().cos())


def leaves():
    return [torch.randn(shape, device="cuda", requires_grad=True) for shape in ((64, 256), (256,))]


def by_formula(x, bias):
    with opkit.backend("reference"):
        return step(x, bias)


def test_kernels_run_and_the_reference_launches_none():
    arguments, before = leaves(), launch_counts["cuda", "bias_gelu"]
    torch.testing.assert_close(step(*arguments), by_formula(*arguments))
    assert launch_counts["cuda", "bias_gelu"] == before + 2


def test_the_current_stream_is_used():
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    opkit.mul(x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        result = opkit.mul(x.fill_(3), x)
    torch.cuda.synchronize()
    assert result.eq(9).all()


def test_a_graph_replays_forward_and_backward():
    graph = torch.cuda.CUDAGraph()
    arguments = leaves()
    with torch.cuda.graph(graph):
        results = step(*arguments)
    arguments[0].detach().normal_()
    graph.replay()
    torch.testing.assert_close(results, by_formula(*[t.detach().requires_grad_() for t in arguments]))


def test_the_very_first_call_may_be_captured(run_python, folder):
    code = """
        import sys, torch, opkit
        x, graph = torch.zeros(9, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = opkit.load(sys.argv[1])(x)
        x.fill_(50)
        graph.replay()
        print(result.sum().item())
    """
    assert run_python(code, folder).strip() == "9.0"


def test_new_threads_launch_at_once(folder):
    softclip, x = opkit.load(folder), torch.full((5000,), 1e4, device="cuda")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda limit: softclip(x, limit), range(1, 100)))
    assert [result.mean().item() for result in results] == pytest.approx(list(range(1, 100)))


def test_mixed_devices_are_refused():
    with pytest.raises(InputError, match="x is on cuda:0 and bias is on cpu"):
        opkit.bias_gelu(torch.ones(3, device="cuda"), torch.ones(3))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_the_tensor_s_device_is_used_and_the_current_one_kept():
    assert opkit.mul(torch.ones(3, device="cuda:1"), 2).tolist() == [2, 2, 2]
    assert torch.cuda.current_device() == 0


def test_a_broken_kernel_never_falls_back(folder, edit):
    edit(folder / "op.cu", "1 - t * t;", "1 - t * u;")
    with pytest.raises(BuildError, match=r"op.cu:\d+"):
        opkit.load(folder)(torch.ones(3, device="cuda"))


def test_debug_mode_names_the_op_that_faults(run_python, folder, edit):
    edit(folder / "op.cu", "{ return limit *", "{ if (x > 0) __trap(); return limit *")
    code = """
        import os, sys, torch, opkit
        try:
            opkit.load(sys.argv[1])(torch.ones(3, device="cuda"))
        except opkit.OpkitError as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert "softclip: softclip_forward_dense_f32 failed" in run_python(code, folder, OPKIT_DEBUG="1")


@pytest.mark.slow
def test_past_2_31_elements(claim_gpu_memory):
    claim_gpu_memory(24 * 2**30)
    x = torch.randn(2**19 + 1, 4096, dtype=torch.bfloat16, device="cuda")
    bias = torch.randn(4096, dtype=torch.bfloat16, device="cuda")
    for columns in (slice(None), slice(1, None)):  # packed or dense, then strided
        for function in (lambda a, b: opkit.gelu(a), opkit.bias_gelu):
            ends = []
            for rows in (x, x[-1:]):
                rows = rows[:, columns].requires_grad_()
                result = function(rows, bias[columns])
                ends.append((result[-1].clone(), torch.autograd.grad(result, rows, rows.detach())[0][-1].clone()))
                del result
            torch.testing.assert_close(*ends)
    x.zero_()[-1] = 1
    assert torch.autograd.grad(opkit.add_bias(x, x, bias.requires_grad_()), bias, x)[0].eq(1).all()
    del x
    torch.cuda.empty_cache()
