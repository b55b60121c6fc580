import contextlib
from collections.abc import Collection, Iterator

import msgspec


class CaseError(ValueError):
    """A case or suite that cannot be built as described."""


class TooLarge(CaseError):
    """A case above a size limit."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise CaseError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")


@contextlib.contextmanager
def blaming(place: object) -> Iterator[None]:
    """Report a failure to read or decode as an error at `place`."""
    try:
        yield
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise CaseError(f"{place}: {getattr(error, 'strerror', None) or error}") from None
