"""Saving: a short copy on the training thread, then checksums, writes and the commit in the background."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from elastic.checkpoint.catalog import ASSETS, Catalog
from elastic.checkpoint.digest import partial_digest, state_digest
from elastic.checkpoint.layout import LAYOUT
from elastic.checkpoint.manifest import (
    MANIFEST,
    Contents,
    Manifest,
    Probe,
    checkpoint_name,
    checksum,
    read_checked,
)
from elastic.checkpoint.node_copy import NodeCopy
from elastic.checkpoint.pieces import Piece
from elastic.checkpoint.shard import Shard, ShardIndex, index_file, shard_file
from elastic.checkpoint.snapshot import Snapshot, layout_of
from elastic.errors import DamagedCheckpointError, DivergedError, StorageError
from elastic.ranks import Ranks
from elastic.runs.parallel import cpu_seconds, fulfil, in_background, in_parallel
from elastic.runs.recorder import Recorder
from elastic.runs.storage import Folder
from elastic.runs.writer import Writer

T = TypeVar("T")
_RETRY_WAITS = (0.5, 2.0)


@dataclass(frozen=True)
class Saved:
    name: str
    contents: Contents
    cpu_seconds: float
    """What the background work cost this rank."""
    seconds: float
    """From the snapshot to the end."""


@dataclass(frozen=True)
class _Save:
    folder: Folder
    contents: Contents
    shares: list[Piece]
    snapshot: Snapshot
    probe: Future[Probe]
    began: float


@dataclass(frozen=True)
class _Written:
    index_checksum: str
    size: int
    digest: int


class AsyncSaver:
    """At most one save is in flight. Every rank makes the same calls in the same order."""

    def __init__(
        self,
        catalog: Catalog,
        writer: Writer,
        assets: Mapping[str, bytes],
        recorder: Recorder | None,
        reached: Callable[..., None],
    ) -> None:
        self._catalog, self._writer, self._recorder, self._reached = catalog, writer, recorder, reached
        self._ranks = Ranks.everyone(private=True)
        self._files = {ASSETS + name: data for name, data in assets.items()} if self._ranks.leads else {}
        """What rank 0 writes beside its shard."""
        self._node_copy = NodeCopy(catalog.run)
        self._snapshot: Snapshot | None = None
        self._has_layout = False
        self._flight: Future[Saved] | None = None
        if recorder and writer.attempt == 1:
            threading.Thread(target=_warn_of_deletion, args=(catalog.folder, recorder), daemon=True).start()

    @property
    def in_flight(self) -> bool:
        return self._flight is not None

    @property
    def writing(self) -> bool:
        return self._flight is not None and not self._flight.done()

    @property
    def uploads(self) -> bool:
        return self._catalog.folder.local_path is None

    def start(
        self,
        contents: Contents,
        pieces: Sequence[Piece],
        probe: Callable[[], Probe],
        taken: Snapshot | None = None,
    ) -> None:
        """`probe` is called in this thread once the shard is on its way. Only the manifest needs it.

        `taken` is a snapshot of the pieces that stays as it is until the save is finished.
        """
        assert self._flight is None, "the last save must be finished first"
        shares = [piece.share(self._ranks) for piece in pieces]
        self._node_copy.stop()
        if taken is None:
            taken = self._snapshot = self._snapshot or Snapshot(shares)
            taken.take(shares)
        folder = self._catalog.folder / checkpoint_name(contents.step, contents.attempt)
        save = _Save(folder, contents, shares, taken, Future(), time.monotonic())
        self._flight = in_background(partial(self._save, save), "elastic-save")
        fulfil(save.probe, probe)
        save.probe.result()

    def settle(self) -> None:
        """Return once the state may be changed."""
        if self._snapshot is not None:
            self._snapshot.settle()

    def finish(self) -> Saved:
        """Wait for the save in flight. Its failure is raised here, on every rank."""
        assert self._flight is not None
        flight, self._flight = self._flight, None
        return flight.result()

    def _save(self, save: _Save) -> Saved:
        name, contents, cpu_began = save.folder.name, save.contents, cpu_seconds()
        save.snapshot.settle()
        self._reached("save.begin", contents.step)
        self._node_copy.begin(name, contents.parent, self._ranks.rank, save.snapshot.image)
        if not self._has_layout:
            layout = layout_of(save.shares, self._ranks)
            self._files |= {LAYOUT: layout} if self._ranks.leads else {}
            self._has_layout = True
        written = self._together(contents, partial(self._write, save))
        self._reached("save.shards_gathered", contents.step)
        self._together(contents, partial(self._commit, save, written), leader_only=True)
        self._reached("save.committed", contents.step)
        self._node_copy.committed(name)
        return Saved(name, contents, cpu_seconds() - cpu_began, time.monotonic() - save.began)

    def _together(self, contents: Contents, work: Callable[[], T], leader_only: bool = False) -> list[T]:
        """Every rank's result. Those that fail on storage try again, and a last failure is raised on all."""
        result: T | Exception | None = None
        pending = self._ranks.leads or not leader_only
        for wait in (*_RETRY_WAITS, None):
            if pending:
                try:
                    result, pending = work(), False
                except DamagedCheckpointError as error:
                    result = StorageError(f"storage did not keep what was written: {error}")
                except Exception as error:
                    result = error
            results = self._ranks.gather(result)
            failure = next((one for one in results if isinstance(one, Exception)), None)
            if failure is None:
                break
            if wait is None or not isinstance(failure, StorageError):
                raise failure
            if self._recorder:
                self._recorder.notice(f"saving step {contents.step} failed, retrying: {failure}", "warning")
            time.sleep(wait)
        return results  # type: ignore[return-value]

    def _write(self, save: _Save) -> _Written:
        """Older checkpoints are deleted on the strength of this one, so all that it writes is checked."""
        folder, snapshot, rank = save.folder, save.snapshot, self._ranks.rank
        if key := snapshot.first_non_finite():
            raise DivergedError(
                f"{key} is not finite at {folder.name}, so it was not saved; the last checkpoint is sound"
            )
        jobs: list[Callable[[], Any]] = [
            partial(folder.write, shard_file(rank), [snapshot.image]),
            partial(_write_index, folder, rank, snapshot),
            partial(partial_digest, snapshot.pieces),
            *(partial(_write_checked, folder, name, data) for name, data in self._files.items()),
        ]
        confirmed, index_checksum, digest, *_ = in_parallel(lambda job: job(), jobs, folder.connections)
        self._reached("save.shard_written", save.contents.step)
        if not confirmed:
            Shard(folder, rank, index_checksum).verify()
        return _Written(index_checksum, len(snapshot.image), digest)

    def _commit(self, save: _Save, written: list[_Written]) -> None:
        folder, contents = save.folder, save.contents
        sizes = {entry.name: entry.size for entry in folder.list()}
        for rank, shard in enumerate(written):
            if sizes.get(shard_file(rank)) != shard.size:
                raise StorageError(
                    f"rank 0 does not see what rank {rank} wrote to {folder.location}; "
                    "storage must be shared by all nodes"
                )
        manifest = Manifest(
            **dict(contents),
            probe=save.probe.result(),
            time=time.time(),
            seconds=time.monotonic() - save.began,
            digest=state_digest((shard.digest for shard in written), save.shares, contents.optimizer),
            size=sum(shard.size for shard in written),
            indexes=[shard.index_checksum for shard in written],
            files={name: checksum(data) for name, data in self._files.items()},
        )
        if self._recorder:
            self._recorder.flush()
        self._catalog.run.check_writer(*self._writer)
        folder.write(MANIFEST, manifest.encode())
        self._catalog.commits.note(manifest)
        if self._recorder:
            score = "" if contents.eval_loss is None else f", eval loss {contents.eval_loss:.4f}"
            self._recorder.notice(f"saved step {contents.step}{score}")


def _write_index(folder: Folder, rank: int, snapshot: Snapshot) -> str:
    index = ShardIndex.of(snapshot.image, snapshot.offsets).model_dump_json().encode()
    _write_checked(folder, index_file(rank), index)
    return checksum(index)


def _write_checked(folder: Folder, name: str, data: bytes) -> None:
    if not folder.write(name, data):
        read_checked(folder, name, checksum(data))


def _warn_of_deletion(folder: Folder, recorder: Recorder) -> None:
    if warning := folder.deletion_warning():
        recorder.notice(warning, "warning")
