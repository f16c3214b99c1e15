"""LoRA on any task's model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial, wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from elastic.errors import ConfigError
from elastic.models import lora
from elastic.models.adapters import adapter_weights
from elastic.tasks.base import Gather, Task, is_piecewise, piecewise


class Adapted(Task):
    """Acts on `model.lora`. The classes after it among the bases build the model without adapters."""

    supports_lora = True

    def build_base(self) -> nn.Module:
        """The model without adapters."""
        return super().build_model()  # type: ignore[safe-super]

    def build_model(self) -> nn.Module:
        base = self.build_base()
        if not self.config.model.lora:
            return base
        return lora.add_adapters(base, self.config.model, self.peft_task_type, self.new_modules)

    @cached_property
    def new_modules(self) -> list[str]:
        """Those that the pretrained model has no weights for, such as a new head. They train in full."""
        if not self.config.model.name:
            return []
        base = self.build_base()
        found = super().pretrained_weights(base)
        return lora.outermost_owners(name for name, _ in base.named_parameters() if name not in found)

    def pretrained_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        if not (settings := self.config.model.lora):
            return super().pretrained_weights(model)
        adapter = adapter_weights(model, settings.adapter) if settings.adapter else None
        return lora.renamed_weights(model, super().pretrained_weights(self.build_base()), adapter)

    @piecewise
    def draw_weights(self, model: nn.Module, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        if not self.config.model.lora:
            return super().draw_weights(model, names)
        base = self.build_base()
        return lora.drawn_with_adapters(
            model, base, names, self.config.seed, partial(super().draw_weights, base)
        )

    @property
    def default_variant(self) -> str:
        """A new head means nothing without its config, which an adapter's folder does not have."""
        return "merged"

    @piecewise
    def export(self, model: nn.Module, folder: Path, variant: str | None = None) -> None:
        """With LoRA: `adapter`, or any of the task's own forms with the adapters merged into the base."""
        if not self.config.model.lora:
            super().export(model, folder, variant)
        elif (variant := variant or self.default_variant) != "adapter":
            super().export(lora.merged(model), folder, None if variant == "merged" else variant)
        elif self.config.model.name:
            lora.save_adapter(model, folder)
        else:
            raise ConfigError("this run has no adapter export; choose merged, since its base is random")

    def load_export(self, folder: Path) -> nn.Module:
        plain = self.without_adapters()
        return super(Adapted, plain).load_export(folder)

    def without_adapters(self) -> Any:
        plain = copy.copy(self)
        plain.config = self.config.model_copy(
            update={"model": self.config.model.model_copy(update={"lora": None})}
        )
        return plain


@cache
def with_lora(recipe: type[Task]) -> type[Task]:
    """The task as it acts on `model.lora`."""
    if recipe.supports_lora:
        return recipe
    # Where the recipe's own method needs the whole model, so does the one that wraps it.
    unmarked = [name for name in ("draw_weights", "export") if not is_piecewise(getattr(recipe, name))]
    methods = {name: _unmarked(getattr(Adapted, name)) for name in unmarked}
    for name, wrap in _GIVEN_THE_MODEL.items():
        if getattr(recipe, name) is not getattr(Task, name):
            methods[name] = wraps(getattr(recipe, name))(wrap(getattr(recipe, name)))
    return type(recipe.__name__, (Adapted, recipe), methods)


def _unmarked(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **named: method(*arguments, **named)


def _unwrapped(model: Any) -> nn.Module:
    """The recipe's own model, adapters and all. `peft`'s wrapper hides names such as `base_model`."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _on_own_model(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda task, model, *rest: method(task, _unwrapped(model), *rest)


def _gathering_on_own_model(method: Callable[..., Any]) -> Callable[..., Any]:
    def whole_step(task: Task, gather: Gather) -> Any:
        return method(task, lambda function: gather(lambda model, batch: function(_unwrapped(model), batch)))

    return whole_step


_GIVEN_THE_MODEL = dict.fromkeys(
    ("losses", "step_losses", "eval_step", "sample_generation", "reference_scores"), _on_own_model
) | {"whole_step": _gathering_on_own_model}
