"""Defines the harness's errors, and turns any exception into a one-line message."""

import traceback
from collections.abc import Collection


class HarnessError(Exception):
    """The harness could not do what was asked. The message is for the user, and the exit code is 2."""


class UsageError(HarnessError):
    """A bad option, name or file."""


class DeviceBusy(UsageError):
    """The device is there, but this process cannot open it. Another may hold it, or have filled it."""


class HarnessFault(HarnessError):
    """The harness itself went wrong, so no kernel is to blame."""


class WrongCall(AssertionError):
    """The live check has found a wrong SDPA call."""


def words_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised too)"


def one_line(error: BaseException) -> str:
    """Returns the error's type and message. One with no message, such as a bare assert, gets its source line."""
    words = words_of(error) or "".join(frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:])
    return storable(f"{type(error).__name__}: {words}").removesuffix(":")


def storable(text: str) -> str:
    """Returns a kernel's message as one short line that can be encoded."""
    return " ".join(text.split())[:500].encode(errors="backslashreplace").decode()


def require_name(role: str, name: str, built_in: Collection[str]) -> None:
    if name not in built_in and ":" not in name:
        raise UsageError(f"unknown {role} {name!r}; choose from {', '.join(built_in)}, or module:function")
