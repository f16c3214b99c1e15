"""How Ray Train's workers become a `torch.distributed` process group.

Ray's own backend joins the group before the training function starts, where a fault ends the whole `fit()`,
and it waits 30 s on a dead peer as it leaves. This one only agrees on an address. The workers join in their
training threads, so a fault there is like any other.
"""

import contextlib
import os
import socket
import uuid
from typing import Any

import psutil
import ray
import ray.train
import ray.train.torch
import torch.distributed
from ray.train.backend import Backend

from elastic.cluster.runtime import scratch_folder
from elastic.cluster.worker.position import leave_faults_to_the_driver
from elastic.cluster.worker.seat import DEVICE_VARIABLE
from elastic.ranks import COLLECTIVE_TIMEOUT

_RENDEZVOUS_VARIABLE = "ELASTIC_RENDEZVOUS"
_LOOPBACK = ("127.0.0.1", "::1")


class _Rendezvous(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(_prepare, address=worker_group.execute_single(0, _choose_address))


class RendezvousConfig(ray.train.torch.TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Rendezvous

    @property
    def train_func_context(self) -> Any:
        """Ray's would choose a GPU, and does not know the seat's."""
        return contextlib.nullcontext


def join_process_group() -> None:
    leave_faults_to_the_driver()
    torch.distributed.init_process_group(
        backend="nccl" if DEVICE_VARIABLE in os.environ else "gloo",
        init_method=os.environ[_RENDEZVOUS_VARIABLE],
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=COLLECTIVE_TIMEOUT,
    )


def bind_gloo(node_ip: str) -> None:
    """Gloo would go by the machine's name, which Debian and Ubuntu map to an address on loopback."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(one.address.partition("%")[0] == node_ip for one in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _choose_address() -> str:
    host = ray.util.get_node_ip_address()
    if host in _LOOPBACK:
        # The cluster is one machine. PyTorch's TCP store would listen on every interface, and ask DNS.
        return f"file://{scratch_folder()}/elastic-rendezvous-{uuid.uuid4().hex}"
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server(("", 0), family=family) as probe:
        return f"tcp://{shown}:{probe.getsockname()[1]}"


def _prepare(address: str) -> None:
    context = ray.train.get_context()
    places = {
        "RANK": context.get_world_rank(),
        "WORLD_SIZE": context.get_world_size(),
        # DeepSpeed takes this for the GPU's number.
        "LOCAL_RANK": os.environ.get(DEVICE_VARIABLE, context.get_local_rank()),
        "LOCAL_WORLD_SIZE": context.get_local_world_size(),
        "NODE_RANK": context.get_node_rank(),
    }
    os.environ.update({name: str(value) for name, value in places.items()} | {_RENDEZVOUS_VARIABLE: address})
    bind_gloo(ray.util.get_node_ip_address())
