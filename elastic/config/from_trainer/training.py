"""`TrainingArguments` and the launcher's flags: how a run trains.

Where an argument is absent, Trainer's default is written out, since ours often differs.
"""

import math
import re
from typing import Any

from elastic.config.files import parse_value, read_mapping
from elastic.config.from_trainer.draft import Draft, Toolkit, is_on
from elastic.errors import ConfigError

_RENAMED = {
    "gradient_checkpointing": "train.activation_checkpointing",
    "activation_checkpointing": "train.activation_checkpointing",
    "torch_compile": "train.compile",
    "full_determinism": "train.exact",
    "save_total_limit": "checkpoint.keep_last",
    "early_stopping_patience": "eval.patience",
    "early_stopping_steps": "eval.patience",
    "deepspeed_config_file": "deepspeed",
    "deepspeed": "deepspeed",
}
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}
_TRACKERS = ("wandb", "mlflow")
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused")


def convert_training(draft: Draft, workers: int | None) -> None:
    _identity(draft)
    draft.rename(_RENAMED)
    if draft.toolkit is Toolkit.LLAMA_FACTORY and not draft.first("disable_gradient_checkpointing"):
        draft.set("train.activation_checkpointing", True)
    _batch(draft, _devices(draft, workers))
    _precision(draft)
    _sharding(draft)
    _optimizer(draft)
    _schedule(draft)
    _cadence(draft, "eval.every", "eval", draft.take("evaluation_strategy", "no"))
    _cadence(draft, "checkpoint.every", "save", "steps")
    _tracking(draft)


def _identity(draft: Draft) -> None:
    output = str(draft.take("output_dir", "runs/my-run")).replace("\\", "/").rstrip("/")
    storage, _, folder = output.rpartition("/")
    draft.set("name", re.sub(r"[^\w.-]+", "-", folder).lstrip("._-") or "my-run")
    if resume := draft.first("resume_from_checkpoint"):
        # A run inside Trainer's folder would go when that is deleted.
        draft.set("name", f"{draft.get('name')}-continued")
        draft.checkpoint = output if str(resume).lower() in ("true", "yes") else str(resume)
    draft.set("storage", storage or ("/" if output.startswith("/") else "."))
    if draft.left.get("run_name") in (output, folder):
        del draft.left["run_name"]
    draft.set("seed", draft.take("seed", 42))


def _devices(draft: Draft, workers: int | None) -> int:
    per_node = draft.number("nproc_per_node", 0) or draft.number("num_gpus", 0)
    nodes = draft.number("nnodes", 0) or draft.number("num_nodes", 1)
    # DeepSpeed's launcher takes them as host:0,1@other:0,1.
    included = len(re.findall(r"[:,]\d+", str(draft.take("include", ""))))
    whole = draft.number("num_processes", 0) or draft.number("ray_num_workers", 0) or included
    launched = whole or per_node * nodes
    if not workers and not launched:
        draft.notes.append(
            "train.global_batch assumes that Trainer ran on one device; if not, give --workers."
        )
    return int(workers or launched or 1)


def _batch(draft: Draft, devices: int) -> None:
    steps, epochs = draft.number("max_steps", -1), draft.number("num_train_epochs", 3)
    draft.set(*(("train.steps", steps) if steps > 0 else ("train.epochs", epochs)))
    micro_batch = draft.number("per_device_train_batch_size", 8)
    draft.set("train.global_batch", micro_batch * draft.number("gradient_accumulation_steps", 1) * devices)
    draft.set("train.micro_batch", micro_batch)
    draft.set("cluster.max_workers", devices)
    if draft.first("use_cpu", "no_cuda"):
        draft.set("cluster.device", "cpu")


def _precision(draft: Draft) -> None:
    """The switches outrank the launcher's setting, and that outranks the type that weights are loaded in."""
    asked = [str(draft.take(key)) for key in ("dtype", "torch_dtype", "mixed_precision")]
    asked += [key.removeprefix("pure_") for key in ("fp16", "bf16", "pure_bf16") if draft.first(key)]
    for name in asked:
        if name in _PRECISIONS:
            draft.set("train.precision", _PRECISIONS[name])


def _sharding(draft: Draft) -> None:
    fsdp = [option.lower() for option in draft.names("fsdp")]
    stage = 0 if "no_shard" in fsdp else 2 if {"shard_grad_op", "hybrid_shard_zero2"} & {*fsdp} else 3
    zero = {"stage": draft.number("zero_stage", stage if fsdp else 0)}
    for part in ("optimizer", "param"):
        device = draft.first(f"offload_{part}_device")
        if device or ("offload" in fsdp and (part == "optimizer" or stage == 3)):
            zero[f"offload_{part}"] = {"device": device or "cpu"}
    if zero["stage"] and not draft.get("deepspeed"):
        draft.set("deepspeed.zero_optimization", zero)


