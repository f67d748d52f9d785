"""A pytest plugin for test_wheel.py: each process must have taken opkit from the wheel that was just installed."""

import os
from importlib import metadata
from pathlib import Path

import pytest

import opkit

PLACE = "OPKIT_INSTALLED_IN"


def pytest_configure() -> None:
    (installed,) = metadata.distributions(name="opkit-torch", path=[os.environ[PLACE]])
    expected = Path(str(installed.locate_file("opkit/__init__.py")))
    if Path(opkit.__file__) != expected:
        raise pytest.UsageError(f"opkit was imported from {opkit.__file__}, not from {expected}")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line(f"opkit {opkit.__version__} was imported from the installed wheel: {opkit.__file__}")
