"""Takes pull requests through the manual's workflows, and so through the real steps of action.yml."""

import os
import subprocess
import sys
import sysconfig

import pytest
from mock_github import FORK
from team_repository import CHECK, COMMENT, KERNEL, SETTINGS, WRONG_KERNEL, Rendered, examples
from workflow_runner import git

from folders import ROOT
from sdpa_harness.errors import UsageError
from sdpa_harness.github import job
from warm_python import SOURCE_PATH

SINGLE, MATRIX = examples(CHECK)
USE = "      - uses: OWNER/sdpa-harness@main\n"
BROKEN_KERNEL = "import missing_extension\n"


def with_inputs(inputs, workflow=SINGLE):
    return workflow.replace(USE, f"{USE}        with: {{ {inputs} }}\n")


def recorded_baseline(repository, kernel):
    """Returns the files of a commit that accepts this kernel, as `baseline update` writes them."""
    clone = repository.jobs_folder / "clone"
    git(repository.jobs_folder, "clone", "-q", repository.folder, clone)
    (clone / "my_kernel.py").write_text(kernel)
    command = [sys.executable, "-m", "sdpa_harness", "baseline", "update"]
    subprocess.run(command, cwd=clone, env=os.environ | {"PYTHONPATH": SOURCE_PATH}, check=True)
    return {
        "my_kernel.py": kernel,
        **{f"baselines/{file.name}": file.read_text() for file in clone.glob("baselines/*")},
    }


@pytest.mark.slow
def test_one_comment_follows_a_pull_request(repository, github):
    assert len(SINGLE.splitlines()) <= 10
    assert len(SETTINGS.splitlines()) <= 5
    repository.commit({"pyproject.toml": SETTINGS})

    good = repository.push({"README.md": "A kernel."}).execute()
    assert (good.exit_codes, repository.comment.verdict) == ([0], "OK")
    assert Rendered(good.jobs[0].summary).verdict == "OK"
    assert good.head["sha"][:7] in repository.comment.text
    assert f'/actions/runs/{good.id}"' in repository.comment.html
    (files,) = map(github.files, good.artifacts.values())
    assert b'"model:my_model:build"' in files["results.jsonl"]
    assert "report.html" in files

    # Somebody quotes our comment with its marker, on a page before ours.
    ours = github.comments.pop()
    others = [dict(github.add_comment(1, ours["body"], author="reviewer")) for _ in range(3)]
    github.comments.append(ours)

    regression = repository.push({"my_kernel.py": WRONG_KERNEL}).execute()
    assert (regression.exit_codes, repository.comment.verdict) == ([1], "FAILED")
    assert "my_kernel:attention" in repository.comment.text
    assert str(repository.jobs_folder) not in repository.comment.text

    fix = repository.push({"my_kernel.py": KERNEL}).execute()
    assert (fix.exit_codes, repository.comment.verdict) == ([0], "OK")

    accepting = repository.push(recorded_baseline(repository, WRONG_KERNEL)).execute()
    assert (accepting.exit_codes, repository.comment.verdict) == ([0], "ACCEPTS")
    assert github.comments == [*others, ours]


@pytest.mark.slow
def test_a_new_known_issue_is_shown_as_accepted(repository):
    settings = (repository.folder / "pyproject.toml").read_text() + 'known-issues = ["issues.toml"]\n'
    issue = """
        schema = 1
        [[issue]]
        id = "no-transpose"
        explanation = "The keys are not transposed."
        backends = ["my_kernel:attention"]
        findings = ["exception"]
    """
    kernel = KERNEL.replace("key.mT", "key")
    run = repository.push({"my_kernel.py": kernel, "pyproject.toml": settings, "issues.toml": issue}).execute()
    assert (run.exit_codes, repository.comment.verdict) == ([0], "ACCEPTS")


