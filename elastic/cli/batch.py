"""`elastic batch`."""

import sys
from contextlib import redirect_stdout
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from elastic.cli.arguments import AsJson, RunLocation, open_run
from elastic.cli.output import print_json
from elastic.reports.text import printable

if TYPE_CHECKING:
    from elastic.operations.batches import ShownSample, SourceRow


def batch(
    location: RunLocation,
    step: Annotated[int, typer.Option("--step", metavar="N", help="The step, counting from 1.")],
    as_json: AsJson = False,
) -> None:
    """Print the samples of any step, decoded, with their source files and rows."""
    run = open_run(location)
    with redirect_stdout(sys.stderr):
        from elastic.operations.batches import read_batch

        shown = read_batch(run, step)
    if as_json:
        print_json(shown.model_dump(mode="json"), indent=None)
        return
    print(f"step {shown.step}{', which the run skips' if shown.skipped else ''}")
    for place, sample in enumerate(shown.samples):
        origin = f"set {sample.data_set}, epoch {sample.epoch}, index {sample.index}"
        print(f"\nsample {place} (micro-batch {sample.micro_batch}; {origin})\n{sample_lines(sample)}")


def sample_lines(sample: "ShownSample", limit: int | None = None) -> str:
    """Its sources and its fields, indented. Of a field over `limit` characters, the two ends are shown."""
    fields = {"from": _sources(sample.sources)}
    for name, text in sample.text.items():
        if limit and len(text) > limit:
            text = f"{text[: limit // 2]} [... {len(text) - limit:,} characters ...] {text[-limit // 2 :]}"
        fields[name] = text.replace("\n", "\\n")
    width = max(map(len, fields))
    return printable("\n".join(f"  {name:<{width}}  {text}" for name, text in fields.items()))


def _sources(sources: list["SourceRow"]) -> str:
    """Such as `a.txt:3-5,9  b.txt:1`."""
    files = []
    for file, group in groupby(sources, key=lambda source: source.file):
        rows = sorted({source.row for source in group})
        runs = [
            [row for _, row in run] for _, run in groupby(enumerate(rows), lambda pair: pair[1] - pair[0])
        ]
        files.append(f"{file}:" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else f"{run[0]}" for run in runs))
    return "  ".join(files)
