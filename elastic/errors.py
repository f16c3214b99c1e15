"""The errors that elastic raises. Each message says what is wrong, where, and what to do."""


class ElasticError(Exception):
    """A failure that the command line shows as one message, with no traceback."""

    exit_code = 1


class InputError(ElasticError):
    """Something the user gave is wrong. Trying again would not help."""

    exit_code = 2


class ConfigError(InputError):
    """The config is invalid, or does not belong to the run it names."""


class DataError(InputError):
    """A data file is missing, unreadable or of no use to the task."""


class DamagedTokensError(DataError):
    """A file of the token store is missing, or fails its checksums."""


class RunNotFoundError(InputError):
    """There is no run at the given location."""


class RunHeldError(InputError):
    """Another driver holds the run's lease."""


class NewerFormatError(InputError):
    """A stored file was written by a later release."""


class DamagedRunError(InputError):
    """A file that records what the run is, or what it decided, cannot be read."""


class UnsafePathError(InputError):
    """A name or a link would lead outside the folder that it belongs in."""


class StorageError(ElasticError):
    """Storage did not answer, or refused. This never means that a file is absent."""


class HubUnavailableError(StorageError):
    """The Hugging Face Hub did not answer. A run waits for it, however long that takes."""


class LeaseLostError(ElasticError):
    """A newer driver or attempt has taken the run over, so this one may not write."""


class CheckpointError(ElasticError):
    """The run has no checkpoint that can serve."""


class UnknownCheckpointError(CheckpointError):
    """The step that was asked for is not among those kept."""

    exit_code = 2


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing or do not match their checksums."""


class RestoreMismatchError(CheckpointError):
    """A sound checkpoint does not fit, or does not behave as it did, under today's code."""


class DivergedError(ElasticError):
    """Training diverged, and the guard may not roll back."""


class RunStoppedError(ElasticError):
    """A script's run was asked to stop before its end. It is saved, and the same script goes on."""


class TrainingFailedError(ElasticError):
    """The workers failed in a way that retrying did not or cannot mend."""
