"""Has a folder for each attention library, with its backends (in `__init__.py`), its adapter and its known issues.

An adapter is called as `adapter(query, key, value, **options)`, with those of SDPA's keywords and of the features that
its backend supports. One for packed requests gets `out` and `batch` too. It declines a call with NotImplementedError.
If it has a parameter `report`, it puts its side outputs and the `kernel` that ran into that dict.
It imports nothing of ours but `refusals` and `triton_interpreter`, so that copies can go beside a reproduction script.
"""

import re
from pathlib import Path

_HELPER_IMPORT = re.compile(rf"^from {__name__} import (.*)$", re.MULTILINE)


def standalone_sources(function_name: str) -> tuple[str, dict[str, str]]:
    """Returns the `module:function` that a script without our package imports, and the files to put beside it.

    The files are given as names and texts. There are none for a function that is not an adapter.
    """
    module, _, function = function_name.partition(":")
    if not module.startswith(f"{__name__}."):
        return function_name, {}
    folder = Path(__file__).parent
    adapter = folder.joinpath(*module.removeprefix(f"{__name__}.").split(".")).with_suffix(".py")
    text = adapter.read_text(encoding="utf-8")
    sources = {adapter.name: _HELPER_IMPORT.sub(r"import \1", text)}
    for helper in ", ".join(_HELPER_IMPORT.findall(text)).replace(",", "").split():
        sources[f"{helper}.py"] = (folder / f"{helper}.py").read_text(encoding="utf-8")
    return f"{adapter.stem}:{function}", sources
