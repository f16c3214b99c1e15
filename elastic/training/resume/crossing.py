"""Going on under one config from a state that was made under another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from elastic.checkpoint.load import RangeReader
from elastic.checkpoint.pieces import Piece
from elastic.config.changes import is_among
from elastic.runs.course import Course

_STORED_FORM = ("train.precision", "deepspeed.fp16")
_PROBE = (*_STORED_FORM, "data", "model", "train.compile")
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Crossing:
    """Into this stage of the course, from whichever step is restored."""

    course: Course
    stage: int

    @property
    def period(self) -> int:
        return max((one.at_step for one in self.course.amendments[: self.stage] if one.new_period), default=0)

    def reaches(self, step: int) -> bool:
        """Whether this stage's config can go on from the step. A fallback may have led into another stage."""
        first, last = self.course.span(self.stage)
        return first <= step <= last

    def converts(self, step: int) -> bool:
        """Whether the state of that step takes another form here, and so has another digest."""
        return self._has_changed(step, _STORED_FORM)

    def can_probe(self, step: int) -> bool:
        """Whether the probe's sample, and the arithmetic of its loss, are what they were."""
        return not self._has_changed(step, _PROBE)

    def run_state(self, step: int, saved: dict[str, Any]) -> dict[str, Any]:
        """Without the scores and losses that the amendment at this step has made incomparable."""
        if not self.stage or (amendment := self.course.amendments[self.stage - 1]).at_step != step:
            return saved
        parts = dict(saved)
        if amendment.new_period:
            parts["standing"] = {}
        elif amendment.renews:
            parts["standing"] = parts.get("standing", {}) | {"evals_since_best": 0}
        if amendment.new_samples:
            parts["guard"] = {}
        return parts

    def _has_changed(self, step: int, names: Sequence[str]) -> bool:
        return any(is_among(key, names) for key in self.course.changed_since(step, self.stage))


def load_converting(reader: RangeReader, pieces: Sequence[Piece]) -> None:
    """Frozen weights and buffers are held in the run's precision, so they may be stored in an earlier one."""

    def as_stored(piece: Piece, device: str) -> Piece:
        dtype = _FLOATS.get(reader.dtype_of(piece.key) or "", piece.data.dtype)
        if dtype == piece.data.dtype:
            return piece
        return replace(piece, data=torch.empty(len(piece.data), dtype=dtype, device=device))

    forms = [as_stored(piece, "meta") for piece in pieces]
    reader.check_fit(forms, None)
    reader.read([piece for piece, form in zip(pieces, forms, strict=True) if form is piece])
    # One at a time, so that the frozen weights are never held twice.
    for piece, form in zip(pieces, forms, strict=True):
        if form is not piece:
            reader.read([stored := as_stored(piece, "cpu")])
            piece.data.copy_(stored.data)
