"""Keys over the life of a collaboration: renewal, revocation, rotation, blocking, and the org policy."""

import asyncio
import shutil
from contextlib import closing

import pytest

from lidc_agent import LidcError
from lidc_agent.admin import keys, partners
from lidc_agent.admin.membership import stored_view
from lidc_agent.admin.org_policy import OrgPolicyStore
from lidc_agent.admin.policies import stored_policy_set
from lidc_agent.host.audit import Audit
from lidc_agent.overlay import renewal
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.overview import OVERVIEW
from lidc_agent.protocol.terms import ORG_POLICY
from simulator.backend import APP
from simulator.world import Machine, sees, until
from tests.scenes import decline, invited, pair, settled, unsent_grant

DAY_S = 86400


async def cluster(world, by, name, *partner_names):
    machine = await invited(world, by, "cluster", name)
    await machine.start()
    await until(lambda: sees(by, machine) == "alive")
    for org in partner_names:
        await machine.allow(org)
    return machine


async def runs(machine, **options):
    client = machine.client()
    return (await client.wait(await client.submit("work", **options), timeout=30)).state == "Completed"


async def refusal(machine, via=None):
    with pytest.raises(LidcError) as caught:
        await machine.session(via=via).call(OVERVIEW, Nothing())
    return str(caught.value)


async def restart(machine):
    await machine.kill()
    await machine.start()


def audited(machine):
    with closing(machine.folder.database()) as database:
        return [(entry.event, entry.subject) for entry in Audit(database, machine.host).entries()]


async def test_a_laptop_reaches_any_agent_of_its_org(world):
    a, _ = await pair(world)
    laptop, _ = await invited(world, a, "user", "bo"), await cluster(world, a, "gpu", "b")
    assert await runs(laptop)
    await a.kill()
    assert await runs(laptop)


async def test_certificates_renew_themselves_for_years_with_the_root_offline(world, monkeypatch):
    monkeypatch.setattr(renewal, "LOOK_EVERY_S", 5)
    a, b = await pair(world)
    (a.root / "keys/root.key").unlink()
    plain, laptop = await cluster(world, a, "plain", "b"), await invited(world, a, "user", "bo")
    assert not plain.folder.keystore.has("issuer")
    (laptop.root / "lidc.toml").write_text(f'agents = ["{plain.address}"]')
    for _ in range(4):
        for machine in world.machines.values():
            machine.host.skew_s += 200 * DAY_S
        await asyncio.sleep(15)
        assert [await runs(machine) for machine in (a, plain, laptop)] == [True] * 3
    await restart(b)
    assert await runs(plain)
    assert ("renewed", "bo@a") in audited(a)


async def test_a_revoked_user_is_out_everywhere_also_on_open_links_after_restarts_and_at_an_absent_agent(
    world,
):
    a, b = await pair(world)
    gpu, away = await cluster(world, a, "gpu", "b"), await cluster(world, a, "away")
    bo, cy = await invited(world, gpu, "user", "bo"), await invited(world, gpu, "user", "cy")
    session, client = bo.session(), bo.client()
    await session.call(OVERVIEW, Nothing())
    job = await settled(client, await client.submit("work", {"seconds": 999}))
    await away.kill()

    keys.revoke_user(a.folder, "bo", a.host, force=True)
    await a.reload()
    await asyncio.sleep(1)
    with pytest.raises(LidcError, match="bo@a was revoked"):
        await session.call(OVERVIEW, Nothing())
    assert (b.backend.running, gpu.agent.home.jobs.get(job.id).state) == ([], "Cancelled")
    await a.kill()
    await restart(gpu)
    assert "bo@a was revoked" in await refusal(bo)
    await away.start()
    await asyncio.sleep(1)
    assert ["bo@a was revoked" in await refusal(bo, via) for via in (away, b)] == [True, True]
    assert ("revoked", "bo@a") in audited(b)
    assert await runs(cy)

    again = Machine(world, "new-laptop")
    await again.join(gpu.invite("user", "bo"))
    assert await runs(again)
    assert "was revoked" in await refusal(bo)


async def test_a_runner_declines_a_revoked_user_whatever_the_home_says_also_after_a_renewal(world):
    a, b = await pair(world)
    grant, keystore = await unsent_grant(a), a.folder.keystore
    before = keystore.identity("user")
    keys.revoke_user(a.folder, "ada", a.host)
    await a.reload()
    await asyncio.sleep(1)
    assert "ada@a was revoked" in await decline(a, b, grant)
    assert b.agent.overlay.view.revocations.covers(keystore.renew(before, a.host.now() + 30 * DAY_S))
    await a.allow("b", "[send]")
    assert await runs(a)


