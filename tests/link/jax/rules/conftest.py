import pytest

import pytensor


@pytest.fixture(autouse=True)
def disable_c_compiler():
    # An `OpFromGraph` would compile its inner graph to C, whatever the outer mode.
    with pytensor.config.change_flags(cxx=""):
        yield
