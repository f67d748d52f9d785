"""Pictures of results as files: what each holds, and whether it can be written. matplotlib is imported only to draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from opkit.bench import store
from opkit.bench.results import Row
from opkit.bench.series import Group, Panel, groups_of
from opkit.build.cache import write_atomically
from opkit.errors import MissingLibraryError, UsageError

SOFTWARE = "opkit bench"  # in a PNG's metadata, it tells opkit's own pictures from those that must be kept


@dataclass(frozen=True)
class Picture:
    path: Path
    rows: Sequence[Row]
    overview: bool = False  # one panel for each op: the last pass of its longest series

    @property
    def panels(self) -> list[list[Panel]]:
        """Line by line."""
        groups = groups_of(self.rows)
        if not self.overview:
            return [[(group, name) for name in _passes(group)] for group in groups]
        longest = [
            max((group for group in groups if group.rows[0].op == op), key=lambda group: len(group.sizes))
            for op in dict.fromkeys(group.rows[0].op for group in groups)
        ]
        panels = [(group, _passes(group)[-1]) for group in longest]
        return [panels[start : start + 2] for start in range(0, len(panels), 2)]


def _passes(group: Group) -> list[str]:
    return list(dict.fromkeys(name for row in group.rows for name in row.passes))


def check(paths: Sequence[Path]) -> None:
    """Fail now, and not after a run."""
    for path in paths:
        try:
            import_module("matplotlib")
        except ImportError as error:
            raise MissingLibraryError(f"drawing {path} needs matplotlib ({error}): `pip install matplotlib`") from None
        if path.exists() and not (path.is_file() and f"Software\0{SOFTWARE}".encode() in path.read_bytes()):
            raise UsageError(f"{path} was not drawn by `opkit bench`, so it is kept; move it or name another place")
        store.check_writable(path)


def write(picture: Picture) -> None:
    from opkit.bench.drawing import png

    check([picture.path])
    write_atomically(picture.path.resolve(), png(picture.panels, SOFTWARE))