async def test_a_revoked_cluster_loses_its_links_jobs_users_and_powers_and_spares_those_it_invited(world):
    a, b = await pair(world)
    gpu = await cluster(world, a, "gpu", "b")
    bo = await invited(world, a, "user", "bo")
    await settled(a.client(), await a.client().submit("work", {"seconds": 999}))
    assert keys.revoke_cluster(gpu.folder, "main", gpu.host) == []
    await gpu.reload()
    await asyncio.sleep(1)
    assert b.backend.running == []
    assert not [
        face for face in world.wires.faces if {face.machine, face.remote} in ({"a", "b"}, {"a", "gpu"})
    ]
    assert ["a/main was revoked" in await refusal(who, gpu) for who in (a, bo)] == [True, True]

    await a.kill()
    keys.revoke_user(a.folder, "cy", a.host, force=True)
    wires = [record.wire for record in stored_view(a.folder, a.host).records.values()]
    await restart(b)
    assert b.agent.overlay.view.accept_all(wires, b.host.now()) == []
    assert await runs(gpu)
    anew = Machine(world, "anew")
    await anew.join(gpu.invite("cluster", "main"))
    await anew.start()
    await anew.allow("b")
    assert await runs(anew)


async def test_a_job_at_a_revoked_runner_is_placed_again(world):
    a, b = await pair(world)
    gpu = await cluster(world, b, "gpu", "a")
    (gpu.folder.apps / "work.toml").write_text(APP)
    await asyncio.sleep(2)
    job = await a.client().submit("work", {"seconds": 50}, rank='TARGET.Cluster == "b/gpu"')
    assert (await settled(a.client(), job)).cluster == "b/gpu"
    keys.revoke_cluster(b.folder, "gpu", b.host)
    await b.reload()
    assert (await a.client().wait(job, timeout=70)).cluster == "b/main"


async def test_leaving_the_overlay_forgets_no_revocation_of_our_own(world):
    a, _ = await pair(world)
    bo = await invited(world, a, "user", "bo")
    keys.revoke_user(a.folder, "bo", a.host)
    await a.reload()
    await a.agent.overlay.leave()
    assert "was revoked" in await refusal(bo)
    await restart(a)
    assert "was revoked" in await refusal(bo)


async def test_a_rotated_root_keeps_everyone_in_and_makes_the_old_key_worthless(world, tmp_path):
    a, b = await pair(world)
    gpu, bo = await cluster(world, a, "gpu", "b"), await invited(world, a, "user", "bo")
    thief = Machine(world, "thief")
    shutil.copytree(a.root / "keys", thief.root / "keys")
    offline = (a.root / "keys/root.key").rename(tmp_path / "root.key")
    assert keys.rotate(gpu.folder, offline, gpu.host) == ["gpu", "main"]
    await gpu.reload()
    await asyncio.sleep(1)
    assert [await runs(machine) for machine in (a, gpu, bo)] == [True] * 3

    stolen, now = thief.folder.keystore, a.host.now()
    with pytest.raises(LidcError, match="not the present root key"):
        keys.make_issuer(a.folder, stolen.key_path("root"), a.host)
    stolen.key_path("issuer").unlink()
    stolen.save_chain(
        "issuer", stolen.certify("issuer", "main", stolen.ensure_key("issuer", thief.host).public, now)
    )
    await restart(b)
    with pytest.raises(LidcError, match="under a root that a has replaced"):
        b.agent.overlay.view.keyring.member(
            stolen.certify("user", "eve", stolen.key("user").public, now), now
        )


async def test_an_org_with_the_longest_names_and_chains_can_still_do_everything(world, tmp_path):
    a, b = await world.org("a", offers=False, org="a" * 63), await world.org("b", org="b" * 63)
    for machine in (a, b):
        for _ in range(4):
            keys.rotate(machine.folder, None, machine.host)
        await restart(machine)
    with pytest.raises(LidcError, match="replaced 4 times"):
        keys.rotate(a.folder, None, a.host)
    await world.connect(a, b)
    await b.kill()
    late = await world.org("late", offers=False)
    await late.join(a.invite())
    gpu = await cluster(world, a, "g" * 63, "b" * 63)
    await b.start()
    assert await runs(await invited(world, gpu, "user", "u" * 63), attrs={"Padding": "x" * 3200})


async def test_a_blocked_org_loses_links_and_jobs_and_the_orgs_that_it_introduced_stay(world):
    a, b, c = await world.org("a"), await world.org("b", offers=False), await world.org("c", offers=False)
    await world.connect(a, b, c)
    job = await settled(b.client(), await b.client().submit("work", {"seconds": 999}))
    partners.set_blocked(a.folder, b.agent.overlay.me.org, True)
    await a.reload()
    await asyncio.sleep(1)
    assert a.backend.running == []
    await restart(a)
    assert "has blocked b" in await refusal(b, a)
    await until(lambda: sees(b, a) == "dead")
    await asyncio.sleep(10)
    seen = await b.session().call(OVERVIEW, Nothing())
    [caution] = (view.caution for view in seen.clusters if view.caution)
    assert "the admin of a has blocked b" in caution
    assert caution in (await b.client().status(job)).reason
    assert await runs(c)
    await a.allow("b")
    await until(lambda: sees(b, a) == "alive")
    assert await runs(b)


