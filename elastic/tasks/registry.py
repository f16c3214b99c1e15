"""From `task.type` to a class."""

import importlib
import os
import sys

from elastic.config.model import SCRIPT
from elastic.config.validation import nearest
from elastic.errors import ConfigError
from elastic.tasks.base import Task

BUILT_IN = {
    "causal_lm": "elastic.tasks.causal_lm:CausalLM",
    "sft": "elastic.tasks.finetuning.sft:Sft",
    "dpo": "elastic.tasks.finetuning.dpo:Dpo",
    "classify": "elastic.tasks.finetuning.classify:Classify",
    "seq2seq": "elastic.tasks.finetuning.seq2seq:Seq2Seq",
    "mlm": "elastic.tasks.pretraining.mlm:MaskedLM",
    "bert": "elastic.tasks.pretraining.bert:Bert",
    "t5": "elastic.tasks.pretraining.t5:T5",
    "condenser": "elastic.tasks.pretraining.condenser:Condenser",
    "cocondenser": "elastic.tasks.pretraining.cocondenser:CoCondenser",
}


def task_class(name: str) -> type[Task]:
    if name == SCRIPT:
        raise ConfigError(
            "this run belongs to a script that uses elastic.Trainer, and only that has its model and data. "
            "Run it again to go on; in it, trainer.load_checkpoint and trainer.save_model export a checkpoint"
        )
    path = BUILT_IN.get(name, name)
    if not all(path.partition(":")):
        near = nearest(name, list(BUILT_IN))
        hint = f"did you mean {near}?" if near else f"use {', '.join(BUILT_IN)} or package.module:Class"
        raise ConfigError(f"task.type: there is no task {name}; {hint}")
    found = imported(path, "task.type")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ConfigError(f"task.type: {name} is not a subclass of elastic.tasks.base.Task")
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"task.type: {name} must define {', '.join(missing)}")
    return found


def imported(path: str, key: str) -> object:
    """What `package.module:Name` names. `key` is where the config has it."""
    module, _, name = path.partition(":")
    # The `elastic` script, unlike `python`, does not look for modules in the working directory.
    if not module.startswith("elastic.") and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), name)
    except Exception as error:  # Importing runs the user's code.
        raise ConfigError(f"{key}: cannot import {path}: {type(error).__name__}: {error}") from error
