"""The command table. Each command imports what is heavy inside its function, so that others stay quick."""

import io
import os
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout

import typer

from elastic.cli import (
    amend,
    batch,
    cache,
    check,
    checkpoints,
    drill,
    export,
    importing,
    init,
    metrics,
    report,
    status,
    stop,
    submit,
    train,
)
from elastic.errors import ElasticError
from elastic.reports.text import TextOnly, printable

_INTERRUPTED = 130

app = typer.Typer(
    name="elastic",
    help="Train transformer models on machines that can vanish. An interrupted run is the same run.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command(context_settings=init.PASS_FLAGS_THROUGH)(init.init)
app.command()(check.check)
app.command()(train.train)
app.command()(submit.submit)
app.command()(status.status)
app.command()(metrics.metrics)
app.command()(checkpoints.checkpoints)
app.command()(batch.batch)
app.command()(report.report)
app.command()(export.export)
app.command("eval")(export.evaluate)
app.command()(stop.stop)
app.command()(amend.amend)
app.command()(amend.extend)
app.command()(amend.fork)
app.command()(amend.rewind)
app.command("import")(importing.import_)
app.command()(cache.cache)
app.command()(drill.drill)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"elastic {version('elastic')}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run a command, and exit with its code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a path may not fit the locale
    with redirect_stdout(TextOnly(sys.stdout)), redirect_stderr(TextOnly(sys.stderr)):
        _run(arguments)


def _run(arguments: list[str] | None) -> None:
    try:
        app(arguments, prog_name="elastic")
    except ElasticError as error:
        if os.environ.get("ELASTIC_TRACEBACK"):
            traceback.print_exc()
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except Exception:  # Python would print it after the filter is gone.
        traceback.print_exc()
        sys.exit(1)
