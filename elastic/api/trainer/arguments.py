"""What becomes of each of a script's arguments and overrides: it acts, or is refused, or is warned of."""

import dataclasses
import inspect
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from elastic.config.files import plain_copy, read_mapping
from elastic.errors import ConfigError

Settings = Mapping[str, Any] | str | os.PathLike[str] | None
FOLDER = "_elastic"
"""In `output_dir`. `push_to_hub` leaves out what begins with an underscore."""

_ACTS = re.compile(
    r"output_dir|per_device_.*|num_train_epochs|max_(steps|grad_norm)|learning_rate|lr_scheduler_.*|warmup_.*|"
    r"optim(_args|_target_modules)?|weight_decay|adam_.*|gradient_accumulation_steps|label_.*|[bf]+p?16.*|tf32|"
    r"average_tokens_across_devices|(activation|gradient)_checkpointing|torch_compile|use_(cache|cpu)|"
    r"neftune_noise_alpha|logging_.*|log_.*|disable_tqdm|report_to|eval_.*|prediction_loss_only|seed|"
    r"include_(for_metrics|num_input_tokens_seen)|batch_eval_metrics|save_(strategy|steps|total_limit)|"
    r"load_best_model_at_end|metric_for_best_model|greater_is_better|full_determinism|data_seed|deepspeed|"
    r"dataloader_drop_last|remove_unused_columns|train_sampling_strategy|length_column_name|fsdp_config|"
    r"ddp_find_unused_parameters|accelerator_config|predict_with_generate|generation_.*|hub_.*|"
    # These are for the script itself, or tune what changes no result, or ask for what always happens.
    r"do_.*|resume_from_checkpoint|run_name|project|trackio_.*|local_rank|dataloader_.*|ddp_.*|"
    r"skip_memory_metrics|torch_empty_cache_steps|save_on_each_node|liger_kernel_config|"
    r"enable_jit_checkpoint|restore_callback_states_from_checkpoint"
)
_SHARD = 'the sharding here is DeepSpeed\'s; give elastic={"deepspeed.zero_optimization.stage": 3}'
REFUSED = {
    "auto_find_batch_size": "the batch must be the same after a restart; set per_device_train_batch_size",
    "use_liger_kernel": "it patches only the script's own process; turn it off",
    "fsdp": _SHARD,
    "parallelism_config": _SHARD,
    "sortish_sampler": 'Trainer itself ignores it; use train_sampling_strategy="group_by_length"',
}
WARNED = {
    "ignore_data_skip": "a run always goes on from its place in the data",
    "save_only_model": "a checkpoint always holds what a restart needs",
    "push_to_hub": "checkpoints are not pushed; save_model and push_to_hub push the model",
    "debug": "nothing here reads it",
    "torch_compile_backend": "blocks are compiled with inductor",
    "torch_compile_mode": "blocks are compiled in the default mode",
    "activation_checkpointing_kwargs": "every layer is recomputed, in the way that is not reentrant",
    "gradient_checkpointing_kwargs": "every layer is recomputed, in the way that is not reentrant",
}
_AS_HERE = ("inductor", {"use_reentrant": False})

_MAY_OVERRIDE = re.compile(
    r"__.*|train|compute_loss(_context_manager)?|autocast_smart_context_manager|_prepare_inputs?|"
    r"_get_num_items_in_batch|get_batch_samples|evaluate|evaluation_loop|predict|prediction_step|log|"
    r"create_(optimizer|scheduler|optimizer_and_scheduler|model_card)|get_optimizer_cls_and_kwargs|"
    r"get_decay_parameter_names|_?get_(train_|eval_|test_)?(dataloader|sampler)|num_examples|_validate_args|"
    r"_set_signature_columns_if_needed|_remove_unused_columns|_get_collator_with_removed_columns|"
    r"save_(model|metrics|state)|_save|log_metrics|metrics_format|push_to_hub|init_hf_repo|call_model_init|"
    r"(add|pop|remove)_callback|is_.*_process_zero|_move_model_to_device|floating_point_ops|end"
)
_INSTEAD = {
    "training_step": "compute the loss in compute_loss, and do the rest in a callback",
    "_save_checkpoint": "use a callback's on_save",
    "_maybe_log_save_evaluate": "override log, or use a callback",
}
_INSIDE_A_STEP = ("on_pre_optimizer_step", "on_optimizer_step", "on_substep_end")

_OURS = ("name", "storage", "cluster", "checkpoint", "guard", "tracking", "deepspeed")
_OURS_IN_TRAIN = ("global_batch", "exact", "threads")


