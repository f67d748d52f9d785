"""What `patch` did to a model."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class PatchReport:
    """The dicts go by the names of `model.named_modules()`, in which the model itself is ""."""

    swapped: dict[str, str] = field(default_factory=dict)
    """The name of the class that each swapped module had."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each other module that opkit knows was left as it is."""
    unknown: dict[str, str] = field(default_factory=dict)
    """The class of each large module that opkit has no layer for, those with the most parameters first."""

    def __setstate__(self, state: dict[str, dict[str, str]]) -> None:
        vars(self).update({"unknown": {}, **state})  # pickles of opkit 0.1.0 lack it

    def __repr__(self) -> str:
        lines = [f"opkit swapped {len(self.swapped)} and left {len(self.left)} of the modules that it knows"]
        lines += [*_grouped("swapped", self.swapped), *_grouped("left", self.left)]
        return "\n".join([*lines, *_grouped("does not know", self.unknown)])


def _grouped(verb: str, details: dict[str, str]) -> Iterable[str]:
    """One line for each detail, since a model repeats its blocks dozens of times."""
    groups: dict[str, list[str]] = {}
    for name, detail in details.items():
        groups.setdefault(detail, []).append(name or "the model itself")
    for detail, (first, *others) in groups.items():
        yield f"  {verb} {first}{f' and {len(others)} more' if others else ''}: {detail}"
