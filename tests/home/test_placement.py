import asyncio
from collections import Counter
from itertools import pairwise

import pytest

from lidc_agent import LidcError
from lidc_agent.client.jobs.queries import all_jobs
from lidc_agent.protocol.jobs import WHY, OfJob
from lidc_agent.protocol.resources import Resources
from simulator.backend import APP
from simulator.world import sees, until
from tests.scenes import ONE_SLOT, history, hold_back_gossip, is_call, pair, record, settled, texts


async def test_a_job_runs_at_the_only_org_that_offers_its_app_after_their_introducer_is_killed(
    world, tmp_path
):
    a, b, c = await world.org("a", offers=False), await world.org("b", offers=False), await world.org("c")
    await world.connect(a, b, c)
    await b.kill()
    (tmp_path / "in.txt").write_bytes(b"payload")
    client = a.client()

    job = await client.wait(await client.submit("WORK", {"input": tmp_path / "in.txt", "text": "my "}))

    assert (job.state, job.cluster, job.exit_code, job.attempts) == ("Completed", "c/main", 0, 1)
    assert job.outputs == (f"/ndn/k8s/data/a/jobs/{job.id}/1/out/out.txt",)
    assert [path.read_bytes() for path in await client.fetch(job, tmp_path / "out")] == [b"my payload"]
    await until(lambda: not list(c.folder.work.iterdir()))


@pytest.mark.parametrize(
    ("home_terms", "runner_terms", "reason"),
    [
        (None, "[accept]", "a does not send jobs to b; our admin can run `lidc allow b`"),
        ("[accept]", "[accept]", "a does not send jobs to b"),
        ("[send]", None, "it does not accept jobs from a; its admin can run `lidc allow a`"),
        ("[send]", "[send]", "it does not accept jobs from a"),
        ("[send]", "[accept]\napps = ['BLAST']", "it lets a run only BLAST"),
        ("[send]", "[accept]\nquota = { cpu = 1 }", "the job alone is over a's quota of 1 CPU"),
        (
            "[send]\nrequire = [{ name = 'EU only', expr = 'TARGET.Region == \"EU\"' }]",
            "[accept]",
            "our [send] rule 'EU only' says no",
        ),
        (
            "[send]",
            "[[accept.require]]\nexpr = 'TARGET.RequestCpus < 2'\nmessage = 'Small jobs only'",
            "its [accept] rule says no: Small jobs only (the job's RequestCpus is 2)",
        ),
    ],
)
async def test_a_job_waits_with_the_reason_until_both_sides_agree(world, home_terms, runner_terms, reason):
    a, b = await world.org("a", offers=False), await world.org("b")
    await world.connect(a, b, allow=False)
    for machine, org, terms in ((a, "b", home_terms), (b, "a", runner_terms)):
        if terms is not None:
            await machine.allow(org, terms)
    client = a.client()

    job = await settled(client, await client.submit("work", cpu=2), 100)
    assert (job.state, job.attempts, b.backend.launches) == ("Pending", 0, [])
    assert reason in job.reason

    await a.allow("b", "[send]")
    await b.allow("a", "[accept]")
    assert (await client.wait(job, timeout=2)).state == "Completed"


async def test_the_jobs_constraint_and_rank_choose_the_cluster(world):
    a = await world.org("a", offers=False)
    sites = {"b": ("EU", 3), "c": ("EU", 2), "d": ("US", 1)}
    others = [
        await world.org(n, settings={"attributes": {"Region": r, "Price": p}}) for n, (r, p) in sites.items()
    ]
    await world.connect(a, *others)
    client = a.client()

    async def cluster(**options):
        return (await client.wait(await client.submit("work", **options))).cluster

    assert await cluster(rank="-TARGET.Price") == "d/main"
    assert await cluster(rank="-TARGET.Price", require='TARGET.Region == "EU"') == "c/main"
    assert await cluster(require="TARGET.Price > MY.Floor", attrs={"Floor": 2}) == "b/main"
    stuck = await settled(client, await client.submit("work", require='Region == "Mars"'))
    told = await a.session().call_home(stuck.id, WHY, OfJob(stuck.id))
    assert {verdict.cluster for verdict in told.clusters} == {"b/main", "c/main", "d/main"}
    assert all("the job's --require says no" in verdict.text for verdict in told.clusters)


async def test_without_a_rank_room_comes_first_and_then_nearness(world):
    world.wires.rtt_ms = lambda one, other: 90 if "far" in (one, other) else 10
    a = await world.org("a", nodes=ONE_SLOT)
    await world.connect(a, await world.org("near", nodes=ONE_SLOT), await world.org("far", nodes=ONE_SLOT))
    client, clusters = a.client(), []
    for _ in range(3):
        clusters.append((await settled(client, await client.submit("work", {"seconds": 100}))).cluster)
    assert clusters == ["a/main", "near/main", "far/main"]


async def test_equally_near_clusters_share_the_jobs(world):
    a = await world.org("a", offers=False)
    await world.connect(a, *[await world.org(name) for name in "bcd"])
    client = a.client()
    counts = Counter([(await client.wait(await client.submit("work"))).cluster for _ in range(60)])
    assert len(counts) == 3
    assert min(counts.values()) >= 10


async def test_a_job_goes_where_one_node_is_large_enough(world):
    a = await world.org("a", nodes=(Resources(8, 9999),) * 10)
    await world.connect(a, await world.org("b", nodes=(Resources(16, 9999),) * 2))
    client = a.client()
    assert (await client.wait(await client.submit("work", cpu=12))).cluster == "b/main"
    huge = await settled(client, await client.submit("work", cpu=17))
    assert "the job needs 17 CPUs, 512MiB memory, and its largest node has 16 CPUs" in huge.reason


