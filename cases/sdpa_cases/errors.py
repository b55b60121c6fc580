"""Defines the errors for invalid cases and suites, and helpers that raise them."""

import contextlib
import difflib
from collections.abc import Collection, Iterator

import msgspec


class CaseError(ValueError):
    """A case or suite that cannot be built as described."""


class TooLarge(CaseError):
    """A case above a size limit."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise CaseError(message)


def suggestion(value: object, choices: Collection[str]) -> str:
    """Returns a question to end the message on a mistyped name, or nothing if no choice is like it."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    similar = difflib.get_close_matches(str(value).lower(), by_lower_case, n=1)
    return f". Did you mean {by_lower_case[similar[0]]}?" if similar else ""


def unknown(what: str, value: object, choices: Collection[str], more: str = "") -> str:
    return f"unknown {what} {value!r}; choose from {', '.join(choices)}{more}{suggestion(value, choices)}"


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise CaseError(unknown(what, value, choices))


def as_flag(what: str, value: object) -> bool:
    """Returns the value as a bool. Text is refused, since "false" would count as true."""
    if value not in (True, False):
        raise CaseError(f"{what} takes true or false, not {value!r}")
    return bool(value)


@contextlib.contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Turns a failure to read or decode into a CaseError whose message starts with `place`."""
    try:
        yield
    except RecursionError:
        raise CaseError(f"{place}: its values are nested too deeply") from None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise CaseError(f"{place}: {getattr(error, 'strerror', None) or error}") from None
