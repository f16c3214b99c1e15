"""The retentive network: a transformer whose attention is replaced by a decaying linear recurrence."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from .configuration_retnet import RetNetConfig
from .retention import Decay, chunkwise, decay_rates, parallel, recurrent, rotate, rotation_angles

Form = Literal["parallel", "chunkwise", "recurrent"]
CACHE = "cache" if hasattr(BaseModelOutputWithPast, "cache") else "past_key_values"
"""What this release of `transformers` calls the state, in an output and in `generate`."""


@dataclass
class RetNetState:
    """All that the model remembers of earlier tokens. Its size does not depend on their number."""

    layers: list[Tensor]
    seen: int
    is_compileable: ClassVar[bool] = False

    def get_seq_length(self) -> int:
        return self.seen

    def reorder_cache(self, beams: Tensor) -> None:
        self.layers = [state[beams.to(state.device)] for state in self.layers]


class _Pass(NamedTuple):
    """What every layer of one forward pass shares."""

    form: Form
    decay: Decay
    angles: Tensor
    is_token: Tensor | None


def _norm(config: RetNetConfig) -> nn.Module:
    kind = nn.LayerNorm if config.architecture == "classic" else nn.RMSNorm
    return kind(config.hidden_size, eps=config.norm_eps)


class RetNetProjection(nn.Linear):
    """A bias-free matrix that knows its Xavier gain."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.gain = gain


