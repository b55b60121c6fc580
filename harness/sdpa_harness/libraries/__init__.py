"""Holds all that is particular to one attention library."""

from pathlib import Path

_ADAPTERS = "sdpa_harness.adapters."
_FOLDER = Path(__file__).parent.with_name("adapters")


def standalone_sources(function_name: str) -> tuple[str, dict[str, str]]:
    """Returns the `module:function` that a script without our package imports, and the files to put beside it.

    The files are given as names and texts. There are none for a function that is not an adapter.
    """
    if not function_name.startswith(_ADAPTERS):
        return function_name, {}
    standalone_name = function_name.removeprefix(_ADAPTERS)
    adapter = standalone_name.partition(":")[0]
    text = (_FOLDER / f"{adapter}.py").read_text(encoding="utf-8")
    helpers = [name for name in ("refusals", "triton_interpreter") if f'.{name}"' in text]
    files = [f"{module}.py" for module in (adapter, *helpers)]
    return standalone_name, {file: (_FOLDER / file).read_text(encoding="utf-8") for file in files}
