"""Waiting for jobs, batches and logs through the change feed."""

import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.client.jobs import queries, submission
from lidc_agent.client.progress import Display
from lidc_agent.home import feed
from lidc_agent.protocol.feed import LONG_HOLD_S, Question
from lidc_agent.protocol.request import Request
from lidc_agent.rpc.callee import Callee
from simulator.world import until
from tests.client.test_batches import begun
from tests.scenes import invited, pair, record, settled


@pytest.fixture
def verbs(monkeypatch):
    """The verbs of the users' calls that agents have taken."""
    taken, authenticate = [], Callee._authenticate

    def noting(self, interest, envelope):
        signer, call, handler = authenticate(self, interest, envelope)
        if signer.principal.role == "user":
            taken.append(call.verb)
        return signer, call, handler

    monkeypatch.setattr(Callee, "_authenticate", noting)
    return taken


class Notes(Display):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


async def collect(items, into):
    async for item in items:
        into.append(item)


async def test_one_held_call_serves_all_that_a_session_waits_for(world, verbs):
    a, _ = await pair(world)
    client = a.client()
    jobs = await asyncio.gather(*(client.submit("work", {"seconds": 100, "text": str(n)}) for n in range(3)))
    await asyncio.sleep(1)
    verbs.clear()
    waiting = asyncio.gather(*(client.wait(job) for job in jobs * 200))
    await asyncio.sleep(3 * LONG_HOLD_S + 1)
    assert verbs == ["follow"] * 5  # 600 questions take two calls.
    assert {job.state for job in await waiting} == {"Completed"}
    assert set(verbs) == {"follow"}


async def test_a_silent_log_is_not_polled_and_its_next_bytes_are_pushed(world, verbs):
    a, b = await pair(world)
    client, pages = a.client(), []
    job = await settled(client, await client.submit("work", {"seconds": 100}))
    following = asyncio.create_task(collect(client.logs(job, follow=True), pages))
    await asyncio.sleep(1)
    tails = record(world, "tail")
    verbs.clear()
    await asyncio.sleep(2 * LONG_HOLD_S)
    assert (tails, verbs) == ([], ["follow"] * 2)
    [wait] = b.agent.runner._log_watch._waits
    with wait.workspace.log.open("ab") as log:
        log.write(b"more")
    await asyncio.sleep(0.5)
    assert pages[-1] == b"more"
    await following


async def test_a_reason_that_changes_with_no_commit_is_told(world):
    a, b = await pair(world)
    client, seen = a.client(), []
    job = await settled(client, await client.submit("work", {"seconds": 1000}))
    following = asyncio.create_task(collect(queries.changes(a.session(), job.id), seen))
    await asyncio.sleep(1)
    await b.kill()
    await until(lambda: "out of touch" in seen[-1].reason)
    following.cancel()


async def test_a_waiter_notices_a_silent_agent_long_before_its_call_times_out(world):
    a, _ = await pair(world)
    session = (await invited(world, a, "user", "bo")).session()
    session.display = Notes()
    job = await submission.send(session, Request("work", params={"seconds": ("30",)}))
    waiting = asyncio.create_task(queries.ended(session, job.id))
    await asyncio.sleep(1)
    world.wires.tap = lambda sender, receiver, packet: [] if "bo" in (sender, receiver) else [packet]
    await asyncio.sleep(5)
    assert "trying again" in session.display.notes[0]
    world.wires.tap = lambda sender, receiver, packet: [packet]
    assert (await waiting).state == "Completed"


async def test_a_wait_outlasts_a_restart(world):
    a, _ = await pair(world)
    client = a.client()
    waiting = asyncio.create_task(client.wait(await client.submit("work", {"seconds": 10}), timeout=15))
    await asyncio.sleep(1)
    await a.kill()
    await a.start()
    assert (await waiting).state == "Completed"


async def test_the_feed_tells_nothing_of_another_users_job(world):
    a, _ = await pair(world)
    job = await a.client().wait(await a.client().submit("work"))
    other = await invited(world, a, "user", "bo")
    assert await other.session().wait_for(Question(job.id, "end")) is None
    with pytest.raises(LidcError, match="has no job"):
        await other.client().wait(job)


@pytest.mark.parametrize("limit", ["MAX_FEEDS_PER_USER", "MAX_QUESTIONS_PER_USER"])
async def test_past_a_limit_a_waiter_asks_with_short_calls_until_there_is_room(
    world, monkeypatch, verbs, limit
):
    monkeypatch.setattr(feed, limit, 1)
    a, _ = await pair(world)
    job = await a.client().submit("work", {"seconds": 100})
    first = asyncio.create_task(queries.ended(a.session(), job.id))
    await asyncio.sleep(1)
    second = asyncio.create_task(queries.ended(a.session(), job.id))
    await asyncio.sleep(8)
    assert 9 <= verbs.count("status") <= 12
    first.cancel()
    await asyncio.sleep(LONG_HOLD_S + feed.IDLE_S + 1)
    verbs.clear()
    assert ((await second).state, "status" in verbs) == ("Completed", False)


async def test_a_waiting_batch_says_why_and_does_not_poll(world, verbs, tmp_path):
    a, _ = await pair(world)
    await a.allow("b", "")
    (tmp_path / "sheet.csv").write_text("sample,text\none,1\ntwo,2\n")
    run = await begun(a, tmp_path / "sheet.csv")
    completing = asyncio.create_task(run.complete(tmp_path / "out", lambda: None))
    await asyncio.sleep(5)
    assert run.pending_reason == (await a.client().status(run.jobs["one"])).reason != ""
    verbs.clear()
    await asyncio.sleep(LONG_HOLD_S)
    assert (verbs, run.counts["Pending"]) == (["follow"], 2)
    await a.client().cancel(run.tracker.batch)
    assert (await completing, run.counts["Cancelled"]) == ([], 2)
