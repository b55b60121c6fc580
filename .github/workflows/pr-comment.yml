# May write to a pull request, so it runs only the default branch's code.
name: PR comment
on:
  workflow_run:
    workflows: [PR]
    types: [completed]
permissions:
  actions: read
  contents: read
  pull-requests: write

jobs:
  comment:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      # This is the default branch, for the action itself. Another repository needs no checkout.
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./
        with:
          comment: only
