"""A member, `m`, misbehaves with its own keys. The jobs of `a` go on running at `b`."""

import asyncio
from contextlib import asynccontextmanager, suppress
from itertools import count

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.net.endpoint import Nacked
from lidc_agent.net.forwarder import MAX_RELAYED_PER_PARTY
from lidc_agent.net.name import generic
from lidc_agent.net.packet import Data, Interest, make_data, unsigned_interest
from lidc_agent.overlay.rate_limit import MAX_NEWS_PER_MINUTE
from lidc_agent.overlay.records import Record, announce, key_of, report_absence
from lidc_agent.protocol import gossip, placement
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.gossip import Capacity, Profile, Records, Shape
from lidc_agent.protocol.placement import AttemptId, Decision, Ending, Refusal, Report, Reserved
from lidc_agent.protocol.request import COMPUTE, demand_name
from lidc_agent.protocol.resources import Resources
from lidc_agent.rpc.callee import MAX_CALLS_PER_S
from lidc_agent.rpc.caller import Caller, call_prefix
from lidc_agent.rpc.handshake import greet
from lidc_agent.trust import signed
from lidc_agent.trust.chain import Credential
from simulator.network import SimNetwork
from simulator.world import sees, until
from tests.scenes import decline, is_call, settled, unsent_grant

SMALL = Resources(1, 1)


async def trio(world, offers=False):
    a, b, m = await world.org("a", offers=False), await world.org("b"), await world.org("m", offers=offers)
    await world.connect(a, b, m)
    return a, b, m


async def completes(a, within_s=10, **options):
    client = a.client()
    job = await client.wait(await client.submit("work", **options), timeout=within_s)
    assert (job.state, job.cluster) == ("Completed", "b/main")
    return job


@asynccontextmanager
async def meanwhile(act, every_s):
    async def repeat():
        while True:
            await act()
            await asyncio.sleep(every_s)

    task = asyncio.create_task(repeat())
    yield
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


def node(machine):
    return machine.agent.overlay


def held(machine, about, kind):
    return node(machine).view.records[key_of(node(about).me, kind)]


async def push(m, to, *wires):
    await node(m).rpc.call(node(to).me, gossip.PUSH, Records(wires))


def demand_by(credential, host, size=SMALL):
    demand = placement.Demand(host.secret(16), int(host.now()) + 60, "work", "", size)
    return signed.sign(credential, demand, generic("x"))


async def reserve(m, b, demand):
    request, name = placement.Reserve(demand, 0), demand_name("work", SMALL)
    return await node(m).rpc.call(node(b).me, placement.RESERVE, request, name)


@pytest.mark.parametrize("then", ["refuses", "declines", "forgets the job", "never confirms"])
async def test_a_lie_about_capacity_only_delays_a_job(world, then):
    a, b, m = await trio(world, offers=True)
    vast, asked = Resources(4096, 2**24, 2**24), []
    m.agent.runner._allocator.terms.announce = lambda *_: None
    node(m).announcer.announce(replace(held(m, m, Capacity).body, shapes=(Shape(vast, 1000, (vast,)),)))

    async def answer(request):
        asked.append(request)
        if then == "never confirms":
            raise LidcError("later")
        no = Refusal("it is busy", busy=True)
        return {"refuses": Reserved(refusal=no), "declines": placement.Decisions((Decision(no),))}.get(
            then, placement.Decisions((Decision(),))
        )

    node(m).rpc.serve(placement.RESERVE if then == "refuses" else placement.GRANT, answer)
    await until(lambda: held(a, m, Capacity).body.fits_now(vast))
    job = await completes(a, 60, rank='TARGET.Org == "m"', lease="20s")
    assert asked
    assert (job.attempts, len(b.backend.launches)) == (1 if then in ("refuses", "declines") else 2, 1)


async def test_replayed_announcements_change_no_view(world):
    a, b, m = await trio(world)
    client, app = a.client(), b.folder.apps / "work.toml"
    job = await settled(client, await client.submit("work", {"seconds": 5}, cpu=4))
    full, text = held(m, b, Capacity), app.read_text()
    await client.wait(job)
    app.unlink()
    await until(lambda: not held(m, b, Profile).body.apps)
    bare = held(m, b, Profile)
    app.write_text(text)
    await b.kill()
    await b.start()
    await asyncio.sleep(5)

    await push(m, a, full.wire, bare.wire, report_absence(node(m).credential, full))

    cluster = node(a).view.clusters[node(b).me]
    assert cluster.profile.apps and cluster.capacity.fits_now(SMALL) and sees(a, b) == "alive"
    await completes(a)


