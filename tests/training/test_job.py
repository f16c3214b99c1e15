"""What `prepare` settles and refuses before any worker starts."""

import pytest

from elastic.config.load import load_config
from elastic.errors import ConfigError
from elastic.training.faults import Fault
from elastic.training.local import train_locally
from elastic.training.setup.job import prepare
from tests.support.runs import tiny_config


def test_the_default_seq_len_fits_the_model_and_resumes(tmp_path):
    config = tiny_config(tmp_path)
    del config["data"]["seq_len"]
    train_locally(config, 1, [Fault("pause", 1)])
    assert prepare(load_config(config)).config.data.seq_len == 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"seq_len": 33}}, "has 32 positions"),
        ({"model": {"config": {"activation_function": "gleu"}}}, "gleu"),
        ({"model": {"config": {"n_head": 5}}}, "divisible"),
        ({"model": {"freeze": ["encoder"]}}, "encoder matches no parameter"),
        ({"model": {"freeze": ["*"]}}, "no parameter of the model trains"),
        ({"stage": 3, "train": {"compile": True}}, "train.compile"),
        ({"task": {"type": "casual_lm"}}, "did you mean causal_lm"),
        ({"task": {"type": "nowhere:Task"}}, "cannot import nowhere:Task"),
    ],
)
def test_a_model_that_cannot_train_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        prepare(load_config(tiny_config(tmp_path, **changes)))
