"""What the model writes for a few eval samples, for people to read. It has no effect on the run."""

from collections.abc import Sequence

from elastic.ranks import Ranks
from elastic.tasks.base import Task
from elastic.training.step.feed import EvalSet
from elastic.training.step.passes import MicroBatchRunner, share_out

_MOST_CHARACTERS = 1500
"""Of each text, so that a row of the metrics stays small."""


def sample_generations(
    task: Task, runner: MicroBatchRunner, ranks: Ranks, sets: Sequence[EvalSet]
) -> list[dict[str, str]]:
    """The same samples each time, spread over the sets. Each runs alone, so no padding can change it."""
    wanted, chosen = task.config.eval.generations, []
    for number, one in enumerate(sets):
        count = min(len(one), len(range(number, wanted, len(sets))))
        chosen += [(one, place * len(one) // count) for place in range(count)]
    if not chosen:
        return []
    passes = share_out(task, ranks, chosen, lambda pair: pair[0].sample(pair[1]), "generate", size=1)
    with runner.eval_mode():
        written = [(one, runner.without_graph(task.sample_generation, one)) for one in passes]
    mine = {one.index: tuple(texts) for one, texts in written if not one.filler}
    found = {index: texts for theirs in ranks.gather(mine) for index, texts in theirs.items()}
    return [_entry(one.name, *found[index]) for index, (one, _) in enumerate(chosen)]


def _entry(name: str, prompt: str, output: str, reference: str) -> dict[str, str]:
    def start_of(text: str) -> str:
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"

    asked = prompt if len(prompt) <= _MOST_CHARACTERS else f"…{prompt[-_MOST_CHARACTERS:]}"
    return {"set": name, "prompt": asked, "output": start_of(output), "reference": start_of(reference)}
