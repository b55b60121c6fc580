import re

import pytest
from nights import case, history_of, history_text, night, nights

from builders import make_result


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        ([0.2, 0.5], [(0.2, 0.5)]),
        ([0.7, None, 0.9], [(0.7, 0.9)]),
        ([0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7], [(0.25, 0.6)]),
        ([0.01, 0.05], []),
        ([0.4, 0.55], []),
        ([0.9, 0.2], []),
        ([0.2, 0.2, 0.2, 0.2, 0.2, 0.9], []),
        ([0.2, 0.9, 3.0], []),  # It has become a failure, and is reported as one.
    ],
)
def test_drift(tmp_path, ratios, expected):
    for number, ratio in enumerate(ratios):
        status = "unsupported" if ratio is None else "pass" if ratio < 1 else "fail"
        night(tmp_path, number, make_result(status, ratio=ratio), make_result(case=case(9), ratio=0.3))
    found = re.findall(r"from (\d+)% to (\d+)%", history_text(tmp_path))
    assert [(int(then) / 100, int(now) / 100) for then, now in found] == expected


def test_a_drift_names_its_largest_step(tmp_path):
    for number, ratio in enumerate([0.2, 0.25, 0.7, 0.75]):
        night(tmp_path, number, make_result(ratio=ratio))
    assert "cpu: 1 check in fp32, the worst from 20% to 75% of its budget\n     most between n1 and n2" in history_text(
        tmp_path
    )


def test_only_support_that_stays_lost_is_reported(tmp_path):
    text = history_text(nights(tmp_path, "oo.d", "odoo", "dddd", "oo..", "ooom"))
    assert text.count("declines") == 1
    assert "cpu declines 1 check\n     last run in n1, declined in n3" in text


def test_the_matrix_describes_unguarded_valid_calls_on_the_torch_of_the_newest_finished_run(tmp_path):
    half, strided = "fp16-b1-h1-lq4-lk4-d64-causal", "fp32-b1-h1-lq4-lk4-d8-v:stride2"
    results = [make_result("fail", half), make_result("unsupported", strided), make_result("pass", strided, "math")]
    results += [make_result("pass", strided, guard="contiguous-qkv"), make_result("pass", f"{half}-invalid:long_v")]
    night(tmp_path, 0, *results[:2])
    night(tmp_path, 0, *results[2:], header={"suite": "another"})
    night(tmp_path, 1, make_result(), complete=False)
    section = history_of(tmp_path).support_tables[0]
    assert (section.title, section.columns) == (
        "Cases executed on cpu-test, with torch 2.13.0",
        ["axis", "value", "cpu", "math"],
    )
    for row in (
        ["dtype", "fp16", "1 of 1 (1 wrong)", "-"],
        ["head_dim", "8", "0 of 1", "1 of 1"],
        ["mask", "causal", "1 of 1 (1 wrong)", "-"],
        ["v_layout", "stride2", "0 of 1", "1 of 1"],
    ):
        assert row in section.rows
