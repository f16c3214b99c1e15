"""Steps with their arithmetic checked. An audit's passes are thrown away, so it changes no bit of the run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from elastic.ranks import Ranks
from elastic.runs.audits import Fingerprint, KnownAnswer
from elastic.runs.recorder import Recorder
from elastic.training.audit.fingerprints import Fingerprinter, Standard, is_finite
from elastic.training.audit.self_test import SelfTest
from elastic.training.audit.trail import Trail
from elastic.training.audit.verdict import Finding, MismatchError, Opinion, judge
from elastic.training.engine.accumulation import Forward
from elastic.training.policy.guard import Guard
from elastic.training.step.passes import Pass
from elastic.training.step.stepper import Flags, Stepper, StepResult, StepSum, Watch, Work

_NODES_FOR_A_MAJORITY = 3
_NOT_REPEATABLE = (
    "audits are off, because no worker gets the same result twice from one micro-batch. The task or the "
    "model keeps state or draws random numbers of its own, or its kernels vary by more than "
    "guard.audit_tolerance. Set guard.audit_every=0 to accept that"
)


@dataclass
class Auditor:
    """Every rank calls it alike."""

    stepper: Stepper
    trail: Trail
    ranks: Ranks
    nodes: Sequence[str]
    """By rank."""
    standard: Standard
    fingerprinter: Fingerprinter
    self_test: SelfTest
    guard: Guard
    alive: Callable[[int], None]
    """A sign of life at a step, so that the longer step is not taken for a hang."""
    recorder: Recorder | None
    _last_work: Work | None = None

    def run(self, step: int, lr: float, flags: Flags) -> StepResult:
        """As `Stepper.run`, or raises MismatchError."""
        if not self.trail.every:
            return self.stepper.run(step, lr, flags)
        work = self._last_work = self.stepper.prepare(step)
        summed = self._sampled(work, flags) if self.trail.is_due(step) else self._plain(work, flags)
        if self.trail.every and self._is_suspicious(step, summed):
            summed = self._repeated(work, flags, summed)
        return self.stepper.apply(summed, lr)

    def before_leaving(self, step: int) -> None:
        """Audit the workers as the attempt ends, since one that then leaves could never be checked."""
        if not (self.trail.every and (work := self._last_work)):
            return
        one = self._from_rank(0, work, 0)
        opinions = self.ranks.gather(self._opinion(work, one))
        if self.ranks.size == 1:
            opinions.append(self._opinion(work, one))
        if judge(opinions, self.nodes, self.standard.agree):
            self._hear_again(replace(work, step=step), one, opinions, known=None)
        elif is_finite(opinions[0].fingerprint):
            self.trail.closed(step)

    def _is_suspicious(self, step: int, summed: StepSum) -> bool:
        """With rollback off a spike blames no data, so noisy data may cost only one repeat in each period."""
        if not summed.is_finite:
            return True
        repeated = self.trail.history.repeated
        is_worth_it = self.guard.rolls_back or not repeated or step - repeated >= self.trail.every
        return is_worth_it and self.guard.is_spike(summed.result.loss, summed.result.source)

    def _plain(self, work: Work, flags: Flags) -> StepSum:
        taken: list[Fingerprint] = []
        summed = self.stepper.sum(work, flags, self._watch(taken, work.passes[: self._wants_answer(work)]))
        self._keep_answer(work, taken)
        return summed

    def _wants_answer(self, work: Work) -> bool:
        """Too few nodes for a majority settle a dispute by going back to a checkpoint, and asking this."""
        few_nodes = self.trail.follows_a_save(work.step) and len(set(self.nodes)) < _NODES_FOR_A_MAJORITY
        return self.ranks.leads and few_nodes

    def _keep_answer(self, work: Work, taken: list[Fingerprint]) -> None:
        if self._wants_answer(work) and is_finite(taken[0]):
            self.trail.history.newest_answer = KnownAnswer(step=work.step, fingerprint=taken[0])

    def _sampled(self, work: Work, flags: Flags) -> StepSum:
        """Every worker computes one worker's micro-batch, which that one then computes for the step."""
        ranks, trail = self.ranks, self.trail
        owner = 0 if trail.follows_a_save(work.step) else work.step // trail.every % ranks.size
        one = self._from_rank(owner, work, 0)
        mine, taken = self._opinion(work, one), list[Fingerprint]()
        summed = self.stepper.sum(work, flags, self._watch(taken, work.passes[: ranks.rank == owner]))
        given = ranks.gather([mine, *(Opinion(owner, real) for real in taken)])
        opinions = [opinion for theirs in given for opinion in theirs]
        known = self._known(work.step, opinions[0].fingerprint)
        if judge(opinions, self.nodes, self.standard.agree, known):
            self.stepper.discard()
            self._hear_again(work, one, opinions, known)
            return self.stepper.sum(work, flags)
        self._keep_answer(work, taken)
        return self._passed(work, summed)

    def _repeated(self, work: Work, flags: Flags, first: StepSum) -> StepSum:
        """The whole step twice more: by other workers, and by the same ones."""
        ranks, agree = self.ranks, self.standard.agree
        distance = ranks.size // 2  # A node's ranks are next to each other.
        self.stepper.discard()
        self.alive(work.step)
        passed, checks, own = self.self_test.passes(), list[Fingerprint](), list[Fingerprint]()
        theirs = ranks.pass_on([*map(_copied, work.passes)], distance)
        self.stepper.rehearse(theirs, work.counts, self._watch(checks, theirs))
        self.alive(work.step)
        again = self.stepper.sum(work, flags, self._watch(own, work.passes))
        checker = (ranks.rank + distance) % ranks.size
        disputes = [
            (number, [Opinion(ranks.rank, mine, passed), Opinion(checker, check)])
            for number, (mine, check) in enumerate(zip(own, ranks.pass_on(checks, -distance), strict=True))
            if not (passed and agree(mine, check))
        ]
        if disputed := [one for found in ranks.gather(disputes[:1]) for one in found]:
            number, opinions = disputed[0]
            self.stepper.discard()
            self._hear_again(work, self._from_rank(opinions[0].rank, work, number), opinions, known=None)
            return self.stepper.sum(work, flags)
        self._check_repeat(work.step, first, again)
        if again.is_finite:
            self.trail.history.repeated = work.step
        return self._passed(work, again)

    def _check_repeat(self, step: int, first: StepSum, again: StepSum) -> None:
        """A fault that struck once. A loss shows whose it was, and the sum of all gradients does not."""
        changed = np.flatnonzero(~self.standard.repeats(first.losses, again.losses).all(axis=1))
        if culprits := sorted({index % self.ranks.size for index in changed.tolist()}):
            raise MismatchError(step, Finding("it gave two losses for one micro-batch", tuple(culprits)))
        norms = (np.array(one.magnitudes.gradient_norm) for one in (first, again))
        if not self.standard.repeats(*norms):
            raise MismatchError(step, Finding("the step gave another gradient when it was computed again"))

    def _hear_again(self, work: Work, one: Pass, opinions: list[Opinion], known: Fingerprint | None) -> None:
        """Get a further opinion from every worker. It returns only if no machine is at fault."""
        opinions = opinions + self.ranks.gather(self._opinion(work, one))
        finding = judge(opinions, self.nodes, self.standard.agree, known)
        if finding and finding.none_repeats and not self.trail.history.audited:
            self.trail.every = 0
            if self.recorder:
                self.recorder.notice(_NOT_REPEATABLE, "warning")
        elif finding:
            raise MismatchError(work.step, finding)

    def _passed(self, work: Work, summed: StepSum) -> StepSum:
        """Workers that agree only that a result is not finite have shown little."""
        if summed.is_finite:
            self.trail.passed(work.step)
        return replace(summed, result=replace(summed.result, audited=True))

    def _known(self, step: int, now: Fingerprint) -> Fingerprint | None:
        """An amendment may have changed the question since."""
        known = self.trail.known_answer
        if known and known.step == step and known.fingerprint.question == now.question:
            return known.fingerprint
        return None

    def _from_rank(self, owner: int, work: Work, number: int) -> Pass:
        return self.ranks.value_of(_copied(work.passes[number]), owner)

    def _opinion(self, work: Work, asked: Pass) -> Opinion:
        self.alive(work.step)
        passed, taken, passes = self.self_test.passes(), list[Fingerprint](), [_copied(asked)]
        self.stepper.rehearse(passes, work.counts, self._watch(taken, passes))
        self.alive(work.step)
        return Opinion(self.ranks.rank, taken[0], passed)

    def _watch(self, taken: list[Fingerprint], passes: Sequence[Pass]) -> Watch:
        def watch(one: Pass, forward: Forward) -> AbstractContextManager[Forward]:
            wanted = any(one is other for other in passes)
            return self.fingerprinter.watching(taken, one, forward) if wanted else nullcontext(forward)

        return watch


def _copied(one: Pass) -> Pass:
    """On the host, so that it can be sent; and apart, since a task may change its batch in place."""
    return replace(one, batch=tree_map_only(Tensor, lambda field: field.to("cpu", copy=True), one.batch))
