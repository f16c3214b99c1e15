"""A trainer's model, batches and `compute_loss`, as the loop's task and feed."""

import pickle
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import Trainer, TrainerState
from transformers.integrations.neftune import activate_neftune
from transformers.utils.import_utils import enable_tf32

from elastic.api.trainer.accelerator import FixedAccelerator
from elastic.api.trainer.batches import Batches, Inputs, LoadedAhead
from elastic.api.trainer.parcel import Parcel
from elastic.api.trainer.weights import stored_weights
from elastic.config.schema import RunConfig
from elastic.data.documents import Sample, Samples
from elastic.data.plan import Plan, SampleRef
from elastic.data.store import TokenStore
from elastic.models.cross_entropy import loss_is_cross_entropy, scored_pass
from elastic.models.lazy import LazyTensor
from elastic.ranks import Ranks
from elastic.runs.storage import Folder
from elastic.tasks.base import Batch, Task
from elastic.training.setup.model import DTYPES
from elastic.training.step.feed import Feed

_REST = "<rest>"
_OF_PLAIN_TEXT = {"input_ids", "labels", "attention_mask", "position_ids", "token_type_ids"}


@dataclass(frozen=True)
class _Rest:
    """What a micro-batch has beside its tensors."""

    inputs: Inputs
    items: int | None
    """Its part of `num_items_in_batch`, if the trainer counts any."""
    is_filler: bool


class ScriptFeed(Feed):
    """A sample is only a place in a step. The task loads a micro-batch's rows together, as a loader would."""

    def __init__(self, task: "ScriptTask", steps_per_epoch: int) -> None:
        self._task, batch = task, task.config.train.global_batch
        self.plan = Plan(task.config.seed, batch, [steps_per_epoch * batch])

    def refs(self, step: int, places: Sequence[int]) -> list[SampleRef]:
        self._task.expect(step, places)
        return [SampleRef(0, step, place) for place in places]

    def sample(self, ref: SampleRef) -> Sample:
        return {"place": np.array(ref[1:], np.int64)}


