"""What a recipe asks of the config before it builds a model."""

from collections.abc import Collection

from elastic.errors import ConfigError
from elastic.tasks.base import Task


def require_model(task: Task, model_types: Collection[str], min_seq_len: int) -> None:
    name, seq_len = task.config.task.type, task.config.data.seq_len
    found = getattr(task.model_config, "model_type", None)
    if found not in model_types:
        raise ConfigError(
            f"task {name} needs a model of type {' or '.join(model_types)}, but this one's is {found}; "
            "change model.config.model_type or model.name"
        )
    if seq_len < min_seq_len:
        raise ConfigError(f"data.seq_len is {seq_len}, but task {name} needs at least {min_seq_len}")
    positions = getattr(task.model_config, "max_position_embeddings", seq_len)
    if "roberta" in str(found):  # Its positions count on from the padding id.
        positions -= task.model_config.pad_token_id + 1
    if seq_len > positions:
        raise ConfigError(
            f"data.seq_len is {seq_len}, but the model has {positions} positions; shorten it, or raise "
            "model.config.max_position_embeddings"
        )
