from pytensor.link.jax.version import JAX_REQUIREMENT
from tests.fork.conftest import ROOT


def test_setup_declares_supported_jax_versions():
    assert f'JAX_REQUIREMENT = "{JAX_REQUIREMENT}"' in (ROOT / "setup.py").read_text()
