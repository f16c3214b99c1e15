"""Putting a worker's auditor together."""

from functools import partial

from elastic.config.schema import RunConfig
from elastic.ranks import Ranks
from elastic.runs.recorder import Recorder
from elastic.training.audit.auditor import Auditor
from elastic.training.audit.fingerprints import Fingerprinter, Standard
from elastic.training.audit.self_test import SelfTest
from elastic.training.audit.trail import Trail
from elastic.training.host import Host
from elastic.training.policy.guard import Guard
from elastic.training.setup.model import DTYPES
from elastic.training.state import TrainingState
from elastic.training.step.stepper import Stepper


def build_auditor(
    config: RunConfig,
    state: TrainingState,
    stepper: Stepper,
    trail: Trail,
    guard: Guard,
    ranks: Ranks,
    nodes: list[str],
    host: Host,
    recorder: Recorder | None,
) -> Auditor:
    return Auditor(
        stepper=stepper,
        trail=trail,
        ranks=ranks,
        nodes=nodes,
        standard=Standard.of(config),
        fingerprinter=Fingerprinter(state.model, state.engine.stopwatch, config),
        self_test=SelfTest(DTYPES[config.train.precision], ranks.device, state.engine.masters[0].data.device),
        guard=guard,
        alive=partial(host.reached, "audit"),
        recorder=recorder,
    )
