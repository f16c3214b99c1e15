"""`elastic stop`."""

from typing import Annotated

import typer

from elastic.cli.arguments import RunLocation
from elastic.cli.output import warn


def stop(
    location: RunLocation,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", min=0, help="Give up waiting after this long. The request stands."),
    ] = None,
) -> None:
    """Save, then stop. Returns once the save is durable."""
    from elastic.operations.amend import stop_run
    from elastic.operations.locate import run_location
    from elastic.runs.run import Run

    status = stop_run(Run(run_location(location), warn), timeout)
    if status.state == "finished":
        print(f"{status.name} is finished, at step {status.step}")
    elif not status.total_steps:
        print(f"{status.name} is stopped before its first step; the tokens that were made are kept")
    elif status.state == "stopped":
        print(f"{status.name} is stopped, and durable at step {status.durable_step}")
    else:
        print(f"{status.name} is not running: it has failed, and is durable at step {status.durable_step}")
