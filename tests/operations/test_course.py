"""Any series of amendments, made at any steps, against a plain table of each step's config."""

import tempfile

from hypothesis import given, settings
from hypothesis import strategies as st

from elastic.config.changes import values_of
from elastic.operations.steering.proposal import propose
from elastic.operations.steering.settle import record
from elastic.runs.course import Course
from elastic.runs.run import Run
from elastic.training.optim.schedules import Schedule
from tests.support.configs import minimal_config
from tests.support.records import held_run

STEPS = 6
CHOICES = {
    "optimizer.lr": [3e-4, 1e-4, 1e-3],
    "optimizer.clip": [1.0, 0.5],
    "schedule.type": ["cosine", "linear", "constant"],
    "checkpoint.keep_last": [2, 5],
}
overrides = st.fixed_dictionaries({}, optional={key: st.sampled_from(some) for key, some in CHOICES.items()})


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, STEPS - 1), overrides.filter(bool)), min_size=1, max_size=5))
def test_the_newest_word_on_a_key_stands_from_its_step_on(amendments):
    with tempfile.TemporaryDirectory() as storage:
        first = minimal_config(f"storage={storage}", f"train.steps={STEPS}")
        table = {step: {} for step in range(1, STEPS + 1)}
        with held_run(first) as (run, generation):
            for at_step, values in amendments:
                proposal = propose(run, first, at_step, [f"{key}={one}" for key, one in values.items()])
                record(run, generation, proposal, at_step)
                table |= {step: table[step] | values for step in range(at_step + 1, STEPS + 1)}
        stored, history = run.require_record(), Run(run.location).history()

    course = Course.of(stored, history)
    configs = {
        step: minimal_config(
            f"storage={storage}", f"train.steps={STEPS}", *(f"{k}={v}" for k, v in row.items())
        )
        for step, row in table.items()
    }
    for step, expected in configs.items():
        for given_config in (first, configs[1], configs[STEPS]):
            assert values_of(course.accept(stored, given_config, course.stage_of(step))) == values_of(
                expected
            )
            assert Schedule(given_config, STEPS, course.amendments).rate(step) == Schedule(
                expected, STEPS
            ).rate(step)
