"""The `data` section."""

from pydantic import PositiveInt

from elastic.config.section import Section


class DataConfig(Section):
    """What to train and evaluate on."""

    train: list[str]
    """Files, folders or globs."""
    eval: list[str] | None = None
    """Held-out files. The default is a stable split of the training documents."""
    text_field: str = "text"
    """The column that holds the text."""
    seq_len: PositiveInt = 512
    """Tokens in a sample."""
