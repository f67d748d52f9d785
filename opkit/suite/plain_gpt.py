"""`opkit.nn.GPTBlock` in plain torch, to compare it with."""

import torch.nn.functional as F
from torch import Tensor, nn


class PlainGPTBlock(nn.Module):
    """It has the same constructor and keys, and gets the same weights from the same seed."""

    def __init__(self, n_embd: int, n_head: int, attn_pdrop: float, resid_pdrop: float, max_seqlen: int) -> None:
        super().__init__()
        self.n_head, self.attn_pdrop = n_head, attn_pdrop
        self.ln_1 = nn.LayerNorm(n_embd)
        self.attn = nn.ModuleDict({"c_attn": nn.Linear(n_embd, 3 * n_embd), "c_proj": nn.Linear(n_embd, n_embd)})
        self.ln_2 = nn.LayerNorm(n_embd)
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(n_embd, 4 * n_embd), "c_proj": nn.Linear(4 * n_embd, n_embd)})
        self.drop = nn.Dropout(resid_pdrop)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.attn["c_attn"](self.ln_1(x))
        q, k, v = (part.unflatten(2, (self.n_head, -1)).transpose(1, 2) for part in qkv.chunk(3, 2))
        dropout = self.attn_pdrop if self.training else 0.0
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.drop(self.attn["c_proj"](heads.transpose(1, 2).flatten(2)))
        hidden = F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        out: Tensor = x + self.drop(self.mlp["c_proj"](hidden))
        return out
