"""What only a GPU can show: streams, graphs, threads, faults and huge tensors."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opkit
from opkit.backends import cublas
from opkit.backends.device import launch_counts
from opkit.core.declare.dtypes import FLOATS
from opkit.errors import BuildError, InputError
from opkit.kernels import products
from opkit.testing.cases import laid_out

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


def test_a_launcher_keeps_its_module(run_python):
    code = """
        import atexit
        atexit.register(lambda: print(opkit.square(x).sum().item()))  # it runs after CuPy's own hook
        import gc, cupy, torch, opkit
        x = torch.ones(3, device="cuda")
        opkit.square(x)
        cupy.clear_memo()
        gc.collect()
        print(opkit.square(x).sum().item())
    """
    assert run_python(code).split() == ["3.0", "3.0"]


def test_a_process_may_end_right_after_a_backward(run_python):
    code = """
        import sys, torch, opkit
        x = torch.ones(3, device="cuda", requires_grad=True)
        sys.setswitchinterval(100)  # so autograd's thread gets the GIL only if this one gives it up
        for _ in range(20):
            opkit.gelu(x).sum().backward()
        print("done")
    """
    assert run_python(code).strip() == "done"


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("sizes", [(5, 7, 9), (1, 7, 1), (5, 1, 9), (5, 0, 9)])
def test_products_straight_from_cublas(batch, sizes):
    rows, inner, columns = sizes
    for dtype, *layouts in itertools.product(FLOATS[:3], *[("contiguous", "transposed", "gapped", "padded")] * 2):
        shapes = (*batch, rows, inner), (*batch, inner, columns)
        left, right = (laid_out(torch.randn(s).to(dtype), how, "cuda") for s, how in zip(shapes, layouts, strict=True))
        out, expected = torch.full((*batch, rows, columns), torch.nan, device="cuda"), left.double() @ right.double()
        torch.testing.assert_close(cublas.multiply(left, right, out), expected.float())
        torch.testing.assert_close(cublas.multiply(left, right, out, add=True), 2 * expected.float())


@pytest.mark.parametrize("lacking", ["out_dtype", "bf16 tensor cores"])
def test_an_unrounded_product_on_an_older_torch_or_gpu(lacking, monkeypatch):
    if lacking == "out_dtype":
        monkeypatch.setattr(products, "MM_TAKES_OUT_DTYPE", False)
    else:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    mm = torch.mm
    monkeypatch.setattr(torch, "mm", lambda left, right: mm(left, right))
    left, right = torch.randn(2, 64, 64, device="cuda").bfloat16()
    torch.testing.assert_close(products.unrounded_mm(left.mT, right), (left.mT.double() @ right.double()).float())
