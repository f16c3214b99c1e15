"""A trainer's arguments and model, as the config of a run."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import xxhash
from peft.tuners.lora import LoraLayer
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from elastic.api.trainer import arguments
from elastic.api.trainer.optimizer import Optimization
from elastic.cluster.driver.connection import local_gpus
from elastic.config.cluster import ClusterConfig
from elastic.config.files import read_mapping
from elastic.config.load import load_config
from elastic.config.model import SCRIPT
from elastic.config.schema import RunConfig
from elastic.config.tracking import TrackingConfig
from elastic.config.validation import validate_section
from elastic.errors import ConfigError
from elastic.runs.run import RunRecord
from elastic.training.setup.model import DTYPES

_FIXED_ARGUMENTS = (
    *("label_smoothing_factor", "neftune_noise_alpha", "data_seed", "train_sampling_strategy"),
    *("dataloader_drop_last", "metric_for_best_model", "greater_is_better", "ddp_find_unused_parameters"),
)
"""They decide the run, and no other key of the config has them."""
_NEVER = 10**12


def config_of(
    trainer: Any, optimization: Optimization, devices: int, steps: int, steps_per_epoch: int, width: int
) -> RunConfig:
    args, settings = trainer.args, trainer.elastic_settings
    options = {name: getattr(args, name) for name in _FIXED_ARGUMENTS} | {"devices": devices}
    if optimization.rates is not None:  # Rounded, since another machine's cosine may differ in its last bit.
        options["scheduler"] = xxhash.xxh3_64_hexdigest(optimization.rates.astype(np.float16).tobytes())
    deepspeed = settings.get("deepspeed") or args.deepspeed or {}
    deepspeed = deepspeed if isinstance(deepspeed, Mapping) else read_mapping(deepspeed)
    schedule = dict(optimization.schedule)
    if deepspeed.get("scheduler") and optimization.rates is None:
        del schedule["type"]
    from_arguments = {
        "seed": args.seed,
        "task": {"type": SCRIPT, **options},
        "model": {"config": _description(trainer.model)},
        "data": {"train": ["train_dataset"], "seq_len": width},
        "train": {
            "steps": steps,
            "global_batch": args.per_device_train_batch_size * args.gradient_accumulation_steps * devices,
            "micro_batch": args.per_device_train_batch_size,
            **_precision(trainer, deepspeed),
            "exact": args.full_determinism,
            "activation_checkpointing": bool(
                getattr(args, "activation_checkpointing", args.gradient_checkpointing)
            ),
            "compile": args.torch_compile,
        },
        "optimizer": optimization.optimizer,
        "schedule": schedule,
        "eval": {"every": _NEVER},
        "checkpoint": _retention(args, steps, steps_per_epoch),
        "tracking": _tracking(args),
    }
    fixed = {"deepspeed": deepspeed, "cluster": _cluster(args, settings, devices).model_dump(mode="json")}
    return load_config(
        arguments.merged(from_arguments, settings) | fixed | arguments.location(args, settings)
    )


def _description(model: nn.Module) -> dict[str, Any]:
    """Enough to tell another model from the run's. Its weights cannot be: a new head is often not seeded."""
    shapes = [(name, tuple(one.shape), one.requires_grad) for name, one in model.named_parameters()]
    source = str(getattr(model, "name_or_path", "")).rstrip("/").rpartition("/")[2]
    return {
        "class": type(model).__name__,
        "source": source,
        "parameters": xxhash.xxh3_64_hexdigest(repr(shapes).encode()),
        "dropout": sorted({rate for module in model.modules() for rate in _dropout_rates(module) if rate}),
        "lora_scale": sorted(
            {scale for one in model.modules() if isinstance(one, LoraLayer) for scale in one.scaling.values()}
        ),
    }


def _dropout_rates(module: nn.Module) -> list[float]:
    """Attention often keeps its rate as a number, and has no layer for it."""
    if isinstance(module, _DropoutNd):
        return [float(module.p)]
    return [float(one) for name, one in vars(module).items() if "dropout" in name and isinstance(one, float)]


def _precision(trainer: Any, deepspeed: Mapping[str, Any]) -> dict[str, str]:
    """With no switch, the type that most of the weights are in."""
    for precision in ("bf16", "fp16"):
        if getattr(trainer.args, precision) or (deepspeed.get(precision) or {}).get("enabled") is True:
            return {"precision": precision}
    sizes = Counter[Any]()
    for parameter in trainer.model.parameters():
        sizes[parameter.dtype] += parameter.numel()
    return {"precision": max(DTYPES, key=lambda name: sizes[DTYPES[name]])}


def _retention(args: Any, steps: int, steps_per_epoch: int) -> dict[str, int]:
    """With no limit, Trainer keeps every save that it was asked for."""
    if args.save_total_limit:
        return {"keep_last": args.save_total_limit}
    if args.save_strategy == "steps" and args.save_steps > 0:
        return {"keep_every": math.ceil(args.save_steps * (steps if args.save_steps < 1 else 1))}
    return {"keep_every": steps_per_epoch} if args.save_strategy == "epoch" else {}


def _tracking(args: Any) -> dict[str, Any]:
    tracking: dict[str, Any] = {name: True for name in args.report_to if name in TrackingConfig.model_fields}
    if "wandb" in tracking:
        tracking["wandb"] = {"project": os.environ.get("WANDB_PROJECT", "huggingface")}
    return tracking


def devices_of(args: Any, settings: Mapping[str, Any], record: RunRecord | None) -> int:
    """The number that the batch is sized for. It is settled when the run begins."""
    each = args.per_device_train_batch_size * args.gradient_accumulation_steps
    if (batch := settings.get("train", {}).get("global_batch")) is not None:
        if type(batch) is not int or batch < 1 or batch % each:
            raise ConfigError(
                f"elastic: train.global_batch is {batch!r}, but must be a multiple of {each}, which is "
                "per_device_train_batch_size times gradient_accumulation_steps"
            )
        devices = batch // each
    elif record:
        devices = record.config["task"]["devices"]
    else:
        devices = _cluster(args, settings, None).max_workers
    if devices > 1 and not args.average_tokens_across_devices:
        raise ConfigError(
            "average_tokens_across_devices=False makes the loss depend on which worker ran which batch; "
            "leave it on"
        )
    return devices


def _cluster(args: Any, settings: Mapping[str, Any], devices: int | None) -> ClusterConfig:
    given = arguments.merged({"cluster": {"device": "cpu" if args.use_cpu else "auto"}}, settings)["cluster"]
    cluster = validate_section(ClusterConfig, given, "cluster")
    if "max_workers" in cluster.model_fields_set:
        return cluster
    return cluster.model_copy(update={"max_workers": devices or max(1, local_gpus(cluster))})
