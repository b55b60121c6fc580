"""Writes repro.py: drafts are tried until one fails on the backend and passes on a right kernel."""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sdpa_cases import Case
from sdpa_cases.kinds.packed import PackedProblem
from sdpa_cases.operands.buffers import MARGIN, fenced_buffer, poisoned_buffer, untouched_buffer
from sdpa_cases.operands.masks import unpadded
from sdpa_cases.operands.values import torch_dtype
from sdpa_harness.backends.families import registries
from sdpa_harness.backends.registry import BUILT_IN
from sdpa_harness.checks.calls import in_inference
from sdpa_harness.diagnose import script_runs as trials
from sdpa_harness.diagnose.lab import Lab
from sdpa_harness.diagnose.scripts.assertions import CALL, Ending, assertions, script_test
from sdpa_harness.diagnose.scripts.inputs import VALUES_FILE, Source, input_lines, view
from sdpa_harness.diagnose.scripts.packed import judged_tensor, packed_lines
from sdpa_harness.diagnose.scripts.quoting import Function, definition
from sdpa_harness.diagnose.scripts.symptoms import snapshot
from sdpa_harness.libraries import standalone_sources
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.results.backend_names import registry_of
from sdpa_harness.results.failures import main_finding
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.out_folder import foreign_file
from sdpa_harness.results.records import FLASH_VARIABLE
from sdpa_harness.workers.process import OWN_WORK_SECONDS

SCRIPT = "repro.py"
_SEEDS = 3
_HELPERS: tuple[Function, ...] = (poisoned_buffer, fenced_buffer, untouched_buffer, view, unpadded, snapshot)


@dataclass(frozen=True)
class Reproduction:
    case: Case
    source: str
    output: str  # its last words, in a fresh process
    files: list[str]  # that must lie beside it


def write_reproduction(lab: Lab, cases: Sequence[Case], folder: Path) -> Reproduction | None:
    """Of the first of these failing cases that allows one. A script with no file beside it is preferred."""
    path = (folder / SCRIPT).resolve()
    conventions = lab.perform(trials.conventions, cases[0]) or Conventions()
    function, copies = _function_of(lab.check.backend.name)
    for name, text in copies.items():
        copy, source_code = path.with_name(name), text.encode()
        if copy.exists() and not copy.read_bytes().startswith(source_code.partition(b"\n")[0]):
            raise foreign_file(copy)
        write_atomically(copy, [source_code])
    cases = list(dict.fromkeys(cases))
    drawing = [(case, Source(seed)) for case in cases for seed in range(_SEEDS)]
    storing = [
        (case, Source(None)) for case in cases if not (case.problem.huge or isinstance(case.problem, PackedProblem))
    ]
    for case, source in (draft for draft in drawing + storing if draft[1].fits(draft[0].problem)):
        if source.seed is None:
            lab.perform(trials.write_values, case, path.with_name(VALUES_FILE))
        head = _head(lab, function, case, source, conventions)
        for body, ending in _bodies(lab, case, source, conventions, head, path):
            if not _ends_as_it_should(lab.perform(trials.ending, case, head + body, path, control=False), ending):
                continue
            control = "import torch\nfrom pathlib import Path\n" + body
            has_a_control = _means_what_torch_does(conventions) and trials.has_a_right_kernel(case.problem)
            if has_a_control and lab.perform(trials.ending, case, control, path, control=True) != trials.PASSED:
                continue
            write_atomically(path, [(head + body).encode()])
            lab.worker.retire_process()  # A GPU in exclusive-process mode has room for one of the two.
            if output := _failure_in_a_fresh_process(path, ending):
                files = [*([VALUES_FILE] if source.seed is None else []), *copies]
                return Reproduction(case, head + body, output, files)
    for name in (SCRIPT, VALUES_FILE):
        path.with_name(name).unlink(missing_ok=True)
    return None


def _function_of(backend: str) -> tuple[str, dict[str, str]]:
    """Returns the `module:function` that a script imports, and the adapters that have to be copied beside it."""
    function = BUILT_IN[backend].function_name if backend in BUILT_IN else backend
    function = registries.function_of(library) if (library := registry_of(backend)) else function
    return standalone_sources(function)


def _means_what_torch_does(conventions: Conventions) -> bool:
    return replace(conventions, flushes_fp16=False, truncates_bf16=False) == Conventions()


