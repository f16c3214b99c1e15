"""The newest shard that each rank wrote to object storage, kept on its node to make a restart quick."""

import contextlib
import os
import tempfile
from pathlib import Path

from elastic.checkpoint.manifest import checksum
from elastic.checkpoint.shard import shard_file
from elastic.errors import StorageError
from elastic.runs.run import Run
from elastic.runs.storage import Folder


class NodeCopy:
    """Only ever a shortcut: what is read from it must pass the stored checksums, and failures are ignored."""

    def __init__(self, run: Run) -> None:
        self._root: Folder | None = None
        if run.folder.local_path is None:
            private = Path(tempfile.gettempdir(), f"elastic-shards-{os.getuid()}")
            with contextlib.suppress(OSError):
                private.mkdir(mode=0o700, exist_ok=True)
                if private.lstat().st_uid == os.getuid():
                    self._root = Folder(str(private / checksum(run.location.encode())))

    def folder(self, checkpoint: str) -> Folder | None:
        return None if self._root is None else self._root / checkpoint

    def keep(self, checkpoint: str, writer: int, image: memoryview) -> None:
        if self._root is not None:
            with contextlib.suppress(StorageError):
                self.discard(but=checkpoint)
                (self._root / checkpoint).write(shard_file(writer), [image])

    def discard(self, but: str | None = None) -> None:
        if self._root is not None:
            with contextlib.suppress(StorageError, FileNotFoundError):
                for entry in self._root.list():
                    if entry.name != but:
                        (self._root / entry.name).delete_all()
