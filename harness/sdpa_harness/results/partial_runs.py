"""Handles runs that come in parts: it merges shards, and resumes a killed run."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from sdpa_harness.errors import UsageError
from sdpa_harness.results.files import checksum
from sdpa_harness.results.records import CheckKey, Result, Run, RunHeader
from sdpa_harness.results.runs import REPLACED, RESULTS_FILE, put_back, read_run

_MACHINE = ("cpu", "gpu", "driver")  # A job may be continued on another machine of its platform.


def _request(header: RunHeader) -> dict[str, object]:
    environment = header.environment
    asked = {"suite": header.suite, "conditions": header.where, "guards": header.guards, "repeat": header.repeat}
    return {"platform": environment.platform, "torch": environment.torch, "harness": header.harness, **asked}


def _libraries(header: RunHeader) -> dict[str, object]:
    """Returns what every result depends on."""
    details = {name: value for name, value in header.environment.details.items() if name not in _MACHINE}
    return {**details, "harness checksum": header.code and header.code.harness}


def _own_code(header: RunHeader) -> dict[str, object]:
    """Returns what the results of a user's kernels and guards depend on too."""
    return {"source checksum": header.code.source, "binaries' checksum": header.code.binaries} if header.code else {}


def _rules(header: RunHeader) -> dict[str, object]:
    files = [Path(file).name for file in (header.baseline_file or "none", *header.known_issues)]
    return {"gate": header.gate, "--fail-on": header.fail_on, "baseline and known issues": files}


def _difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    names = (name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name))
    return next((f"{name} {ours.get(name)}, not {theirs.get(name)}" for name in names), None)


def mismatch(one: RunHeader, other: RunHeader) -> str | None:
    """Returns why two headers cannot be of one run, or None."""
    ours, theirs = ({**_request(each), **_libraries(each), **_own_code(each), **_rules(each)} for each in (one, other))
    return _difference(ours, theirs)


def merged(shards: Mapping[Path, Run]) -> Run:
    first_path, first = next(iter(shards.items()))
    count = (first.header.shard or "1/1").partition("/")[2]
    places: dict[int, Path] = {}
    header = replace(first.header, shard=None, code=first.header.code and replace(first.header.code, files={}))
    for path, shard in shards.items():
        index, _, of = (shard.header.shard or "1/1").partition("/")
        if why := mismatch(shard.header, first.header):
            raise UsageError(f"{path} does not belong with {first_path}: it has {why}")
        if not (index.isdecimal() and of.isdecimal() and int(of) == int(count) >= int(index) > 0):
            raise UsageError(f"{path} is shard {index}/{of}, and {first_path} is one of {count}")
        if places.setdefault(int(index), path) != path:
            raise UsageError(f"{places[int(index)]} and {path} are both shard {index}/{of}")
        if not shard.header.complete:
            raise UsageError(f"{path} did not finish; continue it with --resume")
        header.issues = header.issues | shard.header.issues
        header.required = list(dict.fromkeys([*header.required, *shard.header.required]))
        for file, crc in shard.header.code.files.items() if shard.header.code else ():
            if header.code and header.code.files.setdefault(file, crc) != crc:
                raise UsageError(f"{path} ran with another {file}; run all shards with the same one")
    if len(places) < int(count):
        missing = [f"{at}/{count}" for at in range(1, min(int(count), len(places) + 20) + 1) if at not in places]
        raise UsageError(f"missing shard {', '.join(missing)}")
    results = [result for shard in shards.values() for result in shard.results]
    for key, times in Counter(result.key for result in results).most_common(1):
        if times > 1:
            raise UsageError(f"two shards hold {key.backend} on {key.case}, so they were cut from different lists")
    if len({frozenset(result.backend for result in shard.results) for shard in shards.values() if shard.results}) > 1:
        raise UsageError("the shards ran different backends")
    header.started = min(filter(None, (shard.header.started for shard in shards.values())), default=None)
    return Run(header, results)


def results_to_keep(folder: Path, header: RunHeader, planned: Collection[CheckKey]) -> tuple[list[Result], int]:
    """Returns the results of an earlier attempt in a claimed folder that still hold, and how many are out of date."""
    if not (folder / REPLACED / RESULTS_FILE).exists():
        return [], 0
    put_back(folder)  # If resuming is refused, the folder stays as it was.
    earlier = read_run(folder)
    why = _difference(_request(earlier.header), _request(header))
    if earlier.header.shard != header.shard:
        why = f"shard {earlier.header.shard or '1/1'}, not {header.shard or '1/1'}"
    if stranger := next((result for result in earlier.results if result.key not in planned), None):
        why = why or f"a check that this run lacks, {stranger.backend} on {stranger.case}"
    if why:
        raise UsageError(f"cannot resume {folder}: it has {why}")
    then = earlier.header
    if _libraries(then) != _libraries(header) or header.timeout < then.timeout or not (then.code and header.code):
        return [], len(earlier.results)
    files = then.code.files | {file: crc for each in earlier.results for file, crc in (each.files or {}).items()}
    has_same_code = _own_code(then) == _own_code(header) and all(checksum(Path(file)) == files[file] for file in files)
    header.code.files = files if has_same_code else {}

    def still_holds(result: Result) -> bool:
        if result.is_unjudged or result.status == "out_of_memory":
            return False
        if ":" in f"{result.backend}{result.guard}":  # A process that was lost could not say which files it had read.
            return has_same_code and result.status not in ("crash", "timeout")
        return result.status != "timeout" or header.timeout == then.timeout

    kept = list(filter(still_holds, earlier.results))
    return kept, len(earlier.results) - len(kept)
