"""A run's data once it is tokenised: small enough to send to every worker and to store with the run."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pydantic import BaseModel

from elastic.data.cache import Entry
from elastic.data.store import TokenStore
from elastic.errors import DataError
from elastic.runs.storage import Folder


def tokens_folder(storage: str) -> Folder:
    return Folder(storage) / ".tokens"


class PreparedSet(BaseModel):
    name: str
    fingerprint: str
    """Of the documents' tokens, boundaries and masks. Paths, times and the files' form do not enter it."""
    location: str
    """The folder of all token stores."""
    key: str
    part: str
    """The store is at `<location>/<key>/<part>`."""
    sources: str
    """The file beside the store that lists the source files, as this run's config names them."""
    weight: float | None = None
    documents: int
    tokens: int
    unusable: dict[str, int] = {}
    """How many rows the task could not use, by reason."""
    cut: dict[str, int] = {}
    """How many rows the task cut short, by what they lost."""
    notes: list[str] = []
    """Files and lines that were passed over, and anything else that reading had to decide."""

    def open(self) -> TokenStore:
        """Mapped in place on a filesystem, and from this node's copy for object storage."""
        entry = Entry(Folder(self.location), self.key)
        manifest = entry.manifest()
        summary = manifest.stores.get(self.part) if manifest else None
        if manifest is None or summary is None or summary.fingerprint != self.fingerprint:
            raise DataError(
                f"the token store {entry.folder.location} is missing or has changed; "
                "`elastic check` with the run's config builds it again from the data files"
            )
        if entry.is_remote:
            entry.fetch(manifest)
        try:
            return TokenStore(
                entry.path / self.part, summary.token_type, _FileNames(entry.folder, self.sources)
            )
        except (OSError, ValueError) as error:
            raise DataError(
                f"the token store {entry.path} is damaged ({error}); "
                "`elastic check` with the run's config builds it again from the data files"
            ) from error


class PreparedData(BaseModel):
    train: list[PreparedSet]
    eval: list[PreparedSet]
    overlap: list[str] = []
    """A remark on files that are both trained on and scored."""

    def remarks(self) -> list[str]:
        """All that the user should hear: rows cut or not used, files not read, and overlap."""
        found = []
        for role, sets in (("train", self.train), ("eval", self.eval)):
            for one in sets:
                label = f"data.{role}" if one.name == role else f"data.{role} set {one.name}"
                found += [f"{label}: {count:,} row(s) not used: {why}" for why, count in one.unusable.items()]
                found += [f"{label}: {count:,} row(s) cut short: {what}" for what, count in one.cut.items()]
                found += one.notes
        return list(dict.fromkeys([*found, *self.overlap]))

    def at(self, storage: str) -> "PreparedData":
        """The same data, for a run whose whole storage folder has been moved or mounted elsewhere."""
        moved = {"location": tokens_folder(storage).location}
        return PreparedData(
            train=[one.model_copy(update=moved) for one in self.train],
            eval=[one.model_copy(update=moved) for one in self.eval],
            overlap=self.overlap,
        )


class _FileNames(Sequence[str]):
    """Read on first use, since training never asks and there may be millions."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name = folder, name

    @cached_property
    def _names(self) -> list[str]:
        try:
            return json.loads(self._folder.read(self._name))
        except (FileNotFoundError, ValueError) as error:
            raise DataError(
                f"{self._folder.location} has lost its list of source files; "
                "`elastic check` with the run's config writes it again"
            ) from error

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._names[index]