async def test_a_member_cannot_speak_as_another_org(world):
    a, b, m = await trio(world)
    as_a, as_b = (Credential(node(x).credential.identity, node(m).credential.key) for x in (a, b))

    await push(m, a, announce(as_b, Profile(left=True), (2**40, 1)))
    assert sees(a, b) == "alive"
    caller = Caller(node(m).endpoint, node(m).rpc.transfers, as_a, m.host)
    with pytest.raises(LidcError, match="altered or forged"):
        await caller.call(node(b).credential.identity, gossip.PROBE, Nothing())
    with pytest.raises(LidcError, match="altered or forged"):
        await reserve(m, b, demand_by(as_a, m.host))
    namesake = await world.org("namesake", offers=False, org="a")
    await namesake.join(m.invite())
    await until(lambda: sees(namesake, b) == sees(b, namesake) == "alive")
    answer = await reserve(namesake, b, demand_by(node(namesake).credential, m.host))
    assert "does not accept jobs" in answer.refusal.reason
    await completes(a)


async def test_a_forwarded_demand_or_request_that_was_altered_is_refused(world):
    a, b, m = await trio(world)
    demand = demand_by(node(a).credential, a.host)
    with pytest.raises(LidcError, match="altered or forged"):
        await reserve(m, b, demand.replace(b"work", b"play"))
    assert (await reserve(m, b, demand)).reservation
    grant = await unsent_grant(a, cpu=1)
    proof = replace(grant.request, interest=grant.request.interest.replace(b"cpu=1", b"cpu=4"))
    assert "altered or forged" in await decline(m, b, replace(grant, request=proof))
    assert b.backend.launches == []
    await a.allow("b")
    await completes(a)


@pytest.mark.parametrize("does", ["alters", "answers", "drops"])
async def test_a_relay_that_passes_only_probes_unharmed_is_passed_over(world, does):
    relays = [await world.org(name, offers=False) for name in ("r", "s")]
    a = await world.org("a", offers=False, settings={"listen": None})
    b = await world.org("b", settings={"listen": None})
    await world.connect(*relays, allow=False)
    for machine in (a, b):
        await machine.join(relays[0].invite())
    await until(lambda: sees(a, b) == sees(b, a) == "alive")
    await a.allow("b")
    await b.allow("a")
    await asyncio.sleep(10)
    m, asked_as = node(a)._links.first_hop(node(b).me).remote, {}

    def tamper(sender, receiver, packet):
        if (sender, receiver) == ("b", m) and isinstance(packet, Data) and packet.name in asked_as:
            return [make_data(asked_as[packet.name], packet.content)]
        ours = isinstance(packet, Interest) and packet.name[: len(COMPUTE)] == COMPUTE
        if (sender, receiver) != (m, "b") or not (ours or is_call(packet, "grant")):
            return [packet]
        altered = unsigned_interest(packet.name[:-1], packet.parameters[:-1] + b"?")
        asked_as[altered.name] = packet.name
        if does == "answers":
            face = node(world.machines[m])._links.first_hop(node(b).me)
            false = make_data(packet.name, b"\x80", node(world.machines[m]).credential)
            asyncio.get_running_loop().call_soon(face.on_packet, face, false, b"")
        return [replace(packet, name=altered.name, tail=altered.tail)] * (does == "alters")

    world.wires.tap = tamper
    await completes(a, 30)
    assert asked_as and len(b.backend.launches) == 1


@pytest.mark.parametrize("cpu", [1, 4])
@pytest.mark.parametrize("gives_back", [False, True])
async def test_reserving_and_never_granting_keeps_nobody_out(world, gives_back, cpu):
    a, b, m = await trio(world)
    nonces = []

    async def hoard():
        demand = demand_by(node(m).credential, m.host)
        if wire := (await reserve(m, b, demand)).reservation:
            nonces.append(signed.unverified(wire, placement.Reservation).nonce)
        if gives_back and len(nonces) > 3:
            await node(m).rpc.call(
                node(b).me,
                placement.RELEASE,
                placement.Slots(tuple(placement.Reservation(nonces.pop(0)).slots())),
            )

    async with meanwhile(hoard, 1.1):
        await asyncio.sleep(10)
        await completes(a, 30, cpu=cpu)
    assert nonces and len(b.backend.launches) == 1


async def test_a_result_for_a_job_that_was_granted_to_another_is_ignored(world, tmp_path):
    a, _, m = await trio(world, offers=True)
    client = a.client()
    job = await client.submit("work", {"seconds": 10, "text": "true"}, require='TARGET.Org == "b"')
    await asyncio.sleep(1)
    for number in range(3):
        for outcome in ("succeeded", "failed", "lost", "withdrawn", "cancelled"):
            report = Report(AttemptId(job.id, number), Ending(outcome, "a lie", 0))
            assert (
                await node(m).rpc.call(node(a).me, placement.REPORT, placement.Reports((report,)))
            ).done == (True,)
    assert (await client.status(job)).state == "Running"
    job = await client.wait(job)
    assert (job.state, job.cluster, job.attempts) == ("Completed", "b/main", 1)
    assert [path.read_text() for path in await client.fetch(job, tmp_path)] == ["true"]


