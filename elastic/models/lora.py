"""LoRA through `peft`, on a model whose parameters are still empty.

`peft` renames every parameter. Starting values are found under the plain names, on a second empty model, so
the base is the same with adapters as without.
"""

import copy
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from elastic.config.model import LoraConfig, ModelConfig
from elastic.errors import CheckpointError, ConfigError
from elastic.models.lazy import LazyTensor, Traced
from elastic.models.pretrained import LazyWeights, rearranged, unread
from elastic.models.repository import ADAPTER_CONFIG
from elastic.models.weights import (
    drawn_weights,
    empty_parameters,
    outermost_transformers_models,
    replace_data,
)
from elastic.seeds import derive_seed

PEFT_NAMES = {"alpha": "lora_alpha", "dropout": "lora_dropout"} | {
    key: key
    for key in LoraConfig.model_fields
    if key not in ("alpha", "dropout", "adapter", "train_embeddings")
}
"""The keys of `model.lora` that are `peft`'s settings, and their names there."""
_ADDED_BY_PEFT = re.compile(
    r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.default)\."
)
_ADAPTER = re.compile(r"\.(lora_(?:embedding_)?[AB])\.default")


def add_adapters(
    base: Any, config: ModelConfig, task_type: str | None = "CAUSAL_LM", new_modules: Sequence[str] = ()
) -> nn.Module:
    """Wrap a model, and freeze all but its adapters, `modules_to_save` and `new_modules`."""
    import peft  # It takes a second or two, which other runs should not pay.

    lora = config.lora
    assert lora is not None
    targets = lora.target_modules if isinstance(lora.target_modules, list) else []
    _refuse_unmatched(base, "target_modules", targets)
    if not lora.adapter:  # For a classifier, peft saves every name that it knows for a head.
        _refuse_unmatched(base, "modules_to_save", lora.modules_to_save)
    saved, ends = list(lora.modules_to_save), _ends(base) if lora.train_embeddings else ()
    for name in [*new_modules, *(name for name, module in base.named_modules() if module in ends)]:
        if not any(matches(name, one) or name.startswith(f"{one}.") for one in saved):
            saved.append(name)
    chosen = {theirs: copy.deepcopy(getattr(lora, ours)) for ours, theirs in PEFT_NAMES.items()} | {
        "target_parameters": list(lora.target_parameters) or None,
        "exclude_modules": lora.exclude_modules or None,
        "modules_to_save": saved or None,
        "ensure_weight_tying": lora.ensure_weight_tying is not False and _saves_a_tied_embedding(base, saved),
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in base.modules()),
    }
    try:
        settings = peft.LoraConfig(task_type=task_type, **chosen)
        with empty_parameters():
            model = peft.get_peft_model(base, settings, revision=config.revision)
    except (ValueError, TypeError, re.error) as error:
        raise ConfigError(f"model.lora: {' '.join(str(error).split())[:400]}") from error
    folder = Path(config.name or "").expanduser()
    # An export may be loaded from any directory, so it names a local base by its full path.
    settings.base_model_name_or_path = (
        str(folder.resolve()) if config.name and folder.is_dir() else config.name
    )
    return model


def outermost_owners(parameters: Iterable[str]) -> list[str]:
    """The fewest modules that hold these parameters, for `peft` to train in full."""
    owners = {name.rpartition(".")[0]: name for name in parameters}
    if "" in owners:
        raise ConfigError(
            f"model.lora: the new parameter {owners['']} belongs to the model itself, and peft can train "
            "only a whole module in full; move it into one"
        )
    return [one for one in owners if not any(one.startswith(f"{other}.") for other in owners)]


def plain_name(name: str) -> str:
    """What a parameter of the base is called without adapters."""
    return _ADDED_BY_PEFT.sub("", name)


def renamed_weights(
    model: nn.Module, plain: Mapping[str, Tensor], adapter: Mapping[str, LazyTensor] | None = None
) -> LazyWeights:
    """The base's weights, by their names in the adapted model, with those of a saved `adapter` over them."""
    names, found = model.state_dict(), unread(plain)
    renamed = {name: found[plain_name(name)] for name in names if plain_name(name) in found}
    return rearranged(plain, {**renamed, **(adapter or {})})


