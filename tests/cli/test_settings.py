import json
import re
import shlex

import pytest
import typer

from sdpa_harness.cli import _app
from sdpa_harness.errors import UsageError
from sdpa_harness.results.runs import read_run
from sdpa_harness.settings import read_settings

pytest_plugins = ["builders"]

WRONG = "mine:v_with_k_row_stride"
MODEL = """
import torch


class Layer(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x.repeat(1, 1, 1, 2)[..., :16])


def load(device):
    return Layer(), (torch.linspace(-1, 1, 128).reshape(1, 2, 4, 16),)


def patch(model):
    pass
"""
CONFORMS = """
from sdpa_harness import assert_conforms


def test_check(sdpa_check):
    assert_conforms(sdpa_check.backend.name, sdpa_check.case)
"""


@pytest.fixture
def settle(tmp_path):
    (tmp_path / "tiny.toml").write_text('q_len = [3, 4]\nv_layout = ["contiguous", "padded"]')
    (tmp_path / "team.py").write_text(MODEL)

    def write(**settings):
        lines = [f"{name.replace('_', '-')} = {json.dumps(value)}" for name, value in settings.items()]
        (tmp_path / "pyproject.toml").write_text("\n".join(["[tool.sdpa-harness]", *lines]))

    return write


def statuses(folder):
    return {result.key: result.status for result in read_run(folder).results}


def test_each_option_of_run_is_a_setting(tmp_path):
    (path := tmp_path / "pyproject.toml").write_text("[tool.sdpa-harness]\nnothing = 1")
    with pytest.raises(UsageError) as refused:
        read_settings(path)
    options = typer.main.get_command(_app(["run"])).commands["run"].params
    listed = re.search("choose from ([a-z, -]+)", str(refused.value))[1]
    assert sorted(listed.split(", ")) == sorted(each.opts[0][2:] for each in options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.sdpa-harness]\nbackends = ['cpu']", "unknown setting 'backends'.* Did you mean backend"),
        ("[tool.sdpa-harness]\nknown_issues = 'a'", "Did you mean known-issues"),
        ("[tool.sdpa-harness]\nsuite = ['pr']", "the setting suite: Expected `str`"),
        ("[tool.sdpa-harness]\njobs = 0", "the setting jobs: Expected `int` >= 1"),
        ("[tool.sdpa-harness]\nfail-on = 'fxed'", "Did you mean fixed"),
        ("[tool.sdpa_harness]\nsuite = 'pr'", r"write \[tool.sdpa-harness\]"),
        ("[tool.sdpa-harness\n", "pyproject.toml: .*line 1"),
    ],
)
def test_a_bad_setting_is_refused_by_name_and_leaves_no_stale_report(cli_here, tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.md").write_text("# SDPA harness: OK")
    done = cli_here("run", "--out=out")
    assert done.returncode == 2
    assert re.search(message, done.stderr)
    assert not (tmp_path / "out/report.md").exists()


def test_a_file_from_windows_and_a_single_name_read_like_any_other(tmp_path):
    (path := tmp_path / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.sdpa-harness]\r\nbackend = "cpu"\r\n')
    assert read_settings(path) == {"backend": ["cpu"]}


def test_the_command_line_pytest_and_the_baseline_agree(cli_here, run_pytest, settle, tmp_path):
    settle(suite="tiny.toml", backend=[WRONG], where=["q_len=3"], out="out", baseline="accepted")
    assert cli_here("run", "--baseline=none").returncode == 1
    of_the_command = statuses(tmp_path / "out")
    assert sorted(of_the_command.values()) == ["fail", "pass"]
    assert run_pytest(CONFORMS, "--sdpa-baseline=none").returncode == 1
    assert statuses(tmp_path / "out") == of_the_command

    assert "recorded 2 checks, 1 of them failing, in accepted/" in cli_here("baseline", "update").stdout
    assert cli_here("run").returncode == 0
    for words in ([], ["-n2"]):
        (tmp_path / "out/results.jsonl").unlink()
        assert "1 passed, 1 xfailed" in run_pytest(CONFORMS, *words).stdout
        assert statuses(tmp_path / "out") == of_the_command


def test_pytest_is_left_alone_until_a_test_uses_the_harness_but_refuses_a_bad_setting(run_pytest, settle, tmp_path):
    settle(require=["cudnn"], out="out")
    done = run_pytest("def test_other():\n    pass")
    assert (done.returncode, "sdpa-harness" in done.stdout, (tmp_path / "out").exists()) == (0, False, False)
    settle(sute="pr")
    done = run_pytest("def test_other():\n    pass")
    assert (done.returncode, "Did you mean suite?" in done.stderr) == (2, True)


@pytest.mark.parametrize("broken", ["checks/test_other.py", "conftest.py"])
def test_an_earlier_run_is_set_aside_if_pytest_cannot_import_a_file(run_pytest, settle, tmp_path, broken):
    settle(out="out")
    for folder in ("out", "checks"):
        (tmp_path / folder).mkdir()
    (tmp_path / "out/report.md").write_text("# SDPA harness: OK")
    (tmp_path / broken).write_text("import missing_extension")
    assert run_pytest("def test_other():\n    pass").returncode
    assert not (tmp_path / "out/report.md").exists()


def test_a_tests_marker_outranks_the_suite_of_the_settings(run_pytest, settle):
    settle(suite="pr")
    source = "import pytest\n@pytest.mark.sdpa_suite('tiny.toml')\ndef test_case(sdpa_case):\n    pass"
    assert "4 passed" in run_pytest(source).stdout


def test_a_failures_command_repeats_that_check_alone_whatever_the_settings(cli_here, settle, tmp_path):
    rules = {"patch": ["team:patch"], "gate": "team:patch", "require": ["math"], "where": ["v_layout=padded"]}
    settle(suite="tiny.toml", backend=[WRONG, "math"], model=["team:load"], jobs=1, out="out", **rules)
    assert cli_here("run").returncode == 1
    failures = [each for each in read_run(tmp_path / "out").results if each.rerun and not each.guard]
    assert {each.case.startswith("model:") for each in failures} == {False, True}
    for failure in (failures[0], failures[-1]):
        assert cli_here(*shlex.split(failure.rerun)[1:], "--out=again").returncode == 1
        assert statuses(tmp_path / "again") == {failure.key: "fail"}
    whole = statuses(tmp_path / "out")
    cli_here(*shlex.split(failures[0].rerun)[1:])
    assert statuses(tmp_path / "out") == whole
