"""The files of one op folder: finding, checking and running them."""

import hashlib
import importlib.util
import inspect
import itertools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from opkit.core.folder.digest import folder_digest
from opkit.errors import FolderError, OpkitError, describe_error

FILES = ("mod.py", "cpu_kernel.py", "cuda_kernel.py", "op.cu")
PLACEHOLDER = "my_op"
_PICKLED = "opkit.folders.at_"
_serials = itertools.count()


class Source:
    """An op folder, with its cpu_kernel.py and cuda_kernel.py freshly run."""

    namespace: str | None = None  # of its torch operators, if that does not follow from the folder

    def __init__(self, folder: Path) -> None:
        check_folder(folder)
        self.folder = folder
        self.missing = tuple(name for name in FILES if not (folder / name).is_file())
        self.generated: dict[str, str] = {}  # by file: what opkit has written for the parts that the folder lacks
        self._kernel_text = None if "op.cu" in self.missing else (folder / "op.cu").read_bytes()
        self.cpu = run_file(folder, "cpu_kernel")
        if "cuda_kernel.py" in self.missing:
            self.cuda = usual_symbols(folder, folder.name if is_op_name(folder.name) else PLACEHOLDER)
        else:
            self.cuda = run_file(folder, "cuda_kernel")
        self.digest = folder_digest(folder, package_name(folder))
        self.ptx = self.symbol("PTX")
        self.name = folder.name if is_op_name(folder.name) else self.ptx

    @classmethod
    def around(cls, file: "str | os.PathLike[str] | Source") -> "Source":
        return file if isinstance(file, Source) else cls(Path(file).resolve().parent)

    def mistake(self, problem: str) -> FolderError:
        """The error for a wrong declaration."""
        return FolderError(f"{self.folder / 'mod.py'}: {problem}")

    def warn_if_kernel_edited(self) -> None:
        """Variants are built when first needed, so after an edit an op would run old and new code side by side."""
        path = self.folder / "op.cu"
        with suppress(OSError):  # the build reports a file that it cannot read
            if path.read_bytes() != self._kernel_text:
                warnings.warn(
                    f"{path} has changed since {self.name} was loaded, so its kernels may mix old and new code: "
                    "call opkit.load again, or restart",
                    RuntimeWarning,
                    stacklevel=1,
                )

    def symbol(self, constant: str) -> str:
        """A name that cuda_kernel.py declares."""
        value = getattr(self.cuda, constant, None)
        if value is None:
            raise FolderError(f"{self.folder / 'cuda_kernel.py'} does not define {constant}")
        if not (isinstance(value, str) and value.isascii() and value.isidentifier()):
            raise FolderError(f"{self.declared_at(constant)}: {constant} must be a C identifier, not {value!r}")
        return value

    def declared_at(self, constant: str) -> str:
        path = self.folder / "cuda_kernel.py"
        line = _first_line(path, rf"^{constant}\b")
        return f"{path}:{line}" if line else str(path)

    def cpu_function(self, name: str, arguments: Sequence[str] | None = None) -> Callable[..., Any]:
        """A function of cpu_kernel.py, which must take `arguments` by position."""
        function: Callable[..., Any] | None = getattr(self.cpu, name, None)
        if not callable(function):
            raise FolderError(f"{self.folder / 'cpu_kernel.py'} does not define {name}()")
        if arguments is not None and inspect.isfunction(function):
            try:
                inspect.signature(function).bind(*arguments)
            except TypeError:
                raise FolderError(
                    f"{function.__code__.co_filename}:{function.__code__.co_firstlineno}: "
                    f"by what mod.py declares, {name} must take ({', '.join(arguments)})"
                ) from None
        return function


class Unfiled(Source):
    """The source of an op that has no folder, but only a `forward`. `identity` tells it from every other."""

    def __init__(self, name: str, forward: Callable[..., Any], identity: str, origin: str) -> None:
        self.name = self.ptx = name
        self.digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
        self.namespace, self.folder = f"opkit_{self.digest}", Path(f"/opkit-generated/{name}-{self.digest}")
        self.missing, self.generated, self._kernel_text = ("cuda_kernel.py", "op.cu"), {}, None
        self.cpu, self.cuda = ModuleType(name), usual_symbols(self.folder, name)
        vars(self.cpu).update(forward=forward, __file__=origin)


def usual_symbols(folder: Path, name: str) -> ModuleType:
    module = ModuleType("cuda_kernel")
    vars(module).update(PTX=name, FORWARD=f"{name}_forward", BACKWARD=f"{name}_backward")
    module.__file__ = str(folder / "cuda_kernel.py")
    return module


def is_op_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) is not None


def op_names_in(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if is_op_name(path.name) and (path / "mod.py").is_file())


