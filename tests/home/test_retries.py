"""`retry`, and --max-mem, through the public client."""

import asyncio

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.protocol.resources import Resources
from tests.lake.scenes import tree, write
from tests.scenes import decline, history, invited, pair, unsent_grant

LARGE = (Resources(8, 65536),)


async def hungry(world):
    """A pair whose jobs need 3 GiB."""
    a, b = await pair(world, nodes=LARGE)
    b.backend.needed_mib = 3072
    return a, b


def memories(machine):
    return [task.resources.memory_mib for _, task in machine.backend.launches]


async def test_a_retry_is_the_same_request_in_a_new_size_and_needs_no_local_file(world, tmp_path):
    a, b = await hungry(world)
    client = a.client()
    write(tmp_path, {"reads.fa": b"ACGT"})
    options = {
        "mem": "1GiB",
        "cpu": 2,
        "name": "n",
        "labels": {"k": "v"},
        "alternatives": [{"mem": "512MiB"}],
    }
    failed = await client.wait(await client.submit("work", {"input": tmp_path / "reads.fa"}, **options))
    (tmp_path / "reads.fa").unlink()
    [second] = await client.retry(failed, mem="2GiB")
    assert (await client.wait(second)).state == "Failed"
    [third] = await client.retry(failed.id[7:13], mem="4GiB")
    [path] = await client.fetch(await client.wait(third), tmp_path / "out")
    assert (path.read_text(), memories(b)) == ("ACGT", [1024, 2048, 4096])
    assert (third.retry_of, third.name, third.labels, third.cpu) == (second.id, "n", {"k": "v"}, 2)
    assert (await client.status(failed)).retried_as == second.id
    assert await client.retry(state="Failed") == []
    with pytest.raises(LidcError, match=f"retried already; job {third.id} has completed"):
        await client.retry(failed)


async def test_only_the_owners_ended_jobs_are_retried_and_each_once(world):
    a = await world.org("a")
    client, bob = a.client(), (await invited(world, a, "user", "bob")).client()
    failed = await client.wait(await client.submit("work", {"exit": 1, "seconds": 50}, name="x"))
    await client.cancel(await client.submit("work", cpu=999, name="x"))
    waiting = await client.submit("work", cpu=999, name="x")
    with pytest.raises(LidcError, match="has no job"):
        await bob.retry(failed)
    with pytest.raises(LidcError, match="cancel it first"):
        await client.retry(waiting)
    with pytest.raises(LidcError, match="give a filter"):
        await client.retry(mem="2GiB")
    at_once = await asyncio.gather(client.retry(name="x"), a.client().retry(name="x"))
    assert {job.retry_of for jobs in at_once for job in jobs} == {failed.id}
    assert len(await client.jobs()) == 4
    [revived] = await client.retry(name="x", state="Cancelled", cpu=1)
    assert (await client.wait(revived)).state == "Completed"


async def test_a_retried_sample_takes_its_place_and_its_successors_follow(world, tmp_path):
    a, b = await pair(world, nodes=LARGE)
    client, tag = a.client(), {"labels": {"run": 1}}
    b.backend.on_start = lambda task: setattr(
        b.backend, "needed_mib", 3072 if task.values["text"] == ("B",) else 0
    )
    rows = {
        "a": {"text": "A"},
        "b": {
            "text": "B",
            "input": f"job:{(await client.submit('work', {'text': '0', 'seconds': 9})).id}/out.txt",
        },
    }
    first = await client.submit("work", each=rows, mem="1GiB", **tag)
    each = f"input=job:{first.id}/*/out.txt"
    second = await client.submit("work", {"text": "2"}, each=each, **tag)
    merge = await client.submit("work", {"text": "m", "input": f"job:{second.id}/*/out.txt"}, **tag)
    last = await client.submit("work", {"text": "z", "input": f"job:{merge.id}/out.txt"}, **tag)
    assert {job.state for job in await client.wait_all([first, second, merge, last])} == {"Failed"}
    with pytest.raises(LidcError, match="retry that one first"):
        await client.retry(second)
    retried = await client.retry(**tag, mem="4GiB")
    assert [job.batch for job in retried] == [first.id, second.id, None, None]
    [path] = await client.fetch(await client.wait(retried[-1]), tmp_path / "out")
    assert path.read_text() == "zm2A2B0"
    assert [(await client.status(batch)).state for batch in (first, second)] == ["Completed"] * 2
    assert await client.jobs(batch=first.id, state="Failed") == []
    launches = len(b.backend.launches)
    assert (await client.submit("work", {"text": "2"}, each=each)).id == second.id
    assert (await client.submit("work", each=rows, mem="1GiB")).id == first.id
    await asyncio.sleep(10)
    assert len(b.backend.launches) == launches


