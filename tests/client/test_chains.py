"""Batches that read earlier batches and datasets by pattern, through the public client."""

import asyncio

import pytest

from lidc_agent import LidcError
from lidc_agent.apps.command import staged_paths
from lidc_agent.home import inputs
from lidc_agent.home.store import lineage
from lidc_agent.protocol.codec import decode
from tests.lake.scenes import tree, write
from tests.scenes import pair, texts


async def states(client, batch):
    return {name: job.state for name, job in (await client.samples(batch)).items()}


async def results(client, job, out):
    job = await client.wait(job)
    assert job.state == "Completed", job.reason
    await client.fetch(job, out)
    return {path: content.decode() for path, content in tree(out).items()}


@pytest.mark.parametrize("delay_s", [0, 30], ids=["before the failure", "after it"])
async def test_each_sample_starts_when_its_own_input_is_ready_and_fails_alone(world, delay_s):
    a, _ = await pair(world)
    client = a.client()
    rows = {"bad": {"exit": 1, "seconds": 5}, "quick": {"seconds": 5}, "slow [1]": {"seconds": 1000}}
    first = await client.submit("work", {"text": "1"}, each=rows)
    await asyncio.sleep(delay_s)
    second = await client.submit("work", {"text": "2"}, each=f"input={first.output('*/out.txt')}")
    await asyncio.sleep(60)
    assert await states(client, second) == {"bad": "Failed", "quick": "Completed", "slow [1]": "Pending"}
    jobs = await client.samples(second)
    assert f"{first.id}/bad is Failed" in jobs["bad"].reason
    assert jobs["slow [1]"].reason == f"waiting for the outputs of {first.id}/slow [1]"
    assert (await client.wait(second)).reason == "3 samples: 2 completed, 1 failed"


async def test_a_chain_inherits_its_require_without_reading_the_whole_batch_for_each_sample(
    world, monkeypatch
):
    a, _ = await pair(world)
    client, decoded = a.client(), []
    first = await client.submit(
        "work", each={f"s{n}": {"text": n} for n in range(30)}, require="TARGET.Nowhere"
    )
    monkeypatch.setattr(lineage, "decode", lambda *args: decoded.append(args) or decode(*args))
    second = await client.submit("work", each=f"input={first.output('*/out.txt')}")
    assert 30 <= len(decoded) <= 90
    told = await client.why((await client.samples(second))["s7"])
    assert any("TARGET.Nowhere" in text for _, text in told.history)


async def test_a_chain_goes_on_over_a_restart_and_ends_when_its_first_batch_is_cancelled(world):
    a, _ = await pair(world)
    first = await a.client().submit("work", each={"x": {"seconds": 100}, "y": {"seconds": 10_000}})
    second = await a.client().submit("work", each=f"input=job:{first.id}/*/out.txt")
    await a.kill()
    await a.start()
    await asyncio.sleep(200)
    assert await states(a.client(), second) == {"x": "Completed", "y": "Pending"}
    await a.client().cancel(first)
    assert (await a.client().wait(second)).reason == "2 samples: 1 completed, 1 failed"


async def test_a_step_on_a_mended_batch_runs_only_the_mended_sample(world):
    a, b = await pair(world)
    client = a.client()
    for code, state in ((1, "Failed"), (0, "Completed")):
        first = await client.submit("work", each={"good": {"text": "1"}, "bad": {"text": "2", "exit": code}})
        second = await client.submit("work", {"text": "next"}, each=f"input=job:{first.id}/*/out.txt")
        assert (await client.wait(second)).state == state
    assert sorted(texts(b)) == ["1", "2", "2", "next", "next"]


async def test_a_merge_takes_files_of_one_name_in_order_and_never_a_part_of_them(world, tmp_path):
    a, _ = await pair(world)
    client = a.client()
    batch = await client.submit(
        "work", each={f"s{n}": {"text": f"{n} ", "seconds": 12 - n} for n in range(12)}
    )
    merge = await client.submit("work", {"input": batch.output("*/out.txt")})
    with pytest.raises(LidcError, match=r"sample s\d+ is (Pending|Running), so no pattern can match"):
        await client.submit("work", {"input": batch.output("*/*.txt")})
    assert await results(client, merge, tmp_path / "all") == {"out.txt": "0 1 2 3 4 5 6 7 8 9 10 11 "}
    some = await client.submit("work", {"input": batch.output("s1*/*.txt")})
    assert await results(client, some, tmp_path / "some") == {"out.txt": "1 10 11 "}

    broken = await client.submit("work", each={"good": {}, "bad": {"exit": 1, "seconds": 5}})
    merge = await client.submit("work", {"input": broken.output("*/out.txt")})
    assert f"{broken.id}/bad is Failed" in (await client.wait(merge)).reason
    with pytest.raises(LidcError, match="sample bad is Failed"):
        await client.submit("work", {"input": broken.output("*/*.txt")})


