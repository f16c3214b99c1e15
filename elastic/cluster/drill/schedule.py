"""Which faults strike when. A seed decides it all."""

import random
from itertools import accumulate
from typing import get_args

from elastic.errors import ConfigError
from elastic.training.faults import Fault, Kind

KINDS: tuple[Kind, ...] = get_args(Kind)
BASIC_KINDS = KINDS[:7]
"""A drill has each of these once before it has any other."""
TAKE_A_NODE: tuple[Kind, ...] = ("kill_node", "drain", "partition", "kill_two", "kill_two_nodes")
"""Each leaves one node fewer: where two go, one is replaced."""

_SPACING = 3
"""A drain or a growth finishes the step that it interrupts, and both may follow one fault."""
SLOW_STEPS = 32
"""For which a worker is slowed: a run does not act on a passing disturbance."""


def first_step(save_every: int) -> int:
    """By then there are two checkpoints: one to corrupt, and one to fall back on."""
    return 2 * save_every + 1


def steps_needed(faults: int, save_every: int) -> int:
    return first_step(save_every) + _SPACING * faults + SLOW_STEPS * (faults > len(BASIC_KINDS))


def draw_faults(seed: int, count: int, steps: int, save_every: int, nodes: range) -> list[Fault]:
    """The cluster starts with the most of `nodes`. A node lost at the fewest is replaced."""
    if steps < steps_needed(count, save_every):
        raise ConfigError(
            f"{count} faults need a run of {steps_needed(count, save_every)} steps, "
            f"and this one has {steps}; raise --steps or lower --faults"
        )
    rng = random.Random(seed)
    kinds = rng.sample(BASIC_KINDS, len(BASIC_KINDS))
    while len(kinds) < count:
        # Only one is slow: a run does not soon move the same rank again.
        more = [kind for kind in KINDS if kind != "slow_worker" or kind not in kinds]
        kinds += rng.sample(more, len(more))
    kinds = _feasible(kinds, count, nodes)
    slack = steps - steps_needed(count, save_every)
    delays = sorted(rng.randint(0, slack) for _ in kinds)
    lengths = (_SPACING + SLOW_STEPS * (kind == "slow_worker") for kind in kinds)
    earliest = accumulate(lengths, initial=first_step(save_every))
    return [
        Fault(kind, step + delay, rank=rng.randrange(nodes[-1]))
        for kind, step, delay in zip(kinds, earliest, delays, strict=False)
    ]


def _feasible(kinds: list[Kind], count: int, nodes: range) -> list[Kind]:
    """A node can be added only where one is missing, so such a fault waits for a loss."""
    ordered: list[Kind] = []
    present, owed = nodes[-1], 0
    for kind in kinds:
        if kind == "add_node" and len(nodes) == 1:
            ordered.append("kill_node")  # It is replaced at once, which adds one.
        elif kind == "add_node":
            owed += 1
        else:
            ordered.append(kind)
            present = max(nodes[0], present - (kind in TAKE_A_NODE))
        while owed and present < nodes[-1]:
            ordered.append("add_node")
            present, owed = present + 1, owed - 1
    return (ordered + ["kill_worker"] * owed)[:count]
