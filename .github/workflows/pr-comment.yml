# May write to a pull request, so it runs only the default branch's code. Of the artifact it reads the run and the
# baselines, as data, and renders the report itself.
name: PR comment
on:
  workflow_run:
    workflows: [PR]
    types: [completed]
permissions:
  actions: read
  contents: read
  pull-requests: write
concurrency:
  group: comment-${{ github.event.workflow_run.head_repository.full_name }}-${{ github.event.workflow_run.head_branch }}

jobs:
  comment:
    if: github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion != 'cancelled'
    runs-on: ubuntu-latest
    timeout-minutes: 15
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
        continue-on-error: true # the comment then says that there is no run
        with:
          name: sdpa-run
          path: ${{ runner.temp }}/out
          run-id: ${{ github.event.workflow_run.id }}
          github-token: ${{ github.token }}
      - name: Render
        run: |
          mkdir -p report
          # The exit code is the verdict, which the PR workflow has already given.
          # It runs beside the run, which holds a copy of the pull request's baseline, and not beside this branch's.
          (cd "$RUNNER_TEMP/out" && sdpa-harness report run --out "$OLDPWD/report" > /dev/null) || true
          [ -e report/report.md ] || echo "# SDPA harness: the job left no readable run" > report/report.md
      - name: Post
        env:
          GH_TOKEN: ${{ github.token }}
          HEAD_SHA: ${{ github.event.workflow_run.head_sha }}
          RUN_URL: ${{ github.event.workflow_run.html_url }}
          MARKER: <!-- sdpa-harness -->
        run: |
          api="repos/$GITHUB_REPOSITORY"
          { echo "$MARKER"; cat report/report.md; printf '\n[The job, with report.html](%s)\n' "$RUN_URL"; } > comment.md
          # By commit, since the artifact could name any number. A pull request that has moved on is left alone.
          for number in $(gh api --paginate "$api/pulls" --jq '.[] | select(.head.sha == env.HEAD_SHA) | .number'); do
            ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith(env.MARKER))) | .id'
            comment=$(gh api --paginate "$api/issues/$number/comments" --jq "$ours" | tail -n 1)
            if [ -n "$comment" ]; then
              gh api --silent --method PATCH "$api/issues/comments/$comment" --field body=@comment.md
            else
              gh api --silent "$api/issues/$number/comments" --field body=@comment.md
            fi
          done
