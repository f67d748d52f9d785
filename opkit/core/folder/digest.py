"""A hash of all that an op is made of: the files in its folder, and the Python that those import."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

_LARGEST_READ = 2**20  # bytes; a larger file counts by its size and date
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


class _Seen(NamedTuple):
    spec: object
    digest: bytes
    imports: list[str]


# A module runs once, so it counts as it was when first seen, whatever has happened to its file since.
_seen: dict[str, _Seen] = {}


def folder_digest(folder: Path, package: str) -> str:
    """`package` is the name that the folder's modules live under."""
    files = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
    waiting = [name for path in files if path.suffix == ".py" for name in _imports(path, package)]
    helpers: dict[str, bytes] = {}
    while waiting:
        name = waiting.pop()
        if name not in helpers and (seen := _helper(name, folder, package)):
            helpers[name] = seen.digest
            waiting += seen.imports
    return hashlib.sha256(b"".join([*map(_file_digest, files), *sorted(helpers.values())])).hexdigest()[:12]


def _file_digest(path: Path) -> bytes:
    status = path.stat()
    large = status.st_size > _LARGEST_READ
    return hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode() if large else path.read_bytes()).digest()


def _helper(name: str, folder: Path, package: str) -> _Seen | None:
    """None for what is no module, lies in the folder, or has a version that caches know: Python, torch and opkit."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or (
        top in ("torch", "opkit") and not name.startswith(("opkit.ops.", "opkit.kernels"))
    ):
        return None
    if (path := _file_of(name)) is None or path.parent == folder:
        return None
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or name not in _seen or _seen[name].spec is not spec:
        # Following an installed library's own imports would take seconds.
        foreign = str(path).startswith(_LIBRARIES) and top not in ("opkit", package.partition(".")[0])
        parent = name if path.stem == "__init__" else name.rpartition(".")[0]
        _seen[name] = _Seen(spec, _file_digest(path), [] if foreign else list(_imports(path, parent)))
    return _seen[name]


def _file_of(name: str) -> Path | None:
    """Found without importing anything, since a function may import its helper only when it runs."""
    parent = name.rpartition(".")[0]
    if name not in sys.modules and parent and parent not in sys.modules:
        beside = _file_of(parent)
        stem = beside.with_name(name.rpartition(".")[2]) if beside and beside.stem == "__init__" else None
        return stem and next(filter(Path.is_file, (stem / "__init__.py", stem.with_suffix(".py"))), None)
    with suppress(ImportError, ValueError, AttributeError):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).is_file():
            return Path(spec.origin)
    return None


def _imports(path: Path, package: str) -> Iterator[str]:
    """Every name that an import statement in the file may mean as a module."""
    with suppress(SyntaxError, ValueError, ImportError):  # running the file reports these
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
