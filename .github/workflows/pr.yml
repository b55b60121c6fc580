# Runs a pull request's code, so it has no secret and cannot write. pr-comment.yml posts the report.
name: PR
on: pull_request
permissions:
  contents: read
concurrency:
  group: pr-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      SUITE: pr
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: |
          pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          pip install .
      - name: Check
        run: sdpa-harness run --suite "$SUITE" --device cpu --require cpu --out out/run
      - name: Summarize
        if: ${{ !cancelled() }}
        run: cat out/run/report.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: sdpa-run
          path: out
