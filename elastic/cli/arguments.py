"""The arguments that several commands share."""

from typing import Annotated

import typer

ConfigPath = Annotated[str, typer.Argument(metavar="CONFIG", help="A run config, in YAML or JSON.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[dotted.key=value ...]", help="Changes to the config.", show_default=False),
]
RunLocation = Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URI: <storage>/<name>.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
WhichCheckpoint = Annotated[
    str, typer.Option("--checkpoint", metavar="best|latest|STEP", help="The checkpoint to use.")
]
