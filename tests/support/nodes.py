"""Nodes with no Ray: each is a process that holds a real `NodeMemory`, and can be killed."""

import contextlib
import os
import threading
from multiprocessing import get_context
from multiprocessing.managers import BaseManager

import torch.distributed as dist

from elastic.checkpoint.memory.format import IMAGE_OFFSET, Header
from elastic.training.local import LocalHost
from tests.support.node_server import KEY, NodeServer


class Connection:
    """It connects for each call, so it can be pickled, and fails as a call to a dead node does."""

    def __init__(self, address):
        self.address = address

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)

        def call(*arguments):
            client = NodeServer(self.address, KEY)
            client.connect()
            return getattr(client.memory(), method)(*arguments)

        return call


class Nodes(contextlib.AbstractContextManager):
    def __init__(self, names, room=None):
        self._servers: dict[str, BaseManager] = {}
        for name in names:
            self._servers[name] = NodeServer(authkey=KEY, ctx=get_context("spawn"))
            self._servers[name].start()
            self._servers[name].memory(room)
        self.memories = {name: Connection(server.address) for name, server in self._servers.items()}

    def __exit__(self, *exception):
        self.lose(*self._servers)

    def lose(self, *names):
        for name in names:
            server = self._servers.pop(name)
            server._process.kill()
            server.join()

    def headers(self, node):
        """Those of its whole copies, by path."""
        files = self.memories[node].files().values()
        return {file.path: header for file in files if (header := Header.decode(file.header))}

    def flip_a_bit(self, node, step, writer):
        (path,) = [at for at, one in self.headers(node).items() if (one.step, one.writer) == (step, writer)]
        with open(path, "r+b") as file:
            place = IMAGE_OFFSET + self.headers(node)[path].image_bytes // 2
            byte = os.pread(file.fileno(), 1, place)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1]), place)

    def host(self, placement, *faults, stall_saves_from=None, hand_over_at=None):
        """`placement` names each rank's node."""
        return NodeHost(self.memories, placement, faults, stall_saves_from, hand_over_at)


class NodeHost(LocalHost):
    def __init__(self, memories, placement, faults, stall_saves_from, hand_over_at):
        super().__init__(faults)
        self.memories, self.placement = memories, placement
        self._stall_saves_from, self._hand_over_at, self._step = stall_saves_from, hand_over_at, 0

    @property
    def node_id(self):
        return self.placement[dist.get_rank()]

    def wants_handover(self):
        return self._step == self._hand_over_at

    def reached(self, phase, step):
        self._step = step if phase == "step" else self._step
        if phase == "save.shard_written" and step >= (self._stall_saves_from or float("inf")):
            threading.Event().wait()
        super().reached(phase, step)
