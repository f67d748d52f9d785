"""Under each of torch's transforms, a custom op agrees with plain torch."""

import io

import pytest
import torch
from torch import func

import opkit
from opkit.backends.device import launch_counts
from tests.transforms import TRANSFORMS, backward_of_order, inputs


def plain_attend(x, bias=None, scale=1.0):
    exps = (scale * x if bias is None else scale * x + bias).exp()
    return exps / exps.sum(-1, keepdim=True), exps.sum(-1).log(), (x > 0).sum(-1, dtype=torch.int32)


def every_output(attend):
    def function(x, w):
        weights, lse, positives = attend(x, w, 0.5)
        return weights * (lse + positives).unsqueeze(-1) + attend(x * w)[1].unsqueeze(-1)

    return function


def through_indices(gather, scatter, device):
    index = torch.tensor([2, -1, 0, 2, 1], device=device)
    return lambda x, w: scatter(index, gather(index, x * w).sin() + w, x.shape[0])


def plain_scatter(index, source, count):
    return (index == torch.arange(count, device=index.device).unsqueeze(1)).to(source.dtype) @ source


@pytest.fixture(params=["attend", "indexing"])
def subject(request, attend, indexing, device):
    """Ours and plain torch's, as functions of x and w."""
    torch.compiler.reset()
    if request.param == "attend":
        return every_output(attend.function), every_output(plain_attend)
    plain = through_indices(lambda index, source: source[index] * (index >= 0).unsqueeze(1), plain_scatter, device)
    return through_indices(*(folder.function for folder in indexing), device), plain


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(subject, transform, device):
    ours, plain = (TRANSFORMS[transform](function, *inputs(device)) for function in subject)
    torch.testing.assert_close(ours, plain)


def test_every_order_of_a_backward_that_is_another_op_runs_kernels(indexing, kernel_device, monkeypatch):
    for folder in indexing:
        monkeypatch.setattr(folder.op.runner.formula, "results", None)
        monkeypatch.setattr(folder.op.runner.formula, "gradients", None)
    function = through_indices(*(folder.function for folder in indexing), kernel_device)
    counts = [launch_counts.total()]
    for order in (1, 2, 3):
        backward_of_order(order)(function, *inputs(kernel_device))
        counts.append(launch_counts.total() - sum(counts))
    assert counts[1:] == [4, 8, 16]


def test_a_backward_that_is_another_op_keeps_the_backend_of_its_forward(indexing):
    with opkit.backend("emulator"):
        out = indexing[0].function(torch.tensor([0, 0]), torch.ones(1, 2, requires_grad=True))
    before = launch_counts["emulator", "scatter"]
    out.sum().backward()
    assert launch_counts["emulator", "scatter"] == before + 1


def test_an_input_that_is_not_saved_is_not_kept(indexing, device):
    index = torch.tensor([0, 0], device=device)
    out = indexing[0].function(index, torch.ones(9, 2, device=device, requires_grad=True))
    assert sum(t.untyped_storage().nbytes() for t in out.grad_fn.saved_tensors) == index.nbytes


def test_compiled_with_dynamic_shapes(subject, device):
    ours, plain = subject
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(3, 4), (3, 9)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = backward_of_order(1)(compiled, *inputs(device, *shape))
        torch.testing.assert_close(found, backward_of_order(1)(plain, *inputs(device, *shape)))


@pytest.mark.slow
def test_inductor(attend, indexing, kernel_device):
    torch.compiler.reset()
    index = torch.tensor([2, -1, 0, 2], device=kernel_device)

    def function(x, w):
        """Nothing but the ops, which spares Inductor the C++ compiler."""
        weights, lse, _ = attend.function(x.t(), w)
        return indexing[0].function(index, weights), lse

    def results(function):
        leaves = [t.requires_grad_() for t in inputs(kernel_device, 4)]
        outputs = function(*leaves)
        return outputs, torch.autograd.grad(outputs, leaves, [out.detach().cos() for out in outputs])

    torch.testing.assert_close(results(torch.compile(function, fullgraph=True, dynamic=True)), results(function))


def test_the_default_baseline_leaves_out_the_statistics(attend):
    x, w = inputs("cpu")
    torch.testing.assert_close(attend.op.baseline(x, w, 0.5), plain_attend(x, w, 0.5), check_dtype=False)


def test_exported_with_the_public_schema_alone(attend, device):
    class Model(torch.nn.Module):
        def __init__(self, w):
            super().__init__()
            self.w = torch.nn.Parameter(w)

        def forward(self, x):
            return every_output(attend.function)(x, self.w)

    x, w = inputs(device)
    program = torch.export.export(Model(w), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    public = attend.op.binding.public
    for form in (program, program.run_decompositions()):
        assert {node.target for node in form.graph.nodes if "attend" in str(node.target)} == {public}
    assert str(public._schema).endswith("attend(Tensor x, Tensor? bias, Scalar scale) -> (Tensor, Tensor, Tensor)")
    file = io.BytesIO()
    torch.export.save(program, file)
    model, longer = torch.export.load(file).module(), inputs(device, 6)[0]
    losses = model(longer).sin().sum(), every_output(plain_attend)(longer, model.w).sin().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.w) for loss in losses))


@pytest.mark.parametrize("with_bias", [True, False])
def test_opcheck(attend, with_bias, device):
    x, w = inputs(device)
    arguments = x.t().contiguous().t().requires_grad_(), w.requires_grad_() if with_bias else None, 0.5
    assert set(torch.library.opcheck(attend.op.binding.public, arguments).values()) == {"SUCCESS"}


def test_autocast_casts_only_the_ops_own_dtype(attend, device):
    torch.compiler.reset()
    x, w = inputs(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found = [f(x, w) for f in (attend.function, torch.compile(attend.function, backend="aot_eager"))]
    torch.testing.assert_close(found, [attend.function(x.bfloat16(), w)] * 2, rtol=0, atol=0)


def test_vmap_joins_the_leading_axes_in_one_launch(attend, kernel_device):
    x, biases = (torch.randn(shape, device=kernel_device) for shape in ((2, 3, 4), (5, 4)))
    before = launch_counts.total()
    found = func.vmap(attend.function, (None, 0))(x, biases)
    assert launch_counts.total() == before + 1
    torch.testing.assert_close(found, func.vmap(plain_attend, (None, 0))(x, biases))


def test_vmap_does_not_take_the_batch_for_a_missing_axis(attend):
    with pytest.raises(opkit.OpkitError, match=r"x has the shape \(4,\)"):
        func.vmap(attend.function)(torch.ones(3, 4))


def test_vmap_over_no_examples(indexing, device):
    index = torch.tensor([0, 1, 1], device=device)
    assert func.vmap(indexing[0].function, (None, 0))(index, torch.ones(0, 2, 4, device=device)).shape == (0, 3, 4)


def test_results_lie_as_their_input_does(attend, device):
    x = torch.randn(2, 5, 3, 4, device=device).transpose(1, 2).requires_grad_()
    weights, lse, positives = attend.function(x)
    (gradient,) = torch.autograd.grad(lse.sum(), x)
    assert weights.stride() == gradient.stride() == x.stride()
    assert lse.is_contiguous() and not positives.requires_grad
    torch.testing.assert_close([weights, gradient], [x.softmax(-1)] * 2)


def test_empty_results_launch_nothing(attend, device):
    bias, before = torch.ones(4, device=device, requires_grad=True), launch_counts.total()
    attend.function(torch.ones(0, 4, device=device), bias)[1].sum().backward()
    assert bias.grad.tolist() == [0] * 4 and launch_counts.total() == before
