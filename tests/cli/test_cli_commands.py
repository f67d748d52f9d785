"""The commands, with good input and bad: one clear message, the right status, and no traceback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opkit.build import Tool, find_ptxas, toolchain
from opkit.cli import COMMANDS, build, doctor, main
from opkit.core.discovery import builtin_names
from opkit.core.folder.scaffold import new_op

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def command(capsys):
    """Runs a command, and gives its status and all that it printed."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def folder(tmp_path):
    return new_op("cli_op", tmp_path)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required"),
        (["compile"], "invalid choice"),
        (["build", "gelo"], "did you mean gelu"),
        (["build", "--arch", "hopper"], "not a compute capability"),
        (["build", "gelu", "--jobs", "0"], "at least 1"),
        (["new", "3d"], "identifier"),
        (["new", "fine", "--kind", "diagonal"], "elementwise"),
        (["bench", "gelo"], "did you mean gelu"),
        (["bench", "gelu", "-k", "no such row"], "no workload matches"),
        (["bench", "--peers", "eager,numpy"], "no peer 'numpy'"),
        (["bench", "--no-run"], "--json"),
        (["bench", "--no-run", "--json", "absent.json"], "does not exist"),
    ],
)
def test_a_wrong_call_has_status_2(command, tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    status, output = command(*arguments)
    assert status == 2
    assert complaint in output
    assert not list(tmp_path.iterdir())


def test_new_never_overwrites(command, tmp_path):
    assert command("new", "mine", "--dir", tmp_path)[0] == 0
    (tmp_path / "mine" / "op.cu").write_text("my work")
    status, output = command("new", "mine", "--dir", tmp_path)
    assert (status, "taken" in output) == (2, True)
    assert (tmp_path / "mine" / "op.cu").read_text() == "my work"


def test_new_says_when_a_built_in_op_has_the_name(command, tmp_path):
    assert "built-in" in command("new", "softmax", "--dir", tmp_path)[1]
    assert "built-in" not in command("new", "mine", "--dir", tmp_path)[1]


def test_a_file_system_error_is_one_line(command, tmp_path):
    (tmp_path / "file").touch()
    status, output = command("new", "mine", "--dir", tmp_path / "file" / "below")
    assert (status, len(output.splitlines())) == (1, 1)


def test_ctrl_c_is_one_line(command, monkeypatch):
    def interrupt(args):
        raise KeyboardInterrupt

    monkeypatch.setattr(COMMANDS["list"], "run", interrupt)
    assert command("list") == (130, "opkit list: interrupted\n")


def test_list_shows_every_built_in_op(command):
    status, output = command("list")
    assert status == 0
    assert [line.split()[0] for line in output.splitlines()] == builtin_names()
    assert all(len(line.split()) > 2 for line in output.splitlines())


def test_build_is_incremental_and_writes_a_manifest(command, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path / "cache"))
    folder = new_op("cli_saved", tmp_path / "mes opérations")
    for path in list(folder.iterdir()):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")

    status, output = command("build", folder, "--arch", "80", "--out", tmp_path / "out")
    assert (status, "[1/" in output, " 0 up to date" in output) == (0, True, True)
    entries = json.loads((tmp_path / "out" / "manifest.json").read_text())["entries"]
    assert {entry["target"] for entry in entries.values()} == {"compute_80"}
    assert all((tmp_path / "out" / name).exists() for name in entries)

    assert command("build", folder, "--arch", "80")[1].startswith(f"0 compiled, {len(entries)} up to date, 0 assembled")
    if find_ptxas():
        assert "registers" in command("build", folder, "--arch", "80", "-v")[1]


def test_only_assemble_requires_ptxas(command, folder, monkeypatch):
    monkeypatch.setattr(toolchain, "find_ptxas", lambda: None)
    monkeypatch.setattr(build, "find_ptxas", lambda: None)
    assert command("build", folder)[0] == 0
    status, output = command("build", folder, "--assemble")
    assert (status, "ptxas was not found" in output) == (1, True)


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: (folder / "cpu_kernel.py").unlink(), "cpu_kernel.py"),
        (lambda folder: (folder / "op.cu").write_text("\n\nnonsense;\n"), "op.cu:3"),
        (lambda folder: (folder / "mod.py").write_text("\ndef broken(:\n"), "mod.py:2"),
        (lambda folder: (folder / "cpu_kernel.py").write_text("import no_such_module\n"), "cpu_kernel.py:1"),
        (lambda folder: edit(folder / "cuda_kernel.py", "cli_op_forward", "cli_op_forwrad"), "cli_op_forwrad"),
        (lambda folder: edit(folder / "op.cu", "cli_op", "my_op"), "my_op"),
    ],
)
def test_a_broken_folder_has_status_1(command, folder, damage, named):
    damage(folder)
    status, output = command("build", folder)
    assert status == 1
    assert named in output


def test_bench_needs_a_gpu(command, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, output = command("bench", "gelu", "--json", tmp_path / "results.json")
    assert (status, "need a CUDA GPU" in output) == (1, True)
    assert not list(tmp_path.iterdir())


def test_doctor_runs_a_kernel(command):
    status, output = command("doctor")
    assert status == 0, output
    assert torch.__version__ in output
    assert "built and ran" in output


@pytest.mark.parametrize(("tool", "expected"), [("NVRTC", 1), ("ninja", 1), ("nvcc", 0), ("ptxas", 0)])
def test_doctor_fails_only_for_what_is_needed(command, monkeypatch, tool, expected):
    monkeypatch.delenv("OPKIT_COMPILER", raising=False)
    monkeypatch.setattr(doctor, "describe_toolchain", lambda: [Tool(tool, fix="the exact fix")])
    status, output = command("doctor")
    assert (status, "the exact fix" in output) == (expected, True)


@pytest.mark.parametrize("entry", [["-m", "opkit", "build"], ["build_ptx.py"]])
def test_help_does_not_import_torch(entry):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *entry, "--help"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "--arch" in result.stdout
    assert "torch" not in result.stderr.split()


def test_every_option_is_documented(command):
    manual = (ROOT / "docs" / "commands.md").read_text()
    for name in COMMANDS:
        section = manual.partition(f"\n## opkit {name}\n")[2].partition("\n## ")[0]
        options = {word.rstrip(",") for word in command(name, "--help")[1].split() if word.startswith("--")}
        assert section
        assert not [option for option in options - {"--help", "--verbose"} if option not in section]
