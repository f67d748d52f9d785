"""Finding the ops of installed packages, through their entry points. None of their code runs here."""

import importlib.util
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from opkit.core.folder.source import op_names_in
from opkit.errors import FolderError, describe_error

BUILTIN_DIR = Path(__file__).resolve().parents[2] / "ops"
ENTRY_POINT_GROUP = "opkit.ops"


@dataclass(frozen=True, order=True)
class PackagedOp:
    package: str  # the Python package that holds its folder
    path: Path

    @property
    def full_name(self) -> str:
        return f"{self.package.removesuffix('.ops')}.{self.path.name}"


def installed_ops() -> tuple[list[PackagedOp], list[FolderError]]:
    """The ops that installed packages offer, and an error for each entry point that leads to none."""
    ops: set[PackagedOp] = set()
    errors: dict[str, FolderError] = {}
    # metadata.entry_points() would give up at the first distribution with a damaged record.
    for distribution in metadata.distributions():
        if f"[{ENTRY_POINT_GROUP}]" not in _entry_point_text(distribution):
            continue
        try:
            entries = distribution.entry_points.select(group=ENTRY_POINT_GROUP)
        except (TypeError, ValueError) as error:
            errors[distribution.name] = _broken(distribution, f"cannot be read: {describe_error(error)}")
            continue
        for entry in entries:
            try:
                ops.update(_ops_of(entry.value))
            except (FolderError, ImportError, OSError, ValueError) as error:
                errors[entry.value] = _broken(distribution, f"names {entry.value!r}: {error}")
    return sorted(ops), list(errors.values())


def _entry_point_text(distribution: metadata.Distribution) -> str:
    try:
        return distribution.read_text("entry_points.txt") or ""
    except (OSError, UnicodeDecodeError):  # nothing shows that it has to do with opkit
        return ""


def _broken(distribution: metadata.Distribution, problem: str) -> FolderError:
    return FolderError(f"the {ENTRY_POINT_GROUP} entry point of {distribution.name} {problem}")


def _ops_of(package: str) -> list[PackagedOp]:
    top, *below = parts = package.split(".")
    if not all(part.isidentifier() for part in parts):
        raise FolderError("it must be the package that holds the op folders, such as 'my_package.ops'")
    spec = importlib.util.find_spec(top)  # asking for the whole name would import `top`
    if spec is None or spec.submodule_search_locations is None:
        raise FolderError(f"there is no package {top}")
    root = Path(next(iter(spec.submodule_search_locations))).resolve()
    # The packages around an op give it its torch namespace.
    for depth in range(len(parts)):
        if not (marker := root.joinpath(*below[:depth], "__init__.py")).is_file():
            raise FolderError(f"{marker} does not exist")
    folder = root.joinpath(*below)
    if not (names := op_names_in(folder)):
        raise FolderError(f"{folder} holds no op folder")
    return [PackagedOp(package, folder / name) for name in names]
