import functools

import pytest

import opkit
from tests.effects.samples import write_op


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """From a name in samples.py to its op's function."""
    directory = tmp_path_factory.mktemp("effects")
    return functools.cache(lambda name: opkit.load(write_op(directory, name)))
