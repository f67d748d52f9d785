"""Under each of torch's transforms, an op agrees with its plain formula."""

import io
import itertools
import threading

import pytest
import torch
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode

import opkit
from opkit.backends.device import launch_counts
from opkit.core.discovery import open_folder
from tests.transforms import TRANSFORMS, backward_of_order, inputs

F = torch.nn.functional


def plain_bias_gelu(x, bias):
    x = x + bias
    return 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))


# Each is a pair of functions of x (3, 4) and w (4,): opkit's, and plain torch's.
SUBJECTS = {
    "bias_gelu": (lambda x, w: opkit.bias_gelu(x, w), plain_bias_gelu),
    "chain": (
        lambda x, w: opkit.add_bias(opkit.mul(opkit.leaky_relu(x, 0.3), w), opkit.mul(x, 2.0), w),
        lambda x, w: F.leaky_relu(x, 0.3) * w + x * 2.0 + w,
    ),
}


@pytest.fixture(params=SUBJECTS)
def subject(request):
    torch.compiler.reset()
    return SUBJECTS[request.param]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(subject, transform, device):
    ours, plain = (TRANSFORMS[transform](function, *inputs(device)) for function in subject)
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize(
    ("name", "transform"),
    # torch cannot compile jacfwd(jacfwd) of the plain GELU formula either.
    [*itertools.product(SUBJECTS, ["grad", "jvp", "dual", "vmap", "vmap_grad"]), ("chain", "jacfwd_jacfwd")],
)
def test_compiled_transform(name, transform):
    torch.compiler.reset()
    ours, plain = SUBJECTS[name]
    if transform == "jacfwd_jacfwd" and torch.__version__ >= "2.16":
        pytest.skip("this torch cannot compile jacfwd(jacfwd) even of x * w")
    compiled = torch.compile(lambda x, w: TRANSFORMS[transform](ours, x, w), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs("cpu")), TRANSFORMS[transform](plain, *inputs("cpu")))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_with_dynamic_shapes(subject, compiler, device):
    ours, plain = subject
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=compiler)
    for index, shape in enumerate([(3, 4), (7, 9)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = backward_of_order(1)(compiled, *inputs(device, *shape))
        torch.testing.assert_close(found, backward_of_order(1)(plain, *inputs(device, *shape)))


def test_exported(subject, device):
    class Model(torch.nn.Module):
        def __init__(self, w):
            super().__init__()
            self.w = torch.nn.Parameter(w)

        def forward(self, x):
            return subject[0](x, self.w)

    x, w = inputs(device)
    for strict in (False, True):
        program = torch.export.export(Model(w), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
        for form in (program, program.run_decompositions()):
            targets = [str(node.target) for node in form.graph.nodes if str(node.target).startswith("opkit.")]
            assert targets and not any(target.startswith("opkit._") for target in targets)
        file = io.BytesIO()
        torch.export.save(program, file)
        model, longer = torch.export.load(file).module(), inputs(device, 6)[0]
        found = torch.autograd.grad(model(longer).sin().sum(), model.w)
        torch.testing.assert_close(found, torch.autograd.grad(subject[1](longer, model.w).sin().sum(), model.w))


def test_autocast(subject, device):
    x, w = inputs(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        x = x @ torch.eye(4, device=device)
        eager = subject[0](x, w)
        compiled = torch.compile(subject[0], fullgraph=True, backend="aot_eager")(x, w)
    torch.testing.assert_close([eager, compiled], [subject[0](x, w)] * 2, rtol=0, atol=0)


def test_declared_autocast_rule(folder, edit, device):
    edit(folder / "mod.py", "tensors=", 'autocast="lower", tensors=')
    softclip, x = opkit.load(folder), torch.randn(4, device=device)
    with torch.autocast(device, torch.bfloat16):
        results = [softclip(x), torch.compile(softclip, fullgraph=True, backend="aot_eager")(x), func.vmap(softclip)(x)]
    torch.testing.assert_close(results, [softclip(x.bfloat16())] * 3, rtol=0, atol=0)


def test_meta_and_fake_tensors(subject):
    def described(x, w):
        result = subject[0](x.t().contiguous().t().requires_grad_(), w.requires_grad_())
        return [(t.shape, t.stride(), t.dtype) for t in (result, *torch.autograd.grad(result.sum(), w))]

    expected, before = described(*inputs("cpu")), launch_counts.total()
    assert described(*inputs("meta")) == expected
    with FakeTensorMode(), opkit.backend("emulator"):
        assert described(torch.empty(3, 4).double(), torch.empty(4).double()) == expected
    assert launch_counts.total() == before


def test_sizes_that_depend_on_data():
    def function(x, w):
        return opkit.bias_gelu(x[x[:, 0] > 0], w).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(*(backward_of_order(1)(f, *inputs("cpu", 9)) for f in (compiled, function)))


@pytest.mark.parametrize("batched", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("ranks", [(0, 0), (0, 1), (1, 0)])
def test_vmap_keeps_the_promotion_of_0d_tensors(batched, ranks):
    shapes = [(2,) * (rank + (dim is not None)) for rank, dim in zip(ranks, batched, strict=True)]
    x, y = torch.ones(shapes[0], dtype=torch.float16), torch.ones(shapes[1], dtype=torch.float64)
    one = torch.mul(*(t if dim is None else t[0] for t, dim in zip((x, y), batched, strict=True)))
    torch.testing.assert_close(func.vmap(opkit.mul, batched)(x, y), torch.stack([one, one]))


@pytest.mark.parametrize(("name", "scalars"), [("bias_gelu", ["tanh"]), ("mul", [])])
def test_opcheck(name, scalars, device):
    x, w = inputs(device)
    arguments = (x.t().contiguous().t().requires_grad_(), w.requires_grad_(), *scalars)
    assert set(torch.library.opcheck(open_folder(name).op.binding.public, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_runs_the_backend_of_its_forward(compiled):
    torch.compiler.reset()
    gelu = torch.compile(lambda x: opkit.gelu(x), fullgraph=True, backend="aot_eager") if compiled else opkit.gelu
    for forward, around, launches in (("emulator", "auto", 2), ("auto", "emulator", 0), ("emulator", "auto", 2)):
        before = launch_counts["emulator", "gelu"]
        with opkit.backend(forward):
            loss = gelu(torch.randn(4, requires_grad=True)).sum()
        thread = threading.Thread(target=opkit.backend(around)(loss.backward))
        thread.start()
        thread.join()
        assert launch_counts["emulator", "gelu"] - before == launches


def test_an_unusual_tensor_is_not_taken_for_a_plain_one_seen_before(device):
    x = torch.ones(2, 3, device=device)
    assert opkit.mul(x, x).eq(1).all()
    assert opkit.mul(x, torch._neg_view(x)).eq(-1).all()
    assert opkit.mul(x, torch._efficientzerotensor(2, 3, device=device)).eq(0).all()
    assert opkit.mul(x.to("meta"), x.to("meta")).is_meta
    with pytest.raises(opkit.OpkitError, match=r"other has the layout torch\.sparse_coo"):
        opkit.mul(x, x.to_sparse())


def test_the_profiler_sees_the_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        opkit.gelu(torch.ones(3))
    assert "opkit::gelu" in {event.name for event in profile.events()}


@pytest.mark.slow
def test_the_compile_cache_forgets_an_edited_backward(folder, edit):
    def slope():
        torch.compiler.reset()
        x = torch.zeros(3, requires_grad=True)
        return torch.autograd.grad(torch.compile(opkit.load(folder), fullgraph=True)(x), x, torch.ones(3))[0][0]

    assert slope() == 1
    edit(folder / "cpu_kernel.py", "return 1 - ", "return 2 - ")
    edit(folder / "cpu_kernel.py", "return limit * ", "return x + limit * ")
    assert slope() == 2
