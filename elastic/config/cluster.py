"""The `cluster` section."""

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from elastic.config.section import Section


def split_spot_endpoint(endpoint: str) -> tuple[str, int | None, str]:
    """Its host, port and path."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
        if url.scheme != "http" or not url.hostname or any(letter <= " " for letter in endpoint):
            raise ValueError
        return url.hostname, url.port, url.path.rstrip("/")
    except ValueError:
        raise ValueError(f"cluster.spot_endpoint is {endpoint!r}; give http://HOST:PORT") from None


class ClusterConfig(Section):
    """How many workers to run, and what to do when they fail. All of it may change between attempts."""

    min_workers: PositiveInt = 1
    """Below this many, the run waits."""
    max_workers: PositiveInt = 1
    """The most workers to use. A step has work for no more of them than it has micro-batches."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`gpu` gives each worker one GPU. `auto` does so if the cluster has any, or can add some."""
    cpus_per_worker: PositiveFloat = 1
    """The CPUs that each worker reserves from Ray."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Custom Ray resources that each worker reserves. They keep workers off the nodes that lack them."""
    max_failures: NonNegativeInt = 10
    """Failures in a row, with no new checkpoint between them, that are retried. Preemptions do not count."""
    lower_micro_batch: bool = True
    """When workers run out of memory twice, amend `train.micro_batch` to about half and go on. Never with
    `train.exact`, or where the loss depends on the micro-batch."""
    hang_timeout: PositiveFloat = 60
    """The fewest seconds without progress that count as a hang. Slow steps lengthen it by themselves."""
    silence_timeout: float = Field(default=8, ge=4)
    """Seconds without an answer from any of a node's processes, after which the node counts as lost."""
    start_timeout: PositiveFloat = 1800
    """Seconds allowed for what has not been timed yet: start-up, the first steps and evaluation, a save."""
    grow_after: NonNegativeFloat = 10
    """Seconds that new capacity must last before the run grows into it."""
    avoid_node_for: NonNegativeFloat = 1800
    """Seconds to do without a node that has failed twice with no checkpoint between. 0 keeps it in use."""
    leave_slow_nodes: bool = True
    """Move off a node whose worker stays slow, when the run would be faster without it."""
    warm_start: bool = True
    """Fork workers from a process on each node that has already imported PyTorch and DeepSpeed."""
    reuse_workers: bool = True
    """Let the workers that survive an attempt join the next in their own processes."""
    spot_notices: Literal["aws", "gcp", "azure"] | None = None
    """The cloud whose spot notices each node watches for, and turns into a drain. Off by default."""
    spot_endpoint: str | None = None
    """Where to ask for notices, in place of that cloud's metadata service."""

    @model_validator(mode="before")
    @classmethod
    def _max_defaults_to_min(cls, given: object) -> object:
        if isinstance(given, dict) and "min_workers" in given and "max_workers" not in given:
            return {**given, "max_workers": given["min_workers"]}
        return given

    @model_validator(mode="after")
    def _is_consistent(self) -> "ClusterConfig":
        if self.min_workers > self.max_workers:
            raise ValueError(
                f"cluster.min_workers ({self.min_workers}) is above cluster.max_workers ({self.max_workers})"
            )
        if self.resources.keys() & {"CPU", "GPU"}:
            raise ValueError("cluster.resources is for custom resources; use cpus_per_worker and device")
        if self.spot_endpoint and not self.spot_notices:
            raise ValueError("cluster.spot_endpoint needs cluster.spot_notices to name the cloud")
        if self.spot_endpoint is not None:
            split_spot_endpoint(self.spot_endpoint)
        return self