async def test_a_job_that_two_batches_share_is_replaced_in_both(world, tmp_path):
    a, _ = await hungry(world)
    client, sheet = a.client(), tmp_path / "samples.csv"
    batches = []
    for rows in ("x,1,50\n", "x,1,50\ny,2,50\n"):
        sheet.write_text(f"sample,text,seconds\n{rows}")
        batches.append(await client.submit("work", each=sheet, mem="1GiB"))
    await client.wait_all(batches)
    assert len(await client.retry(batches[1], mem="4GiB")) == 2
    assert [batch.state for batch in await client.wait_all(batches)] == ["Completed"] * 2
    await client.fetch(batches[1], tmp_path / "out")
    assert tree(tmp_path / "out") == {"x/out.txt": b"1", "y/out.txt": b"2"}


async def test_a_cancelled_batch_is_retried_and_a_sample_that_a_rerun_replaced_is_not(world):
    a, _ = await hungry(world)
    client, rows = a.client(), {"x": {"seconds": 50}}
    batch = await client.cancel(await client.submit("work", each=rows, mem="1GiB"))
    await client.retry(batch)
    await client.wait(batch)
    await client.wait(await client.submit("work", each=rows, mem="4GiB"))
    assert (await client.status(batch)).state == "Completed"
    assert await client.retry(state=["Failed", "Cancelled"]) == []


async def test_memory_doubles_up_to_its_most_and_uses_no_retry(world):
    a, b = await hungry(world)
    job = await a.client().wait(await a.client().submit("work", mem="512MiB", max_mem="3GiB", retries=1))
    assert (job.state, job.memory_mib, memories(b)) == ("Completed", 3072, [512, 1024, 2048, 3072])
    assert "it ran out of memory on b/main; trying again with 1GiB" in await history(a, job)


async def test_a_job_that_outgrows_its_most_fails_and_its_retry_goes_on_from_there(world):
    a, b = await hungry(world)
    client = a.client()
    job = await client.wait(await client.submit("work", mem="1GiB", max_mem="2GiB"))
    assert (job.state, job.reason) == (
        "Failed",
        "killed for using more than its 2GiB of memory; allow more with --max-mem",
    )
    [retry] = await client.retry(job, max_mem="8GiB")
    assert ((await client.wait(retry)).state, memories(b)) == ("Completed", [1024, 2048, 2048, 4096])
    failed = await client.wait(await client.submit("work", {"exit": 1}, mem="4GiB", max_mem="8GiB"))
    assert (failed.state, failed.attempts) == ("Failed", 1)
    for wrong, error in (({"retries": 0}, "--retries 0"), ({"mem": "4GiB"}, "less than --mem")):
        with pytest.raises(LidcError, match=error):
            await client.submit("work", max_mem="2GiB", **wrong)


async def test_a_gang_grows_as_a_whole(world):
    a, b = await hungry(world)
    job = await a.client().wait(await a.client().submit("work", count=1, mem="2GiB", max_mem="8GiB"))
    assert (job.state, memories(b)) == ("Completed", [2048, 4096])


@pytest.mark.parametrize("memory_mib", [512, 4097])
async def test_a_runner_takes_no_grant_outside_the_range_that_the_user_signed(world, memory_mib):
    a, b = await hungry(world)
    grant = await unsent_grant(a, mem="1GiB", max_mem="4GiB")
    grant = replace(grant, resources=replace(grant.resources, memory_mib=memory_mib))
    assert "another size" in await decline(a, b, grant)


async def test_a_finished_batch_says_when_it_asked_for_far_too_much(world):
    a, b = await pair(world, nodes=LARGE)
    client, rows = a.client(), {"x": {"seconds": 10}, "y": {"seconds": 300}}
    batch = await client.submit("work", each=rows, mem="16GiB", cpu=4, time="1d")
    assert batch.advice == ""
    assert (await client.wait(batch)).advice == (
        "its jobs used at most 1MiB of 16GiB of memory, 0.1 of 4 CPUs on average, 5m of 1d; "
        "with --mem 256MiB --cpu 1 --time 20m, such jobs may start sooner"
    )
    assert (await client.wait(await client.submit("work", {"text": "1"}, each=rows, mem="1GiB"))).advice == ""
    failing = await client.submit("work", {"exit": 1}, each=rows, mem="16GiB")
    assert (await client.wait(failing)).advice == ""
    batch = await client.submit("work", {"text": "2"}, each=rows, mem="16GiB")
    await client.wait(f"{batch.id}/x")
    b.backend.needed_mib = 20_000
    batch = await client.wait(batch)
    assert (batch.reason, batch.advice) == ("2 samples: 1 completed, 1 failed", "")
