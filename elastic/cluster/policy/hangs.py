"""Telling a hang from slow work."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, replace

from elastic.config.cluster import ClusterConfig

SLOWDOWN_ALLOWED = 5
"""A phase may take this many times its slowest recent run."""
_RECENT = 32
_RUNS_TO_TRUST = {"step": 3, "evaluate": 1, "snapshot": 1}
"""The first steps allocate and compile. The other phases wait on storage, whose past says little."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's latest sign of life."""

    beats: int
    phase: str
    step: int
    slowest: float
    """The longest that this phase has lately taken."""
    timed: bool
    """Whether `slowest` can be trusted."""
    slow: tuple[tuple[int, float], ...] = ()
    """From rank 0: each rank that stays slow, and how many times as long it takes."""


class PhaseTimer:
    """Turns a worker's passage through its phases into heartbeats."""

    def __init__(self) -> None:
        self._durations: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self._began: float | None = None
        self._heartbeat = Heartbeat(0, "start", 0, 0.0, False)

    @property
    def heartbeat(self) -> Heartbeat:
        return self._heartbeat

    def begin(self, now: float, phase: str, step: int) -> Heartbeat:
        if phase == "audit":  # Part of a step, and held to its limit.
            return self.beat()
        self.end(now)
        self._began = now
        recent = self._durations[phase]
        timed = len(recent) >= _RUNS_TO_TRUST.get(phase, _RECENT + 1)
        self._heartbeat = replace(
            self.beat(), phase=phase, step=step, slowest=max(recent, default=0.0), timed=timed
        )
        return self._heartbeat

    def end(self, now: float) -> None:
        if self._began is not None:
            self._durations[self._heartbeat.phase].append(now - self._began)
        self._began = None

    def beat(self) -> Heartbeat:
        """Progress that is not a new phase of the training thread, such as that of a background save."""
        self._heartbeat = replace(self._heartbeat, beats=self._heartbeat.beats + 1)
        return self._heartbeat

    def note_slow(self, slowdowns: Mapping[int, float]) -> None:
        self._heartbeat = replace(self._heartbeat, slow=tuple(slowdowns.items()))


def allowance(heartbeat: Heartbeat | None, cluster: ClusterConfig) -> float:
    """Seconds that a worker may stay where it is."""
    floor = (
        cluster.hang_timeout
        if heartbeat and heartbeat.timed
        else max(cluster.start_timeout, cluster.hang_timeout)
    )
    return max(floor, SLOWDOWN_ALLOWED * heartbeat.slowest if heartbeat else 0)


@dataclass(frozen=True)
class Hang:
    seconds: float
    silent: tuple[int, ...]
    """Ranks whose process no longer answers: frozen, or cut off."""


class HangWatch:
    """Fed each poll of the workers. Ranks wait for each other, so progress by any is progress by all."""

    def __init__(self, now: float, workers: int, cluster: ClusterConfig) -> None:
        self._cluster = cluster
        self._moved_at = now
        self._observed_at = now
        self._answered_at = dict.fromkeys(range(workers), now)
        self.heartbeats: dict[int, Heartbeat] = {}

    def observe(self, now: float, answers: Mapping[int, Heartbeat]) -> Hang | None:
        if now - self._observed_at > self._cluster.hang_timeout / 2:
            # Nobody was asking: this machine slept, or the workers had yet to start. That is no evidence.
            self._moved_at = now
            self._answered_at = dict.fromkeys(self._answered_at, now)
        self._observed_at = now
        for rank, heartbeat in answers.items():
            self._answered_at[rank] = now
            if heartbeat != self.heartbeats.get(rank):
                self._moved_at = now
            self.heartbeats[rank] = heartbeat
        silence = {rank: now - at for rank, at in self._answered_at.items()}
        silent = tuple(rank for rank, seconds in silence.items() if seconds > self._cluster.hang_timeout / 2)
        # What a silent rank last said is out of date: the others know better where the group is.
        witnesses = [rank for rank in silence if rank not in silent] or silent
        limit = max(allowance(self.heartbeats.get(rank), self._cluster) for rank in witnesses)
        # However slow the phase, a live process answers polls, short of one call that holds the GIL.
        mute = max(silence.values()) > SLOWDOWN_ALLOWED * self._cluster.hang_timeout
        if mute or now - self._moved_at > limit:
            return Hang(max(now - self._moved_at, *silence.values()), silent)
        return None
