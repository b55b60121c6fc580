"""Counts the harness's own traffic with a GPU: tests/stand_in_gpu/launch python benchmarks/device_traffic.py smoke"""

import argparse
import json
import warnings
from collections import Counter
from contextlib import closing

import torch
from floor import Untimed
from stand_in import traffic

from sdpa_harness.backends import SdpaBackend
from sdpa_harness.checks.calls import Setup
from sdpa_harness.checks.pipeline import run_check
from sdpa_harness.results.records import EXECUTED
from sdpa_harness.runner.request import Request
from sdpa_harness.runner.session import Session

by_kernels = Counter()
uncounted = SdpaBackend.run


def counted(*arguments, **options):
    before = traffic.read()
    try:
        uncounted(*arguments, **options)
    finally:
        by_kernels.update(traffic.read() - before)


def measure(request):
    """Declined checks, and the reference of each problem, are charged to the executed checks."""
    with closing(Session(request)) as session:
        checks = session.plan.checks
    SdpaBackend.run = counted
    results = [run_check(Setup.load(check, torch.device("cuda"), Untimed)) for check in checks]
    executed, own = sum(result.status in EXECUTED for result in results), traffic.read() - by_kernels
    return {
        "executed checks": executed,
        **{name: round(own[name] / executed, 1) for name in ("synchronizations", "launches", "bytes to the host")},
        "cuDNN plans": len(traffic.cudnn_plans),
        "cuDNN calls": by_kernels["cuDNN calls"],
        "checks on cuDNN": sum(result.kernel == "cudnn" for result in results),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("--shard")
    warnings.simplefilter("ignore")
    print(json.dumps(measure(Request(**vars(parser.parse_args()), baseline="none")), indent=1))
