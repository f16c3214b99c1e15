"""What a recipe asks of the config before it builds a model."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from elastic.errors import ConfigError
from elastic.models.weights import empty_parameters
from elastic.tasks.base import Task

_COUNT_ON_FROM_PADDING = (
    "roberta",
    "xlm-roberta",
    "xlm-roberta-xl",
    "roberta-prelayernorm",
    "camembert",
    "mpnet",
)
"""Their first position is the one after the padding token's id."""


def require_model(task: Task, model_types: Collection[str], min_seq_len: int) -> None:
    name, seq_len = task.config.task.type, task.config.data.seq_len
    found = getattr(task.model_config, "model_type", None)
    if found not in model_types:
        raise ConfigError(
            f"task {name} needs a model of type {' or '.join(model_types)}, but this one's is {found}; "
            f"{_advice(task.model_config)}"
        )
    if seq_len < min_seq_len:
        raise ConfigError(f"data.seq_len is {seq_len}, but task {name} needs at least {min_seq_len}")


def position_limit(model_config: PreTrainedConfig | None) -> int | None:
    """None where there is no table to run out of, as with rotary and relative positions."""
    text = model_config.get_text_config() if model_config else None
    positions = getattr(text, "max_position_embeddings", None) or 0
    if text is None or positions <= 0 or getattr(text, "rope_parameters", None):
        return None
    return (
        positions - (text.pad_token_id or 0) - 1 if text.model_type in _COUNT_ON_FROM_PADDING else positions
    )


def check_positions(task: Task) -> None:
    seq_len, positions = task.config.data.seq_len, position_limit(task.model_config)
    if positions is not None and seq_len > positions:
        raise ConfigError(
            f"data.seq_len is {seq_len}, but the model has {positions} positions; shorten it, or raise "
            "model.config.max_position_embeddings"
        )


def empty_model(task: Task, auto_class: Any, kind: str) -> Any:
    """The model that one of `transformers`' auto classes builds, with empty parameters."""
    config = task.model_config
    if config is None:
        raise ConfigError(f"model.config needs the model_type of {kind}")
    try:
        with empty_parameters():
            return auto_class.from_config(
                config, dtype=torch.float32, trust_remote_code=task.config.model.trust_remote_code
            )
    except ValueError as error:
        if "Unrecognized configuration class" not in str(error):
            raise
        raise ConfigError(
            f"task {task.config.task.type} needs {kind}, and {config.model_type} is not one; "
            f"{_advice(config)}"
        ) from error


def _advice(config: PreTrainedConfig | None) -> str:
    """Names the task that would train this model."""
    tasks = {
        "t5": getattr(config, "model_type", None) == "t5",
        "seq2seq": getattr(config, "is_encoder_decoder", False),
        "mlm": type(config) in MODEL_FOR_MASKED_LM_MAPPING,
        "causal_lm": type(config) in MODEL_FOR_CAUSAL_LM_MAPPING,
    }
    fitting = next((f"set task.type: {name}, or " for name, fits in tasks.items() if fits), "")
    return f"{fitting}change model.config.model_type or model.name"
