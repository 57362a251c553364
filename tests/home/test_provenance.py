import asyncio

import pytest

from lidc_agent.client.batches.plan import plan
from lidc_agent.client.batches.run import BatchRun
from lidc_agent.client.jobs import queries, submission
from lidc_agent.protocol.jobs import WHY, OfJob
from lidc_agent.protocol.request import Request
from tests.scenes import history

AT_B = 'TARGET.Org == "b"'
PREFER_C = 'TARGET.Org == "c"'


async def three_orgs(world):
    machines = [await world.org(name, offers=name != "a") for name in "abc"]
    await world.connect(*machines)
    return machines


async def reading(machine, reference, **options):
    """Left to itself, the job would go to `c`."""
    client = machine.client()
    return await client.wait(await client.submit("work", {"input": reference}, rank=PREFER_C, **options), 300)


@pytest.mark.parametrize("seconds", [0, 30])
async def test_a_require_goes_down_a_chain_of_jobs_until_one_has_its_own(world, seconds):
    a, *_ = await three_orgs(world)
    first = await a.client().submit("work", {"seconds": seconds}, require=AT_B)
    await asyncio.sleep(5)
    second = await reading(a, f"job:{first.id}/out.txt")
    third = await reading(a, second.outputs[0])
    released = await reading(a, f"job:{third.id}/out.txt", require="true")
    after = await reading(a, f"job:{released.id}/out.txt")
    assert [job.cluster for job in (second, third, released, after)] == [
        "b/main",
        "b/main",
        "c/main",
        "c/main",
    ]
    [told] = [note for note in await history(a, second) if "inherits" in note]
    assert first.id in told and AT_B in told


async def test_why_and_a_dry_run_name_the_job_whose_require_is_inherited(world):
    a, b, _ = await three_orgs(world)
    first = await a.client().wait(await a.client().submit("work", require=AT_B))
    await b.kill()
    params = {"input": (f"job:{first.id}/out.txt",)}
    second = await a.client().submit("work", params)
    await asyncio.sleep(30)
    told = await a.session().call_home(second.id, WHY, OfJob(second.id))
    tried = await submission.dry_run(a.session(), Request("work", params=params))
    for verdicts in (told.clusters, tried.clusters):
        [at_c] = [verdict for verdict in verdicts if verdict.cluster == "c/main"]
        assert f"inherits the --require of job:{first.id}" in at_c.message
    assert told.job.state == "Pending"


async def test_the_outputs_of_a_batch_pass_its_require_on(world, tmp_path):
    a, *_ = await three_orgs(world)
    (sheet := tmp_path / "sheet.csv").write_text("sample,text\ns1,x\ns2,y\n")
    session = a.session()
    await (
        run := await BatchRun.begin(session, await plan(session, Request("work", require=AT_B), [str(sheet)]))
    ).submit()
    job = await reading(a, f"job:{run.tracker.batch}/s2/out.txt")
    _, members = await queries.batch(session, run.tracker.batch)
    assert [job.cluster, (await reading(a, f"job:{members[0].job.id}/out.txt")).cluster] == ["b/main"] * 2
