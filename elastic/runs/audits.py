"""What is stored of audits of the arithmetic."""

from pydantic import BaseModel, ConfigDict

from elastic.runs.formats import Count


class Fingerprint(BaseModel):
    """What one worker made of one micro-batch, forward and backward, in a few numbers."""

    model_config = ConfigDict(frozen=True)

    question: str
    """A checksum of the micro-batch, its seed and the settings."""
    kernels: str
    """A checksum of the hardware and the libraries. Bits can be compared only where these are the same."""
    bits: str
    """A checksum of the loss and of every gradient."""
    loss: float
    norm: float
    """Of the gradient."""
    sketch: list[float]
    """Random projections of the gradient. Two sketches are about as far apart as their gradients are."""


class KnownAnswer(BaseModel):
    """The first micro-batch of the step after a checkpoint."""

    step: Count
    fingerprint: Fingerprint


class Mismatch(BaseModel):
    """An audit that failed."""

    step: Count
    culprits: list[str] = []
    """The nodes that were shown to compute wrongly."""
    suspects: list[str] = []
    """The nodes of which one must have, where it could not be told which."""
    known_answer: KnownAnswer | None = None
    """For the step that the run goes on with, to settle a dispute there."""
