"""All that a step changes, as one rank holds it."""

import torch

from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.digest import partial_digest, state_digest
from elastic.checkpoint.load import CheckpointReader, RangeReader
from elastic.checkpoint.manifest import Contents
from elastic.checkpoint.pieces import Piece
from elastic.ranks import Ranks
from elastic.runs.storage import Folder
from elastic.tasks.base import Task
from elastic.training.engine.engine import Engine
from elastic.training.optim.loss_scaler import LossScaler
from elastic.training.optim.plan import OptimizerPlan
from elastic.training.resume.crossing import load_converting
from elastic.training.setup.fill import fill_initial_weights
from elastic.training.setup.model import (
    apply_training_options,
    base_warnings,
    build_model,
    check_base,
    model_warnings,
    persistent_buffers,
)


class TrainingState:
    """Weights, buffers, optimizer and loss scale. Fill it with `initialise`, or `read` and then `adopt`."""

    def __init__(self, task: Task, ranks: Ranks, device: torch.device) -> None:
        self._task, self._ranks = task, ranks
        self.model = build_model(task).train()
        apply_training_options(self.model, task)
        plan = OptimizerPlan(task, self.model)
        self.engine = Engine(self.model, task, ranks, device)
        self.optimizer = plan.build(self.engine.masters, ranks)
        self.scaler = LossScaler(task.config)
        self.base: dict[str, str] = {}
        """Checksums of the frozen weights that come from the pretrained model, and so are not saved."""

    def pieces(self) -> list[Piece]:
        frozen = [piece for piece in self.engine.frozen if piece.name not in self.base]
        return [*self.engine.masters, *frozen, *self._buffers(), *self.optimizer.pieces()]

    def scalars(self) -> dict[str, float]:
        return {"updates": self.optimizer.updates, **self.scaler.state()}

    def digest(self) -> str:
        pieces = self.pieces()
        partials = self._ranks.gather(partial_digest(piece.share(self._ranks) for piece in pieces))
        return state_digest(partials, pieces, self.scalars())

    def initialise(self) -> list[str]:
        """Fill the state of step 0. Rank 0 gets what to warn of about the model."""
        self.base = self._fill([*self.engine.masters, *self.engine.frozen, *self._buffers()])
        self.engine.publish()
        return [*model_warnings(self._task), *base_warnings(self._task)] if self._ranks.leads else []

    def read(self, checkpoint: Checkpoint, copy: Folder | None, *, converts: bool = False) -> None:
        """Read this rank's ranges. It takes no collective, so ranks can fail apart and agree afterwards."""
        self.read_from(CheckpointReader(checkpoint, copy), checkpoint.manifest, converts=converts)

    def read_from(self, reader: RangeReader, contents: Contents, *, converts: bool = False) -> None:
        self.base = contents.base
        if converts:
            load_converting(reader, self.pieces())
        else:
            reader.load(self.pieces())
        self.optimizer.updates = int(contents.optimizer["updates"])
        self.scaler.restore(contents.optimizer)

    def adopt(self) -> None:
        """Make what every rank has read the working model."""
        if self.base:
            found = self._fill([piece for piece in self.engine.frozen if piece.name in self.base])
            check_base(self._task, self.base, found)
        self.engine.publish()

    def _buffers(self) -> list[Piece]:
        return [
            Piece.whole("buffer", name, buffer) for name, buffer in persistent_buffers(self.model).items()
        ]

    def _fill(self, pieces: list[Piece]) -> dict[str, str]:
        frozen = {piece.name for piece in self.engine.frozen}
        return fill_initial_weights(self._task, pieces, frozen, self._ranks)
