"""Usage by steps of time adds up to the report."""

from contextlib import closing

from lidc_agent.matching.store import UsageStore
from lidc_agent.protocol.control import UsageQuery
from lidc_agent.protocol.placement import AttemptId
from lidc_agent.protocol.resources import Resources


async def test_a_job_whose_attempts_end_in_different_steps_counts_once(world):
    machine = await world.org("a")
    me = machine.agent.overlay.view.me
    with closing(machine.folder.database()) as database:
        store = UsageStore(database, machine.host)
        for number, ended_at in ((1, 30), (2, 90)):
            attempt = AttemptId("aaaaaa-aaaaaaaaaaaaaaaa", number)
            store.add("received", attempt, me, me, "work", Resources(1, 1024), 3600, ended_at)
        periods, [total] = store.over_time(0, 60, None), store.report(UsageQuery(("org",)))
    assert [(period.start, period.jobs, period.cpu_hours) for period in periods] == [(0, 0, 1), (60, 1, 1)]
    assert (total.jobs, total.cpu_hours) == (1, 2)
