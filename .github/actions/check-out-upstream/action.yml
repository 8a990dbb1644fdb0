name: Check out upstream
description: Check out upstream at the pinned tag, under build/upstream.
runs:
  using: composite
  steps:
    - id: pin
      shell: bash
      working-directory: scripts/fork
      run: python -c 'import overlay; print(f"version={overlay.get_pinned_version()}")' >> "$GITHUB_OUTPUT"
    - uses: actions/checkout@v7
      with:
        repository: pymc-devs/pytensor
        ref: rel-${{ steps.pin.outputs.version }}
        path: build/upstream
        persist-credentials: false
