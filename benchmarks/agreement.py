"""One step of a stack, and how far two such steps lie apart."""

import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.stacks import Inputs, Options, Stack


@dataclass(frozen=True)
class Mode:
    training: bool  # forward and backward, with the host's dropout and checkpoints
    options: Options


MODES = {
    "training": Mode(True, Options()),
    "inference": Mode(False, Options()),
    "in-place": Mode(False, Options(in_place=True)),
    "chunked": Mode(False, Options(in_place=True, chunk_size=4)),
}


@dataclass(frozen=True)
class Step:
    outputs: list[Tensor]
    gradients: list[Tensor]  # of the inputs and parameters that have one


def step(stack: Stack, model: nn.Module, inputs: Inputs, mode: Mode, bf16: bool = False) -> Step:
    """Compare two steps only `without_dropout`."""
    tokens, device = len(inputs["mask"]), inputs["mask"].device.type
    leaves = {name: inputs[name].clone().requires_grad_(mode.training) for name in stack.shapes(tokens)}
    if model.training != mode.training:
        model.train(mode.training)
    parameters = list(model.parameters()) if mode.training else []
    with torch.set_grad_enabled(mode.training), torch.autocast(device, torch.bfloat16, enabled=bf16):
        outputs = [_without_padding(out, tokens) for out in stack.call(model, inputs | leaves, mode.options)]
    if mode.training:
        torch.autograd.backward(outputs, [_upstream(out) for out in outputs])
    gradients = [leaf.grad for leaf in (*leaves.values(), *parameters) if leaf.grad is not None]
    for parameter in parameters:
        parameter.grad = None
    return Step([out.detach() for out in outputs], gradients)


def without_dropout(*models: nn.Module) -> ExitStack:
    """A patched block draws other masks than its host. The hosts keep their rates in many places."""
    restore = ExitStack()
    for module in nn.ModuleList(models).modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and (name == "p" or "drop" in name):
                restore.enter_context(mock.patch.object(module, name, 0.0))
    return restore


def _without_padding(out: Tensor, tokens: int) -> Tensor:
    """In a row with every key masked, what attention gives depends on the kernel."""
    return out[..., :-1, :-1, :] if out.shape[-3:-1] == (tokens, tokens) else out[..., :-1, :]


def _upstream(out: Tensor) -> Tensor:
    generator = torch.Generator(out.device).manual_seed(1)
    return torch.randn(out.shape, generator=generator, device=out.device, dtype=torch.bfloat16).to(out.dtype)


def worst_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative L2 error of any tensor, or NaN if one has a NaN.

    Some gradients are zero but for rounding, such as that of a bias under a softmax. So no tensor counts as smaller
    than a tenth of the median one.
    """
    sizes = [tensor.float().norm().item() for tensor in expected]
    least = statistics.median(sizes) / 10
    errors = [
        (a.float() - b.float()).norm() / max(size, least) for a, b, size in zip(found, expected, sizes, strict=True)
    ]
    return torch.stack(errors).max().item()
