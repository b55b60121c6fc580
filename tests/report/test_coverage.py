from builders import make_result, make_run
from sdpa_cases import Case
from sdpa_harness.report.coverage import coverage_of_run, details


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
    assert (("dtype", "fp16"), ("v_layout", "contiguous")) not in cpu.missing(2)
    assert (("dtype", "bf16"), ("v_layout", "contiguous")) in cpu.missing(2)
    assert cpu.shares[0].startswith(f"{16 * 15 // 2} of ")  # an unmasked forward has 16 factors


def test_the_command_reports_a_run_or_a_suite(cli):
    cli("run", "--case", Case.of().id, "--case", Case.of(v_dim=8).id, "--out", "out")
    shown = cli("coverage", "out", "--backend", "cpu").stdout
    assert "v_dim: same (1); always declined: less" in shown
    assert "same last dimension" in shown
    assert "math" not in shown
    assert "choose from cpu, default, math" in cli("coverage", "out", "--backend", "flash").stderr
    planned = cli("coverage", "--suite", "pr").stdout
    assert "nothing was executed" in planned
    assert "pairs are missing" not in planned
