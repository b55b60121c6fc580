from collections.abc import Collection


class HarnessError(Exception):
    """The harness could not do what was asked. The message is for the user, and the exit code is 2."""


class UsageError(HarnessError):
    """A bad option, name or file."""


class HarnessFault(HarnessError):
    """The harness itself went wrong, so no kernel is to blame."""


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:500]


def require_name(role: str, name: str, built_in: Collection[str]) -> None:
    if name not in built_in and ":" not in name:
        raise UsageError(f"unknown {role} {name!r}; choose from {', '.join(built_in)}, or module:function")
