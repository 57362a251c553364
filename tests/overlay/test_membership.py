import asyncio
from itertools import permutations

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.admin import membership, partners, restore
from lidc_agent.admin.init import Choices
from lidc_agent.admin.policies import stored_policy_set
from lidc_agent.overlay.links import STANDING_LINKS
from lidc_agent.protocol.admin import LEAVE, Leave
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW
from simulator.backend import APP
from simulator.network import SimNetwork
from simulator.world import Machine, sees, until
from tests.scenes import invited, pair, settled


def members(machine):
    return sorted(org.name for org in machine.agent.overlay.view.members)


def rtt_ms(machine, other):
    return machine.agent.overlay.view.clusters[other.agent.overlay.me].liveness.rtt_ms


async def test_orgs_joined_in_a_chain_all_meet_and_measure_their_rtts(world):
    world.wires.rtt_ms = lambda one, other: 80 if "c" in (one, other) else 20
    a, b, c = [await world.org(name) for name in "abc"]
    await world.connect(a, b, c, allow=False)
    assert members(a) == members(c) == ["a", "b", "c"]
    assert (rtt_ms(a, b), rtt_ms(a, c)) == (pytest.approx(20, abs=1), pytest.approx(80, abs=1))


async def test_the_overlay_takes_new_members_after_its_founder_has_gone(world):
    a, b = await pair(world)
    await a.kill()
    c = await world.org("c")
    await world.connect(b, c)
    await a.start()
    await until(lambda: sees(a, c) == sees(c, a) == "alive", 5)


async def test_a_newcomer_is_let_in_on_its_introduction_when_gossip_has_not_arrived(world):
    a, b = await pair(world)
    world.wires.cut("a", "b")
    c = await world.org("c")
    await c.join(b.invite())
    await b.kill()
    await until(lambda: sees(a, c) == "alive", 10)


async def test_joining_works_before_the_agent_starts(world):
    a, b = await world.org("a"), await world.org("b")
    await b.kill()
    await b.join(a.invite())
    await b.allow("a")
    await b.start()
    await until(lambda: sees(a, b) == sees(b, a) == "alive", 2)


async def test_two_overlays_merge_through_one_invitation(world):
    a, b, c, d = [await world.org(name) for name in "abcd"]
    await world.connect(a, b, allow=False)
    await world.connect(c, d, allow=False)
    await c.join(b.invite())
    await until(lambda: sees(a, d) == sees(d, a) == "alive", 5)


async def test_a_token_works_once(world):
    a, b, c = [await world.org(name) for name in "abc"]
    token = a.invite()
    await b.join(token)
    with pytest.raises(LidcError, match="already been used"):
        await c.join(token)
    assert (members(a), members(c)) == (["a", "b"], ["c"])


async def test_an_expired_or_made_up_token_admits_nobody(world):
    a, b = await world.org("a"), await world.org("b")
    token = a.invite(valid_s=10)
    with pytest.raises(LidcError, match="does not know the token"):
        await b.join(replace(token, secret=bytes(16)))
    await asyncio.sleep(11)
    with pytest.raises(LidcError, match="the token expired at 2030-01-01"):
        await b.join(token)
    assert members(a) == ["a"]


async def test_the_secret_is_shown_only_to_the_agent_that_made_the_token(world):
    a, b, impostor = await world.org("a"), await world.org("b"), await world.org("impostor", org="a")
    token, sent = a.invite(), []
    world.wires.tap = lambda sender, receiver, packet: sent.append(packet) or [packet]
    with pytest.raises(LidcError, match="did not make this token"):
        await b.join(replace(token, addresses=(impostor.address,)))
    assert sent
    assert not any(token.secret in packet.wire for packet in sent)


async def test_a_refused_join_does_not_spend_the_token(world):
    a, b, namesake = await world.org("a"), await world.org("b"), await world.org("namesake", org="A")
    token = a.invite()
    with pytest.raises(LidcError, match="is also called A"):
        await namesake.join(token)
    await b.join(token)
    assert members(a) == ["a", "b"]


async def test_an_invited_cluster_shares_its_orgs_key_and_can_invite_users_itself(world):
    a, _ = await pair(world)
    second = await invited(world, a, "cluster", "second")
    (second.folder.apps / "work.toml").write_text(APP)
    await second.start()
    assert second.agent.overlay.me.org == a.agent.overlay.me.org
    with pytest.raises(LidcError, match="exists already"):
        second.invite("cluster", "main")
    await a.kill()
    bob = await invited(world, second, "user", "bob")
    assert (await bob.client().wait(await bob.client().submit("work"))).cluster == "a/second"


