"""Folders that stand for fused functions, since a worker cannot import a script or a notebook."""

import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opkit.errors import FormulaError, UsageError


def is_fused(op: object) -> bool:
    module = sys.modules.get("opkit.core.fuse")  # importing it would load torch
    return module is not None and isinstance(op, module.Fused)


class StandIns:
    """They are deleted on leaving, unless `keep` is set: a failure's lines to run it again name its folder."""

    def __init__(self) -> None:
        self.keep, self._roots = False, list[Path]()

    def __enter__(self) -> "StandIns":
        return self

    def __exit__(self, *error: object) -> None:
        for root in () if self.keep else self._roots:
            shutil.rmtree(root, ignore_errors=True)

    def in_place_of_fused(self, ops: Iterable[Any]) -> list[Any]:
        return [each for op in ops for each in (self._folders(op) if is_fused(op) else [op])]

    def _folders(self, fused: Any) -> list[Path]:
        """One for the usual variant, and one for each other that has been called."""
        from opkit.core.generate.functions import new_op_from, usual_kinds

        called = [kinds for kinds, variant in fused.variants.items() if variant.op is not None]
        try:
            called.insert(0, usual_kinds(fused))
        except FormulaError:  # such as where an argument with no default must be a string
            if not called:
                raise
        self._roots.append(root := Path(tempfile.mkdtemp(prefix="opkit-fused-")).resolve())
        folders = []
        for number, kinds in enumerate(dict.fromkeys(called), 1):
            suffix = f"_{number}" * (number > 1)
            try:
                folders.append(new_op_from(fused, fused.name + suffix, root, kinds))
            except UsageError:  # a folder cannot have every name that a function can
                folders.append(new_op_from(fused, f"fused_{fused.name}{suffix}", root, kinds))
        return folders
