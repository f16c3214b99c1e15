"""One writer at a time.

Whoever creates the next numbered claim holds the run. Timing only decides when it is polite to try:
safety comes from `Run.check_writer`, which refuses every generation but the newest.
"""

import logging
import threading
import time
from contextlib import suppress
from typing import Self

from elastic.errors import ElasticError, RunHeldError, StorageError
from elastic.runs import holders
from elastic.runs.events import Discarded, Extended, Rewound, RunEnded
from elastic.runs.holders import Holder, Renewal
from elastic.runs.run import Run
from elastic.runs.stores.local import remove_abandoned_drafts

log = logging.getLogger(__name__)

EXPIRY = 20.0
"""Seconds of silence after which a holder counts as dead."""
HELD = "is held by"
"""In the refusal of a second driver, where `elastic submit` looks for it."""
_BEATS_PER_EXPIRY = 10
_ABANDONED_AFTER = 600.0


class Lease:
    """Held from `acquire` until `release`, or the end of its `with` block."""

    def __init__(self, run: Run, holder: Holder, expiry: float) -> None:
        self.generation = holder.generation
        self.lost = False
        """Whether another driver has been seen to take the run over."""
        self.trouble = ""
        """Why the holder could not record how it ended. The release passes this on to `elastic status`."""
        self._run, self._holder = run, holder
        self._created: float | None = None
        """When the run was, once it exists. It tells the run from a new one in its place."""
        self._interval = expiry / _BEATS_PER_EXPIRY
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_alive, name="elastic-lease", daemon=True)
        self._thread.start()

    @classmethod
    def acquire(cls, run: Run, *, expiry: float = EXPIRY, takes_amendments: bool = False) -> "Lease":
        """Take the run, waiting up to `expiry` for a silent holder. Raises RunHeldError for a live one."""
        run.check_journal()
        generation = run.newest_generation()
        while True:
            if generation and not _left_with_no_claim(run, generation):
                _wait_until_vacant(run, generation, expiry)
            generation += 1
            if holders.claim(run.folder, holder := Holder.this_process(generation, takes_amendments)):
                break
        lease = cls(run, holder, expiry)
        if path := run.folder.local_path:
            # It walks every file that the run has, which a restart must not wait for.
            threading.Thread(
                target=remove_abandoned_drafts, args=(path, _ABANDONED_AFTER), daemon=True
            ).start()
        return lease

    def release(self) -> None:
        self._released.set()
        # With storage down the release cannot be written, and the lease expires instead.
        self._thread.join(EXPIRY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def _keep_alive(self) -> None:
        count, failing = 0, False
        while not self.lost:
            count += 1
            try:
                self._beat(Renewal(count=count))
                failing = False
            except StorageError as error:
                if not failing:
                    (self._run.warn or log.info)(
                        f"cannot write to {self._run.location}: {holders.cause_of(error)}. "
                        "Nothing is saved until that is mended"
                    )
                failing = True
            except ElasticError as error:  # Damage, which the holder meets for itself.
                log.info("%s", error)
            if self._released.wait(self._interval):
                with suppress(ElasticError):
                    self._beat(Renewal(count=count + 1, released=True, trouble=self.trouble))
                return

    def _beat(self, beat: Renewal) -> None:
        run = self._run
        newest = holders.newest_generation(run.folder, self.generation)
        if newest < self.generation and self._is_same_run():
            newest = run.history().generation
            if newest <= self.generation:
                holders.claim(run.folder, self._holder)
                run.note_damage(f"{run.folder / 'lease'} lost this driver's claim, which is made again")
                newest = holders.newest_generation(run.folder)
        self.lost = newest > self.generation
        # Writing would bring back a folder that was deleted, or fill an empty mount point.
        if newest == self.generation:
            holders.write_heartbeat(run.folder, self.generation, beat)
            if self._created is None and (record := run.record()):
                self._created = record.created

    def _is_same_run(self) -> bool:
        record = self._run.record()
        return record is not None and self._created in (None, record.created)


def lease_holder(run: Run, newest: int | None = None) -> Holder | None:
    """Who holds the run now, if anyone. It does not wait, so it trusts the holder's clock."""
    generation = run.newest_generation() if newest is None else newest
    holder = holders.read_holder(run.folder, generation) if generation else None
    if holder is None or holder.is_known_dead():
        return None
    beat = holders.read_heartbeat(run.folder, generation)
    if beat and beat.released:
        return None
    return holder if time.time() - (beat.time if beat else holder.acquired) < EXPIRY else None


def lease_trouble(run: Run, generation: int) -> str:
    """Why that generation's holder cannot write, or could not when it let go. Empty if all was well."""
    beat = holders.read_heartbeat(run.folder, generation)
    return beat.trouble if beat else ""


class LeaseWatch:
    """Unlike `lease_holder`, this goes by our own clock, so it takes `expiry` to give a silent holder up."""

    def __init__(self, run: Run, expiry: float = EXPIRY) -> None:
        self.generation = 0
        self.saw_life = False
        """Whether the heartbeat has moved between two looks."""
        self._run, self._expiry = run, expiry
        self._beat: Renewal | None = None
        self._changed_at = 0.0

    def may_be_held(self) -> bool:
        folder = self._run.folder
        generation = holders.newest_generation(folder, self.generation)
        if not generation:
            return False
        holder, beat = holders.read_holder(folder, generation), holders.read_heartbeat(folder, generation)
        if (generation, beat) != (self.generation, self._beat):
            self.saw_life = self.generation > 0
            self.generation, self._beat, self._changed_at = generation, beat, time.monotonic()
        if (beat and beat.released) or (holder and holder.is_known_dead()):
            return False
        return time.monotonic() - self._changed_at < self._expiry


def _left_with_no_claim(run: Run, generation: int) -> bool:
    """Whether the claim has been deleted, and the journal shows that its holder had done its work."""
    history = run.history()
    last = history.summary.standing[-1] if history.generation == generation else None
    was_done = isinstance(last, RunEnded | Extended | Discarded) or (
        isinstance(last, Rewound) and not last.automatic
    )
    return was_done and holders.read_holder(run.folder, generation) is None


def _wait_until_vacant(run: Run, generation: int, expiry: float) -> None:
    """Watch the heartbeat by our own clock, so that a holder with a wrong one is not robbed."""
    holder = holders.read_holder(run.folder, generation)
    first = beat = holders.read_heartbeat(run.folder, generation)
    interval = expiry / _BEATS_PER_EXPIRY
    # A heartbeat that is old by its own account needs only a short look to rule out a slow clock.
    age = time.time() - first.time if first else 0
    deadline = time.monotonic() + min(expiry, max(expiry - age, 4 * interval))
    while not (beat and beat.released) and not (holder and holder.is_known_dead()):
        if beat is not None and beat != first:
            holder = holder or holders.read_holder(run.folder, generation)
            raise RunHeldError(
                f"{run.location} {HELD} {holder or 'another driver'}; wait for it, or end it with "
                f"`elastic stop {run.location}`"
            )
        if time.monotonic() >= deadline:
            return
        time.sleep(interval / 4)
        beat = holders.read_heartbeat(run.folder, generation)
