"""The weights of a pretrained model, matched to ours from its files' headers and read only when used."""

import json
import logging
import re
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils.logging import set_tqdm_hook

from elastic.config.model import ModelConfig
from elastic.errors import ConfigError
from elastic.hub import raise_if_outage
from elastic.models.configs import without_gpu_kernels
from elastic.models.lazy import LazyTensor, Traced, UntraceableError
from elastic.models.repository import Repository
from elastic.models.saving import STORED_TYPES
from elastic.models.vocabulary import stored_vocabulary, with_new_rows
from elastic.models.weights import outermost_transformers_models


class LazyWeights(UserDict[str, Any]):
    """Tensors by name. Each is read when it is first looked up, unless that is done through `unread`."""

    unused: Sequence[str] = ()
    """The stored tensors that the model has no place for."""

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(value := self.data[name], LazyTensor):
            self.data[name] = value.mapped() if value.mapped else value.whole()
        return self.data[name]


def unread(weights: Mapping[str, Tensor]) -> dict[str, LazyTensor]:
    values = weights.data if isinstance(weights, LazyWeights) else weights
    return {name: LazyTensor.of(value) for name, value in values.items()}


def rearranged(source: Mapping[str, Tensor], tensors: Mapping[str, Tensor | LazyTensor]) -> LazyWeights:
    """`tensors`, which remember what `source` left unused."""
    weights = LazyWeights(tensors)
    weights.unused = getattr(source, "unused", ())
    return weights


def pretrained_weights(model: nn.Module, config: ModelConfig, may_resize_head: bool = False) -> LazyWeights:
    """The stored weights of the outermost `transformers` model within `model`, by their names there.

    With `may_resize_head`, a stored head for another number of classes is left unused.
    """
    prefix, inner = next(outermost_transformers_models(model), ("", None))
    if inner is None:
        raise ConfigError("model.name needs a transformers model, or a task with its own pretrained_weights")
    settings = without_gpu_kernels(inner.config)
    text = settings.get_text_config()
    size = getattr(text, "vocab_size", None)
    loaded, report = _load(type(inner), settings, config)
    if smaller := stored_vocabulary(report["mismatched_keys"], size):
        text.vocab_size = smaller
        if (getattr(text, "pad_token_id", None) or 0) >= smaller:
            text.pad_token_id = 0
        loaded, report = _load(type(inner), settings, config)
    for name, stored, built in sorted(report["mismatched_keys"]):
        if not may_resize_head or built[0] != settings.num_labels or stored[1:] != built[1:]:
            raise _misfit(config, name, stored, built)
        report["missing_keys"], report["unexpected_keys"] = (
            {*report[kind], name} for kind in ("missing_keys", "unexpected_keys")
        )
    weights, places = LazyWeights(), inner.state_dict()
    for name, value in loaded.state_dict().items():
        if name not in report["missing_keys"] and (isinstance(value, Traced) or not value.is_meta):
            found: LazyTensor | None = LazyTensor.of(value)
            if smaller and (shape := places.get(name, value).shape) != value.shape:
                found = with_new_rows(LazyTensor.of(value), shape)
            if found is None:
                raise _misfit(config, name, value.shape, shape)
            weights[f"{prefix}.{name}".lstrip(".")] = found
    if not weights:
        raise ConfigError(f"model.name: {config.name} holds no weights of a {type(inner).__name__}")
    weights.unused = sorted(report["unexpected_keys"])
    return weights


def stored_tensors(base: Repository, file: str) -> dict[str, LazyTensor]:
    """The tensors of one file. A safetensors file on the Hub is not downloaded until one of them is read."""
    if not file.endswith(".safetensors"):
        path = base.fetch(file)
        try:
            return {name: LazyTensor.of(value) for name, value in load_state_dict(str(path)).items()}
        except Exception as error:  # Unpickling has errors of every kind.
            raise ConfigError(f"{base.field}: cannot load the weights in {path}: {error}") from error
    opened = cache(lambda: _SafetensorsFile(base.fetch(file), base.field))
    header = opened().header if base.folder or base.on_disk(file) else base.remote_header(file)
    return {
        name: LazyTensor(
            tuple(entry["shape"]),
            STORED_TYPES[entry["dtype"]],
            partial(lambda name, start, stop: opened().read(name, start, stop), name),
            partial(lambda name: opened().mapping().get_tensor(name), name),
        )
        for name, entry in sorted(header.items())
    }


