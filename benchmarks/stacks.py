"""The hosts' stacks at their released widths: how each is built, what it is given, and how it is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy.stats import truncnorm
from torch import Tensor, nn

from benchmarks.hosts import load

SINGLE, PAIR, ATOMS_OF_A_TOKEN = 384, 128, 8
Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Options:
    """What a call asks of the host. Each takes those that it has."""

    in_place: bool = False
    chunk_size: int | None = None
    kernels: bool = False  # cuEquivariance's


@dataclass(frozen=True)
class Stack:
    construct: Callable[[int], nn.Module]  # from the number of blocks
    shapes: Callable[[int], dict[str, Sequence[int]]]  # of the inputs that get gradients, from the number of tokens
    call: Callable[[Any, Inputs, Options], list[Tensor]]
    sampled: Sequence[str] = ()  # the inputs that also have a first axis of diffusion samples

    def build(self, blocks: int, device: str = "cpu") -> nn.Module:
        return with_random_weights(partial(self.construct, blocks), device)

    def inputs(self, tokens: int, sequences: int, device: str = "cpu", samples: int = 2) -> Inputs:
        """The last token is padding."""
        with torch.device(device):
            mask = (torch.arange(tokens) < tokens - 1).float()
            shapes = {name: (*[samples] * (name in self.sampled), *rest) for name, rest in self.shapes(tokens).items()}
            fixed = {"mask": mask, "pair_mask": mask[:, None] * mask, "msa": torch.randint(20, (sequences, tokens))}
            return {name: torch.randn(shape) for name, shape in shapes.items()} | fixed

    def in_bf16(self, inputs: Inputs) -> Inputs:
        """As a model under autocast hands them over. Diffusion gets its inputs in fp32."""
        narrow = () if self.sampled else self.shapes(len(inputs["mask"]))
        return inputs | {name: inputs[name].bfloat16() for name in narrow}


def with_random_weights(construct: Callable[[], nn.Module], device: str) -> nn.Module:
    """Random throughout, since the hosts' zeros would hide every layer."""
    with mock.patch.object(truncnorm, "rvs", lambda size, **_: np.zeros(size, np.float32)):  # which takes seconds
        model = construct().to(device)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.7 / parameter.shape[-1] ** 0.5)
            elif parameter.requires_grad:  # the others are tables, such as the edges of bins
                parameter.normal_(mean=float(name.endswith("weight")), std=0.1)
    return model


def _single_and_pair(
    tokens: int, batch: Sequence[int] = (1,), single: int = SINGLE, pair: int = PAIR
) -> dict[str, Sequence[int]]:
    return {"s": (*batch, tokens, single), "z": (*batch, tokens, tokens, pair)}


def _protenix_pairformer(blocks: int, **widths: object) -> Any:
    return load("protenix.model.modules.pairformer").PairformerStack(n_blocks=blocks, blocks_per_ckpt=1, **widths)


def _protenix_keywords(options: Options) -> dict[str, object]:
    """Protenix never masks pairs, and its other layers could not keep padding apart."""
    kernel = "cuequivariance" if options.kernels else "torch"
    switches = {"triangle_attention": kernel, "triangle_multiplicative": kernel}
    return {"pair_mask": None, "inplace_safe": options.in_place, "chunk_size": options.chunk_size, **switches}


