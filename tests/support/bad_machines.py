"""Workers with a defect, on nodes that are only names."""

import torch.distributed as dist

from elastic.training.defects import Defects
from elastic.training.local import LocalHost, train_locally


def nudge(result):
    """One part in a million, in one value."""
    flat = result.view(-1)
    flat[flat.abs().argmax()] *= 1 + 2**-20


def inflate(result):
    result *= 50


def explode(result):
    result *= float("inf")


class BadHost(LocalHost):
    """From `step` on, `rank` spoils each result of an operator that the self-test does not use."""

    def __init__(
        self, placement, rank=None, step=0, spoil=nudge, operator="gelu_backward", once=False, faults=()
    ):
        super().__init__(faults)
        self.placement, self._start, self._once = placement, (rank, "step", step), once
        self._operator, self._spoil, self._own = operator, spoil, Defects()

    @property
    def node_id(self):
        return self.placement[dist.get_rank()]

    def reached(self, phase, step):
        if (dist.get_rank(), phase, step) == self._start:
            self._own.replace_kernel(self._operator, self._spoil)
        elif self._once:
            self._own.close()
        super().reached(phase, step)


def train_on(config, placement, *defect, **options):
    return train_locally(config, len(placement), host=BadHost(placement, *defect, **options))
