"""Loads known issues (kernel bugs that are described in TOML files), and marks the findings that each one explains."""

import itertools
import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from sdpa_cases.errors import require_choice
from sdpa_cases.selection import Bounds, Condition, make_condition, parse_where
from sdpa_harness.errors import UsageError
from sdpa_harness.guard_specs import case_after_guard
from sdpa_harness.origins import origin_of
from sdpa_harness.results import records
from sdpa_harness.results.failures import error_size
from sdpa_harness.results.files import MEGABYTE, Versioned, as_usage_error, open_text, require_schema
from sdpa_harness.results.records import Environment, Finding, IssueNote, Result, case_of, family_of

SCHEMA = 1
# Where two issues explain a finding the first is named, so torch's come first. A file inherits only from earlier ones.
_PACKAGE = Path(__file__).parent.parent
SHIPPED = sorted(
    [*_PACKAGE.glob("results/known/*.toml"), *_PACKAGE.glob("libraries/*/*.toml")],
    key=lambda path: (path.stem != "sdpa", path.stem),
)

_TENSORS = (
    *("out", *records.GRADIENTS, "lse", "scores", "present_key", "present_value", "rotated_q", "rotated_k"),
    *("q", "k", "v", "mask", "grad_out", "query_start", "kv_lens", "key_start", "block_table"),  # These are inputs.
    *("alibi_slopes", "sinks", "k_scale", "v_scale"),
)
_KERNELS = (
    *("math", "cpu", "efficient", "flash", "cudnn", "overrideable", "varlen"),
    *("flex", "flex-eager", "xla", "triton", "triton-interpreter"),
    *("flash-attn", "pallas", "pallas-interpreter"),
)
_OTHER_KERNELS = re.compile(r"attention|ExecutionProvider$|^__cudnn\$|\+")  # These are named by their libraries.

_parse_toml = cache(msgspec.toml.decode)  # Parsing is slow, and a run may load the shipped files several times.
_Names = Annotated[list[str], Meta(min_length=1)]


class Symptom(Struct, forbid_unknown_fields=True):
    """A kind of finding, which counts only in these tensors and with one of these phrases in its message."""

    kind: str
    tensors: _Names | None = None
    message: str | _Names = ""

    def __post_init__(self) -> None:
        require_choice("finding", self.kind, records.FINDING_KINDS)
        for tensor in self.tensors or ():
            require_choice("tensor", tensor, _TENSORS)

    def matches(self, finding: Finding) -> bool:
        phrases = [self.message] if isinstance(self.message, str) else self.message
        has_a_phrase = any(phrase in finding.message for phrase in phrases)
        return finding.kind == self.kind and _allows(self.tensors, finding.tensor) and has_a_phrase


