from collections.abc import Collection


class CaseError(ValueError):
    """A case or suite that cannot be built as described."""


class TooLarge(CaseError):
    """A case above a size limit."""


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise CaseError(f"unknown {what} {value!r}; choose from {', '.join(choices)}")
