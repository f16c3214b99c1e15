"""What cannot keep the promise is refused before any worker starts, and nothing is ignored in silence."""

import itertools
import threading

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler
from transformers import TrainerCallback

import elastic
from elastic.api.trainer.arguments import is_accounted_for, library_fields
from elastic.api.trainer.job import prepare_script
from elastic.training.driver import driving
from tests.support import scripts
from tests.support.scripts import arguments


def trainer_in(folder, kind=elastic.Trainer, changes=(), **given):
    usual = {"model": scripts.Regressor(), "train_dataset": scripts.points(8)}
    return kind(args=arguments(folder, **dict(changes)), **usual | given)


def prepared(trainer):
    warnings = []
    return prepare_script(trainer, warnings.append), warnings


def test_every_argument_of_this_release_is_accounted_for(tmp_path):
    given = arguments(tmp_path, transformers.Seq2SeqTrainingArguments)
    assert [one.name for one in library_fields(given) if not is_accounted_for(one.name)] == []


def test_defaults_warn_of_nothing_and_an_idle_argument_is_named(tmp_path):
    assert prepared(trainer_in(tmp_path))[1] == []
    (warning,) = prepared(trainer_in(tmp_path, changes={"ignore_data_skip": True}))[1]
    assert warning.startswith("ignore_data_skip has no effect")


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(scripts.points(8))


class Cycling:
    def __init__(self):
        self.rows = itertools.cycle(scripts.points(8))

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return next(self.rows)


class Drifting(scripts.Growing):
    def set_epoch(self, epoch):
        self.epoch += epoch


class Shrinking(scripts.Growing):
    def set_epoch(self, epoch):
        self.rows = scripts.points(8 - epoch)


class OwnStep(elastic.Trainer):
    def training_step(self, *given):
        return super().training_step(*given)


class SeesGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *given, **named):
        pass


class Locked(TrainerCallback):
    def __init__(self):
        self.lock = threading.Lock()


def with_scheduler(make, optimizer=torch.optim.SGD):
    model = scripts.Regressor()
    made = optimizer([{"params": one.parameters()} for one in model.layers[::2]], lr=0.1)
    return {"model": model, "optimizers": (made, make(made))}


REFUSED = {
    "Stream, which has no length or no index": {"train_dataset": Stream(), "changes": {"max_steps": 2}},
    "train_dataset is empty": {"train_dataset": []},
    "too few rows": {"train_dataset": scripts.points(1), "changes": {"dataloader_drop_last": True}},
    "two different batches": {"train_dataset": Cycling()},
    "an earlier set_epoch": {"train_dataset": Drifting(8)},
    "set_epoch changes the length": {"train_dataset": Shrinking(8)},
    "gave a list": {"data_collator": list},
    "OwnStep overrides training_step.*compute_loss": {"kind": OwnStep},
    "SeesGradients has on_pre_optimizer_step": {"callbacks": [SeesGradients()]},
    r"callbacks\[1\].lock cannot be sent": {"callbacks": [Locked()]},
    "auto_find_batch_size cannot be used": {"changes": {"auto_find_batch_size": True}},
    "fsdp cannot be used.*stage": {"changes": {"fsdp": True}},
    "batch_rebalance": {"changes": {"train_sampling_strategy": "batch_rebalance"}},
    "follows the eval metrics": with_scheduler(lr_scheduler.ReduceLROnPlateau),
    "cycle_momentum=False": with_scheduler(lambda made: lr_scheduler.OneCycleLR(made, 0.1, 12)),
    "different shapes": with_scheduler(
        lambda made: lr_scheduler.LambdaLR(made, [lambda n: 1, lambda n: 0.9**n])
    ),
    "element": with_scheduler(lambda made: None, torch.optim.Adafactor),
    "not the model's": {"optimizers": with_scheduler(lambda made: None)["optimizers"]},
    "BatchNorm1d": {"model": nn.Sequential(nn.BatchNorm1d(3)), "changes": {"remove_unused_columns": False}},
    "is torch.float64": {"model": scripts.Regressor().double()},
    "workers cannot be set here.*cluster.max_workers": {"elastic": {"workers": 2}},
    "train.steps cannot be set here": {"elastic": {"train": {"steps": 2}}},
    "train must be a mapping": {"elastic": {"train": True}},
    "max_worker": {"elastic": {"cluster.max_worker": 2}},
    "multiple of 2": {"elastic": {"train.global_batch": 3}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_it_is_refused_with_the_cause_and_no_run_is_made(tmp_path, cause):
    with pytest.raises(elastic.InputError, match=cause):
        prepared(trainer_in(tmp_path, **REFUSED[cause]))
    assert list(tmp_path.rglob("*.json")) == []


def test_the_batch_is_sized_for_the_first_workers_and_then_stays(tmp_path):
    changes = {"gradient_accumulation_steps": 2}
    job, _ = prepared(trainer_in(tmp_path / "a b", changes=changes, elastic={"cluster.max_workers": 2}))
    assert (job.config.train.global_batch, job.steps) == (8, 3)
    with driving(job):
        pass
    (tmp_path / "a b").rename(tmp_path / "moved")
    for settings, workers in [({"cluster": {"max_workers": 4}}, 4), (None, 2)]:
        config = prepared(trainer_in(tmp_path / "moved", changes=changes, elastic=settings))[0].config
        assert (config.name, config.train.global_batch, config.cluster.max_workers) == ("a-b", 8, workers)


def test_another_dropout_or_lora_alpha_is_not_the_same_model(tmp_path):
    def script(attention_dropout=0.0, **lora):
        base = scripts.model("causal", attention_dropout=attention_dropout)
        adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
        return trainer_in(tmp_path, model=adapted, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}])

    with driving(prepared(script())[0]):
        pass
    prepared(script())
    for edit, cause in [
        ({"lora_alpha": 16}, "lora_scale"),
        ({"lora_dropout": 0.1}, "dropout"),
        ({"attention_dropout": 0.1}, "dropout"),
    ]:
        with pytest.raises(elastic.ConfigError, match=f"model.config.{cause}"):
            prepared(script(**edit))


def test_a_deepspeed_config_in_the_arguments_reaches_the_workers(tmp_path):
    auto = {
        "train_batch_size": "auto",
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
    }
    trainer = trainer_in(tmp_path, changes={"deepspeed": auto | {"zero_optimization": {"stage": 2}}})
    config = prepared(trainer)[0].config
    assert (config.zero_stage, config.optimizer.lr) == (2, 1e-2)
    assert trainer.evaluate(scripts.points(3))["eval_loss"] > 0
