"""Planted faults: each is the tiled kernel with one step replaced. A class's docstring says what is wrong with it."""

import inspect
import re

from sdpa_harness.selftest.faults import dropout, gradients, indexing, layout, masks, numerics, state
from sdpa_harness.selftest.tiled import Tiled

FAULTS: dict[str, type[Tiled]] = {
    f"{module.__name__.rpartition('.')[2]}/{re.sub('(?<=.)(?=[A-Z])', '-', name).lower()}": fault
    for module in (layout, masks, indexing, numerics, gradients, dropout, state)
    for name, fault in vars(module).items()
    if inspect.isclass(fault)
    and issubclass(fault, Tiled)
    and fault.__module__ == module.__name__
    and not name.startswith("_")
}
