"""Names, labels, filters and short ids, through the public client."""

import asyncio
from contextlib import closing

import pytest

from lidc_agent import LidcError
from lidc_agent.client.jobs import queries
from lidc_agent.errors import UsageError
from lidc_agent.home.store import jobs as job_store
from lidc_agent.protocol.request import Request, Submission, read_request, request_name
from simulator.backend import APP
from simulator.world import until
from tests.lake.scenes import write
from tests.scenes import ONE_SLOT, invited, pair


async def names(client, **filters):
    return [job.name for job in await client.jobs(**filters)]


async def test_a_job_must_pass_every_filter(world, monkeypatch):
    a = await world.org("a")
    client, bob = a.client(), (await invited(world, a, "user", "bob")).client()
    await bob.submit("work", name="align-1", labels={"run": 1})
    await client.wait(await client.submit("work", name="align-1", labels={"run": 1, "note": "a=b, c"}))
    await client.wait(await client.submit("work", {"exit": 1}, name="align-2", labels={"run": 12}))
    await asyncio.sleep(100)
    since = a.host.now()
    batch = await client.wait(await client.submit("work", each={"x": {}}, name="sort [1]"))
    await client.submit("work", {"seconds": 1000})
    assert batch.name == "sort [1]"
    for filters, expected in [
        ({}, ["align-1", "align-2", "sort [1]", None]),
        ({"name": "align-*"}, ["align-1", "align-2"]),
        ({"name": "align-[!1]"}, ["align-2"]),
        ({"name": "align"}, []),
        ({"name": "sort [1]"}, ["sort [1]"]),
        ({"name": "*", "limit": 2}, ["align-2", "sort [1]"]),
        ({"labels": {"run": 1}}, ["align-1"]),
        ({"labels": {"run": 1, "note": "a=b, c"}}, ["align-1"]),
        ({"labels": {"run": 12, "note": "a=b, c"}}, []),
        ({"state": "failed"}, ["align-2"]),
        ({"state": ["Failed", "Completed"], "since": since}, ["sort [1]"]),
        ({"app": "WORK", "limit": 1}, [None]),
        ({"app": "wor"}, []),
        ({"batch": batch.id[7:15]}, ["sort [1]"]),
    ]:
        assert await names(client, **filters) == expected, filters
    monkeypatch.setattr(job_store, "PAGE_BYTES", 1)
    assert await names(client, name="*") == ["align-1", "align-2", "sort [1]"]
    with pytest.raises(LidcError, match="has no batch"):
        await bob.jobs(batch=batch.id)
    for wrong in ({"name": ""}, {"state": "done"}, {"state": ""}, {"batch": ""}, {"labels": {"a b": 1}}):
        with pytest.raises(UsageError):
            await client.cancel_all(**wrong)


async def test_jobs_that_were_stored_without_summaries_are_found(world):
    a = await world.org("a")
    job = await a.client().wait(await a.client().submit("work", name="old"))
    await a.kill()
    with closing(a.folder.database()) as database:
        database.execute("DELETE FROM job_summaries")
    await a.start()
    assert await a.client().jobs(app="work", name="old", since=job.submitted_at) == [job]
    assert await a.client().status(job.id[7:12]) == job


async def test_status_tells_what_was_asked_and_when_it_ran(world, tmp_path):
    a, _ = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    write(tmp_path, {"reads.fa": b"ACGT"})
    first = await client.submit("work", {"seconds": 100})
    params = {"seconds": 30, "input": [tmp_path / "reads.fa", f"job:{first.id[7:13]}/out.txt"]}
    job = await client.submit("work", params, mem="2GiB", time="1h")
    assert (job.started_at, job.ended_at, job.inputs["input"][1]) == (None, None, f"job:{first.id}/out.txt")
    job = await client.wait(job)
    assert (job.params["seconds"], job.cpu, job.memory_mib, job.nodes, job.runtime_s) == (
        ("30",),
        1,
        2048,
        1,
        3600,
    )
    assert "/reads.fa/v=" in job.inputs["input"][0]
    assert f"/jobs/{first.id}/" in job.inputs["input"][1]
    assert job.started_at - job.submitted_at == pytest.approx(100, abs=2)
    assert job.ended_at - job.started_at == pytest.approx(30, abs=1)
    assert job in {job}


