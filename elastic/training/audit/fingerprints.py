"""Reducing a pass to a few numbers, and saying whether two such are the same result."""

import math
import platform
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from elastic.checkpoint.manifest import checksum
from elastic.checkpoint.pieces import as_bytes
from elastic.config.schema import RunConfig
from elastic.runs.audits import Fingerprint
from elastic.training.engine.accumulation import Forward
from elastic.training.engine.stopwatch import Stopwatch
from elastic.training.step.passes import Pass

TOLERANCES = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}
_CHUNK = {"cpu": 1 << 16, "cuda": 1 << 22}
_PROJECTIONS = 16
_SHAPE_A_PASS = {"model", "task", "data", "train", "deepspeed"}
"""An amendment of these sections can give the same micro-batch another result."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Standard:
    """What counts as the same result."""

    exact: bool
    tolerance: float

    @classmethod
    def of(cls, config: RunConfig) -> "Standard":
        return cls(config.train.exact, config.guard.audit_tolerance or TOLERANCES[config.train.precision])

    def agree(self, one: Fingerprint, other: Fingerprint) -> bool:
        if not (is_finite(one) and is_finite(other)):
            return is_finite(one) == is_finite(other)
        if self.exact and one.kernels == other.kernels:
            return one.bits == other.bits
        apart = max(math.dist(one.sketch, other.sketch), abs(one.norm - other.norm))
        close = math.isclose(one.loss, other.loss, rel_tol=self.tolerance)
        return close and apart <= self.tolerance * max(one.norm, other.norm)

    def repeats(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """For each number, whether the same workers gave the same one twice."""
        close = np.isclose(before, after, rtol=0 if self.exact else self.tolerance, atol=0)
        return close | ~(np.isfinite(before) | np.isfinite(after))


def is_finite(fingerprint: Fingerprint) -> bool:
    return all(map(math.isfinite, [fingerprint.loss, fingerprint.norm, *fingerprint.sketch]))


class Fingerprinter:
    """Reads each gradient as the backward pass makes it, before any accumulator sums it over the ranks."""

    def __init__(self, model: nn.Module, stopwatch: Stopwatch, config: RunConfig) -> None:
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._stopwatch, self._settings = stopwatch, config.model_dump_json(include=_SHAPE_A_PASS)
        self._device = self._parameters[0].device

    @contextmanager
    def watching(self, taken: list[Fingerprint], one: Pass, forward: Forward) -> Iterator[Forward]:
        """Run the forward pass that this gives, and its backward pass, inside. It adds to `taken`."""
        count, losses = len(self._parameters), []
        words = torch.zeros(count, dtype=torch.int64, device=self._device)
        sums = torch.zeros(_PROJECTIONS + 1, dtype=torch.float64, device=self._device)
        # Only some ranks may be watching, and they must not seem slow for it.
        read = self._stopwatch.leaving_out(partial(self._read, words, sums))

        def watched(call: Callable[..., Any]) -> Tensor:
            losses.append(forward(call))
            return losses[-1]

        with ExitStack() as hooks:
            for index, parameter in enumerate(self._parameters):
                hooks.callback(parameter.register_hook(partial(read, index)).remove)
            yield watched
        taken.append(self._stopwatch.leaving_out(self._conclude)(one, losses[0].detach(), words, sums))

    def _read(self, words: Tensor, sums: Tensor, index: int, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        multipliers, signs = self._weights
        for number, chunk in enumerate(gradient.detach().to_dense().reshape(-1).split(len(signs))):
            # Sums of integers wrap, so their order does not show. An odd multiplier loses no bit.
            bits = chunk.contiguous().view(_INTEGERS[chunk.element_size()])
            words[index] += (bits * multipliers[: len(chunk)]).sum() * (2 * number + 1)
            values = chunk.double()
            sums[(index + number) % _PROJECTIONS] += (values * signs[: len(chunk)]).sum()
            sums[-1] += values.square().sum()

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor]:
        """From NumPy's generator, which gives the same on every machine and is not the run's."""
        drawn = np.random.default_rng(0).integers(1 << 62, size=_CHUNK[self._device.type])
        multipliers, signs = 2 * drawn + 1, (drawn >> 61).astype(np.int8) * 2 - 1
        return torch.from_numpy(multipliers).to(self._device), torch.from_numpy(signs).to(self._device)

    def _conclude(self, one: Pass, loss: Tensor, words: Tensor, sums: Tensor) -> Fingerprint:
        *sketch, squares = sums.tolist()
        fields = [field for field in tree_leaves(one.batch) if isinstance(field, Tensor)]
        asked = [checksum(as_bytes(field.detach().flatten().contiguous()).data) for field in fields]
        return Fingerprint(
            question=checksum(repr([asked, one.seed, self._settings]).encode()),
            kernels=_kernels(self._device),
            bits=checksum(repr([loss.item(), words.tolist()]).encode()),
            loss=loss.item(),
            norm=math.sqrt(squares),
            sketch=sketch,
        )


def _kernels(device: torch.device) -> str:
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else _cpu()
    return checksum(repr([machine, torch.__version__, transformers.__version__]).encode())


def _cpu() -> list[object]:
    """Libraries choose kernels by the maker and the model, as well as by the instructions."""
    model = platform.machine()
    if platform.system() == "Linux":
        with Path("/proc/cpuinfo").open() as lines:
            model = next((line for line in lines if line.startswith(("model name", "CPU part"))), model)
    return [model, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()]
