"""Which nodes have failed the run, and which to do without."""

from collections import Counter

_STRIKES_TO_SHUN = 2


class Strikes:
    def __init__(self, shun_for: float) -> None:
        self._shun_for = shun_for
        self.total: Counter[str] = Counter()
        self._since_progress: Counter[str] = Counter()
        self._spells: Counter[str] = Counter()
        self._shunned_until: dict[str, float] = {}
        self.barred: set[str] = set()
        """Not used even to reach the minimum, as a node that is only shunned is."""

    def blame(self, node_id: str, now: float) -> None:
        self.total[node_id] += 1
        self._since_progress[node_id] += 1
        if self._since_progress[node_id] >= _STRIKES_TO_SHUN:
            self._spells[node_id] += bool(self._shun_for) and not self.is_shunned(node_id, now)
            self.shun(node_id, now + self._shun_for * 2 ** (self._spells[node_id] - 1))

    def shun(self, node_id: str, until: float) -> None:
        self._shunned_until[node_id] = max(until, self._shunned_until.get(node_id, until))

    def bar(self, node_id: str) -> None:
        self.barred.add(node_id)

    def pardon(self, node_id: str) -> None:
        self._shunned_until.pop(node_id, None)

    def note_progress(self) -> None:
        """A node that is shunned stays so: the run may have moved only because it was left out."""
        self._since_progress.clear()

    def is_shunned(self, node_id: str, now: float) -> bool:
        return now < self._shunned_until.get(node_id, float("-inf"))
