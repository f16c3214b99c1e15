"""What a competent user would write without this project. Each function is one rank of a process group."""

import time
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from elastic.training.engine.adapter import join_process_group
from elastic.training.setup.device import peak_memory


def _set_up(config: dict[str, Any]) -> None:
    torch.set_num_threads(config["train"]["threads"])
    join_process_group()  # Spares the peers, too, the build of an op that training does not use.


def _peak_megabytes() -> float:
    return peak_memory(torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")) / 2**20


def _in_bf16(config: dict[str, Any]) -> bool:
    return config["train"].get("precision") == "bf16"


def deepspeed_config(config: dict[str, Any], **zero: Any) -> dict[str, Any]:
    train = config["train"]
    return {
        "train_batch_size": train["global_batch"],
        "train_micro_batch_size_per_gpu": train["micro_batch"],
        "gradient_accumulation_steps": train["global_batch"] // train["micro_batch"] // dist.get_world_size(),
        "gradient_clipping": 1.0,
        "bf16": {"enabled": _in_bf16(config)},
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": 50_000_000,
            "allgather_bucket_size": 50_000_000,
            **zero,
        },
    }


def _model(config: dict[str, Any]) -> Any:
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**config["model"]["config"], use_cache=False)
    )


def _engine(config: dict[str, Any], settings: dict[str, Any]) -> Any:
    _set_up(config)
    model = _model(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def _tokens(config: dict[str, Any], samples: int) -> torch.Tensor:
    return torch.randint(config["model"]["config"]["vocab_size"], (samples, config["data"]["seq_len"]))


def _step(engine: Any, config: dict[str, Any]) -> None:
    for _ in range(engine.gradient_accumulation_steps()):
        tokens = _tokens(config, config["train"]["micro_batch"]).to(engine.device)
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()


def training_mark(config: dict[str, Any]) -> Path:
    """A file that exists once the first step has ended."""
    return Path(config["storage"]).with_name(f"{config['name']}.training")


def _note_step(config: dict[str, Any], ends: list[float]) -> None:
    ends.append(time.time())
    if len(ends) == 1:
        training_mark(config).touch()


def bare_loop(config: dict[str, Any], **zero: Any) -> tuple[list[float], float]:
    """When each step ended, and peak memory: DeepSpeed with no Ray, log or save."""
    engine, ends = _engine(config, deepspeed_config(config, **zero)), []
    for _ in range(config["train"]["steps"]):
        _step(engine, config)
        _note_step(config, ends)
    return ends, _peak_megabytes()


def trainer_loop(config: dict[str, Any]) -> tuple[list[float], float]:
    """The same, for Hugging Face's Trainer with that DeepSpeed config."""
    from accelerate import DistributedType, PartialState
    from transformers import Trainer, TrainerCallback, TrainingArguments

    if dist.get_backend() == "gloo":
        # With DeepSpeed and no GPU, accelerate would take each rank for the only one.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    _set_up(config)
    train, ends = config["train"], []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            _note_step(config, ends)

    arguments = TrainingArguments(
        output_dir=str(Path(config["storage"]) / "trainer"),
        max_steps=train["steps"],
        per_device_train_batch_size=train["micro_batch"],
        gradient_accumulation_steps=train["global_batch"] // train["micro_batch"] // dist.get_world_size(),
        optim="adamw_torch_fused",
        bf16=_in_bf16(config),
        use_cpu=_in_bf16(config) and not torch.cuda.is_available(),  # It refuses bf16 on a CPU otherwise.
        deepspeed=deepspeed_config(config),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    samples = [
        {"input_ids": row, "labels": row} for row in _tokens(config, train["steps"] * train["global_batch"])
    ]
    trainer = Trainer(_model(config), arguments, train_dataset=samples, callbacks=[Clock()])
    trainer.train()
    if not isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine):
        raise RuntimeError("Trainer did not run under DeepSpeed, so the comparison would not be fair")
    return ends, _peak_megabytes()


def stock_saves(config: dict[str, Any], folder: Path, saves: int) -> list[float]:
    """Seconds that each `save_checkpoint` blocks."""
    engine, blocked = _engine(config, deepspeed_config(config)), []
    for number in range(saves):
        _step(engine, config)
        began = time.time()
        engine.save_checkpoint(folder, tag=f"save-{number}")
        blocked.append(time.time() - began)
    return blocked


def stock_load(config: dict[str, Any], folder: Path, tag: str) -> float:
    """Seconds to load a checkpoint that `ds_to_universal` has converted."""
    engine = _engine(config, deepspeed_config(config) | {"checkpoint": {"load_universal": True}})
    began = time.time()
    loaded, _ = engine.load_checkpoint(str(folder), tag=tag)
    if loaded is None:
        raise RuntimeError("DeepSpeed loaded nothing")
    return time.time() - began
