import asyncio
import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

import lidc_agent
from lidc_agent import AsyncClient, Client, LidcError


def test_the_public_names_are_these_and_no_more():
    assert sorted(getattr(lidc_agent, name).__name__ for name in lidc_agent.__all__) == [
        "AsyncClient",
        "Client",
        "Dataset",
        "Found",
        "Framework",
        "Job",
        "LidcError",
        "Offer",
        "Pool",
        "Update",
        "Why",
    ]


def test_the_blocking_client_submits_waits_reads_and_fetches(partners, tmp_path):
    with Client(partners[0].dir) as client:
        job = client.wait(
            client.submit("sh", {"script": "echo log; echo result > a.out"}, cpu=1, mem="128MiB")
        )
        assert (job.state, job.cluster, b"".join(client.logs(job.id))) == ("Completed", "b/main", b"log\n")
        assert [path.read_text() for path in client.fetch(job, tmp_path)] == ["result\n"]
        slow = client.submit("sh", {"script": "sleep 600"})
        with pytest.raises(TimeoutError):
            client.wait(slow, timeout=0.1)
        assert client.cancel(slow).state == client.status(slow).state == "Cancelled"
        with pytest.raises(LidcError, match="needs a unit"):
            client.submit("sh", {"script": "true"}, mem=4)
    with pytest.raises(LidcError, match="closed"):
        client.status(job)


def test_the_blocking_client_works_from_threads_and_inside_a_running_loop(partners):
    with Client(partners[0].dir) as client:

        def run(code):
            return client.wait(client.submit("sh", {"script": f"exit {code}"})).exit_code

        async def notebook():
            return run(9)

        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(run, range(12))) == list(range(12))
        assert asyncio.run(notebook()) == 9


def test_the_async_client_runs_many_jobs_at_once(partners, tmp_path):
    async def compress(client, number):
        (tmp_path / f"{number}.txt").write_text(str(number))
        job = await client.wait(await client.submit("compress", {"input": tmp_path / f"{number}.txt"}))
        [result] = await client.fetch(job, tmp_path / "out")
        return int(gzip.decompress(result.read_bytes()))

    async def main():
        async with AsyncClient(partners[0].dir) as client:
            return await asyncio.gather(*(compress(client, number) for number in range(100)))

    assert asyncio.run(main()) == list(range(100))
