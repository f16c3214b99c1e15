"""What every part of this package asks of Ray."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import ray

UNCONFINED: dict[str, Any] = {"scheduling_strategy": "DEFAULT"}
"""For each task and actor. In a Ray Tune trial, the driver would pass on the trial's placement group."""


def on_node(node_id: str) -> dict[str, str]:
    """A label selector that only this node meets."""
    return {"ray.io/node-id": node_id}


def not_on_nodes(node_ids: Collection[str]) -> dict[str, str]:
    return {"ray.io/node-id": f"!in({','.join(node_ids)})"} if node_ids else {}


def scratch_folder() -> Path:
    """On this node, and as long-lived as the cluster."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name())
