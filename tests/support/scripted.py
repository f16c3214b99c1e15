"""BERT with eval losses chosen by the test."""

import torch

from elastic.tasks.pretraining.bert import Bert, BertOptions


class ScriptedBert(Bert):
    """It counts its forward passes in a buffer, so it needs a single worker."""

    class Options(BertOptions):
        eval_losses: list[float]
        """One for each step."""

    def build_model(self):
        model = super().build_model()
        model.register_buffer("passes", torch.zeros((), dtype=torch.long))
        return model

    def losses(self, model, batch):
        if model.training:
            model.passes += 1
            return super().losses(model, batch)
        score = self.options.eval_losses[int(model.passes) // self.config.train.micro_batches - 1]
        return {term: torch.tensor(score / 2 * count) for term, count in self.counts(batch).items()}
