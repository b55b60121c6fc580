"""The `sdpa-harness` command."""

import gc
import io
import sys
import traceback

import typer

from sdpa_harness import __version__
from sdpa_harness.cli import baseline, capture, coverage, diagnosing, listing, reporting, run, selftest
from sdpa_harness.errors import HarnessError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(run.run)
app.command()(reporting.compare)
app.command()(reporting.report)
app.command()(reporting.merge)
app.command(context_settings={"allow_interspersed_args": False})(capture.capture)
app.command()(diagnosing.shrink)
app.command()(diagnosing.fuzz)
app.command()(coverage.coverage)
app.command()(selftest.selftest)
app.add_typer(listing.app, name="list")
app.add_typer(baseline.app, name="baseline")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sdpa-harness {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Show the version."),
) -> None:
    """Find wrong answers in attention kernels, and learn whether a workaround is still needed."""


def main() -> None:
    gc.set_threshold(200_000)  # results hold no cycles, and there may be millions to walk
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a kernel's words may not fit the locale
    # Exit code 1 means that a kernel is wrong, so nothing else may leave through it.
    try:
        app(prog_name="sdpa-harness")
    except HarnessError as error:
        print(f"sdpa-harness: {error}", file=sys.stderr)
        sys.exit(2)
    except Exception:
        traceback.print_exc()
        sys.exit(2)
