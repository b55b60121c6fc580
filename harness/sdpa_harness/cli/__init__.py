"""Implements the `sdpa-harness` command."""

import gc
import importlib
import io
import sys
import traceback
from collections.abc import Sequence

import typer

from sdpa_harness import __version__
from sdpa_harness.errors import HarnessError

# Each command has a module and a summary. Only the chosen command is imported, so that --help is quick.
_COMMANDS = {
    "run": ("run", "Check attention kernels against the reference and the baseline, with guards off and on."),
    "compare": ("reporting", "Show what has changed from OLD to NEW. Regressions exit with 1."),
    "report": ("reporting", "Report on stored runs, each against its platform's baseline."),
    "history": ("reporting", "Show across runs when each fault came or went, what is flaky, and which guards can go."),
    "merge": ("reporting", "Join shards into one run. A missing, repeated or unfinished shard is an error."),
    "capture": ("capture", "Record the distinct SDPA calls of a program, as a suite for `run --suite FILE`."),
    "shrink": ("diagnosing", "Minimize a failing case, find its trigger, and write a reproduction and a bug report."),
    "fuzz": ("diagnosing", "Look for new faults on random cases from the whole space, and shrink what is found."),
    "coverage": ("reporting", "Show which axis values, pairs and triples each backend executed, and what it declined."),
    "selftest": ("selftest", "Test the harness: correct kernels must pass, and every planted fault must be caught."),
    "list": ("listing", "Show backends, guards, suites, cases or known issues."),
    "baseline": ("run", "Record how this platform behaves."),
}


def _app(words: Sequence[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    typed = next((word for word in words if not word.startswith("-")), None)
    for name, (module_name, summary) in _COMMANDS.items():
        if name != typed:
            app.command(name, help=summary)(lambda: None)
            continue
        module = importlib.import_module(f"{__name__}.{module_name}")
        if hasattr(module, f"{name}_app"):  # The command has subcommands.
            app.add_typer(getattr(module, f"{name}_app"), name=name, help=summary)
        else:
            settings = {"allow_interspersed_args": name != "capture"}  # The captured program has its own options.
            app.command(help=summary, context_settings=settings)(getattr(module, name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sdpa-harness {__version__}")
        raise typer.Exit


def _options(_: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version.")) -> None:
    """Find wrong answers in attention kernels, and learn whether a workaround is still needed."""


def main() -> None:
    gc.set_threshold(1_000_000)  # Collect rarely: there may be millions of results, and they hold no cycles.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A kernel's message may not fit the locale.
    # Exit code 1 means that a kernel is wrong, so every error of the harness exits with 2.
    try:
        _app(sys.argv[1:])(prog_name="sdpa-harness")
    except HarnessError as error:
        print(f"sdpa-harness: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)
    finally:
        gc.freeze()  # Otherwise the collector walks all results again at exit.
