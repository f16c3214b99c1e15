"""Converting a training command of Trainer, TRL, FastChat or LLaMA-Factory into a run config.

An argument that cannot be carried over is refused if it decides what is trained: the objective, the labels,
the starting weights, or which of them move. If it only decides how, it is listed.
"""

from collections.abc import Mapping
from typing import Any

from elastic.config.files import plain_copy
from elastic.config.from_trainer.data import convert_data
from elastic.config.from_trainer.draft import Draft
from elastic.config.from_trainer.kinds import convert_task
from elastic.config.from_trainer.leftovers import sort_leftovers, take_unfilled
from elastic.config.from_trainer.model import convert_model
from elastic.config.from_trainer.training import convert_training
from elastic.errors import ConfigError

PLACEHOLDERS = {"model.name": "HUB-ID-OR-FOLDER", "data.train": "PATH-TO-TRAINING-FILES"}


class Conversion:
    """Each argument ends up in `config`, in `not_needed` or in `unmapped`, unless it is switched off.

    `task` is what the script trains, for when its name and flags do not say, or mislead.
    """

    def __init__(self, arguments: Mapping[str, Any], workers: int | None = None, task: str | None = None):
        draft = Draft(arguments)
        take_unfilled(draft)
        convert_task(draft, task)
        convert_model(draft)
        convert_data(draft)
        convert_training(draft, workers)
        for key, placeholder in PLACEHOLDERS.items():
            if not draft.get(key) and not (key == "model.name" and draft.get("model.config.model_type")):
                draft.set(key, placeholder)
                draft.notes.append(f"Fill in {key}.")
        self.not_needed = sort_leftovers(draft)
        if draft.refused:
            raise ConfigError(
                "\n  ".join(["this cannot be converted without changing what is trained:", *draft.refused])
                + "\nTo convert it without one of these, end the command with --THAT_FLAG false."
            )
        self.config: dict[str, Any] = plain_copy(draft.config, "the converted config")
        self.notes, self.unmapped = draft.notes, draft.unmapped
        self.warnings = draft.warnings
        """On those of `unmapped` that change what the run learns."""
        self.checkpoint = draft.checkpoint
        """What the command resumes from, which must be imported before the run trains."""
