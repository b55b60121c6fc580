# Runs each shard of each leg, and makes one report and a history. docs/ci.md describes the inputs.
name: Reusable nightly
on:
  workflow_call:
    inputs:
      legs:
        description: A YAML list. Each leg has a name, a runner, and a container or an install command.
        type: string
        required: true
      args:
        description: Options for `sdpa-harness run` in every leg.
        type: string
        default: --suite nightly
      nights:
        description: How many nights the history shows.
        type: number
        default: 30
      timeout-minutes:
        description: The time limit of one shard.
        type: number
        default: 120
defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      jobs: ${{ steps.plan.outputs.jobs }}
      runs-artifact: ${{ steps.plan.outputs.runs-artifact }}
    steps:
      # $/ is the repository of this file, at the commit that the caller named.
      - uses: $/.github/actions/install
      - id: plan
        env:
          LEGS: ${{ inputs.legs }}
        run: '"$SDPA_PYTHON" -m sdpa_harness.github plan'

  shard:
    name: ${{ matrix.name }} ${{ matrix.shard }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.jobs) }}
    runs-on: ${{ matrix.runner }}
    container: ${{ matrix.container }}
    env: ${{ matrix.env }}
    timeout-minutes: ${{ inputs.timeout-minutes }}
    permissions:
      contents: read
    steps:
      # An empty folder is not uploaded. If this job then failed early, an earlier attempt's run would stand in for it.
      - name: Make the run's folder
        env:
          # A self-hosted runner cannot delete what an earlier job wrote as a container's root, so the name is new.
          NAME: ${{ matrix.artifact }}.${{ github.run_id }}.${{ github.run_attempt }}
        run: |
          mkdir -p "$RUNNER_TEMP/$NAME"
          date > "$RUNNER_TEMP/$NAME/started.txt"
          echo "SDPA_FOLDER=$RUNNER_TEMP/$NAME" >> "$GITHUB_ENV"
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - name: Make a fresh environment
        if: ${{ !matrix.container }}
        run: |
          python3 -m venv --clear "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Install the leg's packages
        if: matrix.install
        env:
          SDPA_INSTALL: ${{ matrix.install }}
        run: bash -eo pipefail -c "$SDPA_INSTALL"
      - uses: $/.github/actions/install
      - name: Check
        env:
          SDPA_ARGS: ${{ inputs.args }} ${{ matrix.args }}
          SDPA_SHARD: ${{ matrix.shard }}
        run: '"$SDPA_PYTHON" -m sdpa_harness.github shard'
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.artifact }}
          path: ${{ runner.temp }}/${{ matrix.artifact }}.${{ github.run_id }}.${{ github.run_attempt }}
          overwrite: ${{ github.run_attempt != '1' }}
          retention-days: 7

  report:
    needs: [plan, shard]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      actions: read
      contents: read
    env:
      LEGS: ${{ inputs.legs }}
    steps:
      - uses: $/.github/actions/install
      - name: Merge and compare
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: '"$SDPA_PYTHON" -m sdpa_harness.github report'
      - name: History
        if: ${{ !cancelled() }}
        env:
          GITHUB_TOKEN: ${{ github.token }}
          NIGHTS: ${{ inputs.nights }}
        run: '"$SDPA_PYTHON" -m sdpa_harness.github history'
      # This comes after the history, which has put a columnar copy beside each run for the nights to come.
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ needs.plan.outputs.runs-artifact }}
          path: ${{ runner.temp }}/sdpa-runs
          overwrite: ${{ github.run_attempt != '1' }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: sdpa-report
          path: ${{ runner.temp }}/sdpa-report
          overwrite: ${{ github.run_attempt != '1' }}
