"""The marker of a run that a fork or an import has begun to make, and has not finished."""

import shlex

from elastic.errors import DamagedRunError, RunNotFoundError
from elastic.runs.events import Origin
from elastic.runs.formats import Stored, parse
from elastic.runs.storage import Folder

_MARKER = "half-made.json"


class _Marker(Stored):
    how: Origin
    source: str


def mark_half_made(folder: Folder, how: Origin, source: str) -> None:
    folder.write(_MARKER, _Marker(how=how, source=source).to_bytes())


def clear_half_made(folder: Folder) -> None:
    folder.delete(_MARKER)


def half_made(folder: Folder) -> RunNotFoundError | None:
    """The error to raise, if the marker is there."""
    try:
        marker = parse(_Marker, folder.read(_MARKER), folder / _MARKER)
        what = f"the {marker.how} of {shlex.quote(marker.source)}"
    except FileNotFoundError:
        return None
    except DamagedRunError:
        what = "a fork or an import"
    return RunNotFoundError(
        f"{what} into {folder.location} has not finished; if it was cut short, give that command again, or "
        "delete the folder to use the name for another run"
    )
