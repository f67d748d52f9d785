"""Workloads declare their peers, and the timing code knows no op."""

import ast
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import opkit.bench
from opkit.bench.jobs import jobs_of
from opkit.bench.peers import peers_of
from opkit.core import Peer, Workload
from opkit.core.discovery import BUILTIN_DIR
from opkit.errors import FolderError
from opkit.suite import catalogue
from tests.bench.helpers import folder_with

MINE = Peer("mine", lambda call: call)
ROW = Workload("row", ())


def test_the_timing_code_names_no_op():
    names = catalogue.names()
    # A name such as "sum" is also a word and a method, so it counts only where it starts a string.
    unmistakable = "|".join(name for name in names if not hasattr(torch.Tensor, name))
    found = []
    for file in Path(opkit.bench.__file__).parent.rglob("*.py"):
        source = file.read_text()
        strings = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
        found += [(file.name, text) for text in strings if isinstance(text, str) and text.partition(" ")[0] in names]
        found += [(file.name, name) for name in re.findall(rf"\b(?:{unmistakable})\b", source)]
    assert "gelu" in unmistakable and set(found) == {("drawing.py", "log")}  # which is the scale of an axis


def test_importing_an_op_imports_no_benchmark():
    code = "import opkit, sys; opkit.register_all(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "opkit.core.declare.workload" in loaded and not {"opkit.bench", "opkit.suite"} & set(loaded)


@pytest.mark.parametrize(
    ("only", "kind", "names"),
    [
        (None, "gpu", ["eager", "compile", "mine", "liger"]),
        (None, "chain", ["eager", "mine", "liger"]),
        (("eager",), "gpu", ["eager"]),
        (("mine", "compile"), "wall", ["compile", "mine"]),
        ((), "gpu", []),
    ],
)
def test_names_choose_among_the_declared_peers(only, kind, names):
    workload = replace(ROW, peers=only, further_peers=(MINE, "opkit.suite.liger:SOFTMAX"))
    assert [peer.name for peer in peers_of("op", workload, kind)] == names


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"peers": ("liger",)}, "'liger'; its peers are eager, compile. Declare others in further_peers"),
        ({"further_peers": MINE}, "as a tuple"),
        ({"further_peers": (MINE, MINE)}, "'mine', but that name is taken"),
        ({"further_peers": (replace(MINE, name="opkit"),)}, "that name is taken"),
        ({"further_peers": ("no_such_module:PEER",)}, "cannot import its peer 'no_such_module:PEER'"),
        ({"further_peers": ("opkit.suite.liger:ABSENT",)}, "cannot import its peer"),
        ({"further_peers": ("opkit.suite.liger:softmax",)}, "which is no Peer"),
    ],
)
def test_a_bad_peer_is_named(fields, complaint):
    with pytest.raises(FolderError, match=f"the workload 'row' of op .*{complaint}"):
        peers_of("op", replace(ROW, **fields))


@pytest.mark.parametrize("name", sorted(catalogue.PEERS_BY_FOLDER_NAME.keys() - catalogue.MODELS.keys()))
def test_a_built_in_op_declares_every_peer_that_it_meets(name):
    declared, met = ([job.peers for job in jobs] for jobs in (jobs_of(name), jobs_of(name, (), catalogue.open_subject)))
    assert declared == met


def test_a_renamed_copy_keeps_its_peers(tmp_path):
    folder = shutil.copytree(BUILTIN_DIR / "softmax", tmp_path / "my_weights")
    module = folder / "mod.py"
    module.write_text(re.sub(r"(?<!torch\.)\bsoftmax\b", "my_weights", module.read_text()))
    assert jobs_of(str(folder))[0].peers == ("eager", "compile", "liger")


def test_a_released_folder_gets_the_peers_of_its_name(tmp_path):
    folder = folder_with(tmp_path, "rms_norm", "[Workload('a', X), Workload('b', X, peers=('liger',))]")
    first, second, *_ = jobs_of(folder, opener=catalogue.open_subject)
    assert (first.peers, second.peers) == (("eager", "compile", "liger"), ("liger",))
