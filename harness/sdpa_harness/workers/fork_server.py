# STUB
from sdpa_harness.runner.fork_server import (
    _FORK_IS_UNSAFE,
    _PARENT,
    _PR_SET_PDEATHSIG,
    _TICK,
    _die_with_the_server,
    _next_message,
    _reap,
    _work_afresh,
    main,
    work,
)

__all__ = [
    "_FORK_IS_UNSAFE",
    "_PARENT",
    "_PR_SET_PDEATHSIG",
    "_TICK",
    "_die_with_the_server",
    "_next_message",
    "_reap",
    "_work_afresh",
    "main",
    "work",
]
