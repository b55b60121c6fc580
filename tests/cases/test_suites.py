import functools
import hashlib
import itertools
import re

import pytest
import torch
from torch.nn.attention import SDPBackend

from sdpa_cases import Case
from sdpa_cases import suite as build_suite
from sdpa_cases.case import axis_choices
from sdpa_cases.facts import is_misaligned
from sdpa_cases.generate.covering import Space
from sdpa_cases.generate.factors import LENGTH_CLASSES, kernel_space, row_of
from sdpa_cases.suites import SUITES, id_file, nightly
from sdpa_cases.suites.families import MASK_SHAPES
from sdpa_cases.suites.regressions import reports
from sdpa_cases.suites.top_up import additions

FUSED = {"flash", "efficient", "cudnn", "cpu"}
suite = functools.cache(build_suite)


@pytest.fixture(scope="module", autouse=True)
def parse_each_id_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Case, "from_id", functools.cache(Case.from_id))
        yield


def supporting_kernels(case):
    """The dispatch rules of torch 2.13 for sm80, on a case's real sizes and strides."""
    problem, placements = case.problem, case.placements()
    mask, dims = placements.get("mask"), (problem.head_dim, problem.v_dim)
    half, aligned = problem.dtype in ("fp16", "bf16"), all(size % 8 == 0 for size in dims)
    unusual = problem.unusual_form not in (None, "torch.func") or problem.invalid != "none"
    if unusual or any(placements[name].strides[-1] != 1 for name in "qkv"):
        return set()
    plain_mask = mask is None or (len(mask.shape) in (2, 4) and "m" not in problem.grads)
    dense_mask = mask is None or mask.strides[-1] == 1
    square = problem.q_len == problem.kv_len
    supports = {
        "flash": half and dims[0] == dims[1] <= 256 and mask is None and (square or not problem.causal),
        "efficient": problem.dtype != "fp64" and aligned and dense_mask and problem.kv_heads == problem.heads,
        "cudnn": half
        and aligned
        and max(dims) <= 128
        and plain_mask
        and dense_mask
        and problem.kv_len > 1
        and not (problem.dropout and problem.q_len == 1),
        "cpu": dims[0] == dims[1] and plain_mask and not problem.dropout,
    }
    return {kernel for kernel in FUSED if supports[kernel]}


@functools.cache
def pr_rows():
    return [(case, row_of(case), supporting_kernels(case)) for case in suite("pr")]


@pytest.mark.parametrize("kernel", sorted(FUSED))
def test_pr_gives_each_fused_kernel_all_pairs_and_few_misaligned_cases(kernel):
    supported = {case: row for case, row, kernels in pr_rows() if kernel in kernels}
    assert len(supported) >= 300
    assert not kernel_space(kernel).uncovered(supported.values(), 2).any()
    assert 4 <= sum(map(is_misaligned, supported)) <= 12


def test_nightly_gives_each_fused_kernel_all_triples_and_all_pairs_with_misaligned_layouts():
    cases = nightly()
    rows = [(row_of(case), kernels) for case in cases if (kernels := supporting_kernels(case))]
    for kernel in FUSED:
        supported = [row for row, kernels in rows if kernel in kernels]
        assert not kernel_space(kernel).uncovered(supported, 3).any()
        assert not kernel_space(kernel, misaligned=True).uncovered(supported, 2).any()
    assert {*suite("pr"), *suite("regressions")} <= {*cases}
    assert {*suite("smoke")} <= {*suite("pr")}


def test_the_cpu_kernel_accepts_the_cases_that_are_made_for_it():
    intended = [case for case, row, _ in pr_rows() if kernel_space("cpu").admits(row) and not case.problem.unusual_form]
    for case in intended[::20]:
        inputs = case.inputs()
        options = {name: option for name, option in inputs.options.items() if name != "enable_gqa"}
        if options.keys() == inputs.options.keys():
            choice = torch._fused_sdp_choice(inputs.q, inputs.k, inputs.v, **options)
            assert SDPBackend(choice) == SDPBackend.FLASH_ATTENTION, case.id


