"""`elastic checkpoints`."""

import sys
import time
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from elastic.cli.arguments import AsJson, RunLocation
from elastic.cli.output import print_json, table
from elastic.errors import DamagedCheckpointError
from elastic.reports import units
from elastic.reports.text import printable

if TYPE_CHECKING:
    from elastic.checkpoint.catalog import Catalog, Checkpoint


class Unneeded(StrEnum):
    HELD = "held"
    REWOUND = "rewound"
    DAMAGED = "damaged"
    UNREADABLE = "unreadable"


def checkpoints(
    location: RunLocation,
    as_json: AsJson = False,
    verify: Annotated[
        bool,
        typer.Option(
            "--verify", help="Check every byte and record, and exit 1 if any is damaged or missing."
        ),
    ] = False,
    repair: Annotated[
        bool, typer.Option("--repair", help="First put back each damaged record that has a sound copy.")
    ] = False,
    delete: Annotated[
        list[Unneeded] | None,
        typer.Option(help="First delete these checkpoints, which no rule keeps. It can be given again."),
    ] = None,
) -> None:
    """List the kept checkpoints, and why each is kept."""
    from elastic.checkpoint.catalog import Catalog
    from elastic.checkpoint.verify import verify_records
    from elastic.operations.locate import run_location
    from elastic.runs.run import Run

    location = run_location(location)
    if repair or delete:
        _change(location, repair, delete or [])
    run = Run.open(location, _tell)
    catalog, history = Catalog(run), run.history()
    survey = catalog.survey()
    if step := catalog.lost_step(survey, history):
        run.note_damage(
            f"{catalog.folder} has no checkpoint of step {step}, which the journal says was saved"
        )
    kept = survey.kept
    damage = _verify(catalog, kept) if verify else {}
    rows = [_row(checkpoint) for checkpoint in kept]
    if verify:
        for row, checkpoint in zip(rows, kept, strict=True):
            row.update(sound=checkpoint.name not in damage, damage=damage.get(checkpoint.name))
        for name, cause in damage.items():
            run.note_damage(f"{name} is damaged: {cause}")
        verify_records(catalog, survey)
    if as_json:
        print_json(rows)
    else:
        print(_table(rows) if rows else "no checkpoints")
    for why, names in [("as damaged", survey.damaged), ("by a rewind", survey.rewound)]:
        if names and not as_json:
            print(f"set aside {why}: {', '.join(names)}")
    if verify and run.damage:
        raise typer.Exit(1)
    if verify and rows and not as_json:
        print("every checksum matches")


def _change(location: str, repair: bool, delete: list[Unneeded]) -> None:
    from elastic.checkpoint import retention, takeover
    from elastic.runs.run import Run

    run = Run.open(location, lambda text: _tell(f"found: {text}"))
    if repair:
        takeover.repair(run)
    if delete:
        names = retention.discard(run, [kind.value for kind in delete])
        _tell(f"deleted {', '.join(names)}" if names else "there is none of that kind that no rule keeps")


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)


def _verify(catalog: "Catalog", kept: list["Checkpoint"]) -> dict[str, str]:
    """The cause of each damaged checkpoint. One that a live run prunes meanwhile is dropped from `kept`."""
    from elastic.checkpoint.verify import verify

    damage = {}
    for checkpoint in list(kept):
        try:
            verify(checkpoint)
        except DamagedCheckpointError as error:
            if any(one.name == checkpoint.name for one in catalog.kept()):
                damage[checkpoint.name] = str(error)
            else:
                kept.remove(checkpoint)
    return damage


def _row(checkpoint: "Checkpoint") -> dict[str, Any]:
    return {
        "step": checkpoint.step,
        "path": checkpoint.folder.location,
        "eval_loss": checkpoint.eval_loss,
        "eval_metrics": checkpoint.eval_metrics,
        "kept_for": checkpoint.kept_for,
        "digest": checkpoint.digest,
        "bytes": checkpoint.manifest.size,
        "time": checkpoint.manifest.time,
    }


def _table(rows: list[dict[str, Any]]) -> str:
    from elastic.runs.metrics import metrics_by_set

    names = [*metrics_by_set(dict.fromkeys(name for row in rows for name in row["eval_metrics"]))]
    return table(
        ["step", "eval loss", *names, "kept for", "size", "saved", "path"],
        (
            [
                row["step"],
                units.loss(row["eval_loss"]),
                *(units.metric(row["eval_metrics"].get(name)) for name in names),
                ", ".join(row["kept_for"]),
                units.size(row["bytes"]),
                time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"])),
                row["path"],
            ]
            for row in rows
        ),
    )