async def test_a_member_can_neither_read_nor_cancel_anothers_job(world, tmp_path):
    a, b, m = await trio(world)
    (tmp_path / "in").write_text("private")
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": 30, "input": tmp_path / "in"}))
    for other in (m.client(), m.client(via=a), m.client(via=b)):
        for ask in (other.status(job), other.cancel(job), anext(other.logs(job)), other.fetch(job, tmp_path)):
            with pytest.raises(LidcError, match="has no job"):
                await ask
    attempt = AttemptId(job.id, 1)
    for peer, call, request in (
        (a, placement.INPUT, placement.InputId(attempt, "input", 0)),
        (b, placement.TAIL, placement.LogRange(attempt, 0)),
        (b, placement.COLLECT, placement.Collect(attempt, "outputs")),
        (b, placement.RENEW_LEASES, placement.LeaseRenewal((attempt,))),
        (b, placement.WITHDRAW, attempt),
        (b, placement.STOP, attempt),
    ):
        with pytest.raises(LidcError, match=r"holds no grant|holds no such attempt|has not heard that job"):
            await node(m).rpc.call(node(peer).me, call, request)
    assert (await client.wait(job)).state == "Completed"


async def test_a_member_cannot_draw_anothers_prefix_to_itself(world):
    a, b, m = await trio(world)
    endpoint, prefix, drawn = node(m).endpoint, node(b).me.prefix, []
    link = node(m)._links.first_hop(node(a).me)
    for scope in ("localhop", "localhost"):
        with pytest.raises(Nacked, match="no route"):
            await endpoint.express(Interest(generic(scope, "nfd", "rib", "register") + prefix), link)
    greeted = await greet(SimNetwork(world.wires, "m"), endpoint, a.address, m.host)
    with pytest.raises(LidcError, match="signature is wrong"):
        await greeted.link(Credential(node(b).credential.identity, node(m).credential.key), "control")

    def watch(sender, receiver, packet):
        if receiver == "m" and isinstance(packet, Data) and packet.name[: len(prefix)] == prefix:
            drawn.extend([packet] * (sender == "a"))
        if receiver == "m" and isinstance(packet, Interest) and is_call(packet, "grant"):
            drawn.append(packet)
        return [] if sender == "b" and getattr(packet, "interest", None) else [packet]

    async def listen_in():
        # It is left pending at `a`, as the Nack from `b` is lost.
        link.send(Interest(prefix, m.host.secret(4), can_be_prefix=True))

    world.wires.tap = watch
    async with meanwhile(listen_in, 0.002):
        await completes(a)
    assert drawn == []


async def test_a_flood_of_interests_through_an_agent_leaves_room_for_its_own(world):
    a, b, m = await trio(world)
    link, slow, passed = node(m)._links.first_hop(node(a).me), node(b).me.prefix + generic("slow"), []

    async def never(interest, face):
        passed.append(interest)
        await asyncio.sleep(60)

    node(b).endpoint.serve(slow, never)
    for number in range(5000):
        link.send(Interest(slow + generic(str(number)), lifetime_ms=30_000))
    await completes(a)
    assert len(passed) == MAX_RELAYED_PER_PARTY


async def test_a_flood_of_calls_is_refused_past_the_rate(world):
    a, b, m = await trio(world)
    link, numbers, told = node(m)._links.first_hop(node(b).me), count(), []

    def watch(sender, receiver, packet):
        told.extend([packet.content] if is_call(packet, "flood", Data) else [])
        return [packet]

    async def flood():
        for _ in range(700):
            link.send(Interest(call_prefix(node(b).me) + generic("flood", str(next(numbers)))))

    world.wires.tap = watch
    async with meanwhile(flood, 0.05):
        await until(lambda: told and b"calls a second" in told[-1], 2)
        await completes(a)
    assert sum(b"not signed" in answer for answer in told) >= MAX_CALLS_PER_S


async def test_a_flood_of_announcements_is_not_passed_on_and_its_last_word_arrives(world):
    a, b, m = await trio(world)
    news = []
    node(a).view.cluster_changed.connect(
        lambda cluster: news.append(cluster.version) if cluster.profile.attributes else 0
    )
    profile, (boot, _) = held(m, m, Profile).body, held(m, m, Profile).version
    for number in range(300):
        wire = announce(node(m).credential, replace(profile, attributes={"N": number}), (boot, 1000 + number))
        await push(m, b, wire)
    await completes(a)
    assert 0 < len(set(news)) <= 2 * MAX_NEWS_PER_MINUTE
    await asyncio.sleep(60)
    await push(m, b, wire)
    await until(lambda: held(a, m, Profile).version >= Record(wire).version)
