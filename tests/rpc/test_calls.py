import asyncio
import dataclasses

import msgpack
import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.client.jobs.queries import all_jobs
from lidc_agent.errors import Unreachable
from lidc_agent.net.endpoint import Endpoint
from lidc_agent.net.name import generic
from lidc_agent.net.packet import Data, Interest, make_data, signed_interest, unsigned_interest
from lidc_agent.protocol import admin, data, gossip, lake
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.links import LINK, Link
from lidc_agent.protocol.request import COMPUTE, STATUS
from lidc_agent.protocol.versions import PROTOCOL_VERSION
from lidc_agent.rpc.caller import Caller, call_prefix
from lidc_agent.rpc.handshake import greet
from lidc_agent.rpc.transfers import Transfers
from simulator.network import SimNetwork
from tests.scenes import invited, is_call, pair, settled


class Stock:
    """A plain NDN program on an agent's local socket."""

    @classmethod
    async def at(cls, machine, user=None):
        self = cls()
        self.host, self.user = machine.host, (user or machine).folder.keystore.credential("user")
        self.endpoint = Endpoint(machine.host)
        self.face, _ = await machine._local(self.endpoint)
        return self

    def signed(self, name, **fields):
        parameters = msgpack.packb(fields) if fields else b""
        return signed_interest(name, parameters, self.user, self.host.now(), self.host.secret(8))

    async def ask(self, interest):
        return msgpack.unpackb((await self.endpoint.express(interest, self.face)).content)


async def test_the_papers_flat_name_is_a_request_on_the_wire_and_gets_a_plain_answer(world):
    a, b = await pair(world)
    stock = await Stock.at(a)
    answer = await stock.ask(stock.signed(COMPUTE + generic("mem=4&cpu=2&app=work&text=a%26b")))
    await asyncio.sleep(1)
    status = await stock.ask(stock.signed(STATUS + generic(answer["id"])))
    [(_, task)] = b.backend.launches
    assert (task.resources.cpu, task.resources.memory_mib, task.values["text"]) == (2, 4096, ("a&b",))
    assert (status["v"], status["state"], status["cluster"]) == (1, "Completed", "b/main")


