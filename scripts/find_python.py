"""Print the path of a Python that has what a make target needs, making .venv if there is none.

This runs before anything is installed, so it uses the standard library alone, and starts on an old Python too.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
TORCH = "torch==2.13.0"
OLDEST_TORCH = (2, 7)
OLD_PYTHON = "Python 3.11 or later"

TEST_MODULES = ["pytest", "xdist", "hypothesis", "numpy"]
DEV_MODULES = ["ruff", "mypy", "importlinter", "build", "setuptools", "matplotlib", "rich", "scipy", "onnxscript"]
MODULES = {"demo": [], "test": TEST_MODULES, "dev": [*TEST_MODULES, *DEV_MODULES]}


def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return bool(driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0)


def is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def has_cuda_wheel(part: str) -> bool:
    """NVIDIA's wheels for CUDA 12 have a suffix, and later ones have none."""
    return is_installed(f"nvidia-cuda-{part}") or is_installed(f"nvidia-cuda-{part}-cu12")


def torch_cuda_major() -> str | None:
    """The CUDA major version of this Python's torch. It is read from a file, because importing torch takes seconds."""
    spec = util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"^cuda\b.*= ['\"](\d+)\.", Path(spec.origin).with_name("version.py").read_text(), re.MULTILINE)
    return found.group(1) if found else None


def lacking_here(purpose: str) -> list[str]:
    """What the running Python lacks."""
    if sys.version_info < (3, 11):  # noqa: UP036
        return [OLD_PYTHON]
    lacking = [module for module in MODULES[purpose] if util.find_spec(module) is None]
    if util.find_spec("ninja") is None and shutil.which("ninja") is None:
        lacking.append("ninja")
    if not is_installed("torch") or tuple(map(int, re.findall(r"\d+", metadata.version("torch"))[:2])) < OLDEST_TORCH:
        return [f"torch {OLDEST_TORCH[0]}.{OLDEST_TORCH[1]} or later", *lacking]
    cuda = torch_cuda_major()
    if cuda is None and not has_cuda_wheel("nvrtc"):  # the emulator needs it too
        lacking.append("NVRTC")
    if purpose != "demo" and not has_cuda_wheel("cccl") and util.find_spec("cupy") is None:  # CuPy holds a copy
        lacking.append("CUB")
    if purpose == "dev" and not has_cuda_wheel("nvcc") and shutil.which("ptxas") is None:
        lacking.append("ptxas")
    if has_gpu():
        if cuda is None:
            lacking.append("a CUDA build of torch")
        elif util.find_spec("cupy") is None:
            lacking.append("CuPy")
    return lacking


def ask(python: str, *arguments: str) -> str:
    """Run this script in another Python."""
    return subprocess.run([python, __file__, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def pip_install(python: str, *arguments: str, optional: bool = False) -> bool:
    command = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *arguments]
    say(f"pip install {' '.join(arguments)}")
    # Standard output is for the path alone.
    output = subprocess.DEVNULL if optional else sys.stderr
    return subprocess.run(command, cwd=ROOT, stdout=output, stderr=output, check=not optional).returncode == 0


def set_up_venv(base: str, purpose: str) -> str:
    """Make .venv, or finish one that was interrupted or made for a smaller purpose."""
    python = str(VENV / "bin" / "python")
    say(f"Setting up {VENV}")
    if not (os.path.exists(python) and (VENV / "bin" / "pip").exists()):
        subprocess.run([base, "-m", "venv", str(VENV)], stdout=sys.stderr, check=True)
    lacking = ask(python, purpose, "--lacking")
    if "a CUDA build of torch" in lacking:
        sys.exit(f"{VENV} holds a CPU build of torch, but this machine has a GPU. Delete that folder and try again.")
    if "torch" in lacking and (has_gpu() or not pip_install(python, f"{TORCH}+cpu", optional=True)):
        pip_install(python, TORCH)
    cuda = ask(python, purpose, "--cuda-major")
    extras = ["dev" if purpose == "dev" else "test", f"cuda{cuda}" if cuda else "compiler"]
    pip_install(python, "--editable", f".[{','.join(extras)}]")
    if lacking := ask(python, purpose, "--lacking"):
        sys.exit(f"{python} still lacks {lacking}. Delete {VENV} and try again.")
    return python


def require_host_compiler(purpose: str) -> None:
    """pip cannot bring it. The tests build the emulator on every machine, and the demo does where there is no GPU."""
    if os.environ.get("CXX") or shutil.which("g++") or purpose == "dev" or (purpose == "demo" and has_gpu()):
        return  # `make lint` and `make dist` are "dev" too, and need none
    sys.exit("The emulator needs g++, which was not found. Install it (apt install g++), or set CXX.")


def find_python(purpose: str) -> str:
    chosen = os.environ.get("PYTHON")
    if chosen and shutil.which(chosen) is None:
        sys.exit(f"PYTHON={chosen} is not a program.")
    bases = []
    for name in (chosen, "python3", str(VENV / "bin" / "python")):
        python = shutil.which(name) if name else None
        if python is None:
            continue
        lacking = ask(python, purpose, "--lacking")
        if not lacking:
            return python
        if name == chosen:
            say(f"PYTHON={chosen} lacks {lacking}.")
        if lacking != OLD_PYTHON:
            bases.append(python)
    if not bases:
        sys.exit(f"opkit needs {OLD_PYTHON}. Name one, as in: make test PYTHON=python3.12")
    return set_up_venv(bases[0], purpose)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=MODULES)
    parser.add_argument("--lacking", action="store_true", help="only list what this Python lacks")
    parser.add_argument("--cuda-major", action="store_true", help="only print the CUDA version of this Python's torch")
    args = parser.parse_args()
    if args.lacking:
        print(", ".join(lacking_here(args.purpose)))
    elif args.cuda_major:
        print(torch_cuda_major() or "")
    else:
        require_host_compiler(args.purpose)
        try:
            print(find_python(args.purpose))
        except subprocess.CalledProcessError as error:
            sys.exit(f"Set-up failed at: {' '.join(error.cmd)}")
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
