"""Which kernel a triangle module runs: the one that the call names, else the environment's, else opkit's."""

import os
from dataclasses import dataclass

from opkit.errors import UsageError


@dataclass(frozen=True)
class Switch:
    argument: str  # the environment variable has this name in capitals
    values: tuple[str, ...]

    def choose(self, given: str | None = None) -> str:
        source = self.argument
        if given is None:
            source = self.argument.upper()
            given = os.environ.get(source, "").strip() or "opkit"
        if isinstance(given, str) and (value := given.strip().lower()) in self.values:
            return value
        raise UsageError(f"{source}={given!r} names no kernel; use one of {', '.join(map(repr, self.values))}")


ATTENTION = Switch("triangle_attention", ("opkit", "triattention", "cuequivariance", "deepspeed", "torch"))
MULTIPLICATION = Switch("triangle_multiplicative", ("opkit", "cuequivariance", "torch"))
