"""Writes repro.py for a failure. Scripts are tried until one fails on the backend and passes on a correct kernel."""

import inspect
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sdpa_cases import Case
from sdpa_harness.backends import sdpa_signature
from sdpa_harness.backends.loading import BUILT_IN
from sdpa_harness.checks.check import Check
from sdpa_harness.diagnose import script_runs
from sdpa_harness.diagnose.script import VALUES_FILE, Script, can_draw_values, earlier_calls
from sdpa_harness.diagnose.script_runs import UsersKernel
from sdpa_harness.diagnose.shrink import Experiments
from sdpa_harness.guard_specs import specs_of
from sdpa_harness.libraries import registries, standalone_sources, triton_on_cpu
from sdpa_harness.oracle.conventions import Conventions
from sdpa_harness.origins import origin_of
from sdpa_harness.results.failures import main_finding, normalize_error
from sdpa_harness.results.files import write_atomically
from sdpa_harness.results.records import FLASH_VARIABLE, Environment, Finding
from sdpa_harness.results.runs import foreign_file_error
from sdpa_harness.runner.process import SECONDS_BETWEEN_CALLS

SCRIPT = "repro.py"
_SEEDS_PER_CASE = 3
_FLAKY_CALLS = 500  # A script for a flaky failure calls the kernel at least this often.
_RACE_FACTOR = 5  # A script repeats a call this many times as often as the run did, so it seldom misses a race.


@dataclass(frozen=True)
class Reproduction:
    case: Case
    source: str
    output: str  # This is the error that the script prints in a fresh process.
    files: list[str]  # These files must be in the script's folder.


def write_reproduction(experiments: Experiments, cases: Sequence[Case], folder: Path) -> Reproduction | None:
    """Writes the first script that reproduces one of these cases. Random inputs are tried before stored inputs."""
    path = (folder / SCRIPT).resolve()
    conventions = experiments.call_in_worker(script_runs.conventions_of, cases[0]) or Conventions()
    users = experiments.call_in_worker(script_runs.users_kernel, cases[0]) or UsersKernel()
    adapters = copy_adapters(experiments.check.backend.name, folder, users)
    cases = list(dict.fromkeys(cases))
    generated = [(case, seed) for case in cases if can_draw_values(case.problem) for seed in range(_SEEDS_PER_CASE)]
    stored = [(case, None) for case in cases if case.problem.is_dense and not case.problem.huge]
    for case, seed in [*generated, *stored]:
        for script in _candidate_scripts(experiments, case, seed, conventions, users, path):
            if output := _verified_output(experiments, script, path):
                files = [VALUES_FILE, *adapters] if seed is None else adapters
                return Reproduction(case, script.render(), output, files)
    for name in (SCRIPT, VALUES_FILE):
        path.with_name(name).unlink(missing_ok=True)
    return None


def copy_adapters(backend: str, folder: Path, users: UsersKernel) -> list[str]:
    """Copies the files that a script needs to call the backend without this package, and returns their names."""
    _, files = standalone_sources(_function_name(backend))
    if users.is_interpreted:
        files |= standalone_sources(f"{triton_on_cpu.__name__}:enable_on_import")[1]
    if users.adaptation:
        files["sdpa_signature.py"] = inspect.getsource(sdpa_signature)
    for name, text in files.items():
        first_line = text.partition("\n")[0].encode()
        if (folder / name).exists() and not (folder / name).read_bytes().startswith(first_line):
            raise foreign_file_error(folder / name)
        write_atomically(folder / name, [text.encode()])
    return list(files)


def _function_name(backend: str) -> str:
    if registry := origin_of(backend).registry:
        return registries.function_of(registry)
    return BUILT_IN[backend].function_name if backend in BUILT_IN else backend


def kernel_code(check: Check, environment: Environment, conventions: Conventions, users: UsersKernel) -> str:
    """Returns the code that defines `attention`: the check's backend, wrapped in its guards (workarounds)."""
    origin, built_in = origin_of(check.backend.name), BUILT_IN.get(check.backend.name)
    guards = specs_of(check.guard.name) if check.guard else ()
    plugins = registries.plugins() if origin.registry else []
    lines = []
    if plugins or origin.is_users_code or any(guard.is_users_code for guard in guards):
        lines += ["import sys", 'sys.path.append(".")']
    if users.is_interpreted:
        lines += ["import triton_on_cpu", "triton_on_cpu.enable_on_import()"]
    lines += _import_as("attention", standalone_sources(_function_name(check.backend.name))[0])
    if users.adaptation:
        keywords = "".join(f", {name}={value!r}" for name, value in users.adaptation.items() if value)
        lines += [
            "from sdpa_signature import with_sdpa_signature",
            f"attention = with_sdpa_signature(attention{keywords})",
        ]
    if origin.registry:
        lines += [f"import {module}" for module in (*plugins, "functools")]
        lines.append(f"attention = functools.partial(attention, entry={origin.entry!r})")
    if flash := environment.details.get(FLASH_VARIABLE):
        lines.append(f"torch.nn.attention.activate_flash_attention_impl({flash!r})")
    if built_in and built_in.sdpa_flag:
        lines.append("from torch.nn.attention import SDPBackend, sdpa_kernel")
        lines.append(f"attention = sdpa_kernel(SDPBackend.{built_in.sdpa_flag})(attention)")
    for guard in reversed(guards):
        function = guard.name if guard.is_users_code else f"sdpa_harness.guards:{guard.name.replace('-', '_')}"
        lines += [*_import_as("guard", function), "attention = guard(attention)"]
    if check.case.problem.dtype == "fp32" and not (environment.device.startswith("cpu") or conventions.precision):
        lines.append('torch.set_float32_matmul_precision("highest")  # no TF32')
        if not (built_in and built_in.is_plain_sdpa):
            lines += ["import os", 'os.environ["TRITON_F32_DEFAULT"] = "ieee"']
    return "\n".join(lines)


