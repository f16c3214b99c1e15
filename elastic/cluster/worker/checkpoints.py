"""Our checkpoints as Ray Train's, which is how they travel between the workers and the checkpoint manager."""

import posixpath
from typing import Any

import ray.train

from elastic.checkpoint.offer import Commit, Offer

SCORE = "eval_loss"


class OfferedCheckpoint(ray.train.Checkpoint):
    """What `ray.train.get_checkpoint()` gives. It also names the older ones, in case it proves damaged."""

    def __init__(self, checkpoint: ray.train.Checkpoint, offer: Offer) -> None:
        super().__init__(checkpoint.path, checkpoint.filesystem)
        self.older, self.damaged = offer.older, offer.damaged


def checkpoint_at(storage: Any, name: str) -> ray.train.Checkpoint:
    """`storage` is Ray Train's context for the run's folder."""
    return ray.train.Checkpoint(
        storage.build_checkpoint_path_from_name(f"checkpoints/{name}"), storage.storage_filesystem
    )


def name_of(checkpoint: ray.train.Checkpoint) -> str:
    return posixpath.basename(checkpoint.path)


def metrics_of(commit: Commit) -> dict[str, float]:
    """A checkpoint with no score leaves it out: Ray would store None, and then fail on it."""
    scores = {f"eval_{name}": value for name, value in commit.eval_metrics.items()} | {
        SCORE: commit.eval_loss
    }
    return {"step": commit.step} | {name: float(value) for name, value in scores.items() if value is not None}


def get_offer() -> Offer:
    checkpoint = ray.train.get_checkpoint()
    return Offer(name_of(checkpoint), checkpoint.older, checkpoint.damaged) if checkpoint else Offer()


def report(commit: Commit) -> None:
    ray.train.report(
        metrics_of(commit),
        checkpoint=checkpoint_at(ray.train.get_context().get_storage(), commit.name),
        checkpoint_dir_name=commit.name,
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
    )