def _call_protenix_pairformer(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    return list(model(x["s"], x["z"], **_protenix_keywords(options)))


def _protenix_msa(blocks: int) -> Any:
    """It takes the first 2,048 sequences, so that it draws no random numbers."""
    depth = {"train": 2048, "test": 2048}
    sampling = {"enable": True, "strategy": "topk", "sample_cutoff": depth, "min_size": depth}
    return load("protenix.model.modules.pairformer").MSAModule(n_blocks=blocks, msa_configs=sampling)


def _call_protenix_msa(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    deleted = (x["msa"] < 2).float()
    features = {"msa": x["msa"], "has_deletion": deleted, "deletion_value": deleted / 2}
    return [model(features, x["z"], x["s"], **_protenix_keywords(options))]


def _protenix_diffusion(blocks: int) -> Any:
    module = load("protenix.model.modules.transformer")
    return module.DiffusionTransformer(c_a=768, c_s=SINGLE, c_z=PAIR, n_blocks=blocks, n_heads=16, blocks_per_ckpt=1)


def _diffusion_shapes(tokens: int, pair: int = PAIR) -> dict[str, Sequence[int]]:
    return {"a": (tokens, 768), "s": (tokens, SINGLE), "z": (1, tokens, tokens, pair)}


def _call_protenix_diffusion(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    """In place, as in Protenix's inference, z counts as normalized already and has its channels first."""
    z = x["z"].view(1, PAIR, *x["z"].shape[1:3]) if options.in_place else x["z"]
    switches = {"inplace_safe": options.in_place, "enable_efficient_fusion": options.in_place}
    return [model(x["a"], x["s"], z, chunk_size=options.chunk_size, **switches)]


def _protenix_atoms(blocks: int) -> Any:
    return load("protenix.model.modules.transformer").AtomTransformer(n_blocks=blocks, blocks_per_ckpt=1)


def _atom_shapes(tokens: int) -> dict[str, Sequence[int]]:
    atoms = ATOMS_OF_A_TOKEN * tokens
    return {"q": (atoms, 128), "c": (1, atoms, 128), "p": (1, -(-atoms // 32), 32, 128, 16)}


def _call_protenix_atoms(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    return [model(x["q"], x["c"], x["p"], inplace_safe=options.in_place, chunk_size=options.chunk_size)]


def _boltz_pairformer(blocks: int) -> Any:
    module = load("boltz.model.layers.pairformer")
    return module.PairformerModule(SINGLE, PAIR, blocks, activation_checkpointing=True, v2=True)


def _call_boltz_pairformer(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    return list(model(x["s"], x["z"], x["mask"][None], x["pair_mask"][None], use_kernels=options.kernels))


def _boltz_msa(blocks: int) -> Any:
    module = load("boltz.model.modules.trunkv2")
    return module.MSAModule(64, PAIR, SINGLE, blocks, msa_dropout=0.15, z_dropout=0.25, activation_checkpointing=True)


def _call_boltz_msa(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    msa, mask = x["msa"][None], x["mask"][None]
    features = dict.fromkeys(("has_deletion", "deletion_value", "msa_paired"), (msa < 2).float())
    features |= {"msa": msa, "msa_mask": mask.expand_as(msa), "token_pad_mask": mask}
    return [model(x["z"], x["s"], features, use_kernels=options.kernels)]


def _boltz_diffusion(blocks: int) -> Any:
    module = load("boltz.model.modules.transformersv2")
    return module.DiffusionTransformer(blocks, 16, 768, SINGLE, activation_checkpointing=True)


def _call_boltz_diffusion(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    """Boltz projects the biases of all blocks beforehand."""
    samples, bias = len(x["a"]), x["z"].repeat(1, 1, 1, len(model.layers))
    return [model(x["a"], x["s"], bias, x["mask"].expand(samples, -1), multiplicity=samples)]


def _boltz_atoms(blocks: int) -> Any:
    stack = load("boltz.model.modules.transformersv2").AtomTransformer
    return stack(32, 128, depth=blocks, heads=4, dim=128, activation_checkpointing=True)


def _boltz_atom_shapes(tokens: int) -> dict[str, Sequence[int]]:
    blocks = -(-ATOMS_OF_A_TOKEN * tokens // 32)
    return {"q": (32 * blocks, 128), "c": (32 * blocks, 128), "p": (1, blocks, 32, 128, 4)}


def _call_boltz_atoms(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    def to_keys(atoms: Tensor) -> Tensor:
        return nn.functional.pad(atoms, (0, 0, 48, 48)).unfold(1, 128, 32).mT.contiguous()

    bias, mask = x["p"].repeat(1, 1, 1, 1, len(model.diffusion_transformer.layers)), x["q"].new_ones(x["q"].shape[:2])
    return [model(x["q"], x["c"], bias, to_keys, mask, multiplicity=len(mask))]


_OPENFOLD3 = {"transition_type": "swiglu", "blocks_per_ckpt": 1, "use_reentrant": False, "inf": 1e9}


def _openfold3_pairformer(blocks: int) -> Any:
    single = {"c_s": SINGLE, "c_hidden_pair_bias": 24, "no_heads_pair_bias": 16, "transition_n": 4}
    pair = {"c_z": PAIR, "c_hidden_mul": PAIR, "c_hidden_pair_att": 32, "no_heads_pair": 4, "pair_dropout": 0.25}
    stack = load("openfold3.core.model.latent.pairformer").PairFormerStack
    return stack(no_blocks=blocks, fuse_projection_weights=False, **single, **pair, **_OPENFOLD3)


def _openfold3_keywords(options: Options) -> dict[str, object]:
    switches = {"use_cueq_triangle_kernels": options.kernels}
    return {"inplace_safe": options.in_place, "chunk_size": options.chunk_size, **switches}


def _call_openfold3_pairformer(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    return list(model(x["s"], x["z"], x["mask"][None], x["pair_mask"][None], **_openfold3_keywords(options)))


def _openfold3_templates(blocks: int) -> Any:
    """With the fused multiplication, which is an option of every stack."""
    widths = {"c_t": 64, "c_hidden_tri_att": 16, "c_hidden_tri_mul": 64, "no_heads": 4, "pair_transition_n": 2}
    settings = {"dropout_rate": 0.25, "tri_mul_first": True, "ckpt_per_template": False}
    stack = load("openfold3.core.model.latent.template_module").TemplatePairStack
    return stack(no_blocks=blocks, fuse_projection_weights=True, **widths, **settings, **_OPENFOLD3)


def _call_openfold3_templates(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    return [model(x["z"], x["pair_mask"][None, None], **_openfold3_keywords(options))]


def _openfold3_diffusion(blocks: int) -> Any:
    stack = load("openfold3.core.model.layers.diffusion_transformer").DiffusionTransformer
    return stack(768, SINGLE, PAIR, 48, 16, blocks, 2, None, None, inf=1e9, blocks_per_ckpt=1, use_reentrant=False)


def _call_openfold3_diffusion(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    return [model(x["a"], x["s"], x["z"], x["mask"][None])]


def _esmfold(blocks: int) -> nn.Module:
    """transformers does not import without its dependencies, so it comes from your Python."""
    config = load("transformers.models.esm.configuration_esm").TrunkConfig()
    block = load("transformers.models.esm.modeling_esmfold").EsmFoldTriangularSelfAttentionBlock
    return nn.ModuleList(block(config) for _ in range(blocks))


def _call_esmfold(model: Any, x: Inputs, options: Options) -> list[Tensor]:
    s, z = x["s"], x["z"]
    for block in model:
        s, z = block(s, z, mask=x["mask"][None].long(), chunk_size=options.chunk_size)
    return [s, z]


_unbatched = partial(_single_and_pair, batch=())
STACKS = {
    "protenix-pairformer": Stack(_protenix_pairformer, _unbatched, _call_protenix_pairformer),
    "protenix-v2-pairformer": Stack(
        partial(_protenix_pairformer, c_z=256, hidden_scale_up=True),
        partial(_unbatched, pair=256),
        _call_protenix_pairformer,
    ),
    "protenix-msa": Stack(_protenix_msa, partial(_unbatched, single=449), _call_protenix_msa),
    "protenix-diffusion": Stack(_protenix_diffusion, _diffusion_shapes, _call_protenix_diffusion, ("a", "s")),
    "protenix-atoms": Stack(_protenix_atoms, _atom_shapes, _call_protenix_atoms, ("q",)),
    "boltz-pairformer": Stack(_boltz_pairformer, _single_and_pair, _call_boltz_pairformer),
    "boltz-msa": Stack(_boltz_msa, _single_and_pair, _call_boltz_msa),
    "boltz-diffusion": Stack(_boltz_diffusion, partial(_diffusion_shapes, pair=16), _call_boltz_diffusion, ("a", "s")),
    "boltz-atoms": Stack(_boltz_atoms, _boltz_atom_shapes, _call_boltz_atoms, ("q", "c")),
    "openfold3-pairformer": Stack(_openfold3_pairformer, _single_and_pair, _call_openfold3_pairformer),
    "openfold3-templates": Stack(
        _openfold3_templates, lambda tokens: {"z": (1, 2, tokens, tokens, 64)}, _call_openfold3_templates
    ),
    "openfold3-diffusion": Stack(_openfold3_diffusion, _diffusion_shapes, _call_openfold3_diffusion, ("a", "s")),
    "esmfold": Stack(_esmfold, partial(_single_and_pair, single=1024), _call_esmfold),
}
PINNED = [name for name in STACKS if name != "esmfold"]
