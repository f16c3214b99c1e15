"""Building a model with no weights, and giving it them one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from elastic._moved import forward
from elastic.errors import ConfigError, RestoreMismatchError
from elastic.seeds import derive_seed

if not TYPE_CHECKING:
    __getattr__ = forward(__name__, pretrained_weights="elastic.models.pretrained")

MOST_TENSORS = 100_000
MOST_PARAMETERS = 4 * 10**12
LARGEST_BUFFER = 1 << 30
_NOT_EVEN_RESERVED = 1 << 26


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Modules built inside have their parameters on the meta device, and real buffers."""
    numbers = count(1)

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if next(numbers) > MOST_TENSORS:
            raise ConfigError(
                f"model: it has more than the limit of {MOST_TENSORS:,} tensors; check its sizes"
            )
        if parameter.is_meta:  # Already empty, and replacing it would undo a tie.
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(to_meta), _NoHugeTensors():  # type: ignore[arg-type]
        yield


class _NoHugeTensors(TorchFunctionMode):
    """A module makes each tensor before it registers it, and a small machine refuses even the addresses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.zeros_like, torch.ones_like):  # A buffer may be shaped like an empty parameter.
            kwargs = {"device": torch.get_default_device()} | kwargs
        elif func in (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn):
            hollow = func(*args, **kwargs | {"device": "meta"})
            if func is torch.empty and hollow.numel() >= _NOT_EVEN_RESERVED:
                return hollow
            if hollow.numel() > LARGEST_BUFFER and torch.get_default_device().type != "meta":
                raise ConfigError(
                    f"model: building it fills a tensor of shape {tuple(hollow.shape)}, over the limit of "
                    f"{LARGEST_BUFFER:,} elements; check its sizes"
                )
        return func(*args, **kwargs)


def allocate_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Give every parameter fresh CPU memory, which costs nothing until it is written. Ties hold."""
    for parameter in model.parameters():
        replace_data(parameter, torch.empty(parameter.shape, dtype=dtype))


def drawn_weights(model: nn.Module, names: set[str], seed: int) -> Iterator[tuple[str, Tensor]]:
    """Random values for meta parameters. Only one module's are real at a time.

    A parent may set its children's weights, so each module's ancestors run their initialisers too. What
    those do to other parameters, which are still meta, draws no random numbers.
    """
    remaining = {id(parameter) for name, parameter in model.named_parameters() if name in names}
    for path, module in model.named_modules():
        own = {n: p for n, p in module.named_parameters(path, recurse=False) if id(p) in remaining}
        if not own:
            continue
        remaining -= {id(parameter) for parameter in own.values()}
        for parameter in own.values():
            replace_data(parameter, torch.full(parameter.shape, torch.nan))
        initialisers = _transformers_initialisers(model, path)
        _run(initialisers, derive_seed(seed, "weights", path))
        if _unset(own) and (reset := getattr(module, "reset_parameters", None)):
            _run([reset, *initialisers], derive_seed(seed, "weights", path))
        if (bias := own.get(f"{path}.bias")) is not None and bias.isnan().all():
            bias.detach().zero_()  # Several heads in `transformers` set theirs only in the constructor.
        if unset := _unset(own):
            raise ConfigError(
                f"nothing initialises {unset}: give {type(module).__name__} a reset_parameters method, "
                "or build it outside empty_parameters()"
            )
        for name, parameter in own.items():
            yield name, parameter.detach()
            replace_data(parameter, torch.empty(parameter.shape, device="meta"))


def load_whole(model_class: type[PreTrainedModel], folder: Path) -> nn.Module:
    """Load a folder that must have every weight of the class, and no other."""
    model, report = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"] or report["unexpected_keys"]:
        raise RestoreMismatchError(
            f"{folder} does not fit {model_class.__name__}: missing {sorted(report['missing_keys'])}, "
            f"unexpected {sorted(report['unexpected_keys'])}"
        )
    return model


def outermost_transformers_models(module: nn.Module, path: str = "") -> Iterator[tuple[str, PreTrainedModel]]:
    if isinstance(module, PreTrainedModel):
        yield path, module
        return
    for name, child in module.named_children():
        yield from outermost_transformers_models(child, f"{path}.{name}".lstrip("."))


def _transformers_initialisers(model: nn.Module, path: str) -> list[Callable[[], None]]:
    """What `transformers` would run on the module at `path` and on each ancestor, innermost first."""
    parts = path.split(".") if path else []
    initialisers: list[Callable[[], None]] = []
    owner = None
    for depth in range(len(parts) + 1):
        module = model.get_submodule(".".join(parts[:depth]))
        owner = module if isinstance(module, PreTrainedModel) else owner
        if owner is not None:
            initialisers.append(partial(owner._init_weights, module))
    return initialisers[::-1]


def _run(initialisers: list[Callable[[], None]], seed: int) -> None:
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for initialise in initialisers:
            initialise()


def _unset(parameters: dict[str, nn.Parameter]) -> str | None:
    return next((name for name, parameter in parameters.items() if parameter.isnan().any()), None)


def replace_data(parameter: Tensor, data: Tensor) -> None:
    """Change what is behind a parameter, even across devices, and keep its identity."""
    torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))