async def test_a_merge_of_many_outputs_is_stored_before_they_are_all_found(world, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MANY_OUTPUTS", 1)
    a, _ = await pair(world)
    client = a.client()
    batch = await client.submit("work", each={name: {"text": name, "seconds": 5} for name in "xyz"})
    for _ in ("while the batch runs", "after it has ended"):
        merge = await client.submit("work", {"input": batch.output("*/out.txt")})
        assert await results(client, merge, tmp_path / merge.id) == {"out.txt": "xyz"}
    wrong = await client.submit("work", {"input": [batch.output("x/out.txt"), batch.output("y/none")]})
    assert "y has no output 'none'" in (await client.wait(wrong)).reason


async def test_local_files_may_have_one_name_but_none_may_be_given_twice(world, tmp_path):
    a, _ = await pair(world)
    write(tmp_path, {"s0/out.bam": b"a", "s1/out.bam": b"b", "s2/out.bam": b"a"})
    paths = sorted(tmp_path.glob("s*/out.bam"))
    job = await a.client().submit("work", {"input": paths})
    assert await results(a.client(), job, tmp_path / "out") == {"out.txt": "aba"}
    with pytest.raises(LidcError, match="is given twice"):
        await a.client().submit("work", {"input": [paths[0], paths[0]]})


def test_files_stay_side_by_side_unless_two_have_one_name():
    assert staged_paths(["a.bam", "a.bam.bai"]) == ["a.bam", "a.bam.bai"]
    assert staged_paths(["a.bam", "a.bam", "a.bam.bai"]) == ["1/a.bam", "2/a.bam", "3/a.bam.bai"]


async def test_a_pattern_matches_inside_a_dataset_or_among_datasets(world, tmp_path):
    a, _ = await pair(world)
    client = a.client()
    write(
        tmp_path, {"r/x_R1.fq": b"1", "r/x_R2.fq": b"2", "r/y_R1.fq": b"3", "r/y_R2.fq": b"4", "r/.z.fq": b""}
    )
    await client.put(tmp_path / "r", "a/run")
    batch = await client.submit("work", each="input=lake:a/run/*.fq")
    assert await results(client, batch, tmp_path / "1") == {"x/out.txt": "12", "y/out.txt": "34"}

    for name, source in {
        "one/p.fa": "x_R1",
        "one/deep/q.fa": "y_R1",
        "one.fa": "x_R2",
        "other/r.fa": "y_R2",
    }.items():
        await client.put(tmp_path / f"r/{source}.fq", f"a/{name}")
    batch = await client.submit("work", each="input=lake:a/one/**/*.fa")
    assert await results(client, batch, tmp_path / "2") == {"p/out.txt": "1", "q/out.txt": "3"}


async def test_a_mistake_in_a_pattern_is_named_and_submits_nothing(world):
    a, b = await pair(world)
    client = a.client()
    batch = await client.wait(await client.submit("work", each={"x": {}}))
    for each, words in (
        (f"input=job:{batch.id}/y*/out.txt", "no file matches"),
        (f"input=job:{batch.id}/*/*.sam", "no file matches"),
        ("input=lake:a/none/*", "among those that `lidc data ls` lists"),
        ("input=lake:*/x", "cannot stand for an org"),
        ({"a/b": {}}, "not a plain folder name"),
        ({}, "from 1 to 10,000 samples"),
    ):
        with pytest.raises(LidcError, match=words):
            await client.submit("work", each=each)
    with pytest.raises(LidcError, match="has no sample 'y'"):
        await client.submit("work", {"input": batch.output("y/out.txt")})
    with pytest.raises(LidcError, match=r"x has no output 'x\.sam'; it has out\.txt"):
        await client.submit("work", {"input": batch.output("x/x.sam")})
    assert len(b.backend.launches) == 1


async def test_a_job_is_an_input_and_several_are_awaited(world, tmp_path):
    a, _ = await pair(world)
    client = a.client()
    slow = await client.submit("work", {"seconds": 50, "text": "x"})
    after = await client.submit("work", {"input": slow.output("out.txt")})
    failed = await client.submit("work", {"exit": 3})
    assert "submitted by" in (await client.why(after)).history[0][1]
    with pytest.raises(TimeoutError):
        await client.wait_all([slow, failed], timeout=10)
    assert [job.id async for job in client.as_completed([after, slow, failed])] == [
        failed.id,
        slow.id,
        after.id,
    ]
    assert [job.state for job in await client.wait_all([after, failed.id])] == ["Completed", "Failed"]
    with pytest.raises(LidcError, match="folder"):
        await client.submit("work", {"input": slow})


async def test_the_client_keeps_shares_and_removes_datasets(world, tmp_path):
    a, b = await pair(world)
    client = a.client()
    write(tmp_path, {"ref/x.fa": b"x", "ref/junk.tmp": b""})
    name = await client.put(tmp_path / "ref", "a/refs/one", exclude="*.tmp")
    await client.put(tmp_path / "ref/x.fa", "a/refsum")
    [found] = await client.datasets("refs/")
    assert (found.name, found.size, found.folder, found.shared_with) == (name, 1, True, ())
    with pytest.raises(LidcError):
        await b.client().get(name, tmp_path / "got")
    assert (await client.share(found, "b")).shared_with == ("b",)
    assert await b.client().get(name, tmp_path / "got") == [tmp_path / "got/x.fa"]
    await client.pin(found)
    assert [one.pinned for one in await client.datasets()] == [True, False]
    await client.pin(found, False)
    await client.remove(found)
    assert await client.datasets("refs/") == []
