"""`elastic drill`."""

import dataclasses
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic.cli.arguments import AsJson, ConfigPath, Overrides
from elastic.cli.output import print_json
from elastic.errors import ConfigError
from elastic.reports.text import printable

if TYPE_CHECKING:
    from elastic.cluster.drill.run import DrillReport
    from elastic.cluster.drill.stage import Recovery


def drill(
    config: ConfigPath,
    overrides: Overrides = None,
    seed: Annotated[int, typer.Option(help="Decides the faults, their order and their steps.")] = 0,
    faults: Annotated[
        int, typer.Option(min=1, help="How many faults. The first 7 are one of each basic kind.")
    ] = 7,
    steps: Annotated[
        int | None, typer.Option(min=1, help="The length of both runs. By default, up to 60.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, help="Nodes, of one worker each. By default, 2 or 3.")
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The largest loss difference that passes. In exact mode, 0.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Train in this new folder, and keep both runs.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train once undisturbed and once under faults, on this machine, and compare. Exits 1 on a mismatch."""
    from elastic.cluster.drill import run
    from elastic.cluster.driver.stopping import ending_signals
    from elastic.config.load import load_config

    def say(line: str) -> None:
        print(printable(line), file=sys.stderr if as_json else sys.stdout, flush=True)

    loaded = load_config(config, overrides or ())
    if keep and keep.exists() and not (keep.is_dir() and not any(keep.iterdir())):
        raise ConfigError(f"--keep: {keep} is not empty; name a new folder")
    folder = keep or Path(tempfile.mkdtemp(prefix="elastic-drill-"))
    for number in ending_signals():  # So that the cluster and the folder are removed.
        signal.signal(number, signal.default_int_handler)
    report = None
    try:
        report = run.drill(
            loaded,
            folder,
            seed=seed,
            faults=faults,
            steps=steps,
            nodes=nodes,
            tolerance=tolerance,
            on_stage=say,
            on_recovery=lambda recovery: say(describe(recovery)),
        )
    finally:
        if not keep and (report is None or report.passed):
            shutil.rmtree(folder, ignore_errors=True)
    for line in _verdict(report):
        say(line)
    if keep or not report.passed:
        say(f"both runs are in {folder}")
    if as_json:
        fields = dataclasses.asdict(report)
        for recovery in fields["recoveries"]:
            recovery["fault"]["kind"] = recovery["fault"].pop("action")
        print_json({"passed": report.passed, **fields})
    if not report.passed:
        raise typer.Exit(1)


def describe(recovery: "Recovery") -> str:
    return (
        f"  step {recovery.fault.step:>4}  {recovery.fault.kind:<16}  "
        f"workers {recovery.workers_before} -> {recovery.workers_after}  "
        f"lost {recovery.seconds_lost:5.1f} s and {recovery.steps_lost} steps"
    ) + (f", restored from {recovery.restored_from}" if recovery.restored_from else "")


def _verdict(report: "DrillReport") -> list[str]:
    lines = []
    if comparison := report.comparison:
        where = f" at step {comparison.at_step}" if comparison.at_step else ""
        lines = [
            f"largest loss difference: {comparison.largest_difference:.3g}{where} "
            f"(tolerance {report.tolerance:g})",
            f"final weights and optimizer state: {'' if comparison.same_digest else 'not '}bit-identical",
        ]
    verdict = "PASS: the disturbed run is the same run" if report.passed else "FAIL: it is not the same run"
    return [*lines, *report.problems, verdict]
