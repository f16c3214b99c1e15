"""RetNet's configuration."""

from typing import Any, ClassVar

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig


@strict
class RetNetConfig(PreTrainedConfig):
    """`architecture` picks one of the two published forms of the network.

    - `gated`: RMSNorm, scaled embeddings, a gated swish FFN, rotary positions, decays of 1 - 2^(-5-h), Xavier
      initialisation and an untied head.
    - `classic`: LayerNorm, a two-matrix GELU FFN, xPos positions, log-spaced decays, normal initialisation
      and a tied head.
    """

    model_type = "retnet"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]

    architecture: str = "gated"
    vocab_size: int = 50257
    hidden_size: int = 1280
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    value_size: int | None = None
    intermediate_size: int | None = None
    chunk_size: int = 512
    dropout: float | int = 0.0
    norm_eps: float = 1e-6
    initializer_range: float = 0.02
    tie_word_embeddings: bool | None = None
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.value_size is None:
            self.value_size = 2 * self.hidden_size
        if self.intermediate_size is None:
            self.intermediate_size = 2 * self.hidden_size
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = self.architecture == "classic"
        super().__post_init__(**kwargs)

    def validate_architecture(self) -> None:
        heads = self.num_attention_heads
        if self.architecture not in ("gated", "classic"):
            raise ValueError(f"architecture is {self.architecture!r}; use gated or classic")
        if min(heads, self.chunk_size) < 1:
            raise ValueError("num_attention_heads and chunk_size must be positive")
        if self.hidden_size % (2 * heads):
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of twice num_attention_heads "
                f"({heads}), since each head's keys rotate in pairs"
            )
        if (self.value_size or 0) % heads:
            raise ValueError(
                f"value_size ({self.value_size}) must be a multiple of num_attention_heads ({heads})"
            )
