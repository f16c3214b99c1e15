"""The parts of small `Trainer` scripts, and a way to run them without Ray."""

import multiprocessing
import random
from contextlib import suppress
from functools import partialmethod

import torch
import transformers
from torch import nn
from transformers import AutoConfig, TrainerCallback

import elastic
from elastic.api.trainer import front
from elastic.data.tokenizers import byte_tokenizer
from elastic.training.local import LocalHost, attempt_locally

_SIZES = {"vocab_size": 400, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_MODELS = {
    "causal": ("CausalLM", "llama", _SIZES | {"intermediate_size": 24}),
    "classifier": ("SequenceClassification", "bert", _SIZES | _NO_DROPOUT | {"intermediate_size": 24}),
    "masked": ("MaskedLM", "bert", _SIZES | {"intermediate_size": 24}),
    "seq2seq": (
        "Seq2SeqLM",
        "t5",
        _SIZES
        | {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 1, "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
}


def model(kind, **changes):
    head, family, sizes = _MODELS[kind]
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(
        AutoConfig.for_model(family, **sizes | changes)
    )


def tokenizer():
    made = byte_tokenizer()
    made.add_special_tokens(
        {"mask_token": made.mask_token or "<mask>", "pad_token": made.pad_token or "<pad>"}
    )
    return made


def texts(count, seed=0):
    """Rows of different lengths, with a label that can be learnt and a column that no model takes."""
    draw = random.Random(seed)
    rows = [[draw.randrange(10, 200) for _ in range(draw.randrange(4, 12))] for _ in range(count)]
    return [{"input_ids": ids, "label": int(ids[0] > 100), "note": "unused"} for ids in rows]


def unlabelled(count, seed=0):
    return [{"input_ids": row["input_ids"]} for row in texts(count, seed)]


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    usual = {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "logging_steps": 1, "use_cpu": True}
    return kind(str(folder), **usual | {"disable_tqdm": True, "save_strategy": "no"} | changes)


def accuracy(shown):
    return {"accuracy": (shown.predictions == shown.label_ids).mean(), "rows": len(shown.label_ids)}


def likeliest(logits, labels):
    return logits.argmax(-1)


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, labels=None):
        predicted = self.layers(x)[:, 0]
        return {"loss": nn.functional.mse_loss(predicted, labels), "predicted": predicted}


def points(count):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(1))
    return [{"x": row, "labels": row.sum()} for row in x]


class Noisy(torch.utils.data.Dataset):
    """It draws from the global generator and from one of its own."""

    def __init__(self, rows):
        self.rows, self.own = rows, random.Random()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {
            "input_ids": [
                *self.rows[index]["input_ids"],
                random.randrange(10, 99),
                self.own.randrange(10, 99),
            ]
        }


class Diary(TrainerCallback):
    def __init__(self):
        self.events = []

    def on_train_begin(self, args, state, control, **kwargs):
        self.events = [("train_begin", 0)]

    def note(self, args, state, control, event, **kwargs):
        self.events.append((event, state.global_step))

    on_epoch_begin = partialmethod(note, event="epoch_begin")
    on_step_begin = partialmethod(note, event="step_begin")
    on_step_end = partialmethod(note, event="step_end")
    on_log = partialmethod(note, event="log")
    on_evaluate = partialmethod(note, event="evaluate")
    on_save = partialmethod(note, event="save")
    on_epoch_end = partialmethod(note, event="epoch_end")
    on_train_end = partialmethod(note, event="train_end")


class Meter:
    def __init__(self):
        self.total = 0.0


class Watcher(TrainerCallback):
    """It keeps state of several kinds, and asks for things."""

    def __init__(self, trainer):
        self.trainer, self.meter, self.by_step = trainer, Meter(), {}

    def on_log(self, args, state, control, logs, **kwargs):
        self.meter.total += logs.get("loss", 0)
        self.by_step[state.global_step] = len(state.log_history)

    def on_step_end(self, args, state, control, **kwargs):
        control.should_evaluate = state.global_step == 2
        control.should_save = state.global_step == 3
        if state.global_step == 5:
            self.trainer.evaluate(unlabelled(5, seed=3), metric_key_prefix="extra")
            self.trainer.log({"mine": 7})
            print("said at step 5")


class Scribe(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.file = open(f"{args.output_dir}/losses.txt", "a")  # noqa: SIM115

    def on_log(self, args, state, control, logs, **kwargs):
        self.file.write(f"{state.global_step} " if "train_loss" not in logs else "")

    def on_train_end(self, args, state, control, **kwargs):
        self.file.write("end")
        self.file.close()


class Growing:
    """Its targets depend on the epoch."""

    def __init__(self, count):
        self.rows, self.epoch = points(count), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"labels": self.rows[index]["labels"] + self.epoch}


class Meddler(TrainerCallback):
    def __init__(self, what):
        self.what = what

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        if self.what == "param_groups":
            optimizer.param_groups[0]["lr"] = 1.0
        elif self.what == "requires_grad":
            model.layers[0].requires_grad_(False)
        else:
            control.should_epoch_stop = True


class MainProcessHost(LocalHost):
    """A seeded collator refuses to run in a child of `multiprocessing`, which a worker on Ray is not."""

    def reached(self, phase, step):
        multiprocessing.current_process().name = "MainProcess"
        super().reached(phase, step)


def without_ray(monkeypatch, *attempts):
    """`train` makes these attempts, each a number of workers and its faults, in local processes."""

    def follow(config, prepared):
        for workers, *faults in attempts or [(1,)]:
            with suppress(elastic.WorkerLostError):
                attempt_locally(prepared, workers, MainProcessHost(faults))
        return elastic.read_status(elastic.Run(config.run_location))

    monkeypatch.setattr(front, "follow", follow)


def logs(trainer):
    """Without what depends on the clock."""
    timed = ("runtime", "per_second", "preparation_time")
    return [
        {key: value for key, value in entry.items() if not key.endswith(timed)}
        for entry in trainer.state.log_history
    ]
