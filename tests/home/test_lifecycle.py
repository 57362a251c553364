"""A job's life at its home, with no network, disk or clock."""

from lidc_agent.home.events import (
    Accepted,
    Cancelled,
    Declined,
    Ended,
    Granted,
    LeaseExpired,
    Started,
    Stopped,
)
from lidc_agent.home.job import Estimate, JobRecord, Size
from lidc_agent.home.lifecycle import Action, actions, step
from lidc_agent.protocol.calls import Proof
from lidc_agent.protocol.identity import Org, Principal
from lidc_agent.protocol.placement import Slot
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources

ORG = Org("a", "0" * 64)
SIZE = Size(Resources(1, 512), None)


def granted(cluster):
    return Granted(Principal(ORG, "agent", cluster), Slot(bytes(16)), SIZE, "it matches", Estimate())


def after(*events, retries=1):
    request = Request("work", retries=retries)
    job = JobRecord("job", Principal(ORG, "user", "ada"), request, Proof(b"", ()), (SIZE,), {}, 0.0)
    for event in events:
        job = step(job, event, 1.0)
    return job


def test_each_state_of_a_job_that_succeeds_calls_for_the_next_step():
    life = granted("b"), Accepted(1), Started(1), Ended(1, "succeeded", "exited", 0)
    assert [(job.state, actions(job)) for job in (after(*life[:count]) for count in range(5))] == [
        ("Pending", [Action.PLACE]),
        ("Pending", [Action.SEND_GRANT, Action.RENEW_LEASES]),
        ("Pending", [Action.RENEW_LEASES]),
        ("Running", [Action.RENEW_LEASES]),
        ("Completed", [Action.WAKE_DEPENDENTS]),
    ]


def test_a_decline_costs_no_retry_but_silence_does():
    assert actions(after(granted("b"), Declined(1, "busy"), retries=0)) == [Action.PLACE]
    silent = after(granted("b"), LeaseExpired(1, "out of touch"), retries=0)
    assert (silent.state, Action.SEND_STOP in actions(silent)) == ("Failed", True)


def test_the_first_result_counts_and_the_other_attempt_is_stopped():
    twice = granted("b"), LeaseExpired(1, "out of touch"), granted("c")
    job = after(*twice, Ended(1, "succeeded", "exited", 0))
    assert (job.state, job.cluster.name, [attempt.runner.name for attempt in job.to_stop]) == (
        "Completed",
        "b",
        ["c"],
    )
    assert step(job, Ended(2, "failed", "exited", 1), 2.0) is job
    assert step(job, Stopped(2), 2.0).settled


def test_a_final_state_never_changes():
    job = after(granted("b"), Started(1), Cancelled(), Ended(1, "succeeded", "exited", 0))
    assert (job.state, job.result) == ("Cancelled", None)
    assert step(job, granted("c"), 2.0) is job
