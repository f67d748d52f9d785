"""Every op is traced with symbolic sizes, and its graph is run at other sizes. make_fx checks no guard."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import opkit
from opkit.core.discovery import builtin_names

# The sizes differ within a set, so that no two axes share a symbol. Each changes, and so does their order.
TRACED = {"A": 10, "B": 4, "C": 5, "D": 6, "E": 7, "F": 8}
RUN = {"A": 70, "B": 9, "C": 11, "D": 3, "E": 4, "F": 5}


def pairs(positions, box=None, room=-1):
    neighbors, deltas, distances, count = opkit.neighbor_pairs(positions, 0.6, room, box)
    return deltas.where(neighbors[0, :, None] >= 0, 0), distances.where(neighbors[0] >= 0, 0), neighbors, count


def neighbors_of(messages, states):
    slots = torch.arange(messages.shape[0])
    return torch.stack([slots, slots * slots + 1]).remainder(states.shape[0]).int()


def pair_gradients(positions, cell, *gradients):
    listed = neighbors_of(gradients[0], positions)
    return opkit.pair_gradients(listed, listed[:1].T.expand(-1, 3) % 2, positions, cell, *gradients)


def multiplicative_update(x, mask, norm_in, p_in, g_in, norm_out, p_out, g_out):
    weights = {"p_in_weight": p_in.flatten(0, 1), "g_in_weight": g_in.flatten(0, 1), "norm_in_weight": norm_in}
    weights |= {"norm_out_weight": norm_out, "p_out_weight": p_out, "g_out_weight": g_out}
    return opkit.triangle_multiplicative_update(x, mask=mask, **weights)


def multiplication(x, weight):
    weights = {f"{name}_weight": weight for name in ("p_in", "g_in", "b_p", "b_g", "p_out", "g_out")}
    return opkit.triangle_multiplication(x, **weights, residual=True, dropout=0.5)


def cross_entropy(x):
    return opkit.cross_entropy(x, torch.arange(x.shape[0]) % x.shape[1], label_smoothing=1 / x.shape[0])


def adamw_step(x):
    state = [x.detach().clone() for _ in range(4)]
    opkit.adamw_step(*state, x.shape[0], lr=1 / x.shape[1])
    return x * state[0]


def plain(names, shapes, *args):
    return {name: (shapes, lambda *tensors, name=name: getattr(opkit, name)(*tensors, *args)) for name in names.split()}


# Each case has its tensors' axes and a call. Its name starts with the op's. Numbers come from sizes where they can.
CASES = {
    **plain("abs cos exp gelu log neg reciprocal relu sigmoid silu sin sqrt square tanh", "BC"),
    **plain("bce_with_logits bias_gelu div maximum minimum mul prelu sigmoid_gate swiglu", "BC C"),
    **plain("softmax log_softmax", "BCD", 1),
    **plain("amax amin logsumexp mean sum", "BCD", (0, 2)),
    **plain("rounded_div", "BC C", "floor"),
    **plain("add_bias", "BC BC C"),
    **plain("add_bias_layer_norm", "BC BC C C C"),
    **plain("triangle_attention", "BCDEF BCDEF BCDEF B1DEE"),
    "add": ("BC C", lambda x, y: opkit.add(x, y, alpha=x.shape[0])),
    "sub": ("BC C", lambda x, y: opkit.sub(x, y, alpha=1 / x.shape[0])),
    "split_bf16x3": ("BC C", lambda x, bias: opkit.split_bf16x3(x.float(), bias.float()).double()),
    "mul by a size": ("BC", lambda x: opkit.mul(x, x.shape[0])),
    "div by a root": ("BC", lambda x: opkit.div(x, x.shape[1] ** 0.5)),
    "clamp": ("BC", lambda x: opkit.clamp(x, 2 / x.shape[0], 5 / x.shape[1])),
    "huber_error": ("BC C", lambda x, y: opkit.huber_error(x, y, 1 / x.shape[0])),
    "leaky_relu": ("BC", lambda x: opkit.leaky_relu(x - 0.5, 1 / x.shape[0])),
    "nan_to_num": ("BC", lambda x: opkit.nan_to_num(x.where(x < 0.5, torch.nan), x.shape[0])),
    "pow": ("BC", lambda x: opkit.pow(x, x.shape[0])),
    "pow from 0": ("BC", lambda x: opkit.pow(x, x.shape[0] - TRACED["B"])),
    "pow from 2": ("BC", lambda x: opkit.pow(x, x.shape[0] / 2)),
    "mean of all": ("BCD", opkit.mean),
    "var": ("BCD", lambda x: opkit.var(x, (1, 2), correction=x.shape[0], keepdim=True)),
    "layer_norm": ("BCD D D", lambda x, *affine: opkit.layer_norm(x, x.shape[-1], *affine, eps=1 / x.shape[0])),
    "layer_norm over two": ("BCD CD CD", lambda x, *affine: opkit.layer_norm(x, x.shape[1:], *affine)),
    "rms_norm": ("BCD CD", lambda x, weight: opkit.rms_norm(x, x.shape[1:], weight)),
    "attention_core": ("BCDF BCEF BCEF B11E 1CDE", lambda *t: opkit.attention_core(*t, scale=t[0].shape[-1] ** -0.5)),
    "triangle_multiplicative_update": ("BCCD BCC D 2ED 2ED E DE DD", multiplicative_update),
    "triangle_multiplication": ("BCCD DD", multiplication),
    "cross_entropy": ("BC", cross_entropy),
    "rope": ("BCD C1", lambda x, angles: opkit.rope(x, angles.detach().cos(), angles.detach().sin())),
    "dropout_add": ("BC C", lambda x, y: opkit.dropout_add(x, y, 1 / x.shape[0])),
    "quantize": ("BC", lambda x: x * torch.mul(*opkit.quantize(x, torch.int8))),
    "adamw_step": ("BC", adamw_step),
    "transition": ("BCD D D ED DE ED E D", lambda *tensors: opkit.transition(*tensors, residual=True)),
    "norm_linear": ("BCD D D ED E", opkit.norm_linear),
    "attention_inputs": ("BCD D D ED FD", lambda x, *t: opkit.attention_inputs(x, *t[:2], [t[2]] * 4 + [t[3]])[4]),
    "gated_linear": ("BCD BCD ED E BCE", lambda *tensors: opkit.gated_linear(*tensors, dropout=0.5, shared_dim=0)),
    "gather_messages": (
        "AB CB",
        lambda messages, states: opkit.gather_messages(neighbors_of(messages, states), states),
    ),
    "pass_messages": ("AB CB", lambda *tensors: opkit.pass_messages(neighbors_of(*tensors), *tensors)),
    "filter_messages": ("AB CB", lambda *t: opkit.filter_messages(neighbors_of(*t), *t, directed=False)),
    "multiply_ends": ("AB CB CB", lambda x, *rows: opkit.multiply_ends(neighbors_of(x, rows[0]), *rows, directed=True)),
    "pair_gradients": ("C3 33 A3 A", pair_gradients),
    "neighbor_list": ("A3 33", lambda x, cell: opkit.neighbor_list(x, 0.3, 0.2 * cell + torch.eye(3))[2:4]),
    "neighbor_pairs": ("A3", pairs),
    "neighbor_pairs with room": ("A3", lambda x: pairs(x, room=6 * x.shape[0])),
    "neighbor_pairs in a box": ("A3 3", lambda x, sides: pairs(2 * x, (sides + 1.2).diag(), 2000)),
}


def drawn(axes, sizes):
    shapes = [[sizes.get(axis) or int(axis) for axis in tensor] for tensor in axes.split()]
    return [(0.1 + 0.9 * torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]


def loss(results):
    return sum(result.sin().sum() for result in (results if isinstance(results, tuple) else [results]))


def gradients(value, tensors, create_graph=False):
    return torch.autograd.grad(value, tensors, create_graph=create_graph, materialize_grads=True)


def value_and_gradients(call, *tensors):
    results = call(*tensors)
    return results, gradients(loss(results), tensors)


def second_gradients(call, *tensors):
    first = gradients(loss(call(*tensors)), tensors, create_graph=True)
    return first, gradients(loss(first), tensors)


def by_torch_func(call, *tensors):
    """This traces the forward formula, where the others record the operator."""
    return torch.func.grad_and_value(lambda tensors: loss(call(*tensors)))(tensors)


@pytest.mark.slow
@pytest.mark.parametrize("way", [value_and_gradients, second_gradients, by_torch_func])
@pytest.mark.parametrize("case", CASES)
def test_a_graph_is_right_at_other_sizes(case, way):
    if (case, way) == ("neighbor_list", by_torch_func):
        pytest.skip("its formula's search reads values")
    axes, call = CASES[case]
    graph = make_fx(lambda tensors: way(call, *tensors), tracing_mode="symbolic")(drawn(axes, TRACED))
    tensors = drawn(axes, RUN)
    with torch.random.fork_rng(), torch.no_grad():  # from torch 2.14 the graph has an alias in place of each detach
        found = graph(tensors)
    torch.testing.assert_close(found, way(call, *tensors))


def test_every_op_has_a_case():
    assert {case.split()[0] for case in CASES} == set(builtin_names())
