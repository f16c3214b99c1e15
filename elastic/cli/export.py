"""`elastic export` and `elastic eval`: one checkpoint, on this machine, with no cluster."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from elastic.cli.arguments import AsJson, Overrides, RunLocation, WhichCheckpoint, open_run
from elastic.cli.output import print_json, warn
from elastic.errors import InputError
from elastic.reports import units


def export(
    location: RunLocation,
    to: Annotated[Path, typer.Option("--to", metavar="DIR", help="The folder to write.")],
    checkpoint: WhichCheckpoint = "best",
    variant: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Another form that the task offers, such as merged or encoder."),
    ] = None,
    dtype: Annotated[
        str, typer.Option(metavar="TYPE", help="The weights' type: fp32, bf16 or fp16.")
    ] = "fp32",
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    run = open_run(location)
    # Saving a model imports DeepSpeed, which would warn that it finds no GPU.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from elastic.operations.export import export

    for number in (signal.SIGTERM, signal.SIGHUP):  # So that it removes its unfinished files.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    exported = export(run, to, checkpoint, variant, dtype)
    score = "" if exported.eval_loss is None else f" (eval loss {units.loss(exported.eval_loss)})"
    print(f"exported step {exported.step}{score} to {to}")


def evaluate(
    location: RunLocation,
    overrides: Overrides = None,
    checkpoint: WhichCheckpoint = "best",
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Score this file, folder or glob instead. Repeat it for more."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a checkpoint's eval loss again, or on other files."""
    if stray := next((word for word in overrides or () if not (data and "=" in word)), None):
        raise InputError(f"{stray}: each file needs a --data of its own, and overrides go with --data")
    run = open_run(location)
    # Libraries and users' tasks print.
    with contextlib.redirect_stdout(sys.stderr):
        from elastic.operations.rescore import rescore, score_files

        scores = (
            score_files(run, data, checkpoint, overrides or (), warn) if data else rescore(run, checkpoint)
        )
    if as_json:
        print_json(scores)
        return
    recorded = scores["recorded_eval_loss"]
    then = "none recorded" if recorded is None else f"recorded {units.loss(recorded)}"
    print(f"step {scores['step']}: eval loss {units.loss(scores['eval_loss'])} ({', '.join(data or [then])})")
    if scores["eval_metrics"]:
        print(f"  {units.metrics(scores['eval_metrics'])}")
    if len(scores["eval_losses"]) > 1:
        for name, value in scores["eval_losses"].items():
            print(f"  {name}: {units.loss(value)}")
