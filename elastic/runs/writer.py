"""Who is writing to a run."""

from typing import NamedTuple


class Writer(NamedTuple):
    """An attempt, under the lease generation of its driver. Only the newest may commit or delete."""

    generation: int
    attempt: int