def _import_as(name: str, function: str) -> list[str]:
    """Returns the lines that bind a `module:attribute` to the name."""
    origin = origin_of(function)
    first, _, rest = origin.attribute.partition(".")
    lines = [f"from {origin.module} import {first}" + ("" if first == name else f" as {name}")]
    if rest:
        lines.append(f"{name} = {name}.{rest}")
    return lines


def _candidate_scripts(
    experiments: Experiments, case: Case, seed: int | None, conventions: Conventions, users: UsersKernel, path: Path
) -> Iterator[Script]:
    """Yields the scripts that may show how the case fails, main finding first. With no seed, values are stored."""
    result, request = experiments.results[case], experiments.session.request
    environment = experiments.session.plan.header.environment
    base = Script(
        case,
        main_finding(result),
        kernel=kernel_code(replace(experiments.check, case=case), environment, conventions, users),
        seed=seed or 0,
        device=environment.device,
        conventions=conventions,
        timeout=request.timeout,
        calls=max(_FLAKY_CALLS if experiments.is_flaky else 0, _RACE_FACTOR * request.repeat),
        is_flaky=experiments.is_flaky,
        replays_a_graph=result.replay == "graph",
    )
    if base.problem.is_packed:
        limit = experiments.call_in_worker(script_runs.packed_limit, case, base.tensor)
        yield replace(base, limit=limit or script_runs.Limit("largest", 0))
        return
    if not all(can_draw_values(call.problem) for call in earlier_calls(case)):
        return
    if seed is None:
        if not (sizes := experiments.call_in_worker(script_runs.write_values, case, path.with_name(VALUES_FILE))):
            return
        base = replace(base, stored_sizes=sizes)
    for finding in sorted(result.findings, key=lambda each: each is not base.finding):
        script = replace(base, finding=finding)
        if script.test == "values":
            limits = experiments.call_in_worker(script_runs.dense_limits, case, script.render(), path, script.tensor)
            for limit in limits or []:
                # One element's budget holds only for the very values that it was derived from.
                if limit.measure != "element" or seed is None:
                    yield replace(script, limit=limit)
        elif script.test:
            yield script


def _verified_output(experiments: Experiments, script: Script, path: Path) -> str | None:
    """Writes the script and returns its error, if it fails like the finding, and passes on a correct kernel."""
    case, source, exception = script.case, script.render(), _expected_exception(script.finding)
    outcome = experiments.call_in_worker(script_runs.outcome, case, source, path)  # This is None if the worker died.
    if script.finding.error:
        fails_the_same = outcome == normalize_error(script.finding.error)
    elif exception:
        fails_the_same = outcome is not None and outcome.partition(":")[0] == exception
    else:
        fails_the_same = outcome is None
    if not fails_the_same:
        return None

    has_torchs_conventions = replace(script.conventions, flushes_fp16=False, truncates_bf16=False) == Conventions()
    if has_torchs_conventions and script_runs.torch_supports(case.problem):
        without_kernel = replace(script, kernel="").render()
        outcome = experiments.call_in_worker(script_runs.outcome, case, without_kernel, path, on_correct_kernel=True)
        if outcome != script_runs.PASSED:
            return None
    write_atomically(path, [source.encode()])
    experiments.worker.restart()  # A GPU in exclusive-process mode cannot serve both worker and script.
    return _output_of_a_fresh_process(path, script.finding)


def _expected_exception(finding: Finding) -> str:
    """Returns the name of the exception that shows the finding, or "" if the process must die."""
    if finding.error:
        return finding.error.partition(":")[0]
    return "" if finding.kind in ("crash", "timeout") else "AssertionError"


def _output_of_a_fresh_process(path: Path, finding: Finding) -> str | None:
    """Runs the script as a user would, and returns its error. Returns None unless it fails like the finding."""
    command = [sys.executable, str(path)]
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(command, env=environ, capture_output=True, errors="replace", timeout=SECONDS_BETWEEN_CALLS)
    exception = _expected_exception(finding)
    if not done.returncode or exception not in done.stderr or finding.signal not in (None, -done.returncode):
        return None
    if done.returncode < 0:
        return f"(the process dies of signal {-done.returncode})"
    lines = done.stderr.strip().splitlines() or [f"(exit code {done.returncode})"]
    if not exception:
        return lines[0]
    return next((line for line in reversed(lines) if exception in line.partition(":")[0]), lines[-1])
