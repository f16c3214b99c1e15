"""What the copies in memory will take, and how often they will be made."""

from pydantic import BaseModel

from elastic.checkpoint.memory.node import NodeMemory
from elastic.checkpoint.memory.pace import Timing, steps_between
from elastic.checkpoint.memory.twins import SLOTS
from elastic.config.schema import RunConfig
from elastic.operations.check.estimates import Memory, ModelSize, state_bytes
from elastic.reports import units
from elastic.runs.progress import read_progress
from elastic.runs.run import Run

_FLOPS = {True: 400e12, False: 50e9}
"""Assumed of a worker, by whether it has a GPU."""
_BYTES_PER_SECOND = 1e9
"""Assumed of a worker, to copy its share, checksum it and send it to its twin."""


class CopyPlan(BaseModel):
    every: int | None
    """The steps from one copy to the next. None if none are made."""
    basis: str
    """Where `every` comes from."""
    bytes: int
    """Of its node's memory, for each worker. On several nodes the twins take as much again."""


def plan_copies(config: RunConfig, size: ModelSize, memory: Memory) -> CopyPlan:
    every, share = config.checkpoint.copy_every, state_bytes(config, size) // memory.workers
    if every == "never":
        return CopyPlan(every=None, basis="checkpoint.copy_every is never", bytes=0)
    if isinstance(every, int):
        return CopyPlan(every=every, basis="set by checkpoint.copy_every", bytes=SLOTS * share)
    progress = read_progress(Run(config.run_location))
    if progress and progress.copying and progress.copying.every:
        return CopyPlan(every=progress.copying.every, basis="as in its last attempt", bytes=SLOTS * share)
    tokens = config.train.global_batch * config.data.seq_len / memory.workers
    step = 6 * (size.trainable + size.frozen) * tokens / _FLOPS[memory.on_gpu]
    flight = share / _BYTES_PER_SECOND
    # On a GPU the copy is made beside the next step, and takes nothing from it.
    timing = Timing(cost=flight * (not memory.on_gpu), flight=flight, step=step)
    return CopyPlan(every=steps_between(timing), basis="at assumed speeds", bytes=SLOTS * share)


def copy_warnings(plan: CopyPlan, memory: Memory) -> list[str]:
    """No other machine's memory is known here."""
    needed = memory.workers * plan.bytes
    room = max(0, NodeMemory().room() - memory.workers * (memory.host if memory.on_gpu else memory.total))
    if needed <= room:
        return []
    return [
        f"copies in memory need {units.size(needed)} for {units.counted(memory.workers, 'worker')}, and this "
        f"machine would have {units.size(room)} to spare; where a node has too little they are off, and a "
        "crash loses the steps since the last save"
    ]
