"""Small sums whose answers are known, so that a worker can be shown wrong with no other to ask.

They are also the only check on the update: a worker alone holds its shard, so no other can repeat that.
"""

from dataclasses import dataclass

import numpy as np
import torch

_DEPTH = 128
"""Sums of this many products of -1, 0 and 1 are exact in any order, even in bf16."""
_WIDTH = {"cpu": 64, "cuda": 2048}
"""On a GPU, enough to give each of its processors a tile."""
_FEW_ROUNDINGS = 1e-6


@dataclass(frozen=True)
class SelfTest:
    dtype: torch.dtype
    device: torch.device
    update_device: torch.device
    """It differs where the optimizer is offloaded."""

    def passes(self) -> bool:
        return self._multiplies_rightly() and self._updates_rightly()

    def _multiplies_rightly(self) -> bool:
        generator, width = np.random.default_rng(0), _WIDTH[self.device.type]
        left, right = generator.integers(-1, 2, size=(2, width, _DEPTH))
        on_device = [torch.from_numpy(one).to(self.device, self.dtype) for one in (left, right)]
        product = torch.mm(on_device[0], on_device[1].T).to("cpu", torch.int64).numpy()
        # Freivalds' check, in integers, costs far less than a second product.
        vector = generator.integers(1, 1 << 30, size=width)
        return np.array_equal(product @ vector, left @ (right.T @ vector))

    def _updates_rightly(self) -> bool:
        """The operations that Adam is made of, against NumPy's on the host."""
        size = _WIDTH[self.update_device.type] * _DEPTH
        drawn = 1 + np.random.default_rng(0).random((2, size), dtype=np.float32)
        mean, gradient = torch.from_numpy(drawn).to(self.update_device)
        found = ((mean + gradient) / (gradient * mean).sqrt()).cpu().numpy()
        expected = (drawn[0] + drawn[1]) / np.sqrt(drawn[1] * drawn[0])
        return np.allclose(found, expected, rtol=_FEW_ROUNDINGS, atol=0)
