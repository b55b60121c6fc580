"""Implements `--base`: it finds what a change excuses that its base branch did not.

A change is judged by its own baseline, known issues and settings. It can therefore turn a failure green by editing
those, and its reviewer must be told.
"""

import ast
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sdpa_harness.errors import UsageError, short_line
from sdpa_harness.origins import origin_of
from sdpa_harness.results.baseline import DEFAULT_FOLDER, Baseline, find_baseline, read_run_or_baseline
from sdpa_harness.results.judge import Judge, Judgement
from sdpa_harness.results.known_issues import SHIPPED, KnownIssue, load_known_issues, mark_known
from sdpa_harness.results.records import CheckKey, Result, RunHeader, case_of
from sdpa_harness.settings import SETTINGS_FILE, read_settings

_LINK_MODE = "120000"
_FIRST_SCHEMA_WITH_CONVENTIONS = 3
_NO_EFFECT_ON_VERDICTS = ("base", "details", "jobs", "label", "out", "resume")


def _git(*words: str) -> bytes:
    try:
        done = subprocess.run(["git", "--literal-pathspecs", *words], capture_output=True)
    except OSError as error:
        raise UsageError(f"--base needs git: {error.strerror}") from None
    if done.returncode:
        raise UsageError(f"--base cannot read the base branch: {short_line(done.stderr.decode(errors='replace'))}")
    return done.stdout


class _Commit:
    """Copies files of a commit into a folder, without touching the working tree."""

    def __init__(self, ref: str, folder: Path) -> None:
        self._root, self._folder = Path(_git("rev-parse", "--show-toplevel").decode().strip()).resolve(), folder
        try:
            self._id = _git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
        except UsageError:
            raise UsageError(f"--base {ref} is no commit of this repository; fetch it first") from None

    def version_of(self, path: Path) -> Path:
        """Returns the commit's copy of a file or folder, which may not exist. A change cannot edit what git ignores."""
        if not path.resolve().is_relative_to(self._root):
            return path
        inside = path.resolve().relative_to(self._root)
        entries = _git("ls-tree", "-rz", "--full-tree", self._id, str(inside)).decode().split("\0")[:-1]
        if not entries and not subprocess.run(["git", "check-ignore", "--quiet", "--", path.resolve()]).returncode:
            return path
        for facts, _, name in (entry.partition("\t") for entry in entries):
            if not os.path.lexists(copy := self._folder / name):
                copy.parent.mkdir(parents=True, exist_ok=True)
                content = _git("cat-file", "--filters", f"{self._id}:{name}")
                if facts.startswith(_LINK_MODE):
                    copy.symlink_to(content.decode())
                    self.version_of((self._root / name).parent / content.decode())
                else:
                    copy.write_bytes(content)
        return self._folder / inside


class BaseBranch:
    """The base branch's rules for a run with this header and these checks. `changes` says how the run's differ."""

    def __init__(self, ref: str, header: RunHeader, keys: Sequence[CheckKey]) -> None:
        self.changes: list[str] = []
        with tempfile.TemporaryDirectory() as folder:
            commit, ours, theirs = _Commit(ref, Path(folder)), read_settings(), dict[str, Any]()

            def on_base(name: str, value: Any) -> Any:
                """An option that the command line gave is taken to be the same on the base branch."""
                return theirs.get(name) if (value or None) == (ours.get(name) or None) else value

            try:
                theirs = read_settings(commit.version_of(SETTINGS_FILE))
                issues = _known_issues(commit, on_base("known_issues", header.known_issues) or [])
                self.changes += _changed_settings(ours, theirs)
                self.changes += _changed_issues(load_known_issues(header.known_issues), issues)
            except UsageError as error:  # The change may be the very one that repairs them.
                issues = _known_issues(commit, [])
                self.changes.append(f"the base branch's rules cannot be read: {str(error).replace(f'{folder}/', '')}")
            their_choice = on_base("baseline", header.baseline)
            place = None if their_choice == "none" else commit.version_of(Path(their_choice or DEFAULT_FOLDER))
            baseline = _baseline_in(place, header.environment.platform)
            self.changes += _changed_baselines(header.baseline, place)
            self.changes += _changed_cases(commit, header.suite, keys)
            self.changes += _changed_conventions(header, baseline)
        self._issues = [issue for issue in issues if issue.applies_in(header.environment)]
        their_header = replace(
            header,
            gate=on_base("gate", header.gate),
            fail_on=(baseline and on_base("fail_on", header.fail_on)) or [],
            issues={issue.id: issue.note for issue in self._issues},
        )
        self._judge = Judge(their_header, baseline, keys)

    def would_fail(self, result: Result, ungated: Result | None) -> bool:
        """Returns whether the check fails the job under the base branch's rules."""
        if result.findings:
            result = replace(result, findings=[replace(finding) for finding in result.findings])
            mark_known(result, self._issues)
        return self._judge.check(result, ungated if result.guard == self._judge.header.gate else None).fails_the_job


