"""A custom op with a counted axis: what it may declare, and the `t` through which its forward tells the size."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from opkit.core.custom.call import Call
from opkit.core.custom.rule import Resolved
from opkit.core.declare.declaration import Declaration, Tensors
from opkit.core.declare.layout import Layout
from opkit.errors import FolderError


def problems(op: Declaration, counted: Sequence[str], independent: Sequence[str]) -> Iterator[str]:
    """What is wrong with the declaration."""
    for axis in counted:
        named = f"the axis {axis} is counted, so"
        if inputs := [name for name, spec in op.tensors.items() if axis in spec.axes]:
            yield f"{named} the input {inputs[0]} cannot have it"
        if independent or any(spec.leading for spec in op.specs.values()):
            yield f'{named} the op can have no "..." and no independent axis: each slice would have its own count'
        if "found" in (*op.specs, *op.scalars):
            yield f"{named} opkit needs the name found for itself"
        if hasattr(op.source.cpu, "native_forward"):
            yield f"{named} cpu_kernel.py cannot have a native_forward; name it fast_forward"
        is_saved = any(axis in op.specs[name].axes for name in (*op.saves, *op.statistics))
        if not is_saved and not all(axis in op.specs[name].axes for name in op.incoming):
            yield f"{named} backward must be able to read its size: save a result that has it"


class CountingCall(Call):
    """The results with a counted axis exist once `found` has been told its size."""

    def __init__(self, values: dict[str, Any], frame: Resolved, reads: Tensors, where: str) -> None:
        super().__init__(values, {}, frame.op.specs, frame.op.mutates)
        self._reads, self._where = reads, where
        self._settle(frame)

    def _settle(self, frame: Resolved) -> None:
        self._frame, self.sizes = frame, frame.sizes
        layouts = zip(frame.results, frame.layouts(self._reads), strict=True)
        self._targets: dict[str, Layout] = {name: each for name, each in layouts if each and not self._lacks(name)}

    def _lacks(self, name: str) -> list[str]:
        return [axis for axis in self._frame.uncounted if axis in self._specs[name].axes]

    def __getattr__(self, name: str) -> Any:
        if name in self._frame.results and (axes := self._lacks(name)):
            raise FolderError(f"{self._where} read t.{name} before it called t.found({axes[0]}=...)")
        return super().__getattr__(name)

    def found(self, **counts: int | Tensor) -> None:
        """Give counted axes their sizes. Reading one from a tensor waits for the GPU."""
        sizes = {}
        for axis, count in counts.items():
            if axis not in self._frame.uncounted:
                raise FolderError(f"{self._where}: t.found got {axis}, which is not an axis that is yet to be counted")
            size = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
            if type(size) is not int or size < 0:
                raise FolderError(f"{self._where}: t.found needs one integer of 0 or more for {axis}, not {size!r}")
            sizes[axis] = size
        self._settle(self._frame.with_sizes(sizes))


def require_found(call: CountingCall) -> None:
    if axes := call._frame.uncounted:
        raise FolderError(f"{call._where} ended without calling t.found({axes[0]}=...)")
