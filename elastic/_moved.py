"""Import paths of earlier releases. Each still gives the module or function that it named."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "elastic.config.trainer_flags": "elastic.config.from_trainer.command",
    "elastic.config.deepspeed_schema": "elastic.config.deepspeed.schema",
    "elastic.training.amend": "elastic.operations.amend",
    "elastic.training.batches": "elastic.operations.batches",
    "elastic.training.export": "elastic.operations.export",
    "elastic.training.preflight": "elastic.operations.check.preflight",
    "elastic.training.rescore": "elastic.operations.rescore",
    "elastic.training.feed": "elastic.training.step.feed",
    "elastic.training.processes": "elastic.training.local.processes",
    "elastic.training.job": "elastic.training.setup.job",
    "elastic.training.model": "elastic.training.setup.model",
    "elastic.training.schedules": "elastic.training.optim.schedules",
    "elastic.tasks.bert": "elastic.tasks.pretraining.bert",
    "elastic.tasks.cocondenser": "elastic.tasks.pretraining.cocondenser",
    "elastic.tasks.condenser": "elastic.tasks.pretraining.condenser",
    "elastic.tasks.masking": "elastic.tasks.pretraining.masking",
    "elastic.tasks.sentences": "elastic.tasks.pretraining.sentences",
    "elastic.tasks.span_corruption": "elastic.tasks.pretraining.span_corruption",
    "elastic.tasks.t5": "elastic.tasks.pretraining.t5",
    "elastic.tasks.conversations": "elastic.tasks.finetuning.conversations",
    "elastic.tasks.sft": "elastic.tasks.finetuning.sft",
    "elastic.cluster.local": "elastic.cluster.embedded.cluster",
}


class _Forwarder:
    """An import hook, so that no old path needs a file of its own."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def forward(module: str, **homes: str) -> Callable[[str], object]:
    """The `__getattr__` of a module that some names have left, given the module that each is now in."""

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(homes[name]), name)

    return find


def install() -> None:
    sys.meta_path.append(_Forwarder())