async def test_a_version_picks_the_cluster_that_has_it(world):
    a, b = await world.org("a"), await world.org("b")
    (a.folder.apps / "work.toml").write_text('version = "2.13"\n' + APP)
    (b.folder.apps / "work.toml").write_text('version = "2.12"\n' + APP)
    await world.connect(a, b)
    await asyncio.sleep(2)
    client = a.client()
    assert (await client.wait(await client.submit("work@2.12"))).cluster == "b/main"
    with pytest.raises(LidcError, match=r"the versions on offer are 2\.12, 2\.13"):
        await client.submit("work@3")


async def test_a_peer_that_turns_out_to_be_full_forwards_the_request(world):
    world.wires.rtt_ms = lambda one, other: 50 if "c" in (one, other) else 5
    a, b, c = await world.org("a", offers=False), await world.org("b", nodes=ONE_SLOT), await world.org("c")
    await world.connect(a, b, c)
    hold_back_gossip(world, "a")
    await settled(b.client(), await b.client().submit("work", {"seconds": 100}))

    job = await a.client().wait(await a.client().submit("work"))

    assert job.cluster == "c/main"
    assert "granted to c/main: b/main could not take it, and forwarded it" in await history(a, job)


async def test_the_home_grants_nothing_to_a_cluster_that_it_would_not_have_asked(world):
    a, b, c = await world.org("a", offers=False), await world.org("b", nodes=ONE_SLOT), await world.org("c")
    await world.connect(a, b, c)
    await a.allow("c", "[accept]")
    await settled(b.client(), await b.client().submit("work", {"seconds": 20}))

    job = await a.client().wait(await a.client().submit("work"))

    assert (job.cluster, c.backend.launches) == ("b/main", [])


async def test_waiting_jobs_are_called_back_in_order_and_nobody_polls(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    jobs = [await client.submit("work", {"seconds": 10, "text": f"job{n}"}) for n in range(4)]
    assert (await settled(client, jobs[3])).reason.startswith("waiting for room. b/main: it is busy")
    asked = record(world, "compute", "call-back")
    await asyncio.sleep(8)
    assert asked == []

    await client.wait(jobs[3])
    assert [is_call(packet, "call-back") for packet in asked] == [True] * 3
    assert texts(b) == ["job0", "job1", "job2", "job3"]
    starts = [at for at, _ in b.backend.launches]
    assert max(later - earlier for earlier, later in pairwise(starts)) < 10.1


async def test_two_homes_that_want_the_last_slot_take_turns(world):
    a, b, c = (
        await world.org("a", offers=False),
        await world.org("b", offers=False),
        await world.org("c", nodes=ONE_SLOT),
    )
    await world.connect(a, b, c)
    submits = [m.client().submit("work", {"seconds": 5, "text": m.name}) for m in (a, b) for _ in range(4)]
    await asyncio.gather(*submits)
    while len(c.backend.launches) < 8:
        assert len(c.backend.running) <= 1
        await asyncio.sleep(0.5)
    assert [sorted(texts(c)[n : n + 2]) for n in (0, 2, 4, 6)] == [["a", "b"]] * 4


async def test_the_clusters_rank_orders_the_jobs_that_wait_for_it(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    await b.allow("a", "[accept]\nrank = 'TARGET.Project == \"kidney\"'")
    client = a.client()
    for project in ("first", "rice", "kidney"):
        job = await settled(
            client, await client.submit("work", {"seconds": 9, "text": project}, attrs={"Project": project})
        )
    await until(lambda: len(b.backend.launches) == 3)
    assert texts(b) == ["first", "kidney", "rice"]
    assert (await client.wait(job)).state == "Completed"


async def test_a_job_that_cannot_be_placed_blocks_no_other(world):
    a, _ = await pair(world)
    client = a.client()
    stuck = await client.submit("work", require="false")
    assert (await client.wait(await client.submit("work"), timeout=1)).state == "Completed"
    assert [job.id for job in await all_jobs(a.session()) if job.state == "Pending"] == [stuck.id]


async def test_a_quota_bounds_what_an_org_holds_at_once(world):
    a, b = await pair(world)
    await b.allow("a", "[accept]\nquota = { cpu = 2 }")
    client = a.client()
    jobs = [await client.submit("work", {"seconds": 10}) for _ in range(3)]
    assert "a is using its quota of 2 CPUs" in (await settled(client, jobs[2])).reason
    assert len(b.backend.running) == 2
    assert (await client.wait(jobs[2])).state == "Completed"


async def test_a_rule_on_the_hour_lets_the_job_start_when_the_hour_comes(world):
    a, b = await pair(world)
    await b.allow("a", "[[accept.require]]\nexpr = 'LocalHour >= 13'")
    client = a.client()
    job = await settled(client, await client.submit("work", retries=0), 60)
    assert "LocalHour is 12" in job.reason
    a.host.skew_s = b.host.skew_s = 3600
    assert (await client.wait(job, timeout=60)).attempts == 1


async def test_a_job_waits_for_a_cluster_that_is_down_and_runs_when_it_is_back(world):
    a, b = await pair(world)
    await b.kill()
    await until(lambda: sees(a, b) == "dead")
    client = a.client()
    job = await settled(client, await client.submit("work"))
    assert "b/main: it is not answering" in job.reason
    await b.start()
    assert (await client.wait(job, timeout=2)).state == "Completed"
