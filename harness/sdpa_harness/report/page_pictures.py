"""Describes where in its tensors a result is wrong, in the form that page_pictures.js draws."""

from msgspec import Struct

from sdpa_harness.report.examples import dim_names
from sdpa_harness.results.records import Finding, Result


class Dim(Struct, frozen=True):
    name: str
    size: int
    cell: float  # One mark stands for this many indices.


class Drawing(Struct, frozen=True):
    tensor: str  # A picture of one item and head adds their indices.
    strips: tuple[tuple[Dim, str], ...]  # These are the dims outside the plane, each with its marks.
    rows: Dim | None = None
    columns: Dim | None = None
    bands: tuple[tuple[int, str], ...] = ()


def drawings(result: Result) -> tuple[Drawing, ...]:
    """Returns one for each wrong tensor whose finding says where it is wrong."""
    first: dict[str | None, Finding] = {}
    for finding in result.findings:
        if finding.shape and len(finding.shape) == len(finding.where) and all(finding.where):
            first.setdefault(finding.tensor, finding)
    return tuple(map(_drawing, first.values()))


def _drawing(finding: Finding) -> Drawing:
    # Dims are paired from the last, since a tensor may have more of them than there are names.
    dims = zip(*map(reversed, (dim_names(finding), finding.shape or (), finding.where)), strict=False)
    strips = [(Dim(name, size, size / len(marks)), marks) for name, size, marks in dims][::-1]
    tensor = finding.tensor or "out"
    if len(strips) < 2 or not finding.picture:
        return Drawing(tensor, tuple(strips))
    *outer, (rows, _), (columns, _) = strips
    tensor += str(list(finding.index[:-2])) if finding.index and outer else ""
    height, width = finding.picture.cell
    plane = Dim(rows.name, rows.size, height), Dim(columns.name, columns.size, width)
    return Drawing(tensor, tuple(strip for strip in outer if strip[0].size > 1), *plane, finding.picture.bands)
