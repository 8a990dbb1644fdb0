"""The supported versions of JAX."""

MIN_JAX_VERSION = "0.11.2"
#: The upper bound guards the imports in `runtime.jax_internals`.
JAX_REQUIREMENT = f"jax>={MIN_JAX_VERSION},<0.13"


def check_jax_version() -> None:
    """Raise `ImportError` if the installed JAX is older than `MIN_JAX_VERSION`."""
    import jax

    if jax.__version_info__ < tuple(map(int, MIN_JAX_VERSION.split("."))):
        raise ImportError(
            f"PyTensor's JAX mode needs JAX {MIN_JAX_VERSION} or later, but JAX "
            f'{jax.__version__} is installed. Run: pip install "{JAX_REQUIREMENT}"'
        )
