"""Says what is known of a wrong call: its findings, its kernel, a known issue, and whether its values matter."""

import torch

from sdpa_cases import Case, CaseError
from sdpa_cases.axes import MASK_DEFAULTS
from sdpa_harness.backends.environment import describe_environment
from sdpa_harness.capturing.describe import Described
from sdpa_harness.capturing.sighting import Sighting
from sdpa_harness.oracle.judge import Oracle
from sdpa_harness.results.known_issues import load_known_issues, mark_known
from sdpa_harness.results.records import Finding, Result


def of_findings(
    described: Described, findings: list[Finding], kernel: str, backend: str, device: torch.device
) -> list[str]:
    environment = describe_environment(device)
    issues = [issue for issue in load_known_issues() if issue.applies_in(environment)]
    result = Result(case=described.case.id, backend=backend, guard=None, status="fail", kernel=kernel)
    result.findings = findings
    mark_known(result, issues)
    known = [f"known issue {each.id}: {each.explanation}" for each in issues if each.id == result.known]
    return [*(finding.message for finding in findings), f"kernel: {kernel}, on {environment.title}", *known]


def needs_real_values(sighting: Sighting, described: Described) -> bool:
    """Returns whether the forward is right when generated values take the place of Q, K and V, in the same layouts.

    Unlike a replay, this sees whatever the program has patched or set.
    """
    call, problem = sighting.call, described.case.problem
    if not sighting.again or not described.values or described.note or problem.dropout or problem.is_empty:
        return False
    unmasked = {name: each for name, each in described.case.axes().items() if name not in MASK_DEFAULTS}
    try:
        inputs = Case.of(**unmasked | {"mask": "none", "pattern": "", "mask_layout": "contiguous"}).inputs(
            call.q.device
        )
    except CaseError:
        return False
    out = sighting.again(call.mapped(torch.Tensor.detach).holding(q=inputs.q, k=inputs.k, v=inputs.v))
    if out.shape != described.out_shape:
        return False
    oracle = Oracle(problem, call.q.device, given=described.values | inputs.views)
    outputs = {"out": out.reshape(problem.shape("grad_out"))}
    return not oracle.judge(outputs, sighting.conventions, aggregates=False).findings
