"""The tokenizer's files and the model's config, which a run resolves once and then carries with it."""

from collections.abc import Mapping
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from elastic.checkpoint.catalog import Catalog
from elastic.config.schema import RunConfig
from elastic.data.tokenizers import (
    load_tokenizer,
    tokenizer_files,
    tokenizer_fingerprint,
    tokenizer_from_files,
)
from elastic.errors import ConfigError, DamagedCheckpointError
from elastic.models.configs import model_config_files, model_config_from_files, pretrained_config
from elastic.runs.run import Run
from elastic.tasks.base import Task
from elastic.tasks.registry import task_class

TOKENIZER, MODEL = "tokenizer/", "model/"


def files_under(assets: Mapping[str, bytes], prefix: str) -> dict[str, bytes]:
    return {name.removeprefix(prefix): data for name, data in assets.items() if name.startswith(prefix)}


def from_assets(
    config: RunConfig, assets: Mapping[str, bytes]
) -> tuple[PreTrainedTokenizerBase, PreTrainedConfig | None]:
    task_class(config.task.type)  # Importing a user's task may register its model type.
    tokenizer = tokenizer_from_files(files_under(assets, TOKENIZER), config.model.trust_remote_code)
    return tokenizer, model_config_from_files(files_under(assets, MODEL), config.model)


def fresh_assets(config: RunConfig, recipe: type[Task]) -> dict[str, bytes]:
    try:
        tokenizer = load_tokenizer(config.model)
    except ConfigError:
        if config.model.name and not config.model.tokenizer:
            pretrained_config(config.model)  # If there is no such model, that is the cause to name.
        raise
    model_files = model_config_files(recipe.resolve_model_config(config, tokenizer), config.model)
    assets = {TOKENIZER + name: data for name, data in tokenizer_files(tokenizer).items()}
    return assets | {MODEL + name: data for name, data in model_files.items()}


def stored_assets(run: Run, config: RunConfig) -> dict[str, bytes] | None:
    """A resume takes these from a checkpoint, so that it needs no Hub and cannot drift with one."""
    for checkpoint in reversed(Catalog(run).survey().lineage):
        try:
            assets = checkpoint.assets()
        except DamagedCheckpointError:
            continue
        source = config.model.tokenizer or config.model.name
        if source and Path(source).expanduser().is_dir():
            before, _ = from_assets(config, assets)
            if tokenizer_fingerprint(load_tokenizer(config.model)) != tokenizer_fingerprint(before):
                raise ConfigError(
                    f"the tokenizer in {source} has changed since {run.location} began; put the original "
                    f"back (a copy is in {checkpoint.folder.location}), or choose another name"
                )
        return {name: data for name, data in assets.items() if name.startswith((TOKENIZER, MODEL))}
    return None
