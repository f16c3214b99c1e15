"""One rank's copy as it lies in a file: a header, the image of its shard, and then its notes.

The header is cleared before anything else is changed, and written last. Nothing here outlives the driver, so
the format has no version.
"""

from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from elastic.checkpoint.manifest import Contents
from elastic.checkpoint.memory.node import HEADER_BYTES

IMAGE_OFFSET = 1 << 16
"""A multiple of every size of page, as mapping the image needs."""


class Header(BaseModel):
    attempt: int
    step: int
    writer: int
    writers: int
    image_bytes: int
    note_bytes: list[int]
    note_checksums: list[str]

    def encode(self) -> bytes:
        return self.model_dump_json().encode().ljust(HEADER_BYTES)

    @classmethod
    def decode(cls, data: bytes) -> "Header | None":
        """None for a file that holds no whole copy."""
        try:
            return cls.model_validate_json(data)
        except ValidationError:
            return None

    def place_of(self, note: int) -> tuple[int, int]:
        """The offset and size of one of the notes."""
        return IMAGE_OFFSET + self.image_bytes + sum(self.note_bytes[:note]), self.note_bytes[note]


INDEX, LAYOUT, RECORD = range(3)
"""The notes, in order. Every writer has an index, and only writer 0 has the others."""


class Record(NamedTuple):
    """All that an attempt needs, beside the tensors, to go on from a copy."""

    contents: Contents
    saving: int | None
    """The step of a save that had begun, and was not known to be committed."""
    rows: list[dict[str, Any]]
    """The rows of metrics that were not known to be in storage."""
    cadence: dict[str, float]
    """The clock of timed saves, which a restart must not set back."""
