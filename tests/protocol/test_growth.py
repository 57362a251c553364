"""Agents of this release in an overlay with a later one, which has an extra feature, record kind, verb and value."""

import asyncio

import msgspec
import pytest

from lidc_agent.admin import keys
from lidc_agent.client.jobs.queries import all_jobs
from lidc_agent.errors import LidcError, UsageError
from lidc_agent.folder import profile
from lidc_agent.net.name import generic
from lidc_agent.overlay.records import Record, declare, extend
from lidc_agent.protocol import admin, gossip, jobs, placement
from lidc_agent.protocol.calls import Call, Nothing
from lidc_agent.protocol.codec import Malformed, decode, encode
from lidc_agent.protocol.gossip import MAX_EXTENSION_BYTES, MAX_EXTENSIONS_PER_CLUSTER, Extension, Revocation
from lidc_agent.protocol.overview import OVERVIEW, ClusterView
from lidc_agent.protocol.request import Request, Submission, request_name
from lidc_agent.protocol.versions import FEATURE_OF_FIELD, FEATURES, MULTI_NODE
from lidc_agent.rpc.caller import Refused, UnknownVerb
from lidc_agent.trust import signed
from lidc_agent.trust.keys import Untrusted
from simulator.world import until
from tests.scenes import decline, invited, pair, record, settled, unsent_grant

WEATHER = Call("weather", "agent", Nothing, Nothing)


class LaterSubmission(Submission, frozen=True):
    teleport_to: str = ""


async def later_org(world, monkeypatch, name):
    with monkeypatch.context() as patch:
        patch.setattr(profile, "FEATURES", (*FEATURES, "teleport"))
        return await world.org(name)


async def submit(machine, model=Submission, **fields):
    call = Call("compute", "own user", model, jobs.Status)
    return await machine.session().call(
        call, model(machine.host.secret(16), **fields), request_name(Request("work"))
    )


def publish(machine, subject, payload=b"sunny", sequence=1):
    node = machine.agent.overlay
    wire = extend(node.credential, "weather", subject, payload, (1, sequence))
    node.announcer.learn([wire])
    return wire


def payloads(machine):
    held = machine.agent.overlay.view.records.values()
    return [one.body.payload for one in held if isinstance(one.body, Extension)]


async def syncs_once_settled(world):
    await asyncio.sleep(30)
    syncs = record(world, "sync")
    await asyncio.sleep(30)
    return syncs


async def test_a_job_waits_for_a_runner_with_its_feature_and_says_why(world, monkeypatch):
    a, b = await pair(world)
    status = await submit(a, needs=("teleport",))
    await asyncio.sleep(10)
    told = await a.session().call(jobs.WHY, jobs.OfJob(status.id))
    assert told.job.state == "Pending"
    assert [(one.cluster, "lacks the feature teleport" in one.text) for one in told.clusters] == [
        ("b/main", True)
    ]

    later = await later_org(world, monkeypatch, "later")
    await world.connect(a, later)

    assert (await a.client().wait(await a.client().status(status.id))).cluster == "later/main"
    assert not b.backend.launches
    peers = {str(one.cluster): one for one in (await a.session().call(OVERVIEW, Nothing())).clusters}
    assert peers["b/main"].features == (*FEATURES, "conda-linux-64")
    assert peers["later/main"].features == (*FEATURES, "teleport", "conda-linux-64")


async def test_a_later_agent_and_this_one_run_each_others_plain_jobs(world, monkeypatch):
    a, later = await world.org("a"), await later_org(world, monkeypatch, "later")
    await world.connect(a, later)
    for home, runner in ((a, later), (later, a)):
        job = await home.client().submit("work", require=f'TARGET.Org == "{runner.name}"')
        assert (await home.client().wait(job)).state == "Completed"


async def test_a_runner_declines_a_grant_that_needs_a_feature_which_it_lacks(world):
    a, b = await pair(world)
    grant = msgspec.structs.replace(await unsent_grant(a), needs=("teleport",))

    assert "lacks the feature teleport" in await decline(a, b, grant)
    assert not b.backend.launches


async def test_a_runner_reserves_no_room_for_a_feature_which_it_lacks(world):
    a, b = await pair(world)
    node, size = a.agent.overlay, (await unsent_grant(a)).resources
    demand = placement.Demand(bytes(16), int(a.host.now()) + 60, "work", "", size, needs=("teleport",))
    reserve = placement.Reserve(signed.sign(node.credential, demand, generic("1")), 0)

    answer = await node.rpc.call(b.agent.overlay.me, placement.RESERVE, reserve)

    assert answer.reservation is None and "lacks the feature teleport" in answer.refusal.reason


async def test_a_home_refuses_a_field_that_it_does_not_know(world):
    a, _ = await pair(world)
    with pytest.raises(UsageError, match="does not know the request's field 'teleport_to'"):
        await submit(a, LaterSubmission, teleport_to="mars")
    assert await all_jobs(a.session()) == []

    # A later client sends a field only when it is used.
    assert (await submit(a, LaterSubmission)).id