async def test_a_plain_status_interest_is_passed_on_to_the_home(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work"))
    stock = await Stock.at(b, user=a)
    answer = await stock.ask(stock.signed(STATUS + generic(job.id), certs=stock.user.identity.certs))
    assert (answer["state"], answer.get("provisional")) == ("Completed", None)


async def test_a_replayed_request_starts_no_second_job_even_after_a_restart(world):
    a, b = await pair(world)
    stock = await Stock.at(a)
    request = stock.signed(COMPUTE + generic("app=work"))
    ids = {(await stock.ask(request))["id"] for _ in range(2)}
    await a.kill()
    await a.start()
    ids.add((await (await Stock.at(a)).ask(request))["id"])
    await asyncio.sleep(5)
    assert (len(ids), len(b.backend.launches)) == (1, 1)


async def test_a_request_is_good_only_at_the_home_that_it_names(world):
    a, _ = await pair(world)
    second = await invited(world, a, "cluster", "second")
    await second.start()
    await asyncio.sleep(1)
    stock = await Stock.at(second, user=a)
    request = stock.signed(
        COMPUTE + generic("app=work"), home=a.agent.overlay.me.uid, certs=stock.user.identity.certs
    )
    assert "does not name a/second as its home" in (await stock.ask(request))["error"]
    homeless = stock.signed(COMPUTE + generic("app=work"))
    assert (
        "does not name a/main"
        in (await stock.ask(replace(homeless, hint=a.agent.overlay.me.prefix)))["error"]
    )


async def test_a_stale_unsigned_or_altered_request_is_refused(world):
    a, _ = await pair(world)
    stock, name = await Stock.at(a), COMPUTE + generic("app=work")
    stale, fresh = stock.signed(name), stock.signed(name + generic("cpu=1"))
    await asyncio.sleep(301)
    altered = replace(
        stock.signed(name + generic("cpu=1")), name=name + generic("cpu=4") + fresh.name[-1:], tail=fresh.tail
    )
    for request, cause in (
        (stale, "one of the two clocks is wrong"),
        (Interest(name), "not signed"),
        (unsigned_interest(name, b"\x80"), "not signed"),
        (altered, "altered or forged"),
        (stock.signed(name, v=PROTOCOL_VERSION + 1), "its admin must upgrade"),
        (stock.signed(name, retries="many"), "malformed"),
        (stock.signed(call_prefix(a.agent.overlay.me) + generic("latest")), "must be sealed"),
    ):
        assert cause in (await stock.ask(request))["error"]
    assert await all_jobs(a.session()) == []


async def test_a_stock_request_with_an_unknown_field_is_refused_by_name(world):
    a, _ = await pair(world)
    stock, name = await Stock.at(a), COMPUTE + generic("app=work")
    for fields, cause in (
        ({"retires": 0}, "Did you mean 'retries'?"),
        ({"alternatives": [{"cpu": 1}, {"nodes": 4}]}, "field 'alternatives.nodes'"),
    ):
        answer = await stock.ask(stock.signed(name, **fields))
        assert (answer["v"], answer["code"]) == (1, "usage") and cause in answer["error"]
    assert await all_jobs(a.session()) == []


async def test_a_stock_client_may_give_version_1_and_send_a_whole_status_back(world):
    a, _ = await pair(world)
    stock = await Stock.at(a)
    fields = {"v": 1, "certs": stock.user.identity.certs, "retries": 0, "require": ""}
    status = await stock.ask(stock.signed(COMPUTE + generic("app=work"), **fields))
    assert (await stock.ask(stock.signed(STATUS + generic(status["id"]), **status)))["id"] == status["id"]


async def test_a_replayed_call_is_not_carried_out_again(world, tmp_path):
    a, _ = await pair(world)
    (tmp_path / "file").write_text("content")
    session, name, heard = a.session(), data.DataName("a", "refs/x"), []
    await datasets.put(session, tmp_path / "file", name)
    world.wires.tap = lambda sender, receiver, packet: heard.append(packet) or [packet]
    await session.call(lake.REMOVE, lake.Named(str(name)))
    await datasets.put(session, tmp_path / "file", name)
    answer = await (await Stock.at(a)).ask(next(packet for packet in heard if is_call(packet, "remove")))
    assert "replay" in answer["error"]
    assert len(await datasets.listed(session)) == 1


async def test_each_call_is_for_its_own_kind_of_caller(world):
    a, b = await pair(world)
    stock = await Stock.at(a, user=b)
    foreign = stock.signed(COMPUTE + generic("app=work"), certs=stock.user.identity.certs)
    assert "only from its own org's users" in (await stock.ask(foreign))["error"]
    with pytest.raises(LidcError, match="only the admin"):
        await b.agent.overlay.rpc.call(a.agent.overlay.me, admin.LEAVE, Nothing())
    for call in (admin.LEAVE, gossip.PROBE):
        with pytest.raises(LidcError, match="request from this user"):
            await a.session().call(call, Nothing())


async def test_a_stranger_gets_no_link_no_answer_and_no_job(world):
    a, stranger = await world.org("a"), await world.org("stranger")
    me, endpoint = stranger.agent.overlay.credential, Endpoint(stranger.host)
    greeted = await greet(SimNetwork(world.wires, "stranger"), endpoint, a.address, stranger.host)
    with pytest.raises(LidcError, match="not a member"):
        await greeted.link(me, "control")
    endpoint.forwarder.fib.add((), greeted.face)
    caller = Caller(endpoint, Transfers(endpoint, me.principal, stranger.host), me, stranger.host)
    with pytest.raises(Unreachable, match="no route"):
        await caller.call(greeted.listener, gossip.SYNC, gossip.Known())
    stock = await Stock.at(a, user=stranger)
    request = stock.signed(COMPUTE + generic("app=work"), certs=stock.user.identity.certs)
    assert "not a member" in (await stock.ask(request))["error"]
    await asyncio.sleep(11)
    assert (greeted.face.closed, a.backend.launches) == (True, [])


async def test_a_members_public_certificates_do_not_make_a_link(world):
    a, b = await pair(world)
    stranger = await world.org("stranger")
    network, endpoint = SimNetwork(world.wires, "stranger"), Endpoint(stranger.host)
    to_a, to_stranger = [await greet(network, endpoint, m.address, stranger.host) for m in (a, stranger)]
    b_key = b.agent.overlay.credential.key
    passed_on = dataclasses.replace(to_stranger, challenge=to_a.challenge).proof(b_key)
    for proof in (to_a.proof(stranger.agent.overlay.credential.key), passed_on):
        with pytest.raises(LidcError, match="signature is wrong"):
            await to_a.ask(
                LINK, Link(PROTOCOL_VERSION, "control", b.agent.overlay.credential.identity.certs, proof)
            )


async def test_a_listener_must_hold_the_key_of_the_agent_that_it_claims_to_be(world):
    a, b = await pair(world)
    world.wires.listeners["middle:1"] = (
        b.agent.overlay.credential.key.public.der,
        world.wires.listeners[a.address][1],
    )
    with pytest.raises(LidcError, match="claims to be a/main, but does not hold its key"):
        await greet(SimNetwork(world.wires, "b"), Endpoint(b.host), "middle:1", b.host)


async def test_an_answer_from_anyone_but_the_callee_counts_as_silence(world):
    a, b = await pair(world)

    def forge(sender, receiver, packet):
        forged = is_call(packet, "probe", Data)
        return [make_data(packet.name, packet.content, a.agent.overlay.credential) if forged else packet]

    world.wires.tap = forge
    with pytest.raises(Unreachable, match="not signed by b/main"):
        await a.agent.overlay.rpc.call(b.agent.overlay.me, gossip.PROBE, Nothing())


async def test_a_request_larger_than_a_packet_is_delivered_and_one_over_the_limit_is_refused(world, tmp_path):
    a, _ = await pair(world)
    client = a.client()
    attrs = {f"Note{n}": "x" * 4000 for n in range(20)}
    job = await client.wait(await client.submit("work", attrs=attrs, require="size(Note19) == 4000"))
    assert job.state == "Completed"
    with pytest.raises(LidcError, match="over the limit of 512KiB"):
        await client.submit("work", attrs={f"Note{n}": "€" * 4000 for n in range(60)})