def check_folder(folder: Path) -> None:
    if missing := [name for name in FILES[:2] if not (folder / name).is_file()]:
        raise FolderError(f"{folder} lacks {' and '.join(missing)}: an op folder needs mod.py and cpu_kernel.py")
    if folder.name.startswith("_"):  # a template
        return
    own_name = f"(?!{re.escape(folder.name)})" if folder.name.startswith(f"{PLACEHOLDER}_") else ""
    for name in FILES:
        if line := _first_line(folder / name, rf"\b{own_name}{PLACEHOLDER}(\b|_)"):
            raise FolderError(
                f"{folder / name}:{line} still holds the template's placeholder {PLACEHOLDER!r}: "
                "give the folder the op's name, and put that name in its place in all four files"
            )


def _first_line(path: Path, pattern: str) -> int | None:
    lines = path.read_text("utf-8-sig", errors="replace").splitlines() if path.is_file() else []
    return next((number for number, line in enumerate(lines, 1) if re.search(pattern, line)), None)


def path_tag(folder: Path) -> str:
    return hashlib.sha256(bytes(folder)).hexdigest()[:8]


def enclosing_packages(folder: Path) -> list[Path]:
    """The Python packages around an op folder, outermost first; none for a loose one."""
    packages: list[Path] = []
    for parent in folder.parents:
        if not (parent.name.isidentifier() and (parent / "__init__.py").is_file()):
            break
        packages.insert(0, parent)
    return packages


def package_name(folder: Path) -> str:
    """The name that the folder's modules live under: their real one if it can be imported, else one made up."""
    packages = enclosing_packages(folder)
    if packages and folder.name.isidentifier():
        spec = importlib.util.find_spec(packages[0].name)
        if spec and spec.origin and Path(spec.origin).resolve().parent == packages[0]:
            return ".".join(path.name for path in (*packages, folder))
    name = f"_opkit_folder_{path_tag(folder)}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return name


class _SourceOnlyLoader(SourceFileLoader):
    """A .pyc is trusted by size and whole seconds, so it would hide a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def import_enclosing_packages(folder: Path) -> None:
    """A package that imports its ops must do so first, or a relative import in mod.py would meet it half run."""
    if parent := package_name(folder).rpartition(".")[0]:
        with suppress(Exception, SystemExit):  # an op that needs the package raises the same error when it is run
            importlib.import_module(parent)


def _forget_modules(folder: Path) -> None:
    """Have the next import of any module in the folder read its source again."""
    package = package_name(folder)
    for name in [name for name in list(sys.modules) if name.startswith(f"{package}.")]:
        vars(sys.modules.get(package, ModuleType(""))).pop(name.removeprefix(f"{package}."), None)
        del sys.modules[name]
    sys.path_importer_cache[str(folder)] = FileFinder(str(folder), (_SourceOnlyLoader, [".py"]))


def run_afresh(folder: Path) -> ModuleType:
    """Run the folder's mod.py, and all that it imports from the folder, whatever has run before."""
    package = package_name(folder)
    if earlier := sys.modules.get(f"{package}.mod"):
        _name_after_path(earlier, folder)
    _forget_modules(folder)
    module = run_file(folder, "mod")
    if "." not in package:
        _name_after_path(module, folder)
    return module


def _name_after_path(module: ModuleType, folder: Path) -> None:
    """For a mod.py that no import would find. pickle and torch.compile both look a function's module up by name."""
    if folder_named(module.__name__):
        return
    names = (f"{_PICKLED}{bytes(folder).hex()}_{serial}" for serial in _serials)
    name = next(name for name in names if name not in sys.modules)
    for value in vars(module).values():
        if (inspect.isfunction(value) or inspect.isclass(value)) and value.__module__ == module.__name__:
            value.__module__ = name
    module.__name__, sys.modules[name] = name, module


def folder_named(module: str) -> Path | None:
    found = re.fullmatch(rf"{_PICKLED}((?:[0-9a-f]{{2}})+)_\d+", module)
    return Path(os.fsdecode(bytes.fromhex(found[1]))) if found else None


def run_file(folder: Path, stem: str) -> ModuleType:
    name, path = f"{package_name(folder)}.{stem}", folder / f"{stem}.py"
    loader = _SourceOnlyLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        sys.modules.pop(name, None)
        if isinstance(error, OpkitError):
            raise
        raise FolderError(describe_failure(error, folder) or f"{path}: {error}") from error
    return module


def import_op(package: str, folder: Path) -> ModuleType:
    """The folder's mod.py, as the module that an ordinary import gives."""
    check_folder(folder)
    name = f"{package}.{folder.name}.mod"
    try:
        return importlib.import_module(name)
    except OpkitError:
        raise
    except (Exception, SystemExit) as error:
        place = describe_failure(error, folder.parents[package.count(".")])
        raise FolderError(place or f"{name}: {describe_error(error)}") from error


def describe_failure(error: BaseException, folder: Path) -> str | None:
    """An exception as one line that starts with the innermost place in the folder that it passed."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if folder in Path(frame.filename).parents]
    return f"{frames[-1].filename}:{frames[-1].lineno}: {type(error).__name__}: {error}" if frames else None
