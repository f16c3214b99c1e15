"""`elastic train`."""

import os
import sys

import typer

from elastic.cli.arguments import ConfigOrRun, Overrides

STOPPED = 3


def train(config: ConfigOrRun, overrides: Overrides = None) -> None:
    """Start the run, or resume it, or find it finished.

    Exits 0 when finished, 1 on failure, 2 on bad input or a run held by another driver, and 3 when stopped.
    """
    from elastic.api.train import train as train_config

    status = train_config(config, overrides or ())
    _drop_unwritable_output()
    if status.state != "finished":
        raise typer.Exit(STOPPED)


def _drop_unwritable_output() -> None:
    """After the terminal has closed, Python's own last flush would fail and change the exit code to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
