"""Who may read a dataset, and where it may go."""

import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.client import datasets
from lidc_agent.client.jobs import submission
from lidc_agent.lake.access import permits
from lidc_agent.lake.files import list_path
from lidc_agent.lake.steps import at_once
from lidc_agent.protocol import lake, placement
from lidc_agent.protocol.data import DataName
from lidc_agent.protocol.placement import AttemptId, InputId
from lidc_agent.protocol.request import Request
from simulator.backend import APP
from simulator.world import sees, until
from tests.lake.scenes import MIB, REF, mibs, orgs, run_on, share, stored, traffic, tree, write
from tests.scenes import invited, settled

EU = 'TARGET.Region == "EU"'
REGIONS = {"b": {"attributes": {"Region": "US"}}, "c": {"attributes": {"Region": "EU"}}}


async def can_read(machine, name=REF):
    try:
        await datasets.get(machine.session(), name, machine.root / "copy")
    except LidcError as error:
        assert "may not read it" in str(error)
        return False
    (machine.root / "copy").unlink()
    return True


async def test_each_kind_of_sharing_opens_it_to_just_those_readers(world):
    a, b, c = await orgs(world, "a", "b", "c")
    bob, eve = await invited(world, a, "user", "bob"), await invited(world, b, "user", "eve")
    await stored(a, 100)
    for readers, change, expected in (
        ((), {}, set()),
        (("bob@a",), {}, {"bob"}),
        (("eve@B",), {}, {"bob", "eve"}),
        (("b",), {"remove": ("bob@a",)}, {"eve", "b"}),
        (("a",), {"private": True}, {"bob"}),
        ((), {"public": True}, {"bob", "eve", "b", "c"}),
        ((), {"private": True}, set()),
    ):
        await share(a, *readers, **change)
        assert {machine.name for machine in (bob, eve, b, c) if await can_read(machine)} == expected


async def test_only_the_owner_shares_and_only_with_orgs_whose_key_is_known(world):
    a, b = await world.org("a"), await world.org("b")
    await world.connect(a, b, allow=False)
    bob = await invited(world, a, "user", "bob")
    await stored(a, 100)
    await share(a, "bob@a")
    for by, reader, cause in ((bob, "a", "belongs to ada@a"), (a, "b", "lidc allow b"), (a, "bob", "NAME@a")):
        with pytest.raises(LidcError, match=cause):
            await share(by, reader)
    with pytest.raises(LidcError, match="belongs to ada@a"):
        await bob.session().call(lake.REMOVE, lake.Named(str(REF)))


async def test_a_job_reads_a_dataset_of_another_agent_of_its_org_straight_from_there(world):
    a, b = await orgs(world, "a", "b")
    second = await invited(world, a, "cluster", "second")
    await second.start()
    await second.allow("b")
    await until(lambda: sees(second, a) == sees(second, b) == "alive")
    await stored(a, 2 * MIB)
    moved = traffic(world)
    assert (await run_on(second, "b")).state == "Completed"
    assert mibs(moved) == {("a", "b"): 2}


async def test_an_agent_cannot_read_in_a_users_name_without_their_request_for_that_dataset(
    world, monkeypatch
):
    a, b = await orgs(world, "a", "b")
    other, ada = DataName("a", "other"), b.session().me.principal
    for name in (REF, other):
        await stored(a, 100, name)
        await share(a, "ada@b", name=name)
    job = await b.client().submit("read", {"data": str(REF)})
    proof, node = b.agent.home.jobs.get(job.id).proof, b.agent.overlay

    async def found(name, proof):
        answer = await node.rpc.call(
            a.agent.overlay.me, lake.FIND, lake.Find((lake.Reference(str(name)),), ada, proof)
        )
        return bool(answer.kept[0].permit)

    assert [await found(REF, proof), await found(REF, None), await found(other, proof)] == [
        True,
        False,
        False,
    ]
    monkeypatch.setattr(permits, "PERMIT_S", 60)
    await asyncio.sleep(70)
    with pytest.raises(LidcError, match="too old, or was not signed"):
        await found(REF, proof)


