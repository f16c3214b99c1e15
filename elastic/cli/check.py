"""`elastic check`."""

import sys
from contextlib import closing, redirect_stdout
from typing import TYPE_CHECKING

from elastic.cli.arguments import AsJson, ConfigOrRun, Overrides
from elastic.cli.batch import sample_lines
from elastic.cli.output import print_json
from elastic.reports import units
from elastic.reports.text import printable

if TYPE_CHECKING:
    from elastic.operations.check.copies import CopyPlan
    from elastic.operations.check.estimates import Memory
    from elastic.operations.check.preflight import DataSize, Preflight, SetSize

_SAMPLE_CHARACTERS = 1200


def check(config: ConfigOrRun, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """With no cluster, check the config, model and data, try a small step, and show what the run needs.

    The tokens are cached, so `train` does not make them again. Exits 2 on bad input.
    """
    from elastic.operations.locate import config_of
    from elastic.reports.terminal import Terminal

    loaded = config_of(config, overrides or ())
    # A user's own task may print, and standard output is for the result.
    with redirect_stdout(sys.stderr), closing(Terminal()) as terminal:
        from elastic.operations.check.preflight import preflight

        found = preflight(loaded, terminal.preparing)
    if as_json:
        print_json(found.model_dump(mode="json"))
    else:
        for label, text in _summary(found):
            print(printable(f"{label:<8} {text}"))
        print(f"\nthe first sample of step 1\n{sample_lines(found.sample, _SAMPLE_CHARACTERS)}", flush=True)
    for warning in found.warnings:
        print(printable(f"warning: {warning}"), file=sys.stderr)


def _summary(found: "Preflight") -> list[tuple[str, str]]:
    some_frozen = found.trainable_parameters < found.parameters
    trains = f", of which {found.trainable_parameters:,} train" if some_frozen else ""
    epochs = (
        f"{found.steps_per_epoch:,.1f} steps per epoch, so {found.steps / found.steps_per_epoch:,.2f} epochs"
    )
    even, disk = ", ".join(map(str, found.even_workers)), found.disk
    kept = f"{units.counted(disk.checkpoints, 'checkpoint')} of {units.size(disk.checkpoint_bytes)}"
    return [
        ("run", f"{found.run} ({'exists, and matches this config' if found.exists else 'new'})"),
        (
            "task",
            found.task + (" (assumed, since the config has no task.type)" if found.task_assumed else ""),
        ),
        ("model", f"{found.parameters:,} parameters{trains}"),
        *_data_lines("train", found.train),
        *_data_lines("eval", found.eval),
        ("steps", f"{found.steps:,} in all; {epochs}"),
        ("workers", f"up to {found.micro_batches}; the batch divides evenly among {even}"),
        *_memory_lines(found.memory),
        *_copy_lines(found.copies),
        ("disk", f"up to {units.size(disk.total)}: {kept}, and {units.size(disk.token_bytes)} of tokens"),
    ]


def _data_lines(label: str, data: "DataSize") -> list[tuple[str, str]]:
    def amounts(of: "DataSize | SetSize") -> str:
        counts = {"document": of.documents, "token": of.tokens, "sample": of.samples}
        return ", ".join(units.counted(count, noun) for noun, count in counts.items())

    lines = [(label, amounts(data))]
    for one in data.sets if len(data.sets) > 1 else ():
        lines.append(
            ("", f"{one.name}: {amounts(one)}" + (f", {one.epochs:,.2f} epochs" if one.epochs else ""))
        )
    return lines


def _copy_lines(plan: "CopyPlan") -> list[tuple[str, str]]:
    if plan.every is None:
        return [("copies", f"none in memory ({plan.basis})")]
    takes = f"{units.size(plan.bytes)} of its node's memory for each worker, or twice that on several nodes"
    return [("copies", f"in memory {units.every(plan.every)} ({plan.basis})"), ("", takes)]


def _memory_lines(memory: "Memory") -> list[tuple[str, str]]:
    parts = {"weights": memory.weights, "gradients": memory.gradients, "optimizer": memory.optimizer}
    shown = [f"{name} {units.size(size)}" for name, size in parts.items()]
    shown.append(f"activations {'unknown' if memory.activations is None else units.size(memory.activations)}")
    shown.append(f"{'and on the host' if memory.on_gpu else 'saving'} {units.size(memory.host)}")
    if memory.overhead:
        shown.append(f"overhead {units.size(memory.overhead)}")
    where = f"each {'GPU' if memory.on_gpu else 'CPU worker'}, at {units.counted(memory.workers, 'worker')}"
    return [("memory", f"about {units.size(memory.total)} on {where}"), ("", ", ".join(shown))]