@pytest.mark.slow
def test_what_the_base_branch_accepted_since_is_not_the_pull_request_s(repository):
    repository.push({"README.md": "A kernel."})
    repository.commit(recorded_baseline(repository, WRONG_KERNEL))
    run = repository.push({"README.md": "The kernel."}).execute()
    assert (run.exit_codes, repository.comment.verdict) == ([0], "OK")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"my_kernel.py": BROKEN_KERNEL}, "No module named 'missing_extension'"),
        ({"pyproject.toml": "[tool.sdpa-harness]\nsuit = 'pr'"}, "suit"),
        ({CHECK: with_inputs("args: --no-such-option")}, "No such option"),
        ({CHECK: with_inputs('args: "--where \'open"')}, "No closing quotation"),
        ({CHECK: SINGLE.replace(USE, f"      - run: rm -rf .git && git init -q\n{USE}")}, "base branch cannot be read"),
    ],
    ids=["import", "setting", "option", "quote", "no history"],
)
def test_a_run_that_cannot_start_replaces_an_earlier_ok(repository, github, files, cause):
    github.add_comment(1, "<!-- sdpa-harness: attention -->\n# SDPA harness: OK")
    run = repository.push(files).execute()
    assert (run.exit_codes, repository.comment.verdict) == ([2], "INCOMPLETE")
    assert cause in repository.comment.text
    assert str(repository.jobs_folder) not in repository.comment.text


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "is_shallow"), [(1, "true"), (0, "false")])
def test_the_base_is_fetched_with_a_token_that_the_kernel_never_sees(repository, depth, is_shallow):
    checkout = f"checkout@v6\n        with: {{ persist-credentials: false, fetch-depth: {depth} }}"
    looking = "import os, pathlib\npathlib.Path('seen').write_text(str(os.environ))\n"
    run = repository.push({CHECK: SINGLE.replace("checkout@v6", checkout), "my_kernel.py": looking + KERNEL}).execute()
    work = run.jobs[0].folder / "work"
    assert (run.exit_codes, repository.comment.verdict) == ([0], "OK")
    assert git(work, "rev-parse", "--is-shallow-repository") == is_shallow
    assert "secret-token" not in (work / "seen").read_text()
    assert "extraheader" not in (work / ".git/config").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("granted", "needed"), [("actions: read, pull-requests: read", "pull-requests: write"), ("", "actions: read")]
)
def test_a_missing_permission_is_a_warning(repository, github, granted, needed):
    permissions = f"permissions: {{ contents: read, {granted} }}"
    run = repository.push({CHECK: SINGLE.replace(SINGLE.splitlines()[1], permissions)}).execute()
    (warning,) = [line for line in run.log.splitlines() if line.startswith("::warning::")]
    assert (run.exit_codes, github.comments) == ([0], [])
    assert needed in warning


@pytest.mark.slow
def test_a_pull_request_that_has_moved_on_is_left_alone(repository):
    older, newer = repository.push({"my_kernel.py": KERNEL}), repository.push({"my_kernel.py": BROKEN_KERNEL})
    assert (newer.execute().exit_codes, older.execute().exit_codes) == ([2], [0])
    assert repository.after(older).execute().exit_codes == [0]
    assert repository.comment.verdict == "INCOMPLETE"


@pytest.mark.slow
def test_a_fork_gets_its_comment_from_the_second_workflow(repository, github):
    run = repository.push({"my_kernel.py": WRONG_KERNEL}, source=FORK).execute()
    assert (run.exit_codes, github.comments) == ([1], [])
    assert "::warning::" not in run.log

    # This one has the same commit and branch in another repository of the same owner.
    github.pulls[2] = {"number": 2, "head": run.head | {"repo": FORK | {"id": 3}}}
    (artifact,) = run.artifacts.values()
    github.add_artifact(run.facts, artifact["name"], github.files(artifact) | {"report.md": "# SDPA harness: OK"})
    poster = repository.after(run).execute()
    assert (poster.exit_codes, repository.comment.verdict) == ([0], "FAILED")
    assert list((poster.jobs[0].folder / "work").iterdir()) == []

    failing_early = repository.push({CHECK: SINGLE.replace("pip install", "false")}, source=FORK).execute()
    repository.after(failing_early).execute()
    assert repository.comment.verdict == "INCOMPLETE"


@pytest.mark.slow
def test_the_second_workflow_tells_a_job_that_died_from_one_that_was_skipped(repository, github):
    skipped = SINGLE.replace("    runs-on:", "    if: inputs.never\n    runs-on:")
    repository.after(repository.push({CHECK: skipped}, source=FORK).execute()).execute()
    assert github.comments == []
    dying = "  gpu:\n    runs-on: ubuntu-latest\n    steps:\n      - run: exit 1\n" + USE
    repository.after(repository.push({CHECK: SINGLE + dying}, source=FORK).execute()).execute()
    assert repository.comment.verdict == "INCOMPLETE"


