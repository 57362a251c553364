"""Offers, shares and taking back, on virtual time. A task is a number of seconds."""

import asyncio
import pickle

import pytest

from lidc_agent import LidcError
from lidc_agent.client.jobs import queries
from lidc_agent.frameworks.driver import Driver
from lidc_agent.frameworks.slot import SlotOptions
from lidc_agent.net.packet import Data, Interest
from lidc_agent.protocol.frameworks import ATTACH, NEXT_OFFER, VANISHED_S
from lidc_agent.protocol.jobs import OfJob
from lidc_agent.protocol.request import Request
from lidc_agent.protocol.resources import Resources
from simulator.backend import EXECUTOR_APP
from simulator.world import until
from tests.scenes import ONE_SLOT, invited, is_call, settled

EIGHT_SLOTS = (Resources(8, 65536),)


class Scheduler:
    """With `seconds`, it takes every offer for a task of that length."""

    def __init__(self, machine, slots=1, seconds=None, idle_s=30):
        self.offers, self.updates, self.errors, self.seconds = [], [], [], seconds
        self.session = machine.session()
        terms = SlotOptions(b"", frozenset(), idle_s, False, self._offered, self.updates.append)
        self.driver = Driver(self.session, Request("python"), terms, self.errors.append)
        self.driver.want(slots)

    def accept(self, offer, *seconds):
        self.driver.accept(offer, [(task, pickle.dumps(task)) for task in seconds])

    def _offered(self, offer):
        self.offers.append(offer)
        if self.seconds is not None:
            self.accept(offer, self.seconds)

    @property
    def states(self):
        return [update.state for update in self.updates]


async def overlay(world, homes="a", runners="b", nodes=ONE_SLOT):
    machines = [await world.org(name, offers=False) for name in homes]
    for name in runners:
        machines.append(await world.org(name, nodes=nodes))
        (machines[-1].folder.apps / "python.toml").write_text(EXECUTOR_APP)
    await world.connect(*machines)
    return machines


def held(machine, owner):
    running = machine.backend.running
    return sum(
        task.owner.endswith(owner) and task.workspace in running for _, task in machine.backend.launches
    )


async def test_one_grant_covers_the_executor_which_is_offered_again_when_its_tasks_end(world):
    a, b = await overlay(world)
    framework = Scheduler(a)
    await until(lambda: framework.offers)
    [cold] = framework.offers
    assert (cold.cluster, cold.warm, cold.attributes["Cpus"], b.backend.launches) == ("b/main", False, 1, [])
    framework.accept(cold, 1, 2)
    await until(lambda: len(framework.offers) == 2)
    assert (framework.offers[1].warm, framework.offers[1].executor) == (True, cold.executor)
    framework.accept(framework.offers[1], 3)
    await until(lambda: len(framework.offers) == 3)
    assert [update.result for update in framework.updates] == [1, 2, 3]
    assert (
        [entry.event for entry in a.agent.overlay.audit.entries()].count("granted")
        == len(b.backend.launches)
        == 1
    )
    await framework.driver.close()
    assert (await a.client().status(cold.executor)).state == "Completed"
    assert b.folder.database().value("SELECT total(cpu_s) FROM usage WHERE direction = 'given'") >= 6


async def test_a_rejected_offer_starts_nothing_and_another_clusters_comes(world):
    a, b, c = await overlay(world, runners="bc")
    framework = Scheduler(a)
    await until(lambda: framework.offers)
    framework.driver.reject(framework.offers[0])
    await until(lambda: len(framework.offers) == 2, 1)
    assert {offer.cluster for offer in framework.offers} == {"b/main", "c/main"}
    assert b.backend.launches == c.backend.launches == []
    await framework.driver.close()


@pytest.mark.parametrize("warm", [False, True])
async def test_an_unanswered_offer_expires_and_its_slot_goes_to_a_job(world, warm):
    a, _ = await overlay(world)
    framework = Scheduler(a, idle_s=3)
    await until(lambda: framework.offers)
    if warm:
        framework.accept(framework.offers[0])
        await until(lambda: framework.offers[-1].warm)
    offer = framework.offers[-1]
    assert (await a.client().wait(await a.client().submit("work"), 10)).state == "Completed"
    framework.accept(offer, 1)
    assert (framework.states, "had expired" in str(framework.updates[0].error)) == (["lost"], True)
    await framework.driver.close()


