"""Turning the emulator's checks on for a whole process, and reading that process's report."""

import os
import re

_MARKER = "OPKIT_EMULATOR_CHECKED"
_REPORT = re.compile(r"LaunchError: (\S+: .*(?:failed in|reached a result).*)", re.DOTALL)


def checked_environment() -> dict[str, str]:
    """The whole environment for a Python subprocess in which the backend "emulator" acts as "sanitized"."""
    return {**os.environ, _MARKER: "1"}


def in_checked_process() -> bool:
    return bool(os.environ.get(_MARKER))


def sanitizer_summary(stderr: str) -> str | None:
    """The fault and its source lines, if `stderr` is that of a process which a kernel's fault has ended."""
    report = _REPORT.search(stderr)
    return report[1].strip() if report else None
