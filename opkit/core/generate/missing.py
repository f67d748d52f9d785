"""Puts the parts that opkit has generated for a folder into it."""

import ast
import codecs
import io
import os
import re
import shutil
import tokenize
from contextlib import ExitStack
from pathlib import Path

from opkit.core.discovery import open_folder
from opkit.core.folder.source import PLACEHOLDER, Source
from opkit.core.graph import python
from opkit.errors import FolderError


def write_missing(source: Source) -> list[str]:
    """For an element-wise or row-wise op. Returns the files that it made or added to; a failure leaves none changed."""
    if source.missing and source.ptx == PLACEHOLDER and not source.folder.name.startswith("_"):
        raise FolderError(f"{source.folder}: its kernels take the folder's name, so rename it to the op's")
    texts = {name: source.generated[name] if name == "op.cu" else _symbols(source) for name in source.missing}
    written = list(texts)
    with ExitStack() as undo:
        for name, text in texts.items():
            with open(source.folder / name, "xb") as file:
                undo.callback((source.folder / name).unlink)
                file.write(text.encode())
        if function := source.generated.get("cpu_kernel.py"):
            path = (source.folder / "cpu_kernel.py").resolve()
            before = path.read_bytes()
            _replace(path, _extended(before, function, _lacking_imports(source, function)))
            undo.callback(_replace, path, before)
            written.insert(0, "cpu_kernel.py")
        if written:
            _require_same_reductions(source, open_folder(source.folder).op.source)
        undo.pop_all()
    return written


def _symbols(source: Source) -> str:
    lines = [f'{name} = "{source.symbol(name)}"\n' for name in ("PTX", "FORWARD", "BACKWARD")]
    if counts := getattr(source.cuda, "REDUCTIONS", None):
        lines.append(f"REDUCTIONS = {counts[0]}, {counts[1]}  # delete this line, and opkit counts those of op.cu\n")
    return "".join(lines)


def _require_same_reductions(before: Source, after: Source) -> None:
    """An author's count is ignored while op.cu is generated, and believed once that is a file."""
    needed = getattr(before.cuda, "REDUCTIONS", None)
    if needed and getattr(after.cuda, "REDUCTIONS", None) not in (None, needed):
        raise FolderError(
            f"{after.declared_at('REDUCTIONS')}: the generated op.cu makes {needed[0]} and {needed[1]} reductions; "
            "write those counts, or delete the line"
        )


def _lacking_imports(source: Source, function: str) -> list[str]:
    lacking = []
    for line in python.imports(function):
        name, imported = line.split()[-1], dict[str, object]()
        exec(line, imported)
        if not hasattr(source.cpu, name):
            lacking.append(line)
        elif getattr(source.cpu, name) is not imported[name]:
            raise FolderError(f"{source.cpu.__file__}: the derivative needs `{line}`, so rename the file's own {name}")
    return lacking


def _extended(data: bytes, function: str, imports: list[str]) -> bytes:
    """Every byte of `data` stays. What is added has its encoding and line ending."""
    encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0].removesuffix("-sig")
    newline = found[0].decode() if (found := re.search(rb"\r\n|\r|\n", data)) else "\n"

    def encoded(text: str) -> bytes:
        return text.replace("\n", newline).encode(encoding, "backslashreplace")

    mark = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
    lines = data.removeprefix(mark).splitlines(keepends=True)
    if not lines[-1].endswith((b"\r", b"\n")):
        lines[-1] += encoded("\n")
    for line in imports:
        place, after_import = _place_of_import(lines, line)
        crowded = place < len(lines) and re.match(rb"(?!import |from )\S", lines[place])
        apart = after_import and line.startswith("from opkit")
        lines.insert(place, encoded("\n" * apart + f"{line}\n" + "\n\n" * bool(crowded)))
    blank = next(count for count, line in enumerate(reversed(lines)) if line.strip())
    return b"".join([mark, *lines, encoded("\n" * (2 - blank) + function)])


def _place_of_import(lines: list[bytes], wanted: str) -> tuple[int, bool]:
    """The index for a new import among the file's first ones, and whether it follows one of them."""
    # A coding line counts only among the first two.
    place = max((i + 1 for i, line in enumerate(lines[:2]) if re.match(rb"#!|\s*#.*coding[:=]", line)), default=0)
    module, after_import = ast.parse(b"".join(lines)), False
    for index, node in enumerate(module.body):
        is_import = isinstance(node, ast.Import | ast.ImportFrom)
        if not (is_import or (index == 0 and ast.get_docstring(module) is not None)):
            break
        if wanted == "import torch" and re.match(r"(from|import) torch\b", ast.unparse(node)):
            return node.lineno - 1, after_import
        place, after_import = node.end_lineno or node.lineno, is_import
    return place, after_import


def _replace(path: Path, data: bytes) -> None:
    if not os.access(path, os.W_OK):
        raise FolderError(f"cannot add the derivative to {path}: it is read-only")
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(data)
        shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
