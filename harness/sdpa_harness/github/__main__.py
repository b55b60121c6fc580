"""Runs one step as `python -m sdpa_harness.github STEP`. Its inputs are environment variables."""

import sys

from sdpa_harness.errors import HarnessError
from sdpa_harness.github import comment, job, nightly, pull_request

STEPS = {
    "prepare": pull_request.prepare,
    "check": pull_request.check,
    "comment": comment.update,
    "plan": nightly.plan,
    "shard": nightly.shard,
    "report": nightly.report,
    "history": nightly.history,
}

try:
    sys.exit(STEPS[sys.argv[1]]())
except HarnessError as error:
    job.annotate("error", str(error))
    sys.exit(2)
