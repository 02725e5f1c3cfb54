"""The command line. Only `race` and `inspect` load torch."""

import io
import sys
import warnings
from typing import Annotated, Any

import typer

import talweg
from talweg import doctor
from talweg.cli.catalogue import catalogue
from talweg.cli.inspect import inspect
from talweg.cli.race import race
from talweg.cli.show import show

app = typer.Typer(add_completion=False, rich_markup_mode="markdown")
app.command("race")(race)
app.command("show")(show)
app.command("inspect")(inspect)
app.command("list")(catalogue)

# The base class of typer's complaints is its own in new releases, and click's in old ones.
_UsageError: Any = [c for c in typer.BadParameter.__mro__ if hasattr(c, "format_message")][-1]


@app.command(
    "doctor",
    help=doctor.SUMMARY,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def _doctor(context: typer.Context) -> int:
    """It reads its own arguments, because it also runs where typer is not installed."""
    return doctor.run(context.args)


def run(arguments: list[str]) -> int:
    """Run a command and return its exit status. Bad input gets one line, and so does a warning."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has × and β
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return app(arguments or ["--help"], prog_name="talweg", standalone_mode=False) or 0
    except _UsageError as error:
        _say(error.format_message())
        return error.exit_code
    except OSError as error:
        _say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ValueError as error:
        _say(str(error))
    return 1


def _say(message: str) -> None:
    print("talweg:", *message.split(), file=sys.stderr)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("talweg", talweg.__version__)
        raise typer.Exit


@app.callback()
def _talweg(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """One training recipe, run natively in PyTorch, JAX and Keras."""
