"""The only code that deletes checkpoints."""

from collections.abc import Callable

from elastic.checkpoint.catalog import Catalog
from elastic.checkpoint.manifest import MANIFEST
from elastic.runs.writer import Writer

DAMAGED_TO_KEEP = 2
"""Enough to look into a fault, without letting a bad disk fill up."""


def prune(catalog: Catalog, writer: Writer, head: str | None, reached: Callable[..., None]) -> None:
    """Delete what no rule keeps. `head` is the checkpoint that was just verified, by a save or a restore.

    No save may be in flight, since its folder would look like a leftover.
    """
    survey = catalog.survey()
    doomed = list(survey.leftovers)
    if survey.lineage and survey.lineage[-1].name == head:
        doomed += [checkpoint.name for checkpoint in survey.lineage if not checkpoint.kept_for]
        doomed += sorted([*survey.damaged, *survey.unreadable])[:-DAMAGED_TO_KEEP]
    for name in doomed:
        catalog.run.check_writer(*writer)
        folder = catalog.folder / name
        # Manifest first: a kill part-way then leaves a leftover, not a checkpoint with holes.
        folder.delete(MANIFEST)
        reached("delete.uncommitted")
        folder.delete_all()
        reached("delete.done")
