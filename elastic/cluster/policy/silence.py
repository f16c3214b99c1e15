"""Telling a node that has fallen silent from one that is only busy."""

from collections.abc import Collection, Iterable

_LONGEST_GAP_SECONDS = 1.0


class SilenceWatch:
    """A node is silent once none of its processes has answered for `timeout` seconds.

    A worker may hold the GIL that long, and a loaded node is slow, but its idle agent still answers.
    """

    def __init__(self, now: float, nodes: Iterable[str], timeout: float) -> None:
        self._observed_at, self._timeout = now, timeout
        self._silence = dict.fromkeys(nodes, 0.0)

    def observe(self, now: float, heard: Collection[str]) -> list[str]:
        """The silent nodes, given those that have been heard from since the last call."""
        # While the driver itself stood still, nobody was listening.
        listened, self._observed_at = min(now - self._observed_at, _LONGEST_GAP_SECONDS), now
        self._silence = {
            at: 0.0 if at in heard else so_far + listened for at, so_far in self._silence.items()
        }
        return sorted(at for at, seconds in self._silence.items() if seconds >= self._timeout)
