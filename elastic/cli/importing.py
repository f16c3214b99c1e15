"""`elastic import`."""

import shlex
import sys
from contextlib import closing, redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from elastic.cli.arguments import AsJson, ConfigPath, Overrides
from elastic.cli.output import print_json
from elastic.reports import units
from elastic.reports.text import printable


def import_(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE", help="A checkpoint of Trainer, DeepSpeed, FSDP, Accelerate or torch.save."
        ),
    ],
    config: ConfigPath,
    overrides: Overrides = None,
    step: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The steps that it had made, if it does not say.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and warn, and make no run.")] = False,
    as_json: AsJson = False,
) -> None:
    """Start the config's run from another trainer's checkpoint."""
    from elastic.config.load import load_config
    from elastic.reports.terminal import Terminal

    loaded = load_config(config, overrides or ())
    with redirect_stdout(sys.stderr), closing(Terminal()) as terminal:
        from elastic.operations.importing import import_checkpoint

        done = import_checkpoint(
            source, loaded, step=step, dry_run=dry_run, warn=terminal.warn, progress=terminal.preparing
        )
    if as_json:
        print_json(asdict(done))
        return
    what = f"step {done.step:,} of {done.total_steps:,} ({done.kind}, {units.size(done.size)})"
    print(printable(f"{'would import' if dry_run else 'imported'} {what} from {done.source}"))
    if not dry_run:
        print(printable(f"`elastic train {shlex.quote(done.run)}` goes on from it"))
