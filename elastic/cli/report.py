"""`elastic report`."""

from pathlib import Path
from typing import Annotated

import typer

from elastic.cli.arguments import RunLocation, open_run
from elastic.errors import InputError


def report(
    location: RunLocation,
    to: Annotated[Path, typer.Option("--to", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
) -> None:
    """Write one self-contained HTML page about the run."""
    from elastic.reports.page import render_report

    page = render_report(open_run(location))
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        to.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"cannot write {to}: {error.strerror}; give --to the path of a file") from None
    print(f"wrote {to}")
