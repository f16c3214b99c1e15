"""Every use of DeepSpeed's private names: where a rank's fragments are, and how weights are published.

Each has its reason beside it. tests/training/engine/test_adapter.py checks what they do.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import safe_get_local_fp32_param, safe_get_local_grad
from torch import Tensor, nn

from elastic.checkpoint.layout import even_share
from elastic.checkpoint.pieces import Piece
from elastic.ranks import COLLECTIVE_TIMEOUT


class _Cpu(CPU_Accelerator):
    def is_fp16_supported(self) -> bool:
        """PyTorch computes in fp16 on any CPU, if slowly."""
        return True

    def create_op_builder(self, op_name: str) -> Any:
        """Shared-memory collectives take a C++ compiler and most of a minute to build. Gloo needs neither."""
        return None if op_name == "ShareMemCommBuilder" else super().create_op_builder(op_name)


def join_process_group() -> None:
    """Let DeepSpeed use the process group that the host made."""
    if get_accelerator().device_name() == "cpu":
        set_accelerator(_Cpu())
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


def import_what_start_up_would() -> None:
    """ZeRO imports Muon as it starts, and Muon imports torch's compiler, which takes seconds."""
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")


class Partition(ABC):
    """What this rank holds of each parameter, under one of DeepSpeed's optimizers."""

    cuts_evenly = False
    """Whether every rank holds its `even_share` of each parameter."""

    def __init__(self, engine: Any, parameters: Mapping[str, nn.Parameter]) -> None:
        self._optimizer = engine.optimizer
        self._trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        self._frozen = {name: p for name, p in parameters.items() if not p.requires_grad}

    @abstractmethod
    def masters(self) -> list[Piece]:
        """The fp32 fragments of the parameters that train."""

    @abstractmethod
    def publish(self) -> None:
        """Bring every rank's working weights up to date with the masters."""

    def frozen(self) -> list[Piece]:
        return [Piece.whole("weight", name, parameter) for name, parameter in self._frozen.items()]

    def stop_reducing(self) -> None:
        """Leave gradients on their parameters, for another accumulator to take."""
        # No setting turns ZeRO's reduction off, and `no_sync` refuses stages 2 and 3.
        for hooks in ("_grad_acc_hooks", "_leaf_module_hooks"):
            for hook in getattr(self._optimizer, hooks, ()):
                hook.remove()


class Sharded(Partition):
    """Stages 1 to 3, where DeepSpeed can sum the gradients too."""

    @abstractmethod
    def gradients(self) -> list[Tensor]:
        """After the last backward pass of a step: the mean over ranks, lined up with `masters`."""

    def settle(self) -> None:
        """Call after DeepSpeed has published the weights, before the next pass."""


