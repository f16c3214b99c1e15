"""A checkpoint's manifest. It is written last, and writing it is the commit."""

import json
import re
from typing import Any

import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from elastic.errors import DamagedCheckpointError, NewerFormatError
from elastic.runs.formats import Count, UnixTime, checksum_of
from elastic.runs.storage import Folder

FORMAT = 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)-a(\d+)")


def checkpoint_name(step: int, attempt: int) -> str:
    """The attempt is in the name so that a replayed step never merges with stale shards."""
    return f"step-{step:08d}-a{attempt:04d}"


def step_and_attempt(name: str) -> tuple[int, int] | None:
    match = _NAME.fullmatch(name)
    return (int(match[1]), int(match[2])) if match else None


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class Retention(BaseModel):
    """The policy in force at the save."""

    keep_best: NonNegativeInt
    keep_last: PositiveInt
    keep_every: PositiveInt | None = None
    sound_step: int | None = None
    """With rollback on, or updates being skipped: the newest step that the guard does not suspect."""
    clean_step: int | None = None
    """With audits on: the newest checkpoint that one has vouched for, or 0."""


class Probe(BaseModel):
    """How the model behaved at the save."""

    losses: dict[str, float | None]
    sample: str
    """Checksum of the sample that gave the losses."""
    software: dict[str, str]
    hardware: dict[str, str]


class Contents(BaseModel):
    """What the loop knows of a checkpoint before it is written."""

    step: int
    attempt: int
    generation: int
    parent: str | None
    eval_loss: float | None = None
    eval_losses: dict[str, float | None] = {}
    eval_metrics: dict[str, float | None] = {}
    rank_key: float | None = None
    """The value of `eval.metric`, negated if higher is better. None when the eval loss ranks."""
    ranked: bool = False
    """Whether the score competes for best: it is finite, and `min_improvement` did not turn it down."""
    period: int = 0
    """The step after which evaluations have measured the same thing. Scores compete only within a period."""
    retention: Retention
    optimizer: dict[str, float]
    """The optimizer's counter and the loss scaler. They are part of the digest."""
    run_state: dict[str, Any] = {}
    """Named parts, such as the best score and the guard's history, which roll back with the weights."""
    ties: dict[str, str] = {}
    """Each further name of a shared parameter, and the name that it is stored under."""
    base: dict[str, str] = {}
    """Checksums of the frozen pretrained weights, which are not stored."""


class Manifest(Contents):
    format: int = FORMAT
    probe: Probe | None = None
    time: UnixTime
    seconds: float | None = None
    """From the snapshot until all but the manifest was written."""
    digest: str
    size: Count
    """Bytes in the shards."""
    indexes: list[str]
    """The checksum of each writer's index, which in turn holds those of its shard."""
    files: dict[str, str]
    """The checksums of the layout and the assets."""

    def encode(self) -> bytes:
        fields = self.model_dump(mode="json")
        return json.dumps({**fields, "checksum": checksum_of(fields)}, indent=1).encode()


def read_manifest(folder: Folder) -> Manifest:
    """Raises FileNotFoundError if there is none."""
    return decode_manifest(folder.read(MANIFEST), folder.name, folder.location)


def decode_manifest(data: bytes, name: str, where: str) -> Manifest:
    """That of the checkpoint called `name`. Raises DamagedCheckpointError or NewerFormatError."""
    try:
        fields = json.loads(data)
        if type(fields["format"]) is int and fields["format"] > FORMAT:
            raise NewerFormatError(
                f"{where} has checkpoint format {fields['format']}, and this release reads up to "
                f"{FORMAT}; upgrade elastic"
            )
        if fields.pop("checksum") != checksum_of(fields):
            raise DamagedCheckpointError(f"{MANIFEST} does not match its checksum")
        manifest = Manifest.model_validate(fields)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(f"{MANIFEST} is not a valid manifest") from error
    if (own := checkpoint_name(manifest.step, manifest.attempt)) != name:
        raise DamagedCheckpointError(f"{MANIFEST} is that of {own}")
    return manifest


def read_checked(folder: Folder, name: str, expected: str) -> bytes:
    """A small file of a checkpoint, which must be there and match."""
    try:
        data = folder.read(name)
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{name} is missing") from None
    if checksum(data) != expected:
        raise DamagedCheckpointError(f"{name} does not match its checksum")
    return data
