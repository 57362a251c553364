"""The Python client for ordinary programs: AsyncClient on a thread of its own, so notebooks can use it too."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Iterator
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from lidc_agent.client.asynchronous import AsyncClient
from lidc_agent.client.jobs.job import Job
from lidc_agent.client.loop_thread import LoopThread
from lidc_agent.protocol.jobs import Stream

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._client, *args, **kwargs))

    return call


class Client:
    """AsyncClient's methods, blocking. Threads may share one."""

    def __init__(self, dir: str | os.PathLike[str] | None = None) -> None:
        self._client = AsyncClient(dir)
        self._loop_thread = LoopThread()
        self._run = self._loop_thread.run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop_thread.closed:
            self._run(self._client.close())
            self._loop_thread.close()

    submit = _blocking(AsyncClient.submit)
    exec = _blocking(AsyncClient.exec)
    put_conda = _blocking(AsyncClient.put_conda)
    status = _blocking(AsyncClient.status)
    wait = _blocking(AsyncClient.wait)
    wait_all = _blocking(AsyncClient.wait_all)
    samples = _blocking(AsyncClient.samples)
    why = _blocking(AsyncClient.why)
    cancel = _blocking(AsyncClient.cancel)
    jobs = _blocking(AsyncClient.jobs)
    cancel_all = _blocking(AsyncClient.cancel_all)
    retry = _blocking(AsyncClient.retry)
    fetch = _blocking(AsyncClient.fetch)
    find = _blocking(AsyncClient.find)
    put = _blocking(AsyncClient.put)
    upload = _blocking(AsyncClient.upload)
    get = _blocking(AsyncClient.get)
    datasets = _blocking(AsyncClient.datasets)
    share = _blocking(AsyncClient.share)
    pin = _blocking(AsyncClient.pin)
    remove = _blocking(AsyncClient.remove)

    def as_completed(self, jobs: Iterable[Job | str]) -> Iterator[Job]:
        """Yield each of the jobs when it ends, however it ends."""
        return self._iterate(lambda: self._client.as_completed(jobs))

    def logs(
        self,
        job: Job | str,
        *,
        follow: bool = False,
        stream: Stream | None = None,
        attempt: int | None = None,
    ) -> Iterator[bytes]:
        """Yield what the program has printed so far or, with `follow`, until the job ends."""
        return self._iterate(lambda: self._client.logs(job, follow=follow, stream=stream, attempt=attempt))

    def _iterate(self, make: Callable[[], AsyncIterator[T]]) -> Iterator[T]:
        async def begin() -> AsyncIterator[T]:
            return make()

        async def advance() -> T | None:
            return await anext(items, None)

        async def close() -> None:
            if isinstance(items, AsyncGenerator):
                await items.aclose()

        items = self._run(begin())
        try:
            while (item := self._run(advance())) is not None:
                yield item
        finally:
            if not self._loop_thread.closed:
                self._loop_thread.soon(lambda: asyncio.create_task(close()))
