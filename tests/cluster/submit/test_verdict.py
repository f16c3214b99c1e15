"""Which ends of a job are final."""

import pytest

from elastic.cluster.submit.api import JobState
from elastic.cluster.submit.verdict import exit_code

HELD = {"driver_exit_code": 2, "message": "error: /runs/demo is held by me on head"}


@pytest.mark.parametrize(
    ("job", "first_time", "after_a_loss"),
    [
        ({"status": "SUCCEEDED"}, 0, 0),
        ({"status": "STOPPED"}, 3, 3),
        ({"driver_exit_code": 3}, 3, 3),
        ({"driver_exit_code": 1}, 1, 1),
        ({"driver_exit_code": 2, "message": "error: seed differs"}, 2, 2),
        ({"driver_exit_code": 127}, 1, 1),
        (HELD, 2, None),
        ({"error_type": "RUNTIME_ENV_SETUP_FAILURE"}, 1, None),
        ({"driver_exit_code": -9}, None, None),
        ({"driver_exit_code": 137}, None, None),
        ({"error_type": "JOB_SUPERVISOR_ACTOR_DIED"}, None, None),
    ],
)
def test_only_a_job_that_was_lost_is_submitted_again(job, first_time, after_a_loss):
    state = JobState(**{"status": "FAILED", **job})
    assert (exit_code(state, False), exit_code(state, True)) == (first_time, after_a_loss)
