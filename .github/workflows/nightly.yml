# Both torch channels are compared with the platform's committed baseline, which is stable's. Nothing here updates it.
name: Nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
env:
  SUITE: nightly
  SHARDS: 4
  # The report looks for each of these, so that a runner that never started is an error.
  RUNS: cuda-stable cuda-nightly rocm-aotriton-stable rocm-aotriton-nightly rocm-ck-stable rocm-ck-nightly

jobs:
  shard:
    strategy:
      fail-fast: false
      matrix:
        target: [cuda, rocm-aotriton, rocm-ck]
        torch: [stable, nightly]
        shard: [1, 2, 3, 4]
        include:
          - { target: cuda, runner: cuda, wheels: cu130, ck: "0", required: efficient flash cudnn }
          - { target: rocm-aotriton, runner: rocm, wheels: rocm7.2, ck: "0", required: efficient flash }
          - { target: rocm-ck, runner: rocm, wheels: rocm7.2, ck: "1", required: efficient flash }
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 120
    env:
      DEVICE: cuda
      REQUIRED: ${{ matrix.required }}
      RUN: ${{ matrix.target }}-${{ matrix.torch }}
      SHARD: ${{ matrix.shard }}
      TORCH_ROCM_FA_PREFER_CK: ${{ matrix.ck }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install
        env:
          INDEX: https://download.pytorch.org/whl/${{ matrix.torch == 'nightly' && 'nightly/' || '' }}${{ matrix.wheels }}
          PIP_PRE: ${{ matrix.torch == 'nightly' }}
        run: |
          python3 -m venv --clear "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install torch --index-url "$INDEX"
          PIP_PRE=false "$RUNNER_TEMP/venv/bin/pip" install .
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Check
        run: |
          required=()
          for backend in $REQUIRED; do required+=(--require "$backend"); done
          # Exit code 1 is left to the report, which sees all shards.
          sdpa-harness run --suite "$SUITE" --device "$DEVICE" "${required[@]}" --shard "$SHARD/$SHARDS" \
            --out "shards/$RUN-$SHARD" || [ $? = 1 ]
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: ${{ env.RUN }}-${{ matrix.shard }}
          path: shards/${{ env.RUN }}-${{ matrix.shard }}/results.jsonl

  report:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install .
      - uses: actions/download-artifact@v4
        with:
          pattern: "*-[0-9]*"
          path: shards
      - name: Merge
        run: |
          status=0
          for run in $RUNS; do
            sdpa-harness merge shards/"$run"-* --out "out/runs/$run" ||
              { status=2; echo "**$run has missing or unfinished shards, and is not in this report.**" >> "$GITHUB_STEP_SUMMARY"; }
          done
          exit $status
      - name: Report
        if: ${{ !cancelled() }}
        run: |
          sdpa-harness report out/runs/* --out out/report || status=$?
          cat out/report/report.md >> "$GITHUB_STEP_SUMMARY"
          exit "${status:-0}"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: out
