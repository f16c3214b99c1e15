"""The `task` and `model` sections."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from elastic.config.section import Section

Rank = Annotated[int, Field(gt=0, le=1 << 16)]
Token = Annotated[str, Field(min_length=1)]

SCRIPT = "trainer"
"""The `task.type` of a run that `elastic.Trainer` makes, whose model and data exist only in its script."""


class TaskConfig(Section):
    """What the model learns. Keys beside `type` are that task's options."""

    model_config = ConfigDict(extra="allow")

    type: str = "causal_lm"
    """`causal_lm`, `sft`, `dpo`, `classify`, `seq2seq`, `mlm`, `bert`, `t5`, `condenser`, `cocondenser`,
    or your `package.module:Class`."""

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class LoraConfig(Section):
    """Train low-rank adapters and freeze the rest."""

    r: Rank = 8
    """The adapters' rank."""
    alpha: PositiveFloat = 16
    """Adapters are scaled by `alpha / r`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    adapter: str | None = None
    """A saved adapter to start from: a folder or a Hub id. It gives the other keys, and the base."""
    use_rslora: bool = False
    """Scale by `alpha / sqrt(r)` instead."""
    target_modules: list[str] | str | None = "all-linear"
    """The modules to adapt, as `peft` names them. `null` is `peft`'s own choice for the model's type."""
    target_parameters: list[str] = Field(default_factory=list)
    """Parameters to adapt that are no linear module, such as fused experts."""
    exclude_modules: list[str] | str = Field(default_factory=list)
    """Modules not to adapt."""
    layers_to_transform: list[NonNegativeInt] | NonNegativeInt | None = None
    """Adapt only these layers."""
    layers_pattern: list[str] | str | None = None
    """The name of the list of layers, if `peft` cannot tell."""
    rank_pattern: dict[str, Rank] = Field(default_factory=dict)
    """Another `r` for the modules that match each pattern."""
    alpha_pattern: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Another `alpha` for the modules that match each pattern."""
    modules_to_save: list[str] = Field(default_factory=list)
    """Modules to train in full beside the adapters."""
    train_embeddings: bool | None = None
    """Train the embeddings and the head in full. By default they train if a pretrained model gains tokens."""
    ensure_weight_tying: bool | None = None
    """Whether tied embeddings that train stay tied to the head. By default they do."""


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
    add_tokens: list[Token] = Field(default_factory=list)
    """Texts to make single tokens. The embeddings grow to hold them."""
    add_special_tokens: list[Token] = Field(default_factory=list)
    """The same, for markers such as a chat template's."""
    token_roles: dict[Literal["bos", "eos", "pad", "unk", "mask", "cls", "sep"], Token] = Field(
        default_factory=dict
    )
    """The token to use in each role, such as `{eos: "<|im_end|>"}`."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model or tokenizer."""
    freeze: list[str] = Field(default_factory=list)
    """Parameters that do not train: names, module names or globs, such as `transformer.h.0`."""
    lora: LoraConfig | None = None
    """LoRA through `peft`."""

    @property
    def new_tokens(self) -> list[str]:
        return [*self.add_tokens, *self.add_special_tokens]

    @model_validator(mode="after")
    def _names_a_model(self) -> "ModelConfig":
        if not (self.name or self.config or (self.lora and self.lora.adapter)):
            raise ValueError("give model.name (a Hub id or folder) or model.config (random weights)")
        return self
