"""A snapshot of all the text that one compilation reads.

The compiler is given the snapshot, never the user's files. So the cache key describes exactly what was compiled
even if a file is saved mid-build, and no compiler meets a BOM or an awkward path. `#line` keeps errors pointing
at the originals.
"""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from opkit.build.cache import digest
from opkit.build.unit import INCLUDE_DIR, Unit
from opkit.errors import BuildError

GENERATED = "opkit-generated"

# Conditions are not evaluated: a header that is named but unused costs at most a needless rebuild.
_INCLUDE = re.compile(rb'(^[ \t]*#[ \t]*include[ \t]*|__has_include[ \t]*\([ \t]*)("[^"\n]+"|<[^>\n]+>)', re.MULTILINE)
_COMPUTED_INCLUDE = re.compile(rb"^[ \t]*#[ \t]*include(?=[ \t]+[A-Za-z_])", re.MULTILINE)
_LINE_DIRECTIVE = re.compile(rb"^#line .*$", re.MULTILINE)

_substitutes: dict[str, bytes] = {}


@contextmanager
def substituted(path: str, text: bytes) -> Iterator[None]:
    """Every build in this process takes `text` for the file at `path`, which is spelt as in a snapshot."""
    _substitutes[path] = text
    try:
        yield
    finally:
        del _substitutes[path]


@dataclass
class SourceFile:
    path: str
    text: bytes
    links: dict[bytes, int] = field(default_factory=dict)  # each include, as spelt, to its place in the snapshot


@dataclass(frozen=True)
class Snapshot:
    files: list[SourceFile]
    roots: int  # the first files are compiled in order; the rest are the headers that they reach

    def content_hash(self) -> str:
        """A hash that depends neither on where the files are nor on their line endings."""
        return digest(*(_text_hash(file.text) + repr(file.links) for file in self.files))

    def has_outside_headers(self) -> bool:
        """Whether it includes a header that the compiler must find."""
        return any(spelling not in file.links for file in self.files for spelling in _includes(file.text))

    def write(self, folder: Path, main: str) -> list[str]:
        """Write the translation unit `main` into `folder`, and return the names of the headers written beside it."""
        folder.mkdir()
        names = [f"{index}.h" for index in range(len(self.files))]
        for name, file in zip(names, self.files, strict=True):
            (folder / name).write_bytes(_relinked(file))
        (folder / main).write_text("".join(f'#include "{name}"\n' for name in names[: self.roots]))
        return names


class Reader:
    """Takes snapshots. It reads each file once, so all the units of a build see the same text."""

    def __init__(self) -> None:
        self._texts: dict[str, bytes | None] = dict(_substitutes)

    def snapshot(self, unit: Unit) -> Snapshot:
        source = os.path.abspath(unit.source)
        text = self._read(source) if unit.text is None or source in _substitutes else unit.text.encode()
        if text is None:
            raise BuildError(f"{unit.op}: {source} does not exist")
        search = [str(INCLUDE_DIR), os.path.dirname(source)]
        files = [SourceFile(GENERATED, unit.prelude.encode(errors="surrogateescape")), SourceFile(source, text)]
        if unit.epilogue:
            files.append(SourceFile(GENERATED, unit.epilogue.encode(errors="surrogateescape")))
        snapshot = Snapshot(files, roots=len(files))

        places = {source: 1}
        for file in files:  # grows as headers are found
            for spelling in _includes(file.text):
                if header := self._find(spelling, os.path.dirname(file.path), search):
                    if header.path not in places:
                        places[header.path] = len(files)
                        files.append(header)
                    file.links[spelling] = places[header.path]
        return snapshot

    def _find(self, spelling: bytes, beside: str, search: Sequence[str]) -> SourceFile | None:
        """The header that an include names; None for the compiler's own, which its version stands for."""
        name = os.fsdecode(spelling[1:-1])
        for folder in [beside, *search] if beside and spelling.startswith(b'"') else search:
            path = os.path.join(folder, name)
            # Only the file system knows where ".." leads from a linked folder.
            path = os.path.realpath(path) if ".." in name else os.path.normpath(path)
            if (text := self._read(path)) is not None:
                return SourceFile(path, text)
        return None

    def _read(self, path: str) -> bytes | None:
        if path not in self._texts:
            try:
                with open(path, "rb", buffering=0) as file:
                    self._texts[path] = _normalised(file.read())
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                self._texts[path] = None
            except OSError as error:
                raise BuildError(f"cannot read {path}: {error.strerror}") from None
        return self._texts[path]


def _normalised(text: bytes) -> bytes:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


@lru_cache(maxsize=1024)
def _includes(text: bytes) -> tuple[bytes, ...]:
    return tuple(spelling for _, spelling in _INCLUDE.findall(text))


@lru_cache(maxsize=1024)
def _text_hash(text: bytes) -> str:
    return digest(_LINE_DIRECTIVE.sub(b"", text))  # a generated prelude may name the folder in these


def _relinked(file: SourceFile) -> bytes:
    def relink(include: re.Match[bytes]) -> bytes:
        place = file.links.get(include[2])
        return include[0] if place is None else include[1] + b'"%d.h"' % place

    text = _INCLUDE.sub(relink, file.text)
    text = _COMPUTED_INCLUDE.sub(b"#error opkit tracks only headers that are named directly, not by the macro", text)
    path = os.fsencode(file.path).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\n", b"\\n")
    return b'#line 1 "%s"\n%s\n' % (path, text)
