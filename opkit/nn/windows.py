"""Attention in which each block of queries sees only the keys around it, as atoms do."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opkit.errors import InputError

_BEYOND = -1e9  # the logit of a key beyond either end


class Windows:
    """Arranges tensors `[*, atoms, C]` by blocks. The keys' windows are overlapping views."""

    def __init__(self, atoms: int, queries: int, keys: int) -> None:
        if not atoms:
            raise InputError("attention in windows needs at least one atom")
        self._atoms, self._block, self._seen = atoms, queries, keys
        self._margin, self._spare = (keys - queries) // 2, -atoms % queries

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