def test_each_request_field_is_known_to_every_runner_or_has_a_feature():
    """A field that only the home acts on may be added to this list. Any other goes in FEATURE_OF_FIELD."""
    understood = (
        "app version params cpu memory_mib disk_mib gpu runtime_s retries require rank attrs alternatives"
    )
    understood += " no_cache edition lease_s retry_failed needs name labels"

    assert set(Request.__struct_encode_fields__) == {*understood.split(), *FEATURE_OF_FIELD}
    assert set(FEATURE_OF_FIELD.values()) <= {*FEATURES, MULTI_NODE}
    assert Request("work", framework="ab", needs=("teleport",)).features == ("executors", "teleport")


async def test_an_unknown_verb_has_its_own_error(world):
    a, b = await pair(world)
    with pytest.raises(UnknownVerb, match="b/main does not know the request 'weather'"):
        await a.agent.overlay.rpc.call(b.agent.overlay.me, WEATHER, Nothing())
    with pytest.raises(Refused) as known:
        await a.agent.overlay.rpc.call(b.agent.overlay.me, OVERVIEW, Nothing())
    assert not isinstance(known.value, UnknownVerb)


async def test_records_of_an_unknown_kind_are_stored_and_passed_on_and_sync_ends(world):
    later, b = await pair(world)
    publish(later, "today")
    publish(later, "today", b"rain", sequence=2)
    await until(lambda: payloads(b) == [b"rain"])
    await later.kill()
    await b.kill()
    await b.start()

    c = await world.org("c")
    await world.connect(b, c)

    assert payloads(c) == [b"rain"]
    assert await syncs_once_settled(world) == []


async def test_records_of_an_unknown_kind_are_bounded_and_sync_still_ends(world):
    later, b = await pair(world)
    too_large = publish(later, "large", bytes(MAX_EXTENSION_BYTES))
    wires = [publish(later, f"day{number}") for number in range(MAX_EXTENSIONS_PER_CLUSTER + 1)]
    await until(lambda: len(payloads(b)) == MAX_EXTENSIONS_PER_CLUSTER)

    await later.agent.overlay.rpc.call(
        b.agent.overlay.me, gossip.PUSH, gossip.Records((too_large, wires[-1]))
    )

    assert payloads(b) == [b"sunny"] * MAX_EXTENSIONS_PER_CLUSTER
    assert await syncs_once_settled(world) == []


async def test_only_an_agent_signs_such_a_record_and_only_under_its_own_name(world):
    a, b = await pair(world)
    by_user = extend(a.folder.keystore.credential("user"), "weather", "today", b"", (1, 1))
    name = Record(publish(b, "today")).prefix + generic("record", "weather", "today", "1", "1")

    with pytest.raises(LidcError):
        b.agent.overlay.view.accept(by_user, b.host.now())
    b.agent.overlay.credential.identity.check_may_sign(name)
    with pytest.raises(Untrusted):
        a.agent.overlay.credential.identity.check_may_sign(name)


async def test_a_revoked_clusters_records_of_an_unknown_kind_are_dropped(world):
    a, b = await pair(world)
    second = await invited(world, a, "cluster", "second")
    await second.start()
    publish(second, "today")
    await until(lambda: payloads(b))
    await second.kill()

    keys.revoke_cluster(a.folder, "second", a.host)
    await a.reload()

    await until(lambda: not payloads(a) and not payloads(b))
    await world.connect(b, await world.org("c"))
    assert await syncs_once_settled(world) == []


@pytest.mark.parametrize("role", ["robot", "issuer", "root"])
async def test_a_revocation_of_an_unknown_role_is_passed_on_and_covers_nobody(world, role):
    a, b = await pair(world)
    wire = declare(a.folder.keystore.credential("issuer"), Revocation(role, "main", int(a.host.now())))
    a.agent.overlay.announcer.learn([wire])

    await until(lambda: Record(wire).key in b.agent.overlay.view.records)
    assert (await a.client().wait(await a.client().submit("work"))).state == "Completed"
    assert await syncs_once_settled(world) == []


async def test_an_unknown_outcome_fails_the_job_and_does_not_run_it_again(world):
    a, b = await pair(world)
    job = await settled(a.client(), await a.client().submit("work", {"seconds": 100}))
    ending = placement.Ending("failed", "it was teleported")
    msgspec.structs.force_setattr(ending, "outcome", "teleported")
    report = placement.Report(placement.AttemptId(job.id, 1), ending, started=True)
    assert b"outcome\xaateleported" in encode(report)

    await b.agent.overlay.rpc.call(a.agent.overlay.me, placement.REPORT, placement.Reports((report,)))

    ended = await a.client().wait(job)
    assert (ended.state, len(b.backend.launches)) == ("Failed", 1) and "it was teleported" in ended.reason


def test_an_unknown_state_is_neither_final_nor_alive():
    status = {
        "id": "aaaaaa-aaaaaaaaaaaaaaaa",
        "app": "work",
        "state": "Suspended",
        "reason": "it is suspended",
    }
    org = {"name": "a", "key": "sha256:" + "0" * 64}
    peer = {"cluster": {"org": org, "role": "agent", "name": "main"}, "state": "dozing", "apps": []}

    assert decode(msgspec.msgpack.encode(status), jobs.Status).state == "Pending"
    assert decode(msgspec.msgpack.encode(peer), ClusterView).state == "suspect"


def test_an_unknown_command_is_refused_and_not_guessed_at():
    with pytest.raises(Malformed, match="Invalid enum value 'tomorrow'"):
        decode(msgspec.msgpack.encode({"how": "tomorrow"}), admin.Leave)
