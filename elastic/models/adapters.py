"""Starting from a LoRA adapter that `peft` saved: its settings, and its weights."""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from elastic.config.model import LoraConfig, ModelConfig
from elastic.config.validation import validate_section
from elastic.errors import ConfigError
from elastic.models.configs import pretrained_config
from elastic.models.lazy import LazyTensor
from elastic.models.lora import PEFT_NAMES, matches
from elastic.models.pretrained import stored_tensors
from elastic.models.repository import ADAPTER_CONFIG, Repository

_FIELD = "model.lora.adapter"
_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}
_PLAIN = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_CLS", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"),
    "bias": ("none",),
    # The other ways to start an adapter change the base's weights too.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_SAVED_WITHOUT = re.compile(r"\.(default|modules_to_save)(?=\.|$)")
_EMBEDDING = re.compile(r"(embed\w*|wte|head)(\.base_layer)?\.weight$")


def settle_lora(model: ModelConfig, began_with: Mapping[str, Any] | None) -> ModelConfig:
    """Fill in what the adapter and the base imply. A run that has begun keeps what they implied then."""
    if model.lora is None:
        return model
    if began_with is not None:
        before = validate_section(ModelConfig, began_with, "model")
        if before.lora is None or before.lora.adapter != model.lora.adapter:
            return model
        implied = before.model_dump() if model.lora.adapter else {"lora": before.lora.model_dump()}
        if not model.lora.adapter:
            implied["lora"] = {"train_embeddings": before.lora.train_embeddings}
    elif model.lora.adapter:
        implied = _implied_by_adapter(model, model.lora)
    else:
        implied = {"lora": {"train_embeddings": _has_new_tokens(model) or None}}
    given = model.model_dump(exclude_unset=True)
    # `null` asks for the default, which here is what is implied.
    settled: dict[str, Any] = given | {
        key: implied.get(key) for key in ("name", "revision", "tokenizer") if not given.get(key)
    }
    if size := implied.get("config", {}).get("vocab_size"):
        settled["config"] = {"vocab_size": size} | model.config
    settled["lora"] = implied["lora"] | given["lora"]
    if model.lora.train_embeddings is None:
        settled["lora"]["train_embeddings"] = implied["lora"].get("train_embeddings")
    return validate_section(ModelConfig, settled, "model")


def adapter_weights(model: nn.Module, adapter: str) -> dict[str, LazyTensor]:
    """By their names in the adapted model. Each stored tensor needs a place, and each adapter a value."""
    stored, state, found = _tensors(adapter), model.state_dict(), {}
    places = {name: _SAVED_WITHOUT.sub("", name) for name in state if ".original_module." not in name}
    if strays := sorted(stored.keys() - places.values()):
        raise ConfigError(f"{_FIELD}: {adapter} has {strays[0]}, and this model has no place for it")
    for name, key in places.items():
        if key not in stored and ".lora_" in name:
            raise ConfigError(f"{_FIELD}: {adapter} has no {key}; was it made for another base?")
        if key in stored and stored[key].shape != state[name].shape:
            raise ConfigError(
                f"{_FIELD}: {adapter} does not fit this base: {key} is {stored[key].shape} there, "
                f"not {tuple(state[name].shape)}"
            )
        if key in stored:
            found[name] = stored[key]
    return found


def _has_new_tokens(model: ModelConfig) -> bool:
    if not model.name:
        return False
    size = model.config.get("vocab_size")
    return bool(model.new_tokens) or (isinstance(size, int) and size > _base_vocabulary(model))


def _base_vocabulary(model: ModelConfig) -> int:
    return pretrained_config(model).get_text_config().vocab_size


def _implied_by_adapter(model: ModelConfig, given: LoraConfig) -> dict[str, Any]:
    assert given.adapter
    source = _repository(given.adapter)
    saved = _settings(source)
    lora = {ours: saved[theirs] for ours, theirs in PEFT_NAMES.items() if saved.get(theirs) is not None}
    if lora.get("modules_to_save"):
        lora.setdefault("ensure_weight_tying", False)
    else:
        lora.pop("ensure_weight_tying", None)
    _refuse_conflicts(given, validate_section(LoraConfig, lora, f"{_FIELD} ({ADAPTER_CONFIG})"))

    implied: dict[str, Any] = {"lora": lora}
    if not model.name:
        implied |= {"name": saved.get("base_model_name_or_path"), "revision": saved.get("revision")}
        if not isinstance(implied["name"], str) or not implied["name"]:
            raise ConfigError(f"{_FIELD}: {source.name} does not name its base; set model.name")
        model = model.model_copy(
            update={"name": implied["name"], "revision": model.revision or implied["revision"]}
        )
    if source.has("tokenizer_config.json"):
        implied["tokenizer"] = source.name

    base = _base_vocabulary(model)
    rows = {key: one.shape[0] for key, one in _tensors(source.name).items() if _EMBEDDING.search(key)}
    rows = {key: count for key, count in rows.items() if count >= base}
    if (size := max(rows.values(), default=base)) > base and not model.new_tokens:
        implied["config"] = {"vocab_size": size}
    # peft stores resized embeddings even if they did not train. To be in our exports, they must train.
    has_frozen_embeddings = any(
        not any(matches(key.removesuffix(".weight"), module) for module in lora.get("modules_to_save", ()))
        for key, count in rows.items()
        if count > base or ".base_layer." not in key
    )
    if has_frozen_embeddings and given.train_embeddings is False:
        raise ConfigError(
            f"model.lora.train_embeddings must be true, since {source.name} has its own embeddings"
        )
    lora["train_embeddings"] = has_frozen_embeddings or bool(model.new_tokens) or None
    return implied


def _refuse_conflicts(given: LoraConfig, saved: LoraConfig) -> None:
    for key in sorted(given.model_fields_set & PEFT_NAMES.keys() - {"dropout"}):
        ours, theirs = getattr(given, key), getattr(saved, key)
        if (
            (set(ours) != set(theirs))
            if isinstance(ours, list) and isinstance(theirs, list)
            else ours != theirs
        ):
            raise ConfigError(
                f"model.lora.{key} is {ours}, but {given.adapter} was made with {theirs}; leave the key out"
            )


def _repository(adapter: str) -> Repository:
    return Repository(adapter, field=_FIELD, main_file=ADAPTER_CONFIG)


def _settings(source: Repository) -> dict[str, Any]:
    try:
        saved = dict(json.loads(source.fetch(ADAPTER_CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{_FIELD}: cannot read {ADAPTER_CONFIG} of {source.name}: {error}") from error
    for key, value in saved.items():
        if value and key not in (*_HARMLESS, *PEFT_NAMES.values()) and value not in _PLAIN.get(key, ()):
            raise ConfigError(
                f"{_FIELD}: {source.name} has {key}: {value!r:.60}, which is not supported; merge it "
                "into its base with peft, and give the result as model.name"
            )
    # peft writes these from sets, in any order.
    return {key: sorted(value, key=str) if isinstance(value, list) else value for key, value in saved.items()}


def _tensors(adapter: str) -> dict[str, LazyTensor]:
    source = _repository(adapter)
    tensors = stored_tensors(source, next(filter(source.has, _FILES), _FILES[0]))
    return {
        _SAVED_WITHOUT.sub("", key): one for key, one in tensors.items() if ".original_module." not in key
    }
