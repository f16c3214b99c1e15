"""Checking every byte of a stored checkpoint."""

from elastic.checkpoint.catalog import Checkpoint
from elastic.checkpoint.shard import Shard


def verify(checkpoint: Checkpoint) -> None:
    """Raises DamagedCheckpointError, which names the file."""
    for file in checkpoint.manifest.files:
        checkpoint.read(file)
    for writer, index_checksum in enumerate(checkpoint.manifest.indexes):
        Shard(checkpoint.folder, writer, index_checksum).verify()