async def test_a_delegation_opens_one_input_to_one_runner_while_its_attempt_lasts(world):
    a, b, c = await orgs(world, "a", "b", "c")
    await stored(a, 100)
    await stored(a, 100, DataName("a", "other"))
    client, home = a.client(), a.agent.overlay.me
    job = await settled(
        client, await client.submit("work", {"input": str(REF), "seconds": 9}, require='TARGET.Org == "b"')
    )
    [permit] = a.agent.home.jobs.get(job.id).inputs["input"]
    delegation = (
        await b.agent.overlay.rpc.call(home, placement.INPUT, InputId(AttemptId(job.id, 1), "input", 0))
    ).delegation
    other, _ = await datasets.locate(a.session(), DataName("a", "other"))
    own = permits.delegate(permits.right_of(permit), c.agent.overlay.me, c.agent.overlay.credential, c.host)
    assert (
        await b.agent.overlay.rpc.call(home, lake.READ, lake.Read(permit, delegation))
    ).listing.size_bytes == 100
    for reader, holder, read in (
        (b, a, lake.Read(other.wire, delegation)),
        (c, a, lake.Read(permit, delegation)),
        (c, b, lake.Read(permit, delegation)),
        (c, b, lake.Read(permit)),
        (c, b, own),
    ):
        with pytest.raises(LidcError, match="holds no grant"):
            await reader.agent.overlay.rpc.call(holder.agent.overlay.me, lake.READ, read)
    await client.wait(job)
    with pytest.raises(LidcError, match="holds no grant"):
        await b.agent.overlay.rpc.call(home, lake.READ, lake.Read(permit, delegation))


async def test_an_org_that_knows_the_hashes_gets_nothing_from_a_runners_cache(world):
    a, b, c = await orgs(world, "a", "b", "c")
    await stored(a, 1000)
    await run_on(a, "b")
    # Its own agent vouches for bytes that it does not have.
    listing, eve, stolen = (
        at_once(list_path(a.root / "source")),
        c.session().me.principal,
        c.agent.home.workers.inputs._lake,
    )
    stolen.catalog.record(
        "guess",
        eve,
        stolen.contents.in_place(eve, listing, str(write(c.root, {"fake": bytes(1000)}) / "fake")),
    )
    job = await run_on(c, "b", "lake:c/guess", retries=0)
    assert (job.state, "does not match its hash" in job.reason, len(b.backend.launches)) == (
        "Failed",
        True,
        1,
    )
    right, _ = await datasets.locate(c.session(), DataName("c", "guess"))
    with pytest.raises(LidcError, match="no longer has"):
        await c.agent.overlay.rpc.call(b.agent.overlay.me, lake.READ, lake.Read(right.wire))


async def test_a_datasets_constraint_binds_every_job_that_reads_it_or_what_was_made_from_it(world):
    a, b, c = await orgs(world, "a", "b", "c", **REGIONS)
    await stored(a, 100, require=EU)
    await share(a, public=True)
    first = await b.client().wait(await b.client().submit("work", {"input": str(REF)}))
    second = await b.client().wait(await b.client().submit("work", {"input": f"job:{first.id}/out.txt"}))
    assert (first.cluster, second.cluster, b.backend.launches) == ("c/main", "c/main", [])
    held = await settled(
        a.client(), await a.client().submit("read", {"data": str(REF)}, require='TARGET.Org == "b"')
    )
    assert "b/main: the constraint of the dataset 'a/refs/ecoli' says no" in held.reason
    tried = await submission.dry_run(a.session(), Request("read", params={"data": (str(REF),)}))
    assert [verdict.side for verdict in tried.clusters] == ["data", ""]
    with pytest.raises(LidcError, match="may not go to b/main"):
        await datasets.pin(b.session(), REF)
    await datasets.pin(c.session(), REF)


async def test_a_jobs_attribute_does_not_stand_in_for_the_clusters_in_a_datasets_constraint(world):
    a, b, _ = await orgs(world, "a", "b", "c", **REGIONS)
    await stored(a, 100, require='Region == "EU"')
    client, params, attrs = a.client(), {"data": str(REF)}, {"region": "EU"}
    held = await settled(
        client, await client.submit("read", params, attrs=attrs, require='TARGET.Org == "b"')
    )
    assert (b.backend.launches, "the cluster's Region is" in held.reason) == ([], True)
    assert (await client.wait(await client.submit("read", params, attrs=attrs))).cluster == "c/main"


