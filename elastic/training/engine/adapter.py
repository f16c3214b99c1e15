"""Every use of DeepSpeed's private names: where a rank's fragments are, and how weights are published."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from itertools import accumulate
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from torch import Tensor, nn

from elastic.checkpoint.layout import even_share
from elastic.checkpoint.pieces import Piece


def join_process_group() -> None:
    """Let DeepSpeed use the process group that the host made."""
    if get_accelerator().device_name() == "cpu":
        # Its shared-memory collectives take a C++ compiler and most of a minute to build. Gloo needs neither.
        # By name, since the attribute `deepspeed.comm.torch` is PyTorch itself.
        vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
        # PyTorch computes in fp16 on any CPU, if slowly.
        get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)


def import_what_start_up_would() -> None:
    """ZeRO imports Muon as it starts, and Muon imports torch's compiler, which takes seconds."""
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")


class Partition(ABC):
    """What this rank holds of each parameter, under one of DeepSpeed's optimizers."""

    def __init__(self, engine: Any, parameters: Mapping[str, nn.Parameter]) -> None:
        self._optimizer = engine.optimizer
        self._trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        self._frozen = {name: p for name, p in parameters.items() if not p.requires_grad}

    @abstractmethod
    def masters(self) -> list[Piece]:
        """The fp32 fragments of the parameters that train."""

    @abstractmethod
    def gradients(self) -> list[Tensor]:
        """After the last backward pass of a step: the mean over ranks, lined up with `masters`."""

    @abstractmethod
    def publish(self) -> None:
        """Bring every rank's working weights up to date with the masters."""

    def settle(self) -> None:  # noqa: B027
        """Call after DeepSpeed has published the weights, before the next pass."""

    def frozen(self) -> list[Piece]:
        return [Piece.whole("weight", name, parameter) for name, parameter in self._frozen.items()]

    def stop_reducing(self) -> None:
        """Leave gradients on their parameters, for another accumulator to take."""
        for hooks in ("_grad_acc_hooks", "_leaf_module_hooks"):
            for hook in getattr(self._optimizer, hooks, ()):
                hook.remove()


class _Replicated(Partition):
    """Stage 0."""

    def _pairs(self) -> list[tuple[nn.Parameter, Tensor]]:
        working = list(self._trainable.values())
        return list(zip(working, getattr(self._optimizer, "fp32_groups", [working])[0], strict=True))

    def masters(self) -> list[Piece]:
        return [Piece.whole("weight", n, m) for n, (_, m) in zip(self._trainable, self._pairs(), strict=True)]

    def gradients(self) -> list[Tensor]:
        return [
            (torch.zeros_like(p) if p.grad is None else p.grad).reshape(-1) for p in self._trainable.values()
        ]

    def publish(self) -> None:
        for working, master in self._pairs():
            if working is not master:
                working.detach().copy_(master.detach())


class _Flat(Partition):
    """Stages 1 and 2: the parameters lie end to end, and each rank has one range of them."""

    def _mappings(self) -> list[Any]:
        return [parameter._hp_mapping for parameter in self._trainable.values()]  # type: ignore[attr-defined]

    def _nothing(self) -> Tensor:
        return self._optimizer.optimizer.param_groups[0]["params"][0].detach()[:0]

    def masters(self) -> list[Piece]:
        return [
            Piece(
                "weight", name, tuple(p.shape), int(held.lp_fragment_address.start), held.hp_fragment.detach()
            )
            if held
            else Piece("weight", name, tuple(p.shape), 0, self._nothing())
            for (name, p), held in zip(self._trainable.items(), self._mappings(), strict=True)
        ]

    def gradients(self) -> list[Tensor]:
        optimizer = self._optimizer
        if isinstance(optimizer, BF16_Optimizer):
            flat = optimizer.fp32_groups_gradient_flat_partition[0]
        elif optimizer.cpu_offload:
            optimizer._wait_for_offload_copies()
            flat = optimizer.single_partition_of_fp32_groups[0].grad
        else:
            parts = optimizer.averaged_gradients[0]
            by_start = dict(zip(accumulate((part.numel() for part in parts), initial=0), parts, strict=False))
            return [
                by_start[held.hp_fragment_address.start].reshape(-1) if held else self._nothing()
                for held in self._mappings()
            ]
        return [
            flat.narrow(0, held.hp_fragment_address.start, held.hp_fragment_address.numel)
            if held
            else flat[:0]
            for held in self._mappings()
        ]

    def publish(self) -> None:
        self._optimizer.update_lp_params()


class _Even(Partition):
    """Stage 3: each parameter is cut evenly, and padded at its end."""

    def masters(self) -> list[Piece]:
        find = self._optimizer._get_fp32_opt_state_partition
        return [self._piece(name, p, find(p, False)[0]) for name, p in self._trainable.items()]

    def gradients(self) -> list[Tensor]:
        if self._optimizer.offload_optimizer and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        find = self._optimizer._get_fp32_grad_state_partition
        return [self._piece(name, p, find(p, False)[0]).data for name, p in self._trainable.items()]

    def frozen(self) -> list[Piece]:
        return [self._piece(name, p, p.ds_tensor) for name, p in self._frozen.items()]  # type: ignore[attr-defined]

    def publish(self) -> None:
        optimizer = self._optimizer
        optimizer._partition_all_parameters()
        for sub_group in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(sub_group)
        if optimizer.persistent_parameters:
            optimizer.persistent_parameters[0].all_gather(optimizer.persistent_parameters)
        self.settle()

    def settle(self) -> None:
        # The next pass gathers weights on a stream of its own, which does not wait for this one.
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()

    @staticmethod
    def _piece(name: str, parameter: Any, padded: Tensor) -> Piece:
        start, stop = even_share(parameter.ds_numel, dist.get_rank(), dist.get_world_size())
        return Piece("weight", name, tuple(parameter.ds_shape), start, padded.detach()[: stop - start])


def partition_of(engine: Any, parameters: Mapping[str, nn.Parameter]) -> Partition:
    return (_Replicated, _Flat, _Flat, _Even)[engine.zero_optimization_stage()](engine, parameters)


def skipped_its_step(engine: Any) -> bool:
    """Whether DeepSpeed saw an overflow in the last step, and so published nothing."""
    return bool(getattr(engine.optimizer, "overflow", False))
