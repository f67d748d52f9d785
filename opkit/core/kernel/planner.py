"""The second half of a family: its compilations, and its launches for one layout."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opkit.backends.device import Device
from opkit.build.unit import Unit
from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors
from opkit.core.declare.layout import Layout
from opkit.core.folder.source import Unfiled


class Planner(ABC):
    runs_authors_code = False

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.used: dict[tuple[object, ...], Unit] = {}
        self._alone: dict[Unit, Unit] = {}

    def unit(self, *variant: Any) -> Unit:
        """The compilation for one variant. It stays the same object, so that backends can keep it loaded."""
        if variant not in self.used:
            self.declaration.source.warn_if_kernel_edited()
            unit, text = self.make_unit(*variant), self.declaration.source.generated.get("op.cu")
            self.used[variant] = unit if text is None else replace(unit, text=text)
        return self.used[variant]

    def unit_with(self, symbol: str, *variant: Any) -> Unit:
        """One that holds this kernel. Nobody builds ahead for an op with no folder, so it compiles no other."""
        unit = self.unit(*variant)
        if isinstance(self.declaration.source, Unfiled):
            alone = replace(unit, prelude=f'#define OPKIT_ONLY "{symbol}"\n{unit.prelude}')
            return self._alone.setdefault(alone, alone)
        return unit

    def settings(self) -> tuple[Any, ...]:
        """Those of torch that the launches depend on."""
        return ()

    def probes(self) -> list[Unit]:
        """Compilations that planning reads, and never launches. Prebuilt PTX must hold them too."""
        return []

    @abstractmethod
    def make_unit(self, *variant: Any) -> Unit: ...

    @abstractmethod
    def units(self) -> list[Unit]:
        """Every variant."""

    @abstractmethod
    def plan(self, direction: str, device: Device, frame: Any, reads: Tensors, scalars: Scalars) -> Plan:
        """The launches of "FORWARD" or "BACKWARD" for every call laid out as this one. `frame` is the family's."""


def zeros_plan(layouts: Sequence[Layout | None]) -> Plan:
    """For a pass with nothing to launch."""
    return lambda reads, scalars: [layout and layout.empty().zero_() for layout in layouts]
