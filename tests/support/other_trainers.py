"""Other libraries training on a config's batches, and saving half way as their users do.

Each trainer runs on every rank, takes a `Lesson` and a folder, and returns what it went on to do.
"""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, PreTrainedConfig, get_linear_schedule_with_warmup

from elastic.config.load import load_config
from elastic.training.setup.job import prepare
from tests.support.runs import merged, tiny_config

SAVED_AT, STEPS, BATCH = 3, 6, 6
ADAM = {"lr": 1e-2, "eps": 1e-6, "weight_decay": 0.1}
# Many tensors share a shape, so a wrong match shows in no shape, and few sizes divide by 2 or 3.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 271,
    "hidden_size": 20,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}


def taking_over(folder, name="run", stage=0, model=None, **changes):
    """The config of a run that trains as the trainers here do."""
    same = {
        "data": {"seq_len": 16},
        "train": {"steps": STEPS, "global_batch": BATCH, "micro_batch": 2},
        "optimizer": ADAM,
        "schedule": {"type": "linear", "warmup": 2},
    }
    config = tiny_config(folder, name, stage, **merged(same, changes))
    return config | {"model": model or {"config": LLAMA, "tokenizer": "bytes"}}


@dataclass(frozen=True)
class Lesson:
    model_config: PreTrainedConfig
    batches: torch.Tensor
    """Steps, by samples, by tokens."""
    base: str | None = None
    """A pretrained model to put LoRA on."""

    @classmethod
    def of(cls, config):
        job = prepare(load_config(config))
        task = job.task()
        feed = job.feed(task)
        steps = [feed.plan.step(step) for step in range(1, STEPS + 1)]
        rows = [[feed.sample(ref)["input_ids"].tolist() for ref in refs] for refs in steps]
        return cls(task.model_config, torch.tensor(rows), job.config.model.name)

    def model(self):
        torch.manual_seed(0)
        if not self.base:
            return AutoModelForCausalLM.from_config(self.model_config)
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        return get_peft_model(AutoModelForCausalLM.from_pretrained(self.base), adapters)

    def own_rows(self, step):
        return self.batches[step - 1].chunk(_size())[dist.get_rank() if dist.is_initialized() else 0]


class Sequel(NamedTuple):
    losses: list[float]
    """Of the steps after the save."""
    weights: dict[str, list]
    """At the end."""


def _size():
    return dist.get_world_size() if dist.is_initialized() else 1


def _mean(loss):
    total = loss.detach().float().clone()
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item() / _size()


def _sequel(losses, model, whole=lambda one: one):
    weights = {name: whole(one).tolist() for name, one in model.named_parameters() if one.requires_grad}
    return Sequel(losses[SAVED_AT:], weights)


def decay_groups(model, named=False):
    parameters = [(name, one) for name, one in model.named_parameters() if one.requires_grad]
    halves = [
        [(name, one) for name, one in parameters if (one.dim() > 1) == is_matrix] for is_matrix in (1, 0)
    ]
    matrices, vectors = halves if named else [[one for _, one in half] for half in halves]
    return [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]


def _schedule(optimizer):
    return get_linear_schedule_with_warmup(optimizer, 2, STEPS)


def _loop(lesson, model, optimizer, save, clip=None):
    schedule, losses = _schedule(optimizer), []
    for step in range(1, STEPS + 1):
        rows = lesson.own_rows(step)
        loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        (clip or partial(torch.nn.utils.clip_grad_norm_, model.parameters()))(1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(_mean(loss))
        if step == SAVED_AT:
            save()
    return losses


def adamw(groups):
    return torch.optim.AdamW(groups, **ADAM)


def by_hand(lesson, folder, rule=adamw, prefix=""):
    model = lesson.model()
    optimizer = rule(decay_groups(model))

    def save():
        weights = OrderedDict((prefix + name, one) for name, one in model.state_dict().items())
        torch.save(
            {"model": weights, "optimizer": optimizer.state_dict(), "step": SAVED_AT}, folder / "last.pt"
        )

    return _sequel(_loop(lesson, model, optimizer, save), model)


def with_accelerate(lesson, folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), lesson.model()
    wrapped, optimizer = accelerator.prepare(model, torch.optim.AdamW(decay_groups(model), **ADAM))
    return _sequel(_loop(lesson, wrapped, optimizer, lambda: accelerator.save_state(folder)), model)


def save_by_name(folder, model, optimizer, flatten=False):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    weights, moments = get_state_dict(model, optimizer, options=options)
    dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=folder)


def save_by_number(folder, model, optimizer):
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id=folder)


