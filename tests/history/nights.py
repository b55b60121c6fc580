"""Short ways to store a series of nights, and to read its history."""

import io
from datetime import datetime, timedelta, timezone

from builders import make_result, make_run, store
from sdpa_harness.report.history import History
from sdpa_harness.report.stored_runs import build_timelines, find_runs
from sdpa_harness.report.terminal import plain_console, print_section

FIRST_NIGHT = datetime(2026, 1, 1, 2, tzinfo=timezone.utc)
STATES = {
    "o": {},
    "x": {"status": "fail", "ratio": 2},
    "X": {"status": "fail", "ratio": 900},
    "n": {"status": "fail", "kind": "nan_lost"},
    "c": {"status": "crash", "kind": "crash"},
    "d": {"status": "unsupported"},
    "m": {"status": "out_of_memory"},
}


def case(number):
    return f"fp32-b1-h1-lq{number + 1}-lk40-d8"


def night(folder, number, *results, header=(), **options):
    """Each night has a torch of its own, unless one is given."""
    run = make_run(*results, **{"torch": f"2.13.{number}", **options})
    for name, value in {"label": f"n{number}", "started": FIRST_NIGHT + timedelta(days=number), **dict(header)}.items():
        setattr(run.header, name, value)
    return store(run, folder / f"run-{len(list(folder.glob('run-*')))}")


def nights(folder, *traces, **options):
    """Stores a check for each trace, with a letter of STATES for each night, or a dot where it is absent."""
    for number, letters in enumerate(zip(*traces, strict=True)):
        results = [make_result(case=case(at), **STATES[letter]) for at, letter in enumerate(letters) if letter != "."]
        night(folder, number, *results, **options)
    return folder


def history_of(*paths, **options):
    return History(build_timelines(find_runs(paths), **options))


def outcomes(folder, **options):
    """Each cause's heading, and a letter for each run: x if it fails, o if it passes, a dot for no evidence."""
    entries = (entry for own in history_of(folder, **options).entries.values() for entry in own if entry.counts)
    traces = ((each.heading.name, ("." if n is None else "x" if n else "o" for n in each.counts)) for each in entries)
    return sorted((name, "".join(trace)) for name, trace in traces)


def history_text(folder, **options):
    console = plain_console(text := io.StringIO())
    for section in history_of(folder, **options).sections():
        print_section(section, console)
    return text.getvalue()
