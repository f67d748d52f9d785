"""An op or model with its workloads: what the rows of one name are made from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from opkit.core import Workload
from opkit.core.discovery import BUILTIN_DIR, OpFolder, open_folder
from opkit.core.folder.packages import installed_ops


@dataclass(frozen=True)
class Subject:
    name: str  # results are stored by this
    workloads: Sequence[Workload]
    folder: OpFolder | None = None  # a model has none


# From a name on the command line. Workers are sent it by reference, so it must be a module's own function.
Opener = Callable[[str], Subject]


def open_op(source: str) -> Subject:
    """An op of a package has its full name."""
    folder = open_folder(source)
    installed = [] if folder.path.parent == BUILTIN_DIR else installed_ops()[0]
    name = next((op.full_name for op in installed if op.path == folder.path), folder.name)
    return Subject(name, folder.workloads(), folder)