async def test_a_framework_has_first_refusal_on_its_slot_and_loses_it_by_refusing(world):
    a, b = await overlay(world)
    framework = Scheduler(a, seconds=1)
    await until(lambda: framework.updates)
    job = await settled(a.client(), await a.client().submit("work"), 10)
    assert (job.state, len(framework.updates) >= 9, len(b.backend.launches)) == ("Pending", True, 1)
    framework.seconds = None
    await asyncio.sleep(1.1)
    framework.driver.reject(framework.offers[-1])
    assert (await a.client().wait(job, 3)).state == "Completed"
    await framework.driver.close()


@pytest.mark.parametrize(("share", "kept"), [(1, 4), (3, 2)])
async def test_slots_beyond_a_share_are_taken_back_between_tasks_for_another_orgs_jobs(world, share, kept):
    x, y, b = await overlay(world, "xy", nodes=EIGHT_SLOTS)
    await b.allow("y", f"[accept]\nshare = {share}")
    framework = Scheduler(x, 8, seconds=2)
    await until(lambda: held(b, "@x") == 8)
    for _ in range(10):
        await y.client().submit("work", {"seconds": 1000})
    await asyncio.sleep(100)
    assert (held(b, "@x"), held(b, "@y"), set(framework.states)) == (kept, 8 - kept, {"finished"})
    await framework.driver.close()


async def test_two_frameworks_and_the_jobs_of_one_org_share_alike(world):
    a, b = await overlay(world, nodes=(Resources(6, 65536),))
    first = Scheduler(a, 6, seconds=2)
    await until(lambda: len(first.driver.slots) == 6)
    second = Scheduler(await invited(world, a, "user", "bo"), 6, seconds=2)
    for _ in range(6):
        await a.client().submit("work", {"seconds": 1000})
    await asyncio.sleep(150)
    assert (len(first.driver.slots), len(second.driver.slots), len(b.backend.running)) == (2, 2, 6)
    await asyncio.gather(first.driver.close(), second.driver.close())


async def busy_with_long_tasks(world, slots):
    x, y, b = await overlay(world, "xy", nodes=(Resources(slots, 65536),))
    framework = Scheduler(x, slots, seconds=1000, idle_s=600)
    await until(lambda: held(b, "@x") == slots)
    await asyncio.sleep(25)
    return x, y, framework


@pytest.mark.parametrize("own", [False, True])
async def test_one_slot_beyond_a_share_is_taken_by_force_from_a_task_that_outlasts_its_grace(
    world, seldom_probing, own
):
    x, y, framework = await busy_with_long_tasks(world, 4)
    client = (x if own else y).client()
    assert (await client.wait(await client.submit("work"), 70)).state == "Completed"
    await asyncio.sleep(200)
    assert (framework.states, "slot was taken back" in str(framework.updates[0].error)) == (["lost"], True)
    await framework.driver.close()


@pytest.mark.parametrize("after_s", [1, 15])
async def test_no_task_is_stopped_for_a_job_that_has_been_cancelled(world, seldom_probing, after_s):
    _, y, framework = await busy_with_long_tasks(world, 4)
    job = await y.client().submit("work")
    await asyncio.sleep(after_s)
    await y.client().cancel(job)
    await asyncio.sleep(200)
    assert framework.states == []
    await framework.driver.close()


async def test_a_frameworks_last_slot_is_taken_only_when_its_task_has_ended(world, seldom_probing):
    _, y, framework = await busy_with_long_tasks(world, 1)
    assert (await y.client().wait(await y.client().submit("work"), 1050)).state == "Completed"
    assert framework.states == ["finished"]
    await framework.driver.close()


async def test_an_idle_executor_is_taken_before_a_busy_one(world):
    x, y, b = await overlay(world, "xy", nodes=(Resources(3, 65536),))
    framework = Scheduler(x, 2, seconds=1, idle_s=600)
    await until(lambda: held(b, "@x") == 2)
    framework.driver.want(3)
    await asyncio.sleep(25)
    framework.seconds = None
    await asyncio.sleep(2)
    framework.accept(list(framework.driver.slots.values())[-1].offer, 100)
    assert (await y.client().wait(await y.client().submit("work"), 15)).state == "Completed"
    await framework.driver.close()


@pytest.mark.parametrize(("who", "other"), ["ab", "ba"])
async def test_an_executor_takes_no_new_task_once_either_side_has_closed_its_policy(world, who, other):
    a, b = await overlay(world)
    framework = Scheduler(a, seconds=1)
    await until(lambda: framework.updates)
    await world.machines[who].allow(other, "")
    await until(lambda: not b.backend.running, 10)
    await until(lambda: framework.errors)
    await framework.driver.close()


