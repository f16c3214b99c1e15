"""Tasks that go wrong on purpose."""

import threading
from pathlib import Path

import torch

from elastic.config.section import Section
from elastic.tasks.causal_lm import CausalLM


class Troubled(CausalLM):
    """A causal LM whose last rank does what the file `trouble` says, while there is such a file."""

    class Options(Section):
        trouble: str

    def losses(self, model, batch):
        trouble = Path(self.options.trouble)
        last_rank = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
        if model.training and last_rank and trouble.exists():
            {"raise": self.divide_by_zero, "allocate": self.ask_too_much, "hang": self.wait_for_ever}[
                trouble.read_text()
            ](trouble)
        return super().losses(model, batch)

    def divide_by_zero(self, trouble):
        return 1 / 0

    def ask_too_much(self, trouble):
        return torch.empty(2**60, dtype=torch.uint8)

    def wait_for_ever(self, trouble):
        trouble.unlink()
        threading.Event().wait()


class OnBrokenNode(Troubled):
    """Raises on the node whose id is in the file `trouble`."""

    def losses(self, model, batch):
        trouble = Path(self.options.trouble)
        if trouble.exists() and trouble.read_text() == _node_id():
            raise RuntimeError("uncorrectable ECC error")
        return CausalLM.losses(self, model, batch)


class Cramped(Troubled):
    """While there is a file `trouble`, it has memory for a micro-batch of one sample."""

    def losses(self, model, batch):
        if model.training and len(batch["input_ids"]) > 1 and Path(self.options.trouble).exists():
            self.ask_too_much(None)
        return CausalLM.losses(self, model, batch)


class InBatch(CausalLM):
    depends_on_micro_batch = True


class Forgetful(CausalLM):
    """Not resumable: its loss depends on a counter that no checkpoint holds."""

    passes = 0

    def losses(self, model, batch):
        self.passes += model.training
        weight = 1 + self.passes / 100 if model.training else 1
        return {term: loss * weight for term, loss in super().losses(model, batch).items()}


class Hoarding(CausalLM):
    """Keeps the model for as long as its process lives."""

    def losses(self, model, batch):
        Hoarding.model = model
        return super().losses(model, batch)


def _node_id():
    import ray  # The other tasks here are used with no Ray installed.

    return ray.get_runtime_context().get_node_id()
