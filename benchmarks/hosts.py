"""The hosts' packages, at the versions in hosts.txt. They go into a folder of their own, and not into your Python."""

import hashlib
import importlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

PINS = Path(__file__).resolve().with_name("hosts.txt")
INSTALLS = PINS.parent.parent / ".hosts"

_PIP_INSTALL = "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"
# Boltz's limit on Python is its dependencies'.
_ALONE = "--no-deps", "--only-binary=:all:", "--ignore-requires-python"
# Protenix's wheel has packages of these names, which would hide this repository's folders.
_STRAY = "scripts", "tests"
# The hosts import these chemistry libraries, and their layers never call them.
_UNUSED = {"biotite": ["structure"], "gemmi": [], "rdkit": ["Chem"]}


def load(module: str) -> Any:
    """Import a module of a host. The first call installs the hosts, if that was not done before."""
    _prepare()
    return importlib.import_module(module)


@cache
def _prepare() -> None:
    sys.path.insert(0, str(_installed()))
    os.environ.setdefault("LAYERNORM_TYPE", "torch")  # else Protenix compiles its own, for which it needs nvcc
    for package, parts in _UNUSED.items():
        if importlib.util.find_spec(package) is None:
            for name in (package, *(f"{package}.{part}" for part in parts)):
                sys.modules[name] = MagicMock(__version__="0")


def _installed() -> Path:
    folder = INSTALLS / f"{sys.implementation.cache_tag}-{hashlib.sha256(PINS.read_bytes()).hexdigest()[:12]}"
    if not folder.exists():
        INSTALLS.mkdir(exist_ok=True)
        # The folder appears whole or not at all, so an interrupted install is not taken for a finished one.
        with tempfile.TemporaryDirectory(dir=INSTALLS) as scratch:
            target = Path(scratch, "packages")
            command = [sys.executable, *_PIP_INSTALL, *_ALONE, f"--target={target}", f"--requirement={PINS}"]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"pip could not install the hosts in {PINS}:\n{done.stderr}")
            for name in _STRAY:
                shutil.rmtree(target / name, ignore_errors=True)
            if not folder.exists():  # another process may have been quicker
                target.rename(folder)
    return folder
