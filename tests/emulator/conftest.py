import pytest

from opkit.backends.emulator import emulator
from tests.emulator.kernels import Kernels


@pytest.fixture(scope="session")
def kernels_of(tmp_path_factory):
    return lambda text, exact_arch=None: Kernels(tmp_path_factory.mktemp("op"), text, exact_arch)


@pytest.fixture(scope="module")
def kernels(request, kernels_of):
    """The kernels in the test module's SOURCE."""
    return kernels_of(request.module.SOURCE, getattr(request.module, "EXACT_ARCH", None))


@pytest.fixture(params=["forward", "reversed"])
def either_order(request):
    with emulator().thread_order(request.param):
        yield
