name: GPU

# Not on pull requests, which would run anyone's code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    # Set this repository variable once a runner exists, or pushes would queue for it.
    if: github.event_name == 'workflow_dispatch' || vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    env:
      JAX_PLATFORMS: cuda,cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: scripts/set-up test && .venv/bin/python -m pip install 'jax[cuda13]'
      - run: .venv/bin/python scripts/gpu-check
      - if: always()
        run: cat build/gpu-check.md >> "$GITHUB_STEP_SUMMARY"