class ScriptTask(Task):
    """It can build the model at once. For the rest, `bind` it to the one that trains."""

    collates_with_global_generators = True
    trainer: Any
    batches: Batches
    _has_plain_loss: bool | None = None
    _ahead: LoadedAhead | None = None

    def __init__(
        self, config: RunConfig, parcel: Parcel, start: Mapping[str, LazyTensor] | None = None
    ) -> None:
        """`start` are the first weights, for as long as the run does not have them."""
        self._parcel, self._start = parcel, start
        settings = getattr(parcel.model(), "config", None)
        super().__init__(config, None, None, settings if hasattr(settings, "get_text_config") else None)
        self.optimizer_class = pickle.loads(parcel.optimizer_class)

    @property
    def skips_parameters(self) -> bool:
        return super().skips_parameters or bool(self.config.task.options["ddp_find_unused_parameters"])

    @property
    def depends_on_micro_batch(self) -> bool:
        """The script's loader makes the micro-batches, and its loss may be a mean over each."""
        return True

    def build_model(self) -> nn.Module:
        return self._parcel.model()

    def pretrained_weights(self, model: nn.Module) -> Mapping[str, Any]:
        return self._start or stored_weights(Folder(self.config.run_location))

    def bind(self, model: nn.Module, ranks: Ranks, device: torch.device) -> None:
        objects = self._parcel.open(model)
        self.trainer, self.batches, self._probes = objects["trainer"], objects["batches"], objects["probes"]
        trainer, place = self.trainer, self.trainer.accelerator
        # LOCAL_RANK is a GPU's number, and a node's first GPU may have no worker.
        hosts = ranks.gather(socket.gethostname())
        place.process_index = ranks.rank
        place.local_process_index = hosts[: ranks.rank].count(hosts[ranks.rank])
        place.device = vars(trainer.args)["_setup_devices"] = device  # It caches the device there.
        for name, value in vars(trainer).items():
            if isinstance(value, Tensor) or (isinstance(value, nn.Module) and value is not model):
                setattr(trainer, name, value.to(device))
        if trainer.args.tf32 is not None and device.type == "cuda":
            enable_tf32(trainer.args.tf32)
        if trainer.neftune_noise_alpha is not None:
            activate_neftune(model, trainer.neftune_noise_alpha)

    def samples(self, store: TokenStore, *, training: bool) -> Samples:
        raise NotImplementedError("a script's samples come from its data set")

    def expect(self, step: int, places: Sequence[int]) -> None:
        """These places of each step are this rank's, from that step on."""
        args, firsts = self.trainer.args, places[:: self.config.train.micro_batch]
        has_work = firsts and not self._locate(1, firsts[0])[1]
        if args.dataloader_num_workers and has_work and not self._ahead:
            located = (self._locate(one, place) for one in count(step) for place in firsts)
            keys = (key for key, is_filler in located if not is_filler)
            self._ahead = LoadedAhead(
                self.batches, keys, args.dataloader_num_workers, args.dataloader_prefetch_factor
            )

    def collate(self, samples: Sequence[Sample]) -> Batch:
        key, is_filler = self._locate(*samples[0]["place"].tolist())
        inputs = (self._ahead or self.batches).load(*key)
        with self._accelerator.alone():
            _, items = self.trainer.get_batch_samples(iter([inputs]), 1, torch.device("cpu"))
        tensors = {name: inputs.pop(name) for name in [*inputs] if isinstance(inputs[name], Tensor)}
        rest: Any = _Rest(inputs, None if items is None else int(items), is_filler)
        return (tensors or {"<nothing>": torch.empty(0)}) | {_REST: rest}

    def is_filler(self, batch: Batch) -> bool:
        return _rest(batch).is_filler

    def counts(self, batch: Batch) -> dict[str, int]:
        items = _rest(batch).items
        return {"loss": 1 if items is None or not self._is_scaled(items) else items}

    def step_losses(self, model: nn.Module, batch: Batch, counts: Mapping[str, int]) -> dict[str, Tensor]:
        """The loop divides the sum of these by the count, which a scaled loss has already been divided by."""
        own, total = _rest(batch).items, max(counts["loss"], 1)
        is_scaled = self._is_scaled(own)
        items = own if own is None or not is_scaled else total
        loss = self._loss(model, batch, items)
        # Trainer averages over devices, and so `compute_loss` has multiplied by their number.
        return {"loss": loss * (total / self._accelerator.num_processes) if is_scaled else loss}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """For the probe, which must come out alike before and after the trainer's state is restored."""
        if not self._probes:
            return {"loss": torch.zeros(())}
        with self._accelerator.alone(), _before_training(self.trainer):
            return {"loss": self._loss(model, batch, _rest(batch).items) * self.counts(batch)["loss"]}

    def in_precision(self, inputs: Inputs) -> Inputs:
        """The weights are in 16 bits, and so must their inputs be. Labels keep their precision."""
        dtype, labels = DTYPES[self.config.train.precision], {"labels", *self.trainer.label_names}
        if dtype == torch.float32:
            return inputs
        floats = [name for name, one in inputs.items() if isinstance(one, Tensor) and one.is_floating_point()]
        return inputs | {name: inputs[name].to(dtype) for name in floats if name not in labels}

    def autocast(self) -> AbstractContextManager[Any]:
        """A loss written for mixed precision mixes the model's outputs with fp32 tensors of its own."""
        dtype = DTYPES[self.config.train.precision]
        device = self._accelerator.device.type
        return nullcontext() if dtype == torch.float32 else torch.autocast(device, dtype, cache_enabled=False)

    @property
    def _accelerator(self) -> FixedAccelerator:
        return self.trainer.accelerator

    def _locate(self, step: int, place: int) -> tuple[tuple[int, int], bool]:
        """The micro-batch's epoch and number, and whether it is a filler. The probe's step is 0."""
        train = self.config.train
        epoch, within = divmod(max(step, 1) - 1, -(-len(self.batches) // train.micro_batches))
        first = within * train.micro_batches
        number = first + place // train.micro_batch
        # An epoch's last step may be short. The loop's steps are all alike, so fillers make it up.
        is_filler = number >= len(self.batches)
        return (epoch, first if is_filler else number), is_filler

    def _is_scaled(self, items: int | None) -> bool:
        """Whether `compute_loss` gives a micro-batch's part of the step's loss, and not its own mean."""
        trainer = self.trainer
        if (stated := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
            return stated
        return (trainer.model_accepts_loss_kwargs and items is not None) or bool(trainer.compute_loss_func)

    def _loss(self, model: nn.Module, batch: Batch, items: int | None) -> Tensor:
        trainer, device = self.trainer, self._accelerator.device
        tensors = {name: one for name, one in batch.items() if not name.startswith("<")}
        inputs = self.in_precision(trainer._prepare_inputs(tensors | _rest(batch).inputs))
        if items and self._can_score_in_chunks(model, inputs):
            return scored_pass(model, **inputs)[0] * (self._accelerator.num_processes / items)
        counted = None if items is None else torch.full((), items, device=device)
        with self.autocast(), trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, inputs, num_items_in_batch=counted).float().reshape(())

    def _can_score_in_chunks(self, model: nn.Module, inputs: Inputs) -> bool:
        """Whether the loss is a causal model's plain one, which can be had without holding all its logits."""
        if not {"input_ids", "labels"} <= inputs.keys() <= _OF_PLAIN_TEXT or inputs["labels"].dim() != 2:
            return False
        if self._has_plain_loss is None:
            self._has_plain_loss = _leaves_the_loss_to_a_causal_model(self.trainer) and loss_is_cross_entropy(
                model
            )
        return self._has_plain_loss


def _leaves_the_loss_to_a_causal_model(trainer: Any) -> bool:
    model = trainer.model
    if isinstance(model, PeftModel):
        if model.active_peft_config.is_prompt_learning:
            return False
        model = model.get_base_model()
    return (
        type(model).__module__.startswith("transformers.")
        and type(model).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        and getattr(trainer.compute_loss, "__func__", None) is Trainer.compute_loss
        and trainer.label_smoother is None
        and trainer.compute_loss_func is None
        and getattr(model.config, "return_dict", True)
    )


def _rest(batch: Mapping[str, Any]) -> _Rest:
    return batch[_REST]


@contextmanager
def _before_training(trainer: Any) -> Iterator[None]:
    """What is logged meanwhile reaches nobody."""
    handler = trainer.callback_handler
    kept = trainer.state, handler.callbacks
    trainer.state, handler.callbacks = TrainerState(max_steps=1, num_train_epochs=1), []
    try:
        yield
    finally:
        trainer.state, handler.callbacks = kept
