"""The matrix: one test for each check. The --sdpa-* options choose the suite, backends and guards."""

from sdpa_harness import assert_conforms


def test_check(sdpa_check):
    assert_conforms(sdpa_check.backend.name, sdpa_check.case, guard=sdpa_check.key.guard)
