"""Finding op folders and opening them."""

from __future__ import annotations

import inspect
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import Any

from opkit._first_ops import FIRST_OPS
from opkit.build.unit import Unit
from opkit.core.declare.workload import Workload
from opkit.core.folder.packages import BUILTIN_DIR as BUILTIN_DIR
from opkit.core.folder.packages import PackagedOp, installed_ops
from opkit.core.folder.source import check_folder, import_enclosing_packages, import_op, op_names_in, run_afresh
from opkit.core.op import Op
from opkit.errors import FolderError, OpkitError, UsageError

_loading: dict[Path, threading.RLock] = {}  # the modules of a folder have one set of names


@dataclass(frozen=True)
class OpFolder:
    name: str
    path: Path
    module: ModuleType
    function: Callable[..., Any]
    op: Op

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.function) or "").partition("\n")[0]

    @property
    def tests(self) -> dict[str, Callable[..., None]]:
        """The folder's own tests. Each takes a device."""
        return {name: test for name, test in vars(self.module).items() if name.startswith("test_") and callable(test)}

    def units(self, arch: int | None = None) -> list[Unit]:
        """Every variant that a GPU of this compute capability may need."""
        units = [unit for unit in self.op.planner.units() if unit.exact_arch in (None, f"{arch}a")]
        # If none fits, building them says what the op needs.
        fitting = [unit for unit in units if arch is None or unit.min_arch <= arch] or units
        return [*fitting, *self.op.planner.probes()]

    def workloads(self) -> list[Workload]:
        return [
            replace(
                workload,
                function=workload.function or self.function,
                baseline=workload.baseline or self.op.baseline,
            )
            for workload in self.op.workloads(self.function)
        ]


def builtin_names() -> list[str]:
    return op_names_in(BUILTIN_DIR)


def open_folder(op: str | os.PathLike[str]) -> OpFolder:
    """Open an op by its name, or any op folder by its path. A path is read afresh each time.

    A built-in op of the first release comes first, then a folder, a package's op, and a later built-in. So neither
    an upgrade nor a new package takes a name from a folder. "opkit.NAME" always means the built-in op.
    """
    name = op.removeprefix("opkit.") if isinstance(op, str) else None
    if name in builtin_names() and (name in FIRST_OPS or name != op):
        return open_builtin(name)
    folder = Path(op).expanduser().resolve()
    if not folder.is_dir() or (name in builtin_names() and not (folder / "mod.py").is_file()):
        return open_packaged(_find_packaged(op))
    check_folder(folder)
    import_enclosing_packages(folder)
    with _loading.setdefault(folder, threading.RLock()):
        return _describe(folder, run_afresh(folder))


def open_packaged(op: PackagedOp) -> OpFolder:
    return _describe(op.path, import_op(op.package, op.path))


def open_builtin(name: str) -> OpFolder:
    return open_packaged(_builtin(name))


def _builtin(name: str) -> PackagedOp:
    return PackagedOp("opkit.ops", BUILTIN_DIR / name)


def _find_packaged(name: str | os.PathLike[str]) -> PackagedOp:
    installed, errors = installed_ops()
    known = [*map(_builtin, builtin_names()), *installed]
    found = [op for op in known if name in (op.path.name, op.full_name)]  # a Path equals no name
    found = [op for op in found if op in installed] or found
    if len(found) == 1:
        return found[0]
    if found:
        raise UsageError(f"{name!r} is ambiguous: write {' or '.join(op.full_name for op in found)}")
    names = [*(op.path.name for op in known), *(op.full_name for op in installed)]
    close = get_close_matches(os.fspath(name), names, n=1)
    hint = f"did you mean {close[0]}?" if close else "`opkit list` names the ops"
    problem = f"{os.fspath(name)!r} is neither a built-in op nor a folder, and no installed package has it; {hint}"
    raise UsageError("\n".join([problem, *(f"Note that {error}" for error in errors)]))


def _describe(folder: Path, module: ModuleType) -> OpFolder:
    ops = {value for value in vars(module).values() if isinstance(value, Op) and value.source.folder == folder}
    if len(ops) != 1:
        raise FolderError(f"{folder / 'mod.py'} must declare one op, as in `_op = Elementwise(__file__, ...)`")
    op = ops.pop()
    function = getattr(module, op.name, None) or getattr(module, op.source.ptx, None)
    if not callable(function):
        raise FolderError(f"{folder / 'mod.py'} must define the op's public function, {op.name}()")
    return OpFolder(op.name, folder, module, function, op)


def load(path: str | os.PathLike[str]) -> Callable[..., Any]:
    """Return the function of the op folder at `path`. Loading a folder again picks up its edits."""
    folder = Path(path).expanduser().resolve()
    if not folder.is_dir():
        hint = f"; the built-in op is opkit.{path}" if path in builtin_names() else ""
        raise UsageError(f"there is no op folder at {folder}: opkit.load takes the folder that holds mod.py{hint}")
    return open_folder(folder).function


def register_all() -> None:
    """Define every built-in and installed op in torch, as a process must before it loads an exported program.

    A package's op that cannot be loaded gives a warning, so that it stops no program that does not use it.
    """
    for name in builtin_names():
        open_builtin(name)
    installed, errors = installed_ops()
    problems = [str(error) for error in errors]
    for op in installed:
        try:
            open_packaged(op)
        except OpkitError as error:
            problems.append(f"{op.full_name}: {error}")
    for problem in problems:
        warnings.warn(f"opkit.register_all() left something out: {problem}", RuntimeWarning, stacklevel=2)