async def test_a_join_into_a_folder_that_is_in_use_changes_nothing(world):
    a, b = await pair(world)
    before = b.folder.keystore.identity("agent").certs
    for kind in ("cluster", "user"):
        token = a.invite(kind, "new")
        with pytest.raises(LidcError, match="already set up"):
            await b.join(token)
        await Machine(world, f"new-{kind}").join(token)
    assert b.folder.keystore.identity("agent").certs == before


async def test_a_crash_is_noticed_within_seconds_and_a_restarted_agent_finds_its_peers(world):
    a, b = await pair(world)
    for _ in range(10):
        await b.kill()
        await until(lambda: sees(a, b) == "dead", 6)
        await b.start()
        await until(lambda: sees(a, b) == sees(b, a) == "alive", 1)
    assert len(a.agent.overlay.view.clusters) == 2


async def test_an_agent_that_lost_its_state_is_not_ignored(world):
    a, b = await pair(world)
    for _ in range(3):
        await b.kill()
        await b.start()
    await asyncio.sleep(1)
    await b.kill()
    (b.folder.state / "agent.db").unlink()
    restore.stage_empty(b.folder)
    (b.folder.apps / "work.toml").write_text(APP.replace('name = "work"', 'name = "other"'))
    await b.start()
    await b.join(a.invite())
    await until(lambda: a.agent.overlay.view.offering("other"), 10)


@pytest.mark.long
async def test_halves_that_were_apart_for_an_hour_merge_unaided(world):
    machines = a, b, c, d = [await world.org(name) for name in "abcd"]
    await world.connect(*machines, allow=False)
    for one in "ab":
        for other in "cd":
            world.wires.cut(one, other)
    await asyncio.sleep(3600)
    assert (sees(a, b), sees(a, c), sees(d, c), sees(d, b)) == ("alive", "dead", "alive", "dead")
    world.wires.heal()
    await until(lambda: all(sees(*two) == "alive" for two in permutations(machines, 2)), 70)


async def test_a_clock_ten_minutes_off_leaves_membership_alone_and_is_named_in_refusals(world):
    a, b = await pair(world)
    b.host.skew_s = -600
    job = await settled(a.client(), await a.client().submit("work"), 30)
    assert (sees(a, b), sees(b, a), b.backend.launches) == ("alive", "alive", [])
    assert "clock" in job.reason


async def test_two_clusters_that_only_dial_out_work_through_a_relay_that_reads_nothing(world, tmp_path):
    hub = await world.org("hub", offers=False)
    a, b = (
        await world.org("a", offers=False, settings={"listen": None}),
        await world.org("b", settings={"listen": None}),
    )
    for machine in (a, b):
        await machine.join(hub.invite())
    await until(lambda: sees(a, b) == sees(b, a) == "alive")
    await a.allow("b")
    await b.allow("a")
    (tmp_path / "secret-name").write_bytes(b"secret-bytes" * 200_000)
    relayed = []
    world.wires.tap = lambda sender, receiver, packet: (
        relayed.extend([packet] * (sender == "hub")) or [packet]
    )

    client = a.client()
    job = await client.submit(
        "work", {"input": tmp_path / "secret-name", "text": "secret-text"}, attrs={"P": "secret"}
    )
    [result] = await client.fetch(await client.wait(job), tmp_path / "out")

    assert result.read_bytes() == b"secret-text" + b"secret-bytes" * 200_000
    wires = b"".join(packet.wire for packet in relayed if hasattr(packet, "wire"))
    assert len(wires) > 2 * 2_400_000
    assert not any(word in wires for word in (b"secret", b"started", b"out.txt", job.id.encode()))


async def test_a_cluster_that_leaves_is_shown_as_left_and_can_be_invited_again(world):
    a, b = await pair(world)
    await b.session("agent").call(LEAVE, Leave())

    assert (sees(a, b), members(b), a.agent.overlay.view.offering("work")) == ("left", ["b"], [])
    await b.kill()
    await b.start()
    await asyncio.sleep(60)
    assert (sees(a, b), members(b)) == ("left", ["b"])
    assert (await b.client().wait(await b.client().submit("work"))).cluster == "b/main"
    await b.join(a.invite())
    await until(lambda: sees(a, b) == sees(b, a) == "alive", 5)
    assert (await a.client().wait(await a.client().submit("work"))).cluster == "b/main"