async def test_a_framework_that_waits_is_told_when_no_cluster_will_have_it_any_more(world):
    a, b = await overlay(world)
    await a.client().submit("work", {"seconds": 500})
    await asyncio.sleep(1)
    framework = Scheduler(a)
    await asyncio.sleep(5)
    await b.allow("a", "")
    await until(lambda: framework.errors, 30)
    await framework.driver.close()


async def test_a_framework_is_held_to_its_orgs_quota(world):
    a, b = await overlay(world, nodes=EIGHT_SLOTS)
    await b.allow("a", "[accept]\nquota.cpu = 3")
    framework = Scheduler(a, 8, seconds=2)
    await asyncio.sleep(40)
    assert len(b.backend.running) == len(b.backend.launches) == 3
    assert (await a.client().wait(await a.client().submit("work"), 30)).state == "Completed"
    await framework.driver.close()


async def test_the_slots_and_the_waiting_job_of_a_vanished_framework_are_taken_back(world):
    a, b = await overlay(world)
    bo = await invited(world, a, "user", "bo")
    framework = Scheduler(bo, 2, seconds=10_000)
    await until(lambda: b.backend.running)
    await asyncio.sleep(2)
    world.wires.dark.add("bo")
    await until(lambda: not b.backend.running, VANISHED_S + 5)
    await asyncio.sleep(2)
    records = a.agent.home.jobs
    ended = [job.reason for _, job in records.following(0, 9)]
    assert (records.unfinished, ["has vanished" in reason for reason in ended]) == (0, [True, True])
    world.wires.dark.clear()
    await framework.driver.close()


@pytest.mark.parametrize("victim", ["a", "b"])
async def test_a_restart_of_the_home_loses_no_task_and_one_of_the_runner_says_so(world, victim):
    a, b = await overlay(world)
    framework = Scheduler(a, seconds=10)
    await until(lambda: b.backend.running)
    await asyncio.sleep(2)
    await world.machines[victim].kill()
    await asyncio.sleep(2)
    await world.machines[victim].start()
    await until(lambda: len(framework.updates) == 2)
    assert framework.states == ["finished" if victim == "a" else "lost", "finished"]
    assert len(b.backend.running) == 1
    await framework.driver.close()


async def test_tasks_run_once_and_in_order_over_a_path_that_loses_repeats_and_reorders_and_no_relay_reads_them(
    world,
):
    a, _ = await overlay(world)
    framework, chance, seen = Scheduler(a), a.host.random, []
    await until(lambda: framework.offers)
    framework.accept(framework.offers[0])
    await until(lambda: framework.offers[-1].warm)

    def tap(sender, receiver, packet):
        if sender == receiver or not is_call(packet, "pipe", Interest | Data):
            return [packet]
        seen.append(packet.wire)
        again = packet.with_nonce(chance.randbytes(4)) if isinstance(packet, Interest) else packet
        return chance.choices([[packet], [], [packet, again]], [8, 1, 1])[0]

    world.wires.tap, world.wires.late_s = tap, lambda: chance.choice((0, 0, 0.03))
    tasks = [number / 1e6 for number in range(8000)]
    framework.accept(framework.offers[-1], *tasks)
    await until(lambda: len(framework.updates) >= len(tasks), 600)
    assert [update.result for update in framework.updates] == tasks
    assert not any(pickle.dumps(tasks[1]) in wire for wire in seen)
    await framework.driver.close()


async def test_only_its_owner_reaches_an_executor_or_its_offers(world):
    a, b = await overlay(world)
    framework, other = Scheduler(a, seconds=100), (await invited(world, a, "user", "bo")).session()
    await until(lambda: b.backend.running)
    await asyncio.sleep(1)
    [job], runner = framework.driver.slots, b.agent.overlay.credential.identity
    with pytest.raises(LidcError, match="has not started such an executor"):
        await other.call_holder(runner, ATTACH, OfJob(job))
    with pytest.raises(LidcError, match="has no executor"):
        await other.call(NEXT_OFFER, OfJob(job))
    with pytest.raises(LidcError, match="already has its framework"):
        await framework.session.call_holder(runner, ATTACH, OfJob(job))
    await framework.driver.close()


async def test_with_no_cluster_that_allows_it_a_framework_is_told_why(world):
    a, b = await overlay(world)
    await b.allow("a", '[accept]\napps = ["work"]')
    await asyncio.sleep(1)
    framework = Scheduler(a)
    await until(lambda: framework.errors, 5)
    assert "no cluster will run an executor. b/main:" in str(framework.errors[0])
    assert await queries.all_jobs(framework.session) == []