class _Replicated(Partition):
    """Stage 0."""

    def __init__(self, engine: Any, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__(engine, parameters)
        self._working = [parameter.detach() for parameter in self._trainable.values()]
        # In 16 bits the masters are copies, which `safe_get_full_fp32_param` does not find at this stage.
        copies = getattr(self._optimizer, "fp32_groups", None)
        self._masters = [master.detach() for master in copies[0]] if copies else self._working

    def masters(self) -> list[Piece]:
        return [Piece.whole("weight", n, m) for n, m in zip(self._trainable, self._masters, strict=True)]

    def publish(self) -> None:
        if self._masters is not self._working:
            torch._foreach_copy_(self._working, self._masters)


class _Flat(Sharded):
    """Stages 1 and 2: the parameters lie end to end, and each rank has one range of them.

    The `safe_get_local_*` functions refuse these stages, and `safe_get_full_*` gather each tensor on every
    rank. So the fragments come from `_hp_mapping`, and the gradients from each optimizer's own buffer.
    """

    def __init__(self, engine: Any, parameters: Mapping[str, nn.Parameter]) -> None:
        super().__init__(engine, parameters)
        self._held: list[Any] = [p._hp_mapping for p in self._trainable.values()]  # type: ignore[attr-defined]
        self._range = self._optimizer.optimizer.param_groups[0]["params"][0].detach()
        spans = [
            (int(one.hp_fragment_address.start), int(one.hp_fragment_address.numel)) if one else (0, 0)
            for one in self._held
        ]
        # Cutting the range at every edge gives all the fragments in one call. The first cut is empty.
        edges = sorted({0, *(edge for start, length in spans for edge in (start, start + length))})
        self._lengths = [stop - start for start, stop in pairwise([0, *edges])]
        after = {edge: number + 1 for number, edge in enumerate(edges)}
        self._cuts = [after[start] if length else 0 for start, length in spans]

    def masters(self) -> list[Piece]:
        return [
            Piece("weight", name, tuple(p.shape), int(held.lp_fragment_address.start) if held else 0, data)
            for (name, p), held, data in zip(
                self._trainable.items(), self._held, self._cut(self._range), strict=True
            )
        ]

    def gradients(self) -> list[Tensor]:
        optimizer = self._optimizer
        if isinstance(optimizer, BF16_Optimizer):
            return self._cut(optimizer.fp32_groups_gradient_flat_partition[0])
        if optimizer.cpu_offload:
            optimizer._wait_for_offload_copies()  # Only its own `step` would, and ours comes first.
            return self._cut(optimizer.single_partition_of_fp32_groups[0].grad)
        flat = getattr(optimizer.averaged_gradients[0], "flat_partition", None)
        if flat is None:
            # In fp32 they lie apart. Its `step` would join them, and has nothing to copy once they are one.
            flat = optimizer.flatten(optimizer.averaged_gradients[0])
            optimizer.averaged_gradients[0] = [flat]
        return self._cut(flat)

    def publish(self) -> None:
        self._optimizer.update_lp_params()

    def _cut(self, flat: Tensor) -> list[Tensor]:
        cuts = flat[: sum(self._lengths)].split(self._lengths)
        return list(map(cuts.__getitem__, self._cuts))


class _Even(Sharded):
    """Stage 3: each parameter is cut evenly, and padded at its end.

    The public functions give views of buffers that last, and wait for a stream at each call, so they are
    asked once. Under offload they give copies on the GPU, and only the methods behind them give views.
    """

    cuts_evenly = True

    def masters(self) -> list[Piece]:
        return self._pieces(safe_get_local_fp32_param, "_get_fp32_opt_state_partition")

    def gradients(self) -> list[Tensor]:
        if self._optimizer.offload_optimizer and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # For the copies to the host.
        return self._gradients

    @cached_property
    def _gradients(self) -> list[Tensor]:
        return [piece.data for piece in self._pieces(safe_get_local_grad, "_get_fp32_grad_state_partition")]

    def frozen(self) -> list[Piece]:
        # The public functions give None for a parameter that does not train.
        return [self._piece(name, p, p.ds_tensor) for name, p in self._frozen.items()]  # type: ignore[attr-defined]

    def publish(self) -> None:
        # The end of its `step`, which cannot run without gradients of its own. `safe_set_local_fp32_param`
        # sets a master and leaves the working weights as they were.
        optimizer = self._optimizer
        optimizer._partition_all_parameters()
        for sub_group in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
        if optimizer.persistent_parameters:
            optimizer.persistent_parameters[0].all_gather(optimizer.persistent_parameters)
        self.settle()

    def settle(self) -> None:
        # The next pass gathers weights on a stream of its own, which does not wait for this one. The only
        # public way to order the two would hold up the host. A CPU has no stream.
        stream = self._optimizer.parameter_offload._DeepSpeedZeRoOffload__allgather_stream
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())

    def _pieces(self, public: Callable[[nn.Parameter], Tensor], behind_it: str) -> list[Piece]:
        def view(parameter: nn.Parameter) -> Tensor:
            if self._optimizer.offload_optimizer:
                return getattr(self._optimizer, behind_it)(parameter, release_swap_buffers=False)[0]
            return public(parameter)

        return [self._piece(name, parameter, view(parameter)) for name, parameter in self._trainable.items()]

    @staticmethod
    def _piece(name: str, parameter: Any, padded: Tensor) -> Piece:
        start, stop = even_share(parameter.ds_numel, dist.get_rank(), dist.get_world_size())
        return Piece("weight", name, tuple(parameter.ds_shape), start, padded.detach()[: stop - start])


def partition_of(engine: Any, parameters: Mapping[str, nn.Parameter]) -> Partition:
    # DeepSpeed clones the default group, and a clone has torch's default timeout.
    engine.data_parallel_group.set_timeout(COLLECTIVE_TIMEOUT)
    return (_Replicated, _Flat, _Flat, _Even)[engine.zero_optimization_stage()](engine, parameters)


def wrap_waits(engine: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put `wrap` round each call in which a forward or backward pass can wait for other ranks."""
    # DeepSpeed's own timers count these as compute, and wait for the device.
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    waits = [(engine, "allreduce_gradients")]
    if stage == 3:
        coordinator = optimizer.parameter_offload.get_param_coordinator()
        waits += [(coordinator, "fetch_sub_module"), (coordinator, "reset_step")]
        waits += [(optimizer, "_DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads")]
    elif stage > 0 and not isinstance(optimizer, BF16_Optimizer):
        waits += [(optimizer, "reduce_ipg_grads")]
    for owner, name in waits:
        setattr(owner, name, wrap(getattr(owner, name)))


def skipped_its_step(engine: Any) -> bool:
    """Whether DeepSpeed saw an overflow in the last step, and so published nothing."""
    return not engine.was_step_applied()
