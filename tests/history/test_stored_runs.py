import csv
import inspect
import io
import itertools
import math
import os
import shutil
from datetime import timedelta

import pandas as pd
import pytest
from nights import FIRST_NIGHT, case, history_of, night, nights, outcomes

import sdpa_harness
from builders import make_result, make_run, review
from folders import TESTS
from sdpa_cases.axes import AXES
from sdpa_harness.errors import UsageError
from sdpa_harness.guard_specs import GuardSpec
from sdpa_harness.report import stored_runs
from sdpa_harness.report.formats import csv_table

OLD = {"label": None, "started": None}


def names(*paths, **options):
    return {timeline.title: timeline.names for timeline in history_of(*paths, **options).timelines}


def test_runs_go_by_time_unless_versions_are_asked_for(tmp_path):
    runs = [night(tmp_path, at, torch=torch) for at, torch in enumerate(["2.13.0+cpu", "2.8.0+cu128", "2.8.0+cpu"])]
    assert names(*runs) == names(*reversed(runs)) == {"cpu-test": ["n0", "n1", "n2"]}
    assert names(tmp_path, by_version=True) == {"cpu-test": ["n1", "n2", "n0"]}


def test_runs_of_the_first_release_go_by_their_paths(tmp_path):
    for number in (10, 9):
        shutil.copytree(night(tmp_path, 0, header=OLD), tmp_path / f"old/night-{number}")
    timed = night(tmp_path, 0)
    assert names(timed, tmp_path / "old") == {"cpu-test": [f"{tmp_path}/old/night-9", f"{tmp_path}/old/night-10", "n0"]}


def test_equal_and_missing_labels_are_told_apart(tmp_path):
    for number, (label, torch) in enumerate([("a", "2.8"), ("a", "2.9"), ("a", "2.9"), (None, "2.10"), (None, "2.11")]):
        night(tmp_path, number, torch=torch, header={"label": label})
    expected = ["a (torch 2.8)", "a (2026-01-02)", "a (2026-01-03)", "torch 2.10", "torch 2.11"]
    assert names(tmp_path) == {"cpu-test": expected}


def test_stable_and_nightly_torch_that_run_side_by_side_have_a_timeline_each(tmp_path):
    for number in (0, 1):
        for torch in ("2.13.0", f"2.14.0.dev2026010{number + 1}"):
            night(tmp_path, number, torch=torch)
    assert names(tmp_path) == {"cpu-test (stable)": ["n0", "n1"], "cpu-test (nightly)": ["n0", "n1"]}


def test_a_run_that_is_given_twice_or_copied_counts_once(tmp_path):
    run = night(tmp_path, 0, make_result())
    shutil.copytree(run, tmp_path / "copy")
    shutil.copytree(night(tmp_path, 1, make_result()), tmp_path / "run-1/.replaced")
    assert names(run, run / "results.jsonl", tmp_path) == {"cpu-test": ["n0", "n1"]}


def test_each_shard_counts_for_the_checks_that_it_has(tmp_path):
    for number, index in itertools.product((0, 1), (1, 2)):
        status = "fail" if (number, index) == (1, 1) else "pass"
        night(tmp_path, number, make_result(status, case(index)), header={"shard": f"{index}/2"})
    assert outcomes(tmp_path) == [("BROKE", "o.x.")]


def test_a_killed_run_counts_for_the_checks_that_it_has(tmp_path):
    file = nights(tmp_path, "ox", "oo") / "run-1/results.jsonl"
    file.write_text(file.read_text().replace('"complete":true,"checks":2', '"complete":false')[:-20])
    assert outcomes(tmp_path) == [("BROKE", "ox")]
    assert history_of(tmp_path).timelines[0].description.endswith("n1 did not finish")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema":2', '"schema":9', "line 1: has schema 9"),
        ('"format":"run"', '"format":"baseline"', "line 1: expected a run, found a baseline"),
        ("2.13.0", "latest", "its torch version: Invalid version"),
        ('"pass"', '"fine"', "line 2: Invalid enum value"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, old, new, message):
    file = night(tmp_path, 0, make_result()) / "results.jsonl"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UsageError, match=f"run-0.*{message}"):
        history_of(tmp_path)


def test_loading_nothing_is_an_error(tmp_path):
    for paths, message in [((), "no run is given"), ([tmp_path], "no results.jsonl"), (["absent"], "No such file")]:
        with pytest.raises(UsageError, match=message):
            sdpa_harness.load(*paths)


