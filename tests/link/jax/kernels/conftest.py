import jax
import pytest


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield
