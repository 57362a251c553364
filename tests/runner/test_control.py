"""An admin sees, stops and pauses what runs on her cluster."""

import asyncio

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.admin import keys, partners, restore
from lidc_agent.home import lifecycle
from lidc_agent.protocol import control
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.control import CancelHere, HereFilter, HerePage, Pause, UsageQuery
from lidc_agent.protocol.overview import OVERVIEW
from lidc_agent.runner import oversight, store
from simulator.world import until
from tests.home.test_result_cache import caching
from tests.lake.scenes import stored
from tests.scenes import (
    backed_up,
    decline,
    history,
    invited,
    is_call,
    pair,
    pass_all,
    restored,
    settled,
    unsent_grant,
)


async def here(machine, **wanted):
    found, before = [], None
    while True:
        page = await machine.session("agent").call(
            control.HERE, HerePage(HereFilter(**wanted), before=before)
        )
        found += page.attempts
        if not (before := page.next):
            return found


def admin(machine, call, body=None):
    return machine.session("agent").call(call, body or Nothing())


def audited(machine, event):
    return [(e.subject, e.detail) for e in machine.agent.overlay.audit.entries() if e.event == event]


async def test_the_admin_lists_what_runs_waits_and_ran_for_every_org(world, monkeypatch):
    monkeypatch.setattr(oversight, "READ_AT_ONCE", 2)
    monkeypatch.setattr(store, "SCANNED_PER_READ", 1)
    a, b = await pair(world)
    bob = await invited(world, a, "user", "bob")
    done = await a.client().wait(await a.client().submit("work", {"seconds": 5}))
    failed = await b.client().wait(await b.client().submit("work", {"exit": 1}))
    running = await settled(bob.client(), await bob.client().submit("work", {"seconds": 900}, cpu=2))
    b.backend.hold(queue_places=3)
    queued = await settled(a.client(), await a.client().submit("work"), 5)

    assert [(row.id, row.org, row.user, row.state) for row in await here(b)] == [
        (queued.id, "a", "ada", "Pending"),
        (running.id, "a", "bob", "Running"),
        (failed.id, "b", "ada", "Failed"),
        (done.id, "a", "ada", "Completed"),
    ]
    [ran] = await here(b, user="ADA@a", states=("Completed",))
    assert (ran.accepted_at <= ran.started_at, round(ran.ended_at - ran.started_at)) == (True, 5)
    assert [row.id for row in await here(b, org="b")] == [failed.id]
    assert [row.id for row in await here(b, app="WORK", states=("Failed", "Pending"))] == [
        queued.id,
        failed.id,
    ]
    assert [row.id for row in await here(b, since=ran.accepted_at + 1, org="A", user="ada")] == [queued.id]
    assert [row.resources.cpu for row in await here(b, states=("Running",))] == [2]
    with pytest.raises(LidcError):
        await b.session().call(control.HERE, HerePage())


@pytest.mark.parametrize("home_remembers", [True, False])
async def test_a_job_that_the_admin_cancels_runs_elsewhere_and_never_comes_back(
    world, monkeypatch, home_remembers
):
    if not home_remembers:
        monkeypatch.setattr(lifecycle, "_barred", lambda job, bars: job)
    a, b = await pair(world)
    client = a.client()
    job, other = [await client.submit("work", {"seconds": 2000, "text": text}) for text in "12"]
    await asyncio.sleep(2)
    ended = await admin(b, control.CANCEL_HERE, CancelHere(HereFilter((job.id[:15],)), "it fills /scratch"))
    assert [row.id for row in ended.attempts] == [job.id]
    await asyncio.sleep(1)
    assert any("b/main stopped it: its admin" in text for text in await history(a, job))
    await b.kill()
    await b.start()

    waiting = await settled(client, job, 900)
    assert (waiting.state, "its admin cancelled the job: it fills /scratch" in waiting.reason) == (
        "Pending",
        True,
    )
    assert (len(b.backend.launches), (await client.status(other)).state) == (2, "Running")
    assert audited(b, "cancelled") == [("ada@a", f"job {job.id}, by the admin: it fills /scratch")]
    c = await world.org("c")
    c.backend.speed = 1000
    await c.join(a.invite())
    await asyncio.sleep(5)
    await a.allow("c")
    await c.allow("a")
    assert (await client.wait(job, 3000)).cluster == "c/main"


async def test_with_no_retries_a_cancelled_job_fails_if_it_had_started_and_waits_if_not(world):
    a, b = await pair(world)
    client = a.client()
    running = await settled(client, await client.submit("work", {"seconds": 900}, retries=0))
    b.backend.hold(queue_places=3)
    queued = await settled(client, await client.submit("work", retries=0), 5)
    with pytest.raises(LidcError, match="give a filter"):
        await admin(b, control.CANCEL_HERE, CancelHere(HereFilter()))
    await admin(b, control.CANCEL_HERE, CancelHere(HereFilter(org="a")))
    b.backend.let_go()
    found = [await settled(client, job, 60) for job in (running, queued)]
    assert [(job.state, job.attempts) for job in found] == [("Failed", 1), ("Pending", 0)]


@pytest.mark.parametrize("whom", ["bob@a", "a"])
async def test_deny_hands_back_what_is_queued_and_leaves_what_runs(world, whom):
    a, b = await pair(world)
    bob = (await invited(world, a, "user", "bob")).client()
    running = await settled(bob, await bob.submit("work", {"seconds": 100}))
    b.backend.hold(queue_places=5)
    queued = await settled(bob, await bob.submit("work", {"text": "bob"}, retries=0), 5)
    adas = await settled(a.client(), await a.client().submit("work", {"text": "ada"}), 5)
    await b.agent.set_barred(whom, True, "the admin")
    await asyncio.sleep(1)
    b.backend.let_go()

    found = await settled(bob, queued, 200)
    assert (found.state, found.attempts, (await bob.status(running)).state) == ("Pending", 0, "Completed")
    assert (await a.client().status(adas)).state == ("Pending" if whom == "a" else "Completed")
    assert audited(b, "denied") == [(whom, "by the admin")]
    if whom == "bob@a":
        assert "its admin has barred bob@a" in found.reason
        await b.allow("a")
        assert (await settled(bob, queued, 100)).state == "Pending"
        await b.agent.set_barred("Bob@A", False, "the admin")
        assert (await bob.wait(queued, 100)).state == "Completed"


async def test_barring_a_user_opens_nothing_and_needs_a_known_org(world):
    a, b = await pair(world)
    await b.allow("a", "[send]")
    partners.set_barred(b.folder, "bob@a", True, "the admin", b.host)
    await b.reload()
    assert "does not accept" in (await settled(a.client(), await a.client().submit("work"), 5)).reason
    with pytest.raises(LidcError, match="no org named 'aa'"):
        partners.set_barred(b.folder, "bob@aa", True, "the admin", b.host)
    for name in ("bob", "bob@a"):
        with pytest.raises(LidcError, match="lidc deny bob@"):
            keys.revoke_user(b.folder, name, b.host)


async def test_a_pause_hands_back_the_queue_outlasts_a_restart_and_ends_by_itself(world):
    a, b = await pair(world)
    client = a.client()
    running = await settled(client, await client.submit("work", {"seconds": 100}))
    b.backend.hold(queue_places=3)
    queued = await settled(client, await client.submit("work", retries=0), 5)
    ends_at = int(b.host.now()) + 1000
    state = await admin(b, control.PAUSE, Pause(None, ends_at, "new disks"))
    assert state.has_begun
    await asyncio.sleep(1)
    b.backend.let_go()
    await b.kill()
    await b.start()
    own = await b.client().submit("work")

    assert "paused by its admin (new disks) until" in (await settled(client, queued, 300)).reason
    assert ((await client.status(running)).state, len(b.backend.launches)) == ("Completed", 1)
    assert (await admin(b, control.WATCH_PAUSE)).attempts == 0
    [seen] = [view for view in (await a.session().call(OVERVIEW, Nothing())).clusters if view.pause]
    assert (str(seen.cluster), seen.state, seen.free.cpu) == ("b/main", "alive", 0)
    await until(lambda: len(b.backend.launches) == 3, 1000)
    assert 0 <= b.host.now() - ends_at < 10
    assert (await b.client().wait(own)).state == "Completed"
    assert audited(b, "resumed") == [("b/main", "at the time that was set")]


async def test_before_a_planned_pause_only_jobs_that_end_in_time_start(world):
    a, b = await pair(world)
    client = a.client()
    b.backend.hold(queue_places=3)
    outwaited = await settled(client, await client.submit("work", time="50m"), 5)
    await admin(b, control.PAUSE, Pause(int(b.host.now()) + 3600))
    assert "in the queue" in (await settled(client, outwaited, 500)).reason
    await asyncio.sleep(200)
    b.backend.let_go()
    short, long, untimed = [await client.submit("work", time=time) for time in ("30m", "1h", None)]
    found = [await settled(client, job, 10) for job in (short, long, untimed, outwaited)]
    assert [job.state for job in found] == ["Completed", "Pending", "Pending", "Pending"]
    assert found[2].reason.endswith("may run for ever, since it has no --time")
    assert (await admin(b, control.RESUME)).pause
    assert (await client.wait(untimed, 10)).state == "Completed"
    with pytest.raises(LidcError, match="before it has begun"):
        await admin(b, control.PAUSE, Pause(None, 5))


async def test_a_user_sees_only_her_own_usage(world):
    a, _ = await pair(world)
    bob = await invited(world, a, "user", "bob")
    hers = await bob.client().wait(await bob.client().submit("work", {"seconds": 36}))
    await a.client().wait(await a.client().submit("work", {"seconds": 72}))
    [total] = (await bob.session().call(control.OWN_USAGE, UsageQuery(("user",)))).rows
    [row] = (await bob.session().call(control.OWN_ATTEMPTS, UsageQuery())).rows
    assert (total.group, row.job, row.cluster) == ({"user": "bob@a"}, hers.id, "b/main")
    assert total.cpu_hours == row.cpu_hours == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("backend_id", ["pod/", ".batch", " "])
async def test_a_backend_id_with_no_name_in_it_means_no_job(world, backend_id):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 900}))
    ended = await admin(b, control.CANCEL_HERE, CancelHere(HereFilter(backend_id=backend_id)))
    assert (ended.attempts, await here(b, backend_id=backend_id)) == ((), [])
    assert (await settled(a.client(), job)).state == "Running"


@pytest.mark.parametrize("is_paused_now", [True, False])
async def test_a_restore_neither_ends_a_pause_nor_brings_back_an_old_one(world, is_paused_now):
    _, b = await pair(world)
    steps = [(control.RESUME,), (control.PAUSE, Pause())]
    first, second = steps if is_paused_now else reversed(steps)
    await admin(b, *first)
    backup = backed_up(b)
    await admin(b, *second)
    await b.kill()
    restore.stage_restore(b.folder, backup)
    await b.start()
    assert b.agent.runner.pausing.state().has_begun == is_paused_now


async def test_a_backup_holds_the_pause_and_the_barred_users(world):
    a, b = await pair(world)
    await b.agent.set_barred("ada@a", True, "the admin")
    await admin(b, control.PAUSE, Pause())
    await restored(b, backed_up(b))
    assert (await admin(b, control.RESUME)).has_begun
    assert "barred ada@a" in (await settled(a.client(), await a.client().submit("work"), 60)).reason


async def test_one_of_our_own_users_is_barred_here_alone(world):
    a, b = await world.org("a"), await world.org("b")
    await world.connect(a, b)
    bob = (await invited(world, a, "user", "bob")).client()
    await a.agent.set_barred("bob@a", True, "the admin")
    ran = [await client.wait(await client.submit("work"), 60) for client in (bob, a.client())]
    assert [job.cluster for job in ran] == ["b/main", "a/main"]


async def test_a_gang_stays_away_from_every_cluster_whose_admin_has_cancelled_a_part(world):
    a, *runners = [await world.org(name, offers=name != "a") for name in "abc"]
    await world.connect(a, *runners)
    gang = await settled(
        a.client(), await a.client().submit("work", {"seconds": 900}, count="1..2", rank="count()")
    )
    for runner in runners:
        await runner.agent.runner.oversight.cancel(CancelHere(HereFilter(org="a")), "the admin")
    assert (await settled(a.client(), gang, 90)).state == "Pending"
    assert [len(runner.backend.launches) for runner in runners] == [1, 1]


async def test_a_gang_stays_away_although_its_home_stopped_it_before_hearing_of_the_cancel(world):
    a, b, c = [await world.org(name, offers=name != "a") for name in "abc"]
    await world.connect(a, b, c)
    await settled(a.client(), await a.client().submit("work", {"seconds": 900}, count="1..2", rank="count()"))
    world.wires.tap = lambda sender, to, packet: (
        [] if sender == "c" and is_call(packet, "report") else [packet]
    )
    for runner in (c, b):
        await runner.agent.runner.oversight.cancel(CancelHere(HereFilter(org="a")), "the admin")
    await asyncio.sleep(2)
    pass_all(world)
    await asyncio.sleep(90)
    assert [len(runner.backend.launches) for runner in (b, c)] == [1, 1]


async def test_a_cancel_or_a_pause_while_inputs_are_fetched_launches_nothing(world):
    a, b = await pair(world)
    await stored(a, 100_000)
    world.wires.tap = lambda sender, to, packet: (
        [] if sender == "b" and is_call(packet, "input") else [packet]
    )
    client = a.client()
    jobs = [
        await client.submit("work", {"text": text, "input": "lake:a/refs/ecoli"}, retries=0) for text in "12"
    ]
    await until(lambda: len(b.agent.runner.held()) == 2, 5)
    await admin(b, control.CANCEL_HERE, CancelHere(HereFilter((jobs[0].id,))))
    await admin(b, control.PAUSE, Pause())
    await b.kill()
    pass_all(world)
    await b.start()
    assert [(await settled(client, job, 100)).state for job in jobs] == ["Pending", "Pending"]
    assert not b.backend.launches
    await admin(b, control.RESUME)
    assert [(await settled(client, job, 100)).state for job in jobs] == ["Pending", "Completed"]


async def test_the_admin_lists_and_cancels_more_jobs_than_fit_in_a_packet(world):
    a, b = await pair(world)
    b.backend.hold(queue_places=60)
    jobs = await asyncio.gather(*(a.client().submit("work", {"text": str(number)}) for number in range(60)))
    await until(lambda: len(b.agent.runner.held()) == 60, 60)
    ids = sorted(job.id for job in jobs)
    assert sorted(row.id for row in await here(b)) == ids
    ended = await admin(b, control.CANCEL_HERE, CancelHere(HereFilter(tuple(ids * 10))))
    assert sorted(row.id for row in ended.attempts) == ids


async def test_a_first_grant_that_comes_after_the_admin_has_cancelled_the_second_is_declined(world):
    a, b = await pair(world)
    first = await unsent_grant(a, {"seconds": 100})
    assert await decline(a, b, replace(first, attempt=replace(first.attempt, number=2))) is None
    await admin(b, control.CANCEL_HERE, CancelHere(HereFilter((first.attempt.job,))))
    assert await decline(a, b, first) == "its admin cancelled the job"


async def test_an_attempt_that_is_neither_queued_nor_fetching_has_a_reason(world):
    a, b = await caching(world)
    b.backend.identifies_in_s = 20
    await a.client().submit("work", {"seconds": 100})
    await asyncio.sleep(3)
    assert [(row.state, row.reason) for row in await here(b)] == [("Pending", "starting")]
