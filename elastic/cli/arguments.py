"""The arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

from elastic.cli.output import warn

if TYPE_CHECKING:
    from elastic.runs.run import Run

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A run config, in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[dotted.key=value ...]", help="Changes to the config.", show_default=False),
]
ConfigOrRun = Annotated[
    str, typer.Argument(metavar="CONFIG|RUN", help="A run config, in YAML or JSON, or a stored run.")
]
RunLocation = Annotated[
    str, typer.Argument(metavar="RUN", help="The run's folder or URI, <storage>/<name>, or its config.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
WhichCheckpoint = Annotated[
    str, typer.Option("--checkpoint", metavar="best|latest|STEP", help="The checkpoint to use.")
]


def open_run(location: str) -> "Run":
    """The run that a `RUN` argument names."""
    from elastic.operations.locate import run_location
    from elastic.runs.run import Run

    return Run.open(run_location(location), warn)
