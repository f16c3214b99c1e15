"""A task's model: building it, vetting it, and the weights that it starts from."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.load import CheckpointReader
from elastic.checkpoint.pieces import Piece, as_bytes
from elastic.errors import ConfigError, RestoreMismatchError
from elastic.models.configs import gpu_kernels, without_gpu_kernels
from elastic.models.lazy import LazyTensor, blocks
from elastic.models.pretrained import unread
from elastic.models.weights import allocate_parameters, outermost_transformers_models, replace_data
from elastic.seeds import derive_seed
from elastic.tasks.base import Task
from elastic.training.setup.compilation import compile_blocks
from elastic.training.setup.randomness import seed_generators

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class InitialWeight(NamedTuple):
    name: str
    value: Tensor
    pretrained: bool


def on_any_machine(task: Task) -> Task:
    """The task for every process but a worker: its model is the same, and needs no GPU to be built or run."""
    portable = copy.copy(task)
    if task.model_config is not None:
        portable.model_config = without_gpu_kernels(task.model_config)
    return portable


def build_model(task: Task) -> nn.Module:
    """The task's model with `model.freeze` applied. Parameters on the meta device stay there."""
    seed_generators(derive_seed(task.config.seed, "build"))
    try:
        model = task.build_model()
    except ImportError as error:
        if task.model_config is None or not (kernels := gpu_kernels(task.model_config)):
            raise
        key, kernel = next(iter(kernels.items()))
        raise ConfigError(f"model.config.{key}: {kernel} cannot run on this worker: {error}") from error
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            raise ConfigError(
                f"{name} is a {type(module).__name__}, whose statistics depend on which batches each worker "
                "saw; use LayerNorm or GroupNorm"
            )
    for pattern in task.config.model.freeze:
        matched = [
            parameter
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not matched:
            example = next((name for name, _ in model.named_parameters()), "")
            raise ConfigError(f"model.freeze: {pattern} matches no parameter; their names are like {example}")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError("no parameter of the model trains; check model.freeze")
    return model


def apply_training_options(model: nn.Module, task: Task) -> None:
    train = task.config.train
    if train.activation_checkpointing:
        inner = [one for _, one in outermost_transformers_models(model)]
        if not inner:
            raise ConfigError("train.activation_checkpointing needs a transformers model")
        for one in inner:
            # The first is its name in later releases of `transformers`, which deprecate the second.
            enable = (
                getattr(one, "activation_checkpointing_enable", None) or one.gradient_checkpointing_enable
            )
            enable({"use_reentrant": False})
    if task.skips_parameters and task.config.zero_stage == 3:
        raise ConfigError(
            "at ZeRO stage 3 every rank must run the same modules, and this model skips some (as layerdrop "
            "does); use stage 0 to 2"
        )
    if train.compile:
        task.config.check_compile()
        compile_blocks(model)


def pretrained_values(task: Task, model: nn.Module) -> dict[str, LazyTensor]:
    """What the pretrained model gives to the empty parameters and the buffers. None of it is read yet."""
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    found = unread(task.pretrained_weights(model)) if empty else {}
    return {name: found[name] for name in [*empty, *persistent_buffers(model)] if name in found}


def model_warnings(task: Task) -> list[str]:
    """The task's doubts about its model. What would refuse a new run is only a warning for a begun one."""
    try:
        return on_any_machine(task).vet_model()
    except ConfigError as error:
        return [str(error)]


def base_warnings(task: Task) -> list[str]:
    """What the pretrained model lacks, and what of it goes unused."""
    if not (base := task.config.model.name):
        return []
    model = build_model(task)
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    found = task.pretrained_weights(model) if empty else {}
    drawn, unused = (
        [name for name in empty if name not in found and ".lora_" not in name],
        getattr(found, "unused", ()),
    )
    return [
        *([f"{base} has no weights for {_some(drawn)}; they start at random"] if drawn else []),
        *([f"the model has no place for {_some(unused)} of {base}; they are left out"] if unused else []),
    ]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def initial_weights(task: Task) -> Iterator[InitialWeight]:
    """Whole starting values of parameters and pretrained buffers, one at a time, in one process."""
    model = build_model(task)
    parameters, pretrained = dict(model.named_parameters()), pretrained_values(task, model)
    empty = {name for name, parameter in parameters.items() if parameter.is_meta}
    for name in parameters.keys() - empty:
        yield InitialWeight(name, parameters[name].detach(), pretrained=False)
    for name, source in pretrained.items():
        yield InitialWeight(name, source.whole(), pretrained=True)
    for name, value in task.draw_weights(model, empty - pretrained.keys()):
        yield InitialWeight(name, value, pretrained=False)


def initial_model(task: Task) -> nn.Module:
    """The whole model as training starts from it, in fp32 on this CPU."""
    model = build_model(task)
    allocate_parameters(model, torch.float32)
    state = model.state_dict()
    for name, value, _ in initial_weights(task):
        state[name].copy_(value)
    return model


def weight_checksum(weight: LazyTensor) -> str:
    """Of its bytes in fp32, as a manifest's `base` records it."""
    digest = xxhash.xxh3_64()
    for start, stop in blocks(0, weight.numel):
        digest.update(as_bytes(weight.read(start, stop).float()).data)
    return digest.hexdigest()


def check_base(task: Task, recorded: Mapping[str, str], found: Mapping[str, str]) -> None:
    """Frozen pretrained weights are not in the checkpoint, so they must be those it was trained on."""
    for name in recorded:
        if found.get(name) != recorded[name]:
            raise RestoreMismatchError(
                f"the base model {task.config.model.name} has changed since this run began: its frozen "
                f"weight {name} differs; put the original back"
            )


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that belong in a state dict. Asking for one would gather a sharded model."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def ties(model: nn.Module) -> dict[str, str]:
    first = {id(parameter): name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[id(parameter)] for name, parameter in every if name != first[id(parameter)]}


def checkpoint_weights(task: Task, model: nn.Module, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Every parameter of a newly built model at the checkpoint, in fp32 and unread. It fills the buffers."""
    reader, base = CheckpointReader(checkpoint), checkpoint.manifest.base

    def read(like: Piece, start: int, stop: int) -> Tensor:
        piece = Piece(like.kind, like.name, like.shape, start, like.data.new_empty(stop - start))
        reader.read([piece])
        return piece.data.float()

    # Frozen weights are stored in the run's precision, which is all that training ever saw of them.
    dtypes = {True: torch.float32, False: DTYPES[task.config.train.precision]}
    stored = [
        Piece(
            "weight", name, tuple(parameter.shape), 0, torch.empty(0, dtype=dtypes[parameter.requires_grad])
        )
        for name, parameter in model.named_parameters()
        if name not in base
    ]
    buffers = [Piece.whole("buffer", name, buffer) for name, buffer in persistent_buffers(model).items()]
    reader.check_fit([*stored, *buffers], kinds=("weight", "buffer"))
    reader.read(buffers)
    pretrained = pretrained_values(task, model) if base else {}
    check_base(task, base, {name: weight_checksum(pretrained[name]) for name in base if name in pretrained})
    weights = {one.name: LazyTensor(one.shape, torch.float32, partial(read, one)) for one in stored}
    return weights | {name: pretrained[name].to(torch.float32) for name in base}


def load_model(task: Task, checkpoint: Checkpoint) -> nn.Module:
    """A checkpoint's whole model in fp32, in this process's memory. The optimizer's state is not read."""
    model = build_model(task)
    weights = checkpoint_weights(task, model, checkpoint)
    for name, parameter in model.named_parameters():
        replace_data(parameter, weights[name].whole())
    return model.eval()
