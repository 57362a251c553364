"""Reading a job's stdout and stderr apart, and the logs of its earlier attempts."""

import asyncio
import random
import shutil

import pytest
from msgspec.structs import replace

from lidc_agent import LidcError
from lidc_agent.client.jobs import queries
from lidc_agent.client.jobs.queries import LogPart
from lidc_agent.errors import InexactStream
from lidc_agent.home.job import AttemptLog
from lidc_agent.runner import log_files
from tests.scenes import pair, settled


async def read(pages):
    return b"".join([page async for page in pages])


async def running(world, **params):
    a, b = await pair(world)
    client = a.client()
    job = await settled(client, await client.submit("work", {"seconds": 100} | params))
    return a, client, job, b.backend.launches[0][1].workspace


def write(workspace, stream, content):
    for path in (workspace.log, workspace.streams / stream):
        with path.open("ab") as file:
            file.write(content)


async def test_both_streams_are_live_and_kept(world):
    a, client, job, workspace = await running(world, exit=1)
    parts = queries.log_parts(a.session(), job.id, True)
    assert await anext(parts) == LogPart(1, "stdout", b"started\n")
    asyncio.get_running_loop().call_later(30, write, workspace, "stderr", b"\xff\0")
    assert await anext(parts) == LogPart(1, "stderr", b"\xff\0")
    assert (await client.status(job)).state == "Running"
    assert [part async for part in parts] == [LogPart(1, "stderr", b"ended\n")]
    kept = [await read(client.logs(job, stream=stream)) for stream in (None, "stdout", "stderr")]
    assert kept == [b"started\n\xff\0ended\n", b"started\n", b"\xff\0ended\n"]


@pytest.mark.parametrize("noise_bytes", [0, 5, 300_000])
async def test_long_streams_come_home_exactly(world, noise_bytes):
    a, client, job, workspace = await running(world)
    content, noise = random.Random(1).randbytes(600_000), b"!" * noise_bytes
    write(workspace, "stdout", content)
    write(workspace, "stderr", noise)
    await client.wait(job)
    assert await read(client.logs(job, stream="stdout")) == b"started\n" + content + b"ended\n"
    assert await read(client.logs(job, stream="stderr")) == noise
    # A stream that is the whole log is not stored a second time.
    assert a.agent.home.jobs[job.id].latest_log.streams["stdout"] == ("stdout" if noise else "log")


async def test_a_stream_that_was_cut_ends_with_an_error(world, monkeypatch):
    monkeypatch.setattr(log_files, "MAX_LOG_BYTES", 10)
    a, _ = await pair(world)
    client, pages = a.client(), []
    job = await client.wait(await client.submit("work"))
    with pytest.raises(InexactStream, match="reached its limit"):
        async for page in client.logs(job, stream="stdout"):
            pages.append(page)
    assert pages == [await read(client.logs(job))] == [b"started\nen"]


async def test_streams_that_were_not_kept_apart_never_pass_for_stdout(world):
    a, _, job, workspace = await running(world)
    (workspace.streams / "merged").touch()
    parts = []
    with pytest.raises(InexactStream, match="not kept apart"):
        async for part in queries.log_parts(a.session(), job.id, True):
            parts.append(part)
    assert parts == [LogPart(1, "stderr", b"started\n"), LogPart(1, "stderr", b"ended\n")]
    stored_by_the_release = replace(a.agent.home.jobs[job.id], attempt_logs=())
    assert stored_by_the_release.latest_log == AttemptLog(1, 1, streams=None)


async def test_a_stream_that_was_purged_at_the_runner_is_reported(world, tmp_path):
    _, client, job, workspace = await running(world, exit=1)
    shutil.move(workspace.streams / "stdout", tmp_path / "purged")
    await client.wait(job)
    with pytest.raises(InexactStream, match="could not be read"):
        await read(client.logs(job, stream="stdout"))


@pytest.mark.parametrize("size_bytes", [5, 5000])
async def test_an_earlier_attempts_log_is_kept(world, size_bytes):
    a, b = await pair(world)
    client = a.client()
    job = await client.submit("work", {"seconds": 100, "exit": 1}, retries=1, retry_failed=True)
    await settled(client, job)
    write(b.backend.launches[0][1].workspace, "stderr", first := b"1" * size_bytes)
    parts = [part async for part in queries.log_parts(a.session(), job.id, True)]
    assert [part.attempt for part in parts if part.stream == "stdout"] == [1, 2]
    assert await read(client.logs(job)) == await read(client.logs(job, attempt=2)) == b"started\nended\n"
    assert await read(client.logs(job, attempt=1)) == b"started\n" + first + b"ended\n"
    assert await read(client.logs(job, attempt=1, stream="stderr", follow=True)) == first + b"ended\n"
    with pytest.raises(LidcError, match="no attempt 3; it has had 2"):
        await read(client.logs(job, attempt=3))
