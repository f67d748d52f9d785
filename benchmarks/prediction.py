"""Time one whole prediction of Protenix's with random weights, as shipped and after `opkit.nn.patch`.

    python -m benchmarks.prediction --host-kernels
    python -m benchmarks.prediction --quick --tokens 384

The settings are those of Protenix's inference: 10 cycles of the trunk under bf16 autocast, then 200 steps of diffusion
for 5 samples in TF32, and the confidence head. There is one chain, with 8 atoms for each token and no templates. The
shipped model has torch's LayerNorm, unless LAYERNORM_TYPE=fast_layernorm lets Protenix compile its own.
"""

import argparse
import contextlib
import copy
import io
import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import opkit
from benchmarks.hosts import load
from benchmarks.stacks import ATOMS_OF_A_TOKEN, with_random_weights
from benchmarks.whole_models import DEVICE, finished

PHASES = {"Trunk": "get_pairformer_output", "Diffusion": "sample_diffusion", "Confidence": "run_confidence_head"}
FULL, QUICK, WARM_UP = (10, 200), (1, 10), (1, 2)  # cycles and steps


def build(host_kernels: bool, tiny: bool = False) -> Any:
    base, data = load("configs.configs_base").configs, load("configs.configs_data").data_configs
    given = {**base, "data": data, **load("configs.configs_inference").inference_configs}
    configs = load("protenix.config.config").parse_configs(given, fill_required_with_null=True)
    configs.triangle_attention = configs.triangle_multiplicative = "cuequivariance" if host_kernels else "torch"
    configs.skip_amp.confidence_head = True  # as Protenix's runner sets it up to 2,560 tokens
    configs.data.msa.min_size.test = configs.data.msa.sample_cutoff.test  # else it draws how many sequences to keep
    if tiny:
        model = configs.model
        for stack in (model.pairformer, model.msa_module, model.confidence_head, model.diffusion_module.transformer):
            stack.n_blocks = 2
    with contextlib.redirect_stdout(io.StringIO()):
        return with_random_weights(lambda: load("protenix.model.protenix").Protenix(configs), DEVICE).eval()


def features(tokens: int, sequences: int) -> dict[str, Tensor]:
    with torch.device(DEVICE):
        atoms, places = torch.arange(ATOMS_OF_A_TOKEN * tokens), torch.arange(tokens)
        owners, within, msa = (
            atoms // ATOMS_OF_A_TOKEN,
            atoms % ATOMS_OF_A_TOKEN,
            torch.randint(20, (sequences, tokens)),
        )
        return {
            **dict.fromkeys(("token_index", "residue_index"), places),
            **dict.fromkeys(("asym_id", "entity_id", "sym_id"), 0 * places),
            **dict.fromkeys(("restype", "profile"), F.one_hot(msa[0], 32).float()),
            **dict.fromkeys(("has_deletion", "deletion_value"), (msa < 2).float()),
            **dict.fromkeys(("atom_to_token_idx", "ref_space_uid"), owners),
            "msa": msa,
            "deletion_mean": torch.zeros(tokens),
            "token_bonds": torch.zeros(tokens, tokens),
            "has_frame": torch.ones_like(places),
            "ref_pos": torch.randn(len(atoms), 3),
            "ref_mask": torch.ones(len(atoms)),
            "ref_charge": torch.zeros(len(atoms)),
            "ref_element": F.one_hot(within, 128).float(),
            "ref_atom_name_chars": F.one_hot(within[:, None].expand(-1, 4), 64).float(),
            "atom_to_tokatom_idx": within,
            "distogram_rep_atom_mask": (within == 0).long(),
            "is_ligand": 0 * atoms,
        }


def predict(model: Any, inputs: dict[str, Tensor], cycles: int, steps: int) -> tuple[Any, dict[str, float]]:
    """Protenix's result, and the seconds of each phase and of the whole."""
    model.N_cycle, model.configs.sample_diffusion.N_step = cycles, steps
    seconds: dict[str, float] = {}

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = finished()
            result = function(*args, **kwargs)
            seconds[name] = finished() - start
            return result

        return run

    with contextlib.ExitStack() as stack, torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, DEVICE == "cuda"):
        for name, method in PHASES.items():
            stack.enter_context(mock.patch.object(model, method, timed(name, getattr(model, method))))
        return timed("Whole", model)(dict(inputs), None, None, "inference", mc_dropout_apply_rate=0.0)[0], seconds


def row(model: Any, inputs: dict[str, Tensor], length: tuple[int, int]) -> list[str]:
    predict(model, inputs, *WARM_UP)
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    _, seconds = predict(model, inputs, *length)
    peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if DEVICE == "cuda" else ""
    return [*(f"{seconds[name]:.3f}" for name in (*PHASES, "Whole")), peak]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[384, 768])
    parser.add_argument("--sequences", type=int, default=2048, help="of the MSA")
    parser.add_argument("--quick", action="store_true", help=f"{QUICK[0]} cycle and {QUICK[1]} steps")
    parser.add_argument("--tiny", action="store_true", help="two blocks in each stack, for a CPU")
    parser.add_argument("--host-kernels", action="store_true", help="let the shipped model use cuEquivariance")
    args = parser.parse_args()
    if min(*args.tokens, args.sequences) < 1:
        parser.error("--tokens and --sequences must be at least 1")
    if args.host_kernels and not (DEVICE == "cuda" and find_spec("cuequivariance_torch")):
        parser.error("--host-kernels needs a GPU and cuequivariance-torch")
    return args


def main() -> None:
    args = parse_arguments()
    warnings.showwarning = lambda *_, **__: None  # the hosts warn in every call, and reset the filters
    torch.manual_seed(0)
    shipped = build(args.host_kernels, args.tiny)
    patched, length = copy.deepcopy(shipped), QUICK if args.quick else FULL
    place = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU"
    kernels = (
        f"{shipped.configs.triangle_attention}'s triangle kernels and LAYERNORM_TYPE={os.environ['LAYERNORM_TYPE']}"
    )
    print(f"# {length[0]} cycles and {length[1]} steps, on {place}, with torch {torch.__version__}\n")
    print(f"{opkit.nn.patch(patched)}\n\nThe shipped model has {kernels}.\n")
    columns = "Tokens", "Model", *(f"{name}, s" for name in (*PHASES, "Whole")), "Peak memory with both models, GiB"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for tokens in args.tokens:
        inputs = features(tokens, args.sequences)
        for label, model in (("shipped", shipped), ("patched", patched)):
            print(f"| {' | '.join((str(tokens), label, *row(model, inputs, length)))} |", flush=True)


if __name__ == "__main__":
    main()
