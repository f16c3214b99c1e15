"""Converting `TrainingArguments`, and the usual flags of the example scripts, into a run config.

Where an argument is absent, Trainer's default is written out, since ours often differs.
"""

import math
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from elastic.config.files import parse_value, read_mapping
from elastic.config.trainer_flags import SCRIPT
from elastic.errors import ConfigError

PLACEHOLDERS = {"model.name": "HUB-ID-OR-FOLDER", "data.train": "PATH-TO-TRAINING-FILES"}

_RENAMED = {
    "model_name_or_path": "model.name",
    "model_revision": "model.revision",
    "tokenizer_name": "model.tokenizer",
    "trust_remote_code": "model.trust_remote_code",
    "train_file": "data.train",
    "validation_file": "data.eval",
    "dataset_text_field": "data.text_field",
    "text_column_name": "data.text_field",
    "block_size": "data.seq_len",
    "max_seq_length": "data.seq_len",
    "max_length": "data.seq_len",
    "max_eval_samples": "eval.max_samples",
    "gradient_checkpointing": "train.activation_checkpointing",
    "activation_checkpointing": "train.activation_checkpointing",
    "torch_compile": "train.compile",
    "full_determinism": "train.exact",
    "save_total_limit": "checkpoint.keep_last",
    "early_stopping_patience": "eval.patience",
    "deepspeed": "deepspeed",
}
_TASKS = {"sft": "sft", "t5": "t5", "mlm": "bert"}
_NOT_NEEDED = re.compile(
    r"(logging|log|dataloader|ddp|hub|trackio|master|rdzv|main_process)_.*|do_(train|eval)|"
    r"(local|node|machine)_rank|standalone|disable_tqdm|resume_from_checkpoint|overwrite_(output_dir|cache)|"
    r"load_best_model_at_end|average_tokens_across_devices|remove_unused_columns|length_column_name|project|"
    r"per_device_eval_batch_size|eval_(accumulation_steps|do_concat_batches)|prediction_loss_only|"
    r"save_(safetensors|on_each_node)|skip_memory_metrics|include_num_input_tokens_seen|enable_jit_checkpoint|"
    r"preprocessing_num_workers|dataset_num_proc|low_cpu_mem_usage|[bf]+p?16_full_eval|(use_auth_)?token"
)
_ADVICE = {
    "dataset_name": "save the data set to files, or with save_to_disk, and give them as data.train",
    "fsdp": "set deepspeed.zero_optimization.stage to 3, which shards as fully",
    "push_to_hub": "upload the folder that `elastic export` writes",
    "auto_find_batch_size": "the batch is fixed for a run; `elastic check` estimates the memory",
    "save_only_model": "checkpoints always hold what resuming needs; `elastic export` writes the model alone",
    "data_seed": "`seed` decides the order of the data too",
    "metric_for_best_model": "the best checkpoint is the one with the lowest eval loss",
    "optim": "optimizer.type is adamw, adam, rms_adamw or adafactor; adamw was chosen",
    "lr_scheduler_type": "no schedule here has its shape; linear was chosen",
}


