# Written by `python -m scripts.write_stub`.
# isort: skip_file
# ruff: noqa: E501
# fmt: off
from opkit.errors import OpkitError as OpkitError
from opkit.ops.abs.mod import abs as abs
from opkit.ops.adamw_step.mod import adamw_step as adamw_step
from opkit.ops.add.mod import add as add
from opkit.ops.add_bias.mod import add_bias as add_bias
from opkit.ops.add_bias_layer_norm.mod import add_bias_layer_norm as add_bias_layer_norm
from opkit.ops.amax.mod import amax as amax
from opkit.ops.amin.mod import amin as amin
from opkit.ops.attention_core.mod import attention_core as attention_core
from opkit.ops.attention_inputs.mod import attention_inputs as attention_inputs
from opkit.backends.selection import backend as backend
from opkit.ops.bce_with_logits.mod import bce_with_logits as bce_with_logits
from opkit.ops.bias_gelu.mod import bias_gelu as bias_gelu
from opkit.ops.clamp.mod import clamp as clamp
from opkit import compat as compat
from opkit.ops.cos.mod import cos as cos
from opkit.ops.cross_entropy.mod import cross_entropy as cross_entropy
from opkit.backends.debugging import debug as debug
from opkit.ops.div.mod import div as div
from opkit.ops.dropout_add.mod import dropout_add as dropout_add
from opkit.ops.exp.mod import exp as exp
from opkit.ops.filter_messages.mod import filter_messages as filter_messages
from opkit.core.fuse import fuse as fuse
from opkit.ops.gated_linear.mod import gated_linear as gated_linear
from opkit.ops.gather_messages.mod import gather_messages as gather_messages
from opkit.ops.gelu.mod import gelu as gelu
from opkit.ops.huber_error.mod import huber_error as huber_error
from opkit.ops.layer_norm.mod import layer_norm as layer_norm
from opkit.ops.leaky_relu.mod import leaky_relu as leaky_relu
from opkit.core.discovery import load as load
from opkit.ops.log.mod import log as log
from opkit.ops.log_softmax.mod import log_softmax as log_softmax
from opkit.ops.logsumexp.mod import logsumexp as logsumexp
from opkit.ops.maximum.mod import maximum as maximum
from opkit.ops.mean.mod import mean as mean
from opkit.ops.minimum.mod import minimum as minimum
from opkit.ops.mul.mod import mul as mul
from opkit.ops.multiply_ends.mod import multiply_ends as multiply_ends
from opkit.ops.nan_to_num.mod import nan_to_num as nan_to_num
from opkit.ops.neg.mod import neg as neg
from opkit.ops.neighbor_list.mod import neighbor_list as neighbor_list
from opkit.ops.neighbor_pairs.mod import neighbor_pairs as neighbor_pairs
from opkit import nn as nn
from opkit.ops.norm_linear.mod import norm_linear as norm_linear
from opkit import optim as optim
from opkit.ops.pair_gradients.mod import pair_gradients as pair_gradients
from opkit.ops.pass_messages.mod import pass_messages as pass_messages
from opkit.ops.pow.mod import pow as pow
from opkit.ops.prelu.mod import prelu as prelu
from opkit.ops.quantize.mod import quantize as quantize
from opkit.ops.reciprocal.mod import reciprocal as reciprocal
from opkit.core.discovery import register_all as register_all
from opkit.ops.relu.mod import relu as relu
from opkit.ops.rms_norm.mod import rms_norm as rms_norm
from opkit.ops.rope.mod import rope as rope
from opkit.ops.rounded_div.mod import rounded_div as rounded_div
from opkit.ops.sigmoid.mod import sigmoid as sigmoid
from opkit.ops.sigmoid_gate.mod import sigmoid_gate as sigmoid_gate
from opkit.ops.silu.mod import silu as silu
from opkit.ops.sin.mod import sin as sin
from opkit.ops.softmax.mod import softmax as softmax
from opkit.ops.split_bf16x3.mod import split_bf16x3 as split_bf16x3
from opkit.ops.sqrt.mod import sqrt as sqrt
from opkit.ops.square.mod import square as square
from opkit.ops.sub.mod import sub as sub
from opkit.ops.sum.mod import sum as sum
from opkit.ops.swiglu.mod import swiglu as swiglu
from opkit.ops.tanh.mod import tanh as tanh
from opkit import testing as testing
from opkit.ops.transition.mod import transition as transition
from opkit.ops.triangle_attention.mod import triangle_attention as triangle_attention
from opkit.ops.triangle_multiplication.mod import triangle_multiplication as triangle_multiplication
from opkit.ops.triangle_multiplicative_update.mod import triangle_multiplicative_update as triangle_multiplicative_update
from opkit.ops.var.mod import var as var

__version__: str
RESERVED_NAMES: frozenset[str]
_EXPORTS: dict[str, str]

def _op_names() -> list[str]: ...
