"""Runs a formula's graphs through the generated Python, which needs no kernel."""

import torch

from opkit.core.graph import nodes, python
from opkit.core.graph.derivatives import gradients
from opkit.core.graph.formulas import compiled
from opkit.core.graph.tracing import Graph, trace


def evaluated(results, **given):
    parameters = {name: "Tensor" if torch.is_tensor(value) else "float" for name, value in given.items()}
    text = python.function("formula", parameters, [({}, Graph(tuple(results)))], row=next(iter(given)))
    found = compiled(text, "formula", "test")(*given.values())
    return list(found) if len(results) > 1 else [found]


def generated(formula, x, y, number, seed):
    """The value of formula(x, y, number) in the shape of x, and its gradients."""
    inputs = [nodes.tensor("x"), nodes.tensor("y")]
    graph = trace(formula, [*inputs, nodes.scalar("number")], along_rows=True)
    slopes = gradients(graph.results, [nodes.tensor("seed")], inputs, [True])
    return [t.expand_as(x) for t in evaluated([*graph.results, *slopes], x=x, y=y, number=number, seed=seed)]


def gradients_in_torch(value, inputs, seed, **options):
    if not value.requires_grad:
        return [torch.zeros_like(t) for t in inputs]
    return list(torch.autograd.grad(value, inputs, seed, materialize_grads=True, **options))


def with_gradients(function, x, y, number, seed):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    value = function(x, y, number).expand_as(x)
    return [value.detach(), *gradients_in_torch(value, [x, y], seed)]
