"""The element-wise and row-wise built-ins, made again from their `forward` alone."""

import ast
from dataclasses import replace
from pathlib import Path

from opkit.build.cache import cache_dir, write_atomically
from opkit.core import Workload
from opkit.core.discovery import BUILTIN_DIR, open_builtin, open_folder

WITHIN_FIVE_PERCENT = 0.95
FAMILIES = "Rowwise", "Elementwise"
DROPPED_FUNCTIONS = "derivative", "backward", "native_forward", "native_backward"
DROPPED_KEYWORDS = "saves", "passes_gradient"
# The first picks a value by an index, and the second rounds its scale to fp32 before it divides by that.
BEYOND_THE_VOCABULARY = {"cross_entropy", "quantize"}


def declaration_in(module: ast.Module) -> ast.Call | None:
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    return next((call for call in calls if ast.unparse(call.func) in FAMILIES), None)


def op_names() -> list[str]:
    names = {
        path.parent.name for path in BUILTIN_DIR.glob("[a-z]*/mod.py") if declaration_in(ast.parse(path.read_text()))
    }
    return sorted(names - BEYOND_THE_VOCABULARY)


def defined_by(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return statement.name if isinstance(statement, ast.FunctionDef) else None


def stripped(name: str, parent: Path) -> Path:
    """A copy of a built-in's folder that holds only its declaration and its `forward`."""
    mod, cpu = (ast.parse((BUILTIN_DIR / name / file).read_text()) for file in ("mod.py", "cpu_kernel.py"))
    declaration = declaration_in(mod)
    assert declaration is not None
    declaration.keywords = [each for each in declaration.keywords if each.arg not in DROPPED_KEYWORDS]
    cpu.body = [each for each in cpu.body if defined_by(each) not in DROPPED_FUNCTIONS]
    (folder := parent / name).mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "mod.py", ast.unparse(mod).encode())
    write_atomically(folder / "cpu_kernel.py", ast.unparse(cpu).encode())
    return folder


def _against_the_written_kernel(name: str) -> Workload:
    """The op's first row, in which "opkit" is the generated kernel, and "eager" the hand-written one."""
    # A build's key holds the folder's path, so the processes that compile and the one that times need the same one.
    copy = stripped(name, cache_dir() / "regenerated")
    written, generated = (folder.workloads()[0] for folder in (open_builtin(name), open_folder(copy)))
    return replace(
        written,
        label=f"{name} {written.label}",
        function=generated.function,
        baseline=written.function,
        target=(WITHIN_FIVE_PERCENT, WITHIN_FIVE_PERCENT),
        peers=("eager",),
        peers_in_target=None,
        host_target=None,
        floor=False,  # it would count the inputs that a generated op saves and never reads
    )


def regenerated() -> list[Workload]:
    return [_against_the_written_kernel(name) for name in op_names()]
