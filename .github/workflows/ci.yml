name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    name: Lint and types
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: scripts/lint

  test:
    name: Python ${{ matrix.python }}, ${{ matrix.jax }}
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.14", "3.15"]
        # The oldest that is supported, and the newest.
        jax: ["jax==0.11.2", "jax"]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: echo "$JAX_REQUIREMENT" > "$PIP_CONSTRAINT" && scripts/test -m ''
        env:
          PYTHON: python
          JAX_REQUIREMENT: ${{ matrix.jax }}
          PIP_CONSTRAINT: ${{ runner.temp }}/constraints.txt

  upstream:
    name: Upstream's JAX suite
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: ./.github/actions/check-out-upstream
      - run: scripts/upstream-tests build/upstream --numprocesses logical

  export:
    name: Each exported commit
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - uses: ./.github/actions/check-out-upstream
      - run: |
          git -C build/upstream config user.name CI
          git -C build/upstream config user.email ci@example.invalid
          scripts/export-branch build/upstream --check

  docs:
    name: Manual
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: scripts/docs
      - uses: actions/upload-artifact@v7
        with:
          name: manual
          path: doc/_build/html