def _known_issues(commit: _Commit, files: Sequence[str]) -> list[KnownIssue]:
    """The shipped files are part of the repository if the harness itself is under review."""
    own = [Path(file) for file in files if Path(file).name != "none"]
    shipped = [file if "-packages/" in str(file) else commit.version_of(file) for file in SHIPPED]
    versions = [*(shipped if len(own) == len(files) else ()), *map(commit.version_of, own)]
    return load_known_issues(["none", *(file for file in versions if file.exists())])


def _baseline_in(place: Path | None, platform: str) -> Baseline | None:
    try:
        return find_baseline(str(place), platform) if place and place.exists() else None
    except UsageError:  # The change may add this platform's baseline, or repair it. All that it excuses is then new.
        return None


def _changed_baselines(choice: str | None, on_base: Path | None) -> Iterator[str]:
    """Compares every platform's file, since a job sees only its own platform and suite."""
    place = Path(choice or DEFAULT_FOLDER)
    if choice == "none" or place == on_base:
        return
    old_files = {file.name: file for file in on_base.glob("*.jsonl")} if on_base else {}
    for file in sorted(place.glob("*.jsonl")) if place.is_dir() else filter(Path.exists, [place]):
        old = old_files.pop(file.name, None) if place.is_dir() else on_base
        if old and old.is_file() and old.read_bytes() == file.read_bytes():
            continue
        run = read_run_or_baseline(file)
        before = _baseline_in(on_base, run.header.environment.platform)
        judgement = Judgement(run, before)
        if counts := Counter(check.result.backend for check in judgement.checks if check.fails_the_job):
            backends = ", ".join(f"{count:,} of {backend}" for backend, count in counts.most_common())
            yield f"the baseline {file} newly accepts checks that fail or no longer run: {backends}"
        elif not before:
            yield f"the baseline {file} is new, so the base branch has nothing to compare with"
        lost = sum(result.status == "pass" and not result.guard for result in judgement.missing)
        if lost and before and before.header.environment.platform == run.header.environment.platform:
            yield f"the baseline {file} no longer holds {lost:,} of the checks that passed"
    for name in old_files if place.is_dir() or not place.exists() else ():
        yield f"the baseline {name} is deleted"


def _edited_files(commit: _Commit, name: str) -> Iterator[tuple[Path, bytes]]:
    """Yields the file that a path or a `module:attribute` names, with its former content, if that differs."""
    module = origin_of(name).module.replace(".", "/")
    places = [Path(root, module + end) for root in (".", "src") for end in (".py", "/__init__.py")]
    for file in filter(Path.is_file, places if module else [Path(name)]):
        if (old := commit.version_of(file)).is_file() and old.read_bytes() != file.read_bytes():
            yield file, old.read_bytes()


def _changed_cases(commit: _Commit, suite: str | None, keys: Sequence[CheckKey]) -> Iterator[str]:
    """A model's file changes in most pull requests, so only the function that gives its inputs is compared."""
    for file, _ in _edited_files(commit, suite or ""):
        yield f"the suite {file} is edited"
    for model in filter(None, dict.fromkeys(case_of(key.case).problem.function for key in keys)):
        function = origin_of(model).attribute
        for file, before in _edited_files(commit, model):
            if _definition(before, function) != _definition(file.read_bytes(), function):
                yield f"the function {model}, which gives the model and its inputs, is edited"


def _definition(source: bytes, name: str) -> list[str]:
    """Returns a function's syntax tree and those of the module's assignments, which may hold its sizes."""
    try:
        body = ast.parse(source).body
    except SyntaxError:
        return []
    wanted = (
        each for each in body if isinstance(each, ast.Assign | ast.AnnAssign) or getattr(each, "name", "") == name
    )
    return list(map(ast.dump, wanted))


def _changed_conventions(header: RunHeader, baseline: Baseline | None) -> Iterator[str]:
    """A kernel's own declaration, such as a lower precision, changes what counts as right."""
    if baseline and baseline.header.schema >= _FIRST_SCHEMA_WITH_CONVENTIONS:
        known = {key.backend for key in baseline.results}
        for backend, conventions in header.conventions.items():
            if backend in known and conventions != baseline.header.conventions.get(backend):
                yield f"{backend} is now judged by other conventions than in the baseline: {conventions}"


def _changed_issues(ours: Sequence[KnownIssue], theirs: Sequence[KnownIssue]) -> Iterator[str]:
    def conditions(issue: KnownIssue) -> KnownIssue:
        return replace(issue, explanation="", link=None, reproduction=None, seen_on_hardware=True)

    before = {issue.id: conditions(issue) for issue in theirs}
    for issue in ours:
        if issue.id not in before:
            yield f'the known issue {issue.id} is new: "{short_line(issue.explanation)[:200]}"'
        elif conditions(issue) != before[issue.id]:
            yield f"the known issue {issue.id} has other conditions"


def _changed_settings(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    def words(value: Any) -> str:
        return " and ".join(value) if isinstance(value, list) and value else str(value or "unset")

    for name in sorted({*ours, *theirs} - {*_NO_EFFECT_ON_VERDICTS}):
        if ours.get(name) != theirs.get(name):
            yield f"the setting {name.replace('_', '-')} was {words(theirs.get(name))}, and is {words(ours.get(name))}"
