"""What a run remembers beside its tensors. It is saved with the weights, and rolls back with them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)


class RunState:
    """Named parts, each of which contributes its JSON. Rank 0's are the ones that are stored."""

    def __init__(self, restored: Mapping[str, Any]) -> None:
        self.restored = restored
        """The parts as they were at the step that the attempt starts from."""
        self._parts: dict[str, Callable[[], Any]] = {}

    def add(self, name: str, dump: Callable[[], Any]) -> None:
        """`dump` returns JSON that later steps will not change, or None to store nothing."""
        self._parts[name] = dump

    def part(self, name: str, model: type[M]) -> M:
        """The part as it was restored. Change it in place, and the changes are saved."""
        part = model(**self.restored.get(name, {}))
        self.add(name, part.model_dump)
        return part

    def dump(self) -> dict[str, Any]:
        return {name: value for name, dump in self._parts.items() if (value := dump()) is not None}
