"""The generated files follow the code."""

import opkit.nn
from opkit.core.declare.dtypes import header
from opkit.core.discovery import builtin_names
from scripts.write_dtypes import HEADER
from scripts.write_reference import REFERENCE, reference


def test_the_reference_is_current_and_whole():
    text = reference()
    assert REFERENCE.read_text() == text, "run `python -m scripts.write_reference`"
    names = [*builtin_names(), *opkit.nn.__all__]
    assert [name for name in names if f"| `{name}(" not in text and f"### {name}\n" not in text] == []


def test_the_header_of_dtypes_is_current():
    assert HEADER.read_text() == header(), "run `python -m scripts.write_dtypes`"
