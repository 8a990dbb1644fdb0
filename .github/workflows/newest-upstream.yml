name: Newest upstream

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      # The log shows what changed in the files that we edit or replace.
      - run: scripts/move-pin --yes latest
      - uses: ./.github/actions/check-out-upstream
      - run: scripts/upstream-tests build/upstream --numprocesses logical
      - name: Run our tests, which need a PyMC that accepts this release
        if: ${{ !cancelled() }}
        run: |
          sed -i 's/"pymc==[^"]*"/"pymc"/' pyproject.toml
          scripts/test -m ''
