"""Has a folder for each attention library, with its backends (in `__init__.py`), its adapter and its known issues.

An adapter is a function that calls the library: `adapter(query, key, value, **options)`. The options are the SDPA
keywords and the further features (such as softcap) that its backend supports. An adapter for packed (variable-length)
requests also gets `out` and `batch`. An adapter raises NotImplementedError for a call that it does not support.
If it has a parameter `report`, it puts any further outputs, and the name of the `kernel` that ran, into that dict.
From this package it imports only `refusals` and `triton_interpreter`, so it can be copied beside a reproduction script.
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
