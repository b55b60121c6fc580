"""Tells from its name where a backend or a guard (a workaround) comes from: built in, a user's code or a library.

Stored results hold only the name, and no other module parses it. A guard `a+b` must be split into its parts first.
"""

from typing import NamedTuple

REGISTRIES = ("diffusers", "transformers")  # Each entry of these libraries' attention registries is a backend.
EVERY_BACKEND = "*"  # `list backends` gives this in place of a suite, to get every backend and not just one suite's.


class Origin(NamedTuple):
    """Every field is empty for a backend or guard that is built in under a fixed name."""

    module: str = ""  # A user's own code is named as `module:attribute`.
    attribute: str = ""
    registry: str = ""  # `diffusers-native` is the entry `native` of diffusers' registry.
    entry: str = ""

    @property
    def is_users_code(self) -> bool:
        return bool(self.module or self.attribute)


def origin_of(name: str) -> Origin:
    module, colon, attribute = name.partition(":")
    library, dash, entry = name.partition("-")
    if colon:
        return Origin(module=module, attribute=attribute)
    if dash and library in REGISTRIES:
        return Origin(registry=library, entry=entry)
    return Origin()
