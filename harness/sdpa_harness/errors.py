"""Defines the harness's errors, and turns any exception into a one-line message."""

import os
import re
import sysconfig
import traceback
from collections.abc import Collection, Sequence

from sdpa_cases.errors import unknown
from sdpa_harness.origins import origin_of

_PLUMBING = re.compile(r"/(sdpa_harness|sdpa_cases|torch)/|^<(frozen |string>)")
_MAX_FRAMES = 6


class HarnessError(Exception):
    """The harness could not do what was asked. The message is for the user, and the exit code is 2."""


class UsageError(HarnessError):
    """A bad option, name or file."""


class DeviceBusy(UsageError):
    """The device is there, but this process cannot open it. Another process may hold it or fill its memory."""


class HarnessFault(HarnessError):
    """The harness itself went wrong, and not a kernel."""


class WrongCall(AssertionError):
    """An SDPA call of a running program gave a wrong result. `capture(check=True)` raises this error."""


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ raised too)"


def one_line(error: BaseException) -> str:
    """Returns the error's type and message. Without a message, as after a bare assert, the source line is used."""
    message = message_of(error) or "".join(frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:])
    return short_line(f"{type(error).__name__}: {message}").removesuffix(":")


def short_line(text: str) -> str:
    """Returns a kernel's message as one short line that can be encoded."""
    return " ".join(text.split())[:500].encode(errors="backslashreplace").decode()


def users_frames(error: BaseException) -> list[str]:
    return frames_to_show(traceback.extract_tb(error.__traceback__))


def frames_to_show(stack: Sequence[traceback.FrameSummary]) -> list[str]:
    """Returns the stack's lines in the user's own code, and the library's line that raised, if it was one."""

    def package_of(frame: traceback.FrameSummary) -> str:
        """Is empty for a file that is not installed."""
        return frame.filename.partition("-packages/")[2].partition("/")[0]

    frames = [each for each in stack if not _PLUMBING.search(each.filename)]
    frames = [each for each in frames if package_of(each) or not each.filename.startswith(sysconfig.get_path("stdlib"))]
    # The user's code may be installed too. It is then the package that the harness called.
    own = [each for each in frames[:-1] if package_of(each) in ("", package_of(frames[0]))]
    own += frames[-1:]
    lines = (f"{place_in_source(each.filename, each.lineno)}, in {each.name}: {each.line}" for each in own)
    return [short_line(line).removesuffix(":") for line in dict.fromkeys(lines)][-_MAX_FRAMES:]


def relative_path(file: str) -> str:
    """A path within the working directory is then valid in another checkout too."""
    return file.removeprefix(f"{os.getcwd()}/")


def place_in_source(file: str, line: int | None) -> str:
    return f"{relative_path(file).rpartition('-packages/')[2]}:{line}"


def require_name(role: str, name: str, built_in: Collection[str]) -> None:
    if name not in built_in and not origin_of(name).is_users_code:
        raise UsageError(unknown(role, name, built_in, ", or module:function"))