def _misfit(config: ModelConfig, name: str, stored: Sequence[int], built: Sequence[int]) -> ConfigError:
    return ConfigError(
        f"model.config does not fit {config.name}: {name} is {tuple(stored)} there, not {tuple(built)}"
    )


def load_traced(
    model_class: type[PreTrainedModel], settings: PreTrainedConfig, tensors: Mapping[str, Traced]
) -> tuple[nn.Module, dict[str, Any]]:
    """The model that `transformers` makes of these tensors, none of which it reads, and its report."""
    with _held_reports():
        return _loader(model_class, settings)(None, state_dict=tensors, device_map="meta")


def _loader(model_class: type[PreTrainedModel], settings: PreTrainedConfig) -> Callable[..., Any]:
    settings.dtype = None
    return partial(
        model_class.from_pretrained,
        config=settings,
        dtype="auto",
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        use_kernels=False,
    )


def _load(
    model_class: type[PreTrainedModel], settings: PreTrainedConfig, config: ModelConfig
) -> tuple[nn.Module, dict[str, Any]]:
    """Have `transformers` load the model, so that its rules for names and fused experts apply."""
    load, base = _loader(model_class, settings), Repository(config.name or "", config.revision)
    files, traced = base.weight_files(), {}
    if not getattr(settings, "quantization_config", None):
        traced = {name: Traced(one) for file in files for name, one in stored_tensors(base, file).items()}
    with _held_reports() as reports:
        try:
            try:
                if traced:
                    return load(None, state_dict=traced, device_map="meta")
            except (UntraceableError, RuntimeError) as error:
                # An error in one of its conversions is named only in the report.
                if UntraceableError.__name__ not in f"{error!r} {reports}":
                    raise
            # Weights that must be computed as they load, or lie in files of other names, are loaded whole.
            return load(str(base.folder or base.name), revision=config.revision)
        except Exception as error:  # Each file format has errors of its own.
            raise_if_outage(error, f"the weights of {config.name}")
            lines = [*reports[-1:], f"model.name: cannot load the weights of {config.name}: {error}"]
            raise ConfigError("\n".join(lines)) from error


@contextmanager
def _held_reports() -> Iterator[list[str]]:
    """Every process loads the model, and each load would print a report and a progress bar."""
    logger, reports = logging.getLogger("transformers.modeling_utils"), []

    def hold(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            reports.append(re.sub(r"\x1b\[[\d;]*m", "", record.getMessage()))
        return not is_report

    logger.addFilter(hold)
    earlier = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield reports
    finally:
        set_tqdm_hook(earlier)
        logger.removeFilter(hold)


class _SafetensorsFile:
    """Reads ranges. The library maps a whole file, which a machine with less memory than that may refuse."""

    def __init__(self, path: Path, field: str) -> None:
        self._path = path
        self.mapping = cache(partial(safe_open, path, "pt"))
        try:
            with safe_open(path, "np"), path.open("rb") as file:  # It checks the header against the size.
                self.header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                self._data_start = file.tell()
        except SafetensorError as error:
            raise ConfigError(f"{field}: cannot load the weights in {path}: {error}") from error
        self.header.pop("__metadata__", None)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        entry = self.header[name]
        dtype = STORED_TYPES[entry["dtype"]]
        if start == stop:
            return torch.empty(0, dtype=dtype)
        offset = self._data_start + entry["data_offsets"][0] + start * dtype.itemsize
        data = np.fromfile(self._path, np.uint8, (stop - start) * dtype.itemsize, offset=offset)
        return torch.from_numpy(data).view(dtype)