async def test_news_reaches_everyone_in_an_overlay_larger_than_the_standing_links(world):
    machines = [await world.org(f"m{n}", offers=False) for n in range(2 * STANDING_LINKS)]
    await world.connect(*machines, allow=False)
    (machines[5].folder.apps / "work.toml").write_text(APP)
    await until(lambda: all(machine.agent.overlay.view.offering("work") for machine in machines), 2)


async def test_allow_refuses_a_name_that_two_orgs_claim_and_a_policy_covers_only_its_key(world):
    a, b = await pair(world)
    c, namesake = await world.org("c"), await world.org("namesake", org="a")
    await c.join(b.invite())
    await namesake.join(c.invite())
    await until(lambda: sees(namesake, b) == "alive")
    assert len(membership.stored_view(c.folder, c.host).members) == 4
    with pytest.raises(
        LidcError, match=r"2 orgs call themselves a: .*the inviter of b.*introduced by c.*--key"
    ):
        await c.allow("a")
    await namesake.allow("b")
    job = await namesake.client().submit("work", require='TARGET.Org == "b"')
    assert "it does not accept jobs from a" in (await settled(namesake.client(), job)).reason
    assert (
        await a.client().wait(await a.client().submit("work", require='TARGET.Org == "b"'))
    ).state == "Completed"


async def test_a_member_that_was_away_learns_of_a_newcomer_whose_introducers_have_gone(world):
    chain = [await world.org(name) for name in "pqrstu"]
    first, last = chain[0], chain[-1]
    await world.connect(*chain[:2], allow=False)
    await first.kill()
    await world.connect(*chain[1:], allow=False)
    for machine in chain[1:-1]:
        await machine.kill()
    await first.start()
    await until(lambda: sees(first, last) == sees(last, first) == "alive")
    view = first.agent.overlay.view
    assert [view.standing_of(m.folder.keystore.identity("agent").principal.org) for m in chain[:3]] == [
        "the inviter of q",
        "introduced by p",
        "introduced by q",
    ]


async def test_a_new_cluster_cannot_take_the_name_of_another_user(world):
    a, gpu = await world.org("a"), Machine(world, "gpu")
    token, choices = a.invite("cluster", "gpu"), Choices(gpu.address)
    await membership.join(gpu.folder, token, "bob", choices, SimNetwork(world.wires, "gpu"), gpu.host)
    assert str(gpu.folder.keystore.identity("user").principal) == "bob.gpu@a"


async def test_rules_of_a_closed_direction_come_back_with_it(world):
    a, b = await world.org("a"), await world.org("b")
    await world.connect(a, b)
    await a.allow("b", '[[send.require]]\nexpr = "false"\n[accept]\napps = ["work"]')
    org = b.agent.overlay.me.org
    for narrow in (partners.Allowance(send=False), partners.Allowance(accept=False)):
        assert partners.allow(a.folder, org, narrow).name == "b.toml.before"
    assert partners.allow(a.folder, org, partners.Allowance()) is None
    policy = stored_policy_set(a.folder, a.host)(org)
    assert ([rule.expr for rule in policy.send[0].rules], policy.accept.gate.apps) == (["false"], ("work",))


async def test_an_agent_that_restarts_ten_times_is_listed_once(world):
    a, b = await pair(world)
    for _ in range(10):
        await b.kill()
        await b.start()
        await asyncio.sleep(1)
    listed = (await a.session().call(OVERVIEW, Nothing())).clusters
    assert sorted((str(c.cluster), c.state) for c in listed) == [("a/main", "alive"), ("b/main", "alive")]


async def test_a_cluster_that_is_leaving_invites_only_users(world):
    a, b = await pair(world)
    await settled(a.client(), await a.client().submit("work", {"seconds": 1000}))
    assert (await b.session("agent").call(LEAVE, Leave())).leaving
    for invitation in (("org",), ("cluster", "more")):
        with pytest.raises(LidcError, match="is leaving the overlay"):
            b.invite(*invitation)
    assert b.invite("user", "bo").kind == "user"
    await b.session("agent").call(LEAVE, Leave("stay"))
    assert b.invite().kind == "org"
