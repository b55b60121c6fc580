name: Install the SDPA harness
description: Installs the harness of this very commit for the reusable workflow, and sets SDPA_PYTHON.
runs:
  using: composite
  steps:
    - shell: bash
      env:
        CONTAINER: ${{ job.container.id }}
      run: python3 "$GITHUB_ACTION_PATH/install.py"
