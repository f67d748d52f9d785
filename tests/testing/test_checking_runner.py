"""`opkit check` and `opkit.testing.check`: whatever an op does, the run ends with a true report."""

import json
import os
import shutil
import sys
import threading
from contextlib import closing

import pytest

import opkit
from opkit.cli import main
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.errors import UsageError
from opkit.testing import OpReport, Report, check
from opkit.testing.checks import Effort, check_named
from opkit.testing.gpu_slots import gpu_slot
from opkit.testing.runner import Runner, Settings

# In one process, so that the tests share a runner.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("runner")]

FORWARD = "return limit * tanh(x / limit);"


@pytest.fixture(scope="module")
def runner():
    with closing(Runner(Settings())) as shared:
        yield shared


def add_test(folder, body):
    with (folder / "mod.py").open("a") as file:
        file.write(f"\n\ndef test_added(device):\n    {body}\n")


def test_a_fresh_op_passes(folder, tmp_path, capsys):
    assert main(["check", str(folder), "--json", str(tmp_path / "out.json"), "--seed", "3"]) == 0
    assert "softclip: passed, op.cu ran on emulator, sanitized" in capsys.readouterr().out
    stored = json.loads((tmp_path / "out.json").read_text())
    assert (stored["format"], stored["version"], stored["status"], stored["seed"]) == ("opkit-check", 1, "passed", 3)
    (op,) = stored["ops"]
    assert {result["backend"] for result in op["results"]} == {"reference", "emulator", "sanitized", "cuda"}
    (coverage,) = (result["coverage"] for result in op["results"] if result["check"] == "coverage")
    assert coverage["archs"] == [80] and not coverage["unlaunched_variants"] and not coverage["unreached_lines"]
    assert all(result["status"] == "passed" for result in op["results"] if result["backend"] != "cuda")


def test_bad_folders_are_named_and_the_others_go_on(tmp_path, edit, capsys):
    raises, crashes, typo, wrong = (new_op(name, tmp_path) for name in ("raises", "crashes", "typo", "wrong"))
    edit(raises / "mod.py", "import torch\n", "import torch\n1 / 0\n")
    edit(crashes / "cpu_kernel.py", "    return limit * ", "    __import__('os').abort()\n    return limit * ")
    edit(typo / "op.cu", FORWARD, "return limit * tahn(x / limit);")
    edit(wrong / "op.cu", FORWARD, "return limit * tanh(x);")
    folders = map(str, (raises, crashes, typo, wrong))
    assert main(["check", *folders, "mul", "-k", "emulator forward", "-j", "1"]) == 1
    shown = capsys.readouterr().out
    failures = {text.partition(",")[0]: text for text in shown.split("\nFAILED ")[1:]}
    assert f"{raises / 'mod.py'}:2: ZeroDivisionError" in failures["raises"]
    assert "it crashed" in failures["crashes"] and "to reproduce" in failures["crashes"]
    assert "tahn" in failures["typo"]
    assert all(part in failures["wrong"] for part in ("backend emulator", "smallest input", "to reproduce"))
    assert "mul: passed" in shown and "Ops: 4 failed, 1 passed" in shown


def test_a_kernel_that_never_ends_costs_the_limit_once(folder, edit):
    edit(folder / "op.cu", FORWARD, "for (volatile long long spin = 1; spin; spin = spin + 1) {} return x;")
    with closing(Runner(Settings(time_limit=5.0))) as runner:
        hung = runner.run(folder, "emulator", "forward")
        assert hung.status == "failed" and "it hung" in hung.message and "softclip" in hung.reproduce
        later = runner.run(folder, "emulator", "own")
        assert (later.status, later.message) == ("skipped", "an earlier check hung")
        assert runner.run(folder, "reference", "own").status == "passed"


def test_a_stray_access_names_its_line_and_costs_no_worker(folder, edit, runner):
    edit(folder / "op.cu", FORWARD, "return *(volatile T*)8;")
    for backend, name in (("sanitized", "sanitizer"), ("sanitized", "coverage"), ("emulator", "own")):
        result = runner.run(folder, backend, name)
        assert result.status == "failed" and f"{folder / 'op.cu'}:5" in result.message
        assert "crashed" not in result.message and len(str(result).splitlines()) < 30


def test_a_worker_serves_op_after_op_even_when_they_fail(tmp_path, runner):
    results = []
    for name in ("first", "second"):
        add_test(new_op(name, tmp_path), "import os; print(os.getpid()); assert False")
        results.append(runner.run(tmp_path / name, "reference", "own"))
    assert [result.status for result in results] == ["failed", "failed"]
    assert int(results[0].output) == int(results[1].output) != os.getpid()


def test_a_broken_build_fails_once(folder, edit, runner):
    edit(folder / "op.cu", FORWARD, "return x")
    statuses = [runner.run(folder, "emulator", name).status for name in runner.check_names("emulator")]
    assert statuses[0] == "failed" and set(statuses[1:]) == {"skipped"}


