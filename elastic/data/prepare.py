"""From a config's data files to token stores, tokenising only what storage does not hold."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from transformers import PreTrainedTokenizerBase

from elastic.config.data import DataSet
from elastic.config.schema import RunConfig
from elastic.data.documents import Encoder
from elastic.data.files import DataFile, find_files
from elastic.data.prepared import PreparedData, PreparedSet, held_out_name, label_of
from elastic.data.readers.fields import Fields
from elastic.data.shards.records import FORMAT, MOST_NOTES, SetRecord
from elastic.data.shards.stored_set import StoredSet, tokens_folder
from elastic.data.tokenising.builder import SetBuilder
from elastic.data.tokenising.contents import SeenFile, identify
from elastic.data.tokenising.recipe import SPLITTING, encoder_inputs, key_of, name_of, reading_options
from elastic.data.tokenising.tokeniser import Tokeniser
from elastic.data.tokenising.workers import JobRunner, Progress, Workers, on_local_cores
from elastic.data.tokenizers import tokenizer_fingerprint
from elastic.encoding import escape_stray_bytes
from elastic.errors import DamagedTokensError, DataError, ElasticError, StorageError

__all__ = ["PreparedData", "PreparedSet", "Progress", "Workers", "prepare_data", "prepare_eval_sets"]

_WORTH_COMPARING = 256 << 20
"""Files of more bytes are not tokenised again only to see whether the encoder has changed their tokens."""


def prepare_data(
    config: RunConfig,
    tokenizer: PreTrainedTokenizerBase,
    encoder: Encoder,
    vocab_size: int | None,
    progress: Progress | None = None,
    *,
    workers: Workers | None = None,
    earlier: PreparedData | None = None,
    is_same_section: bool = True,
    earlier_encoders: Callable[[], Sequence[Encoder]] = tuple,
    keep_split: Collection[str] = (),
) -> PreparedData:
    """Any fault in the data is a DataError from here. With no `vocab_size`, the tokenizer's is the limit.

    `earlier` is what the run has trained on so far. Its tokens stand in for those of an encoder that has
    changed; and, if it came from the same `data` section, for files that are gone. Should they be lost,
    one of `earlier_encoders` may make them again. The training sets in `keep_split` hold documents out
    although there are eval sets.
    """
    runner = JobRunner(workers or on_local_cores, progress or (lambda *_: None))
    finder = _Finder(dict(earlier.pins) if earlier else {}, earlier, is_same_section)
    # Every path is looked up first, so that a mistyped eval file does not wait for hours of tokenising.
    train = [finder.find(one, "train") for one in config.data.train_sets]
    held = [finder.find(one, "eval") for one in config.data.eval_sets]
    preparer = _Preparer(
        config, tokenizer, vocab_size or len(tokenizer), runner, encoder, earlier_encoders, is_same_section
    )
    scored = [preparer.prepare(found, split=False)[0] for found in held]
    stores = [preparer.prepare(found, split=not held or found.data_set.name in keep_split) for found in train]
    held_out = [side for sides in stores for side in sides[1:]]
    return PreparedData(
        train=[sides[0] for sides in stores],
        eval=scored or held_out,
        unscored=held_out if held else [],
        overlap=_overlap(train, held),
        stand_ins=preparer.stand_ins,
        pins=finder.pins,
    )


def prepare_eval_sets(
    config: RunConfig,
    tokenizer: PreTrainedTokenizerBase,
    encoder: Encoder,
    vocab_size: int | None,
    progress: Progress | None = None,
) -> list[PreparedSet]:
    """Those of `data.eval` alone. The training files need not be there."""
    runner, finder = JobRunner(on_local_cores, progress or (lambda *_: None)), _Finder({}, None, False)
    held = [finder.find(one, "eval") for one in config.data.eval_sets]
    preparer = _Preparer(config, tokenizer, vocab_size or len(tokenizer), runner, encoder, tuple, True)
    return [preparer.prepare(found, split=False)[0] for found in held]


@dataclass(frozen=True)
class _Found:
    data_set: DataSet
    label: str
    files: list[DataFile]
    notes: list[str]
    earlier: list[PreparedSet]
    """The stores that the run has had from it."""
    missing: ElasticError | None = None
    """Why it has no files."""


@dataclass(frozen=True)
class _Finder:
    pins: dict[str, str]
    earlier: PreparedData | None
    may_be_gone: bool

    def find(self, data_set: DataSet, role: str) -> _Found:
        label = label_of(role, data_set.name)
        earlier = self.earlier.stores_of(role, data_set.name) if self.earlier else []
        try:
            files, notes = find_files(data_set.files, label, self.pins, held_out=role == "eval")
        except ElasticError as error:
            if not (earlier and self.may_be_gone):
                raise
            return _Found(data_set, label, [], [], earlier, error)
        return _Found(data_set, label, files, notes, earlier)


def _overlap(train: list[_Found], held: list[_Found]) -> list[str]:
    trained = {file.identity for found in train for file in found.files} if held else set()
    both = [file.location for found in held for file in found.files if file.identity in trained]
    return (
        [f"{both[0]} is in both data.train and data.eval, so the eval loss is not held out"] if both else []
    )


@dataclass
class _Preparer:
    config: RunConfig
    tokenizer: PreTrainedTokenizerBase
    vocab_size: int
    runner: JobRunner
    encoder: Encoder
    earlier_encoders: Callable[[], Sequence[Encoder]]
    is_same_section: bool
    stand_ins: list[str] = field(default_factory=list)
    _encodings: dict[int, tuple[Encoder, str]] = field(default_factory=dict)

    def prepare(self, found: _Found, *, split: bool) -> list[PreparedSet]:
        """The set's one store; or with `split`, the two to train on and to score."""
        if found.missing:
            return self._without_files(found, found.missing)
        tokens = tokens_folder(self.config.storage)
        files = identify(found.files, tokens, self.runner, f"Checking {found.label}")
        inputs = key_of(self._reading(found), files)
        build = partial(self._build, found, files, inputs, split)
        earlier = found.earlier
        if not earlier or earlier[0].inputs not in ("", inputs):
            return build(self.encoder)
        if earlier[0].key == self._builder(found, inputs, split, self.encoder).stored.key:
            return build(self.encoder)
        return self._across_encoders(found, build)

    def _reading(self, found: _Found) -> str:
        own = found.data_set.model_dump(exclude={"name", "files", "weight"}, exclude_none=True)
        return name_of(reading_options(self.config.data), own)

    def _builder(self, found: _Found, inputs: str, split: bool, encoder: Encoder) -> SetBuilder:
        data, tokens = self.config.data, tokens_folder(self.config.storage)
        if id(encoder) not in self._encodings:  # Once, since it may keep notes of the rows that it sees.
            self._encodings[id(encoder)] = encoder, name_of(encoder_inputs(encoder, self.config))
        fields = Fields.of(encoder, data, found.data_set)
        tokeniser = Tokeniser(tokens, data, fields, encoder, self.vocab_size)
        encoding = [self._encodings[id(encoder)][1], self._tokenizer, tokeniser.token_type]
        recipe = name_of(FORMAT, self._reading(found), fields.settings, encoding)
        stored = StoredSet(tokens, name_of(recipe, inputs, split and data.model_dump(include=SPLITTING)))
        return SetBuilder(stored, found.label, tokeniser, recipe, self.runner)

    def _build(
        self, found: _Found, files: list[SeenFile], inputs: str, split: bool, encoder: Encoder
    ) -> list[PreparedSet]:
        builder = self._builder(found, inputs, split, encoder)
        stored = builder.stored
        record = self._cached(stored)
        if record is None:
            with stored.locked():
                record = self._cached(stored) or builder.build(files, split=split)
        stores = _describe(found, stored, record, inputs)
        if _fingerprints(stores) == _fingerprints(found.earlier):
            stores[0].stand_in_for(found.earlier[0])
        return stores

    def _without_files(self, found: _Found, cause: ElasticError) -> list[PreparedSet]:
        try:
            stores = [one.checked() for one in found.earlier]
        except DamagedTokensError as damage:
            if isinstance(cause, StorageError):
                raise cause from None
            raise DamagedTokensError(f"{damage}, and it cannot be made again: {cause}") from None
        self.stand_ins.append(f"{cause}; the run goes on from the tokens that it has stored")
        return stores

    def _across_encoders(
        self, found: _Found, build: Callable[[Encoder], list[PreparedSet]]
    ) -> list[PreparedSet]:
        """The run keeps the tokens that it began with, and hears if today's encoder would give others."""
        earlier = found.earlier
        is_large = sum(file.size for file in found.files) > _WORTH_COMPARING
        if is_large and earlier[0].inputs and all(one.is_sound() for one in earlier):
            return self._keeping(found, earlier, "the task's encoder has changed, and may give other tokens")
        try:
            now = build(self.encoder)
            if _fingerprints(now) == _fingerprints(earlier):
                return now
            change = "its files now give other tokens, most likely because a fault in encoding was mended"
        except DataError as error:
            change = f"its files would now be refused ({error})"
        if earlier[0].inputs:
            with suppress(DamagedTokensError):
                return self._keeping(found, [one.checked() for one in earlier], change)
        for encoder in self.earlier_encoders():
            with suppress(DataError):
                if _fingerprints(again := build(encoder)) == _fingerprints(earlier):
                    return self._keeping(found, again, change)
        if not earlier[0].inputs:
            # Format 1 did not record its inputs. Only the same paths and a newer encoder excuse a difference.
            if not (self.is_same_section and "version" in self.encoder.settings):
                return build(self.encoder)
            change = "its files now give other tokens, because they were edited or are read differently"
        try:
            return self._keeping(found, [one.checked() for one in earlier], change)
        except DamagedTokensError as damage:
            raise DamagedTokensError(
                f"{damage}, and it cannot be made again for {found.label}: {change}. Restore it from a copy"
            ) from None

    def _keeping(self, found: _Found, stores: list[PreparedSet], change: str) -> list[PreparedSet]:
        self.stand_ins.append(
            f"{found.label}: {change}. The run goes on with the tokens that it began with, which may be "
            "wrong; choose another name to start a run on the new ones"
        )
        return stores

    @cached_property
    def _tokenizer(self) -> str:
        return tokenizer_fingerprint(self.tokenizer)

    def _cached(self, stored: StoredSet) -> SetRecord | None:
        record = stored.record()
        if record and record.findings.largest_token < self.vocab_size and stored.is_sound(record):
            return record
        return None


