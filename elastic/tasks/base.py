"""The interface between a recipe and the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from safetensors.torch import load_model
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from elastic.config.schema import RunConfig
from elastic.config.section import Section
from elastic.data.documents import Encoder, Sample, Samples
from elastic.data.encoders import TextEncoder
from elastic.data.store import TokenStore
from elastic.errors import ConfigError
from elastic.models.configs import resolve_model_config
from elastic.models.pretrained import pretrained_weights
from elastic.models.saving import save_module, save_pretrained
from elastic.models.weights import allocate_parameters, drawn_weights, load_whole

Batch = dict[str, Tensor]
Gather = Callable[[Callable[[nn.Module, Batch], Tensor]], list[Tensor]]
"""Runs a function, with no graph, on every micro-batch of the step, each under the dropout it will train
with. Every rank gets all the results, in order."""
_Method = TypeVar("_Method", bound=Callable[..., Any])
REFERENCE = "reference"
"""The field in which a sample is given its `reference_scores`."""


class Generation(NamedTuple):
    prompt: str
    output: str
    reference: str = ""
    """What the eval set has in the output's place."""


def piecewise(method: _Method) -> _Method:
    """Mark a task's method as one that never needs the whole model. An override must be marked again.

    `draw_weights` may then be asked for any modules, and must give the same values whichever they are.
    `export` is then given a model whose weights are not read yet, to write with `elastic.models.saving`.
    """
    vars(method)["piecewise"] = True
    return method


def is_piecewise(method: Callable[..., Any]) -> bool:
    return getattr(method, "piecewise", False)