class Conversion:
    """Each argument ends up in `config`, in `not_needed` or in `unmapped`, unless it is switched off."""

    def __init__(self, arguments: Mapping[str, Any], workers: int | None = None) -> None:
        self.config: dict[str, Any] = {}
        self.notes: list[str] = []
        self.unmapped: list[str] = []
        self._left: dict[str, Any] = {
            key: value.strip() if isinstance(value, str) else value
            for key, value in arguments.items()
            if value is not None
        }
        for key, value in list(self._left.items()):
            if isinstance(value, str) and "$" in value and not _NOT_NEEDED.fullmatch(key):
                self._refuse(key, self._left.pop(key), "it uses a shell variable; fill it in")
        self._identity()
        self._model_and_data()
        self._batch(workers)
        self._optimizer()
        self._schedule()
        self._cadence("eval.every", "eval", self._take("evaluation_strategy", "no"))
        self._cadence("checkpoint.every", "save", "steps")
        self._tracking()
        for key, placeholder in PLACEHOLDERS.items():
            if self._get(key) is None and not (key == "model.name" and self._get("model.config")):
                self._set(key, placeholder)
                self.notes.append(f"Fill in {key}.")
        left = {key: value for key, value in self._left.items() if _is_on(value)}
        self.not_needed = [key for key in left if _NOT_NEEDED.fullmatch(key)]
        for key in left:
            if key not in self.not_needed:
                self._refuse(key, left[key])

    def _identity(self) -> None:
        output = str(self._take("output_dir", "runs/my-run")).replace("\\", "/").rstrip("/")
        storage, _, folder = output.rpartition("/")
        self._set("name", re.sub(r"[^\w.-]+", "-", folder).lstrip("._-") or "my-run")
        self._set("storage", storage or ("/" if output.startswith("/") else "."))
        if self._left.get("run_name") in (output, folder):
            del self._left["run_name"]
        self._set("seed", self._take("seed", 42))
        script = PurePosixPath(str(self._take(SCRIPT, ""))).stem
        task = next((ours for word, ours in _TASKS.items() if word in script.split("_")), "causal_lm")
        self._set("task.type", task)
        if task == "sft" and self._take("packing"):
            self._set("task.packing", True)
        if "clm" not in script:
            self.notes.append(
                f"Trainer's arguments do not say what is trained; check that task.type is {task}."
            )

    def _model_and_data(self) -> None:
        has_length = any(self._left.get(key) for key, ours in _RENAMED.items() if ours == "data.seq_len")
        for theirs, ours in _RENAMED.items():
            if _is_on(value := self._take(theirs)):
                self._set(ours, value)
        if not has_length:
            self.notes.append(
                "No sequence length was given; check that data.seq_len is what your script used."
            )
        if model_type := self._take("model_type"):
            self._set("model.config.model_type", model_type)
        for pair in filter(None, str(self._take("config_overrides", "")).split(",")):
            key, _, text = pair.partition("=")
            self._set(f"model.config.{key.strip()}", parse_value(text, "--config_overrides"))
        if percent := self._number("validation_split_percentage", 0):
            self._set("data.eval_fraction", percent / 100)
        if self._take("use_peft"):
            self._set("model.lora.r", self._take("lora_r", 16))
            self._set("model.lora.alpha", self._take("lora_alpha", 32))
            self._set("model.lora.dropout", self._take("lora_dropout", 0.05))
            if not self._left.get("lora_target_modules"):
                self.notes.append(
                    "With no targets, LoRA adapts every linear layer, where peft would choose a few; "
                    "see model.lora.target_modules."
                )
            for key in ("target_modules", "modules_to_save"):
                if modules := self._take(f"lora_{key}"):
                    listed = isinstance(modules, list) or modules == "all-linear"
                    self._set(f"model.lora.{key}", modules if listed else [modules])
        for key, neutral in [("train_sampling_strategy", "random"), ("metric_for_best_model", "loss")]:
            if str(self._left.get(key)).removeprefix("eval_") == neutral:
                del self._left[key]
        if isinstance(settings := self._left.get("accelerator_config"), dict):
            defaults = {"even_batches", "use_seedable_sampler"}
            self._left["accelerator_config"] = {k: v for k, v in settings.items() if v and k not in defaults}

    def _batch(self, workers: int | None) -> None:
        per_node = self._number("nproc_per_node", 0) or self._number("num_gpus", 0)
        nodes = self._number("nnodes", 0) or self._number("num_nodes", 1)
        launched = self._number("num_processes", 0) or per_node * nodes
        if not workers and not launched:
            self.notes.append(
                "train.global_batch assumes that Trainer ran on one device; if not, give --workers."
            )
        devices = int(workers or launched or 1)
        steps, epochs = self._number("max_steps", -1), self._number("num_train_epochs", 3)
        self._set(*(("train.steps", steps) if steps > 0 else ("train.epochs", epochs)))
        micro_batch = self._number("per_device_train_batch_size", 8)
        self._set(
            "train.global_batch", micro_batch * self._number("gradient_accumulation_steps", 1) * devices
        )
        self._set("train.micro_batch", micro_batch)
        for precision in ("fp16", "bf16"):
            if self._take(precision):
                self._set("train.precision", precision)
        self._set("cluster.max_workers", devices)
        if any([self._take("use_cpu"), self._take("no_cuda")]):
            self._set("cluster.device", "cpu")

    def _optimizer(self) -> None:
        kind = str(self._take("optim", "adamw_torch"))
        if kind == "adafactor":
            self._set("optimizer.type", kind)
            self.notes.append(
                "Adafactor here scales each update by the tensor's RMS, which Trainer turns off."
            )
        elif kind not in ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused"):
            self._refuse("optim", kind)
        self._set("optimizer.lr", self._number("learning_rate", 5e-5))
        self._set("optimizer.betas", [self._number("adam_beta1", 0.9), self._number("adam_beta2", 0.999)])
        self._set("optimizer.eps", self._number("adam_epsilon", 1e-8))
        self._set("optimizer.weight_decay", self._number("weight_decay", 0.0))
        self._set("optimizer.clip", self._number("max_grad_norm", 1.0))

    def _schedule(self) -> None:
        kind = self._take("lr_scheduler_type", "linear")
        options = self._take("lr_scheduler_kwargs", {})
        options = parse_value(options, "lr_scheduler_kwargs") if isinstance(options, str) else options
        if not isinstance(options, dict):
            raise ConfigError(f"lr_scheduler_kwargs is {options!r}, but should be JSON with keys and values")
        options, ratio = dict(options), self._number("warmup_ratio", 0)
        warmup = self._number("warmup_steps", 0) or ratio
        schedule: dict[str, Any] = {"type": "linear", "warmup": warmup}
        if self._deepspeed_has_scheduler():
            del schedule["type"]
            self.notes.append(
                "The scheduler in the DeepSpeed config sets the schedule, as it does in Trainer."
            )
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
            floor = options.pop("min_lr", None) or self._number("min_lr_rate", 0, options) * self._get(
                "optimizer.lr"
            )
            schedule.update(type="cosine", final_lr=floor)
        elif kind == "warmup_stable_decay":
            floor = self._number("min_lr_ratio", 0, options) * self._get("optimizer.lr")
            schedule.update(
                type="wsd", decay=options.pop("num_decay_steps", 0.1), start_lr=floor, final_lr=floor
            )
            if options.pop("decay_type", "cosine") != "linear":
                self.notes.append("The closing decay of wsd is linear here, where Trainer's is a curve.")
        else:
            self._refuse("lr_scheduler_type", kind)
        self._set("schedule", schedule)
        self._left["lr_scheduler_kwargs"] = options

    def _deepspeed_has_scheduler(self) -> bool:
        given = self._get("deepspeed") or {}
        try:
            return "scheduler" in (given if isinstance(given, dict) else read_mapping(str(given)))
        except ConfigError:
            self.notes.append(f"{given} could not be read here. If it has a scheduler, remove schedule.type.")
            return False

    def _cadence(self, ours: str, theirs: str, default: str | bool) -> None:
        strategy = self._take(f"{theirs}_strategy", default)
        usual = self._number("logging_steps", 500, dict(self._left)) if theirs == "eval" else 500
        steps = self._number(f"{theirs}_steps", usual)
        if strategy == "epoch":
            self._set(ours, "epoch")
        elif strategy != "steps":
            if theirs == "save":
                self.notes.append("Checkpoints cannot be turned off: they are how a run survives.")
        elif steps >= 1:
            self._set(ours, int(steps))
        elif total := self._get("train.steps"):
            self._set(ours, math.ceil(total * steps))
        else:
            self._refuse(f"{theirs}_steps", steps, f"give {ours} in steps; `elastic check` shows the length")

    def _tracking(self) -> None:
        given = self._take("report_to", [])
        names = [str(name) for name in (given if isinstance(given, list) else [given])]
        if "wandb" in names:
            self._set("tracking.wandb", True)
        if others := [name for name in names if name not in ("wandb", "tensorboard", "none", "all")]:
            self._refuse("report_to", others, "TensorBoard and Weights & Biases are built in")

    def _take(self, key: str, default: Any = None) -> Any:
        return self._left.pop(key, default)

    def _number(self, key: str, default: float, among: dict[str, Any] | None = None) -> Any:
        value = (self._left if among is None else among).pop(key, default)
        number = parse_value(value, key) if isinstance(value, str) else value
        if type(number) in (int, float) and math.isfinite(number):
            return number
        self._refuse(key, value, "it is not a number")
        return default

    def _refuse(self, key: str, value: Any, advice: str | None = None) -> None:
        advice = advice or _ADVICE.get(key)
        shown = (
            key if value is True or re.search("token$|secret|password|api_key", key) else f"{key} = {value}"
        )
        self.unmapped.append(" ".join((f"{shown}: {advice}" if advice else shown).split()))

    def _get(self, dotted: str) -> Any:
        value: Any = self.config
        for part in dotted.split("."):
            value = (value or {}).get(part)
        return value

    def _set(self, dotted: str, value: Any) -> None:
        *parents, last = dotted.split(".")
        holder = self.config
        for part in parents:
            holder = holder.setdefault(part, {})
        holder[last] = value


def _is_on(value: Any) -> bool:
    return bool(value) and value not in ("no", "none")