def _ends_as_it_should(found: str | None, ending: Ending) -> bool:
    if found is None or not ending.exception:
        return found is None and not ending.exception
    return found == ending.error if ending.error else found.partition(":")[0] == ending.exception


def _bodies(
    lab: Lab, case: Case, source: Source, conventions: Conventions, head: str, path: Path
) -> Iterator[tuple[str, Ending]]:
    dtype, device, result = case.problem.dtype, lab.session.plan.header.environment.device, lab.results[case]

    def body(lines: list[str]) -> str:
        used = (helper for helper in _HELPERS if any(f"{helper.__name__}(" in line for line in lines))
        start = [f'dtype, device = {torch_dtype(dtype)}, "{device}"', f"torch.manual_seed({source.seed or 0})", ""]
        return "\n".join([*start, *(line for helper in used for line in definition(helper, MARGIN=MARGIN)), *lines, ""])

    if isinstance(case.problem, PackedProblem):
        finding = main_finding(result)
        limit = lab.perform(trials.limit_for_any_draw, case, judged_tensor(case.problem, finding)) or 0.0
        yield (
            body(packed_lines(case.problem, limit, finding, graphed=result.replay == "graph")),
            Ending.of(finding),
        )
        return
    inputs = []
    for earlier in case.calls()[:-1]:
        if not Source(0).fits(earlier.problem):  # Only its form is likely to count.
            earlier = replace(earlier, problem=replace(earlier.problem, values="normal", data=""))
        if not Source(0).fits(earlier.problem):
            return
        inputs += [*input_lines(earlier, Source(0), dtype), f"{CALL}  # the earlier call", ""]
    inputs += [*input_lines(case, source, dtype), ""]
    for finding in sorted(result.findings, key=lambda each: each is not main_finding(result)):
        request, judged = lab.session.request, in_inference(case) if finding.in_inference else case
        test = script_test(judged, finding, conventions, request.timeout, flaky=lab.is_flaky, repeat=request.repeat)
        if test and test.tensor:
            limits = lab.perform(trials.limits, case, head + body(inputs + test.lines), path, test.tensor)
            for assertion in assertions(test.tensor, limits or {}, exact=source.seed is None):
                yield body(inputs + test.lines + assertion), test.ending
        elif test:
            yield body(inputs + test.lines), test.ending


def _head(lab: Lab, function: str, case: Case, source: Source, conventions: Conventions) -> str:
    check = lab.check
    built_in, guards = BUILT_IN.get(check.backend.name), check.guard.name.split("+") if check.guard else []
    own = [name for name in (check.backend.name, *guards) if ":" in name]
    library = registry_of(check.backend.name)
    own += (plugins := registries.plugins() if library else [])
    lines = [f'"""Exits non-zero while the fault lives. {case.id}"""', *(["import sys"] if own else [])]
    lines += [*(["from pathlib import Path"] if source.seed is None else []), "import torch"]
    lines += [*(['sys.path.append(".")'] if own else []), *_importing(function, "attention")]
    if library:
        entry = check.backend.name.removeprefix(f"{library}-")
        lines += [f"import {module}" for module in (*plugins, "functools")]
        lines.append(f"attention = functools.partial(attention, entry={entry!r})")
    if flash := lab.session.plan.header.environment.details.get(FLASH_VARIABLE):
        lines.append(f"torch.nn.attention.activate_flash_attention_impl({flash!r})")
    if built_in and built_in.sdpa_flag:
        lines.append("from torch.nn.attention import SDPBackend, sdpa_kernel")
        lines.append(f"attention = sdpa_kernel(SDPBackend.{built_in.sdpa_flag})(attention)")
    for guard in reversed(guards):
        lines += _importing(guard if ":" in guard else f"sdpa_harness.guards:{guard.replace('-', '_')}", "guard")
        lines.append("attention = guard(attention)")
    on_cpu = lab.session.plan.header.environment.device.startswith("cpu")
    if case.problem.dtype == "fp32" and not (on_cpu or conventions.precision):
        lines.append('torch.set_float32_matmul_precision("highest")  # no TF32')
        lines += [] if built_in and built_in.is_torchs_own else ['import os; os.environ["TRITON_F32_DEFAULT"] = "ieee"']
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
