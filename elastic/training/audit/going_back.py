"""Answering a failed audit: rewind to the checkpoint that is known to be clean."""

from collections.abc import Sequence

from elastic.checkpoint.catalog import Catalog
from elastic.errors import TrainingFailedError
from elastic.runs.audits import Mismatch
from elastic.runs.events import Rewound
from elastic.runs.writer import Writer
from elastic.training.audit.trail import Trail
from elastic.training.audit.verdict import Finding, MismatchError

_RANKS_SHOWN = 4


def record_mismatch(
    catalog: Catalog, writer: Writer, trail: Trail, nodes: Sequence[str], error: MismatchError
) -> Rewound:
    """The rewind takes later checkpoints and copies in memory off the lineage, so none can be restored."""
    finding, clean = error.finding, trail.history.clean
    what = _describe(error.step, finding, nodes)
    sound = [checkpoint.step for checkpoint in catalog.survey().lineage if checkpoint.step <= clean]
    if clean and not sound:
        raise TrainingFailedError(
            f"{what}. The checkpoint of step {clean}, the last known to be clean, is gone or damaged. "
            "Replace the machine, then choose where to go on from with `elastic rewind`."
        )
    step, answer = max(sound, default=0), trail.history.clean_answer
    mismatch = Mismatch(
        step=error.step,
        culprits=sorted({nodes[rank] for rank in finding.culprits}),
        suspects=sorted({nodes[rank] for rank in finding.suspects}),
        known_answer=answer if answer and answer.step == step + 1 else None,
    )
    rewound = Rewound(attempt=writer.attempt, step=step, automatic=True, cause=what, mismatch=mismatch)
    catalog.run.append(rewound, writer.generation)
    return rewound


def _describe(step: int, finding: Finding, nodes: Sequence[str]) -> str:
    if not finding.culprits:
        return f"the audit of step {step} failed: {finding.evidence}"
    named = [f"rank {rank} on node {nodes[rank][:8]}" for rank in finding.culprits[:_RANKS_SHOWN]]
    who = " and ".join(named + ["others"] * (len(finding.culprits) > _RANKS_SHOWN))
    return f"{who} computed wrongly at step {step}: {finding.evidence}"
