"""The smallest valid config, for tests that read configs and train nothing."""

from elastic.config.load import load_config
from elastic.config.schema import RunConfig

MINIMAL = {
    "name": "demo",
    "model": {"config": {"model_type": "gpt2", "n_layer": 2}},
    "data": {"train": ["corpus.txt"]},
    "train": {"steps": 100},
}


def minimal_config(*overrides: str, **sections: object) -> RunConfig:
    return load_config(MINIMAL | sections, overrides)
