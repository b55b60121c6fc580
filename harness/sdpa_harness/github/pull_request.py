"""The action's steps that make a run: `prepare` has the token, and `check`, which runs the user's code, has none."""

import base64
import os
import re
import subprocess
from pathlib import Path

from sdpa_harness.errors import UsageError
from sdpa_harness.github import job


def prepare() -> int:
    """Names the run's folder and artifact, and makes sure that git has the commit that the change is based on."""
    if os.environ["COMMENT"] not in ("true", "false"):
        raise UsageError(f"`comment` is true, false or only, and not {os.environ['COMMENT']!r}")
    name, event = os.environ["GITHUB_EVENT_NAME"], job.event()
    if name == "pull_request_target" or event.get("workflow_run", {}).get("event", "").startswith("pull_request"):
        raise UsageError(
            f"checks do not run on {name}, where a fork's code would get a token that can write."
            " Run them on pull_request, and post from workflow_run with `comment: only`"
        )
    place = f"{os.environ['GITHUB_JOB']}.{int(os.environ['JOB_INDEX']) + 1}-of-{os.environ['JOB_TOTAL']}"
    # A self-hosted runner cannot delete what a container's root wrote in an earlier job, so the name is new.
    parent = job.temporary(f"sdpa.{place}.{os.environ['GITHUB_RUN_ID']}.{os.environ['GITHUB_RUN_ATTEMPT']}")
    use = len(list(parent.glob("*"))) + 1  # A job may use the action more than once.
    artifact = f"sdpa-run.{place}.{use}.{job.plain_name(os.environ['NAME'])}".rstrip(".")
    folder = parent / artifact
    folder.mkdir(parents=True)
    job.set_output("artifact", artifact)
    job.set_output("folder", folder)
    if name == "pull_request":
        try:
            job.set_output("base", _fetch_base(event["pull_request"]["base"]["sha"]))
        except UsageError as error:
            raise job.leave_error(folder, f"the base branch cannot be read: {error}") from None
    return 0


def _fetch_base(base: str) -> str:
    if _git("rev-parse", "HEAD") == os.environ["GITHUB_SHA"]:
        # This is GitHub's merge commit, whose base can be newer than the event's. A shallow clone hides HEAD^.
        parents = re.findall("^parent (.*)", _git("cat-file", "commit", "HEAD").partition("\n\n")[0], re.MULTILINE)
        base = parents[0] if len(parents) == 2 else base
    if _git("cat-file", "--batch-check", stdin=base).endswith(" missing"):
        depth = ["--depth=1"] if _git("rev-parse", "--is-shallow-repository") == "true" else []
        _git("fetch", "--no-tags", "--no-recurse-submodules", *depth, "origin", base)
    return base


def _git(*words: str, stdin: str = "") -> str:
    project = Path(os.environ["GITHUB_WORKSPACE"], os.environ["PROJECT"])
    key = f"http.{os.environ['GITHUB_SERVER_URL']}/.extraheader"
    secret = base64.b64encode(f"x-access-token:{os.environ['GITHUB_TOKEN']}".encode()).decode()
    # The empty value drops the header that actions/checkout may have stored, since GitHub refuses two.
    environ = os.environ | {"GIT_CONFIG_COUNT": "2", "GIT_CONFIG_KEY_0": key, "GIT_CONFIG_KEY_1": key}
    environ |= {"GIT_CONFIG_VALUE_0": "", "GIT_CONFIG_VALUE_1": f"Authorization: basic {secret}"}
    try:
        done = subprocess.run(
            ["git", "-C", project, *words], env=environ, input=stdin, capture_output=True, errors="replace"
        )
    except FileNotFoundError:
        raise UsageError("git is not installed; install it before actions/checkout") from None
    if done.returncode:
        raise UsageError(f"git {words[0]}: {done.stderr.strip()}")
    return done.stdout.strip()


def check() -> int:
    given = {"--base": os.environ["SDPA_BASE"], "--label": os.environ["SDPA_NAME"]}
    options = [f"{option}={value}" for option, value in given.items() if value]
    return job.run_checks(os.environ["SDPA_ARGS"], options, Path(os.environ["SDPA_FOLDER"]))
