"""The parts of the training state that one rank holds."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from elastic.checkpoint.layout import even_share
from elastic.ranks import Ranks

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


@dataclass(frozen=True)
class Piece:
    """A flat range of one tensor. `data` is a view of the live state, and is empty where a rank has none."""

    kind: str
    name: str
    shape: tuple[int, ...]
    start: int
    data: torch.Tensor
    replicated: bool = False
    """Every rank holds the whole tensor."""

    @classmethod
    def whole(cls, kind: str, name: str, tensor: torch.Tensor) -> "Piece":
        return cls(kind, name, tuple(tensor.shape), 0, tensor.detach().view(-1), replicated=True)

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def stop(self) -> int:
        return self.start + len(self.data)

    @property
    def dtype(self) -> str:
        return _DTYPE_NAMES[self.data.dtype]

    def share(self, ranks: Ranks) -> "Piece":
        """The part that this rank answers for. The ranks' shares hold every element once."""
        if not self.replicated:
            return self
        start, stop = even_share(len(self.data), ranks.rank, ranks.size)
        return replace(self, start=start, data=self.data[start:stop], replicated=False)

    def fill_from(self, whole: torch.Tensor) -> None:
        self.data.copy_(whole.reshape(-1)[self.start : self.stop])


def as_bytes(flat: torch.Tensor) -> np.ndarray:
    """The tensor's memory. For a tensor on the CPU it is shared, not copied."""
    return flat.cpu().view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)