@pytest.mark.parametrize("strength", [2, 3])
def test_an_array_covers_exactly_the_tuples_that_some_valid_row_has(strength):
    factors = {"a": "123", "b": "123", "c": "12", "d": "1234"}
    conflicts = [([("a", "1")], [("c", "1")]), ([("b", "1")], [("c", "2")]), ([("d", "4")], [("a", "2"), ("a", "3")])]
    small = Space(factors, conflicts, [[factor] for factor in factors])
    every = [dict(zip(factors, values, strict=True)) for values in itertools.product(*factors.values())]
    valid = [row for row in every if not any(all(row.items() & side for side in sides) for sides in conflicts)]
    rows = list(small.cover([], strength))

    def tuples(rows):
        return {each for row in rows for each in itertools.combinations(row.items(), strength)}

    assert all(row in valid for row in rows)
    assert tuples(rows) == tuples(valid) == set(small.tuples(small.uncovered([], strength)))
    assert len(rows) < len(valid)


def test_a_row_with_a_value_that_hides_faults_covers_only_the_pairs_with_it():
    small = Space({"a": "12", "b": "12", "c": "12"}, [], [], hiding=[("a", "2")])
    missing = small.tuples(small.uncovered([{"a": "2", "b": "1", "c": "1"}], 2))
    assert (("b", "1"), ("c", "1")) in missing
    assert (("a", "2"), ("c", "1")) not in missing
    assert not small.uncovered(small.cover([], 2), 2).any()


@pytest.mark.parametrize(
    ("name", "count", "digest"), [("pr", 4234, "b332e7d6a678a45e"), ("nightly", 6112, "f1f64b891624ee23")]
)
def test_every_released_case_is_still_there(name, count, digest):
    released = id_file(name).read_text().split()[:count]
    assert hashlib.sha256(" ".join(released).encode()).hexdigest()[:16] == digest
    assert set(released) <= {case.id for case in SUITES[name]()}


def test_the_committed_lists_lack_nothing():
    assert additions() == {"pr": [], "nightly": [], "features": []}, "run python -m sdpa_cases.suites.top_up"


def test_smoke_has_every_layout_mask_and_dtype():
    seen = {pair for case in suite("smoke") for pair in case.axes().items()}
    for axis in ("dtype", "values", "mask", "mask_fill", "v_layout"):
        assert {(axis, value) for value in axis_choices(axis)} <= seen
    assert {("mask_shape", shape) for shape in MASK_SHAPES} <= seen
    assert len(MASK_SHAPES) == 28


def test_pr_has_every_named_value_and_length():
    seen = {pair for case in suite("pr") for pair in case.axes().items()}
    for axis in ("mask_type", "broadcast", "autograd", "invalid"):
        assert {(axis, value) for value in axis_choices(axis)} <= seen
    assert set(itertools.product(("q_len", "kv_len"), itertools.chain([0], *LENGTH_CLASSES.values()))) <= seen
    assert {("rank", 2), ("rank", 3), ("rank", 5), ("batch", 0)} <= seen


@pytest.mark.parametrize("name", ["smoke", "pr", "regressions"])
def test_suites_have_no_duplicates_and_end_with_the_risky_cases(name):
    risky = [is_misaligned(case) or case.problem.invalid != "none" for case in suite(name)]
    assert len({case.id for case in suite(name)}) == len(risky)
    assert risky == sorted(risky)
    assert 0 < sum(risky) <= 20


def test_each_report_has_a_case_in_one_suite_and_a_link_if_it_is_public():
    listed = {case.id for case in (*suite("regressions"), *suite("huge"))}
    for name, report in reports().items():
        assert Case.from_id(report.case).id == report.case in listed
        assert re.findall(r"(?<=-)\d{2,}", name) == re.findall(r"\d+$", report.link or "")


def test_huge_passes_each_limit():
    def largest(measure):
        return max(measure(case) for case in suite("huge"))

    assert min(largest(lambda case: case.problem.batch), largest(lambda case: case.problem.heads)) > 65535
    for tensor in ("q", "k", "v", "mask", "grad_out"):
        extents = [each.extent for case in suite("huge") for name, each in case.placements().items() if name == tensor]
        assert any(2**31 < extent < 2**32 for extent in extents)
        assert max(extents) > 2**32
