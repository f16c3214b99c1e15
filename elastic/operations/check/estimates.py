"""What a run will need of memory and disk, from its config and its model's shapes."""

import math
import sys
from dataclasses import dataclass

from pydantic import BaseModel, computed_field
from torch import nn

from elastic.config.schema import RunConfig
from elastic.tasks.base import Task
from elastic.training.engine.exchange import BUCKET_ELEMENTS
from elastic.training.engine.settings import deepspeed_settings
from elastic.training.optim.matrices import Matrices
from elastic.training.optim.muon import working_bytes
from elastic.training.optim.plan import OptimizerPlan
from elastic.training.setup.allocator import LARGEST_KEPT
from elastic.training.setup.model import DTYPES, persistent_buffers

_FP32 = 4
_DEEPSPEEDS_REUSE = 10**9
"""Its default for both `stage3_max_reuse_distance` and `stage3_max_live_parameters`."""
_BUFFERS_FOR_IO = 50 * 10**6
_KEPT_BY_STAGE, _KEPT_BY_EXCHANGE = (0.0, 0.8, 0.8, 3.0), 2.0
"""Measured: how many fp32 copies of a model's smaller tensors end up as freed memory that glibc keeps."""
# DeepSpeed steps a whole shard at once at stage 2, and a sub-group at a time at stage 3.
_STEP_ELEMENTS = {2: sys.maxsize, 3: 10**9}


@dataclass(frozen=True)
class ModelSize:
    """Counts are of elements, unless they say bytes."""

    trainable: int
    frozen: int
    frozen_saved: int
    """Frozen weights that come from no pretrained model, and so are in every checkpoint."""
    optimizer_state: int
    largest: int
    buffer_bytes: int
    small: int = 0
    """Of the trainable, those in tensors that the CPU's allocator keeps when they are freed."""
    matrices: tuple[Matrices, ...] = ()
    """Those that Muon updates."""

    @classmethod
    def of(cls, model: nn.Module, task: Task) -> "ModelSize":
        config, plan = task.config, OptimizerPlan(task, model)
        trainable = [parameter.shape for parameter in model.parameters() if parameter.requires_grad]
        frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
        return cls(
            trainable=sum(map(math.prod, trainable)),
            frozen=sum(one.numel() for one in frozen),
            frozen_saved=sum(one.numel() for one in frozen if not (config.model.name and one.is_meta)),
            optimizer_state=plan.state_elements(),
            largest=max(parameter.numel() for parameter in model.parameters()),
            buffer_bytes=sum(buffer.nbytes for buffer in persistent_buffers(model).values()),
            small=sum(count for count in map(math.prod, trainable) if _FP32 * count < LARGEST_KEPT),
            matrices=tuple(one.matrices for one in plan.settings.values() if one.matrices),
        )


