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
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The harness is editable, so that --base sees the shipped known issues that a pull request adds.
      - run: |
          pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
          pip install --editable .
      - uses: ./
        with:
          args: --suite pr --device cpu --require cpu
          comment: false
