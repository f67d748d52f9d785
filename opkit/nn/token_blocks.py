"""Attention with a pair bias and then a transition, each with its residual."""

from torch import Tensor, nn

from opkit.nn.glue import gated_sum
from opkit.nn.layer_inputs import as_factor
from opkit.nn.linears import Linears
from opkit.nn.pair_bias_attention import Attending, AttentionPairBias, attention_update, biased_attention, has_own_keys
from opkit.nn.parts import Parts, as_layer, nested, within
from opkit.nn.precision import product_dtype
from opkit.nn.transitions import ConditionedTransition, conditioned_update, feed_forward


def token_block(
    x: Tensor,
    conditioning: Tensor | None,
    z: Tensor,
    mask: Tensor | None,
    parts: Parts,
    how: Attending,
    masks_transition: bool = False,
) -> Tensor:
    """The parts are those of an attention and a transition, which is a conditioned one if there is `conditioning`."""
    if conditioning is None:
        x = x + biased_attention(x, None, None, z, mask, within(parts, "attention"), how)
        return feed_forward(x, None, within(parts, "transition"), residual=True)
    linears = Linears(parts, product_dtype(x), keyed=has_own_keys(parts, how))
    update = attention_update(x, None, conditioning, z, mask, parts, linears, how, "attention.")
    x = gated_sum(x, linears.of("attention.output_gate", conditioning), update)
    update = conditioned_update(x, conditioning, parts, linears, "transition.")
    factor = as_factor(mask, update) if masks_transition and mask is not None else None
    out: Tensor = gated_sum(x, linears.of("transition.output_gate", conditioning), update, factor)
    return out


class DiffusionBlock(nn.Module):
    """Adds an `AttentionPairBias` and then a `ConditionedTransition` to a, as one autograd node.

    It has the keys of Protenix's `DiffusionTransformerBlock`.
    """

    def __init__(self, c_a: int, c_s: int, c_z: int, n_heads: int, *, cross_attention_mode: bool = False) -> None:
        super().__init__()
        self.attention_pair_bias = AttentionPairBias(
            n_heads=n_heads, c_a=c_a, c_s=c_s, c_z=c_z, cross_attention_mode=cross_attention_mode
        )
        self.conditioned_transition_block = ConditionedTransition(c_a, c_s)

    def forward(
        self,
        a: Tensor,
        s: Tensor,
        z: Tensor,
        n_queries: int | None = None,
        n_keys: int | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The new a. The arguments are those of `AttentionPairBias`."""
        attention, transition = self.attention_pair_bias, self.conditioned_transition_block
        how = attention.checked(a, s, z, n_queries, n_keys, mask)
        parts = {**nested("attention", attention.parts()), **nested("transition", transition.parts())}
        return as_layer(token_block, [a, s, z, mask], parts, how)
