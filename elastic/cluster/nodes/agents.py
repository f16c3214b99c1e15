"""The driver's side of the nodes' agents: a node counts as usable only while its agent answers."""

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ray

from elastic.cluster.nodes.agent import NodeAgent
from elastic.cluster.nodes.census import Node
from elastic.cluster.nodes.memory import CONCURRENCY_GROUPS, RemoteMemory
from elastic.cluster.nodes.ports import refusing
from elastic.cluster.nodes.storage_mark import StorageMark
from elastic.cluster.runtime import UNCONFINED, on_node
from elastic.config.schema import RunConfig
from elastic.errors import ConfigError, TrainingFailedError

_ANSWER_SECONDS = 3.0
_USUAL_ANSWER_SECONDS = 0.02
_RESPAWN_SECONDS = 3.0
_PING_SECONDS = 2.0
_STACK_SECONDS = 8.0
_FAILED_STARTS_TO_GIVE_UP = 3

_log = logging.getLogger(__name__)
_RemoteAgent: Any = ray.remote(num_cpus=0, concurrency_groups=CONCURRENCY_GROUPS, **UNCONFINED)(NodeAgent)


@dataclass
class _Post:
    """An agent's place on a node, and what is known of the agents that have held it."""

    node: Node
    agent: Any = None
    question: Any = None
    """The call to the agent that is not yet answered."""
    asked_at: float = float("-inf")
    ready: bool = False
    heard: bool = False
    """It has answered since `heard_nodes` was last called."""
    problem: str | None = None
    unshared: bool = False
    failed_starts: int = 0
    lent: bool = False
    """Whether workers may have left copies in its memory."""
    listing: Any = None

    @property
    def answers(self) -> bool:
        return self.ready and (self.question is None or time.monotonic() - self.asked_at < _ANSWER_SECONDS)

    def ask(self, question: Any) -> None:
        self.question, self.asked_at = question, time.monotonic()

    def holds_copies(self) -> bool:
        """Yes, until the agent has said that it holds none. It waits for no answer."""
        if self.lent and self.listing is None:
            self.listing = RemoteMemory(self.agent).ask("files")
        elif self.lent and ray.wait([self.listing], timeout=0)[0]:
            listing, self.listing, self.lent = self.listing, None, False
            with contextlib.suppress(ray.exceptions.RayError):
                self.lent = bool(ray.get(listing))
        return self.lent

    def dismiss(self) -> None:
        if self.agent is not None:
            ray.kill(self.agent)
        self.agent, self.question, self.ready, self.lent = None, None, False, False

    def leave_out(self, problem: str) -> None:
        self.problem = problem
        _log.warning("%s %s", self.node.name, problem)
        self.dismiss()


