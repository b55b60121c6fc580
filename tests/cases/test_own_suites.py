import re

import pytest

from sdpa_cases import Case, CaseError, grid, suite
from sdpa_harness.results.runs import read_run

pytest_plugins = ["builders"]

SHORT = """
dtype = ["fp16", "bf16"]
kv_len = [63, 64]
v_layout = "packed_qkv"
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, **how):
        (tmp_path / "my.toml").write_text(text, **how)
        return suite(tmp_path / "my.toml")

    return write_and_load


def test_a_file_of_axes_is_their_grid_however_it_was_saved(load):
    expected = grid(dtype=["fp16", "bf16"], kv_len=[63, 64], v_layout="packed_qkv")
    assert load(SHORT) == load(f"schema = 1{SHORT}", encoding="utf-8-sig", newline="\r\n") == expected


@pytest.mark.parametrize("name", ["FP16", "float16", "Float16", "torch.float16", "half"])
def test_a_dtype_is_read_as_people_type_it(load, name):
    expected = Case.of(dtype="fp16")
    assert load(f'dtype = "{name}"') == [Case.of(dtype=name)] == [expected]
    assert Case.from_id(expected.id.replace("fp16", name)) == expected


def test_text_is_no_boolean_in_python_either():
    with pytest.raises(CaseError, match="causal takes true or false"):
        Case.of(causal="false")


def test_grids_inherit_the_axes_at_the_top_and_ids_stand_alone(load):
    cases = load(
        """
        dtype = "bf16"
        cases = ["fp32-b1-h1-lq4-lk4-d8"]
        [[grid]]
        scale = ["default", 1]
        [[grid]]
        dtype = "fp16"
        grads = ["none", "qkv"]
        """
    )
    first = Case.from_id("fp32-b1-h1-lq4-lk4-d8")
    assert cases == [first, *grid(dtype="bf16", scale=[None, 1]), *grid(dtype="fp16", grads=["", "qkv"])]


def test_an_axis_at_the_top_need_not_apply_to_every_grid(load):
    cases = load('mask_shape = "b11k"\n[[grid]]\nmask = "padding"\n[[grid]]\ncausal = true')
    assert cases == [Case.of(mask="padding", mask_shape="b11k"), Case.of(causal=True)]


def test_axes_apply_only_where_they_can(load):
    cases = load(
        """
        causal = [false, true]
        mask = ["none", "padding"]
        mask_type = ["bool", "additive"]
        mask_fill = -1e4
        """
    )
    additive = Case.of(mask="padding", mask_type="additive", mask_fill="-1e4")
    assert cases == [Case.of(), Case.of(mask="padding"), additive, Case.of(causal=True)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('dtype = ["fp16", "int8"]', "unknown dtype 'int8'; choose from fp16, bf16, fp32, fp64"),
        ("seq_len = 5", "unknown key 'seq_len'; choose from schema, cases, grid, dtype"),
        ('[[grid]]\n[[grid]]\nv_layout = "bhsd"', "grid 2: unknown v layout 'bhsd'; choose from contiguous, bshd"),
        ('q_len = "long"', "q_len takes a whole number, not 'long'"),
        ("q_len = [[1]]", "q_len takes a whole number"),
        ("q_len = 1.5", "q_len takes a whole number"),
        ("q_len = [4, -4]", "no case has q_len = -4: q_len must be a whole number from 0"),
        ('causal = "maybe"', "causal takes true or false"),
        ('causal = "false"', "causal takes true or false"),
        (f"q_len = {'[' * 5000}{']' * 5000}", "nested too deeply"),
        ('scale = "big"', 'scale takes a number, or "default"'),
        ('grads = "all"', "grads must be letters from qkvms, in that order, not 'all'"),
        ('mask_shape = "b11k"', "no case has mask_shape = 'b11k': it needs a mask"),
        ("heads = 4\nkv_heads = [2, 3]", "no case has kv_heads = 3: kv_heads (3) must divide heads (4)"),
        ("q_len = []", "no values given for q_len"),
        ('cases = ["fp16"]', "bad case id 'fp16'"),
        ("dtype = fp16", "line 1"),
        ("q_len = [16, 100000]\nkv_len = [16, 100000]", "a larger case needs the axis huge"),
        ('cases = ["pytorch-11257"]', "there are pytorch-112577"),
        ("grads = true", "grads must be letters from qkvms"),
        ("pattern = 5", "pattern must be as a capture names it"),
        ("schema = 2", "has schema 2"),
        ("", "describes 0 cases"),
        ("\n".join(f"{axis} = {list(range(1, 101))}" for axis in ("q_len", "kv_len", "seed")), "1,000,000 cases"),
    ],
)
def test_a_bad_file_names_the_key_and_the_valid_values(load, text, message):
    with pytest.raises(CaseError, match=f"my.toml: .*{re.escape(message)}"):
        load(text)


def test_a_file_runs_from_the_command_line(cli, tmp_path):
    (tmp_path / "my.toml").write_text(SHORT)
    done = cli("run", "--suite", "my.toml", "--backend", "cpu", "--guard", "none", "--jobs", "1", "--out", "out")
    assert done.returncode == 0
    ran = {result.case for result in read_run(tmp_path / "out").results}
    assert ran == {case.id for case in suite(tmp_path / "my.toml")}


def test_a_module_holds_cases_or_a_function_that_makes_them(cli_here, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_cases.py").write_text(
        "from sdpa_cases import grid\nlisted = grid(q_len=[1, 2])\ndef made(): yield listed[0].id\nwrong = 5\n"
    )
    assert suite("my_cases:listed") == grid(q_len=[1, 2])
    assert cli_here("list", "cases", "--suite", "my_cases:made").stdout.split() == [Case.of(q_len=1).id]
    for name, message in (("my_cases:wrong", "expected cases"), ("my_cases:none", "none"), ("no.toml", "No such file")):
        done = cli_here("run", "--suite", name)
        assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_cases_are_listed_by_axis(cli_here):
    done = cli_here("list", "cases", "--where", "dtype=fp16,bf16", "--where", "kv_len=200..", "--where", "causal=false")
    assert done.stdout.split() == [
        case.id
        for case in suite("smoke")
        if case.problem.dtype in ("fp16", "bf16") and case.problem.kv_len >= 200 and not case.problem.causal
    ]
    assert "choose from fp16" in cli_here("list", "cases", "--where", "dtype=int8").stderr
    assert "AXIS=VALUES" in cli_here("list", "cases", "--where", "causal").stderr


def test_a_listed_case_shows_its_real_strides_and_its_report(cli_here):
    shown = cli_here("list", "cases", "--case", "pytorch-169849").stdout
    v = Case.from_id(shown.split()[0]).inputs().v
    assert f"shape {tuple(v.shape)}, strides {v.stride()}, offset 3072 (6144 bytes)" in shown
    assert "https://github.com/pytorch/pytorch/issues/169849" in shown
