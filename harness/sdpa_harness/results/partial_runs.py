"""Merges the shards of a run, and finds the results that a resumed run can keep. Both need parts that match."""

from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from sdpa_harness.errors import UsageError
from sdpa_harness.origins import origin_of
from sdpa_harness.results import runs
from sdpa_harness.results.files import checksum, remove_if_empty
from sdpa_harness.results.records import CheckKey, Result, Run, RunHeader

_MACHINE = ("cpu", "gpu", "driver")  # A job may be continued on another machine of its platform.


def _request(header: RunHeader) -> dict[str, object]:
    versions = {"platform": header.environment.platform, "torch": header.environment.torch, "harness": header.harness}
    options = {"suite": header.suite, "conditions": header.where, "guards": header.guards, "repeat": header.repeat}
    return {**versions, **options}


def _libraries(header: RunHeader) -> dict[str, object]:
    details = {name: value for name, value in header.environment.details.items() if name not in _MACHINE}
    return {**details, "harness checksum": header.code and header.code.harness}


def _users_code(header: RunHeader) -> dict[str, object]:
    return {"source checksum": header.code.source, "binaries' checksum": header.code.binaries} if header.code else {}


def _all_settings(header: RunHeader) -> dict[str, object]:
    files = [Path(file).name for file in (header.baseline_file or "none", *header.known_issues)]
    rules = {"gate": header.gate, "--fail-on": header.fail_on, "baseline and known issues": files}
    return {**_request(header), **_libraries(header), **_users_code(header), **rules}


def _first_difference(ours: Mapping[str, object], theirs: Mapping[str, object]) -> str | None:
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name):
            return f"{name} {ours.get(name)}, not {theirs.get(name)}"
    return None


def header_mismatch(one: RunHeader, other: RunHeader) -> str | None:
    """Returns why two headers cannot belong to one run, or None."""
    return _first_difference(_all_settings(one), _all_settings(other))


def merge_shards(shards: Mapping[Path, Run]) -> Run:
    first_path, first = next(iter(shards.items()))
    count = (first.header.shard or "1/1").partition("/")[2]
    paths: dict[int, Path] = {}
    header = replace(first.header, shard=None, code=first.header.code and replace(first.header.code, files={}))
    for path, shard in shards.items():
        index, _, of = (shard.header.shard or "1/1").partition("/")
        if why := header_mismatch(shard.header, first.header):
            raise UsageError(f"{path} does not belong with {first_path}: it has {why}")
        if not (index.isdecimal() and of.isdecimal() and int(of) == int(count) and 1 <= int(index) <= int(of)):
            raise UsageError(f"{path} is shard {index}/{of}, and {first_path} is one of {count}")
        if paths.setdefault(int(index), path) != path:
            raise UsageError(f"{paths[int(index)]} and {path} are both shard {index}/{of}")
        if not shard.header.complete:
            raise UsageError(f"{path} did not finish; continue it with --resume")
        header.issues = header.issues | shard.header.issues
        header.required = list(dict.fromkeys([*header.required, *shard.header.required]))
        if header.code and shard.header.code:
            for file, crc in shard.header.code.files.items():
                if header.code.files.setdefault(file, crc) != crc:
                    raise UsageError(f"{path} ran with another {file}; run all shards with the same one")
    if len(paths) < int(count):
        missing = [f"{at}/{count}" for at in range(1, min(int(count), len(paths) + 20) + 1) if at not in paths]
        raise UsageError(f"missing shard {', '.join(missing)}")
    results = [result for shard in shards.values() for result in shard.results]
    for key, times in Counter(result.key for result in results).most_common(1):
        if times > 1:
            raise UsageError(f"two shards hold {key.backend} on {key.case}, so they were cut from different lists")
    if len({frozenset(result.backend for result in shard.results) for shard in shards.values() if shard.results}) > 1:
        raise UsageError("the shards ran different backends")
    header.started = min((shard.header.started for shard in shards.values() if shard.header.started), default=None)
    return Run(header, results)


def merge_folders(shards: list[Path], out: Path) -> Run:
    files = [runs.results_file(path).resolve() for path in shards]
    with runs.claim_folder(out, inputs=shards):
        if len(set(files)) < len(files):
            raise UsageError("a shard is given twice")
        run = merge_shards({path: runs.read_run(path) for path in shards})
        copy = files[0].with_name(runs.JOB_BASELINE)
        if len({checksum(file.with_name(copy.name)) for file in files}) > 1:
            raise UsageError(f"the shards were judged against different baselines, or some lack their {copy.name}")
        recorder = runs.RunRecorder(run.header, out, run.results)
        recorder.keep_copy(copy if copy.exists() else None)
        return recorder.finish(complete=True)


def results_to_keep(folder: Path, header: RunHeader, planned: Collection[CheckKey]) -> tuple[list[Result], int]:
    """Returns the valid results of the run that `claim_folder` set aside, and how many others are out of date."""
    if not (folder / runs.REPLACED / runs.RESULTS_FILE).exists():
        return [], 0
    runs.move_run(folder / runs.REPLACED, folder)  # If resuming is refused, the folder stays as it was.
    remove_if_empty(folder / runs.REPLACED)
    earlier = runs.read_run(folder)
    old, unplanned = earlier.header, [result for result in earlier.results if result.key not in planned]
    why = _first_difference(_request(old), _request(header))
    if old.shard != header.shard:
        why = f"shard {old.shard or '1/1'}, not {header.shard or '1/1'}"
    if unplanned and not why:
        why = f"a check that this run lacks, {unplanned[0].backend} on {unplanned[0].case}"
    if why:
        raise UsageError(f"cannot resume {folder}: it has {why}")
    if _libraries(old) != _libraries(header) or header.timeout < old.timeout or not (old.code and header.code):
        return [], len(earlier.results)
    files = old.code.files | {file: crc for each in earlier.results for file, crc in (each.files or {}).items()}
    is_same_code = _users_code(old) == _users_code(header) and all(checksum(Path(f)) == files[f] for f in files)
    header.code.files = files if is_same_code else {}

    def is_valid(result: Result) -> bool:
        if result.failed_outside_kernel or result.status == "out_of_memory":
            return False
        if origin_of(result.backend).is_users_code or origin_of(result.guard or "").is_users_code:
            # A process that was lost could not say which files it had read.
            return is_same_code and result.status not in ("crash", "timeout")
        return result.status != "timeout" or header.timeout == old.timeout

    kept = list(filter(is_valid, earlier.results))
    return kept, len(earlier.results) - len(kept)