class Agents:
    def __init__(
        self, config: RunConfig, mark: StorageMark, runtime_env: Mapping[str, Any], cwd: str
    ) -> None:
        self._config, self._mark, self._runtime_env, self._cwd = config, mark, runtime_env, cwd
        self._posts: dict[str, _Post] = {}

    def collect(self, nodes: Iterable[Node]) -> None:
        """Take in the answers that have come, given the nodes that are alive. It waits for none."""
        alive = {node.node_id: node for node in nodes}
        for gone in self._posts.keys() - alive.keys():
            self._posts.pop(gone).dismiss()
        for node_id, node in alive.items():
            self._posts.setdefault(node_id, _Post(node))
        _await(self._posts.values(), timeout=0)

    def station(self, wanted: Mapping[str, bool]) -> None:
        """Keep agents on these nodes, and where copies lie. The value says whether workers may run there."""
        for node_id, post in self._posts.items():
            silence = time.monotonic() - post.asked_at
            if node_id not in wanted and not post.holds_copies():
                post.dismiss()
            elif post.agent is None and silence >= _RESPAWN_SECONDS * 2 ** min(post.failed_starts, 5):
                options = {"label_selector": on_node(node_id), "runtime_env": dict(self._runtime_env)}
                post.agent = _RemoteAgent.options(**options).remote(
                    self._config.cluster, self._cwd, wanted[node_id]
                )
                post.ask(post.agent.make_ready.remote(self._mark, self._config))
            elif post.agent and post.question is None and silence >= _PING_SECONDS:
                post.ask(post.agent.is_well.remote())

    def roll_call(self) -> None:
        """Ask every node now, and wait briefly: an answer from before a failure proves nothing."""
        _await(self._posts.values(), timeout=0)
        asked = [post for post in self._posts.values() if post.answers]
        for post in asked:
            post.ask(post.agent.is_well.remote())
        _await(asked, timeout=_USUAL_ANSWER_SECONDS)
        # Ray keeps retrying a call to a node that refuses connections, though that node is surely dead.
        late = [post for post in asked if post.question]
        for post, dead in zip(late, refusing([(one.node.host, one.node.port) for one in late]), strict=True):
            if dead:
                post.leave_out("refuses connections")
        _await(asked, timeout=_ANSWER_SECONDS)

    def await_answer(self, timeout: float) -> None:
        """Sleep until some agent answers."""
        if questions := [post.question for post in self._posts.values() if post.question]:
            ray.wait(questions, timeout=timeout)
        else:
            time.sleep(timeout)

    def answering(self) -> set[str]:
        return {node_id for node_id, post in self._posts.items() if post.answers}

    def heard_nodes(self) -> set[str]:
        """Those whose agent has answered since the last call."""
        heard = {node_id for node_id, post in self._posts.items() if post.heard}
        for node_id in heard:
            self._posts[node_id].heard = False
        return heard

    def ready(self) -> set[str]:
        """Unlike `answering`, this has the nodes that are only slow to answer."""
        return {node_id for node_id, post in self._posts.items() if post.ready}

    def arriving(self) -> set[str]:
        return {at for at, post in self._posts.items() if post.agent and not (post.ready or post.problem)}

    def stationed(self) -> set[str]:
        return {node_id for node_id, post in self._posts.items() if post.agent}

    def problems(self) -> dict[str, str]:
        return {at: f"{post.node.name} {post.problem}" for at, post in self._posts.items() if post.problem}

    def refuse_unfit(self, has_room: bool) -> None:
        """Raise what a user should hear at the start. Later on, such a node is only left out."""
        for post in self._posts.values():
            if post.unshared:
                raise ConfigError(
                    f"storage: {post.node.name} does not see {self._mark.location}; give a path that all "
                    "nodes mount, or an s3:// or gs:// URI"
                )
            if post.failed_starts >= _FAILED_STARTS_TO_GIVE_UP and not has_room:
                raise TrainingFailedError(f"{post.node.name} {post.problem}")

    def take_stacks(self, workers: Mapping[int, tuple[str, int]]) -> dict[int, str]:
        """By rank, given each rank's node and pid. Those on a node that does not answer are missing."""
        calls = {
            rank: agent.take_stack.remote(pid)
            for rank, (at, pid) in workers.items()
            if (agent := self._on(at))
        }
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=_STACK_SECONDS)
        stacks = {}
        for rank, call in calls.items():
            with contextlib.suppress(ray.exceptions.RayError):
                stacks[rank] = ray.get(call, timeout=0)
        return {rank: stack for rank, stack in stacks.items() if stack}

    def lend_memory(self, nodes: Iterable[str]) -> dict[str, RemoteMemory]:
        """For an attempt on these nodes: their memory, and that of the others that may hold copies."""
        posts = {at: post for at, post in self._posts.items() if post.ready}
        for node_id in (taking_part := posts.keys() & set(nodes)):
            posts[node_id].lent, posts[node_id].listing = True, None
        return {
            at: RemoteMemory(post.agent)
            for at, post in posts.items()
            if at in taking_part or (post.lent and post.answers)
        }

    def end_worker(self, node_id: str, pid: int) -> None:
        if agent := self._on(node_id):
            agent.end_worker.remote(pid)

    def close(self) -> None:
        for post in self._posts.values():
            post.dismiss()

    def _on(self, node_id: str) -> Any:
        post = self._posts.get(node_id)
        return post.agent if post and post.answers else None


def _await(posts: Iterable[_Post], timeout: float) -> None:
    asked = {post.question: post for post in posts if post.question}
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=timeout) if asked else ([], [])
    for question in answered:
        post = asked[question]
        try:
            well = ray.get(question)
            post.unshared = not (well or post.ready)
            cause = "does not see the run's folder" if post.unshared else None
        except ray.exceptions.RayError as error:
            well, cause = False, _cause_of_failed_start(error)
        post.question = None
        if well:
            post.ready, post.heard, post.problem, post.failed_starts = True, True, None, 0
        else:
            post.failed_starts += cause is not None
            post.leave_out(cause or "does not answer")


def _cause_of_failed_start(error: Exception) -> str | None:
    """None when the agent or its node has merely gone."""
    raised = isinstance(error, ray.exceptions.RayTaskError | ray.exceptions.RuntimeEnvSetupError)
    if raised or getattr(error, "actor_init_failed", False):
        return f"cannot run elastic: {str(error).strip().splitlines()[-1]}"
    return None
