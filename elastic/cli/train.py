"""`elastic train`."""

from contextlib import closing
from typing import TYPE_CHECKING

import typer

from elastic.cli.arguments import ConfigPath, Overrides

if TYPE_CHECKING:
    from elastic.config.schema import RunConfig
    from elastic.reports.status import RunStatus

STOPPED = 3


def train(config: ConfigPath, overrides: Overrides = None) -> None:
    """Start the run, or resume it, or find it finished.

    Exits 0 when finished, 1 on failure, 2 on bad input or a run held by another driver, and 3 when stopped.
    """
    from elastic.config.load import load_config

    if train_and_follow(load_config(config, overrides or ())).state != "finished":
        raise typer.Exit(STOPPED)


def train_and_follow(config: "RunConfig", *, quiet: bool = False) -> "RunStatus":
    """Drive the run, while the terminal and the trackers follow what it writes to storage."""
    from elastic.cli.follow import Follower
    from elastic.cli.terminal import Terminal
    from elastic.reports.tracking import Trackers
    from elastic.runs.run import Run

    with closing(Terminal(quiet)) as terminal:
        follower, trackers = Follower(terminal), Trackers(config, terminal.warn)
        from elastic.cluster.driver import drive

        def start(run: Run) -> None:
            follower.start(run)
            trackers.start(run)

        with closing(trackers), closing(follower):
            status = drive(config, on_prepare=terminal.preparing, on_start=start)
            # A run that was found finished never starts, and its last driver may not have lived to mirror it.
            trackers.start(Run(config.run_location))
        follower.conclude(status)
    return status
