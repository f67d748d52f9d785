"""Fused functions where no kernel runs."""

import torch

import opkit


def test_a_fused_function_keeps_the_globals_that_it_was_traced_with():
    names, x = {"gain": 2.0}, torch.ones(1, requires_grad=True)
    fused = opkit.fuse(eval("lambda x: gain * x", names))
    fused(x)
    names["gain"] = 5.0
    assert fused(x).item() == torch.autograd.grad(fused(x), x)[0].item() == 2.0


def test_two_fused_functions_compile():
    x = torch.arange(3.0)
    for function in (lambda x: x.sin(), lambda x: x.cos()):
        torch.testing.assert_close(torch.compile(opkit.fuse(function), fullgraph=True, backend="eager")(x), function(x))


def test_a_fused_softmax_of_empty_rows():
    x = torch.ones(2, 0, requires_grad=True)
    y = opkit.fuse(lambda x: x.softmax(-1))(x)
    assert y.shape == torch.autograd.grad(y.sum(), x)[0].shape == x.shape