def check_arguments(args: Any) -> Iterator[str]:
    """Raises for those that are refused, and yields a warning for each that has no effect."""
    for field in library_fields(args):
        value = getattr(args, field.name)
        if _ACTS.fullmatch(field.name) or not value or value == field.default or value in _AS_HERE:
            continue
        if field.name in REFUSED:
            raise refusal(field.name)
        yield f"{field.name} has no effect: {WARNED.get(field.name, 'elastic.Trainer does not know it')}"
    if args.train_sampling_strategy == "batch_rebalance":
        raise ConfigError(
            'train_sampling_strategy="batch_rebalance" makes the batches depend on the number of workers; '
            'use "group_by_length"'
        )
    if args.accelerator_config.split_batches:
        raise ConfigError(
            "accelerator_config.split_batches makes a micro-batch depend on the number of workers; divide "
            "per_device_train_batch_size by the number of devices instead"
        )
    if args.include_num_input_tokens_seen == "non_padding":
        yield "num_input_tokens_seen counts padding too"


def refusal(name: str) -> ConfigError:
    return ConfigError(f"{name} cannot be used with elastic.Trainer: {REFUSED[name]}")


def library_fields(args: Any) -> tuple[dataclasses.Field[Any], ...]:
    """Those that a script's subclass adds are its own to read."""
    return dataclasses.fields(next(one for one in type(args).__mro__ if _is_the_librarys(one)))


def is_accounted_for(name: str) -> bool:
    return bool(_ACTS.fullmatch(name)) or name in REFUSED or name in WARNED


def check_overrides(trainer: Any) -> None:
    owners = [one for one in type(trainer).__mro__ if not _is_the_librarys(one) and not _is_ours(one)]
    for owner in (trainer, *owners):
        for name in vars(owner):
            is_a_method = inspect.isfunction(getattr(transformers.Trainer, name, None))
            if is_a_method and not _MAY_OVERRIDE.fullmatch(name):
                raise ConfigError(
                    f"{type(trainer).__name__} overrides {name}, which is part of Trainer's own loop and "
                    f"would never be called; {_INSTEAD.get(name, 'use compute_loss or a callback')}"
                )
    for callback in own_callbacks(trainer):
        for hook in _INSIDE_A_STEP:
            if getattr(type(callback), hook, None) not in (None, getattr(transformers.TrainerCallback, hook)):
                raise ConfigError(
                    f"the callback {type(callback).__name__} has {hook}, but inside a step a worker has only "
                    "a share of the gradients; use on_step_begin or on_step_end. The logs have grad_norm"
                )


def own_callbacks(trainer: Any) -> list[Any]:
    return [one for one in trainer.callback_handler.callbacks if not _is_the_librarys(type(one))]


def check_model(model: torch.nn.Module) -> None:
    if getattr(model, "is_quantized", False):
        raise ConfigError("the model is quantised, and ZeRO shards only plain weights; load it in bf16")
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise ConfigError(
                "the model was sharded as it was loaded, because TrainingArguments has a ZeRO-3 config; "
                'give that config to the trainer instead, as elastic={"deepspeed": ...}'
            )
        if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ConfigError(
                f"the parameter {name} has no values; load the model without a device_map, and run lazy "
                "modules once before training"
            )
        if parameter.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            raise ConfigError(f"the parameter {name} is {parameter.dtype}; use fp32, bf16 or fp16")


def read_settings(given: Settings) -> dict[str, Any]:
    """The `elastic` argument, as sections of a config. A key may be dotted."""
    flat = plain_copy(given or {}, "elastic") if isinstance(given, Mapping | None) else read_mapping(given)
    settings: dict[str, Any] = {}
    for dotted, value in flat.items():
        for part in reversed(dotted.split(".")):
            value = {part: value}
        settings = merged(settings, value)
    for key in ("train", "cluster", "checkpoint", "guard", "tracking"):
        if not isinstance(settings.get(key, {}), dict):
            raise ConfigError(f"elastic: {key} must be a mapping of its keys, and is {settings[key]!r:.80}")
    train = settings.get("train")
    keys = [*(key for key in settings if key != "train"), *(f"train.{key}" for key in train or ())]
    allowed = [*_OURS, *(f"train.{key}" for key in _OURS_IN_TRAIN)]
    if wrong := [key for key in keys if key not in allowed]:
        raise ConfigError(
            f"elastic: {wrong[0]} cannot be set here; it takes {', '.join(allowed)}. The number of workers "
            "is cluster.max_workers, and what is trained is for TrainingArguments to say"
        )
    return settings


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = {key for key in over if isinstance(over[key], Mapping) and isinstance(under.get(key), Mapping)}
    return {**under, **over, **{key: merged(under[key], over[key]) for key in both}}


def location(args: Any, settings: Mapping[str, Any]) -> dict[str, str]:
    """The run's `storage` and `name`."""
    output = Path(args.output_dir)
    name = re.sub(r"[^\w.-]+", "-", output.resolve().name).lstrip("._-")[:128] or "run"
    if "storage" not in settings:  # The folder may have been renamed since the run began.
        name = next((path.parent.name for path in sorted((output / FOLDER).glob("*/run.json"))), name)
    return {"storage": str(settings.get("storage", output / FOLDER)), "name": str(settings.get("name", name))}


def _is_the_librarys(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith(f"{__package__}.")
