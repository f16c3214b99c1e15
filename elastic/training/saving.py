"""The loop's side of a save: what goes into it, when to wait for it, and telling the host."""

import time

from elastic.checkpoint.manifest import Contents, Retention
from elastic.checkpoint.save import Saver
from elastic.runs.writer import Writer
from elastic.training.cadence import Cadence
from elastic.training.evaluation import Score, finite
from elastic.training.guard import Guard
from elastic.training.host import Commit, Host
from elastic.training.model import ties
from elastic.training.probe import Prober
from elastic.training.scores import Scoreboard
from elastic.training.state import TrainingState


class Saves:
    def __init__(
        self,
        saver: Saver,
        state: TrainingState,
        prober: Prober,
        cadence: Cadence,
        host: Host,
        writer: Writer,
        parent: str | None,
    ) -> None:
        self._saver, self._state, self._prober, self._cadence = saver, state, prober, cadence
        self._host, self._writer, self._parent = host, writer, parent
        self._blocked = 0.0

    def flags(self) -> tuple[bool, bool]:
        """Whether this rank is still writing, and whether by rank 0's clock it is time to save."""
        return self._saver.writing, self._state.runner.ranks.leads and self._cadence.time_to_save(time.time())

    def begin(
        self, step: int, score: Score | None, ranked: bool, scoreboard: Scoreboard, guard: Guard
    ) -> None:
        """Wait for the save in flight, then copy the state. The rest happens in the background."""
        self.finish(step)
        self._host.reached("snapshot", step)
        began, state = time.perf_counter(), self._state
        policy = state.runner.task.config.checkpoint
        contents = Contents(
            step=step,
            attempt=self._writer.attempt,
            generation=self._writer.generation,
            parent=self._parent,
            eval_loss=finite(score.loss) if score else None,
            eval_losses={name: finite(loss) for name, loss in score.by_set.items()} if score else {},
            ranked=ranked,
            retention=Retention(
                keep_best=policy.keep_best,
                keep_last=policy.keep_last,
                keep_every=policy.keep_every,
                sound_step=guard.sound_step(step),
            ),
            optimizer=state.scalars(),
            run_state={"standing": scoreboard.standing.model_dump(), "guard": guard.history.model_dump()},
            ties=ties(state.model),
            base=state.base,
            probe=self._prober.take(),
        )
        self._saver.start(contents, state.pieces())
        self._blocked = time.perf_counter() - began
        self._cadence.save_began(time.time())

    def settle(self) -> None:
        """Return once the state may be changed. On a GPU, this is where the copy holds training up."""
        began = time.perf_counter()
        self._saver.settle()
        self._blocked += time.perf_counter() - began

    def finish(self, step: int) -> None:
        """Wait for the save in flight, if there is one, and report it. Every rank must call this together."""
        if not self._saver.in_flight:
            return
        if self._saver.writing:
            self._host.reached("wait_for_save", step)
        saved = self._saver.finish()
        self._parent = saved.name
        # On a CPU, the background work takes its time from training.
        on_cpu = not next(self._state.model.parameters()).is_cuda
        self._cadence.save_cost(self._blocked + saved.cpu_seconds * on_cpu, saved.seconds)
        self._host.report(Commit(saved.name, saved.contents.step, saved.contents.eval_loss))
