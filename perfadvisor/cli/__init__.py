"""The command line. Each command imports its implementation when called, so --help is quick."""

import atexit
import errno
import gc
import signal
import sys
from typing import NoReturn

import typer

from perfadvisor import __version__
from perfadvisor.cli import measuring, options, tools, training
from perfadvisor.errors import Failure
from perfadvisor.masking import masked

app = typer.Typer(
    help="Try optimizations on PyTorch training, benchmark each fairly, and see which to keep.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *(measuring.optimize, measuring.ladder, measuring.search, measuring.verify, measuring.advise),
    *(training.run, training.train, training.check_resume),
    *(measuring.scale, measuring.compare),
    *(tools.report, tools.plugins, tools.new_plugin, tools.doctor),
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"perfadvisor {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
    local_rank: int | None = options.LOCAL_RANK,
) -> None:
    pass


def _exit_on_signal(signal_number: int, _: object) -> NoReturn:
    """Exit by raising, so that finished rungs are still shown and workers are stopped."""
    for handled in (signal.SIGINT, signal.SIGTERM):
        # A second signal kills this process at once. The keepers then clean up the workers.
        signal.signal(handled, signal.SIG_DFL)
    raise SystemExit(128 + signal_number)


def run_command(standalone: bool) -> None:
    """Run the command in `sys.argv`. Usage errors are printed if `standalone`, and else raised."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _exit_on_signal)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="perfadvisor", standalone_mode=standalone)
    except OSError as error:
        hint = " Free some space, or set TMPDIR." if error.errno == errno.ENOSPC else ""
        raise Failure(f"{error}.{hint}") from None
    except MemoryError:
        raise Failure("out of memory. Free some memory, or use a smaller input.") from None


def main() -> None:
    atexit.register(gc.freeze)  # Python's last collection takes long, and nothing here needs it.
    try:
        run_command(standalone=True)
    except Failure as failure:
        print(f"perfadvisor: {masked(str(failure))}", file=sys.stderr)
        sys.exit(failure.exit_code)