def _optimizer(draft: Draft) -> None:
    kind = str(draft.take("optim", "adamw_torch"))
    if kind == "adafactor":
        draft.set("optimizer.type", kind)
        draft.notes.append("Adafactor here scales each update by the tensor's RMS, which Trainer turns off.")
    elif kind not in _ADAMW:
        draft.drop("optim", kind, "adamw was chosen; see optimizer.type")
    draft.set("optimizer.lr", draft.number("learning_rate", 2e-5 if draft.toolkit is Toolkit.TRL else 5e-5))
    draft.set("optimizer.betas", [draft.number("adam_beta1", 0.9), draft.number("adam_beta2", 0.999)])
    draft.set("optimizer.eps", draft.number("adam_epsilon", 1e-8))
    draft.set("optimizer.weight_decay", draft.number("weight_decay", 0.0))
    draft.set("optimizer.clip", draft.number("max_grad_norm", draft.number("gradient_clipping", 1.0)))


def _schedule(draft: Draft) -> None:
    kind = draft.take("lr_scheduler_type", "linear")
    options = draft.take("lr_scheduler_kwargs", {})
    options = parse_value(options, "lr_scheduler_kwargs") if isinstance(options, str) else options
    if not isinstance(options, dict):
        raise ConfigError(f"lr_scheduler_kwargs is {options!r}, but should be JSON with keys and values")
    options, ratio, peak = dict(options), draft.number("warmup_ratio", 0), draft.get("optimizer.lr")
    schedule: dict[str, Any] = {"type": "linear", "warmup": draft.number("warmup_steps", 0) or ratio}
    if _deepspeed_has_scheduler(draft):
        del schedule["type"]
        draft.notes.append("The scheduler in the DeepSpeed config sets the schedule, as it does in Trainer.")
    elif kind in ("linear", "cosine", "constant_with_warmup"):
        schedule["type"] = kind.removesuffix("_with_warmup")
    elif kind == "constant":
        schedule.update(type="constant", warmup=0)
    elif kind == "inverse_sqrt":
        schedule.update(type=kind, decay=0)
    elif kind == "polynomial" and options.get("power", 1) == 1:
        options.pop("power", None)
        schedule["final_lr"] = options.pop("lr_end", 1e-7)
    elif kind == "cosine_with_min_lr":
        floor = options.pop("min_lr", None) or draft.number("min_lr_rate", 0, options) * peak
        schedule.update(type="cosine", final_lr=floor)
    elif kind == "warmup_stable_decay":
        floor = draft.number("min_lr_ratio", 0, options) * peak
        schedule.update(type="wsd", decay=options.pop("num_decay_steps", 0.1), start_lr=floor, final_lr=floor)
        if options.pop("decay_type", "cosine") != "linear":
            draft.notes.append("The closing decay of wsd is linear here, where Trainer's is a curve.")
    else:
        draft.drop("lr_scheduler_type", kind, "linear was chosen; no schedule here has its shape")
    draft.set("schedule", schedule)
    draft.left["lr_scheduler_kwargs"] = options


def _deepspeed_has_scheduler(draft: Draft) -> bool:
    given = draft.get("deepspeed") or {}
    try:
        return bool((given if isinstance(given, dict) else read_mapping(str(given))).get("scheduler"))
    except ConfigError:
        draft.notes.append(f"{given} could not be read here. If it has a scheduler, remove schedule.type.")
        return False


def _cadence(draft: Draft, ours: str, theirs: str, default: str | bool) -> None:
    strategy = draft.take(f"{theirs}_strategy", default)
    usual = draft.number("logging_steps", 500, dict(draft.left)) if theirs == "eval" else 500
    steps = draft.number(f"{theirs}_steps", usual)
    if strategy == "epoch":
        draft.set(ours, "epoch")
    elif strategy != "steps":
        if theirs == "save":
            draft.notes.append("Checkpoints cannot be turned off: they are how a run survives.")
    elif steps >= 1:
        draft.set(ours, int(steps))
    elif total := draft.get("train.steps"):
        draft.set(ours, math.ceil(total * steps))
    else:
        draft.skip(f"{theirs}_steps", steps, f"give {ours} in steps; `elastic check` shows the length")


def _tracking(draft: Draft) -> None:
    names = draft.names("report_to")
    for name in _TRACKERS:
        if name in names:
            draft.set(f"tracking.{name}", True)
    if others := [name for name in names if is_on(name) and name not in (*_TRACKERS, "tensorboard", "all")]:
        draft.skip("report_to", others, "TensorBoard, Weights & Biases and MLflow are built in")
