# Both torch channels are compared with the platform's committed baseline, which is stable's. Nothing here updates it.
name: Nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  # PyTorch moves to a new ROCm or CUDA every few months, and an abandoned index keeps serving old wheels.
  stable-builds:
    uses: pytorch/test-infra/.github/workflows/generate_binary_build_matrix.yml@main
    with: { channel: release }
  nightly-builds:
    needs: stable-builds # The two share a concurrency group, so one would cancel the other.
    uses: pytorch/test-infra/.github/workflows/generate_binary_build_matrix.yml@main
    with: { channel: nightly }

  legs:
    needs: [stable-builds, nightly-builds]
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      legs: ${{ steps.choose.outputs.legs }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - id: choose
        env:
          STABLE_BUILDS: ${{ needs.stable-builds.outputs.matrix }}
          NIGHTLY_BUILDS: ${{ needs.nightly-builds.outputs.matrix }}
        run: python3 .ci/nightly_legs.py >> "$GITHUB_OUTPUT"

  nightly:
    needs: legs
    permissions:
      actions: read
      contents: read
    uses: ./.github/workflows/reusable-nightly.yml
    with:
      legs: ${{ needs.legs.outputs.legs }}
      args: --suite nightly --device cuda --require efficient --require flash