class RetNetRetention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.q_proj = RetNetProjection(config.hidden_size, config.hidden_size, 2**-2.5)
        self.k_proj = RetNetProjection(config.hidden_size, config.hidden_size, 2**-2.5)
        self.v_proj = RetNetProjection(config.hidden_size, config.value_size, 2**-2.5)
        self.g_proj = RetNetProjection(config.hidden_size, config.value_size, 2**-2.5)
        self.o_proj = RetNetProjection(config.value_size, config.hidden_size, 0.5)

    def forward(self, hidden: Tensor, state: Tensor | None, shared: _Pass) -> tuple[Tensor, Tensor]:
        q, k, v = (self._heads(project(hidden)) for project in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(q, shared.angles), rotate(k * k.shape[-1] ** -0.5, shared.angles)
        if shared.is_token is not None:
            k = k * shared.is_token[:, None, :, None]

        if shared.form == "chunkwise":
            output, state = chunkwise(q, k, v, shared.decay, state, self.config.chunk_size)
        else:
            output, state = (parallel if shared.form == "parallel" else recurrent)(
                q, k, v, shared.decay, state
            )

        normalise = functional.layer_norm if self.config.architecture == "classic" else functional.rms_norm
        output = normalise(output, output.shape[-1:], eps=self.config.norm_eps)
        output = output.to(hidden.dtype).transpose(1, 2).flatten(2)
        return self.o_proj(functional.silu(self.g_proj(hidden)) * output), state

    def _heads(self, projected: Tensor) -> Tensor:
        # Nothing bounds the sums before the head norm, so they need more range than fp16 has.
        if projected.dtype == torch.float16:
            projected = projected.float()
        return projected.unflatten(-1, (self.config.num_attention_heads, -1)).transpose(1, 2)


class RetNetFeedForward(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        gated = config.architecture == "gated"
        self.up_proj = RetNetProjection(config.hidden_size, config.intermediate_size)
        self.gate_proj = RetNetProjection(config.hidden_size, config.intermediate_size) if gated else None
        self.down_proj = RetNetProjection(config.intermediate_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        if self.gate_proj is None:
            return self.down_proj(functional.gelu(self.up_proj(hidden)))
        return self.down_proj(self.up_proj(hidden) * functional.silu(self.gate_proj(hidden)))


class RetNetLayer(GradientCheckpointingLayer):
    def __init__(self, config: RetNetConfig) -> None:
        super().__init__()
        self.retention_norm = _norm(config)
        self.retention = RetNetRetention(config)
        self.ffn_norm = _norm(config)
        self.ffn = RetNetFeedForward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, hidden: Tensor, state: Tensor | None, shared: _Pass) -> tuple[Tensor, Tensor]:
        retained, new_state = self.retention(self.retention_norm(hidden), state, shared)
        hidden = hidden + self.dropout(retained)
        return hidden + self.dropout(self.ffn(self.ffn_norm(hidden))), new_state


class RetNetPreTrainedModel(PreTrainedModel):
    config: RetNetConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["RetNetLayer"]
    _is_stateful = True

    def _init_weights(self, module: nn.Module) -> None:
        gated = self.config.architecture == "gated"
        if gated and isinstance(module, RetNetProjection):
            initialization.xavier_uniform_(module.weight, gain=module.gain)
        elif gated and isinstance(module, nn.Embedding | nn.Linear):
            initialization.normal_(module.weight, std=self.config.hidden_size**-0.5)
        else:
            super()._init_weights(module)


class RetNetModel(RetNetPreTrainedModel):
    def __init__(self, config: RetNetConfig) -> None:
        super().__init__(config)
        gated = config.architecture == "gated"
        # No padding index: padding often shares its id with end-of-text, which must be learned.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_scale = config.hidden_size**0.5 if gated else 1.0
        self.embed_norm = _norm(config) if gated else nn.Identity()
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(RetNetLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = _norm(config)
        self.gradient_checkpointing = False
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: RetNetState | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        form: Form | None = None,
        past_key_values: RetNetState | None = None,
        **unused: Any,
    ) -> BaseModelOutputWithPast:
        """`form` defaults to recurrent for one token and chunkwise for more. `cache` is left as it was."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        if form not in (None, "parallel", "chunkwise", "recurrent"):
            raise ValueError(f"form is {form!r}; use parallel, chunkwise or recurrent")
        config, cache = self.config, cache or past_key_values
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = self.dropout(self.embed_norm(hidden * self.embed_scale))

        length, seen = hidden.shape[1], cache.seen if cache else 0
        key_width = config.hidden_size // config.num_attention_heads
        shared = _Pass(
            form or ("recurrent" if length == 1 else "chunkwise"),
            decay_rates(
                config.num_attention_heads, key_width, config.architecture == "classic", hidden.device
            ),
            rotation_angles(seen, length, key_width, hidden.device),
            None if attention_mask is None else attention_mask[:, -length:].bool(),
        )
        if use_cache is None:
            use_cache = config.use_cache and not self.training

        states, layer_inputs = [], []
        for index, layer in enumerate(self.layers):
            if output_hidden_states:
                layer_inputs.append(hidden)
            hidden, state = layer(hidden, cache.layers[index] if cache else None, shared)
            if use_cache:
                states.append(state)
        hidden = self.norm(hidden)
        return BaseModelOutputWithPast(
            last_hidden_state=hidden,
            hidden_states=(*layer_inputs, hidden) if output_hidden_states else None,
            **{CACHE: RetNetState(states, seen + length) if use_cache else None},
        )


class RetNetForCausalLM(RetNetPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: RetNetConfig) -> None:
        super().__init__(config)
        self.model = RetNetModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        """Tells `generate` to leave the cache to the model."""
        return False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: RetNetState | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: RetNetState | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache = cache or past_key_values
        outputs = self.model(input_ids, attention_mask, cache, inputs_embeds, use_cache, **kwargs)
        logits = self.lm_head(_positions_kept(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(
                logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs
            )
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=outputs.hidden_states, **{CACHE: outputs.get(CACHE)}
        )


def _positions_kept(hidden: Tensor, keep: int | Tensor) -> Tensor:
    """Each form of `logits_to_keep`. Older releases of `transformers` have no function for it."""
    if isinstance(keep, int):
        return hidden[:, -keep:]
    if keep.dim() == 1:
        return hidden[:, keep]
    return hidden[keep] if keep.dtype == torch.bool else hidden.take_along_dim(keep[..., None], dim=1)