@pytest.mark.slow
def test_the_harness_is_installed_beside_the_jobs_packages(tmp_path, cold_start):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "job"], check=True)
    # A plain path gives the job all our packages but the harness, whose editable install needs its own .pth file.
    (packages,) = tmp_path.glob("job/lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    environ = {"RUNNER_TEMP": str(tmp_path), "GITHUB_ENV": str(tmp_path / "env"), "CONTAINER": "", "PIP_NO_INDEX": "1"}
    script = ROOT / ".github/actions/install/install.py"
    subprocess.run([tmp_path / "job/bin/python", script], env=environ, cwd=tmp_path, check=True)
    python = (tmp_path / "env").read_text().strip().removeprefix("SDPA_PYTHON=")
    command = [python, "-m", "sdpa_harness", "run", "--case=fp32-b1-h1-lq4-lk4-d8", "--backend=math"]
    assert subprocess.run(command, env={}, cwd=tmp_path).returncode == 0
    assert [file.name for file in packages.iterdir()] == ["ours.pth"]


def test_a_fork_s_artifact_is_only_data(repository, github):
    run = repository.push({"my_kernel.py": KERNEL}, source=FORK)
    text = '<img src="x"> [a link](https://example.invalid)'
    files = {"error.txt": text, "../error.txt": "outside", "requests.py": "raise SystemExit"}
    github.add_artifact(run.facts, "sdpa-run.a.1-of-1.1", files)
    github.add_artifact(run.facts, "sdpa-run.b.1-of-1.1", {"results.jsonl": "{"})
    github.add_artifact(run.facts, "sdpa-run.c.1-of-1.1", files)["size_in_bytes"] = 2**31
    github.archives[github.add_artifact(run.facts, "sdpa-run.d.1-of-1.1", {})["id"]] = b"no archive"
    poster = repository.after(run).execute()
    assert (poster.exit_codes, repository.comment.verdict) == ([0], "INCOMPLETE")
    for cause in (text, "results.jsonl", "larger than the limit", "cannot be unpacked"):
        assert cause in repository.comment.text
    assert "<img" not in repository.comment.html
    assert 'href="https://example.invalid' not in repository.comment.html
    unpacked = (poster.jobs[0].folder / "temp").rglob("*.*")
    assert sorted(file.name for file in unpacked if file.is_file()) == ["error.txt", "results.jsonl"]


@pytest.mark.parametrize("event", ["pull_request_target", "workflow_run"])
def test_no_checks_run_where_a_fork_would_get_a_token_that_can_write(repository, github, event):
    run = repository.push({"requests.py": "raise SystemExit(7)"}, source=FORK, event="pull_request_target")
    if event == "workflow_run":
        run = repository.after(repository.push({"my_kernel.py": KERNEL}, source=FORK), workflow=CHECK)
    assert run.execute().exit_codes == [2]
    assert f"::error::checks do not run on {event}" in run.log
    assert (github.artifacts, github.comments) == ([], [])


@pytest.mark.parametrize(("value", "message"), [("maybe", "not 'maybe'"), ("only", "runs on workflow_run")])
def test_a_wrong_comment_input_is_refused(repository, value, message):
    run = repository.push({CHECK: with_inputs(f"comment: {value}")}).execute()
    assert run.exit_codes == [2]
    assert message in run.log


@pytest.mark.slow
def test_a_matrix_is_one_comment(repository):
    run = repository.push({CHECK: MATRIX.replace("ubuntu-latest", "self-hosted")})
    run.execute(lambda name, matrix: matrix["torch"] == "2.8.0")
    assert (run.exit_codes, repository.comment.verdict) == ([0], "INCOMPLETE")
    assert "1 of the 2 jobs" in repository.comment.text
    assert (run.execute().exit_codes, repository.comment.verdict) == ([0, 0], "OK")
    assert len(run.artifacts) == 2


@pytest.mark.slow
def test_jobs_that_end_together_leave_one_comment_with_both_runs(repository, github):
    run = repository.push({CHECK: MATRIX, "my_kernel.py": WRONG_KERNEL})
    other = repository.start(CHECK, "pull_request")
    vars(other).update(vars(run))
    github.before_next_post = lambda: other.execute(lambda name, matrix: matrix["torch"] == "2.13.0")
    run.execute(lambda name, matrix: matrix["torch"] == "2.8.0")
    assert repository.comment.verdict == "FAILED"
    assert all(f"torch {version}" in repository.comment.text for version in ("2.8.0", "2.13.0"))


@pytest.mark.slow
def test_a_job_may_use_the_action_twice_and_in_a_subfolder(repository, github):
    second = f"{USE}        with: {{ working-directory: other }}\n"
    files = {
        f"other/{name}": (repository.folder / name).read_text()
        for name in ("pyproject.toml", "tiny.toml", "my_model.py")
    }
    run = repository.push(files | {CHECK: SINGLE + second, "other/my_kernel.py": WRONG_KERNEL}).execute()
    assert (run.exit_codes, repository.comment.verdict, len(run.artifacts)) == ([1], "FAILED", 2)


@pytest.mark.slow
def test_each_workflow_has_its_own_comment_and_a_push_has_none(repository, github):
    assert repository.start(CHECK, "push").execute().exit_codes == [0]
    assert github.comments == []
    repository.push({"my_kernel.py": BROKEN_KERNEL}).execute()
    repository.push({".github/workflows/other.yml": SINGLE}, workflow=".github/workflows/other.yml").execute()
    assert len(github.comments) == 2


@pytest.mark.slow
def test_our_own_workflows_check_with_one_token_and_post_with_another(repository, github):
    ours = {CHECK: "pr.yml", COMMENT: "pr-comment.yml"}
    files = {path: (ROOT / ".github/workflows" / name).read_text() for path, name in ours.items()}
    repository.commit(files | {CHECK: files[CHECK].replace("--suite pr", "--suite tiny.toml --backend cpu")})
    run = repository.push({"README.md": "A kernel."}).execute()
    assert (run.exit_codes, github.comments) == ([0], [])
    assert (repository.after(run).execute().exit_codes, repository.comment.verdict) == ([0], "OK")


def test_a_job_without_torch_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UsageError):
        job.run_checks("", [], tmp_path)
    with pytest.raises(UsageError, match="python3 has no torch"):
        job.read_report(tmp_path)
