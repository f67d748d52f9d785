"""Under each of torch's transforms, a row-wise op agrees with plain torch."""

import io

import pytest
import torch
from torch import func

import opkit
from opkit.backends.device import launch_counts
from opkit.core.discovery import open_folder
from tests.transforms import TRANSFORMS, backward_of_order, inputs


class Plain:
    """In elementary operations: torch's fused layer_norm is itself wrong under some nested transforms."""

    softmax, var, logsumexp = torch.softmax, torch.var, torch.logsumexp

    @staticmethod
    def layer_norm(x, shape, weight=None, bias=None):
        dims = tuple(range(-len(shape), 0))
        centred = x - x.mean(dims, keepdim=True)
        normed = centred / (centred.square().mean(dims, keepdim=True) + 1e-5).sqrt()
        return normed * (1 if weight is None else weight) + (0 if bias is None else bias)

    @staticmethod
    def add_bias_layer_norm(x, y, bias, weight=None, norm_bias=None):
        return x + y + bias, Plain.layer_norm(x + y + bias, bias.shape, weight, norm_bias)


def both_outputs_and_each_alone(m, x, w):
    r, normed = m.add_bias_layer_norm(x, x.sin(), w, w.cos(), w * w)
    return r * normed + m.add_bias_layer_norm(x, x, w)[0] + m.add_bias_layer_norm(x, x, w)[1]


# Each takes opkit or Plain. Several transforms batch w, and with it the weights.
SUBJECTS = {
    "add_bias_layer_norm": both_outputs_and_each_alone,
    "layer_norm": lambda m, x, w: m.layer_norm(x, x.shape[-1:], w, w.sin()),
    "layer_norm_without_weights": lambda m, x, w: m.layer_norm(x * w, x.shape) + m.layer_norm(x, w.shape, None, w),
    "softmax": lambda m, x, w: m.softmax(x * w, 0) + m.softmax(x + w, -1),
    "var": lambda m, x, w: m.var(x * w, 0) * m.var(x + w, 1, keepdim=True) + m.var((x * w).t()),
}


def pair(function):
    return [lambda x, w, m=m: function(m, x, w) for m in (opkit, Plain)]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("subject", SUBJECTS)
def test_transform(subject, transform, device):
    ours, plain = (TRANSFORMS[transform](function, *inputs(device)) for function in pair(SUBJECTS[subject]))
    torch.testing.assert_close(ours, plain)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_with_integers_in_and_out(transform, scored, device):
    target = torch.tensor([2, 0, 1, 2], device=device)

    def ours(x, w):
        best, loss = scored.function(x * w, None, target, w, 0)
        return loss * (best + 1)

    def plain(x, w):
        entropy = (x * w).exp().sum(0).log() - (x * w).gather(0, target[None])[0]
        return entropy * w / len(x) * ((x * w).argmax(0) + 1)

    torch.testing.assert_close(*(TRANSFORMS[transform](function, *inputs(device)) for function in (ours, plain)))


def everything(m, x, w):
    cube = x.unsqueeze(1) * x.unsqueeze(2) + w
    reduced = m.var(cube, (0, 2), keepdim=True) + m.logsumexp(cube.permute(2, 0, 1), (0, 1, 2))
    normed = m.layer_norm(cube, cube.shape[1:], w * w[:, None]) * m.add_bias_layer_norm(cube, cube, w)[1]
    return m.softmax(normed, 1) * reduced + m.layer_norm(x, x.shape[-1:], w).unsqueeze(1)


def test_compiled_with_dynamic_shapes(kernel_device):
    torch.compiler.reset()
    ours, plain = pair(everything)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(3, 4), (5, 9)]):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = backward_of_order(1)(compiled, *inputs(kernel_device, *shape))
        torch.testing.assert_close(found, backward_of_order(1)(plain, *inputs(kernel_device, *shape)))


@pytest.mark.slow
def test_inductor(kernel_device):
    def function(x, w):
        """Nothing but the ops, which spares Inductor the C++ compiler."""
        r, normed = opkit.add_bias_layer_norm(x.t(), x.t().detach(), w)
        return opkit.softmax(r, 0), opkit.var(normed, 0, keepdim=True)

    def results(function):
        leaves = [t.requires_grad_() for t in inputs(kernel_device, 4)]
        outputs = function(*leaves)
        return outputs, torch.autograd.grad(outputs, leaves, [out.detach().cos() for out in outputs])

    torch.compiler.reset()
    torch.testing.assert_close(results(torch.compile(function, fullgraph=True, dynamic=True)), results(function))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_with_the_public_schemas_alone(strict, kernel_device):
    class Model(torch.nn.Module):
        def __init__(self, w):
            super().__init__()
            self.w = torch.nn.Parameter(w)

        def forward(self, x):
            return everything(opkit, x, self.w)

    x, w = inputs(kernel_device)
    program = torch.export.export(Model(w), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    for form in (program, program.run_decompositions()):
        assert {str(node.target._schema) for node in form.graph.nodes if "opkit" in str(node.target)} == {
            "opkit::add_bias_layer_norm(Tensor x, Tensor y, Tensor bias, Tensor? weight, Tensor? norm_bias, "
            "Scalar eps, int dim) -> (Tensor, Tensor)",
            "opkit::layer_norm(Tensor input, Tensor? weight, Tensor? bias, Scalar eps, int dim) -> Tensor",
            "opkit::logsumexp(Tensor input, int dim) -> Tensor",
            "opkit::softmax(Tensor input, int dim) -> Tensor",
            "opkit::var(Tensor input, Scalar correction, int dim) -> Tensor",
        }
    file = io.BytesIO()
    torch.export.save(program, file)
    model, longer = torch.export.load(file).module(), inputs(kernel_device, 6)[0]
    losses = model(longer).sin().sum(), everything(Plain, longer, model.w).sin().sum()
    torch.testing.assert_close(*(torch.autograd.grad(loss, model.w) for loss in losses))


@pytest.mark.parametrize("name", ["add_bias_layer_norm", "sum"])
def test_opcheck(name, kernel_device):
    x, w = inputs(kernel_device)
    x, w = x.t().contiguous().t().requires_grad_(), w.requires_grad_()
    arguments = {
        "add_bias_layer_norm": (x, x.detach().cos(), w, None, w, 1e-5, -1),
        "sum": (x, 0),
    }
    assert set(torch.library.opcheck(open_folder(name).op.binding.public, arguments[name]).values()) == {"SUCCESS"}


def test_vmap_makes_one_launch_unless_the_weights_are_batched(kernel_device):
    x, weights = torch.randn(3, 5, 4, device=kernel_device), torch.randn(5, 4, device=kernel_device)
    for weight, dim, launches in ((weights[0], None, 1), (weights, 0, 5)):
        before = launch_counts.total()
        func.vmap(lambda x, w: opkit.layer_norm(x, 4, w), (1, dim))(x, weight)
        assert launch_counts.total() == before + launches


def test_vmap_over_no_weights(device):
    x, weights = torch.ones(3, 4, device=device), torch.ones(0, 4, device=device)
    assert func.vmap(lambda w: opkit.layer_norm(x, 4, w))(weights).shape == (0, 3, 4)


def test_vmap_does_not_take_the_batch_for_a_missing_axis():
    with pytest.raises(opkit.OpkitError, match=r"dim=1 .* \(4,\)"):
        func.vmap(lambda x: opkit.softmax(x, 1))(torch.ones(3, 4))
