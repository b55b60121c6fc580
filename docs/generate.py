"""Writes what follows from the source into the docs: `python docs/generate.py`, in a checkout.

That is all of reference.md, and the counts of cases and known issues. Only a run can renew a measured figure.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import typer.main
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / root) for root in ("harness", "cases")]  # Another release may be installed.

from sdpa_cases import captured, suite  # noqa: E402
from sdpa_cases.axes import AXES  # noqa: E402
from sdpa_cases.facts import FACTS  # noqa: E402
from sdpa_cases.suites import SUITES  # noqa: E402
from sdpa_harness import cli, guards, packed, supports  # noqa: E402
from sdpa_harness.backends import loading  # noqa: E402
from sdpa_harness.results import records  # noqa: E402
from sdpa_harness.results.known_issues import load_known_issues  # noqa: E402

# This is a page, a pattern that matches once in it, and the value of each of the pattern's groups.
Figure = tuple[str, str, list[int]]
NUMBER = r"(\d+(?:,\d{3})*)"
NEWEST_TORCH = "2.14.1"
# Each known issue belongs to the first family whose pattern matches the start of its id.
FAMILIES = {
    "CPU": "cpu-|math-|zero-key|empty-rows",
    "flash-attn": "flash-attn-",
    "diffusers and transformers": "diffusers-|transformers-|sage-|flash-entries",
    "CUDA": "efficient-|flash-|cudnn-|gpu-",
    "ROCm": "rocm-",
    "ONNX": "onnx",
    "XLA": "xla-",
    "AOTriton": "aotriton-",
    "Pallas": "pallas-",
    "torch's other attention": "inductor-|flex-|multi-head-|nested-|varlen-",
}

INTRODUCTION = """# Reference

```sh
sdpa-harness list backends    # also: guards, suites, cases, known-issues
```

`docs/generate.py` writes this page from the source, whose words `--help` prints too."""


def bullets(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"- `{name}`: {text}" if text else f"- `{name}`" for name, text in rows)


def commands() -> Iterator[str]:
    """An option that several commands share is described under the first."""
    described = set()
    for name, (_, summary) in cli._COMMANDS.items():
        command: Any = typer.main.get_command(cli._app([name])).commands[name]  # type: ignore[attr-defined]
        rows, shared = [], []
        for part in getattr(command, "commands", {name: command}).values():
            for each in part.params:
                is_option = each.opts[0].startswith("--")
                words = [each.opts[0], each.metavar or ""] if is_option else [each.name.upper()]
                row = (" ".join(words).strip(), each.help or "")
                if row not in described:
                    rows.append(row)
                elif row not in rows:
                    shared.append(f"`{words[0]}`")
                described.add(row)
        also = f" It takes {', '.join(dict.fromkeys(shared))} as above." if shared else ""
        yield "### baseline update" if name == "baseline" else f"### {name}"
        yield summary + also
        if rows:
            yield bullets(rows)


def declaration(function: Callable[..., Any]) -> str:
    arguments = inspect.cleandoc(function.__doc__ or "").partition("Args:\n")[2]
    texts = dict(re.findall(r"^    (\w+): (.*)", re.sub(r"\n {8}", " ", arguments), re.MULTILINE))
    parameters = inspect.signature(function).parameters.values()
    return bullets((f"{each.name}={each.default!r}".replace("'", '"'), texts[each.name]) for each in parameters)


def axes() -> str:
    rows = []
    for name, row in AXES.items():
        default = [str(row.default)] if row.default and row.type is not bool else []
        values = dict.fromkeys([*default, *map(str, row.choices)]) if row.choices else default
        rows.append(f"| `{name}` | {f'`{row.prefix}`' if row.prefix else ''} | {', '.join(values)} |")
    return "\n".join(["| Axis | In an id | Default, and other choices |", "| --- | --- | --- |", *rows])


def facts() -> str:
    """The facts of a layout are the same for each tensor, so only those of Q are listed."""
    of_q = {name.removeprefix("q_") for name in FACTS if name.startswith("q_")}
    repeated = {f"{tensor}_{name}" for tensor in ("k", "v", "mask", "grad_out") for name in of_q}
    return bullets((name, fact.phrase) for name, fact in FACTS.items() if name not in repeated)


def stored_fields(record: type) -> str:
    """A field's description is the comment on its line, or on the lines above it."""
    field = r"^((?:    # .*\n)*)    (\w+): [^#\n]*(?:# (.*))?$"
    found = re.findall(field, inspect.getsource(record), re.MULTILINE)
    rows = [(name, " ".join((above.replace("    # ", "") + beside).split())) for above, name, beside in found]
    plain = ", ".join(f"`{name}`" for name, text in rows if not text)
    return f"{plain}, and:\n\n{bullets(row for row in rows if row[1])}"