class KnownIssue(Struct, kw_only=True, forbid_unknown_fields=True, dict=True):
    """A described fault, with the conditions under which it shows. A condition that is left out matches anything."""

    id: Annotated[str, Meta(min_length=1)]
    explanation: str
    link: str | None = None
    reproduction: str | None = None
    seen_on_hardware: bool = True
    backends: _Names
    findings: Annotated[list[str | Symptom], Meta(min_length=1)]
    kernels: _Names | None = None
    guards: _Names | None = None
    tensors: _Names | None = None
    platforms: _Names | None = None
    message: str | _Names = ""
    max_ratio: Annotated[float, Meta(gt=0)] = float("inf")  # A larger error / budget is a different fault.
    varies_with: Literal["platform", "run"] | None = None  # If set, the failing checks and the error's size vary.
    torch: str = ""
    libraries: dict[str, str] = {}
    details: dict[str, str] = {}  # These are shell patterns for what a run records of its environment.
    case: dict[str, list[bool | int | float | str] | Bounds] = {}
    where: str = ""  # These are further conditions on the case, written as for `--where`.

    def __post_init__(self) -> None:
        for versions in (self.torch, *self.libraries.values()):
            SpecifierSet(versions)
        _ = self.symptoms, self.conditions  # Computing these properties validates the names in them.
        for kernel in self.kernels or ():
            if not _OTHER_KERNELS.search(kernel):
                require_choice("kernel", kernel, _KERNELS)

    @cached_property
    def conditions(self) -> list[Condition]:
        conditions = [make_condition(name, allowed) for name, allowed in self.case.items()]
        return conditions + parse_where(self.where) if self.where else conditions

    @cached_property
    def symptoms(self) -> list[Symptom]:
        """The issue's `tensors` and `message` narrow each finding that is given by its name alone."""
        return [Symptom(each, self.tensors, self.message) if isinstance(each, str) else each for each in self.findings]

    def applies_in(self, environment: Environment) -> bool:
        found = {**environment.details, "torch": environment.torch}
        for library, versions in {**self.libraries, "torch": self.torch}.items():
            with as_usage_error(f"the run's {library} version"):
                # A nightly counts as the release that it leads to.
                if library not in found or Version(found[library]).base_version not in SpecifierSet(versions):
                    return False
        if not all(name in found and fnmatchcase(found[name], pattern) for name, pattern in self.details.items()):
            return False
        return _allows(self.platforms, environment.platform) or _allows(self.platforms, family_of(environment.platform))

    def covers(self, result: Result, finding: Finding | None = None) -> bool:
        """Returns whether this fault is expected on the check. For a model, it tests the finding's SDPA call."""
        case_id, kernel = (finding.call, finding.kernel) if finding and finding.call else (result.case, result.kernel)
        backend = result.backend
        if finding and finding.torch_kernel and backend not in self.backends:
            backend = kernel = finding.torch_kernel
        if backend not in self.backends or not _allows(self.kernels, kernel):
            return False
        if not _allows(self.guards, result.guard):
            return False
        case = case_after_guard(case_of(case_id), result.guard)
        return all(each.holds(case_of(result.case) if each.name == "model" else case) for each in self.conditions)

    def explains(self, finding: Finding) -> bool:
        is_small_enough = (error_size(finding) or 0) <= self.max_ratio
        return is_small_enough and any(symptom.matches(finding) for symptom in self.symptoms)

    @property
    def note(self) -> IssueNote:
        caveat = "Not yet seen on hardware: it is seen in the source, on a stand-in GPU or in an interpreter."
        lines = (self.explanation, None if self.seen_on_hardware else caveat, self.link)
        return IssueNote([line for line in lines if line], self.varies_with)


class _File(Struct, forbid_unknown_fields=True):
    schema: int
    prelude: str = ""  # Each reproduction of the file starts with this.
    issue: list[KnownIssue] = []
    inherits: dict[str, _Names] = {}  # Each key is a backend that shares the listed backends' issues loaded so far.


def _allows(allowed: list[str] | None, value: str | None) -> bool:
    return allowed is None or value in allowed


def _require_backend(name: str, backends: Collection[str]) -> None:
    """Validates a backend's name. Names in a library's attention registry are known only if the run uses it."""
    library = origin_of(name).registry
    if not library:
        require_choice("backend", name, (*backends, "module:function"))
    elif f"{library}-NAME" not in backends:
        require_choice("backend", name, [each for each in backends if origin_of(each).registry == library] or [name])


def load_known_issues(files: Sequence[str | Path] = (), backends: Collection[str] = ()) -> list[KnownIssue]:
    """Loads the shipped issues and `files`. A file `none` omits the shipped ones. `backends` are the valid names."""
    issues: dict[str, KnownIssue] = {}
    extra = [path for path in map(Path, files) if path.name != "none"]
    shipped = SHIPPED if len(extra) == len(files) else []
    for path in (*shipped, *extra):
        with as_usage_error(path), open_text(path, MEGABYTE) as text:
            document = _parse_toml(text.read())
            require_schema(msgspec.convert(document, Versioned).schema, SCHEMA)
            file = msgspec.convert(document, _File)
            lists = (*(issue.backends for issue in file.issue), file.inherits, *file.inherits.values())
            for name in itertools.chain(*lists):
                if backends and path not in SHIPPED and not origin_of(name).is_users_code:
                    _require_backend(name, backends)
        for issue in file.issue:
            if issue.reproduction:
                issue.reproduction = file.prelude + issue.reproduction
            if issues.setdefault(issue.id, issue) is not issue:
                raise UsageError(f"{path}: there is already a known issue with the id {issue.id!r}")
        for issue in issues.values():
            issue.backends += [name for name, sources in file.inherits.items() if set(sources) & set(issue.backends)]
    return list(issues.values())


def mark_known(result: Result, issues: Sequence[KnownIssue]) -> None:
    """Names the issue behind each finding. The result is known only if all of its findings are."""
    for finding in result.findings:
        matching = (issue.id for issue in issues if issue.explains(finding) and issue.covers(result, finding))
        finding.known = next(matching, None)
    is_explained = result.findings and all(finding.known for finding in result.findings)
    result.known = result.findings[0].known if is_explained and not result.failed_outside_kernel else None
