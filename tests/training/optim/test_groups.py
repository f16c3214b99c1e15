"""`optimizer.groups`: rates and decays by parameter name."""

import pytest
import torch

from elastic.config.changes import check_same_run
from elastic.config.doubts import doubts
from elastic.errors import ConfigError
from tests.support.configs import minimal_config
from tests.support.optimizers import plan_for, small_model, trained

GROUPS = [
    {"match": "1.bias", "lr": 0.0},
    {"match": ["1", "2.*"], "lr": 0.05, "weight_decay": 0.3},
    {"match": "0.weight", "weight_decay": 0},
]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kind", ["adamw", "adam", "rms_adamw", "adafactor", "muon", "torch.optim:SGD"])
def test_a_group_trains_as_a_run_with_its_rate_and_decay_would(kind, exact):
    def weights(**optimizer):
        return trained({"type": kind} | optimizer, train={"steps": 5, "exact": exact}).state_dict()

    expected = weights(lr=0.01, weight_decay=0.1)
    expected["0.weight"] = weights(lr=0.01)["0.weight"]
    faster = weights(lr=0.05, weight_decay=0.3, decay_vectors=True)
    expected |= {name: faster[name] for name in ("1.weight", "2.weight", "2.bias")}
    expected["1.bias"] = small_model().state_dict()["1.bias"]
    torch.testing.assert_close(weights(lr=0.01, weight_decay=0.1, groups=GROUPS), expected, atol=1e-6, rtol=0)


def test_a_tied_weight_is_found_by_either_of_its_names():
    model = small_model()
    model[4].weight = model[0].weight
    settings = plan_for(model, {"lr": 0.1, "groups": [{"match": "4.weight", "lr": 0.2}]}).settings
    assert {name for name, one in settings.items() if one.rate == 2} == {"0.weight"}


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"groups": [{"match": "head", "lr": 1}]}, r"groups.0.match: head matches no .* like 2.bias"),
        ({"groups": [{"match": "4.bias", "lr": 1}]}, "4.bias matches no parameter that trains"),
        ({"groups": [{"match": "*"}, {"match": "1"}]}, "groups.1 has no effect"),
        ({"groups": [{"match": "1", "learning_rate": 1}]}, "unknown key optimizer.groups.0.learning_rate"),
        ({"groups": [{"lr": 1}]}, "groups.0.match is required"),
        ({"groups": [{"match": "1", "muon": False}]}, "groups.0.muon has no effect on adamw"),
        ({"type": "muon", "groups": [{"match": "1", "muon": True}]}, "1.bias is no matrix"),
        ({"type": "muon", "groups": [{"match": "*", "muon": False}]}, "all would be left to AdamW"),
        ({"muon": {"lr": 0.02}}, "optimizer.muon has no effect on adamw"),
        ({"options": {"momentum": 0.9}}, "optimizer.options is for a class of your own"),
        ({"type": "AdamW"}, "did you mean adamw"),
        ({"type": "lion"}, "or a class such as torch.optim:SGD"),
        ({"type": "torch.optim:Adam", "betas": [0.8, 0.9]}, "in optimizer.options"),
        ({"type": "torch.optim:Adam", "options": {"lr": 1}}, "give it as optimizer.lr"),
    ],
)
def test_what_would_have_no_effect_is_refused(optimizer, message):
    model = small_model()
    model[4].bias.requires_grad_(False)
    with pytest.raises(ConfigError, match=message):
        plan_for(model, optimizer)


def test_a_groups_rate_is_doubted_and_cannot_change_unseen():
    config = minimal_config(optimizer={"groups": [{"match": "head", "lr": 3e4}]})
    assert "optimizer.groups.0.lr is 30000" in doubts(config, 100, 100)[0]
    with pytest.raises(ConfigError, match=r"optimizer\.groups"):
        check_same_run(minimal_config(), config)
