"""Attention in which each block of queries sees only the keys around it, as atoms do."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BEYOND = -1e9  # the logit of a key beyond either end
MERGED = {False: 1, True: 1}


class Windows:
    """Arranges tensors `[*, atoms, C]` by blocks. The keys' windows are overlapping views."""

    def __init__(self, atoms: int, queries: int, keys: int) -> None:
        self._atoms, self._step, self._merged = atoms, queries, MERGED[torch.is_grad_enabled()]
        self._margin, self._block = (keys - queries) // 2, queries * self._merged
        self._seen, self._spare = self._block + 2 * self._margin, -atoms % self._block

    def queries(self, q: Tensor) -> Tensor:
        return torch.unflatten(F.pad(q, (0, 0, 0, self._spare)) if self._spare else q, -2, (-1, self._block))

    def joined(self, blocks: Tensor) -> Tensor:
        """The reverse of `queries`."""
        return blocks.flatten(-3, -2)[..., : self._atoms, :] if self._spare else blocks.flatten(-3, -2)

    def padded_keys(self, keys: Tensor) -> Tensor:
        return F.pad(keys, (0, 0, self._margin, self._margin + self._spare))

    def keys(self, padded: Tensor) -> Tensor:
        return padded.unfold(-2, self._seen, self._block).mT

    def key_bias(self, of_atoms: Tensor | None, like: Tensor) -> Tensor:
        """`[*, blocks, keys]` from `[*, atoms]`."""
        if of_atoms is None:
            of_atoms = like.new_zeros(self._atoms, dtype=torch.promote_types(like.dtype, torch.float32))
        padded = F.pad(of_atoms, (self._margin, self._margin + self._spare), value=_BEYOND)
        return padded.unfold(-1, self._seen, self._block)

    def pair_bias(self, bias: Tensor) -> Tensor:
        """From `[*, blocks, H, queries, keys]`, that of the merged blocks. It hides the keys that they have gained."""
        if self._merged == 1:
            return bias
        if missing := -bias.shape[-4] % self._merged:
            bias = F.pad(bias, (0, 0, 0, 0, 0, 0, 0, missing))
        # Rows that are one step too long, read at the right length, each start one step later.
        rows = bias.unflatten(-4, (-1, self._merged)).movedim(-4, -2)
        rows = F.pad(rows, (0, self._block), value=-torch.inf).flatten(-2)[..., : self._merged * self._seen]
        return torch.unflatten(rows, -1, (self._merged, self._seen)).transpose(-2, -3).flatten(-3, -2)
