"""The `cluster` section."""

from pydantic import PositiveInt

from elastic.config.section import Section


class ClusterConfig(Section):
    """How many workers to run, and what to do when they fail. All of it may change between attempts."""

    min_workers: PositiveInt = 1
    """Below this many, the run waits."""
    max_workers: PositiveInt = 1
    """The most workers to use."""
