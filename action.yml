name: SDPA harness
description: Checks attention kernels with the job's own Python and torch, and keeps one comment on the pull request up to date.
inputs:
  args:
    description: Options for `sdpa-harness run`. They replace the settings of the same name in pyproject.toml.
    default: ""
  name:
    description: The run's name in the comment. By default it is the platform and torch's version.
    default: ""
  working-directory:
    description: The folder with pyproject.toml and the baselines.
    default: .
  comment:
    description: true or false. On workflow_run, `only` posts the runs of the finished workflow, and checks nothing.
    default: "true"
outputs:
  folder:
    description: The run's folder, for later steps.
    value: ${{ steps.prepare.outputs.folder }}
runs:
  using: composite
  steps:
    - name: Install the harness
      id: install
      shell: bash
      env:
        CONTAINER: ${{ job.container.id }}
      run: python3 "$GITHUB_ACTION_PATH/.github/actions/install/install.py"
    - name: Prepare
      id: prepare
      if: inputs.comment != 'only'
      shell: bash
      working-directory: ${{ runner.temp }} # Python imports from the working directory, and this step has the token.
      env:
        GITHUB_TOKEN: ${{ github.token }}
        PROJECT: ${{ inputs.working-directory }}
        COMMENT: ${{ inputs.comment }}
        NAME: ${{ inputs.name }}
        JOB_INDEX: ${{ strategy.job-index || 0 }}
        JOB_TOTAL: ${{ strategy.job-total || 1 }}
      run: '"$SDPA_PYTHON" -m sdpa_harness.github prepare'
    # This step runs the user's code, so it gets no token. Its exit code is the job's.
    - name: Check
      if: inputs.comment != 'only'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        SDPA_ARGS: ${{ inputs.args }}
        SDPA_NAME: ${{ inputs.name }}
        SDPA_BASE: ${{ steps.prepare.outputs.base }}
        SDPA_FOLDER: ${{ steps.prepare.outputs.folder }}
      run: '"$SDPA_PYTHON" -m sdpa_harness.github check'
    - name: Upload the run
      if: ${{ !cancelled() && steps.prepare.outputs.folder }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ steps.prepare.outputs.artifact }}
        path: ${{ steps.prepare.outputs.folder }}
        # In a first attempt, a name that is taken belongs to another job, whose run must not be lost.
        overwrite: ${{ github.run_attempt != '1' }}
    - name: Report
      if: ${{ !cancelled() && (steps.prepare.outputs.folder || inputs.comment == 'only' && steps.install.outcome == 'success') }}
      shell: bash
      working-directory: ${{ runner.temp }} # Python imports from the working directory.
      env:
        GITHUB_TOKEN: ${{ github.token }}
        COMMENT: ${{ inputs.comment }}
        FOLDER: ${{ steps.prepare.outputs.folder }}
      run: '"$SDPA_PYTHON" -m sdpa_harness.github comment'
