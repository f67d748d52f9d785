"""Calls into the libraries that a switch can name. If one is missing, the error says how to get it."""

from typing import Any

from torch import Tensor

from opkit.errors import MissingLibraryError

_GET_CUEQUIVARIANCE = "pip install cuequivariance-torch cuequivariance-ops-torch-cu13 (-cu12 for CUDA 12)"


def call_cuequivariance(function: str, *args: Any, **kwargs: Any) -> Tensor:
    try:
        import cuequivariance_torch

        # The call too: only then does it import its kernels, which are a package of their own.
        result: Tensor = getattr(cuequivariance_torch, function)(*args, **kwargs)
    except ImportError as error:
        raise _missing("cuequivariance", error, _GET_CUEQUIVARIANCE) from error
    return result


def call_deepspeed(q: Tensor, k: Tensor, v: Tensor, biases: list[Tensor]) -> Tensor:
    try:
        from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention
    except ImportError as error:
        raise _missing("deepspeed", error, "pip install deepspeed") from error
    try:
        result: Tensor = DS4Sci_EvoformerAttention(q, k, v, biases)
    except RuntimeError as error:
        # DeepSpeed knows best whether its op is prebuilt and where CUTLASS may lie, but does not say what it lacks.
        if "Unable to JIT load" not in str(error):
            raise
        raise MissingLibraryError(
            'the kernel "deepspeed" is not prebuilt, and DeepSpeed cannot compile it. That takes nvcc, ninja and '
            "CUTLASS 3.1 or later: git clone https://github.com/NVIDIA/cutlass --branch v3.5.1, and set CUTLASS_PATH "
            f"to that folder. DeepSpeed said: {error}"
        ) from error
    return result


def _missing(kernel: str, error: ImportError, command: str) -> MissingLibraryError:
    return MissingLibraryError(f'the kernel "{kernel}" cannot be imported ({error}); to get it: {command}')
