"""Attention with a pair bias and then a transition, each with its residual."""

from torch import Tensor, nn

from opkit.nn.pair_bias_attention import Attending, AttentionPairBias, biased_attention
from opkit.nn.parts import Parts, as_layer, nested, within
from opkit.nn.transitions import ConditionedTransition, conditioned_feed_forward, feed_forward


def token_block(
    x: Tensor, conditioning: Tensor | None, z: Tensor, mask: Tensor | None, parts: Parts, how: Attending
) -> Tensor:
    """The parts are those of an attention and a transition, which is a conditioned one if there is `conditioning`."""
    x = biased_attention(x, None, conditioning, z, mask, within(parts, "attention"), how, residual=True)
    if conditioning is None:
        return feed_forward(x, None, within(parts, "transition"), residual=True)
    return conditioned_feed_forward(x, conditioning, within(parts, "transition"), residual=True)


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
