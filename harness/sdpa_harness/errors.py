"""Defines the harness's errors, and turns any exception into a one-line message."""

import traceback
from collections.abc import Collection

from sdpa_harness.origins import origin_of


class HarnessError(Exception):
    """The harness could not do what was asked. The message is for the user, and the exit code is 2."""


class UsageError(HarnessError):
    """A bad option, name or file."""


class DeviceBusy(UsageError):
    """The device is there, but this process cannot open it. Another may hold it, or have filled it."""


class HarnessFault(HarnessError):
    """The harness itself went wrong, and not a kernel."""


class WrongCall(AssertionError):
    """The live check has found a wrong SDPA call."""


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised too)"


def one_line(error: BaseException) -> str:
    """Returns the error's type and message. One with no message, such as a bare assert, gets its source line."""
    message = message_of(error) or "".join(frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:])
    return short_line(f"{type(error).__name__}: {message}").removesuffix(":")


def short_line(text: str) -> str:
    """Returns a kernel's message as one short line that can be encoded."""
    return " ".join(text.split())[:500].encode(errors="backslashreplace").decode()


def require_name(role: str, name: str, built_in: Collection[str]) -> None:
    if name not in built_in and not origin_of(name).is_users_code:
        raise UsageError(f"unknown {role} {name!r}; choose from {', '.join(built_in)}, or module:function")