def drawn_with_adapters(
    model: nn.Module,
    base: nn.Module,
    names: set[str],
    seed: int,
    draw_base: Callable[[set[str]], Iterable[tuple[str, Tensor]]] | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Random values for the named parameters. Each adapter starts as no change: one factor is zero."""
    draw_base = draw_base or partial(drawn_weights, base, seed=seed)
    first_name = {id(parameter): name for name, parameter in base.named_parameters()}
    copies: dict[str, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if name not in names:
            continue
        if not (adapter := _ADAPTER.search(name)):
            copies[first_name[id(base.get_parameter(plain_name(name)))]].append(name)
            continue
        value = torch.zeros(parameter.shape)
        generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
        if adapter[1] == "lora_A":
            nn.init.kaiming_uniform_(value, a=math.sqrt(5), generator=generator)
        elif adapter[1] == "lora_embedding_B":
            nn.init.normal_(value, generator=generator)
        yield name, value
    for plain, value in draw_base(set(copies)):
        for name in copies[plain]:
            yield name, value


def save_adapter(model: Any, folder: Path) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, Traced) and (_ADAPTER.search(name) or ".modules_to_save." in name):
            replace_data(parameter, parameter.source.whole())
    # By default peft would ask the Hub whether the vocabulary has grown. What trains is saved anyway.
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # A model card with nothing filled in.


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def load_adapter(folder: Path, config: ModelConfig, vocabulary: int | None = None) -> nn.Module:
    """The adapter, on the base that it names."""
    import peft

    settings = peft.PeftConfig.from_pretrained(folder)
    base = AutoModelForCausalLM.from_pretrained(
        settings.base_model_name_or_path,
        revision=settings.revision,
        dtype=torch.float32,
        trust_remote_code=config.trust_remote_code,
        **{key: value for key, value in config.config.items() if key != "vocab_size"},
    )
    if vocabulary and vocabulary > len(base.get_input_embeddings().weight):
        base.resize_token_embeddings(vocabulary)
    return peft.PeftModel.from_pretrained(base, folder)


def merged(model: Any) -> Any:
    """The plain model with the adapters added into its weights. It uses `model` up.

    Weights that have not been read stay so: each sum is made when its weight is.
    """
    from peft.tuners.lora import LoraLayer
    from peft.utils import ModulesToSaveWrapper

    for name, parameter in model.named_parameters():
        if isinstance(parameter, Traced) and _ADAPTER.search(name):
            replace_data(parameter, _unrounded(parameter).whole())
    for path, layer in list(model.named_modules()):
        if isinstance(layer, ModulesToSaveWrapper):
            layer.original_module = layer.modules_to_save["default"]  # `unload` leaves the original.
        elif isinstance(layer, LoraLayer):
            # Fused experts are adapted as parameters, under their own names.
            owner, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
            weight = getattr(owner, name)
            total = _with_delta(weight, partial(_delta, layer), plain_name(path))
            # A new parameter, since a change to one end of a tie must not reach the other.
            value = Traced(total) if isinstance(weight, Traced) else total.whole()
            setattr(owner, name, nn.Parameter(value, requires_grad=False))
    plain = model.unload()
    for _, inner in outermost_transformers_models(plain):
        embedding, head = _ends(inner)
        is_tied = getattr(inner.config, "tie_word_embeddings", False)
        if is_tied and head is not None and head.weight is not embedding.weight:
            inner.config.tie_word_embeddings = False
    return plain


def _delta(layer: Any) -> Tensor:
    # For experts, peft gives the result the device and type of the weight, which may be unread and rounded.
    detached = copy.copy(layer)
    detached.get_param = lambda: torch.empty(0)
    return detached.get_delta_weight("default")


def _unrounded(tensor: Tensor) -> LazyTensor:
    source = LazyTensor.of(tensor)
    return source.unrounded or source


def _with_delta(weight: Tensor, delta: Callable[[], Tensor], name: str) -> LazyTensor:
    base = _unrounded(weight)
    change = LazyTensor.computed(base.shape, base.dtype, delta)

    def read(start: int, stop: int) -> Tensor:
        total = base.read(start, stop) + change.read(start, stop).to(base.dtype)
        if not total.isfinite().all():
            raise CheckpointError(
                f"{name} is not finite once its adapter is merged; export another checkpoint"
            )
        return total

    return LazyTensor(base.shape, base.dtype, read).rounded(weight.dtype, name)


def matches(name: str, wanted: str) -> bool:
    return name == wanted or name.endswith(f".{wanted}")


def _refuse_unmatched(base: nn.Module, field: str, wanted: list[str]) -> None:
    """`peft` is content when any one name matches, so a typo would silently train less."""
    names = [name for name, module in base.named_modules() if next(module.parameters(), None) is not None]
    for one in wanted:
        if not any(matches(name, one) for name in names):
            known = sorted({name.rpartition(".")[2] for name in names if name and not name[-1].isdigit()})
            raise ConfigError(f"model.lora.{field}: the model has no module {one}; it has {', '.join(known)}")


def _ends(model: nn.Module) -> tuple[Any, Any]:
    """The embeddings and the vocabulary's head, or None, of the `transformers` model within."""
    for _, inner in outermost_transformers_models(model):
        with suppress(NotImplementedError):
            return inner.get_input_embeddings(), inner.get_output_embeddings()
    return None, None


def _saves_a_tied_embedding(base: Any, saved: list[str]) -> bool:
    ends = _ends(base)
    if None in ends or ends[0].weight is not ends[1].weight:
        return False
    return any(matches(name, one) for name, module in base.named_modules() if module in ends for one in saved)
