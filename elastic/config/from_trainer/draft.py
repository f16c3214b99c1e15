"""A conversion under way: the arguments that are left, the config so far, and what to tell the user."""

import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import Any

from elastic.config.files import parse_value
from elastic.config.from_trainer.command import NOTES, SCRIPT
from elastic.config.limits import MAX_NUMBER

_OFF = ("no", "none", "false", "null")
_SECRET = re.compile(r"(^|(hub|auth|hf|access|api)_)token$|secret|password|api_key")
_FACTORY_KEYS = {"finetuning_type", "lora_target", "dataset_dir", "plot_loss", "template"}
_TRL_KEYS = {
    *("use_peft", "packing", "eos_token", "assistant_only_loss", "completion_only_loss"),
    *("dataset_text_field", "dataset_train_split", "datasets", "chat_template_path"),
}


class Toolkit(Enum):
    """Whose arguments these are. Each has defaults of its own: LLaMA-Factory's is LoRA, for one."""

    TRAINER = auto()
    TRL = auto()
    FASTCHAT = auto()
    LLAMA_FACTORY = auto()


def is_on(value: Any) -> bool:
    return bool(value) and not (isinstance(value, str) and value.lower() in _OFF)


def words_of(name: object) -> list[str]:
    return re.findall(r"[a-z0-9]+", str(name).lower())


class Draft:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.left: dict[str, Any] = {
            key: value.strip() if isinstance(value, str) else value
            for key, value in arguments.items()
            if value not in (None, "None")
        }
        self.script = PurePosixPath(str(self.take(SCRIPT, "")))
        self.config: dict[str, Any] = {}
        self.notes: list[str] = self.names(NOTES, separators="\n")
        self.unmapped: list[str] = []
        self.warnings: list[str] = []
        self.refused: list[str] = []
        self.checkpoint: str | None = None
        self.given = {key for key, value in self.left.items() if is_on(value)}
        self.toolkit = self._toolkit()

    def _toolkit(self) -> Toolkit:
        path = set(words_of(self.script))
        staged = isinstance(self.left.get("stage"), str) or "cutoff_len" in self.given
        if path & {"llamafactory", "lmf"} or self.given & {"finetuning_type", "infer_backend", "export_dir"}:
            return Toolkit.LLAMA_FACTORY
        if staged and self.given & {"dataset", *_FACTORY_KEYS}:
            return Toolkit.LLAMA_FACTORY
        if "trl" in path or self.script.stem == "sft":
            return Toolkit.TRL
        if "fastchat" in path or "data_path" in self.given:
            return Toolkit.FASTCHAT
        is_trl = self.given & _TRL_KEYS and not self.given & {"train_file", "block_size"}
        return Toolkit.TRL if is_trl else Toolkit.TRAINER

    def take(self, key: str, default: Any = None) -> Any:
        return self.left.pop(key, default)

    def first(self, *keys: str) -> Any:
        """The first of these that is switched on. All are taken."""
        return next(filter(is_on, [self.take(key) for key in keys]), None)

    def names(self, *keys: str, separators: str = ", ") -> list[str]:
        """A list, whether it was given as one, or as text with commas."""
        value = self.first(*keys) or []
        listed = value if isinstance(value, list) else [value]
        return [
            name.strip() for one in listed for name in re.split(f"[{separators}]", str(one)) if name.strip()
        ]

    def number(self, key: str, default: Any, among: dict[str, Any] | None = None) -> Any:
        value = (self.left if among is None else among).pop(key, default)
        number = parse_value(value, key) if isinstance(value, str) else value
        if type(number) in (int, float) and abs(number) <= MAX_NUMBER:
            return number
        if is_on(value):
            self.skip(key, value, "it is not a number that can be used")
        return default

    def skip(self, key: str, value: Any, advice: str | None = None) -> None:
        """The run is the same kind of run without it."""
        self.unmapped.append(_line(key, value, advice))

    def drop(self, key: str, value: Any, effect: str) -> None:
        """As `skip`, for an argument without which the run learns something else."""
        self.skip(key, value, effect)
        self.warnings.append(_line(key, value, f"not carried over, so {effect}"))

    def refuse(self, key: str, value: Any, why: str) -> None:
        self.refused.append(_line(key, value, why))

    def get(self, dotted: str) -> Any:
        value: Any = self.config
        for part in dotted.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def set(self, dotted: str, value: Any) -> None:
        *parents, last = dotted.split(".")
        holder = self.config
        for part in parents:
            if not isinstance(holder.get(part), dict):
                holder[part] = {}
            holder = holder[part]
        holder[last] = value

    def rename(self, names: Mapping[str, str]) -> None:
        """Carry over the arguments that differ only in their names."""
        for theirs, ours in names.items():
            if is_on(value := self.take(theirs)):
                self.set(ours, value)


def _line(key: str, value: Any, advice: str | None) -> str:
    shown = key if value is True or _SECRET.search(key) else f"{key} = {value!s:.200}"
    return " ".join((f"{shown}: {advice}" if advice else shown).split())
