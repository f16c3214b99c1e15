"""From `task.type` to a class."""

import importlib
import os
import sys

from elastic.config.validation import nearest
from elastic.errors import ConfigError
from elastic.tasks.base import Task

BUILT_IN = {
    "causal_lm": "elastic.tasks.causal_lm:CausalLM",
    "sft": "elastic.tasks.finetuning.sft:Sft",
    "mlm": "elastic.tasks.pretraining.mlm:MaskedLM",
    "bert": "elastic.tasks.pretraining.bert:Bert",
    "t5": "elastic.tasks.pretraining.t5:T5",
    "condenser": "elastic.tasks.pretraining.condenser:Condenser",
    "cocondenser": "elastic.tasks.pretraining.cocondenser:CoCondenser",
}


def task_class(name: str) -> type[Task]:
    module_name, _, class_name = BUILT_IN.get(name, name).partition(":")
    if not module_name or not class_name:
        near = nearest(name, list(BUILT_IN))
        hint = f"did you mean {near}?" if near else f"use {', '.join(BUILT_IN)} or package.module:Class"
        raise ConfigError(f"task.type: there is no task {name}; {hint}")
    # The `elastic` script, unlike `python`, does not look for modules in the working directory.
    if name not in BUILT_IN and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = getattr(importlib.import_module(module_name), class_name)
    except Exception as error:  # Importing runs the user's code.
        raise ConfigError(f"task.type: cannot import {name}: {type(error).__name__}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise ConfigError(f"task.type: {name} is not a subclass of elastic.tasks.base.Task")
    if missing := sorted(found.__abstractmethods__):
        raise ConfigError(f"task.type: {name} must define {', '.join(missing)}")
    return found