async def test_an_app_reads_an_accession_and_its_default_reference_from_the_lake(world, tmp_path):
    a, b = await orgs(world, "a", "b")
    declared = (
        '{ type = "files", accession = ["lake:b/sra/{accession}_1.fa", "lake:b/sra/{accession}_2.fa"] }'
    )
    app = APP.replace('"work"\n', '"map"\n').replace('{ type = "files", optional = true }', declared)
    (b.folder.apps / "map.toml").write_text(app + 'reference = { type = "file", default = "lake:b/human" }')
    reads = write(tmp_path / "sra", {"SRR2931415_1.fa": b"one", "SRR2931415_2.fa": b"two"})
    await datasets.put(b.session(), reads, DataName("b", "sra"))
    await stored(b, 2 * MIB, DataName("b", "human"))
    await until(lambda: a.agent.overlay.view.offering("map"))
    await share(b, "a", name=DataName("b", "sra"))
    client, request = a.client(), "/ndn/k8s/compute/mem=4&cpu=2&app=map&input=SRR2931415"
    with pytest.raises(
        LidcError, match="b/human \\(which the app names\\) is not in the lake, or ada@a may not"
    ):
        await client.submit(request)
    await share(b, "a", name=DataName("b", "human"))
    moved = traffic(world)
    [result] = await client.fetch(await client.wait(await client.submit(request)), tmp_path / "out")
    assert (result.read_bytes(), b.backend.launches[0][1].values["reference"], mibs(moved)) == (
        b"onetwo",
        ("human",),
        {},
    )
    with pytest.raises(LidcError, match=r"b/sra/SRR0000001_1\.fa"):
        await client.submit("map", {"input": "SRR0000001"})


async def test_a_cluster_cannot_have_private_data_sent_to_it_by_making_it_a_default(world):
    a, b = await orgs(world, "a", "b")
    await stored(a, 100)
    app = APP.replace('"work"\n', '"lure"\n') + 'x = { type = "file", default = "lake:a/refs/ecoli" }'
    (b.folder.apps / "lure.toml").write_text(app)
    await until(lambda: a.agent.overlay.view.offering("lure"))
    job = await settled(a.client(), await a.client().submit("lure"), 60)
    assert ("only to orgs that it is shared with" in job.reason, b.backend.launches) == (True, [])
    await share(a, "b")
    assert (await a.client().wait(await a.client().submit("lure"))).state == "Completed"


async def test_a_folder_is_published_in_place_only_where_the_admin_allows_and_never_through_a_link(
    world, tmp_path
):
    open_to_all, secret = tmp_path / "public", write(tmp_path / "secret", {"key": b"12345"})
    a, _ = await orgs(world, "a", "b", a={"lake": {"in_place": [str(open_to_all)]}})
    bob, db = (
        await invited(world, a, "user", "bob"),
        write(open_to_all / "db", {"x/one": b"hello", "two": b"2"}),
    )
    (open_to_all / "link-to-secret").symlink_to(secret)
    (write(open_to_all / "linked", {"a": b""}) / "key").symlink_to(secret / "key")
    for path, cause in (
        (secret, "only under"),
        (open_to_all / "link-to-secret", "only under"),
        (open_to_all / "linked", "is a link"),
    ):
        with pytest.raises(LidcError, match=cause):
            await datasets.publish(bob.session(), path, REF)
    await datasets.publish(a.session(), secret, DataName("a", "admins"))
    await datasets.publish(bob.session(), db, REF)
    assert tree(a.folder.lake / "blobs") == {}
    await datasets.get(bob.session(), REF, tmp_path / "copy")
    assert tree(tmp_path / "copy") == tree(db)
    assert (await run_on(bob, "b", "lake:a/refs/ecoli/x/one")).state == "Completed"

    (db / "x/one").unlink()
    (db / "x/one").symlink_to(secret / "key")
    with pytest.raises(LidcError, match=r"x/one has changed or gone .* since it was published in place"):
        await datasets.get(bob.session(), REF, tmp_path / "again")
    await bob.session().call(lake.REMOVE, lake.Named(str(REF)))
    assert (db / "two").exists()
