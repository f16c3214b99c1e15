"""The room that is taken beside runs' kept checkpoints, and freeing it."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from elastic.checkpoint.catalog import ASSETS, Catalog
from elastic.checkpoint.node_copy import copies_folder
from elastic.checkpoint.retention import discard
from elastic.data.prepared import PreparedData
from elastic.data.shards.stored_set import node_cache, tokens_folder
from elastic.data.shards.unused import TokenFiles
from elastic.errors import DamagedCheckpointError, DamagedRunError, InputError
from elastic.runs.formats import Stored, parse
from elastic.runs.run import Run
from elastic.runs.storage import FileInfo, Folder

Kind = Literal["tokens", "set-aside", "node"]
_DESCRIPTION = "job.json"


class Holding(BaseModel):
    what: str
    location: str
    bytes: int
    free_with: Kind | None = None
    """None for what is needed."""
    freed: bool = False


class _Description(Stored):
    """As much of a job's as can be read without importing torch."""

    data: PreparedData


def survey_caches(storage: str, free: Collection[Kind] = (), older_than_hours: float = 24) -> list[Holding]:
    """What a storage folder and this machine hold. The kinds in `free` are then deleted."""
    folder = Folder(storage)
    if Run(storage).record():
        raise InputError(f"{folder} is a run, and runs share their tokens; give its storage, {folder.parent}")
    names = [one.name for one in folder.list() if one.is_dir]
    if not names:
        raise InputError(f"there are no runs or tokens in {folder}; give the `storage` of a config")
    runs = [run for run in (Run((folder / name).location) for name in names) if run.record()]
    keys = {key for run in runs for key in _token_keys(run)}
    tokens = TokenFiles.survey(tokens_folder(storage), keys, time.time() - 3600 * older_than_hours)
    place = tokens.tokens.location
    recent = f"unused tokens of the last {older_than_hours:g} hours"
    holdings = [
        Holding(what="tokens that runs use", location=place, bytes=_bytes(tokens.needed)),
        Holding(what=recent, location=place, bytes=_bytes(tokens.recent)),
        Holding(what="unused tokens", location=place, bytes=_bytes(tokens.unused), free_with="tokens"),
    ]
    set_aside = {run: found for run in runs if (found := list(_set_aside(run)))}
    on_node = {
        "copies of token stores of format 1": Folder(node_cache() / "tokens"),
        "copies of checkpoints": Folder(copies_folder()),
    }
    holdings += [one for found in set_aside.values() for one in found]
    holdings += [_holding(f"this machine's {what}", copies, "node") for what, copies in on_node.items()]

    # This first, since it is refused while a run is live.
    for run in set_aside if "set-aside" in free else ():
        discard(run, ["rewound", "damaged"])
    if "tokens" in free:
        tokens.delete_unused()
    for copies in on_node.values() if "node" in free else ():
        for one in copies.list():
            (copies / one.name).delete_all()
    return [one.model_copy(update={"freed": one.free_with in free}) for one in holdings if one.bytes]


def _token_keys(run: Run) -> set[str]:
    """A checkpoint is scored and inspected with the stores that it names, which may not be the run's last."""
    survey, found = Catalog(run).survey(), []
    if run.folder.exists(_DESCRIPTION):
        found.append(parse(_Description, run.folder.read(_DESCRIPTION), run.folder / _DESCRIPTION).data)
    for one in survey.lineage:
        with suppress(DamagedCheckpointError):
            found.append(parse(_Description, one.read(ASSETS + _DESCRIPTION), one.folder).data)
    if not found and (survey.lineage or survey.unreadable):
        raise DamagedRunError(
            f"{run.location} has no sound {_DESCRIPTION}, so it is not known which tokens it needs; "
            "restore one of its checkpoints, or move the run out of this storage"
        )
    # A rewind may need those of any stage.
    changes = [one.data for event in run.history().revisions for one in event.course if one.data]
    found += [PreparedData.model_validate(data) for one in changes for data in (one.before, one.after)]
    return {one.key for data in found for one in (*data.train, *data.eval, *data.unscored)}


def _set_aside(run: Run) -> Iterator[Holding]:
    catalog = Catalog(run)
    survey = catalog.survey()
    for why, names in (("as damaged", survey.damaged), ("by a rewind", survey.rewound)):
        for name in names:
            yield _holding(f"a checkpoint set aside {why}", catalog.folder / name, "set-aside")


def _holding(what: str, folder: Folder, kind: Kind) -> Holding:
    size = _bytes(folder.list(recursive=True))
    return Holding(what=what, location=folder.location, bytes=size, free_with=kind)


def _bytes(files: list[FileInfo]) -> int:
    return sum(file.size for file in files if not file.is_dir)
