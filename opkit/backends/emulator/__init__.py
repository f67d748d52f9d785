"""The backend that runs an op's PTX on the CPU. The interpreter itself is the C++ in runtime/."""

from opkit.backends.emulator.checked import checked_environment, sanitizer_summary
from opkit.backends.emulator.device import Emulator, emulator

__all__ = ["Emulator", "checked_environment", "emulator", "sanitizer_summary"]
