"""Executes a workflow's real steps, and those of our actions, against the mock.

GitHub's own actions, pip and venv have stand-ins. A job with a container runs on this machine too.
"""

import base64
import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from expressions import as_text, expand, should_run
from mock_github import HOME

from folders import ROOT
from warm_python import SOURCE_PATH


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *words], cwd=folder, text=True).strip()


@dataclass
class Job:
    name: str
    matrix: dict
    folder: Path
    context: dict
    env: dict
    exit_code: int = 0
    log: str = ""
    summary: str = ""
    outputs: dict = field(default_factory=dict)


class WorkflowRun:
    def __init__(self, github, folder, path, event_name, event, sha):
        self.github, self.folder, self.path, self.event = github, folder, path, event | {"repository": HOME}
        self.workflow = yaml.safe_load(git(github.git_folder, "show", f"{sha}:{path}"))
        self.head = event.get("pull_request", {}).get("head", {"repo": HOME, "ref": "main", "sha": sha})
        self.id, self.jobs = next(github.ids), []
        self.facts = {"id": self.id, "head_repository_id": self.head["repo"]["id"], "head_branch": self.head["ref"]}
        self.context = {
            **{"api_url": github.url, "server_url": github.url, "event_name": event_name, "sha": sha},
            **{"repository": HOME["full_name"], "repository_id": HOME["id"], "ref_name": "main"},
            **{"run_id": self.id, "run_attempt": "1", "workflow_ref": f"{HOME['full_name']}/{path}@refs/heads/main"},
        }

    def execute(self, starts=lambda name, matrix: True):
        """`starts` says whether a job gets a runner. A second call is a re-run."""
        self.jobs, self._starts = [], starts
        self._run_jobs(self.workflow, {}, self.workflow["permissions"])
        self.context["run_attempt"] = str(int(self.context["run_attempt"]) + 1)
        return self

    @property
    def exit_codes(self):
        return [job.exit_code for job in self.jobs]

    @property
    def log(self):
        return "".join(job.log for job in self.jobs)

    @property
    def artifacts(self):
        return {each["name"]: each for each in self.github.artifacts if each["workflow_run"]["id"] == self.id}

    def _run_jobs(self, workflow, inputs, granted):
        needs = {}
        for name, spec in workflow["jobs"].items():
            contexts = {"inputs": inputs, "needs": needs}
            wanted = [spec["needs"]] if isinstance(spec.get("needs"), str) else spec.get("needs", [])
            if not should_run(spec.get("if"), contexts, all(needs[each]["result"] == "success" for each in wanted)):
                needs[name] = {"result": "skipped"}
                continue
            permissions = spec.get("permissions", granted)
            if "uses" in spec:
                called = yaml.safe_load(
                    (ROOT / spec["uses"].removeprefix("OWNER/sdpa-harness/").split("@")[0]).read_text()
                )
                declared = called[True]["workflow_call"]["inputs"]  # YAML reads the key `on` as true.
                for each in called["jobs"].values():
                    assert each["permissions"].items() <= permissions.items(), "GitHub would not start this workflow"
                self._run_jobs(called, _inputs(declared, expand(spec["with"], contexts)), permissions)
                continue
            if self.head["repo"] != HOME and self.context["event_name"] == "pull_request":
                permissions = dict.fromkeys(permissions, "read")
            axes = expand(spec.get("strategy", {}).get("matrix", {}), contexts)
            rows = axes.get("include") or [
                dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values())
            ]
            jobs = []
            for index, matrix in enumerate(rows):
                if self._starts(name, matrix):
                    own = contexts | {"matrix": matrix, "strategy": {"job-index": index, "job-total": len(rows)}}
                    jobs.append(self._run_job(name, spec, own, permissions))
            succeeded = len(jobs) == len(rows) and not any(job.exit_code for job in jobs)
            needs[name] = {"result": "success" if succeeded else "failure", "outputs": jobs and jobs[-1].outputs}

    def _run_job(self, name, spec, contexts, permissions):
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        # At worst, a self-hosted runner keeps the temporary files of all its earlier jobs.
        temp = (folder if expand(spec["runs-on"], contexts) == "ubuntu-latest" else self.folder) / "temp"
        for part in (folder / "work", folder / "bin", folder / "home", temp):
            part.mkdir(exist_ok=True)
        (folder / "event.json").write_text(json.dumps(self.event))
        scripts = {
            "python3": f'[ "$2" = venv ] && exec echo "python3 $*"\nexec "{sys.executable}" "$@"',
            "pip": 'echo "pip $*"',
        }
        for command, script in scripts.items():
            (folder / "bin" / command).write_text(f"#!/bin/sh\n{script}\n")
            (folder / "bin" / command).chmod(0o755)
        context = self.context | {"job": name, "workspace": folder / "work", "event_path": folder / "event.json"}
        env = {key: value for key, value in os.environ.items() if not key.startswith(("GITHUB_", "GIT_", "PYTEST_"))}
        env |= {f"GITHUB_{key.upper()}": str(value) for key, value in context.items()}
        env |= {"PATH": f"{folder / 'bin'}:{env['PATH']}", "PYTHONPATH": SOURCE_PATH, "HOME": str(folder / "home")}
        env |= {"GITHUB_ACTIONS": "true", "RUNNER_TEMP": str(temp), "CUDA_VISIBLE_DEVICES": ""}
        env |= {"no_proxy": "127.0.0.1"} | expand(spec.get("env", {}), contexts)
        context["token"] = self.github.token(permissions)
        container = {"id": "1"} if expand(spec.get("container"), contexts) else None
        contexts |= {"github": context, "runner": {"temp": temp}, "job": {"container": container}}
        self.jobs.append(job := Job(name, contexts["matrix"], folder, context, env))
        job.exit_code, contexts = self._run_steps(job, spec["steps"], contexts, action=None)
        job.outputs = expand(spec.get("outputs", {}), contexts)
        print(job.log)
        return job

    def _run_steps(self, job, steps, contexts, action):
        """Returns the exit code of the first step that failed, and the contexts with the steps' outputs."""
        first_failure, contexts = 0, contexts | {"steps": {}}
        for step in steps:
            if not should_run(step.get("if"), contexts, not first_failure):
                continue
            if "run" in step:
                code, outputs = self._run_script(job, expand(step, contexts), action)
            else:
                given = {key: as_text(value) for key, value in expand(step.get("with", {}), contexts).items()}
                code, outputs = self._use(job, step["uses"].split("@")[0], given, contexts)
            contexts["steps"][step.get("id")] = {"outputs": outputs, "outcome": "failure" if code else "success"}
            first_failure = first_failure or code
        return first_failure, contexts

    def _run_script(self, job, step, action):
        files = {
            name: job.folder / name for name in ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")
        }
        for file in files.values():
            file.write_text("")
        env = job.env | files | {"GITHUB_ACTION_PATH": action} | step.get("env", {})
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=job.folder / "work" / step.get("working-directory", "."),
            env={name: as_text(value) for name, value in env.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        job.log += done.stdout
        job.summary += files["GITHUB_STEP_SUMMARY"].read_text()
        job.env |= _assignments(files["GITHUB_ENV"])
        job.env["PATH"] = ":".join([*files["GITHUB_PATH"].read_text().splitlines(), job.env["PATH"]])
        return done.returncode, _assignments(files["GITHUB_OUTPUT"])

    def _use(self, job, name, given, contexts):
        stand_ins = {"checkout": self._checkout, "upload-artifact": self._upload, "setup-python": lambda *_: 0}
        if name.startswith("actions/"):
            return stand_ins[name.removeprefix("actions/")](job, given), {}
        folder = ROOT if name in ("./", "OWNER/sdpa-harness") else ROOT / name.removeprefix("$/")
        action = yaml.safe_load((folder / "action.yml").read_text())
        contexts = contexts | {"inputs": _inputs(action.get("inputs", {}), given)}
        code, contexts = self._run_steps(job, action["runs"]["steps"], contexts, folder)
        return code, {key: expand(each["value"], contexts) for key, each in action.get("outputs", {}).items()}

    def _checkout(self, job, given):
        work, depth = job.folder / "work", [] if given.get("fetch-depth") == "0" else ["--depth=1"]
        git(work, "init", "-q")
        git(work, "fetch", "-q", *depth, f"file://{self.github.git_folder}", given.get("ref", self.context["sha"]))
        git(work, "checkout", "-q", "FETCH_HEAD")
        git(work, "remote", "add", "origin", f"{self.github.url}/{HOME['full_name']}")
        if given.get("persist-credentials") != "false":
            secret = base64.b64encode(f"x-access-token:{job.context['token']}".encode()).decode()
            git(work, "config", f"http.{self.github.url}/.extraheader", f"AUTHORIZATION: basic {secret}")
        return 0

    def _upload(self, job, given):
        folder = Path(given["path"])
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        if not files:
            return 0
        if earlier := self.artifacts.get(given["name"]):
            if given.get("overwrite") != "true":
                job.log += f"an artifact named {given['name']} already exists\n"
                return 1
            self.github.artifacts.remove(earlier)
        self.github.add_artifact(self.facts, given["name"], files)
        return 0


def _inputs(declared, given):
    assert given.keys() <= declared.keys()
    return {name: each.get("default") for name, each in declared.items()} | given


def _assignments(file):
    return dict(line.split("=", 1) for line in file.read_text().splitlines())
