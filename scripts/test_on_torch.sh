#!/usr/bin/env bash
# Run the tests of opkit's binding to torch on one version of torch, in an environment of its own. Needs no GPU.
# usage: [NUMPY=1.26.4] scripts/test_on_torch.sh VERSION [PYTEST_ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/.."

if [[ ! ${1:-} =~ ^[0-9]+\.[0-9]+ ]]; then
    echo "usage: $0 VERSION [PYTEST_ARGUMENT...], with a VERSION such as 2.7.1" >&2
    exit 2
fi
version=$1
shift

# It is kept for the next run, because a CUDA build of torch is several GB.
venv=${TORCH_VENVS:-.venvs}/torch-$version${NUMPY:+-numpy-$NUMPY}
if [[ ! -e $venv/ready-with-nvrtc ]]; then
    "${PYTHON:-python3}" -m venv "$venv"
    install=("$venv/bin/python" -m pip install --quiet --no-compile ninja pytest hypothesis "numpy${NUMPY:+==$NUMPY}")
    # The emulator needs NVRTC, which only a CUDA build of torch brings.
    "${install[@]}" "torch==$version+cpu" "cuda-toolkit[nvrtc,cudart,cccl]==13.0.*" 2>/dev/null ||
        "${install[@]}" "torch==$version"
    touch "$venv/ready-with-nvrtc"
fi

# A CPU build of torch could not use the GPU, and a CUDA build would need its CuPy.
CUDA_VISIBLE_DEVICES='' "$venv/bin/python" -m pytest \
    tests/*/test_*binding.py tests/custom/test_custom_statistics.py tests/compiled tests/stored \
    tests/effects tests/formulas tests/neighbors tests/messages tests/ops/test_training_ops.py tests/custom/test_custom_counted.py \
    tests/core/test_{inputs_stay,loading,numbers,tools,torch_private}.py tests/distributed \
    tests/ops/test_ops_{match_torch,symbolic}.py "$@"
"$venv/bin/python" -c 'from importlib.metadata import version; print("Passed on torch", version("torch"))'