async def test_the_times_are_the_runners_even_if_the_home_hears_late(world):
    a, b = await pair(world)
    job = await a.client().submit("work", {"seconds": 30})
    await until(lambda: b.backend.running)
    await a.kill()
    await asyncio.sleep(500)
    await a.start()
    job = await a.client().wait(job.id)
    assert job.ended_at - job.submitted_at == pytest.approx(30, abs=2)


async def test_a_prefix_or_a_sample_stands_for_one_of_the_users_own_jobs(world):
    a = await world.org("a")
    client, bob = a.client(), (await invited(world, a, "user", "bob")).client()
    batch = await client.wait(await client.submit("work", each={"liver": {"text": "l"}, "lung": {}}))
    job = (await client.samples(batch.id[7:13]))["liver"]
    for text in (job.id[:13], job.id[7:13].upper(), f"{batch.id}/liver", f"{batch.id[7:13]}/liver/"):
        assert (await client.status(text)).id == job.id
    assert [page async for page in client.logs(f"{batch.id}/liver")] == [b"started\nended\n"]
    for text, error in [
        (job.id[:7], "could mean"),
        (f"{batch.id}/livre", "no sample 'livre'. Did you mean 'liver'"),
        (f"{job.id}/liver", "is a job"),
        ("", "not a job id"),
        (f"{batch.id}/", "not a job id"),
    ]:
        with pytest.raises(LidcError, match=error):
            await client.cancel(text)
    with pytest.raises(LidcError, match="nor the start of one"):
        await bob.status(job.id[7:13])
    with pytest.raises(LidcError, match="has no job"):
        await bob.status(f"{batch.id}/liver")
    typed = f"job:{batch.id[7:13]}"
    short = await client.wait(await client.submit("work", {"text": typed}, each=f"input={typed}/*/out.txt"))
    assert short.state == "Completed"
    params = (await client.status(f"{short.id}/liver")).params
    assert params == {"text": (typed,), "input": (f"job:{batch.id}/liver/out.txt",)}


async def test_names_split_no_queue_and_defeat_no_reuse(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    for number in range(3):
        await client.submit("work", cpu=64, name=f"job {number}", labels={"n": number})
    assert len(a.agent.home._scheduler.queues()) == 1
    first = await client.submit("work", each={"x": {}}, cpu=64, name="one")
    again = await client.submit("work", each={"x": {}}, cpu=64, name="two", labels={"n": 2})
    assert (again.id, again.name, len(await client.jobs())) == (first.id, "two", 4)
    (b.folder.apps / "kept.toml").write_text(APP.replace('"work"\n', '"kept"\ncache = true\n'))
    await until(lambda: a.agent.overlay.view.offering("kept"))
    await client.wait(await client.submit("kept", name="one"))
    second = await client.wait(await client.submit("kept", name="two", labels={"n": 2}))
    assert (second.cached, second.name) == (True, "two")


@pytest.mark.parametrize("text", ["a\x1b[2J", "two\nlines", "\u202egpj", "x" * 201])
def test_the_home_takes_only_printable_names_and_labels(text):
    for body in (Submission(name=text), Submission(labels={"k": text}), Submission(labels={text: "v"})):
        with pytest.raises(UsageError):
            read_request(request_name(Request("work")), body)


async def test_cancelling_by_filter_starts_none_of_the_waiting_jobs(world):
    a, b = await pair(world, nodes=ONE_SLOT)
    client = a.client()
    done = await client.wait(await client.submit("work", labels={"run": 1}))
    chosen = [await client.submit("work", {"seconds": 100}, labels={"run": 1}) for _ in range(5)]
    other = await client.submit("work", cpu=64)
    await until(lambda: b.backend.running)
    with pytest.raises(UsageError, match="give a filter"):
        await client.cancel_all()
    cancelled = await client.cancel_all(labels={"run": 1})
    await asyncio.sleep(10)
    assert [(job.id, job.state) for job in cancelled] == [(job.id, "Cancelled") for job in chosen]
    assert (b.backend.running, len(b.backend.launches)) == ([], 2)
    assert [(await queries.status(a.session(), job.id)).state for job in (done, other)] == [
        "Completed",
        "Pending",
    ]
