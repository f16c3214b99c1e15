"""Weights & Biases. A run and those that follow its rewinds are one group."""

import os
import tempfile
from collections.abc import Sequence
from typing import Any

from elastic.config.schema import RunConfig
from elastic.reports.tracking.append_only import AppendOnlyMirror
from elastic.reports.tracking.rows import GENERATION_COLUMNS, GENERATIONS, generations, scalars
from elastic.runs.metrics import Row
from elastic.runs.run import Run
from elastic.runs.storage import Folder

# The driver's console, code and hardware say nothing about the workers, and its arguments may hold secrets.
_SETTINGS = {
    "silent": True,
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "symlink": False,
}


class WandbMirror(AppendOnlyMirror):
    name = "Weights & Biases"
    rows_at_once = 5000

    def __init__(self, run: Run, config: RunConfig) -> None:
        assert config.tracking.wandb
        super().__init__(run, config)
        self._options = config.tracking.wandb
        self._offline = (self._options.mode or os.environ.get("WANDB_MODE")) in ("offline", "dryrun")
        self._remote: Any = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def _log(self, rows: Sequence[Row]) -> None:
        import wandb

        for row in rows:
            if amendment := self._amendment(row):
                self._remote.config.update(amendment, allow_val_change=True)
            lines = generations(row)
            tables = {GENERATIONS: wandb.Table(GENERATION_COLUMNS, lines)} if lines else {}
            self._remote.log(scalars(row) | tables, step=row["step"], commit=True)
            self._step = row["step"]

    def _open(self, key: str, name: str) -> int:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if self._offline:
            # An offline run cannot be appended to, so each driver writes it again, whole.
            stored = self._run.folder / "wandb"
            for entry in stored.list():
                if entry.name.endswith(key):
                    (stored / entry.name).delete_all()
        in_place = self._offline and self._run.folder.local_path
        self._scratch = None if in_place else tempfile.TemporaryDirectory(prefix="elastic-wandb-")
        self._remote = wandb.init(
            project=self._options.project,
            entity=self._options.entity,
            id=key,
            name=name,
            group=self._config.name,
            config=self._settings(),
            dir=self._scratch.name if self._scratch else str(in_place),
            mode=self._options.mode,
            resume=None if self._offline else "allow",
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS),
        )
        # Online, the server knows best how far an earlier driver got.
        return max(0, self._remote.step - 1)

    def _finish(self, *, superseded: bool) -> None:
        remote, self._remote = self._remote, None
        remote.finish()
        if self._scratch is None:
            return
        with self._scratch as scratch:
            written = Folder(scratch).list(recursive=True) if self._offline else []
            for entry in written:
                if not entry.is_dir:
                    self._run.folder.upload(entry.name, os.path.join(scratch, entry.name))
