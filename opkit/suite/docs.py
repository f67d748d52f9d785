"""Rewrites the tables of a Markdown page from stored results, and names the pictures that it shows."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from opkit.bench.pictures import Picture
from opkit.bench.results import Row, is_chosen
from opkit.bench.tables import measured_on, missed_markdown, summary_markdown
from opkit.errors import UsageError

OPENING = re.compile(r"<!-- bench:(.*?)-->")
CLOSING = "<!-- /bench -->"
VIEWS = ("show", "picture", "overview")  # a marker takes at most one, in place of its table


@dataclass(frozen=True)
class _Block:
    """What a marker asks for."""

    text: str
    rows: list[Row]
    newline: str
    picture: Picture | None


def render(page: Path, ops: Mapping[str, Sequence[Row]]) -> str:
    """The page's text, with new tables between its markers."""
    parts = _parse(page, ops)
    blocks = [part for part in parts if isinstance(part, _Block) and part.rows]
    # A page from one setting names it once, in its first block.
    whole_page = measured_on([row for block in blocks for row in block.rows])
    result = []
    for part in parts:
        if isinstance(part, str):
            result.append(part)
            continue
        settings = measured_on(part.rows) if len(whole_page) != 1 else whole_page if part is blocks[0] else []
        text = "\n\n".join(filter(None, [part.text, *settings]))
        result.append(f"\n{text}\n\n".replace("\n", part.newline))
    return "".join(result)


def pictures_of(page: Path, ops: Mapping[str, Sequence[Row]]) -> list[Picture]:
    return [part.picture for part in _parse(page, ops) if isinstance(part, _Block) and part.picture]


def _parse(page: Path, ops: Mapping[str, Sequence[Row]]) -> list[str | _Block]:
    """The lines to keep, and a block after each marker."""
    try:
        lines = page.read_bytes().decode().splitlines(keepends=True)
    except (FileNotFoundError, IsADirectoryError, UnicodeDecodeError):
        raise UsageError(f"{page} is not a Markdown file") from None
    parts: list[str | _Block] = []
    open_at, found = None, False
    for number, line in enumerate(lines, 1):
        if opening := OPENING.fullmatch(line.strip()):
            if open_at is not None:
                break
            open_at, found = number, True
            newline = "\r\n" if line.endswith("\r\n") else "\n"
            parts += [line, _block(*_words(opening[1], f"{page}:{number}"), ops, page.parent, newline)]
        elif open_at is None or line.strip() == CLOSING:
            open_at = None
            parts.append(line)
    if open_at is not None:
        raise UsageError(f"{page}:{open_at}: this marker has no {CLOSING}")
    if not found:
        raise UsageError(f"{page} has no line `<!-- bench: OP ... -->`, so there is nowhere to put a table")
    return parts


def _words(marker: str, where: str) -> tuple[list[str], dict[str, list[str]]]:
    """The names of ops, and the values of each option."""
    wrong = UsageError(
        f'{where}: a marker takes names of ops, only="TEXT", without="TEXT", '
        "and one of show=missed, picture=FILE.png and overview=FILE.png"
    )
    names: list[str] = []
    options: dict[str, list[str]] = {key: [] for key in ("only", "without", *VIEWS)}
    try:
        for word in shlex.split(marker):
            key, is_option, text = word.partition("=")
            (options[key] if is_option else names).append(text if is_option else word)
    except (ValueError, KeyError):
        raise wrong from None
    if sum(len(options[view]) for view in VIEWS) > 1 or options["show"] not in ([], ["missed"]):
        raise wrong
    if not all(file.endswith(".png") for file in options["picture"] + options["overview"]):
        raise wrong
    return names, options


def _block(
    names: list[str], options: dict[str, list[str]], ops: Mapping[str, Sequence[Row]], folder: Path, newline: str
) -> _Block:
    stored = (row for name in names or ops for row in ops.get(name, ()))
    rows = [row for row in stored if is_chosen(row.op, row.label, options["only"], options["without"])]
    measured = list(dict.fromkeys(row.op for row in rows))
    picture = None
    if files := options["picture"] + options["overview"]:
        picture = Picture(folder / files[0], rows, overview=bool(options["overview"]))
        text = f"![GPU time of {', '.join(measured)}]({quote(files[0])})" if picture.panels else ""
    else:
        text = missed_markdown(rows) if options["show"] else summary_markdown(rows)
    if unmeasured := [name for name in names if name not in measured]:
        text = f"{text}\n\nNot measured: {', '.join(unmeasured)}.".lstrip()
    return _Block(text, rows, newline, picture)
