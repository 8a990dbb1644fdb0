# The fork with JAX on an NVIDIA GPU. JAX's wheels bring CUDA; the driver must support CUDA 13.
#   conda env create --file conda-envs/environment-cuda.yml
name: pytensor-dyn-cuda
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
      - jax[cuda13]
