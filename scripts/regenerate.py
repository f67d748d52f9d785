"""Regenerate the element-wise and row-wise built-ins from their `forward` alone, and check them.

    python scripts/regenerate.py FOLDER [OP ...] [--backend NAME] [-k TEXT] [--jobs N]

FOLDER must be new. It gets a copy of each op with no derivative, native function or kernel, which saves its inputs.
"""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

import opkit

OPS = Path(opkit.__file__).parent / "ops"
FAMILIES = "Rowwise", "Elementwise"
DROPPED_FUNCTIONS = "derivative", "backward", "native_forward", "native_backward"
DROPPED_KEYWORDS = "saves", "passes_gradient"
# The first picks a value by an index, and the second rounds its scale to fp32 before it divides by that.
BEYOND_THE_VOCABULARY = {"cross_entropy", "quantize"}


def declaration_in(module: ast.Module) -> ast.Call | None:
    calls = (node for node in ast.walk(module) if isinstance(node, ast.Call))
    return next((call for call in calls if ast.unparse(call.func) in FAMILIES), None)


def op_names() -> list[str]:
    names = {path.parent.name for path in OPS.glob("[a-z]*/mod.py") if declaration_in(ast.parse(path.read_text()))}
    return sorted(names - BEYOND_THE_VOCABULARY)


def defined_by(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return statement.name if isinstance(statement, ast.FunctionDef) else None


def stripped(name: str, parent: Path) -> Path:
    """A copy of a built-in's folder that holds only its declaration and its `forward`."""
    mod, cpu = (ast.parse((OPS / name / file).read_text()) for file in ("mod.py", "cpu_kernel.py"))
    declaration = declaration_in(mod)
    assert declaration is not None
    declaration.keywords = [each for each in declaration.keywords if each.arg not in DROPPED_KEYWORDS]
    cpu.body = [each for each in cpu.body if defined_by(each) not in DROPPED_FUNCTIONS]
    (folder := parent / name).mkdir(parents=True)
    (folder / "mod.py").write_text(ast.unparse(mod))
    (folder / "cpu_kernel.py").write_text(ast.unparse(cpu))
    return folder


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("ops", nargs="*", help="default: all that can be traced")
    parser.add_argument("--backend", action="append", help="as for opkit check")
    parser.add_argument("-k", dest="select", help="as for opkit check")
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists already")
    if unknown := set(options.ops) - set(op_names()):
        parser.error(f"not element-wise or row-wise built-ins that can be traced: {', '.join(sorted(unknown))}")
    command = ["check", *(str(stripped(name, options.folder)) for name in options.ops or op_names())]
    command += [f"--backend={backend}" for backend in options.backend or ()]
    command += [f"{flag}{value}" for flag, value in (("-k", options.select), ("-j", options.jobs)) if value]
    return subprocess.run([sys.executable, "-m", "opkit", *command], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