class Memory(BaseModel):
    """Bytes at one worker's peak. Python, its libraries and a GPU's context come on top."""

    workers: int
    on_gpu: bool
    weights: int
    gradients: int
    """With the buffers that they are summed through."""
    optimizer: int
    """With the fp32 master weights. 0 when it is offloaded from a GPU."""
    activations: int | None
    """None if the model's shapes depend on its weights' values."""
    host: int
    """Never on a GPU: the copy that a save is made from, and offloaded state."""
    overhead: int = 0
    """On a CPU only: freed memory that the allocator keeps, and buffers for reading and writing."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> int:
        """On the GPU, if there is one."""
        on_device = self.weights + self.gradients + self.optimizer + (self.activations or 0)
        return on_device if self.on_gpu else on_device + self.host + self.overhead


class Disk(BaseModel):
    checkpoint_bytes: int
    checkpoints: int
    """The most that exist at once, the one being written included."""
    token_bytes: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def total(self) -> int:
        return self.checkpoint_bytes * self.checkpoints + self.token_bytes


def estimate_memory(
    config: RunConfig,
    size: ModelSize,
    hidden_size: int | None,
    workers: int,
    activations: int | None,
    on_gpu: bool,
) -> Memory:
    stage, width = config.zero_stage, DTYPES[config.train.precision].itemsize
    settings = deepspeed_settings(config, size.trainable, hidden_size)
    zero = settings["zero_optimization"]

    def held(count: int, sharded_from: int) -> int:
        return math.ceil(count / workers) if stage >= sharded_from else count

    def offloaded(what: str) -> bool:
        return on_gpu and (zero.get(f"offload_{what}") or {}).get("device") == "cpu"

    weights = width * held(size.trainable + size.frozen, 3)
    # In fp32 with nothing sharded, the weights are their own masters.
    masters = 0 if (stage, width) == (0, _FP32) else held(size.trainable, 1)
    optimizer = _FP32 * (masters + held(size.optimizer_state, 1))
    gradients = _FP32 * held(size.trainable, 1)
    host = state_bytes(config, size) // workers
    if stage and offloaded("optimizer"):
        host, optimizer, gradients = host + optimizer + gradients, 0, 0
    if size.matrices:  # They are orthogonalised once the activations are gone.
        optimizer += max(0, working_bytes(config, size.matrices, workers, on_gpu) - (activations or 0))
    if stage == 3 and offloaded("param"):
        host, weights = host + weights, 0
    if stage == 3:
        # The last weights of the forward pass stay gathered, since the backward pass needs them soon.
        near = zero.get("stage3_max_reuse_distance", _DEEPSPEEDS_REUSE) / 2
        ahead = near + zero["stage3_prefetch_bucket_size"]
        gathered = size.largest + min(ahead, zero.get("stage3_max_live_parameters", _DEEPSPEEDS_REUSE))
        weights += width * min(int(gathered), size.trainable + size.frozen) * (workers > 1)
    bucket = _FP32 * int(zero["reduce_bucket_size"])
    if stage in (1, 2) and zero.get("overlap_comm") and not config.train.exact:
        gradients += bucket  # One is filled while the other is sent.
    if config.train.exact:
        gradients += _exact_buffers(config, size, workers, activations or 0, on_gpu)
    elif stage == 1:
        gradients += _FP32 * size.trainable + bucket
    elif stage > 1:
        # The step copies the shard, but by then the activations are gone.
        copy = bucket if stage == 3 or width != _FP32 or zero.get("reduce_scatter", True) else 0
        gradients += bucket + max(copy, min(gradients, _FP32 * _STEP_ELEMENTS[stage]) - (activations or 0))
    elif workers > 1 and (sent := DTYPES[settings["communication_data_type"]].itemsize) != _FP32:
        gradients += max(0, sent * size.trainable - (activations or 0))
    return Memory(
        workers=workers,
        on_gpu=on_gpu,
        weights=weights + size.buffer_bytes,
        gradients=gradients,
        optimizer=optimizer,
        activations=activations,
        host=host,
        overhead=0 if on_gpu else _overhead(config, size, workers),
    )


def _exact_buffers(config: RunConfig, size: ModelSize, workers: int, activations: int, on_gpu: bool) -> int:
    """What exact mode holds beside the summed gradients."""
    stage, precision, share = config.zero_stage, config.train.precision, _FP32 * size.trainable // workers
    # DeepSpeed allocates its own sums all the same.
    unused = share if stage == 3 else share * (workers + 1) * ((stage, precision) == (1, "bf16"))
    if workers == 1:
        return unused
    bucket = min(size.trainable, BUCKET_ELEMENTS["cuda" if on_gpu else "cpu"] + size.largest)
    exchange = 2 * DTYPES[precision].itemsize * bucket
    if stage in (1, 2):  # The sums are handed to their owners, but by then the activations are gone.
        return unused + max(exchange, 2 * share - activations)
    return unused + exchange + share * (stage == 0)


def _overhead(config: RunConfig, size: ModelSize, workers: int) -> int:
    exchanged = _KEPT_BY_EXCHANGE * (config.train.exact and workers > 1)
    return _BUFFERS_FOR_IO + int(max(_KEPT_BY_STAGE[config.zero_stage], exchanged) * _FP32 * size.small)


def state_bytes(config: RunConfig, size: ModelSize) -> int:
    """The tensors of one checkpoint, over all its shards."""
    frozen = DTYPES[config.train.precision].itemsize * size.frozen_saved
    return _FP32 * (size.trainable + size.optimizer_state) + frozen + size.buffer_bytes


def most_checkpoints(config: RunConfig, steps: int) -> int:
    policy = config.checkpoint
    periodic = steps // policy.keep_every if policy.keep_every else 0
    for_rollback = config.guard.max_rollbacks > 0
    return min(steps, policy.keep_best + policy.keep_last + periodic + for_rollback + 1)