def test_load_gives_typed_columns_and_values_as_they_are(tmp_path):
    masked = "bf16-b1-h1-lq4-lk9-d8-scale:-0.5-mask:holes-mtype:additive"
    night(tmp_path, 1, make_result("fail", masked, "=mine:kernel", ratio=1.234), make_result(fingerprint=7))
    night(tmp_path, 2)
    old = shutil.copy(TESTS / "schema_1/results.jsonl", tmp_path / "old.jsonl")
    frame = sdpa_harness.load(str(tmp_path), old)
    assert set(AXES) < set(frame.columns)
    assert frame["label"].value_counts().to_dict() == {str(old): 4, "n1": 2, "n2": 0}
    row = frame[frame["dtype"] == "bf16"].iloc[0]
    expected = {"status": "fail", "backend": "=mine:kernel", "mask_fill": "-inf", "scale": -0.5, "kv_len": 9}
    expected |= {"ratio": 1.234, "causal": False, "findings": "mismatch", "started": FIRST_NIGHT + timedelta(days=1)}
    assert {name: row[name] for name in expected} == expected
    types = {"status": "category", "kv_len": "int32", "causal": "bool", "ratio": "float64", "fingerprint": "Int32"}
    assert {name: str(frame[name].dtype) for name in types} == types
    assert not any(map(pd.api.types.is_object_dtype, frame.dtypes))
    assert frame["guard"].isna().all()
    assert math.isnan(frame["scale"].iloc[-1])


def test_a_run_with_no_checks_loads(tmp_path):
    assert sdpa_harness.load(night(tmp_path, 0))["status"].tolist() == []


@pytest.fixture
def parsed(monkeypatch):
    """Lists the runs whose JSON has been parsed."""
    runs, parse = [], stored_runs.read_run
    monkeypatch.setattr(stored_runs, "read_run", lambda run: runs.append(run) or parse(run))
    return runs


def test_the_copy_serves_until_the_run_or_the_format_changes(tmp_path, parsed, monkeypatch):
    file = night(tmp_path, 0, make_result(ratio=0.25)) / "results.jsonl"
    pd.testing.assert_frame_equal(sdpa_harness.load(file), sdpa_harness.load(file))
    assert len(parsed) == 1
    times = (file.stat().st_atime_ns, file.stat().st_mtime_ns)
    file.write_text(file.read_text().replace("0.25", "0.75"))
    os.utime(file, ns=times)
    assert sdpa_harness.load(file)["ratio"].tolist() == [0.75]
    monkeypatch.setattr(stored_runs, "_code_checksum", lambda: 0)
    sdpa_harness.load(file)
    assert len(parsed) == 3


def test_a_change_to_the_code_that_fills_a_copy_outdates_it(monkeypatch):
    covered = []
    monkeypatch.setattr(stored_runs, "checksum", lambda path: covered.append(str(path)) or 0)
    stored_runs._code_checksum.__wrapped__()
    for code in (stored_runs.load, stored_runs.read_run, stored_runs.guard_verdicts, GuardSpec):
        assert inspect.getfile(code) in covered


def test_a_copy_that_is_damaged_or_cannot_be_written_does_no_harm(tmp_path):
    run = night(tmp_path, 0, make_result())
    expected, copy = sdpa_harness.load(run), run / "results.jsonl.parquet"
    copy.write_bytes(copy.read_bytes()[:500])
    pd.testing.assert_frame_equal(sdpa_harness.load(run), expected)
    copy.unlink()
    copy.mkdir()  # Unlike a folder's permissions, this stops root too.
    pd.testing.assert_frame_equal(sdpa_harness.load(run), expected)
    assert sorted(path.name for path in run.iterdir()) == ["results.jsonl", copy.name]


def test_the_csv_tells_its_runs_apart():
    runs = [make_run(make_result()) for _ in range(4)]
    runs[0].header.label, runs[1].header.started = "monday", FIRST_NIGHT
    rows = csv.DictReader(io.StringIO(csv_table([review(run) for run in runs])))
    unnamed = "cpu-test, torch 2.13.0+cpu"
    assert [row["run"] for row in rows] == [
        "monday",
        f"{unnamed}, 2026-01-01 02:00",
        unnamed,
        f"{unnamed} [2]",
    ]
