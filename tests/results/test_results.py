import json
import re

import pytest

from builders import CASE, accept, judge, make_result, make_run
from folders import TESTS
from sdpa_harness.errors import UsageError
from sdpa_harness.results import files
from sdpa_harness.results.baseline import find_baseline
from sdpa_harness.results.judge import Change
from sdpa_harness.results.runs import RunRecorder, read_run

OTHER = "fp16-b1-h1-lq4-lk4-d8"


def record(folder, *results):
    recorder = RunRecorder(make_run(complete=False).header, folder)
    for result in results:
        recorder.add(result)
    return recorder


def baseline_of(folder, *results, **environment):
    return accept(make_run(*results, **environment), folder)


def test_results_are_on_disk_as_they_arrive(tmp_path):
    recorder = record(tmp_path, make_result("fail"))
    header, line = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert {"schema", "environment"} <= header.keys()
    assert {"case", "backend", "guard", "status", "findings", "known"} <= line.keys()
    assert not read_run(tmp_path).header.complete
    assert recorder.finish(complete=True) == read_run(tmp_path)


def test_a_killed_run_opens_without_its_torn_line(tmp_path):
    record(tmp_path, make_result(), make_result(case=OTHER))
    path = tmp_path / "results.jsonl"
    path.write_text(path.read_text()[:-20])
    assert [result.case for result in read_run(path).results] == [CASE]


def test_files_of_schema_1_still_open():
    stored = TESTS / "schema_1"
    run = read_run(stored)
    baseline = find_baseline(str(stored / "baseline.jsonl"), "any")
    assert [result.status for result in run.results] == ["fail", "pass", "unsupported", "pass"]
    assert run.results[0].findings[0].found == "nan"
    assert judge(run, baseline).changes == {Change.STILL_FAILING: 1}


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    run = record(tmp_path, make_result()).finish(complete=True)
    path = tmp_path / "results.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert read_run(path) == run


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: "", "the file is empty"),
        (lambda text: text[:-20], "line 2: Input data was truncated"),
        (lambda text: text.splitlines(True)[0], "line 1: the file ends after 0 checks, and its header counts 1"),
        (lambda text: text + text.splitlines(True)[1], "line 3: repeats a check of line 2"),
        (lambda text: text.replace("lq4", "lx4"), "line 2: bad case id"),
        (lambda text: text.replace('"schema":2', '"schema":9'), "line 1: has schema 9"),
        (lambda text: text.replace('"pass"', '"passed"'), "line 2: Invalid enum value 'passed'"),
        (lambda text: text.replace('"run"', '"baseline"'), "expected a run, found a baseline"),
    ],
)
def test_a_bad_file_names_the_line_and_cause(tmp_path, corrupt, message):
    record(tmp_path, make_result()).finish(complete=True)
    path = tmp_path / "results.jsonl"
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(UsageError, match=re.escape(message)):
        read_run(path)


