"""Muon on fragments that are cut as each ZeRO stage cuts them, run by every rank."""

from dataclasses import replace
from unittest.mock import patch

import torch
from torch import nn

from elastic.checkpoint.layout import even_share
from elastic.ranks import Ranks
from elastic.training.optim import muon
from elastic.training.optim.whole_matrices import ROUND_ELEMENTS
from tests.support.optimizers import plan_for, small_model, step_ours, whole_pieces


class Experts(nn.Module):
    num_experts = 5

    def __init__(self):
        super().__init__()
        self.up, self.tiny = nn.Parameter(torch.randn(5, 9, 13)), nn.Linear(2, 2)


def _end_to_end(pieces, ranks):
    start, stop = even_share(sum(len(one.data) for one in pieces), ranks.rank, ranks.size)
    for piece in pieces:
        data = piece.data[max(start, 0) : max(stop, 0)]
        yield replace(piece, start=max(start, 0) if len(data) else 0, data=data, replicated=False)
        start, stop = start - len(piece.data), stop - len(piece.data)


LAYOUTS = {
    "replicated": lambda pieces, ranks: pieces,
    "end to end": _end_to_end,
    "each cut evenly": lambda pieces, ranks: (one.share(ranks) for one in pieces),
}


def step_in_every_layout():
    """By layout: this rank's fragments with their starts, and how many matrices it orthogonalised."""
    ranks, results = Ranks.everyone(), {}
    for layout, cut in LAYOUTS.items():
        model = small_model().insert(2, Experts()).to(ranks.device)
        plan = plan_for(
            model, {"type": "muon", "lr": 0.02, "weight_decay": 0.1}, train={"steps": 3, "exact": True}
        )
        with (
            patch.dict(ROUND_ELEMENTS, cpu=1, cuda=1),
            patch.object(muon, "orthogonalised", wraps=muon.orthogonalised) as counted,
        ):
            optimizer = plan.build([*cut(whole_pieces(model), ranks)], ranks)
            step_ours(optimizer, model, (1, 2, 3))
        results[layout] = [(one.start, one.data.tolist()) for one in optimizer.weights], counted.call_count
    return results