def test_a_skipped_kernel_leaves_the_op_incomplete(folder, edit, runner):
    edit(folder / "op.cu", FORWARD, f'if (sizeof(T) == 8) asm volatile("pmevent 1;"); {FORWARD}')
    results = [runner.run(folder, "emulator", name) for name in ("own", "forward")]
    assert [result.status for result in results] == ["passed", "skipped"]
    report = Report([OpReport("softclip", str(folder), results)], 0, False, 0.0)
    assert not report and report.status == "incomplete"
    assert "pmevent" in str(report) and "INCOMPLETE, a kernel was skipped" in str(report)


def test_each_arch_is_checked_and_one_that_is_too_old_is_named(capsys):
    arguments = "--arch", "75", "--arch", "80", "-k", "emulator own", "-j", "1"
    assert main(["check", "triangle_attention", *arguments]) == 1
    shown = capsys.readouterr().out
    assert "Skipped on emulator:75" in shown and "needs compute_80 or later" in shown
    assert "INCOMPLETE, a kernel was skipped (1 skipped, 1 passed)" in shown


def test_the_emulator_is_built_where_the_user_sees_it(folder, runner, monkeypatch, capsys):
    monkeypatch.setattr("opkit.testing.runner.build_host_runtime", lambda target: print("building", file=sys.stderr))
    assert runner.prepare(folder, "reference").status == "passed" and not capsys.readouterr().err
    assert runner.prepare(folder, "sanitized").status == "passed" and capsys.readouterr().err == "building\n"


def test_without_a_compiler_the_fix_is_named(folder, tmp_path, monkeypatch, run_python):
    code = "import sys; from opkit.cli import main; assert main(sys.argv[1:]) == 1"
    monkeypatch.delenv("CXX", raising=False)
    arguments = "check", folder, "-k", "own", "-j", "1"
    shown = run_python(code, *arguments, PATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert "INCOMPLETE" in shown and "install g++" in shown and "FAILED" not in shown


def test_an_op_may_be_given_as_its_function():
    report = check(opkit.mul, select="emulator own", jobs=1)
    assert report and [(result.op, result.status) for result in report.results] == [("mul", "passed")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gleu"], "did you mean gelu"),
        (["gelu", "-j", "0"], "at least 1"),
        (["gelu", "--time-limit", "nan"], "time limit"),
        (["gelu", "--arch", "90", "--backend", "cuda"], "can pose as a GPU"),
        (["gelu", "--seed", "-1"], "seed"),
        (["gelu", "--json", "."], "not a regular file"),
        (["gelu", "-k", "nothing", "-j", "1", "--backend", "reference"], "no check matches"),
    ],
)
def test_wrong_calls(arguments, message, capsys):
    assert main(["check", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("op", "options"), [(print, {}), (shutil.copy, {}), ("gelu", {"backends": ["tpu"]}), ("gelu", {"arch": "90"})]
)
def test_wrong_arguments(op, options):
    with pytest.raises(UsageError):
        check(op, **options)


def test_without_hypothesis_the_fix_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    assert main(["check", "gelu"]) == 1
    assert "pip install hypothesis" in capsys.readouterr().err


def test_a_second_huge_check_waits_for_a_slot(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path))
    entered = threading.Event()

    def second():
        with gpu_slot():
            entered.set()

    with gpu_slot():
        threading.Thread(target=second, daemon=True).start()
        assert not entered.wait(0.3)
    assert entered.wait(60)


def test_a_check_leaves_nothing_in_the_current_folder_or_the_op(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for name in ("HYPOTHESIS_STORAGE_DIRECTORY", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    before = set(folder.parent.rglob("*"))
    report = check(folder, backends=["reference"], select="derivative")
    assert [result.status for result in report.results] == ["passed"]
    assert set(folder.parent.rglob("*")) == before


def test_a_seeds_inputs_do_not_depend_on_what_the_process_has_loaded(run_python, tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    (source / "constants.py").write_text(f"VALUES = {[100 + n for n in range(500)] + [n / 77 for n in range(200)]}")
    code = """
        import sys
        from pathlib import Path
        import opkit
        from opkit.testing.jobs import run_check

        def cases():
            seen = []
            for seed in range(4):
                run_check(Path(opkit.__file__).parent / "ops" / "sub", "reference", "forward", seed, False, seen.append)
            sys.modules["opkit.testing.checks"]._drawn.clear()
            return seen

        before = cases()
        sys.path.append(sys.argv[1])
        import constants
        print(len(before), before == cases())
    """
    count, same = run_python(code, source).split()
    assert int(count) > 40
    assert same == "True"


def test_an_error_that_does_not_come_again_is_reported_as_it_was(folder, monkeypatch):
    errors = iter([MemoryError("another process took it")])

    def run_case(*arguments):
        for error in errors:
            raise error

    monkeypatch.setattr(type(check_named("forward", "emulator")), "run_case", run_case)
    with pytest.raises(MemoryError, match="another process"):
        check_named("forward", "emulator").run(open_folder(folder), "emulator", Effort(), lambda text: None)
