"""A run's data once it is tokenised: small enough to send to every worker and to store with the run."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator

from elastic.data.order.position import Position
from elastic.data.shards.format_1 import open_arrow_store, rewrite_as_shards
from elastic.data.shards.pages import REMEDY, damaged_file
from elastic.data.shards.records import SET_RECORD, SetRecord
from elastic.data.shards.stored_set import StoredSet, tokens_folder
from elastic.data.store import TokenStore
from elastic.encoding import escape_stray_bytes
from elastic.runs.storage import Folder

_Remark = Annotated[str, BeforeValidator(escape_stray_bytes)]
_REWRITTEN = "-shards"
"""Ends the key of a set of format 1 that has been rewritten."""


def label_of(role: str, name: str) -> str:
    """How messages name a set."""
    return f"data.{role}" if name == role else f"data.{role} set {name}"


def held_out_name(name: str) -> str:
    """That of the eval set which is split off a training set."""
    return "eval" if name == "train" else name


class PreparedSet(BaseModel):
    name: str
    fingerprint: str
    """Of the documents' tokens, boundaries and masks. Paths, times and the files' form do not enter it."""
    location: str
    """The folder of all token stores."""
    key: str
    part: str
    """Which store of the set in `<location>/<key>`: `all`, or the `train` or `eval` side of a split."""
    sources: str
    """The file beside the store that lists the source files, as this run's config names them."""
    inputs: str = ""
    """Names the files' content and how they were read, whatever the encoder. Format 1 has none."""
    weight: float | None = None
    documents: int
    tokens: int
    unusable: dict[str, int] = {}
    """How many rows the task could not use, by reason."""
    cut: dict[str, int] = {}
    """How many rows the task cut short, by what they lost."""
    warnings: dict[str, int] = {}
    """How often the encoder gave each warning."""
    examples: dict[str, _Remark] = {}
    """Where the first row of each of those counts is."""
    notes: list[_Remark] = []
    """Files and lines that were passed over, and anything else that reading had to decide."""

    def open(self) -> TokenStore:
        stored, record = self._find()
        if record is None:
            raise damaged_file(stored.folder / SET_RECORD, REMEDY)
        files = _FileNames(stored, self.sources)
        if record.format > 1:
            return stored.open(record.stores[self.part], files)
        return open_arrow_store(stored, record, self.part, files)

    def checked(self) -> "PreparedSet":
        """The same tokens, as shards with no known damage; or else it raises DamagedTokensError."""
        original = self.model_copy(update={"key": self.key.removesuffix(_REWRITTEN)})
        (old, record), usable = original._find(), self
        if record and record.format == 1:
            usable = self.model_copy(update={"key": original.key + _REWRITTEN})
            if not usable.is_sound():
                new = StoredSet(old.tokens, usable.key)
                rewrite_as_shards(old, record, new)
                new.keep_sources(old.sources(self.sources) or [])
        if damage := usable._damage():
            raise damaged_file(damage)
        return usable

    def stand_in_for(self, earlier: "PreparedSet") -> None:
        """Checkpoints name the key of their day. If that set has been deleted, its key now leads here."""
        (stored, record), lost = self._find(), StoredSet(Folder(self.location), earlier.key)
        if record and not lost.folder.exists(SET_RECORD):
            lost.keep_sources(stored.sources(self.sources) or [])
            record.write(lost.folder, SET_RECORD)

    def is_sound(self) -> bool:
        """Only shards are."""
        return not self._damage()

    def remarks(self, role: str) -> list[str]:
        def first(text: str) -> str:
            return f"{text} (first at {self.examples[text]})" if text in self.examples else text

        label = label_of(role, self.name)
        return [
            *(f"{label}: {count:,} row(s) not used: {first(why)}" for why, count in self.unusable.items()),
            *(f"{label}: {count:,} row(s) cut short: {what}" for what, count in self.cut.items()),
            *(f"{label}: {count:,} {first(text)}" for text, count in self.warnings.items()),
            *self.notes,
        ]

    def _damage(self) -> str | None:
        stored, record = self._find()
        return stored.damage(record) if record and record.format > 1 else str(stored.folder / SET_RECORD)

    def _find(self) -> tuple[StoredSet, SetRecord | None]:
        stored = StoredSet(Folder(self.location), self.key)
        record = stored.record()
        summary = record.stores.get(self.part) if record else None
        return stored, record if summary and summary.fingerprint == self.fingerprint else None


class PreparedData(BaseModel):
    train: list[PreparedSet]
    eval: list[PreparedSet]
    overlap: list[_Remark] = []
    """A remark on files that are both trained on and scored."""
    stand_ins: list[_Remark] = []
    """A remark on each set whose stored tokens are used although its files no longer give them."""
    pins: dict[str, str] = {}
    """The commit of each Hub revision, as the run first saw it."""
    unscored: list[PreparedSet] = []
    """Splits that were scored until an amendment named other eval sets. They stay out of training."""
    position: Position | None = None
    """Where the order of the samples goes on from, in a run whose data has been amended."""

    @property
    def fingerprints(self) -> dict[str, str]:
        sets = (("train", self.train), ("eval", self.eval))
        return {f"{role}/{one.name}": one.fingerprint for role, prepared in sets for one in prepared}

    @property
    def split_names(self) -> set[str]:
        """The training sets that have documents held out."""
        return {one.name for one in self.train if one.part == "train"}

    def remarks(self) -> list[str]:
        """All that the user should hear: rows cut or not used, files not read, and overlap."""
        sets = (("train", self.train), ("eval", self.eval))
        found = [remark for role, some in sets for one in some for remark in one.remarks(role)]
        return list(dict.fromkeys([*found, *self.overlap, *self.stand_ins]))

    def stores_of(self, role: str, name: str) -> list[PreparedSet]:
        """What came of that set of `data.train` or `data.eval`: one store, both sides of a split, or none."""
        stores = [one for one in getattr(self, role) if one.name == name and one.part != "eval"]
        if role == "train" and name in self.split_names:
            sides = (one for one in (*self.eval, *self.unscored) if one.part == "eval")
            stores += [one for one in sides if one.name == held_out_name(name)]
        return stores

    def at(self, storage: str) -> "PreparedData":
        """The same data, for a run whose whole storage folder has been moved or mounted elsewhere."""
        moved = {"location": tokens_folder(storage).location}
        sets = {"train": self.train, "eval": self.eval, "unscored": self.unscored}
        return self.model_copy(
            update={role: [one.model_copy(update=moved) for one in some] for role, some in sets.items()}
        )


class _FileNames(Sequence[str]):
    """Read on first use, since training never asks and there may be millions."""

    def __init__(self, stored: StoredSet, name: str) -> None:
        self._stored, self._name = stored, name

    @cached_property
    def _names(self) -> list[str]:
        names = self._stored.sources(self._name)
        if names is None:
            raise damaged_file(self._stored.folder / self._name, REMEDY)
        return names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._names[index]
