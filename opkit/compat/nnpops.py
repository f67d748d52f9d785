"""NNPOps' `getNeighborPairs` and `passMessages`, whose conventions are opkit's own."""

from opkit import neighbor_pairs as getNeighborPairs
from opkit import pass_messages as passMessages

__all__ = ["getNeighborPairs", "passMessages"]
