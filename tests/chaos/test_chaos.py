from dataclasses import replace

import pytest

from lidc_agent.client.jobs.job import job_of
from lidc_agent.protocol.jobs import Status
from tests.chaos.jobs import Start, Tracked
from tests.chaos.promises import violations
from tests.chaos.run import chaos

DONE = job_of(Status("id", "sh", "Completed", "completed", "o2/main", 0, attempts=1, outputs=("first",)))
FIRST, SECOND = Start("token", "o2/main", 1), Start("token", "o3/main", 2)
GOOD = Tracked("token", "o1", {"retries": 0}, id="id", answers=[DONE, DONE], outputs=[FIRST])
RETRIED = {"options": {"retries": 1}, "answers": [replace(DONE, attempts=2)]}
FAILED = replace(DONE, state="Failed", outputs=())


@pytest.mark.xdist_group("hosts")
def test_no_job_is_lost_or_run_too_often_while_agents_are_killed_paused_and_cut_off(tmp_path):
    report = chaos(tmp_path, jobs=80, seed=1)
    assert not report.violations, str(report)
    assert len(report.taken) == 80
    assert set(report.faults) == {"kill", "crash", "pause", "cut"}
    assert min(report.states["Completed"], report.away) > 20, str(report)


@pytest.mark.parametrize(
    ("changes", "starts", "told"),
    [
        ({"answers": [replace(DONE, attempts=2)]}, [FIRST, SECOND], "started 2 times"),
        ({"id": None, "answers": []}, [FIRST, SECOND], "started 2 times"),
        ({"options": {"retries": 3}}, [FIRST, SECOND], "started 2 times in 1 attempts"),
        (RETRIED, [FIRST, FIRST], "the same attempt twice"),
        ({"answers": []}, [FIRST], "never ended"),
        ({"answers": [DONE, replace(DONE, state="Running")]}, [FIRST], "changed from"),
        ({"answers": [DONE, replace(DONE, outputs=("second",))]}, [FIRST], "changed from"),
        ({"answers": [FAILED], "options": {"retries": 1}}, [FIRST], "is Failed after 1"),
        ({"answers": [replace(DONE, state="Failed")]}, [FIRST], "is Failed and has a result"),
        ({}, [], "none of its starts"),
        ({"outputs": [replace(FIRST, token="another")]}, [FIRST], "none of its starts"),
        ({"outputs": []}, [FIRST], "has 0 outputs"),
        (RETRIED | {"outputs": [FIRST, SECOND]}, [FIRST, SECOND], "has 2 outputs"),
        (RETRIED | {"outputs": [SECOND]}, [FIRST, SECOND], "has the output of o3/main"),
    ],
)
def test_each_broken_promise_is_noticed(changes, starts, told):
    [found] = violations([replace(GOOD, **changes)], {"token": starts}, {})
    assert told in found


def test_a_shared_id_and_an_error_in_a_log_are_noticed():
    logs = {"o1": "12:00 INFO fine\n12:01 ERROR broken\n"}
    assert list(violations([GOOD, GOOD], {"token": [FIRST]}, logs)) == [
        "2 jobs were given the id id",
        "o1 logged: 12:01 ERROR broken",
    ]