def reference() -> str:
    parts = [
        INTRODUCTION,
        "## Commands",
        *commands(),
        "## Backends",
        bullets((name, backend.description) for name, backend in loading.BUILT_IN.items()),
        "## Guards",
        bullets((name, guard.__doc__ or "") for name, guard in guards.BUILT_IN.items()),
        "## Declarations",
        "### supports",
        "`None` leaves a thing undeclared. A `functools.partial` of a kernel keeps its declarations.",
        declaration(supports),
        "### packed",
        declaration(packed),
        "## Axes",
        "[Cases and suites](cases.md#axes) gives their meanings. With no default, an axis is off or implied.",
        axes(),
        "## Facts",
        "Write `gqa=true` or `gqa=false`. Each phrase says what a true fact needs. The facts that start with `q_`\n"
        "exist for `k`, `v`, `mask` and `grad_out` too, and are false for a tensor that the case lacks.",
        facts(),
        "## Stored fields",
        "[`records.py`](../harness/sdpa_harness/results/records.py) also describes the records within these.",
        *("### A run's header", stored_fields(records.RunHeader)),
        *("### A check", stored_fields(records.Result)),
        *("### A finding", stored_fields(records.Finding)),
        *("### A capture's line", stored_fields(captured.Line)),
    ]
    return "\n\n".join(parts) + "\n"


def figures() -> Iterator[Figure]:
    for name in SUITES:
        yield "docs/cases.md", rf"^\| `{name}` \| {NUMBER}", [len(suite(name))]
    issues: dict[str, list[Any]] = {family: [] for family in FAMILIES}
    for issue in load_known_issues():
        family = next(family for family, start in FAMILIES.items() if re.match(start, issue.id))
        issues[family].append(issue)
    remaining = [issue for issue in issues["CPU"] if NEWEST_TORCH in SpecifierSet(issue.torch)]
    yield "README.md", rf"{NUMBER} of them still in {NEWEST_TORCH}", [len(remaining)]
    for family in ("CPU", "CUDA", "ROCm"):
        yield "README.md", rf"^\| torch's {family} kernels \| {NUMBER}", [len(issues.pop(family))]
    for family, own in issues.items():
        yield "docs/upstream-faults.md", rf"^\| {family} \| {NUMBER}", [len(own)]
    del issues["AOTriton"]  # They are ROCm's, seen from the source.
    yield "README.md", rf"^\| Other libraries \| {NUMBER}", [sum(map(len, issues.values()))]


def filled(text: str, pattern: str, values: list[int]) -> str:
    # A paragraph may be wrapped at any space.
    matches = list(re.finditer(pattern.replace(" ", r"\s+"), text, re.MULTILINE))
    if len(matches) != 1:
        raise LookupError(f"{pattern} matches {len(matches)} times; fix the page, or the pattern in docs/generate.py")
    for group, value in reversed(list(enumerate(values, start=1))):
        text = f"{text[: matches[0].start(group)]}{value:,}{text[matches[0].end(group) :]}"
    return text


def stale_pages() -> dict[str, str]:
    """Returns the right text of each page that is out of date."""
    pages = {"docs/reference.md": reference()}
    for page, pattern, values in figures():
        pages[page] = filled(pages.get(page) or (ROOT / page).read_text("utf-8"), pattern, values)
    return {page: text for page, text in pages.items() if text != (ROOT / page).read_text("utf-8")}


if __name__ == "__main__":
    for page, text in stale_pages().items():
        (ROOT / page).write_text(text, "utf-8")
        print(f"rewrote {page}")
