"""`elastic report`."""

from pathlib import Path
from typing import Annotated

import typer

from elastic.cli.arguments import open_run
from elastic.errors import InputError


def report(
    locations: Annotated[
        list[str], typer.Argument(metavar="RUN ...", help="Each run's folder or URI, or its config.")
    ],
    to: Annotated[Path, typer.Option("--to", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one self-contained HTML page about the run, or one that compares several."""
    from elastic.reports.comparison import render_comparison
    from elastic.reports.page import render_report

    runs = [*{run.location: run for run in map(open_run, locations)}.values()]
    page = render_comparison(runs) if runs[1:] else render_report(runs[0])
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {to}: {error.strerror}; give --to the path of a file") from None
    print(f"wrote {to}")
