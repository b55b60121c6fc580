import re

from builders import make_result, make_run, store
from sdpa_cases import Case
from sdpa_harness.report.coverage import coverage_of_run, details

pytest_plugins = ["builders"]


def test_only_unguarded_executed_checks_cover_anything():
    plain, strided = Case.of(dtype="fp16").id, Case.of(dtype="bf16", v_layout="stride2").id
    run = make_run(
        make_result("fail", plain),
        make_result("unsupported", strided, reason="needs stride 1. Got 2"),
        make_result("pass", strided, guard="contiguous-qkv"),
    )
    (cpu,) = coverage_of_run(run)
    report = {item.title: item.lines for item in details(cpu).items}
    assert "dtype: fp16 (1); always declined: bf16; not tried: fp32, fp64" in report
    assert report["1 cases were not executed"] == ["1: needs stride 1"]
    missing = cpu.space.tuples(cpu.space.uncovered(cpu.executed, 2))
    assert (("dtype", "fp16"), ("v_layout", "contiguous")) not in missing
    assert (("dtype", "bf16"), ("v_layout", "contiguous")) in missing
    assert cpu.shares[0].startswith(f"{16 * 15 // 2} of ")  # an unmasked forward has 16 factors


def test_the_command_reports_a_run_or_a_suite(cli_here, tmp_path):
    declined = make_result("unsupported", Case.of(v_dim=8).id, reason="needs the same last dimension")
    store(make_run(make_result(), declined, make_result(backend="math")), tmp_path / "out")
    shown = cli_here("coverage", "out", "--backend", "cpu").stdout
    assert "v_dim: same (1); always declined: less" in shown
    assert "same last dimension" in shown
    assert "math" not in shown
    assert "choose from cpu, math" in cli_here("coverage", "out", "--backend", "flash").stderr
    planned = cli_here("coverage", "--suite", "smoke").stdout
    assert "nothing was executed" in planned
    assert re.search(r"flash +[1-9]", planned)
