"""Implements `sdpa-harness list`. Each subcommand imports only what it needs, so that most of them start quickly."""

from contextlib import closing
from typing import Annotated

from typer import Option, Typer

from sdpa_cases.suites import SUITES
from sdpa_harness.option_help import HELP, WHERE
from sdpa_harness.report.sections import Item, Section
from sdpa_harness.report.terminal import plain_console, print_section

list_app = Typer(no_args_is_help=True)


@list_app.command()
def backends(device: Annotated[str | None, Option(metavar="NAME", help=HELP["device"])] = None) -> None:
    """Which backends are available, and why the rest are not."""
    from sdpa_harness.origins import EVERY_BACKEND
    from sdpa_harness.results.records import DEFAULT_TIMEOUT
    from sdpa_harness.runner.worker import Worker

    with closing(Worker(device, 1, DEFAULT_TIMEOUT)) as worker:
        probe = worker.probe(of_suite=EVERY_BACKEND)
    rows = [
        [name, f"no: {facts.why_unavailable}" if facts.why_unavailable else "yes", facts.description]
        for name, facts in probe.backends.items()
    ]
    environment = probe.environment
    title = f"Backends on {environment.device} ({environment.platform}), torch {environment.torch}"
    print_section(Section(title, ["backend", "available", "what it is"], rows), plain_console())


@list_app.command()
def guards() -> None:
    """The built-in guards, which are workarounds for faulty kernels."""
    from sdpa_harness.guards import BUILT_IN  # This imports torch.

    rows = [[name, guard.__doc__ or ""] for name, guard in BUILT_IN.items()]
    print_section(Section("Guards", ["guard", "what it does"], rows), plain_console())


@list_app.command()
def suites() -> None:
    """The built-in suites."""
    rows = [[name, build.__doc__ or ""] for name, build in SUITES.items()]
    print_section(Section("Suites", ["suite", "what it holds"], rows), plain_console())


@list_app.command()
def cases(
    suite: Annotated[str | None, Option(metavar="NAME", help=HELP["suite"])] = None,
    case: Annotated[list[str] | None, Option(metavar="ID", help="A case in place of a suite. Repeatable.")] = None,
    where: Annotated[list[str] | None, Option(metavar="AXIS=VALUES", help=WHERE)] = None,
    long: Annotated[bool, Option("--long", help="Add shapes, strides and offsets, as --case does.")] = False,
) -> None:
    """A suite's case ids, one on each line."""
    from sdpa_harness.diagnose.describe import describe
    from sdpa_harness.runner.request import Request

    console, request = plain_console(), Request(suite=suite, case_ids=case or (), where=where or ())
    for each in request.chosen(request.cases()):
        console.out("\n    ".join([each.id, *describe(each)]) if long or case else each.id)


@list_app.command()
def known_issues() -> None:
    """The upstream faults that ship with the harness, each with a reproduction."""
    from sdpa_harness.results.known_issues import load_known_issues

    items = [
        Item(issue.id, [*issue.note.description, "", *(issue.reproduction or "").splitlines(), ""])
        for issue in load_known_issues()
    ]
    print_section(Section("Known issues", items=items), plain_console())
