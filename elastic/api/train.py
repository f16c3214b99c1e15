"""Training a config from Python."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from elastic.config.load import ConfigSource
from elastic.config.schema import RunConfig
from elastic.operations.locate import config_of
from elastic.reports.follow import Follower
from elastic.reports.status import RunStatus
from elastic.reports.terminal import Terminal
from elastic.reports.tracking import Trackers
from elastic.reports.tracking.callbacks import DriverCallback, DriverCallbacks
from elastic.runs.run import Run

if TYPE_CHECKING:
    from elastic.training.setup.job import Job


def train(
    config: ConfigSource | Run,
    overrides: Sequence[str] = (),
    *,
    quiet: bool = False,
    callbacks: Sequence[object] = (),
) -> RunStatus:
    """Start the run, or resume it, or find it finished.

    `config` is a path, a mapping or a stored run, and each override is `dotted.key=value`. The status that
    comes back is `finished` or `stopped`; anything else raises an ElasticError. With `quiet`, only warnings
    are printed. Of `callbacks`, an `elastic.Callback` runs in the workers. An `elastic.DriverCallback` or
    a `ray.train.UserCallback` runs in this process.
    """
    return follow(config_of(config, overrides), quiet=quiet, callbacks=callbacks)


def follow(
    loaded: RunConfig, *, prepared: "Job | None" = None, quiet: bool = False, callbacks: Sequence[object] = ()
) -> RunStatus:
    """Drive the run, and show it in the terminal and the trackers."""
    with closing(Terminal(quiet)) as terminal:
        # The terminal and the trackers follow what the run writes to storage.
        follower, trackers = Follower(terminal), Trackers(loaded, terminal.warn)
        watching = DriverCallbacks([c for c in callbacks if isinstance(c, DriverCallback)], terminal.warn)
        # Only now, so that a mistake in the config does not wait for torch to be imported.
        from elastic.cluster.driver.drive import drive

        def start(run: Run) -> None:
            follower.start(run)
            trackers.start(run)
            watching.start(run)

        with closing(watching), closing(trackers), closing(follower):
            status = drive(
                loaded,
                prepared=prepared,
                on_prepare=terminal.preparing,
                on_start=start,
                on_warning=terminal.warn,
                callbacks=[one for one in callbacks if not isinstance(one, DriverCallback)],
                stop_cause=watching.stop_cause,
            )
            # A run that was found finished never starts, and its last driver may not have lived to mirror it.
            if status.total_steps:
                trackers.start(Run(loaded.run_location))
        follower.conclude(status)
    return status
