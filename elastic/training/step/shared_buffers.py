"""Keeping the ranks' buffers alike, for the few models whose forward pass changes them."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.training.setup.model import persistent_buffers


class SharedBuffers:
    """After each step every rank takes rank 0's values, so that one saved copy restores them all."""

    def __init__(self, model: nn.Module, ranks: Ranks, exact: bool) -> None:
        self._model, self._ranks, self._exact = model, ranks, exact
        self._names = list(persistent_buffers(model))
        self._seen = torch.empty(0)

    def watch(self) -> None:
        if self._names:
            self._seen = torch.cat(self._bits())

    def changed(self) -> Tensor:
        """Whether any has since `watch`. It is left on the device, to be read with the step's losses."""
        if not self._names:
            return torch.tensor(False)
        now = torch.cat(self._bits())
        return (now != self._seen).any() if len(now) == len(self._seen) else torch.tensor(True)

    def undo(self) -> None:
        """Give them the values that they had at `watch`."""
        if self._names:
            now = self._bits()
            for name, seen in zip(self._names, self._seen.split([*map(len, now)]), strict=True):
                buffer = self._model.get_buffer(name)
                buffer.data.copy_(seen.clone().view(buffer.dtype).view(buffer.shape))

    def follow_leader(self) -> None:
        """Every rank calls it if a buffer has changed on any."""
        if self._exact:
            name = next(filter(None, self._ranks.gather(self._first_changed())))
            raise ConfigError(
                f"train.exact cannot hold: the forward pass changes the buffer {name}, whose value "
                "then depends on which micro-batches a worker ran"
            )
        if self._ranks.size > 1:
            for name in self._names:
                dist.broadcast(self._model.get_buffer(name), src=0)

    def _first_changed(self) -> str | None:
        rest = self._seen
        for name, bits in zip(self._names, self._bits(), strict=True):
            if not torch.equal(bits, rest[: len(bits)]):
                return name
            rest = rest[len(bits) :]
        return self._names[-1] if len(rest) else None

    def _bits(self) -> list[Tensor]:
        """Values are compared, since a change made through `.data` leaves no other mark."""
        return [self._model.get_buffer(name).reshape(-1).view(torch.uint8) for name in self._names]