async def test_an_org_under_a_partners_name_gains_nothing_and_is_reported(world):
    a, b, c = await world.org("a"), await world.org("b", offers=False), await world.org("c", offers=False)
    await world.connect(a, b, c)
    fake = await world.org("fake", org="b")
    await fake.join(c.invite())
    await fake.allow("a")
    await asyncio.sleep(3)
    there = 'TARGET.Org == "{}"'.format
    assert (
        "does not accept jobs from b"
        in (await settled(fake.client(), await fake.client().submit("work", require=there("a")))).reason
    )
    await settled(a.client(), await a.client().submit("work", require=there("b")))
    assert a.backend.launches == fake.backend.launches == []
    [problem] = (await a.session().call(OVERVIEW, Nothing())).warnings
    assert f"calls itself b, with the key {fake.agent.overlay.me.org.key}, was introduced by c" in problem
    await restart(a)
    assert [event for event, _ in audited(a)].count("conflict") == 1


async def test_the_org_policy_binds_every_agent_of_the_org_and_is_shown_to_no_other(world):
    a, b, c = await world.org("a", offers=False), await world.org("b"), await world.org("c")
    await world.connect(a, b, c)
    gpu = await cluster(world, a, "gpu", "c")
    bo = await invited(world, gpu, "user", "bo")
    partners.deny(a.folder, "c")
    (a.folder.policies / "a.toml").write_text("[groups]\nlab = ['bo']")
    await a.allow("b", "[send]\nrequire = [{ expr = 'RequestCpus < 3', message = 'hush' }]\n[accept]")
    await b.allow("a", "[accept]\ngroups = ['lab']")
    with closing(a.folder.database()) as database:
        issuer = a.folder.keystore.credential("issuer")
        OrgPolicyStore(database, a.host).publish(
            stored_policy_set(a.folder, a.host, with_org_policy=False), issuer
        )
    await asyncio.sleep(3)

    assert await runs(bo)
    assert "not for ada@a" in (await settled(gpu.client(), await gpu.client().submit("work"))).reason
    await a.kill()
    await restart(gpu)
    large = await settled(bo.client(), await bo.client().submit("work", {"text": "large"}, cpu=3), 5)
    assert "hush" in large.reason and "a does not send jobs to c" in large.reason
    assert [
        (v.send, v.accept)
        for v in (await gpu.session().call(OVERVIEW, Nothing())).clusters
        if v.cluster.org.name == "b"
    ] == [(True, False)]
    assert b"hush" not in b"".join(record.wire for record in b.agent.overlay.view.records.values())
    with pytest.raises(LidcError, match="only from its own org's agents"):
        await b.agent.overlay.rpc.call(gpu.agent.overlay.me, ORG_POLICY, Nothing())

    await a.start()
    await a.allow("c")
    assert (await bo.client().wait(large, timeout=10)).cluster == "c/main"


async def test_an_org_policy_whose_publisher_is_revoked_is_reported_until_another_agent_takes_over(world):
    def publish(machine):
        with closing(machine.folder.database()) as database:
            policy_set = stored_policy_set(machine.folder, machine.host, with_org_policy=False)
            OrgPolicyStore(database, machine.host).publish(
                policy_set, machine.folder.keystore.credential("issuer")
            )

    async def problems(machine):
        await asyncio.sleep(5)
        return " ".join((await machine.session().call(OVERVIEW, Nothing())).warnings)

    a = await world.org("a")
    publish(await cluster(world, a, "gpu"))
    assert await problems(a) == ""
    keys.revoke_cluster(a.folder, "gpu", a.host)
    await a.reload()
    new = await cluster(world, a, "new")
    assert "will take our org policy, as a/gpu was revoked" in await problems(a)
    assert "no job passes between orgs here" in await problems(new)
    publish(a)
    assert [await problems(machine) for machine in (a, new)] == ["", ""]


@pytest.mark.parametrize("rotated", [False, True])
async def test_a_revocation_outlasts_that_of_its_signer_and_a_restart(world, rotated):
    a, _ = await pair(world)
    bo, gpu = await invited(world, a, "user", "bo"), await cluster(world, a, "gpu")
    if rotated:
        keys.rotate(a.folder, None, a.host)
    else:
        keys.revoke_cluster(a.folder, "gpu", a.host)
        await a.reload()
        gpu = Machine(world, "anew")
        await gpu.join(a.invite("cluster", "gpu"))
        await gpu.start()
    await a.reload()
    await asyncio.sleep(3)
    keys.revoke_user(gpu.folder, "bo", gpu.host, force=True)
    await gpu.reload()
    await asyncio.sleep(3)
    keys.revoke_cluster(a.folder, "gpu", a.host)
    if rotated:
        keys.rotate(a.folder, None, a.host)
    await restart(a)
    assert "bo@a was revoked" in await refusal(bo)