class Task(ABC):
    """What is trained. Every method must be a pure function of its arguments and the config."""

    Options: ClassVar[type[Section]] = Section
    """The keys allowed beside `type` in the config's `task` section."""
    supports_lora: ClassVar[bool] = False
    """Whether the task acts on `model.lora` itself. If not, `elastic.tasks.adapted` does it for the task."""
    peft_task_type: ClassVar[str | None] = None
    """What `peft` calls this kind of model, such as `SEQ_CLS`. An exported adapter records it."""
    collates_with_global_generators: ClassVar[bool] = False
    """Whether `collate` seeds the generators that dropout draws from, and so cannot run beside the model."""
    optimizer_class: type[torch.optim.Optimizer] | None = None
    """The class that `optimizer.type` names, for a task that brings it by value and not by import."""

    def __init__(
        self,
        config: RunConfig,
        options: Any,
        tokenizer: PreTrainedTokenizerBase,
        model_config: PreTrainedConfig | None,
    ) -> None:
        if config.model.lora and not self.supports_lora:
            raise ConfigError(f"model.lora would be ignored; build with_lora({type(self).__name__}) instead")
        self.config = config
        self.options = options
        self.tokenizer = tokenizer
        self.model_config: Any = model_config

    @classmethod
    def resolve_model_config(
        cls, config: RunConfig, tokenizer: PreTrainedTokenizerBase
    ) -> PreTrainedConfig | None:
        """The `transformers` config, if the model has one. Resolved once, then stored with the run."""
        return resolve_model_config(config.model, tokenizer)

    @classmethod
    def for_model(cls, model_config: PreTrainedConfig | None) -> type["Task"]:
        """The class that trains this model under the task's name. It is given the same options."""
        return cls

    @property
    def skips_parameters(self) -> bool:
        """Whether micro-batches use different parameters, which DeepSpeed's own reduction cannot follow."""
        settings = vars(self.model_config) if self.model_config is not None else {}
        return any(value for key, value in settings.items() if key.endswith("layerdrop"))

    @property
    def depends_on_micro_batch(self) -> bool:
        """Whether a sample's loss depends on the others in its micro-batch. If so, the size is never lowered
        unasked."""
        return False

    def encoder(self) -> Encoder:
        """How rows become documents. By default: their text, then end-of-text."""
        data = self.config.data
        return TextEncoder(self.tokenizer, data.text_field, parse_special_tokens=data.parse_special_tokens)

    def earlier_encoders(self, began: date) -> Sequence[Encoder]:
        """Earlier releases' encoders, to make the lost tokens of a run that `began` on that day."""
        return []

    def stop_tokens(self) -> list[int]:
        """Ids that the model learns to end its output with. An export's generation config stops at them."""
        return []

    @abstractmethod
    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        """How documents become samples."""

    def collate(self, samples: Sequence[Sample]) -> Batch:
        """A micro-batch. By default each field is stacked."""
        return {name: torch.from_numpy(np.stack([one[name] for one in samples])) for name in samples[0]}

    def shorten(self, sample: Sample) -> Sample:
        """A cheaper form of the sample, for the loss that each save records and each restore checks."""
        return sample

    def describe(self, sample: Sample) -> dict[str, str]:
        """The sample as people read it, for `elastic check` and `elastic batch`."""
        return {
            name: self.tokenizer.decode([token for token in sample[name].ravel().tolist() if token >= 0])
            for name in ("input_ids", "labels")
            if name in sample
        }

    @abstractmethod
    def build_model(self) -> nn.Module:
        """The model, built on the CPU under the run's seed.

        Parameters left on the meta device (see `elastic.models.weights.empty_parameters`) take their values
        from `pretrained_weights` or `draw_weights`, one at a time, so that no worker holds the whole model.
        """

    def vet_model(self) -> list[str]:
        """For a new run: raise a `ConfigError` if the model does not suit the task. Returns warnings."""
        return []

    def pretrained_weights(self, model: nn.Module) -> Mapping[str, Tensor]:
        """Pretrained values of meta parameters and of buffers, by name in `model`; read when used."""
        return pretrained_weights(model, self.config.model) if self.config.model.name else {}

    @piecewise
    def draw_weights(self, model: nn.Module, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Random values for the named meta parameters, drawn for each module from the seed and its name."""
        return drawn_weights(model, names, self.config.seed)

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """For each term of the loss, how many things it sums over: tokens, masked positions, pairs."""

    def is_filler(self, batch: Batch) -> bool:
        """Whether the micro-batch only makes up a short step, and is to count for nothing."""
        return False

    def whole_step(self, gather: Gather) -> Sequence[Batch] | None:
        """An optional pass over the whole step before training on it; returns extra fields by micro-batch.

        In evaluation, each `train.global_batch` samples count as one step.
        """
        return None

    @abstractmethod
    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """For each term, its fp32 sum over the micro-batch. The loop divides by the whole step's count."""

    def step_losses(self, model: nn.Module, batch: Batch, counts: Mapping[str, int]) -> dict[str, Tensor]:
        """In training: what `losses` gives, for a task that must know the whole step's `counts`."""
        return self.losses(model, batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """In evaluation: what `losses` gives, and what `metrics` needs of this micro-batch, or None."""
        return self.losses(model, batch), None

    def losses_and_output(self, model: nn.Module, batch: Batch) -> tuple[dict[str, Tensor], Any]:
        """For `eval_step`: what `losses` gives, and what the model returned to it."""
        outputs = []
        with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
            losses = self.losses(model, batch)
        if not outputs:
            raise ConfigError(
                f"task {self.config.task.type} uses losses_and_output, but its losses never calls the model "
                "itself; have eval_step compute both, and losses return eval_step(...)[0]"
            )
        return losses, outputs[-1]

    def metrics(self, outputs: Sequence[Any]) -> Mapping[str, float]:
        """Named figures from the outputs of `eval_step`, one for each micro-batch, in order and on the CPU.

        By default an output holds a tensor of values for each name, and a metric is the mean of them all.
        """
        return {
            name: torch.cat([one[name].double().flatten() for one in outputs]).mean().item()
            for name in outputs[0]
        }

    def metric_names(self) -> Collection[str] | None:
        """What `metrics` will give, so that a wrong `eval.metric` is refused early. None if not known."""
        return () if type(self).eval_step is Task.eval_step else None

    def sample_generation(self, model: nn.Module, batch: Batch) -> Generation:
        """For `eval.generations`: what the model writes for a batch of one sample. See `generate`."""
        raise NotImplementedError

    def reference_scores(self, model: nn.Module, batch: Batch) -> Tensor:
        """A row of numbers for each sample, for a loss that compares the model with what it began as.

        They are computed once, with the starting weights in eval mode, and kept with the run. From then on
        each sample has its row in the field `REFERENCE`. Such a task's samples must not depend on `rng`.
        """
        raise NotImplementedError

    def defines(self, method: str) -> bool:
        """Whether the task has its own form of one of the optional methods."""
        return getattr(type(self), method) is not getattr(Task, method)

    @piecewise
    def export(self, model: nn.Module, folder: Path, variant: str | None = None) -> None:
        """Write the model for use elsewhere. `variant` names another form, such as `merged` or `encoder`."""
        if variant is not None:
            raise ConfigError(f"task {self.config.task.type} has no {variant} export")
        if isinstance(model, PreTrainedModel):
            save_pretrained(model, folder)
        else:
            save_module(model, folder)

    def load_export(self, folder: Path) -> nn.Module:
        """Read what `export` wrote by default, as a model that `losses` accepts."""
        model = self.build_model()
        if isinstance(model, PreTrainedModel):
            return load_whole(type(model), folder)
        allocate_parameters(model, torch.float32)
        load_model(model, folder / "model.safetensors")
        return model
