"""Elastic training on Ray Train and DeepSpeed: an interrupted run is the same run.

The names here are the public ones, and docs/python.md lists them. Each is imported when it is first used, so
that `import elastic` loads neither torch nor Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from elastic import _moved
from elastic import errors as errors

if TYPE_CHECKING:
    from elastic.api.train import train as train
    from elastic.api.trainer.front import Seq2SeqTrainer as Seq2SeqTrainer
    from elastic.api.trainer.front import Trainer as Trainer
    from elastic.checkpoint.catalog import Catalog as Catalog
    from elastic.checkpoint.catalog import Checkpoint as Checkpoint
    from elastic.config.load import load_config as load_config
    from elastic.config.schema import RunConfig as RunConfig
    from elastic.config.section import Section as Section
    from elastic.data.documents import Document as Document
    from elastic.data.documents import Malformed as Malformed
    from elastic.data.documents import Unusable as Unusable
    from elastic.data.packing import Blocks as Blocks
    from elastic.data.rows import RowEncoder as RowEncoder
    from elastic.data.rows import Rows as Rows
    from elastic.data.rows import list_in as list_in
    from elastic.data.rows import number_in as number_in
    from elastic.data.rows import text_in as text_in
    from elastic.errors import CheckpointError as CheckpointError
    from elastic.errors import ConfigError as ConfigError
    from elastic.errors import DataError as DataError
    from elastic.errors import DivergedError as DivergedError
    from elastic.errors import ElasticError as ElasticError
    from elastic.errors import InputError as InputError
    from elastic.errors import RunHeldError as RunHeldError
    from elastic.errors import RunStoppedError as RunStoppedError
    from elastic.errors import StorageError as StorageError
    from elastic.errors import TrainingFailedError as TrainingFailedError
    from elastic.models.weights import empty_parameters as empty_parameters
    from elastic.operations.amend import amend_run as amend_run
    from elastic.operations.amend import extend_run as extend_run
    from elastic.operations.amend import rewind_run as rewind_run
    from elastic.operations.amend import stop_run as stop_run
    from elastic.operations.check.preflight import preflight as preflight
    from elastic.operations.export import export as export
    from elastic.operations.fork import fork_run as fork_run
    from elastic.operations.rescore import rescore as rescore
    from elastic.reports.status import RunStatus as RunStatus
    from elastic.reports.status import read_status as read_status
    from elastic.reports.tracking.callbacks import DriverCallback as DriverCallback
    from elastic.runs.metrics import read_metrics as read_metrics
    from elastic.runs.run import Run as Run
    from elastic.tasks.base import Generation as Generation
    from elastic.tasks.base import Task as Task
    from elastic.tasks.generation import generate as generate
    from elastic.tasks.padding import pad_batch as pad_batch
    from elastic.training.callbacks import Callback as Callback
    from elastic.training.faults import Fault as Fault
    from elastic.training.local import WorkerLostError as WorkerLostError
    from elastic.training.local import train_locally as train_locally

_HOMES = {
    "elastic.api.train": ["train"],
    "elastic.api.trainer.front": ["Seq2SeqTrainer", "Trainer"],
    "elastic.checkpoint.catalog": ["Catalog", "Checkpoint"],
    "elastic.config.load": ["load_config"],
    "elastic.config.schema": ["RunConfig"],
    "elastic.config.section": ["Section"],
    "elastic.data.documents": ["Document", "Malformed", "Unusable"],
    "elastic.data.packing": ["Blocks"],
    "elastic.data.rows": ["RowEncoder", "Rows", "list_in", "number_in", "text_in"],
    "elastic.errors": [
        "CheckpointError",
        "ConfigError",
        "DataError",
        "DivergedError",
        "ElasticError",
        "InputError",
        "RunHeldError",
        "RunStoppedError",
        "StorageError",
        "TrainingFailedError",
    ],
    "elastic.models.weights": ["empty_parameters"],
    "elastic.operations.amend": ["amend_run", "extend_run", "rewind_run", "stop_run"],
    "elastic.operations.check.preflight": ["preflight"],
    "elastic.operations.export": ["export"],
    "elastic.operations.fork": ["fork_run"],
    "elastic.operations.rescore": ["rescore"],
    "elastic.reports.status": ["RunStatus", "read_status"],
    "elastic.reports.tracking.callbacks": ["DriverCallback"],
    "elastic.runs.metrics": ["read_metrics"],
    "elastic.runs.run": ["Run"],
    "elastic.tasks.base": ["Generation", "Task"],
    "elastic.tasks.generation": ["generate"],
    "elastic.tasks.padding": ["pad_batch"],
    "elastic.training.callbacks": ["Callback"],
    "elastic.training.faults": ["Fault"],
    "elastic.training.local": ["WorkerLostError", "train_locally"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)

_moved.install()


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'elastic' has no attribute {name!r}")
    return getattr(import_module(_HOME_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
