"""Making a new op folder from a template."""

import keyword
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import opkit
from opkit.core.folder.packages import BUILTIN_DIR
from opkit.core.folder.source import FILES, PLACEHOLDER, is_op_name
from opkit.errors import UsageError

_DEFAULT_KIND = "elementwise"


def _templates() -> dict[str, Path]:
    folders = sorted(BUILTIN_DIR.glob("_template*"))
    return {folder.name.removeprefix("_template").lstrip("_") or _DEFAULT_KIND: folder for folder in folders}


def kinds() -> list[str]:
    return list(_templates())


def new_op(name: str, directory: Path, kind: str = _DEFAULT_KIND) -> Path:
    """Copy the template of `kind` to directory/name, with `name` for its placeholder. Nothing is overwritten."""
    if kind not in kinds():
        raise UsageError(f"there is no {kind!r} template; the kinds are {', '.join(kinds())}")
    texts = {file: (_templates()[kind] / file).read_text("utf-8") for file in FILES}
    with make_folder(
        name, directory, {file: text.replace(PLACEHOLDER, name) for file, text in texts.items()}
    ) as folder:
        return folder


@contextmanager
def make_folder(name: str, directory: Path, texts: Mapping[str, str]) -> Iterator[Path]:
    """Make directory/name with these files, and remove it again if the block fails."""
    folder = Path(directory).expanduser() / name
    _check_name(name, folder, texts["mod.py"])
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        raise UsageError(f"the name {name!r} is taken: {folder} exists already") from None
    try:
        for file, text in texts.items():
            (folder / file).write_text(text, "utf-8")
        yield folder
    except BaseException:
        shutil.rmtree(folder)
        raise


def _check_name(name: str, folder: Path, module_text: str) -> None:
    if not is_op_name(name) or keyword.iskeyword(name):
        raise UsageError(
            f"{name!r} cannot name an op: use an identifier that is no keyword, starts with a letter, "
            "and holds only ASCII letters, digits and underscores"
        )
    if name == PLACEHOLDER:
        raise UsageError(f"{name!r} is the template's placeholder; choose a name of your own")
    if name.startswith("test_"):
        raise UsageError(f"{name!r} cannot name an op: functions that start with test_ are its tests")
    imported = " ".join(line for line in module_text.splitlines() if line.startswith(("import ", "from ")))
    if name in imported.replace(",", " ").split():
        raise UsageError(f"the name {name!r} is taken: the template's mod.py imports it")
    if folder.parent.resolve() == BUILTIN_DIR and name in opkit.RESERVED_NAMES:
        raise UsageError(f"the name {name!r} is taken: opkit.{name} exists already")
