"""Making this process a bad machine, for tests, `elastic drill` and the benchmarks.

A defect takes the place of one of PyTorch's kernels. Nothing else is told: the run must notice for itself.
"""

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from elastic.training.faults import Fault

_LANES = 16


class Defects:
    """Those in force. They last until `close`."""

    def __init__(self) -> None:
        self._library: torch.library.Library | None = None

    def follow(self, fault: Fault | None) -> None:
        """A process has one defect, the first, until it is given None."""
        if fault is None:
            self.close()
        elif fault.kind == "slow_worker":
            self.replace_kernel("mm", _Slowdown(fault.slowdown))
        else:
            self.replace_kernel("mm", double_one_lane)

    def replace_kernel(self, name: str, spoil: Callable[[Tensor], None]) -> None:
        """From now on, `spoil` is given each result of that operator."""
        if self._library:
            return
        # The form that is given its result has a kernel of its own, which does the same arithmetic.
        out = "grad_input" if name.endswith("_backward") else "out"
        sound = getattr(getattr(torch.ops.aten, name), out)

        def kernel(*operands: Any, **options: Any) -> Tensor:
            result: Tensor = sound(*operands, **options, **{out: operands[0].new_empty(0)})
            spoil(result)
            return result

        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            for device in ("CPU", "CUDA"):
                self._library.impl(name, kernel, device)

    def close(self) -> None:
        if self._library:
            self._library._destroy()  # Private: otherwise only the garbage collector undoes it.
            self._library = None


def double_one_lane(result: Tensor) -> None:
    """As a wrong bit in the exponent of one lane in sixteen would."""
    result.view(-1)[::_LANES] *= 2


class _Slowdown(threading.local):
    """At each matrix product, the thread sleeps in proportion to the work that it has done since the last."""

    def __init__(self, factor: float) -> None:
        self._factor, self._worked, self._owed = factor, time.thread_time(), 0.0

    def __call__(self, _result: Tensor) -> None:
        self._owed += (self._factor - 1) * (time.thread_time() - self._worked)
        if self._owed > 0:
            began = time.perf_counter()
            time.sleep(self._owed)
            self._owed -= time.perf_counter() - began
        self._worked = time.thread_time()
