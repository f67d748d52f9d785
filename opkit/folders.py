"""Where pickle finds what `opkit.load` returned: importing `opkit.folders.NAME` loads the folder that NAME spells."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from opkit.core.discovery import open_folder
from opkit.core.folder.source import folder_named
from opkit.errors import FolderError

__path__: list[str] = []


class _Folders(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if folder_named(name) else None

    def exec_module(self, module: ModuleType) -> None:
        folder = folder_named(module.__name__)
        if folder is None or not folder.is_dir():
            raise FolderError(f"this pickle holds the op that was loaded from {folder}, and no such folder is here")
        sys.modules[module.__name__] = open_folder(folder).module


sys.meta_path.append(_Folders())