def test_an_oversized_file_is_refused(tmp_path, monkeypatch):
    record(tmp_path, make_result())
    monkeypatch.setattr(files, "MAX_JSONL_BYTES", 10)
    with pytest.raises(UsageError, match="larger than the limit"):
        read_run(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "change", "exit_code"),
    [
        (make_result(), make_result(), None, 0),
        (make_result(), make_result("fail"), Change.NEW_FAILURE, 1),
        (make_result(), make_result("fail", known="some-issue"), Change.NEW_FAILURE, 1),
        (make_result(), make_result("unsupported"), Change.LOST_SUPPORT, 1),
        (make_result(), make_result("out_of_memory"), Change.OUT_OF_MEMORY, 1),
        (make_result("fail"), make_result("out_of_memory"), Change.OUT_OF_MEMORY, 0),
        (make_result("fail"), make_result("fail", kind="nonfinite"), Change.WORSE, 1),
        (make_result("fail", ratio=2), make_result("fail", ratio=300), Change.WORSE, 1),
        (make_result("fail", ratio=2), make_result("fail", kind="bias", ratio=3), Change.STILL_FAILING, 0),
        (make_result("fail"), make_result("fail"), Change.STILL_FAILING, 0),
        (make_result("fail"), make_result("fail", tensor="dq"), Change.WORSE, 1),
        (make_result("fail"), make_result("crash"), Change.WORSE, 1),
        (make_result("error"), make_result("fail"), Change.WORSE, 1),
        (
            make_result("crash", kind="crash"),
            make_result("error", kind="exception", known="an-issue"),
            Change.STILL_FAILING,
            0,
        ),
        (make_result("crash", kind="crash"), make_result("error", kind="exception"), Change.OTHER_FAILURE, 1),
        (make_result("fail", kind="nan_lost"), make_result("fail", known="an-issue"), Change.WORSE, 1),
        (make_result("fail", ratio=2), make_result("fail", ratio=5), Change.STILL_FAILING, 0),
        (make_result("fail"), make_result(), Change.FIXED, 0),
        (make_result("unsupported"), make_result(), Change.GAINED_SUPPORT, 0),
        (make_result("unsupported"), make_result("fail"), Change.NEW_FAILURE, 1),
        (make_result("unsupported"), make_result("fail", known="some-issue"), Change.GAINED_SUPPORT, 0),
        (make_result(padding_rows="mean"), make_result(padding_rows="zeros"), Change.PADDING_ROWS, 0),
        (make_result(backend="math"), make_result("fail"), Change.NEW_FAILURE, 1),
    ],
)
def test_changes_against_a_baseline(tmp_path, old, new, change, exit_code):
    judgement = judge(make_run(new, make_result(case=OTHER)), baseline_of(tmp_path, old, make_result(case=OTHER)))
    assert (judgement.checks[0].change, judgement.outcome.exit_code) == (change, exit_code)


def test_an_update_keeps_the_checks_that_the_run_lacks(tmp_path):
    baseline_of(tmp_path, make_result("fail"), make_result(case=OTHER))
    entries = baseline_of(tmp_path, make_result()).results
    assert {key.case: entry.status for key, entry in entries.items()} == {CASE: "pass", OTHER: "pass"}


def test_an_update_overwrites_neither_another_platform_nor_a_broken_file(tmp_path):
    path = tmp_path / "mine.jsonl"
    before = baseline_of(path, make_result()).path.read_text()
    with pytest.raises(UsageError, match="is the baseline of cpu-test"):
        baseline_of(path, make_result(), platform="cuda-sm90")
    path.write_text(before[:-9])
    with pytest.raises(UsageError, match="line 2"):
        baseline_of(path, make_result())
    assert path.read_text() == before[:-9]


def test_an_earlier_run_serves_as_a_baseline_and_a_missing_file_does_not(tmp_path):
    record(tmp_path / "run", make_result("fail")).finish(complete=True)
    assert judge(make_run(make_result("fail")), find_baseline(str(tmp_path / "run"), "cpu-test")).outcome.exit_code == 0
    with pytest.raises(UsageError, match="No such file"):
        find_baseline(str(tmp_path / "typo.jsonl"), "cpu-test")


@pytest.mark.parametrize(
    ("rules", "results", "exit_code"),
    [
        ({}, [make_result("fail", known="some-issue")], 0),
        ({}, [make_result("timeout")], 1),
        ({}, [], 2),
        ({}, [make_result("unsupported"), make_result("out_of_memory")], 2),
        ({"required": ["flash"]}, [make_result("fail"), make_result("unsupported", backend="flash")], 2),
        ({"gate": "g"}, [make_result("fail"), make_result(guard="g")], 0),
        (
            {"gate": "g"},
            [make_result(), make_result("fail", guard="g")],
            1,
        ),
        ({"gate": "g"}, [make_result("fail")], 1),
        ({"gate": "g"}, [make_result(), make_result("fail", guard="other")], 0),
    ],
)
def test_exit_codes(rules, results, exit_code):
    assert judge(make_run(*results, rules=rules)).outcome.exit_code == exit_code