def save_as_trainer_does(folder, model, optimizer, kind):
    """With Accelerate's own functions, since it will not set FSDP up without GPUs."""
    from accelerate import FullyShardedDataParallelPlugin, PartialState
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    PartialState(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind, sync_module_states=False)
    accelerator = SimpleNamespace(num_processes=_size(), process_index=dist.get_rank())
    save_fsdp_model(plugin, accelerator, model, folder)
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder)


def with_fsdp(lesson, folder, save=save_by_name, **options):
    from torch.distributed.fsdp import fully_shard

    model, mesh = lesson.model(), dist.init_device_mesh("cpu", (_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(decay_groups(model), **ADAM)

    losses = _loop(lesson, model, optimizer, partial(save, folder, model, optimizer, **options))
    return _sequel(losses, model, lambda one: one.full_tensor())


def with_first_fsdp(lesson, folder, sharded):
    """`FullyShardedDataParallel`, which flattens each layer into one parameter."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import FullOptimStateDictConfig, StateDictType
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    inner = lesson.model()
    layers = ModuleWrapPolicy({type(inner.model.layers[0])})
    model = FSDP(inner, auto_wrap_policy=layers, device_id=torch.device("cpu"), use_orig_params=True)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM | {"weight_decay": 0.0})
    kind = StateDictType.SHARDED_STATE_DICT if sharded else StateDictType.FULL_STATE_DICT

    # Offloaded from a CPU, both moments would be views of one buffer, and the first would be lost.
    options = None if sharded else FullOptimStateDictConfig(offload_to_cpu=False)

    def save():
        with FSDP.state_dict_type(model, kind, optim_state_dict_config=options):
            state = {"model": model.state_dict(), "optim": FSDP.optim_state_dict(model, optimizer)}
        if sharded:
            dcp.save(state, checkpoint_id=folder)
        elif dist.get_rank() == 0:
            torch.save(state, folder / "last.pt")

    losses = _loop(lesson, model, optimizer, save, model.clip_grad_norm_)
    with FSDP.summon_full_params(model):
        return _sequel(losses, model)


def _deepspeed_settings(stage, precision="fp32", **zero):
    from elastic.training.engine.adapter import join_process_group

    join_process_group()
    small = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    if stage == 3:
        small |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1000}
    return {
        "train_micro_batch_size_per_gpu": BATCH // _size(),
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, **small, **zero},
        **({"bf16": {"enabled": True}} if precision == "bf16" else {}),
        **({"fp16": {"enabled": True, "initial_scale_power": 7}} if precision == "fp16" else {}),
    }


def _gathered(parameter):
    from deepspeed.utils import safe_get_full_fp32_param

    is_its_own_master = parameter.dtype == torch.float32 and not hasattr(parameter, "ds_id")
    return parameter if is_its_own_master else safe_get_full_fp32_param(parameter)


def with_deepspeed(lesson, folder, stage, stop=STEPS, **settings):
    import deepspeed

    config, model = _deepspeed_settings(stage, **settings), lesson.model()
    optimizer = torch.optim.AdamW(decay_groups(model), **ADAM)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=_schedule, config=config)
    losses = []
    for step in range(1, stop + 1):
        rows = lesson.own_rows(step)
        loss = engine(input_ids=rows, labels=rows).loss
        engine.backward(loss)
        engine.step()
        losses.append(_mean(loss))
        if step == SAVED_AT:
            engine.save_checkpoint(folder)
    return _sequel(losses, model, _gathered)


def with_trainer(lesson, folder, stage=None):
    """It saves at the end too, so the folder holds two checkpoints."""
    from accelerate import DistributedType, PartialState
    from transformers import Trainer, TrainingArguments

    if stage is not None:
        # With DeepSpeed and no GPU, accelerate would take each rank for the only one.
        PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=STEPS,
        per_device_train_batch_size=BATCH // _size(),
        learning_rate=ADAM["lr"],
        adam_epsilon=ADAM["eps"],
        weight_decay=ADAM["weight_decay"],
        warmup_steps=2,
        save_steps=SAVED_AT,
        logging_steps=1,
        train_sampling_strategy="sequential",
        average_tokens_across_devices=False,
        deepspeed=None if stage is None else _deepspeed_settings(stage),
        use_cpu=stage is None,
        disable_tqdm=True,
        report_to=[],
        dataloader_pin_memory=False,
    )
    model, samples = (
        lesson.model(),
        [{"input_ids": row, "labels": row} for row in lesson.batches.flatten(0, 1)],
    )
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.model_accepts_loss_kwargs = False  # For GPT-2 it would count each row's first token as a label.
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return _sequel(losses, model, _gathered)
