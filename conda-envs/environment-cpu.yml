# The fork with JAX on the CPU.
#   conda env create --file conda-envs/environment-cpu.yml
name: pytensor-dyn-cpu
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - numba
  - numpy
  - scikit-learn
  - scipy
  - pip
  # The path is this checkout. JAX comes from pip, as conda-forge's lags behind.
  - pip:
      - ..[jax]
