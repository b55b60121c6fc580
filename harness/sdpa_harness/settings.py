"""Reads `[tool.sdpa-harness]` in pyproject.toml, which gives defaults for the options of `run` and of pytest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from sdpa_cases.errors import require_choice
from sdpa_harness.results.files import MEGABYTE, as_usage_error, open_text
from sdpa_harness.results.judge import Change

SETTINGS_FILE = Path("pyproject.toml")
_TABLE = "sdpa-harness"
_Text = Annotated[str, Meta(min_length=1)]
_REPEATABLE = ("case", "model", "patch", "where", "backend", "guard", "require", "known-issues", "fail-on")
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("suite", "values", "device", "gate", "baseline", "base", "shard", "out", "label"), _Text),
    **dict.fromkeys(_REPEATABLE, list[_Text]),
    **{"timeout": float, "minutes": float, "repeat": int, "resume": bool, "details": bool},
    **{"jobs": Annotated[int, Meta(ge=1, le=256)], "max-failures": Annotated[int, Meta(ge=1)]},
}
# An option replaces the setting of its name, and those that would contradict it or make it run something else.
# A command that repeats one check must not replace the run that `out` holds either.
_ALSO_REPLACES = {
    "suite": ("case", "values"),
    "case": ("suite", "values", "model", "patch", "where", "shard", "out", "resume"),
    "model": ("suite", "values", "case", "where", "shard", "out", "resume"),
    "backend": ("require",),
    "guard": ("patch", "gate"),
    "patch": ("guard", "gate"),
}


def read_settings(path: Path = SETTINGS_FILE) -> dict[str, Any]:
    """Returns the table's checked values, with `_` for `-` in their names."""
    if not path.exists():
        return {}
    with as_usage_error(path.name), open_text(path, MEGABYTE) as file:
        tools = msgspec.convert(msgspec.toml.decode(file.read()).get("tool", {}), dict[str, Any])
        for name in tools:
            if name != _TABLE and name.lower().replace("_", "-") == _TABLE:
                raise ValueError(f"write [tool.{_TABLE}], not [tool.{name}]")
    settings = {}
    with as_usage_error(f"{path.name}, [tool.{_TABLE}]"):
        for name, value in msgspec.convert(tools.get(_TABLE, {}), dict[str, Any]).items():
            require_choice("setting", name, sorted(_TYPES))
            with as_usage_error(f"{path.name}, the setting {name}"):
                is_single = name in _REPEATABLE and isinstance(value, str)
                settings[name.replace("-", "_")] = msgspec.convert([value] if is_single else value, _TYPES[name])
        for change in settings.get("fail_on", ()):
            require_choice("change", change, [each.value for each in Change])
    return settings


def with_settings(options: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Completes the options. One that is None or an empty list was not given."""
    given = {name: value for name, value in options.items() if value not in (None, (), [])}
    replaced = {other for name in given for other in _ALSO_REPLACES.get(name, ())}
    if "patch" in replaced and settings.get("gate") in settings.get("patch", ()):
        replaced.add("gate")
    if given.get("baseline") == "none":
        replaced.add("fail_on")
    return {name: value for name, value in settings.items() if name not in replaced} | given
