"""A user's `torch.optim` class is run as they would run it, or is refused."""

import pytest
import torch
from transformers.optimization import Adafactor

from elastic.errors import ConfigError
from elastic.ranks import Ranks
from elastic.tasks.registry import imported
from tests.support.optimizers import (
    Lion,
    plan_for,
    small_model,
    step_ours,
    step_theirs,
    trained,
    whole_pieces,
)

ELEMENT_WISE = [
    ("torch.optim:SGD", {}),
    ("torch.optim:SGD", {"momentum": 0.9, "nesterov": True}),
    ("torch.optim:AdamW", {"amsgrad": True, "betas": [0.8, 0.9], "foreach": True}),
    ("torch.optim:AdamW", {"fused": True}),
    ("torch.optim:RMSprop", {"centered": True, "momentum": 0.5}),
    *((f"torch.optim:{name}", {}) for name in ("Adadelta", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam")),
    ("tests.support.optimizers:Lion", {"betas": [0.8, 0.95]}),
]


@pytest.mark.parametrize(("kind", "options"), ELEMENT_WISE, ids=str)
def test_a_class_steps_as_it_does_alone_across_a_restore(kind, options):
    expected, model = small_model(), small_model()
    groups = [{"params": [*expected[0].parameters()], "lr": 0.2}, {"params": [*expected[1:].parameters()]}]
    step_theirs([imported(kind, "")(groups, lr=0.05, weight_decay=0.1, **options)], expected, range(1, 10))

    config = {"type": kind, "lr": 0.05, "weight_decay": 0.1, "decay_vectors": True, "options": options}
    plan = plan_for(model, config | {"groups": [{"match": "0", "lr": 0.2}]})
    before, after = (plan.build(whole_pieces(model), Ranks()) for _ in range(2))
    step_ours(before, model, range(1, 5))
    after.updates = before.updates
    for new, old in zip(after.pieces(), before.pieces(), strict=True):
        new.data.copy_(old.data)
    step_ours(after, model, range(5, 10))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)
    assert plan.state_elements() == sum(len(one.data) for one in after.pieces() if one.kind != "scalar")


def test_a_class_may_come_by_value_and_a_group_may_have_options_of_its_own():
    expected, model = small_model(), small_model()
    groups = [
        {"params": [*expected[0].parameters()], "betas": (0, 0)},
        {"params": [*expected[1:].parameters()]},
    ]
    step_theirs([Lion(groups, lr=0.1)], expected, range(1, 6))
    config = {"type": "notebook:Lion", "lr": 0.1, "groups": [{"match": "0", "options": {"betas": [0, 0]}}]}
    step_ours(plan_for(model, config, Lion).build(whole_pieces(model), Ranks()), model, range(1, 6))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


def test_a_group_may_stand_still_under_a_class_that_insists_on_a_rate():
    model = trained({"type": "tests.support.optimizers:Lion", "groups": [{"match": "0", "lr": 0}]})
    assert [torch.equal(model[n].weight, small_model()[n].weight) for n in (0, 1)] == [True, False]


def rule(direction):
    class Rule(torch.optim.Optimizer):
        steps = 0

        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr, "weight_decay": 0.0})

        @torch.no_grad()
        def step(self):
            self.steps += 1
            for group in self.param_groups:
                for weight in group["params"]:
                    weight -= group["lr"] * direction(weight, group, self)

    return Rule


def overall_norm(group):
    return torch.cat([one.grad.flatten() for one in group["params"]]).norm()


REFUSED = {
    "trust ratio": (rule(lambda w, group, _: w.grad * w.norm() / w.grad.norm()), "not element-wise"),
    "clips each tensor": (rule(lambda w, group, _: w.grad / w.grad.norm().clamp(min=10)), "not element-wise"),
    "norm of all": (rule(lambda w, group, _: w.grad / overall_norm(group)), "not element-wise"),
    "centres rows": (rule(lambda w, group, _: w.grad - w.grad.mean(-1, keepdim=True)), "not element-wise"),
    "decays matrices only": (
        rule(lambda w, group, _: w.grad.sign() + group["weight_decay"] * w * (w.dim() > 1)),
        "not element-wise",
    ),
    "noise": (rule(lambda w, group, _: w.grad + torch.randn_like(w)), "draws random numbers"),
    "counts in an attribute": (rule(lambda w, group, own: w.grad / own.steps), "could not be resumed"),
    "factors": (torch.optim.Adafactor, "not element-wise"),
    "takes no rate": (Adafactor, "failed a trial"),
    "matrices only": (torch.optim.Muon, "failed a trial"),
    "needs a closure": (torch.optim.LBFGS, "has no weight_decay"),
    "no optimizer": (dict, "not a subclass of torch.optim.Optimizer"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_class_that_sharding_or_a_restart_would_change_is_refused(case):
    cls, message = REFUSED[case]
    with pytest.raises(ConfigError, match=message):
        plan_for(small_model(), {"type": "mine:Rule", "lr": 1e-5, "weight_decay": 0.01}, cls).check()


def test_exact_mode_refuses_a_class_whose_rounding_follows_an_elements_place():
    cls = rule(lambda w, group, _: w.grad * (1 + 2e-7 * (torch.arange(w.numel()).view_as(w) % 8 == 0)))
    plan_for(small_model(), {"type": "mine:Rule"}, cls).check()
    with pytest.raises(ConfigError, match="cannot be exact"):
        plan_for(small_model(), {"type": "mine:Rule"}, cls, train={"steps": 1, "exact": True}).check()


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        ({"type": "torch.optim.Lion"}, "cannot import torch.optim:Lion"),
        ({"type": "torch.optim:SGD", "options": {"momentun": 0.9}}, "unexpected keyword argument 'momentun'"),
        (
            {"type": "torch.optim:SGD", "groups": [{"match": "0", "options": {"momentum": 0.9}}]},
            "different state",
        ),
    ],
)
def test_a_slip_in_the_name_or_the_options_is_named(optimizer, message):
    with pytest.raises(ConfigError, match=message):
        plan_for(small_model(), optimizer).check()
