"""The `task` and `model` sections."""

from typing import Any

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from elastic.config.section import Section


class TaskConfig(Section):
    """What the model learns. Keys beside `type` are that task's options."""

    model_config = ConfigDict(extra="allow")

    type: str = "causal_lm"
    """`causal_lm`, `sft`, `bert`, `t5`, `condenser`, `cocondenser`, or your own `package.module:Class`."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class LoraConfig(Section):
    """Train low-rank adapters and freeze the rest."""

    r: PositiveInt = 8
    """The adapters' rank."""
    alpha: PositiveFloat = 16
    """Adapters are scaled by `alpha / r`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    target_modules: list[str] | str = "all-linear"
    """The modules to adapt, as `peft` names them."""
    modules_to_save: list[str] = Field(default_factory=list)
    """Modules to train in full beside the adapters."""


class ModelConfig(Section):
    """The model: pretrained by `name`, or with random weights from `config`."""

    name: str | None = None
    """A Hub id or a folder."""
    revision: str | None = None
    """The Hub branch, tag or commit of `name`."""
    config: dict[str, Any] = Field(default_factory=dict)
    """A `transformers` config with its `model_type`. With `name`, overrides of that model's config."""
    tokenizer: str | None = None
    """`bytes` (built in), a Hub id or a folder. The default is the model's own, or `bytes` with no `name`."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model or tokenizer."""
    freeze: list[str] = Field(default_factory=list)
    """Parameters that do not train: names, module names or globs, such as `transformer.h.0`."""
    lora: LoraConfig | None = None
    """LoRA through `peft`."""

    @model_validator(mode="after")
    def _names_a_model(self) -> "ModelConfig":
        if not self.name and not self.config:
            raise ValueError("give model.name (a Hub id or folder) or model.config (random weights)")
        return self
