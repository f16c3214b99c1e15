"""What a node's process imports, which is little, so that it starts at once."""

from multiprocessing.managers import BaseManager

from elastic.checkpoint.memory.node import NodeMemory

KEY = b"test"
_held = []


def _memory(room=None):
    if not _held:
        _held.append(NodeMemory())
        if room is not None:
            _held[0].room = lambda: room
    return _held[0]


class NodeServer(BaseManager):
    pass


NodeServer.register("memory", _memory)
