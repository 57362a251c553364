"""The scheduler, fed with events. The simulated agent only supplies its facts: none of these actions is carried out."""

from lidc_agent.home.scheduler import actions, events
from lidc_agent.home.scheduler.decide import Scheduler
from lidc_agent.host.clock import monotonic
from lidc_agent.protocol.placement import CallBack, Refusal, Reservation, Room, Wanted
from tests.scenes import pair


async def waiting_jobs(world, count):
    """A new scheduler that has been told of some like jobs, and the reservation that it asks for."""
    a, _ = await pair(world)
    home, client = a.agent.home, a.client()
    await client.wait(await client.submit("work"))
    await home.workers.scheduler.close()
    jobs = [home.jobs[(await client.submit("work")).id] for _ in range(count)]
    scheduler = Scheduler(home._scheduler._facts)
    [reserve] = scheduler.handle([events.JobChanged(job, place=True) for job in jobs], monotonic())
    return scheduler, jobs, reserve, a.agent.overlay.view.clusters[reserve.target.cluster]


async def test_like_jobs_share_one_reservation_and_one_commit(world):
    scheduler, jobs, reserve, cluster = await waiting_jobs(world, 3)
    assert (type(reserve), reserve.jobs) == (actions.Reserve, 3)
    slots = Reservation(bytes(16), count=2).slots()
    reserved = events.Reserved(reserve.queue, reserve.target, cluster.principal, slots)
    [commit] = scheduler.handle([reserved], monotonic())
    assert {job_id: event.slot for job_id, event in commit.events.items()} == {
        jobs[0].id: slots[0],
        jobs[1].id: slots[1],
    }


async def test_a_slot_for_a_job_that_was_cancelled_meanwhile_is_released(world):
    scheduler, [job], reserve, cluster = await waiting_jobs(world, 1)
    slots = Reservation(bytes(16)).slots()
    batch = (
        events.JobChanged(job, place=False),
        events.Reserved(reserve.queue, reserve.target, cluster.principal, slots),
    )
    assert list(scheduler.handle(batch, monotonic())) == [
        actions.Release(cluster.principal, slots),
        actions.SetTimer(reserve.queue, None),
    ]
    assert scheduler.queues() == []


async def test_a_refused_queue_sleeps_until_it_is_called_back(world):
    scheduler, jobs, reserve, cluster = await waiting_jobs(world, 3)
    refused = events.Refused(reserve.queue, reserve.target, Refusal("it is busy", busy=True), 45)
    asleep = list(scheduler.handle([refused], monotonic()))
    assert [type(action) for action in asleep] == [actions.ReasonChanged, actions.SetTimer]

    room = Room(
        "work", jobs[0].sizes[0].resources, reserve.queue.matches.fits[reserve.target].node.default_runtime_s
    )
    call = CallBack((room,), (), room, Reservation(bytes(16), count=2))
    assert scheduler.called_back(cluster, call, monotonic()) == Wanted(slots=2, next=room, waiting=(1,))
    [commit] = scheduler.handle([], monotonic())
    assert list(commit.events) == [job.id for job in jobs[:2]]
