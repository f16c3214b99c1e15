"""`elastic amend`, `extend`, `fork` and `rewind`."""

import re
import shlex
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from elastic.cli.arguments import Overrides, RunLocation, WhichCheckpoint, open_run
from elastic.cli.output import table, warn
from elastic.errors import InputError
from elastic.reports import units

if TYPE_CHECKING:
    from elastic.operations.steering.settle import Effect

_MOST_SKIPPED = 100_000

Rewarm = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Steps over which the rate moves to a new schedule or length."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the effect, and record nothing.")]


def amend(
    location: RunLocation, overrides: Overrides = None, rewarm: Rewarm = None, dry_run: DryRun = False
) -> None:
    """Change the config from the next step on, whether the run is stopped or running."""
    from elastic.operations.amend import amend_run
    from elastic.reports.terminal import Terminal

    run = open_run(location)
    with closing(Terminal()) as terminal:
        effect = amend_run(
            run,
            overrides or (),
            rewarm=rewarm,
            dry_run=dry_run,
            progress=terminal.preparing,
            on_wait=lambda: terminal.say("waiting for the run to save"),
        )
    if not effect.is_new:
        print(f"{run.location} already has these values; nothing is recorded")
        return
    print(f"{'would amend' if dry_run else 'amended'} {run.location} after step {effect.event.at_step}")
    _show(effect)


def extend(
    location: RunLocation,
    steps: Annotated[int, typer.Option("--steps", metavar="N", min=1, help="The new total length.")],
    rewarm: Rewarm = None,
    dry_run: DryRun = False,
) -> None:
    """Amend the run to a longer length. The same train command then goes on."""
    from elastic.operations.amend import extend_run

    effect = extend_run(open_run(location), steps, rewarm, dry_run=dry_run)
    print(
        f"{'would extend' if dry_run else 'extended'} {location} from {effect.steps_before} to {steps} steps"
    )
    _show_rates(effect)
    for note in effect.notes:
        warn(note)


def fork(
    location: RunLocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new run's name, in the same storage.")],
    overrides: Overrides = None,
    checkpoint: WhichCheckpoint = "latest",
    rewarm: Rewarm = None,
) -> None:
    """Start a new run from a kept checkpoint, with its optimizer state, step and place in the data."""
    from elastic.operations.fork import fork_run
    from elastic.reports.terminal import Terminal

    parent = open_run(location)
    with closing(Terminal()) as terminal:
        made = fork_run(
            parent, name, overrides or (), checkpoint=checkpoint, rewarm=rewarm, progress=terminal.preparing
        )
    print(f"forked {parent.location} at step {made.step} into {made.run.location}")
    if made.effect:
        _show(made.effect)
    print(f"\ntrain it with: {shlex.join(['elastic', 'train', made.run.location])}")


def _show(effect: "Effect") -> None:
    from elastic.config.changes import shown
    from elastic.runs.course import described

    for key, change in effect.event.changes.items():
        print(f"  {key}: {shown(change.before)} -> {shown(change.after)}")
    if effect.steps != effect.steps_before:
        print(f"the run is {effect.steps} steps long, and was {effect.steps_before}")
    for one in effect.later:
        print(f"still to come, after step {one.at_step}: {described(one)}")
    _show_rates(effect)
    for note in effect.notes:
        warn(note)


def _show_rates(effect: "Effect") -> None:
    at, old_end, end = effect.event.at_step, effect.steps_before, effect.steps
    joins = at + effect.event.rewarm
    steps = {at, at + 1, (at + joins + 1) // 2, joins, old_end, (joins + end) // 2, end} - {0}
    rates = ((effect.before, old_end), (effect.after, end))
    rows = [
        [step, *(f"{schedule.rate(step):.3e}" if step <= last else "-" for schedule, last in rates)]
        for step in sorted(steps)
    ]
    if at and joins > at + 1:
        print(f"after step {at} the rate re-warms over {units.counted(joins - at, 'step')}")
    if any(before != after for _, before, after in rows):
        print(f"\n{table(['step', 'rate before', 'rate after'], rows)}")


def rewind(
    location: RunLocation,
    to: Annotated[
        str, typer.Option("--to", metavar="STEP", help="A kept checkpoint's step, best or latest.")
    ],
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="STEPS", help="Steps whose batches make no update, such as 105 or 105-110,112."),
    ] = None,
) -> None:
    """Send the run back to a kept checkpoint. Later ones are set aside, not deleted."""
    from elastic.operations.amend import rewind_run

    skipped = _steps_in(",".join(skip)) if skip else set()
    head, set_aside = rewind_run(open_run(location), to, skipped)
    print(f"the head of {location} is step {head.step}")
    for checkpoint in set_aside:
        print(f"set aside {checkpoint.folder.location}")
    if skip:
        print(f"no update will be made at {'step' if len(skipped) == 1 else 'steps'} {','.join(skip)}")


def _steps_in(text: str) -> set[int]:
    steps: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"--skip {part!r} is not a step or a range of steps, such as 105 or 105-110")
        if len(steps) + len(span) > _MOST_SKIPPED:
            raise InputError(f"--skip {text} covers more than {_MOST_SKIPPED:,} steps, the limit")
        steps.update(span)
    return steps
