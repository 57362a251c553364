"""A partner's agent that misbehaves gets nothing run, and costs the runner no other job."""

import asyncio

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.lake.access import permits
from lidc_agent.net.name import generic
from lidc_agent.protocol import placement
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.placement import (
    AttemptId,
    Collect,
    Demand,
    Ending,
    InputId,
    LogRange,
    Report,
    Reserve,
)
from lidc_agent.protocol.request import demand_name
from lidc_agent.protocol.resources import Resources
from lidc_agent.trust import signed
from simulator.backend import APP
from tests.scenes import ONE_SLOT, decline, invited, pair, settled, unsent_grant


def demand_of(machine):
    demand = Demand(machine.host.secret(16), int(machine.host.now()) + 60, "work", "", Resources(1, 1))
    return Reserve(signed.sign(machine.agent.overlay.credential, demand, generic("x")), 0)


async def reserve(home, runner, request):
    return await home.agent.overlay.rpc.call(
        runner.agent.overlay.me, placement.RESERVE, request, demand_name("work", Resources(1, 1))
    )


async def test_each_attempt_is_taken_once_also_after_a_restart(world):
    a, b = await pair(world)
    grant = await unsent_grant(a)
    assert await decline(a, b, grant) is None
    await asyncio.sleep(1)
    await b.kill()
    await b.start()
    await asyncio.sleep(1)
    assert (await decline(a, b, grant), len(b.backend.launches)) == (None, 1)


async def test_a_decline_holds_after_the_policy_that_caused_it_has_changed(world):
    a, b = await pair(world)
    grant = await unsent_grant(a)
    await b.allow("a", "")
    assert "does not accept jobs from a" in await decline(a, b, grant)
    await b.allow("a", "[accept]")
    assert await decline(a, b, grant)
    assert b.backend.launches == []


async def test_a_grant_must_be_what_the_user_signed(world):
    a, b = await pair(world)
    grant, other = await unsent_grant(a, cpu=1), await unsent_grant(a)
    proof = grant.request
    for number, (forged, cause) in enumerate(
        [
            (replace(grant, resources=Resources(4, 512)), "another size"),
            (replace(grant, attempt=other.attempt), "id does not follow"),
            (
                replace(grant, request=replace(proof, interest=proof.interest.replace(b"cpu=1", b"cpu=4"))),
                "forged",
            ),
            (replace(grant, request=replace(proof, key=other.request.key)), "sealed for someone else"),
            (replace(grant, inputs={"text": ()}), "reads no dataset for the parameter 'text'"),
        ]
    ):
        assert cause in await decline(a, b, replace(forged, attempt=replace(forged.attempt, number=number)))
    assert b.backend.launches == []


async def test_one_org_cannot_grant_the_request_of_anothers_user(world):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c", offers=False)
    await world.connect(a, b, c)
    grant = await unsent_grant(a)
    assert "not made to c/main by one of its users" in await decline(c, b, grant)
    assert await decline(a, b, grant) is None


async def test_a_path_on_the_runner_never_passes_for_a_file(world):
    a, b = await pair(world)
    (a.folder.apps / "work.toml").write_text(APP.replace('type = "files"', 'type = "string"'))
    await asyncio.sleep(2)
    for path in (str(b.folder.keystore.key_path("agent")), "agent.key"):
        grant = await unsent_grant(a, {"input": path}, require='TARGET.Org == "b"')
        assert "parameter 'input'" in await decline(a, b, grant)
    assert b.backend.launches == []


async def test_the_grant_must_show_that_the_user_may_read_each_input(world, tmp_path):
    a, b = await pair(world)
    (tmp_path / "in").write_text("private")
    bob = await invited(world, a, "user", "bob")
    await datasets.put(bob.session(), tmp_path / "in", DataName("a", "bobs/in"))
    await datasets.put(a.session(), tmp_path / "in", DataName("a", "other/in"))
    grant, ada = await unsent_grant(a, {"input": tmp_path / "in"}), a.session().me.principal
    bobs, _ = await datasets.locate(bob.session(), DataName("a", "bobs/in"))
    other, _ = await datasets.locate(a.session(), DataName("a", "other/in"))
    forged = permits.sign(replace(bobs.permit, user=ada), b.agent.overlay.credential, b.host)
    for number, (wire, cause) in enumerate(
        [
            (bobs.wire, "does not show that ada@a may read"),
            (forged, "not signed by a/main"),
            (other.wire, "means /ndn/k8s/data/a/uploads/"),
        ]
    ):
        attempt = replace(grant.attempt, number=number)
        assert cause in await decline(a, b, replace(grant, attempt=attempt, inputs={"input": (wire,)}))


async def test_only_the_two_parties_to_an_attempt_can_touch_it(world, tmp_path):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c", offers=False)
    await world.connect(a, b, c)
    (tmp_path / "in").write_text("private")
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": 10, "input": tmp_path / "in"}))
    attempt, home, runner, third = (
        AttemptId(job.id, 1),
        a.agent.overlay.me,
        b.agent.overlay.me,
        c.agent.overlay.rpc,
    )

    for peer, call, request in (
        (home, placement.INPUT, InputId(attempt, "input", 0)),
        (runner, placement.TAIL, LogRange(attempt, 0)),
        (runner, placement.COLLECT, Collect(attempt, "log")),
        (runner, placement.STOP, attempt),
    ):
        with pytest.raises(LidcError, match=r"holds no grant|holds no such attempt|has not heard that job"):
            await third.call(peer, call, request)
    await third.call(home, placement.REPORT, placement.Reports((Report(attempt, Ending("failed", "a lie")),)))

    assert (await client.wait(job)).state == "Completed"
    with pytest.raises(LidcError, match="holds no grant"):
        await b.agent.overlay.rpc.call(home, placement.INPUT, InputId(attempt, "input", 0))


async def test_a_reservation_starts_nothing_lapses_by_itself_and_cannot_be_replayed(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    request = demand_of(a)
    assert (await reserve(a, b, request)).reservation
    job = await settled(a.client(), await a.client().submit("work"), placement.RESERVATION_S - 1)
    assert (job.state, b.backend.launches) == ("Pending", [])
    assert (await a.client().wait(job, timeout=2)).state == "Completed"
    with pytest.raises(LidcError, match="has been here before"):
        await reserve(a, b, request)