def _fingerprints(stores: list[PreparedSet]) -> list[str]:
    return [one.fingerprint for one in stores]


def _describe(found: _Found, stored: StoredSet, record: SetRecord, inputs: str) -> list[PreparedSet]:
    findings, locations = record.findings, [escape_stray_bytes(file.location) for file in found.files]
    notes = found.notes[:MOST_NOTES]
    if len(found.notes) > MOST_NOTES:
        notes.append(f"{found.label}: {len(found.notes) - MOST_NOTES:,} more files were passed over")
    notes += [f"{locations[file]}: {note}" for file, note in findings.notes]
    if findings.more_notes:
        notes.append(
            f"{found.label}: {findings.more_notes:,} more notes on what was passed over are not shown"
        )
    name = found.data_set.name
    whole = findings.model_dump(include={"unusable", "cut", "warnings"}) | {
        "name": name,
        "weight": found.data_set.weight,
        "notes": notes,
        "examples": {
            text: f"{locations[file]} {unit} {number}"
            for text, (file, unit, number) in findings.examples.items()
        },
    }
    held_out = {"name": held_out_name(name)}
    place = {"location": stored.tokens.location, "key": stored.key, "sources": stored.keep_sources(locations)}
    return [
        PreparedSet.model_validate(
            place
            | {"part": part, "inputs": inputs}
            | summary.model_dump()
            | (held_out if part == "eval" else whole)
        )
        for part, summary in record.stores.items()
    ]
