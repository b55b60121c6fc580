"""Writes repro.py: drafts are tried until one fails on the backend and passes on a right kernel."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sdpa_cases import Case
from sdpa_harness import adapters, backends
from sdpa_harness.diagnose.lab import Lab, main_finding
from sdpa_harness.diagnose.script_inputs import HELPERS, VALUES_FILE, Source, call_text, input_lines, torch_dtype_name
from sdpa_harness.diagnose.script_packed import packed_body
from sdpa_harness.diagnose.script_tests import Ending, Test, assertions, ending_of, tests_for
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.files import write_atomically
from sdpa_harness.runner.worker import OWN_WORK_SECONDS

SCRIPT = "repro.py"
_SEEDS = 3
_FLAGS = {
    "math": "MATH",
    "cpu": "FLASH_ATTENTION",
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "overrideable": "OVERRIDEABLE",
}


@dataclass(frozen=True)
class Reproduction:
    case: Case
    source: str
    output: str  # its last words, in a fresh process
    files: list[str]  # that must lie beside it


def write_reproduction(lab: Lab, cases: Sequence[Case], folder: Path) -> Reproduction | None:
    """Of the first of these failing cases that allows one. A script with no file beside it is preferred."""
    path = (folder / SCRIPT).resolve()
    conventions = lab.perform("script_trials:conventions", cases[0])
    if library := backends.LIBRARIES.get(lab.check.backend.name):
        adapter = Path(adapters.__file__).with_name(f"{library.adapter}.py")
        write_atomically(path.with_name(adapter.name), [adapter.read_bytes()])
    cases = list(dict.fromkeys(cases))
    drafts = [(case, Source(seed)) for case in cases for seed in range(_SEEDS)] + [
        (case, Source(None)) for case in cases
    ]
    for case, source in drafts:
        if not source.fits(case.problem) or (source.seed is None and (case.problem.huge or case.problem.requests)):
            continue
        if source.seed is None:
            lab.perform("script_trials:write_values", case, path.with_name(VALUES_FILE))
        bodies = (
            _packed_bodies(lab, case, source)
            if case.problem.requests
            else _bodies(lab, case, source, conventions, path)
        )
        for body, test in bodies:
            script = _head(lab, case, source, conventions) + body
            if not _ends_as_it_should(lab.perform("script_trials:ending", case, script, path, False), test.ending):
                continue
            control = "import torch\nfrom pathlib import Path\n" + body
            if (
                conventions == Conventions()
                and not (case.problem.softcap if case.problem.requests else case.problem.features)
                and lab.perform("script_trials:ending", case, control, path, True) != "passed"
            ):
                continue
            write_atomically(path, [script.encode()])
            if output := _failure_in_a_fresh_process(path, test.ending):
                files = [*([VALUES_FILE] if source.seed is None else []), *([adapter.name] if library else [])]
                return Reproduction(case, script, output, files)
    for name in (SCRIPT, VALUES_FILE):
        path.with_name(name).unlink(missing_ok=True)
    return None


def _ends_as_it_should(found: str | None, ending: Ending) -> bool:
    if found is None or not ending.exception:
        return found is None and not ending.exception
    return found == ending.error if ending.error else found.partition(":")[0] == ending.exception


def _packed_bodies(lab: Lab, case: Case, source: Source) -> Iterator[tuple[str, Test]]:
    limit, device = lab.perform("script_trials:limit_for_any_draw", case), lab.session.plan.header.environment.device
    result, seed = lab.results[case], source.seed or 0
    finding = main_finding(result)
    graphed = result.replay == "graph"
    yield (
        packed_body(case.problem, device, seed, limit, finding.kind, graphed=graphed),
        Test(ending=ending_of(finding)),
    )


def _bodies(lab: Lab, case: Case, source: Source, conventions: Conventions, path: Path) -> Iterator[tuple[str, Test]]:
    dtype, device = case.problem.dtype, lab.session.plan.header.environment.device
    lines = [
        f'dtype, device = {torch_dtype_name(dtype)}, "{device}"',
        f"torch.manual_seed({source.seed or 0})",
        HELPERS,
    ]
    for earlier in case.calls()[:-1]:
        if not Source(0).fits(earlier.problem):  # only its form is likely to count
            earlier = replace(earlier, problem=replace(earlier.problem, values="normal", data=""))
        if not Source(0).fits(earlier.problem):
            return
        lines += [*input_lines(earlier, Source(0), dtype), f"{call_text(earlier.problem)}  # the earlier call", ""]
    lines += [*input_lines(case, source, dtype)]
    result = lab.results[case]
    for finding in dict.fromkeys(map(result.findings.index, [main_finding(result), *result.findings])):
        for test in tests_for(
            case, result.findings[finding], conventions, lab.session.request.timeout, flaky=lab.is_flaky
        ):
            body = "\n".join([*lines, *test.changes, "", *test.lines, ""])
            if test.tensor is None:
                yield body, test
                continue
            draft = _head(lab, case, source, conventions) + body
            limits = lab.perform("script_trials:limits", case, draft, path, test.tensor)
            for assertion in assertions(test, limits or {}, exact=source.seed is None):
                yield body + "\n".join([*assertion, ""]), test


def _head(lab: Lab, case: Case, source: Source, conventions: Conventions) -> str:
    check = lab.check
    backend, guards = check.backend.name, check.guard.name.split("+") if check.guard else []
    own = [name for name in (backend, *guards) if ":" in name]
    lines = [f'"""Exits non-zero while the fault lives. {case.id}"""', *(["import sys"] if own else [])]
    lines += [*(["from pathlib import Path"] if source.seed is None else []), "import torch"]
    lines += ['sys.path.append(".")'] if own else []
    library = backends.LIBRARIES.get(backend)
    if backend in backends.TORCH:
        lines.append("attention = torch.nn.functional.scaled_dot_product_attention")
    else:
        lines += _importing(f"{library.adapter}:{library.function}" if library else backend, "attention")
    if flag := _FLAGS.get(library.kernel or "" if library else backend):
        lines.insert(-1, "from torch.nn.attention import SDPBackend, sdpa_kernel")
        lines.append(f"attention = sdpa_kernel(SDPBackend.{flag})(attention)")
    for guard in reversed(guards):
        lines += _importing(guard if ":" in guard else f"sdpa_harness.guards:{guard.replace('-', '_')}", "guard")
        lines.append("attention = guard(attention)")
    on_cpu = lab.session.plan.header.environment.device.startswith("cpu")
    if case.problem.dtype == "fp32" and not (on_cpu or conventions.precision):
        lines.append('torch.set_float32_matmul_precision("highest")  # no TF32')
        lines += [] if backend in backends.TORCH else ['import os; os.environ["TRITON_F32_DEFAULT"] = "ieee"']
    return "\n".join([*lines, "", ""])


def _importing(target: str, name: str) -> list[str]:
    module, _, attributes = target.partition(":")
    first, dot, rest = attributes.partition(".")
    return [
        f"from {module} import {first}{f' as {name}' * (first != name)}",
        *([f"{name} = {name}.{rest}"] if dot else []),
    ]


def _failure_in_a_fresh_process(path: Path, ending: Ending) -> str | None:
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(
        [sys.executable, str(path)],
        env=environ,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=OWN_WORK_SECONDS,
        check=False,
    )
    if not done.returncode or ending.exception not in done.stderr or ending.signal not in (None, -done.returncode):
        return None
    if done.returncode < 0:
        return f"(the process dies of signal {-done.returncode})"
    lines = done.stderr.strip().splitlines() or [f"(exit code {done.returncode})"]
    raising = (line for line in reversed(lines) if ending.exception in line.partition(":")[0])
    return next(raising, lines[-1]) if ending.exception else lines[0]
